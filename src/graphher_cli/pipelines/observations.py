"""Stateless pieces that reshape observations."""

import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import Scaled, dict_space, features, float_leaf, is_grid, width
from graphher_cli.spaces.graphs import Rows, is_feature, row_shape
from graphher_cli.spaces.keys import GOAL_KEYS, OBSERVATION


class ObservationPiece(Piece):
    """A piece that works on the given keys, or by default on every leaf that suits it."""

    places = ("input", "env")
    takes_pictures = False  # whether those leaves include a CNN's pictures

    def __init__(self, keys: list[str] | None = None) -> None:
        super().__init__()
        self.keys = keys
        self.leaves: dict[str, spaces.Space] = {}

    def suits(self, key: str, leaf: spaces.Space) -> bool:
        """Whether the piece takes this leaf when no `keys` are given."""
        return is_feature(key, leaf)

    def _spares(self, leaf: spaces.Space) -> bool:
        return self.for_cnn and not self.takes_pictures and is_grid(leaf)

    def choose(self, space: spaces.Dict) -> None:
        """Sets `leaves` to the leaves of `space` that the piece works on."""
        self.require(space, self.keys or ())
        keys = [key for key, leaf in space.items() if self.suits(key, leaf) and not self._spares(leaf)]
        self.leaves = {key: space[key] for key in (keys if self.keys is None else self.keys)}


class Clip(ObservationPiece):
    """Limits values to a range."""

    keeps_columns = True

    def __init__(self, low: float = -5.0, high: float = 5.0, keys: list[str] | None = None) -> None:
        super().__init__(keys)
        if low >= high:
            raise UsageError(f"clip needs low < high, not {low} and {high}.")
        self.low, self.high = low, high

    def suits(self, key: str, leaf: spaces.Space) -> bool:
        """Accepts Box features."""
        return isinstance(leaf, spaces.Box) and is_feature(key, leaf)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Gives the clipped leaves their new bounds."""
        self.choose(space)
        floats = {key: float_leaf(leaf, row_shape(leaf)) for key, leaf in self.leaves.items()}
        clipped = {key: type(leaf)(self.low, self.high, leaf.shape) for key, leaf in floats.items()}
        return dict_space(space.spaces | clipped)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Clips the chosen leaves."""
        return batch | {key: batch[key].float().clamp(self.low, self.high) for key in self.leaves}


class OneHot(ObservationPiece):
    """Turns Discrete and MultiDiscrete leaves into one-hot floats."""

    def suits(self, key: str, leaf: spaces.Space) -> bool:
        """Accepts Discrete and MultiDiscrete leaves."""
        return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Replaces the chosen leaves with vectors."""
        self.choose(space)
        encoded = {key: float_leaf(leaf, (width(leaf),)) for key, leaf in self.leaves.items()}
        return dict_space(space.spaces | encoded)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Encodes the chosen leaves."""
        return batch | {key: features(leaf, batch[key]) for key, leaf in self.leaves.items()}


class Flatten(ObservationPiece):
    """Joins leaves, however they were nested, into one vector. Goals and graphs stay apart by default."""

    def __init__(self, keys: list[str] | None = None, into: str = OBSERVATION) -> None:
        super().__init__(keys)
        self.into = into

    def suits(self, key: str, leaf: spaces.Space) -> bool:
        """Accepts every feature but goals and the rows of graphs."""
        return is_feature(key, leaf) and key not in GOAL_KEYS and not isinstance(leaf, Rows)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Replaces the chosen leaves with one vector, under the key `into`."""
        self.choose(space)
        if not self.leaves:
            raise UsageError(f"Piece '{self.name}' finds nothing to flatten. Name its keys, or remove it.")
        joined = float_leaf(next(iter(self.leaves.values())), (sum(map(width, self.leaves.values())),))
        others = {key: leaf for key, leaf in space.items() if key not in self.leaves}
        return self.add_leaves(others, {self.into: joined})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Joins the chosen leaves, with discrete values one-hot."""
        joined = torch.cat([features(leaf, batch[key]) for key, leaf in self.leaves.items()], dim=1)
        return {key: value for key, value in batch.items() if key not in self.leaves} | {self.into: joined}


class Select(ObservationPiece):
    """Keeps `keys` (all by default) except those in `drop`. For a key in `indices`, it keeps only those values."""

    takes_pictures = True

    def __init__(
        self,
        keys: list[str] | None = None,
        drop: list[str] | None = None,
        indices: dict[str, list[int]] | None = None,
    ) -> None:
        super().__init__(keys)
        self.drop, self.indices = drop or [], indices or {}
        self._dropped: set[str] = set()

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Removes the features that were not chosen. A graph's links and counts stay."""
        self.choose(space)
        self.require(space, [*self.drop, *self.indices])
        unchosen = {key for key, leaf in space.items() if is_feature(key, leaf) and key not in self.leaves}
        self._dropped = {key for key in unchosen if not isinstance(space[key], Scaled)} | set(self.drop)
        leaves = {key: leaf for key, leaf in space.items() if key not in self._dropped}
        self.require(dict_space(leaves), self.indices)
        for key, indices in self.indices.items():
            self.require_indices(key, indices, width(space[key]))
            leaves[key] = float_leaf(space[key], (len(indices),))
        return dict_space(leaves)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Drops keys and picks values."""
        output = {key: value for key, value in batch.items() if key not in self._dropped}
        for key, indices in self.indices.items():
            output[key] = features(self.leaves[key], batch[key])[:, indices]
        return output


class Recentre(Piece):
    """Subtracts from each key in `origin` its origin: one number, or a list with one for each value.

    The subtraction is done in float64, before anything is rounded to float32 or stored.
    """

    places = ("env",)

    def __init__(self, origin: dict[str, float | list[float]]) -> None:
        super().__init__()
        self.origin = origin

    def check_follows(self, earlier: Piece) -> None:
        """Refuses to follow any other kind of piece, which may already have rounded the values."""
        if not isinstance(earlier, Recentre):
            raise UsageError(f"Piece '{self.name}' needs the env's own values. Give it `before: {earlier.name}`.")

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks the origins, and makes their leaves unbounded floats."""
        self.require(space, self.origin)
        self._origins = {}
        for key, origin in self.origin.items():
            leaf = space[key]
            if not isinstance(leaf, spaces.Box) or key in GOAL_KEYS:
                raise UsageError(
                    f"Piece '{self.name}' cannot move '{key}': it takes Box leaves, and no goals, since "
                    "compute_reward needs those as the env gave them. Subtract the origin in the env."
                )
            values = origin if isinstance(origin, list) else [origin] * width(leaf)
            if len(values) != width(leaf):
                raise UsageError(f"Piece '{self.name}' needs one number for '{key}', or a list of {width(leaf)}.")
            self._origins[key] = torch.tensor(values, dtype=torch.float64).reshape(row_shape(leaf))
        return dict_space(space.spaces | {key: float_leaf(space[key], row_shape(space[key])) for key in self.origin})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Subtracts the origins."""
        return batch | {key: (batch[key].double() - origin).float() for key, origin in self._origins.items()}
