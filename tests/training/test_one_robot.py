"""Envs that all drive one robot, or one simulator."""

import gymnasium
import numpy as np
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
from toy_run_envs import ROBOT, Point

ONE = tiny("Robot", "replay", "td3", "n_envs=1")
IN_TRAINING_ENV = "eval.in_training_env=true"
TRAINS = "env.per_env_kwargs=[{trains:true}]"


@pytest.fixture(autouse=True)
def fresh_robot():
    ROBOT.connections = ROBOT.most_connections = ROBOT.jumps = 0


def test_without_evaluation_one_env_is_open_at_a_time():
    trained("run", ONE, "eval.episodes=0", "total_steps=30")
    assert (ROBOT.most_connections, ROBOT.connections) == (1, 0)


@pytest.fixture(scope="module")
def unevaluated(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("unevaluated") / "run", ONE, "eval.episodes=0")


def evaluated_steps(run):
    return [int(row["step"]) for row in rows(run, "metrics") if row["eval/return"]]


@pytest.mark.parametrize(("override", "connections"), [(IN_TRAINING_ENV, 1), (TRAINS, 2)])
def test_evaluations_wait_for_the_episodes_end_and_change_nothing_that_is_learnt(override, connections, unevaluated):
    run = trained("run", ONE, override)
    assert (ROBOT.most_connections, ROBOT.connections, ROBOT.jumps) == (connections, 0, 0)
    assert evaluated_steps(run) == [45, 85, 120]  # Episodes end on steps 42 and 84, and rollouts on 45 and 85.
    assert_logs_agree(run)
    assert same_weights(weights(run), weights(unevaluated))
    assert rows(run, "episodes") == rows(unevaluated, "episodes")


@pytest.mark.parametrize(("start", "buffer", "algo"), [("home", "replay", "td3"), ("anywhere", "rollout", "a2c")])
def test_no_step_spans_an_evaluation_however_the_robot_resets(start, buffer, algo):
    variant = "eval.variants={again:{}}"
    run = trained("run", tiny("Robot", buffer, algo, "n_envs=1", TRAINS, f"env.kwargs.start={start}", variant))
    assert (ROBOT.jumps, len(evaluated_steps(run))) == (0, 3)


def coarse(env):
    return gymnasium.wrappers.TransformObservation(env, lambda at: np.floor(4 * at + 0.5), env.observation_space)


def test_a_robot_whose_sensor_is_coarse_is_waited_for():
    sensor = f"env.wrappers=[{{_target_:{__name__}.coarse}}]"
    assert evaluated_steps(trained("run", ONE, TRAINS, "env.kwargs.start=home", sensor)) == [45, 85, 120]
    assert ROBOT.jumps == 0


@pytest.mark.slow
def test_a_robot_that_a_worker_drives_is_waited_for_too():
    run = trained("run", tiny("RemoteRobot", "replay", "td3", "n_envs=1", "workers=true", TRAINS))
    assert evaluated_steps(run) == [45, 85, 120]


def test_several_training_envs_on_one_robot_are_refused(capsys):
    assert train("run", ONE, "n_envs=2") != 0
    assert "share one robot" in capsys.readouterr().err


class Breezy(Point):
    """All instances draw their noise from one generator, which each reset seeds."""

    random = np.random.RandomState()

    def reset(self, *, seed=None, options=None):
        self.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action + self.random.normal(0, 0.05, 2))


def test_envs_that_share_only_a_random_generator_are_no_one_robot():
    own = [f"env.id={__name__}:Breezy", "env.max_episode_steps=7"]
    assert evaluated_steps(trained("run", tiny("Point", "replay", "td3", *own))) == [40, 80, 120]


@pytest.mark.parametrize(("each", "steps"), [("[{},{size:2}]", [50, 90, 120]), ("[]", [40, 80, 120])])
def test_of_several_unseeded_envs_only_one_that_alone_is_like_the_evaluations_is_waited_for(each, steps):
    overrides = tiny("Point", "replay", "td3", "env.kwargs.noisy=true", f"env.per_env_kwargs={each}")
    assert evaluated_steps(trained("run", overrides)) == steps


def test_separate_envs_are_evaluated_on_time():
    assert evaluated_steps(trained("run", tiny("Point", "replay", "td3", "n_envs=1"))) == [40, 80, 120]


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
