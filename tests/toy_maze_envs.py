"""A point in a maze, which costs almost nothing to step."""

import gymnasium
import numpy as np
from gymnasium import spaces

# The point starts in S, and its goal is G. It cannot enter # at all, nor > while it moves to the left.
WINDING = ["S....", "####.", ".....", ".####", "....G"]
HOOK = ["S...", "###.", "G..."]
THREE_DOORS = [["S#...", ".#...", "....G"], ["S....", ".#...", ".#..G"], ["S#...", ".....", ".#..G"]]


class Maze(gymnasium.Env):
    """Each episode takes one of `layouts`. With `shows_goal`, the observation also holds the way to the goal."""

    def __init__(self, layouts=(HOOK,), noise=0.0, shows_goal=False, dense=False):
        self.layouts, self.noise, self.shows_goal, self.dense = layouts, noise, shows_goal, dense
        point = spaces.Box(-10, 10, (2,))
        self.observation_space = spaces.Dict(observation=point, achieved_goal=point, desired_goal=point)
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cells = np.array([list(row) for row in self.layouts[self.np_random.integers(len(self.layouts))]]).T
        self.position, self.goal = (
            np.argwhere(self.cells == mark)[0] + self.np_random.uniform(0.4, 0.6, 2) for mark in "SG"
        )
        return self._observation(), {}

    def step(self, action):
        for move in np.diag(0.2 * (np.clip(action, -1, 1) + self.noise * self.np_random.standard_t(3, 2).clip(-9, 9))):
            x, y = self.position + move
            if 0 <= x < len(self.cells) and 0 <= y < len(self.cells[0]):
                cell = self.cells[int(x), int(y)]
                self.position = self.position + move * (cell != "#" and (cell != ">" or move[0] >= 0))
        observation = self._observation()
        reward = float(self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {}))
        return observation, reward, False, False, {"is_success": np.linalg.norm(self.position - self.goal) <= 0.4}

    def compute_reward(self, achieved, desired, info):
        distance = np.linalg.norm(achieved - desired, axis=-1)
        return -distance if self.dense else (distance <= 0.4) - 1.0

    def _observation(self):
        position, goal = self.position.astype(np.float32), self.goal.astype(np.float32)
        seen = goal - position if self.shows_goal else position
        return {"observation": seen, "achieved_goal": position, "desired_goal": goal}
