"""A dataset in the form that all later steps take, whatever its format, and the errors that name its faults."""

import contextlib
import importlib
import os
import shutil
import tempfile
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
    # It adds what `reset` was given, which only replays need.
    with_seed: Callable[[RawEpisode], RawEpisode] = lambda episode: episode
    jpeg: bool = False  # whether its pictures were stored with loss, as JPEG or video
    sequential: bool = False  # whether reading an episode costs as much as reading all before it
    has_rewards: bool = True  # Otherwise they are zeros, and the env's `compute_reward` must replace them.
    has_endings: bool = True  # Otherwise no step is terminal, even one that the env would have ended.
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


@contextlib.contextmanager
def reading(part: str) -> Iterator[None]:
    """Turns whatever reading this part of a dataset raises into a `Misfit`."""
    try:
        yield
    except Misfit:
        raise
    except ImportError as error:  # Minari says which package its storage format needs.
        raise Misfit(str(error)) from error
    except Exception as error:  # Each library raises many kinds of error on bad bytes.
        raise Misfit(f"{part} cannot be read ({brief(error)}). Restore it, or record it again.") from error


def checked_leaves(root: str, space: spaces.Space, nested: Any, count: int) -> Leaves:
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
                f"{key} holds {values.dtype} of shape {values.shape}, where the spaces and the episode's length ask "
                f"for numbers of shape {expected}. {RECORD_AGAIN}"
            )
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            low, high = bounds(leaf)
            require_all((values >= low) & (values <= high), values, key, f"which is not in {leaf}")
        elif root != "observations":  # An env piece may clip an observed infinity.
            require_all(np.isfinite(values), values, key, "which is no finite number")
    return leaves


def optional_module(name: str) -> Any:
    """A module of the `demos` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"This dataset needs {name} ({error}). Install it with: pip install '.[demos]'") from error


@contextlib.contextmanager
def new_folders(out: Path, *names: str) -> Iterator[Path]:
    """Gives a hidden folder, whose folders of these names move to `out` if all goes well. A bad `out` is refused."""
    if taken := [name for name in names if os.path.lexists(out / name)]:
        raise UsageError(
            f"'{out}' already has a '{taken[0]}' in it, which is never overwritten. Choose another folder."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".partial", ".", out))
    except OSError as error:
        raise UsageError(f"Cannot write to '{out}': {error.strerror}. Choose another folder.") from None
    try:
        yield scratch.absolute()  # Minari finds a dataset's size only from an absolute path.
        for name in names:
            (scratch / name).rename(out / name)
    finally:
        shutil.rmtree(scratch)
