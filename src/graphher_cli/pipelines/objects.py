"""Reads many objects out of an observation, be they the nodes of a graph or columns of a vector."""

from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from pydantic import PositiveFloat

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.graphs import GraphPiece, Plan, packed
from graphher_cli.pipelines.piece import Piece, Tensors
from graphher_cli.scenes.graph_layout import complete_links
from graphher_cli.spaces.features import width
from graphher_cli.spaces.graphs import NodeRows, Rows, Structure, graph_spaces, pad_rows, real_rows
from graphher_cli.spaces.keys import ACHIEVED_GOAL, COUNTS, DESIRED_GOAL, EDGES, GOAL_KEYS, LINKS, NODES, OBSERVATION


class ObjectRows(NamedTuple):
    """A batch with a row for each object. Observations with fewer objects than others are padded with zeros."""

    robot: torch.Tensor  # (batch, columns): those that belong to no object
    features: torch.Tensor  # (batch, objects, features)
    positions: torch.Tensor  # (batch, objects, axes)
    goals: torch.Tensor  # (batch, objects, axes)
    present: torch.Tensor  # (batch, objects) bools


class ObjectsPiece(Piece):
    """A piece over many objects, whose positions are the achieved goal.

    :param keys: the vectors that hold the robot's state, end to end.
    :param columns: for each object, its columns in those vectors. With None, the objects are the nodes of a graph.
    """

    effector: list[int]  # the columns of its position, among the robot's
    units: list[tuple[float, float]] | None  # the scale and the shift that give each of them the goal's units

    def __init__(self, keys: list[str] | None, columns: list[list[int]] | None) -> None:
        super().__init__()
        self.keys, self.columns = keys or [OBSERVATION], columns

    def prepare(self, space: spaces.Dict) -> tuple[int, int, int]:
        """Checks the space. Returns the numbers of the robot's columns, of an object's features and of axes."""
        self.require(space, [*self.keys, *GOAL_KEYS])
        size, goal = sum(width(space[key]) for key in self.keys), space[ACHIEVED_GOAL]
        if self.columns is None:
            if not isinstance(goal, NodeRows):
                raise UsageError(f"Piece '{self.name}' needs a goal for each node, or else each object's columns.")
            self._robot = list(range(size))
            return size, width(space[NODES]), width(goal)
        taken = [column for columns in self.columns for column in columns]
        self.require_indices(OBSERVATION, taken, size)
        if isinstance(goal, NodeRows) or len(set(map(len, self.columns))) != 1 or width(goal) % len(self.columns):
            raise UsageError(
                f"Piece '{self.name}' needs equally many columns for each object, and a flat goal that divides "
                f"among them. It has {len(self.columns)} objects and a goal of {width(goal)} values."
            )
        self._robot, self._taken = sorted(set(range(size)) - set(taken)), taken
        return len(self._robot), len(self.columns[0]), width(goal) // len(self.columns)

    def rows(self, batch: Tensors) -> ObjectRows:
        """Splits a batch into the robot and its objects."""
        vector = torch.cat([batch[key].float() for key in self.keys], dim=1)
        size = vector.shape[0]
        if self.columns is not None:
            count = len(self.columns)
            parts = [vector[:, self._taken].reshape(size, count, len(self.columns[0]))]
            parts += [batch[key].float().reshape(size, count, -1) for key in GOAL_KEYS]
            vector = vector[:, self._robot]
        elif not torch.compiler.is_compiling() and not batch[COUNTS][:, 0].all():
            raise UsageError(f"Piece '{self.name}' was given a graph without nodes. Keep an object in the env.")
        elif size == 1:  # Export needs this branch, in which no shape depends on a value.
            parts = [batch[key].float()[None] for key in (NODES, ACHIEVED_GOAL, DESIRED_GOAL)]
        else:
            counts = batch[COUNTS][:, 0]
            limit = int(counts.max())
            parts = [pad_rows(batch[key].float(), counts, limit) for key in (NODES, ACHIEVED_GOAL, DESIRED_GOAL)]
            return ObjectRows(vector, parts[0], parts[1], parts[2], real_rows(counts, limit))
        return ObjectRows(vector, parts[0], parts[1], parts[2], torch.ones_like(parts[1][:, :, 0], dtype=torch.bool))

    def effector_of(self, rows: ObjectRows) -> torch.Tensor:
        """The effector's (batch, 1, axes) position."""
        position = rows.robot[:, None, self.effector]
        if not self.units:
            return position
        scale, shift = position.new_tensor(self.units).T
        return position * scale + shift


class ObjectGraph(ObjectsPiece, GraphPiece):
    """Replaces the objects and the goals with a graph that has a node for each object.

    A node holds its object's features, and its offsets from the effector and to its goal, each also as
    `tanh(offset / scale)`. An edge holds the offset between two objects. A graph keeps its links, and objects from
    columns are all linked. `observation` keeps the robot's columns, of which `effector` lists the position.
    """

    places = ("input",)
    links: torch.Tensor

    def __init__(
        self,
        effector: list[int],
        scale: PositiveFloat,
        units: list[tuple[float, float]] | None = None,
        keys: list[str] | None = None,
        columns: list[list[int]] | None = None,
    ) -> None:
        super().__init__(keys, columns)
        self.effector, self.scale, self.units = effector, scale, units

    def plan(self, space: spaces.Dict) -> Plan:
        """Uses up the vectors, the goals and any graph."""
        robot, features, axes = self.prepare(space)
        self.require_indices(OBSERVATION, self.effector, robot)
        if self.columns:
            self.register_buffer("links", torch.tensor(complete_links(len(self.columns))), persistent=False)
            limits = [len(self.columns), len(self.links)]
        else:
            limits = [(space[key].shape or ())[0] for key in (NODES, LINKS)]
        used = {*self.keys, *GOAL_KEYS, COUNTS, *(key for key, leaf in space.items() if isinstance(leaf, Rows))}
        graph = graph_spaces(limits[0], limits[1], features + 4 * axes, axes)
        return used, {OBSERVATION: spaces.Box(-np.inf, np.inf, (robot,)), **graph}

    def build(self, batch: Tensors) -> Tensors:
        """The graphs, and the robot's columns."""
        rows = self.rows(batch)
        offsets = torch.cat([rows.positions - self.effector_of(rows), rows.goals - rows.positions], dim=2)
        nodes = torch.cat([rows.features, offsets, torch.tanh(offsets / self.scale)], dim=2)
        if self.columns:
            edges = rows.positions[:, self.links[:, 0]] - rows.positions[:, self.links[:, 1]]
            return {OBSERVATION: rows.robot} | packed(nodes, self.links, edges)
        positions, (sources, targets) = batch[ACHIEVED_GOAL].float(), Structure.of(batch).edge_index
        return {
            OBSERVATION: rows.robot,
            NODES: nodes[0] if nodes.shape[0] == 1 else nodes[rows.present],
            EDGES: positions.index_select(0, sources) - positions.index_select(0, targets),
            LINKS: batch[LINKS],
            COUNTS: batch[COUNTS],
        }
