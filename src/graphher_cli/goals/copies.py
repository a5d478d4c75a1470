"""Finds copies of the desired goal elsewhere in an observation, and keeps them in step with a new goal.

A copy that kept the real goal would show the networks which rows are relabelled, and they would learn from those alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import Rows, is_feature, row_shape
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, GOAL_KEYS

SEARCHED_EPISODES = 20
MAX_VALUES = 400  # Larger leaves, such as images, are not searched.
PRECISION = 1e-5  # of a column's largest value, which allows for float32

Columns = Callable[[str], np.ndarray]  # gives the packed rows of a key
# (key, index, term, scale, shift): the flattened `key` has scale × `_goal_terms`[term] + shift at `index`.
GoalCopy = tuple[str, int, int, float, float]


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), int(np.prod(values.shape[1:]))).astype(float)


def _goal_terms(columns: Columns) -> np.ndarray:
    """For each row: the desired goal, the offset to it from the achieved goal, and that offset's length."""
    desired = _flat(columns(DESIRED_GOAL))
    offsets = desired - _flat(columns(ACHIEVED_GOAL))
    return np.column_stack([desired, offsets, np.linalg.norm(offsets, axis=1)])


def rewrite_copies(copies: list[GoalCopy], columns: Columns) -> None:
    """Computes the copies anew from the goals in `columns`, in place."""
    terms = _goal_terms(columns)
    for key, index, term, scale, shift in copies:
        leaf, values = columns(key), scale * terms[:, term] + shift
        place: Any = np.unravel_index(index, leaf.shape[1:]) if leaf.ndim > 1 else ()
        leaf[:, *place] = values if leaf.dtype.kind == "f" else np.rint(values)


def copies_that_hold(copies: list[GoalCopy], columns: Columns) -> list[GoalCopy]:
    """Those of `copies` that real rows bear out."""
    terms = _goal_terms(columns)
    return [
        (key, index, term, scale, shift)
        for key, index, term, scale, shift in copies
        if _same(_flat(columns(key))[:, index], scale * terms[:, term] + shift)
    ]


def _same(values: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.abs(values - others).max(initial=0) <= PRECISION * max(np.abs(values).max(initial=0), 1))


def searched_keys(space: spaces.Dict) -> list[str]:
    """The leaves that could hold a copy: the small ones that have a row wherever the goal has one."""

    def rows(leaf: spaces.Space) -> int | None:
        return leaf.column if isinstance(leaf, Rows) else None

    small = [key for key, leaf in space.items() if is_feature(key, leaf) and np.prod(row_shape(leaf)) <= MAX_VALUES]
    keys = [key for key in small if key not in GOAL_KEYS and rows(space[key]) == rows(space[DESIRED_GOAL])]
    return keys if DESIRED_GOAL in small else []


def find_copies(keys: list[str], columns: Columns, n_episodes: int) -> list[GoalCopy]:
    """The copies in real rows from `n_episodes` episodes. Raises `UsageError` for one that cannot be rewritten."""
    leaves = {key: _flat(columns(key)) for key in keys}
    names = [(key, index) for key, leaf in leaves.items() for index in range(leaf.shape[1])]
    values, terms = np.hstack(list(leaves.values())), _goal_terms(columns)
    achieved, desired = (_flat(columns(key)) for key in GOAL_KEYS)
    if not len(values):
        return []
    # A match tells something only if the goal has varied. Whole numbers match by chance, so they wait longer.
    n_goals = np.array([len(np.unique(column)) for column in desired.T])
    n_goals[(desired % 1 == 0).all(0) & (n_episodes < SEARCHED_EPISODES)] = 0
    n_goals[_is_linear(desired, achieved).any(1)] = 0  # Such a goal follows from where an unmoved object lies.
    n_goals = np.concatenate([n_goals, n_goals, [n_goals.max()]])
    free = (np.ptp(values, axis=0) > 0) & ~_is_linear(values, achieved).any(1)

    copies = []
    for column, matches in enumerate(_is_linear(values, terms) & free[:, None] & (n_goals >= 2)):
        fits: list[Any] = [(term, sign, 0.0) for term in np.flatnonzero(matches) for sign in (1.0, -1.0)]
        fits += [(t, *np.polyfit(terms[:, t], values[:, column], 1)) for t in np.flatnonzero(matches & (n_goals >= 4))]
        for term, scale, shift in fits:
            if free[column] and _same(values[:, column], scale * terms[:, term] + shift):
                copies.append((*names[column], int(term), float(scale), float(shift)))
                free[column] = False
    free_names = [name for name, is_free in zip(names, free, strict=True) if is_free]
    _refuse_split_copies(free_names, values[:, free], desired[:, n_goals[: desired.shape[1]] >= 4])
    return copies


def _is_linear(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column of `first` and each of `second`, whether their correlation is 1 or -1."""
    first, second = first - first.mean(0), second - second.mean(0)
    return (
        np.square(first.T @ second) > (1 - 1e-8) * np.outer(np.square(first).sum(0), np.square(second).sum(0)) + 1e-30
    )


def _refuse_split_copies(names: list[tuple[str, int]], values: np.ndarray, desired: np.ndarray) -> None:
    """Refuses two columns that add up to the goal, such as a hand's position and its offset to the goal."""
    for goal in desired.T:
        for sign in (1, -1):
            for first, second in np.argwhere(_is_linear(goal[:, None] - values, values)):
                if _same(goal, values[:, first] + sign * values[:, second]):
                    a, b = (f"{key}[{index}]" for key, index in (names[first], names[second]))
                    raise UsageError(
                        f"{a} {'+' if sign > 0 else '-'} {b} repeats the desired goal, and hindsight cannot tell "
                        "which of the two should follow a new goal. Remove the values that depend on the goal from "
                        "the env's observation, or with a select piece in pipeline.env."
                    )
