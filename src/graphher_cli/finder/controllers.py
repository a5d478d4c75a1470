"""Simple controllers that make the effector meet the object, which random actions seldom do."""

from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from graphher_cli.finder.effector import Candidate, idle_actions
from graphher_cli.finder.fitting import Motion
from graphher_cli.finder.steps import Controller, State, Trials, Workspace

MAX_TRIAL_STEPS = 40
STEPS_AFTER_TOUCHING = 5
HOLDING_STEPS = 7
CLOSING_STEPS = 3
LIFT_TRIES = 3
SWEEP_RADIUS = 5  # in full steps from the start
SIGNS: tuple[Literal[-1, 1], ...] = (1, -1)


class Sweep(NamedTuple):
    """An action to hold, and a mask of the actions to wander with."""

    downward: np.ndarray
    sideways: np.ndarray


def _until_pushed(actions: Iterator[np.ndarray], states: list[State], workspace: Workspace) -> Iterator[np.ndarray]:
    """Passes `actions` on until a few steps after the object has left its start."""
    left = STEPS_AFTER_TOUCHING
    for _, action in zip(range(MAX_TRIAL_STEPS), actions, strict=False):
        yield action
        if np.linalg.norm((states[-1].object - states[0].object)[workspace.plane]) > 0.1 * workspace.length:
            left -= 1
        if not left:
            return


class Steering:
    """Steers the guessed effector, by inverting the linear model of how the actions move it."""

    def __init__(self, trials: Trials, candidate: Candidate, motion: Motion, workspace: Workspace) -> None:
        self.trials, self.candidate, self.motion, self.workspace = trials, candidate, motion, workspace
        self.rows, self.scale = list(candidate.columns), np.array(candidate.scale)
        gain = motion.gain[self.rows] * self.scale[:, None]
        self.idle = idle_actions(gain)
        gain[:, self.idle] = 0  # They may open the fingers, which would then pass on either side of the object.
        self.inertia, self.inverse = motion.inertia[self.rows], np.linalg.pinv(gain)
        self.stride = min(float(np.median(np.abs(gain).sum(1) / (1 - self.inertia))), workspace.length)

    def go_to(self, target: np.ndarray, pace: float, states: list[State], within: float = 0.3) -> Iterator[np.ndarray]:
        """Actions at `pace` times the usual stride, until it is `within` that many lengths of `target` or is stuck."""
        position, speed = self.candidate.position, pace * self.stride
        for _ in range(4 + int(1.5 * np.linalg.norm(target - position(states[-1].columns)) / speed)):
            now, last = position(states[-1].columns), position(states[-2:][0].columns)
            distance = np.linalg.norm(target - now)
            if distance < within * self.workspace.length:
                return
            wanted = (target - now) * min(speed / distance, 1)
            restored = self.scale * (self.motion.restoring * states[-1].columns + self.motion.drift)[self.rows]
            action = self.inverse @ (wanted - self.inertia * (now - last) - restored)
            yield action / max(np.abs(action).max(), 1)

    def push(self, along_an_axis: bool = False) -> None:
        """Plays a trial that steers to one side of the object, and then through it or its very centre."""
        plane, length, rng = self.workspace.plane, self.workspace.length, self.trials.rng

        def actions(states: list[State]) -> Iterator[np.ndarray]:
            centre = states[0].object
            x, y = (centre - self.candidate.position(states[0].columns))[plane]
            angle = np.arctan2(y, x) + rng.uniform(-1, 1)
            if along_an_axis:
                angle = np.pi / 2 * np.round((np.arctan2(y, x) + rng.uniform(-1.5, 1.5)) / (np.pi / 2))
            ahead, aside = np.zeros((2, len(centre)))
            ahead[plane], aside[plane] = (np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))
            # A push that is off centre turns the object too.
            line = centre + (not along_an_axis) * rng.uniform(-0.3, 0.3) * length * aside
            yield from self.go_to(line - 1.6 * length * ahead, 1, states)
            yield from self.go_to(line + 1.5 * length * ahead, 0.6, states)

        self.trials.run(lambda states: _until_pushed(actions(states), states, self.workspace))

    def lifts(self, action: int, closes: int) -> bool:
        """Plays a trial that comes down on the object and closes `action`. Returns whether the object rose with it."""
        vertical, length = self.workspace.vertical, self.workspace.length
        up, shut = 1.6 * length * np.eye(3)[vertical], closes * np.eye(self.trials.n_actions)[action]

        def actions(states: list[State]) -> Iterator[np.ndarray]:
            for target, within in ((states[0].object + up, 0.2), (states[0].object, 0.15)):
                yield from (move - shut for move in self.go_to(target, 1, states, within))
            yield from [shut] * CLOSING_STEPS
            yield from (move + shut for move in self.go_to(states[-1].object + up, 0.6, states))

        states = self.trials.run(actions)
        return bool((states[-1].object - states[0].object)[vertical] > 0.7 * length)


def plan_sweeps(trials: Trials, columns: list[int], motion: Motion) -> list[Sweep]:
    """Holds each action both ways, to see where it comes to a stop. Returns ways to sweep, the likeliest first.

    The action that stops one way and not the other presses the effector onto the table. The two others that go
    furthest move it over the table.
    """
    units, speeds = np.eye(trials.n_actions), np.zeros((trials.n_actions, 2))
    moving = np.unique(np.abs(motion.gain[columns]).argmax(1))
    for action, side in product(moving, range(2)):
        for _ in range(2):  # An episode that starts at its goal may end at once.
            if len(states := trials.run(_holding(SIGNS[side] * units[action]))) > HOLDING_STEPS:
                break
        last_step = (states[-1].columns - states[-2:][0].columns)[columns]
        speeds[action, side] = np.abs(last_step / motion.speed[columns]).max()
    sweeps = []
    for action, side in sorted(product(moving, range(2)), key=lambda way: 2 * speeds[way] - speeds[way[0], 1 - way[1]]):
        others = [other for other in np.argsort(-speeds.sum(1)) if other != action]
        sweeps.append(Sweep(SIGNS[side] * units[action], units[others[:2]].sum(0)))
    return sweeps


def _holding(action: np.ndarray) -> Controller:
    return lambda _: iter([action] * HOLDING_STEPS)


def sweep(trials: Trials, plan: Sweep, workspace: Workspace) -> None:
    """Plays a trial that presses down and wanders about its start, for when no candidate is good enough to aim by."""

    def actions() -> Iterator[np.ndarray]:
        travelled = np.zeros(trials.n_actions)
        while True:
            way = (trials.rng.uniform(-SWEEP_RADIUS, SWEEP_RADIUS, trials.n_actions) - travelled) * plan.sideways
            count = int(np.abs(way).max()) + 1
            travelled += way
            yield from [plan.downward + way / count] * count

    trials.run(lambda states: _until_pushed(actions(), states, workspace))
