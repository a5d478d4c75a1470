"""A directed graph over achieved goals, and its shortest paths."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # It loads its parts when they are first used, so runs without a planner do not wait for them.

MAX_FAILURES = 3  # An edge that fails this often in a row is dropped, until a step crosses it again.
PENALTIES = np.array([1.0, 1.4, 2.0, math.inf])  # what an edge's length is multiplied by, for each count of failures
AVOIDED_COST = 50.0  # A failure in the present episode multiplies it by this.
EDGES_PER_NODE = 32  # With `max_nodes`, this bounds the edges.
COARSENING = 1.2  # A graph that is too large multiplies its spacing by this.
RESOLUTION = 0.25  # In spacings: a position is looked up again only once it has moved this far.

Point = Sequence[float]
Place = tuple[Point, int]  # a position, and the node that is nearest to it


def kd_tree(points: np.ndarray) -> Any:
    """A KD-tree of the kind that is quickest to build."""
    return scipy.spatial.cKDTree(points, balanced_tree=False, compact_nodes=False)


class Paths(NamedTuple):
    """The shortest paths to one node: each node's cost, which is infinite if it has none, and its next node."""

    costs: np.ndarray
    following: np.ndarray


class GoalGraph:
    """Its nodes are achieved goals at least `spacing` apart, and an edge is a step from one's cell into another's.

    The way back along an edge is only a guess, so it starts one failure short of being dropped.
    """

    def __init__(self, size: int, spacing: float, max_nodes: int) -> None:
        self.spacing, self.max_nodes = spacing, max_nodes
        self._replace(np.empty((0, size)), np.empty((0, 2), int), np.empty(0, int))

    def _replace(self, points: np.ndarray, edges: np.ndarray, failures: np.ndarray) -> None:
        self.points, self.edges, self.failures = points, edges, failures  # An edge is a row of two nodes: from, to.
        self._numbers = {(start, end): number for number, (start, end) in enumerate(edges.tolist())}
        self._lengths = np.array([math.dist(*pair) for pair in points[edges].tolist()])
        self._index_nodes()

    def _index_nodes(self) -> None:
        self.tree = kd_tree(self.points)
        self._forget_paths()

    def _forget_paths(self) -> None:
        self._cached_matrix: Any = None
        self._paths: dict[int, Paths] = {}

    @property
    def live_edges(self) -> np.ndarray:
        """The edges that have not been dropped."""
        return self.edges[self.failures < MAX_FAILURES]

    def locate(self, position: Point, last: Place | None, grow: bool = False) -> Place:
        """The place of `position`, a step after `last`. With `grow`, it adds a node and an edge as needed."""
        if last is not None and math.dist(position, last[0]) < RESOLUTION * self.spacing:
            return last
        if last is not None and math.dist(position, self.points[last[1]]) < self.spacing / 2:
            return position, last[1]  # No other node can be nearer.
        distance, node = self.tree.query(position)
        if grow and distance > self.spacing:
            node = len(self.points)
            self.points = np.vstack([self.points, position])
            self._index_nodes()
        if grow and last is not None and last[1] != node:
            self._set_failures(last[1], int(node), 0)
            if (node, last[1]) not in self._numbers:
                self._set_failures(int(node), last[1], MAX_FAILURES - 1)
        return position, int(node)

    def add_episode(self, achieved: np.ndarray) -> None:
        """Adds a stored episode, given as its (steps + 1, size) achieved goals."""
        place = None
        for position in achieved.tolist():
            place = self.locate(position, place, grow=True)
        self.keep_bounded()

    def fail(self, start: int, end: int) -> None:
        """Notes that the policy did not get along an edge."""
        self._set_failures(start, end, min(self.failures[self._numbers[start, end]] + 1, MAX_FAILURES))

    def _set_failures(self, start: int, end: int, count: int) -> None:
        number = self._numbers.setdefault((start, end), len(self.edges))
        if number == len(self.edges):
            self.edges, self.failures = np.vstack([self.edges, (start, end)]), np.append(self.failures, -1)
            self._lengths = np.append(self._lengths, math.dist(self.points[start], self.points[end]))
        if self.failures[number] != count:
            self.failures[number] = count
            self._forget_paths()

    def keep_bounded(self) -> bool:
        """Merges nodes, with a wider spacing, until the graph is within its bounds. Returns whether it did."""
        before = self.spacing
        while len(self.points) > self.max_nodes or len(self.edges) > EDGES_PER_NODE * self.max_nodes:
            self.spacing *= COARSENING
            kept = np.ones(len(self.points), bool)
            for node, near in enumerate(self.tree.query_ball_point(self.points, self.spacing)):
                if kept[node]:
                    kept[near] = np.equal(near, node)
            order = self.failures.argsort(kind="stable")  # Of the edges that merge, the soundest counts.
            merged = kd_tree(self.points[kept]).query(self.points)[1][self.edges[order]]
            edges, first = np.unique(merged, axis=0, return_index=True)
            apart = edges[:, 0] != edges[:, 1]
            self._replace(self.points[kept], edges[apart], self.failures[order][first][apart])
        return self.spacing != before

    def edge_costs(self) -> np.ndarray:
        """Each edge's length, raised for its failures. It is infinite if the edge has been dropped."""
        return self._lengths * PENALTIES[self.failures]

    def _backwards(self, costs: np.ndarray) -> Any:
        return scipy.sparse.csr_array((costs, (self.edges[:, 1], self.edges[:, 0])), (len(self.points),) * 2)

    def _matrix(self) -> Any:
        if self._cached_matrix is None:
            self._cached_matrix = self._backwards(self.edge_costs())
        return self._cached_matrix

    def costs_from(self, node: int) -> np.ndarray:
        """The cost of the shortest path from `node` to each node."""
        return scipy.sparse.csgraph.dijkstra(self._matrix().T, indices=node)

    def paths_to(self, node: int, avoided: Sequence[tuple[int, int]] = ()) -> Paths:
        """The shortest paths to `node`. They take an `avoided` edge only to save a long way round."""
        if avoided:
            costs = self.edge_costs()
            np.multiply.at(costs, [self._numbers[edge] for edge in avoided], AVOIDED_COST)
            return _paths_to(node, self._backwards(costs))
        if node not in self._paths:  # A caller that keeps no state asks for the same paths at every step.
            self._paths = {node: _paths_to(node, self._matrix())}
        return self._paths[node]

    def get_state(self) -> dict[str, Any]:
        """A copy of the graph, as plain data and arrays."""
        arrays = {name: getattr(self, name).copy() for name in ("points", "edges", "failures")}
        return {"spacing": self.spacing, "max_nodes": self.max_nodes, **arrays}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The graph that `get_state` described."""
        graph = cls(state["points"].shape[1], state["spacing"], state["max_nodes"])
        graph._replace(*(state[name].copy() for name in ("points", "edges", "failures")))
        return graph


def _paths_to(node: int, backwards: Any) -> Paths:
    paths = Paths(*scipy.sparse.csgraph.dijkstra(backwards, indices=node, return_predecessors=True))
    paths.following[node] = node
    return paths
