"""The scene: what the columns of an observation mean, in a task where an effector moves an object to a goal.

The object's position is the achieved goal, so the goal sets the axes and the units. Every list of columns below has
one entry for each of the goal's axes, in the goal's order, unless its comment says otherwise.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError, suggest
from graphher_cli.spaces.keys import OBSERVATION

Column = NonNegativeInt
Vector = list[Column | None]  # None stands for an axis that has no column
PlaneAxis = Literal["x", "y"]  # the first and the second axis of the plane in which the object slides
PLANE_AXES: tuple[PlaneAxis, PlaneAxis] = ("x", "y")


class Description(pydantic.BaseModel):
    """A part of a scene. Unknown keys are refused."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class Effector(Description):
    """The part of the robot that touches the object."""

    position: list[Column] = Field(min_length=2, max_length=3)
    velocity: Vector | None = None
    actions: list[Column] | None = None  # the action that moves it along each axis; None under joint control
    reversed_actions: list[Column] = []  # those of `actions` that move it toward lower values


class Object(Description):
    """The thing whose position is the achieved goal."""

    position: list[Column] | None = None  # None if only the achieved goal holds it
    offset: list[Column] | None = None  # its position less the effector's
    velocity: Vector | None = None  # its own, or relative to the effector's
    yaw: Column | None = None  # its angle in the plane, in radians
    tilt: list[Column] | None = Field(default=None, min_length=2, max_length=2)  # its angles about x and y
    spin: Vector | None = None  # its angular velocity; in two dimensions, one column
    symmetry: PositiveInt | None = None  # how often it looks the same in one turn: 4 for a cube
    reach: PositiveFloat | None = None  # the effector's distance on touching it; by default the tolerance


class Gripper(Description):
    """The fingers, with any number of columns."""

    position: list[Column] = []
    velocity: list[Column] = []
    axis: PlaneAxis | None = None  # two fingers that open along this axis trade places in its mirror
    action: Column | None = None  # the action that works them, if they can pick the object up
    closes: Literal[-1, 1] = -1  # the value of that action that closes them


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
    tolerance: PositiveFloat  # how near the object must come to its goal
    vertical: Column = 2  # which of three axes points up
    effector: Effector
    object: Object = Object()
    objects: Objects | None = None
    gripper: Gripper = Gripper()
    mirrors: dict[PlaneAxis, float | None] = {}  # for each axis along which the task is symmetric, the centre
    anywhere: bool = False  # the task is the same everywhere in the plane
    hold: bool = False  # hindsight goals must be held and not just touched, even if the env ends at its own
    scale: dict[Column, float] = {}  # value × scale + shift puts a column into the goal's units
    shift: dict[Column, float] = {}
    ignore: list[Column] = []  # noise and copies of the goals, which the networks do not get
    found_in: NonNegativeInt = 0  # the env steps that it took to find this scene
    in_demonstrations: bool = False  # those were demonstrated steps, and no trials

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        """Reads a scene as YAML gives it, and raises a `UsageError` that names the first key at fault."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        *owner, name = map(str, problem["loc"])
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
    def reach(self) -> float:
        """The distance between the effector and the object when they touch."""
        return self.object.reach or self.tolerance

    def roles(self) -> Iterator[tuple[str, list[int]]]:
        """Each key that lists columns of the observation, with its columns."""
        for role in ("effector", "object", "gripper"):
            for kind in ("position", "offset", "velocity", "yaw", "tilt", "spin"):
                value = getattr(getattr(self, role), kind, None)
                if columns := present([value] if isinstance(value, int) else value):
                    yield f"{role}.{kind}", columns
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
        vectors = {f"effector.{kind}": getattr(effector, kind) for kind in ("position", "velocity", "actions")}
        vectors |= {f"object.{kind}": getattr(item, kind) for kind in ("position", "offset", "velocity", "spin")}
        for name, vector in vectors.items():
            size = 1 if name == "object.spin" and dimensions == 2 else dimensions
            if vector is not None and len(vector) != size:
                raise UsageError(
                    f"scene.{name} has {len(vector)} entries. For a goal of {dimensions} axes, give {size}."
                )
        lists = [(name, columns, width) for name, columns in self.roles()]
        lists += [(name, list(getattr(self, name)), width) for name in ("scale", "shift")]
        lists += [("effector.actions", effector.actions or [], n_actions), ("vertical", [self.vertical], 3)]
        lists += [("gripper.action", present([self.gripper.action]), n_actions)]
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


def present(vector: Vector | list[int] | None) -> list[int]:
    """The columns that a vector has."""
    return [column for column in vector or () if column is not None]


def claims_of(scene: dict[str, Any]) -> dict[str, Any]:
    """A config's scene as one would declare it, which leaves out how it was found."""
    return {key: value for key, value in scene.items() if key not in ("found_in", "in_demonstrations")}


def rounded(value: float, digits: int = 4) -> float:
    """The value with this many significant digits, as a person would write it in YAML."""
    return float(f"{value:.{digits}g}")


def _listed(columns: list[int]) -> str:
    in_a_row = len(columns) > 2 and columns == list(range(columns[0], columns[-1] + 1))
    return f"{columns[0]}-{columns[-1]}" if in_a_row else ", ".join(map(str, columns))


def describe(scene: Scene, config: Mapping[str, Any]) -> dict[str, str]:
    """The summary's lines, by their labels. What follows from the scene is read from the run's final `config`."""
    steps = "demonstrated steps" if scene.in_demonstrations else "steps"
    how = f"found in {scene.found_in:,} {steps}" if scene.found_in else "declared"
    moved = "each of several objects" if scene.objects else "an object"
    lines = {"scene": f"{how}: an effector moves {moved} to within {scene.tolerance:g} of its goal"}
    if scene.objects:
        columns = scene.objects.columns
        where = "; ".join(_listed(own) or "only in achieved_goal" for own in columns) if columns else "a node each"
        lines["  objects"] = f"{where}. Below, one object's columns follow those that belong to none."
    for role in ("effector", "object", "gripper"):
        parts = [f"{name.partition('.')[2]} {_listed(c)}" for name, c in scene.roles() if name.startswith(role)]
        if role == "effector":
            actions = scene.effector.actions
            parts.append(f"moved by actions {_listed(actions)}" if actions else "no action moves it along one axis")
        if role == "object" and scene.object.position is None:
            parts.insert(0, "position in achieved_goal only")
        if role == "gripper" and scene.gripper.action is not None:
            parts.append(f"lifts the object when action {scene.gripper.action} is {scene.gripper.closes:+}")
        if parts:
            lines[f"  {role}"] = "; ".join(parts)
    others = {
        "kept as they are": scene.unexplained,
        "dropped as noise, copies or the object's tumbling": scene.ignore,
        "converted": sorted(scene.scale | scene.shift),
    }
    if text := "; ".join(f"{_listed(columns)} {fate}" for fate, columns in others.items() if columns):
        lines["  others"] = text
    pieces = {
        name for place in ("env", "input", "learner") for name, on in (config["pipeline"][place] or {}).items() if on
    }
    uses = {
        "one object at a time": "focus" in pieces,
        "a graph of all objects": "object_graph" in pieces,
        "credit for each object": (config["buffer"].get("objects") or {}).get("credit_within"),
        "inputs relative to the effector": "near_object" in pieces,
        "a frame that faces the object": "frame" in pieces,
        "the same policy everywhere on the table": scene.anywhere and not pieces & {"entity_graph", "object_graph"},
        "a mirror in x": "mirror_x" in pieces,
        "a mirror in y": "mirror_y" in pieces,
        "goals that must be held": config["buffer"].get("ends_on_success") is False,
        "a relay": config["buffer"].get("relay"),
        "exploring that grips the object": (config["buffer"].get("relay") or {}).get("grip_action") is not None,
        "priority where the object moved": config["buffer"].get("priority_share"),
        "an entity graph": "entity_graph" in pieces,
    }
    lines["  so it uses"] = ", ".join(use for use, used in uses.items() if used) or "none of this"
    if pieces & {"mirror_x", "mirror_y", "withheld_place", "withheld_heading"}:
        lines["  symmetries"] = "are tested on training's own steps, and dropped if they fail"
    return lines
