"""Symmetries are tested on a run's own steps, and dropped when they fail."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scene_envs import Pusher
from tiny_runs import assert_same_run, resume, rows, same_weights, trained, weights

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.training import symmetry

# Short episodes of random steps show a flaw as well as a policy's do, and cost little.
QUICK = "policy.net_arch=[8] algo.batch_size=8 algo.learning_starts=1900 algo.gradient_steps=2 total_steps=2100"
QUICK = (*QUICK.split(), "eval.episodes=1", "eval.every=2100", "log.every=100")
SCENE = "scene={tolerance:40,effector:{position:[0,1],actions:[0,1]},mirrors:{x:500,y:500},anywhere:true,play:false}"
FLAWED = (
    "env.id=scene_envs:Flawed-v0",
    "env.max_episode_steps=15",
    "buffer=her",
    "buffer.keep_extra_reward=true",
    *QUICK,
)
MIRRORS = [
    f"pipeline.learner.mirror_{name}={{piece:mirror,centre:500,negate:{{action:[{axis}]}},"
    f"positions:{{observation:[{axis}],achieved_goal:[{axis}],desired_goal:[{axis}]}}}}"
    for axis, name in enumerate("xy")
]
SHIFTS = [
    f"pipeline.learner.shift_{name}={{piece:shift,distance:150,"
    f"positions:{{observation:[{axis}],achieved_goal:[{axis}],desired_goal:[{axis}]}}}}"
    for axis, name in enumerate("xy")
]


def dropped(run):
    values = {
        name.removeprefix("symmetry/"): value for name, value in rows(run, "metrics")[-1].items() if "symm" in name
    }
    assert values
    return {name for name, value in values.items() if not float(value)}


@pytest.fixture(scope="module", autouse=True)
def margin_of_a_long_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(symmetry, "MARGIN_STEPS", 0)
        yield


@pytest.fixture(scope="module")
def hole_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("hole") / "run", FLAWED, SCENE, "env.kwargs.flaw=hole")


def test_a_hole_ends_the_symmetries_that_it_breaks(hole_run):
    # Near the start, the heading hints at where the hole is.
    assert dropped(hole_run) - {"withheld_heading"} == {"withheld_place", "mirror_x"}


@pytest.mark.parametrize(
    ("flaw", "broken"),
    [
        ("wind", {"withheld_heading", "mirror_x"}),
        ("wall", {"withheld_place", "withheld_heading", "mirror_x"}),  # It blocks one direction only.
        ("toll", {"withheld_place", "mirror_x"}),
    ],
)
def test_other_flaws_end_theirs_and_the_console_says_so(flaw, broken, capfd):
    assert dropped(trained("run", FLAWED, SCENE, f"env.kwargs.flaw={flaw}")) == broken
    assert "contradicts mirror_x" in capfd.readouterr().err


def test_true_symmetries_stand_and_testing_them_changes_no_weight(monkeypatch):
    tested = trained("tested", FLAWED, SCENE, "env.kwargs.flaw=none")
    monkeypatch.setattr(symmetry, "FIRST_TEST", 10**6)
    assert not dropped(tested)
    assert same_weights(weights(tested), weights(trained("untested", FLAWED, SCENE, "env.kwargs.flaw=none")))


@pytest.mark.parametrize(("pieces", "flaw", "broken"), [(MIRRORS, "hole", "mirror_x"), (SHIFTS, "wall", "shift_x")])
def test_hand_written_pieces_are_tested_too(pieces, flaw, broken):
    assert dropped(trained("run", FLAWED, "scene=null", *pieces, f"env.kwargs.flaw={flaw}")) == {broken}


def test_a_hand_written_frame_gives_its_heading_back_in_a_wind():
    columns = "pipeline.env.scene_columns={append_offset_from:[0,1]}"
    frame = "pipeline.input.frame={before:normalise,heading:[2,3],vectors:{observation:[[2,3]],action:[[0,1]]}}"
    select = "pipeline.input.select={before:normalise,keys:[observation],indices:{observation:[2,3]}}"
    run = trained("run", FLAWED, "scene=null", columns, frame, select, "env.kwargs.flaw=wind")
    assert dropped(run) == {"withheld_heading"}
    assert "withheld_heading" in graphher_cli.load(run).policy.input_space.spaces


@pytest.mark.parametrize(("negated", "broken"), [("[1,2]", set()), ("[2]", {"mirror"})])
def test_a_mirror_without_goals_stands_only_if_it_is_right(negated, broken):
    mirror = f"pipeline.learner.mirror={{negate:{{observation:{negated},action:[0]}}}}"
    assert dropped(trained("run", ("env=pendulum", "algo=td3", "scene=null", mirror, *QUICK))) == broken


@pytest.mark.parametrize(("negated", "broken"), [("[0]", set()), ("[]", {"mirror"})])
def test_a_mirror_of_a_graphs_nodes_stands_only_if_it_mirrors_their_actions(negated, broken, monkeypatch):
    monkeypatch.setattr(symmetry, "FIRST_TEST", 500)
    columns = f"graph.nodes:[0],achieved_goal:[0],desired_goal:[0],action:{negated}"
    small = "policy.width=8 policy.depth=1 algo.learning_starts=600 total_steps=550 env.max_episode_steps=10"
    run = ("env=spring_network", "buffer=her", "scene=null", "eval.episodes=0", *small.split())
    assert dropped(trained("run", run, f"pipeline.learner.mirror={{negate:{{{columns}}}}}")) == broken


@pytest.mark.slow
def test_the_symmetries_of_a_focus_on_several_objects_are_tested(monkeypatch):
    monkeypatch.setattr(symmetry, "FIRST_TEST", 300)
    short = "curriculum=[] env.per_env_kwargs=[] n_envs=1 env.max_episode_steps=20 total_steps=320"
    assert "mirror_y" not in dropped(
        trained("run", ("env=fetch_rearrange", *QUICK, *short.split(), "env.kwargs.n_objects=2"))
    )


def moved(observation, offset):
    return {key: value + offset for key, value in observation.items()}


def test_after_the_drop_the_saved_and_the_exported_policy_see_where_they_are(hole_run):
    import onnxruntime

    run = shutil.copytree(hole_run, Path("run"))
    assert exit_status(["export", "run"]) == 0
    session, agent = onnxruntime.InferenceSession(run / "policy.onnx"), graphher_cli.load(run)
    start, _ = Pusher().reset(seed=0)
    actions = [agent.predict(moved(start, offset), deterministic=True)[0] for offset in (0, 80)]
    assert np.abs(actions[0] - actions[1]).max() > 1e-3
    inputs = {i.name: moved(start, 80)[i.name][None].astype(np.float32) for i in session.get_inputs()}
    assert session.run(None, inputs)[0][0] == pytest.approx(actions[1], abs=1e-4)


def test_a_run_resumes_exactly_before_a_drop_and_while_its_inputs_fade_in():
    common = (*FLAWED, SCENE, "env.kwargs.flaw=hole", "eval.every=700")
    whole, parts = trained("whole", common, "total_steps=2200"), trained("parts", common, "total_steps=1400")
    assert resume(parts, "total_steps=2100") == 0
    assert 0 < weights(parts)["pipeline.withheld_place.strength"] < 1
    assert resume(parts, "total_steps=2200") == 0
    assert_same_run(parts, whole)


def test_init_from_takes_weights_that_were_trained_without_withheld_inputs():
    short = (*FLAWED, SCENE, "env.kwargs.flaw=none", "total_steps=50")
    without = [f"pipeline.input.withheld_{name}=null" for name in ("place", "heading")]
    runs = trained("first", short, *without), trained("second", short, "init_from=first", "seed=1")
    first, second = (graphher_cli.load(run).predict(Pusher().reset(seed=0)[0], deterministic=True)[0] for run in runs)
    assert second == pytest.approx(first, abs=1e-6)
