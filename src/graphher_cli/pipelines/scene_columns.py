"""The pieces that put an env's observations and actions into the form that a scene's other pieces work on."""

import numpy as np
import torch
from gymnasium import spaces
from pydantic import PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.actions import BoundedActionPiece
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import width
from graphher_cli.spaces.keys import ACHIEVED_GOAL, ACTION, OBSERVATION


class SceneColumns(Piece):
    """Joins the vectors `keys` into `observation`, converts its columns to the goal's units, and completes it.

    A column becomes value × `scale` + `shift`. One in `previous` then becomes the change of the column that it
    repeats, and one in `relative_to` has the named column taken from it. `append_object` adds the achieved goal,
    `append_offset_from` that less those columns, and `append_angle` the angle of two (cosine, sine) columns times
    `angle_factor`. Of a goal with a rotation, only the first `axes` values are appended. It runs before the buffer,
    since the relay replaces the achieved goal.
    """

    places = ("env",)
    factors: torch.Tensor
    offsets: torch.Tensor
    differences: torch.Tensor

    def __init__(
        self,
        keys: list[str] | None = None,
        scale: dict[int, float] | None = None,
        shift: dict[int, float] | None = None,
        append_object: bool = False,
        append_offset_from: list[int] | None = None,
        previous: dict[int, int] | None = None,
        relative_to: dict[int, int] | None = None,
        append_angle: tuple[int, int] | None = None,
        angle_factor: float = 1.0,
        axes: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.keys = keys or [OBSERVATION]
        self.scale = scale or {}
        self.shift = shift or {}
        self.append_object = append_object
        self.append_offset_from = append_offset_from
        self.previous, self.relative_to = previous or {}, relative_to or {}
        self.append_angle, self.angle_factor, self.axes = append_angle, angle_factor, axes

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Replaces the vectors with one, which has room for what is appended."""
        self.require(space, [*self.keys, ACHIEVED_GOAL])
        size = sum(width(space[key]) for key in self.keys)
        pairs = [
            *self.previous.items(),
            *self.relative_to.items(),
            self.append_angle or (),
            self.append_offset_from or (),
        ]
        self.require_indices(OBSERVATION, [*self.scale, *self.shift, *(c for pair in pairs for c in pair)], size)
        differences = torch.eye(size)
        for column, source in self.relative_to.items():
            differences[source, column] = -1
        for column, source in self.previous.items():
            differences[source, column], differences[column, column] = 1, -1
        self.register_buffer("differences", differences, persistent=False)
        for name, given, default in (("factors", self.scale, 1.0), ("offsets", self.shift, 0.0)):
            self.register_buffer(name, torch.tensor([given.get(c, default) for c in range(size)]), persistent=False)
        size += (self.axes or width(space[ACHIEVED_GOAL])) * (self.append_object + bool(self.append_offset_from))
        size += bool(self.append_angle)
        others = {key: leaf for key, leaf in space.items() if key not in self.keys}
        return self.add_leaves(others, {OBSERVATION: spaces.Box(-np.inf, np.inf, (size,))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Joins, converts and completes the columns."""
        columns = torch.cat([batch[key].float() for key in self.keys], dim=1) * self.factors + self.offsets
        position = batch[ACHIEVED_GOAL][:, : self.axes].float()
        parts = [columns @ self.differences if self.previous or self.relative_to else columns]
        parts += [position] * self.append_object
        if self.append_offset_from:
            parts.append(position - columns[:, self.append_offset_from])
        if self.append_angle:
            cosine, sine = self.append_angle
            parts.append(self.angle_factor * torch.atan2(columns[:, sine], columns[:, cosine])[:, None])
        others = {key: value for key, value in batch.items() if key not in self.keys}
        return others | {OBSERVATION: torch.cat(parts, dim=1)}


class ScaleAction(BoundedActionPiece):
    """Shrinks actions toward the middle of their range, but for those in `spare`, such as the fingers'."""

    factors: torch.Tensor

    def __init__(self, scale: PositiveFloat, spare: list[int] | None = None) -> None:
        super().__init__()
        self.scale, self.spare = scale, spare or []

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Lets the policy act in the whole range."""
        return spaces.Dict({ACTION: self.fit(space)})

    def fit(self, space: spaces.Dict) -> spaces.Box:
        """Sets the range, and each action's factor."""
        box = super().fit(space)
        self.require_indices(ACTION, self.spare, width(box))
        factors = [1.0 if index in self.spare else self.scale for index in range(width(box))]
        self.register_buffer("factors", torch.tensor(factors).view(box.shape), persistent=False)
        return box

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Shrinks the actions."""
        return {ACTION: torch.lerp((self.lowest + self.highest) / 2, batch[ACTION], self.factors)}

    def inverse(self, batch: Tensors) -> Tensors:
        """Enlarges the env's actions."""
        return {ACTION: torch.lerp((self.lowest + self.highest) / 2, batch[ACTION], 1 / self.factors)}


class MixAction(BoundedActionPiece):
    """Gives the policy an action in [-1, 1] for each of `rows`, which holds the env's actions as shares of their range.

    Under joint control, a scene's rows each move the effector along one axis, or work the fingers.
    """

    matrix: torch.Tensor

    def __init__(self, rows: list[list[float]]) -> None:
        super().__init__()
        self.rows = rows

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Lets the policy act with one value for each row."""
        if {(len(row),) for row in self.rows} != {self.fit(space).shape}:
            raise UsageError(f"Each row of piece '{self.name}' needs one value for each action of a flat vector.")
        self.register_buffer("matrix", torch.tensor(self.rows, dtype=torch.float32), persistent=False)
        return spaces.Dict({ACTION: spaces.Box(-1, 1, (len(self.rows),))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds up the rows."""
        return {ACTION: torch.lerp(self.lowest, self.highest, ((batch[ACTION] @ self.matrix).clamp(-1, 1) + 1) / 2)}
