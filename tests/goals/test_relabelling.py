"""The parts of the relabelling path that no other buffer test reaches."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_goal_envs import filled_buffer
from toy_graph_envs import adapted

from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.spaces.graphs import NodeRows, graph_spaces
from graphher_cli.spaces.keys import COUNTS

LENGTH, WANTED = 5, 99


class Objects(gym.Env):
    """Each of three objects costs 1 while it is away from its own goal."""

    observation_space = spaces.Dict()

    def compute_reward(self, achieved, desired, info):
        return -float((achieved != desired).reshape(3, 2).any(1).sum())


@pytest.mark.parametrize("n_steps", [1, 2])
@pytest.mark.parametrize(
    ("goal", "parts"),
    [
        (spaces.Box(0, 99, (6,)), [[0, 1], [2, 3], [4, 5]]),
        (spaces.Box(0, 99, (3, 2)), [[0], [1], [2]]),
        (NodeRows.of(3, (2,)), [[0], [1], [2]]),
    ],
    ids=["columns", "rows", "nodes"],
)
def test_one_objects_goal_is_replaced_and_the_others_keep_theirs(goal, parts, n_steps):
    graph = graph_spaces(3, 1, 1) if isinstance(goal, NodeRows) else {}
    space = spaces.Dict(graph | {"achieved_goal": goal, "desired_goal": goal})
    np.random.seed(0)
    buffer = HindsightReplayBuffer(
        20, space, spaces.Box(-1, 1, (1,)), Objects(), "cpu", goal_parts=parts, n_steps=n_steps, gamma=0.5
    )

    def observation(step):
        """At step t every object stands at (t, t)."""
        values = {"achieved_goal": step, "desired_goal": WANTED, COUNTS: [3, 0]}
        return {key: np.full((1, *leaf.shape), values.get(key, 0), leaf.dtype) for key, leaf in space.items()}

    for step in range(LENGTH):
        last = step == LENGTH - 1
        buffer.add(observation(step), observation(step + 1), [[0]], [-3], [last], [{"TimeLimit.truncated": last}])
    sample = buffer.sample(400)

    goals = sample.observations["desired_goal"].reshape(400, 3, 2).numpy()
    steps = sample.observations["achieved_goal"].reshape(400, 6)[:, 0].numpy()
    assert np.array_equal(goals, sample.next_observations["desired_goal"].reshape(400, 3, 2))
    assert np.array_equal(goals[..., 0], goals[..., 1])
    replaced, place = goals[..., 0] != WANTED, goals.min((1, 2))
    assert replaced.sum(1).max() == 1
    assert replaced.mean(0) == pytest.approx([0.8 / 3] * 3, abs=0.06)
    assert (place > steps).all()
    expected = -3.0 + (place == steps + 1)
    if n_steps == 2:
        expected += 0.5 * (-3.0 + (place == steps + 2)) * (steps + 2 <= LENGTH)
    assert np.array_equal(sample.rewards[:, 0], expected)


@pytest.mark.parametrize("most", [0, 2])
def test_a_graph_without_nodes_has_a_reward_of_zero(most):
    sample = filled_buffer(adapted("Queue", goals=True, most=most), 100).sample(200)
    is_empty = sample.next_observations[COUNTS][:, 0] == 0
    assert is_empty.any() and not sample.rewards[is_empty].any() and sample.rewards.any() == bool(most)
