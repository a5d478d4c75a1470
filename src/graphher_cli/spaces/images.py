"""Former home of these names."""

from graphher_cli.spaces.features import *  # noqa: F403
