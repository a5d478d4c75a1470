"""Runs that learn from a dataset alone, and then perhaps go on in the env."""

import csv
import signal
from pathlib import Path

import numpy as np
import pytest
from tiny_runs import FAULTY, assert_same_run, info, resume, rows, tiny, train, trained
from toy_datasets import episodes_of, stored
from toy_goal_envs import make

import graphher_cli
from graphher_cli.algorithms import IQL
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.reports import figures
from graphher_cli.runs.folder import RunFolder


@pytest.mark.slow
def test_random_play_teaches_the_task_without_a_step_and_going_online_keeps_it(monkeypatch, capsys):
    stored("set", env := make("Puck"), episodes_of(env, count=60))
    task = ["env=gym", "env.id=toy_goal_envs:Puck-v0", "policy.net_arch=[32,32]", "algo.batch_size=64"]
    run = trained("run", task, "demos.source=set", "offline.updates=1000", "eval.every=500", "log.every=500")
    assert RunFolder(run).read_config()["algo"]["name"] == "iql"
    assert (info(run)["steps"], info(run)["offline_updates"], rows(run, "episodes")) == (0, 1000, [])
    assert info(run)["last_eval"]["success_rate"] >= 0.9 and info(run)["scene_steps"] == 0
    assert [row["step"] for row in rows(run, "metrics") if row["eval/return"]] == ["500", "1000"]

    monkeypatch.setattr(figures, "write_figures", lambda *_: {})
    assert exit_status(["report", "run"]) == 0 and "Updates to 0.9" in capsys.readouterr().out
    with Path("report/runs.csv").open() as file:
        assert float(next(csv.DictReader(file))["steps"]) == 1000

    assert graphher_cli.load(run).predict(env.reset(seed=0)[0])[0].shape == (2,)
    assert resume(run, "total_steps=200") == 0
    assert (info(run)["steps"], info(run)["last_eval"]["step"]) == (200, 1200)
    assert info(run)["last_eval"]["success_rate"] >= 0.9
    assert np.mean([int(row["success"]) for row in rows(run, "episodes")]) >= 0.8  # No step is spent at random.


@pytest.mark.slow
@pytest.mark.parametrize("more", [[FAULTY], ["eval.in_training_env=true", "n_envs=1"]])
def test_it_resumes_exactly_and_logs_by_updates_and_then_steps(more, monkeypatch, capsys):
    stored("set", env := make_env("toy_run_envs:Point-v0"), episodes_of(env))
    overrides = tiny("Point", "her", "iql", *more, "scene=null", "demos.source=set", "total_steps=30")
    overrides += ["offline.updates=50", "eval.every=20", "eval.episodes=1", "checkpoint.every=25"]
    alone, pretrain = trained("alone", overrides), IQL.pretrain
    with monkeypatch.context() as patch:
        patch.setattr(IQL, "pretrain", lambda *given: (pretrain(*given), signal.raise_signal(signal.SIGTERM)))
        assert train("run", overrides) == 143
    assert RunFolder("run").checkpoint_step() == RunFolder("run").load_model("latest")["step"] == 20
    assert resume("run") == 0
    assert_same_run("run", alone)
    assert [row["step"] for row in rows("run", "metrics")][:3] == ["20", "30", "40"]
    assert rows("run", "metrics")[-1]["step"] == "80" and int(rows("run", "episodes")[0]["step"]) > 50
    assert resume("run", "offline.updates=90") == 2 and "only while a run is offline" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["offline.updates=5"], "needs a dataset"),
        (["total_steps=0"], "nothing would be learnt"),
        (["offline.updates=5", "demos.source=set", "demos.cloning=1"], "has algo.cloning_weight"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message, capsys):
    assert train("run", ["env=gym", "env.id=toy_goal_envs:Puck-v0", "scene=null", *overrides]) == 2
    assert message in capsys.readouterr().err
