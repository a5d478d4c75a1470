"""Graphs as arrays: padded in transit, packed at rest and in the network.

An observation is a one-level dict. A graph adds the keys of `graph_spaces`, and any `NodeRows` or `EdgeRows` leaf
has a row per node or edge. Padded, such a leaf is (limit, ...) and only its first rows are real. Packed,
a batch holds the real rows of all its graphs end to end, and `COUNTS` says where each graph stops.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import COUNTS, EDGES, LINKS, MASK, NODES, STRUCTURE_KEYS
from graphher_cli.spaces.tasks import TaskIndex

if TYPE_CHECKING:
    from torch_geometric.data import Batch as PygBatch

HOST = (torch.device("cpu"), "cpu")
SIGNED = {np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}  # Torch has few operations on these two.
MAX_VALUES = 50_000_000  # in one array of one observation, whose space alone then takes half a gigabyte


def require_modest_leaf(shape: tuple[int, ...], fix: str) -> None:
    """Refuses a leaf of absurd size before its space is made, since a Box holds its bounds as whole arrays."""
    if math.prod(shape) > MAX_VALUES:
        raise UsageError(f"An observation would hold an array of shape {shape}, over {MAX_VALUES:,} values. {fix}")


class Rows(spaces.Box):
    """A Box whose first axis is padding: its size is a limit, and no weight may depend on it."""

    column: int  # the column of COUNTS that says how many rows are real

    @classmethod
    def of(cls, limit: int, row_shape: tuple[int, ...], dtype: Any = np.float32) -> Rows:
        """Makes a space of up to `limit` unbounded rows of the given shape."""
        require_modest_leaf((limit, *row_shape), "Use smaller graphs, or lower env.max_nodes and env.max_edges.")
        return cls(*widest_bounds(dtype), (max(limit, 1), *row_shape), dtype)


class NodeRows(Rows):
    """A row per node. As an action space, an integer dtype means one discrete choice per node."""

    column = 0


class EdgeRows(Rows):
    """A row per edge."""

    column = 1


class NodeChoice(spaces.Discrete):
    """The action of choosing one node."""


class ActionMask(spaces.Box):
    """A value for each choice of a Discrete or MultiDiscrete action, which is nonzero if the choice is allowed."""


def has_action_mask(space: spaces.Space) -> bool:
    """Whether an encoded observation space holds the mask of an action that is not the choice of a node."""
    return isinstance(space, spaces.Dict) and isinstance(space.spaces.get(MASK), ActionMask)


def require_mask_kept(given: spaces.Space, returned: spaces.Space, place: str) -> None:
    """Refuses a pipeline whose output has lost the action mask of its input."""
    if has_action_mask(given) and not has_action_mask(returned):
        raise UsageError(
            f"pipeline.{place} drops or changes '{MASK}', so the policy could take illegal actions. Keep that key out "
            "of its pieces, or set env.mask_actions=false."
        )


def widest_bounds(dtype: Any) -> tuple[float, float]:
    """Returns the lowest and the highest value that a Box of this dtype can hold."""
    if np.issubdtype(dtype, np.integer):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if np.dtype(dtype) == np.bool_ else (-np.inf, np.inf)


def graph_spaces(max_nodes: int, max_edges: int, node_width: int, edge_width: int = 0) -> dict[str, spaces.Space]:
    """The leaves that one graph adds to an observation space."""
    leaves: dict[str, spaces.Space] = {
        NODES: NodeRows.of(max_nodes, (node_width,)),
        LINKS: EdgeRows.of(max_edges, (2,), np.int32),
        COUNTS: spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32),
    }
    if edge_width:
        leaves[EDGES] = EdgeRows.of(max_edges, (edge_width,))
    return leaves


def has_graph(space: spaces.Space) -> bool:
    """Whether an encoded observation space holds a graph."""
    return isinstance(space, spaces.Dict) and COUNTS in space.spaces


def row_shape(leaf: spaces.Space) -> tuple[int, ...]:
    """The shape of a leaf's packed array, less the first axis."""
    shape = leaf.shape or ()
    return shape[1:] if isinstance(leaf, Rows) else shape


def is_feature(key: str, leaf: spaces.Space) -> bool:
    """Whether a network reads this leaf as input. Links, counts and masks only give structure."""
    if isinstance(leaf, TaskIndex):
        return False
    return key not in STRUCTURE_KEYS or (key == MASK and not isinstance(leaf, Rows | ActionMask))


class Structure(NamedTuple):
    """What message passing and pooling need to know of a packed batch."""

    edge_index: torch.Tensor  # (2, edges), numbered across the batch
    graph_of_node: torch.Tensor  # (nodes,)
    n_nodes: torch.Tensor  # (graphs,)

    @classmethod
    def of(cls, batch: Mapping[str, torch.Tensor]) -> Structure:
        """Derives the structure from a packed batch's counts and links."""
        counts, links = batch[COUNTS], batch[LINKS]
        if counts.shape[0] == 1:  # export needs this branch, in which no shape depends on a value
            edge_index = links.long().t()
            return cls(edge_index, edge_index.new_zeros(batch[NODES].shape[0]), counts.long()[:, 0])
        if counts.device in HOST:
            return cls._on_host(counts.numpy(), links.numpy())
        n_nodes, n_edges = counts.long().unbind(1)
        first_node = (n_nodes.cumsum(0) - n_nodes).index_select(0, torch.repeat_interleave(n_edges))
        return cls(links.long().t().contiguous() + first_node, torch.repeat_interleave(n_nodes), n_nodes)

    @classmethod
    def _on_host(cls, counts: np.ndarray, links: np.ndarray) -> Structure:
        """Does what `of` does in NumPy, whose calls cost a fraction of torch's at these sizes."""
        n_nodes, n_edges = counts.T.astype(np.int64, order="C")
        edge_index = links.T.astype(np.int64, order="C")
        edge_index += (n_nodes.cumsum() - n_nodes).repeat(n_edges)
        return cls(*map(torch.from_numpy, (edge_index, np.arange(len(n_nodes)).repeat(n_nodes), n_nodes)))


class Batch(dict[str, torch.Tensor]):
    """Packed observations. The type tells a policy that there is no padding to strip."""

    def pyg(self) -> PygBatch:
        """The graphs as a PyTorch Geometric batch, sharing this batch's feature tensors."""
        structure = Structure.of(self)
        # Each has the row at which every graph starts, and then the end.
        node_starts, edge_starts = torch.constant_pad_nd(self[COUNTS].t().cumsum(1), (1, 0))
        batch = copy.copy(_empty_pyg_batch())
        batch["x"] = self[NODES]
        batch["edge_index"] = structure.edge_index
        batch["batch"] = structure.graph_of_node
        batch["ptr"] = node_starts
        if EDGES in self:
            batch["edge_attr"] = self[EDGES]
        # `to_data_list` and indexing need the two tables that `from_data_list` would have left.
        batch._slice_dict = {"x": node_starts, "edge_index": edge_starts, "edge_attr": edge_starts}
        batch._inc_dict = {"x": None, "edge_index": node_starts[:-1], "edge_attr": None}
        return batch


@cache
def _empty_pyg_batch() -> PygBatch:
    """Returns a batch to copy from. PyG's constructor is slow, since it reads signatures on every call."""
    from torch_geometric.data import Batch as PygBatch

    return PygBatch()


def to_tensor(array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
    """Converts an array. Floats become float32, and integers stay exact, as indices must."""
    dtype = np.float32 if array.dtype.kind == "f" else SIGNED.get(array.dtype, array.dtype)
    if array.ndim == 2 and array.size > 1024 and array.strides[1] == array.itemsize != array.strides[0]:
        # The rows of a record's field lie apart. NumPy copies each as one opaque item in a third of the time.
        rows = array.view((np.void, array.shape[1] * array.itemsize))
        array = np.ascontiguousarray(rows).view(array.dtype)
    # One row of a record's field counts as contiguous, yet keeps the record's stride, which torch refuses.
    copied = None if array.ndim and len(array) > 1 and array.size else True
    tensor = torch.from_numpy(np.array(array, dtype, order="C", copy=copied))
    return tensor if device in HOST else tensor.to(device)


def real_rows(counts: Any, limit: int) -> Any:
    """Returns a (graphs, limit) mask that is true for real rows and false for padding."""
    rows = np.arange(limit) if isinstance(counts, np.ndarray) else torch.arange(limit, device=counts.device)
    return rows < counts[:, None]


def pack(space: spaces.Dict, padded: Mapping[str, Any], device: torch.device | str = "cpu") -> Batch:
    """Strips the padding, of whatever size, from a batch of observations. Arrays become tensors on `device`."""
    if not all(isinstance(value, np.ndarray) for value in padded.values()):
        padded = {key: to_tensor(v, device) if isinstance(v, np.ndarray) else v for key, v in padded.items()}
    batch = Batch()
    for key, value in padded.items():
        leaf = space.spaces.get(key)
        if isinstance(leaf, Rows):
            value = value[real_rows(padded[COUNTS][:, leaf.column], value.shape[1])]
        elif leaf is not None and leaf.shape == () and value.ndim == 2:  # SB3's buffers give scalars an axis
            value = value[:, 0]
        if isinstance(value, np.ndarray):  # It is converted last, since NumPy selects rows at a fraction of the cost.
            batch[key] = to_tensor(value, device)
        else:
            batch[key] = value.float() if value.dtype == torch.float64 else value
    return batch


def pad_rows(rows: torch.Tensor, counts: torch.Tensor, limit: int, fill: float = 0) -> torch.Tensor:
    """Pads packed (rows, ...) values to (graphs, limit, ...)."""
    padded = rows.new_full((counts.shape[0], limit, *rows.shape[1:]), fill)
    padded[real_rows(counts, limit)] = rows
    return padded


def split(space: spaces.Dict, batch: Mapping[str, torch.Tensor], size: int) -> list[Batch]:
    """Cuts a packed batch into views of `size` observations each."""
    totals: list[list[int]] = []
    if COUNTS in batch:
        totals = torch.stack([part.sum(0) for part in batch[COUNTS].split(size)]).t().tolist()
    parts = {
        key: value.split(totals[leaf.column] if isinstance(leaf := space.spaces.get(key), Rows) else size)
        for key, value in batch.items()
    }
    return [Batch(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenates `arange(start, start + length)` for each start and length."""
    lengths = lengths.astype(np.int64)  # cast here, or each operation below would cast again
    rows = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return rows + np.arange(len(rows))
