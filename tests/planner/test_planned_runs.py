"""Whole runs with `planner=graph`."""

from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from tiny_runs import FAULTY, assert_same_run, info, resume, tiny, train, trained
from toy_datasets import episodes_of, stored
from toy_maze_envs import THREE_DOORS, Maze

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.runs.folder import RunFolder

MANUAL = Path(__file__).parents[2] / "docs" / "planning.md"
MAZE = ["env=gym", "env.id=toy_maze_envs:Maze", "env.max_episode_steps=70", "scene=null", "planner=graph"]
MAZE += ["planning.patience=10", "eval.every=null", "eval.episodes=5", "policy.net_arch=[32,32]", "algo.batch_size=64"]
MAZE += ["buffer.horizon=10", "+pipeline.input.select.keys=[relative_goal]"]  # So it cannot learn the walls.


def graph_of(run):
    return RunFolder(run).load_model("latest")["navigator"]["graph"]


def successes(new_controller, episodes=5):
    env, count = Maze(), 0
    for seed in range(episodes):
        act, (observation, _) = new_controller(), env.reset(seed=seed)
        for _ in range(70):
            observation, *_, last = env.step(act(observation))
        count += last["is_success"]
    return count


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("maze") / "run", MAZE, "total_steps=3000", "n_envs=2")


@pytest.mark.slow
def test_waypoints_lead_a_learnt_policy_round_a_wall(run):
    assert info(run)["last_eval"]["success_rate"] == 1
    agent = graphher_cli.load(run)
    assert successes(agent.controller) == 5

    def stateless():
        return lambda observation: agent.predict(observation, deterministic=True)[0]

    assert successes(stateless) == 5
    agent.navigator = None
    assert successes(stateless) == 0


@pytest.mark.slow
def test_the_report_draws_the_routes_and_the_export_holds_the_graph(run):
    trails = RunFolder(run).load_model()["navigator"]["trails"]
    assert [trail[-1].astype(int).tolist() for trail in trails] == [[0, 2]] * 5
    assert exit_status(["report", str(run), "out=report"]) == 0
    assert len(list(Path("report/figures").glob("*_routes.png"))) == 1
    assert exit_status(["export", str(run), "out=policy.onnx"]) == 0
    session, example = onnxruntime.InferenceSession("policy.onnx"), {}
    exec(MANUAL.read_text("utf-8").split("```python")[1].split("```")[0], example)

    def exported(observation):
        waypoint = example["waypoint_finder"](session, observation["desired_goal"])(observation["achieved_goal"])
        given = observation | {"desired_goal": waypoint.astype(np.float32)}
        return session.run(None, {one.name: given[one.name][None] for one in session.get_inputs()})[0][0]

    assert successes(lambda: exported) == 5


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ddpg", "dqn"])
def test_a_stopped_run_resumes_to_the_same_graph(algo, monkeypatch):
    planning = ["planner=graph", "planning.spacing=0.05", "planning.patience=3", "planning.max_nodes=12"]
    overrides = tiny("Point", "her", algo, FAULTY, "scene=null", *planning)
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:33")
        assert train("run", overrides) == 143
    assert resume("run") == 0
    assert_same_run("run", trained("alone", overrides))
    np.testing.assert_equal(graph_of("run"), graph_of("alone"))
    assert graph_of("run")["spacing"] > 0.05


@pytest.mark.slow
def test_a_dataset_gives_the_graph_before_any_step():
    def round_the_wall(observation):
        x, y = observation["achieved_goal"]
        way = [-1, 0] if y > 2.4 else [1, 0] if x < 3.4 and y < 1 else [0, 1]
        return rng.normal(way, 0.7).clip(-1, 1).astype(np.float32)

    env, rng = gymnasium.wrappers.TimeLimit(Maze(), 60), np.random.default_rng(0)
    source = stored("data", env, episodes_of(env, round_the_wall, count=10))
    trained("run", MAZE, f"demos.source={source}", "offline.updates=1500", "planning.patience=30")
    assert info("run")["steps"] == 0
    assert info("run")["last_eval"]["success_any_step"] == 1


@pytest.mark.slow
def test_a_run_says_so_and_does_without_if_the_layout_changes(capsys):
    layouts = f"env.kwargs.layouts={THREE_DOORS}".replace(" ", "")
    trained("run", MAZE, layouts, "total_steps=5000", "n_envs=2", "eval.episodes=1")
    assert "layout changes between episodes" in capsys.readouterr().err
    assert graphher_cli.load("run").navigator is None


@pytest.mark.slow
def test_probes_stay_within_discrete_goals():
    run = trained("run", ["env=bit_flip", "env.kwargs.n_bits=6", "planner=graph"], "total_steps=100", "eval.episodes=0")
    ends = [trip["end"] for trip in RunFolder(run).load_checkpoint(print)["planner"]["trips"] if trip["end"]]
    assert ends
    assert set(np.ravel(ends)) <= {0, 1}


def test_a_run_that_cannot_plan_is_refused(capsys):
    assert train("run", MAZE, "buffer=replay") == 2
    assert "Use buffer=her" in capsys.readouterr().err
    assert train("run", tiny("Springs", "her", "td3", "planner=graph")) == 2
    assert "one vector" in capsys.readouterr().err
