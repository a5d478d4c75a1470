"""Route finding on a random road map, one node at a time."""

import heapq
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.envs.tasks.common import BLUE, FAINT, GREEN, INK, ORANGE, Canvas, DrawnEnv, node_range

NEAREST = 3
DETOUR = (1.0, 1.5)  # an edge's weight over its length
MAX_WEIGHT = DETOUR[1] * 2**0.5
COST_PER_WEIGHT = 0.5
STEPS_PER_NODE = 2
CURRENT, TARGET, VISITED = 2, 3, 4  # node columns, after x and y


def _roads(distances: np.ndarray) -> np.ndarray:
    """An adjacency matrix: each node's nearest neighbours, and a minimum spanning tree to connect them."""
    count = len(distances)
    adjacent = np.zeros((count, count), bool)
    np.put_along_axis(adjacent, distances.argsort(axis=1)[:, 1 : NEAREST + 1], True, axis=1)
    # Prim's algorithm grows the tree from node 0.
    outside = np.arange(count) > 0
    anchor = np.zeros(count, int)  # each node's nearest member of the growing tree
    gap = distances[0].copy()
    for _ in range(count - 1):
        node = np.where(outside, gap, np.inf).argmin()
        adjacent[node, anchor[node]] = True
        outside[node] = False
        anchor[distances[node] < gap] = node
        gap = np.minimum(gap, distances[node])
    return adjacent | adjacent.T


def shortest_length(weights: np.ndarray, start: int, target: int) -> float:
    """Dijkstra's algorithm on a weight matrix in which 0 means no edge."""
    frontier = [(0.0, start)]
    settled = set()
    while frontier:
        length, node = heapq.heappop(frontier)
        if node == target:
            return length
        if node not in settled:
            settled.add(node)
            for other in np.flatnonzero(weights[node]).tolist():
                heapq.heappush(frontier, (length + float(weights[node, other]), other))
    return float("inf")


class GraphRouteEnv(DrawnEnv):
    """Reach the target node cheaply. The action is the next node's index, masked to the neighbours.

    Arriving earns 1 and each move costs half its edge's weight. A masked-out action stays in place and costs
    as much as the heaviest possible edge.
    """

    def __init__(self, n_nodes: int | Sequence[int] = (8, 12), render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.min_nodes, self.max_nodes = node_range(n_nodes, limit=5_000)  # maps are dense matrices
        self.max_edges = self.max_nodes * min(self.max_nodes - 1, 2 * (NEAREST + 1))
        low = np.array([-0.5, -0.5, 0, 0, 0], np.float32)
        self.observation_space = spaces.Dict(
            {
                "graph": spaces.Graph(spaces.Box(low, low + 1), spaces.Box(0.0, MAX_WEIGHT, (1,))),
                "action_mask": spaces.Sequence(spaces.Discrete(2), stack=True),
            }
        )
        self.action_space = spaces.Discrete(self.max_nodes)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Draws a new map, a start and a target."""
        super().reset(seed=seed)
        random = self.np_random
        count = int(random.integers(self.min_nodes, self.max_nodes + 1))
        positions = random.uniform(-0.5, 0.5, (count, 2))
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        detours = np.triu(random.uniform(*DETOUR, (count, count)), 1)
        self._weights = (_roads(distances) * distances * (detours + detours.T)).astype(np.float32)
        self._links = np.argwhere(self._weights)
        self._edges = self._weights[self._weights > 0][:, None]

        start = int(random.integers(count))
        others = np.flatnonzero(np.arange(count) != start)
        distant = others[self._weights[start, others] == 0]  # a target next door teaches nothing
        self._target = int(random.choice(distant if len(distant) else others))
        self._nodes = np.zeros((count, 5), np.float32)
        self._nodes[:, :2] = positions
        self._nodes[start, [CURRENT, VISITED]] = self._nodes[self._target, TARGET] = 1
        self._path = [start]
        self._length = 0.0
        self._steps = 0
        self.show()
        return self._observe(), {"is_success": False}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Moves to the node `action`, if it is a neighbour."""
        here = self._path[-1]
        there = int(action)
        weight = float(self._weights[here, there]) if 0 <= there < len(self._nodes) else 0.0
        if weight:
            self._nodes[here, CURRENT] = 0
            self._nodes[there, CURRENT] = self._nodes[there, VISITED] = 1
            self._path.append(there)
            self._length += weight
        self._steps += 1
        arrived = self._path[-1] == self._target
        truncated = not arrived and self._steps >= STEPS_PER_NODE * len(self._nodes)
        info: dict[str, Any] = {"is_success": arrived}
        if arrived or truncated:
            info["path_length"] = self._length
            info["shortest_length"] = shortest_length(self._weights, self._path[0], self._target)
        self.show()
        return self._observe(), arrived - COST_PER_WEIGHT * (weight or MAX_WEIGHT), arrived, truncated, info

    def _observe(self) -> dict[str, Any]:
        return {
            "graph": spaces.GraphInstance(self._nodes.copy(), self._edges.copy(), self._links.copy()),
            "action_mask": (self._weights[self._path[-1]] > 0).astype(np.int64),
        }

    def draw(self) -> Canvas:
        """The map in grey, the route so far in blue, and the target in a ring."""
        canvas = Canvas(reach=0.56)
        positions = self._nodes[:, :2]
        for source, target in self._links:
            canvas.line(positions[source], positions[target], FAINT, 2)
        for source, target in pairwise(self._path):
            canvas.line(positions[source], positions[target], BLUE, 3.5)
        for node in self._nodes:
            canvas.dot(node[:2], 5, BLUE if node[VISITED] else INK)
        canvas.dot(positions[self._target], 13, ORANGE, filled=False)
        canvas.dot(positions[self._path[-1]], 9, GREEN if self._path[-1] == self._target else BLUE)
        return canvas
