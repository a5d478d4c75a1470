"""Small goal envs of the kinds that users write, sound and broken. Each is registered as ClassName-v0."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from graphher_cli.buffers import HindsightReplayBuffer


class Puck(gym.Env):
    """Slide a point to a spot. Rewards are -1 or 0, and it never terminates."""

    success_key = "is_success"

    def __init__(self, shape=(2,), ends=False, radius=0.1):
        self.shape, self.ends, self.radius = tuple(shape), ends, radius
        box = spaces.Box(-1, 1, self.shape)
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Box(-2, 2, (int(np.prod(shape)),))

    def observe(self):
        return {"observation": self.at.copy(), "achieved_goal": self.at.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = (np.array(x, np.float32) for x in self.np_random.uniform(-0.8, 0.8, (2, *self.shape)))
        return self.observe(), {}

    def distance(self, achieved, desired):
        return np.sqrt(np.square(achieved - desired).sum(tuple(range(-len(self.shape), 0))))

    def compute_reward(self, achieved, desired, info):
        return -(self.distance(achieved, desired) > self.radius).astype(float)

    def info(self, action):
        return {}

    def reward(self, info):
        return float(self.compute_reward(self.at.copy(), self.goal.copy(), info))

    def step(self, action):
        self.at = np.array(np.clip(self.at + 0.1 * np.reshape(action, self.shape), -1, 1), np.float32)
        success, info = bool(self.distance(self.at, self.goal) <= self.radius), self.info(action)
        if self.success_key:
            info[self.success_key] = success
        return self.observe(), self.reward(info), self.ends and success, False, info


class Dense(Puck):
    def compute_reward(self, achieved, desired, info):
        return -self.distance(achieved, desired)


class Unflagged(Puck):
    success_key = None


class Terminating(Puck):
    """As in PointMaze, compute_terminated gives one bool for a whole batch."""

    def compute_terminated(self, achieved, desired, info):
        return self.ends and bool(np.linalg.norm(achieved - desired) <= self.radius)


class Unbatched(Puck):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > self.radius)


class MixesRows(Puck):
    """Right for one step, and for a batch of only hits or only misses."""

    def compute_reward(self, achieved, desired, info):
        return np.full(achieved.shape[:-1], -float(np.linalg.norm(achieved - desired) > self.radius))


class InPlace(Puck):
    def compute_reward(self, achieved, desired, info):
        achieved -= desired
        return -(np.linalg.norm(achieved, axis=-1) > self.radius).astype(float)


class Effort(Puck):
    def info(self, action):
        return {"effort": float(np.abs(action).sum()), "unused": np.zeros(50)}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info.get("effort", 0.0)


class LoopsOverInfo(Effort):
    def compute_reward(self, achieved, desired, info):
        return Puck.compute_reward(self, achieved, desired, info) - sum(v for k, v in info.items() if k == "effort")


class Cliff(Puck):
    """Passing x = 0.6 ends the episode with a penalty that compute_reward knows nothing of."""

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        fell = bool(self.at[0] > 0.6) and not info["is_success"]
        return observation, reward - 5 * fell, terminated or fell, truncated, info


class MovesGoal(Puck):
    """As in AntMaze v3, asking whether a goal is reached draws a new one."""

    def compute_terminated(self, achieved, desired, info):
        self.goal[:] = self.np_random.uniform(-1, 1, 2)
        return False


class NestedGoals(Puck):
    def __init__(self):
        super().__init__()
        goal = spaces.Dict(x=spaces.Box(-1, 1, (1,)), y=spaces.Box(-1, 1, (1,)))
        self.observation_space = spaces.Dict(observation=goal, achieved_goal=goal, desired_goal=goal)

    def observe(self):
        return {key: {"x": value[:1], "y": value[1:]} for key, value in super().observe().items()}

    def reward(self, info):
        observation = self.observe()
        return self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)

    def compute_reward(self, achieved, desired, info):
        return -float(np.hypot(achieved["x"] - desired["x"], achieved["y"] - desired["y"])[0] > self.radius)


class Rescaled(Puck):
    def reward(self, info):
        return 10 * super().reward(info)


class OwnGoal(Puck):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(self.at, self.goal, info)


class LiveHand(Puck):
    """compute_reward charges for the distance to a hand, which it reads from the simulator."""

    def __init__(self):
        super().__init__()
        self.sim = SimpleNamespace(hand=np.zeros(2))

    def info(self, action):
        self.sim.hand = np.array(action)
        return {}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - self.distance(achieved, self.sim.hand)


class Progress(Puck):
    """Pays for the distance that a step gains on the goal."""

    def step(self, action):
        self.before = self.at
        return super().step(action)

    def info(self, action):
        return {"before": self.before}

    def compute_reward(self, achieved, desired, info):
        return self.distance(info["before"], desired) - self.distance(achieved, desired)


class ProgressTerminating(Progress, Terminating):
    pass


class DenseUnflagged(Dense, Unflagged):
    pass


class StaleGoal(Puck):
    """A success draws a new goal, but only after the observation has been built."""

    def step(self, action):
        result = super().step(action)
        if result[4]["is_success"]:
            self.goal = self.np_random.uniform(-0.8, 0.8, 2).astype(np.float32)
        return result


class Contacts(Puck):
    """compute_reward needs info['contacts'], which is a set, a dict that is updated in place, or an object."""

    def __init__(self, kind="set"):
        super().__init__()
        self.kind, self.reused = kind, {"touching": []}

    def info(self, action):
        self.reused["touching"][:] = touching = ["wall"] if action[0] > 0 else []
        forms = {"set": set(touching), "reused": self.reused, "object": SimpleNamespace(touching=touching)}
        return {"contacts": forms[self.kind]}

    def compute_reward(self, achieved, desired, info):
        contacts = vars(info["contacts"]) if self.kind == "object" else info["contacts"]
        touching = contacts if self.kind == "set" else contacts["touching"]
        return super().compute_reward(achieved, desired, info) - 0.5 * len(touching)


class _StepsWell(Puck):
    def reward(self, info):
        return float(Puck.compute_reward(self, self.at, self.goal, info))


class TwoArguments(_StepsWell):
    def compute_reward(self, achieved, desired):
        return 0.0


class Abstract(_StepsWell):
    def compute_reward(self, achieved, desired, info):
        raise NotImplementedError


class RewardPerAxis(_StepsWell):
    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)


class NoReward(_StepsWell):
    @property
    def compute_reward(self):
        raise AttributeError("compute_reward")


class Respaced(Puck):
    def __init__(self, shape=(2,), dtype="float32"):
        super().__init__()
        self.observation_space["desired_goal"] = spaces.Box(-1, 1, tuple(shape), np.dtype(dtype))

    def observe(self):
        space = self.observation_space["desired_goal"]
        return super().observe() | {"desired_goal": np.zeros(space.shape, space.dtype)}


class NoGoals(Puck):
    """A nested Dict that is no goal env."""

    def __init__(self):
        super().__init__()
        body = spaces.Dict(at=spaces.Box(-1, 1, (2,)), x=spaces.Box(-1, 1, ()), side=spaces.Discrete(2))
        self.observation_space = spaces.Dict(body=body, target=spaces.Box(-1, 1, (2,)))

    def observe(self):
        return {"body": {"at": self.at, "x": self.at[0], "side": int(self.at[0] > 0)}, "target": self.goal}


class Dials(gym.Env):
    """Turn two dials to a code. It pays +1 and ends on success, with no compute_terminated."""

    def __init__(self, size=6, kind="multi"):
        self.size, self.kind = size, kind
        space = {
            "multi": spaces.MultiDiscrete([size, size]),
            "discrete": spaces.Discrete(size * size),
            "bytes": spaces.Box(0, 255, (2,), np.uint8),
        }[kind]
        self.observation_space = spaces.Dict(observation=space, achieved_goal=space, desired_goal=space)
        self.action_space = spaces.Discrete(4)

    def observe(self):
        at, code = (
            x[0] * self.size + x[1]
            if self.kind == "discrete"
            else x.astype(self.observation_space["observation"].dtype)
            for x in (self.at, self.code)
        )
        return {"observation": at, "achieved_goal": at, "desired_goal": code}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.at, self.code = (np.array(divmod(cell, self.size)) for cell in cells)
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        same = np.equal(achieved, desired)
        return 1.0 * (same if self.kind == "discrete" else same.all(-1))

    def step(self, action):
        self.at[action // 2] = (self.at[action // 2] + (1, -1)[action % 2]) % self.size
        success = bool((self.at == self.code).all())
        return self.observe(), float(success), success, False, {"success": success}


for _class in [value for value in list(globals().values()) if isinstance(value, type) and issubclass(value, gym.Env)]:
    gym.register(f"{_class.__name__}-v0", _class, max_episode_steps=20)


def make(name, **kwargs):
    return gym.make(f"{name}-v0", disable_env_checker=True, **kwargs)


def play(envs, buffer, steps, seed=0):
    """Adds random steps of a vector env, as SB3's algorithms do."""
    envs.seed(seed)
    envs.action_space.seed(seed)
    observations = envs.reset()
    for _ in range(steps):
        actions = np.array([envs.action_space.sample() for _ in range(envs.num_envs)])
        following, rewards, dones, infos = envs.step(actions)
        last = {key: values.copy() for key, values in following.items()}
        for index in np.flatnonzero(dones):
            for key, value in infos[index]["terminal_observation"].items():
                last[key][index] = value
        buffer.add(observations, last, actions, rewards, dones, infos)
        observations = following
    return buffer


def filled_buffer(env, steps=200, buffer_class=HindsightReplayBuffer, capacity=10_000, vec=DummyVecEnv, **options):
    envs = vec([lambda: env])
    np.random.seed(0)
    return play(envs, buffer_class(capacity, envs.observation_space, envs.action_space, envs, "cpu", **options), steps)
