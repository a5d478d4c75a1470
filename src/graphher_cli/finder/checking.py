"""Tests what a user wrote against real steps: a declared scene, or relay, mirror and frame settings."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.finder import controllers
from graphher_cli.finder.claims import candidate_of, effector_fault, mirror_fault, refutations
from graphher_cli.finder.effector import Candidate, widened
from graphher_cli.finder.finding import NoScene, explore, find_scene
from graphher_cli.finder.fitting import fit_motion
from graphher_cli.finder.steps import Reward, Trials, measure_workspace, sparse_tolerance
from graphher_cli.scenes.scene import Scene
from graphher_cli.spaces.keys import ACTION, GOAL_KEYS, OBSERVATION

AIMS = 12
Arguments = Mapping[str, Any]


def require_true(scene: Scene, trials: Trials, reward: Reward) -> None:
    """Pushes the object by the declared effector, and raises a `UsageError` for the first claim that fails."""
    if scene.effector.stride:
        return _require_measured(scene, trials)
    steps = explore(trials)
    workspace = measure_workspace(steps, reward, scene.vertical)
    motion = fit_motion(steps, steps.before.columns, steps.after.columns)
    workspace = workspace._replace(length=max(workspace.length, scene.object.reach or 0) or scene.reach)
    steering = controllers.Steering(trials, candidate_of(scene), motion, workspace)
    for _ in range(AIMS if motion.gain[scene.effector.position].any(1).all() else 0):
        steering.push()
    faults = list(refutations(scene, trials.steps(), workspace))
    action, closes = scene.gripper.action, scene.gripper.closes
    if not faults and action is not None:
        tries = range(controllers.LIFT_TRIES if scene.dimensions == 3 else 0)
        if not any(steering.lifts(action, closes) for _ in tries):
            faults.append(("gripper.action", f"setting action {action} to {closes:+} at the object did not lift it"))
    measured = sparse_tolerance(reward, steps.before.goal[0], scene.plane[0], 3 * workspace.length)
    if measured and scene.tolerance and not 0.5 <= scene.tolerance / measured <= 2:
        faults.append(("tolerance", f"compute_reward changes at a distance of {measured:g}"))
    for key, fault in faults[:1]:
        raise UsageError(
            f"scene.{key} does not hold: {fault}. Correct it, or see what graphher check finds with scene=auto."
        )


def _require_measured(scene: Scene, trials: Trials) -> None:
    """A scene that knows its stride needs only a glance at how the actions move the effector."""
    trials.run_at_random(48, 12)
    steps = trials.steps()
    tips = scene.fingertips(steps.before.columns)
    if fit_motion(steps, tips, scene.fingertips(steps.after.columns)).driven.min() < 0.05:
        raise UsageError("scene.effector.position does not hold: it does not follow the actions. Correct it.")
    legs = np.linalg.norm([steps.before.object - tips, steps.before.goal - steps.before.object], axis=2)
    if scene.way is None:
        scene.way, scene.found = float(f"{legs.sum(0)[steps.starts].mean():.2g}"), ["way"]


def hand_written_faults(
    relay: Arguments | None,
    mirrors: Mapping[str, Arguments],
    frames: Mapping[str, Arguments],
    trials: Trials,
    reward: Reward | None,
    widths: Mapping[str, int],
) -> Iterator[str]:
    """A sentence for each setting that real steps contradict. `mirrors` and `frames` are by their config keys.

    Without `reward` no scene is looked for, and only the mirrors are tested.
    """
    try:
        scene = find_scene(trials, reward) if reward and (relay or frames) else None
    except NoScene:
        scene = None
    steps = explore(trials)
    starts = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))
    if scene and reward and relay and (key := relay.get("key", OBSERVATION)) in starts:
        columns = tuple(starts[key] + index for index in relay["effector"])
        candidate = Candidate(columns, (1.0,) * len(columns), (0.0,) * len(columns))
        if fault := effector_fault(candidate, steps, widened(measure_workspace(steps, reward), candidate, steps)):
            yield f"buffer.relay.effector is not the effector's position: {fault}. {scene.effector.position} is."
    for name, mirror in mirrors.items():
        keys = {key for part in ("negate", "positions", "swap") for key in mirror.get(part) or ()}
        if keys <= {*widths, *GOAL_KEYS, ACTION} and (fault := mirror_fault(mirror, steps, widths)):
            yield f"{name} is no symmetry of this env: {fault}."
    for name, frame in frames.items() if scene else ():
        assert scene is not None
        yield from (f"{name} {fault}." for fault in _frame_faults(frame, scene, starts))


def _frame_faults(frame: Arguments, scene: Scene, starts: Mapping[str, int]) -> Iterator[str]:
    """A frame must take its heading from a direction, turn only (x, y) pairs, and turn the action with them."""
    roles = {column: name for name, columns in scene.roles() for column in columns}
    key, vectors = frame.get("key", OBSERVATION), frame.get("vectors") or {}
    role = roles.get(starts[key] + frame["heading"][0], "") if key in starts else ""
    if role in ("effector.position", "object.position"):
        yield f"takes its heading from {role}, which is a place and not a direction"
    for key in starts.keys() & vectors.keys():
        for pair in vectors[key]:
            first, second = (roles.get(starts[key] + index) for index in pair)
            if first and second and first != second:
                yield f"turns {key}{list(pair)} as one vector, but these belong to {first} and {second}"
    if scene.effector.actions:
        moving = [scene.effector.actions[axis] for axis in scene.plane]
        if sorted(moving) not in [sorted(pair) for pair in vectors.get(ACTION, ())]:
            yield f"turns the observation but not the actions {moving}, which move the effector in that plane"
