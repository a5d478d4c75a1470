"""Our hindsight buffer in SB3's own algorithms."""

import numpy as np
import pytest
import torch
from sb3_contrib import TQC
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.errors import UsageError

# Forked workers need not import torch again; they never use its threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def build(algorithm, env, buffer=None, **options):
    options = {"learning_starts": 0, "batch_size": 8, "train_freq": 10, "seed": 0, "device": "cpu"} | options
    return algorithm(
        "MultiInputPolicy", env, replay_buffer_class=HindsightReplayBuffer, replay_buffer_kwargs=buffer,
        policy_kwargs={"net_arch": [8]}, **options,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "options", "normalised"),
    [(DDPG, {}, False), (TD3, {}, True), (SAC, {"use_sde": True}, False), (TQC, {}, True), (DQN, {}, True)],
)
def test_stock_algorithms_learn_save_and_load_with_our_buffer(algorithm, options, normalised):
    env = DummyVecEnv([lambda: make("Dials", kind="bytes") if algorithm is DQN else make("Puck")] * 2)
    env = VecNormalize(env) if normalised else env
    model = build(algorithm, env, {"n_steps": 2, "gamma": 0.99}, **options).learn(100)
    assert model._n_updates == 5
    model.save("model")
    model.save_replay_buffer("buffer")
    loaded = algorithm.load("model", env)
    loaded.load_replay_buffer("buffer")
    assert loaded.replay_buffer.size() == 100  # the unfinished episodes are closed, not lost
    observations = env.reset()
    assert np.array_equal(*(m.predict(observations, deterministic=True)[0] for m in (model, loaded)))
    assert loaded.learn(40, reset_num_timesteps=False)._n_updates == 7
    assert all(weights.isfinite().all() for weights in loaded.policy.parameters())


@pytest.mark.parametrize("kind", ["discrete", "multi"])
def test_stock_dqn_takes_discrete_goals(kind):
    assert build(DQN, make("Dials", kind=kind)).learn(40)._n_updates == 4


def test_under_vec_normalize_storage_is_raw_and_samples_are_normalised():
    env = VecNormalize(VecMonitor(DummyVecEnv([lambda: make("Puck")])), clip_obs=0.1)
    raw, normalised = (build(SAC, e, learning_starts=100).learn(60).replay_buffer for e in (make("Puck"), env))
    assert np.array_equal(*(buffer.store.table.rows.items for buffer in (raw, normalised)))
    expected = env.normalize_obs({key: v.numpy() for key, v in raw.sample(20).next_observations.items()})
    assert all(np.allclose(v, expected[key]) for key, v in normalised.sample(20, env).next_observations.items())


@pytest.fixture
def workers():
    started = []

    def start(name, **kwargs):
        started.append(SubprocVecEnv([lambda: make(name, **kwargs)] * 2, start_method="fork"))
        return started[-1]

    yield start
    for env in started:
        env.close()


def test_rewards_that_need_info_are_right_from_workers(workers):
    buffer = build(SAC, workers("Effort")).learn(60).replay_buffer
    sample = buffer.sample(50)
    missed = (sample.next_observations["achieved_goal"] - sample.observations["desired_goal"]).norm(dim=1) > 0.1
    assert torch.allclose(sample.rewards[:, 0], -1.0 * missed - 2 * sample.actions.abs().sum(1), atol=1e-5)


def test_workers_reward_whole_batches_and_keep_their_goals(workers):
    env = workers("MovesGoal")
    model = build(SAC, env).learn(60)
    assert model.replay_buffer.contract.facts.reward_batched and model.replay_buffer.store.infos is None
    assert np.array_equal(env.get_attr("goal"), model._last_obs["desired_goal"])


@pytest.mark.slow
def test_whole_number_goals_survive_vec_normalize_over_workers(workers):
    def stored_rows(env):
        return build(DQN, env, learning_starts=1000).learn(80).replay_buffer.store.table.rows.items

    raw = stored_rows(workers("Dials", kind="bytes"))
    assert np.array_equal(raw, stored_rows(VecNormalize(workers("Dials", kind="bytes"), clip_obs=1e6)))


def test_a_last_step_whose_goal_vec_normalize_clipped_in_a_worker_is_left_out_or_refused(workers):
    def learnt(name, keys=None):
        env = VecNormalize(workers(name), clip_obs=0.1, norm_obs_keys=keys)
        return build(SAC, env, learning_starts=1000).learn(200 if name == "Cliff" else 40).replay_buffer

    assert (learnt("Puck").size(), learnt("Puck", ["observation"]).size()) == (38, 40)
    with pytest.raises(UsageError, match="Raise clip_obs"):
        learnt("Cliff")


def test_overlap_never_asks_a_stepping_worker_for_rewards(workers):
    model = build(algorithms.SAC, workers("Puck"), overlap=True)
    with pytest.raises(UsageError, match="set_env"):
        model.learn(80)
    model.replay_buffer.set_env(make("Puck"))
    assert model.learn(80)._n_updates == 6
