"""What follows from a scene: the settings of the pipeline pieces, the relay and the priority, as plain config."""

from typing import Any

from graphher_cli.scenes.scene import PLANE_AXES, PlaneAxis, Scene, present, rounded
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    ACTION,
    DESIRED_GOAL,
    HEADING,
    NEIGHBOURS,
    OBSERVATION,
    RELATIVE_GOAL,
)

CLOSE = 0.6  # of the tolerance or the reach: the scale of close-up inputs, and the helper task's tolerance
USUAL_TOLERANCE = 0.05  # The default lengths of the buffer, the relay and `normalise` suit this one.
Config = dict[str, Any]
WITHHELD_HEADING = {"piece": "withheld", "key": HEADING, "angles": True}


def completed(scene: Scene) -> Scene:
    """The scene of the observation after `scene_columns`, which appends the object's position and offset if missing."""
    item, width = scene.object.model_copy(), scene.columns or 0
    for kind in ("position", "offset"):
        if getattr(item, kind) is None:
            setattr(item, kind, list(range(width, width + scene.dimensions)))
            width += scene.dimensions
    return scene.model_copy(update={"object": item, "columns": width, "scale": {}, "shift": {}, "keys": [OBSERVATION]})


def derived_config(scene: Scene, graph: bool) -> Config:
    """The config that a scene stands for. With `graph`, the networks get an entity graph."""
    if scene.objects is None:
        return _one_object(scene, graph)
    credit = {"credit_within": _length(CLOSE * scene.tolerance)}
    layout: Config = {"effector": scene.effector.position, **object_layout(scene)}
    if (scene.scale | scene.shift).keys() & set(scene.effector.position):
        layout["units"] = [[scene.scale.get(c, 1), scene.shift.get(c, 0)] for c in scene.effector.position]
    if not scene.objects.focus:
        objects = {"size": scene.dimensions, "relabel_apart": True, **credit}
        graph_piece = layout | {"scale": credit["credit_within"], "before": "normalise"}
        return {
            "buffer": {"objects": objects, "priority_cap": _length(0.2 * scene.tolerance)},
            "pipeline": {"env": {}, "learner": {}, "input": {"relative_goal": None, "object_graph": graph_piece}},
        }
    focus = {"tolerance": scene.tolerance, "precision": credit["credit_within"], "reach": scene.reach}
    focus |= {"vertical": scene.vertical, "neighbours": scene.objects.neighbours}
    focus |= {"release": scene.gripper.action is not None}
    config = _one_object(scene.model_copy(update={"keys": [OBSERVATION]}), graph)
    if focus["release"]:
        config["buffer"]["relay"]["release"] = True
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
    buffer: Config = {"relay": {"effector": scene.effector.position}, "priority_cap": _length(0.2 * scene.tolerance)}
    if scene.hold:  # Otherwise the quickest way to any goal is to knock the object through it.
        buffer["ends_on_success"] = False
    if scene.reach != USUAL_TOLERANCE:
        buffer["relay"] |= {"radius": _length(CLOSE * scene.reach), "guide_distance": scene.reach}
    if scene.gripper.action is not None:
        buffer["relay"] |= {"grip_action": scene.gripper.action, "grip_closes": scene.gripper.closes}
    if scene.tolerance != USUAL_TOLERANCE:
        buffer["still_distance"] = _length(0.02 * scene.tolerance)
    return {
        "buffer": buffer,
        "pipeline": {
            "env": {} if whole == scene else {"scene_columns": column_arguments(scene)},
            "learner": mirrors,
            "input": _inputs(whole, graph),
        },
    }


def as_requested(config: Config) -> Config:
    """A run's config with a found scene put back to `auto`, and without the values that followed from it.

    Runs of one command then compare equal, even if their trials gave slightly different numbers.
    """
    scene = config.get("scene")
    if not isinstance(scene, dict) or not scene.get("found_in"):
        return config
    derived = derived_config(Scene.checked(scene), graph="entity_graph" in config["pipeline"]["input"])
    return _without(config, derived) | {"scene": "auto"}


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
    arguments = scene.model_dump(include={"keys", "scale", "shift"}, exclude_defaults=True)
    if scene.object.position is None:
        arguments["append_object"] = True
    if scene.object.offset is None:
        arguments["append_offset_from"] = scene.effector.position
    return arguments


def mirror_arguments(scene: Scene, name: PlaneAxis) -> Config:
    """The arguments of the `mirror` piece that reflects a completed scene along one axis of the plane."""
    effector, item, gripper = scene.effector, scene.object, scene.gripper
    assert item.position and item.offset and effector.actions
    axis = scene.plane[PLANE_AXES.index(name)]
    along = [vector[axis] for vector in (item.offset, item.velocity, effector.velocity) if vector]
    # A reflection reverses every rotation but the one about the reflected axis.
    rotations = [item.yaw, *(c for about, c in zip(PLANE_AXES, item.tilt or (), strict=False) if about != name)]
    rotations += [column for about, column in enumerate(item.spin or ()) if about != axis or scene.dimensions == 2]
    arguments: Config = {
        "centre": scene.mirrors[name],
        "positions": {
            OBSERVATION: [effector.position[axis], item.position[axis]],
            ACHIEVED_GOAL: [axis],
            DESIRED_GOAL: [axis],
        },
        "negate": {OBSERVATION: sorted(present(along + rotations)), ACTION: [effector.actions[axis]]},
    }
    if gripper.axis == name:
        arguments["swap"] = {OBSERVATION: [pair for pair in (gripper.position, gripper.velocity) if len(pair) == 2]}
    return arguments


def _frame(scene: Scene) -> Config:
    """Turns every vector in the plane, and the action, so that the object lies straight ahead of the effector."""
    effector, item = scene.effector, scene.object
    assert item.offset and effector.actions
    vectors = (item.offset, item.velocity, item.spin if scene.dimensions == 3 else None, effector.velocity)
    pairs = [present([vector[axis] for axis in scene.plane]) for vector in vectors if vector]
    actions = [effector.actions[axis] for axis in scene.plane]
    if sum(action in effector.reversed_actions for action in actions) == 1:
        actions.reverse()  # With one of the two reversed, the action turns the other way round.
    others = [[start + axis for axis in scene.plane] for start in _neighbour_offsets(scene)]
    return {
        "heading": pairs[0],
        "vectors": {
            OBSERVATION: [pair for pair in pairs if len(pair) == 2],
            RELATIVE_GOAL: [scene.plane],
            ACTION: [actions],
            **({NEIGHBOURS: others} if others else {}),
        },
        **({} if item.yaw is None else {"angles": {OBSERVATION: [item.yaw]}}),
    }


def _inputs(scene: Scene, graph: bool) -> Config:
    """The input pieces, in order."""
    item, turned = scene.object, scene.effector.actions is not None
    pieces: Config = {}
    if turned:
        pieces["frame"] = _frame(scene)
        # Where places are alike, only the gripper's own shape depends on the heading, and that repeats every half turn.
        pieces["gripper_yaw"] = {"piece": "periodic", "key": HEADING, "folds": 2 if scene.anywhere else 1}
    if item.yaw is not None:
        # Most objects are boxes, but an object of unknown shape needs the whole turn as well.
        pieces["object_yaw"] = {"piece": "periodic", "indices": [item.yaw], "folds": item.symmetry or 4}
        if item.symmetry is None:
            pieces["object_turn"] = {"piece": "periodic", "indices": [item.yaw], "folds": 1}
    pieces["relay_slots"] = {}
    pieces["near_object"] = {"piece": "close_up", "indices": item.offset, "scale": _length(CLOSE * scene.reach)}
    pieces["near_goal"] = {"piece": "close_up", "key": RELATIVE_GOAL, "scale": _length(CLOSE * scene.tolerance)}
    select: Config = {"drop": [ACHIEVED_GOAL, DESIRED_GOAL, *[HEADING] * turned]}
    if not graph:
        assert item.position
        hidden = {*scene.ignore, item.yaw, *(item.tilt or ())}
        if scene.anywhere:
            place = [vector[axis] for vector in (scene.effector.position, item.position) for axis in scene.plane]
            hidden |= set(place)
            if turned:
                pieces["withheld_heading"] = WITHHELD_HEADING
            pieces["withheld_place"] = {"piece": "withheld", "indices": place}
        select["indices"] = {OBSERVATION: [column for column in range(scene.columns or 0) if column not in hidden]}
    pieces = {name: {**arguments, "before": "normalise"} for name, arguments in (pieces | {"select": select}).items()}
    if graph:
        pieces["entity_graph"] = {**entity_graph(scene, ("offset", "velocity", "spin")), "before": "select"}
    # The default floor under a deviation would flatten a task whose lengths are all small numbers.
    floor = {"min_deviation": _length(0.2 * scene.tolerance)} if scene.tolerance < USUAL_TOLERANCE else {}
    return {"relative_goal": {}, "normalise": floor} | pieces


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
    return {
        "goal": "object",
        "entities": {
            "gripper": {"position": scene.effector.position, "features": sorted(of_effector + scene.unexplained)},
            "object": {"position": scene.object.position, "features": sorted(of_object)},
        },
    }
