from graphher_cli.algorithms.on_policy import PPO

__all__ = ["PPO"]
