"""Standardising graphs whose nodes come in kinds, such as the joints of several bodies."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.normalise import Normalise
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import dict_space, float_leaf
from graphher_cli.spaces.graphs import Rows, Structure, row_shape
from graphher_cli.spaces.keys import COUNTS, NODES

SAME_KIND = 1e-4  # labels this close differ by rounding alone
ANY_KIND = 0  # the slot that sees every row, and serves the kinds that are rare or new
FIRST_ROOM, MAX_KINDS = 64, 1_024  # Beyond that many kinds, a column that changes has been taken for a label.
MIN_ROWS = 30  # with fewer, a kind's own deviation could be near zero by chance


class MomentsByKind(torch.nn.Module):
    """Running means and variances of rows, kept apart for each distinct label."""

    labels: torch.Tensor  # (slots, label width)
    sums: torch.Tensor  # (slots, 3, width): of ones, of values and of their squares
    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, label_width: int, width: int, max_kinds: int, min_deviation: float) -> None:
        super().__init__()
        self.max_kinds, self.min_deviation = max_kinds, min_deviation
        slots = min(max_kinds, FIRST_ROOM) + 1
        self.register_buffer("labels", torch.zeros((slots, label_width), dtype=torch.float64))
        self.register_buffer("sums", torch.zeros((slots, 3, width), dtype=torch.float64))
        self.register_buffer("centre", torch.zeros((slots, width)))
        self.register_buffer("scale", torch.ones((slots, width)))

    def _resize(self, slots: int) -> None:
        for name, buffer in list(self.named_buffers()):
            resized = buffer.new_zeros((slots, *buffer.shape[1:]))
            resized[: len(buffer)] = buffer[:slots]
            setattr(self, name, resized)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Torch's place for a module's own way of loading. The stored statistics may have grown."""
        if prefix + "labels" in state_dict:
            self._resize(len(state_dict[prefix + "labels"]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def slots(self, labels: torch.Tensor) -> torch.Tensor:
        """Returns each label's slot, or `ANY_KIND` for a label that has none."""
        known = self.labels[1:]
        used = self.sums[1:, 0, 0] > 0
        # The nearest known label k has the greatest label · k - |k|² / 2, which needs one matrix product.
        halved_squares = torch.where(used, known.square().sum(1) / 2, torch.inf)
        nearest = (labels @ known.t() - halved_squares).argmax(1)
        same = (labels - known.index_select(0, nearest)).abs().amax(1) < SAME_KIND
        return torch.where(same & used.index_select(0, nearest), nearest + 1, ANY_KIND)

    def observe(self, labels: torch.Tensor, rows: torch.Tensor) -> None:
        """Takes in rows, each with its label."""
        rows = rows.double()
        self.pool(labels, torch.stack([torch.ones_like(rows), rows, rows.square()], dim=1))

    def pool(self, labels: torch.Tensor, sums: torch.Tensor) -> None:
        """Adds (rows, 3, width) sums to their labels' slots, and gives each new label a slot of its own."""
        self.sums[ANY_KIND] += sums.sum(0)
        while len(labels):
            slots = self.slots(labels)
            new = slots == ANY_KIND
            self.sums.index_add_(0, slots[~new], sums[~new])
            labels, sums = labels[new], sums[new]
            if not len(labels):
                break
            # The first row of an unknown kind takes a free slot, and the loop then places the others.
            free = int((self.sums[:, 0, 0] > 0).sum())
            if free > self.max_kinds:
                raise UsageError(
                    f"normalise_by_kind met more than {self.max_kinds:,} kinds. List every node column that changes "
                    "in its indices, or raise its max_kinds."
                )
            if free == len(self.sums):
                self._resize(2 * free - 1)
            self.labels[free], self.sums[free] = labels[0], sums[0]
            labels, sums = labels[1:], sums[1:]
        self.refresh()

    def refresh(self) -> None:
        """Recomputes `centre` and `scale`. A kind with too few rows gets those of all kinds together."""
        enough = self.sums[:, :1, :1] >= MIN_ROWS
        count, total, squares = torch.where(enough, self.sums, self.sums[ANY_KIND]).unbind(1)
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=self.min_deviation**2)
        self.centre.copy_(mean)
        self.scale.copy_(torch.where(count > 0, variance.rsqrt(), 1))

    def forward(self, labels: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Standardises each row by the statistics of its kind."""
        slots = self.slots(labels)
        return (rows - self.centre.index_select(0, slots)) * self.scale.index_select(0, slots)


class NormaliseByKind(Piece):
    """Standardises the node columns `indices` among nodes of one kind: those whose other columns are equal.

    The graph-level `keys` are standardised among graphs that have the same kinds of nodes. Statistics that span
    all kinds would flatten a hopper's sway beside a cheetah's gallop. They serve only kinds that are still rare.
    More than `max_kinds` kinds are refused.
    """

    places = ("input",)
    varying: torch.Tensor
    fixed: torch.Tensor

    def __init__(
        self,
        indices: list[int],
        keys: list[str] | None = None,
        max_kinds: Annotated[int, Field(gt=0, le=100_000)] = MAX_KINDS,
        clip: PositiveFloat = 5.0,
        min_deviation: PositiveFloat = 0.01,
    ) -> None:
        super().__init__()
        self.indices, self.keys, self.clip = indices, keys or [], clip
        self.max_kinds, self.min_deviation = max_kinds, min_deviation
        self.moments: Any = torch.nn.ModuleList()  # the nodes' statistics, then each key's

    def check_follows(self, earlier: Piece) -> None:
        """Refuses to follow a `normalise` of the nodes, which would keep changing the labels of their kinds."""
        if isinstance(earlier, Normalise) and (earlier.keys is None or NODES in earlier.keys):
            raise UsageError(
                f"Piece '{self.name}' tells kinds apart by node columns that '{earlier.name}' keeps rescaling. "
                f"Give it `before: {earlier.name}`."
            )

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Splits the node columns into changing and fixed ones, and sets up the statistics."""
        self.require(space, [NODES, *self.keys])
        (size,) = row_shape(space[NODES])
        self.require_indices(NODES, self.indices, size)
        varying = sorted({index % size for index in self.indices})
        fixed = [index for index in range(size) if index not in varying]
        if not (varying and fixed):
            raise UsageError(
                f"Piece '{self.name}' tells kinds apart by the node columns that are not in indices. "
                f"List some of the {size} columns, but not all."
            )
        for key in self.keys:
            leaf = space[key]
            if not isinstance(leaf, spaces.Box) or isinstance(leaf, Rows) or len(leaf.shape) != 1 or key == COUNTS:
                raise UsageError(f"Piece '{self.name}' takes only vectors of the whole graph. Drop '{key}' from keys.")
        self.register_buffer("varying", torch.tensor(varying), persistent=False)
        self.register_buffer("fixed", torch.tensor(fixed), persistent=False)
        widths = [(len(fixed), len(varying)), *((len(fixed) + 1, row_shape(space[key])[0]) for key in self.keys)]
        # An edit elsewhere in the pipeline must not lose statistics.
        if widths != [(kept.labels.shape[1], kept.sums.shape[2]) for kept in self.moments]:
            self.moments = torch.nn.ModuleList(MomentsByKind(*w, self.max_kinds, self.min_deviation) for w in widths)
        changed = {key: float_leaf(space[key], row_shape(space[key])) for key in (NODES, *self.keys)}
        return dict_space(space.spaces | changed)

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Standardises and clips. While `call.learning`, the batch updates the statistics first."""
        nodes = batch[NODES]
        kinds = nodes.index_select(1, self.fixed).double()
        parts = [(kinds, nodes.index_select(1, self.varying))]
        if self.keys:
            # A graph's label is the sum of its nodes' labels, and their number.
            structure = Structure.of(batch)
            totals = kinds.new_zeros((structure.n_nodes.shape[0], kinds.shape[1]))
            totals = totals.scatter_add(0, structure.graph_of_node[:, None].expand_as(kinds), kinds)
            graph_kinds = torch.cat([totals, structure.n_nodes[:, None].double()], dim=1)
            parts += [(graph_kinds, batch[key].float()) for key in self.keys]
        results = []
        for moments, part in zip(self.moments, parts, strict=True):
            if call.learning:
                moments.observe(*part)
            results.append(moments(*part).clamp(-self.clip, self.clip))
        results[0] = nodes.scatter(1, self.varying.expand_as(results[0]), results[0])
        return batch | dict(zip((NODES, *self.keys), results, strict=True))

    def reset_state(self) -> None:
        """Forgets every kind."""
        for moments in self.moments:
            moments.labels.zero_()
            moments.sums.zero_()
            moments.refresh()

    def merge_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Pools workers' statistics by label, since each may have given a kind another slot."""
        self.reset_state()
        for number, moments in enumerate(self.moments):
            every = [(state[f"moments.{number}.labels"], state[f"moments.{number}.sums"]) for state in states]
            for labels, sums in every:
                used = sums[1:, 0, 0] > 0
                moments.pool(labels[1:][used], sums[1:][used])
            moments.sums[ANY_KIND] = sum(sums[ANY_KIND] for _, sums in every)  # with the kinds that had no slot
            moments.refresh()
