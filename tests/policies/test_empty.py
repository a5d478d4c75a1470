"""Graphs without nodes, and leaves without values."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_graph_envs import adapted

from graphher_cli import algorithms
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.errors import UsageError

BOX, NOTHING = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (0,))


def learnt(name, policy, envs, **policy_kwargs):
    options = {"n_steps": 6} if name == "A2C" else {"learning_starts": 12, "batch_size": 4, "train_freq": 6}
    policy_kwargs["pipeline"] = {"normalise": {}}
    model = getattr(algorithms, name)(policy, envs, policy_kwargs=policy_kwargs, seed=0, **options).learn(24)
    assert model._n_updates and all(weights.isfinite().all() for weights in model.policy.state_dict().values())
    return model


@pytest.mark.parametrize("most", [2, 0], ids=["sometimes", "always"])
@pytest.mark.parametrize(
    ("name", "action"),
    [
        *(("A2C", "values"), ("A2C", "signs"), ("A2C", "node"), ("DQN", "node"), ("DQN", "sign")),
        *(("SAC", "values"), ("DDPG", "values"), ("TQC", "value")),
    ],
)
def test_graphs_without_nodes_are_acted_on_and_learnt_from(name, action, most):
    envs = DummyVecEnv([lambda: adapted("Queue", action=action, most=most)] * 2)
    model = learnt(name, "GnnPolicy", envs, width=8, depth=1)
    envs.step(model.predict(envs.reset(), deterministic=True)[0])
    if name == "DQN":  # The score of a forbidden choice must never become a target.
        with torch.no_grad():
            assert model.q_net(model.policy.inputs(model._last_obs, None)).amax(1).abs().max() < 10


class Sampled(gym.Env):
    def __init__(self, observation_space, action_space=BOX):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, True, {}


@pytest.mark.parametrize("name", ["A2C", "TD3"])
def test_leaves_without_values_are_passed_over(name):
    empty = {"box": NOTHING, "dict": spaces.Dict(), "choices": spaces.MultiDiscrete(np.zeros(0, int))}
    space = spaces.Dict(empty | {"picture": spaces.Box(0, 255, (0, 8, 3), np.uint8), "real": BOX})
    assert learnt(name, "MultiInputPolicy", AdaptedEnv(Sampled(space)), net_arch=[4]).policy.reader.space.shape == (2,)


@pytest.mark.parametrize(
    ("env", "message"), [(Sampled(NOTHING), "holds nothing"), (Sampled(BOX, NOTHING), "no values")]
)
def test_nothing_to_see_or_to_do_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        algorithms.A2C("MultiInputPolicy", AdaptedEnv(env))
