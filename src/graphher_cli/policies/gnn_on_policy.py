"""Former names."""

from graphher_cli.policies.mlp import *  # noqa: F403
