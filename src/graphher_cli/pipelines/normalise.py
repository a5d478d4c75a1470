"""Standardising by running statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pydantic import PositiveFloat

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import Scaled, dict_space, float_leaf, is_grid
from graphher_cli.spaces.graphs import Rows, is_feature, row_shape
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, report_clashes


class RunningMoments(torch.nn.Module):
    """Mean and variance of all rows seen, pooled exactly (Chan, Golub and LeVeque's formula).

    A movement below `min_deviation` may be noise, and is not magnified fully. That floor is lower in small units, which
    show in a declared range of less than 1, or in a leaf all of whose values lie below the floor.
    """

    count: torch.Tensor
    mean: torch.Tensor
    squares: torch.Tensor  # summed squared deviations
    centre: torch.Tensor
    scale: torch.Tensor
    floor: torch.Tensor

    def __init__(self, leaf: spaces.Box, min_deviation: float) -> None:
        super().__init__()
        shape = row_shape(leaf)
        low, high = (np.array(end[0] if isinstance(leaf, Rows) else end, float) for end in (leaf.low, leaf.high))
        unit = np.where(high > low, np.minimum(high - low, 1), 1)
        self.register_buffer("floor", torch.tensor(min_deviation * unit), persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(shape, dtype=torch.float64))
        # The forward pass uses these float32 copies, which change nothing until data has been seen.
        self.register_buffer("centre", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def observe(self, rows: torch.Tensor) -> None:
        """Takes in a batch of rows."""
        if len(rows):
            mean = rows.mean(0)
            self.pool(len(rows), mean.double(), (rows - mean).square_().sum(0).double())

    def pool(self, count: float, mean: torch.Tensor, squares: torch.Tensor) -> None:
        """Takes in `count` rows, given by their mean and their summed squared deviations."""
        if not count:
            return
        total = self.count + count
        gap = mean - self.mean
        self.squares += squares + gap.square() * (self.count * count / total)
        self.mean += gap * (count / total)
        self.count.copy_(total)
        self.centre.copy_(self.mean)
        deviation, floor = (self.squares / total).sqrt(), self.floor
        sizes = deviation + self.mean.abs()
        if sizes.any() and (sizes < floor).all():
            floor = floor * sizes.max()
        # No gradient has reached the weights of a column that has only ever been zero, so it must stay silent.
        self.scale.copy_(deviation.maximum(floor).reciprocal() * (sizes > 0))

    def reset(self) -> None:
        """Forgets all rows."""
        for buffer in (self.count, self.mean, self.squares, self.centre):
            buffer.zero_()
        self.scale.fill_(1)


class Normalise(Piece):
    """Standardises Box leaves and clips them. The two goals share one set of statistics. A CNN's pictures stay."""

    places = ("input",)
    keeps_columns = True

    def __init__(
        self, keys: list[str] | None = None, clip: PositiveFloat = 5.0, min_deviation: PositiveFloat = 0.01
    ) -> None:
        super().__init__()
        self.keys, self.clip, self.min_deviation = keys, clip, min_deviation
        self.moments: Any = torch.nn.ModuleDict()
        self._moments_of: dict[str, RunningMoments] = {}

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Sets up statistics for each chosen leaf, and keeps those that it already has."""
        boxes = [key for key, leaf in space.items() if isinstance(leaf, spaces.Box) and is_feature(key, leaf)]
        self.require(space, self.keys or ())
        if stray := set(self.keys or ()) - set(boxes):
            raise UsageError(f"Piece '{self.name}' takes only Box features. Drop '{stray.pop()}' from keys.")
        dotted = [key.replace(".", "/") for key in boxes if "." in key]
        report_clashes(boxes, dotted, f"Piece '{self.name}', which writes dots as slashes,")
        kept = dict(self.moments.items())  # an edit elsewhere must not lose statistics
        self.moments.clear()
        self._moments_of = {}
        leaves = dict(space.spaces)
        by_default = [key for key in boxes if not (self.for_cnn and is_grid(space[key]))]
        by_default = [key for key in by_default if not isinstance(space[key], Scaled)]
        for key in by_default if self.keys is None else self.keys:
            shape = row_shape(space[key])
            paired = key == DESIRED_GOAL and ACHIEVED_GOAL in boxes and row_shape(space[ACHIEVED_GOAL]) == shape
            # A module's name may hold no dot, and the prefix keeps it apart from the attributes of `ModuleDict`.
            slot = "of:" + (ACHIEVED_GOAL if paired else key).replace(".", "/")
            if slot not in kept or kept[slot].mean.shape != shape:
                kept[slot] = RunningMoments(space[key], self.min_deviation)  # type: ignore[arg-type]
            self.moments[slot] = self._moments_of[key] = kept[slot]
            leaves[key] = float_leaf(space[key], shape)
        return dict_space(leaves)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Standardises and clips. While `call.learning`, the batch updates the statistics first."""
        if call.learning:
            for key, moments in self._moments_of.items():
                moments.observe(batch[key].float())
        output = dict(batch)
        for key, moments in self._moments_of.items():
            output[key] = (batch[key].float() - moments.centre).mul_(moments.scale).clamp_(-self.clip, self.clip)
        return output

    def reset_state(self) -> None:
        """Forgets the statistics."""
        for moments in self._moments_of.values():
            moments.reset()

    def merge_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Pools several workers' statistics exactly."""
        self.reset_state()
        for slot, moments in self.moments.items():
            for state in states:
                moments.pool(*(state[f"moments.{slot}.{name}"] for name in ("count", "mean", "squares")))
