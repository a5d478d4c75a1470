"""Which networks the kernels can run, where they read their inputs, and how each is recorded on a tape."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from graphher_cli.algorithms.fast.steps import THREADED_WEIGHTS, Links, matrices
from graphher_cli.algorithms.fast.tape import ACTIONS, Tape, Value
from graphher_cli.policies.graph_network import EdgeSumLayer, GraphNetwork, MessageLayer, NodeLayer

SPARE_ROOM = 1.04  # When a minibatch's nodes and edges do not fit, room is made for this many times as many.
# Types are matched exactly, because a subclass may compute something else from the same parameters.
MLP_LETTERS: dict[type, str] = {nn.Linear: "L", nn.LayerNorm: "N", nn.ReLU: "R", nn.Tanh: "T"}
MLP_ORDER = re.compile("(LN?[RT])*LT?")
GRAPH_MODULES = (
    GraphNetwork, MessageLayer, EdgeSumLayer, NodeLayer, nn.ModuleList, nn.Sequential, nn.Linear, nn.ReLU, nn.Identity,
)  # fmt: skip


def can_record(network: Any, heads: Sequence[nn.Module]) -> bool:
    """Whether `record` computes what this network does, and a tape what the layers that take its output do."""
    if type(network) is nn.Sequential:
        letters = "".join(MLP_LETTERS.get(type(layer), "?") for layer in (*network, *heads[:1]))
        biased = all(layer.bias is not None for layer in network if type(layer) is nn.LayerNorm)
        return bool(len(network) and biased and MLP_ORDER.fullmatch(letters)) and len(set(map(type, heads))) < 2
    if type(network) is not GraphNetwork or any(type(module) not in GRAPH_MODULES for module in network.modules()):
        return False
    with_max = network.architecture.context or (network.architecture.pooling == "max" and not network.per_node)
    # Torch's threads would round differently as the room grows, and a resumed run starts with less room.
    threaded = torch.get_num_threads() > 1 and any(p.numel() >= THREADED_WEIGHTS for p in network.parameters())
    return not (with_max or threaded)


def _value(width: int, items: int, *sources: str) -> Value:
    return Value(matrices(1, width, items)[0], frozenset(sources))


class FlatInputs:
    """Room for a (batch, features) matrix and for actions, one above the other, where the passes read them."""

    def __init__(self, action_width: int, per_node: bool, rows: np.ndarray) -> None:
        self._shape, self.joined = rows.shape, _value(rows.shape[1] + action_width, len(rows), ACTIONS)
        self.features, self.actions = map(Value, self.joined.data.split([rows.shape[1], action_width]))
        self.joined.actions, self._columns = self.actions, self.features.data.numpy()[:, : len(rows)]

    def fits(self, rows: np.ndarray) -> bool:
        """Whether there is room for this batch."""
        return rows.shape == self._shape

    def load(self, rows: np.ndarray) -> None:
        """Copies a batch in."""
        self._columns[...] = rows.T

    def count(self, per_node: bool) -> int:
        """The number of rows in an output."""
        return self._shape[0]


class GraphInputs:
    """The same for the arrays of a `GraphInput`, with room for any batch of about as many nodes and edges."""

    def __init__(self, action_width: int, per_node: bool, *arrays: np.ndarray) -> None:
        room = [math.ceil(len(rows) * SPARE_ROOM) + 1 for rows in arrays[:2]] + [len(arrays[2])]
        self.nodes, self.edges, self.whole = map(_value, (rows.shape[1] for rows in arrays), room)
        self._columns = [value.data.numpy() for value in (self.nodes, self.edges, self.whole)]
        nodes, edges, graphs = (columns.shape[1] for columns in self._columns)
        self.actions = _value(action_width, nodes if per_node else graphs, ACTIONS)
        self.size, self.inverse_size = _value(1, graphs), np.zeros(graphs, np.float32)
        self.to_source, self.to_target = Links(edges, nodes), Links(edges, nodes)
        self.to_graph, self.to_itself = Links(nodes, graphs), Links(nodes, nodes)

    def fits(self, *arrays: np.ndarray) -> bool:
        """Whether there is room for this batch."""
        return all(len(rows) <= columns.shape[1] for rows, columns in zip(arrays, self._columns, strict=False))

    def load(self, *arrays: np.ndarray) -> None:
        """Copies a batch in."""
        *features, links, graph_of_node, n_nodes = arrays
        for columns, rows in zip(self._columns, features, strict=True):
            columns[:, : len(rows)] = rows.T
        self._graphs, self._nodes = len(n_nodes), len(graph_of_node)
        self.to_source.set(links[0])
        self.to_target.set(links[1])
        self.to_graph.set(graph_of_node)
        self.to_itself.set(np.arange(self._nodes))
        self.size.data.numpy()[0, : self._graphs] = np.log1p(n_nodes, dtype=np.float32) - 2
        self.inverse_size[: self._graphs] = 1 / np.maximum(n_nodes, 1)

    def count(self, per_node: bool) -> int:
        """The number of rows in an output."""
        return self._nodes if per_node else self._graphs


Inputs = FlatInputs | GraphInputs


def record(tape: Tape, network: Any, inputs: Any, takes_actions: bool) -> Value:
    """Records the forward pass of an MLP or a `GraphNetwork`, and returns its output."""
    if isinstance(network, GraphNetwork):
        return _record_graph_network(tape, network, inputs, inputs.actions if takes_actions else None)
    return _record_mlp(tape, list(network), [inputs.joined if takes_actions else inputs.features])


def _record_mlp(tape: Tape, layers: Sequence[nn.Module], parts: list[Value]) -> Value:
    for layer, following in zip(layers, [*layers[1:], None], strict=True):
        if isinstance(layer, nn.Linear):
            parts = [tape.linear(layer, *parts, relu=isinstance(following, nn.ReLU))]
        elif isinstance(layer, nn.LayerNorm):
            tape.layer_norm(layer, parts[0])
        elif isinstance(layer, nn.Tanh):
            tape.tanh(parts[0])
        elif not parts[0].after_relu:
            tape.relu(parts[0])
    return parts[0]


def _record_graph_network(tape: Tape, network: GraphNetwork, inputs: GraphInputs, actions: Value | None) -> Value:
    of_nodes, of_graphs = [inputs.nodes], [inputs.whole] if len(inputs.whole.data) else []
    if actions is not None:
        (of_nodes if network.per_node_action else of_graphs).append(actions)
    parts = of_nodes + [tape.moved(value, inputs.to_graph.reversed()) for value in of_graphs]
    for depth, layer in enumerate(network.layers):
        x = _record_graph_layer(tape, layer, parts, inputs)
        if depth:
            x = tape.moved(x, inputs.to_itself, onto=tape.moved(parts[0], inputs.to_itself))
        parts = [x]
    x = tape.linear(network.node, *parts, relu=True)
    if not network.per_node:
        pooled = tape.moved(x, inputs.to_graph)
        if network.architecture.pooling == "mean":
            tape.scale(pooled, inputs.inverse_size)
        x = tape.linear(network.graph, pooled, *of_graphs, *[inputs.size][: network.sees_size], relu=True)
    return tape.linear(network.output, x)


def _record_graph_layer(tape: Tape, layer: Any, parts: list[Value], inputs: GraphInputs) -> Value:
    """A layer's `forward`, and the ReLU after it."""
    if isinstance(layer, NodeLayer):
        return tape.linear(layer, *parts, relu=True)
    if isinstance(layer, EdgeSumLayer):
        messages = _record_mlp(tape, list(layer.message), [inputs.edges])
    else:
        hidden = tape.moved(tape.linear(layer.source, *parts), inputs.to_source.reversed())
        tape.moved(tape.linear(layer.target, *parts), inputs.to_target.reversed(), onto=hidden)
        if layer.edge is None:
            tape.relu(hidden)
        else:
            tape.linear(layer.edge, inputs.edges, relu=True, onto=hidden)
        messages = tape.linear(layer.message, hidden)
    return tape.linear(layer.update, *parts, tape.moved(messages, inputs.to_target), relu=True)
