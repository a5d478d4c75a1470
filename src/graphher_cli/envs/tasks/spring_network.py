"""Points joined by springs, each with its own force and its own goal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.envs.tasks.common import (
    BLUE,
    FAINT,
    GREEN,
    INK,
    ORANGE,
    Canvas,
    DrawnEnv,
    both_ways,
    node_range,
    per_node_action,
)

STIFFNESS = (0.075, 0.25)
STEP_SIZE = 0.2
TOLERANCE = 0.03


class SpringNetworkEnv(DrawnEnv):
    """Hold every node of a random tree at its goal against the pull of its neighbours.

    Nodes carry their position and edges their stiffness, so a policy that ignores edges cannot know the
    force that it has to cancel.
    """

    def __init__(self, n_nodes: int | Sequence[int] = (3, 6), render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.min_nodes, self.max_nodes = node_range(n_nodes)
        self.max_edges = 2 * (self.max_nodes - 1)
        self.observation_space = spaces.Dict(
            {
                "observation": spaces.Graph(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(*STIFFNESS, (1,))),
                "achieved_goal": spaces.Sequence(spaces.Box(-np.inf, np.inf, (2,)), stack=True),
                "desired_goal": spaces.Sequence(spaces.Box(-np.inf, np.inf, (2,)), stack=True),
            }
        )
        self.action_space = spaces.Sequence(spaces.Box(-1.0, 1.0, (2,)), stack=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Draws a new tree, with its stiffnesses, positions and goals."""
        super().reset(seed=seed)
        random = self.np_random
        count = int(random.integers(self.min_nodes, self.max_nodes + 1))
        children = np.arange(1, count)
        self._links = both_ways(np.stack([random.integers(children), children], axis=1))
        self._stiffness = np.tile(random.uniform(*STIFFNESS, (count - 1, 1)), (2, 1)).astype(np.float32)
        self._positions, self._goals = random.uniform(-0.5, 0.5, (2, count, 2)).astype(np.float32)
        self.show()
        return self._observe(), {"is_success": not self._node_rewards().any()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Moves each node by its row of `action` plus the pull of its springs."""
        force = per_node_action(action, len(self._positions), 2)
        sources, targets = self._links.T
        np.add.at(force, targets, self._stiffness * (self._positions[sources] - self._positions[targets]))
        # The state is float32 like the observation, so stored goals give exactly the step's reward.
        self._positions = (self._positions + STEP_SIZE * force).astype(np.float32)
        reward = float(self._node_rewards().sum())
        self.show()
        return self._observe(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """A reward per row; one graph's rows sum to the step's reward."""
        offset = np.subtract(achieved_goal, desired_goal)
        return ((offset * offset).sum(axis=-1) <= TOLERANCE**2).astype(np.float32) - 1

    def _node_rewards(self) -> np.ndarray:
        return self.compute_reward(self._positions, self._goals, None)

    def _observe(self) -> dict[str, Any]:
        graph = spaces.GraphInstance(self._positions.copy(), self._stiffness.copy(), self._links.copy())
        return {"observation": graph, "achieved_goal": self._positions.copy(), "desired_goal": self._goals.copy()}

    def draw(self) -> Canvas:
        """Springs as thick as they are stiff, goals as rings, and nodes that turn green at their goals."""
        canvas = Canvas(reach=0.7)
        for position, goal in zip(self._positions, self._goals, strict=True):
            canvas.line(position, goal, FAINT, 1)
            canvas.dot(goal, TOLERANCE * canvas.pixels_per_unit + 2, ORANGE, filled=False)
        for (source, target), (stiffness,) in zip(self._links, self._stiffness, strict=True):
            if source < target:
                canvas.line(self._positions[source], self._positions[target], INK, 12 * float(stiffness))
        for position, reward in zip(self._positions, self._node_rewards(), strict=True):
            canvas.dot(position, 6, BLUE if reward else GREEN)
        return canvas
