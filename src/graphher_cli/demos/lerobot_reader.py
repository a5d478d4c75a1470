"""Reads LeRobot's datasets of v2.1 and v3.0, with pyarrow and ffmpeg.

`meta/info.json` names the columns and the paths. In v2.1 each episode has a Parquet file and videos of its own, and a
line in `meta/episodes.jsonl`. In v3.0 episodes share those files, and `meta/episodes/` says where each one is.
"""

import io
import itertools
import json
import os
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image

from graphher_cli.demos.dataset import Misfit, optional_module, reading
from graphher_cli.demos.frames import Frames, Table
from graphher_cli.spaces.codec import Arrays

VERSIONS = ("v2.0", "v2.1", "v3.0")
PICTURES = ("image", "video")
EPISODE = "episode_index"
LAST = "last/"  # The columns of `meta/episodes/` that begin so hold the observation after an episode's last frame.
BATCH_ROWS, PICTURE_ROWS = 16_384, 256
Row = dict[str, Any]


def open_lerobot(source: str, root: Path) -> Frames:
    """The frames of the dataset in the folder `root`."""
    parquet = optional_module("pyarrow.parquet")
    with reading("'meta/info.json'"):
        info = json.loads((root / "meta/info.json").read_bytes())
        if (version := info["codebase_version"]) not in VERSIONS:
            raise Misfit(f"it is of LeRobot {version!r:.20}. Convert it to v3.0 with LeRobot's own script.")
        kinds = {name: feature["dtype"] for name, feature in info["features"].items()}
        shapes = {name: tuple(map(int, feature["shape"])) for name, feature in info["features"].items()}
        # Some datasets declare their pictures channels first, although all are stored alike.
        shapes |= {name: (*s[1:], 3) for name, s in shapes.items() if kinds[name] in PICTURES and s[0] == 3 != s[2]}
    with reading("the list of episodes in 'meta'"):
        if version == "v3.0":
            files = [parquet.ParquetFile(path) for path in sorted(root.glob("meta/episodes/*/*.parquet"))]
            wanted = ([name for name in file.schema_arrow.names if not name.startswith("stats/")] for file in files)
            episodes = [row for file, names in zip(files, wanted, strict=True) for row in file.read(names).to_pylist()]
        else:
            episodes = [
                json.loads(line) for line in (root / "meta/episodes.jsonl").read_bytes().splitlines() if line.strip()
            ]
        episodes.sort(key=lambda episode: episode[EPISODE])
        has_last = all(
            any(key.startswith(LAST) and value is not None for key, value in one.items()) for one in episodes
        )
        n_steps = sum(episode["length"] - (not has_last) for episode in episodes)
    if n_steps <= 0:
        raise Misfit("'meta' lists no episode of two frames or more. Record some, and finalise the dataset.")
    videos = [name for name, kind in kinds.items() if kind == "video"]

    def read(names: Collection[str]) -> Iterator[Table]:
        stored = {name: shapes[name] for name in names if name not in videos}
        for path, group in itertools.groupby(episodes, lambda episode: _path(root, info, episode)):
            in_file = _episodes_in(parquet.ParquetFile(path, pre_buffer=False), stored)
            for episode in group:
                number, length = episode[EPISODE], episode["length"]
                columns = next((columns for index, columns in in_file if index == number), {EPISODE: np.empty(0)})
                for name in set(names) - stored.keys():
                    start = episode.get(f"videos/{name}/from_timestamp", 0) - 0.25 / info["fps"]
                    columns[name] = _decoded(_path(root, info, episode, name), start, length, shapes[name])
                for name, values in columns.items():
                    if len(values) != length:
                        raise Misfit(
                            f"episode {number} has {len(values)} frames of '{name}', where 'meta' lists {length}. "
                            "Restore its files, or remove it."
                        )
                    if has_last and (last := episode.get(LAST + name)) is not None:
                        last = _picture(last) if isinstance(last, dict) else np.array(last, values.dtype)
                        columns[name] = np.concatenate([values, last.reshape(1, *values.shape[1:])])
                yield Table(number, columns, episode.get("seed") if has_last else None)

    return Frames(source, shapes, len(episodes), n_steps, read, has_last, videos)


def _path(root: Path, info: Row, episode: Row, video: str | None = None) -> Path:
    """An episode's Parquet file, or its video of that key. The template is the dataset's, so `format` is not used."""
    template, place = (info["video_path"], f"videos/{video}/") if video else (info["data_path"], "data/")
    values = {name: episode.get(place + name) for name in ("chunk_index", "file_index")} | {"video_key": video}
    values |= {EPISODE: episode[EPISODE], "episode_chunk": episode[EPISODE] // info.get("chunks_size", 1000)}
    name = re.sub(r"\{(\w+)(?::(0\dd))?\}", lambda field: format(values[field[1]], field[2] or ""), template)
    if Path(name).is_absolute() or os.pardir in Path(name).parts:
        raise Misfit(f"'meta/info.json' leads to '{name}', outside the dataset's folder. Correct its paths.")
    if not (root / name).is_file():
        raise Misfit(f"episode {episode[EPISODE]} is in '{name}', which is missing. Restore it.")
    return root / name


def _episodes_in(file: Any, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[int, Arrays]]:
    """Each episode's number and columns. The file is read in batches, so that memory never holds it twice."""
    if missing := shapes.keys() - set(file.schema_arrow.names):
        raise Misfit(f"its Parquet file has no '{min(missing)}', which 'meta/info.json' lists. Restore it.")
    rows = PICTURE_ROWS if any(len(shape) > 2 for shape in shapes.values()) else BATCH_ROWS

    def pieces() -> Iterator[tuple[int, Arrays]]:
        for batch in file.iter_batches(rows, columns=list({*shapes, EPISODE}), use_threads=False):
            numbers = batch[EPISODE].to_numpy()
            arrays = {name: _array(name, batch[name], shape, numbers) for name, shape in shapes.items()}
            for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]):
                yield int(numbers[start]), {name: values[start:stop] for name, values in arrays.items()}

    for number, group in itertools.groupby(pieces(), lambda piece: piece[0]):
        parts = [arrays for _, arrays in group]
        yield number, {name: np.concatenate([part[name] for part in parts]) for name in shapes}


def _array(name: str, column: Any, shape: tuple[int, ...], episodes: np.ndarray) -> np.ndarray:
    """A column of numbers, of nested lists or of encoded pictures, with a row for each frame."""
    values = getattr(column, "storage", column)
    if hasattr(values, "field"):
        return np.array([_picture(one) for one in values.to_pylist()])
    if hasattr(values, "value_lengths"):
        if (odd := values.value_lengths().to_numpy(False) != shape[0]).any():
            raise Misfit(f"episode {episodes[odd.argmax()]} has a '{name}' that is not of shape {shape}. Remove it.")
        while hasattr(values, "value_lengths"):
            values = values.flatten()
    return values.to_numpy(False).reshape(len(column), *shape if shape != (1,) else ())


def _picture(stored: Row) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(stored["bytes"]), formats=("PNG", "JPEG")).convert("RGB"))


def _decoded(path: Path, start: float, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Up to `count` frames from `start` seconds on. The format is fixed, since a playlist could name other files."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", "-ss", f"{max(start, 0):.6f}", "-f", "mp4"]
    command += ["-i", f"file:{path}", "-frames:v", str(count), "-fps_mode", "passthrough"]
    result = subprocess.run([*command, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"], capture_output=True)
    if result.returncode or len(result.stdout) % np.prod(shape):
        raise ValueError(f"'{path.name}' is no MP4 video with frames of shape {shape}")
    return np.frombuffer(bytearray(result.stdout), np.uint8).reshape(-1, *shape)
