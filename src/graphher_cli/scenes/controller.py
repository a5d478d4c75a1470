"""The guided controller: approach the object, work the fingers, and move the object toward its goal.

It is the same for every env. Its lengths are in strides, the distance that the effector covers in one decision.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

APPROACH, GRIP, CARRY, RELEASE = range(4)
THERE = 0.25  # strides: nearer than this to a point, the effector or the object is at it
AT_REST = 0.1  # strides a decision
CLEAR = 4.0  # strides above an object that has been put down
ASKEW = 0.1  # radians off an axis, from which a push uses the hand's corner
PATIENCE = 25  # the most decisions for the approach, and for the carrying
OPEN, SHUT = -1.0, 1.0


class Parameters(NamedTuple):
    """One way to do a task. The defaults grasp the object from above, and carry it in a low arc."""

    contact_x: float = 0.0  # The point to touch, from the object. Here z is always the vertical.
    contact_y: float = 0.0
    contact_z: float = -0.4
    behind: float = 0.0  # how far that point moves away from the goal, in order to push
    hover: float = 2.5  # the height from which the effector comes down on it
    fingers_before: float = OPEN
    fingers_after: float = SHUT
    wait: float = 3.0  # the decisions that the fingers take to move
    lean: float = 0.15  # how firmly the effector keeps in line with the object while that moves
    arc: float = 1.5  # the height of the object's way, above both its start and its goal
    rise_first: float = 0.7  # how much moving sideways waits for that height
    aim_x: float = 0.0  # Where to bring the object, from the goal. A tool's handle does not go to the goal itself.
    aim_y: float = 0.0
    aim_z: float = 0.0
    speed: float = 0.9
    blind: float = -1.0  # Above 0, the object is taken to move with the effector, wherever it is seen.
    by_axis: float = 1.0  # Above 0, each axis moves at full speed, so that the short ones are aligned first.
    release: float = -1.0  # Above 0, the fingers let go at the goal, and the effector rises.
    corner: float = 0.0  # Half the width of a square hand. Its flat side would send a round object straight ahead.

    def aim(self, goal: np.ndarray) -> np.ndarray:
        """Where the object is to go."""
        return goal + np.array([self.aim_x, self.aim_y, self.aim_z])


GRASP = Parameters()
PUSH = Parameters(contact_z=-0.3, behind=1.8, fingers_before=SHUT, lean=0.6, arc=0.0, rise_first=0.0, by_axis=-1.0)
STRIKE = PUSH._replace(contact_z=0.2, behind=1.2, corner=0.5, speed=0.55)
UP, LEVEL = np.array([0.0, 0.0, 1.0]), np.array([1.0, 1.0, 0.0])


@dataclass
class Controller:
    """Plays one episode. Positions are (x, y, z) with z up, and in a flat world z is 0.

    :param coast: the decisions' worth of its last move that the effector still travels after it is told to stop.
    :param among_others: other objects may stand as high as the goal, and wait for their turn. So it comes from above
        that height, never grasps below the object's centre, and always lets go.
    """

    parameters: Parameters
    coast: float
    flat: bool = False
    among_others: bool = False
    phase: int = APPROACH
    decisions: int = 0  # in this phase
    resting: int = 0  # decisions on end in which what should move has not
    done: bool = False  # It has arrived, or has lost the object.
    has_lifted: bool = False  # It has carried the object a stride above where it lay.
    last: np.ndarray | None = None  # (2, 3): the effector and the object at the last decision
    held_at: np.ndarray | None = None  # the same when the carrying began

    def __call__(self, effector: np.ndarray, item: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, float]:
        """The move in [-1, 1] along each axis, and the fingers' state from `OPEN` to `SHUT`."""
        p, now = self.parameters, np.array([effector, item])
        motion = now - (now if self.last is None else self.last)
        self.last, self.decisions = now, self.decisions + 1
        axes = LEVEL if self.flat else 1.0
        aim, contact = p.aim(goal) * axes, (item + np.array([p.contact_x, p.contact_y, p.contact_z])) * axes
        contact -= p.corner * np.tanh((aim - item) * LEVEL / (ASKEW * norm(aim - item) + 1e-9))
        if self.among_others:
            contact[2] = max(contact[2], item[2])
        if self.phase in (APPROACH, GRIP):
            away = np.minimum(aim - item, [np.inf, np.inf, 0])  # Nothing is approached from below.
            gap = contact - max(p.behind, 0) * away / max(norm(away), norm(aim - item) / 2, 1e-9) - effector
            error = gap - self.coast * motion[0]
            grips = abs(p.fingers_after - p.fingers_before) > 0.5 and not self.flat
            if self.phase == APPROACH:
                self._note_rest(motion[0])
                # The descent can end while the fingers move. A policy that copies a long hover never shuts them.
                counts = LEVEL + UP / 2.5 if grips else 1.0
                is_there = min(norm(gap * counts), 1.5 * norm(error * counts)) < THERE
                if not (is_there or self.resting >= 2 or self._is_overdue):
                    hover = max(p.hover, 0) + self.among_others * max(goal[2] - item[2], 0)
                    return self._approach(error, effector - item, hover), p.fingers_before
                self._enter(GRIP)
            if grips and not self._is_overdue:
                return error.clip(-1, 1), p.fingers_after
            self._enter(CARRY)
            self.held_at = now
        releases = p.release > 0 or self.among_others
        if self.phase == CARRY and not (releases and (norm(aim - item) < THERE or self.resting >= 2)):
            return self._carry(now, motion, contact, aim), p.fingers_after
        if self.phase == CARRY:
            self._enter(RELEASE)
        self.done = self.decisions > p.wait + 1
        # Among other objects the episode goes on, and a policy that copied an endless rise would never come back.
        rise = np.clip(item[2] + CLEAR - effector[2], -1, 1) if self.among_others else 1
        return UP * axes * self._is_overdue * rise, OPEN

    @property
    def _is_overdue(self) -> bool:
        return self.decisions >= (PATIENCE if self.phase in (APPROACH, CARRY) else round(self.parameters.wait))

    def _enter(self, phase: int) -> None:
        self.phase, self.decisions, self.resting = phase, 0, 0

    def _note_rest(self, motion: np.ndarray) -> None:
        self.resting = self.resting + 1 if norm(motion) < AT_REST and self.decisions > 1 else 0

    def _approach(self, error: np.ndarray, from_item: np.ndarray, hover: float) -> np.ndarray:
        """Keeps the effector high until it is over the point, or in a flat world leads it round the object."""
        far = norm(error * LEVEL)
        if self.flat:
            side = np.cross(UP, from_item) / (norm(from_item) + 1e-9)
            if from_item @ error < 0 and norm(from_item) < hover and far > norm(from_item):
                error = side * np.copysign(far, side @ error)
            return error / max(np.abs(error).max(), 1)
        error = error + UP * np.clip(3 * (far - 0.4), 0, hover)
        if error[2] > 1 and far < 3:  # It is beside the object, and must rise before it crosses.
            error = error * (UP + LEVEL / error[2] ** 2)
        return error.clip(-1, 1)

    def _carry(self, now: np.ndarray, motion: np.ndarray, contact: np.ndarray, aim: np.ndarray) -> np.ndarray:
        assert self.held_at is not None
        p, (effector, item), grip = self.parameters, now, self.held_at[0] - self.held_at[1]
        is_lost = norm(effector - item) > norm(grip) + 2.2
        self.has_lifted |= bool(item[2] > self.held_at[1, 2] + 1 and not is_lost)
        ahead = (aim - item) / (norm(aim - item) + 1e-9)
        if p.blind > 0:
            item, contact, motion, is_lost = effector - grip, contact + effector - grip - item, motion[[0, 0]], False
        self._note_rest(motion[1])
        glides = p.corner > 0 and motion[1] @ (aim - item) > AT_REST * norm(aim - item)  # A struck object is not lost.
        self.done = bool((is_lost or self.resting >= 5 or self._is_overdue) and not glides)
        way = aim - item
        far = norm(way * LEVEL)
        if p.arc > 0 and not self.flat:
            way = way + UP * np.clip(2 * (far - THERE), 0, max(self.held_at[1, 2] - aim[2], 0) + p.arc)
        if way[2] > 0:
            way = way * (UP + LEVEL / (1 + 4 * max(p.rise_first, 0) * way[2] ** 2 * max(far, 1) / max(way[2], 1)))
        move = way - self.coast * motion[1]
        move = move.clip(-1, 1) if p.by_axis > 0 else move / max(np.abs(move).max(), 1)
        aside = contact - effector - self.coast * (motion[0] - motion[1])
        aside -= ahead * (aside @ ahead)
        return (move * np.clip(p.speed, 0.2, 1) + max(p.lean, 0) * min(float(norm(way)), 1) * aside).clip(-1, 1)
