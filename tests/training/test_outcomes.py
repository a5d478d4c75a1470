"""Outcome counts, from the env's last step to episodes.csv, metrics.csv and run.json."""

import json
import math
import signal

import gymnasium
import numpy as np
import pytest
import torch
import toy_run_envs
from tiny_runs import assert_logs_agree, assert_same_run, info, resume, rows, tiny, train, trained

from graphher_cli.cli.main import exit_status
from graphher_cli.envs.outcomes import read_flag
from graphher_cli.errors import UsageError

COLUMNS = ("success", "failed", "truncated", "terminated", "success_any_step")
# By the episode's length, for toy_run_envs.ENDINGS.
EXPECTED = {1: "10011", 2: "01010", 3: "10101", 4: "01010", 5: "01101", 6: "00100", 7: "11011"}


@pytest.mark.parametrize(("algo", "n_envs"), [("ppo", 4), ("a2c", 1), ("td3", 1), ("dqn", 7)])
@pytest.mark.slow
def test_every_episode_is_counted_once_by_its_last_step(algo, n_envs):
    toy_run_envs.ENDED.clear()
    overrides = tiny("Scripted", "rollout" if algo in ("ppo", "a2c") else "replay", algo, f"n_envs={n_envs}")
    run = trained("run", overrides, "total_steps=203", "env.per_env_kwargs=[{counted:true}]")
    episodes = rows(run, "episodes")
    assert [int(episode["length"]) for episode in episodes] == toy_run_envs.ENDED
    assert set(toy_run_envs.ENDED) == set(EXPECTED)
    clocks = [0] * n_envs
    for episode in episodes:
        env, length = int(episode["env"]), int(episode["length"])
        clocks[env] += length
        assert "".join(episode[name] for name in COLUMNS) == EXPECTED[length]
        assert (int(episode["step"]), float(episode["return"])) == (clocks[env] * n_envs, length)
    assert_logs_agree(run)
    assert info(run)["outcomes"] == {"episodes": len(episodes)} | {
        name: sum(int(episode[name]) for episode in episodes) for name in COLUMNS[:4]
    }


@pytest.mark.slow
def test_intervals_may_hold_no_episode_or_more_than_sb3s_window():
    dense = trained("dense", tiny("Scripted", "replay", "dqn", "n_envs=1", "algo.train_freq=1", "log.every=1"))
    assert "0" in [row["result/episodes"] for row in rows(dense, "metrics")]
    assert_logs_agree(dense)
    overrides = tiny("Scripted", "replay", "dqn", "total_steps=600", "algo.learning_starts=600", "log.every=1000")
    sparse = trained("sparse", overrides, "eval.episodes=0", "checkpoint.every=null")
    (only,) = rows(sparse, "metrics")
    assert int(only["result/episodes"]) > 100
    assert only["eval/success_rate"] == ""
    assert_logs_agree(sparse)


@pytest.mark.parametrize(
    ("env", "overrides", "successful"),
    [
        ("Scripted", ["env.kwargs.key=success"], {1, 3, 7}),
        ("Scripted", ["env.kwargs.key=docked", "env.success_key=docked"], {1, 3, 7}),
        ("Scripted", ["env.success_threshold=6"], {6, 7}),
        ("ScriptedThreshold", [], {1, 3, 7}),
        ("ScriptedThreshold", ["env.kwargs.key=null"], {4, 5, 6, 7}),
    ],
)
@pytest.mark.slow
def test_success_comes_from_the_config_else_info_else_the_registered_threshold(env, overrides, successful):
    run = trained("run", tiny(env, "rollout", "a2c", "total_steps=200", "eval.episodes=0", *overrides))
    assert {int(episode["length"]) for episode in rows(run, "episodes") if episode["success"] == "1"} == successful
    assert {int(e["length"]) for e in rows(run, "episodes") if e["success"] == "0"} == set(EXPECTED) - successful


def test_without_a_signal_success_and_failed_stay_empty(capsys):
    run = trained("run", tiny("Scripted", "rollout", "a2c", "env.kwargs.key=null"))
    assert "no signal" in capsys.readouterr().err
    assert {episode["success"] + episode["failed"] for episode in rows(run, "episodes")} == {""}
    columns = ("result/success", "result/failed", "eval/success_rate")
    assert {row[column] for row in rows(run, "metrics") for column in columns} == {""}
    assert info(run)["outcomes"]["success"] is info(run)["last_eval"]["success_rate"] is None
    assert_logs_agree(run)


class RareDock(gymnasium.Env):
    """Episodes of 2 steps. One in about 30 docks, and only that step's info has the key `is_success`."""

    observation_space = action_space = toy_run_envs.box(1)
    stop_after = math.inf  # steps of all envs together, after which the process gets SIGTERM

    def __init__(self, docks=False, reward=1.0):
        self.docks, self.reward = docks, float(reward)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        RareDock.stop_after -= self.docks
        if RareDock.stop_after == 0:
            RareDock.stop_after = math.inf
            signal.raise_signal(signal.SIGTERM)
        self.steps += 1
        docked = self.docks and self.steps == 2 and self.np_random.random() < 1 / 30
        return np.zeros(1, np.float32), self.reward, docked, self.steps == 2, {"is_success": True} if docked else {}


gymnasium.register("RareDock-v0", RareDock)
# Only the training envs dock, so the check and the evaluations never see the key.
DOCK = tiny("Scripted", "rollout", "a2c", "env.id=RareDock-v0", "env.per_env_kwargs=[{docks:true}]")
DOCK += ["total_steps=240", "seed=2"]


@pytest.mark.slow
def test_a_success_key_that_appears_late_counts_from_then_on_however_it_is_stopped(capsys):
    run = trained("run", DOCK)
    episodes = rows(run, "episodes")
    first = next(int(episode["step"]) for episode in episodes if episode["terminated"] == "1")
    assert 60 < first < 200  # after an evaluation, and before the last
    earlier, later = ([one for one in episodes if (int(one["step"]) >= first) == late] for late in (False, True))
    assert all((one["success"], one["failed"]) == (one["terminated"], one["truncated"]) for one in later)
    assert all(one["success"] in ("", "0") for one in earlier) and earlier[0]["failed"] == ""
    assert info(run)["outcomes"]["success"] == info(run)["outcomes"]["terminated"]
    assert info(run)["best_eval"]["success_rate"] == 0 and info(run)["last_eval"]["failed"] == 2
    assert_logs_agree(run)

    for name, step in (("before", first - 30), ("after", first + 10)):
        RareDock.stop_after = step
        assert train(name, DOCK) == 128 + signal.SIGTERM
        assert resume(name) == 0
        assert_same_run(name, run)
    assert not list(run.parent.glob("*/*.changed-*"))

    capsys.readouterr()
    assert exit_status(["eval", "run", "episodes=3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["failed"] == 3


def test_a_nan_reward_in_an_evaluation_is_no_score(capsys):
    trained("run", DOCK, "total_steps=20")
    assert exit_status(["eval", "run", "episodes=1", "env.kwargs.reward=nan", "--json"]) == 1
    assert "NaN or infinite reward" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        (
            True,
            [True, np.True_, 1, np.float32(1), 2, [True, True], torch.tensor(True), torch.ones(2, requires_grad=True)],
        ),
        (False, [False, 0.0, None, math.nan, np.array([1, np.nan]), [True, False], [], torch.tensor([0.0])]),
    ],
)
def test_a_flag_keeps_its_meaning_whatever_its_type(expected, values):
    assert [read_flag({"is_success": value}, "is_success") for value in values] == [expected] * len(values)


@pytest.mark.parametrize("value", ["False", 0.3, -1, {"task": False}])
def test_a_value_that_is_no_flag_is_refused_by_name(value):
    with pytest.raises(UsageError, match=r"info\['docked'\] is .* neither yes nor no"):
        read_flag({"docked": value}, "docked")
