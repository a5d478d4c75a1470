"""PyG's `HeteroData` as one graph whose nodes and edges come in kinds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

EdgeKind = tuple[str, str, str]  # the kind of the source, the relation, and the kind of the target


def is_hetero(graph: Any) -> bool:
    """Whether a value is a `HeteroData`. Asking PyG would import it, which takes seconds."""
    return hasattr(graph, "node_items")


def edge_features(edges: Any) -> Any:
    """The edge features of a PyG `Data` or of one kind in a `HeteroData`, or None."""
    named = (getattr(edges, name, None) for name in ("edge_attr", "edge_weight", "w"))
    return next((values for values in named if values is not None), None)


def _matrix(values: Any, rows: int) -> np.ndarray:
    array = np.zeros((rows, 0)) if values is None else np.asarray(values)
    return array.reshape(rows, math.prod(array.shape[1:]))


def _nodes(graph: Any) -> dict[str, np.ndarray]:
    """Each kind's (nodes, features) matrix, in the graph's own order."""
    return {kind: _matrix(store.get("x"), store.num_nodes or 0) for kind, store in graph.node_items()}


def _edges(graph: Any) -> dict[EdgeKind, np.ndarray]:
    return {kind: _matrix(edge_features(store), store.num_edges) for kind, store in graph.edge_items()}


def _widths(samples: Iterable[Mapping[Any, np.ndarray]]) -> dict[Any, int]:
    widths: dict[Any, int] = {}
    for sample in samples:
        for kind, rows in sample.items():
            widths[kind] = max(widths.get(kind, 0), rows.shape[1])
    return dict(sorted(widths.items()))


def _with_kinds(parts: Mapping[Any, np.ndarray], widths: Mapping[Any, int]) -> np.ndarray:
    """All kinds' rows in one matrix, which has a block of columns for each kind, and then the one-hot kind."""
    kinds, starts = list(widths), np.cumsum([0, *widths.values()])
    joined = np.zeros((sum(map(len, parts.values())), starts[-1] + len(kinds)))
    first = 0
    for kind, rows in parts.items():
        if not len(rows):
            continue
        if widths.get(kind) != rows.shape[1]:
            raise ValueError(
                f"the kind {kind!r} has {rows.shape[1]} features, and the HeteroData of the first resets had the kinds "
                f"and widths {widths}; give every kind at each reset, with empty tensors where it has no rows"
            )
        number, block = kinds.index(kind), joined[first : first + len(rows)]
        block[:, starts[number] : starts[number + 1]] = rows
        block[:, starts[-1] + number] = 1
        first += len(rows)
    return joined


class HeteroGraph(spaces.Graph):
    """The space of `HeteroData` whose kinds of nodes and of edges have these numbers of features."""

    def __init__(self, node_kinds: Mapping[str, int], edge_kinds: Mapping[EdgeKind, int]) -> None:
        self.node_kinds, self.edge_kinds = dict(node_kinds), dict(edge_kinds)
        nodes, edges = (
            spaces.Box(-np.inf, np.inf, (sum(kinds.values()) + len(kinds),)) for kinds in (node_kinds, edge_kinds)
        )
        super().__init__(nodes, edges if edge_kinds else None)

    @classmethod
    def of(cls, graphs: Sequence[Any]) -> "HeteroGraph":
        """The space of all kinds that occur in `graphs`, in alphabetical order."""
        return cls(_widths(map(_nodes, graphs)), _widths(map(_edges, graphs)))

    def homogeneous(self, graph: Any) -> spaces.GraphInstance:
        """One plain graph. Nodes are numbered kind after kind in the graph's own order, as by `to_homogeneous`."""
        nodes, edges = _nodes(graph), {kind: rows for kind, rows in _edges(graph).items() if len(rows)}
        first = dict(zip(nodes, np.cumsum([0, *map(len, nodes.values())]), strict=False))
        links = [np.zeros((0, 2), np.int64)]
        for kind in edges:
            source, _, target = kind
            ends = np.asarray(graph[kind].edge_index).T
            if (ends < 0).any() or (ends >= [len(nodes[source]), len(nodes[target])]).any():
                raise ValueError(f"the edges {kind} name nodes that those kinds do not have")
            links.append(ends + np.array([first[source], first[target]]))
        return spaces.GraphInstance(
            _with_kinds(nodes, self.node_kinds), _with_kinds(edges, self.edge_kinds), np.concatenate(links)
        )
