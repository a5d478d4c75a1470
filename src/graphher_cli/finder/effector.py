"""Candidates for where the effector is in the observation, and the evidence for them.

Many columns follow the actions. The effector is the one that is next to the object whenever the object starts to move.
"""

from collections.abc import Iterator
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from graphher_cli.finder.fitting import Motion, correlation, least_squares
from graphher_cli.finder.steps import TINY, Steps, Workspace

DRIVEN = 0.15  # The actions must explain this share of a column's change. A table that blocks them keeps it low.
MAX_MOVABLE = 9  # columns, of which every ordered choice is a candidate
EXACT = 0.9999  # the explained share at which a relation between columns counts as an identity
MIN_PUSHES_TO_FIT = 4


class Candidate(NamedTuple):
    """Along each of the goal's axes, the effector is at column × scale + shift."""

    columns: tuple[int, ...]
    scale: tuple[float, ...]
    shift: tuple[float, ...]

    def position(self, columns: np.ndarray) -> np.ndarray:
        """The effector's position in one observation's columns, or in a row for each of many."""
        return columns[..., list(self.columns)] * self.scale + self.shift


class Evidence(NamedTuple):
    """What the trials say about a candidate."""

    distances: np.ndarray  # from the object at each push, in workspace lengths
    passes: int  # trials in which it went through the object, and the object stayed

    @property
    def hits(self) -> int:
        """The pushes at which it was next to the object."""
        return int((self.distances < 2).sum())

    @property
    def score(self) -> float:
        """Up to 1 for each push that it explains, and less than 0 for each that it does not."""
        return float((1 - (self.distances / 2) ** 2).clip(-1).sum() - self.passes / 2)


def weigh(candidate: Candidate, steps: Steps, workspace: Workspace) -> Evidence:
    """Compares a candidate with the steps in which the object started to move, and the trials in which it did not."""
    distances = np.linalg.norm(candidate.position(steps.after.columns) - steps.before.object, axis=1) / workspace.length
    pushes = workspace.pushes(steps)
    return Evidence(distances[pushes], len(set(steps.trial[distances < 0.5]) - set(steps.trial[pushes])))


def widened(workspace: Workspace, candidate: Candidate, steps: Steps) -> Workspace:
    """The workspace with a longer length, if the candidate is an effector so large that it pushes from far away.

    It then pushes from about one distance, and is seldom that near at other times.
    """
    at_pushes = weigh(candidate, steps, workspace).distances
    if len(at_pushes) < 2 * MIN_PUSHES_TO_FIT:
        return workspace
    low, reach, high = np.quantile(at_pushes, [0.25, 0.5, 0.75])
    at_starts = np.linalg.norm(candidate.position(steps.before.columns) - steps.before.object, axis=1)[steps.starts]
    large = 1.5 < reach < 6 and high - low < 0.3 * reach and np.quantile(at_starts, 0.25) > reach * workspace.length
    return workspace._replace(length=float(reach * workspace.length)) if large else workspace


def position_columns(steps: Steps, motion: Motion) -> list[int]:
    """The columns that follow the actions and are no other column's velocity, the freest to move first."""
    driven = np.flatnonzero((motion.driven > DRIVEN) & (motion.explained > 2 * DRIVEN))
    values, change = steps.after.columns[:, driven], (steps.after.columns - steps.before.columns)[:, driven]
    corr = np.abs([correlation(values, moved) for moved in change.T]).reshape(len(driven), len(driven))
    np.fill_diagonal(corr, 0)
    # A position is also somewhat like its velocity's change, so the correlation must be greater in this direction.
    velocities = ((corr > 0.7) & (corr > corr.T)).any(0)
    columns = sorted(driven[~velocities].tolist(), key=lambda column: -motion.restoring[column])[:MAX_MOVABLE]
    # Fingers reach their stops within a step or two, which shows as a far stronger restoring force than an arm's.
    # Several columns may follow one action, as a position and an offset do, so each action counts once.
    restorings = {np.abs(motion.gain[column]).argmax(): motion.restoring[column] for column in reversed(columns)}
    of_an_arm = min(sorted(restorings.values())[-steps.before.object.shape[1] :], default=0)
    return [column for column in columns if motion.restoring[column] > of_an_arm - 0.15]


def plain_candidates(movable: list[int], steps: Steps, motion: Motion, workspace: Workspace) -> list[Candidate]:
    """The plausible candidates that need no push to make, the likeliest first."""
    dimensions = steps.before.object.shape[1]
    units = [((scale,) * dimensions, (shift,) * dimensions) for scale, shift in _shared_units(steps, workspace)]
    candidates = [Candidate(columns, *unit) for unit in units for columns in permutations(movable, dimensions)]

    def unlikeliness(candidate: Candidate) -> float:
        """It is low for columns in a row that move freely and evenly, near the object and never far below it."""
        gaps = (candidate.position(steps.after.columns) - steps.before.object) / workspace.length
        speeds = np.abs(motion.speed[list(candidate.columns)] * candidate.scale)
        distance = np.linalg.norm(gaps[steps.starts], axis=1).mean()
        # An effector is within reach of the object, and moves at a useful and similar speed along every axis.
        if distance > 20 or speeds.max() > 4 * speeds.min() or speeds.max() < 0.02 * workspace.length:
            return np.inf
        below = max(-gaps[:, workspace.vertical].min(), 0) if dimensions == 3 else 0
        in_a_row = (np.diff(candidate.columns) == 1).all()
        return float(distance / 4 + below - 2 * in_a_row - 3 * motion.restoring[list(candidate.columns)].sum())

    ranked = [sorted((unlikeliness(g), g) for g in group) for group in (_from_offsets(steps, movable), candidates)]
    return list(dict.fromkeys(candidate for group in ranked for cost, candidate in group if cost < np.inf))


def _shared_units(steps: Steps, workspace: Workspace) -> list[tuple[float, float]]:
    """The scales and shifts that all of the effector's columns may have: the goal's, and those of the object's columns.

    There are none if the object's own x and y differ in unit.
    """
    fits = [
        least_squares(steps.after.columns[:, [column]], position)[0]
        for position in steps.after.object[:, workspace.plane].T
        for column in np.flatnonzero(correlation(steps.after.columns, position) ** 2 > EXACT)[:1]
    ]
    if len(fits) == 2 and abs(fits[0][0] / fits[1][0] - 1) > 0.01:
        return []
    return [(1.0, 0.0), *((scale, shift) for scale, shift in fits[:1] if abs(scale - 1) > 1e-3)]


def _from_offsets(steps: Steps, movable: list[int]) -> Iterator[Candidate]:
    """Where two columns add up to the object's position, one is the effector's and the other the offset from it."""
    options: list[list[tuple[int, float, float]]] = [[] for _ in steps.after.object.T]
    for (axis, position), pair in product(enumerate(steps.after.object.T), combinations(movable, 2)):
        weights, share = least_squares(steps.after.columns[:, pair], position)
        if share > EXACT:
            options[axis] += [(column, weight, weights[-1]) for column, weight in zip(pair, weights, strict=False)]
    for choice in product(*options):
        yield Candidate(*zip(*choice, strict=True))


def fitted_candidate(movable: list[int], steps: Steps, motion: Motion, workspace: Workspace) -> Candidate | None:
    """Fits each axis's column, scale and shift to the places where the object was pushed."""
    pushes = workspace.pushes(steps)
    if len(pushes) < MIN_PUSHES_TO_FIT:
        return None
    candidate, corr = _fit_to(pushes, movable, steps, motion, workspace)
    if len(pushes) > MIN_PUSHES_TO_FIT:  # The wrist or the arm pushes too at times, so the worst quarter is left out.
        nearest = np.argsort(weigh(candidate, steps, workspace).distances)[: len(pushes) - len(pushes) // 4]
        candidate, corr = _fit_to(pushes[nearest], movable, steps, motion, workspace)
    return candidate if corr > 0.9 else None


def _fit_to(
    pushes: np.ndarray, movable: list[int], steps: Steps, motion: Motion, workspace: Workspace
) -> tuple[Candidate, float]:
    """The best candidate for these pushes, and the lower of its two correlations with their places in the plane."""
    movable, dimensions, lowest = list(movable), steps.before.object.shape[1], 1.0
    columns, places = steps.after.columns[pushes], steps.before.object[pushes]
    headings = steps.object_motion[pushes] / np.linalg.norm(steps.object_motion[pushes], axis=1, keepdims=True)
    fits: dict[int, tuple[int, float, float]] = {}
    for axis in workspace.plane:
        # The effector stands behind the object that it pushes. How far behind is fitted too, given enough pushes.
        place, heading = places[:, axis], headings[:, axis]
        behind = place - 0.5 * workspace.length * heading
        corr = np.abs(correlation(columns[:, movable], behind))
        lowest = min(lowest, corr.max())
        column = movable.pop(int(corr.argmax()))
        # The effector scatters about the object's place, so a regression the other way round would shrink the scale.
        causes = np.column_stack([place, heading] if len(pushes) >= 2 * MIN_PUSHES_TO_FIT else [behind])
        (slope, *_, intercept), _ = least_squares(causes, columns[:, column])
        fits[axis] = (column, 1 / (slope or TINY), -intercept / (slope or TINY))
    if dimensions == 3:
        # Pushes happen at one height, with more room above than below. Its unit follows from the effector's speed.
        column = min(movable, key=lambda c: columns[:, c].std() / (np.ptp(steps.after.columns[:, c]) + TINY))
        level, values = np.median(columns[:, column]), steps.after.columns[:, column]
        speed = np.mean([motion.speed[c] * abs(scale) for c, scale, _ in fits.values()])
        scale = np.sign(values.max() + values.min() - 2 * level) * speed / motion.speed[column]
        fits[workspace.vertical] = (column, scale, np.median(places[:, workspace.vertical]) - scale * level)
    return Candidate(*zip(*(fits[axis] for axis in range(dimensions)), strict=True)), lowest


def calibrated(candidate: Candidate, steps: Steps, workspace: Workspace) -> Candidate:
    """A fitted candidate with finer units in the plane, from the pushes that went along an axis.

    In those, the effector is a fixed distance behind the object, whatever the shapes of the two. Learning needs this
    precision, since an error in the units distorts the offset between them.
    """
    first = workspace.pushes(steps)
    second = np.minimum(first + 1, len(steps) - 1)  # By then, the two move together.
    second = second[steps.trial[second] == steps.trial[first]]
    moved = steps.object_motion[second]
    scale, shift = list(candidate.scale), list(candidate.shift)
    for axis in workspace.plane:
        along = second[np.abs(moved[:, axis]) > 0.9 * np.linalg.norm(moved, axis=1)]
        sense, column = np.sign(steps.object_motion[along, axis]), steps.after.columns[along, candidate.columns[axis]]
        if min((sense > 0).sum(), (sense < 0).sum()) < 2 or len(along) < 6:
            continue
        causes = np.column_stack([steps.after.object[along, axis], sense])
        # The median of the fits to every three pushes disregards those in which the object flew ahead or turned.
        threes = [list(three) for three in combinations(range(len(along)), 3) if np.ptp(sense[list(three)])]
        slope, reach, _ = np.median([least_squares(causes[three], column[three])[0] for three in threes], axis=0)
        scale[axis], shift[axis] = 1 / slope, -np.median(column - causes @ [slope, reach]) / slope
    return Candidate(candidate.columns, tuple(scale), tuple(shift))


def idle_actions(gain: np.ndarray) -> list[int]:
    """The actions that hardly move the effector, given its (axes, actions) gain."""
    strength = np.linalg.norm(gain, axis=0)
    return np.flatnonzero(strength < 0.2 * strength.max()).tolist()


def moving_actions(gain: np.ndarray, plane: list[int]) -> tuple[list[int], list[int]] | None:
    """The action for each axis and those that are reversed, if each axis has one of its own, as strong in x as in y.

    `gain` is the effector's (axes, actions) gain in the goal's units. Joint control gives None.
    """
    actions = np.abs(gain).argmax(1)
    own = gain[np.arange(len(gain)), actions]
    alone = np.abs(own) > 0.9 * np.linalg.norm(gain, axis=1)
    if len(set(actions)) < len(gain) or not alone.all() or np.abs(own[plane]).max() > 2.5 * np.abs(own[plane]).min():
        return None
    return actions.tolist(), actions[own < 0].tolist()
