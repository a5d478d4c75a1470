"""Tests each claim of a scene against real steps. A found scene loses what fails, and a declared one is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.finder.columns import commanded, partial_correlation, turns_with_object
from graphher_cli.finder.effector import DRIVEN, Candidate, moving_actions, weigh
from graphher_cli.finder.fitting import correlation, fit_motion
from graphher_cli.finder.steps import TINY, State, Steps, Workspace
from graphher_cli.pipelines import Call
from graphher_cli.pipelines.learner import Mirror
from graphher_cli.pipelines.scene_columns import SceneColumns
from graphher_cli.scenes.derived import column_arguments, completed, mirror_arguments
from graphher_cli.scenes.kinds import present
from graphher_cli.scenes.scene import PLANE_AXES, Scene
from graphher_cli.spaces.keys import ACHIEVED_GOAL, ACTION, DESIRED_GOAL, OBSERVATION

Refutation = tuple[str, str]  # a key of the scene, and what the steps showed instead


def candidate_of(scene: Scene) -> Candidate:
    """Where the scene says that the effector is."""
    columns = tuple(scene.effector.position)
    return Candidate(columns, tuple(scene.units(c)[0] for c in columns), tuple(scene.units(c)[1] for c in columns))


def without_refuted(scene: Scene, steps: Steps, workspace: Workspace) -> Scene:
    """Drops failed claims one at a time, since a later claim may have failed only through an earlier one."""
    values = scene.as_config()
    while refutation := next(refutations(scene, steps, workspace, test_effector=False), None):
        *owner, name = refutation[0].split(".")
        del (values[owner[0]] if owner else values)[name]
        scene = Scene.checked(values)
    return scene


def effector_fault(candidate: Candidate, steps: Steps, workspace: Workspace) -> str | None:
    """Why the guessed columns are not the effector's position, or None."""
    motion = fit_motion(steps, candidate.position(steps.before.columns), candidate.position(steps.after.columns))
    if motion.driven.min() < DRIVEN:
        return f"column {candidate.columns[motion.driven.argmin()]} does not follow the actions"
    evidence = weigh(candidate, steps, workspace)
    if evidence.hits < len(evidence.distances) / 2:
        return f"it was next to the object in only {evidence.hits} of the {len(evidence.distances)} pushes"
    if evidence.passes > evidence.hits / 2 + 2:
        return f"it went through the object {evidence.passes} times, and moved it {evidence.hits} times"
    return None


def refutations(scene: Scene, steps: Steps, workspace: Workspace, test_effector: bool = True) -> Iterator[Refutation]:
    """The claims that the steps contradict, the most basic first."""
    if test_effector and (fault := effector_fault(candidate_of(scene), steps, workspace)):
        yield "effector.position", fault
    if scene.hold and workspace.goal_reward:
        yield (
            "hold",
            f"staying at the goal pays {workspace.goal_reward:g} a step, so it is not the same as ending there",
        )
    converted = steps.with_columns(lambda state: _completed_columns(scene, state))
    yield from _about_positions(scene, converted, workspace)
    yield from _about_motion(scene, converted, workspace)
    yield from _about_symmetry(scene, converted, workspace)


def _vectors(widths: Mapping[str, int]) -> spaces.Dict:
    return spaces.Dict({key: spaces.Box(-np.inf, np.inf, (width,)) for key, width in widths.items()})


def _completed_columns(scene: Scene, state: State) -> np.ndarray:
    """The columns as the `scene_columns` piece gives them."""
    piece = SceneColumns(**column_arguments(scene.model_copy(update={"keys": [OBSERVATION]})))
    batch = {OBSERVATION: torch.tensor(state.columns), ACHIEVED_GOAL: torch.tensor(state.object)}
    piece.output_space(_vectors({key: values.shape[1] for key, values in batch.items()}))
    return piece.forward(batch, Call())[OBSERVATION].double().numpy()


def _about_positions(scene: Scene, steps: Steps, workspace: Workspace) -> Iterator[Refutation]:
    columns, position = steps.after.columns, steps.after.object
    expected = {"position": position, "offset": position - columns[:, scene.effector.position]}
    for kind, meaning in (("position", "the achieved goal"), ("offset", "the achieved goal less the effector")):
        if claimed := getattr(scene.object, kind):
            errors = np.abs(columns[:, claimed] - expected[kind]).mean(0)
            if errors.max() > 0.2 * workspace.length:
                yield f"object.{kind}", f"column {claimed[errors.argmax()]} is {errors.max():.2g} away from {meaning}"


def _about_motion(scene: Scene, steps: Steps, workspace: Workspace) -> Iterator[Refutation]:
    effector, item = scene.effector, scene.object
    before, after = steps.before.columns, steps.after.columns
    moved = (after - before)[:, effector.position]
    if effector.actions is not None:
        seen = moving_actions(
            fit_motion(steps, before[:, effector.position], after[:, effector.position]).gain, scene.plane
        )
        if seen is None:
            yield "effector.actions", "no single action moves it along each axis, equally fast in x and y"
        elif (seen[0], sorted(seen[1])) != (effector.actions, sorted(effector.reversed_actions)):
            yield "effector.actions", f"the actions {seen[0]} move it, and of those {seen[1]} are reversed"
    touched = len(workspace.pushes(steps)) >= 3
    velocities = [("effector", effector.velocity, [moved, commanded(steps, moved)])]
    velocities += [("object", item.velocity, [steps.object_motion, steps.object_motion - moved])] if touched else []
    for role, vector, motions in velocities:
        for axis in scene.plane:
            column = vector[axis] if vector else None
            if column is not None and max(partial_correlation(axis, motion, after)[column] for motion in motions) < 0.5:
                yield f"{role}.velocity", f"column {column} does not rise and fall with its speed along axis {axis}"
    if not touched:
        return
    of_the_object = turns_with_object(steps, workspace)
    of_a_position = np.abs([correlation(after - before, axis) for axis in steps.object_motion.T[scene.plane]]).max(0)
    constant = np.ptp(after, axis=0) <= TINY
    for name, columns in scene.roles():
        for column in (column for column in columns if not constant[column]):
            if name in ("object.yaw", "object.tilt", "object.spin") and not of_the_object[column]:
                yield name, f"column {column} changes as much while the object rests as when it is pushed"
            elif name.startswith(("object.yaw", "object.tilt", "gripper")) and of_a_position[column] > 0.95:
                yield name, f"column {column} moves with the object's position"
    for column in present(scene.gripper.position):
        if max(abs(correlation((after - before)[:, column], axis)) for axis in moved.T) > 0.9:
            yield "gripper.position", f"column {column} moves with the effector"


def _about_symmetry(scene: Scene, steps: Steps, workspace: Workspace) -> Iterator[Refutation]:
    apart = dict(zip(PLANE_AXES, workspace.goals_lie_apart(steps), strict=True))
    if scene.anywhere and any(apart.values()):
        yield "anywhere", "the goals lie to one side of where the object starts"
    whole = completed(scene)
    width = steps.after.columns.shape[1]
    seen = steps.with_columns(lambda state: state.columns * ~np.isin(np.arange(width), scene.ignore))
    for axis, centre in scene.mirrors.items():
        if centre is None:
            continue
        if scene.effector.actions is None:
            yield f"mirrors.{axis}", "a mirror needs effector.actions, to mirror the action as well"
        elif apart[axis]:
            yield f"mirrors.{axis}", "the goals lie to one side of where the object starts"
        elif fault := mirror_fault(mirror_arguments(whole, axis), seen, {OBSERVATION: width}):
            yield f"mirrors.{axis}", fault


def mirror_fault(mirror: Mapping[str, Any], steps: Steps, widths: Mapping[str, int]) -> str | None:
    """What is wrong with the arguments of a `mirror` piece, or None. `widths` lists the keys that the columns join."""
    size = steps.before.object.shape[1]
    widths = {**widths, ACHIEVED_GOAL: size, DESIRED_GOAL: size, ACTION: steps.actions.shape[1]}
    names = [f"{key}[{index}]" for key, width in widths.items() for index in range(width)]
    real, real_next = (np.hstack([*state, steps.actions]) for state in (steps.before, steps.after))
    matrix, offset = _affine_map(mirror, widths)
    image, image_next = real @ matrix + offset, real_next @ matrix + offset
    mean, spread = real.mean(0), real.std(0)
    count = real.shape[1] - widths[ACTION]

    achieved, desired = slice(count - 2 * size, count - size), slice(count - size, count)
    gap, image_gap = (np.linalg.norm(values[:, achieved] - values[:, desired], axis=1) for values in (real, image))
    if np.abs(gap - image_gap).max() > 0.01 * gap.max():
        return "it changes the distance between the two goals, so it must treat them alike"

    reflected = np.flatnonzero(_affine_map({**mirror, "centre": 1}, widths)[1])
    for column in reflected:
        if abs(image[:, column].mean() - mean[column]) > 4 * spread[reflected].max():
            return f"it moves {names[column]} from about {mean[column]:.3g} to {image[:, column].mean():.3g}"

    # Columns that always agree, such as the object's position and the achieved goal, must agree in the image too.
    # Fingers that are held shut only jitter, and their jitter need not be symmetric.
    swapped = np.diag(matrix) == 0
    varies = spread > swapped * 0.03 * steps.before.object.std(0).max(initial=0) + TINY
    scale = np.where(varies, spread, np.inf)
    inputs, image_inputs = (real - mean) / scale, (image - mean) / scale
    variances, directions = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    identities = directions[:, variances < 1e-6]
    broken = np.abs(image_inputs @ identities @ identities.T).mean(0)
    if broken.max() > 0.15:
        return f"it breaks the relation between {' and '.join(names[c] for c in sorted(np.argsort(-broken)[:2]))}"

    # Where a linear model predicts the real changes, one model must predict real and mirrored changes nearly as well.
    change, image_change = (real_next - real)[:, :count], (image_next - image)[:, :count]
    error = _unpredicted(inputs, change)
    joint_error = _unpredicted(np.vstack([inputs, image_inputs]), np.vstack([change, image_change]))
    lost = np.where((error < 0.5) & varies[:count], (joint_error - error) / (1 - error.clip(max=0.5)), 0)
    if lost.max() > 0.7:
        return f"in mirrored steps, {names[int(lost.argmax())]} does not change as it does in real ones"
    return None


def _unpredicted(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The share of each target's variance that a ridge regression on standardised inputs leaves."""
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    weights = np.linalg.solve(inputs.T @ inputs + 0.01 * len(inputs) * np.eye(inputs.shape[1]), inputs.T @ targets)
    return (targets - inputs @ weights).var(0) / (targets.var(0) + TINY**2)


def _affine_map(arguments: Mapping[str, Any], widths: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the offset with which a `mirror` piece reflects the keys of `widths`, laid end to end."""
    negate: dict[str, list[int]] = {key: [] for key in widths} | (arguments.get("negate") or {})  # maps every key
    mirror = Mirror(negate, arguments.get("positions"), arguments.get("centre", 0), arguments.get("swap"))
    mirror.output_space(_vectors(widths))
    size = sum(widths.values())
    parts = torch.cat([torch.zeros(1, size), torch.eye(size)]).split(list(widths.values()), dim=1)
    images = torch.cat(list(map(mirror.reflect, widths, parts)), dim=1).double().numpy()
    return (images[1:] - images[0]).round(), images[0]
