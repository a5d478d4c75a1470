"""Turns what the steps showed of an effector into a whole scene. A claim that is in doubt is left out."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphher_cli.finder.effector import Candidate, has_own_action, tidy, weigh
from graphher_cli.finder.fitting import correlation, fit_response, is_copy, least_squares, norm, previous_frame
from graphher_cli.finder.limits import CLEAR, ENOUGH_TOUCHES, EXACT, FACTOR, FAR, FEWEST_TOUCHES, SIGMAS, SLIGHT, TINY
from graphher_cli.finder.mirrors import scene_mirror_fault
from graphher_cli.finder.steps import Reward, Steps
from graphher_cli.scenes.kinds import ROTATION_SIZES
from graphher_cli.scenes.scene import PLANE_AXES, Scene, Vector, rounded

Sense = Literal[-1, 1]


@dataclass
class Findings:
    """The effector, with the steps that showed it."""

    effector: Candidate
    steps: Steps
    moving: np.ndarray  # whether the object moved in each step
    probes: Steps  # those that tell what each action does

    def __post_init__(self) -> None:
        steps = self.steps
        self.position = self.effector.position(steps.after.columns)
        self.motion = self.position - self.effector.position(steps.before.columns)

    @cached_property
    def moves(self) -> Steps:
        """The steps in which the object moved."""
        return self.steps[self.moving]

    @cached_property
    def untouched(self) -> np.ndarray:
        """Whether each step came before its trial's first move of the object."""
        count = self.moving.cumsum()
        return count == count[np.arange(len(count)) - self.steps.age]

    @cached_property
    def lifted(self) -> np.ndarray:
        """Whether the object was in the air in each step, and moved with the effector."""
        steps, scene, up = self.steps, self.effector.scene, self.effector.scene.vertical
        if scene.dimensions == 2:
            return np.zeros(len(steps), bool)
        height = steps.after.object[:, up] - steps.after.object[np.arange(len(steps)) - steps.age, up]
        together = norm(steps.change.object - self.motion) < CLEAR * norm(self.motion)
        return (height > self.effector.stride) & together & self.moving

    @cached_property
    def with_object(self) -> np.ndarray:
        """Whether each column changes when the object moves, and hardly at all before that."""
        change, calm = np.abs(self.steps.change.columns), self.untouched & (self.steps.age > 0)
        if not (self.moving.any() and calm.any()):
            return np.zeros(change.shape[1], bool)
        pushed, resting = (np.quantile(change[rows], 0.75, axis=0) for rows in (self.moving, calm))
        return pushed > FAR * CLEAR * resting + TINY


def finger_actions(findings: Findings) -> list[tuple[int, Sense, list[int]]]:
    """The spare actions that work some columns, the last first. Each comes with the sense that lowers its columns."""
    probes, found = findings.probes, list[tuple[int, Sense, list[int]]]()
    if not findings.effector.idle.any():
        return found
    # Slow fingers move for as long as the action is held, and quick ones are simply where it says.
    slow, quick = findings.effector.response, fit_response(probes, probes.after.columns)
    gain = np.where((slow.explained > quick.explained)[:, None], slow.gain, quick.gain)
    explained = np.maximum(slow.explained, quick.explained)
    sizes = np.abs(gain) * probes.actions.std(0)
    explained *= has_own_action(sizes) & (sizes.max(1) > findings.steps.after.columns.std(0) / FAR)
    for action in np.flatnonzero(findings.effector.idle)[::-1].tolist():
        if columns := np.flatnonzero((explained > CLEAR) & (sizes.argmax(1) == action)).tolist():
            found.append((action, -1 if gain[columns[0], action] > 0 else 1, columns))
    return found


def lifting_action(findings: Findings) -> tuple[int, Sense] | None:
    """The spare action and its sense with which the object was held up, if it ever was."""
    if not findings.lifted.any():
        return None
    senses = np.sign(findings.steps.actions[findings.lifted]).mean(0) * findings.effector.idle
    action = int(np.abs(senses).argmax())
    return (action, 1 if senses[action] > 0 else -1) if abs(senses[action]) > CLEAR else None


def axis_correlations(motion: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each column's correlation with (steps, axes) `motion` along each axis, the other axes' effects taken out."""
    rests = (least_squares(np.delete(motion, a, 1), np.c_[values, along])[1] for a, along in enumerate(motion.T))
    return np.array([correlation(rest[:, :-1], rest[:, -1]) for rest in rests])


class ColumnRoles:
    """Hands out roles in order of certainty. Each column gets at most one."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.steps, self.scene = findings, findings.steps, findings.effector.scene
        self.values, self.change = self.steps.after.columns, self.steps.change.columns
        self.free, self.varies = np.ones(self.values.shape[1], bool), np.ptp(self.values, axis=0) > TINY
        self.units: dict[int, tuple[float, float]] = {}
        self.ignore: list[int] = []
        self._other_rotations: list[int] = []

    def assign(self) -> dict[str, Any]:
        """The scene's keys for these columns."""
        findings, steps, previous = self.findings, self.steps, previous_frame(self.steps)
        self._take(list(previous))
        self._take(findings.effector.columns)
        self.units = {column: tidy(scale, shift, findings.position) for column, scale, shift in findings.effector.axes}
        position, goal = steps.after.object, steps.after.goal
        item: dict[str, Any] = {
            "position": self._copy_of(position),
            "offset": self._copy_of(position - findings.position),
        }
        # If the positions share a unit, the velocities are taken to share one too, and the angles to be in radians.
        sizes = [abs(scale) for scale, _ in self.units.values()]
        same_units = np.ptp(sizes) < EXACT * min(sizes)
        # Copies of the desired goal would give it away in hindsight, and copies of the object say nothing new.
        copies = is_copy(self.values, np.hstack([position, goal, goal - position, goal - findings.position]))
        self.ignore += self._take((copies.any(1) & ~findings.with_object) | self._noise())
        item |= self._rotation() if same_units else {}
        values: dict[str, Any] = {"gripper": self._gripper(), "joints": self._joints(), "previous": previous}
        commanded = findings.motion - least_squares(steps.actions, findings.motion)[1]
        velocity = self._velocity(findings.motion, same_units) or self._velocity(commanded, same_units)
        item["velocity"] = self._velocity(steps.change.object - findings.motion, same_units)
        item["velocity"] = item["velocity"] or self._velocity(steps.change.object, same_units)
        item |= self._yaw() if same_units and "rotation" not in item else {}
        values["points"] = self._points() if set(self.units.values()) == {(1, 0)} else []
        # The object's tilts and spins remain. Neither the frame nor a mirror could turn them.
        start_alike = steps.starts.columns.std(0) < self.values.std(0) / FAR
        self.ignore += self._take(findings.with_object & (start_alike | bool(item.get("rotation"))))
        for column, source in previous.items():
            if source in self.units and self.varies[column]:
                earlier = steps.before.columns[:, source] * self.units[source][0] + self.units[source][1]
                self.units[column] = tidy(*least_squares(self.values[:, column], earlier)[0], earlier)
        units = sorted(self.units.items())
        values |= {"scale": {c: s for c, (s, _) in units if s != 1}, "shift": {c: s for c, (_, s) in units if s}}
        return values | {"effector": {"velocity": velocity}, "object": item, "ignore": sorted(self.ignore)}

    def _take(self, columns: Any) -> list[int]:
        """Gives those of `columns` that are free, which may be a mask, and marks them as taken."""
        taken = [column for column in np.arange(len(self.free))[columns].tolist() if self.free[column]]
        self.free[taken] = False
        return taken

    def _copy_of(self, vector: np.ndarray) -> list[int] | None:
        """The columns that hold (steps, axes) `vector` in some units, if every axis has one."""
        # An axis along which it never moved is matched by its value, and on a hinge all axes are alike.
        equal = np.abs(self.values[:, :, None] - vector[:, None]).max(0) < EXACT * self.findings.effector.stride
        likeness = (correlation(self.values, vector) ** 2 + equal) * self.free[:, None]
        columns = likeness.argmax(0).tolist()
        if likeness.max(0).min() < 1 - EXACT or len(set(columns)) < len(columns):
            return None
        for axis, column in enumerate(columns):
            fit = (1, 0) if equal[column, axis] else least_squares(self.values[:, column], vector[:, axis])[0]
            self.units[column] = tidy(*fit, vector)
        return self._take(columns)

    def _noise(self) -> np.ndarray:
        """The columns that are new at each step, tell nothing of the last step and foretell nothing of the next."""
        steps, findings, bound = self.steps, self.findings, SIGMAS / np.sqrt(len(self.steps))
        signals = np.c_[steps.actions, findings.motion, steps.change.object, findings.position, findings.moving]
        signals = np.c_[signals, least_squares(steps.actions, findings.motion)[1]]
        told = np.abs([correlation(state.columns, signals) for state in (steps.before, steps.after)]).max((0, 2))
        lasting = np.abs(np.diag(correlation(self.values, steps.before.columns)))
        return (np.maximum(told, lasting) < bound) & (steps.starts.columns.std(0) > SLIGHT * self.values.std(0) + TINY)

    def _rates(self, positions: list[int]) -> list[int]:
        """For each of some columns, the one that is its velocity, as far as there is one."""
        alike = np.abs(correlation(self.change[:, positions], self.values))
        return [
            column
            for row in alike
            if (row * self.free).max() > CLEAR
            for column in self._take([(row * self.free).argmax()])
        ]

    def _gripper(self) -> dict[str, Any]:
        """The action that lifted the object. Failing that, fingers' columns are taken to be an opening."""
        fingers, lifts = finger_actions(self.findings), lifting_action(self.findings)
        if not (lifts or fingers):
            return {}
        action, closes, *_ = lifts or fingers[0]
        columns = [c for one, _, columns in fingers if one == action for c in columns if self.free[c]]
        alike = np.abs(correlation(self.values[:, columns], self.change[:, columns]))
        # A position is also somewhat like its velocity's change, but less so.
        position = self._take(
            [
                c
                for c, row, back in zip(columns, alike, alike.T, strict=True)
                if not ((row > 1 - SLIGHT) & (row > back)).any()
            ]
        )
        return {"position": position, "velocity": self._rates(position), "action": action, "closes": closes}

    def _joints(self) -> dict[str, list[int]]:
        """The other columns that move along with the effector, if there are enough of them for an arm."""
        rows = self.findings.untouched & (self.steps.age > 0)
        left = least_squares(self.findings.motion[rows], self.change[rows])[1]
        follows = (left.var(0) < (1 - SLIGHT) * self.change[rows].var(0)) & self.free & ~self.findings.with_object
        follows &= np.diag(correlation(self.values, self.steps.before.columns)) > 1 - SLIGHT * SLIGHT
        if follows.sum() < self.scene.dimensions:
            return {}
        # Joints stand in a row, and a wrist that keeps its heading hardly follows.
        first, *_, last = np.flatnonzero(follows)
        position = self._take(
            slice(first, last + 1) if self.free[first:last].all() and last - first < FACTOR * follows.sum() else follows
        )
        return {"position": position, "velocity": self._rates(position)}

    def _velocity(self, motion: np.ndarray, same_units: bool) -> Vector | None:
        """The columns that are most like (steps, axes) `motion`, if both axes of the plane have one."""
        alike, plane = axis_correlations(motion, self.values) * self.free, self.scene.plane
        columns, best = np.abs(alike).argmax(1).tolist(), np.abs(alike).max(1)
        # An object mostly rises and falls as it tilts, so its spin could pass for a vertical velocity.
        sure = best > [CLEAR if axis in plane else 1 - SLIGHT**2 for axis in range(len(best))]
        if not sure[plane].all() or len(set(np.array(columns)[sure])) < sure.sum():
            return None
        for axis in np.flatnonzero(sure):
            size = motion[:, axis].std() / self.values[:, columns[axis]].std() / self.findings.effector.stride
            self.units[columns[axis]] = rounded(np.sign(alike[axis, columns[axis]]) * (1 if same_units else size)), 0
        return [self._take([column])[0] if is_sure else None for column, is_sure in zip(columns, sure, strict=True)]

    def _unit_blocks(self, size: int, squares: int = 1) -> list[list[int]]:
        """Takes the runs of `size` columns whose squares always add up to `squares`."""
        blocks = []
        for first in range(len(self.free) - size + 1):
            block = slice(first, first + size)
            if self.free[block].all() and np.abs((self.values[:, block] ** 2).sum(1) - squares).max() < EXACT:
                blocks.append(self._take(block))
        return blocks

    def _rotation(self) -> dict[str, Any]:
        """A matrix, a quaternion or a cosine and sine that turn with the object."""
        found: dict[str, list[int]] = {}
        turning, others = self.findings.with_object, []
        for form, squares in (("matrix", 3), ("quaternion", 1), ("cos_sin", 1)):
            for block in self._unit_blocks(ROTATION_SIZES[form], squares):  # type: ignore[index]
                if not turning[block].any():
                    others += block
                elif not found and (ordered := self._upright(block) if form == "quaternion" else block):
                    found[form] = ordered
                else:
                    self.ignore += block
        self.free[others], self._other_rotations = True, others
        return {"rotation": found} if found else {}

    def _upright(self, block: list[int]) -> list[int] | None:
        """A quaternion's columns as w, x, y, z. Of an object that turns about the vertical, two hold nearly all."""
        shares = np.median(self.findings.moves.after.columns[:, block] ** 2, axis=0)
        orders = [[0, 1, 2, 3], [3, 0, 1, 2]]
        tilts = [shares[[order[1 + axis] for axis in self.scene.plane]].sum() for order in orders]
        return [block[i] for i in orders[np.argmin(tilts)]] if min(tilts) < min(EXACT, max(tilts) / FAR) else None

    def _yaw(self) -> dict[str, Any]:
        """Angles in a row whose rates stand in a row too, or else the one column that pushing off centre turns."""
        findings, (x, y), rows = self.findings, self.scene.plane, self.findings.moving
        if rows.sum() < ENOUGH_TOUCHES:
            return {}
        angles = findings.with_object & self.free & (np.abs(self.values).max(0) < 4 * np.pi)
        turns, size = np.sin(self.change[rows]), 3 if self.scene.dimensions == 3 else 1  # An angle may wrap round.
        alike, runs = correlation(turns, self.values[rows]), sliding_window_view(np.arange(len(angles)), size)
        pairs = [
            (a, b) for a, b in permutations(runs[self.free[runs].all(1)], 2) if angles[a].any() and not {*a} & {*b}
        ]
        up, found = (3 - x - y) % size, dict[str, Any]()
        angle, rate = max(pairs, key=lambda pair: alike[pair][up] + alike[pair].mean(), default=(None, None))
        lever = findings.position - self.steps.before.object
        torque = (lever[:, x] * findings.motion[:, y] - lever[:, y] * findings.motion[:, x])[rows]
        if angle is not None and rate is not None and alike[angle[up], rate[up]] > CLEAR:
            found = {"yaw": int(angle[up]), "spin": [int(rate[up]) if axis == up else None for axis in range(size)]}
            columns = self._take([angle[up], rate[up]])
            self.ignore += self._take([*angle, *rate])
        elif angles.sum() == 1 and abs(correlation(turns[:, angles], torque)) > SLIGHT * CLEAR:
            found = {"yaw": (columns := self._take(angles))[0]}
        if found and y - x == 2:  # A turn about y leads from z to x, which is against the plane's order.
            self.units |= dict.fromkeys(columns, (-1.0, 0.0))
        return found

    def _points(self) -> list[list[int]]:
        """Runs of columns that rest near the object, as a tool or an obstacle would."""
        starts, size, points = self.steps.starts, self.scene.dimensions, []
        resting = np.median(np.abs(self.change), axis=0) < EXACT * self.findings.effector.stride
        resting[self._other_rotations] = False
        for first in range(len(self.free) - size + 1):
            place = starts.columns[:, (block := slice(first, first + size))]
            is_placed = (np.abs(place).mean(0) > SLIGHT * self.findings.effector.stride).sum() >= 2
            if (
                (self.free & resting)[block].all()
                and is_placed
                and norm(place - starts.object).mean() < (self.scene.way or 0)
            ):
                points.append(self._take(block))
        return points


def described(findings: Findings, reward: Reward | None, keys: list[str]) -> Scene:
    """The scene with every claim that the steps bear out. `reward` is None if the env's own flag decides."""
    effector, steps = findings.effector, findings.steps
    values, goal = ColumnRoles(findings).assign(), steps.starts.goal[0]
    values["effector"] |= effector.scene.effector.model_dump(exclude={"velocity", "tip"})
    scene = Scene(keys=keys, columns=steps.after.columns.shape[1], way=effector.scene.way, **values)
    scene.vertical = effector.scene.vertical
    scene.tolerance = reward and sparse_tolerance(reward, goal, scene.plane[0], scene.way or 1)
    scene.hold = not (reward and reward(goal, goal))  # If staying pays, it is not the same as ending there.
    evidence = weigh(effector, findings.moves)
    # Pressing on a drawer's top also moves it a little, so only clean touches tell where the fingertips are.
    if len(gaps := evidence.gaps[evidence.scores > CLEAR]) >= FEWEST_TOUCHES:
        if scene.dimensions == 3 and not effector.fitted:
            up = np.eye(3)[scene.vertical]
            held = (steps.after.object - findings.position)[findings.lifted]
            tip = np.median(held if len(held) else gaps * up, axis=0)
            tip *= np.abs(tip) > CLEAR * effector.stride
            scene.effector.tip = [rounded(value, 2) + 0.0 for value in tip] if tip.any() else None
        if (reach := np.quantile(norm(gaps - (scene.effector.tip or 0)), 0.25)) > FACTOR * scene.reach:
            scene.object.reach = rounded(reach, 2)
    _add_symmetries(scene, findings)
    return scene


def _add_symmetries(scene: Scene, findings: Findings) -> None:
    """Adds the mirrors that the steps allow. With both, the task is taken to be the same everywhere."""
    starts, columns = findings.steps.starts, findings.steps.after.columns
    # Columns that may place an obstacle or a current make positions matter, and cannot be mirrored.
    surroundings = (starts.columns.std(0) > SLIGHT * columns.std(0) + TINY) & ~findings.with_object
    if scene.effector.actions is None or scene.points or surroundings[scene.unexplained].any():
        return
    places, home = np.vstack(starts[1:]), findings.effector.position(starts.columns).mean(0)
    home += scene.effector.tip or 0
    for name, axis, apart in zip(PLANE_AXES, scene.plane, goals_lie_apart(scene, findings.steps), strict=True):
        middle, spread = places[:, axis].mean(), places[:, axis].std()
        if not apart and abs(home[axis] - middle) < FACTOR * spread:
            # A robot usually starts in the middle of its table, which is known more exactly than a mean of places.
            centre = home[axis] if abs(home[axis] - middle) < SIGMAS * spread / np.sqrt(len(places)) else middle
            scene.mirrors[name] = round(float(centre), 1 - int(np.floor(np.log10(scene.precision)))) + 0.0
            if scene_mirror_fault(scene, name, findings.steps):
                del scene.mirrors[name]
    scene.anywhere = len(scene.mirrors) == 2


def goals_lie_apart(scene: Scene, steps: Steps) -> np.ndarray:
    """For both axes of the plane, whether the goals clearly lie to one side of where the object starts."""
    gaps = (steps.starts.goal - steps.starts.object)[:, scene.plane]
    return np.abs(gaps.mean(0)) > np.maximum(SIGMAS * gaps.std(0) / np.sqrt(len(gaps)), FACTOR * scene.precision)


def sparse_tolerance(reward: Reward, goal: np.ndarray, axis: int, way: float) -> float | None:
    """The distance from `goal` at which the reward first changes, or None if the reward is dense or constant."""
    best, direction = reward(goal, goal), np.eye(len(goal))[axis]
    inside, outside = EXACT * way / FAR, FAR * way
    if reward(goal + inside * direction, goal) != best or reward(goal + outside * direction, goal) == best:
        return None
    for _ in range(24):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if reward(goal + middle * direction, goal) == best else (inside, middle)
    return rounded(outside, 3)
