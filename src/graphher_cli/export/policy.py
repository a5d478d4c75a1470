"""An agent as one torch module, from the arrays of the env's own observation to the env's own action."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.agent.agent import Agent
from graphher_cli.pipelines import Call
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.spaces.codec import Path, graph_parts, key_of, stacked_rows, walk
from graphher_cli.spaces.features import features, is_image
from graphher_cli.spaces.graphs import Batch, NodeRows, has_graph
from graphher_cli.spaces.keys import ACTION, COUNTS, EDGES, GOAL_KEYS, LINKS, MASK, NODES
from graphher_cli.spaces.values import members

BATCH, N_NODES, N_EDGES, MASK_SIZE = "batch", "nodes", "edges", "mask"
EPISODE_START, HISTORY, NEXT_HISTORY = "episode_start", "history.", "next_history."
LINK = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)


class Input(NamedTuple):
    """An input of the ONNX file: one array of the env's observation."""

    name: str
    key: str  # its key in the encoded observation, where several inputs may be joined
    path: Path  # the keys and indices that lead to it in the env's observation
    space: spaces.Space  # the space of one row
    axis: str | None  # the name of its first axis; None if it has only the axes of `space`
    keeps_float64: bool = False  # whether the env pipeline needs its full resolution
    holds_pixels: bool = False  # whether it is an image that a CNN reads

    @property
    def dtype(self) -> type:
        """Floats are float32 unless the env pipeline needs float64, pixels are uint8, and all else is int64."""
        if self.holds_pixels:
            return np.uint8
        if self.keeps_float64:
            return np.float64
        return np.float32 if np.issubdtype(self.space.dtype, np.floating) else np.int64


def _arrays(key: str, path: Path, space: spaces.Space, axis: str | None, inner: Path = ()) -> Iterator[Input]:
    """The arrays within `space`, in the order in which the codec joins them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, child in members(space):
            yield from _arrays(key, path, child, axis, (*inner, name))
    else:
        yield Input(".".join(map(str, (key, *inner))), key, (*path, *inner), space, axis)


class OnnxPolicy(torch.nn.Module):
    """`predict(deterministic=True)`, with `ObservationCodec.encode` and `EnvInterface.to_env` redone in torch.

    Flat observations have a batch axis. A graph observation comes alone, so that no shape depends on a value.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.interface, self.policy = agent.interface, agent.policy
        self.env_pipeline, self.action_pipeline = self.interface.env_pipeline, self.interface.action_pipeline
        self.batched = not has_graph(self.interface.codec.space)
        # If a piece builds a graph from a flat observation, the batch axis stays but its size must be 1.
        self.free_batch = self.batched and not has_graph(self.policy.input_space)
        self._joined = {NODES, EDGES}  # keys whose inputs become one row of floats
        wide = self.interface.float64_keys
        images = self.policy.reads_images
        self.inputs = [
            entry._replace(keeps_float64=entry.key in wide, holds_pixels=images and is_image(entry.space))
            for entry in self._inputs()
        ]
        self.has_history = any(piece.has_history for piece in self.env_pipeline.leaves())

    def instructions(self) -> list[str]:
        """What a caller must do that the file cannot."""
        repeat = self.interface.action_repeat
        holds = f"Run the file at an episode's first step and then once in {repeat} steps, and hold its action between."
        remembers = (
            f"Give each input {HISTORY}NAME the output {NEXT_HISTORY}NAME of the run before. At an episode's first "
            f"step, set {EPISODE_START} to 1 and the history to zeros, and otherwise {EPISODE_START} to 0."
        )
        return [holds] * (repeat > 1) + [remembers] * self.has_history

    def consistent(self, observation: Any) -> Any:
        """A made-up observation as the file can take it."""
        return observation

    @torch.no_grad()
    def first_history(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The further inputs that go with `feed` at an episode's start, if the env pipeline has a history."""
        if not self.has_history:
            return {}
        starts = np.ones(len(next(iter(feed.values()))), np.int64)
        call = Call(episode_start=torch.from_numpy(starts) != 0, history={})
        self.env_pipeline.forward(self.encode({name: torch.from_numpy(array) for name, array in feed.items()}), call)
        return {EPISODE_START: starts} | {HISTORY + slot: np.zeros_like(v.numpy()) for slot, v in call.history.items()}

    def _inputs(self) -> Iterator[Input]:
        codec = self.interface.codec
        for path, leaf in walk(codec.source):
            key = key_of(path)
            if isinstance(leaf, spaces.Graph):
                yield from _arrays(NODES, (*path, 0), leaf.node_space, N_NODES)
                if leaf.edge_space is not None:
                    yield from _arrays(EDGES, (*path, 1), leaf.edge_space, N_EDGES)
                yield Input(LINKS, LINKS, (*path, 2), LINK, N_EDGES)
            elif key == MASK and isinstance(codec.space[key], NodeRows):
                axis = N_NODES if isinstance(leaf, spaces.Sequence) else MASK_SIZE
                yield Input(key, key, path, spaces.Discrete(2), axis)
            elif isinstance(leaf, spaces.Sequence):
                if key not in GOAL_KEYS:
                    self._joined.add(key)
                yield from _arrays(key, path, leaf.feature_space, N_NODES)
            else:
                if isinstance(leaf, spaces.Dict | spaces.Tuple):
                    self._joined.add(key)
                yield from _arrays(key, path, leaf, BATCH if self.batched else None)

    def feed(self, observation: Any) -> dict[str, np.ndarray]:
        """One of the env's observations as the file's inputs."""
        if isinstance(observation, np.ndarray | np.void) and observation.dtype.names:
            observation = self.interface.env_observation_space.to_dict(observation)  # type: ignore[attr-defined]
        leaves = dict(walk(self.interface.codec.source))
        arrays: dict[str, np.ndarray] = {}
        for entry in self.inputs:
            value: Any = observation
            for depth, step in enumerate(entry.path):
                if isinstance(leaf := leaves.get(entry.path[:depth]), spaces.Sequence):
                    value = stacked_rows(leaf, value)
                elif isinstance(leaf, spaces.Graph):
                    value = graph_parts(value, leaf)
                value = None if value is None else value[step]  # It is None in a graph with no edges.
            if entry.key == MASK and entry.axis in (N_NODES, MASK_SIZE):
                value = np.ravel(value) != 0
            array: np.ndarray = np.asarray([] if value is None else value, entry.dtype)
            rows = [] if entry.axis is None else [1 if entry.axis == BATCH else len(array)]
            arrays[entry.name] = array.reshape([*rows, *(entry.space.shape or ())])
        return arrays

    def encode(self, values: Tensors) -> Tensors:
        """The file's inputs as the packed batch that the env pipeline takes."""
        parts: dict[str, list[torch.Tensor]] = {}
        for name, key, _, space, axis, *_ in self.inputs:
            rows = values[name][None] if axis is None else values[name]
            parts.setdefault(key, []).append(features(space, rows) if key in self._joined else rows)
        batch = {key: torch.cat(rows, dim=1) if len(rows) > 1 else rows[0] for key, rows in parts.items()}
        if self.batched:
            return batch
        if any(entry.axis == MASK_SIZE for entry in self.inputs):  # Such a mask may be longer than the graph.
            batch[MASK] = batch[MASK].index_select(0, torch.arange(batch[NODES].shape[0]))
        if self.interface.codec.node_mask:  # As in the codec, a graph without nodes gets one of zeros.
            count = torch.full((), batch[NODES].shape[0])
            kept = (torch.arange(batch[NODES].shape[0] + 1) < count.clamp(min=1)).nonzero()[:, 0]
            torch._check(kept.shape[0] > 0)
            for key in self.interface.codec.node_keys:
                batch[key] = torch.cat([batch[key], batch[key].new_zeros(1, *batch[key].shape[1:])]).index_select(
                    0, kept
                )
        sizes = [torch.full((1, 1), batch[key].shape[0], dtype=torch.int64) for key in (NODES, LINKS)]
        batch[COUNTS] = torch.cat(sizes, dim=1)
        return batch

    def decode(self, action: torch.Tensor) -> torch.Tensor:
        """The action pipeline's output in the shape and type of the env's action space."""
        space: Any = self.interface.env_action_space
        if self.interface.action == "per_node" and not self.batched:
            space = space.feature_space if isinstance(space, spaces.Sequence) else space
        elif self.interface.action == "per_node" or not self.batched:
            action = action.reshape(1, *space.shape)
        action = action.reshape(action.shape[0], *space.shape)
        if isinstance(space, spaces.Box) and space.dtype != np.float32:  # This is `casting.env_action` in torch.
            low, high = (torch.tensor(bound.tolist(), dtype=torch.float32) for bound in (space.low, space.high))
            action = torch.clamp(action if space.dtype.kind == "f" else action.round(), low, high)
        if not np.issubdtype(space.dtype, np.floating):
            action = action.long() + torch.tensor(np.asarray(getattr(space, "start", 0)).tolist())
        return action if self.batched or self.interface.action == "per_node" else action[0]

    def forward(self, values: Tensors) -> list[torch.Tensor]:
        """The deterministic action for the file's inputs, and then the next history."""
        history = {name.removeprefix(HISTORY): v for name, v in values.items() if self.is_history(name)}
        call = Call(episode_start=values[EPISODE_START] != 0, history=dict(history)) if self.has_history else Call()
        observed = self.encode(values)
        action = self.policy.act(Batch(self.env_pipeline.forward(observed, call)))
        action = self.decode(self.action_pipeline.forward({ACTION: action}, Call(observed=observed))[ACTION])
        return [action, *(call.history[slot] for slot in history)]

    def is_history(self, name: str) -> bool:
        """Whether an input is a part of the history, and not of the observation."""
        return name.startswith(HISTORY) and all(name != entry.name for entry in self.inputs)
