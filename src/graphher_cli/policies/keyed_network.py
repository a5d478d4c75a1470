"""A network for graphs whose nodes have fixed roles, such as the joints of a few bodies."""

import math

import torch
from torch import nn
from torch.nn.functional import linear, normalize

from graphher_cli.errors import UsageError
from graphher_cli.policies.graph_network import pool
from graphher_cli.policies.options import GraphArchitecture
from graphher_cli.policies.readers import GraphInput, GraphReader

KEY_WIDTH = 32
KEY_FREQUENCY = 4.0  # high enough that nodes of similar description get nearly orthogonal keys


def _bind(keys: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
    """The outer product of each row's values and its key: (rows, values × key)."""
    return (torch.cat(values, dim=1)[:, :, None] * keys[:, None]).flatten(1)


class KeyedNetwork(nn.Module):
    """One MLP for the whole graph, whose nodes are told apart by keys. Edges are not used.

    A node's key is a unit vector made from its fixed columns. The MLP's input is the sum over nodes of the outer
    product of key and changing columns. With one-hot keys, that would be the usual flat vector. The arguments are
    those of `GraphNetwork`.
    """

    changing: torch.Tensor
    fixed: torch.Tensor
    frequencies: torch.Tensor
    phases: torch.Tensor

    def __init__(
        self,
        reader: GraphReader,
        architecture: GraphArchitecture,
        out_width: int,
        per_node: bool,
        action_width: int = 0,
        per_node_action: bool = False,
    ) -> None:
        super().__init__()
        self.per_node, self.per_node_action = per_node, per_node_action
        node_width, _, whole_width = reader.widths
        changing = set(architecture.changing or ())
        columns = set(range(node_width))
        if not changing or not changing < columns:
            raise UsageError(
                "policy.layer=keyed tells nodes apart by the columns that stay fixed. List the others in "
                f"policy.changing: some of 0 to {node_width - 1}, but not all."
            )
        self.register_buffer("changing", torch.tensor(sorted(changing)), persistent=False)
        self.register_buffer("fixed", torch.tensor(sorted(columns - changing)), persistent=False)
        # Keys are random Fourier features. They are not learnt, so one body's gradients cannot move another's keys.
        bound = KEY_FREQUENCY / math.sqrt(len(self.fixed))
        self.register_buffer("frequencies", torch.empty(KEY_WIDTH, len(self.fixed)).uniform_(-bound, bound))
        self.register_buffer("phases", torch.empty(KEY_WIDTH).uniform_(-bound, bound))
        in_width = KEY_WIDTH * (len(changing) + 1 + whole_width + action_width)
        self.trunk = nn.Sequential()
        for _ in range(architecture.depth):
            layer = nn.Linear(in_width, architecture.width)
            in_width = architecture.width
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            self.trunk.extend([layer, nn.LayerNorm(in_width) if architecture.layer_norm else nn.Identity(), nn.Tanh()])
        self.output = nn.Linear(in_width, out_width * (KEY_WIDTH if per_node else 1))

    def forward(self, graph: GraphInput, action: torch.Tensor | None = None) -> torch.Tensor:
        """The (nodes, out_width) or (graphs, out_width) outputs."""
        structure = graph.structure
        descriptions = graph.nodes.index_select(1, self.fixed)
        keys = normalize(linear(descriptions, self.frequencies, self.phases).sin())  # (nodes, KEY_WIDTH)
        graph_keys = normalize(pool(keys, structure, "sum"))
        # The column of ones tells the MLP which nodes are present, even when all their values are 0.
        values = [graph.nodes.index_select(1, self.changing), torch.ones_like(graph.nodes[:, :1])]
        whole = [graph.whole]
        if action is not None:
            (values if self.per_node_action else whole).append(action)
        written = [pool(_bind(keys, values), structure, "sum"), _bind(graph_keys, whole)]
        outputs: torch.Tensor = self.output(self.trunk(torch.cat(written, dim=1)))
        if not self.per_node:
            return outputs
        # Each node reads its own outputs from the graph's, as their dot product with its key.
        offered = outputs.unflatten(1, (-1, KEY_WIDTH)).index_select(0, structure.graph_of_node)
        return (offered * keys[:, None]).sum(2)
