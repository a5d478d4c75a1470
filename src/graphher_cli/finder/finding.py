"""Finds a scene from a goal env's public interface: `reset`, `step` and `compute_reward`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import cycle, product

import numpy as np

from graphher_cli.finder.describing import Findings, described, finger_actions, lifting_action
from graphher_cli.finder.effector import Candidate, calibrated, candidates, has_own_action, movable_columns, weigh
from graphher_cli.finder.fitting import Response, Rest, fit_response
from graphher_cli.finder.limits import (
    CLEAR,
    ENOUGH_STEPS,
    ENOUGH_TOUCHES,
    FACTOR,
    FEWEST_TOUCHES,
    GENTLE,
    MAX_STEPS,
    SLIGHT,
    STARTS,
    TOUCHES_TO_CALIBRATE,
    TRIES,
)
from graphher_cli.finder.steering import Box, Steering, probe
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
        trials.run_at_random(STARTS, 1, amplitude=0)
        self.rest = Rest.of(self._probe(np.full(trials.n_actions, GENTLE), (1, -1)))
        amplitude = 0.0
        for _ in range(TRIES):  # Noise and drift can make gentle probes look too fast.
            seen = self.plain[0] if self.plain and self.plain[0].is_clear else None
            if (wanted := seen.scene.action_scale if seen else 1.0) < FACTOR * amplitude:
                break
            amplitude, spare = wanted, seen.idle if seen else np.zeros(trials.n_actions, bool)
            self._probe(np.where(spare, 1, amplitude), (1, -1, -1, 1), seen and Steering(trials, seen, box))
        if not declared and self.rest.moving(self.probes).mean() > CLEAR:
            raise NoScene("the achieved goal never rests, so there is nothing to push")
        self._misses: Counter[object] = Counter()  # by candidate, and for the fitted ones by the touches so far
        self._grasps: dict[tuple[int, ...], Iterator[tuple[int, int, int]]] = {}
        self._like, self._ways = self._in_steps(), list[np.ndarray]()

    def _probe(self, amplitudes: np.ndarray, signs: tuple[int, ...], steering: Steering | None = None) -> Steps:
        self.probes = probes = probe(self.trials, amplitudes, signs, steering)
        # An object that rocks or is pushed does not follow one action along one axis, and another along the next.
        gain, _, explained = fit_response(probes, probes.change.object)
        if not self.declared and len({*np.abs(gain).argmax(1)[has_own_action(gain) & (explained > 1 - SLIGHT)]}) >= 2:
            raise NoScene("the actions move the achieved goal itself, so there is nothing to push")
        steps, self.response = self.trials.steps(), fit_response(probes, probes.change.columns)
        self.plain = candidates(steps, self.response, steps.starts)
        if scene := self.declared:
            axes = [(c, scene.scale.get(c, 1), scene.shift.get(c, 0)) for c in scene.effector.position]
            self.plain.insert(0, Candidate(axes, self.response, steps.starts))
        return probes

    def _in_steps(self) -> Candidate | None:
        """Columns that each have an action of their own, in units of a step. They serve to sweep the table blindly."""
        gain, by_action = self.response.gain, dict[int, int]()
        for column in movable_columns(self.trials.steps(), self.response):
            if has_own_action(gain[[column]])[0]:
                by_action.setdefault(int(np.abs(gain[column]).argmax()), column)
        starts, size = self.trials.steps().starts, self.probes.after.object.shape[1]
        axes = [(column, 1 / gain[column, action], 0.0) for action, column in list(by_action.items())[:size]]
        like = Candidate(axes, self.response, starts) if len(axes) == size and self.box is None else None
        if like:
            like.scene.way = None  # Its units are not the goal's.
        return like

    def findings(self, candidate: Candidate) -> Findings:
        """All that the trials so far have shown, if this is the effector."""
        steps = self.trials.steps()
        return Findings(candidate, steps, self.rest.moving(steps), self.probes)

    def run(self) -> Findings:
        """Looks for a candidate that explains the object's moves, or raises `NoScene`."""
        while True:
            steps = self.trials.steps()
            moves = steps[self.rest.moving(steps)]
            count = len(set(moves.trial))
            best = max([*self.plain, *self._fitted(moves)], key=partial(self._merit, moves), default=None)
            if self.trials.spent or (best and self._is_settled(best, moves)):
                break
            if best and self._merit(moves, best) > -FACTOR * FACTOR:
                self._aim(best)
            elif self._like:
                self._sweep(self._like)
            else:
                break
            if not self.rest.moving(self.trials.steps(len(self.trials.played) - 1)).any():
                self._misses[count if best and best.fitted else best] += 1
        if best and weigh(best, moves).convinces:
            return self.findings(best)
        # An object on a hinge or a rail may hardly move. The usual order of columns and actions then has to do.
        for usual in self.plain[:1]:
            if self.declared or (usual.doubt < 1 and (count < FEWEST_TOUCHES or weigh(usual, moves).touches)):
                return self.findings(usual)
        if not (self.plain or self._like):
            raise NoScene("too few columns follow the actions to be an effector's position")
        raise NoScene(f"no columns were next to the object in most of the trials that moved it ({count})")

    def _merit(self, moves: Steps, candidate: Candidate) -> float:
        misses = self._misses[len(set(moves.trial)) if candidate.fitted else candidate]
        doubt = 0 if self.declared and candidate is self.plain[0] else candidate.doubt
        # A fitted candidate has more freedom, so it must do better than a plain one.
        return weigh(candidate, moves).scores.sum() * (1 - SLIGHT * candidate.fitted) - doubt - CLEAR * misses

    def _is_settled(self, candidate: Candidate, moves: Steps) -> bool:
        evidence, wanted = weigh(candidate, moves), TOUCHES_TO_CALIBRATE if candidate.fitted else ENOUGH_TOUCHES
        return evidence.convinces and (evidence.touches >= wanted or self.trials.n_steps >= ENOUGH_STEPS)

    def _fitted(self, moves: Steps) -> Iterator[Candidate]:
        if self._like and self._ways:
            down = self._ways[0]
            columns = [
                c for c, action in zip(self._like.columns, self._like.actions or (), strict=True) if not down[action]
            ]
            yield from calibrated(columns, down, moves, self._like)

    def _aim(self, candidate: Candidate) -> None:
        """Tries to lift the object with each way to work the fingers, and in between pushes it."""
        steering, findings, rng = Steering(self.trials, candidate, self.box), self.findings(candidate), self.trials.rng
        units, fingers, lifts = np.eye(self.trials.n_actions), finger_actions(findings), lifting_action(findings)
        tries = (
            (attempt, action, sense * closes)
            for attempt, (action, closes, _), sense in product(range(TRIES), fingers, (1, -1))
        )
        is_due = candidate.scene.dimensions == 3 and not lifts and len(self.trials.played) % 2
        is_due = is_due and (not candidate.fitted or weigh(candidate, findings.moves).touches >= ENOUGH_TOUCHES)
        if is_due and (grasp := next(self._grasps.setdefault(tuple(candidate.columns), tries), None)):
            x, y = grasp[0] * rng.uniform(-SLIGHT, SLIGHT, 2)  # The observed point may not lie between the fingers.
            steering.touch(
                GRASP._replace(contact_x=x, contact_y=y, contact_z=0, arc=GRASP.hover), grasp[2] * units[grasp[1]]
            )
            return
        action, closes, *_ = lifts or next(iter(fingers), (0, 0))
        x, y = rng.uniform(-CLEAR, CLEAR, 2) * (not candidate.fitted)  # A push that is off centre turns the object.
        push = PUSH._replace(contact_x=x, contact_y=y, contact_z=0, speed=1 - SLIGHT)
        # A hinge or a rail yields only toward the goal. Other pushes come from the effector's side, which is quicker.
        if self._misses[candidate] and rng.random() < 1 - SLIGHT:
            steering.touch(push, closes * units[action])
        else:
            turn = rng.uniform(-1, 1) * (1 + CLEAR * candidate.fitted)
            steering.touch(push._replace(hover=0), closes * units[action], turn, snap=candidate.fitted)

    def _sweep(self, like: Candidate) -> None:
        steering = Steering(self.trials, like)
        if not self._ways:
            ways = steering.ways_down() if len(like.columns) == 3 else [np.zeros(self.trials.n_actions)]
            # Even the right way misses in most sweeps, so the likeliest gets every other turn, and the first two.
            self._turns, self._ways = cycle([turn for way in ways for turn in (ways[0], way)]), ways[:1]
            next(self._turns)
        steering.sweep(self._ways[0])
        missed = not self.rest.moving(self.trials.steps(len(self.trials.played) - 1)).any()
        self._misses["sweeps"] = missed * (self._misses["sweeps"] + 1)
        if missed and self._misses["sweeps"] % (2 * TRIES) == 0:
            self._ways = [next(self._turns)]


def find_scene(trials: Trials, reward: Reward | None, box: Box | None = None, may_mix: bool = True) -> Scene:
    """Returns a scene whose claims the trials bear out, or raises `NoScene`. `reward` is None if a flag decides."""
    scene = described(findings := Search(trials, box=box).run(), reward, trials.keys)
    if scene.effector.actions is None and may_mix and MAX_STEPS > FACTOR * trials.n_steps:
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
    response: Response = fit_response(early, early.change.columns)
    plain = candidates(early, response, steps.starts)
    best = max(plain, key=lambda one: weigh(one, moves).scores.sum() - one.doubt, default=None)
    if best is None or not weigh(best, moves).convinces:
        raise NoScene("no columns were next to the object in most of the episodes that moved it")
    scene = described(Findings(best, steps, moving, early), reward, keys)
    return scene.model_copy(update={"found_in": len(steps), "in_demonstrations": True})
