"""Finds an effector whose units are unknown: it sweeps the table blindly, and fits units to where it hit."""

from collections.abc import Iterator
from itertools import cycle, permutations, product

import numpy as np

from graphher_cli.finder.effector import Axis, Candidate, has_own_action, movable_columns
from graphher_cli.finder.fitting import Response, norm, unit
from graphher_cli.finder.limits import CLEAR, EXACT, FACTOR, FAR, NEAR, PULSE, SLIGHT, TINY, TRIES
from graphher_cli.finder.steering import follow
from graphher_cli.finder.steps import State, Steps, Trials


class Calibration:
    """Starts from columns that each have an action of their own. It is `usable` if there is one for each axis."""

    def __init__(self, trials: Trials, response: Response) -> None:
        self.trials, self.response, steps = trials, response, trials.steps()
        self.starts, size, by_action = steps.starts, steps.after.object.shape[1], dict[int, int]()
        for column in movable_columns(steps, response):
            if has_own_action(response.gain[[column]])[0] and len(by_action) < size:
                by_action.setdefault(int(np.abs(response.gain[column]).argmax()), column)
        self.usable, self.actions, self.columns = len(by_action) == size, list(by_action), list(by_action.values())
        self.repeat = round(max(np.median(response.lag[self.columns]), 1)) if self.usable else 1
        self.speeds = norm(response.gain) * self.repeat + TINY
        self.down, self._misses = np.zeros(trials.n_actions), 0  # The action that presses the effector on the table.
        self._downs = self._ways_down() if size == 3 else cycle([self.down])

    def _ways_down(self) -> Iterator[np.ndarray]:
        """Holds each action both ways. One that comes to a stop, unlike its opposite, may press on the table."""
        ways, speeds = np.eye(self.trials.n_actions)[self.actions], []
        for way, column in zip(ways := np.vstack([ways, -ways]), self.columns * 2, strict=True):
            *_, before, after = follow(self.trials, [np.tile(way, (2 * PULSE * self.repeat, 1))] * TRIES)
            speeds.append(abs(after.columns[column] - before.columns[column]) / self.speeds[column] + EXACT)
        ways = ways[np.argsort(np.divide(speeds, np.roll(speeds, 3)))]
        # Even the right way misses in most sweeps, so the likeliest gets every other turn, and the first two.
        yield from cycle([turn for way in ways for turn in (way, ways[0])])

    def sweep(self) -> None:
        """Plays a trial that presses down and wanders about its start, until the object has moved."""
        if self._misses % (2 * TRIES) == 0 and (self._misses or not self.down.any()):
            self.down = next(self._downs)
        self._misses += 1
        self.trials.run(self._wander, self.repeat)

    def _wander(self, states: list[State]) -> Iterator[np.ndarray]:
        place, sideways = np.zeros(len(self.down)), np.isin(range(len(self.down)), self.actions) & (self.down == 0)
        while len(states) < FACTOR * FAR * self.repeat:
            way = self.trials.rng.uniform(-NEAR, NEAR, len(place)) * sideways - place
            place, count = place + way, int(np.abs(way).max()) + 1
            for _ in range(count):
                yield self.down + way / count
                if norm(states[-1].object - states[1].object) > EXACT * norm(states[1].goal - states[1].object):
                    self._misses = 0
                    yield from [self.down + CLEAR * way / count] * 2
                    return

    def candidates(self, moves: Steps, up: int) -> Iterator[Candidate]:
        """For each order and sense of the columns, the candidate whose units fit where the object was pushed."""
        pushes = moves[(moves.age > 0) & (moves.age <= FACTOR * self.repeat)]  # The two move together by then.
        level = [column for column, action in zip(self.columns, self.actions, strict=True) if not self.down[action]]
        if not self.usable or len(level) != 2 or len(set(pushes.trial)) < 2:
            return
        plane = [axis for axis in range(len(self.columns)) if axis != up]
        place, heading = pushes.after.object[:, plane], unit(pushes.change.object)[:, plane]
        for order, senses in product(map(list, permutations(level)), product((1, -1), repeat=2)):
            # At first, both axes are taken to have one stride, and the effector to be about that far behind.
            scales = senses / self.speeds[order]
            hand = pushes.after.columns[:, order] * scales
            ahead = hand + heading - (hand + heading).mean(0)
            if (stride := (ahead * place).sum() / ((ahead**2).sum() + TINY)) > 0:
                fits = map(_fit_axis, hand.T, heading.T, place.T / stride)
                axes = [(c, stride * k * a, stride * b) for c, k, (a, b) in zip(order, scales, fits, strict=True)]
                axes[up:up] = [self._height(c, stride, moves, pushes, up) for c in self.columns if c not in level]
                yield Candidate(axes, self.response, self.starts, fitted=True)

    def _height(self, column: int, stride: float, moves: Steps, pushes: Steps, up: int) -> Axis:
        """Its speed gives the vertical unit only roughly, and an object that was lifted gives it well."""
        heights = pushes.after.object[:, up]
        scale = -np.sign(self.response.gain[column] @ self.down) * stride / self.speeds[column]
        aloft = moves[moves.after.object[:, up] - np.median(heights) > CLEAR * stride].change
        ratios = aloft.object[:, up] / (scale * aloft.columns[:, column] + TINY)
        is_carried = (aloft.object[:, up] > SLIGHT * stride / self.repeat) & (ratios > 1 / FACTOR) & (ratios < FACTOR)
        scale *= np.median(ratios[is_carried].tolist() or 1)
        return column, scale, np.median(heights - scale * pushes.after.columns[:, column])


def _fit_axis(hand: np.ndarray, heading: np.ndarray, place: np.ndarray) -> tuple[float, float]:
    """The scale and shift of `hand` for which it is a fixed way behind `place`. A ridge keeps the scale near 1."""
    design, target = np.c_[hand - hand.mean(), heading, np.ones(len(hand))], place - hand - heading
    weights = trust = heading**2 + EXACT  # Only a push along an axis puts the effector at a known place on it.
    ridge = np.diag([CLEAR, SLIGHT**2, 0])
    for _ in range(TRIES):  # The wrist pushes too at times, and objects fly ahead, so those pushes lose weight.
        fit = np.linalg.solve(design.T * weights @ design + ridge, design.T * weights @ target)
        weights = trust / (1 + ((target - design @ fit) / SLIGHT) ** 2)
    return 1 + fit[0], fit[2] - fit[0] * hand.mean()
