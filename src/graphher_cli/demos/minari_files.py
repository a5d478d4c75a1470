"""Reads and writes Minari's datasets. Nothing is downloaded, and the env that a dataset names is never built."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos.dataset import (
    NUMBER,
    RECORD_AGAIN,
    Dataset,
    Misfit,
    RawEpisode,
    checked_leaves,
    naming,
    new_folders,
    optional_module,
    reading,
    require_all,
)
from graphher_cli.demos.layout import Leaves, leaf_spaces, nest, stored_space
from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import Rows

EPISODES_PER_READ = 64  # The file is opened again after these, since HDF5's caches grow for as long as it is open.


def _minari() -> Any:
    optional_module("h5py")
    return optional_module("minari")


def _store() -> Path:
    """The folder in which Minari looks datasets up by their id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def open_minari(source: str) -> Dataset:
    """The Minari dataset in the folder `source`, or else with that id. A fault in its files is a `UsageError`."""
    folder, storages = _data_folder(source), _minari().dataset.minari_storage
    with naming(source), reading("'metadata.json'"):
        metadata = storages.MinariStorage.read_raw_metadata(folder)
        if missing := {"observation_space", "action_space"} - metadata.keys():
            raise Misfit(
                f"'metadata.json' has no {min(missing)}, and finding it would import the code that the dataset "
                "names. Write the dataset again with a current Minari."
            )
        storage = storages.MinariStorage.read(folder)
        n_episodes, n_steps = int(metadata["total_episodes"]), int(metadata["total_steps"])
        if min(n_episodes, n_steps) <= 0:
            raise Misfit("it has no episodes. Record some first.")
    observed, acted = storage.observation_space, storage.action_space
    if "jpeg_encoding" not in metadata:
        # Minari takes such a dataset's pictures for JPEG, although its earlier releases stored them raw.
        try:
            list(storage.get_episodes([0]))
        except Exception:
            storage = type(storage)(folder, observed, acted, jpeg_encoding=False)

    def read(numbers: Sequence[int]) -> Iterator[RawEpisode]:
        for first in range(0, len(numbers), EPISODES_PER_READ):
            part = numbers[first : first + EPISODES_PER_READ]
            stored = iter(storage.get_episodes(part))
            for number in part:
                with naming(source), reading(f"episode {number}"):
                    arrays = next(stored)
                with naming(source, number):
                    episode = _checked_episode(arrays, observed, acted)
                yield episode._replace(number=number)

    def with_seed(episode: RawEpisode) -> RawEpisode:
        with reading(f"episode {episode.number}"):
            (reset,) = storage.get_episode_metadata([episode.number])
        return episode._replace(seed=reset.get("seed"), options=reset.get("options"))

    jpeg = storage.jpeg_encoding and any(storages.is_image_space(leaf) for _, leaf in leaf_spaces(observed))
    return Dataset(source, observed, acted, n_episodes, n_steps, read, with_seed, jpeg)


def _data_folder(source: str) -> Path:
    given, store = Path(source).expanduser(), _store()
    for folder in (given / "data", given, store / source / "data"):
        if os.path.isfile(folder / "metadata.json"):  # noqa: PTH113, as Path raises for a name that is too long
            return folder
    raise UsageError(
        f"demos.source '{source}' is no .npz file, no folder with a data/metadata.json (Minari) or a meta/info.json "
        f"(LeRobot), and no dataset in '{store}'. "
        "Correct the path. Nothing is downloaded: to fetch a public dataset, run `minari download ID` first."
    )


def _checked_episode(stored: dict[str, Any], observed: spaces.Space, acted: spaces.Space) -> RawEpisode:
    """Minari's dict of one episode, once its arrays agree with each other and with the dataset's spaces."""
    if not (length := np.size(stored["rewards"])):
        raise Misfit(f"'rewards' is empty. {RECORD_AGAIN}")
    rewards, terminated, truncated = (  # Some envs give each reward as an array of one value.
        checked_leaves(key, NUMBER, np.ravel(stored[key]), length)[()]
        for key in ("rewards", "terminations", "truncations")
    )
    ended = terminated[:-1]
    require_all(ended == 0, ended, "'terminations'", "and yet the episode goes on", fix="End it at that step.")
    return RawEpisode(
        checked_leaves("observations", observed, stored["observations"], length + 1),
        checked_leaves("actions", acted, stored["actions"], length),
        rewards.astype(float),
        terminated.astype(bool),
        truncated.astype(bool),
        stored["infos"] or {},
    )


def write_minari(
    out: Path,
    env: gymnasium.Env,
    observed: spaces.Space,
    acted: spaces.Space,
    played: Iterable[RawEpisode],
    description: str | None,
) -> None:
    """Writes the episodes of an env with these spaces. In Minari's store, the path of `out` becomes their id."""
    minari, dataset_id = _minari(), _dataset_id(out)
    stored = [stored_space(space, {}) for space in (observed, acted)]
    leaves = [leaf for space in stored for leaf in leaf_spaces(space)]
    if slashed := [name for path, _ in leaves for name in path if "/" in str(name)]:
        raise UsageError(f"Minari cannot store the key '{slashed[0]}', because it has a slash. Rename it in the env.")
    with new_folders(out, "data") as folder:
        if any(isinstance(leaf, Rows) for _, leaf in leaves):  # The padding is known only after the last episode.
            played = list(played)
            stored = [
                stored_space(observed, _limits(one.observations for one in played)),
                stored_space(acted, _limits(one.actions for one in played)),
            ]
        storage = minari.dataset.minari_storage.MinariStorage.new(folder / "data", *stored, jpeg_encoding=False)
        storage.update_episodes(
            minari.data_collector.EpisodeBuffer(
                seed=one.seed,
                observations=nest(stored[0], one.observations),
                actions=nest(stored[1], one.actions),
                rewards=one.rewards,
                terminations=one.terminated,
                truncations=one.truncated,
                infos=one.infos,
            )
            for one in played
        )
        storage.update_episode_metadata(storage.apply(minari.EpisodeMetadataCallback()))
        metadata = {"dataset_id": dataset_id, "minari_version": minari.__version__}
        storage.update_metadata(metadata | _env_spec(env) | ({"description": description} if description else {}))
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)


def _limits(episodes: Iterable[Leaves]) -> dict[Any, int]:
    """The most rows that each array has in any episode."""
    limits: dict[Any, int] = {}
    for leaves in episodes:
        limits |= {path: max(array.shape[1], limits.get(path, 1)) for path, array in leaves.items() if array.ndim > 1}
    return limits


def _dataset_id(out: Path) -> str:
    """Minari lists a dataset only if its id is its path in the store, and an id needs a version."""
    folder, store = out.resolve(), _store().resolve()
    if not folder.is_relative_to(store):
        name = re.sub(r"[^-\w]", "_", folder.name) or "dataset"
        return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
    dataset_id = folder.relative_to(store).as_posix()
    try:
        _minari().dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # Minari raises the latter for an id without a version.
        raise UsageError(
            f"'{out}' is in Minari's store, which could not list it. Name it like {store / 'namespace' / 'name-v0'}."
        ) from None
    return dataset_id


def _env_spec(env: gymnasium.Env) -> dict[str, str]:
    with contextlib.suppress(TypeError, ValueError):  # The spec holds a class or another object that JSON cannot.
        return {} if env.spec is None else {"env_spec": env.spec.to_json()}
    return {}
