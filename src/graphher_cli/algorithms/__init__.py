"""Subclasses of SB3's algorithms. They keep SB3's arguments, and work without Hydra."""

from graphher_cli.algorithms.a2c import A2C
from graphher_cli.algorithms.ddpg import DDPG
from graphher_cli.algorithms.dqn import DQN
from graphher_cli.algorithms.ppo import PPO
from graphher_cli.algorithms.sac import SAC
from graphher_cli.algorithms.td3 import TD3
from graphher_cli.algorithms.tqc import TQC

__all__ = ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "TQC"]
