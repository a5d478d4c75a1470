"""What the pieces that make a graph share, and the two that pick theirs out of a flat observation."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError, suggest
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.scenes.body_layout import read_body
from graphher_cli.scenes.graph_layout import GraphLayout, entity_layout
from graphher_cli.spaces.features import features, width
from graphher_cli.spaces.graphs import graph_spaces, has_graph
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    COUNTS,
    DESIRED_GOAL,
    EDGES,
    GOAL_KEYS,
    LINKS,
    NODES,
    OBSERVATION,
    ROOT,
)

Plan = tuple[Collection[str], Mapping[str, spaces.Space]]  # the keys that are used up, and the leaves in their place


def packed(nodes: torch.Tensor, links: torch.Tensor, edges: torch.Tensor) -> Tensors:
    """A packed batch of graphs that share their (edges, 2) `links`. The features are (graphs, rows, width)."""
    size = nodes.shape[0]
    counts = [nodes.new_full((size, 1), rows, dtype=torch.int32) for rows in (nodes.shape[1], links.shape[0])]
    graph = {NODES: nodes.flatten(0, 1), LINKS: links.int().repeat(size, 1), COUNTS: torch.cat(counts, dim=1)}
    return graph | ({EDGES: edges.flatten(0, 1)} if edges.shape[2] else {})


class GraphPiece(Piece):
    """Replaces some leaves with a graph. A subclass writes `plan` and `build`."""

    def plan(self, space: spaces.Dict) -> Plan:
        """Checks `space`, and says what `build` takes and gives."""
        raise NotImplementedError

    def build(self, batch: Tensors) -> Tensors:
        """The packed graphs of a batch."""
        raise NotImplementedError

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Replaces the keys that are used up."""
        self._used, leaves = self.plan(space)
        if has_graph(space) and COUNTS not in self._used:
            raise UsageError(f"Piece '{self.name}' builds a graph, but its input has one. Remove the piece.")
        return self.add_leaves({key: leaf for key, leaf in space.items() if key not in self._used}, leaves)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Builds the graphs, and passes the other keys on."""
        return {key: value for key, value in batch.items() if key not in self._used} | self.build(batch)


class LayoutGraph(GraphPiece):
    """Replaces the vector `key` with the graph of a `GraphLayout`, and with `root` if the layout has one."""

    key: str

    def attached_width(self, space: spaces.Dict) -> int:
        """The number of columns that `attach` adds."""
        return 0

    def attach(self, nodes: torch.Tensor, batch: Tensors) -> torch.Tensor:
        """Adds columns from other keys to (graphs, nodes, width) features."""
        return nodes

    def layout_for(self, size: int) -> GraphLayout:
        """The layout, for a vector of this size."""
        raise NotImplementedError

    def plan(self, space: spaces.Dict) -> Plan:
        """The layout's leaves."""
        self.require(space, [self.key])
        leaf = space[self.key]
        if not isinstance(leaf, spaces.Box) or len(leaf.shape) != 1:
            raise UsageError(f"Piece '{self.name}' needs '{self.key}' to be a vector, not {leaf}. Set its key to one.")
        layout = self._layout = self.layout_for(leaf.shape[0])
        self._on_device = {torch.device("cpu"): layout.converted(torch.as_tensor)}
        (n_nodes, node_width), (n_edges, edge_width) = layout.node_index.shape, layout.edge_shift.shape
        leaves = graph_spaces(n_nodes, n_edges, node_width + self.attached_width(space), edge_width)
        if len(layout.root_index):
            leaves[ROOT] = spaces.Box(-np.inf, np.inf, layout.root_index.shape)
        return [self.key], leaves

    def build(self, batch: Tensors) -> Tensors:
        """A graph for each row of `key`."""
        vector = batch[self.key].float()
        if vector.device not in self._on_device:
            self._on_device[vector.device] = self._layout.converted(lambda array: torch.tensor(array).to(vector.device))
        layout = self._on_device[vector.device]
        nodes, edges = layout.features(vector)
        graph = packed(self.attach(nodes, batch), layout.links, edges.expand(nodes.shape[0], -1, -1))
        return graph | ({ROOT: layout.root(vector)} if len(self._layout.root_index) else {})


class EntityGraph(LayoutGraph):
    """Replaces the vector `key` with a fully connected graph of `entities`; other keys stay as they are.

    Each entity maps `position` and `features` to index lists, and may share a `type` with others. The entity
    named by `goal` also gets the desired goal and its distance from the achieved one, per axis; the others
    get zeros there. As an input piece this runs after relabelling, so the goal is never stale.
    """

    places = ("input",)
    carrier: torch.Tensor  # (nodes, 1): 1 for the goal's entity and 0 for the others

    def __init__(self, entities: dict[str, dict[str, Any]], goal: str | None = None, key: str = OBSERVATION) -> None:
        super().__init__()
        if goal is not None and goal not in entities:
            raise UsageError(f"The goal's entity '{goal}' is not among the entities. {suggest(goal, entities)}")
        self.entities, self.goal, self.key = entities, goal, key
        self.register_buffer("carrier", torch.tensor([[float(n == goal)] for n in entities]), persistent=False)

    def layout_for(self, size: int) -> GraphLayout:
        """The entities' layout."""
        return entity_layout(self.entities, size)

    def attached_width(self, space: spaces.Dict) -> int:
        """Room for the goal and the gap to it."""
        if self.goal is None:
            return 0
        self.require(space, GOAL_KEYS)
        self._achieved, self._desired = space[ACHIEVED_GOAL], space[DESIRED_GOAL]
        if width(self._achieved) != width(self._desired):
            raise UsageError(f"Piece '{self.name}' needs two goals of one size. Set its goal to null.")
        return 2 * width(self._desired)

    def attach(self, nodes: torch.Tensor, batch: Tensors) -> torch.Tensor:
        """Gives the goal to its entity."""
        if self.goal is None:
            return nodes
        desired = features(self._desired, batch[DESIRED_GOAL])
        gap = desired - features(self._achieved, batch[ACHIEVED_GOAL])
        return torch.cat([nodes, torch.cat([desired, gap], dim=1)[:, None] * self.carrier], dim=2)


class BodyGraph(LayoutGraph):
    """Replaces the vector `key` with a node per actuated joint, in actuator order, and the root's state.

    `bind` fills in `layout` from the env's model. It is saved, so a loaded policy needs no simulator.
    """

    places = ("env",)

    def __init__(self, layout: dict[str, Any] | None = None, key: str = OBSERVATION) -> None:
        super().__init__()
        self.layout, self.key = layout, key

    def bind(self, env: gymnasium.Env) -> None:
        """Reads the layout from the env's MuJoCo model."""
        self.layout = self.arguments["layout"] = read_body(env).to_json()

    def layout_for(self, size: int) -> GraphLayout:
        """The body's layout."""
        if self.layout is None:
            raise UsageError(f"Piece '{self.name}' has not seen a body yet. Call bind(env) first.")
        layout = GraphLayout.from_json(self.layout)
        self.require_indices(self.key, [*layout.node_index.flat, *layout.root_index], size)
        return layout
