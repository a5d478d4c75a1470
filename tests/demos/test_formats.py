"""LeRobot's and OGBench's files. Those in lerobot.zip were written by lerobot 0.3.3 (v2.1) and 0.6.1 (v3.0).

Each holds 3 episodes of 6 frames of `Flat`, and two cameras whose red is 12 times the frame's index.
"""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet
import pytest
from gymnasium import spaces
from tiny_runs import info, tiny, trained
from toy_datasets import episodes_of, read, to_goal
from toy_goal_envs import Puck, make

from graphher_cli.cli.main import exit_status
from graphher_cli.demos import lerobot_reader, write_dataset
from graphher_cli.demos.fitting import open_dataset
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.goal_wrapper import GoalWrapper, Place
from graphher_cli.errors import UsageError

TOP, SIDE = "observation.images.top", "observation.images.side"


class Flat(Puck):
    """Observes one array: the position, and then the goal."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(-1, 1, (4,))

    def observe(self):
        return np.append(self.at, self.goal)


class Hidden(Puck):
    """As in OGBench, the goal is in the reset's info, and reaching it ends the episode."""

    def __init__(self):
        super().__init__(ends=True, radius=0.3)
        self.observation_space = spaces.Box(-1, 1, (2,))

    def observe(self):
        return self.at.copy()

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"goal": self.goal}


class Filmed(Puck):
    def __init__(self):
        super().__init__(ends=True)
        self.observation_space["pixels"] = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def observe(self):
        return super().observe() | {"pixels": self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)}


gymnasium.register("Hidden-v0", Hidden, max_episode_steps=20)


def flat():
    return GoalWrapper(Flat(), Place(columns=[0, 1]), Place(columns=[2, 3]), 0.5)


@pytest.fixture(params=["v21", "v30"])
def theirs(request):
    shutil.unpack_archive(Path(__file__).with_name("lerobot.zip"))
    return Path(request.param)


def npz(count=8, **changes):
    """Random play in a puck's env. As in OGBench's files, each episode's last action leads to no stored state."""
    episodes = episodes_of(make("Puck"), count=count)
    arrays = {"observations": np.concatenate([one["observations"]["observation"][:-1] for one in episodes])}
    arrays |= {"actions": np.concatenate([one["actions"] for one in episodes])}
    arrays |= {"terminals": np.arange(20 * count) % 20 == 19}
    arrays |= {name: change(arrays.get(name, arrays["observations"])) for name, change in changes.items()}
    np.savez_compressed("set.npz", **{name: values for name, values in arrays.items() if values is not None})
    return arrays


def test_lerobots_own_files_get_rewards_from_the_env_and_no_invented_step(theirs):
    shutil.rmtree(theirs / "videos")  # A policy without cameras needs none.
    episodes = read(str(theirs), env := flat())
    assert [len(one.rewards) for one in episodes] == [5, 5, 5]
    for one in episodes:
        at, goal = one.observations["achieved_goal"], one.observations["desired_goal"]
        np.testing.assert_allclose(np.diff(at, axis=0), 0.2 * one.actions, atol=1e-6)
        np.testing.assert_array_equal(one.rewards, env.compute_reward(at[1:], goal[1:], {}))
    assert {reward for one in episodes for reward in one.rewards} == {-1, 0}
    with pytest.raises(UsageError, match="it has no rewards, and only a goal env can compute them"):
        read(str(theirs), Flat())


def test_each_episode_gets_its_own_frames_of_a_video_and_of_pictures(theirs, monkeypatch):
    monkeypatch.setattr(lerobot_reader, "PICTURE_ROWS", 4)
    tables = list(open_dataset(str(theirs)).read([TOP, SIDE]))
    video, pictures = (np.concatenate([table.columns[name] for table in tables]) for name in (TOP, SIDE))
    assert pictures.shape == (18, 64, 64, 3) and (pictures[:, 0, 0, 0] == 12 * np.arange(18)).all()
    assert np.abs(video - pictures.astype(int)).max() <= 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_path": "../{episode_index}.parquet"}, "outside the dataset's folder"),
        ({"data_path": "{episode_index.__class__}"}, "episode 0 is in '{episode_index.__class__}', which is missing"),
        ({"codebase_version": "v1.6"}, "it is of LeRobot 'v1.6'"),
        ({"features": None}, "'meta/info.json' cannot be read"),
    ],
)
def test_a_bad_info_is_refused(theirs, change, message):
    path = theirs / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError) as error:
        read(str(theirs), flat())
    assert message in str(error.value)


def test_missing_frames_are_named_by_episode(theirs):
    path = max(theirs.glob("data/*/*.parquet"))
    pyarrow.parquet.write_table((table := pyarrow.parquet.read_table(path))[: len(table) - 1], path)
    with pytest.raises(UsageError, match=r"episode 2 has 5 frames of '\S+', where 'meta' lists 6"):
        read(str(theirs), flat())


def test_what_is_written_for_lerobot_reads_back_as_minaris_does():
    env = gymnasium.wrappers.TimeLimit(Filmed(), 4)
    for kind in ("minari", "lerobot"):
        write_dataset(f"{kind}_set", env, to_goal, 6, format=kind)
    expected, found = read("minari_set", env), read("lerobot_set", env)
    assert {bool(one.terminated[-1]) for one in found} == {False, True}
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_equal(one[:6], other[:6])
        np.testing.assert_equal(one.infos["is_success"], other.infos["is_success"][1:])
    actions, stats = (
        np.vstack([2 * one.actions for one in found]),
        json.loads(Path("lerobot_set/meta/stats.json").read_text()),
    )
    np.testing.assert_allclose(
        [stats["action"]["mean"], stats["action"]["std"]], [actions.mean(0), actions.std(0)], 1e-5
    )
    with pytest.raises(UsageError, match="never overwritten"):
        write_dataset("lerobot_set", env, to_goal, 1, format="lerobot")


@pytest.mark.slow
def test_a_run_records_for_lerobot_and_another_learns_from_that():
    overrides = tiny("Point", "replay", "dqn", "total_steps=4", "eval.episodes=0", "scene=null")
    trained("teacher", overrides)
    assert exit_status(["record", "teacher", "out=set", "format=lerobot", "episodes=3", "noise=1"]) == 0
    frames = json.loads(Path("set/meta/info.json").read_text())["total_frames"]
    assert info(trained("run", overrides, "demos.source=set", "demos.pretrain_updates=2"))["demo_steps"] == frames


@pytest.mark.parametrize("order", [np.ascontiguousarray, np.asfortranarray])
def test_a_goal_env_finds_the_goals_that_a_table_lacks(order):
    arrays = npz(observations=order)
    last = read("set.npz", make("Puck"))[-1]
    np.testing.assert_array_equal(last.observations["achieved_goal"], arrays["observations"][-20:])
    assert (last.observations["desired_goal"] == arrays["observations"][-1]).all()
    assert (len(last.rewards), last.rewards[-1], last.rewards.min()) == (19, 0, -1)
    fixed = GoalWrapper(Hidden(), Place(), Place(value=[0.5, 0.25]), 0.1)
    assert (read("set.npz", fixed)[0].observations["desired_goal"] == [0.5, 0.25]).all()


@pytest.mark.slow
def test_ogbenchs_file_teaches_an_env_whose_goal_is_in_its_info():
    npz(60, observations=lambda _: None, x=lambda values: values)
    task = ["env=gym", "env.id=Hidden-v0", "env.goal={achieved:[0,1],desired:{info:goal},tolerance:0.3}", "scene=null"]
    task += ["policy.net_arch=[32]", "algo.batch_size=64", "demos.source=set.npz", "demos.keys={observation:x}"]
    result = info(trained("run", task, "offline.updates=600"))
    assert result["demo_steps"] == 60 * 19 and result["last_eval"]["success_rate"] >= 0.9


@pytest.mark.parametrize(
    ("keys", "desired", "reward"),
    [
        ("", "{value:[0.5,0.25]}", "tolerance"),
        (",success:flag", "{value:[0.5,0.25]}", "flag"),
        (",success:flag", "{info:goal}", "tolerance"),  # The flags were for goals that the table lacks.
    ],
)
def test_the_flag_is_the_task_only_if_the_dataset_has_it(keys, desired, reward, capfd):
    npz(flag=lambda values: np.zeros(len(values), bool))
    task = ["env=gym", "env.id=Hidden-v0", f"env.goal={{achieved:[0,1],desired:{desired},tolerance:0.3}}", "scene=null"]
    task += ["demos.source=set.npz", f"demos.keys={{action:actions{keys}}}"]
    assert exit_status(["check", "--cfg", "job", *task]) == 0
    assert f"reward: {reward}" in capfd.readouterr().out


def test_a_table_with_flags_and_no_rewards_is_paid_as_the_env_would_pay():
    def env(reward):
        return GoalWrapper(Hidden(), Place(), Place(value=[0.5, 0.25]), 0.5, reward)

    flags = npz(flag=lambda values: values[:, 0] > 0)["flag"].reshape(-1, 20)[:, :-1]
    by_flag, by_tolerance = (
        np.array([one.rewards for one in read("set.npz", env(reward), keys={"success": "flag"})])
        for reward in ("flag", "tolerance")
    )
    np.testing.assert_array_equal(by_flag, flags - 1.0)
    assert (by_tolerance != by_flag).any() and by_tolerance.max() == 0
    with pytest.raises(UsageError, match=r"it has no rewards, which env\.goal\.reward=env needs"):
        read("set.npz", env("env"))


def spoilt(values):
    values[43] = np.nan
    return values


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"actions": spoilt}, {}, "episode 2: 'actions' holds nan at step 3"),
        ({"observations": spoilt}, {}, "episode 2: the observation's 'observation' holds nan at step 3"),
        ({"actions": lambda values: values[1:]}, {}, "'actions' has 159 rows, and 'terminals' 160"),
        ({"actions": lambda values: values.astype(object)}, {}, "'action' has shape (2,), but no column has its name"),
        ({"observations": lambda values: values[:, :1]}, {}, "shape (2,), but 'observations' has shape (1,)"),
        ({"actions": lambda values: -values}, {}, "disagrees with the env's own steps"),
        ({"terminals": lambda _: None}, {}, "no array of numbers named 'terminals'"),
        ({}, {"observaton": "actions"}, "Did you mean 'observation'"),
        ({}, {"action": "action"}, "Did you mean 'actions'"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_episode_and_key(changes, keys, message):
    npz(**changes)
    with pytest.raises(UsageError) as error:
        read("set.npz", make("Puck"), keys=keys)
    assert message in str(error.value)


def test_a_dataset_may_start_anywhere_in_a_maze_that_has_few_starts():
    pytest.importorskip("ogbench")
    env, rng, frames = make_env("ogbench:pointmaze-giant-v0"), np.random.default_rng(0), []
    for seed, cell in enumerate(rng.choice(np.argwhere(env.unwrapped.maze_map == 0), 32)):
        observation, _ = env.reset(seed=seed, options={"task_info": {"init_ij": cell, "goal_ij": (1, 1)}})
        for step, action in enumerate(rng.normal(rng.choice([-1, 0, 1], 2), 0.5, (14, 2)).clip(-1, 1)):
            frames.append((observation, action, step == 13))
            observation = env.step(action)[0]
    np.savez("set.npz", **dict(zip(("observations", "actions", "terminals"), zip(*frames, strict=True), strict=True)))
    assert len(read("set.npz", GoalWrapper(env, Place(), Place(info="goal"), 1.0))) == 32
