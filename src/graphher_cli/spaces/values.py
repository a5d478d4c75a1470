"""Values of nested spaces: casts that keep their meaning or refuse it, and their layout in NumPy's structured arrays.

Workers import this, so it must not import torch.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError

LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def cast(value: Any, dtype: Any, name: str = "it") -> np.ndarray:
    """Returns `value` as an array of `dtype`, and raises `ValueError` if an integer type would change it.

    Floats may round. An array that already has the dtype is not copied.
    """
    given = np.asarray(value)
    if given.dtype == dtype or np.dtype(dtype).kind == "f":
        return given.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):  # NaN is refused below
        result = given.astype(dtype)
    if (changed := result != given).any():
        raise ValueError(f"{name} holds {given[changed][0]}, which {result.dtype} would turn into {result[changed][0]}")
    return result


def read_value(space: Any, value: Any) -> Any:
    """Copies a value of `space` into the space's dtypes. A leaf's values may be stacked along leading axes.

    A discrete value outside its range raises `ValueError`, since its one-hot form would be all zeros.
    """
    if isinstance(space, spaces.Dict):
        return {key: read_value(child, value[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(read_value(child, part) for child, part in zip(space, value, strict=True))
    array = cast(value, space.dtype).copy()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choice = array.astype(np.int64) - space.start
        outside = (choice < 0) | (choice >= (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        if outside.any():
            raise ValueError(f"it holds {array[outside][0]}, which is not in {space}")
    return array


def env_action(space: Any, action: np.ndarray, leading: tuple[int, ...] = ()) -> np.ndarray:
    """Turns a policy's action into values of the leaf `space`, stacked along the axes `leading`.

    Policies count choices from 0, and give floats for every Box. An integer Box gets the nearest integers.
    """
    action = action.reshape((*leading, *space.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        action = action + space.start
    elif isinstance(space, spaces.Box) and space.dtype != np.float32:
        # A bound that was rounded to float32 may lie just outside the space.
        action = np.clip(action if space.dtype.kind == "f" else np.rint(action), space.low, space.high)
    return np.array(action, space.dtype)


def record_dtype(space: spaces.Space) -> np.dtype:
    """The aligned dtype that holds one value of `space`.

    A Dict becomes named fields. An inner Tuple whose members share a layout becomes a sub-array, so that
    one assignment reaches all of them; any other Tuple has the fields "0", "1" and so on. A bare leaf gives
    a sub-array dtype, which NumPy unfolds into trailing axes.
    """
    if space.dtype is not None and space.dtype.names:
        return space.dtype
    return _compile(space, "")


def _compile(space: spaces.Space, path: str) -> np.dtype:
    if isinstance(space, LEAF_TYPES):
        return np.dtype((space.dtype, space.shape))
    where = f"'{path}'" if path else "The space"
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise UsageError(
            f"{where} is a {type(space).__name__}, which has no fixed layout. Records hold Dict, Tuple, Box, "
            "Discrete, MultiDiscrete and MultiBinary spaces: pad or encode it as one of those."
        )
    if not members(space):
        raise UsageError(f"{where} is an empty {type(space).__name__}. Remove it or give it a member.")
    if isinstance(space, spaces.Dict) and not all(isinstance(key, str) and key for key in space.spaces):
        raise UsageError(f"{where} has the keys {list(space.spaces)}. Use non-empty strings as keys.")
    fields = [(str(key), _compile(member, _join(path, key))) for key, member in members(space)]
    first = fields[0][1]
    if path and isinstance(space, spaces.Tuple) and all(dtype == first for _, dtype in fields):
        return np.dtype((first.base, (len(fields), *first.shape)))
    return np.dtype(fields, align=True)


def members(space: Any) -> list[tuple[Any, spaces.Space]]:
    """Lists a Dict's keys or a Tuple's indices, each with its space."""
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _join(path: str, key: str | int) -> str:
    return f"{path}.{key}" if path else str(key)


def _member_views(space: Any, view: np.ndarray, batch_axes: int) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """Yields each member's key, its space and its view into `view`, whose first `batch_axes` axes are a batch's."""
    repeated = view.ndim > batch_axes  # a Tuple of like members, which is one sub-array
    for key, member in members(space):
        # The ellipsis keeps a scalar member a view instead of a copy.
        yield key, member, view[(*[slice(None)] * batch_axes, key, ...)] if repeated else view[str(key)]


def leaf_views(space: spaces.Space, record: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each leaf space with its view into a single record, in the order that Gymnasium flattens them."""
    if isinstance(space, LEAF_TYPES):
        yield space, record
        return
    for _, member, view in _member_views(space, record, batch_axes=0):
        yield from leaf_views(member, view)


def read_nested(space: spaces.Space, view: np.ndarray, batch_axes: int) -> Any:
    """Copies records out as dicts and tuples of contiguous arrays."""
    if isinstance(space, LEAF_TYPES):
        return view[()] if view.ndim == 0 and isinstance(space, spaces.Discrete) else view.copy()
    values = {
        key: read_nested(member, part, batch_axes) for key, member, part in _member_views(space, view, batch_axes)
    }
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def write_nested(space: spaces.Space, view: np.ndarray, value: Any, batch_axes: int, path: str = "") -> None:
    """Copies dicts and tuples into records, and names the place of any mismatch."""
    where = f"'{path}'" if path else "The value"
    if isinstance(space, LEAF_TYPES):
        if np.shape(value) != view.shape:
            raise UsageError(f"{where} has shape {np.shape(value)}. Its space needs {view.shape}.")
        view[...] = cast(value, view.dtype, where)
        return
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
            raise UsageError(f"{where} {found}. Its space needs the keys {list(space.spaces)}.")
    elif not isinstance(value, tuple | list | np.ndarray) or len(value) != len(members(space)):
        raise UsageError(f"{where} does not fit its space. Give a tuple of {len(members(space))} members.")
    for key, member, part in _member_views(space, view, batch_axes):
        write_nested(member, part, value[key], batch_axes, _join(path, key))
