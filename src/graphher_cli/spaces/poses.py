"""Goals that hold rotations. The reward and the networks' input share this one difference, in NumPy and in torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphher_cli.errors import UsageError

LEVEL_RATIO = 3  # between one tolerance of a graded reward and the next
TINY = 1e-12


class Pose(NamedTuple):
    """Which of a goal's columns are rotations. The keys of `env.goal` with these names say what they mean."""

    angles: Sequence[int] = ()
    quaternion: Sequence[int] = ()
    symmetry: int = 1
    radius: float = 1.0

    @property
    def columns(self) -> list[int]:
        """The columns of all rotations."""
        return [*self.angles, *self.quaternion]

    def require_fit(self, size: int) -> None:
        """Raises a `UsageError` unless a goal of this size has those columns."""
        if max(self.columns, default=0) >= size or len(set(self.columns)) < len(self.columns):
            raise UsageError(
                f"env.goal.angles and quaternion name columns {self.columns}. They count within the goal, so name "
                f"each once, from 0 to {size - 1}."
            )

    def gap(self, achieved: Any, desired: Any, library: Any = np) -> Any:
        """The way from one goal to the other, whose length is their distance.

        A rotation is the shortest turn to an orientation that looks the same, times `radius`. A quaternion's is a
        rotation vector in the object's own frame, with 0 in the place of w.
        """
        gap, period = desired - achieved, 2 * math.pi / self.symmetry
        if not self.columns:
            return gap
        parts = [gap[..., column] for column in range(gap.shape[-1])]
        for column in self.angles:
            parts[column] = self.radius * (parts[column] - period * library.round(parts[column] / period))
        if self.quaternion:
            (a, b, c, d), (e, f, g, h) = ([goal[..., i] for i in self.quaternion] for goal in (achieved, desired))
            w, x = a * e + b * f + c * g + d * h, a * f - b * e - c * h + d * g
            y, z = a * g + b * h - c * e - d * f, a * h - b * g + c * f - d * e
            half = period / 2 * library.round(2 * library.atan2(z, w) / period)  # of the turn that does not show
            cos, sin = library.cos(half), library.sin(half)
            w, x, y, z = w * cos + z * sin, x * cos - y * sin, y * cos + x * sin, z * cos - w * sin
            length = (x * x + y * y + z * z + TINY) ** 0.5
            scale = 2 * self.radius * library.atan2(length, w) / length
            for column, value in zip(self.quaternion, (0 * w, x, y, z), strict=True):
                parts[column] = scale * value
        return library.stack(parts, -1)
