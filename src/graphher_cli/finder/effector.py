"""Candidates for where the effector is in the observation, and the evidence for them.

Many columns follow the actions. The effector is the one that is near the object when that moves, and moves its way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from graphher_cli.finder.fitting import Response, is_copy, least_squares, norm, previous_frame, unit
from graphher_cli.finder.limits import CLEAR, ENOUGH_TOUCHES, EXACT, FACTOR, FAR, FEWEST_TOUCHES, MOST, NEAR, SLIGHT
from graphher_cli.finder.steps import State, Steps
from graphher_cli.scenes.scene import Effector, Scene, rounded

Axis = tuple[int, float, float]  # Along one of the goal's axes, the effector is at column × scale + shift.


@dataclass(eq=False)
class Candidate:
    """An effector that the columns might hold."""

    axes: Sequence[Axis]
    response: Response  # of all columns' changes
    starts: State
    fitted: bool = False  # Its units were measured by touches.

    def __post_init__(self) -> None:
        columns, scale, shift = zip(*self.axes, strict=True)
        self.columns, self.scale, self.shift = list(map(int, columns)), np.array(scale), np.array(shift)
        gain = self.response.gain[self.columns] * self.scale[:, None]
        self.idle = norm(gain.T) < SLIGHT * CLEAR * norm(gain.T).max()  # These actions may work the fingers.
        self.gain = gain * ~self.idle  # (axes, actions), in the goal's units

    def position(self, columns: np.ndarray) -> np.ndarray:
        """The effector's position in one observation's columns, or in a row for each of many."""
        return columns[..., self.columns] * self.scale + self.shift

    @cached_property
    def actions(self) -> list[int] | None:
        """The action for each axis, if each has one of its own. Joint control gives None."""
        actions = np.abs(self.gain).argmax(1).tolist()
        return actions if len(set(actions)) == len(actions) and has_own_action(self.gain).all() else None

    @cached_property
    def scene(self) -> Scene:
        """A scene of this effector alone, from which its time scale follows."""
        start, actions = self.starts, self.actions
        way = norm(start.object - self.position(start.columns)) + norm(start.goal - start.object)
        effector = Effector(
            position=self.columns,
            actions=actions,
            reversed_actions=[action for axis, action in enumerate(actions or ()) if self.gain[axis, action] < 0],
            stride=rounded(np.median(norm(self.gain)), 2) or None,
            lag=np.median(self.response.lag[self.columns]),
        )
        return Scene(effector=effector, way=rounded(way.mean(), 2) or None, vertical=vertical_axis(start))

    @property
    def stride(self) -> float:
        """How far it moves in a decision."""
        return self.scene.decision_stride or np.inf

    @property
    def is_clear(self) -> bool:
        """Whether each axis follows an action of its own closely. A drift looks alike under all actions."""
        return bool(self.actions and self.response.explained[self.columns].min() > 1 - SLIGHT)

    @cached_property
    def doubt(self) -> float:
        """How unlikely it is before any touch. It is under 1 if columns and actions stand in order, as is usual."""
        distance = norm(self.starts.object - self.position(self.starts.columns)).mean()
        speeds = np.linalg.svd(self.gain, compute_uv=False)
        gap = max(norm(self.starts.goal - self.starts.object).mean(), speeds.max())
        uneven = len(speeds) < len(self.columns) or speeds.max() >= (FACTOR**2 if self.actions else FAR) * speeds.min()
        disorder = [(np.diff(self.columns) != 1).any(), self.actions != sorted(self.actions or ()), not self.actions]
        if uneven or distance > FAR * gap:
            return np.inf
        return float(sum(disorder) + self.fitted + distance / (distance + gap))


def vertical_axis(starts: State) -> int:
    """The axis that points up. An object on a table always starts at one height."""
    spread = starts.object.std(0)
    fixed = np.flatnonzero(spread < spread.max() / FAR)
    return int(fixed[0]) if len(fixed) == 1 and len(spread) == 3 else 2


def has_own_action(gain: np.ndarray) -> np.ndarray:
    """Whether each row of a gain is mostly one action's."""
    strongest = np.abs(gain).max(1)
    return norm(gain) ** 2 - strongest**2 < (CLEAR * strongest) ** 2


def movable_columns(steps: Steps, response: Response) -> list[int]:
    """The columns that move for as long as an action is held, the most faithful first."""
    copies = {*previous_frame(steps), *np.flatnonzero(is_copy(steps.after.columns, steps.after.object).any(1))}
    ranked = np.argsort(-response.explained, kind="stable").tolist()
    return [column for column in ranked if response.explained[column] > CLEAR and column not in copies][:MOST]


def candidates(steps: Steps, response: Response, starts: State) -> list[Candidate]:
    """The plausible candidates whose units need no touch to be known, the likeliest first."""
    movable, values, position = movable_columns(steps, response), steps.after.columns, steps.after.object
    options: list[list[list[Axis]]] = [
        [[(column, *one) for column in movable] for one in units] for units in _shared_units(steps)
    ]
    # Where two columns add up to the object's position, one is the effector's and the other the offset from it.
    options.append([[] for _ in position.T])
    for (axis, along), pair in product(enumerate(position.T), combinations(movable, 2)):
        weights, left = least_squares(values[:, pair], along)
        if left.std() < EXACT * along.std():
            options[-1][axis] += [
                (c, *tidy(weight, weights[-1], along)) for c, weight in zip(pair, weights[:2], strict=True)
            ]
    choices = dict.fromkeys(axes for option in options for axes in product(*option))
    found = (Candidate(axes, response, starts) for axes in choices if len({axis[0] for axis in axes}) == len(axes))
    return sorted((one for one in found if one.doubt < np.inf), key=lambda one: one.doubt)[:MOST]


def tidy(scale: float, shift: float, values: np.ndarray) -> tuple[float, float]:
    """A fitted unit as a person would write it, for a column that stands for these values."""
    scale, shift = 1.0 if abs(scale - 1) < EXACT else scale, shift * (abs(shift) > EXACT * np.abs(values).max())
    return rounded(scale, 5), rounded(shift, 5) + 0.0


def fitted_unit(column: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """The scale and shift that turn a column into these values."""
    (scale, shift), _ = least_squares(column, values)
    return tidy(scale, shift, values)


def _shared_units(steps: Steps) -> Iterator[list[tuple[float, float]]]:
    """The goal's units, and those of the object's own columns. There are none if those differ from axis to axis."""
    values, position = steps.after.columns, steps.after.object
    copies = {axis: column for column, axis in np.argwhere(is_copy(values, position))[::-1]}
    units = {axis: fitted_unit(values[:, c], position[:, axis]) for axis, c in copies.items()}
    scales = [scale for scale, _ in units.values()] or [1.0]
    if np.ptp(scales) < EXACT * abs(scales[0]):
        yield [(1.0, 0.0)] * position.shape[1]
        yield [units.get(axis, (scales[0], 0.0)) for axis in range(position.shape[1])]


class Evidence(NamedTuple):
    """What the trials that moved the object say about a candidate. Each array has a row for each such trial."""

    gaps: np.ndarray  # from the candidate to the object, as that started to move
    scores: np.ndarray  # Up to 1 if it was near and the object went its way, and down to -1 if it was never near.
    is_usual: bool  # Its columns and actions stand in order.

    @property
    def touches(self) -> int:
        """The trials that it explains."""
        return int((self.scores > 0).sum())

    @property
    def convinces(self) -> bool:
        """Whether it explains enough of them. Swapped axes explain a few by chance, so unusual ones need far more."""
        fewest, score = (FEWEST_TOUCHES, SLIGHT * CLEAR) if self.is_usual else (ENOUGH_TOUCHES, CLEAR)
        return self.touches >= max(fewest, len(self.scores) / 2) and self.scores.mean() > score


def weigh(candidate: Candidate, moves: Steps) -> Evidence:
    """Compares a candidate with the steps in which the object moved."""
    gaps = moves.after.object - candidate.position(moves.after.columns)
    heading = unit(moves.change.columns[:, candidate.columns] * candidate.scale)
    first, distances = np.flatnonzero(moves.age == 0), norm(gaps) / (NEAR * candidate.stride)
    along, moved = (
        np.bincount(moves.trial, (distances < 1) * values)[moves.trial[first]]
        for values in ((moves.change.object * heading).sum(1), norm(moves.change.object))
    )
    return Evidence(
        gaps[first], along / np.where(moved, moved, 1) - distances[first].clip(max=1) ** 2, candidate.doubt < 1
    )
