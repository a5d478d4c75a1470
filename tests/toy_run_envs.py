"""Small envs for whole runs, named as `toy_run_envs:NAME-v0`.

TOY_FAULT=KIND:STEP makes an env misbehave at that step of its life. Only envs built with `faulty=True`
obey, so `env.per_env_kwargs` can spare the env that checks and evaluates. With `faulty="evaluation"`, STEP counts the
evaluations of a run with seed 0, and the fault comes in their second episode.
"""

import os
import signal
import sys
import types

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.envs.tasks.spring_network import SpringNetworkEnv
from graphher_cli.spaces.records import RecordSpace


class Faults(gymnasium.Wrapper):
    def __init__(self, env, faulty):
        super().__init__(env)
        kind, _, step = os.environ.get("TOY_FAULT", ":0").partition(":")
        self.kind, self.left = kind, int(step) if faulty else 0
        self.counts_all, self.counts_next = faulty != "evaluation", False

    def reset(self, *, seed=None, options=None):
        self.counts_next = seed == episode_seed(0, EVALUATION, 0, 1)
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        counts, self.counts_next = self.counts_all or self.counts_next, False
        self.left -= counts
        if counts and self.left == 0:
            if self.kind == "raise":
                raise RuntimeError("the gearbox jammed")
            if self.kind == "exit":
                sys.exit()
            if self.kind == "nan_reward":
                reward = np.nan
            elif self.kind == "nan_observation":
                observation["observation"][0] = np.nan
            else:
                for name in self.kind.split("+"):
                    signal.raise_signal(getattr(signal, name))
        return observation, reward, *rest


def box(*shape):
    return spaces.Box(-1, 1, shape)


class Point(gymnasium.Env):
    """A goal env. `noisy` makes it ignore its seed, and `options` must survive config.yaml."""

    def __init__(self, discrete=False, size=2, noisy=False, chatty=False, options=None):
        self.observation_space = spaces.Dict(observation=box(size), achieved_goal=box(size), desired_goal=box(size))
        self.action_space = spaces.Discrete(2 * size) if discrete else box(size)
        self.moves = np.vstack([np.eye(size), -np.eye(size)]) if discrete else None
        self.size, self.noisy = size, noisy
        if chatty:
            print("Welcome to the point simulator")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = np.random.default_rng() if self.noisy else self.np_random
        self.position, self.goal = random.uniform(-0.5, 0.5, (2, self.size)).astype(np.float32)
        return self.observe(), {}

    def observe(self):
        return {"observation": self.position.copy(), "achieved_goal": self.position.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.4).astype(np.float32) - 1

    def step(self, action):
        move = action if self.moves is None else self.moves[action]
        drift = self.np_random.normal(0, 0.01, self.size)
        self.position = np.clip(self.position + 0.2 * move + drift, -1, 1).astype(np.float32)
        reward = float(self.compute_reward(self.position, self.goal, None))
        return self.observe(), reward, False, False, {"is_success": reward == 0}


# An episode's length -> its last step's terminated, truncated, success flag and other info.
ENDINGS = {
    1: (True, False, True, {}),
    2: (True, False, False, {}),
    3: (False, True, True, {}),
    4: (True, True, False, {}),
    5: (False, True, False, {}),  # its flag is up on step 2 only
    6: (False, True, False, {"failed": False}),
    7: (True, False, True, {"failed": True}),
}
ENDED = []  # the lengths of the episodes that envs built with `counted=True` have ended


class Scripted(gymnasium.Env):
    """Ends in one of `ENDINGS`, whatever the actions. Its return is its length."""

    observation_space = box(1)

    def __init__(self, discrete=False, key="is_success", counted=False):
        self.action_space = spaces.Discrete(2) if discrete else box(1)
        self.key, self.counted = key, counted

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.steps = int(self.np_random.integers(1, 8)), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        terminated, truncated, flag, info = False, False, (self.length, self.steps) == (5, 2), {}
        if self.steps == self.length:
            terminated, truncated, flag, info = ENDINGS[self.length]
            ENDED.extend([self.length] * self.counted)
        info = {self.key: flag, **info} if self.key else {}
        return np.array([self.steps / 7], np.float32), 1.0, terminated, truncated, info


class Growing(gymnasium.Env):
    """A chain that gains a node on each of its 9 steps. The checks before training see a short one."""

    observation_space = spaces.Graph(box(2), None)
    action_space = spaces.Sequence(box(1), stack=True)

    def __init__(self, grows=False):
        self.grows = grows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 2
        return self.observe(), {}

    def observe(self):
        links = np.stack([np.arange(self.count - 1), np.arange(1, self.count)], axis=1)
        return spaces.GraphInstance(self.np_random.uniform(-1, 1, (self.count, 2)).astype(np.float32), None, links)

    def step(self, action):
        assert len(action) == self.count
        self.count += self.grows
        return self.observe(), -float(np.square(action).mean()), False, False, {}


class Nested(gymnasium.Env):
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, records=False):
        nested = spaces.Dict(arm=spaces.Dict(angles=box(2), mode=spaces.Discrete(3)), lamps=spaces.MultiBinary(2))
        self.observation_space = RecordSpace(nested) if records else nested

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in (-1, 0, 1)
        return self.observation_space.sample(), float(action), False, False, {}


class OldApi(Growing):
    def reset(self):
        return self.observe()


ROBOT = types.SimpleNamespace(position=None, connections=0, most_connections=0, jumps=0)


class Robot(gymnasium.Env):
    """Every instance drives the one `ROBOT`, which counts the steps that start where another instance left it.

    `start` is where a reset puts it: at a "seeded" place, at "home", or "anywhere" whatever the seed.
    """

    observation_space, action_space = spaces.Box(-9, 9, (1,)), box(1)

    def __init__(self, start="seeded", trains=False):
        self.start, self.trains = start, trains
        ROBOT.connections += 1
        ROBOT.most_connections = max(ROBOT.most_connections, ROBOT.connections)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = np.random.default_rng() if self.start == "anywhere" else self.np_random
        self.left_at = ROBOT.position = random.uniform(-1, 1, 1).astype(np.float32) * (self.start != "home")
        return ROBOT.position, {}

    def step(self, action):
        ROBOT.jumps += self.trains and ROBOT.position is not self.left_at
        self.left_at = ROBOT.position = ROBOT.position + 0.1 * action
        return ROBOT.position, -abs(float(ROBOT.position[0])), False, False, {}

    def close(self):
        ROBOT.connections -= 1


class RemoteRobot(gymnasium.Env):
    """As `Robot`, but the robot is a file, which other processes reach too. It raises if it was moved."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), box(1)

    def __init__(self, trains=False):
        self.trains = trains

    def move_to(self, position):
        self.left_at = np.float32(position)
        self.left_at.tofile("robot")
        return self.left_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.move_to(self.np_random.uniform(-1, 1, 1)), {}

    def step(self, action):
        position = np.fromfile("robot", np.float32)
        assert position == self.left_at or not self.trains
        return self.move_to(position + 0.1 * action), 0.0, False, False, {}


class Paid(gymnasium.Env):
    """Each step pays what the reset's options say, or 1."""

    observation_space = action_space = box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pay = (options or {}).get("pay", 1.0)
        return np.array([self.pay / 100], np.float32), {}

    def step(self, action):
        return np.array([self.pay / 100], np.float32), self.pay, False, False, {}


def space_of(kind):
    return {
        "box": lambda: spaces.Box(-3, 5, (2,)),
        "grid": lambda: spaces.Box(-1, 1, (2, 3), np.float64),
        "image": lambda: spaces.Box(0, 255, (96, 96, 3), np.uint8),
        "long": lambda: spaces.Box(-1, 1, (7000,)),
        "bytes": lambda: spaces.Box(0, 255, (3,), np.uint8),
        "discrete": lambda: spaces.Discrete(3, start=-1),
        "choices": lambda: spaces.MultiDiscrete([2, 3]),
        "bits": lambda: spaces.MultiBinary(3),
        "nested": lambda: spaces.Dict(a=box(2), b=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])),
    }[kind]()


class Sampled(gymnasium.Env):
    """Draws observations from the named kind of space. Rewards follow the actions, and episodes vary in length."""

    def __init__(self, observes="box", takes="box"):
        self.observation_space, self.action_space = space_of(observes), space_of(takes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        ends = self.np_random.random() < 0.15
        return self.observation_space.sample(), float(np.sum(action)), ends, False, {}


gymnasium.register("Robot-v0", Robot, max_episode_steps=7)
gymnasium.register("Sampled-v0", lambda faulty=False, **kwargs: Faults(Sampled(**kwargs), faulty), max_episode_steps=9)
gymnasium.register("RemoteRobot-v0", RemoteRobot, max_episode_steps=7)
gymnasium.register("Paid-v0", lambda faulty=False: Faults(Paid(), faulty), max_episode_steps=7)
gymnasium.register("Point-v0", lambda faulty=False, **kwargs: Faults(Point(**kwargs), faulty), max_episode_steps=7)
gymnasium.register("Springs-v0", lambda faulty=False: Faults(SpringNetworkEnv((2, 4)), faulty), max_episode_steps=7)
gymnasium.register("Scripted-v0", Scripted)
gymnasium.register("ScriptedThreshold-v0", Scripted, reward_threshold=4)
gymnasium.register("Growing-v0", Growing, max_episode_steps=9)
gymnasium.register("Nested-v0", Nested, max_episode_steps=5)
gymnasium.register("OldApi-v0", OldApi)
