"""Finds a scene in demonstrations, so that the robot need not move for it."""

from collections.abc import Iterable, Mapping

import numpy as np

from graphher_cli.finder.claims import effector_fault, without_refuted
from graphher_cli.finder.effector import (
    EXACT,
    Candidate,
    fitted_candidate,
    idle_actions,
    plain_candidates,
    position_columns,
    weigh,
)
from graphher_cli.finder.finding import FEWEST_HITS, FITTING_COST, NoScene, describe_steps
from graphher_cli.finder.fitting import correlation, fit_motion
from graphher_cli.finder.steps import Reward, State, Steps, Workspace, measure_workspace
from graphher_cli.scenes.kinds import present
from graphher_cli.scenes.scene import Scene
from graphher_cli.spaces.keys import GOAL_KEYS

EPISODES = 40  # The first ones are studied.
FEWEST_LIFTS = 3  # episodes
CARRIED_STEPS = 10  # These are kept after the object first moves. Later it may just be held, like a part of the arm.


def demonstrated_steps(episodes: Iterable[tuple[Mapping[str, np.ndarray], np.ndarray]], keys: list[str]) -> Steps:
    """The steps of episodes that are given as T + 1 observations and T actions in [-1, 1]."""
    parts = []
    for number, (observed, actions) in enumerate(episodes):
        state = [np.hstack([observed[key] for key in keys]), *(observed[key] for key in GOAL_KEYS)]
        parts.append((*(v[:-1] for v in state), *(v[1:] for v in state), actions, np.full(len(actions), number)))
    *arrays, trial = map(np.concatenate, zip(*parts, strict=True))
    arrays = [array.astype(float) for array in arrays]
    return Steps(State(*arrays[:3]), arrays[6], State(*arrays[3:6]), trial)


def scene_in(steps: Steps, reward: Reward, keys: list[str]) -> Scene:
    """Returns a scene whose claims the demonstrated steps bear out, or raises `NoScene`."""
    workspace = measure_workspace(steps, reward)
    if not workspace.length:
        raise NoScene("the goal is always where the object starts")
    early = _until_carried(steps, workspace)
    candidate = _effector(early, workspace)
    scene = without_refuted(describe_steps(early, candidate, workspace, keys), early, workspace)
    if scene.dimensions == 3:
        heights = steps.after.object[:, workspace.vertical]
        lifted = heights - np.median(heights[steps.starts]) > workspace.length / 2
        if len(set(steps.trial[lifted])) >= FEWEST_LIFTS:
            _allow_for_gripping(scene, early, candidate, steps.actions[lifted])
    return scene.model_copy(update={"found_in": len(steps), "in_demonstrations": True})


def _until_carried(steps: Steps, workspace: Workspace) -> Steps:
    ends, pushes = np.full(steps.trial.max() + 1, len(steps)), workspace.pushes(steps)
    ends[steps.trial[pushes]] = pushes + CARRIED_STEPS
    kept = np.arange(len(steps)) <= ends[steps.trial]
    before, after = (State(*(values[kept] for values in state)) for state in (steps.before, steps.after))
    return Steps(before, steps.actions[kept], after, steps.trial[kept])


def _effector(steps: Steps, workspace: Workspace) -> Candidate:
    """The candidate that was next to the object in most pushes."""
    columns, pushes = steps.after.columns, len(workspace.pushes(steps))
    if pushes < FEWEST_HITS:
        raise NoScene(f"they move the object in only {pushes} episodes")
    motion = fit_motion(steps, steps.before.columns, columns)
    # A demonstrator moves the object so much that its own columns follow the actions too.
    of_the_object = np.any([correlation(columns, axis) ** 2 > EXACT for axis in steps.after.object.T], axis=0)
    movable = position_columns(steps, motion._replace(driven=motion.driven * ~of_the_object))
    if len(movable) < steps.after.object.shape[1]:
        raise NoScene("too few columns follow the actions to be an effector's position")
    costs = dict.fromkeys(plain_candidates(movable, steps, motion, workspace), 0.0)
    # A demonstrator always touches the object at one height, so the unit of a third axis cannot be fitted.
    if steps.after.object.shape[1] == 2 and (fitted := fitted_candidate(movable, steps, motion, workspace)):
        costs[fitted] = FITTING_COST
    best = max(
        costs, key=lambda candidate: round(weigh(candidate, steps, workspace).score - costs[candidate]), default=None
    )
    if best is None or weigh(best, steps, workspace).hits < max(FEWEST_HITS, 0.7 * pushes):
        raise NoScene(f"no columns were next to the object in most of the episodes that moved it ({pushes})")
    if fault := effector_fault(best, steps, workspace):
        raise NoScene(f"of the likeliest effector, {fault}")
    return best


def _allow_for_gripping(scene: Scene, steps: Steps, candidate: Candidate, lifting_actions: np.ndarray) -> None:
    """Names the spare action that holds the object up, and withdraws the claims that only pushes can support."""
    gain = fit_motion(steps, candidate.position(steps.before.columns), candidate.position(steps.after.columns)).gain
    for action in idle_actions(gain):
        if abs(sense := np.sign(lifting_actions[:, action]).mean()) > 0.5:
            scene.gripper.action, scene.gripper.closes = action, 1 if sense > 0 else -1
    # Between the fingers, a tilt lasts as a yaw does, and the effector is nearer than it could be from outside.
    item = scene.object
    scene.ignore = sorted(scene.ignore + present([item.yaw, *(item.spin or ())]))
    item.yaw = item.spin = item.reach = None
