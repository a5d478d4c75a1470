"""Pieces between the policy's action and the env's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pydantic import PositiveFloat

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.graphs import Rows, row_shape
from graphher_cli.spaces.keys import ACTION, OBSERVATION

Bound = float | list[float] | None


class BoundedActionPiece(Piece):
    """An action piece with a range: the env's own, unless `low` or `high` is given."""

    places = ("action",)
    lowest: torch.Tensor
    highest: torch.Tensor

    def __init__(self, low: Bound = None, high: Bound = None) -> None:
        super().__init__()
        self.low, self.high = low, high

    def fit(self, space: spaces.Dict) -> spaces.Box:
        """Sets the range from the space that follows this piece, and returns it as a space."""
        box = space[ACTION]
        if not isinstance(box, spaces.Box) or box.dtype.kind != "f":
            raise UsageError(f"Piece '{self.name}' needs continuous actions, not {box}. Remove it.")
        try:
            low, high = (
                np.broadcast_to(own if given is None else given, box.shape).astype(np.float32)
                for own, given in ((box.low, self.low), (box.high, self.high))
            )
        except ValueError:
            raise UsageError(f"Piece '{self.name}' needs bounds of shape {row_shape(box)}.") from None
        if not (np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
            raise UsageError(f"Piece '{self.name}' needs a finite range. Set its low and high, low first.")
        for name, bound in (("lowest", low), ("highest", high)):
            self.register_buffer(name, torch.tensor(bound[0] if isinstance(box, Rows) else bound), persistent=False)
        self._range = type(box)(low, high, box.shape)
        return self._range

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Returns the range, which `input_space` has usually fitted already."""
        return spaces.Dict({ACTION: self._range if hasattr(self, "_range") else self.fit(space)})


class ClipAction(BoundedActionPiece):
    """Keeps actions within a range."""

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Lets the policy act in the range itself."""
        return spaces.Dict({ACTION: self.fit(space)})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Clips the actions."""
        return {ACTION: torch.clamp(batch[ACTION], self.lowest, self.highest)}


class RescaleAction(BoundedActionPiece):
    """Lets the policy act in [-1, 1], and maps that onto a range."""

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Lets the policy act in [-1, 1]."""
        box = self.fit(space)
        return spaces.Dict({ACTION: type(box)(-1, 1, box.shape)})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Maps -1 to the range's low end and 1 to its high end."""
        action = self.lowest + (batch[ACTION] + 1) / 2 * (self.highest - self.lowest)
        return {ACTION: torch.minimum(action, self.highest)}  # rounding could carry it past the bound

    def inverse(self, batch: Tensors) -> Tensors:
        """Maps the range onto [-1, 1]."""
        width = self.highest - self.lowest
        return {ACTION: 2 * (batch[ACTION] - self.lowest) / torch.where(width > 0, width, 1) - 1}


class StepAction(RescaleAction):
    """Lets the policy act in steps from where the robot is, in an env whose actions are absolute targets.

    `columns` gives, for each action, the column of the env's own `key` that it is a target for. An action of 1 is a
    target `step` beyond it, within the env's range. An action whose column is null, such as the fingers', is rescaled.
    """

    steps: torch.Tensor
    are_targets: torch.Tensor

    def __init__(
        self, columns: list[int | None], step: PositiveFloat | list[PositiveFloat], key: str = OBSERVATION
    ) -> None:
        super().__init__()
        self.columns, self.step, self.key = columns, step, key

    def fit(self, space: spaces.Dict) -> spaces.Box:
        """Sets the range and the steps."""
        box, count = super().fit(space), len(self.columns)
        steps = self.step if isinstance(self.step, list) else [self.step] * count
        if box.shape != (count,) or len(steps) != count:
            raise UsageError(f"Piece '{self.name}' needs a column and a step for each of the actions in {box}.")
        self.register_buffer("steps", torch.tensor(steps, dtype=torch.float32), persistent=False)
        self.register_buffer("are_targets", torch.tensor([c is not None for c in self.columns]), persistent=False)
        return box

    def _origin(self, observed: Mapping[str, Any]) -> torch.Tensor:
        columns = [column or 0 for column in self.columns]
        values = torch.as_tensor(observed[self.key])
        self.require_indices(self.key, columns, values.shape[-1])
        return values[:, columns].float()

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the steps to the observed positions."""
        targets = torch.clamp(self._origin(call.observed) + batch[ACTION] * self.steps, self.lowest, self.highest)
        return {ACTION: torch.where(self.are_targets, targets, super().forward(batch, call)[ACTION])}

    def inverse(self, batch: Tensors) -> Tensors:
        """Takes the positions, which the batch holds beside the targets, from those."""
        steps = (batch[ACTION] - self._origin(batch)) / self.steps
        return {ACTION: torch.where(self.are_targets, steps, super().inverse(batch)[ACTION])}
