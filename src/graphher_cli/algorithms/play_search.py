"""The search for the guided controller's parameters, by an evolution strategy on an archive of noisy trials."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from graphher_cli.scenes.controller import GRASP, OPEN, PUSH, SHUT, STRIKE, Parameters

Hand = Literal["fingers", "fist", "flat"]  # Fingers can lift, a fist may strike, and in a flat world it can only push.
ARCHIVE = 200  # trials
ARRIVED, ARRIVALS = 0.9, 3  # So many trials with this much progress and no success show that the flag wants more.
FIRST_TRIALS = 6  # The usual ways, and then random draws.
USUAL_WAYS = (GRASP, PUSH, GRASP._replace(contact_z=-0.1, arc=3.0, rise_first=1.0))
# How far each parameter must change to make another kind of trial.
SCALES = np.array(
    Parameters(
        contact_x=0.5, contact_y=0.5, contact_z=0.5, behind=0.6, hover=1.2, fingers_before=0.8, fingers_after=0.8,
        wait=3, lean=0.5, arc=1.5, rise_first=0.5, aim_x=0.6, aim_y=0.6, aim_z=0.6, speed=0.3, blind=1, by_axis=1,
        release=1, corner=0.2,
    )
)  # fmt: skip
# A mutation draws the parameters of some of these groups anew.
GROUPS = [
    [Parameters._fields.index(name) for name in group.split()]
    for group in (
        *("contact_x", "contact_y", "contact_z", "behind fingers_before fingers_after lean", "hover", "fingers_before"),
        *("fingers_after", "wait", "lean", "arc rise_first", "aim_x aim_y aim_z", "speed", "blind", "by_axis"),
        *("release", "corner"),
    )
]


def random_parameters(trials: int) -> Parameters:
    """A grasp or a push, equally often. At first, most touch the object near its observed point and aim at the goal."""
    rng, grasps = np.random, np.random.random() < 0.5
    wide = min(0.2 + trials / 100, 0.7)
    contact = rng.normal(0, rng.choice([0.15, 0.5, 1.0], p=[0.45 * (1 - wide), 0.55 * (1 - wide), wide]), 3)
    contact[2] = contact[2] / 2 - rng.uniform(0, 1.1)
    aim = rng.normal(0, rng.choice([0, 0.5, 2], p=[0.6, 0.25, 0.15]), 3)
    before = OPEN if rng.random() < (0.9 if grasps else 0.33) else SHUT
    return Parameters(
        contact_x=contact[0],
        contact_y=contact[1],
        contact_z=contact[2],
        behind=0 if grasps else rng.uniform(0.3, 2.2),
        hover=rng.uniform(0.3, 3.5),
        fingers_before=before,
        fingers_after=SHUT if grasps else before,
        wait=rng.choice([3, 5, 8], p=[0.6, 0.25, 0.15]),
        lean=rng.uniform(0, 0.3 if grasps else 1.2),
        arc=rng.uniform(0, 4) * (rng.random() < (0.6 if grasps else 0.1)),
        rise_first=rng.random() * (rng.random() < (0.8 if grasps else 0.2)),
        aim_x=aim[0],
        aim_y=aim[1],
        aim_z=aim[2],
        speed=1 - 0.7 * rng.random() ** 2,
        blind=1 if rng.random() < 0.25 else -1,
        by_axis=rng.choice([-1, 1]),
        release=1 if rng.random() < 0.3 else -1,
    )


class Result(NamedTuple):
    """How a trial went, or with arrays as its fields, how each of several did."""

    progress: Any  # the share of the way that the object was brought
    lifted: Any
    ever: Any  # whether it succeeded on any step
    at_end: Any
    reward: Any  # of its last step


@dataclass
class Search:
    """Holds the last trials of one task, and proposes the next. It draws from NumPy's global generator.

    Starts and goals vary, so one trial says little. A trial is valued by the scores of all trials that are like it.
    """

    parameters: list[list[float]] = field(default_factory=list)
    results: list[list[float]] = field(default_factory=list)

    def tell(self, parameters: Parameters, result: Result) -> None:
        """Adds a trial."""
        self.parameters = [*self.parameters, list(map(float, parameters))][-ARCHIVE:]
        self.results = [*self.results, list(map(float, result))][-ARCHIVE:]

    def _lift(self) -> Parameters | None:
        """Half of the time, a trial that lifts the object, if pushing it to the goal has kept failing.

        Progress then misleads, since the flag depends on how the object got there.
        """
        trials = Result(*np.array(self.results).T)
        lifted, ever = trials.lifted, trials.ever
        rng, in_vain = np.random, (trials.progress > ARRIVED) * (1 - ever)
        is_misled = ever.sum() < 2 * ARRIVALS and in_vain.sum() >= ARRIVALS * (1 + ever.sum())
        if not is_misled or in_vain @ lifted >= 2 * ARRIVALS or rng.random() < 0.5:
            return None
        # The observed point may be on one finger, so the grasp may lie to one side.
        contact = [*rng.uniform(-1.5, 1.5, 2) * rng.permutation([1, 0.25]), rng.uniform(-1.1, 0)]
        if len(gripped := np.flatnonzero(lifted + ever)) and rng.random() < 0.7:
            contact = rng.normal(self.parameters[rng.choice(gripped)][:3], 0.1).tolist()
        return Parameters(*contact)._replace(arc=3.0, release=rng.choice([-1.0, 1.0]))

    def _ranked(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The mean of the good trials around each one, best first; their values; and the best one's success rate."""
        parameters, trials = np.array(self.parameters), Result(*np.array(self.results).T)
        scores = trials.progress + trials.ever + (trials.reward - trials.reward.min()) / (np.ptp(trials.reward) or 1)
        scaled = parameters / SCALES
        kernel = np.exp(-np.square(scaled[:, None] - scaled).sum(2) / 3)
        smoothing = kernel / (kernel.sum(1, keepdims=True) + 0.5)  # A lone trial counts for less than several.
        order = np.argsort(-(values := smoothing @ scores), kind="stable")
        weights = kernel[order] * (scores**2 + 1e-9)
        success = smoothing[order[0]] @ (trials.ever + trials.at_end) / 2
        return weights @ parameters / weights.sum(1, keepdims=True), values[order], float(success)

    def best(self) -> Parameters:
        """The parameters that have done best so far."""
        return Parameters(*self._ranked()[0][0].tolist()) if self.parameters else GRASP

    def ask(self, hand: Hand) -> Parameters:
        """The parameters to try next. The more often the best ones succeed, the nearer to them it stays."""
        parameters = self._propose(hand)
        return parameters._replace(corner=max(parameters.corner, 0.0) * (hand == "fist"))

    def _propose(self, hand: Hand) -> Parameters:
        usual = (PUSH, STRIKE) * 3 if hand == "fist" else USUAL_WAYS
        if (count := len(self.parameters)) < FIRST_TRIALS:
            return usual[count] if count < len(usual) else random_parameters(count)
        if lift := hand == "fingers" and self._lift():
            return lift
        rng, fresh = np.random, random_parameters(count)
        centres, values, success = self._ranked()
        doubt = max(0.9 - 1.25 * success, 0)
        if rng.random() < 0.03 + max(0.5 * (1 - values[0] / 1.4), min(count / 100, 0.4) * (1 - 2.5 * success), 0):
            # One failure of a usual way may have been bad luck.
            return usual[rng.randint(len(usual))] if rng.random() < 0.5 ** (1 + count / 30) else fresh
        chosen = centres[min(int(rng.exponential(0.5 + 2.5 * doubt)), count - 1)]
        for group in GROUPS:
            if rng.random() < 0.01 + 0.15 * doubt:
                chosen[group] = np.array(fresh)[group]
        size = rng.choice([0.02, 0.06] if hand == "fist" else [0.06, 0.18])  # A millimetre can spoil a strike.
        return Parameters(*(chosen + rng.normal(0, SCALES) * size * (1 + doubt)).tolist())
