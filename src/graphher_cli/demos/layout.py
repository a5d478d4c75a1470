"""How a dataset holds an episode's values: as one array for each leaf of a space, and for each key of `info`.

Minari has no `Sequence` or `Graph`. So a `Sequence` becomes a Dict of `length` and `rows`, whose rows are padded with
zeros to the dataset's longest. A `Graph` becomes a Dict of the sequences `nodes`, `edge_links` and, if edges have
features, `edges`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.spaces.codec import Path, graph_parts, stacked_rows
from graphher_cli.spaces.graphs import Rows
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.values import cast, members

LENGTH, ROWS = "length", "rows"
Leaves = dict[Path, np.ndarray]  # The stored arrays by their paths. Each has an entry for every step.


def _graph_sequences(graph: spaces.Graph) -> dict[str, spaces.Sequence]:
    """A graph's parts, in the order of `GraphInstance`."""
    link = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)
    parts = {"nodes": graph.node_space, "edges": graph.edge_space, "edge_links": link}
    return {name: spaces.Sequence(row, stack=True) for name, row in parts.items() if row is not None}


def _rebuilt(space: spaces.Space, children: Mapping[Any, Any]) -> Any:
    """The children as the dict or the tuple that `space` describes."""
    return tuple(children.values()) if isinstance(space, spaces.Tuple) else dict(children)


def plain_space(space: spaces.Space) -> spaces.Space:
    """The nested space that a `RecordSpace` stands for, or else the space itself."""
    return space.nested if isinstance(space, RecordSpace) else space


def key_name(root: str, path: Path) -> str:
    """A key as the dataset's file spells it, in quotes."""
    return "'" + "/".join([root, *map(str, path)]) + "'"


def leaf_spaces(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Everything in nested Dicts and Tuples that is neither, with its path."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, child in members(space):
            yield from leaf_spaces(child, (*path, name))
    else:
        yield path, space


def stored_space(space: spaces.Space, limits: Mapping[Path, int], path: Path = (), padded: bool = False) -> Any:
    """The space that a dataset declares for `space`. Its padded leaves are `Rows`, of `limits[path]` rows or of 1."""
    if isinstance(space, spaces.Graph):
        space = spaces.Dict(_graph_sequences(space))  # type: ignore[arg-type]
    if isinstance(space, spaces.Sequence):
        rows = stored_space(space.feature_space, limits, (*path, ROWS), padded=True)
        limit = next(leaf for _, leaf in leaf_spaces(rows)).shape[0]  # type: ignore[index]
        return spaces.Dict({LENGTH: spaces.Discrete(limit + 1), ROWS: rows})
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = {name: stored_space(child, limits, (*path, name), padded) for name, child in members(space)}
        return (spaces.Tuple if isinstance(space, spaces.Tuple) else spaces.Dict)(_rebuilt(space, children))
    if not padded:
        return space
    low, high = bounds(space)
    shape, dtype = (limits.get(path, 1), *low.shape), np.dtype(space.dtype)
    low, high = (np.broadcast_to(end, shape).astype(dtype) for end in (low.clip(max=0), high.clip(0)))
    return Rows(low, high, shape, dtype.type)


def bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each entry of a leaf."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        choices = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
        return np.asarray(leaf.start), np.asarray(leaf.start + choices - 1)
    return (leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else (np.zeros(leaf.shape), np.ones(leaf.shape))


def pack(space: spaces.Space, values: Sequence[Any], path: Path = ()) -> Leaves:
    """One value of `space` for each step, as stored arrays. Rows are padded to the longest among these steps."""
    if isinstance(space, spaces.Graph):
        values = [spaces.GraphInstance(*graph_parts(graph, space))._asdict() for graph in values]
        space = spaces.Dict(_graph_sequences(space))  # type: ignore[arg-type]
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = (pack(child, [value[name] for value in values], (*path, name)) for name, child in members(space))
        return {key: array for part in parts for key, array in part.items()}
    if not isinstance(space, spaces.Sequence):
        return {path: cast(values, space.dtype).reshape(len(values), *space.shape or ())}
    leaves = {}
    for inner, leaf in leaf_spaces(space.feature_space):
        shape = leaf.shape or ()
        # A graph without edges may give None for them.
        rows = [() if value is None else reduce(getitem, inner, stacked_rows(space, value)) for value in values]
        lengths = leaves[(*path, LENGTH)] = np.array([len(part) for part in rows], int)
        padded = leaves[(*path, ROWS, *inner)] = np.zeros((len(rows), lengths.max(initial=1), *shape), leaf.dtype)
        for step, part in enumerate(rows):
            padded[step, : len(part)] = cast(part, leaf.dtype).reshape(len(part), *shape)
    return leaves


def nest(stored: spaces.Space, leaves: Leaves, path: Path = ()) -> Any:
    """What `pack` gave, nested and padded as the `stored_space` says."""
    if isinstance(stored, spaces.Dict | spaces.Tuple):
        return _rebuilt(stored, {name: nest(child, leaves, (*path, name)) for name, child in members(stored)})
    values = leaves[path]
    if not isinstance(stored, Rows):
        return values
    return np.pad(values, [(0, 0), (0, stored.shape[0] - values.shape[1]), *[(0, 0)] * (values.ndim - 2)])


def unpack(space: spaces.Space, leaves: Leaves, indices: Sequence[Any], path: Path = ()) -> list[Any]:
    """The values of `space` at these indices of what `pack` gave."""
    if isinstance(space, spaces.Graph):
        parts = {name: unpack(part, leaves, indices, (*path, name)) for name, part in _graph_sequences(space).items()}
        edges = parts.get("edges", [None] * len(indices))
        return list(map(spaces.GraphInstance, parts["nodes"], edges, parts["edge_links"]))
    if isinstance(space, spaces.Sequence):
        row, lengths, rows = space.feature_space, leaves[(*path, LENGTH)], (*path, ROWS)
        if space.stack:
            return unpack(row, leaves, [(step, slice(lengths[step])) for step in indices], rows)
        return [tuple(unpack(row, leaves, [(step, at) for at in range(lengths[step])], rows)) for step in indices]
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = {name: unpack(child, leaves, indices, (*path, name)) for name, child in members(space)}
        return [_rebuilt(space, {name: part[at] for name, part in children.items()}) for at in range(len(indices))]
    return [leaves[path][index] for index in indices]


def info_columns(infos: Sequence[Mapping[Any, Any]], left_out: set[str], prefix: str = "") -> dict[str, Any]:
    """A column for each key that holds numbers of one shape, or text. The others are added to `left_out`.

    Where a step lacks a key, the column has zeros. But numbers that the reset gave, such as a goal, hold on.
    """
    columns: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = {step: info[key] for step, info in enumerate(infos) if info.get(key) is not None}
        if not isinstance(key, str) or "/" in key or key in ("", "."):  # HDF5 would read the key as a path.
            left_out.add(f"{prefix}{key}")
        elif all(isinstance(value, Mapping) for value in values.values()):
            if inner := info_columns([info.get(key) or {} for info in infos], left_out, f"{prefix}{key}/"):
                columns[key] = inner
        elif all(isinstance(value, str) and "\0" not in value for value in values.values()):
            columns[key] = [str(values.get(step, "")) for step in range(len(infos))]
        elif (numbers := _numbers(list(values.values()))) is not None:
            columns[key] = np.zeros((len(infos), *numbers.shape[1:]), numbers.dtype)
            columns[key][list(values)] = numbers
            if 0 in values:
                columns[key] = numbers[np.searchsorted(list(values), np.arange(len(infos)), "right") - 1]
        else:
            left_out.add(f"{prefix}{key}")
    return columns


def _numbers(values: list[Any]) -> np.ndarray | None:
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):  # The shapes differ, or this is a tensor that NumPy cannot read.
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def unpack_infos(columns: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The last `count` entries of each column, as dicts. Where a column is shorter, the first dicts lack its key."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    values: list[Any]
    for key, column in columns.items():
        if isinstance(column, Mapping):
            values = unpack_infos(column, count)
        elif (column := np.atleast_1d(column)[-count:]).dtype.kind in "OS":
            values = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in column]
        else:
            values = column.tolist() if column.ndim == 1 else list(column)
        for info, value in zip(infos[count - len(values) :], values, strict=True):
            info[key] = value
    return infos
