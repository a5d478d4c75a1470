from graphher_cli.algorithms.on_policy import A2C

__all__ = ["A2C"]
