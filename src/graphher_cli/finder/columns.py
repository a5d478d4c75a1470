"""Gives columns their roles: those of several objects, and once the effector is known, all that remain."""

from typing import Any

import numpy as np

from graphher_cli.finder.effector import EXACT, Candidate
from graphher_cli.finder.fitting import correlation, least_squares
from graphher_cli.finder.steps import TINY, Steps, Workspace
from graphher_cli.scenes.scene import Vector, rounded

MAX_OBJECTS = 16
LOOKING_STEPS = 30
LOOKING_TRIAL = 5  # steps; short trials show many starts
ALIKE = 0.55  # a velocity's correlation with the change of its position, which samples it more coarsely
TURNS = 0.15  # a yaw's correlation with the torque of a push, which is weak since flat faces align themselves


def commanded(steps: Steps, motion: np.ndarray) -> np.ndarray:
    """The part of (steps, axes) `motion` that each step's action explains. A velocity may follow that more closely."""
    return steps.actions @ np.linalg.lstsq(steps.actions, motion)[0]


def partial_correlation(axis: int, motion: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each column's correlation with (steps, axes) `motion` along one axis, with the other axes' effects taken out."""
    others = np.column_stack([np.delete(motion, axis, axis=1), np.ones(len(motion))])
    both = np.column_stack([values, motion[:, axis]])
    rest = both - others @ np.linalg.lstsq(others, both)[0]
    return correlation(rest[:, :-1], rest[:, -1])


def turns_with_object(steps: Steps, workspace: Workspace) -> np.ndarray:
    """Whether each column changes when the object moves, and hardly at all before that."""
    moving = workspace.moving(steps)
    moves_so_far = moving.cumsum()
    at_rest = moves_so_far == np.maximum.accumulate(np.where(steps.starts, moves_so_far - moving, 0))
    change = np.abs(steps.after.columns - steps.before.columns)
    if not (moving.any() and at_rest.any()):
        return np.zeros(change.shape[1], bool)
    return np.quantile(change[moving], 0.75, axis=0) > 10 * np.quantile(change[at_rest], 0.75, axis=0) + TINY


def describes_the_surroundings(steps: Steps, workspace: Workspace) -> np.ndarray:
    """Whether each column differs from one episode's start to the next, as the place of an obstacle would."""
    columns = steps.before.columns
    return (columns[steps.starts].std(0) > 0.3 * columns.std(0) + TINY) & ~turns_with_object(steps, workspace)


class ColumnRoles:
    """Hands out roles in order of certainty. Each column gets at most one."""

    def __init__(self, steps: Steps, candidate: Candidate, workspace: Workspace) -> None:
        self.steps, self.workspace = steps, workspace
        self.values, self.change = steps.after.columns, steps.after.columns - steps.before.columns
        self.effector_columns = candidate.columns
        self.effector = candidate.position(self.values)
        self.effector_motion = self.effector - candidate.position(steps.before.columns)
        self.free = np.ptp(self.values, axis=0) > TINY
        self.scale: dict[int, float] = {}
        self.shift: dict[int, float] = {}
        for unit in zip(*candidate, strict=True):
            self._take(*unit)

    def assign(self, other_actions: list[int]) -> dict[str, Any]:
        """The scene's keys for these columns. `other_actions` are those that do not move the effector."""
        position, goal = self.steps.after.object, self.steps.after.goal
        item: dict[str, Any] = {"position": self._copy_of(position), "offset": self._copy_of(position - self.effector)}
        # If the positions share a unit, the velocities are taken to share one too, and the angles to be in radians.
        positions = [*self.effector_columns, *(item["position"] or ()), *(item["offset"] or ())]
        sizes = [abs(self.scale.get(column, 1)) for column in positions]
        same_units = max(sizes) < 1.01 * min(sizes)
        ignore = self._copies(np.hstack([position, goal, goal - position, goal - self.effector])) + self._noise()
        velocity = self._velocity(self.effector_motion, same_units)
        velocity = velocity or self._velocity(commanded(self.steps, self.effector_motion), same_units)
        item["velocity"] = self._velocity(self.steps.object_motion - self.effector_motion, same_units)
        item["velocity"] = item["velocity"] or self._velocity(self.steps.object_motion, same_units)
        item |= self._rotation() if same_units else {}
        ignore += self._tumbling()
        return {
            "effector": {"velocity": velocity},
            "object": item,
            "gripper": self._gripper(other_actions),
            "ignore": sorted(ignore),
            "scale": dict(sorted(self.scale.items())),
            "shift": dict(sorted(self.shift.items())),
        }

    def _take(self, column: int, scale: float = 1.0, shift: float = 0.0) -> int:
        column = int(column)  # NumPy's integers would not go into YAML.
        self.free[column] = False
        if abs(scale - 1) > 1e-3:
            self.scale[column] = rounded(scale, 5)
        if abs(shift) > 0.02 * self.workspace.length:
            self.shift[column] = rounded(shift, 5)
        return column

    def _best(self, target: np.ndarray, values: np.ndarray | None = None) -> tuple[int, float]:
        """The free column that is most like `target`, and its correlation."""
        corr = correlation(self.values if values is None else values, target) * self.free
        column = int(np.abs(corr).argmax())
        return column, float(corr[column])

    def _copy_of(self, vector: np.ndarray) -> list[int] | None:
        """The columns that hold (steps, axes) `vector` in some units, if every axis has one."""
        matches = [self._best(values) for values in vector.T]
        if min(abs(corr) for _, corr in matches) < 0.995 or len(dict(matches)) < len(matches):
            return None
        fits = [least_squares(self.values[:, [c]], v)[0] for (c, _), v in zip(matches, vector.T, strict=True)]
        return [self._take(column, *fit) for (column, _), fit in zip(matches, fits, strict=True)]

    def _copies(self, known: np.ndarray) -> list[int]:
        """Copies of the desired goal would give it away in hindsight, and copies of the object say nothing new."""
        copied = np.any([correlation(self.values, values) ** 2 > EXACT for values in known.T], axis=0)
        return [self._take(column) for column in np.flatnonzero(copied & self.free).tolist()]

    def _noise(self) -> list[int]:
        """The columns that are new at each step, tell nothing of the last step and foretell nothing of the next."""
        steps, bound = self.steps, 4 / np.sqrt(len(self.steps))
        speed = np.linalg.norm(steps.object_motion, axis=1)
        signals = np.column_stack([steps.actions, self.effector_motion, steps.object_motion, self.effector, speed])
        surprise = self.effector_motion - commanded(steps, self.effector_motion)
        noise = self.free & (steps.before.columns[steps.starts].std(0) > 0.3 * self.values.std(0))
        for signal in np.hstack([signals, surprise]).T:
            for values in (steps.before.columns, self.values):
                noise &= np.abs(correlation(values, signal)) < bound
        lasting = [abs(correlation(self.values[:, c], steps.before.columns[:, c])) for c in range(len(noise))]
        return [self._take(column) for column in np.flatnonzero(noise & (np.array(lasting) < bound)).tolist()]

    def _velocity(self, motion: np.ndarray, same_units: bool) -> Vector | None:
        """The columns that are most like (steps, axes) `motion`, if both axes of the plane have one."""
        by_axis = [partial_correlation(axis, motion, self.values) * self.free for axis in range(motion.shape[1])]
        matches = [(int(np.abs(row).argmax()), row[np.abs(row).argmax()]) for row in by_axis]
        if min(abs(matches[axis][1]) for axis in self.workspace.plane) < ALIKE or len(dict(matches)) < len(matches):
            return None
        vector: Vector = []
        for axis, ((column, corr), moved) in enumerate(zip(matches, motion.T, strict=True)):
            # An object mostly rises and falls as it tilts, so its spin could pass for a vertical velocity.
            alike = abs(corr) > (ALIKE if axis in self.workspace.plane else 0.93)
            size = 1.0 if same_units else moved.std() / self.values[:, column].std() / self.workspace.length
            vector.append(self._take(column, np.sign(corr) * size) if alike else None)
        return vector

    def _rotation(self) -> dict[str, Any]:
        """The yaw is the object's angle that keeps its value once turned. A tilt falls back, and a spin dies down."""
        steps, (x, y) = self.steps, self.workspace.plane
        moving = self.workspace.moving(steps)
        angles = np.flatnonzero(turns_with_object(steps, self.workspace) & self.free).tolist()
        before, after = np.sin(steps.before.columns[moving]), np.sin(self.values[moving])  # An angle may wrap round.
        angles = [c for c in angles if correlation(after[:, c], before[:, c]) > 0.7]
        if not angles:
            return {}
        yaw = max(angles, key=lambda column: np.median(np.abs(self.change[moving, column])))
        lever, motion = self.effector - steps.before.object, self.effector_motion
        torque = (lever[:, x] * motion[:, y] - lever[:, y] * motion[:, x])[moving]
        turn = self.change[moving, yaw].clip(-0.5, 0.5)  # an angle jumps where it wraps round
        agreement = correlation(turn, torque)
        # Pushing off centre must turn it, or else another column must be its rate.
        rate, corr = self._best(turn, self.values[moving] * (np.arange(len(self.free)) != yaw))
        if (abs(agreement) < TURNS and corr < ALIKE) or np.abs(self.values[:, yaw]).max() > 4 * np.pi:
            return {}
        sense = -1 if agreement < -TURNS else 1
        found: dict[str, Any] = {"yaw": self._take(yaw, sense)}
        if corr > 0.4:
            spin: Vector = [None] * (3 if len(lever.T) == 3 else 1)
            spin[self.workspace.vertical if len(spin) == 3 else 0] = self._take(rate, sense)
            found["spin"] = spin
        return found

    def _tumbling(self) -> list[int]:
        """The remaining columns that start alike in every trial and change only when the object is pushed.

        They are its tilts and spins. Neither the frame nor a mirror could turn them, so they would only mislead.
        """
        starts = self.steps.before.columns[self.steps.starts]
        start_alike = starts.std(0) < 0.05 * self.values.std(0)
        tumbling = turns_with_object(self.steps, self.workspace) & start_alike & self.free
        return [self._take(column) for column in np.flatnonzero(tumbling).tolist()]

    def _gripper(self, actions: list[int]) -> dict[str, list[int]]:
        """The columns that the other actions open and close, and those that are their velocities."""
        follows = np.zeros(len(self.free), bool)
        for action in self.steps.actions.T[actions]:
            used = action != 0  # The trials that push leave these actions alone.
            corr = [correlation(values[used], action[used]) for values in (self.values, self.change)]
            follows |= np.abs(corr).max(0) > 0.5
        columns = np.flatnonzero(follows & self.free).tolist()
        lasting = [correlation(self.values[:, c], self.steps.before.columns[:, c]) > 0.55 for c in columns]
        return {
            "position": [self._take(column) for column, lasts in zip(columns, lasting, strict=True) if lasts],
            "velocity": [self._take(column) for column, lasts in zip(columns, lasting, strict=True) if not lasts],
        }


def may_hold_objects(shape: tuple[int, ...]) -> bool:
    """Whether a flat goal of this shape could be the positions of two or more objects."""
    return bool(_sizes(shape))


def _sizes(shape: tuple[int, ...]) -> list[int]:
    length = int(np.prod(shape))
    sizes = [size for size in (3, 2) if len(shape) == 1 or (len(shape) == 2 and shape[1] == size)]
    return [size for size in sizes if length % size == 0 and 2 <= length // size <= MAX_OBJECTS]


def object_columns(steps: Steps, shape: tuple[int, ...]) -> list[list[int]] | None:
    """Each object's columns, or None if the goal does not behave like objects that rest until they are touched."""
    starts = steps.before.object[steps.starts]
    sizes = _sizes(shape)
    # An object on a table always starts at one height, which tells three axes from two.
    size = 2 if sizes == [3, 2] and starts[:, :3].std(0).min() > 0.05 * starts[:, :3].std(0).max() else sizes[0]
    spread = starts.reshape(len(starts), -1, size).std(0).max(1)
    motion = np.linalg.norm(steps.object_motion.reshape(len(steps), -1, size), axis=2)
    if spread.min() <= TINY or np.median(motion[:, 0]) > 0.02 * spread[0]:
        return None
    values, positions = steps.after.columns, steps.after.object.reshape(len(steps), -1, size)
    # Heights may be equal, so only the axes along which the starts differ can show whose a column is.
    axes = np.flatnonzero(starts[:, :size].std(0) > 0.05 * spread[0])
    errors = np.abs(values[:, :, None, None] - positions[:, None, :, axes]).max(0)  # (columns, objects, axes)
    if not len(errors) or (errors.min(0) > 1e-3 * spread[0]).any():
        return [[] for _ in spread]
    copies = errors.argmin(0)
    stride = int(copies[1, 0] - copies[0, 0])
    if stride < size or (np.diff(copies, axis=0) != stride).any() or stride * len(copies) > values.shape[1]:
        return copies.tolist()
    # Evenly spaced positions mark blocks of columns. A block is taken to start with its position, if that fits.
    first = min(int(copies[0].min()), values.shape[1] - stride * len(copies))
    return [list(range(first + stride * index, first + stride * (index + 1))) for index in range(len(copies))]
