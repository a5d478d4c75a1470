"""Finds a scene from a goal env's public interface: `reset`, `step` and `compute_reward`."""

from collections import Counter
from itertools import product

import numpy as np

from graphher_cli.finder import controllers
from graphher_cli.finder.claims import without_refuted
from graphher_cli.finder.columns import ColumnRoles, describes_the_surroundings
from graphher_cli.finder.effector import (
    MIN_PUSHES_TO_FIT,
    Candidate,
    calibrated,
    fitted_candidate,
    idle_actions,
    moving_actions,
    plain_candidates,
    position_columns,
    weigh,
    widened,
)
from graphher_cli.finder.fitting import fit_motion
from graphher_cli.finder.steps import Reward, Steps, Trials, Workspace, measure_workspace
from graphher_cli.scenes.scene import PLANE_AXES, Gripper, Scene, rounded

GLANCE_STEPS = 45  # enough to see that the actions move the goal itself
ENOUGH_HITS = 16  # pushes, which the object's own columns need in order to show what they are
HITS_TO_CALIBRATE = 32  # for a fitted candidate, as far as they fit into `CALIBRATING_STEPS`
CALIBRATING_STEPS = 850  # This leaves some for trying the fingers.
FEWEST_HITS = 6
MAX_BLIND_AIMS = 6
MAX_MISSED_SWEEPS = 5
FITTING_COST = 1.5  # in score: a fitted candidate has more freedom, so it must do better than a plain one


class NoScene(Exception):
    """The env has no scene that can be found. The message says why."""


def explore(trials: Trials) -> Steps:
    """Takes enough random steps to tell what each action does."""
    trials.run_at_random(60 + 15 * trials.n_actions)
    return trials.steps()


def find_scene(trials: Trials, reward: Reward) -> Scene:
    """Returns a scene whose claims the trials bear out, or raises `NoScene`."""
    trials.run_at_random(GLANCE_STEPS)
    _require_object(trials.steps(), share=0.85)  # So few steps can fit by chance, so the bar is higher.
    steps = explore(trials)
    _require_object(steps, share=0.6)
    workspace = measure_workspace(steps, reward)
    if not workspace.length:
        raise NoScene("the goal is always where the object starts")
    search = _EffectorSearch(trials, workspace)
    candidate, steps = search.run(), trials.steps()
    workspace = search.workspace
    scene = without_refuted(describe_steps(steps, candidate, workspace, trials.keys), steps, workspace)
    if scene.dimensions == 3 and (scene.gripper.position or scene.gripper.velocity):
        _find_grip(scene.gripper, controllers.Steering(trials, candidate, search.motion, workspace))
    return scene.model_copy(update={"found_in": len(trials)})


def _find_grip(gripper: Gripper, steering: controllers.Steering) -> None:
    """Sets the action and the sense that pick the object up, if a few tries of each show one."""
    for _, action, closes in product(range(controllers.LIFT_TRIES), steering.idle, controllers.SIGNS):
        if not steering.trials.spent and steering.lifts(action, closes):
            gripper.action, gripper.closes = action, closes
            return


def _require_object(steps: Steps, share: float) -> None:
    """Raises `NoScene` if the actions explain this share of the achieved goal's motion along two axes."""
    motion = fit_motion(steps, steps.before.object, steps.after.object)
    if ((motion.explained > share) & (motion.driven > 0.4)).sum() >= 2:
        raise NoScene("the actions move the achieved goal itself, so there is nothing to push")


class _EffectorSearch:
    """Aims at the object by the best candidate so far, or sweeps the table. Every trial adds evidence about all."""

    def __init__(self, trials: Trials, workspace: Workspace) -> None:
        self.trials, self.workspace, self.steps = trials, workspace, trials.steps()
        self.motion = fit_motion(self.steps, self.steps.before.columns, self.steps.after.columns)
        self.movable = position_columns(self.steps, self.motion)
        self.dimensions = self.steps.before.object.shape[1]
        if len(self.movable) < self.dimensions:
            raise NoScene("too few columns follow the actions to be an effector's position")
        self.plain = plain_candidates(self.movable, self.steps, self.motion, workspace)
        self.missed_aims: Counter[Candidate | None] = Counter()  # Those by a fitted candidate are under None.
        self.missed_sweeps = 0  # in a row
        self.sweeps: list[controllers.Sweep] = []

    @property
    def pushes(self) -> int:
        """The number of trials in which the object moved."""
        return len(self.workspace.pushes(self.steps))

    def run(self) -> Candidate:
        """Returns a candidate that was next to the object in most pushes, or raises `NoScene`."""
        while True:
            if self.plain:
                self.workspace = widened(self.workspace, self.plain[0], self.steps)
            best, score = self._best()
            hits = weigh(best, self.steps, self.workspace).hits if best else 0
            fitted = best not in self.plain
            enough = HITS_TO_CALIBRATE if fitted and len(self.trials) < CALIBRATING_STEPS else ENOUGH_HITS
            if self.trials.spent or hits >= enough:
                break
            # Early on, a candidate with no evidence either way is worth a try.
            early = self.pushes < MIN_PUSHES_TO_FIT and self.missed_aims.total() < MAX_BLIND_AIMS
            if best and score > (-0.5 if early else 0.5):
                controllers.Steering(self.trials, best, self.motion, self.workspace).push(along_an_axis=fitted)
                self.missed_aims[None if fitted else best] += not self._last_trial_pushed()
            else:
                self._sweep()
        if best is None or hits < max(FEWEST_HITS, 0.7 * self.pushes):
            raise NoScene(f"no columns were next to the object in most of the trials that moved it ({self.pushes})")
        return calibrated(best, self.steps, self.workspace) if fitted else best

    def _best(self) -> tuple[Candidate | None, float]:
        costs = {candidate: self.missed_aims[candidate] / 2 for candidate in self.plain}
        if fitted := fitted_candidate(self.movable, self.steps, self.motion, self.workspace):
            costs[fitted] = FITTING_COST + self.missed_aims[None]
        scores = {
            candidate: weigh(candidate, self.steps, self.workspace).score - cost for candidate, cost in costs.items()
        }
        best = max(
            scores, key=lambda candidate: round(scores[candidate]), default=None
        )  # Near ties go to the likelier candidate.
        return best, scores[best] if best else 0.0

    def _sweep(self) -> None:
        if not self.sweeps:
            count = self.trials.n_actions
            in_the_plane = [controllers.Sweep(np.zeros(count), np.ones(count))] if self.dimensions == 2 else []
            ways = in_the_plane or controllers.plan_sweeps(self.trials, self.movable, self.motion)
            # Even the right way misses in most sweeps, so the likeliest gets every other turn, and the first two.
            self.sweeps = [turn for way in ways for turn in (ways[0], way)]
        controllers.sweep(self.trials, self.sweeps[0], self.workspace)
        self.missed_sweeps = 0 if self._last_trial_pushed() else self.missed_sweeps + 1
        if self.missed_sweeps == MAX_MISSED_SWEEPS:  # It may be pressing the wrong way.
            self.sweeps, self.missed_sweeps = [*self.sweeps[1:], self.sweeps[0]], 0
        self.missed_aims[None] = max(self.missed_aims[None] - 1, 0)  # The next fit has new evidence.

    def _last_trial_pushed(self) -> bool:
        if len(self.trials) == len(self.steps):  # The trial took no step, and must not be repeated for ever.
            self.trials.run_at_random(len(self.trials) + 1)
        before, self.steps = self.pushes, self.trials.steps()
        return self.pushes > before


def describe_steps(steps: Steps, candidate: Candidate, workspace: Workspace, keys: list[str]) -> Scene:
    """The scene with every claim that the steps suggest."""
    motion = fit_motion(steps, candidate.position(steps.before.columns), candidate.position(steps.after.columns))
    actions, reversed_actions = moving_actions(motion.gain, workspace.plane) or (None, [])
    values = ColumnRoles(steps, candidate, workspace).assign(idle_actions(motion.gain))
    values["effector"] |= {
        "position": list(candidate.columns),
        "actions": actions,
        "reversed_actions": reversed_actions,
    }
    reach = float(np.median(weigh(candidate, steps, workspace).distances)) * workspace.length
    if not 0.4 < reach / workspace.tolerance < 1.3:
        values["object"]["reach"] = rounded(1.2 * reach, 2)
    values |= {"keys": keys, "columns": steps.before.columns.shape[1], "hold": True}
    scene = Scene(tolerance=workspace.tolerance, vertical=workspace.vertical, **values)
    # Columns that may place an obstacle or a current make positions matter, and cannot be mirrored.
    if describes_the_surroundings(steps, workspace)[scene.unexplained].any():
        return scene
    places = np.vstack([steps.before.object[steps.starts], steps.before.goal[steps.starts]])
    home = candidate.position(steps.before.columns[steps.starts]).mean(0)
    for name, axis in zip(PLANE_AXES, workspace.plane, strict=True) if actions else ():
        # A robot usually starts in the middle of its table, which is known more exactly than a mean of random places.
        middle, error = places[:, axis].mean(), places[:, axis].std() / np.sqrt(len(places))
        scene.mirrors[name] = (
            round(float(home[axis] if abs(home[axis] - middle) < 3 * error else middle), _decimals(scene)) + 0.0
        )
    scene.anywhere = actions is not None
    return scene


def _decimals(scene: Scene) -> int:
    return 1 - int(np.floor(np.log10(scene.precision)))
