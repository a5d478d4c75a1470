"""Reads a graph that an env gives as arrays of a fixed size."""

import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.graphs import GraphPiece, Plan, packed
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.spaces.graphs import NodeRows, graph_spaces
from graphher_cli.spaces.keys import MASK


class ArrayGraph(GraphPiece):
    """Makes a graph of a feature matrix, and an adjacency matrix or an edge index that is padded with -1.

    Nodes keep their numbers, so that an action can choose one. Absent nodes after the last real one are dropped.
    Those before it stay, with zeros for features and without edges, and cannot be chosen.

    :param nodes: the key of the (nodes, features) matrix. Several keys are joined side by side.
    :param adjacency: the key of a (nodes, nodes) matrix. A nonzero entry is an edge from its row to its column, and
        is that edge's first feature.
    :param edge_index: the key of a (2, edges) or (edges, 2) array of sources and targets.
    :param edge_features: the key of an array with a row for each edge, or for each entry of the adjacency matrix.
    :param present: the key of a vector that is nonzero for real nodes.
    :param padding: instead of `present`, the value that fills the rows of absent nodes.
    :param both_ways: adds the reverse of each edge, and a last edge feature that is 1 on those.
    """

    places = ("env",)

    def __init__(
        self,
        nodes: str | list[str],
        adjacency: str | None = None,
        edge_index: str | None = None,
        edge_features: str | None = None,
        present: str | None = None,
        padding: float | None = None,
        both_ways: bool = False,
    ) -> None:
        super().__init__()
        if (adjacency is None) == (edge_index is None) or not nodes:
            raise UsageError("array_graph needs nodes, and either adjacency or edge_index. Set one of the two.")
        self.nodes = [nodes] if isinstance(nodes, str) else nodes
        self.adjacency, self.edge_index, self.edge_features = adjacency, edge_index, edge_features
        self.present, self.padding, self.both_ways = present, padding, both_ways
        self.chooses_node = False  # The env's interface sets it if the action is the choice of a node.

    @property
    def keys(self) -> list[str]:
        """The keys that the graph replaces. Their numbers of nodes and edges may differ from those of training."""
        named = (*self.nodes, self.adjacency, self.edge_index, self.edge_features, self.present)
        return [key for key in named if key is not None] + [MASK] * self.chooses_node

    def plan(self, space: spaces.Dict) -> Plan:
        """Checks the arrays' shapes against each other."""
        self.require(space, (key for key in self.keys if key != MASK))
        shapes = {key: space[key].shape or () for key in self.keys if key in space.spaces}
        count, edges, node_width, edge_width = self._sizes(shapes)
        self._widths = node_width, edge_width
        # The space settles which axis holds the edges, since a graph with two of them would leave that open.
        self._links_in_rows = self.edge_index is not None and shapes[self.edge_index][0] != 2
        leaves = graph_spaces(count, edges * (1 + self.both_ways), node_width, edge_width + self.both_ways)
        if self.chooses_node:
            leaves[MASK] = NodeRows.of(count, (), "int8")
        return self.keys, leaves

    def _sizes(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int, int, int]:
        """The most nodes and edges, and the number of features of each. It refuses shapes that disagree."""

        def width(key: str, *leading: int, more_axes: int = 1) -> int:
            shape = shapes[key]
            if shape[: len(leading)] != leading or len(shape) > len(leading) + more_axes:
                wanted = ", ".join(map(str, leading)) + ", features" * more_axes
                raise UsageError(f"Piece '{self.name}' needs '{key}' to have the shape ({wanted}), not {shape}.")
            return shape[-1] if len(shape) > len(leading) else 1

        count = (*shapes[self.nodes[0]], 0)[0]
        if not count:
            raise UsageError(f"Piece '{self.name}' needs a row in '{self.nodes[0]}', if only for an absent node.")
        node_width = sum(width(key, count) for key in self.nodes)
        for key in (self.present, MASK):
            if key in shapes:
                width(key, count, more_axes=0)
        if self.adjacency is not None:
            leading: tuple[int, ...] = (count, count)
            edges, edge_width = count * count, width(self.adjacency, *leading, more_axes=0)
        else:
            shape = shapes[str(self.edge_index)]
            if len(shape) != 2 or 2 not in shape:
                raise UsageError(f"Piece '{self.name}' needs '{self.edge_index}' of shape (2, edges), not {shape}.")
            leading = (shape[1] if shape[0] == 2 else shape[0],)
            edges, edge_width = leading[0], 0
        return count, edges, node_width, edge_width + (width(self.edge_features, *leading) if self.edge_features else 0)

    def build(self, batch: Tensors) -> Tensors:
        """The packed graphs of a batch."""
        arrays = {key: batch[key] for key in self.keys if key in batch}
        if (widths := self._sizes({key: tuple(value.shape[1:]) for key, value in arrays.items()})[2:]) != self._widths:
            raise UsageError(
                f"Piece '{self.name}' was built for {self._widths} features of nodes and edges, and is given {widths}. "
                "Only the size of a graph may change."
            )
        size = batch[self.nodes[0]].shape[0]
        graphs = [self._graph({key: value[row] for key, value in arrays.items()}) for row in range(size)]
        return graphs[0] if size == 1 else {key: torch.cat([graph[key] for graph in graphs]) for key in graphs[0]}

    def _graph(self, arrays: Tensors) -> Tensors:
        count = arrays[self.nodes[0]].shape[0]
        nodes = torch.cat([arrays[key].reshape(count, -1).float() for key in self.nodes], dim=1)
        links, edges, real = self._edges(arrays, count)
        allowed = arrays[MASK] != 0 if MASK in arrays else torch.ones(count, dtype=torch.bool)
        if self.present is not None or self.padding is not None:
            present = arrays[self.present] != 0 if self.present else nodes.ne(self.padding or 0).any(dim=1)
            real = real & present[links.clamp(min=0)].all(dim=1)
            # A graph keeps its first node even if that is absent, so that there is always one to choose.
            order = torch.arange(count)
            kept = (order <= (order * present).amax(dim=0)).nonzero()[:, 0]
            nodes = torch.where(present[:, None], nodes, 0).index_select(0, kept)
            allowed = (allowed & present).index_select(0, kept)
        chosen = real.nonzero()[:, 0]
        links, edges = links.index_select(0, chosen), edges.index_select(0, chosen)
        if self.both_ways:
            links = torch.cat([links, links.flip(1)])
            edges = torch.cat([torch.nn.functional.pad(edges, (0, 1), value=flag) for flag in (0.0, 1.0)])
        graph = packed(nodes[None], links, edges[None])
        return graph | ({MASK: allowed.to(torch.int8)} if self.chooses_node else {})

    def _edges(self, arrays: Tensors, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each place that may hold an edge: its (source, target), its features, and whether it holds one."""
        if self.adjacency is not None:
            places = torch.arange(count * count)
            links = torch.stack([places // count, places % count], dim=1)
            edges = arrays[self.adjacency].reshape(-1, 1).float()
            real = edges[:, 0] != 0
        else:
            links = arrays[str(self.edge_index)].long()
            links = links if self._links_in_rows else links.t()
            if not torch.compiler.is_compiling() and links.numel() and links.max() >= count:
                raise UsageError(f"'{self.edge_index}' names node {links.max()} of {count}. Pad it with -1.")
            edges, real = torch.zeros((links.shape[0], 0)), (links >= 0).all(dim=1)
        if self.edge_features is not None:
            given = arrays[self.edge_features].reshape(links.shape[0], self._widths[1] - edges.shape[1]).float()
            edges = torch.cat([edges, given], dim=1) if edges.shape[1] else given
        return links, edges, real
