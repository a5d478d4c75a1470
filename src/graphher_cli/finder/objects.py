"""Finds each object's columns, where the goal holds the positions of several."""

import numpy as np

from graphher_cli.finder.fitting import norm
from graphher_cli.finder.limits import EXACT, FACTOR, FAR, MAX_OBJECTS, PULSE, STARTS, TINY
from graphher_cli.finder.steps import Trials


def may_hold_objects(shape: tuple[int, ...]) -> bool:
    """Whether a flat goal of this shape could be the positions of two or more objects."""
    return bool(_sizes(shape))


def _sizes(shape: tuple[int, ...]) -> list[int]:
    length = int(np.prod(shape))
    sizes = [size for size in (3, 2) if len(shape) == 1 or (len(shape) == 2 and shape[1] == size)]
    return [size for size in sizes if length % size == 0 and 2 <= length // size <= MAX_OBJECTS]


def object_columns(trials: Trials, shape: tuple[int, ...]) -> list[list[int]] | None:
    """Each object's columns, or None if the goal does not behave like objects that rest until they are touched."""
    trials.run_at_random(STARTS, PULSE)
    steps = trials.steps()
    starts = steps.starts.object
    sizes = _sizes(shape)
    # An object on a table always starts at one height, which tells three axes from two.
    size = 2 if sizes == [3, 2] and starts[:, :3].std(0).min() > starts[:, :3].std(0).max() / FAR else sizes[0]
    spread = starts.reshape(len(starts), -1, size).std(0).max(1)
    motion = norm(steps.change.object.reshape(len(steps), -1, size))
    if spread.min() <= TINY or np.median(motion[:, 0]) > FACTOR * EXACT * spread[0]:
        return None
    values, positions = steps.after.columns, steps.after.object.reshape(len(steps), -1, size)
    # Heights may be equal, so only the axes along which the starts differ can show whose a column is.
    axes = np.flatnonzero(starts[:, :size].std(0) > spread[0] / FAR)
    errors = np.abs(values[:, :, None, None] - positions[:, None, :, axes]).max(0)  # (columns, objects, axes)
    if not len(errors) or (errors.min(0) > EXACT * spread[0] / FAR).any():
        return [[] for _ in spread]
    copies = errors.argmin(0)
    stride = int(copies[1, 0] - copies[0, 0])
    if stride < size or (np.diff(copies, axis=0) != stride).any() or stride * len(copies) > values.shape[1]:
        return copies.tolist()
    # Evenly spaced positions mark blocks of columns. A block is taken to start with its position, if that fits.
    first = min(int(copies[0].min()), values.shape[1] - stride * len(copies))
    return [list(range(first + stride * index, first + stride * (index + 1))) for index in range(len(copies))]
