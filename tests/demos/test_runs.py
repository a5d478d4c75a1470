"""Whole runs that record datasets and learn from them."""

import csv
import shutil
import signal
from pathlib import Path

import minari
import numpy as np
import pytest
from tiny_runs import FAULTY, assert_logs_agree, assert_same_run, info, resume, rows, tiny, train, trained
from toy_datasets import episodes_of, stored, to_goal
from toy_goal_envs import make

import graphher_cli
from graphher_cli.algorithms import off_policy
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.reports import figures

DEMOS = ("demos.source=set", "demos.pretrain_updates=6", "scene=null")
SHORT = ("total_steps=40", "eval.episodes=1", "scene=null")
SMALL = ("env.id=toy_goal_envs:Puck-v0", "buffer=her", "scene=null", "eval.episodes=20", "policy.net_arch=[32,32]")
SMALL += ("algo.batch_size=64", "demos.pretrain_updates=500")


def record(*arguments):
    assert exit_status(["record", *arguments]) == 0
    return minari.MinariDataset(Path(next(word[4:] for word in arguments if word.startswith("out=")), "data"))


@pytest.mark.slow
def test_record_writes_the_envs_own_steps_of_episodes_that_no_evaluation_plays(capsys):
    pipelines = ("pipeline.env.frame_stack={frames:2}", "pipeline.action.rescale_action={low:-0.5,high:0.5}")
    trained("run", tiny("Point", "rollout", "a2c", *SHORT, *pipelines))
    dataset, agent, env = record("run", "out=a b", "episodes=2"), graphher_cli.load("run"), make_env("Point-v0")
    assert "Dataset of 14 steps: a b" in capsys.readouterr().out
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(2)), strict=True):
        assert metadata["seed"] != episode_seed(0, EVALUATION, 0, episode.id)
        (observation, _), state = env.reset(seed=metadata["seed"]), None
        for step, stored_action in enumerate(episode.actions):
            action, state = agent.predict(observation, state, deterministic=True)
            observation, reward, *_, step_info = env.step(action)
            np.testing.assert_array_equal(stored_action, action)
            np.testing.assert_array_equal(episode.observations["observation"][step + 1], observation["observation"])
            assert (episode.rewards[step], episode.infos["is_success"][step + 1]) == (reward, step_info["is_success"])
        assert set(episode.infos) == {"is_success"} and episode.truncations.tolist() == [False] * 6 + [True]
    first, second = (record("run", f"out={name}", "episodes=2", "noise=2")[0].actions for name in "bc")
    assert (first == second).all() and (first != dataset[0].actions).all() and np.abs(first).max() == 0.5
    assert exit_status(["record", "run", "out=d", f"episodes={10**12}"]) == 2 and not Path("d").exists()
    assert exit_status(["record", "run"]) == exit_status(["record", "run", "out=b"]) == 2


ROUTE = tiny("Springs", "replay", "dqn", "env.id=graphher/GraphRoute-v0", "~env.kwargs.discrete")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        tiny("Point", "her", "ddpg", FAULTY, "algo.n_steps=2", "buffer.relabel=episode_end"),
        tiny("Point", "replay", "tqc", FAULTY, "pipeline.env.frame_stack={frames:2}"),
        tiny("Springs", "her", "sac", FAULTY),
        ROUTE,
    ],
)
def test_a_run_resumes_exactly_without_its_dataset_and_counts_only_its_own_episodes(overrides, monkeypatch):
    overrides = [*overrides, "total_steps=60", "eval.episodes=1", "scene=null"]
    trained("teacher", overrides, "total_steps=2")
    dataset = record("teacher", "out=set", "episodes=12", "noise=0.5")
    monkeypatch.setattr(off_policy, "PRETRAINING_SERIES", 4)
    alone = trained("alone", overrides, *DEMOS)
    with monkeypatch.context() as patch:  # The first stop comes between two series of pretraining.
        pretrain = off_policy.TunedOffPolicy.pretrain
        patch.setattr(
            off_policy.TunedOffPolicy,
            "pretrain",
            lambda *given: (pretrain(*given), signal.raise_signal(signal.SIGTERM)),
        )
        assert train("run", overrides, *DEMOS) == 143
    shutil.rmtree("set")
    if FAULTY in overrides:
        with monkeypatch.context() as patch:
            patch.setenv("TOY_FAULT", "raise:25")
            assert train("run", overrides, *DEMOS) == 1
    assert resume("run") == 0
    assert_same_run("run", alone)
    assert_logs_agree("run")
    assert (info("run")["steps"], info("run")["demo_steps"]) == (60, dataset.total_steps)
    assert sum(int(episode["length"]) for episode in rows("run", "episodes")) <= 60
    assert float(rows("run", "metrics")[-1]["train/n_updates"]) == 6 + 40 // 5


@pytest.mark.slow
def test_a_run_that_died_before_any_checkpoint_starts_again_from_its_own_copy(monkeypatch, capsys):
    overrides = tiny("Point", "her", "td3", FAULTY, *SHORT, *DEMOS)
    stored("set", env := make_env("toy_run_envs:Point-v0"), episodes_of(env))
    alone = trained("runs/alone", overrides)
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "raise:3")
        assert train("run", overrides) == 1
    shutil.rmtree("set")
    stored("set", env, episodes_of(env, count=1))
    assert_same_run(trained("run", overrides), alone)
    Path("run/demonstrations.npz").write_bytes(b"")
    assert resume("run", "total_steps=80") == 2
    assert "demonstrations.npz' is missing or damaged" in capsys.readouterr().err

    trained("runs/without", overrides, "demos.source=null")
    monkeypatch.setattr(figures, "write_figures", lambda *_: {})
    assert exit_status(["report", "runs"]) == 0
    assert "Demonstrated steps" in capsys.readouterr().out
    with Path("report/summary.csv").open() as file:
        assert {row["config.demos.source"]: float(row["demo_steps"]) for row in csv.DictReader(file)} == {
            "set": 21,
            "null": 0,
        }


@pytest.mark.slow
def test_demonstrations_teach_a_task_before_the_first_step():
    stored("set", env := make("Puck"), episodes_of(env, to_goal, count=20))
    overrides = (*SMALL, "total_steps=1")
    assert info(trained("with", overrides, "demos.source=set"))["last_eval"]["success_rate"] >= 0.9
    assert info(trained("without", overrides))["last_eval"]["success_rate"] <= 0.2


@pytest.mark.slow
def test_misleading_demonstrations_stop_being_cloned_and_the_task_is_learnt():
    stored("set", env := make("Puck"), episodes_of(env, lambda observation: -to_goal(observation), count=20))
    overrides = (*SMALL, "demos.source=set", "total_steps=1500", "algo.learning_starts=100", "log.every=1500")
    assert info(trained("run", overrides))["last_eval"]["success_rate"] >= 0.9
    assert float(rows("run", "metrics")[-1]["train/cloning_error"]) < 0.5  # On the demonstrations it would be near 4.
