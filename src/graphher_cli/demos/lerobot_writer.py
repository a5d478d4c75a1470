"""Writes episodes as a LeRobot v3.0 dataset, without loss: pictures are PNGs in the Parquet file."""

import contextlib
import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from graphher_cli.demos.dataset import RawEpisode, new_folders, optional_module
from graphher_cli.demos.frames import INFO, is_image, own_column
from graphher_cli.demos.layout import leaf_spaces
from graphher_cli.demos.lerobot_reader import EPISODE, LAST
from graphher_cli.envs.outcomes import find_success_key
from graphher_cli.errors import UsageError
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.values import LEAF_TYPES

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# LeRobot reads the tasks with pandas, and takes their text from the index.
TASK_INDEX = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}


def write_lerobot(
    out: Path,
    env: gymnasium.Env,
    observed: spaces.Space,
    acted: spaces.Space,
    played: Iterable[RawEpisode],
    description: str | None,
) -> None:
    """Writes the episodes of an env with these spaces. Their seeds and last observations go into `meta/episodes/`."""
    arrow, parquet = optional_module("pyarrow"), optional_module("pyarrow.parquet")
    leaves = dict(leaf_spaces(observed))
    names = {path: own_column(path, leaf) for path, leaf in leaves.items()}
    if (
        not all(isinstance(leaf, LEAF_TYPES) for leaf in (*leaves.values(), acted))
        or any("/" in n for n in names.values())
        or len({*names.values()}) < len(names)
    ):
        raise UsageError("LeRobot's format has no graphs, text, or keys that it would name alike. Use format=minari.")
    images = {names[path] for path, leaf in leaves.items() if is_image(leaf)}
    task, fps = env.spec.id if env.spec else description or "task", round(env.metadata.get("render_fps") or 30)
    first_file, episodes, stats, count = FILE.format(chunk_index=0, file_index=0), [], [], 0
    features: dict[str, Any] = {}

    def table(columns: Arrays) -> Any:
        return arrow.table({name: _column(arrow, values, name in images) for name, values in columns.items()})

    with new_folders(out, "data", "meta") as folder, contextlib.ExitStack() as opened:
        for name in ("data", "meta/episodes"):
            (folder / name / first_file).parent.mkdir(parents=True)
        for number, episode in enumerate(played):
            length, observations = len(episode.rewards), {names[path]: v for path, v in episode.observations.items()}
            columns = {name: values[:-1] for name, values in observations.items()} | _step_columns(episode)
            steps = np.arange(length)
            columns |= {"timestamp": (steps / fps).astype(np.float32), "frame_index": steps, "index": count + steps}
            columns |= {EPISODE: np.full(length, number), "task_index": np.zeros(length, int)}
            if not number:
                features = {name: _feature(values, name in images) for name, values in columns.items()}
                writer = opened.enter_context(
                    parquet.ParquetWriter(folder / "data" / first_file, table(columns).schema)
                )
            # The first episode's keys of info are the dataset's.
            columns = {name: columns.get(name, np.zeros((length, *one["shape"]))) for name, one in features.items()}
            writer.write_table(table(columns).cast(writer.schema))
            stats.append({name: _stats(values, name in images) for name, values in columns.items()})
            last = table({name: values[-1:] for name, values in observations.items()}).to_pylist()[0]
            episodes.append(
                {EPISODE: number, "tasks": [task], "length": length, "seed": episode.seed}
                | {"dataset_from_index": count, "dataset_to_index": count + length}
                | {f"{place}/{index}_index": 0 for place in ("data", "meta/episodes") for index in ("chunk", "file")}
                | {LAST + name: value for name, value in last.items()}
                | {f"stats/{name}/{kind}": v.tolist() for name, own in stats[-1].items() for kind, v in own.items()}
            )
            count += length
        opened.close()
        parquet.write_table(arrow.Table.from_pylist(episodes), folder / "meta/episodes" / first_file)
        tasks = arrow.table({"task_index": [0], "task": [task]}, metadata={"pandas": json.dumps(TASK_INDEX)})
        parquet.write_table(tasks, folder / "meta/tasks.parquet")
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "fps": fps,
            "data_path": f"data/{FILE}",
            "video_path": None,
        }
        info |= {"total_episodes": len(episodes), "total_frames": count, "total_tasks": 1, "chunks_size": 1000}
        info |= {"splits": {"train": f"0:{len(episodes)}"}, "features": features}
        (folder / "meta/info.json").write_text(json.dumps(info, indent=2))
        (folder / "meta/stats.json").write_text(
            json.dumps({name: _pooled([one[name] for one in stats]) for name in features})
        )


def _step_columns(episode: RawEpisode) -> Arrays:
    length, flag = len(episode.rewards), find_success_key(episode.infos)
    columns = {"action": episode.actions[()], "next.reward": episode.rewards}
    columns |= {
        "next.done": episode.terminated | episode.truncated,
        "next.truncated": ~episode.terminated & episode.truncated,
    }
    infos = {key: values[-length:] for key, values in episode.infos.items() if isinstance(values, np.ndarray)}
    columns |= {"next.success": np.asarray(infos[flag].reshape(length, -1).all(1))} if flag in infos else {}
    return columns | {INFO + key: values for key, values in infos.items() if values.ndim <= 2}


def _feature(values: np.ndarray, image: bool) -> dict[str, Any]:
    names = ["height", "width", "channels"] if image else None
    return {"dtype": "image" if image else values.dtype.name, "shape": values.shape[1:] or (1,), "names": names}


def _column(arrow: Any, values: np.ndarray, image: bool) -> Any:
    if image:
        files = [io.BytesIO() for _ in values]
        for frame, file in zip(values, files, strict=True):
            Image.fromarray(frame).save(file, "PNG")
        kind = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
        return arrow.array([{"bytes": file.getvalue(), "path": None} for file in files], kind)
    column = arrow.array(values.ravel())
    for size in reversed(values.shape[1:]) if values.shape[1:] != (1,) else ():
        column = arrow.FixedSizeListArray.from_arrays(column, size)
    return column


def _stats(values: np.ndarray, image: bool) -> Arrays:
    """What LeRobot normalises a column by. A picture's are for each channel, on a scale of 0 to 1."""
    rows = (
        values[:, ::4, ::4].reshape(-1, 3, 1, 1) / 255
        if image
        else values.reshape(len(values), *values.shape[1:] or (1,)).astype(float)
    )
    return {
        "min": rows.min(0),
        "max": rows.max(0),
        "mean": rows.mean(0),
        "std": rows.std(0),
        "count": np.array([len(values)]),
    }


def _pooled(stats: list[Arrays]) -> dict[str, Any]:
    low, high, means, stds, counts = (np.array([one[kind] for one in stats]) for kind in stats[0])
    mean = np.average(means, 0, counts[:, 0])
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, 0, counts[:, 0]))
    pooled = (low.min(0), high.max(0), mean, std, counts.sum(0))
    return {kind: values.tolist() for kind, values in zip(stats[0], pooled, strict=True)}
