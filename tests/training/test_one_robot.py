"""Envs that all drive one robot, or one simulator."""

import pytest
from tiny_runs import (
    assert_logs_agree,
    assert_same_run,
    info,
    resume,
    rows,
    same_weights,
    tiny,
    train,
    trained,
    weights,
)
from toy_run_envs import ROBOT

ONE = tiny("Robot", "replay", "td3", "n_envs=1")
IN_TRAINING_ENV = "eval.in_training_env=true"


@pytest.fixture(autouse=True)
def fresh_robot():
    ROBOT.connections = ROBOT.most_connections = ROBOT.jumps = 0


def test_without_evaluation_one_env_is_open_at_a_time():
    trained("run", ONE, "eval.episodes=0", "total_steps=30")
    assert (ROBOT.most_connections, ROBOT.connections) == (1, 0)


def test_evaluating_in_the_training_env_opens_no_other_and_changes_nothing_that_is_learnt():
    run = trained("run", ONE, IN_TRAINING_ENV)
    assert (ROBOT.most_connections, ROBOT.connections, ROBOT.jumps) == (1, 0, 0)
    # Episodes end on steps 42 and 84, within the rollouts that end on 45 and 85.
    assert [row["step"] for row in rows(run, "metrics") if row["eval/return"]] == ["45", "85", "120"]
    assert_logs_agree(run)
    unevaluated = trained("unevaluated", ONE, "eval.episodes=0")
    assert same_weights(weights(run), weights(unevaluated))
    assert rows(run, "episodes") == rows(unevaluated, "episodes")


@pytest.mark.slow
@pytest.mark.parametrize(("buffer", "algo"), [("her", "ddpg"), ("rollout", "ppo")])
def test_a_signal_during_such_an_evaluation_leaves_no_trace(buffer, algo, monkeypatch):
    overrides = tiny("Point", buffer, algo, "n_envs=1", "env.kwargs.faulty=evaluation", IN_TRAINING_ENV)
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:1")
        assert train("run", overrides) == 143
    assert info("run")["steps"] in (40, 45, 50)
    assert resume("run") == 0
    assert_same_run("run", trained("whole", overrides))


def test_evaluating_in_a_worker_is_refused(capsys):
    assert train("run", ONE, IN_TRAINING_ENV, "workers=true") == 2
    assert "needs workers=false" in capsys.readouterr().err
