"""Small models that learn from the same transitions every time."""

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from toy_goal_envs import make

BATCH, UPDATES = 16, 6


class Batches:
    """Hands out the same transitions in the same order, however many are asked for at once."""

    def __init__(self, env, discounts=False):
        generator, rows, self.at = torch.Generator().manual_seed(0), BATCH * UPDATES, 0
        width = env.observation_space.shape[0]

        def uniform(columns):
            return torch.rand(rows, columns, generator=generator) * 2 - 1

        actions = (uniform(1) > 0).long() if isinstance(env.action_space, spaces.Discrete) else uniform(2)
        dones, rewards = (uniform(1) > 0.6).float(), 30 * uniform(1)
        self.columns = (
            uniform(width),
            actions,
            uniform(width),
            dones,
            rewards,
            uniform(1).abs() if discounts else None,
        )

    def sample(self, count, env=None):
        self.at += count
        return ReplayBufferSamples(*(c if c is None else c[self.at - count : self.at].clone() for c in self.columns))


def build(algorithm, discounts=False, policy=None, **options):
    discrete = issubclass(algorithm, sb3.DQN)
    env = gym.make("CartPole-v1") if discrete else gym.wrappers.FlattenObservation(make("Puck"))
    options = {
        "learning_rate": 1e-2,
        "buffer_size": 100,
        "policy_kwargs": {"net_arch": [12, 8], **(policy or {})},
    } | options
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", **options)
    model.set_logger(Logger(None, []))
    model.replay_buffer = Batches(env, discounts)
    return model


def trained(model, updates=UPDATES):
    torch.manual_seed(1)
    model.train(updates, BATCH)
    return model.policy.state_dict()
