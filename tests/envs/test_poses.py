"""Goals with rotations, graded rewards and absolute targets, from their parts to a run on Push-T."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from scipy.spatial.transform import Rotation
from tiny_runs import rows, train, trained, unregistered
from toy_part_envs import Columns

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.goal_wrapper import GoalWrapper, Place
from graphher_cli.runs.folder import RunFolder
from graphher_cli.spaces.poses import Pose
from graphher_cli.training.absolute_targets import step_action

PUSH = ("env=pusht", "seed=0", "policy.net_arch=[8]", "algo.batch_size=8", "eval.episodes=0")


@pytest.mark.parametrize("symmetry", [1, 4])
def test_a_gap_is_the_shortest_turn_to_an_orientation_that_looks_the_same(symmetry):
    rng = np.random.default_rng(0)
    goals = rng.normal(0, 4, (2, 50, 6))
    pose = Pose(angles=[1], quaternion=[5, 2, 3, 4], symmetry=symmetry, radius=3)
    gap = pose.gap(*goals)
    achieved, desired = map(Rotation.from_quat, goals[..., 2:])
    alike = 2 * np.pi * np.arange(symmetry) / symmetry
    turns = np.array([(achieved.inv() * desired * Rotation.from_rotvec([0, 0, z])).as_rotvec() for z in alike])
    shortest = turns[np.linalg.norm(turns, axis=2).argmin(0), range(50)]
    shift, angle = (goals[1] - goals[0]).T[:2]
    wrapped = np.angle(np.exp(1j * symmetry * angle)) / symmetry
    np.testing.assert_allclose(gap, np.column_stack([shift, 3 * wrapped, 3 * shortest, 0 * shift]), atol=1e-6)
    np.testing.assert_allclose(pose.gap(*torch.from_numpy(goals), torch), gap, atol=1e-9)


@pytest.mark.parametrize("tolerance", [0.1, [0.1, 0.1]])
def test_a_graded_reward_is_the_share_of_the_tests_that_are_met(tolerance):
    env = GoalWrapper(Columns(), Place(columns=[1, 2]), Place(columns=[3, 4]), tolerance, pose=Pose([1]), levels=3)
    desired = np.array([[0.05, 2 * np.pi], [0, 0.2 - 2 * np.pi], [0.8, 0], [0, 1]])
    np.testing.assert_allclose(env.compute_reward(0 * desired, desired, None), [0, -1 / 3, -2 / 3, -1])


@pytest.mark.parametrize(
    ("more", "message"),
    [("env.goal.angles=[2]", "from 0 to 1"), ("env.goal.angles=[0] scene={effector:{position:[0,1]}}", "one angle")],
)
def test_rotations_that_do_not_fit_are_refused(more, message, capsys):
    goal = "env.goal={achieved:[1,2],desired:[3,4],tolerance:0.1}"
    assert train("run", unregistered("Columns", "td3", "mlp", goal, *more.split())) != 0
    assert message in capsys.readouterr().err


def test_steps_in_an_uneven_range_are_not_taken_for_targets():
    bare = Columns()
    bare.action_space = spaces.Box(-1, np.float32([2, 1]))
    arguments, steps = step_action(GoalWrapper(bare, Place(columns=[1, 2]), Place(columns=[3, 4]), 0.1))
    assert arguments is None and steps


@pytest.mark.slow
def test_a_policy_steps_from_the_effector_in_the_objects_frame_also_as_a_file_and_in_a_dataset():
    overrides = (*PUSH, "env.id=graphher/PushL-v0", "algo.learning_starts=20", "env.max_episode_steps=20")
    run = trained("run", overrides, "total_steps=60")
    assert RunFolder(run).read_config()["pipeline"]["action"]["step_action"]["columns"] == [0, 1]
    trained(run, overrides, "total_steps=70")  # The same command extends it.
    act = graphher_cli.load(run).controller()

    def step(turn, shift):
        """The policy's step in a world that was turned and shifted, turned back."""
        matrix = Rotation.from_rotvec([0, 0, turn]).as_matrix()[:2, :2]
        effector, block, goal = np.array([[60, -20], [0, 10], [30, 40]]) @ matrix.T + shift
        act.reset()
        target = act(np.array([*effector, *block, (1 + turn) % (2 * np.pi)]), {"goal_pose": [*goal, 0.5 + turn]})
        return (target - effector) @ matrix

    assert 0.1 < np.linalg.norm(step(0, 256)) < 64
    np.testing.assert_allclose(step(-2, 200), step(0, 256), atol=0.01)

    assert exit_status(["export", str(run)]) == 0  # This compares the file with the policy.
    assert "observation" in [one.name for one in onnxruntime.InferenceSession(run / "policy.onnx").get_inputs()]
    assert exit_status(["record", str(run), "out=demos", "episodes=2"]) == 0
    piece = "pipeline.action.step_action={columns:[0,1],step:64}"
    assert exit_status(["check", *overrides, "demos.source=demos", piece]) == 0


@pytest.mark.slow
def test_only_a_mirror_that_the_shape_has_is_kept(monkeypatch):
    monkeypatch.setattr("graphher_cli.training.symmetry.FIRST_TEST", 800)
    run = trained("run", PUSH, "total_steps=850", "algo.learning_starts=800")
    last = [row for row in rows(run, "metrics") if row["symmetry/mirror_x"]][-1]
    assert [float(last[f"symmetry/mirror_{axis}"]) for axis in "xy"] == [1, 0]


@pytest.mark.pybullet
def test_panda_flip_rewards_a_batch_as_it_does_each_pair():
    with make_env("panda_gym:PandaFlip-v3") as env:
        goals = Rotation.random(200, 0).as_quat().reshape(2, 100, 4)
        each = [env.unwrapped.task.compute_reward(*pair, {}) for pair in zip(*goals, strict=True)]
        assert env.unwrapped.compute_reward(*goals, {}).tolist() == each and len(set(map(float, each))) == 2
