"""Records and graphs. Workers import this, so it must not import torch."""

from graphher_cli.spaces.records import RecordSpace

__all__ = ["RecordSpace"]
