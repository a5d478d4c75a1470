"""Turns what the steps showed into a whole scene."""

import numpy as np

from graphher_cli.finder.columns import ColumnRoles
from graphher_cli.finder.effector import weigh
from graphher_cli.finder.findings import Findings
from graphher_cli.finder.fitting import norm
from graphher_cli.finder.limits import CLEAR, EXACT, FACTOR, FAR, FEWEST_TOUCHES, SIGMAS, SLIGHT, TINY
from graphher_cli.finder.mirrors import scene_mirror_fault
from graphher_cli.finder.steps import Reward
from graphher_cli.scenes.scene import PLANE_AXES, Scene, rounded


def described(findings: Findings, reward: Reward | None, keys: list[str]) -> Scene:
    """The scene with every claim that the steps bear out. `reward` is None if the env's own flag decides."""
    effector, steps = findings.effector, findings.steps
    values, goal = ColumnRoles(findings).assign(), steps.starts.goal[0]
    values["effector"] |= effector.scene.effector.model_dump(exclude={"velocity", "heading", "tip"})
    scene = Scene.checked(
        effector.scene.model_dump() | values | {"keys": keys, "columns": steps.after.columns.shape[1]}
    )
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
    has_obstacles = scene.points or surroundings[scene.unexplained].any()
    # If well-aimed grasps lift nothing, the observed point may lie on one finger. A wrist would need mirroring too.
    is_lopsided = scene.gripper.action is not None and not (findings.lifter or findings.effector.fitted)
    if scene.effector.actions is None or has_obstacles or is_lopsided or scene.effector.heading:
        return
    places, home = np.vstack(starts[1:]), findings.effector.position(starts.columns).mean(0) + (scene.effector.tip or 0)
    for name, axis in zip(PLANE_AXES, scene.plane, strict=True):
        middle, spread = places[:, axis].mean(), places[:, axis].std()
        if abs(home[axis] - middle) < FACTOR * spread:
            # A robot usually starts in the middle of its table, which is known more exactly than a mean of places.
            centre = home[axis] if abs(home[axis] - middle) < SIGMAS * spread / np.sqrt(len(starts.goal)) else middle
            scene.mirrors[name] = round(float(centre), 1 - int(np.floor(np.log10(scene.precision)))) + 0.0
            if scene_mirror_fault(scene, name, findings.steps):
                del scene.mirrors[name]
    scene.anywhere = len(scene.mirrors) == 2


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
