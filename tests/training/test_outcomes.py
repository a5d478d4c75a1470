"""Outcome counts, from the env's last step to episodes.csv, metrics.csv and run.json."""

import pytest
import toy_run_envs
from tiny_runs import assert_logs_agree, info, rows, tiny, trained

COLUMNS = ("success", "failed", "truncated", "terminated", "success_any_step")
# By the episode's length, for toy_run_envs.ENDINGS.
EXPECTED = {1: "10011", 2: "01010", 3: "10101", 4: "01010", 5: "01101", 6: "00100", 7: "11011"}


@pytest.mark.parametrize(
    ("algo", "n_envs"),
    [("ppo", 1), ("ppo", 4), ("a2c", 3), ("ddpg", 1), ("td3", 4), ("sac", 3), ("tqc", 2), ("dqn", 1), ("dqn", 7)],
)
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
def test_success_comes_from_the_config_else_info_else_the_registered_threshold(env, overrides, successful):
    run = trained("run", tiny(env, "rollout", "a2c", "total_steps=200", *overrides))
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
