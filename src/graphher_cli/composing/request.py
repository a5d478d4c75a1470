"""The command line of `train` and `check`."""

from graphher_cli.config.request import Request, normalised

__all__ = ["Request", "normalised"]
