"""The scene: what the columns of an observation mean, in a task where an effector moves an object to a goal.

The object's position is the achieved goal, so the goal sets the axes and the units. Every list of columns below has
one entry for each of the goal's axes, in the goal's order, unless its comment says otherwise.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, Self, get_args

import numpy as np
import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError, suggest
from graphher_cli.scenes.kinds import ROTATION_SIZES, RotationForm, present
from graphher_cli.spaces.keys import OBSERVATION

Column = NonNegativeInt
Vector = list[Column | None]  # None stands for an axis that has no column
PlaneAxis = Literal["x", "y"]  # the first and the second axis of the plane in which the object slides
PLANE_AXES: tuple[PlaneAxis, PlaneAxis] = ("x", "y")
CLOSE = 0.6  # of the tolerance or the reach: the scale of close-up inputs, and the helper task's tolerance
CLOSE_STRIDES = 0.8  # the same scale in strides of a decision
# The usual way should take about 12 decisions. Within these limits, the env's actions are left as they are.
FEWEST_DECISIONS, USUAL_DECISIONS, MOST_DECISIONS = 3, 12, 24


class Description(pydantic.BaseModel):
    """A part of a scene. Unknown keys are refused."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class Effector(Description):
    """The part of the robot that touches the object."""

    position: list[Column] = Field(min_length=2, max_length=3)
    velocity: Vector | None = None
    actions: list[Column] | None = None  # the action that moves it along each axis; None under joint control
    reversed_actions: list[Column] = []  # those of `actions` that move it toward lower values
    heading: list[Column] | None = Field(default=None, min_length=2, max_length=2)  # a wrist's cosine and sine
    tip: list[float] | None = None  # the fingertips less `position`
    stride: PositiveFloat | None = None  # how far it moves in an env step, while a full action is held
    lag: NonNegativeFloat = 0  # the env steps by which it trails the actions


class Object(Description):
    """The thing whose position is the achieved goal."""

    position: list[Column] | None = None  # None if only the achieved goal holds it
    offset: list[Column] | None = None  # its position less the effector's
    velocity: Vector | None = None  # its own, or relative to the effector's
    # One form and its columns: a quaternion as w, x, y, z, a matrix by rows, or Euler angles about x, y and z.
    rotation: dict[RotationForm, list[Column]] = Field(default={}, max_length=1)
    yaw: Column | None = None  # its angle in the plane, in radians
    tilt: list[Column] | None = Field(default=None, min_length=2, max_length=2)  # its angles about x and y
    spin: Vector | None = None  # its angular velocity; in two dimensions, one column
    symmetry: PositiveInt | None = None  # how often it looks the same in one turn: 4 for a cube
    reach: PositiveFloat | None = None  # the effector's distance on touching it


class Gripper(Description):
    """The fingers, with any number of columns."""

    position: list[Column] = []
    velocity: list[Column] = []
    axis: PlaneAxis | None = None  # two fingers that open along this axis trade places in its mirror
    action: Column | None = None  # the action that works them, if there is one
    closes: Literal[-1, 1] = -1  # the value of that action that closes them


class Joints(Description):
    """The arm's joints, with any number of columns."""

    position: list[Column] = []
    velocity: list[Column] = []


class Objects(Description):
    """Several objects of one kind, each with a goal of its own."""

    columns: list[list[Column]] | None = Field(default=None, min_length=1)  # each one's; None for a graph's nodes
    focus: bool = True  # work through them in turn; otherwise a graph network sees them all
    neighbours: NonNegativeInt = 2  # how many of the others the networks see beside the one in focus


class Scene(Description):
    """Columns are counted through the vectors that `keys` names, end to end.

    With `objects`, all other keys count the columns that belong to no object, and after them those of one object.
    """

    keys: list[str] = Field(default=[OBSERVATION], min_length=1)
    columns: PositiveInt | None = None  # how many there are; filled in from the env
    tolerance: PositiveFloat | None = None  # how near the object must come to its goal, if that is what counts
    way: PositiveFloat | None = None  # the usual distance from the effector to the object, and on to the goal
    vertical: Column = 2  # which of three axes points up
    effector: Effector
    object: Object = Object()
    objects: Objects | None = None
    gripper: Gripper = Gripper()
    joints: Joints = Joints()
    # Under joint control, the env's actions for each of the policy's, which all other keys then count.
    mixing: list[list[float]] = []
    points: list[list[Column]] = []  # the positions of other things, such as a tool or an obstacle
    previous: dict[Column, Column] = {}  # columns that repeat another, as it was a step earlier
    mirrors: dict[PlaneAxis, float | None] = {}  # for each axis along which the task is symmetric, the centre
    anywhere: bool = False  # the task is the same everywhere in the plane
    frame: bool | None = None  # the networks see the plane turned toward the object; by default only with `anywhere`
    play: bool | dict[str, Any] = True  # the guided controller explores, with these settings
    hold: bool = False  # hindsight goals must be held and not just touched, even if the env ends at its own
    scale: dict[Column, float] = {}  # value × scale + shift puts a column into the goal's units
    shift: dict[Column, float] = {}
    ignore: list[Column] = []  # noise and copies of the goals, which the networks do not get
    tasks: dict[str, dict[str, Any]] = {}  # with `env.tasks`: the keys in which each task's own scene differs
    found_in: NonNegativeInt = 0  # the env steps that it took to find this scene
    found: list[str] = []  # the keys that were not declared, if others were
    in_demonstrations: bool = False  # those were demonstrated steps, and no trials

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        """Reads a scene as YAML gives it, and raises a `UsageError` that names the first key at fault."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        *owner, name = [str(part) for part in problem["loc"] if part not in ("[key]", "bool")]
        key = ".".join(["scene", *owner, name])
        if problem["type"] == "extra_forbidden":
            section = cls.model_fields[owner[0]].annotation if owner else cls
            section = next(iter(get_args(section)), section)
            raise UsageError(f"Unknown key '{key}'. {suggest(name, getattr(section, 'model_fields', ()))}")
        if problem["type"] == "missing":
            raise UsageError(f"The scene has no '{key}'. Set it, or use scene=auto.")
        raise UsageError(f"{key}={problem['input']!r}: {problem['msg']}.")

    def as_config(self) -> dict[str, Any]:
        """Plain data for YAML, without the keys that have their default values."""
        return self.model_dump(exclude_defaults=True)

    @property
    def dimensions(self) -> int:
        """The number of the goal's axes: 2 or 3."""
        return len(self.effector.position)

    @property
    def plane(self) -> list[int]:
        """The goal's two axes along which the object slides."""
        return plane_axes(self.dimensions, self.vertical)

    @property
    def action_repeat(self) -> int:
        """The env steps of a decision. It is a power of two, so that slightly different measurements agree."""
        steps, stride = max(self.effector.lag, 1), self.effector.stride
        if self.way and stride and self.way > MOST_DECISIONS * stride * steps:
            steps = 2 ** math.floor(math.log2(self.way / (USUAL_DECISIONS * stride)))
        return int(2 ** round(math.log2(steps)))

    @property
    def action_scale(self) -> float:
        """The share of their range that the actions which move the effector may use."""
        decisions = (
            self.way / (self.effector.stride * self.action_repeat) if self.way and self.effector.stride else None
        )
        return rounded(decisions / USUAL_DECISIONS, 1) if decisions and decisions < FEWEST_DECISIONS else 1.0

    @property
    def decision_stride(self) -> float | None:
        """How far the effector moves in one decision, with that repeat and that scale."""
        return self.effector.stride and self.effector.stride * self.action_repeat * self.action_scale

    @property
    def reach(self) -> float:
        """The distance between the fingertips and the object when they touch. It is 1 while nothing is measured."""
        if self.object.reach or not self.decision_stride:
            return self.object.reach or self.tolerance or 1.0
        by_stride = rounded(rounded(CLOSE_STRIDES * self.decision_stride, 1) / CLOSE)
        # A tolerance of about that size is known more exactly, and one of 6 mm says nothing of the fingers.
        return self.tolerance if self.tolerance and 2 / 3 < self.tolerance / by_stride < 5 / 3 else by_stride

    @property
    def precision(self) -> float:
        """The tolerance, or without one the reach."""
        return self.tolerance or self.reach

    def units(self, column: int) -> tuple[float, float]:
        """The scale and shift that put a column into the goal's units, and the effector at its fingertips."""
        shift, source = self.shift.get(column, 0), self.previous.get(column, column)
        for columns, sense in ((self.effector.position, 1), (self.object.offset or [], -1)):
            if self.effector.tip and source in columns:
                shift += sense * self.effector.tip[columns.index(source)]
        return self.scale.get(column, 1), shift

    def fingertips(self, columns: np.ndarray) -> np.ndarray:
        """Where the fingertips are, given the env's own (..., columns) values."""
        scale, shift = np.transpose([self.units(column) for column in self.effector.position])
        return columns[..., self.effector.position] * scale + shift

    def roles(self) -> Iterator[tuple[str, list[int]]]:
        """Each key that lists columns of the observation, with its columns."""
        for role in ("effector", "object", "gripper", "joints"):
            for kind in ("position", "offset", "velocity", "heading", "rotation", "yaw", "tilt", "spin"):
                value = getattr(getattr(self, role), kind, None)
                value = next(iter(value.values()), None) if isinstance(value, dict) else value
                if columns := present([value] if isinstance(value, int) else value):
                    yield f"{role}.{kind}", columns
        yield from (("points", point) for point in self.points)
        if self.previous:
            yield "previous", list(self.previous)
        if self.ignore:
            yield "ignore", self.ignore

    @property
    def unexplained(self) -> list[int]:
        """The columns that have no role."""
        explained = {column for _, columns in self.roles() for column in columns}
        return [column for column in range(self.columns or 0) if column not in explained]

    def require_fit(self, width: int, dimensions: int, n_actions: int) -> None:
        """Raises a `UsageError` unless the scene suits an env with these numbers of columns, axes and actions."""
        if self.columns != width:
            raise UsageError(
                f"scene.columns is {self.columns}, but the env gives {width}. Correct it, or set scene=null."
            )
        effector, item = self.effector, self.object
        vectors = {f"effector.{kind}": getattr(effector, kind) for kind in ("position", "velocity", "actions", "tip")}
        vectors |= {f"object.{kind}": getattr(item, kind) for kind in ("position", "offset", "velocity", "spin")}
        for form, columns in item.rotation.items():
            if len(columns) != ROTATION_SIZES[form] or item.yaw is not None or item.tilt:
                raise UsageError(
                    f"scene.object.rotation.{form} takes {ROTATION_SIZES[form]} columns, in place of yaw and tilt."
                )
        for name, vector in [*vectors.items(), *(("points", point) for point in self.points)]:
            size = 1 if name == "object.spin" and dimensions == 2 else dimensions
            if vector is not None and len(vector) != size:
                raise UsageError(
                    f"scene.{name} has {len(vector)} entries. For a goal of {dimensions} axes, give {size}."
                )
        lists = [(name, columns, width) for name, columns in self.roles()]
        lists += [(name, list(getattr(self, name)), width) for name in ("scale", "shift")]
        lists += [("effector.actions", effector.actions or [], n_actions), ("vertical", [self.vertical], 3)]
        lists += [("gripper.action", present([self.gripper.action]), n_actions)]
        lists += [("previous", list(self.previous.values()), width)]
        for name, indices, size in lists:
            if indices and max(indices) >= size:
                raise UsageError(f"scene.{name} names index {max(indices)} of {size}. Use 0 to {size - 1}.")
        column, count = Counter(column for _, columns in self.roles() for column in columns).most_common(1)[0]
        if count > 1:
            names = " and ".join(f"scene.{name}" for name, columns in self.roles() if column in columns)
            raise UsageError(f"Column {column} stands twice, in {names}. Give it one role.")


def plane_axes(dimensions: int, vertical: int) -> list[int]:
    """The two axes that are not vertical."""
    return [0, 1] if dimensions == 2 else [axis for axis in range(3) if axis != vertical]


def rounded(value: float, digits: int = 4) -> float:
    """The value with this many significant digits, as a person would write it in YAML."""
    return float(f"{value:.{digits}g}")
