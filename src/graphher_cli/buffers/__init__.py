"""Buffers for SB3's algorithms and ours."""

from graphher_cli.buffers.graph_rollout import GraphRolloutBuffer
from graphher_cli.buffers.hindsight import HindsightReplayBuffer
from graphher_cli.buffers.replay import EpisodeReplayBuffer
from graphher_cli.goals.relay import Relay
from graphher_cli.goals.rewards import Objects

__all__ = ["EpisodeReplayBuffer", "GraphRolloutBuffer", "HindsightReplayBuffer", "Objects", "Relay"]
