"""Input pieces that give a network the geometry of a task in an easier form."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import PositiveFloat

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import Scaled, dict_space, features, float_leaf, width
from graphher_cli.spaces.graphs import NodeRows, Rows, Structure
from graphher_cli.spaces.keys import ACTION, HEADING, LINKS, NODES, OBSERVATION, report_clashes

MOST_DEVIATIONS = 5.0  # where a standardised input is clipped, as in `normalise`


class Frame(Piece):
    """Turns the plane so that the vector at `heading` in `key` lies along +x. One index is an angle to turn by.

    `vectors` lists the (x, y) index pairs to turn, for each key and for `action`; `angles` lists indices
    of angles about the turning axis. The networks act in this frame, and their actions are turned back.
    The angle is added under the key `heading`, so no information is lost.
    """

    places = ("input",)
    turns_actions = True

    def __init__(
        self,
        heading: tuple[int, int] | int,
        vectors: dict[str, list[tuple[int, int]]],
        angles: dict[str, list[int]] | None = None,
        key: str = OBSERVATION,
    ) -> None:
        super().__init__()
        self.heading = [heading] if isinstance(heading, int) else heading
        self.vectors, self.angles, self.key = vectors, angles or {}, key

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks the indices, and adds `heading`."""
        self._keys = [key for key in self.vectors | self.angles if key != ACTION]
        if ACTION in self.vectors | self.angles:
            report_clashes(space.spaces, [ACTION], f"For the policy's action, piece '{self.name}'")
        self.require(space, [self.key, *self._keys])
        self.require_indices(self.key, self.heading, width(space[self.key]))
        for key in self._keys:
            if isinstance(space[key], Rows) or len(space[key].shape or ()) != 1:
                raise UsageError(f"Piece '{self.name}' turns plain vectors only, and '{key}' is not one.")
            indices = [index for pair in self.vectors.get(key, []) for index in pair]
            self.require_indices(key, [*indices, *self.angles.get(key, [])], width(space[key]))
        self._maps: dict[tuple[str, torch.device], torch.Tensor] = {}
        for key in self._keys:  # built now, so that export does not trace their construction
            self._map(key, width(space[key]), torch.device("cpu"))
        turned = {key: float_leaf(space[key], (width(space[key]),)) for key in self._keys}
        return self.add_leaves(space.spaces | turned, {HEADING: spaces.Box(-torch.pi, torch.pi, (1,))})

    def _map(self, key: str, size: int, device: torch.device) -> torch.Tensor:
        """Returns the (size + 3, size) constants with which `_turn` turns all of a key's vectors at once.

        The first `size` rows are the matrix of a quarter turn clockwise, which the sine multiplies. The last three
        are masks: of the values that stay, of those that the cosine multiplies, and of those that are angles.
        """
        if (key, device) not in self._maps:
            rows = [[0.0] * size for _ in range(size + 3)]
            kept, by_cosine, angles = rows[size:]
            kept[:] = [1.0] * size
            for x, y in self.vectors.get(key, []):
                self.require_indices(key, (x, y), size)
                rows[y % size][x], by_cosine[x], kept[x], kept[y] = 1, 1, 0, 0
                # The heading's own y is left at exactly 0, or later pieces would enlarge its rounding error.
                if (key, x, y) != (self.key, *self.heading):
                    rows[x % size][y], by_cosine[y] = -1, 1
            for index in self.angles.get(key, []):
                angles[index] = 1
            self._maps[key, device] = torch.tensor(rows, device=device)
        return self._maps[key, device]

    def _turn(self, key: str, value: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
        """Returns `value` as seen from a frame that is turned by `angle`."""
        rows = self._map(key, value.shape[1], value.device)
        turned = torch.addcmul(value * torch.addcmul(rows[-3], rows[-2], angle.cos()), value @ rows[:-3], angle.sin())
        return turned - angle * rows[-1] if key in self.angles else turned

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Turns each row by its own heading, and keeps the angles for the two action methods."""
        x, *y = (batch[self.key][:, index, None].float() for index in self.heading)
        angle = call.shared[self.scope + self.name] = torch.atan2(y[0], x) if y else x
        return batch | {key: self._turn(key, batch[key].float(), angle) for key in self._keys} | {HEADING: angle}

    def angle(self, call: Call) -> torch.Tensor:
        """The (rows, 1) angles by which this call has turned the plane."""
        return call.shared[self.scope + self.name]

    def action_to_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Turns a stored action as its observation was turned."""
        return self._turn(ACTION, action, self.angle(call))

    def action_from_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Turns the networks' action back into the env's frame."""
        return self._turn(ACTION, action, -self.angle(call)).clamp(-1, 1)


class DerivedFeatures(Piece):
    """A piece that computes features from the `indices` of `key` (all by default), and adds them under its name."""

    places: ClassVar[tuple[str, ...]] = ("input", "env")
    keeps_columns = True
    copies = 1  # the number of features made from each value

    def __init__(self, key: str, indices: list[int] | None) -> None:
        super().__init__()
        self.key, self.indices = key, indices

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds a leaf with the piece's name."""
        self.require(space, [self.key])
        self._leaf = space[self.key]
        self.require_indices(self.key, self.indices or (), width(self._leaf))
        count = width(self._leaf) if self.indices is None else len(self.indices)
        return self.add_leaves(space, {self.name: float_leaf(self._leaf, (self.copies * count,))})

    def values(self, batch: Tensors) -> torch.Tensor:
        """Returns the chosen values as (rows, indices) floats."""
        values = features(self._leaf, batch[self.key])
        return values if self.indices is None else values[:, self.indices]


class Periodic(DerivedFeatures):
    """The sine and cosine of angles that repeat `folds` times a turn: 4 for a cube's yaw. Lengths give waves.

    With `heading`, the angles are measured from that of these two (cosine, sine) indices.
    """

    copies = 2

    def __init__(
        self,
        key: str = OBSERVATION,
        indices: list[int] | None = None,
        folds: PositiveFloat = 1,
        heading: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(key, indices)
        self.folds, self.heading = folds, heading

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Also checks the indices of `heading`."""
        output = super().output_space(space)
        self.require_indices(self.key, self.heading or (), width(self._leaf))
        return output

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds all the sines, then all the cosines."""
        angles = self.values(batch)
        if self.heading:
            cosine, sine = features(self._leaf, batch[self.key])[:, list(self.heading)].split(1, dim=1)
            angles = angles - torch.atan2(sine, cosine)
        return batch | {self.name: _on_circle(angles * self.folds)}


def _on_circle(angles: torch.Tensor) -> torch.Tensor:
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Withheld(DerivedFeatures):
    """Inputs that are held at zero for as long as the task seems not to depend on them, such as absolute positions.

    With `angles`, they are the values' sines and cosines. A run tests that symmetry, and calls `drop` if it fails. Only
    then does the piece get its buffers, so a model's weights say whether it still withholds anything.
    """

    places = ("input",)
    centre: torch.Tensor
    scale: torch.Tensor
    strength: torch.Tensor  # It rises from 0 to 1, since the networks' weights for these inputs are still untrained.

    def __init__(self, key: str = OBSERVATION, indices: list[int] | None = None, angles: bool = False) -> None:
        super().__init__(key, indices)
        self.angles = angles

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds a leaf with the piece's name."""
        leaf = super().output_space(space)[self.name]
        if isinstance(leaf, Rows):
            raise UsageError(f"Piece '{self.name}' takes plain vectors only, and '{self.key}' is not one.")
        self._width = width(leaf) * (2 if self.angles else 1)
        return dict_space(space.spaces | {self.name: Scaled(-MOST_DEVIATIONS, MOST_DEVIATIONS, (self._width,))})

    @property
    def dropped(self) -> bool:
        """Whether the symmetry has been dropped, so that the values get through."""
        return bool(self._buffers)

    def hidden(self, call: Call) -> torch.Tensor:
        """This call's (rows, width) values, as they are before any scaling."""
        values = self.values(call.shared[self.scope + self.name])
        return _on_circle(values) if self.angles else values

    def drop(self, samples: torch.Tensor) -> None:
        """Lets the values through as they `fade_in`, standardised by these samples of `hidden`."""
        deviation = samples.std(0)
        self.register_buffer("centre", samples.mean(0))
        self.register_buffer("scale", 1 / deviation.clamp(min=0.1 * float(deviation.max()) or 1))
        self.register_buffer("strength", samples.new_zeros(()))

    def fade_in(self, share: float) -> None:
        """After the drop, brings the inputs nearer to their full size by this share of it."""
        if self.dropped:
            self.strength.add_(share).clamp_(max=1)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds zeros, or after the drop the standardised values."""
        call.shared[self.scope + self.name], source = batch, batch[self.key]
        if not self.dropped:
            return batch | {self.name: source.new_zeros((source.shape[0], self._width), dtype=torch.float32)}
        centre, scale, strength = (buffer.to(source.device) for buffer in (self.centre, self.scale, self.strength))
        values = ((self.hidden(call) - centre) * scale).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        return batch | {self.name: values * strength}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Torch's method for subclasses. It makes room for just those buffers that the state has."""
        self._buffers.clear()
        for key, value in state_dict.items():
            if key.startswith(prefix):
                self.register_buffer(key.removeprefix(prefix), torch.empty_like(value))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class CloseUp(DerivedFeatures):
    """`tanh(value / scale)`, which resolves the small offsets that standardising squeezes together."""

    def __init__(self, scale: PositiveFloat, key: str = OBSERVATION, indices: list[int] | None = None) -> None:
        super().__init__(key, indices)
        self.scale = scale

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the squashed values."""
        return batch | {self.name: torch.tanh(self.values(batch) / self.scale)}


class EdgeOffsets(DerivedFeatures):
    """A feature of each edge: its source's values less its target's, as for relative positions."""

    def __init__(self, key: str = NODES, indices: list[int] | None = None) -> None:
        super().__init__(key, indices)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds a leaf with the piece's name and a row per edge."""
        per_node = super().output_space(space)[self.name]
        if not isinstance(per_node, NodeRows):
            raise UsageError(f"Piece '{self.name}' needs a key with a row per node, such as {NODES}, not '{self.key}'.")
        return dict_space(space.spaces | {self.name: float_leaf(space[LINKS], (width(per_node),))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the difference along each edge."""
        values, ends = self.values(batch), Structure.of(batch).edge_index
        return batch | {self.name: values.index_select(0, ends[0]) - values.index_select(0, ends[1])}
