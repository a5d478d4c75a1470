"""A 2-D pusher, and a wrapper that disguises any goal env. The scene benchmarks use them too."""

import contextlib

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Pusher(gym.Env):
    """A round finger pushes a disc, in millimetres. Only `achieved_goal` holds the disc.

    With `current`, each episode has a steady flow along x, which carries the finger and is the last column.
    """

    RADIUS, STRIDE, TOLERANCE = 45.0, 30.0, 40.0

    def __init__(self, current=False, goal_offset=0.0):
        self.current, self.goal_offset = current, goal_offset
        point = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        observation = spaces.Box(-np.inf, np.inf, (2 + current,), np.float64)
        self.observation_space = spaces.Dict(observation=observation, achieved_goal=point, desired_goal=point)
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.finger = self.disc = np.full(2, 500.0)
        while np.linalg.norm(self.disc - self.finger) < 2 * self.RADIUS:
            self.disc, self.goal = self.np_random.uniform(350, 650, (2, 2))
        self.goal[0] += self.goal_offset
        self.flow = self.np_random.uniform(-5, 5) * self.current
        return self._observation(), {}

    def step(self, action):
        for _ in range(4):
            self.finger = self.finger + (self.STRIDE * np.clip(action, -1, 1) + [self.flow, 0]) / 4
            gap = self.disc - self.finger
            self.disc = self.finger + gap * max(self.RADIUS / np.linalg.norm(gap), 1)
        reward = float(self.compute_reward(self.disc, self.goal, {}))
        return self._observation(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > self.TOLERANCE).astype(float)

    def _observation(self):
        columns = np.append(self.finger, [self.flow] * self.current)
        return {"observation": columns, "achieved_goal": self.disc.copy(), "desired_goal": self.goal.copy()}


class Bulldozer(Pusher):
    """A pusher that touches the disc from far beyond the tolerance."""

    RADIUS, TOLERANCE = 90.0, 20.0


class Servo(Pusher):
    """A pusher whose finger follows after a `lag`. It also observes a landmark, and where the finger was a step ago."""

    def __init__(self, stride=30.0, lag=0, stuck=False):
        super().__init__()
        self.STRIDE, self.lag, self.stuck = stride, lag, stuck
        self.observation_space["observation"] = spaces.Box(-np.inf, np.inf, (6,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.speed, self.last = np.zeros(2), np.full(2, 500.0)
        self.landmark = np.random.default_rng([seed or 0, 1]).uniform(450, 550, 2)
        return super().reset(seed=seed)

    def step(self, action):
        self.last, self.speed = self.finger, (self.lag * self.speed + action) / (self.lag + 1)
        disc, (observation, *rest) = self.disc, super().step(self.speed)
        self.disc = disc if self.stuck else self.disc
        return observation | {"achieved_goal": self.disc.copy()}, *rest

    def _observation(self):
        return super()._observation() | {"observation": np.r_[self.finger, self.landmark, self.last]}


class Jointed(Pusher):
    """A pusher with three actions, none of which moves it along an axis."""

    MOVES = np.array([[0.5, 0.5], [0.5, -0.4], [-0.3, 0.4]])

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(0, 4, (3,))

    def step(self, action):
        return super().step((action / 2 - 1) @ self.MOVES)


class Flawed(Pusher):
    """A pusher whose symmetry has one `flaw`. The first three lie to the right of the start, evenly about its y."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw = flaw

    def step(self, action):
        action, x = np.clip(action, -1, 1), self.finger[0] - 500
        if self.flaw == "wall" and x + self.STRIDE * action[0] > 40:
            action = action * [0, 1]
        self.flow = 12.0 * (self.flaw == "wind")
        observation, reward, _, truncated, info = super().step(action)
        inside = bool(np.linalg.norm(self.finger - [590, 500]) < 50)
        fell, toll = inside and self.flaw == "hole", inside and self.flaw == "toll"
        return observation, reward - 50 * fell - 2 * toll, fell, truncated, info


class Disguised(gym.Wrapper):
    """Pads the columns with noise, gives each a unit between 0.1 and 10, and shuffles them.

    The actions are shuffled too, and about half of them reversed. Column `source[i]` of the padded original is at i.
    """

    def __init__(self, env, seed=0, noise=6, rescale=True):
        super().__init__(env)
        rng = np.random.default_rng(seed)
        width, count = env.observation_space["observation"].shape[0] + noise, env.action_space.shape[0]
        self.noise, self.source = noise, rng.permutation(width)
        self.units = 10 ** rng.uniform(-1, 1, width) if rescale else np.ones(width)
        self.action_source, self.signs = rng.permutation(count), rng.choice([-1, 1], count).astype(np.float32)
        columns = spaces.Box(-np.inf, np.inf, (width,), np.float64)
        self.observation_space = spaces.Dict({**env.observation_space.spaces, "observation": columns})

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        self.rng = np.random.default_rng(seed)
        return self._disguised(observation), info

    def step(self, action):
        observation, *rest = self.env.step((self.signs * action)[self.action_source])
        return self._disguised(observation), *rest

    def _disguised(self, observation):
        padded = np.append(observation["observation"], self.rng.normal(size=self.noise))
        return {**observation, "observation": padded[self.source] * self.units}


def disguised(inner, render_mode=None, **options):
    from graphher_cli.envs.factory import make_env

    return Disguised(make_env(inner).unwrapped, **options)


def inspected(*overrides):
    """A command's settings once its scene is settled, and what the search for that scene gave."""
    from graphher_cli.config.request import Request
    from graphher_cli.training.inspection import OpenEnv, read_spaces, settle

    draft = Request.parse(list(overrides)).draft()
    with contextlib.closing(OpenEnv()) as open_env:
        return settle(draft, read_spaces(draft, open_env), open_env)


gym.register("Pusher-v0", Pusher, max_episode_steps=50)
gym.register("Servo-v0", Servo, max_episode_steps=200)
gym.register("Jointed-v0", Jointed, max_episode_steps=50)
gym.register("Flawed-v0", Flawed, max_episode_steps=50)
gym.register("Disguised-v0", disguised, max_episode_steps=50)
gym.register("Bulldozer-v0", Bulldozer, max_episode_steps=50)
