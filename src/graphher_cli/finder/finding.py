"""Finds a scene from a goal env's public interface: `reset`, `step` and `compute_reward`."""

from collections import Counter
from functools import partial

import numpy as np

from graphher_cli.finder import limits
from graphher_cli.finder.calibration import Calibration
from graphher_cli.finder.describing import described
from graphher_cli.finder.effector import Candidate, candidates, has_own_action, vertical_axis, weigh
from graphher_cli.finder.findings import Findings
from graphher_cli.finder.fitting import Rest, fit_response
from graphher_cli.finder.limits import CLEAR, ENOUGH_TOUCHES, FACTOR, FEWEST_TOUCHES, PULSE, SLIGHT, TRIES
from graphher_cli.finder.steering import Box, Steering, follow
from graphher_cli.finder.steps import NoScene, Reward, Steps, Trials
from graphher_cli.scenes.controller import GRASP, PUSH
from graphher_cli.scenes.kinds import present
from graphher_cli.scenes.scene import Scene


class Search:
    """Probes the actions, and then aims at the object by the best candidate so far. Every trial tests all of them.

    A `declared` scene's effector is the first candidate. The trials keep the effector within `box`, once it is known.
    """

    def __init__(self, trials: Trials, declared: Scene | None = None, box: Box | None = None) -> None:
        self.trials, self.declared, self.box = trials, declared, box
        self._misses: Counter[object] = Counter()  # by candidate, and for the fitted ones by the moves so far
        self._grasps: Counter[tuple[int, ...]] = Counter()  # by the candidate's columns
        trials.run_at_random(limits.STARTS, 1, amplitude=0)
        self._probe(np.full(trials.n_actions, limits.GENTLE), (0, 1, -1))
        self.rest, amplitude = Rest.of(self.probes), 0.0
        for _ in range(TRIES):  # Noise and drift can make gentle probes look too fast.
            seen = self.plain[0] if self.plain and self.plain[0].is_clear else None
            if (wanted := seen.scene.action_scale if seen else 1.0) < FACTOR * amplitude:
                break
            amplitude, spare = wanted, seen.idle if seen else np.zeros(trials.n_actions, bool)
            self._probe(np.where(spare, 1, amplitude), (0, 1, -1, -1, 1), Steering(trials, seen, box) if seen else None)
        if not declared and self.rest.moving(self.probes).mean() > CLEAR:
            raise NoScene("the achieved goal never rests, so there is nothing to push")

    def _probe(self, amplitudes: np.ndarray, signs: tuple[int, ...], steering: Steering | None = None) -> None:
        """Plays a trial for each action, which holds it with each of `signs` in turn, and lists the candidates."""
        first = len(self.trials.played)
        for action in np.diag(amplitudes):
            plan = np.outer(np.repeat(signs, PULSE), action)
            follow(self.trials, [plan, -plan, plan], steering)
        steps, self.probes = self.trials.steps(), self.trials.steps(first)
        # An object that rocks or is pushed does not follow one action along one axis, and another along the next.
        gain, _, explained = fit_response(self.probes, self.probes.change.object)
        if not self.declared and len({*np.abs(gain).argmax(1)[has_own_action(gain) & (explained > 1 - SLIGHT)]}) >= 2:
            raise NoScene("the actions move the achieved goal itself, so there is nothing to push")
        self.response = fit_response(self.probes, self.probes.change.columns)
        self.plain = candidates(steps, self.response, steps.starts)
        if scene := self.declared:
            axes = [(c, scene.scale.get(c, 1), scene.shift.get(c, 0)) for c in scene.effector.position]
            self.plain.insert(0, Candidate(axes, self.response, steps.starts))

    def findings(self, candidate: Candidate) -> Findings:
        """All that the trials so far have shown, if this is the effector."""
        steps = self.trials.steps()
        return Findings(candidate, steps, self.rest.moving(steps), self.probes)

    def run(self) -> Findings:
        """Looks for a candidate that explains the object's moves, or raises `NoScene`."""
        trials, calibration = self.trials, Calibration(self.trials, self.response)
        while True:
            steps = trials.steps()
            moves = steps[self.rest.moving(steps)]
            count, fitted = len(set(moves.trial)), calibration.candidates(moves, vertical_axis(calibration.starts))
            best = max([*self.plain, *fitted], key=partial(self._merit, moves), default=None)
            convinces = best is not None and (evidence := weigh(best, moves)).convinces
            wanted = ENOUGH_TOUCHES * (trials.n_steps < limits.ENOUGH_STEPS)
            wanted = limits.TOUCHES_TO_CALIBRATE if best and best.fitted else wanted
            if trials.spent or (convinces and evidence.touches >= wanted):
                break
            if best and self._merit(moves, best) > -limits.HOPELESS:
                self._aim(self.findings(best))
            elif calibration.usable and self.box is None:  # No bounds can be kept in unknown units.
                calibration.sweep()
            else:
                break
            missed = not self.rest.moving(trials.steps(len(trials.played) - 1)).any()
            self._misses[count if best and best.fitted else best] += missed
        if best and convinces:
            return self.findings(best)
        # An object on a hinge or a rail may hardly move. The usual order of columns and actions then has to do.
        for usual in self.plain[:1]:
            if self.declared or (usual.doubt < 1 and (count < FEWEST_TOUCHES or weigh(usual, moves).touches)):
                return self.findings(usual)
        if not (self.plain or calibration.usable):
            raise NoScene("too few columns follow the actions to be an effector's position")
        raise NoScene(f"no columns were next to the object in most of the trials that moved it ({count})")

    def _merit(self, moves: Steps, candidate: Candidate) -> float:
        misses = self._misses[len(set(moves.trial)) if candidate.fitted else candidate]
        doubt = 0 if self.declared and candidate is self.plain[0] else candidate.doubt
        # A fitted candidate has more freedom, so it must do better than a plain one.
        return weigh(candidate, moves).scores.sum() * (1 - SLIGHT * candidate.fitted) - doubt - CLEAR * misses

    def _aim(self, findings: Findings) -> None:
        """Pushes the object, and in every other trial tries another way to work the fingers, until one lifts it."""
        candidate, rng, units = findings.effector, self.trials.rng, np.eye(self.trials.n_actions)
        steering, gripper, key = Steering(self.trials, candidate, self.box), findings.gripper, tuple(candidate.columns)
        shuts = [sense * one.closes * units[one.action] for one in findings.fingers for sense in (1, -1)]
        is_due = len(key) == 3 and not findings.lifter and len(self.trials.played) % 2
        is_aimed = not candidate.fitted or weigh(candidate, findings.moves).touches >= ENOUGH_TOUCHES
        if is_due and is_aimed and self._grasps[key] < TRIES * len(shuts):
            attempt, way = divmod(self._grasps[key], len(shuts))
            self._grasps[key] += 1
            x, y = attempt * rng.uniform(-SLIGHT, SLIGHT, 2)  # The observed point may not lie between the fingers.
            return steering.touch(GRASP._replace(contact_x=x, contact_y=y, contact_z=0, arc=GRASP.hover), shuts[way])
        x, y = rng.uniform(-CLEAR, CLEAR, 2) * (not candidate.fitted)  # A push that is off centre turns the object.
        push = PUSH._replace(contact_x=x, contact_y=y, contact_z=0, speed=1 - SLIGHT)
        shut = gripper.closes * units[present([gripper.action])].sum(0)
        # A hinge or a rail yields only toward the goal. Other pushes come from the effector's side, which is quicker.
        if self._misses[candidate] and rng.random() < 1 - SLIGHT:
            return steering.touch(push, shut)
        turn = rng.uniform(-1, 1) * (1 + CLEAR * candidate.fitted)
        return steering.touch(push._replace(hover=0), shut, turn, snap=candidate.fitted)


def find_scene(trials: Trials, reward: Reward | None, box: Box | None = None, may_mix: bool = True) -> Scene:
    """Returns a scene whose claims the trials bear out, or raises `NoScene`. `reward` is None if a flag decides."""
    scene = described(findings := Search(trials, box=box).run(), reward, trials.keys)
    if scene.effector.actions is None and may_mix and FACTOR * trials.n_steps < limits.MAX_STEPS:
        # Under joint control, the least motion of the joints that moves the effector along an axis becomes an action.
        moves = np.linalg.pinv(findings.effector.gain)
        rows = [*moves.T / np.abs(moves).max(), *np.eye(trials.n_actions)[present([scene.gripper.action])]]
        trials.mix(mixing := (np.round(rows, 3) + 0.0).tolist())
        search = Search(trials, scene, box)
        if search.plain[0].actions:
            scene = described(search.run(), reward, trials.keys).model_copy(update={"mixing": mixing})
    return scene.model_copy(update={"found_in": trials.n_steps})


def scene_in(steps: Steps, reward: Reward | None, keys: list[str]) -> Scene:
    """Returns a scene whose claims demonstrated steps bear out, or raises `NoScene`."""
    moving = Rest.of(steps[steps.age < 2]).moving(steps)
    # Soon after it first moves, the object may just be held, like a part of the arm.
    since = np.maximum.accumulate(np.where(steps.age == 0, moving.cumsum(), 0))
    early, moves = steps[moving.cumsum() - since <= ENOUGH_TOUCHES], steps[moving]
    plain = candidates(early, fit_response(early, early.change.columns), steps.starts)
    # A demonstrator always goes the same way, so any column may keep step with the hand, unless it has its own action.
    plain = [one for one in plain if one.actions or (np.diff(one.columns) == 1).all()]
    best = max(plain, key=lambda one: weigh(one, moves).scores.sum() - one.doubt, default=None)
    if best is None or not weigh(best, moves).convinces:
        raise NoScene("no columns were next to the object in most of the episodes that moved it")
    scene = described(Findings(best, steps, moving, early), reward, keys)
    return scene.model_copy(update={"found_in": len(steps), "in_demonstrations": True})
