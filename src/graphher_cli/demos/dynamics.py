"""Episodes as matrices of columns, and a linear model of how an env's steps change those."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from graphher_cli.demos.dataset import RawEpisode
from graphher_cli.demos.layout import LENGTH, ROWS, Leaves, key_name
from graphher_cli.spaces.codec import row_features
from graphher_cli.spaces.keys import MASK

REPLAYS, REPLAY_STEPS = 8, 12  # The env plays this many episodes' first steps.
EXACT = 1e-4  # Values this close, relative to their size, are equal.
TREMBLING = 1e-3  # A column is ignored if its range is this share of the widest in its array.
TOLERANCE = 0.1  # This share of a column's range or step is put down to the simulator's version.
MARGIN = 3  # A dataset must be this many times further from the env than the env is from itself.
FAR = 5  # Honest starts may come from a range that is this many times narrower or wider.
FEW = 4  # Fewer episodes, or fewer distinct values in a column, prove nothing.
RIDGE = 0.1
PICTURE_SIZE = 32 * 32  # Arrays of this size are compared by channel.


class Columns:
    """Turns an episode into a matrix with a row for each observation. The last column is the step's reward."""

    def __init__(self, example: Leaves, without_pictures: bool) -> None:
        self._paths = [
            path
            for path in example
            if path[-1:] not in ((LENGTH,), (MASK,))
            and "edge_links" not in path
            and not (without_pictures and is_picture(example, path))
        ]
        widths = [_flattened(example, path).shape[1] for path in self._paths]
        self.names = [
            key_name("observations", path) + f"[{index}]" * (width > 1)
            for path, width in zip(self._paths, widths, strict=True)
            for index in range(width)
        ] + ["'rewards'"]
        self._arrays = np.repeat(np.arange(len(widths) + 1), [*widths, 1])  # the array that each column is from
        self.in_vector = np.repeat([*(not is_picture(example, path) for path in self._paths), False], [*widths, 1])

    def values(self, episode: RawEpisode) -> np.ndarray:
        """(T + 1, columns)"""
        parts = [_flattened(episode.observations, path) for path in self._paths]
        return np.nan_to_num(np.column_stack([*parts, np.append(0, episode.rewards)]), posinf=0, neginf=0)

    def ranges(self, values: np.ndarray) -> np.ndarray:
        """Each column's range. One that only trembles gets a range that hides this."""
        return np.maximum(np.ptp(values, axis=0), self.trembling(values) / TOLERANCE)

    def trembling(self, values: np.ndarray) -> np.ndarray:
        """For each column, the largest change that is too small to mean anything."""
        ranges = np.ptp(values, axis=0)
        return TREMBLING * np.array([ranges[self._arrays == array].max() for array in self._arrays])


def is_picture(leaves: Leaves, path: tuple[Any, ...]) -> bool:
    """Whether a leaf is large enough for Minari to take it for a picture."""
    return ROWS not in path and leaves[path].ndim > 2 and leaves[path][0].size >= PICTURE_SIZE


def _flattened(leaves: Leaves, path: tuple[Any, ...]) -> np.ndarray:
    """(steps, columns). Rows and pixels are averaged with fixed uneven weights, so that their order counts too."""
    values = leaves[path].astype(float)
    if is_picture(leaves, path):
        channels = values.shape[-1] if values.shape[-1] <= 4 else 1
        values = values.reshape(len(values), -1, channels)
        lengths = np.full(len(values), values.shape[1])
    elif ROWS in path and (length := (*path[: path.index(ROWS)], LENGTH)) in leaves:
        values, lengths = values.reshape(*values.shape[:2], np.prod(values.shape[2:], dtype=int)), leaves[length]
    else:
        return values.reshape(len(values), np.prod(values.shape[1:], dtype=int))
    is_real = np.arange(values.shape[1]) < lengths[:, None]
    weights = is_real * np.random.default_rng(0).uniform(0.5, 2, values.shape[1])
    return np.einsum("sr,src->sc", weights / weights.sum(1, keepdims=True).clip(0.5), values)


def distinct(values: np.ndarray) -> np.ndarray:
    """Whether each column has too many distinct values to match another by chance."""
    return np.count_nonzero(np.diff(np.sort(values, axis=0), axis=0), axis=0) >= FEW


def model_faults(
    played: Sequence[tuple[int, RawEpisode]], sample: Sequence[RawEpisode], table: Columns, action_space: spaces.Space
) -> dict[int, str]:
    """By column, how the sample's first steps contradict those that the env has played, whatever their starts."""
    if len(dict(played)) < FEW:
        return {}
    real, recorded = (_steps(episodes, table, action_space) for episodes in (played, enumerate(sample)))
    return _unpredicted_columns(real, recorded, table) | _odd_starts(real, recorded, table)


class _Steps(NamedTuple):
    """Steps of several episodes, a row for each."""

    before: np.ndarray
    actions: np.ndarray
    after: np.ndarray
    episode: np.ndarray  # Replays of the same actions count as one episode.
    rank: np.ndarray  # 1 for an episode's first step that is no pause, 2 for the second, and 0 for a pause

    def where(self, rows: np.ndarray) -> "_Steps":
        return _Steps(*(values[rows] for values in self))


def _steps(episodes: Iterable[tuple[int, RawEpisode]], table: Columns, action_space: spaces.Space) -> _Steps:
    parts = []
    for index, episode in episodes:
        values = table.values(episode)
        per_node = isinstance(action_space, spaces.Sequence)
        actions = _flattened(episode.actions, (ROWS,)) if per_node else row_features(action_space, episode.actions[()])
        moving = np.abs(actions).max(1) >= TOLERANCE * np.abs(actions).max()  # People pause before they begin.
        steps = _Steps(values[:-1], actions, values[1:], np.full(len(actions), index), moving * moving.cumsum())
        parts.append(steps.where(np.arange(len(actions))[moving.argmax() :][:REPLAY_STEPS]))
    return _Steps(*map(np.concatenate, zip(*parts, strict=True)))


def _unpredicted_columns(real: _Steps, recorded: _Steps, table: Columns) -> dict[int, str]:
    """The columns in which both of the dataset's first two steps contradict a linear model of the env.

    A demonstrator soon gets to states in which the model does not hold, and moves what rests in most of the env's
    steps. So later steps and resting columns are not judged.
    """
    stride = np.median(np.abs(real.after - real.before), axis=0)
    wrong = moving = table.in_vector & (stride > table.trembling(real.before))
    if any(np.count_nonzero(steps.rank == 2) < FEW for steps in (real, recorded)):
        return {}
    held_out, own, stateless = (_held_out_errors(*fit) for fit in ((real, moving), (recorded, moving), (real, None)))
    # An env may have few starts, and a model that reads the state for no gain goes astray everywhere else.
    needs_state = np.median(held_out, axis=0) < np.median(stateless, axis=0) / 2
    held_out = np.where(needs_state, held_out, stateless)
    for rank in (1, 2):
        tested, alike = recorded.where(recorded.rank == rank), held_out[real.rank == rank]
        usual = np.maximum(np.quantile(held_out, 0.9, axis=0), np.quantile(alike, 0.9, axis=0))
        predicted = np.where(needs_state, _predicted(real, tested, moving), _predicted(real, tested, None))
        errors = (tested.after - predicted) * np.where(predicted < tested.before, -1, 1)
        # Noise cancels out over episodes, so steps that are always too long or too short show even within it.
        biased = np.abs(np.median(errors, axis=0)) > max(1, MARGIN / len(errors) ** 0.5) * usual + TOLERANCE * stride
        size = np.median(np.abs(errors), axis=0)
        # A model of the dataset's own steps must do better, or these steps are merely hard to predict.
        wrong = wrong & (biased | (size > MARGIN * usual + TOLERANCE * stride)) & (size > 2 * np.median(own, 0))
    return dict.fromkeys(np.flatnonzero(wrong), "does not follow from the step before")


def _held_out_errors(steps: _Steps, moving: np.ndarray | None) -> np.ndarray:
    errors = np.empty_like(steps.after)
    for fold in np.unique(steps.episode % REPLAYS):
        held = steps.episode % REPLAYS == fold
        errors[held] = np.abs(_predicted(steps.where(~held), steps.where(held), moving) - steps.after[held])
    return errors


def _predicted(fitted: _Steps, tested: _Steps, moving: np.ndarray | None) -> np.ndarray:
    """Where the tested steps end, by a ridge regression of the fitted ones' changes on their actions.

    Given which columns are `moving`, it reads their states too.
    """
    known, asked = fitted.actions, tested.actions
    if moving is not None:  # What a resting column does beyond the values that it was seen with is unknown.
        before = np.where(moving, tested.before, tested.before.clip(fitted.before.min(0), fitted.before.max(0)))
        known, asked = np.hstack([fitted.before, known]), np.hstack([before, asked])
    centre, scale = known.mean(0), np.where(known.std(0) > EXACT * np.abs(known).max(0), known.std(0), np.inf)
    known, asked = (known - centre) / scale, (asked - centre) / scale
    changes = fitted.after - fitted.before
    weights = np.linalg.solve(known @ known.T + RIDGE * np.eye(len(known)), changes - changes.mean(0))
    return tested.before + changes.mean(0) + asked @ known.T @ weights


def _odd_starts(real: _Steps, recorded: _Steps, table: Columns) -> dict[int, str]:
    """The columns that start far from the env's, or apart from one that they always equal in the env."""
    starts, real_starts = recorded.before[recorded.rank == 1], real.before[real.rank == 1]
    spread, faults = real.before.std(0), {}
    drawn = distinct(real_starts) & (np.ptp(real_starts, axis=0) > table.trembling(real.before)) & table.in_vector
    for column in np.flatnonzero(drawn).tolist():
        start, usual = np.median(np.abs(starts[:, column])), np.abs(real.before[:, column]).max()
        copies = drawn & (np.abs(real.before - real.before[:, [column]]).max(0) <= EXACT * spread)
        apart = np.median(np.abs(starts - starts[:, [column]]), axis=0) > TOLERANCE * spread
        if start > MARGIN * FAR * usual:
            faults[column] = f"starts at a size of {start:.3g}, where the env's stays within {usual:.3g}"
        elif (others := np.flatnonzero(copies & apart)).size:
            faults[column] = f"differs from {table.names[others[0]]}, which it equals in the env"
    return faults
