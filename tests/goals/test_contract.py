"""The goal contract on real env families, and its verdicts on broken envs."""

import numpy as np
import pytest
from toy_goal_envs import filled_buffer

import graphher_cli
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError


def assert_rewards_match_single_calls(env, buffer):
    sample = buffer.sample(60)
    pairs = zip(sample.next_observations["achieved_goal"], sample.observations["desired_goal"], strict=True)
    expected = [env.unwrapped.compute_reward(a.double().numpy(), d.double().numpy(), {}) for a, d in pairs]
    assert sample.rewards[:, 0].tolist() == expected and len(set(expected)) == 2
    return sample


@pytest.mark.parametrize("env_id", ["FetchReach-v4", "HandReach-v3", "HandManipulatePen-v1"])
def test_fetch_and_hand_pay_minus_one_or_zero_and_never_terminate(env_id):
    env = make_env(env_id, max_episode_steps=15)
    buffer = filled_buffer(env, 30)
    facts = buffer.contract.facts
    assert (facts.success_key, facts.reward_range, facts.info_keys) == ("is_success", [-1, 0], [])
    assert facts.reward_batched == ("Pen" not in env_id)
    assert not assert_rewards_match_single_calls(env, buffer).dones.any()


@pytest.mark.parametrize(("env_id", "continuing"), [("PointMaze_UMaze-v3", False), ("AntMaze_UMaze-v5", True)])
def test_mazes_pay_zero_or_one_and_end_as_they_are_told(env_id, continuing):
    env = make_env(env_id, {"continuing_task": continuing}, 60)
    buffer = filled_buffer(env, 60)
    assert (buffer.contract.facts.success_key, buffer.contract.facts.reward_range) == ("success", [0, 1])
    sample = assert_rewards_match_single_calls(env, buffer)
    assert sample.dones.tolist() == (sample.rewards * (not continuing)).tolist()


def test_a_maze_that_moves_its_goal_on_success_passes_the_contract():
    env = make_env("PointMaze_Open-v3", {"reset_target": True, "maze_map": [[1] * 4, [1, 0, 0, 1], [1] * 4]}, 300)
    buffer = filled_buffer(env, 900)
    goals = buffer.store.table.rows.held()[0]["desired_goal"]
    assert len(np.unique(goals, axis=0)) > 3
    assert not assert_rewards_match_single_calls(env, buffer).dones.any()


@pytest.mark.slow
@pytest.mark.pybullet
@pytest.mark.parametrize(("env_id", "batched"), [("PandaPush-v3", True), ("PandaFlip-v3", False)])
def test_panda_passes_the_contract_though_flip_rewards_a_batch_pair_by_pair(env_id, batched):
    env = make_env(f"panda_gym:{env_id}", max_episode_steps=10)
    env.unwrapped.compute_reward = env.unwrapped.task.compute_reward  # This undoes our repair of Flip's.
    buffer = filled_buffer(env, 30, ends_on_success=True)
    sample = assert_rewards_match_single_calls(env, buffer)
    env.close()
    assert buffer.contract.facts.reward_batched == batched
    assert sample.dones.tolist() == (sample.rewards + 1).tolist()


@pytest.mark.slow
def test_parking_passes_the_contract_with_its_dense_reward_and_nested_info():
    env = make_env("highway_env:parking-v0", max_episode_steps=10)
    buffer = filled_buffer(env, 20)
    sample = buffer.sample(100)
    goals = sample.next_observations["achieved_goal"].numpy(), sample.observations["desired_goal"].numpy()
    np.testing.assert_allclose(sample.rewards[:, 0], env.unwrapped.compute_reward(*goals, {}), atol=1e-3)
    assert buffer.store.infos is None


def test_ant_maze_v3_keeps_its_live_goal():
    env = make_env("AntMaze_UMaze-v3", max_episode_steps=10)
    buffer = filled_buffer(env, 15)
    goal = env.unwrapped.goal.copy()
    buffer.contract.functions.terminated(goal, goal, {})
    buffer.sample(50)
    assert np.array_equal(env.unwrapped.goal, goal) and not buffer.contract.ends_on_success


@pytest.mark.slow
def test_the_kitchens_nested_goals_count_tasks_without_changing_the_env():
    env = make_env("FrankaKitchen-v1", {"tasks_to_complete": ["microwave", "kettle"]}, 4)
    buffer = filled_buffer(AdaptedEnv(env), 8)
    assert buffer.sample(50).rewards.max() == 2 and buffer.contract.facts.reward_range == [0, 2]
    assert not buffer.contract.facts.reward_batched and not env.unwrapped.step_task_completions


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("NoReward", None, "needs the env to have compute_reward"),
        ("Abstract", None, "compute_reward is not implemented"),
        ("TwoArguments", None, "compute_reward raised TypeError.*achieved goal, desired goal and info"),
        ("RewardPerAxis", None, r"compute_reward gave shape \(2,\) for one step"),
        ("Rescaled", None, r"disagrees with step\(\).*gives -1, but the env gave -10"),
        ("OwnGoal", None, "same reward whether or not"),
        ("Respaced", "+env.kwargs.shape=[3]", r"achieved_goal has shape \(2,\) and desired_goal \(3,\)"),
        ("Respaced", "+env.kwargs.dtype=int64", "desired_goal of int64 cannot hold"),
        ("NoGoals", None, "with achieved_goal and desired_goal, but this one has the keys body.at"),
        ("Puck", "algo.buffer_size=10", "episode of 20 steps does not fit"),
    ],
)
def test_a_broken_goal_env_is_refused_with_its_cause_before_anything_is_written(name, override, message, tmp_path):
    overrides = ["env=gym", f"env.id=toy_goal_envs:{name}-v0", "buffer=her", *filter(None, [override])]
    with pytest.raises(UsageError, match=message):
        graphher_cli.train(overrides)
    assert not list(tmp_path.iterdir())
