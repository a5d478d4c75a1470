"""Scenes are found from an env's public interface, whatever its columns' order and units."""

import numpy as np
import pytest
from scene_envs import Bulldozer, Disguised

from graphher_cli.config.request import Request
from graphher_cli.envs.factory import make_env
from graphher_cli.finder.finding import NoScene, find_scene
from graphher_cli.finder.steps import MAX_STEPS, Trials
from graphher_cli.scenes.scene import Scene

PUSHER = "scene_envs:Pusher-v0"


def found(env):
    trials = Trials(env, ["observation"])
    scene = find_scene(trials, lambda achieved, desired: env.unwrapped.compute_reward(achieved, desired, {}))
    assert scene.found_in == len(trials) <= MAX_STEPS
    return scene


def test_a_pusher_in_millimetres_whose_disc_is_only_in_the_goal():
    scene = found(make_env(PUSHER))
    assert (scene.tolerance, scene.effector.position, scene.effector.actions) == (40, [0, 1], [0, 1])
    assert (scene.object.position, scene.mirrors, scene.anywhere) == (None, {"x": 500, "y": 500}, True)


@pytest.mark.parametrize("seed", range(4))
def test_columns_in_any_order_and_unit_among_noise_and_actions_in_any_order_and_sense(seed):
    env = Disguised(make_env(PUSHER), seed)
    scene = found(env)
    assert env.source[scene.effector.position].tolist() == [0, 1]
    assert sorted(env.source[scene.ignore]) == list(range(2, 8))
    assert scene.effector.actions == env.action_source.tolist()
    assert sorted(scene.effector.reversed_actions) == np.flatnonzero(env.signs < 0).tolist()
    observation = env.reset(seed=0)[0]["observation"]
    start = [observation[c] * scene.scale.get(c, 1) + scene.shift.get(c, 0) for c in scene.effector.position]
    assert start == pytest.approx([500, 500], abs=12)


def test_a_column_that_differs_between_episodes_is_kept_and_rules_out_symmetries():
    scene = found(make_env(PUSHER, {"current": True}))
    assert (scene.unexplained, scene.mirrors, scene.anywhere) == ([2], {}, False)


def test_goals_to_one_side_rule_out_that_mirror_only():
    scene = found(make_env(PUSHER, {"goal_offset": 400}))
    assert (scene.mirrors, scene.anywhere) == ({"y": 500}, False)


@pytest.mark.parametrize(
    "env_id",
    ["FetchReach-v4", pytest.param("panda_gym:PandaReach-v3", marks=pytest.mark.pybullet), "PointMaze_UMaze-v3"],
)
def test_with_nothing_to_push_it_stops_within_a_hundred_steps(env_id):
    trials = Trials(make_env(env_id), ["observation"])
    with pytest.raises(NoScene, match="nothing to push"):
        find_scene(trials, trials.env.unwrapped.compute_reward)
    assert len(trials) < 100


@pytest.mark.slow
def test_what_is_found_on_fetch_is_what_its_preset_declares():
    declared = Scene.checked(Request.parse(["env=fetch_pick_and_place"]).draft().config["env"]["scene"])
    scene = found(make_env("FetchPickAndPlace-v4"))
    assert (scene.effector, scene.mirrors, scene.anywhere) == (declared.effector, declared.mirrors, True)
    for kind in ("position", "offset", "velocity", "yaw"):
        assert getattr(scene.object, kind) == getattr(declared.object, kind)
    assert scene.gripper.position == declared.gripper.position
    assert (scene.gripper.action, scene.gripper.closes) == (declared.gripper.action, declared.gripper.closes) == (3, -1)


@pytest.mark.slow
@pytest.mark.pybullet
def test_a_disguised_panda():
    env = Disguised(make_env("panda_gym:PandaPush-v3"), seed=1)
    scene = found(env)
    assert env.source[scene.effector.position].tolist() == [0, 1, 2]
    assert env.source[scene.object.position].tolist() == [6, 7, 8]
    assert scene.effector.actions == env.action_source.tolist()


@pytest.mark.slow
@pytest.mark.pybullet
def test_under_joint_control_the_effector_is_found_but_no_action_is_turned_or_mirrored():
    scene = found(make_env("panda_gym:PandaPushJoints-v3"))
    assert (scene.effector.position, scene.effector.actions, scene.mirrors) == ([0, 1, 2], None, {})


@pytest.mark.slow
@pytest.mark.pybullet
def test_an_arms_unknown_units_are_measured_to_a_few_percent():
    env = Disguised(make_env("panda_gym:PandaPush-v3"), 23)
    scene = found(env)
    columns = scene.effector.position
    assert env.source[columns].tolist() == [0, 1, 2]
    assert [scene.scale[column] * env.units[column] for column in columns[:2]] == pytest.approx([1, 1], abs=0.08)


def test_a_height_that_the_table_blocks_is_still_the_effectors():
    env = Disguised(make_env("FetchPush-v4"), 40)
    assert env.source[found(env).effector.position].tolist() == [0, 1, 2]


@pytest.mark.parametrize("radius", [80.0, 90.0])
def test_an_effector_that_is_far_larger_than_the_tolerance(radius, monkeypatch):
    monkeypatch.setattr(Bulldozer, "RADIUS", radius)
    scene = found(make_env("scene_envs:Bulldozer-v0"))
    assert (scene.tolerance, scene.effector.position) == (20, [0, 1]) and 70 < scene.object.reach < 110
