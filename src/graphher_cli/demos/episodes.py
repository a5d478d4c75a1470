"""A dataset's episodes as a run would have seen them: behind the env pipeline, and with the policy's actions."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.buffers.table import join
from graphher_cli.demos.dataset import RECORD_AGAIN, Dataset, Misfit, RawEpisode, naming, require_all
from graphher_cli.demos.layout import LENGTH, ROWS, Leaves, bounds, unpack
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.pipelines import Call
from graphher_cli.spaces.codec import Arrays, key_of, row_features, walk
from graphher_cli.spaces.graphs import NodeChoice, Rows, has_action_mask, has_graph, ranges, row_shape, to_tensor
from graphher_cli.spaces.keys import ACTION, COUNTS, MASK
from graphher_cli.spaces.values import LEAF_TYPES, read_value

GROUP_BYTES = 2**22  # Episodes pass the env pipeline together until their observations take this much.
ROUNDING = 1e-4  # This share of an action's range is put down to rounding.
ACTIONS = "'actions'"
Group = list[tuple[RawEpisode, Arrays]]  # Episodes, each with its encoded observations.


class Episode(NamedTuple):
    """An episode of T steps. Graphs are packed, so a leaf with a row for each node has all the steps' rows."""

    number: int
    observations: Arrays  # T + 1 of them
    encoded: Arrays  # the same before the env pipeline
    actions: np.ndarray  # (T, values) or (nodes, values), with continuous ones in [-1, 1]
    rewards: np.ndarray
    terminated: np.ndarray
    infos: dict[str, Any]  # a column for each key, with or without an entry for the reset
    piece_infos: Arrays  # the columns that env pieces add


class Packed:
    """A packed batch of observations, from which some can be taken."""

    def __init__(self, space: spaces.Dict, arrays: Arrays) -> None:
        self._space, self._arrays = space, arrays
        self._counts = arrays.get(COUNTS, np.zeros((0, 2), int))
        self._firsts = self._counts.cumsum(0) - self._counts

    def take(self, rows: np.ndarray) -> Arrays:
        """The observations at these indices."""
        return {key: self._arrays[key][self._rows(leaf, rows)] for key, leaf in self._space.items()}

    def _rows(self, leaf: spaces.Space, rows: np.ndarray) -> np.ndarray:
        if not isinstance(leaf, Rows):
            return rows
        return ranges(self._firsts[rows, leaf.column], self._counts[rows, leaf.column])


def given_action_space(interface: EnvInterface, declared: spaces.Space | None = None) -> spaces.Space:
    """The space of the actions that the env is given. An env with an action per node may declare just one row."""
    space = interface.env_action_space if declared is None else declared
    rows_implied = interface.action == "per_node" and has_graph(interface.codec.space)
    return spaces.Sequence(space, stack=True) if rows_implied and not isinstance(space, spaces.Sequence) else space


def read_episodes(dataset: Dataset, interface: EnvInterface, with_actions: bool = True) -> Iterator[Episode]:
    """The episodes of what `fit_dataset` gave. Raises `UsageError` at the first bad one, naming it and the key."""
    for group in _groups(_encoded(dataset, interface)):
        for (raw, encoded), (observations, added) in zip(group, _through_env_pipeline(group, interface), strict=True):
            with naming(dataset.source, raw.number):
                _require_finite(observations, interface.observation_space)
                actions = (
                    _policy_actions(interface, raw.actions, observations, encoded) if with_actions else np.empty(0)
                )
            yield Episode(raw.number, observations, encoded, actions, raw.rewards, raw.terminated, raw.infos, added)


def _encoded(dataset: Dataset, interface: EnvInterface) -> Iterator[tuple[RawEpisode, Arrays]]:
    codec = interface.codec
    # Where encoding leaves every array as it is, an episode is encoded at once and not step by step.
    leaves = list(walk(codec.source))
    plain = all(isinstance(leaf, LEAF_TYPES) and codec.space.spaces.get(key_of(path)) == leaf for path, leaf in leaves)
    for raw in dataset:
        with naming(dataset.source, raw.number):
            try:
                if plain:
                    arrays = {key_of(path): read_value(leaf, raw.observations[path]) for path, leaf in leaves}
                else:
                    arrays = interface.encode(unpack(codec.source, raw.observations, range(len(raw.rewards) + 1)))
            except ValueError as error:
                raise Misfit(f"an observation does not fit the env ({error}). {RECORD_AGAIN}") from None
        yield raw, arrays


def _groups(episodes: Iterable[tuple[RawEpisode, Arrays]]) -> Iterator[Group]:
    group, size = [], 0
    for raw, encoded in episodes:
        group.append((raw, encoded))
        size += sum(values.nbytes for values in encoded.values())
        if size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _through_env_pipeline(group: Group, interface: EnvInterface) -> list[tuple[Arrays, Arrays]]:
    """Each episode's observations behind the env pipeline, and the columns that its pieces add to the infos.

    Pieces with a history see the episodes step by step and side by side, as if each had an env of its own.
    """
    if not len(interface.env_pipeline):
        return [(encoded, {}) for _, encoded in group]
    count, sizes = len(group), np.array([len(raw.rewards) + 1 for raw, _ in group])
    firsts, given = sizes.cumsum() - sizes, join([encoded for _, encoded in group])
    history: dict[str, torch.Tensor] = {}
    source = Packed(interface.codec.space, given)

    def transformed(step: int) -> tuple[Arrays, Call]:
        call = Call(exploring=True, episode_start=torch.full((count,), step == 0), history=history)
        return interface.transform(source.take(firsts + np.minimum(step, sizes - 1)), call), call  # Ended ones wait.

    transformed(0)  # Some pieces keep a history only while exploring, so a trial step shows whether any does.
    if history:
        steps, calls = zip(*map(transformed, range(sizes.max())), strict=True)
        result, rows = join(list(steps)), [index + count * np.arange(size) for index, size in enumerate(sizes)]
    else:
        calls = (Call(exploring=True),)
        result, rows = interface.transform(given, calls[0]), np.split(np.arange(sizes.sum()), firsts[1:])
    infos = {key: torch.cat([call.info[key] for call in calls]).numpy() for key in calls[-1].info}
    observations = Packed(interface.observation_space, result)
    return [(observations.take(own), {key: column[own] for key, column in infos.items()}) for own in rows]


def _require_finite(observations: Arrays, space: spaces.Dict) -> None:
    for key, values in observations.items():
        if values.dtype.kind == "f":
            counts = observations[COUNTS][:, leaf.column] if isinstance(leaf := space[key], Rows) else None
            require_all(np.isfinite(values), values, f"the observation's '{key}'", "which is no finite number", counts)


def _policy_actions(interface: EnvInterface, stored: Leaves, observations: Arrays, encoded: Arrays) -> np.ndarray:
    """The actions that the policy would have chosen: a row for each step or node, with continuous ones in [-1, 1]."""
    space: Any = given_action_space(interface)
    counts = observations[COUNTS][:-1, 0] if interface.action == "per_node" else None
    if isinstance(space, spaces.Sequence):
        lengths, padded, space = stored[LENGTH,], stored[ROWS,], space.feature_space
        require_all(lengths == counts, lengths, f"'actions/{LENGTH}'", "which is not that step's number of nodes")
        given = padded[np.arange(padded.shape[1]) < lengths[:, None]]
    else:
        given = stored[()]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        given = given - space.start
    pipeline = interface.action_pipeline
    given = actions = given.reshape(-1, *row_shape(pipeline.space[ACTION]))
    _require_within(pipeline.space[ACTION], given, counts, "If the env clips them, set demos.clip_actions=true.")
    if len(pipeline):
        with torch.no_grad():
            call = Call(observed={key: values[:-1] for key, values in encoded.items()})
            undone = pipeline.inverse({**call.observed, ACTION: to_tensor(given)})[ACTION]
            actions, again = undone.numpy(), pipeline.forward({ACTION: undone}, call)[ACTION].numpy()
        problem = f"which the action pipeline ({' > '.join(pipeline.names)}) does not give back"
        restored = np.abs(again - given) <= _slack(pipeline.space[ACTION])
        require_all(restored, given, ACTIONS, problem, counts, "A piece of your own needs an `inverse` method.")
        _require_within(interface.action_space, actions, counts, "Widen pipeline.action, or record gentler actions.")
    if not isinstance(interface.action_space, spaces.Box):
        _require_allowed(interface, actions := actions.astype(np.int64), observations)
        return actions.reshape(len(actions), -1)
    low, high = row_bounds(interface.action_space)
    scaled = 2 * (actions - low) / np.where(high > low, high - low, 1) - 1
    return scaled.clip(-1, 1).astype(np.float32).reshape(len(actions), -1)


def row_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of one action, or of one node's."""
    low, high = bounds(space)
    return (low[0], high[0]) if isinstance(space, Rows) else (low, high)


def _slack(space: spaces.Space) -> np.ndarray:
    low, high = row_bounds(space)
    width = high.astype(float) - low
    return ROUNDING * np.where(np.isfinite(width), width, 1)


def _require_within(space: spaces.Space, actions: np.ndarray, counts: np.ndarray | None, fix: str) -> None:
    if isinstance(space, NodeChoice):  # Its size is only this run's padding.
        return
    (low, high), slack = row_bounds(space), _slack(space)
    if not (within := (actions >= low - slack) & (actions <= high + slack)).all():
        entry = tuple(np.argwhere(~within)[0][1:])
        problem = f"outside the range {low[entry]:g} to {high[entry]:g} that the policy can act in"
        require_all(within, actions, ACTIONS, problem, counts, fix)


def _require_allowed(interface: EnvInterface, actions: np.ndarray, observations: Arrays) -> None:
    """Refuses the choice of a node that is not there, and any choice that the mask rules out."""
    if isinstance(space := interface.action_space, NodeChoice):
        sizes = observations[COUNTS][:-1, 0]
        require_all(actions < sizes, actions, ACTIONS, "which is no node of that step's graph")
        if MASK not in observations:
            return
        allowed = observations[MASK].ravel()[sizes.cumsum() - sizes + actions] != 0
    elif has_action_mask(interface.observation_space):
        allowed = (row_features(space, actions) <= (observations[MASK][:-1] != 0)).all(1)
    else:
        return
    require_all(allowed, actions.reshape(len(actions), -1)[:, 0], ACTIONS, f"which that step's '{MASK}' rules out")
