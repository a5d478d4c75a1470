"""Whose turn it is, among objects that one effector must bring to their goals."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from graphher_cli.pipelines.objects import ObjectRows

Order = Literal["goals", "objects"]
FAR = 1e6  # the rank and the distance of an object that is out of the question
PLACED = 0.9  # of the tolerance: an object on the very edge of its goal gets another turn
HEIGHT_WEIGHT = 100  # A lower goal goes first, wherever it lies in the plane.
BLOCKING_WEIGHT = 10  # in reaches, for each object whose way a goal would block
TIE_WEIGHT = 0.01  # Of two goals that lie equally far out, the one with the nearer object goes first.
WAY_WEIGHT = 0.5  # Long ways go first, while there are few placed objects to cross.
TOUCHING = 1.3  # in reaches: two things that pass this near each other may touch
HEADROOM = 1.5  # in reaches: open fingers must rise this far above an object, or they would drag it along


@dataclass(frozen=True)
class Turns:
    """The rule, with the arguments of `Focus`. It reads one observation alone, and ignores the objects' order."""

    tolerance: float
    precision: float
    reach: float
    vertical: int
    release: bool
    order: Order = "goals"

    def due(self, rows: ObjectRows, effector: Tensor, exploring: bool) -> Tensor:
        """The (batch, 1) index of the object whose turn it is. Once all are placed, that is the nearest."""
        errors = (rows.goals - rows.positions).norm(dim=2)
        distances = torch.where(rows.present, (rows.positions - effector).norm(dim=2), FAR)
        nearest = distances <= distances.amin(1, keepdim=True)
        allowed = torch.where(nearest & (distances <= self.reach), self.precision, PLACED * self.tolerance)
        waiting = rows.present & (errors > allowed)

        # The lowest rank goes first.
        present = rows.present[:, :, None]
        centre = (rows.goals * present).sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)
        if self.order == "goals":
            rank = TIE_WEIGHT * errors - (rows.goals - centre).norm(dim=2)
        else:
            rank = distances - (rows.positions - centre).norm(dim=2) - WAY_WEIGHT * errors
        if not self.release:
            rank = rank + BLOCKING_WEIGHT * self.reach * self._ways_blocked(rows, waiting)
            # A push that is under way is finished first, or two objects could take turns at pushing each other back.
            behind = ((rows.goals - rows.positions) * (rows.positions - effector)).sum(2) > 0.5 * errors * distances
            pushed = nearest & behind & (distances <= TOUCHING * self.reach)
            rank = torch.where(pushed, rank.amin(1, keepdim=True) - self.reach, rank)
        if rows.goals.shape[2] == 3:
            rank = rank + HEIGHT_WEIGHT * rows.goals[:, :, self.vertical]
        if self.release:
            # While exploring, the focus changes some steps after it is due, and the hand rises meanwhile. Less headroom
            # is asked for then, so that the next turn starts at about the height at which it does in evaluation.
            between_fingers = self.in_reaches(rows.positions - effector, 1, 1 if exploring else HEADROOM) <= 1
            held = nearest & between_fingers & ~waiting
            waiting, rank = waiting | held, torch.where(held, -FAR, rank)
        next_up = torch.where(waiting, rank, torch.inf).argmin(1, keepdim=True)
        return torch.where(waiting.any(1, keepdim=True), next_up, distances.argmin(1, keepdim=True))

    def in_reaches(self, offsets: Tensor, across: float, up: float) -> Tensor:
        """The lengths of (batch, objects, axes) `offsets`, where 1 is `across` reaches sideways or `up` upward."""
        units = [self.reach * (up if axis == self.vertical else across) for axis in range(offsets.shape[2])]
        return (offsets / offsets.new_tensor(units)).norm(dim=2)

    def _ways_blocked(self, rows: ObjectRows, waiting: Tensor) -> Tensor:
        """For each object, how many of the `waiting` others would find it in their way once it is at its goal."""
        ways = (rows.goals - rows.positions)[:, None]
        offsets = rows.goals[:, :, None] - rows.positions[:, None]  # (batch, goals, ways, axes)
        along = (offsets * ways).sum(3, keepdim=True) / ways.square().sum(3, keepdim=True).clamp(min=1e-12)
        blocks = (offsets - along.clamp(0, 1) * ways).norm(dim=3) < TOUCHING * self.reach
        index = torch.arange(waiting.shape[1])
        return (blocks & waiting[:, None] & (index[:, None] != index)).sum(2)
