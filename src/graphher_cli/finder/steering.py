"""The trials' motions: fixed plans, and the guided controller, which makes a candidate meet the object."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphher_cli.finder.effector import Candidate
from graphher_cli.finder.fitting import norm
from graphher_cli.finder.limits import CLEAR, NEAR, SHIFT
from graphher_cli.finder.steps import State, Trials
from graphher_cli.scenes.controller import Controller, Parameters

Box = np.ndarray  # (2, axes): the lowest and the highest position that the effector may take


@dataclass
class Steering:
    """Steers a candidate within a box, by inverting the linear model of how the actions move it."""

    trials: Trials
    candidate: Candidate
    box: Box | None = None

    def __post_init__(self) -> None:
        self.scene = self.candidate.scene
        self._gain = self.candidate.gain * self.scene.action_repeat
        self._inverse = np.linalg.pinv(self._gain)
        size = self.scene.dimensions
        self._to_upright = np.eye(size, 3)[np.argsort([*self.scene.plane, self.scene.vertical][:size])]

    def bounded(self, action: np.ndarray, states: list[State]) -> np.ndarray:
        """The action without the part that would take the effector out of the box, or further from it."""
        if self.box is None:
            return action
        now, last = (self.candidate.position(state.columns) for state in (states[-1], states[-2:][0]))
        here = now + self.scene.effector.lag * (now - last)
        there = here + self._gain @ action
        allowed = there.clip(np.minimum(self.box[0], here), np.maximum(self.box[1], here))
        return action + self._inverse @ (allowed - there)

    def touch(self, parameters: Parameters, shut: np.ndarray, turn: float | None = None, snap: bool = False) -> None:
        """Plays a trial of the guided controller, until it has moved the object a little. `shut` closes the fingers.

        It heads for the goal, or else away from the effector, turned by `turn` and with `snap` along an axis.
        """
        scene, stride = self.scene, self.candidate.stride

        def seen(state: State) -> np.ndarray:
            return np.array([self.candidate.position(state.columns), *state[1:]]) @ self._to_upright / stride

        def actions(states: list[State]) -> Iterator[np.ndarray]:
            controller = Controller(parameters, scene.effector.lag / scene.action_repeat, flat=scene.dimensions == 2)
            effector, start, goal = seen(states[0])
            if turn is not None:
                angle = np.arctan2(*(start - effector)[1::-1]) + turn
                angle = np.pi / 2 * np.round(angle / (np.pi / 2)) if snap else angle
                goal = start + NEAR * np.array([np.cos(angle), np.sin(angle), 0])
            while not controller.done and norm(seen(states[-1])[1] - start) < SHIFT:
                move, fingers = controller(seen(states[-1])[0], seen(states[-1])[1], goal)
                action = self._inverse @ (self._to_upright @ move * stride)
                yield self.bounded(action / max(np.abs(action).max() / scene.action_scale, 1), states) + fingers * shut
                start = seen(states[1])[1]  # The first observation may be stale.

        self.trials.run(actions, scene.action_repeat)


def follow(trials: Trials, plans: Sequence[np.ndarray], steering: Steering | None = None) -> list[State]:
    """Plays the first of some (steps, actions) plans whose episode lasts. One may end at its goal, or in a hole."""
    for plan in plans:
        states = trials.run(lambda seen: (steering.bounded(a, seen) if steering else a for a in plan))  # noqa: B023
        if len(states) > len(plan) * CLEAR or trials.spent:
            break
    return states
