"""Unregistered envs, wrappers and callbacks for the tests of users' own parts, named as `toy_part_envs:NAME`."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Toy(gymnasium.Env):
    """Episodes of `length` steps. A subclass draws its state in `draw`."""

    length = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.draw()
        return self.observe(), self.info()

    def step(self, action):
        reward = self.act(action)
        self.steps += 1
        return self.observe(), float(reward), False, self.steps == self.length, self.info() | {"last_reward": reward}

    def info(self):
        return {}


class Columns(Toy):
    """A point that keeps its goal in the observation's last columns, in the reset's info, or under a key."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, where="columns", speed=0.3):
        self.where, self.speed = where, speed
        box = spaces.Box(-9, 9, (5 if where == "columns" else 3,))
        keys = {"state": box, "target": spaces.Box(-9, 9, (2,)), "mission": spaces.Text(5)}
        self.observation_space = spaces.Dict(keys) if where == "key" else box

    def draw(self):
        self.position, self.goal = self.np_random.uniform(-0.5, 0.5, (2, 2)).astype(np.float32)

    def observe(self):
        state = np.array([self.steps, *self.position], np.float32)
        if self.where == "key":
            return {"state": state, "target": self.goal, "mission": "go"}
        return np.concatenate([state, self.goal]) if self.where == "columns" else state

    def info(self):
        return {"speed": self.speed, "label": "text"} | ({"goal": self.goal} if self.steps == 0 else {})

    def act(self, action):
        self.position = self.position + self.speed * np.asarray(action, np.float32)
        return -np.linalg.norm(self.position - self.goal)


class Forbidden(Toy):
    """The highest allowed action pays most, and an illegal one raises. `mask` says where the mask is given."""

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, mask="observation", sees="vector", continuous=False):
        self.mask, self.sees = mask, sees
        graph = spaces.Graph(spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (1,)))
        seen = {"vector": spaces.Box(-1, 1, (2,)), "image": spaces.Box(0, 255, (6, 6, 1), np.uint8), "graph": graph}
        self.seen = seen[sees]
        with_mask = spaces.Dict(seen=self.seen, action_mask=spaces.Box(0, 1, (5,)))
        self.observation_space = with_mask if mask == "observation" else self.seen
        if mask == "method":
            self.action_masks = lambda: self.allowed
        if continuous:
            self.action_space = spaces.Box(-1, 1, (5,))

    def draw(self):
        self.allowed = self.np_random.permutation(5) < 2
        if self.mask == "attribute":
            self.action_masks = self.allowed

    def observe(self):
        self.seen.seed(int(self.np_random.integers(2**31)))
        seen = self.seen.sample(num_nodes=3, num_edges=2) if self.sees == "graph" else self.seen.sample()
        return {"seen": seen, "action_mask": self.allowed.astype(np.float32)} if self.mask == "observation" else seen

    def info(self):
        in_info = (self.mask == "info" and self.steps < self.length) or (self.mask == "late" and self.steps)
        return {"action_mask": self.allowed} if in_info else {}

    def act(self, action):
        assert self.allowed[action - 1] or self.mask == "late", "an illegal action"
        best = action - 1 == np.flatnonzero(self.allowed).max()
        self.draw()
        return float(best)


class Knobs(Toy):
    """Two knobs with a mask each, as Gymnasium has them. The second often allows nothing, and is free then."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.MultiDiscrete([3, 2])

    def draw(self):
        self.allowed = self.np_random.permutation(3) < 1, self.np_random.permutation(4)[:2] < 1

    def action_masks(self):
        return self.allowed

    def observe(self):
        return np.zeros(1, np.float32)

    def act(self, action):
        assert all(mask[choice] or not mask.any() for mask, choice in zip(self.allowed, action, strict=True))
        self.draw()
        return 0.0


class Lamp(Toy):
    """A lamp on the left or the right of a picture says which way to act. `goals` adds goals of that kind."""

    def __init__(self, discrete=False, goals=None, shape=(8, 8, 3), dtype="uint8"):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))
        self.picture, self.goals = spaces.Box(0, 255, shape, np.dtype(dtype)), goals
        goal = self.picture if goals == "image" else spaces.Box(-1, 1, (1,))
        both = spaces.Dict(observation=self.picture, achieved_goal=goal, desired_goal=goal)
        self.observation_space = both if goals else self.picture

    def draw(self):
        self.side, self.goal = self.np_random.integers(2, size=2)

    def show(self, side):
        picture = np.zeros(self.picture.shape, self.picture.dtype)
        picture[:, 1 + 5 * side] = 200
        return picture

    def observe(self):
        if not self.goals:
            return self.show(self.side)
        goals = [self.show(s) if self.goals == "image" else np.array([s], np.float32) for s in (self.side, self.goal)]
        return {"observation": self.show(self.side), "achieved_goal": goals[0], "desired_goal": goals[1]}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=(-3, -2, -1) if self.goals == "image" else -1)

    def act(self, action):
        chosen = int(np.sum(action) > 0)
        if self.goals:
            self.side = chosen
            return -float(chosen != self.goal)
        right = chosen == self.side
        self.draw()
        return float(right)


class Arrays(Toy):
    """A chain of `size` nodes, in arrays with room for one more. Choosing the marked node's successor pays."""

    def __init__(self, form="edge_index", size=4):
        self.form, self.size, room = form, size, size + 1
        links = spaces.Box(-1, size, (2, room), np.int32) if form == "edge_index" else spaces.Box(0, 1, (room, room))
        self.observation_space = spaces.Dict(x=spaces.Box(-1, 1, (room, 1)), links=links)
        self.action_space = spaces.Discrete(room)

    def draw(self):
        self.order = self.np_random.permutation(self.size)

    def observe(self):
        x = np.array([[node == self.order[0]] for node in range(self.size)] + [[-1]], np.float32)
        space = self.observation_space["links"]
        links = np.full(space.shape, space.low.min(), space.dtype)
        if self.form == "edge_index":
            links[:, : self.size - 1] = self.order[:-1], self.order[1:]
        else:
            links[self.order[:-1], self.order[1:]] = 1
        return {"x": x, "links": links}

    def act(self, action):
        assert action < self.size, "an absent node"
        right = action == self.order[1]
        self.draw()
        return float(right)


class Labelled(gymnasium.Wrapper):
    def __init__(self, env, label):
        super().__init__(env)
        self.label = label


CALLS = []


class Watcher(BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at = stop_at

    def _on_training_start(self):
        CALLS.append(("start", self.num_timesteps))

    def _on_step(self):
        self.logger.record("mine/step", self.num_timesteps)
        self.logger.record("mine/words", "no number")
        self.logger.dump()
        return self.num_timesteps != self.stop_at

    def _on_training_end(self):
        CALLS.append(("end", self.num_timesteps))


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space, size, activation=torch.nn.ReLU):
        super().__init__(space, size)
        self.layers = torch.nn.Sequential(torch.nn.Linear(space.shape[0], size), activation())

    def forward(self, inputs):
        return self.layers(inputs)


def halving(remaining, start):
    return start * (1 + remaining) / 2


class Pictures(Toy):
    """The action must name one of four states, which `kind` hides in pictures of awkward scales or sizes."""

    action_space = spaces.Discrete(4)

    def __init__(self, kind):
        self.kind = kind
        self.state, self.np_random = 0, np.random.default_rng(0)
        bounds = {np.uint8: 255, np.uint16: 65535, np.float32: np.inf}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(0, bounds[v.dtype.type], v.shape, v.dtype) for key, v in self.observe().items()}
        )

    def draw(self):
        self.state = int(self.np_random.integers(4))

    def observe(self):
        noise, bar = self.np_random.random((12, 12, 1), np.float32), np.zeros((12, 12, 1), np.float32)
        bar[:, 3 * self.state : 3 * self.state + 3] = 1
        if self.kind == "camera beside millimetres":
            return {"rgb": np.uint8(255 * bar), "depth": 1000 + 1000 * noise}
        if self.kind == "uint16 beside a camera":
            return {"rgb": np.uint8(255 * noise), "depth": np.uint16(900 + 40 * bar)}
        if self.kind == "channels of two scales":
            return {"rgbd": np.concatenate([0.01 * bar, 255 * noise], axis=2)}
        if self.kind == "brightness":
            return {"rgb": np.full((12, 12, 1), 50 + 50 * self.state, np.uint8)}
        picture = np.zeros((35, 33, 1), np.uint8)
        picture[32:], picture[:, 32] = 255 * (self.state % 2), 255 * (self.state // 2)
        return {"last rows and column": picture}

    def act(self, action):
        right = action == self.state
        self.draw()
        return float(right)
