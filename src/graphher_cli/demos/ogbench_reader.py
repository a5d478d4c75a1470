"""Reads OGBench's `.npz` files: arrays with a row for each frame, in which `terminals` marks each episode's last."""

import math
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from graphher_cli.demos.dataset import Misfit, reading
from graphher_cli.demos.frames import Frames, Table

HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class _Array:
    """An array in the archive, which is read piece by piece so that memory never holds it twice. It never unpickles."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.shape, self._by_columns, self.dtype = HEADER_READERS[np.lib.format.read_magic(file)](file)
        self._rest: np.ndarray | None = None

    def take(self, count: int) -> np.ndarray:
        """The next `count` rows."""
        if not self._by_columns:
            return self._read((count, *self.shape[1:]))
        rest = self._read(self.shape[::-1]).T if self._rest is None else self._rest
        rows, self._rest = np.split(rest, [count])
        return rows

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = bytearray(self._file.read(math.prod(shape) * self.dtype.itemsize))
        return np.frombuffer(data, self.dtype).reshape(shape)


def open_ogbench(source: str, path: Path) -> Frames:
    """The frames of the file at `path`."""
    with reading("the file"), zipfile.ZipFile(path) as archive:
        arrays = {name[:-4]: _Array(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}
        arrays = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf" and array.shape}
        if "terminals" not in arrays:
            raise Misfit(
                "it has no array of numbers named 'terminals'. Add one that is 1 at each episode's last frame."
            )
        count = arrays["terminals"].shape[0]
        lengths = np.diff(np.union1d(np.flatnonzero(arrays["terminals"].take(count).reshape(count)) + 1, [0, count]))
    if count == len(lengths):
        raise Misfit("it has no episode of two frames or more. Record some first.")

    def read(names: Collection[str]) -> Iterator[Table]:
        for name in sorted(names):
            if arrays[name].shape[0] != count:
                raise Misfit(
                    f"'{name}' has {arrays[name].shape[0]:,} rows, and 'terminals' {count:,}. Make them equal."
                )
        with zipfile.ZipFile(path) as archive:
            opened = {name: _Array(archive.open(f"{name}.npy")) for name in names}
            for number, length in enumerate(lengths.tolist()):
                yield Table(number, {name: array.take(length) for name, array in opened.items()})

    return Frames(
        source, {name: array.shape[1:] for name, array in arrays.items()}, len(lengths), count - len(lengths), read
    )
