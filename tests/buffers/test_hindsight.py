import copy
import dataclasses
import pickle
import pickletools
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import GoalSelectionStrategy
from toy_goal_envs import filled_buffer, make, play

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer, Relay
from graphher_cli.buffers.samplers import GoalSelection
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning:graphher_cli")


def distances(sample):
    gaps = sample.next_observations["achieved_goal"].float() - sample.observations["desired_goal"].float()
    return gaps.reshape(len(gaps), -1).norm(dim=1, keepdim=True)


def sparse(sample, radius):
    return -1.0 * (distances(sample) > radius)


def storage(buffer):
    return [ring.items.tobytes() for ring in buffer.store.table.rings]


@pytest.mark.parametrize("name", ["Puck", "Unflagged", "Terminating"])
@pytest.mark.parametrize("ends", [False, True])
def test_a_relabelled_success_is_terminal_exactly_when_successes_end_episodes(name, ends):
    sample = filled_buffer(make(name, ends=ends, radius=0.3), 400).sample(500)
    hits = distances(sample) <= 0.3
    assert 0 < hits.sum() < 500
    assert torch.equal(sample.rewards, sparse(sample, 0.3))
    assert torch.equal(sample.dones.bool(), hits & ends)


def test_compute_terminated_is_followed_before_any_real_success():
    buffer = filled_buffer(make("Terminating", ends=True, radius=1e-4), 40)
    sample = buffer.sample(200)
    assert not buffer.contract.facts.ended_at_goal
    assert sample.dones.any() and torch.equal(sample.dones, sample.rewards + 1)


@pytest.mark.parametrize("limit", [0.3, 0.1])
def test_compute_terminated_is_looped_over_only_where_the_reward_does_not_tell_the_same(limit):
    calls = []

    class Counted(gym.Wrapper):
        def compute_terminated(self, achieved, desired, info):
            calls.append(None)
            return bool(np.linalg.norm(achieved - desired) <= limit)

        def step(self, action):
            state, reward, _, truncated, _ = self.env.step(action)
            ended = self.compute_terminated(state["achieved_goal"], state["desired_goal"], {})
            return state, reward, ended, truncated, {"is_success": ended}

    buffer = filled_buffer(Counted(make("Puck", radius=0.3)))
    calls.clear()
    sample = buffer.sample(300)
    assert torch.equal(sample.dones.bool(), distances(sample) <= limit) and bool(calls) == (limit != 0.3)


@pytest.mark.parametrize("ends", [False, True])
def test_the_setting_overrules_what_real_steps_show(ends):
    sample = filled_buffer(make("Puck", ends=not ends, radius=0.3), 400, ends_on_success=ends).sample(500)
    hits = sample.dones[distances(sample) <= 0.3]
    assert (hits.mean() > 0.5) == ends  # real rows keep their real endings


def test_time_outs_bootstrap_unless_told_otherwise():
    assert not filled_buffer(make("Puck")).sample(500).dones.any()
    buffer = filled_buffer(make("Puck", radius=3.0, max_episode_steps=1), 20, handle_timeout_termination=False)
    assert buffer.sample(50).dones.all() and not buffer.contract.facts.ended_at_goal


@pytest.mark.parametrize("name", ["Unbatched", "MixesRows", "InPlace"])
@pytest.mark.parametrize("length", [1, 20])
def test_rewards_are_right_however_compute_reward_treats_a_batch(name, length):
    buffer = filled_buffer(make(name, max_episode_steps=length, radius=1e-3), 60)
    sample = buffer.sample(200)
    assert buffer.contract.facts.reward_batched == (name == "InPlace")
    assert torch.equal(sample.rewards, sparse(sample, 1e-3))


@pytest.mark.parametrize("name", ["Effort", "LoopsOverInfo"])
def test_rewards_get_the_info_keys_that_they_need_and_no_others_are_kept(name):
    buffer = filled_buffer(make(name), 300, capacity=100)
    sample = buffer.sample(200)
    expected = sparse(sample, 0.1) - sample.actions.abs().sum(1, keepdim=True)
    assert torch.allclose(sample.rewards, expected, atol=1e-5)
    assert {key for part in buffer.store.infos.held() for info in part for key in info} == {"effort"}


def test_a_reward_that_a_wrapper_adds_is_refused_unless_it_is_to_be_kept():
    env = gym.wrappers.TransformReward(make("Puck"), lambda reward: reward + 0.25)
    with pytest.raises(UsageError, match=r"disagrees with step\(\).*gives -1, but the env gave -0.75"):
        filled_buffer(env)
    sample = filled_buffer(env, keep_extra_reward=True).sample(100)
    assert torch.equal(sample.rewards, sparse(sample, 0.1) + 0.25)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 2)])
def test_goals_keep_any_shape(shape):
    sample = filled_buffer(make("Puck", shape=shape)).sample(100)
    assert sample.observations["desired_goal"].shape == (100, *shape)
    assert torch.equal(sample.rewards, sparse(sample, 0.1))


@pytest.mark.parametrize(("kind", "dtype"), [("multi", torch.int64), ("discrete", torch.int64), ("bytes", torch.uint8)])
def test_discrete_goals_are_relabelled_in_their_own_dtype(kind, dtype):
    buffer = filled_buffer(make("Dials", kind=kind, size=4))
    sample = buffer.sample(200)
    assert sample.observations["observation"].dtype == sample.observations["desired_goal"].dtype == dtype
    assert torch.equal(sample.rewards, 1.0 * (distances(sample) == 0)) and torch.equal(sample.dones, sample.rewards)


def test_nested_goals_reach_compute_reward_nested():
    sample = filled_buffer(AdaptedEnv(make("NestedGoals"))).sample(100)
    assert torch.equal(sample.rewards, sparse(sample, 0.1))


@pytest.mark.parametrize("relabel", ["sample", "episode_end"])
def test_sampling_touches_neither_storage_nor_the_live_env(relabel):
    env, untouched = make("MovesGoal"), make("MovesGoal")
    buffer = filled_buffer(env, 70, relabel=relabel)
    envs = DummyVecEnv([lambda: untouched])
    play(envs, EpisodeReplayBuffer(100, envs.observation_space, envs.action_space), 70)
    before = storage(buffer)
    for size in (1, 300):
        sample = buffer.sample(size)
        for tensor in (*sample.observations.values(), *sample.next_observations.values(), sample.rewards):
            tensor.zero_()
    assert storage(buffer) == before
    assert np.array_equal(env.unwrapped.goal, untouched.unwrapped.goal)
    assert env.np_random.bit_generator.state == untouched.np_random.bit_generator.state


def test_an_episode_longer_than_the_buffer_is_refused():
    assert filled_buffer(make("Puck"), 60, capacity=20).size() == 20
    with pytest.raises(UsageError, match=r"longer than the whole buffer \(buffer_size=19\)"):
        filled_buffer(make("Puck"), capacity=19)


def test_plain_replay_stores_an_endless_episode_in_parts():
    envs = DummyVecEnv([lambda: make("Puck").unwrapped])
    assert play(envs, EpisodeReplayBuffer(1000, envs.observation_space, envs.action_space), 600).size() == 500


@pytest.mark.slow
def test_memory_and_pickles_follow_what_is_held_and_not_the_capacity(monkeypatch):
    monkeypatch.setattr("graphher_cli.goals.contract.INSPECTED_STEPS", 20)  # Tracing makes the inspection slow.
    tracemalloc.start()
    buffer = filled_buffer(make("Puck", shape=(20,)), 1020, capacity=10**9)
    buffer.sample(256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    once = 1020 * 4 * 20 * 4  # the observation, both goals and the action, in float32
    assert peak < 10 * once
    assert len(pickle.dumps(buffer)) < 1.15 * once


def test_float64_observations_are_stored_as_float32_but_goals_keep_their_precision():
    box = gym.spaces.Box(-1, 1, (2,), np.float64)
    space = gym.spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
    row = HindsightReplayBuffer(10, space, box).store.table.rows.items.dtype
    assert (row["observation"].base, row["achieved_goal"].base) == (np.float32, np.float64)


def test_diagnostics_count_relabelled_and_rewarded_rows_and_still_episodes():
    class Stuck(gym.ActionWrapper):
        episodes = 0

        def reset(self, **kwargs):
            self.episodes += 1
            return super().reset(**kwargs)

        def action(self, action):
            return action * (self.episodes % 4 != 0)

    buffer = filled_buffer(Stuck(make("Puck", radius=1e-3)), 160)
    real_goals = buffer.store.table.rows.held()[0]["desired_goal"][:, 0]
    sample = buffer.sample(1000)
    new = ~np.isin(sample.observations["desired_goal"][:, 0], real_goals)
    assert buffer.diagnostics() == {
        "her/relabelled_share": pytest.approx(new.mean()),
        "her/rewarded_share": pytest.approx((sample.rewards[new] == 0).float().mean().item()),
        "her/unmoved_episode_share": 0.25,
    }
    assert buffer.diagnostics() == {}


def test_sb3s_strategy_enum_is_accepted():
    assert filled_buffer(make("Puck"), 0, goal_selection_strategy=GoalSelectionStrategy.FINAL).selection.names == [
        "final"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal_selection_strategy": "futur"}, "Did you mean 'future'"),
        ({"goal_selection_strategy": {"future": 0}}, "not all 0"),
        ({"horizon": 0}, "horizon=0"),
        ({"relabel": "never"}, "relabel=.never"),
        ({"priority_share": 2}, "priority_share=2"),
        ({"n_steps": 3}, "gamma"),
        ({"goal_parts": [[0], [2]]}, "goal_parts must be lists of indices.*size is 2"),
        ({"goal_parts": [[0]], "relabel": "episode_end"}, "goal_parts needs relabel=sample"),
        ({"relay": Relay([0, 5])}, r"relay\.effector"),
        ({"relay": Relay([0, 1], grip_action=2)}, "Use 0 to 1"),
        ({}, "The buffer is empty"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message):
        filled_buffer(make("Puck"), 0, **options).sample(1)


def relay_buffer(n_steps=1, crash=False, **relay):
    """One episode: the effector stands at x = 0, 1, 2, 3 and the object at x = 2, while the goal is at x = 9."""
    env = make("Puck")
    buffer = HindsightReplayBuffer(
        100, env.observation_space, env.action_space, env, "cpu", n_steps=n_steps, gamma=0.5,
        relay=Relay(effector=[0, 1], **relay),
    )  # fmt: skip
    buffer.rng = np.random.default_rng(0)
    states = [
        {
            "observation": np.float32([[x, 0]]),
            "achieved_goal": np.float32([[2, 0]]),
            "desired_goal": np.float32([[9, 0]]),
        }
        for x in range(4)
    ]
    for step in range(3):
        reward, info = np.array([-1.0 - 4 * (crash and step == 2)]), {"TimeLimit.truncated": not crash}
        buffer.add(copy.deepcopy(states[step]), states[step + 1], np.zeros((1, 2)), reward, [step == 2], [info])
    return buffer


def helper_rows(buffer):
    """The distinct (effector, goal, next effector, reward, done) of helper rows, and their share."""
    sample = buffer.sample(2000)
    now, after = sample.observations, sample.next_observations
    helper = now["helper"][:, 0] == 1
    assert torch.equal(now["helper"], after["helper"]) and torch.equal(now["desired_goal"], after["desired_goal"])
    assert torch.equal(now["achieved_goal"][helper], now["observation"][helper])
    assert (now["achieved_goal"][~helper, 0] == 2).all()
    columns = (now["achieved_goal"], now["desired_goal"], after["achieved_goal"], sample.rewards, sample.dones)
    rows = torch.stack([column[helper, 0] for column in columns], dim=1)
    return set(map(tuple, rows.tolist())), helper.float().mean().item()


def test_relay_rows_match_a_hand_calculation():
    rows, share = helper_rows(relay_buffer(share=0.3))
    assert share == pytest.approx(0.3, abs=0.03)
    assert rows == {
        *[(0, 1, 1, 0, 0), (0, 2, 1, -1, 0), (0, 3, 1, -1, 0)],
        *[(1, 2, 2, 0, 0), (1, 3, 2, -1, 0)],
        *[(2, 3, 3, 0, 0), (2, 2, 3, -1, 0)],
    }


def test_two_step_relay_rows_with_a_crash_match_a_hand_calculation():
    assert helper_rows(relay_buffer(n_steps=2, crash=True))[0] == {
        *[(0, 1, 2, -0.5, 0), (0, 2, 2, -1, 0), (0, 3, 2, -1.5, 0)],
        *[(1, 2, 3, -2.5, 1), (1, 3, 3, -3, 1)],
        *[(2, 3, 3, -4, 1), (2, 2, 3, -5, 1)],
    }


def test_a_second_helper_task_takes_its_own_share_and_number():
    class Home:
        share = 0.2

        def achieved(self, rows):
            return rows["observation"]

        def desired(self, rows):
            return np.zeros_like(rows["observation"])

        def is_met(self, achieved, goals):
            return np.abs(achieved - goals).max(1) < 0.5

    buffer = relay_buffer(share=0.3)
    buffer.reward_model.helpers += (Home(),)
    sample = buffer.sample(4000)
    tasks = sample.observations["helper"][:, 0].long()
    assert np.bincount(tasks) / 4000 == pytest.approx([0.5, 0.3, 0.2], abs=0.03)
    assert set(sample.observations["desired_goal"][tasks == 2, 0].tolist()) == {0, 1, 2, 3}
    assert torch.equal(sample.rewards, sparse(sample, 0.1))


def test_one_draw_takes_two_sets_of_goals():
    buffer = filled_buffer(make("Puck"))
    draw = buffer.sampler.draw(200)
    samplers = (dataclasses.replace(buffer.sampler, selection=GoalSelection(n), share=1) for n in ("final", "random"))
    first, second = (buffer.to_samples(sampler.transitions(draw)) for sampler in samplers)
    assert torch.equal(first.observations["observation"], second.observations["observation"])
    assert [len(sample.observations["desired_goal"].unique(dim=0)) > 10 for sample in (first, second)] == [False, True]
    assert all(torch.equal(sample.rewards, sparse(sample, 0.1)) for sample in (first, second))


def test_a_pickle_names_no_class_of_ours_but_public_ones():
    codes = pickletools.genops(pickle.dumps(relay_buffer(), protocol=3))
    names = {text.split()[1] for op, text, _ in codes if op.name == "GLOBAL" and "graphher" in text}
    assert names == {"HindsightReplayBuffer", "Objects", "Relay"}


@pytest.mark.parametrize(("still_distance", "share"), [(1e-3, 0), (10, 1)])
def test_still_distance_decides_which_episodes_count_as_unmoved(still_distance, share):
    buffer = filled_buffer(make("Puck"), 40, still_distance=still_distance)
    assert buffer.diagnostics() == {"her/unmoved_episode_share": share}
