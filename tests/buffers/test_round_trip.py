"""What an env gave is what the buffer returns, over generated spaces and infos, and also after a checkpoint."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer, table
from graphher_cli.errors import UsageError
from graphher_cli.runs.tree import load_tree, save_tree

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=20)
STEPS, EPISODE, CAPACITY, STOP = 14, 4, 10, 13  # The ring wraps, and the checkpoint falls inside an episode.

shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
grids = arrays.array_shapes(max_dims=2, max_side=3)
discrete = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 2**40), start=st.integers(-5, 5)),
    st.builds(spaces.MultiDiscrete, arrays.arrays(np.int64, grids, elements=st.integers(1, 9))),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
leaves = st.one_of(
    st.builds(spaces.Box, st.just(-100), st.just(100), shapes, st.sampled_from(["f2", "f4", "f8", "i1", "i8"])),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.sampled_from(["u1", "u2", "?"])),
    discrete,
)
observation_spaces = leaves | st.dictionaries(st.text("abé.$ ", min_size=1), leaves, min_size=1).map(spaces.Dict)
action_spaces = discrete | st.builds(spaces.Box, st.just(-1), st.just(1), grids, st.sampled_from(["f4", "f8"]))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5)
values = st.recursive(
    scalars | st.frozensets(st.integers(0, 7)) | arrays.arrays(arrays.scalar_dtypes(), shapes),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(scalars, inner, max_size=2),
    max_leaves=4,
)


def checkpointed(buffer, fresh):
    save_tree(Path("buffer.npz"), buffer.get_state())
    fresh.set_state(load_tree(Path("buffer.npz")), consume=True)
    return fresh


def batch_of_one(observation):
    if isinstance(observation, dict):
        return {key: batch_of_one(value) for key, value in observation.items()}
    return np.array([observation])


def played(build, observations, actions, infos):
    """Adds the steps, with each step's number as its reward, and goes through a checkpoint on the way."""
    buffer = build()
    for step in range(STEPS):
        if step == STOP:
            buffer = checkpointed(buffer, build())
        before, after = map(batch_of_one, observations[step : step + 2])
        buffer.add(before, after, np.array([actions[step]]), [step], [step % EPISODE == EPISODE - 1], [infos[step]])
    buffer.truncate_last_trajectory()
    return buffer


def assert_holds(found, given):
    """Floats come back as float32, which networks read, and every other value exactly."""
    given = np.asarray(given)
    np.testing.assert_array_equal(found, given.astype(np.float32) if given.dtype.kind == "f" else given)


@pytest.mark.slow
@SEEDED
@given(observation_spaces, action_spaces)
def test_observations_and_actions_of_any_space_come_back(observation_space, action_space):
    observation_space.seed(0)
    action_space.seed(0)
    np.random.seed(0)
    observations = [observation_space.sample() for _ in range(STEPS + 1)]
    actions = [action_space.sample() for _ in range(STEPS)]
    buffer = played(
        lambda: EpisodeReplayBuffer(CAPACITY, observation_space, action_space, "cpu"),
        observations,
        actions,
        [{}] * STEPS,
    )
    sample = buffer.sample(200)
    steps = sample.rewards[:, 0].long().tolist()
    assert set(steps) == set(range(STEPS - CAPACITY, STEPS))
    assert sample.dones[:, 0].tolist() == [step % EPISODE == EPISODE - 1 for step in steps]
    assert_holds(sample.actions, [np.ravel(actions[step]) for step in steps])
    for found, ahead in ((sample.observations, 0), (sample.next_observations, 1)):
        expected = [observations[step + ahead] for step in steps]
        if isinstance(found, dict):
            assert set(found) == set(observation_space)
            for key in found:
                assert_holds(found[key], [observation[key] for observation in expected])
        else:
            assert_holds(found, expected)


@pytest.mark.slow
@SEEDED
@given(st.lists(values, min_size=3, max_size=3))
def test_compute_reward_gets_back_whatever_it_needs_from_info(payloads):
    received = {}

    class Listening(gym.Env):
        observation_space = spaces.Dict()

        def compute_reward(self, achieved, desired, info):
            received[int(achieved) - 1] = info["payload"]
            return achieved - 1

    goal = spaces.Box(0, 99, ())
    space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
    observations = [{"achieved_goal": np.float32(step), "desired_goal": np.float32(99)} for step in range(STEPS + 1)]
    infos = [{"payload": payloads[step % 3], "unneeded": object()} for step in range(STEPS)]
    np.random.seed(0)
    buffer = played(
        lambda: HindsightReplayBuffer(CAPACITY, space, goal, Listening(), "cpu", ends_on_success=False),
        observations,
        [0.0] * STEPS,
        infos,
    )
    received.clear()
    buffer.sample(100)
    for step in range(STEPS - CAPACITY, STEPS):
        assert described(received[step]) == described(payloads[step % 3])


def described(value):
    """A form that compares equal only for the same types and values, NaN included."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple | dict):
        return type(value), [described(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), value if isinstance(value, frozenset) else repr(value)


def test_consuming_a_state_frees_each_part_before_the_next_is_copied(monkeypatch):
    monkeypatch.setattr(table, "PART_BYTES", 80)
    ring, restored = table.Ring(np.int64), table.Ring(np.int64)
    ring.append(np.arange(100))
    state = ring.get_state()
    parts, left = state["parts"], []
    restored.set_state(state)
    assert sum(map(len, parts)) == 100 and max(map(len, parts)) <= 10
    count, append = len(parts), restored.append
    monkeypatch.setattr(restored, "append", lambda part: (left.append(len(parts)), append(part)))
    restored.set_state(state, consume=True)
    assert left == list(reversed(range(count)))
    assert np.array_equal(restored.items, ring.items)  # It has its spare room too, so it need not grow at once.


def test_an_observation_key_that_the_buffer_uses_itself_is_refused():
    box = spaces.Box(0, 1, ())
    with pytest.raises(UsageError, match=r"replay buffer uses the key 'step\.reward'"):
        EpisodeReplayBuffer(10, spaces.Dict({"step.reward": box}), box)
