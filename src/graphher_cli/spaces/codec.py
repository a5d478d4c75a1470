"""Turns an env's own observation, however nested, into a one-level dict of arrays without padding."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.features import dict_space
from graphher_cli.spaces.graphs import NodeRows, Rows, graph_spaces, row_shape
from graphher_cli.spaces.hetero import HeteroGraph, edge_features, is_hetero
from graphher_cli.spaces.keys import COUNTS, EDGES, GOAL_KEYS, LINKS, MASK, NODES, OBSERVATION, report_clashes
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.values import LEAF_TYPES, cast, members, read_value

Arrays = dict[str, np.ndarray]
Path = tuple[str | int, ...]


def walk(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Yields every leaf with its path. A graph counts as one leaf, and so does a goal, even a nested one."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and not (len(path) == 1 and path[0] in GOAL_KEYS):
        for name, child in members(space):
            yield from walk(child, (*path, name))
    else:
        yield path, space


def key_of(path: Path) -> str:
    """Joins a path with dots. A lone leaf, whose path is empty, gets the key `observation`."""
    return ".".join(map(str, path)) or OBSERVATION


def contains_graph(space: spaces.Space) -> bool:
    """Whether an env's own space has a `Graph` at any depth. `has_graph` asks that of an encoded space."""
    return any(isinstance(leaf, spaces.Graph) for _, leaf in walk(space))


def row_features(space: spaces.Space, value: Any, dtype: Any = np.float32) -> np.ndarray:
    """Turns stacked values of `space` into (rows, width) features, with discrete values one-hot."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.hstack([row_features(child, value[name], dtype) for name, child in members(space)])
    array = np.asarray(value)
    array = array.reshape(len(array), math.prod(space.shape or ()))
    if isinstance(space, spaces.Discrete):
        return (read_value(space, array) == space.start + np.arange(space.n)).astype(dtype)
    if isinstance(space, spaces.MultiDiscrete):
        parts = [spaces.Discrete(n, start=start) for n, start in zip(space.nvec.flat, space.start.flat, strict=True)]
        return row_features(spaces.Tuple(parts), array.T, dtype)
    return array.astype(dtype)


def stacked_rows(space: spaces.Sequence, value: Any) -> Any:
    """Returns a Sequence's value as `stack=True` defines it: a dict or tuple of columns, not a tuple of rows."""
    return value if space.stack or isinstance(value, Mapping) else _columns(space.feature_space, value)


def _columns(space: spaces.Space, rows: Any) -> Any:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return rows
    columns = {name: _columns(child, [row[name] for row in rows]) for name, child in members(space)}
    return columns if isinstance(space, spaces.Dict) else tuple(columns.values())


def graph_parts(graph: Any, space: spaces.Graph | None = None) -> tuple[Any, Any, Any]:
    """Returns the nodes, edges and (edges, 2) links of a Gymnasium `GraphInstance`, or PyG's `Data` or `HeteroData`."""
    if is_hetero(graph):
        if not isinstance(space, HeteroGraph):
            raise ValueError("it is a HeteroData, unlike the env's first graphs, or AdaptedEnv needs read_kinds=True")
        return space.homogeneous(graph)
    if not hasattr(graph, "edge_index"):
        return graph
    return graph.x, edge_features(graph), None if graph.edge_index is None else np.asarray(graph.edge_index).T


def with_kinds(space: Any, values: list[Any]) -> Any:
    """`space`, in which a `Graph` whose `values` are `HeteroData` has become a `HeteroGraph` of their kinds."""
    if isinstance(space, spaces.Graph):
        return HeteroGraph.of(values) if all(map(is_hetero, values)) else space
    children = [
        (name, with_kinds(child, [value[name] for value in values]) if contains_graph(child) else child)
        for name, child in members(space)
    ]
    return spaces.Dict(children) if isinstance(space, spaces.Dict) else spaces.Tuple(child for _, child in children)


def has_kinds(space: spaces.Space) -> bool:
    """Whether `with_kinds` has found `HeteroData` in a space."""
    return any(isinstance(leaf, HeteroGraph) for _, leaf in walk(space))


def encode_graph(space: spaces.Graph, graph: Any, dtype: Any = np.float32) -> Arrays:
    """Turns one graph into its arrays, and raises `ValueError` if they do not fit together."""
    nodes, edges, links = graph_parts(graph, space)
    arrays = {NODES: row_features(space.node_space, nodes, dtype)}
    n_nodes = len(arrays[NODES])
    links = np.zeros((0, 2), np.int32) if links is None or not np.size(links) else cast(links, np.int32).copy()
    if links.ndim != 2 or links.shape[1] != 2:
        raise ValueError(f"edge_links must have shape (edges, 2), not {links.shape}")
    if len(links) and not 0 <= links.min() <= links.max() < n_nodes:
        raise ValueError(f"links name nodes {links.min()} to {links.max()} in a graph of {n_nodes} nodes")
    if space.edge_space is not None:
        if not len(links):
            arrays[EDGES] = np.zeros((0, spaces.flatdim(space.edge_space)), dtype)
        elif edges is None or len(rows := row_features(space.edge_space, edges, dtype)) != len(links):
            raise ValueError(f"each of the {len(links)} links needs a row of edge features")
        else:
            arrays[EDGES] = rows
    return {**arrays, LINKS: links, COUNTS: np.array([n_nodes, len(links)], np.int32)}


def _read_mask(mask: Any) -> np.ndarray:
    return (np.asarray(mask).ravel() != 0).astype(np.int8)


def _read_rows(space: spaces.Sequence, dtype: Any, value: Any) -> np.ndarray:
    return row_features(space.feature_space, stacked_rows(space, value), dtype)


def _read_nested_goal(space: spaces.Space, goal: Any) -> np.ndarray:
    return np.asarray(spaces.flatten(space, read_value(space, goal)))


class ObservationCodec:
    """Encodes observations of `source`. `space` describes the result, padded to the given limits.

    With `node_mask`, the action is the choice of a node. An `action_mask` of fixed size is then read as a value for
    each node, and a graph without nodes gets one of zeros, so that there is a choice to make and to value. The features
    of nodes and edges become `row_dtype`; every other leaf gets the dtype of its space.
    """

    def __init__(
        self,
        source: spaces.Space,
        max_nodes: int = 1,
        max_edges: int = 1,
        node_mask: bool = False,
        row_dtype: Any = np.float32,
    ) -> None:
        self.row_dtype, self.node_mask = row_dtype, node_mask
        self.free_keys: Container[str] = ()  # arrays that a piece turns into a graph, and whose sizes that piece checks
        self._records = source if isinstance(source, RecordSpace) else None
        self.source = source.nested if isinstance(source, RecordSpace) else source
        self._graph: tuple[Path, spaces.Graph] | None = None
        self._readers: list[tuple[str, Path, Callable[[Any], np.ndarray]]] = []
        self._leaves: dict[str, spaces.Space] = {}
        self._max_nodes = max_nodes
        for path, leaf in walk(self.source):
            key = key_of(path)
            if isinstance(leaf, spaces.Graph):
                if self._graph:
                    raise UsageError(f"The observation has a second graph at '{key}'. Join them into one.")
                self._graph = (path, leaf)
                edge_width = 0 if leaf.edge_space is None else spaces.flatdim(leaf.edge_space)
                self._leaves |= graph_spaces(max_nodes, max_edges, spaces.flatdim(leaf.node_space), edge_width)
            else:
                report_clashes([taken for taken, _, _ in self._readers], [key], "Joining nested names with dots")
                self._leaves[key], read = self._leaf(key, leaf, node_mask)
                self._readers.append((key, path, read))
        # The presence of links and counts is what tells the rest of graphher that there is a graph.
        graph_keys = (NODES, EDGES, LINKS, COUNTS) if self._graph else (LINKS, COUNTS)
        report_clashes([key for key, _, _ in self._readers], graph_keys, "The encoding of graphs")
        self._per_node = [key for key, _, _ in self._readers if isinstance(self._leaves[key], NodeRows)]
        if self._per_node and not self._graph:
            raise UsageError(
                f"'{self._per_node[0]}' is a Sequence, which means a row per node, but the observation "
                "has no Graph. Use a Box, or add a Graph."
            )
        self.space = dict_space(self._leaves)

    def _leaf(self, key: str, leaf: spaces.Space, node_mask: bool) -> tuple[spaces.Space, Callable[[Any], np.ndarray]]:
        """Returns a leaf's encoded space, and the function that encodes its values."""
        if key == MASK and (node_mask or isinstance(leaf, spaces.Sequence)):
            if node_mask and isinstance(leaf, spaces.Sequence) and math.prod(leaf.feature_space.shape or ()) != 1:
                raise UsageError(f"'{MASK}' needs one value for each node, not a {leaf.feature_space}.")
            return NodeRows.of(self._max_nodes, (), np.int8), _read_mask
        if isinstance(leaf, spaces.Sequence):
            row = leaf.feature_space
            if key not in GOAL_KEYS:
                return NodeRows.of(self._max_nodes, (spaces.flatdim(row),)), partial(_read_rows, leaf, self.row_dtype)
            # compute_reward gets goals back, so they keep their shape and type.
            if not isinstance(row, LEAF_TYPES):
                raise UsageError(f"Each node's '{key}' is a {type(row).__name__}. Make it one array, such as a Box.")
            return NodeRows.of(self._max_nodes, row.shape or (), row.dtype), partial(read_value, row)
        if isinstance(leaf, spaces.Dict | spaces.Tuple):
            return spaces.flatten_space(leaf), partial(_read_nested_goal, leaf)
        if not isinstance(leaf, LEAF_TYPES):
            in_dict = isinstance(self.source, spaces.Dict) and key in self.source.spaces
            drop = f", or leave it out with env.drop_keys=[{key}]" if in_dict else ""
            raise UsageError(
                f"The observation's '{key}' is a {type(leaf).__name__}, which no policy can read. "
                f"Use Box, Discrete, MultiDiscrete, MultiBinary or Graph{drop}."
            )
        return leaf, partial(read_value, leaf)

    def encode(self, observation: Any) -> Arrays:
        """Returns the observation's arrays. They are copies, since an env may reuse its own."""
        key = "graph"  # the part that is being read, for the error
        arrays: Arrays = {}
        try:
            if self._records is not None and not isinstance(observation, dict | tuple):
                observation = self._records.to_dict(observation)
            if self._graph:
                path, graph_space = self._graph
                arrays = encode_graph(graph_space, reduce(getitem, path, observation), self.row_dtype)
            for key, path, read in self._readers:
                arrays[key] = read(reduce(getitem, path, observation))
            for key in self._per_node:
                n_nodes = len(arrays[NODES])
                if key == MASK:
                    arrays[key] = arrays[key][:n_nodes]  # a mask may have a fixed size
                if len(arrays[key]) != n_nodes:
                    raise ValueError(f"it has {len(arrays[key])} rows for {n_nodes} nodes")
        except (ValueError, KeyError, IndexError, TypeError, OverflowError, RuntimeError) as error:
            raise UsageError(
                f"The observation's '{key}' does not fit the observation space "
                f"({type(error).__name__}: {error}). Make the two agree."
            ) from error
        for key, leaf in self.space.items():
            shape = arrays[key].shape[1:] if isinstance(leaf, Rows) else arrays[key].shape
            if shape != row_shape(leaf) and key not in self.free_keys:
                raise UsageError(
                    f"The observation's '{key}' has values of shape {shape}, but its space says {row_shape(leaf)}. "
                    "Make the two agree."
                )
        if self.node_mask and self._graph and not len(arrays[NODES]):
            arrays[COUNTS][0] = 1
            arrays |= {key: np.zeros_like(arrays[key], shape=(1, *arrays[key].shape[1:])) for key in self.node_keys}
        return arrays

    @property
    def node_keys(self) -> list[str]:
        """The keys that have a row for each node."""
        return [NODES, *self._per_node]
