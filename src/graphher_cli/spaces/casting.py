"""Former home of these names."""

from graphher_cli.spaces.record_layout import *  # noqa: F403
