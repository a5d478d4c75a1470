"""An ordered list of named pieces."""

from __future__ import annotations

import copy
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, overload

import gymnasium
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError, suggest
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.runs.migrations import stamped, upgrade
from graphher_cli.spaces.features import as_dict_space, dict_space
from graphher_cli.spaces.graphs import row_shape

Key = int | str | type[Piece]


class Pipeline(Piece):
    """Runs pieces in order. It is itself a piece, so pipelines nest.

    Give it a list of pieces, named after their classes, or a mapping from names to pieces.
    """

    def __init__(self, pieces: Iterable[Piece] | Mapping[str, Piece] = (), space: spaces.Space | None = None) -> None:
        super().__init__()
        self.arguments = {}
        self.timed = False
        self.timings: dict[str, float] = {}  # seconds in each piece while `timed`
        self._pieces: list[Piece] = []
        self._spaces: list[spaces.Dict] = []  # the input's, then each piece's output's
        self._verified = False  # whether a batch has been checked against these spaces
        self._owners: list[Pipeline] = []  # the pipeline around this one; a list hides it from torch's child modules
        named = pieces.items() if isinstance(pieces, Mapping) else ((None, piece) for piece in pieces)
        for name, piece in named:
            self.append(piece, name)
        if space is not None:
            self.output_space(as_dict_space(space))

    def append(self, piece: Piece, name: str | None = None) -> None:
        """Adds a piece at the end. Its name defaults to its class's, in snake case."""
        self._insert(len(self), piece, name)

    def prepend(self, piece: Piece, name: str | None = None) -> None:
        """Adds a piece at the start."""
        self._insert(0, piece, name)

    def insert_before(self, key: Key, piece: Piece, name: str | None = None) -> None:
        """Adds a piece before the one that `key` finds."""
        self._insert(self.index(key), piece, name)

    def insert_after(self, key: Key, piece: Piece, name: str | None = None) -> None:
        """Adds a piece after the one that `key` finds."""
        self._insert(self.index(key) + 1, piece, name)

    def remove(self, key: Key) -> Piece:
        """Removes and returns the piece that `key` finds."""
        removed = self[key]
        self._replace([piece for piece in self if piece is not removed])
        if isinstance(removed, Pipeline):
            removed._owners.clear()
        return removed

    def _insert(self, position: int, piece: Piece, name: str | None) -> None:
        if not isinstance(piece, Piece):
            raise UsageError(f"A pipeline takes instances of Piece, not {piece!r}.")
        name = name or piece.name or re.sub(r"(?<!^)(?=[A-Z])", "_", type(piece).__name__).lower()
        if name in self.names or "." in name:
            raise UsageError(f"The piece name '{name}' is taken or has a dot. Give the piece another name.")
        piece.name = name
        self._replace([*self._pieces[:position], piece, *self._pieces[position:]])
        if isinstance(piece, Pipeline):
            piece._owners[:] = [self]

    def _replace(self, pieces: list[Piece]) -> None:
        """Sets the pieces and recomputes every space, from the outermost pipeline down. A failed edit is undone."""
        before = self._pieces
        root = self
        while root._owners:
            root = root._owners[0]
        state = root.get_state() if root._spaces else {}
        self._pieces = pieces
        try:
            if root._spaces:
                root.output_space(root._spaces[0])
        except Exception:
            self._pieces = before
            root.output_space(root._spaces[0])
            root.set_state(state)
            raise
        self._modules.clear()
        self._modules.update({piece.name: piece for piece in pieces})

    @property
    def names(self) -> list[str]:
        """The pieces' names, in order."""
        return [piece.name for piece in self]

    def index(self, key: Key) -> int:
        """The position of a piece, by index, name or class. A class finds its first instance."""
        if isinstance(key, int):
            return range(len(self))[key]
        for position, piece in enumerate(self):
            if piece.name == key if isinstance(key, str) else isinstance(piece, key):
                return position
        name = key if isinstance(key, str) else key.__name__
        raise UsageError(f"The pipeline has no piece '{name}'. {suggest(name, self.names)}")

    @overload
    def __getitem__(self, key: Key) -> Piece: ...
    @overload
    def __getitem__(self, key: slice) -> list[Piece]: ...
    def __getitem__(self, key: Key | slice) -> Piece | list[Piece]:
        return self._pieces[key] if isinstance(key, slice) else self._pieces[self.index(key)]

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def leaves(self) -> Iterator[Piece]:
        """Yields every piece in order, with nested pipelines opened up."""
        for piece in self:
            yield from piece.leaves() if isinstance(piece, Pipeline) else [piece]

    @property
    def space(self) -> spaces.Dict:
        """The space of the pipeline's output."""
        if not self._spaces:
            raise UsageError("The pipeline has no input space yet. Pass space= or call output_space first.")
        return self._spaces[-1]

    def prepare_for_cnn(self) -> None:
        """Tells each piece that a CNN will read the result."""
        for piece in self.leaves():
            piece.for_cnn = True

    def bind(self, env: gymnasium.Env) -> None:
        """Lets each piece read its constants from the env."""
        for piece in self:
            piece.bind(env)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Checks the order of the pieces, and prepares each for the output of the one before."""
        for earlier, later in combinations(self.leaves(), 2):
            later.check_follows(earlier)
        derived = [dict_space(space.spaces)]
        for piece in self:
            piece.scope = f"{self.scope}{self.name}/" if self._owners else ""
            output = piece.output_space(derived[-1])
            if not isinstance(output, spaces.Dict):
                raise UsageError(f"Piece '{piece.name}': output_space must return a Dict, not {output!r}.")
            derived.append(dict_space(output.spaces))
        self._spaces = derived
        self._verified = False
        return self.space

    def input_space(self, space: spaces.Dict) -> spaces.Dict:
        """Fits action pieces backwards from `space`, and returns the space that the first one takes."""
        for piece in reversed(self._pieces):
            space = piece.input_space(space)
        return space

    def forward(self, batch: Tensors, call: Call | None = None) -> Tensors:
        """Runs the pieces in order. The first batch is also checked against each piece's `output_space`."""
        call = call or Call()
        for position, piece in enumerate(self._pieces):
            start = time.perf_counter() if self.timed else 0.0
            try:
                batch = piece.forward(batch, call)
            except KeyError as error:
                raise UsageError(
                    f"Piece '{piece.name}' asked for the key {error}, and its input has {', '.join(batch)}. "
                    "Check the key, and which pipeline the piece is in."
                ) from error
            if self.timed:
                self.timings[piece.name] = self.timings.get(piece.name, 0.0) + time.perf_counter() - start
            if not isinstance(batch, dict):
                raise UsageError(f"Piece '{piece.name}' returned {type(batch).__name__}. Return a dict of tensors.")
            if not self._verified and self._spaces:
                _verify(piece, batch, self._spaces[position + 1])
        self._verified = True
        return batch

    def inverse(self, batch: Tensors) -> Tensors:
        """Undoes the action pieces, last piece first."""
        for piece in reversed(self._pieces):
            batch = batch | piece.inverse(batch)
        return batch

    def action_to_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Passes a stored action through every piece's change of frame."""
        for piece in self._pieces:
            action = piece.action_to_network(action, call)
        return action

    def action_from_network(self, action: torch.Tensor, call: Call) -> torch.Tensor:
        """Undoes `action_to_network`, last piece first."""
        for piece in reversed(self._pieces):
            action = piece.action_from_network(action, call)
        return action

    def _chosen(self, names: Collection[Key] | None) -> list[Piece]:
        return list(self) if names is None else [self[name] for name in names]

    def get_state(self, names: Collection[Key] | None = None) -> dict[str, Any]:
        """Returns the states of the chosen pieces (all by default), by name."""
        return {piece.name: piece.get_state() for piece in self._chosen(names)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the pieces that `state` names."""
        for name, piece_state in state.items():
            self[name].set_state(piece_state)

    def reset_state(self, names: Collection[Key] | None = None) -> None:
        """Makes the chosen pieces (all by default) forget what they have learnt."""
        for piece in self._chosen(names):
            piece.reset_state()

    def merge_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Merges several workers' states, piece by piece."""
        for name in dict.fromkeys(name for state in states for name in state):
            self[name].merge_states([state[name] for state in states if name in state])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds a built-in piece as its class, arguments and state, so that its insides may change."""
        pieces = {
            piece.name: (type(piece), piece.arguments, piece.get_state()) if is_built_in(piece) else piece
            for piece in self
        }
        ends = (self._spaces[0], self._spaces[-1]) if self._spaces else None
        for_cnn = any(piece.for_cnn for piece in self.leaves())
        return stamped({"name": self.name, "pieces": pieces, "spaces": ends, "for_cnn": for_cnn})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade("pipeline", state)
        Pipeline.__init__(self)
        self.name, learnt = state["name"], {}
        for name, piece in state["pieces"].items():
            if isinstance(piece, tuple):
                piece_class, arguments, learnt[name] = piece
                piece = piece_class.from_arguments(arguments, name)
            self.append(piece, name)
        if state["for_cnn"]:
            self.prepare_for_cnn()
        if state["spaces"]:
            self.input_space(state["spaces"][1])
            self.output_space(state["spaces"][0])
            self.set_state(learnt)

    def __deepcopy__(self, memo: dict[int, Any]) -> Pipeline:
        """Unlike a pickle, a copy keeps every attribute, and its tensors stay on their device."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        lines = [f"{piece.name}: {piece!r}".replace("\n", "\n  ") for piece in self]
        return "Pipeline(" + "".join(f"\n  {line}" for line in lines) + ("\n)" if lines else ")")


def is_built_in(piece: Piece) -> bool:
    """Whether a piece is one of graphher's own, and no pipeline."""
    return type(piece).__module__.startswith(f"{__package__}.") and not isinstance(piece, Pipeline)


def _verify(piece: Piece, batch: Tensors, space: spaces.Dict) -> None:
    """Raises a `UsageError` that names `piece` if its output does not match the space that it promised."""
    for key, leaf in space.items():
        value = batch.get(key)
        if not isinstance(value, torch.Tensor):
            found = "nothing" if value is None else f"a {type(value).__name__}"
        elif tuple(value.shape[1:]) != row_shape(leaf):
            found = f"rows of shape {tuple(value.shape[1:])}"
        else:
            continue
        raise UsageError(
            f"Piece '{piece.name}' returned {found} for '{key}', where its output_space promises a tensor "
            f"with rows of shape {row_shape(leaf)}. Make forward and output_space agree."
        )
