"""The unit that pipelines are made of."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import gymnasium
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError, suggest
from graphher_cli.importing import checked_arguments, constructor_arguments
from graphher_cli.spaces.features import dict_space
from graphher_cli.spaces.keys import report_clashes

Tensors = dict[str, torch.Tensor]
PLACES = ("env", "input", "learner", "action")


@dataclass
class Call:
    """What the pieces of one call of a pipeline know and share."""

    exploring: bool = False  # false while the policy is evaluated, loaded or exported
    learning: bool = False  # true on batches that running statistics should take in
    episode_start: torch.Tensor | None = None  # (batch,) bools; None starts every row afresh
    history: dict[str, torch.Tensor] = field(default_factory=dict)  # the caller keeps it between steps
    shared: dict[str, Any] = field(default_factory=dict)  # for later pieces of this call
    info: dict[str, torch.Tensor] = field(default_factory=dict)  # (batch,) values that env pieces add to a step's info
    observed: Mapping[str, Any] = field(default_factory=dict)  # for action pieces: the env's own encoded observation


class Piece(torch.nn.Module):
    """One named transform of a batch: a one-level dict of tensors whose first axis is the rows.

    Override `forward`, and `output_space` if keys or shapes change. Return a new dict and leave the
    given tensors as they are. Constructor arguments must be JSON values: they are saved with the model.
    """

    places: ClassVar[tuple[str, ...]] = PLACES  # the pipelines that it may run in
    has_history: ClassVar[bool] = False  # whether it uses `call.history`, which only the env pipeline keeps
    turns_actions: ClassVar[bool] = False  # whether it overrides `action_to_network` and `action_from_network`
    keeps_columns: ClassVar[bool] = False  # whether every input column stays in its place, so that scene=auto may apply
    for_cnn = False  # set before `output_space` if the policy is a CNN, whose pictures should stay as they are
    name: str = ""
    scope: str = ""  # the names of the nested pipelines around it, which keep its slots in a `Call` apart
    arguments: dict[str, Any]  # the constructor's, from which a saved piece is rebuilt

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Notes the constructor's arguments, so that no subclass has to pass them on."""
        piece = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        piece.__dict__["arguments"] = {**dict(zip(names, args, strict=False)), **kwargs}
        return piece

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], where: str) -> Self:
        """A piece of plain arguments, which the constructor's annotations check. Errors name the config key `where`."""
        piece = cls(**checked_arguments(constructor_arguments(cls), arguments, where))
        piece.arguments.update(arguments)  # These are saved as JSON, so they must not be the converted values.
        return piece

    def bind(self, env: gymnasium.Env) -> None:
        """Reads constants from the env, once, before training. Put them in `self.arguments` to save them."""

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Prepares for batches of `space`, and describes what `forward` returns for them."""
        return space

    def check_follows(self, earlier: Piece) -> None:
        """Raises a `UsageError` if this piece cannot work anywhere after `earlier`."""

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Returns the space that an action piece must be given for its output to lie in `space`."""
        return space

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Transforms a batch."""
        return batch

    def inverse(self, batch: Tensors) -> Tensors:
        """Returns actions that an action piece's `forward` turns into these. Only demonstrations need it."""
        return batch

    def action_to_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Turns a stored action into the networks' frame of reference, if this input piece changes that frame."""
        return action

    def action_from_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Undoes `action_to_network`. Both get actions in [-1, 1], and the `call` that `forward` has just had."""
        return action

    def get_state(self) -> dict[str, Any]:
        """Returns a copy of what the piece has learnt from data, which by default is its torch buffers."""
        return {key: value.to("cpu", copy=True) for key, value in self.state_dict().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores a state from `get_state`."""
        self.load_state_dict(state)

    def reset_state(self) -> None:
        """Forgets whatever was learnt from data."""

    def merge_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Takes the state that one piece would have after seeing all these workers' data."""
        self.set_state(states[0])

    def add_leaves(
        self, space: spaces.Dict | dict[str, spaces.Space], leaves: Mapping[str, spaces.Space]
    ) -> spaces.Dict:
        """Returns `space` with new leaves, and reports any whose key is taken."""
        fix = "Rename that key or the piece's output, drop the key with a `select` piece, or remove the piece."
        report_clashes(space.keys(), leaves, f"Piece '{self.name}'", fix)
        return dict_space({**space, **leaves})

    def require(self, space: spaces.Dict, keys: Iterable[str]) -> None:
        """Raises a `UsageError` unless `space` has all of `keys`."""
        for key in keys:
            if key not in space.spaces:
                raise UsageError(
                    f"Piece '{self.name}' needs the key '{key}', which its input lacks. {suggest(key, space.spaces)}"
                )

    def require_indices(self, key: str, indices: Iterable[int], size: int) -> None:
        """Raises a `UsageError` unless all `indices` lie within the `size` values of `key`."""
        for index in indices:
            if not -size <= index < size:
                raise UsageError(
                    f"Piece '{self.name}' names index {index} of '{key}', which has {size} values. Use 0 to {size - 1}."
                )

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{type(self).__name__}({shown if len(shown) <= 80 else shown[:79] + '…'})"
