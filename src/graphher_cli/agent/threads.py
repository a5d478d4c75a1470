from graphher_cli.agent.agent import torch_threads

__all__ = ["torch_threads"]
