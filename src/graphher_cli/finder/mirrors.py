"""Tests a mirror against real steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.finder.fitting import Rest
from graphher_cli.finder.limits import CLEAR, EXACT, FACTOR, FAR, FEWEST_TOUCHES, SIGMAS, SLIGHT, TINY
from graphher_cli.finder.steps import State, Steps
from graphher_cli.pipelines import Call
from graphher_cli.pipelines.learner import Mirror
from graphher_cli.pipelines.scene_columns import SceneColumns
from graphher_cli.scenes.derived import column_arguments, completed, mirror_arguments
from graphher_cli.scenes.scene import PLANE_AXES, PlaneAxis, Scene
from graphher_cli.spaces.keys import ACHIEVED_GOAL, ACTION, DESIRED_GOAL, OBSERVATION


def lopsidedness(scene: Scene, axis: PlaneAxis, steps: Steps) -> str | None:
    """Says so if, along one axis of the plane, the goals clearly lie to one side of where the object starts."""
    gaps = (steps.starts.goal - steps.starts.object)[:, scene.plane[PLANE_AXES.index(axis)]]
    is_clear = abs(gaps.mean()) > max(SIGMAS * gaps.std() / np.sqrt(len(gaps)), FACTOR * scene.precision)
    return "the goals lie to one side of where the object starts" if is_clear else None


def scene_mirror_fault(scene: Scene, axis: PlaneAxis, steps: Steps) -> str | None:
    """What is wrong with one of a scene's mirrors, or None. Only the columns that the networks get are tested."""
    if scene.effector.actions is None:
        return "a mirror needs effector.actions, to mirror the action as well"
    piece, whole = SceneColumns(**column_arguments(scene)), completed(scene)
    piece.keys = [OBSERVATION]  # The steps' vectors are joined already.
    piece.output_space(_vectors({OBSERVATION: steps.after.columns.shape[1], ACHIEVED_GOAL: scene.dimensions}))
    hidden = [*whole.ignore, *scene.joints.position, *scene.joints.velocity]
    touched = set(steps.trial[Rest.of(steps[steps.age < 2]).moving(steps)])
    if len(touched) < FEWEST_TOUCHES:  # Its trembling at rest, or one knock, may favour a side by chance.
        turning = ("object.tilt", "object.yaw", "object.spin")
        hidden += [column for role, columns in whole.roles() if role in turning for column in columns]
    hidden += [column for column, source in scene.previous.items() if source in hidden]

    def seen(state: State) -> State:
        batch = {OBSERVATION: torch.tensor(state.columns), ACHIEVED_GOAL: torch.tensor(state.object)}
        columns = piece.forward(batch, Call())[OBSERVATION].double().numpy()
        columns[:, hidden] = 0
        return state._replace(columns=columns)

    steps = replace(steps, before=seen(steps.before), after=seen(steps.after))
    widths = {OBSERVATION: steps.after.columns.shape[1]}
    return lopsidedness(scene, axis, steps) or mirror_fault(mirror_arguments(whole, axis), steps, widths)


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
    if np.abs(gap - image_gap).max() > EXACT * gap.max():
        return "it changes the distance between the two goals, so it must treat them alike"

    reflected = np.flatnonzero(_affine_map({**mirror, "centre": 1}, widths)[1])
    for column in reflected:
        if abs(image[:, column].mean() - mean[column]) > SIGMAS * max(spread[reflected].max(), gap.mean()):
            return f"it moves {names[column]} from about {mean[column]:.3g} to {image[:, column].mean():.3g}"

    # Columns that always agree, such as the object's position and the achieved goal, must agree in the image too.
    # Fingers that are held shut only jitter, and their jitter need not be symmetric.
    swapped = np.diag(matrix) == 0
    varies = spread > swapped * steps.before.object.std(0).max(initial=0) / FAR + TINY
    scale = np.where(varies, spread, np.inf)
    inputs, image_inputs = (real - mean) / scale, (image - mean) / scale
    variances, directions = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    identities = directions[:, variances < EXACT**3]
    broken = np.abs(image_inputs @ identities @ identities.T).mean(0)
    if broken.max() > SLIGHT * CLEAR:
        return f"it breaks the relation between {' and '.join(names[c] for c in sorted(np.argsort(-broken)[:2]))}"

    # Where a linear model predicts the real changes, one model must predict real and mirrored changes nearly as well.
    change, image_change = (real_next - real)[:, :count], (image_next - image)[:, :count]
    error = _unpredicted(inputs, change)
    joint_error = _unpredicted(np.vstack([inputs, image_inputs]), np.vstack([change, image_change]))
    # A few knocks can make up all of a column's changes. The model then fits them by chance, and fails on new trials.
    held_out = np.zeros_like(change)
    for unseen in steps.trial == np.unique(steps.trial)[:, None]:
        held_out[unseen] = inputs[unseen] @ _ridge(inputs * ~unseen[:, None], change - change.mean(0))
    is_predicted = (change - held_out).var(0) < CLEAR * change.var(0)
    lost = np.where(is_predicted & varies[:count], (joint_error - error) / (1 - error.clip(max=CLEAR)), 0)
    if lost.max() > 1 - SLIGHT:
        return f"in mirrored steps, {names[int(lost.argmax())]} does not change as it does in real ones"
    return None


def _unpredicted(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The share of each target's variance that a ridge regression on standardised inputs leaves."""
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    return (targets - inputs @ _ridge(inputs, targets)).var(0) / (targets.var(0) + TINY**2)


def _ridge(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.solve(inputs.T @ inputs + EXACT * len(inputs) * np.eye(inputs.shape[1]), inputs.T @ targets)


def _affine_map(arguments: Mapping[str, Any], widths: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the offset with which a `mirror` piece reflects the keys of `widths`, laid end to end."""
    negate: dict[str, list[int]] = {key: [] for key in widths} | (arguments.get("negate") or {})  # maps every key
    mirror = Mirror(negate, arguments.get("positions"), arguments.get("centre", 0), arguments.get("swap"))
    mirror.output_space(_vectors(widths))
    size = sum(widths.values())
    parts = torch.cat([torch.zeros(1, size), torch.eye(size)]).split(list(widths.values()), dim=1)
    images = torch.cat(list(map(mirror.reflect, widths, parts)), dim=1).double().numpy()
    return (images[1:] - images[0]).round(), images[0]


def _vectors(widths: Mapping[str, int]) -> spaces.Dict:
    return spaces.Dict({key: spaces.Box(-np.inf, np.inf, (width,)) for key, width in widths.items()})
