"""The actors, critics and Q-network of the graph policies, and what builds them."""

import dataclasses
import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from graphher_cli.policies.graph_network import GraphNetwork, pool
from graphher_cli.policies.keyed_network import KeyedNetwork
from graphher_cli.policies.options import GraphArchitecture
from graphher_cli.policies.readers import EXCLUDED, GraphInput, GraphReader, mask_scores
from graphher_cli.spaces.graphs import NodeChoice, NodeRows, pad_rows, row_shape

Body = GraphNetwork | KeyedNetwork


@dataclasses.dataclass(frozen=True)
class GraphBuilder:
    """Builds the graph networks of one policy."""

    reader: GraphReader
    architecture: GraphArchitecture
    action_space: spaces.Space

    @property
    def action_width(self) -> int:
        """The number of outputs for one action: a score for each choice, or else the action's own values."""
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            return 1 if isinstance(space, NodeChoice) else int(space.n)
        if isinstance(space, NodeRows) and space.dtype.kind != "f":
            return int(space.high.max()) + 1
        return math.prod(row_shape(space))

    def action_network(self, copies: int = 1) -> Body:
        """A network with `copies` × `action_width` outputs: for each node if the action concerns nodes."""
        architecture = dataclasses.replace(self.architecture, layer_norm=False)
        per_node = isinstance(self.action_space, NodeRows | NodeChoice)
        network_class = KeyedNetwork if architecture.layer == "keyed" else GraphNetwork
        return network_class(self.reader, architecture, copies * self.action_width, per_node)

    def value_network(self, out_width: int = 1, takes_action: bool = False) -> Body:
        """A critic with `out_width` outputs for each graph."""
        options: Any = {
            "per_node": False,
            "action_width": self.action_width if takes_action else 0,
            "per_node_action": isinstance(self.action_space, NodeRows),
        }
        if self.architecture.layer == "keyed":
            return KeyedNetwork(self.reader, self.architecture, out_width, **options)
        return GraphNetwork(self.reader, self.architecture, out_width, sees_size=True, **options)


def node_scores(scores: torch.Tensor, graph: GraphInput) -> torch.Tensor:
    """Pads (nodes,) scores to (graphs, most nodes). Padding and masked nodes get the score `EXCLUDED`."""
    n_nodes = graph.structure.n_nodes
    if graph.mask is not None:  # A mask that allows nothing, as at an episode's end, is ignored.
        any_allowed = pool(graph.mask[:, None].float(), graph.structure, "sum")[:, 0] > 0
        scores = scores.masked_fill(~graph.mask & any_allowed[graph.structure.graph_of_node], EXCLUDED)
    if n_nodes.shape[0] == 1:  # No shape may depend on a value here, or the policy could not be exported.
        return scores[None]
    return pad_rows(scores, n_nodes, int(n_nodes.max()), EXCLUDED)


class _Network(nn.Module):
    """Has the parts of an SB3 network that its algorithms use."""

    optimizer: torch.optim.Optimizer

    def set_training_mode(self, mode: bool) -> None:
        """Switches between training and evaluation mode, which visits every layer, only if the mode changes."""
        if mode != self.training:
            self.train(mode)


class _Head(_Network):
    """Turns the outputs of one graph network into actions or their values."""

    def __init__(self, network: Body) -> None:
        super().__init__()
        self.network = network


class GraphActor(_Head):
    """A deterministic actor."""

    def forward(self, graph: GraphInput) -> torch.Tensor:
        """Actions in [-1, 1], with a row for each graph or for each node."""
        return torch.tanh(self.network(graph))


class GaussianGraphActor(GraphActor):
    """An actor whose actions are the tanh of a Gaussian sample.

    With an action per node, the log-probability is the mean over real nodes, so that one target entropy suits graphs
    of every size.
    """

    def forward(self, graph: GraphInput, deterministic: bool = False) -> torch.Tensor:
        """A sampled action, or the tanh of the Gaussian's mean."""
        if deterministic:
            return torch.tanh(self.network(graph).chunk(2, dim=1)[0])
        return self.action_log_prob(graph)[0]

    def action_log_prob(self, graph: GraphInput) -> tuple[torch.Tensor, torch.Tensor]:
        """Reparameterised samples, and their (graphs,) log-probabilities."""
        mean, log_std = self.network(graph).chunk(2, dim=1)
        distribution = SquashedDiagGaussianDistribution(mean.shape[1])
        action, log_prob = distribution.log_prob_from_params(mean, log_std.clamp(LOG_STD_MIN, LOG_STD_MAX))
        if self.network.per_node:
            log_prob = pool(log_prob[:, None], graph.structure, "mean")[:, 0]
        return action, log_prob


class GraphCritic(_Network):
    """An ensemble of Q-networks that share no layer."""

    def __init__(self, networks: list[Body]) -> None:
        super().__init__()
        self.q_networks = nn.ModuleList(networks)

    def forward(self, graph: GraphInput, action: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each critic's (graphs, 1) values, or (graphs, quantiles) quantiles."""
        return tuple(network(graph, action) for network in self.q_networks)

    def q1_forward(self, graph: GraphInput, action: torch.Tensor) -> torch.Tensor:
        """The first critic's values alone, which is all that TD3's actor needs."""
        return self.q_networks[0](graph, action)


class GraphQNetwork(_Head):
    """DQN's network."""

    def forward(self, graph: GraphInput) -> torch.Tensor:
        """Q-values as (graphs, actions), or as (graphs, most nodes) when the action is the choice of a node."""
        values: torch.Tensor = self.network(graph)
        return node_scores(values[:, 0], graph) if self.network.per_node else mask_scores(values, graph.allowed)

    def _predict(self, graph: GraphInput, deterministic: bool = True) -> torch.Tensor:
        return self.forward(graph).argmax(dim=1)
