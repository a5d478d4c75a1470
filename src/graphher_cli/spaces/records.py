"""`RecordSpace`: a nested observation as one structured array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.values import leaf_views, read_nested, record_dtype, write_nested

__all__ = ["RecordSpace", "record_dtype"]


@dataclass(frozen=True)
class _ScalarGroup:
    """A record's scalars that share a dtype, and are all categorical or all not.

    Checking or flattening a record then costs one gather for each group, and not one for each leaf.
    """

    dtype: np.dtype
    # These have an entry for each scalar.
    source: np.ndarray  # its position in the record, read as an array of `dtype`
    plain: np.ndarray  # its position in `flat`
    low: np.ndarray
    high: np.ndarray
    # These have an entry for each column that `flatten` gives.
    encoded: np.ndarray  # the column
    encoded_source: np.ndarray  # the scalar that it shows
    categories: np.ndarray | None = None  # the value that sets it, if it is one-hot


def _bounds(leaf: Any) -> tuple[Any, Any]:
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return 0, 1
    return leaf.start, leaf.start + ((leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1)


def _group_scalars(nested: spaces.Space, dtype: np.dtype) -> list[_ScalarGroup]:
    record = np.zeros((), dtype)
    groups: dict[tuple[np.dtype, bool], list[list[np.ndarray]]] = {}
    plain = encoded = 0  # where the next leaf starts in `flat` and in `flatten`
    for leaf, view in leaf_views(nested, record):
        categorical = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        low, high = (np.broadcast_to(bound, view.shape).ravel() for bound in _bounds(leaf))
        steps = np.arange(view.size)
        widths = (high - low).astype(np.intp) + 1 if categorical else np.ones_like(steps)
        # Alignment makes every offset a whole number of items.
        source = (view.ctypes.data - record.ctypes.data) // view.itemsize + steps
        columns = np.arange(widths.sum())
        # The parts are in the order of the fields of `_ScalarGroup`.
        parts = [source, plain + steps, low, high, encoded + columns, source.repeat(widths)]
        if categorical:
            parts.append(columns + (low.astype(np.intp) + widths - widths.cumsum()).repeat(widths))
        groups.setdefault((view.dtype, categorical), []).append(parts)
        plain += view.size
        encoded += len(columns)
    return [_ScalarGroup(key[0], *map(np.concatenate, zip(*rows, strict=True))) for key, rows in groups.items()]


class RecordSpace(spaces.Space[Any]):
    """A nested Dict or Tuple space whose values are structured arrays with named, zero-copy views.

    A record is a 0-d array of `dtype`, and a batch is an array of any other shape. Declare repeated parts as
    an inner Tuple of like spaces: `record["neighbors"]["x"] = 10` then sets every neighbour's x.
    """

    dtype: np.dtype

    def __init__(self, nested: spaces.Space, seed: int | None = None) -> None:
        if not isinstance(nested, spaces.Dict | spaces.Tuple):
            raise UsageError(
                f"RecordSpace needs a Dict or Tuple space, not a {type(nested).__name__}. "
                "Wrap it in gymnasium.spaces.Dict."
            )
        self.nested: spaces.Space = nested
        super().__init__((), record_dtype(nested), seed)
        views = [view for _, view in leaf_views(nested, self.blank())]
        self._common_dtype = np.result_type(*{view.dtype for view in views})
        self._plain_size = sum(view.size for view in views)
        self._encoded_size = spaces.flatdim(nested)

    @cached_property
    def _groups(self) -> list[_ScalarGroup]:
        return _group_scalars(self.nested, self.dtype)

    @property
    def is_np_flattenable(self) -> bool:
        """Always true, since every leaf has a fixed size."""
        return True

    def seed(self, seed: Any = None) -> Any:
        """Seeds `nested`, from which samples are drawn."""
        super().seed(seed if isinstance(seed, int) else None)
        return self.nested.seed(seed)

    def sample(self, mask: Any = None, probability: Any = None) -> np.ndarray:
        """A random record. Masks and probabilities take the form that `nested` expects."""
        return self.from_dict(self.nested.sample(mask=mask, probability=probability))

    def contains(self, x: Any) -> bool:
        """Whether `x` is a single record of this layout, with every leaf within its bounds."""
        if not isinstance(x, np.ndarray | np.void) or x.dtype != self.dtype or x.shape != ():
            return False
        for group in self._groups:
            values = self._items(x, group.dtype).take(group.source)
            if not ((values >= group.low) & (values <= group.high)).all():
                return False
        return True

    def blank(self, shape: int | tuple[int, ...] = ()) -> np.ndarray:
        """Zeroed records to fill in. Zero may lie outside a leaf's bounds."""
        return np.zeros(shape, self.dtype)

    def from_dict(self, value: Any, shape: int | tuple[int, ...] = ()) -> np.ndarray:
        """The record for a value of `nested`, or a batch if every leaf has the leading axes `shape`."""
        records = self.blank(shape)
        write_nested(self.nested, records, value, records.ndim)
        return records

    def to_dict(self, records: np.ndarray | np.void) -> Any:
        """A copy as a value of `nested`. A batch's axes lead in every leaf."""
        self._require(records)
        return read_nested(self.nested, np.asarray(records), records.ndim)

    def stack(self, records: Sequence[np.ndarray | np.void]) -> np.ndarray:
        """Equally shaped records as one batch, like `np.stack`."""
        shape = records[0].shape if len(records) else ()
        for record in records:
            self._require(record)
            if record.shape != shape:
                raise UsageError(f"Cannot stack the shapes {shape} and {record.shape}. Give equal shapes.")
        data = bytearray().join([record.tobytes() for record in records])
        return np.ndarray((len(records), *shape), self.dtype, data)

    def store(self, batch: np.ndarray, index: Any, records: np.ndarray | np.void) -> None:
        """`batch[index] = records`, but refusing other layouts, which NumPy would match up by position."""
        self._require(batch)
        self._require(records)
        batch[index] = records

    def gather(self, batch: np.ndarray, indices: Any) -> np.ndarray:
        """A copy of the rows `indices` of a batch, at a cost that does not grow with the number of fields."""
        self._require(batch)
        return batch.take(indices, axis=0)

    def flat(self, records: np.ndarray | np.void) -> np.ndarray:
        """Every scalar along one last axis: a view if all leaves share a dtype, else a promoted copy."""
        self._require(records)
        if all(group.dtype == self._common_dtype for group in self._groups):
            return self._items(records, self._common_dtype)
        result = np.empty((*records.shape, self._plain_size), self._common_dtype)
        for group in self._groups:
            result[..., group.plain] = self._items(records, group.dtype).take(group.source, axis=-1)
        return result

    def flatten(self, records: np.ndarray | np.void) -> np.ndarray:
        """What `gymnasium.spaces.flatten` gives for `nested`, with one-hot categories. Takes batches too."""
        self._require(records)
        result = np.zeros((*records.shape, self._encoded_size), self._common_dtype)
        # Transposed, so that one record gets NumPy's quick indexing of a first axis.
        columns = result.T
        data = records.tobytes()
        for group in self._groups:
            items = np.frombuffer(data, group.dtype)
            if records.ndim:
                items = items.reshape(*records.shape, self.dtype.itemsize // group.dtype.itemsize).T
            if group.categories is None:
                columns[group.encoded] = items[group.encoded_source].astype(self._common_dtype)
                continue
            hot = group.categories == items[group.encoded_source].T
            if np.count_nonzero(hot) != len(group.source) * records.size:
                raise UsageError("A discrete field is out of range. Set it before flattening the record.")
            columns[group.encoded] = hot.T.astype(self._common_dtype)
        return result

    def to_jsonable(self, sample_n: Any) -> Any:
        """Converts records to JSON data, in the form that `nested` uses."""
        return self.nested.to_jsonable([self.to_dict(record) for record in sample_n])

    def from_jsonable(self, sample_n: Any) -> list[np.ndarray]:
        """Converts the result of `to_jsonable` back to records."""
        return [self.from_dict(value) for value in self.nested.from_jsonable(sample_n)]

    def _require(self, records: Any) -> None:
        dtype = getattr(records, "dtype", None)
        if dtype is not self.dtype and (dtype is None or dtype != self.dtype):
            raise UsageError(
                f"Got a {type(records).__name__} that is not a record of this space. "
                "Make records with its blank, sample or from_dict."
            )

    @staticmethod
    def _items(records: np.ndarray | np.void, dtype: np.dtype) -> np.ndarray:
        return np.asarray(records)[..., None].view(dtype)

    def __eq__(self, other: object) -> bool:
        # Dict spaces are equal whatever their key order, but the order decides the layout.
        return isinstance(other, RecordSpace) and self.dtype == other.dtype and self.nested == other.nested

    def __repr__(self) -> str:
        return f"RecordSpace({self.nested!r})"


# Gymnasium's own functions then accept a `RecordSpace`.
spaces.flatdim.register(RecordSpace, lambda space: spaces.flatdim(space.nested))
spaces.flatten.register(RecordSpace, RecordSpace.flatten)
spaces.unflatten.register(RecordSpace, lambda space, x: space.from_dict(spaces.unflatten(space.nested, x)))
spaces.flatten_space.register(RecordSpace, lambda space: spaces.flatten_space(space.nested))
