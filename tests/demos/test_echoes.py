"""Columns that only repeat the last action are found, and say nothing about a cloned row's action."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_datasets import episodes_of, stored, to_goal
from toy_goal_envs import Puck

from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.config.request import Request
from graphher_cli.training.checks import check


class Echoing(Puck):
    """Observes the way to the goal, which the demonstrated actions follow, and then the last action."""

    def __init__(self):
        super().__init__()
        self.observation_space["observation"] = spaces.Box(-2, 2, (4,))

    def reset(self, seed=None, options=None):
        self.last = np.zeros(2, np.float32)
        return super().reset(seed=seed)

    def step(self, action):
        self.last = np.array(action, np.float32)
        return super().step(action)

    def observe(self):
        return super().observe() | {"observation": np.append(self.goal - self.at, self.last)}


gymnasium.register("Echoing-v0", Echoing, max_episode_steps=20)


def loaded(*overrides):
    stored("set", env := gymnasium.make("Echoing-v0"), episodes_of(env, lambda seen: to_goal(seen) / 5, count=10))
    task = ["env=gym", "env.id=Echoing-v0", "buffer=her", "scene=null", "demos.source=set", "policy=mlp"]
    with check(Request.parse([*task, *overrides]).draft()) as checked:
        return checked.demonstrations, checked.task.interface


@pytest.mark.slow
def test_only_the_echo_is_found_and_shuffled():
    demonstrations, interface = loaded()
    assert demonstrations.echoes == {"observation": [2, 3]}
    buffer = HindsightReplayBuffer(10, interface.observation_space, interface.action_space, Echoing(), "cpu")
    for shuffled in (False, True):
        batch, _ = demonstrations.mixed_sample(buffer, 1, 1000, 1000, shuffled)
        columns = torch.column_stack([batch.actions[:, 0], batch.observations["observation"][:, [0, 2]]])
        _, with_way, with_echo = columns.T.corrcoef()[0]
        now, after = (seen["observation"][:, 2:] for seen in (batch.observations, batch.next_observations))
        assert torch.equal(now, after) == shuffled
        assert with_way > 0.8 and (abs(with_echo) < 0.15 if shuffled else with_echo > 0.6)


@pytest.mark.parametrize("override", ["demos.shuffle_echoes=false", "demos.cloning=0"])
def test_they_are_left_alone_on_request_and_without_cloning(override):
    assert loaded(override)[0].echoes is None
