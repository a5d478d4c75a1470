"""What is written comes back as a run would have seen it, and Minari opens it."""

from functools import reduce
from operator import getitem

import gymnasium
import minari
import numpy as np
import pytest
import torch
import toy_graph_envs  # noqa: F401, as it registers envs
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_goal_envs import make

from graphher_cli.buffers.table import join, unpad
from graphher_cli.demos import episodes, write_dataset
from graphher_cli.demos.episodes import read_episodes
from graphher_cli.demos.fitting import fit_dataset
from graphher_cli.demos.layout import info_columns, nest, pack, stored_space, unpack, unpack_infos
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Piece, Pipeline
from graphher_cli.spaces.keys import ACTION, COUNTS

BOX = spaces.Box(1, 2, (2,))
ROW = spaces.Dict(at=BOX, kind=spaces.Discrete(3, start=1), more=spaces.Tuple([spaces.MultiBinary(2)]))
HISTORY = {"frame_stack": {"frames": 3}, "time_feature": {}}


def assert_equal(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = tuple(first.values()), tuple(second[key] for key in first)
    if isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_equal(*pair)
    elif first is None:
        assert second is None or not len(second)
    else:
        np.testing.assert_array_equal(first, second)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    space=st.sampled_from(
        [
            spaces.Sequence(BOX, stack=True),
            spaces.Sequence(ROW, stack=True),
            spaces.Sequence(ROW),
            spaces.Dict(graph=spaces.Graph(BOX, spaces.Discrete(2)), length=spaces.Discrete(4)),
            spaces.Tuple([spaces.Graph(spaces.Discrete(3), None), spaces.MultiDiscrete([2, 3])]),
        ]
    ),
    seed=st.integers(0, 100),
    spare=st.integers(0, 2),
)
def test_padded_values_lie_in_the_stored_space_and_come_back(space, seed, spare):
    space.seed(seed)
    values = [space.sample() for _ in range(3)]
    leaves = pack(space, values)
    stored = stored_space(space, {path: array.shape[1] + spare for path, array in leaves.items() if array.ndim > 1})
    nested = nest(stored, leaves)
    padded = {path: reduce(getitem, path, nested) for path in leaves}
    assert all(step in stored for step in unpack(stored, padded, range(3)))
    assert_equal(tuple(values), tuple(unpack(space, padded, range(3))))


class Cubed(Piece):
    def forward(self, batch, call):
        return {ACTION: batch[ACTION] ** 3 / 4}


class UndoableCubed(Cubed):
    def inverse(self, batch):
        return {ACTION: batch[ACTION].sign() * (4 * batch[ACTION]).abs() ** (1 / 3)}


class RandomPolicy:
    """Acts at random in the policy's own space, and notes what a buffer would be given for that."""

    def __init__(self, adapted):
        self.adapted, self.space, self.actions = adapted, adapted.action_space, []
        self.space.seed(0)

    def __call__(self, observation):
        interface = self.adapted.interface
        packed = interface.encode([observation])
        if interface.action == "node":
            action = np.flatnonzero(packed["action_mask"])[-1]
        else:
            action = self.space.sample()
            action = action[: packed[COUNTS][0, 0]] if interface.action == "per_node" else action
        self.actions.append(action)
        return interface.to_env(np.asarray(action))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "options"),
    [
        ("Puck-v0", {"ends": True, "radius": 0.5}, {"env_pipeline": HISTORY}),
        ("Puck-v0", {}, {"action_pipeline": {"rescale_action": {"low": 0, "high": 1}}, "env_pipeline": {"clip": {}}}),
        ("Puck-v0", {}, {"action_pipeline": Pipeline([UndoableCubed()])}),
        ("NestedGoals-v0", {}, {}),
        ("toy_run_envs:Nested-v0", {"records": True}, {}),
        ("toy_run_envs:Sampled-v0", {"observes": "image", "takes": "grid"}, {}),
        ("toy_run_envs:Sampled-v0", {"observes": "nested", "takes": "box"}, {}),
        ("toy_run_envs:Growing-v0", {"grows": True}, {"env_pipeline": {"time_feature": {}}}),
        ("Whispers-v0", {"action": "values", "pyg": True}, {}),
        ("Whispers-v0", {"action": "node"}, {"action": "node"}),
        ("Tanks-v0", {}, {}),
        ("Shop-v0", {}, {}),
    ],
)
def test_episodes_are_read_as_the_same_real_steps_would_be_seen(env_id, kwargs, options, monkeypatch):
    monkeypatch.setattr(episodes, "GROUP_BYTES", 700)
    env = make_env(env_id, kwargs)
    adapted = AdaptedEnv(env, **options)
    write_dataset("set", env, policy := RandomPolicy(adapted), episodes=4)
    dataset, actions = minari.MinariDataset("set/data"), iter(policy.actions)
    read = list(read_episodes(fit_dataset("set", env, adapted.interface), adapted.interface))
    assert len(read) == dataset.total_episodes == 4
    for episode, metadata in zip(read, dataset.storage.get_episode_metadata(range(4)), strict=True):
        taken = [next(actions) for _ in episode.rewards]
        start, _ = adapted.reset(seed=metadata["seed"])
        following, rewards, terminated, *_ = zip(*map(adapted.step, taken), strict=True)
        batches = [{key: value[None] for key, value in one.items()} for one in (start, *following)]
        assert_equal(join([unpad(adapted.observation_space, batch, 0) for batch in batches]), episode.observations)
        assert_equal((np.array(rewards), np.array(terminated)), (episode.rewards, episode.terminated))
        expected = np.concatenate(taken, axis=None).reshape(episode.actions.shape)
        if isinstance(box := adapted.action_space, spaces.Box):
            expected = np.interp(expected, [box.low.min(), box.high.max()], [-1, 1])
        np.testing.assert_allclose(episode.actions, expected, atol=1e-5)


def test_an_action_piece_that_cannot_be_undone_is_named():
    write_dataset("set", env := make("Puck"), lambda _: np.ones(2), episodes=1)
    with pytest.raises(UsageError, match=r"episode 0: 'actions' .*\(cubed\).* `inverse`"):
        fit_dataset("set", env, AdaptedEnv(env, action_pipeline=Pipeline([Cubed()])).interface)


def test_infos_come_back_by_step_and_what_has_no_column_is_named():
    steps = [
        {"n": 2, "word": "é", "deep": {"v": torch.ones(2)}, "set": {1}, "a/b": 1, "ragged": [0] * n} for n in (1, 2)
    ]
    columns = info_columns([{}, steps[0], steps[1] | {"late": True}], left_out := set())
    assert left_out == {"set", "a/b", "ragged"}
    assert columns["word"] == ["", "é", "é"]
    expected = tuple({"n": 2, "word": "é", "deep": {"v": [1, 1]}, "late": late} for late in (False, True))
    assert_equal(expected, tuple(unpack_infos(columns, 2)))


def test_a_failed_recording_leaves_no_dataset_and_a_dataset_is_never_overwritten(tmp_path):
    env, actions = gymnasium.make("Pendulum-v1", max_episode_steps=3), iter(np.zeros((4, 1)))
    with pytest.raises(RuntimeError):
        write_dataset("set", env, lambda _: next(actions), episodes=2)
    assert not list((tmp_path / "set").iterdir())
    write_dataset("set", env, lambda _: np.zeros(1), episodes=1)
    with pytest.raises(UsageError, match="never overwritten"):
        write_dataset("set", env, lambda _: np.zeros(1), episodes=2)
    dataset = minari.MinariDataset("set/data")
    assert (dataset.total_steps, dataset.spec.env_spec.id) == (3, "Pendulum-v1")


def test_minari_lists_and_loads_what_is_written_into_its_store(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    env = gymnasium.make("Pendulum-v1", max_episode_steps=3)
    for name in ("lab/pendulum/idle-v1", "lab/pendulum/idle-v2", "idle-v0"):
        write_dataset(f"store/{name}", env, lambda _: np.zeros(1), episodes=1)
        assert minari.load_dataset(name).id == name
    with pytest.raises(UsageError, match="could not list it"):
        write_dataset("store/lab/idle", env, lambda _: np.zeros(1), episodes=1)
    assert set(minari.list_local_datasets()) == {"lab/pendulum/idle-v1", "lab/pendulum/idle-v2", "idle-v0"}
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/pendulum"]
