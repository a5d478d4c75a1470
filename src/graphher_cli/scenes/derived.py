"""What follows from a scene: the settings of the pipeline pieces, the relay and the priority, as plain config."""

from typing import Any

from graphher_cli.scenes.claims import split_found
from graphher_cli.scenes.kinds import Field, Kind, movement, present
from graphher_cli.scenes.learning import learning_config
from graphher_cli.scenes.poses import turn_to_object
from graphher_cli.scenes.scene import CLOSE, PLANE_AXES, PlaneAxis, Scene, rounded
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    ACTION,
    DESIRED_GOAL,
    HEADING,
    NEIGHBOURS,
    OBSERVATION,
    RELATIVE_GOAL,
)

USUAL_TOLERANCE = 0.05  # The default lengths of the buffer, the relay and `normalise` suit this one.
STACKING_CREDIT = 0.25  # of the tolerance. The errors of objects that are put on each other add up.
Config = dict[str, Any]
WITHHELD_HEADING = {"piece": "withheld", "key": HEADING, "angles": True}


def completed(scene: Scene) -> Scene:
    """The scene of the observation after `scene_columns`, which appends the object's position, offset and yaw."""
    item, width, ignore = scene.object.model_copy(), scene.columns or 0, scene.ignore
    for kind in ("position", "offset"):
        if getattr(item, kind) is None:
            setattr(item, kind, list(range(width, width + scene.dimensions)))
            width += scene.dimensions
    for form, columns in item.rotation.items():
        if form == "yaw":
            item.yaw = columns[0]
        elif form == "euler":
            item.yaw, item.tilt = columns[3 - sum(scene.plane)], [columns[axis] for axis in scene.plane]
        else:
            item.yaw, width, ignore = width, width + 1, ignore + columns
    item.rotation = {}
    converted = {"object": item, "effector": scene.effector.model_copy(update={"tip": None}), "ignore": ignore}
    return scene.model_copy(update=converted | {"columns": width, "scale": {}, "shift": {}, "keys": [OBSERVATION]})


def fields(scene: Scene) -> list[Field]:
    """The typed fields of a completed scene. By then, other points are offsets and a previous frame is changes."""
    effector, item, gripper, joints = scene.effector, scene.object, scene.gripper, scene.joints
    angles = dict(zip(scene.plane, item.tilt or (), strict=False))
    spin = [None, None, *item.spin] if item.spin and scene.dimensions == 2 else item.spin
    spatial: list[tuple[str, Kind, Any]] = [
        ("effector.position", "point", effector.position),
        ("object.position", "point", item.position),
        ("object.offset", "vector", item.offset),
        ("object.velocity", "vector", item.velocity),
        ("object.spin", "axial", spin),
        ("effector.velocity", "vector", effector.velocity),
        ("object.rotation", "rotation", [angles.get(i) if i in scene.plane else item.yaw for i in range(3)]),
        *(("points", "vector", point) for point in scene.points),
    ]
    now = [Field(name, kind, [*columns, None][:3]) for name, kind, columns in spatial if columns]
    now += [Field("gripper", "scalar", gripper.position), Field("gripper", "scalar", gripper.velocity)]
    now += [Field("joints", "joint", joints.position + joints.velocity)]
    change_of: dict[int | None, int] = {source: column for column, source in scene.previous.items()}
    changes: dict[Kind, Kind] = {"point": "vector", "rotation": "axial"}
    return now + [Field(name, changes.get(kind, kind), list(map(change_of.get, cs))) for name, kind, cs in now]


def derived_config(scene: Scene, graph: bool, goal: Config | None = None) -> Config:
    """The config that a scene stands for under this `env.goal`. With `graph`, the networks get an entity graph."""
    config = _many_objects(scene, graph) if scene.objects else _one_object(scene, graph)
    if goal and goal.get("angles"):
        turn_to_object(config, completed(scene), goal)
    if scene.action_scale != 1:
        spared = present([scene.gripper.action])
        config["pipeline"]["action"] = {"scale_action": {"scale": scene.action_scale, "spare": spared}}
    if scene.mixing:
        config["pipeline"].setdefault("action", {})["mix_action"] = {"rows": scene.mixing}
    return config | {"env": {"action_repeat": scene.action_repeat}}


def _many_objects(scene: Scene, graph: bool) -> Config:
    assert scene.objects
    credit = {"credit_within": _length(CLOSE * scene.precision)}
    layout: Config = {"effector": scene.effector.position, **object_layout(scene)}
    if any(scene.units(column) != (1, 0) for column in scene.effector.position):
        layout["units"] = [list(scene.units(column)) for column in scene.effector.position]
    if not scene.objects.focus:
        objects = {"size": scene.dimensions, "relabel_apart": True, **credit}
        graph_piece = layout | {"scale": credit["credit_within"], "before": "normalise"}
        return {
            "buffer": {"objects": objects, "priority_cap": _length(0.2 * scene.precision)},
            "pipeline": {"env": {}, "learner": {}, "input": {"relative_goal": None, "object_graph": graph_piece}},
        }
    focus: Config = {"tolerance": scene.precision, "precision": credit["credit_within"], "reach": scene.reach}
    focus |= {"vertical": scene.vertical, "neighbours": scene.objects.neighbours}
    focus |= {"release": scene.gripper.action is not None}
    config = _one_object(scene.model_copy(update={"keys": [OBSERVATION]}), graph)
    if focus["release"]:
        credit = {"credit_within": _length(STACKING_CREDIT * scene.precision)}
        config["buffer"]["relay"]["release"] = True
    else:
        focus["order"] = "objects"
    return merged({"buffer": {"objects": credit}, "pipeline": {"env": {"focus": layout | focus}}}, config)


def object_layout(scene: Scene) -> Config:
    """The arguments that tell a piece where a scene's objects are."""
    assert scene.objects
    return scene.model_dump(include={"keys"}, exclude_defaults=True) | {"columns": scene.objects.columns}


def _neighbour_offsets(scene: Scene) -> list[int]:
    """Where each offset starts in `neighbours`. A neighbour has two, and then two flags."""
    count, axes = scene.objects.neighbours if scene.objects else 0, scene.dimensions
    return [neighbour * (2 * axes + 2) + start for neighbour in range(count) for start in (0, axes)]


def _mirror(scene: Scene, name: PlaneAxis) -> Config:
    arguments = mirror_arguments(scene, name)
    if starts := _neighbour_offsets(scene):
        arguments["negate"][NEIGHBOURS] = [start + scene.plane[PLANE_AXES.index(name)] for start in starts]
    return {"piece": "mirror", **arguments}


def _one_object(scene: Scene, graph: bool) -> Config:
    """The config for one object, which may be the one in focus."""
    whole = completed(scene)
    mirrors = {f"mirror_{axis}": _mirror(whole, axis) for axis in PLANE_AXES if scene.mirrors.get(axis) is not None}
    buffer: Config = {"relay": {"effector": scene.effector.position}, "priority_cap": _length(0.2 * scene.precision)}
    if scene.hold:  # Otherwise the quickest way to any goal is to knock the object through it.
        buffer["ends_on_success"] = False
    if scene.reach != USUAL_TOLERANCE:
        buffer["relay"] |= {"radius": _length(CLOSE * scene.reach), "guide_distance": scene.reach}
    if scene.gripper.action is not None:
        buffer["relay"] |= {"grip_action": scene.gripper.action, "grip_closes": scene.gripper.closes}
    if scene.precision != USUAL_TOLERANCE:
        buffer["still_distance"] = _length(0.02 * scene.precision)
    return {
        "buffer": buffer,
        "pipeline": {
            "env": {"scene_columns": columns} if (columns := column_arguments(scene)) else {},
            "learner": mirrors,
            "input": _inputs(whole, graph),
        },
    }


def as_requested(config: Config) -> Config:
    """A run's config without what trials added to its scene, and without the values that followed from that.

    Runs of one command then compare equal, even if their trials gave slightly different numbers.
    """
    scene = config.get("scene")
    if not isinstance(scene, dict) or not (scene.get("found_in") or scene.get("found")):
        return config
    graph = "entity_graph" in config["pipeline"]["input"]
    checked, env = Scene.checked(scene), config.get("env", {})
    derived = merged(derived_config(checked, graph, env.get("goal")), learning_config(checked, env))
    return _without(config, derived) | {"scene": split_found(scene)[0] or "auto"}


def _without(config: Config, derived: Config) -> Config:
    return {
        key: _without(value, derived[key]) if isinstance(value, dict) and isinstance(derived.get(key), dict) else value
        for key, value in config.items()
        if key not in derived or value != derived[key] or value == {}
    }


def merged(under: Config, over: Config) -> Config:
    """`over` laid on `under`, key by key at every depth. The keys of `under` keep their order and come first."""
    both = {
        key: merged(under[key], value)
        for key, value in over.items()
        if isinstance(value, dict) and isinstance(under.get(key), dict)
    }
    return under | over | both


def _length(value: float) -> float:
    return rounded(value, 3)


def column_arguments(scene: Scene) -> Config:
    """The arguments of the `scene_columns` piece."""
    arguments = scene.model_dump(include={"keys", "scale", "previous"}, exclude_defaults=True)
    if shifts := {
        column: rounded(shift, 6) for column in range(scene.columns or 0) if (shift := scene.units(column)[1])
    }:
        arguments["shift"] = shifts
    if scene.points:
        arguments["relative_to"] = {c: e for p in scene.points for c, e in zip(p, scene.effector.position, strict=True)}
    x, y = scene.plane
    match scene.object.rotation:
        case {"quaternion": columns}:  # A turn about y leads from z to x, which is against the plane's order.
            arguments |= {"append_angle": [columns[0], columns[4 - x - y]], "angle_factor": -2 if y - x == 2 else 2}
        case {"matrix": columns}:
            arguments["append_angle"] = [columns[4 * x], columns[3 * y + x]]
        case {"cos_sin": columns}:
            arguments["append_angle"] = columns
    if scene.object.position is None:
        arguments["append_object"] = True
    if scene.object.offset is None:
        arguments["append_offset_from"] = scene.effector.position
    return arguments


def mirror_arguments(scene: Scene, name: PlaneAxis) -> Config:
    """The arguments of the `mirror` piece that reflects a completed scene along one axis of the plane."""
    assert scene.effector.actions
    axis = scene.plane[PLANE_AXES.index(name)]
    moved = movement(fields(scene), scene.plane, axis)
    arguments: Config = {
        "centre": scene.mirrors[name],
        "positions": {OBSERVATION: moved.places, ACHIEVED_GOAL: [axis], DESIRED_GOAL: [axis]},
        "negate": {OBSERVATION: sorted(moved.negated), ACTION: [scene.effector.actions[axis]]},
    }
    if scene.gripper.axis == name:
        fingers = [present(field.columns) for field in fields(scene) if field.name == "gripper"]
        arguments["swap"] = {OBSERVATION: [pair for pair in fingers if len(pair) == 2]}
    return arguments


def _frame(scene: Scene) -> Config:
    """Turns every vector in the plane, and the action, so that the object lies straight ahead of the effector."""
    effector, moved = scene.effector, movement(fields(scene), scene.plane, scene.plane[0])
    assert effector.actions
    actions = [effector.actions[axis] for axis in scene.plane]
    if sum(action in effector.reversed_actions for action in actions) == 1:
        actions.reverse()  # With one of the two reversed, the action turns the other way round.
    others = [[start + axis for axis in scene.plane] for start in _neighbour_offsets(scene)]
    return {
        "heading": moved.pairs[0],  # the object's offset
        "vectors": {
            OBSERVATION: moved.pairs,
            RELATIVE_GOAL: [scene.plane],
            ACTION: [actions],
            **({NEIGHBOURS: others} if others else {}),
        },
        **({"angles": {OBSERVATION: moved.angles}} if moved.angles else {}),
    }


def _inputs(scene: Scene, graph: bool) -> Config:
    """The input pieces, in order."""
    item = scene.object
    turned = scene.effector.actions is not None and (scene.anywhere if scene.frame is None else scene.frame)
    pieces: Config = {}
    if turned:
        pieces["frame"] = _frame(scene)
        # Where places are alike, only the gripper's own shape depends on the heading, and that repeats every half turn.
        pieces["gripper_yaw"] = {"piece": "periodic", "key": HEADING, "folds": 2 if scene.anywhere else 1}
    if item.yaw is not None:
        # Most objects are boxes, but an object of unknown shape needs the whole turn as well.
        pieces["object_yaw"] = {"piece": "periodic", "indices": [item.yaw], "folds": item.symmetry or 4}
        if scene.effector.heading and not turned:  # A grasp depends on the angle between the fingers and the object.
            pieces["object_yaw"]["heading"] = scene.effector.heading
        if item.symmetry is None:
            pieces["object_turn"] = {"piece": "periodic", "indices": [item.yaw], "folds": 1}
    pieces["relay_slots"] = {}
    pieces["near_object"] = {"piece": "close_up", "indices": item.offset, "scale": _length(CLOSE * scene.reach)}
    pieces["near_goal"] = {"piece": "close_up", "key": RELATIVE_GOAL, "scale": _length(CLOSE * scene.precision)}
    select: Config = {"drop": [ACHIEVED_GOAL, DESIRED_GOAL, *[HEADING] * turned]}
    if not graph:
        hidden = _hidden(scene)
        if scene.anywhere:
            place = [field.columns[axis] for field in fields(scene) if field.kind == "point" for axis in scene.plane]
            hidden |= set(present(place))
            if turned:
                pieces["withheld_heading"] = WITHHELD_HEADING
            pieces["withheld_place"] = {"piece": "withheld", "indices": place}
        select["indices"] = {OBSERVATION: [column for column in range(scene.columns or 0) if column not in hidden]}
    pieces = {name: {**arguments, "before": "normalise"} for name, arguments in (pieces | {"select": select}).items()}
    if graph:
        pieces["entity_graph"] = {**entity_graph(scene, ("offset", "velocity", "spin")), "before": "select"}
    # The default floor under a deviation would flatten a task whose lengths are all small numbers.
    floor = {"min_deviation": _length(0.2 * scene.precision)} if scene.precision < USUAL_TOLERANCE else {}
    return {"relative_goal": {}, "normalise": floor} | pieces


def _hidden(scene: Scene) -> set[int]:
    """The columns that the networks do not get as they are, and the changes of those."""
    # Where actions move the effector along axes, joints add nothing but a way to learn single episodes by heart.
    kinds = ("rotation", "joint") if scene.effector.actions else ("rotation",)
    hidden = {*scene.ignore, *(c for field in fields(scene) if field.kind in kinds for c in present(field.columns))}
    return hidden | {column for column, source in scene.previous.items() if source in hidden}


def with_withheld_heading(inputs: Config) -> Config:
    """A hand-written input pipeline that can show its frame's heading, should directions turn out to matter."""
    for name, entry in inputs.items():
        if isinstance(entry, dict) and entry.get("piece", name) == "frame" and "withheld_heading" not in inputs:
            return inputs | {"withheld_heading": WITHHELD_HEADING | {"after": name}}
    return inputs


def entity_graph(scene: Scene, kinds: tuple[str, ...] = ("tilt", "yaw", "velocity", "spin")) -> Config:
    """The arguments of the `entity_graph` piece. The object's node has the columns of these `kinds`."""
    roles = dict(scene.roles())
    of_effector = [
        column
        for name in ("effector.velocity", "gripper.position", "gripper.velocity")
        for column in roles.get(name, ())
    ]
    of_object = [column for kind in kinds for column in roles.get(f"object.{kind}", ())]
    of_effector += [column for point in scene.points for column in point]
    of_effector += [] if scene.effector.actions else scene.joints.position + scene.joints.velocity
    for column, source in scene.previous.items():
        if source not in scene.ignore:
            (of_object if source in (scene.object.position or ()) else of_effector).append(column)
    return {
        "goal": "object",
        "entities": {
            "gripper": {"position": scene.effector.position, "features": sorted(of_effector + scene.unexplained)},
            "object": {"position": scene.object.position, "features": sorted(of_object)},
        },
    }
