"""Tests what a user wrote against real steps: a declared scene, or relay, mirror and frame settings.

A claim is refused only if the steps show something else. One that they merely fail to show stands.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.finder.describing import described, sparse_tolerance
from graphher_cli.finder.effector import Candidate, weigh
from graphher_cli.finder.finding import Search
from graphher_cli.finder.findings import Findings
from graphher_cli.finder.fitting import axis_correlations
from graphher_cli.finder.limits import CLEAR, FACTOR, PULSE, SLIGHT, STARTS, TRIES
from graphher_cli.finder.mirrors import lopsidedness, mirror_fault, scene_mirror_fault
from graphher_cli.finder.steering import Box
from graphher_cli.finder.steps import NoScene, Reward, Trials
from graphher_cli.scenes.claims import flat_keys, nested_keys
from graphher_cli.scenes.scene import PLANE_AXES, Scene
from graphher_cli.spaces.keys import ACTION, GOAL_KEYS, OBSERVATION

Arguments = Mapping[str, Any]
# One who names the effector has chosen these too, if only by leaving them out.
CHOICES = {"mirrors", "anywhere", "hold", "object.reach", "vertical", "scale", "shift"}
TOGETHER = [{"effector.actions", "effector.reversed_actions"}, {"object.rotation", "object.yaw", "object.tilt"}]


def checked_scene(scene: Scene, trials: Trials, reward: Reward | None, box: Box | None, complete: bool) -> Scene:
    """Raises a `UsageError` for the first claim that fails. With `complete`, it adds what the scene leaves out.

    A scene that knows its stride has been measured before, so it is only probed, and gains no more than its `way`.
    """
    search = Search(trials, scene, box)
    declared = search.plain[0]
    findings = search.findings(declared)
    if search.response.explained[declared.columns].min() > SLIGHT**2 and not scene.effector.stride:
        findings = search.run()
    for key, fault in refutations(scene, search.findings(declared), findings, reward):
        fix = "Correct it, or see what graphher check finds with scene=auto."
        raise UsageError(f"scene.{key} does not hold: {fault}. {fix}")
    if not complete:
        return scene
    found = described(search.findings(declared), reward, scene.keys)
    wanted = {"way"} if scene.effector.stride else flat_keys(found.as_config()).keys() - CHOICES
    if scene.objects:  # The trials saw only the first, which says nothing of the others or of the task's way.
        wanted &= {"effector.stride", "effector.lag"}
    return completed_by(scene.model_dump(exclude_unset=True), found, wanted)


def completed_by(given: dict[str, Any], found: Scene, wanted: set[str] | None = None) -> Scene:
    """The scene of the `given` keys, with those of `found` that are `wanted` and that clash with none of them."""
    own, new, roles = flat_keys(given, "mirrors"), flat_keys(found.as_config(), "mirrors"), dict[str, list[int]]()
    for name, columns in found.roles():
        roles.setdefault(name, []).extend(columns)
    base = Scene.checked(nested_keys({"effector.position": found.effector.position} | own))
    taken = {column for _, columns in base.roles() for column in columns}
    # A column in other units would need a scale, which only one that is found along with the effector may bring.
    taken |= set() if wanted is None else found.scale.keys() | found.shift.keys()
    clashes = {key for key, columns in roles.items() if taken.intersection(columns)} - {"effector.position"}
    clashes |= {key for keys in TOGETHER if keys & own.keys() for key in keys}
    clashes |= {"gripper.closes"} if own.get("gripper.action", found.gripper.action) != found.gripper.action else set()
    added = {
        key: value
        for key, value in new.items()
        if key in (new if wanted is None else wanted) and key not in clashes | own.keys()
    }
    return Scene.checked(nested_keys(added | own | {"found": sorted(added.keys() - {"found_in", "in_demonstrations"})}))


def effector_fault(candidate: Candidate, findings: Findings) -> str | None:
    """Why these columns are not the effector's position, if others have proved to be."""
    own, best = (weigh(one, findings.moves) for one in (candidate, findings.effector))
    if best.convinces and own.scores.sum() < best.scores.sum() / FACTOR:
        return f"the columns {findings.effector.columns} explain the object's {len(own.scores)} moves far better"
    return None


def refutations(scene: Scene, findings: Findings, best: Findings, reward: Reward | None) -> Iterator[tuple[str, str]]:
    """Each key that the steps contradict with what they show instead, the most basic first. `best` is the search's."""
    explained = findings.effector.response.explained[scene.effector.position]
    if explained.min() <= SLIGHT**2 and findings.probes.age.max() > PULSE:  # Shorter episodes end before any push.
        yield "effector.position", f"column {scene.effector.position[explained.argmin()]} does not follow the actions"
    if why := effector_fault(findings.effector, best):
        yield "effector.position", why
    steps, seen, effector, gripper = findings.steps, findings.effector.scene.effector, scene.effector, scene.gripper
    scale, shift = np.transpose([scene.units(column) for column in range(steps.after.columns.shape[1])])
    values, position, goal = steps.after.columns * scale + shift, steps.after.object, steps.starts.goal[0]
    if effector.actions:
        signs = np.where(np.isin(effector.actions, effector.reversed_actions), -1, 1)
        gain = findings.effector.gain
        if (gain[range(len(gain)), effector.actions] * signs < CLEAR * np.abs(gain).max(1)).any():
            fault = f"the actions {seen.actions} move it, and of those {seen.reversed_actions} are reversed"
            yield "effector.actions", fault if seen.actions else "no single action moves it along each axis"
    offset = position - values[:, effector.position]
    for kind, truth, meaning in (("position", position, ""), ("offset", offset, " less the effector")):
        if claimed := getattr(scene.object, kind):
            errors = np.abs(values[:, claimed] - truth).mean(0)
            if errors.max() > SLIGHT * findings.effector.stride:
                fault = f"is {errors.max():.2g} away from the achieved goal{meaning}"
                yield f"object.{kind}", f"column {claimed[errors.argmax()]} {fault}"
    pushed = steps.change.object
    for role, motions in (("effector", [findings.motion]), ("object", [pushed, pushed - findings.motion])):
        alike = np.array([axis_correlations(motion, values) for motion in motions])
        for axis, column in enumerate(getattr(scene, role).velocity or ()):
            own, other = alike[:, axis, column].max(), np.abs(alike[..., column]).max()
            if column is not None and axis in scene.plane and own < SLIGHT and other > CLEAR:
                yield f"{role}.velocity", f"column {column} does not rise and fall with its speed along axis {axis}"
    if (lifter := findings.lifter) and lifter.action == gripper.action:
        if "closes" in gripper.model_fields_set and lifter.closes != gripper.closes:
            yield "gripper.closes", f"the object was lifted with action {lifter.action} at {lifter.closes:+}"
    elif gripper.action is not None and (lifter or gripper.action in (seen.actions or ())):
        # Fingers that merely fail to move show nothing, since they may be pressed against an obstacle.
        yield "gripper.action", f"action {gripper.action} does not work the fingers"
    if reward and scene.hold and (paid := reward(goal, goal)):
        yield "hold", f"staying at the goal pays {paid:g} a step, so it is not the same as ending there"
    measured = reward and sparse_tolerance(reward, goal, scene.plane[0], findings.effector.scene.way or 1)
    if measured and scene.tolerance and not 1 / FACTOR <= scene.tolerance / measured <= FACTOR:
        yield "tolerance", f"compute_reward changes at a distance of {measured:g}"
    for name in PLANE_AXES:
        if scene.anywhere and (why := lopsidedness(scene, name, steps)):
            yield "anywhere", why
        if scene.mirrors.get(name) is not None and (why := scene_mirror_fault(scene, name, steps)):
            yield f"mirrors.{name}", why


def hand_written_faults(
    relay: Arguments | None,
    mirrors: Mapping[str, Arguments],
    frames: Mapping[str, Arguments],
    trials: Trials,
    pushes: bool,
    widths: Mapping[str, int],
) -> Iterator[str]:
    """A sentence for each setting that real steps contradict. `mirrors` and `frames` are by their config keys.

    Unless the task `pushes` an object, no scene is looked for, and only the mirrors are tested.
    """
    try:
        findings = Search(trials).run() if pushes and (relay or frames) else None
    except NoScene:
        findings = None
    trials.run_at_random(TRIES * STARTS * bool(mirrors), TRIES, repeat=2)
    starts = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))
    if findings and relay and (key := relay.get("key", OBSERVATION)) in starts:
        found, axes = findings.effector, [(starts[key] + index, 1.0, 0.0) for index in relay["effector"]]
        if effector_fault(Candidate(axes, found.response, found.starts), findings):
            yield f"buffer.relay.effector is not the effector's position: {found.columns} is."
    for name, mirror in mirrors.items():
        keys = {key for part in ("negate", "positions", "swap") for key in mirror.get(part) or ()}
        if keys <= {*widths, *GOAL_KEYS, ACTION} and (fault := mirror_fault(mirror, trials.steps(), widths)):
            yield f"{name} is no symmetry of this env: {fault}."
    for name, frame in frames.items() if findings else ():
        assert findings is not None
        yield from (f"{name} {why}." for why in _frame_faults(frame, described(findings, None, trials.keys), starts))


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
