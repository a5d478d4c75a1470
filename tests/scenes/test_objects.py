"""Many objects: the cube tasks, the focus on one, the graph of all, and hindsight for each."""

import numpy as np
import pytest
from cube_controller import build_tower
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from scene_envs import inspected
from scipy.spatial.distance import cdist, pdist
from tiny_runs import assert_same_run, resume, trained
from toy_goal_envs import filled_buffer, make

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError
from graphher_cli.goals.rewards import Objects

STACK, REARRANGE = "graphher/FetchStack-v0", "graphher/FetchRearrange-v0"
SHORT = ("buffer=her", "total_steps=120", "n_envs=1", "eval.episodes=0", "algo.learning_starts=100", "curriculum=[]")
SHORT += ("algo.batch_size=8", "algo.gradient_steps=1", "algo.train_freq=10", "env.kwargs.n_objects=2")
SHORT += ("log.every=10", "algo.final_learning_rate=null", "env.per_env_kwargs=[]")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("env_id", [STACK, REARRANGE])
def test_the_cube_tasks_are_as_documented(env_id):
    env = make_env(env_id, {"n_objects": [2, 8]})
    check_env(env.unwrapped, skip_render_check=True)
    counts = set()
    for seed in range(30):
        observation, _ = env.reset(seed=seed)
        hand, starts, goals = observation["observation"][:2], observation["achieved_goal"], observation["desired_goal"]
        counts.add(len(starts))
        assert np.abs(np.vstack([starts, goals])[:, :2] - hand).max() <= 0.151
        assert pdist(starts).min() >= 0.075
        if env_id == STACK:
            assert cdist(goals[:1], starts).min() >= 0.075
            assert np.diff(goals, axis=0) == pytest.approx(np.tile([0, 0, 0.05], (len(goals) - 1, 1)))
        else:
            assert pdist(goals).min() >= 0.075
    assert counts == set(range(2, 9))
    tolerance, missed = 0.03 if env_id == STACK else 0.05, goals.copy()
    missed[:2, 0] += [1.01 * tolerance, 0.99 * tolerance]
    assert env.unwrapped.compute_reward(np.array([missed, goals]), np.array([goals, goals]), {}).tolist() == [-1, 0]


@pytest.mark.slow
@pytest.mark.gl
def test_a_scripted_controller_builds_the_tower_and_it_is_drawn():
    with make_env(STACK, {"n_objects": 4, "render_mode": "rgb_array", "width": 64, "height": 64}) as env:
        env.reset(seed=0)
        before = env.render()
        assert build_tower(env, 0)["is_success"]
        assert before.shape == (64, 64, 3) and (before != env.render()).mean() > 0.02


def permuted(observation, order):
    nodes, edges, links = observation["objects"]
    graph = spaces.GraphInstance(nodes[order], edges, np.argsort(order)[links])
    return (
        observation | {"objects": graph} | {key: observation[key][order] for key in ("achieved_goal", "desired_goal")}
    )


@pytest.mark.slow
@pytest.mark.parametrize(("task", "focus"), [("stack", True), ("rearrange", True), ("stack", False)])
def test_one_policy_takes_any_count_in_any_order_and_resumes(task, focus):
    overrides = [f"env=fetch_{task}", *SHORT, f"scene={{objects:{{focus:{focus}}}}}"]
    run = trained("run", overrides, "total_steps=110")
    assert resume(run, "total_steps=120") == 0
    assert_same_run(run, trained("whole", overrides))
    agent, env, actions = graphher_cli.load(run), make_env(REARRANGE, {"n_objects": [4, 7]}), []
    for seed in range(6):
        observation, _ = env.reset(seed=seed)
        order = np.random.default_rng(seed).permutation(len(observation["achieved_goal"]))
        actions.append(agent.predict(observation, deterministic=True)[0])
        assert agent.predict(permuted(observation, order), deterministic=True)[0] == pytest.approx(
            actions[-1], abs=1e-5
        )
    assert np.ptp(actions, axis=0).max() > 1e-3
    assert exit_status(["export", "run"]) == 0  # It compares the file's actions with the policy's.


@pytest.mark.slow
@pytest.mark.pybullet
def test_the_objects_of_a_flat_observation_are_found():
    scene = inspected("env.id=panda_gym:PandaStack-v3", "buffer=her")[0].scene
    assert scene["objects"]["columns"] == [list(range(7, 19)), list(range(19, 31))]
    assert scene["effector"]["position"] == [0, 1, 2] and scene["found_in"] <= 500


@pytest.mark.slow
@pytest.mark.pybullet
def test_a_few_knocks_that_tilt_an_object_do_not_refute_a_true_mirror():
    assert "mirror_y" in inspected("env=panda_stack", "buffer=her")[0].pipeline.learner


@pytest.mark.parametrize("apart", [True, False])
def test_each_objects_goal_comes_from_a_step_of_its_own_and_earns_its_own_credit(apart):
    objects = Objects(size=2, relabel_apart=apart, credit_within=0.05)
    buffer = filled_buffer(make("Puck", shape=(4,)), objects=objects, n_sampled_goal=10_000)
    batch = buffer.sample(400)
    achieved, goals = (
        batch.next_observations[key].numpy().reshape(-1, 2, 2) for key in ("achieved_goal", "desired_goal")
    )
    assert batch.rewards.ravel().tolist() == (-(np.linalg.norm(achieved - goals, axis=2) > 0.05).sum(1)).tolist()
    seen = buffer.sample(5000).next_observations["achieved_goal"].numpy()
    assert all(cdist(goals[:, index], seen.reshape(-1, 2, 2)[:, index]).min(1).max() == 0 for index in range(2))
    whole = (cdist(goals.reshape(-1, 4), seen).min(1) == 0).mean()
    assert whole < 0.5 if apart else whole == 1


def test_goals_that_do_not_divide_into_objects_are_refused():
    with pytest.raises(UsageError, match="cannot divide"):
        filled_buffer(make("Puck", shape=(4,)), objects=Objects(size=3))
