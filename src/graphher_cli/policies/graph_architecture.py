"""Former names."""

from graphher_cli.policies.options import *  # noqa: F403
