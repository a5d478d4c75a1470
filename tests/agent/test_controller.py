"""In the bare env, a controller and an exported file give the actions that an evaluation gives."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from tiny_runs import trained, unregistered

import graphher_cli
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.errors import UsageError

FIXTURES = Path(__file__).parents[1] / "fixtures" / "da768c8"


def columns(where, achieved, desired, *more):
    goal = f"env.goal={{achieved:{achieved},desired:{desired},tolerance:0.1}}"
    return unregistered("Columns", "td3", "mlp", "scene=null", f"env.kwargs.where={where}", goal, *more)


HISTORY = ("env.action_repeat=2", "pipeline.env.frame_stack={frames:2}", "pipeline.env.time_feature={max_steps:9}")
RUNS = {
    "columns": columns("columns", "[2,1]", "[-1,3]", *HISTORY),
    "info": columns("info", "[1,2]", "{info:goal}"),
    "offset": columns("key", "{key:state,columns:[1,2]}", "{offset:[0.2,0.1]}", "env.drop_keys=[mission]"),
    "mask": unregistered("Forbidden", "ppo", "mlp", "env.kwargs.mask=info"),
}


def assert_acts_as_evaluation(run, act, reset):
    saved, evaluated, acted = SavedRun(run), [], []
    watched = gymnasium.wrappers.TransformAction(saved.build_env(), lambda a: evaluated.append(a) or a, None)
    outcomes = saved.play(watched, 2, seed=0)
    env = make_env(saved.settings.env.id, saved.settings.env.kwargs)
    for episode, outcome in enumerate(outcomes):
        observation, info = env.reset(seed=episode_seed(0, EVALUATION, 0, episode))
        reset()
        for _ in range(outcome["length"]):
            acted.append(act(observation, info))
            observation, *_, info = env.step(acted[-1])
    np.testing.assert_allclose(acted, evaluated, atol=1e-5)
    assert len(np.unique(acted, axis=0)) > 1


@pytest.mark.parametrize("name", [*RUNS, "goal_columns", "found_objects"])
def test_a_controller_acts_as_evaluation_does(name, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    run = trained("run", RUNS[name]) if name in RUNS else FIXTURES / name
    act = pickle.loads(pickle.dumps(graphher_cli.load(run))).controller()
    assert_acts_as_evaluation(run, act, act.reset)
    if name in ("info", "mask"):
        act.reset()
        with pytest.raises(UsageError, match=r"second argument|action mask"):
            act(np.zeros(3))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "said"), [("columns", "once in 2"), ("info", "info['goal']"), ("offset", "start")])
def test_a_file_that_is_run_by_its_instructions_acts_as_evaluation_does(name, said):
    run = trained("run", RUNS[name])
    assert exit_status(["export", str(run)]) == 0
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    notes, kept = session.get_modelmeta().custom_metadata_map, {}
    assert said in notes["instructions"]

    def act(observation, info):
        given = observation if isinstance(observation, dict) else {"observation": observation}
        step = kept["step"] = kept.get("step", -1) + 1
        if step == 0:
            kept.update(desired_goal=info["goal"], start=given.get("state", np.zeros(3))[1:])
        if step % int(notes["action_repeat"]) == 0:
            feed = {one.name: (given | kept).get(one.name, np.zeros(one.shape[1:])) for one in session.get_inputs()}
            feed = {key: np.float32([value]) for key, value in feed.items()}
            feed |= {"episode_start": np.int64([step == 0])} if "episode_start" in feed else {}
            outputs = zip(session.get_outputs(), session.run(None, feed), strict=True)
            kept.update({one.name.removeprefix("next_"): value[0] for one, value in outputs})
        return kept["action"]

    assert_acts_as_evaluation(run, act, kept.clear)


@pytest.mark.slow
def test_a_released_run_exports_with_the_inputs_that_it_had():
    assert exit_status(["export", str(FIXTURES / "goal_columns"), "out=old.onnx"]) == 0
    assert {"achieved_goal", "desired_goal"} <= {
        one.name for one in onnxruntime.InferenceSession("old.onnx").get_inputs()
    }
