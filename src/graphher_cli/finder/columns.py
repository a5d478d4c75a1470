"""Gives the columns their roles, once the effector is known. A role that is in doubt is not given."""

from itertools import permutations
from typing import Any

import numpy as np

from graphher_cli.finder.effector import fitted_unit, tidy
from graphher_cli.finder.findings import Findings
from graphher_cli.finder.fitting import axis_correlations, correlation, is_copy, least_squares, norm, previous_frame
from graphher_cli.finder.limits import CLEAR, ENOUGH_TOUCHES, EXACT, FACTOR, FAR, SIGMAS, SLIGHT, TINY
from graphher_cli.scenes.scene import Vector, rounded

SQUARES = {"matrix": (9, 3), "quaternion": (4, 1), "cos_sin": (2, 1)}  # a rotation's columns, and their squares' sum


class ColumnRoles:
    """Hands out roles in order of certainty. Each column gets at most one."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.steps, self.scene = findings, findings.steps, findings.effector.scene
        self.values, self.change = self.steps.after.columns, self.steps.change.columns
        self.lasting = np.diag(correlation(self.values, self.steps.before.columns))
        self.stride, self.free = findings.effector.stride, np.ones(self.values.shape[1], bool)
        self.units = {column: tidy(scale, shift, findings.position) for column, scale, shift in findings.effector.axes}
        self.ignore: list[int] = []

    def assign(self) -> dict[str, Any]:
        """The scene's keys for these columns."""
        findings, steps, previous = self.findings, self.steps, previous_frame(self.steps)
        position, goal, hand = steps.after.object, steps.after.goal, findings.position
        self._take([*previous, *findings.effector.columns])
        item: dict[str, Any] = {"position": self._copy_of(position), "offset": self._copy_of(position - hand)}
        # If the positions share a unit, the velocities are taken to share one too, and the angles to be in radians.
        sizes = [abs(scale) for scale, _ in self.units.values()]
        self.has_one_unit = np.ptp(sizes) < EXACT * min(sizes)
        # Copies of the desired goal would give it away in hindsight, and copies of the object say nothing new.
        copies = is_copy(self.values, np.hstack([position, goal, goal - position, goal - hand])).any(1)
        self.ignore += self._take((copies & ~findings.with_object) | self._noise())
        item["rotation"], others = self._rotations()
        values: dict[str, Any] = {"gripper": self._gripper(), "joints": self._joints(), "points": self._points(others)}
        # A velocity may follow the action more closely than the whole step's motion does.
        commanded = findings.motion - least_squares(steps.actions, findings.motion)[1]
        values["effector"] = {"velocity": self._velocity(findings.motion) or self._velocity(commanded)}
        if item["rotation"] and len(others) == 2 and self.change[findings.untouched][:, others].any():
            values["effector"]["heading"] = self._take(others) or None
        item["velocity"] = self._velocity(steps.change.object - findings.motion) or self._velocity(steps.change.object)
        item |= self._yaw() if self.has_one_unit and not item["rotation"] else {}
        # The object's tilts and spins remain. Neither the frame nor a mirror could turn them.
        start_alike = steps.starts.columns.std(0) < self.values.std(0) / FAR
        self.ignore += self._take(findings.with_object & (start_alike | bool(item["rotation"])))
        for column, source in previous.items():
            if source in self.units and self.lasting[column]:
                earlier = np.polyval(self.units[source], steps.before.columns[:, source])
                self.units[column] = fitted_unit(self.values[:, column], earlier)
        units = sorted(self.units.items())
        values |= {"scale": {c: s for c, (s, _) in units if s != 1}, "shift": {c: s for c, (_, s) in units if s}}
        return values | {"object": item, "previous": previous, "ignore": sorted(self.ignore)}

    def _take(self, columns: Any) -> list[int]:
        """Gives those of `columns` that are free, which may be a mask, and marks them as taken."""
        taken = [column for column in np.arange(len(self.free))[columns].tolist() if self.free[column]]
        self.free[taken] = False
        return taken

    def _runs(self, size: int) -> Any:
        """Yields each run of `size` columns that is still free when its turn comes."""
        runs = (np.arange(first, first + size) for first in range(len(self.free) - size + 1))
        return (run for run in runs if self.free[run].all())

    def _copy_of(self, vector: np.ndarray) -> list[int] | None:
        """The columns that hold (steps, axes) `vector` in some units, if every axis has one."""
        # Values tell where correlations cannot: along an axis that shows only noise, or on a hinge.
        equal = np.abs(self.values[:, :, None] - vector[:, None]).mean(0) < SLIGHT**2 * self.stride
        likeness = (correlation(self.values, vector) ** 2 + equal) * self.free[:, None]
        columns = likeness.argmax(0).tolist()
        if likeness.max(0).min() < 1 - EXACT or len(set(columns)) < len(columns):
            return None
        for axis, column in enumerate(columns):
            self.units[column] = (1, 0) if equal[column, axis] else fitted_unit(self.values[:, column], vector[:, axis])
        return self._take(columns)

    def _noise(self) -> np.ndarray:
        """The columns that are new at each step, tell nothing of the last step and foretell nothing of the next."""
        steps, findings = self.steps, self.findings
        surprise = least_squares(steps.actions, findings.motion)[1]
        signals = np.c_[steps.actions, findings.motion, surprise, steps.change.object, findings.position]
        told = np.abs([correlation(state.columns, signals) for state in (steps.before, steps.after)]).max((0, 2))
        is_random = np.maximum(told, np.abs(self.lasting)) < SIGMAS / np.sqrt(len(steps))
        return is_random & (steps.starts.columns.std(0) > SLIGHT * self.values.std(0) + TINY)

    def _with_rates(self, columns: Any) -> dict[str, list[int]]:
        """Takes columns as positions, each with the column that is its velocity if there is one."""
        positions, rates = [], []
        for column in (one for one in sorted(columns, key=lambda one: -self.lasting[one]) if self.free[one]):
            positions += self._take([column])
            alike = np.abs(correlation(self.change[:, column], self.values)) * self.free
            rates += self._take([alike.argmax()]) if alike.max() > CLEAR else []
        return {"position": sorted(positions), "velocity": sorted(rates)}

    def _gripper(self) -> dict[str, Any]:
        return self.findings.gripper.model_dump() | self._with_rates(self.findings.gripper.position)

    def _joints(self) -> dict[str, list[int]]:
        """The other columns that move along with the effector, if there are enough of them for an arm."""
        rows = self.findings.untouched
        left = least_squares(self.findings.motion[rows], self.change[rows])[1]
        follows = (left.var(0) < (1 - SLIGHT) * self.change[rows].var(0)) & (self.lasting > 1 - SLIGHT**2)
        if len(joints := np.flatnonzero(follows & self.free & ~self.findings.with_object)) < self.scene.dimensions:
            return {}
        # Joints stand in a row, and a wrist that keeps its heading hardly follows.
        return self._with_rates(range(joints[0], joints[-1] + 1) if np.ptp(joints) < FACTOR * len(joints) else joints)

    def _velocity(self, motion: np.ndarray) -> Vector | None:
        """The columns that are most like (steps, axes) `motion`, if both axes of the plane have one."""
        alike, plane = axis_correlations(motion, self.values) * self.free, self.scene.plane
        columns = np.abs(alike).argmax(1)
        # An object mostly rises and falls as it tilts, so its spin could pass for a vertical velocity.
        sure = np.abs(alike).max(1) > [CLEAR if axis in plane else 1 - SLIGHT**2 for axis in range(len(alike))]
        if not sure[plane].all() or len(set(columns[sure])) < sure.sum():
            return None
        for axis, column in zip(np.flatnonzero(sure), self._take(columns[sure]), strict=True):
            size = 1 if self.has_one_unit else motion[:, axis].std() / self.values[:, column].std() / self.stride
            self.units[column] = rounded(np.sign(alike[axis, column]) * size), 0
        return [int(column) if is_sure else None for column, is_sure in zip(columns, sure, strict=True)]

    def _rotations(self) -> tuple[dict[str, list[int]], list[int]]:
        """The matrix, quaternion or cosine and sine that turn with the object, and the columns of others."""
        found, others = dict[str, list[int]](), list[int]()
        for form, (size, squares) in SQUARES.items():
            for run in self._runs(size):
                if np.abs((self.values[:, run] ** 2).sum(1) - squares).max() > EXACT:
                    continue
                if not self.findings.with_object[block := self._take(run)].any():
                    others += block
                elif not found and (ordered := self._upright(block) if form == "quaternion" else block):
                    found[form] = ordered
                else:
                    self.ignore += block
        self.free[others] = True
        return found, others

    def _upright(self, block: list[int]) -> list[int] | None:
        """A quaternion's columns as w, x, y, z. Of an object that turns about the vertical, two hold nearly all."""
        shares, orders = np.median(self.values[self.findings.moving] ** 2, axis=0), [block, [block[3], *block[:3]]]
        tilts = [sum(shares[order[1 + axis]] for axis in self.scene.plane) for order in orders]
        return orders[np.argmin(tilts)] if min(tilts) < min(EXACT, max(tilts) / FAR) else None

    def _yaw(self) -> dict[str, Any]:
        """Angles in a row whose rates stand in a row too, or else the one column that pushing off centre turns."""
        findings, (x, y), rows = self.findings, self.scene.plane, self.findings.moving
        if rows.sum() < ENOUGH_TOUCHES:
            return {}
        angles = findings.with_object & self.free & (np.abs(self.values).max(0) < 4 * np.pi)
        size, up = (3, self.scene.vertical) if self.scene.dimensions == 3 else (1, 0)
        turns = np.sin(self.change[rows])  # An angle may wrap round.
        alike, lever = correlation(turns, self.values[rows]), findings.position - self.steps.before.object
        pairs = [(a, b) for a, b in permutations(self._runs(size), 2) if angles[a].any() and not {*a} & {*b}]
        pairs = [(a, b) for a, b in pairs if alike[a[up], b[up]] > CLEAR]
        torque = (lever[:, x] * findings.motion[:, y] - lever[:, y] * findings.motion[:, x])[rows]
        if pairs:
            angle, rate = max(pairs, key=lambda pair: alike[pair][up] + alike[pair].mean())
            columns = self._take([angle[up], rate[up]])
            self.ignore += self._take([*angle, *rate])
        elif angles.sum() == 1 and abs(correlation(turns[:, angles], torque)) > SLIGHT * CLEAR:
            columns = self._take(angles)
        else:
            return {}
        self.units |= dict.fromkeys(columns, (-1.0 if y - x == 2 else 1.0, 0.0))  # A turn about y leads from z to x.
        spin = [columns[1] if axis == up else None for axis in range(size)] if pairs else None
        return {"yaw": columns[0], "spin": spin}

    def _points(self, rotations: list[int]) -> list[list[int]]:
        """Runs of columns in the goal's units that rest near the object, as a tool or an obstacle would."""
        starts, resting = self.steps.starts, np.median(np.abs(self.change), axis=0) < EXACT * self.stride
        resting[rotations], is_placed = False, np.abs(starts.columns).mean(0) > SLIGHT * self.stride
        return [
            self._take(run)
            for run in self._runs(self.scene.dimensions)
            if set(self.units.values()) == {(1, 0)} and resting[run].all() and is_placed[run].sum() >= 2
            if norm(starts.columns[:, run] - starts.object).mean() < (self.scene.way or 0)
        ]
