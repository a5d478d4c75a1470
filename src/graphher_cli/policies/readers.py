"""Readers turn the input pipeline's output into what one kind of network takes: a vector, pictures or graphs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.spaces.features import channels_first, conv_shape, features, is_grid, is_image, width
from graphher_cli.spaces.graphs import (
    ActionMask,
    EdgeRows,
    NodeRows,
    Structure,
    has_action_mask,
    has_graph,
    is_feature,
    require_modest_leaf,
)
from graphher_cli.spaces.keys import COUNTS, MASK, NODES, OBSERVATION

# The score of a choice that is not allowed. It is finite, so that its product with a probability of 0 is 0.
EXCLUDED = -1e9


class Masked(NamedTuple):
    """What the networks take for a batch, and the actions that are allowed in each of its rows."""

    inputs: Any
    allowed: torch.Tensor  # (batch, actions) bools


def mask_scores(scores: torch.Tensor, allowed: torch.Tensor | None) -> torch.Tensor:
    """Gives `EXCLUDED` to what is not allowed. A row that allows nothing, as at an episode's end, is left alone."""
    if allowed is None:
        return scores
    return scores.masked_fill(~allowed & allowed.any(dim=1, keepdim=True), EXCLUDED)


class VectorReader:
    """Joins all the leaves into the one vector that an MLP takes. `space` describes the result, less any mask."""

    space: Any
    advice = (
        "An MLP policy's extractor gets the input pipeline's output as one flat vector, never a Dict or an image. "
        "Write it for that and check features_extractor_kwargs, or use policy=cnn (in Python, CnnPolicy)."
    )

    def __init__(self, space: spaces.Dict) -> None:
        if has_graph(space):
            raise UsageError("An MLP or a CNN cannot read graphs. Use policy=gnn (in Python, GnnPolicy).")
        self.masks_actions = has_action_mask(space)
        self.leaves = {key: leaf for key, leaf in space.items() if not isinstance(leaf, ActionMask)}
        if not (size := sum(map(width, self.leaves.values()))):
            raise UsageError("The observation holds nothing that the policy could read. Keep at least one feature.")
        require_modest_leaf((size,), "Make the observation smaller, counting each discrete value as one-hot.")
        self.space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def unmasked(self, batch: Tensors) -> Any:
        """The (batch, features) matrix, with discrete leaves one-hot."""
        return torch.cat([features(leaf, batch[key]) for key, leaf in self.leaves.items()], dim=1)

    def read(self, batch: Tensors) -> Any:
        """`unmasked`, together with the action mask if there is one."""
        inputs = self.unmasked(batch)
        return Masked(inputs, batch[MASK] != 0) if self.masks_actions else inputs

    def read_parts(self, batch: Tensors, size: int) -> list[Any]:
        """Views of `size` rows each of what `read` gives."""
        return _split(self.read(batch), size)


def _split(inputs: Any, size: int) -> list[Any]:
    if isinstance(inputs, Masked):
        return list(map(Masked, _split(inputs.inputs, size), inputs.allowed.split(size)))
    if isinstance(inputs, dict):
        parts = zip(*(value.split(size) for value in inputs.values()), strict=True)
        return [dict(zip(inputs, part, strict=True)) for part in parts]
    return list(inputs.split(size))


class ImageReader(VectorReader):
    """Gives a features extractor what SB3 would: a lone picture or a Dict, channels first and discrete leaves one-hot.

    Pixels stay bytes until the extractor is called.
    """

    def __init__(self, space: spaces.Dict) -> None:
        super().__init__(space)
        self.grids = {key for key, leaf in self.leaves.items() if is_grid(leaf)}
        if not self.grids:
            raise UsageError(
                "policy=cnn needs a picture after the pipelines: a uint8 Box from 0 to 255, or a Box of three or four "
                "axes. Use policy=mlp (in Python, MlpPolicy), or keep the picture out of the pieces that reshape it."
            )
        leaves: dict[str, spaces.Space] = {key: _extractor_leaf(leaf) for key, leaf in self.leaves.items()}
        self.space = leaves[OBSERVATION] if list(leaves) == [OBSERVATION] else spaces.Dict(leaves)
        self.advice = f"It gets {self.space}. Write it for that, and check features_extractor_kwargs."
        if not all(is_image(self.leaves[key]) for key in self.grids):
            self.advice += " SB3's extractors take pictures other than bytes only with policy.normalize_images=false."

    def unmasked(self, batch: Tensors) -> Any:
        """A batch of `space`."""
        inputs = {
            key: (channels_first if key in self.grids else features)(leaf, batch[key])
            for key, leaf in self.leaves.items()
        }
        return inputs if isinstance(self.space, spaces.Dict) else inputs[OBSERVATION]


def _extractor_leaf(leaf: spaces.Space) -> spaces.Box:
    if is_image(leaf):
        return spaces.Box(0, 255, conv_shape(leaf), np.uint8)
    return spaces.Box(-np.inf, np.inf, conv_shape(leaf) if is_grid(leaf) else (width(leaf),), np.float32)


class GraphInput(NamedTuple):
    """A packed batch of graphs, as the networks take it."""

    nodes: torch.Tensor  # (nodes, features)
    edges: torch.Tensor  # (edges, features), perhaps of width 0
    whole: torch.Tensor  # (graphs, features): goals and other graph-level features, perhaps of width 0
    structure: Structure
    mask: torch.Tensor | None  # (nodes,): true for the nodes that may be chosen
    allowed: torch.Tensor | None = None  # (graphs, actions): the same for a Discrete action of the whole graph


class GraphReader:
    """Sorts a space's leaves into node, edge and graph-level features."""

    space = spaces.Box(-1, 1, (1,), np.float32)  # a placeholder for SB3, since graph networks are sized by `widths`

    def __init__(self, space: spaces.Dict) -> None:
        if not has_graph(space):
            raise UsageError(
                "A graph policy needs a graph, and this env is flat with no entity layout. Use policy=mlp "
                "with buffer=rollout, replay or her, or describe the layout in env.entity_graph."
            )
        self.groups: list[dict[str, spaces.Space]] = [{}, {}, {}]  # of the nodes, the edges and the whole graph
        for key, leaf in space.items():
            if is_feature(key, leaf):
                self.groups[leaf.column if isinstance(leaf, NodeRows | EdgeRows) else 2][key] = leaf
        self.widths = [sum(map(width, group.values())) for group in self.groups]
        self.masked = isinstance(space.spaces.get(MASK), NodeRows)
        self.masks_actions = has_action_mask(space)

    def read(self, batch: Tensors) -> GraphInput:
        """Joins the leaves of each group into one matrix."""
        structure = Structure.of(batch)
        sizes = (batch[NODES].shape[0], structure.edge_index.shape[1], structure.n_nodes.shape[0])
        nodes, edges, whole = (
            torch.cat([features(leaf, batch[key]) for key, leaf in group.items()], dim=1)
            if group
            else batch[NODES].new_zeros((size, 0))
            for group, size in zip(self.groups, sizes, strict=True)
        )
        masks = (batch[MASK] != 0 if used else None for used in (self.masked, self.masks_actions))
        return GraphInput(nodes, edges, whole, structure, *masks)

    def read_parts(self, batch: Tensors, size: int) -> list[GraphInput]:
        """What `read` gives for each `size` graphs, a number that divides the batch's. It reads them all at once."""
        graph, totals = self.read(batch), batch[COUNTS].reshape(-1, size, 2).sum(1)
        (edge_index, graph_of_node, n_nodes), (nodes, edges) = graph.structure, totals.t().tolist()
        first_node = (totals[:, 0].cumsum(0) - totals[:, 0]).repeat_interleave(totals[:, 1])
        links, owners = (edge_index - first_node).split(edges, dim=1), (graph_of_node % size).split(nodes)
        structures = map(Structure, links, owners, n_nodes.split(size))
        masks = (
            [None] * len(nodes) if mask is None else mask.split(rows)
            for mask, rows in ((graph.mask, nodes), (graph.allowed, size))
        )
        leaves = graph.nodes.split(nodes), graph.edges.split(edges), graph.whole.split(size)
        return list(map(GraphInput, *leaves, structures, *masks))


READERS: dict[str, Any] = {"mlp": VectorReader, "cnn": ImageReader, "gnn": GraphReader}
