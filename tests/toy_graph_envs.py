"""Small graph envs of the kinds that users write. Each is registered as ClassName-v0."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.envs.adapter import AdaptedEnv


def ring(n):
    """Each node hears from the one before it only, so that reversed links give wrong answers."""
    return np.stack([np.arange(n), (np.arange(n) + 1) % n], axis=1)


class Whispers(gym.Env):
    """Each node hears its predecessor's sign times the link's. The graph is new at every step.

    `action` asks for that of every node ("signs" or "values"), for the node that hears the most ("node"),
    or for the sign of the mean ("sign" or "value").
    """

    def __init__(self, action="signs", sizes=(3, 6), pyg=False):
        self.kind, self.sizes, self.pyg = action, sizes, pyg
        self.observation_space = spaces.Graph(spaces.Box(-2, 2, (1,)), spaces.Box(-1, 1, (1,)))
        self.action_space = {
            "signs": spaces.Sequence(spaces.Discrete(2), stack=True),
            "values": spaces.Sequence(spaces.Box(-2, 2, (1,)), stack=True),
            "node": spaces.Discrete(sizes[1]),
            "sign": spaces.Discrete(2),
            "value": spaces.Box(-2, 2, (1,)),
        }[action]
        if action == "node":
            mask = spaces.Sequence(spaces.Discrete(2), stack=True)
            self.observation_space = spaces.Dict(graph=self.observation_space, action_mask=mask)

    def observe(self):
        n = self.np_random.integers(self.sizes[0], self.sizes[1] + 1)
        nodes = self.np_random.uniform(0.5, 1.5, (n, 1)) * self.np_random.choice([-1, 1], (n, 1))
        edges = self.np_random.choice([-1.0, 1.0], (n, 1))
        self.heard = np.roll(nodes * edges, 1)[:, 0]
        self.mask = (np.arange(n) != self.np_random.integers(n)).astype(int)
        graph = spaces.GraphInstance(nodes, edges, ring(n))
        if self.pyg:
            from torch_geometric.data import Data

            graph = Data(x=torch.tensor(nodes), edge_index=torch.tensor(ring(n).T), edge_attr=torch.tensor(edges))
        return {"graph": graph, "action_mask": self.mask} if self.kind == "node" else graph

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        if self.kind == "node":
            assert self.mask[action], "a masked node was chosen"
            right = np.array(self.heard[action] == self.heard[self.mask == 1].max())
        elif self.kind in ("signs", "values"):
            assert len(action) == len(self.heard)
            right = (np.ravel(action) > 0) == (self.heard > 0)
        else:
            right = (np.ravel(action) > 0) == (self.heard.mean() > 0)
        return self.observe(), float(right.mean()), False, False, {"is_success": bool(right.all())}


class Tanks(gym.Env):
    """Fill each tank in a ring to its own level, while it leaks into the next. Goals are per node or their mean."""

    def __init__(self, sizes=(2, 4), per_node=True):
        self.sizes, self.per_node = sizes, per_node
        level = spaces.Box(0, 10, (1,))
        goal = spaces.Sequence(level, stack=True) if per_node else level
        self.observation_space = spaces.Dict(
            observation=spaces.Graph(level, None), achieved_goal=goal, desired_goal=goal
        )
        self.action_space = spaces.Sequence(spaces.Box(-1, 1, (1,)), stack=True)

    def goal(self, levels):
        return (levels if self.per_node else levels.mean(0)).astype(np.float32)

    def observe(self):
        graph = spaces.GraphInstance(self.levels, None, ring(len(self.levels)))
        return {"observation": graph, "achieved_goal": self.goal(self.levels), "desired_goal": self.goal(self.targets)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(self.sizes[0], self.sizes[1] + 1)
        self.levels, self.targets = self.np_random.uniform(2, 8, (2, n, 1))
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.5)

    def step(self, action):
        self.levels = np.clip(self.levels + action + 0.05 * (np.roll(self.levels, 1) - self.levels), 0, 10)
        rewards = self.compute_reward(self.goal(self.levels), self.goal(self.targets), {})
        return self.observe(), float(rewards.mean()), False, False, {"is_success": not rewards.any()}


class Shop(gym.Env):
    """A PyG `HeteroData` of jobs and tools. The action names the job that needs the sharp tool."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)
    action_space = spaces.Discrete(2)

    def observe(self):
        from torch_geometric.data import HeteroData

        self.sharp = int(self.np_random.integers(2))
        graph = HeteroData()
        graph["tool"].x = torch.tensor([[0.0], [1.0]])
        graph["job"].x = torch.eye(2)
        graph["tool", "serves", "job"].edge_index = torch.tensor([[0, 1], [1 - self.sharp, self.sharp]])
        graph["job", "follows", "job"].edge_index = torch.tensor([[0], [1]])
        graph["job", "follows", "job"].edge_attr = torch.tensor([[7.0, 8.0]])
        return graph

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.sharp)
        return self.observe(), reward, False, False, {}


class Queue(gym.Env):
    """A queue of at most `most` jobs, which is often empty. `action` is as for `Whispers`."""

    def __init__(self, action="values", most=2, goals=False):
        self.kind, self.most, self.goals = action, most, goals
        job = spaces.Box(0, 1, (1,))
        keys = ("achieved_goal", "desired_goal") if goals else ("sizes",)
        leaves = dict.fromkeys(keys, spaces.Sequence(job, stack=True))
        if action == "node":
            leaves["action_mask"] = spaces.Sequence(spaces.Discrete(2), stack=True)
        self.observation_space = spaces.Dict(graph=spaces.Graph(job, job), **leaves)
        self.action_space = Whispers(action).action_space

    def observe(self):
        self.jobs = self.np_random.random((self.np_random.integers(self.most + 1), 1), np.float32)
        n = len(self.jobs)
        values = {"sizes": self.jobs, "achieved_goal": self.jobs, "desired_goal": np.ones_like(self.jobs)}
        values |= {"action_mask": np.ones(n, int), "graph": spaces.GraphInstance(self.jobs, self.jobs, ring(n))}
        return {key: values[key] for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.5)

    def step(self, action):
        if self.kind in ("signs", "values"):
            assert len(action) == len(self.jobs)
        assert self.kind != "node" or action < max(len(self.jobs), 1)
        observation = self.observe()
        return observation, float(self.compute_reward(self.jobs, 1, {}).sum()), False, False, {}


gym.register("Whispers-v0", Whispers, max_episode_steps=4)
gym.register("Tanks-v0", Tanks, max_episode_steps=15)
gym.register("Shop-v0", Shop, max_episode_steps=4)
gym.register("Queue-v0", Queue, max_episode_steps=5)


def adapted(name, max_nodes=8, **kwargs):
    mode = "node" if kwargs.get("action") == "node" else "auto"
    env = gym.make(f"{name}-v0", disable_env_checker=True, **kwargs)
    return AdaptedEnv(env, action=mode, max_nodes=max_nodes, max_edges=2 * max_nodes)
