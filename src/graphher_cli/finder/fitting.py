"""The small regressions that finding and testing a scene rest on."""

from typing import Any, NamedTuple

import numpy as np

from graphher_cli.finder.steps import TINY, Steps


def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pearson's r of each column of `first` with the vector `second`, and 0 where either is constant."""
    first, second = first - first.mean(0), second - second.mean()
    return second @ first / (np.linalg.norm(first, axis=0) * np.linalg.norm(second) + TINY**2)


def least_squares(inputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights of (steps, n) `inputs` with the intercept last, and the share of variance that they explain."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    sizes = np.abs(design).max(0) + TINY  # columns in very different units would look singular
    weights = np.linalg.lstsq(design / sizes, target)[0] / sizes
    return weights, float(1 - (target - design @ weights).var() / target.var()) if target.std() > TINY else 0.0


class Motion(NamedTuple):
    """A linear model of how each column changes in a step.

    change = gain @ action + inertia × the last change + restoring × the column's value + drift
    """

    gain: np.ndarray  # (columns, actions), for an action that is held
    inertia: np.ndarray
    restoring: np.ndarray
    drift: np.ndarray
    explained: np.ndarray  # the share of each column's change, corrected for the number of weights
    driven: np.ndarray  # the share of what is left without the actions that the actions explain

    @property
    def speed(self) -> np.ndarray:
        """How far each column moves in a step under a full action."""
        return np.linalg.norm(self.gain, axis=1) / (1 - self.inertia)


def fit_motion(steps: Steps, before: np.ndarray, after: np.ndarray) -> Motion:
    """Fits a `Motion` to (steps, columns) values from before and after each step."""
    columns = [_fit_column(steps, values, change) for values, change in zip(before.T, (after - before).T, strict=True)]
    return Motion(*map(np.array, zip(*columns, strict=True)))


def _fit_column(steps: Steps, values: np.ndarray, change: np.ndarray) -> tuple[Any, ...]:
    """One column's fields of `Motion`.

    A column either lags one step behind the actions or coasts on. In one model, those two could cancel each other.
    """
    count, last_change = steps.actions.shape[1], steps.previous(change)
    lagging = least_squares(np.column_stack([steps.actions, steps.previous(steps.actions), values]), change)
    coasting = least_squares(np.column_stack([steps.actions, last_change, values]), change)
    if lagging[1] > coasting[1]:
        weights, share = lagging
        gain, inertia = weights[:count] + weights[count : 2 * count], 0.0
    else:
        weights, share = coasting
        gain, inertia = weights[:count], weights[count].clip(-0.5, 0.95)
    left = (1 - share) * (len(steps) - 1) / max(len(steps) - 2 * count - 2, 1)
    left_without_actions = 1 - least_squares(np.column_stack([last_change, values]), change)[1]
    return gain, inertia, weights[-2], weights[-1], 1 - left, 1 - left / max(left_without_actions, TINY)
