"""The graph network that every graph policy is made of."""

import inspect
from typing import Any

import torch
from torch import nn

from graphher_cli.errors import UsageError, suggest
from graphher_cli.importing import import_target
from graphher_cli.policies.options import LAYERS, GraphArchitecture
from graphher_cli.policies.readers import GraphInput, GraphReader
from graphher_cli.spaces.graphs import Structure


def pool(values: torch.Tensor, structure: Structure, how: str) -> torch.Tensor:
    """Reduces (nodes, width) to (graphs, width) by "sum", "mean" or "max". A graph with no nodes gives zeros."""
    if how == "max":  # Importing PyG takes seconds, so it is left to the one case that needs its care for ONNX.
        from torch_geometric.utils import scatter

        return scatter(values, structure.graph_of_node, 0, structure.n_nodes.shape[0], how)
    totals = _summed(values, structure.graph_of_node, structure.n_nodes.shape[0])
    return totals if how == "sum" else totals / structure.n_nodes.clamp(min=1)[:, None]


def _summed(values: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    """The (count, width) sums of the rows that each owner has."""
    return values.new_zeros((count, values.shape[1])).scatter_add_(0, owners[:, None].expand_as(values), values)


def _with_received(x: torch.Tensor, messages: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Each node's features, followed by the sum of the messages to it."""
    return torch.cat([x, _summed(messages, target, x.shape[0])], dim=1)


class MessageLayer(nn.Module):
    """Each node sums messages that an MLP forms from the edge and both of its ends."""

    def __init__(self, in_width: int, out_width: int, edge_width: int) -> None:
        super().__init__()
        hidden, message = max(out_width // 2, 1), max(out_width // 4, 1)
        # These three make one Linear over (source, target, edge). Apart, a node's share is computed only once.
        self.source, self.target = nn.Linear(in_width, hidden), nn.Linear(in_width, hidden, bias=False)
        self.edge = nn.Linear(edge_width, hidden, bias=False) if edge_width else None
        self.message = nn.Linear(hidden, message)
        self.update = nn.Linear(in_width + message, out_width)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """Each node's new features, from (nodes, width) features, (2, edges) links and (edges, width) edge features."""
        source, target = edge_index[0], edge_index[1]
        hidden = self.source(x).index_select(0, source) + self.target(x).index_select(0, target)
        if self.edge is not None:
            hidden = hidden + self.edge(edges)
        return self.update(_with_received(x, self.message(hidden.relu()), target))


class EdgeSumLayer(nn.Module):
    """Messages come from the edges' features alone, so a node's own features never grow with its degree."""

    def __init__(self, in_width: int, out_width: int, edge_width: int) -> None:
        super().__init__()
        if not edge_width:
            raise UsageError("policy.layer=edge_sum needs edge features. Add the piece edge_offsets, or use message.")
        hidden, message = max(out_width // 2, 1), max(out_width // 4, 1)
        self.message = nn.Sequential(nn.Linear(edge_width, hidden), nn.ReLU(), nn.Linear(hidden, message))
        self.update = nn.Linear(in_width + message, out_width)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """Each node's new features, from (nodes, width) features, (2, edges) links and (edges, width) edge features."""
        return self.update(_with_received(x, self.message(edges), edge_index[1]))


class NodeLayer(nn.Linear):
    """A deep set's layer: it ignores the edges."""

    def forward(self, x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        """Each node's new features, from its own alone."""
        return super().forward(x)


class PygLayer(nn.Module):
    """A PyG layer, given edge features if it takes them, beside a linear path from each node to itself."""

    def __init__(self, architecture: GraphArchitecture, in_width: int, edge_width: int) -> None:
        super().__init__()
        from torch_geometric import nn as pyg

        name, size = architecture.layer, architecture.width
        kwargs = dict(architecture.layer_kwargs)
        known = {"gatv2": pyg.GATv2Conv, "gine": pyg.GINEConv, "sage": pyg.SAGEConv}
        if name not in known and "." not in name:
            raise UsageError(f"Unknown policy.layer '{name}'. {suggest(name, LAYERS)}")
        layer_class: Any = known.get(name) or import_target(name, pyg.MessagePassing)
        accepted = inspect.signature(layer_class.__init__).parameters
        self.uses_edges = "edge_dim" in accepted and bool(edge_width or "nn" in accepted)
        if self.uses_edges:
            kwargs["edge_dim"] = max(edge_width, 1)
        if "nn" in accepted:
            kwargs["nn"] = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))
        else:
            kwargs |= {"in_channels": size, "out_channels": size}
        if "concat" in accepted:
            kwargs.setdefault("concat", False)  # Attention heads are averaged, which keeps the width.
        self.embed = nn.Linear(in_width, size)
        try:
            self.layer = layer_class(**kwargs)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build policy.layer={name}: {error}. Check its arguments.") from error

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """Each node's new features, from (nodes, width) features, (2, edges) links and (edges, width) edge features."""
        x = self.embed(x)
        if not self.uses_edges:
            return x + self.layer(x, edge_index)
        edges = edges if edges.shape[1] else edges.new_zeros((edges.shape[0], 1))
        return x + self.layer(x, edge_index, edge_attr=edges)


def _make_layer(architecture: GraphArchitecture, in_width: int, edge_width: int) -> nn.Module:
    if own := {"message": MessageLayer, "edge_sum": EdgeSumLayer}.get(architecture.layer):
        return own(in_width, architecture.width, edge_width)
    if architecture.layer == "deep_set":
        return NodeLayer(in_width, architecture.width)
    return PygLayer(architecture, in_width, edge_width)


class GraphNetwork(nn.Module):
    """Message passing, and then `out_width` outputs for each node or, after pooling, for each graph.

    :param per_node: whether the outputs are for each node.
    :param action_width: for a Q-network, the number of values in the action that it also takes.
    :param per_node_action: whether that action has a row for each node.
    :param sees_size: whether the pooled features include the number of nodes, which a mean would hide from a critic.
    """

    def __init__(
        self,
        reader: GraphReader,
        architecture: GraphArchitecture,
        out_width: int,
        per_node: bool,
        action_width: int = 0,
        per_node_action: bool = False,
        sees_size: bool = False,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.per_node, self.per_node_action = per_node, per_node_action
        self.sees_size = sees_size
        node_width, edge_width, whole_width = reader.widths
        size = architecture.width
        in_width = node_width + whole_width + action_width
        self.layers, self.norms, self.contexts = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for _ in range(architecture.depth):
            self.layers.append(_make_layer(architecture, in_width, edge_width))
            self.norms.append(nn.LayerNorm(size) if architecture.layer_norm else nn.Identity())
            if architecture.context:
                self.contexts.append(nn.Linear(size, size))
            in_width = size
        self.node = nn.Linear(size, size)
        if not per_node:
            pooled_width = size + whole_width + (0 if per_node_action else action_width) + sees_size
            self.graph = nn.Linear(pooled_width, size)
        self.output = nn.Linear(size, out_width)

    def forward(self, graph: GraphInput, action: torch.Tensor | None = None) -> torch.Tensor:
        """The (nodes, out_width) or (graphs, out_width) outputs."""
        structure, whole = graph.structure, graph.whole
        parts = [graph.nodes]  # Each node also gets its action, and its graph's features.
        if action is not None and self.per_node_action:
            parts.append(action)
        elif action is not None:
            whole = torch.cat([whole, action], dim=1)
        if whole.shape[1]:
            parts.append(whole.index_select(0, structure.graph_of_node))
        x = torch.cat(parts, dim=1) if len(parts) > 1 else graph.nodes
        for depth, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            update = norm(layer(x, structure.edge_index, graph.edges)).relu()
            x = x + update if depth else update  # The first layer changes the width, so it has no residual path.
            if self.architecture.context:
                x = x + self.contexts[depth](pool(x, structure, "max")).index_select(0, structure.graph_of_node)
        x = self.node(x).relu()
        if not self.per_node:
            parts = [pool(x, structure, self.architecture.pooling), whole]
            if self.sees_size:
                parts.append(structure.n_nodes[:, None].float().log1p() - 2)  # This is near 0 for common sizes.
            x = self.graph(torch.cat(parts, dim=1)).relu()
        return self.output(x)
