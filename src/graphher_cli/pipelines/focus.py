"""The env pieces that show a task with many objects as a task with one."""

from typing import Annotated

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from graphher_cli.pipelines.history import recall
from graphher_cli.pipelines.objects import ObjectRows, ObjectsPiece
from graphher_cli.pipelines.piece import Call, Tensors
from graphher_cli.pipelines.turns import FAR, Order, Turns
from graphher_cli.spaces.graphs import Rows
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    COUNTS,
    DESIRED_GOAL,
    GOAL_COST,
    GOAL_KEYS,
    NEIGHBOURS,
    OBSERVATION,
    STEP_COST,
    TASK_CHANGED,
)

SIGHT = 2.5  # in reaches: the distance at which a neighbour has faded to a third
LINGERING_STEPS = 2
CLINGING_COST = 0.5  # with the effector at the object's centre; holding it at its goal must still beat missing that
CLEAR_ACROSS, CLEAR_UP = 5.5, 2.2  # in reaches: where that cost has fallen to zero. Leaving upward is the safe way.
TOSSING_COST = 10.0  # for a rise of one reach


def _vector(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,))


def _pick(rows: Tensor, indices: Tensor) -> Tensor:
    """(batch, k, width) rows of (batch, objects, width) `rows`, by (batch, k) `indices`."""
    return rows.gather(1, indices[:, :, None].expand(-1, -1, rows.shape[2]))


class FirstObject(ObjectsPiece):
    """Keeps the first object alone: `observation` is the robot's columns and then its features, and it is the goal."""

    places = ("env",)

    def __init__(self, keys: list[str] | None = None, columns: list[list[int]] | None = None) -> None:
        super().__init__(keys, columns)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Replaces the vectors, the goals and any graph."""
        robot, features, self._axes = self.prepare(space)
        replaced = {*self.keys, *GOAL_KEYS, COUNTS}
        kept = {key: leaf for key, leaf in space.items() if key not in replaced and not isinstance(leaf, Rows)}
        self._kept = list(kept)
        goals = {key: _vector(self._axes) for key in GOAL_KEYS}
        return self.add_leaves(kept, {OBSERVATION: _vector(robot + features), **goals})

    def view(self, batch: Tensors, rows: ObjectRows, chosen: Tensor) -> Tensors:
        """The batch as if each observation had only its object `chosen`, a (batch, 1) index."""
        features, position, goal = (_pick(part, chosen)[:, 0] for part in (rows.features, rows.positions, rows.goals))
        view = {OBSERVATION: torch.cat([rows.robot, features], dim=1), ACHIEVED_GOAL: position, DESIRED_GOAL: goal}
        return {key: batch[key] for key in self._kept} | view

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Drops the other objects."""
        rows = self.rows(batch)
        return self.view(batch, rows, rows.robot.new_zeros((len(rows.robot), 1), dtype=torch.long))


class Focus(FirstObject):
    """Works through the objects in turn. It keeps the one that `Turns` chooses, and adds its nearest `neighbours`.

    :param effector: the columns of the effector's position, among the robot's.
    :param tolerance: the env counts an object this near its goal as placed.
    :param precision: the one that the effector touches must come this near, so that it is left with a margin.
    :param reach: the effector's distance on touching an object.
    :param vertical: the axis that points up, if there are three.
    :param release: the effector can hold an object, so a turn lasts until it has let go and moved out of reach.
    :param order: `goals` begins with the outermost goal, which is least in the way of the others. `objects` prefers
        those that lie near the effector and far out, since a pusher's trips shove others, and outer ones off the table.
    :param care: the most that one step can cost for moving other objects. A step with a goal unmet costs 1.
    :param setback: the cost of knocking another object from the middle of its goal to beyond it. The turn ends there,
        so nothing else tells the learner of the work that is lost.
    :param units: for each of the effector's columns, the scale and the shift that give the goal's units.
    """

    def __init__(
        self,
        effector: list[int],
        tolerance: PositiveFloat,
        precision: PositiveFloat,
        reach: PositiveFloat,
        vertical: NonNegativeInt = 2,
        neighbours: Annotated[int, Field(ge=0, le=1_000)] = 2,
        release: bool = False,
        care: NonNegativeFloat = 0.5,
        setback: NonNegativeFloat = 10.0,
        units: list[tuple[float, float]] | None = None,
        keys: list[str] | None = None,
        columns: list[list[int]] | None = None,
        order: Order = "goals",
    ) -> None:
        super().__init__(keys, columns)
        self.effector, self.neighbours, self.units = effector, neighbours, units
        self.turns = Turns(tolerance, precision, reach, vertical, release, order)
        self.care, self.setback = care, setback

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Also adds `neighbours`."""
        viewed = super().output_space(space)
        self.require_indices(OBSERVATION, self.effector, len(self._robot))
        seen = _vector(max(self.neighbours * (2 * self._axes + 2), 1))
        return self.add_leaves(viewed, {NEIGHBOURS: seen})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Chooses each observation's object. While exploring, it also puts the learner's costs into `call.info`."""
        rows = self.rows(batch)
        effector, errors = self.effector_of(rows), (rows.goals - rows.positions).norm(dim=2)
        chosen = self.turns.due(rows, effector, call.exploring)
        if call.exploring:
            chosen, changed = self._lingering(chosen, call)
        is_other = rows.present & (torch.arange(errors.shape[1]) != chosen)
        if call.exploring:
            position, cost = _pick(rows.positions, chosen), self._disturbance(errors, is_other, call)
            if self.turns.release:
                away = self.turns.in_reaches(position - effector, CLEAR_ACROSS, CLEAR_UP)
                call.info[GOAL_COST] = CLINGING_COST * (1 - away[:, 0]).clamp(min=0)
            elif self._axes == 3:
                cost = cost + self._tossing(position, call)
            call.info |= {TASK_CHANGED: changed[:, 0], STEP_COST: (cost * ~changed)[:, 0]}
        return self.view(batch, rows, chosen) | {NEIGHBOURS: self._neighbours(rows, chosen, is_other, effector, errors)}

    def _lingering(self, due: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """The object in focus, and whether it has just changed.

        It follows `due` a few steps late, so that the learner sees what reaching a goal leads to.
        """
        slot = self.scope + self.name
        last, waited = recall(call, slot, torch.cat([due, torch.zeros_like(due)], dim=1)).split(1, dim=1)
        waited = (waited + 1) * (due != last)
        moved = waited > LINGERING_STEPS
        chosen = torch.where(moved, due, last)
        call.history[slot] = torch.cat([chosen, waited * ~moved], dim=1)
        return chosen, moved

    def _disturbance(self, errors: Tensor, is_other: Tensor, call: Call) -> Tensor:
        """The cost of moving the other objects in the last step, and of moving placed ones away from their goals."""
        slot = f"{self.scope}{self.name}/errors"
        errors = errors / self.turns.tolerance
        sums = torch.stack([errors, errors.clamp(max=1).square()], dim=1).mul(is_other[:, None]).sum(2)
        change, call.history[slot] = sums - recall(call, slot, sums), sums
        moved, displaced = change.split(1, dim=1)
        return self.care * moved.abs().clamp(max=1) + self.setback * displaced.clamp(0, 1)

    def _tossing(self, position: Tensor, call: Call) -> Tensor:
        """The cost of a pushed object's rise in the last step. Flicking it is quick, but where it lands is luck."""
        slot, height = f"{self.scope}{self.name}/height", position[:, :, self.turns.vertical]
        rise, call.history[slot] = height - recall(call, slot, height), height
        return TOSSING_COST * (rise / self.turns.reach).clamp(0, 1)

    def _neighbours(
        self, rows: ObjectRows, chosen: Tensor, is_other: Tensor, effector: Tensor, errors: Tensor
    ) -> Tensor:
        """For each neighbour: its offsets from the effector and from the object, 1, and whether it is placed.

        All of these fade to zero with distance, which is also what a missing neighbour gets.
        """
        if not self.neighbours:
            return torch.zeros_like(errors[:, :1])
        offsets = [rows.positions - effector, rows.positions - _pick(rows.positions, chosen)]
        distance = torch.where(is_other, torch.minimum(*(offset.norm(dim=2) for offset in offsets)), FAR)
        flags = torch.stack([torch.ones_like(errors), (errors <= self.turns.tolerance).float()], dim=2)
        faded = torch.cat([*offsets, flags], dim=2) * torch.exp(
            -((distance[:, :, None] / (SIGHT * self.turns.reach)) ** 2)
        )
        spare = self.neighbours  # rows of zeros, for an observation with too few objects
        nearest = torch.constant_pad_nd(distance, (0, spare), FAR).topk(spare, dim=1, largest=False).indices
        return _pick(torch.constant_pad_nd(faded, (0, 0, 0, spare)), nearest).flatten(1)
