"""Whatever an env does, a sampled row is right, or is left out, or the env is refused by the cause."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_goal_envs import Cliff, Dense, DenseUnflagged, Progress, Puck, filled_buffer, make, play

from graphher_cli.envs.vector.in_process import RecordVecEnv
from graphher_cli.errors import UsageError
from graphher_cli.runs.tree import Unstorable, load_tree, require_storable, save_tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WORLD = {"wind": 0.0}


def distances(sample):
    return (sample.next_observations["achieved_goal"] - sample.observations["desired_goal"]).norm(dim=1)


def limited(env, steps=20):
    return gym.wrappers.TimeLimit(env, steps)


def wind():
    return WORLD["wind"]


class Windy(Puck):
    def info(self, action):
        WORLD["wind"] = float(action[0])
        return {}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - wind()


class DrawnRadius(Puck):
    """The two radii are so close that no real step is likely to tell them apart."""

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.radius = self.np_random.choice([0.1, 0.101])
        return result


class Puddle(Puck):
    """Each reset lays a puddle in one half of the floor, and the first step is never in it."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.at[:], self.side = 0, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - (achieved[..., 0] * self.side > 0.25)


class Widening(Puck):
    steps = 0

    def step(self, action):
        self.steps += 1
        self.radius = 0.1 if self.steps <= 220 else 0.2
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "state", "keep_extra_reward"),
    [
        (lambda: make("LiveHand"), "self.sim", False),
        (lambda: make("LiveHand"), "self.sim", True),
        (lambda: limited(Windy()), "WORLD", False),
        (lambda: limited(DrawnRadius()), "self.radius", True),
        (lambda: limited(Puddle()), "self.side", False),
        (lambda: limited(Widening()), "self.radius", False),
    ],
)
def test_a_reward_that_reads_live_state_is_refused_by_its_name(env, state, keep_extra_reward):
    with pytest.raises(UsageError, match=rf"live state \({state}\).*into info") as refusal:
        filled_buffer(env(), 300, keep_extra_reward=keep_extra_reward)
    assert "keep_extra_reward" not in str(refusal.value)


def test_the_check_asks_again_after_other_resets():
    env = DrawnRadius()
    buffer = filled_buffer(env, 10)
    buffer.truncate_last_trajectory()
    with pytest.raises(UsageError, match=r"self\.radius"):
        buffer.check_env(env)


def test_a_long_first_episode_is_not_watched_to_its_end():
    assert filled_buffer(Puck(), 150).contract.watching
    assert not filled_buffer(Puck(), 210).contract.watching


def test_a_compute_terminated_that_reads_live_state_is_set_aside():
    class Tired(Puck):
        def compute_terminated(self, achieved, desired, info):
            return bool(self.at[0] > 0) and self.distance(achieved, desired) < 1e-6

    assert not filled_buffer(limited(Tired())).sample(100).dones.any()


@pytest.mark.parametrize("where", ["late", "on_success"])
def test_one_reward_that_compute_reward_lacks_is_refused(where):
    class Bonus(Puck):
        steps = 0

        def reward(self, info):
            self.steps += 1
            return super().reward(info) + 3 * (self.steps == 250 if where == "late" else info["is_success"])

    with pytest.raises(UsageError, match="disagrees with step"):
        filled_buffer(limited(Bonus(ends=True, radius=0.2), 100), 400)


def test_a_reward_that_only_rounding_has_changed_is_taken():
    class Rim(Puck):
        def step(self, action):
            self.at = self.goal + np.float32([0.1000005, 0])
            return self.observe(), 0.0, False, False, {}

    assert filled_buffer(limited(Rim()), 40).size() == 40


class Sensed(Puck):
    """It stays near the rim of its goal, and pays for a position that is `error` off the one that it reports."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def step(self, action):
        self.at = self.goal + np.float32([self.np_random.uniform(0.05, 0.15), 0])
        paid = float(self.compute_reward(self.at + np.float32([self.error(self.np_random), 0]), self.goal, {}))
        return self.observe(), paid, False, False, {}


def test_a_sensors_noise_is_taken_but_another_tolerance_is_refused():
    buffer = filled_buffer(limited(Sensed(lambda random: random.normal(0, 0.003))), 1000)
    assert buffer.size() == 1000 and min(buffer.contract.facts.noisy_episodes) > 3
    with pytest.raises(UsageError, match="disagrees with step"):
        filled_buffer(limited(Sensed(lambda _: 0.005)), 1000)


class UnflaggedProgress(Progress):
    success_key = None


@pytest.mark.parametrize(
    ("env", "ends_on_success"),
    [(Dense, None), (DenseUnflagged, None), (Progress, None), (Progress, True), (UnflaggedProgress, None)],
)
def test_without_compute_terminated_exactly_the_rows_at_their_goal_end(env, ends_on_success):
    buffer = filled_buffer(limited(env(ends=True, radius=0.3)), 600, ends_on_success=ends_on_success)
    sample = buffer.sample(2000)
    assert torch.equal(sample.dones[:, 0].bool(), distances(sample) <= 0.3)
    assert buffer.diagnostics()["her/relabelled_share"] > 0.7 and sample.rewards.min() > -3


def test_with_compute_terminated_a_progress_reward_ends_exactly_at_the_goal():
    sample = filled_buffer(make("ProgressTerminating", ends=True, radius=0.3)).sample(500)
    assert torch.equal(sample.dones[:, 0].bool(), distances(sample) <= 0.3)


def test_an_ending_that_neither_reward_nor_distance_tells_asks_for_compute_terminated():
    class Gentle(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            landed = info["is_success"] and action[0] > 0
            return observation, reward, landed, truncated, {"is_success": landed}

    with pytest.raises(UsageError, match="Give the env compute_terminated"):
        filled_buffer(Gentle(make("Dense", radius=0.5)), 400)


def test_a_deadline_is_no_ending_at_the_goal_and_costs_nothing():
    class Deadline(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, truncated, False, info if truncated else {}

    buffer = filled_buffer(Deadline(make("Puck", radius=0.8)), 400)
    assert buffer.contract.facts.ended_at_goal and not buffer.contract.ends_on_success
    assert buffer.sample(1000).rewards.min() == -1


@pytest.mark.parametrize("relabel", ["sample", "episode_end"])
@pytest.mark.parametrize(("gamma", "crash"), [(None, -100), (0.9, -10), (0.5, None)])
def test_a_crash_is_worth_no_more_than_missing_the_goal_for_ever(gamma, crash, relabel):
    sample = filled_buffer(make("Cliff", radius=1e-3), 300, gamma=gamma, relabel=relabel).sample(1000)
    fell, plain = sample.next_observations["achieved_goal"][:, 0] > 0.6, -1.0 * (distances(sample) > 1e-3)
    assert fell.any() and torch.equal(sample.dones[:, 0].bool(), fell)
    # The env's own penalty stays if it is the greater.
    assert torch.allclose(sample.rewards[:, 0], torch.where(fell, crash or plain - 5, plain))


@pytest.mark.parametrize("flag", ["is_success", None])
@pytest.mark.parametrize("base", [Puck, Dense])
def test_a_crash_that_compute_terminated_knows_of_is_charged_too(base, flag):
    class Walled(base):
        success_key = flag

        def compute_terminated(self, achieved, desired, info):
            return (achieved[..., 0] > 0.6) | (self.distance(achieved, desired) <= self.radius)

        def step(self, action):
            observation, reward, _, _, info = super().step(action)
            return observation, reward, bool(self.compute_terminated(self.at, self.goal, info)), False, info

    sample = filled_buffer(limited(Walled(radius=0.2)), 500, gamma=0.9).sample(3000)
    fell, near = sample.next_observations["achieved_goal"][:, 0] > 0.6, distances(sample) <= 0.2
    assert torch.equal(sample.dones[:, 0].bool(), fell | near) and (fell & ~near).any()
    assert sample.rewards[fell & ~near].max() <= -10 and sample.rewards[~fell].min() > -3


def test_a_crash_costs_nothing_more_where_no_step_costs_anything():
    class Paying(Cliff):
        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) + 1

    assert filled_buffer(limited(Paying()), 300).sample(1000).rewards.min() == -5


def test_crashes_without_a_flag_or_a_penalty_are_not_taken_for_successes():
    class Edge(DenseUnflagged):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, bool(self.at[0] > 0.5), False, {}

    sample = filled_buffer(limited(Edge()), 600, gamma=0.9).sample(2000)
    fell = sample.next_observations["achieved_goal"][:, 0] > 0.5
    assert torch.equal(sample.dones[:, 0].bool(), fell)
    assert sample.rewards[fell].max() <= 10 * sample.rewards[~fell].min() + 1e-4


@pytest.mark.parametrize("stale", [False, True])
def test_a_goal_that_moves_on_success_gives_every_row_the_reward_of_its_own_goal(stale):
    class Fresh(gym.Wrapper):
        def step(self, action):
            _, *rest = self.env.step(action)
            return self.unwrapped.observe(), *rest

    env = make("StaleGoal", radius=0.5)
    sample = filled_buffer(env if stale else Fresh(env)).sample(2000)
    assert torch.equal(sample.rewards[:, 0], -1.0 * (distances(sample) > 0.5))


def showing(values, size):
    """A puck whose `observation` is `values(position, goal)`."""
    env = make("Puck")
    space = gym.spaces.Dict(env.observation_space.spaces | {"observation": gym.spaces.Box(-9, 9, (size,))})
    return gym.wrappers.TransformObservation(
        env, lambda o: o | {"observation": values(o["achieved_goal"], o["desired_goal"]).astype(np.float32)}, space
    )


def test_copies_of_the_goal_follow_a_new_goal():
    def values(at, goal):
        return np.array([*at, *goal, *(at - goal), 3 * goal[1] + 1, np.linalg.norm(goal - at)])

    sample = filled_buffer(showing(values, 8), 100, n_steps=2, gamma=0.9).sample(200)
    for rows in (sample.observations, sample.next_observations):
        expected = list(map(values, rows["achieved_goal"].numpy(), rows["desired_goal"].numpy()))
        np.testing.assert_allclose(rows["observation"], expected, atol=1e-5)


def test_a_copy_in_whole_numbers_follows_a_new_goal():
    env = make("Dials", max_episode_steps=4)
    env = gym.wrappers.TransformObservation(env, lambda o: o | {"observation": o["desired_goal"]}, None)
    rows = filled_buffer(env, 100).sample(100).observations
    assert torch.equal(rows["observation"], rows["desired_goal"])


def test_an_offset_from_another_column_to_the_goal_is_refused_by_both_columns():
    def values(at, goal):
        return np.array([hand := np.sin(3 * at[1]), goal[0] - hand])

    with pytest.raises(UsageError, match=r"observation\[0\] \+ observation\[1\] repeats the desired goal"):
        filled_buffer(showing(values, 2), 100)


@pytest.mark.parametrize("kind", ["set", "reused"])
def test_sets_and_infos_that_are_updated_in_place_give_right_rewards_after_a_checkpoint(kind, tmp_path):
    save_tree(tmp_path / "buffer", filled_buffer(make("Contacts", kind=kind), 70, vec=RecordVecEnv).get_state())
    buffer = filled_buffer(make("Contacts", kind=kind), 0)
    buffer.set_state(load_tree(tmp_path / "buffer"))
    buffer.truncate_last_trajectory()
    sample = buffer.sample(300)
    assert buffer.size() == 70
    assert torch.equal(sample.rewards[:, 0], -1.0 * (distances(sample) > 0.1) - 0.5 * (sample.actions[:, 0] > 0))


def test_a_needed_object_is_refused_by_its_key_when_it_is_to_be_saved():
    with pytest.raises(Unstorable, match="SimpleNamespace under 'contacts'"):
        require_storable(filled_buffer(make("Contacts", kind="object"), 20).get_state())


def test_an_open_episode_keeps_no_lock_or_frame_and_reads_a_tensor_as_the_success_flag():
    class Cluttered(gym.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            flag = torch.tensor(float(info["is_success"]), requires_grad=True) * 1
            return *result, info | {"is_success": flag, "lock": threading.Lock(), "frame": np.ones(10**6, np.uint8)}

    buffer = filled_buffer(Cluttered(make("Effort", radius=1.0)), 30, vec=RecordVecEnv)
    state = buffer.get_state()
    require_storable(state)
    ((_, _, infos),) = state["open"]
    assert len(infos) == 10 and not {"lock", "frame"} & set().union(*infos)
    assert buffer.contract.facts.info_keys == ["effort"] and buffer.contract.facts.went_on_after_success


def test_a_large_value_that_is_needed_only_now_and_then_is_kept():
    class Bumps(Puck):
        def info(self, action):
            return {"bumped": bool(action[0] > 1.5), "forces": np.full(500, 0.002)}

        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) - (info["forces"].sum() if info["bumped"] else 0)

    sample = filled_buffer(limited(Bumps()), 60).sample(300)
    bumped = sample.actions[:, 0] > 1.5
    assert bumped.any() and torch.allclose(sample.rewards[:, 0], -1.0 * (distances(sample) > 0.1) - 1.0 * bumped)


@pytest.mark.parametrize("relabel", ["sample", "episode_end"])
def test_after_a_curriculum_has_changed_the_reward_all_rows_follow_the_new_one(relabel):
    env = make("Puck", ends=True, radius=0.5)
    buffer = filled_buffer(env, 200, relabel=relabel)
    env.unwrapped.radius, buffer.contract.in_transition = 0.2, True
    play(buffer.env, buffer, 40, seed=1)
    buffer.contract.in_transition = False
    sample = play(buffer.env, buffer, 100, seed=2).sample(2000)
    assert torch.equal(sample.rewards[:, 0], -1.0 * (distances(sample) > 0.2))
    assert torch.equal(sample.dones, sample.rewards + 1)
