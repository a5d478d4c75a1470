"""Pieces that change sampled transitions, and never what the policy acts on."""

from typing import Annotated

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import conv_shape, is_grid, side_axes, width
from graphher_cli.spaces.graphs import Rows, row_shape
from graphher_cli.spaces.keys import ACTION, COUNTS, NEXT, REWARD, TASK
from graphher_cli.spaces.tasks import task_names

Scales = list[PositiveFloat] | dict[str, PositiveFloat]


class RewardScale(Piece):
    """Multiplies the rewards that the algorithm learns from. Logged returns keep the env's units.

    A mapping gives some of `env.tasks` a scale each. With PPO and A2C, a list gives the envs one each, in turn.
    """

    places = ("learner",)

    def __init__(self, scale: PositiveFloat | Annotated[Scales, Field(min_length=1)]) -> None:
        super().__init__()
        self.scale = scale

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Refuses a list of scales for replayed transitions, whose envs are not known, and unknown tasks."""
        if isinstance(self.scale, list) and ACTION in space.spaces:
            raise UsageError(f"Piece '{self.name}' takes a scale per env only with PPO and A2C. Give one number.")
        self._tasks = task_names(space)
        for name in self.scale if isinstance(self.scale, dict) else ():
            if name not in self._tasks:
                raise UsageError(f"Piece '{self.name}' names '{name}', which is not among env.tasks.")
        return space

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Scales the rewards."""
        rewards = batch[REWARD]
        if isinstance(self.scale, dict):
            by_task = rewards.new_tensor([self.scale.get(name, 1) for name in self._tasks])
            return batch | {REWARD: rewards * by_task[batch[TASK].long().view_as(rewards)]}
        if not isinstance(self.scale, list):
            return batch | {REWARD: rewards * self.scale}
        scales = [[self.scale[env % len(self.scale)]] for env in range(len(rewards))]
        return batch | {REWARD: rewards * rewards.new_tensor(scales)}


class Symmetry(Piece):
    """A random transform of whole transitions. A state, its goals, its action and its successor share one draw."""

    places = ("learner",)

    def check(self, space: spaces.Dict, layout: dict[str, list[int]]) -> None:
        """Checks that `space` holds transitions, with the vectors and indices that `layout` names."""
        if ACTION not in space.spaces:
            raise UsageError(f"Piece '{self.name}' needs replayed transitions. Use buffer=her or replay.")
        self.require(space, layout)
        for key, indices in layout.items():
            if not isinstance(space[key], spaces.Box) or len(row_shape(space[key])) != 1:
                raise UsageError(f"Piece '{self.name}' needs '{key}' to be a Box of one dimension.")
            self.require_indices(key, indices, width(space[key]))
        self._space = space

    def targets(self, key: str) -> list[str]:
        """Lists the batch's keys for `key`. An observation's key occurs twice: before the step and after it."""
        return [key] if key == ACTION else [key, NEXT + key]

    def per_row(self, draws: torch.Tensor, batch: Tensors, key: str) -> torch.Tensor:
        """Repeats each transition's draw for its nodes or edges, if `key` has a row for each."""
        leaf = self._space[key]
        if not isinstance(leaf, Rows):
            return draws
        counts = batch[NEXT + COUNTS if key.startswith(NEXT) else COUNTS]
        return draws.repeat_interleave(counts[:, leaf.column].long(), dim=0)


class Mirror(Symmetry):
    """Reflects half of the transitions.

    `negate` lists, for each key and for `action`, the indices that change sign. `positions` lists those
    that are reflected in the plane at `centre`. `swap` lists pairs that trade places, such as two fingers.
    Actions are mirrored as the buffer holds them, scaled to [-1, 1].
    """

    def __init__(
        self,
        negate: dict[str, list[int]] | None = None,
        positions: dict[str, list[int]] | None = None,
        centre: float = 0.0,
        swap: dict[str, list[tuple[int, int]]] | None = None,
    ) -> None:
        super().__init__()
        self.negate = negate or {}
        self.positions = positions or {}
        self.centre = centre
        self.swap = swap or {}

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks the indices, and builds each key's reflection."""
        swapped = {key: [index for pair in pairs for index in pair] for key, pairs in self.swap.items()}
        for layout in (self.negate, self.positions, swapped):
            self.check(space, layout)
        # A reflection is affine: value @ matrix + offset.
        self._maps = {}
        for key in self.negate | self.positions | swapped:
            matrix = torch.eye(width(space[key]))
            offset = torch.zeros(len(matrix))
            for first, second in self.swap.get(key, []):
                matrix[:, [first, second]] = matrix[:, [second, first]]
            matrix[:, self.negate.get(key, []) + self.positions.get(key, [])] *= -1
            offset[self.positions.get(key, [])] = 2 * self.centre
            self._maps[key] = (matrix, offset)
        return space

    def reflect(self, key: str, value: torch.Tensor) -> torch.Tensor:
        """The mirror image of (rows, width) values of `key`."""
        if key not in self._maps:
            return value
        matrix, offset = self._maps[key]
        return torch.addmm(offset.to(value.device), value.float(), matrix.to(value.device))

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Reflects each transition with probability one half."""
        mirrored = torch.rand_like(batch[REWARD]) < 0.5
        output = dict(batch)
        for key in self._maps:
            for target in self.targets(key):
                value = batch[target]
                output[target] = torch.where(self.per_row(mirrored, batch, target), self.reflect(key, value), value)
        return output


class Shift(Symmetry):
    """Moves each transition along one axis by up to ±`distance`; `positions` lists that axis's indices."""

    def __init__(self, positions: dict[str, list[int]], distance: PositiveFloat) -> None:
        super().__init__()
        self.positions, self.distance = positions, distance

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks the indices."""
        self.check(space, self.positions)
        return space

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds one uniform offset to all positions of each transition."""
        offsets = torch.empty_like(batch[REWARD]).uniform_(-self.distance, self.distance)
        output = dict(batch)
        for key, indices in self.positions.items():
            for target in self.targets(key):
                output[target] = batch[target].to(torch.float32, copy=True)
                output[target][:, indices] += self.per_row(offsets, batch, target)
        return output


class RandomShift(Piece):
    """Moves each sampled picture by up to `pad` pixels each way, and repeats its border (Kostrikov et al., 2021).

    An observation's pictures move together, so a view stays aligned with its goal. The next observation moves anew.
    """

    places = ("learner",)

    def __init__(self, pad: PositiveInt = 4, keys: list[str] | None = None) -> None:
        super().__init__()
        self.pad, self.keys = pad, keys

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Chooses the pictures: `keys`, or by default all."""
        if ACTION not in space.spaces:
            raise UsageError(f"Piece '{self.name}' needs replayed transitions. Use buffer=her or replay.")
        self.require(space, self.keys or ())
        pictures = [key for key, leaf in space.items() if is_grid(leaf) and NEXT + key in space.spaces]
        if not pictures or set(self.keys or ()) - set(pictures):
            found = f"Choose its keys from: {', '.join(pictures)}." if pictures else "There are none, so remove it."
            raise UsageError(f"Piece '{self.name}' takes only pictures. {found}")
        self._leaves = {key: space[key] for key in self.keys or pictures}
        if self.pad >= (side := min(min(conv_shape(leaf)[1:]) for leaf in self._leaves.values())):
            raise UsageError(f"Piece '{self.name}' would move pictures of {side} pixels out of sight. Lower its pad.")
        return space

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Shifts the pictures, which keep their type and shape."""
        output = dict(batch)
        for prefix in ("", NEXT):
            offsets = torch.randint(-self.pad, self.pad + 1, (2, len(batch[ACTION])), device=batch[ACTION].device)
            for key, leaf in self._leaves.items():
                for axis, along in zip(side_axes(leaf), offsets, strict=True):
                    output[prefix + key] = _shifted(output[prefix + key], axis, along)
        return output


def _shifted(pictures: torch.Tensor, axis: int, offsets: torch.Tensor) -> torch.Tensor:
    """Moves each picture by its offset along one axis. Whole slices are copied, which is faster than a gather."""
    size, order = pictures.shape[axis], offsets.argsort(stable=True)
    distinct, counts = offsets.unique(return_counts=True)
    moved = []
    for offset, group in zip(distinct.tolist(), pictures.index_select(0, order).split(counts.tolist()), strict=True):
        kept = group.narrow(axis, max(offset, 0), size - abs(offset))
        border = [group.narrow(axis, size - 1 if offset > 0 else 0, 1)] * abs(offset)
        moved.append(torch.cat([kept, *border] if offset > 0 else [*border, kept], dim=axis))
    return torch.cat(moved).index_select(0, order.argsort())
