import gymnasium
import numpy as np
import pytest
from PIL import Image
from tiny_runs import assert_same_run, resume, trained

from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError


@pytest.mark.parametrize("task", ["Reach", "Push", "PickAndPlace", "Slide"])
def test_fetch_takes_the_very_same_steps(task):
    ours, stock = make_env(f"Fetch{task}-v4"), gymnasium.make(f"Fetch{task}-v4")
    assert "generate_mujoco_observations" in vars(ours.unwrapped)
    observation, _ = ours.reset(seed=0)
    np.testing.assert_equal(observation, stock.reset(seed=0)[0])
    for noise in np.random.default_rng(0).uniform(-1, 1, (50, 4)):
        action = toward_object(observation, noise)
        step = ours.step(action)
        np.testing.assert_equal(step, stock.step(action))
        observation = step[0]


def toward_object(observation, noise):
    pull = np.zeros_like(noise)
    pull[:3] = 20 * (observation["achieved_goal"][:3] - observation["observation"][:3])
    return np.clip(0.5 * noise + pull, -1, 1)


def episode(env, seed):
    observations = [env.reset(seed=seed)[0]]
    for noise in np.random.default_rng(seed).uniform(-1, 1, (20, *env.action_space.shape)):
        observations.append(env.step(toward_object(observations[-1], noise))[0])
    return observations


@pytest.mark.pybullet
@pytest.mark.parametrize("task", ["Push", "Stack", "Flip", "PickAndPlaceJoints"])
def test_a_panda_episode_follows_from_its_seed_whatever_came_before(task, tmp_path, monkeypatch):
    # The wheel lacks PandaFlip's texture.
    monkeypatch.setattr("panda_gym.assets.get_data_path", lambda: str(tmp_path))
    Image.new("RGB", (2, 2)).save(tmp_path / "colored_cube.png")
    with make_env(f"panda_gym:Panda{task}-v3") as one, make_env(f"panda_gym:Panda{task}-v3") as other:
        forward = [episode(one, seed) for seed in (0, 1, 2)]
        backward = [episode(other, seed) for seed in (2, 1, 0)]
        np.testing.assert_equal(forward, backward[::-1])
        np.testing.assert_equal(*([env.reset(seed=3), env.reset()] for env in (one, other)))
        assert "graphher" not in one.spec.to_json()


@pytest.mark.slow
@pytest.mark.pybullet
def test_two_cubes_on_the_pandas_table_move_alike_in_any_order_of_episodes():
    def played(seeds):
        with make_env("panda_gym:PandaStack-v3") as env:
            return {seed: episode(env, seed) for seed in seeds.tolist()}

    rng = np.random.default_rng(0)
    np.testing.assert_equal(played(rng.permutation(60)), played(rng.permutation(60)))


@pytest.mark.slow
@pytest.mark.pybullet
def test_panda_resumes_exactly_from_within_an_episode(tmp_path, capsys):
    run = "env.id=panda_gym:PandaPush-v3 env.max_episode_steps=35 buffer=her policy.net_arch=[8] algo.batch_size=8"
    run = f"{run} algo.learning_starts=50 algo.train_freq=50 eval.episodes=1 eval.every=100 log.every=100".split()
    whole, halves = trained(tmp_path / "a", run, "total_steps=200"), trained(tmp_path / "b", run, "total_steps=100")
    assert resume(halves, "total_steps=200") == 0
    assert_same_run(halves, whole)
    said = capsys.readouterr().err
    assert "yaw 11" in said and "warning" not in said and "ignores its seed" not in said


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("graphher/MetaWorld-v0", {"task": "window-close"}),
        ("metaworld:Meta-World/goal_observable", {"env_name": "basketball-v3", "seed": 0}),
    ],
)
def test_a_meta_world_episode_is_new_follows_its_seed_and_starts_from_a_true_observation(env_id, kwargs):
    env = make_env(env_id, kwargs)
    first, other, again = (
        np.array([env.reset(seed=seed)[0], *(env.step(np.ones(4))[0] for _ in range(3))]) for seed in (0, 1, 0)
    )
    assert np.array_equal(first, again) and all(one in env.observation_space for one in first)
    for columns in (slice(4, 7), slice(36, 39)):  # the object and the goal
        assert not np.allclose(first[0, columns], other[0, columns], atol=1e-3)
        assert np.allclose(first[0, columns], first[1, columns], atol=0.01)


def test_an_unknown_meta_world_task_is_named():
    with pytest.raises(UsageError, match="Did you mean 'pick-place'"):
        make_env("graphher/MetaWorld-v0", {"task": "pick_place"})


def test_an_ogbench_episode_and_its_goal_follow_the_seed():
    pytest.importorskip("ogbench")
    env = make_env("ogbench:cube-single-v0")
    first, *others, again = (np.r_[env.reset(seed=seed)[1]["goal"], env.step(np.ones(5))[0]] for seed in (0, 1, 2, 0))
    assert np.array_equal(first, again) and not all(
        np.allclose(first[19:22], other[19:22], atol=0.1) for other in others
    )
