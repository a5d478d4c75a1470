"""A dataset in the form that all later steps take, and the reader of Minari's format.

A reader for another format is a function that returns a `Dataset`. Nothing is downloaded, and the env that a dataset
names is never built.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from graphher_cli.demos.layout import Leaves, bounds, key_name, leaf_spaces
from graphher_cli.errors import UsageError, brief
from graphher_cli.spaces.values import LEAF_TYPES

SAME_ENV = "Record it in the env that the run trains in, with the same kwargs."
RECORD_AGAIN = "Record the episode again, or remove it."
NUMBER = spaces.Box(-np.inf, np.inf, ())
EPISODES_PER_READ = 64  # The file is opened again after these, since HDF5's caches grow for as long as it is open.


class RawEpisode(NamedTuple):
    """T steps, as an env gave and took them."""

    observations: Leaves  # T + 1 of them
    actions: Leaves
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]  # a column for each key, with or without an entry for the reset
    seed: int | None = None  # These two were given to `reset`.
    options: dict[str, Any] | None = None
    number: int = 0


class Misfit(UsageError):
    """What is wrong with a dataset or an episode. `naming` says which one that is."""


@contextlib.contextmanager
def naming(source: str, episode: int | None = None) -> Iterator[None]:
    """Puts the dataset and the episode in front of a `Misfit`'s message."""
    try:
        yield
    except Misfit as misfit:
        place = "" if episode is None else f", episode {episode}"
        raise UsageError(f"demos.source '{source}'{place}: {misfit}") from misfit.__cause__


@dataclass(frozen=True)
class Dataset:
    """Episodes that are read on demand. The spaces are in the form of `stored_space`."""

    source: str
    observation_space: spaces.Space
    action_space: spaces.Space
    n_episodes: int
    n_steps: int
    read: Callable[[Sequence[int]], Iterator[RawEpisode]]  # the episodes with these numbers
    with_seed: Callable[[RawEpisode], RawEpisode]  # It adds what `reset` was given, which only replays need.
    jpeg: bool = False  # whether its pictures were stored as JPEG
    env_episodes: Sequence[RawEpisode] = ()  # what the env itself gave when it was compared with the dataset

    def __iter__(self) -> Iterator[RawEpisode]:
        return self.read(range(self.n_episodes))

    def of(self, episodes: Sequence[RawEpisode]) -> "Dataset":
        """A dataset of the same spaces that holds these episodes."""
        return replace(self, n_episodes=len(episodes), read=lambda numbers: (episodes[number] for number in numbers))

    def map(self, change: Callable[[RawEpisode], RawEpisode]) -> "Dataset":
        """The same dataset, with each episode changed as it is read."""

        def read(numbers: Sequence[int]) -> Iterator[RawEpisode]:
            for episode in self.read(numbers):
                with naming(self.source, episode.number):
                    changed = change(episode)
                yield changed

        return replace(self, read=read)


def require_all(
    good: np.ndarray, values: np.ndarray, key: str, problem: str, counts: np.ndarray | None = None, fix: str = ""
) -> None:
    """Names the first step at which a value is not `good`. With `counts`, each step has that many rows."""
    if not good.all():
        first = tuple(np.argwhere(~good)[0])
        step = first[0] if counts is None else counts.cumsum().searchsorted(first[0], "right")
        raise Misfit(f"{key} holds {values[first]:.6g} at step {step}, {problem}. {fix or RECORD_AGAIN}")


def import_minari() -> Any:
    """The `minari` package, once it is known to be installed together with its HDF5 storage."""
    try:
        importlib.import_module("h5py")
        return importlib.import_module("minari")
    except ImportError as error:
        raise UsageError(f"Datasets need Minari ({error}). Install it with: pip install '.[demos]'") from error


def minari_store() -> Path:
    """The folder in which Minari looks datasets up by their id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def open_dataset(source: str) -> Dataset:
    """The Minari dataset in the folder `source`, or else with that id. A fault in its files is a `UsageError`."""
    folder, storages = _data_folder(source), import_minari().dataset.minari_storage
    with naming(source), _reading("'metadata.json'"):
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
                with naming(source), _reading(f"episode {number}"):
                    arrays = next(stored)
                with naming(source, number):
                    episode = _checked_episode(arrays, observed, acted)
                yield episode._replace(number=number)

    def with_seed(episode: RawEpisode) -> RawEpisode:
        with _reading(f"episode {episode.number}"):
            (reset,) = storage.get_episode_metadata([episode.number])
        return episode._replace(seed=reset.get("seed"), options=reset.get("options"))

    jpeg = storage.jpeg_encoding and any(storages.is_image_space(leaf) for _, leaf in leaf_spaces(observed))
    return Dataset(source, observed, acted, n_episodes, n_steps, read, with_seed, jpeg)


def _data_folder(source: str) -> Path:
    given, store = Path(source).expanduser(), minari_store()
    for folder in (given / "data", given, store / source / "data"):
        if os.path.isfile(folder / "metadata.json"):  # noqa: PTH113, as Path raises for a name that is too long
            return folder
    raise UsageError(
        f"demos.source '{source}' is neither a folder with a data/metadata.json nor a dataset in '{store}'. "
        "Correct the path. Nothing is downloaded: to fetch a public dataset, run `minari download ID` first."
    )


@contextlib.contextmanager
def _reading(part: str) -> Iterator[None]:
    try:
        yield
    except Misfit:
        raise
    except ImportError as error:  # Minari says which package this storage format needs.
        raise Misfit(str(error)) from error
    except Exception as error:  # Minari, h5py and json raise many kinds of error on bad bytes.
        raise Misfit(f"{part} cannot be read ({brief(error)}). Restore it, or record it again.") from error


def _checked_episode(stored: dict[str, Any], observed: spaces.Space, acted: spaces.Space) -> RawEpisode:
    """Minari's dict of one episode, once its arrays agree with each other and with the dataset's spaces."""
    if not (length := np.size(stored["rewards"])):
        raise Misfit(f"'rewards' is empty. {RECORD_AGAIN}")
    rewards, terminated, truncated = (  # Some envs give each reward as an array of one value.
        _checked_leaves(key, NUMBER, np.ravel(stored[key]), length)[()]
        for key in ("rewards", "terminations", "truncations")
    )
    ended = terminated[:-1]
    require_all(ended == 0, ended, "'terminations'", "and yet the episode goes on", fix="End it at that step.")
    return RawEpisode(
        _checked_leaves("observations", observed, stored["observations"], length + 1),
        _checked_leaves("actions", acted, stored["actions"], length),
        rewards.astype(float),
        terminated.astype(bool),
        truncated.astype(bool),
        stored["infos"] or {},
    )


def _checked_leaves(root: str, space: spaces.Space, nested: Any, count: int) -> Leaves:
    """The arrays by their paths. Each must hold `count` values of its leaf."""
    leaves = {}
    for path, leaf in leaf_spaces(space):
        key = key_name(root, path)
        try:
            values = leaves[path] = np.asarray(reduce(getitem, path, nested))
        except (KeyError, IndexError):
            raise Misfit(f"it has no {key}. {RECORD_AGAIN}") from None
        if not isinstance(leaf, LEAF_TYPES):  # Text is of no use to a policy, but a wrapper may read it or drop it.
            continue
        expected = (count, *(leaf.shape or ()))
        if values.shape != expected or values.dtype.kind not in "biuf":
            raise Misfit(
                f"{key} holds {values.dtype} of shape {values.shape}, where the dataset's spaces and rewards ask for "
                f"numbers of shape {expected}. {RECORD_AGAIN}"
            )
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            low, high = bounds(leaf)
            require_all((values >= low) & (values <= high), values, key, f"which is not in {leaf}")
        elif root != "observations":  # An env piece may clip an observed infinity.
            require_all(np.isfinite(values), values, key, "which is no finite number")
    return leaves
