"""Passes through graph networks of our own layers. Nodes, edges and graphs are the columns of matrices."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from graphher_cli.algorithms.fast.packing import PackedGradients
from graphher_cli.algorithms.fast.steps import THREADED_WEIGHTS, Links, matrices, run
from graphher_cli.algorithms.fast.tape import WEIGHTS, Tape, Value
from graphher_cli.policies import gnn
from graphher_cli.policies.graph_network import EdgeSumLayer, GraphNetwork, MessageLayer, NodeLayer
from graphher_cli.policies.readers import GraphInput

ACTIONS = "actions"
SPARE_ROOM = 1.04  # Room for this many times a minibatch's nodes and edges is made when they do not fit.
PLAIN_MODULES = (
    gnn.GraphActor, gnn.GaussianGraphActor, gnn.GraphCritic, GraphNetwork, MessageLayer, EdgeSumLayer, NodeLayer,
    nn.ModuleList, nn.Sequential, nn.Linear, nn.ReLU, nn.Identity,
)  # fmt: skip


def is_plain(network: nn.Module) -> bool:
    """Whether `GraphPass` computes what this actor or critic does."""
    own = [module for module in network.modules() if isinstance(module, GraphNetwork)]
    # Torch's threads would round differently as the room grows, and a resumed run starts with less room.
    threaded = torch.get_num_threads() > 1 and any(p.numel() >= THREADED_WEIGHTS for p in network.parameters())
    with_max = any(one.architecture.context or (one.architecture.pooling == "max" and not one.per_node) for one in own)
    return (
        bool(own) and all(type(module) in PLAIN_MODULES for module in network.modules()) and not (with_max or threaded)
    )


def _counts(graph: GraphInput) -> tuple[int, int, int]:
    return len(graph.nodes), len(graph.edges), len(graph.whole)


class GraphInputs:
    """A minibatch of graphs, where the passes read it. There is room for any with about as many nodes and edges."""

    def __init__(self, graph: GraphInput, action_width: int, per_node: bool) -> None:
        *growing, self.batch = _counts(graph)
        self._room = [math.ceil(count * SPARE_ROOM) + 1 for count in growing] + [self.batch]
        self.per_node = per_node
        features = zip(graph[:3], self._room, strict=True)
        self.nodes, self.edges, self.whole = (Value(matrices(1, own.shape[1], room)[0]) for own, room in features)
        self._columns = [value.data.numpy() for value in (self.nodes, self.edges, self.whole)]
        nodes, edges, graphs = self._room = [columns.shape[1] for columns in self._columns]
        self.actions = Value(matrices(1, action_width, nodes if per_node else graphs)[0], frozenset({ACTIONS}))
        self.size = Value(matrices(1, 1, graphs)[0])
        self.inverse_size = np.zeros(graphs, np.float32)
        self.to_source, self.to_target = Links(edges, nodes), Links(edges, nodes)
        self.to_graph, self.to_itself = Links(nodes, graphs), Links(nodes, nodes)
        self._source: GraphInput | None = None

    def fits(self, graph: GraphInput) -> bool:
        """Whether there is room for this minibatch."""
        nodes, edges, graphs = _counts(graph)
        return nodes <= self._room[0] and edges <= self._room[1] and graphs == self.batch

    def observe(self, graph: GraphInput) -> None:
        """Takes a minibatch, unless it has it already."""
        if graph is self._source:
            return
        for columns, rows in zip(self._columns, graph[:3], strict=True):
            columns[:, : len(rows)] = rows.numpy().T
        links, self._graph_of_node, n_nodes = (part.numpy() for part in graph.structure)
        count = len(graph.nodes)
        self.to_source.set(links[0])
        self.to_target.set(links[1])
        self.to_graph.set(self._graph_of_node)
        self.to_itself.set(np.arange(count))
        self.size.data.numpy()[0, : self.batch] = np.log1p(n_nodes, dtype=np.float32) - 2
        self.inverse_size[: self.batch] = 1 / np.maximum(n_nodes, 1)
        self.action_count, self._source = count if self.per_node else self.batch, graph

    def per_observation(self, values: np.ndarray) -> np.ndarray:
        """Each graph's mean of a value for each of its actions."""
        if not self.per_node:
            return values
        return np.bincount(self._graph_of_node, values, self.batch).astype(np.float32) * self.inverse_size[: self.batch]

    def shares(self) -> np.ndarray | float:
        """The weight of each action in `per_observation`."""
        return self.inverse_size[self._graph_of_node] if self.per_node else 1.0

    def network(self, module: Any, count: int | None = None, lasting: bool = False) -> "GraphPass":
        """The pass through an actor, or through the first `count` critics. Its activations always last."""
        return GraphPass(module, self, count)


class GraphPass:
    """Runs an actor's network, or those of an ensemble of critics."""

    def __init__(self, module: Any, inputs: GraphInputs, count: int | None) -> None:
        parameters, is_critic = list(module.parameters()), isinstance(module, gnn.GraphCritic)
        self._inputs, self._gradients = inputs, PackedGradients(parameters)
        self._per_node = not is_critic and inputs.per_node
        networks = module.q_networks[:count] if is_critic else [module.network]
        tape = Tape(dict(zip(parameters, self._gradients, strict=True)))
        outputs = [_record(tape, network, inputs, inputs.actions if is_critic else None) for network in networks]
        of_outputs = matrices(len(outputs), *outputs[0].data.shape)
        seeds = dict(zip(outputs, of_outputs, strict=True))
        self._forward, self._to_parameters = tape.forward_steps, tape.backward(WEIGHTS, seeds).steps
        self._outputs, self._of_outputs = [output.data.numpy() for output in outputs], of_outputs.numpy()
        if is_critic:
            back = tape.backward(ACTIONS, seeds)
            self._to_actions, self._of_actions = back.steps, back.gradients[inputs.actions].numpy()
            self._actions = inputs.actions.data.numpy()

    def forward(self, actions: np.ndarray | None = None) -> np.ndarray:
        """The (networks, width, nodes or graphs) outputs. Critics take (width, nodes or graphs) actions."""
        if actions is not None:
            self._actions[:, : actions.shape[1]] = actions
        run(self._forward)
        self._count = self._inputs.action_count if self._per_node else self._inputs.batch
        return np.array([output[:, : self._count] for output in self._outputs])

    def _take(self, of_outputs: np.ndarray | float) -> None:
        self._of_outputs[:, :, : self._count] = of_outputs
        self._of_outputs[:, :, self._count :] = 0  # The spare columns then add nothing to any gradient.

    def parameter_gradients(self, of_outputs: np.ndarray) -> PackedGradients:
        """The gradients in the parameters, given that in the last outputs. The next call overwrites them."""
        self._take(of_outputs)
        run(self._to_parameters)
        return self._gradients

    def action_gradient(self, of_outputs: np.ndarray | float) -> np.ndarray:
        """The gradient in the actions, given that in the last outputs."""
        self._take(of_outputs)
        run(self._to_actions)
        return self._of_actions[:, : self._inputs.action_count].copy()


def _record(tape: Tape, network: Any, inputs: GraphInputs, actions: Value | None) -> Value:
    """`GraphNetwork.forward`."""
    of_nodes, of_graphs = [inputs.nodes], [inputs.whole] if len(inputs.whole.data) else []
    if actions is not None:
        (of_nodes if network.per_node_action else of_graphs).append(actions)
    parts = of_nodes + [tape.moved(value, inputs.to_graph.reversed()) for value in of_graphs]
    for depth, layer in enumerate(network.layers):
        x = _record_layer(tape, layer, parts, inputs)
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


def _record_layer(tape: Tape, layer: Any, parts: list[Value], inputs: GraphInputs) -> Value:
    """A layer's `forward`, and the ReLU after it."""
    if isinstance(layer, NodeLayer):
        return tape.linear(layer, *parts, relu=True)
    first: Any
    last: Any
    if isinstance(layer, EdgeSumLayer):
        first, _, last = layer.message
        hidden = tape.linear(first, inputs.edges, relu=True)
    else:
        last = layer.message
        hidden = tape.moved(tape.linear(layer.source, *parts), inputs.to_source.reversed())
        tape.moved(tape.linear(layer.target, *parts), inputs.to_target.reversed(), onto=hidden)
        if layer.edge is None:
            tape.rectify(hidden)
        else:
            tape.linear(layer.edge, inputs.edges, relu=True, onto=hidden)
    return tape.linear(layer.update, *parts, tape.moved(tape.linear(last, hidden), inputs.to_target), relu=True)
