"""Subclasses of SB3's algorithms. They keep SB3's arguments, and work without Hydra."""

from graphher_cli.algorithms.dqn import DQN
from graphher_cli.algorithms.iql import IQL
from graphher_cli.algorithms.on_policy import A2C, PPO
from graphher_cli.algorithms.sac import SAC, TQC
from graphher_cli.algorithms.td3 import DDPG, TD3

__all__ = ["A2C", "DDPG", "DQN", "IQL", "PPO", "SAC", "TD3", "TQC"]
