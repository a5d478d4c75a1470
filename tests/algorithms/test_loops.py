"""When our algorithms update, how they explore, and how they save."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.errors import UsageError

PIPELINE = {"relative_goal": {}, "normalise": {}}


def her(name="DDPG", n_envs=1, env=None, **options):
    env = env or DummyVecEnv([lambda: make("Dials" if name == "DQN" else "Puck")] * n_envs)
    defaults = {"learning_starts": 0, "batch_size": 8, "train_freq": 5, "seed": 0}
    policy = {"net_arch": [8], "pipeline": PIPELINE}
    return getattr(algorithms, name)(
        "MultiInputPolicy", env, replay_buffer_class=HindsightReplayBuffer, policy_kwargs=policy, **defaults | options
    )


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize(("gradient_steps", "updates"), [(2, 48), (-1, 120)])
def test_updates_wait_for_an_episode_and_then_keep_their_ratio_to_transitions(n_envs, gradient_steps, updates):
    model = her(n_envs=n_envs, gradient_steps=gradient_steps)
    assert model.learn(15 * n_envs)._n_updates == 0
    assert model.learn(120 - 15 * n_envs, reset_num_timesteps=False)._n_updates == updates


def test_updates_by_episode():
    assert her(train_freq=(1, "episode"), gradient_steps=3).learn(60)._n_updates == 9


def test_the_algorithms_n_steps_reaches_the_buffer(recwarn):
    discounts = her(n_steps=3, gamma=0.5).learn(20).replay_buffer.sample(200).discounts
    assert set(discounts[:, 0].tolist()) == {0.5, 0.25, 0.125} and not recwarn


@pytest.mark.parametrize(("name", "options"), [("DDPG", {}), ("SAC", {"use_sde": True}), ("DQN", {})])
def test_overlap_updates_within_steps_one_rollout_behind_and_repeats_from_a_seed(name, options):
    class Watched(DummyVecEnv):
        within = 0

        def step_async(self, actions):
            self.before = self.model._n_updates
            super().step_async(actions)

        def step_wait(self):
            self.within += self.model._n_updates - self.before
            return super().step_wait()

    weights = []
    for _ in range(2):
        env = Watched([lambda: make("Dials" if name == "DQN" else "Puck")])
        env.model = her(name, env=env, overlap=True, gradient_steps=5, **options)
        assert env.model.learn(50)._n_updates == env.within == 45
        weights.append(env.model.policy.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_exploration_adds_noise_and_a_share_of_random_actions():
    model = her(n_envs=4, exploration_noise=0.01, random_action_share=0.25).learn(4)
    greedy = model.predict(model._last_obs)[0]
    gaps = np.array([np.abs(model._sample_action(0, None, 4)[0] - greedy).max(1) for _ in range(200)])
    assert (gaps > 0.1).mean() == pytest.approx(0.25, abs=0.05) and gaps.min() > 0


@pytest.mark.parametrize("name", ["DDPG", "TD3", "SAC", "TQC", "DQN"])
def test_a_her_model_loads_and_predicts_with_no_env_and_learns_on_once_it_has_one(name):
    model = her(name).learn(40)
    model.save("model")
    loaded = type(model).load("model")
    observations = model.env.reset()
    assert loaded.policy.pipeline["normalise"].moments["of:observation" if name != "DQN" else "of:relative_goal"].count
    assert np.array_equal(*(m.predict(observations, deterministic=True)[0] for m in (model, loaded)))
    loaded.set_env(model.env)
    assert loaded.learn(40, reset_num_timesteps=False)._n_updates == 16


def test_a_loaded_model_keeps_our_replay_buffer():
    env = gym.make("Pendulum-v1")
    algorithms.SAC("MlpPolicy", env, n_steps=3, policy_kwargs={"net_arch": [8]}).save("model")
    buffer = algorithms.SAC.load("model", env).replay_buffer
    assert isinstance(buffer, EpisodeReplayBuffer) and buffer.n_steps == 3


def test_hindsight_diagnostics_reach_sb3s_logger():
    model, logged = her(), {}
    model.learn(30, log_interval=None)
    model.logger.dump = lambda step: logged.update(model.logger.name_to_value)
    model.dump_logs()
    assert 0.5 < logged["her/relabelled_share"] <= 1


@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC"])
def test_nested_dicts_that_are_no_goal_envs_train_once_adapted(name):
    algorithm = getattr(algorithms, name)
    with pytest.raises(UsageError, match="AdaptedEnv"):
        algorithm("MultiInputPolicy", make("NoGoals"))
    options = {"PPO": {"n_steps": 20, "batch_size": 10}, "A2C": {}, "SAC": {"learning_starts": 35}}[name]
    policy = {"net_arch": [8], "pipeline": {"normalise": {}}}
    model = algorithm("MultiInputPolicy", AdaptedEnv(make("NoGoals")), policy_kwargs=policy, seed=0, **options).learn(
        40
    )
    assert model._n_updates and model.policy.pipeline["normalise"].moments["of:body/x"].count


def test_on_policy_learner_pieces_scale_the_rewards_that_are_learnt_from():
    options = {"n_steps": 8, "learner_pipeline": {"reward_scale": {"scale": 0.25}}, "seed": 0}
    assert (
        algorithms.A2C("MlpPolicy", gym.make("CartPole-v1"), **options).learn(8).rollout_buffer.rewards == 0.25
    ).all()


def test_a_list_of_reward_scales_goes_to_the_envs_in_turn():
    def rewards(scale):
        envs, pieces = DummyVecEnv([lambda: gym.make("Pendulum-v1")] * 3), {"reward_scale": {"scale": scale}}
        model = algorithms.A2C("MlpPolicy", envs, learner_pipeline=pieces, seed=0)
        return model.learn(1).rollout_buffer.rewards

    np.testing.assert_allclose(rewards([2, 0.5]), rewards(1) * [2, 0.5, 2])
    with pytest.raises(UsageError, match="only with PPO and A2C"):
        her("DDPG", learner_pipeline={"reward_scale": {"scale": [2, 0.5]}})
    with pytest.raises(UsageError, match=r"reward_scale\.scale"):
        rewards([])


def test_a_discrete_action_cannot_be_mirrored():
    with pytest.raises(UsageError, match="'action' to be a Box"):
        her("DQN", learner_pipeline={"mirror": {"negate": {"action": [0]}}})


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_final_log_std_makes_the_noise_fall_linearly_in_place_of_being_learnt(name, tmp_path):
    cls, seen = getattr(algorithms, name), []
    options = {"n_steps": 64, "learning_rate": 0.01, "final_log_std": -2.0, "seed": 0}
    model = cls("MlpPolicy", "Pendulum-v1", policy_kwargs={"log_std_init": -1.0}, **options)

    def watch(*_):
        seen.extend([model.policy.log_std.item()] * (model.num_timesteps % 64 == 1))
        return True

    model.learn(256, watch).save(tmp_path / "model")
    assert seen == [-1, -1.25, -1.5, -1.75]
    noise = cls.load(tmp_path / "model").policy.log_std
    assert noise.item() == -2 and not noise.requires_grad
    model.learn(256, watch, reset_num_timesteps=False).learn(64, watch)  # twice as long, and then afresh
    assert seen[4:] == [-1.5, -1.625, -1.75, -1.875, -1]
    with pytest.raises(UsageError, match="continuous actions"):
        cls("MlpPolicy", "CartPole-v1", **options)


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_final_gamma_lengthens_the_horizon_by_equal_factors_and_leaves_gamma_as_given(name):
    model, seen = getattr(algorithms, name)("MlpPolicy", "Pendulum-v1", n_steps=64, gamma=0.9, final_gamma=0.9999), []

    def watch(*_):
        seen.extend([(model.gamma, model.rollout_buffer.gamma)] * (model.num_timesteps % 64 == 1))
        if model.num_timesteps == 100:
            model.save("midway")
        return True

    model.learn(192, watch)
    np.testing.assert_allclose(seen, [[0.9] * 2, [0.99] * 2, [0.999] * 2])
    assert model.gamma == type(model).load("midway").gamma == 0.9


@pytest.mark.parametrize("value", [0.1, -100, float("nan"), float("-inf")])
def test_final_log_std_must_be_a_fall_to_a_usable_noise(value):
    with pytest.raises(UsageError, match=r"between -20 and policy\.log_std_init"):
        algorithms.PPO("MlpPolicy", "Pendulum-v1", final_log_std=value)
