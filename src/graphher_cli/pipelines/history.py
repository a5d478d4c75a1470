"""Pieces that remember earlier steps. The memory lives in `call.history`, a row per env."""

from typing import Annotated, Any

import gymnasium
import torch
from gymnasium import spaces
from pydantic import Field, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.geometry import DerivedFeatures
from graphher_cli.pipelines.observations import ObservationPiece
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import dict_space, features, float_leaf, is_grid, width
from graphher_cli.spaces.graphs import Rows, is_feature, require_modest_leaf
from graphher_cli.spaces.keys import COUNTS, GOAL_KEYS, OBSERVATION, TIME_LEFT


def recall(call: Call, slot: str, fresh: torch.Tensor) -> torch.Tensor:
    """Returns what the history holds under `slot`, with `fresh` in the rows whose episode starts now."""
    if slot not in call.history or call.episode_start is None:
        return fresh
    starts = call.episode_start.reshape(-1, *[1] * (fresh.dim() - 1))
    return torch.where(starts, fresh, call.history[slot])


class FrameStack(ObservationPiece):
    """Stacks the last `frames` values, oldest first. An episode starts with copies of its first."""

    has_history = True
    takes_pictures = True

    def __init__(self, frames: Annotated[int, Field(gt=0, le=1_000)] = 4, keys: list[str] | None = None) -> None:
        super().__init__(keys)
        self.frames = frames

    def suits(self, key: str, leaf: spaces.Space) -> bool:
        """Accepts every feature but goals, which are relabelled, and the rows of graphs, whose number changes."""
        return is_feature(key, leaf) and key not in GOAL_KEYS and not isinstance(leaf, Rows)

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Gives each stacked leaf the shape (frames, width). A CNN's pictures keep their own axes and type."""
        self.choose(space)
        for key, leaf in self.leaves.items():
            if not self.suits(key, leaf):
                raise UsageError(f"Piece '{self.name}' cannot stack goals or graphs. Drop '{key}' from keys.")
            require_modest_leaf((self.frames, width(leaf)), f"Lower the frames of piece '{self.name}'.")
        stacked = {key: float_leaf(leaf, (self.frames, width(leaf))) for key, leaf in self.leaves.items()}
        self._pictures = frozenset(key for key, leaf in self.leaves.items() if self.for_cnn and is_grid(leaf))
        for key in self._pictures:
            box: Any = space[key]
            if len(box.shape) == 4:
                raise UsageError(f"Piece '{self.name}' is given '{key}', which is a stack already. Drop it from keys.")
            stacked[key] = spaces.Box(box.low.min(), box.high.max(), (self.frames, *box.shape), box.dtype)
        return dict_space(space.spaces | stacked)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Drops the oldest frame and appends the new one."""
        output = dict(batch)
        for key, leaf in self.leaves.items():
            slot = f"{self.scope}{self.name}/{key}"
            frame = (batch[key] if key in self._pictures else features(leaf, batch[key]))[:, None]
            earlier = recall(call, slot, frame.expand(-1, self.frames, *frame.shape[2:]))
            output[key] = call.history[slot] = torch.cat([earlier[:, 1:], frame], dim=1)
        return output


class TimeFeature(Piece):
    """Adds `time_left`, which falls from 1 to 0 over `max_steps` (by default the env's time limit)."""

    has_history = True

    def __init__(self, max_steps: PositiveInt | None = None) -> None:
        super().__init__()
        self.max_steps = max_steps

    def bind(self, env: gymnasium.Env) -> None:
        """Takes the env's time limit, unless `max_steps` was given."""
        if self.max_steps is None and env.spec is not None:
            self.max_steps = self.arguments["max_steps"] = env.spec.max_episode_steps

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds `time_left`."""
        if self.max_steps is None:
            raise UsageError(f"The env has no time limit. Set pipeline.env.{self.name}.max_steps.")
        # This key has one row for each observation, and so gives the size of a batch.
        self._row_key = COUNTS if COUNTS in space.spaces else next(iter(space))
        return self.add_leaves(space, {TIME_LEFT: spaces.Box(0, 1, (1,))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the share of the episode that is left, and counts the step."""
        assert self.max_steps is not None
        steps = recall(call, self.scope + self.name, torch.zeros(batch[self._row_key].shape[0], 1))
        call.history[self.scope + self.name] = steps + 1
        return batch | {TIME_LEFT: (1 - steps / self.max_steps).clamp(min=0)}


class Change(DerivedFeatures):
    """How much the values have changed since the last decision, which stands in for a velocity. It starts at zero."""

    has_history = True

    def __init__(self, key: str = OBSERVATION, indices: list[int] | None = None) -> None:
        super().__init__(key, indices)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the change, and remembers the values."""
        values = self.values(batch)
        earlier, call.history[self.scope + self.name] = recall(call, self.scope + self.name, values), values
        return batch | {self.name: values - earlier}
