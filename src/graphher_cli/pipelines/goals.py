"""Pieces that depend on the goal, and so run after relabelling."""

from typing import Annotated

import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import features, float_leaf, is_grid, width
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    COUNTS,
    DESIRED_GOAL,
    GOAL_KEYS,
    HELPER,
    HELPER_GOAL,
    HINDSIGHT,
    RELATIVE_GOAL,
)
from graphher_cli.spaces.poses import Pose


class RelativeGoal(Piece):
    """Adds `relative_goal`: the desired goal less the achieved one. It adds nothing if a CNN reads the goals.

    The arguments are those of `env.goal` that say which columns are rotations. Those become the shortest turn.
    """

    places = ("input",)
    keeps_columns = True
    _idle = False
    pose = Pose()

    def __init__(
        self,
        angles: list[NonNegativeInt] | None = None,
        quaternion: Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)] | None = None,
        symmetry: PositiveInt = 1,
        radius: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        self.pose = Pose(angles or (), quaternion or (), symmetry, radius)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks that the two goals have one size, and adds `relative_goal`."""
        self.require(space, GOAL_KEYS)
        self._achieved, self._desired = space[ACHIEVED_GOAL], space[DESIRED_GOAL]
        self._idle = self.for_cnn and is_grid(self._desired)
        if self._idle:
            return space
        if width(self._achieved) != width(self._desired):
            raise UsageError(f"Piece '{self.name}' needs two goals of one size. Remove it, or match them.")
        self.pose.require_fit(width(self._desired))
        return self.add_leaves(space, {RELATIVE_GOAL: float_leaf(self._desired, (width(self._desired),))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Subtracts the goals. Discrete goals are one-hot first."""
        if self._idle:
            return batch
        goals = features(self._achieved, batch[ACHIEVED_GOAL]), features(self._desired, batch[DESIRED_GOAL])
        return batch | {RELATIVE_GOAL: self.pose.gap(*goals, torch)}


class RelaySlots(Piece):
    """Keeps the relay's two tasks apart, by giving the helper task's relative goal a key of its own.

    In helper rows the goal is under `helper_goal` and `relative_goal` is zero. In other rows it is the reverse.
    """

    places = ("input",)
    keeps_columns = True

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds `helper_goal` and the flag `helper`."""
        self.require(space, [RELATIVE_GOAL])
        return self.add_leaves(space, {HELPER_GOAL: space[RELATIVE_GOAL], HELPER: spaces.Box(0, 1, (1,))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Moves the goal of each helper row. A batch without `helper` has no such rows."""
        gap = batch[RELATIVE_GOAL]
        helper = batch[HELPER] if HELPER in batch else gap.new_zeros((gap.shape[0], 1))
        helper_gap = gap * helper
        return batch | {RELATIVE_GOAL: gap - helper_gap, HELPER_GOAL: helper_gap, HELPER: helper}


class HindsightFlag(Piece):
    """Adds `hindsight`, which tells the networks a row whose goal is a helper's from a row of the env's own task."""

    places = ("input",)
    keeps_columns = True

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds the flag."""
        self._rows_of = COUNTS if COUNTS in space.spaces else next(iter(space))
        return self.add_leaves(space, {HINDSIGHT: spaces.Box(0, 1, (1,))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds zeros to a batch without the flag, as in acting."""
        rows = batch[self._rows_of]
        return batch if HINDSIGHT in batch else batch | {HINDSIGHT: rows.new_zeros((rows.shape[0], 1)).float()}
