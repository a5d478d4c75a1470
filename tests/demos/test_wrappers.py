"""A dataset of the bare env is read as if it had been recorded inside the run's wrappers."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from toy_datasets import read, rewrite

from graphher_cli.config.request import Request
from graphher_cli.demos import write_dataset
from graphher_cli.envs.goal_wrapper import GoalWrapper, Place
from graphher_cli.envs.masks import with_observed_mask
from graphher_cli.errors import UsageError
from graphher_cli.training.checks import check


class Cart(gymnasium.Env):
    """Observes its place and its target, and a clock under a key of its own. It clips its actions."""

    observation_space = spaces.Dict(state=spaces.Box(-9, 9, (2,)), clock=spaces.Box(0, 9, (1,)))
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, crashes=False):
        self.crashes = crashes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-2, 2, 2), 0
        return self.observe(), {"target": self.state[1:].copy()}

    def step(self, action):
        self.state[0] += 0.25 * np.clip(action[0], -2, 2)
        self.time += 1
        return self.observe(), -abs(self.state[0] - self.state[1]), self.crashes and self.time == 3, False, {}

    def observe(self):
        return {"state": self.state.astype(np.float32), "clock": np.float32([self.time])}


gymnasium.register("WrappedCart-v0", Cart, max_episode_steps=8)


def cart(**kwargs):
    return gymnasium.make("WrappedCart-v0", disable_env_checker=True, **kwargs)


class Steering:
    """Steers by the simulator's own state, and so alike inside any wrapper."""

    def __init__(self, env, scale=1.0, limit=2):
        self.cart, self.scale, self.limit = env.unwrapped, scale, limit

    def __call__(self, observation):
        return self.scale * np.clip(4 * np.diff(self.cart.state), -self.limit, self.limit).astype(np.float32)


def assert_same(episodes, others):
    for one, other in zip(episodes, others, strict=True):
        assert one.observations.keys() == other.observations.keys()
        for key, values in one.observations.items():
            np.testing.assert_allclose(values, other.observations[key], atol=1e-5)
        np.testing.assert_allclose(one.actions, other.actions, atol=1e-5)
        np.testing.assert_allclose(one.rewards, other.rewards, atol=1e-5)


def doubled(env):
    return wrappers.TransformObservation(env, lambda seen: seen | {"state": 2 * seen["state"]}, env.observation_space)


def with_goal(desired):
    return GoalWrapper(cart(), Place("state", columns=[0]), desired, tolerance=0.1)


@pytest.mark.parametrize(
    ("build", "scale"),
    [
        (lambda: with_goal(Place("state", columns=[1])), 1),
        (lambda: wrappers.FilterObservation(with_goal(Place(info="target")), ["achieved_goal", "desired_goal"]), 1),
        (lambda: wrappers.FrameStackObservation(wrappers.FlattenObservation(cart()), 3), 1),
        (lambda: wrappers.RescaleAction(cart(), np.float32(-1), np.float32(1)), 0.5),
        (lambda: doubled(cart()), 1),  # These two leave the spaces as they are.
        (lambda: wrappers.TransformReward(cart(), lambda reward: 10 * reward), 1),
    ],
)
def test_bare_and_wrapped_recordings_are_read_alike(build, scale):
    write_dataset("bare", bare := cart(), Steering(bare), episodes=5)
    write_dataset("wrapped", env := build(), Steering(env, scale), episodes=5)
    assert_same(read("bare", env), read("wrapped", env))


class Repeating(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def peeking(env):
    space = spaces.Box(-9, 9, (2,))
    return wrappers.TransformObservation(env, lambda _: env.unwrapped.state.astype(np.float32), space)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env: wrappers.FlattenObservation(Repeating(env)), "disagrees"),
        (
            lambda env: GoalWrapper(env, Place("state", columns=[0]), Place(info="at", columns=[0]), 0.1),
            "cannot pass through",
        ),
        (peeking, "reads the simulator"),
    ],
)
def test_wrappers_that_need_the_simulator_are_refused(wrap, message):
    write_dataset("bare", bare := cart(), Steering(bare), episodes=5)
    with pytest.raises(UsageError, match=message):
        read("bare", wrap(bare))


def test_actions_out_of_bounds_are_clipped_on_request():
    write_dataset("wild", env := cart(), Steering(env, limit=9), episodes=5)
    write_dataset("tame", env, Steering(env), episodes=5)
    with pytest.raises(UsageError, match=r"outside the range -2 to 2.*demos\.clip_actions"):
        read("wild", env)
    assert_same(read("wild", env, clip_actions=True), read("tame", env))


class Corridor(gymnasium.Env):
    """Its mask rules out a step into a wall, and an action that is ruled out is an error."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.integers(4)
        return np.float32([self.at]), {}

    def step(self, action):
        assert self.action_masks()[action]
        self.at += action - 1
        return np.float32([self.at]), -float(self.at < 3), False, False, {}

    def action_masks(self):
        return np.array([self.at > 0, True, self.at < 3])


@pytest.mark.parametrize("seeds", [True, False])
def test_masks_come_from_playing_an_episode_again_or_else_allow_only_its_action(seeds):
    write_dataset("set", bare := wrappers.TimeLimit(Corridor(), 15), lambda seen: 1 + int(seen[0] < 3), episodes=4)
    rewrite("set", "actions", lambda actions: actions, seeds)
    for episode in read("set", with_observed_mask(bare), mask_actions=True):
        at, masks = episode.observations["observation"][:-1, 0], episode.observations["action_mask"][:-1]
        true_masks = np.column_stack([at > 0, at > -1, at < 3])
        np.testing.assert_array_equal(masks, true_masks if seeds else np.eye(3)[episode.actions[:, 0]])


def test_without_hindsight_a_demonstrated_crash_is_charged_as_a_real_one():
    goal = {
        "achieved": {"key": "state", "columns": [0]},
        "desired": {"key": "state", "columns": [1]},
        "tolerance": 0.01,
    }
    write_dataset("set", cart(crashes=True), lambda _: np.float32([2]), episodes=1)
    task = ["env.id=WrappedCart-v0", "env.kwargs.crashes=true", f"env.goal={goal}".replace("'", ""), "scene=null"]
    with check(Request.parse([*task, "buffer=replay", "algo.gamma=0.9", "demos.source=set"]).draft()) as checked:
        assert checked.demonstrations.returns.tolist() == pytest.approx([-2 - 1 / (1 - 0.9)])
