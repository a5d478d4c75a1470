"""First-in, first-out storage of rows, addressed by numbers that only ever grow."""

import math
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.goals.functions import Goals
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.features import frame_shape, is_image
from graphher_cli.spaces.graphs import Rows, has_graph, ranges, row_shape
from graphher_cli.spaces.keys import COUNTS, FIRST_ROWS, GOAL_KEYS

PART_BYTES = 2**26  # A ring's state comes in parts of at most this size, so that restoring can free them one by one.
BLOCK_BYTES = 2**20  # of frames


class Ring:
    """A circular array of the items numbered `start` to `end` - 1. It grows only when they no longer fit."""

    def __init__(self, dtype: Any, start: int = 0) -> None:
        self._allocate(1, np.dtype(dtype))
        self.start = self.end = start

    def _allocate(self, size: int, dtype: np.dtype) -> None:
        self.items = np.zeros(size, dtype)
        self._raw_items = _raw(self.items)

    def __len__(self) -> int:
        return self.end - self.start

    def append(self, items: np.ndarray, headroom: float = 2.0) -> None:
        """Adds items at the end. If the ring must grow, it grows to `headroom` times the size that it needs."""
        needed = len(self) + len(items)
        if needed > len(self.items):
            self._refill(self.held(), int(needed * headroom))
        at = self.end % len(self.items)
        before_wrap = min(len(items), len(self.items) - at)
        self._raw_items[at : at + before_wrap] = _raw(items)[:before_wrap]
        self._raw_items[: len(items) - before_wrap] = _raw(items)[before_wrap:]
        self.end += len(items)

    def _refill(self, parts: Iterable[np.ndarray], size: int) -> None:
        self._allocate(size, self.items.dtype)
        self.end = self.start
        for part in parts:
            self.append(part)

    def held(self) -> list[np.ndarray]:
        """Views of the items in order: two, since they may wrap round."""
        at = self.start % len(self.items)
        return [self.items[at : at + len(self)], self.items[: max(0, at + len(self) - len(self.items))]]

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """A copy of the items with these numbers."""
        size = len(self.items)
        if self.end > size:  # NumPy wraps by subtracting again and again, so whole laps are taken off first.
            numbers = numbers - self.start // size * size
        taken, dtype = self._raw_items.take(numbers, mode="wrap"), self.items.dtype
        return np.ndarray(taken.shape, dtype, taken) if dtype.names else taken  # `view` would check each field.

    def get_state(self) -> dict[str, Any]:
        """The items that it holds, as views."""
        parts = [part for held in self.held() for part in np.array_split(held, held.nbytes // PART_BYTES + 1)]
        return {"start": self.start, "parts": parts, "size": len(self.items)}

    def set_state(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Restores what `get_state` gave. With `consume`, each part leaves `state` as it is copied."""
        self.start = state["start"]
        parts = state.pop("parts") if consume else list(state["parts"])
        # With its old size the ring need not grow, and so copy itself, on the next append.
        self._refill((parts.pop(0) for _ in range(len(parts))), state["size"])


def _raw(items: np.ndarray) -> np.ndarray:
    """Structured items as opaque bytes, which NumPy copies whole and not field by field."""
    return items.view((np.void, items.itemsize)) if items.dtype.names else items


class FrameStore:
    """Frames of one shape, numbered in the order of their arrival, and dropped in that order.

    They lie in small blocks. One large array would need room for itself twice while it grows.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.frame_bytes = math.prod(shape)
        self._per_block = max(BLOCK_BYTES // self.frame_bytes, 1)
        self._blocks: dict[int, np.ndarray] = {}  # Frame n is in block n // `_per_block`.
        self.start = self.end = 0

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def nbytes(self) -> int:
        """The memory that is allocated."""
        return len(self._blocks) * self._per_block * self.frame_bytes

    def add(self, frames: np.ndarray, seen: dict[bytes, int]) -> list[int]:
        """Returns the numbers of `frames`. Only those that are not in `seen` are stored, and are added to that."""
        numbers = []
        for frame in frames:
            number = seen.setdefault(frame.tobytes(), self.end)
            if number == self.end:
                block, place = divmod(number, self._per_block)
                if block not in self._blocks:
                    self._blocks[block] = np.zeros((self._per_block, *self.shape), np.uint8)
                self._blocks[block][place] = frame
                self.end += 1
            numbers.append(number)
        return numbers

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """A copy of these frames."""
        frames = np.empty((len(numbers), *self.shape), np.uint8)
        for row, number in enumerate(numbers.tolist()):
            frames[row] = self._blocks[number // self._per_block][number % self._per_block]
        return frames

    def drop_before(self, number: int) -> None:
        """Frees the blocks that hold only earlier frames."""
        for block in range(self.start // self._per_block, number // self._per_block):
            del self._blocks[block]
        self.start = number

    def get_state(self) -> dict[str, Any]:
        """The frames that it holds, without a copy."""
        return {"start": self.start, "end": self.end, "per_block": self._per_block, "blocks": dict(self._blocks)}

    def set_state(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Restores what `get_state` gave. With `consume`, it takes the blocks over instead of copying them."""
        self.start, self.end, self._per_block = state["start"], state["end"], state["per_block"]
        self._blocks = {number: block if consume else block.copy() for number, block in state["blocks"].items()}


class Table:
    """Rows of a one-level Dict space. Of a graph, only the real nodes and edges are kept.

    With `share_frames`, an image's row holds the numbers of its frames, and equal frames within one `append` are
    stored once. That covers frame stacks, whoever made them, and pictures of goals.
    """

    def __init__(self, space: spaces.Dict, share_frames: bool = False) -> None:
        self.space = space
        shapes = {key: frame_shape(leaf) for key, leaf in space.items() if share_frames and is_image(leaf)}
        stores = {shape: FrameStore(shape) for shape in shapes.values()}
        self._frames_of = {key: stores[shape] for key, shape in shapes.items()}
        self._frame_stores = list(stores.values())
        self.ragged = has_graph(space)
        # Ring 0 has an item for each row. With graphs, ring 1 has one for each node and ring 2 one for each edge.
        self._ring_of = {key: leaf.column + 1 if isinstance(leaf, Rows) else 0 for key, leaf in space.items()}
        fields: list[list[Any]] = [[(FIRST_ROWS, np.int64, (2,))], [], []] if self.ragged else [[]]
        for key, leaf in space.items():
            # Networks read float32. Goals keep their precision, since rewards compare them with thresholds.
            dtype = np.float32 if leaf.dtype == np.float64 and key not in GOAL_KEYS else leaf.dtype
            shape = row_shape(leaf)
            if key in shapes:
                dtype, shape = np.dtype(np.int64), (math.prod(shape) // math.prod(shapes[key]),)
            fields[self._ring_of[key]].append((key, dtype, shape))
        self.rings = [Ring(np.dtype(ring_fields)) for ring_fields in fields]

    @property
    def rows(self) -> Ring:
        """The ring that has one item for each row."""
        return self.rings[0]

    @property
    def nbytes(self) -> int:
        """The memory that is allocated, spare room included."""
        return sum(ring.items.nbytes for ring in self.rings) + sum(store.nbytes for store in self._frame_stores)

    @property
    def used_bytes(self) -> int:
        """The memory that its rows fill."""
        in_rings = sum(len(ring) * ring.items.itemsize for ring in self.rings)
        return in_rings + sum(len(store) * store.frame_bytes for store in self._frame_stores)

    def append(self, columns: Mapping[str, np.ndarray], count: int, headroom: float = 2.0) -> None:
        """Adds `count` rows from packed columns. A column that is left out, or is too short, is filled with zeros."""
        sizes = [count, *(columns[COUNTS].sum(0) if self.ragged else ())]
        blocks = [np.zeros(size, ring.items.dtype) for size, ring in zip(sizes, self.rings, strict=True)]
        for key, values in {**columns, **self._store_frames(columns, count)}.items():
            blocks[self._ring_of[key]][key][: len(values)] = values
        if self.ragged:
            counts = columns[COUNTS].astype(np.int64)
            blocks[0][FIRST_ROWS] = counts.cumsum(0) - counts + [ring.end for ring in self.rings[1:]]
        for ring, block in zip(self.rings, blocks, strict=True):
            ring.append(block, headroom)

    def _store_frames(self, columns: Mapping[str, np.ndarray], count: int) -> Arrays:
        """Each image's frame numbers. They are given out row by row, so the first row holds the lowest."""
        numbers: dict[str, list[list[int]]] = {key: [] for key in self._frames_of}
        seen: dict[FrameStore, dict[bytes, int]] = {store: {} for store in self._frame_stores}
        for row in range(count if numbers else 0):
            for key, store in self._frames_of.items():
                numbers[key].append(store.add(columns[key][row].reshape(-1, *store.shape), seen[store]))
        return {key: np.array(rows) for key, rows in numbers.items()}

    def drop_before(self, number: int) -> None:
        """Frees the rows before `number`, with their nodes, edges and frames. No later row may share those frames."""
        for store in self._frame_stores:
            first = self.rows.take(np.array([number]))
            lowest = min(int(first[key].min()) for key, own in self._frames_of.items() if own is store)
            store.drop_before(store.end if number == self.rows.end else lowest)
        if self.ragged:
            firsts = self.rows.take(np.array([number]))[FIRST_ROWS][0]
            for ring, first in zip(self.rings[1:], firsts, strict=True):
                ring.start = ring.end if number == self.rows.end else int(first)
        self.rows.start = number

    def take(self, numbers: np.ndarray, keys: Collection[str]) -> Arrays:
        """Packed copies of these columns of these rows."""
        rows = TableRows(self, numbers)
        return {key: rows[key] for key in keys}

    def put(self, numbers: np.ndarray, key: str, values: np.ndarray) -> None:
        """Overwrites a column that has one value for each row."""
        self.rows.items[key][numbers % len(self.rows.items)] = values

    def get_state(self) -> list[dict[str, Any]]:
        """The rows that it holds, as views."""
        return [part.get_state() for part in self._parts()]

    def set_state(self, state: list[dict[str, Any]], *, consume: bool = False) -> None:
        """Restores what `get_state` gave."""
        for part, part_state in zip(self._parts(), state, strict=True):
            part.set_state(part_state, consume=consume)

    def _parts(self) -> list[Ring | FrameStore]:
        return [*self.rings, *self._frame_stores]


class TableRows:
    """A packed copy of some rows of a table, by column. Each ring is read once, when a column first needs it."""

    def __init__(self, table: Table, numbers: np.ndarray) -> None:
        self.numbers = numbers
        self._table = table
        self._blocks: dict[int, np.ndarray] = {}
        self._images: Arrays = {}

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._table._frames_of:
            return self._column(key)
        if key not in self._images:
            frames = self._table._frames_of[key].take(self._column(key).ravel())
            self._images[key] = frames.reshape(len(self.numbers), *row_shape(self._table.space[key]))
        return self._images[key]

    def _column(self, key: str) -> np.ndarray:
        ring = self._table._ring_of[key]
        if ring not in self._blocks:
            numbers = self.numbers
            if ring:  # Ring 0 says where each graph's nodes and edges are.
                counts = self[COUNTS]
                numbers = ranges(self._blocks[0][FIRST_ROWS][:, ring - 1], counts[:, ring - 1])
            self._blocks[ring] = self._table.rings[ring].take(numbers)
        return self._blocks[ring][key]

    def goals(self, key: str) -> Goals:
        """A view of the column of achieved or desired goals."""
        return Goals(self[key], self[COUNTS][:, 0] if self._table._ring_of[key] else None)


def unpad(space: spaces.Dict, padded: Mapping[str, np.ndarray], index: int) -> Arrays:
    """A copy of one env's part of a vector env's arrays, as a packed batch of one."""
    return {
        key: values[index, : padded[COUNTS][index, leaf.column]].copy()
        if isinstance(leaf := space.spaces[key], Rows)
        else values[index : index + 1].copy()
        for key, values in padded.items()
    }


def join(batches: list[Arrays]) -> Arrays:
    """Packed batches end to end. Later ones may lack keys that the first has."""
    return {key: np.concatenate([batch[key] for batch in batches if key in batch]) for key in batches[0]}


def cut(space: spaces.Dict, observed: Container[str], columns: Arrays, start: int, stop: int) -> Arrays:
    """Views of steps `start` to `stop` - 1 of an episode's packed columns, with one more row of the `observed` keys."""
    totals = np.pad(columns[COUNTS].cumsum(0), ((1, 0), (0, 0))) if COUNTS in columns else np.zeros(0)
    part = {}
    for key, values in columns.items():
        first, end = start, stop + 1 if key in observed else stop
        if isinstance(leaf := space[key], Rows):
            first, end = totals[[first, end], leaf.column]
        part[key] = values[first:end]
    return part
