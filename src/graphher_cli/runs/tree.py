"""Nested plain data, arrays and tensors in one file with no pickle: a zip of JSON and .npy members.

A value comes back equal and with its own type, or it is refused. Only tensors change: they come back on the CPU,
without gradients. In the JSON, an object with a key that starts with `$` stands for a type that JSON lacks.
"""

import base64
import json
import math
import sys
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graphher_cli.errors import UsageError, brief
from graphher_cli.runs.files import replacing

INLINE_BYTES = 1024  # Smaller arrays go into the JSON, since a zip member for each would be slow.
COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


class Damaged(Exception):
    """A file cannot be read, or is not what was written."""


class Unstorable(UsageError):
    """A value would not come back as it is. The message names the keys that lead to it."""


def require_storable(tree: Any) -> None:
    """Raises `Unstorable` if `save_tree` would, without writing anything."""
    _encode(tree, [], "")


def save_tree(path: Path, tree: Any) -> None:
    """Writes `tree` to `path`, whole or not at all."""
    arrays: list[np.ndarray] = []
    text = json.dumps(_encode(tree, arrays, ""), allow_nan=False)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("tree.json", text)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load_tree(path: Path) -> Any:
    """Reads what `save_tree` wrote. Raises `Damaged` if any byte of the data is off: every member has a checksum."""
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("tree.json"), object_hook=lambda node: _decode(node, archive))
    except MemoryError:
        raise
    except Exception as error:  # The zip and array readers raise many kinds of error on bad bytes.
        raise Damaged(brief(error)) from error


def _decode(node: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    """Turns one JSON object back into its value. What it contains has been decoded already."""
    if not next(iter(node), "").startswith("$"):
        return node
    match node:
        case {"$file": number}:
            with archive.open(f"{number}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is compared only at the member's end.
            return array
        case {"$bytes": data, "dtype": dtype, "shape": shape}:
            return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
        case {"$objects": items, "shape": shape}:
            return np.fromiter(items, object, len(items)).reshape(shape)
        case {"$scalar": array}:
            return array[()]
        case {"$tensor": array}:
            import torch  # Reports and sweeps read no tensor, and start quickly without it.

            return torch.from_numpy(array)
        case {"$float": text}:
            return float(text)
        case {"$binary": data}:
            return base64.b64decode(data)
        case {"$items": items}:
            return dict(items)
        case {"$ordered": mapping}:
            return OrderedDict(mapping)
    ((tag, items),) = node.items()
    return COLLECTIONS[tag](items)


def _encode(node: Any, arrays: list[np.ndarray], where: str) -> Any:
    """The JSON form of `node`, which the keys in `where` lead to. Large arrays are appended to `arrays`."""
    kind = type(node)  # Exact types only: a named tuple, an enum or a masked array would come back as its base.
    if node is None or kind in (bool, int, str):
        return node
    if kind is float:
        return node if math.isfinite(node) else {"$float": str(node)}
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in node):
            return {key: _encode(value, arrays, f"{where}.{key}") for key, value in node.items()}
        return {"$items": [_encode([key, value], arrays, f"{where}.{key}") for key, value in node.items()]}
    if kind is list:
        return [_encode(item, arrays, where) for item in node]
    if kind in COLLECTIONS.values():
        return {f"${kind.__name__}": _encode(list(node), arrays, where)}
    if kind is OrderedDict:
        return {"$ordered": _encode(dict(node), arrays, where)}
    if kind is bytes:
        return {"$binary": base64.b64encode(node).decode()}
    if isinstance(node, np.generic):
        return {"$scalar": _encode(np.asarray(node), arrays, where)}
    if "torch" in sys.modules and isinstance(node, sys.modules["torch"].Tensor):
        with suppress(TypeError):  # NumPy has no form for bfloat16 or sparse tensors.
            return {"$tensor": _encode(node.numpy(force=True), arrays, where)}
    if kind is np.ndarray and node.dtype == object:
        return {"$objects": _encode(list(node.flat), arrays, where), "shape": node.shape}
    if kind is np.ndarray and not node.dtype.hasobject:
        if node.nbytes <= INLINE_BYTES and not node.dtype.names:
            return {"$bytes": base64.b64encode(node.tobytes()).decode(), "dtype": node.dtype.str, "shape": node.shape}
        arrays.append(node)
        return {"$file": len(arrays) - 1}
    raise Unstorable(
        f"A checkpoint cannot hold the {kind.__name__} under '{where.rpartition('.')[2]}' (at {where[1:]}). "
        "If that is a key of the env's info, give its value as numbers, text, bytes, arrays, "
        "or plain lists, tuples, sets and dicts of those."
    )
