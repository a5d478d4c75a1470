"""The small regressions that tell how columns follow the actions, and each other."""

from typing import NamedTuple

import numpy as np

from graphher_cli.finder.limits import CLEAR, EXACT, FACTOR, LAGS, PULSE, SIGMAS, TINY
from graphher_cli.finder.steps import Steps


def norm(vectors: np.ndarray) -> np.ndarray:
    """The lengths along the last axis."""
    return np.linalg.norm(vectors, axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    """The directions along the last axis, and zeros for none."""
    return vectors / (norm(vectors)[..., None] + TINY)


def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pearson's r of each column of `first` with each of `second`, and 0 where either is constant."""
    first, second = ((v - v.mean(0)) / (v.std(0) + TINY) * (v.std(0) > TINY) for v in (first, second))
    return first.T @ second / len(first)


def is_copy(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Whether each of `columns` is each of `values`, in some unit."""
    return 1 - correlation(columns, values) ** 2 < EXACT**2


def least_squares(inputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of (steps, n) `inputs` with the intercept last, and what they leave of `target`."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    sizes = np.abs(design).max(0) + TINY  # Columns in very different units would look singular.
    weights = np.linalg.lstsq(design / sizes, target)[0]
    return (weights.T / sizes).T, target - design / sizes @ weights


def axis_correlations(motion: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each column's correlation with (steps, axes) `motion` along each axis, the other axes' effects taken out."""
    rests = (least_squares(np.delete(motion, a, 1), np.c_[values, along])[1] for a, along in enumerate(motion.T))
    return np.array([correlation(rest[:, :-1], rest[:, -1]) for rest in rests])


class Response(NamedTuple):
    """A linear model of some values: each is `gain` @ the action, smoothed over `lag` steps."""

    gain: np.ndarray  # (values, actions)
    lag: np.ndarray
    explained: np.ndarray  # the share of its variance


def fit_response(steps: Steps, values: np.ndarray) -> Response:
    """Fits a `Response` to (steps, n) values. Each trial may have a drift, and starts while the robot settles."""
    # A servo smooths its actions once, and a mass that is pulled by a spring does so twice.
    kept, count = np.divide(LAGS, np.add(LAGS, 1))[:, None], steps.actions.shape[1]
    smoothed = np.zeros((len(steps), 2, len(LAGS), count))
    for row, action in enumerate(steps.actions):
        for stage, last in enumerate(smoothed[row - 1] * (steps.age[row] > 0)):
            action = smoothed[row, stage] = kept * last + (1 - kept) * action
    rows = np.flatnonzero(steps.age >= min(PULSE, steps.age.max() // 2))
    drifts, values = steps.trial[rows, None] == np.unique(steps.trial[rows]), values[rows]
    designs = [np.hstack([one, drifts]) for one in smoothed[rows].reshape(len(rows), -1, count).swapaxes(0, 1)]
    errors = np.array([least_squares(design, values)[1].var(0) for design in designs])
    # A long lag puts the full speed far beyond what short pulses have shown, so it must fit clearly better.
    lags, gains = np.outer([1, 2], LAGS).ravel(), []
    for column, best in zip(values.T, chosen := (errors.T * (1 + lags / (2 * PULSE))).argmin(1), strict=True):
        left = least_squares(designs[best], column)[1]
        free = np.abs(left) <= FACTOR * np.sqrt(np.mean(left**2))  # A table blocks some steps.
        gains.append(least_squares(designs[best][free], column[free])[0][:count])
    total = least_squares(drifts, values)[1].var(0)
    explained = np.where(total > TINY**2, 1 - errors.min(0) / (total + TINY**2), 0)
    return Response(np.reshape(gains, (-1, count)), lags[chosen], explained)


def previous_frame(steps: Steps) -> dict[int, int]:
    """The columns that repeat another as it was a step earlier, each with that other."""
    rows, now, before = np.flatnonzero(steps.age > 1), steps.after.columns, steps.before.columns
    if len(rows) < PULSE:
        return {}
    # A slow column is much like itself a step earlier, so the changes are compared too.
    changes = correlation(steps.change.columns[rows], steps.change.columns[rows - 1]) ** 2
    agree = changes * (1 - changes < EXACT**2) * is_copy(now[rows], before[rows])
    pairs = {column: int(row.argmax()) for column, row in enumerate(agree) if row.any() and not row[column]}
    # A whole frame is repeated as one block, whose constant columns cannot show their sources.
    for column, source in pairs.items():
        distance = column - source
        for first in range(column, max(distance - 1, source), -1) if distance > 0 else ():
            block = np.arange(first, first + distance)
            if block[-1] < now.shape[1] and np.allclose(now[rows][:, block], before[rows][:, block - distance]):
                return {int(one): int(one) - distance for one in block}
    return pairs


class Rest(NamedTuple):
    """How far the object moves in a step, by the step's age, while nothing touches it: by noise, or as it settles."""

    speeds: np.ndarray

    @classmethod
    def of(cls, calm: Steps) -> "Rest":
        """Measures it in steps of which most leave the object alone."""
        speed, gap = norm(calm.change.object), norm(calm.starts.goal - calm.starts.object).mean()
        usual = np.array([np.median(speed[calm.age == age]) for age in range(calm.age.max() + 1)])
        return cls(np.maximum(SIGMAS * np.maximum.accumulate(usual[::-1])[::-1], CLEAR * EXACT * gap))

    def moving(self, steps: Steps) -> np.ndarray:
        """Whether the object moved by more than that in each step. A trial's first step never counts."""
        limit = self.speeds[steps.age.clip(max=len(self.speeds) - 1)]
        return (norm(steps.change.object) > limit) & (steps.age > 0)
