"""Real steps of an env as plain arrays, the short trials that collect them, and the workspace that they show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.scenes.scene import plane_axes, rounded
from graphher_cli.spaces.keys import GOAL_KEYS

TINY = 1e-12
MAX_STEPS = 1000  # of all trials together
MAX_COLUMNS = 256  # a longer vector is a picture or a scan, and is left as it is


class State(NamedTuple):
    """One observation, or in `Steps` a row for each of many."""

    columns: np.ndarray
    object: np.ndarray
    goal: np.ndarray


@dataclass(frozen=True)
class Steps:
    """Each array has a row for every step, in the order in which they were taken."""

    before: State
    actions: np.ndarray  # scaled to [-1, 1]
    after: State
    trial: np.ndarray  # the number of the step's trial

    def __len__(self) -> int:
        return len(self.trial)

    @cached_property
    def starts(self) -> np.ndarray:
        """Whether each step is the first of its trial."""
        return np.diff(self.trial, prepend=-1) != 0

    @cached_property
    def object_motion(self) -> np.ndarray:
        """How far the object moved along each axis."""
        return self.after.object - self.before.object

    def previous(self, values: np.ndarray) -> np.ndarray:
        """Each step's values from the step before it, and zeros at the start of a trial."""
        earlier = np.roll(values, 1, axis=0)
        earlier[self.starts] = 0
        return earlier

    def with_columns(self, convert: Callable[[State], np.ndarray]) -> "Steps":
        """The same steps with the columns that `convert` makes of each state."""
        before, after = (state._replace(columns=convert(state)) for state in (self.before, self.after))
        return Steps(before, self.actions, after, self.trial)


# Takes a trial's states so far, which grow as it runs, and yields an action in [-1, 1] for each step.
Controller = Callable[[list[State]], Iterator[np.ndarray]]


def vector_keys(space: spaces.Dict) -> list[str]:
    """The keys, other than the goals, that hold a vector of floats."""
    return [
        key
        for key, leaf in space.items()
        if key not in GOAL_KEYS and type(leaf) is spaces.Box and leaf.dtype.kind == "f"
        if len(leaf.shape) == 1 and leaf.shape[0] <= MAX_COLUMNS
    ]


class Trials:
    """Plays short trials in a goal env with `Box` actions, through `reset` and `step` alone.

    The seeds are fixed, so an env that repeats itself gives every run the same steps.
    """

    def __init__(self, env: gymnasium.Env, keys: list[str], budget: int = MAX_STEPS) -> None:
        assert isinstance(env.action_space, spaces.Box)
        self.env, self.keys, self._box = env, keys, env.action_space
        self.budget = budget
        self.n_actions = self._box.low.size
        self.rng = np.random.default_rng(0)
        self.last_info: dict[str, Any] = {}
        self._rows: list[tuple[State, np.ndarray, State, int]] = []
        self._count = 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def spent(self) -> bool:
        """Whether the budget of steps is used up."""
        return len(self) >= self.budget

    def run(self, controller: Controller) -> list[State]:
        """Plays one trial until the controller, the episode or the budget ends, and returns its states."""
        observation, _ = self.env.reset(seed=int(self.rng.integers(2**31)))
        states = [self._state(observation)]
        self._count += 1
        for action in controller(states):
            if self.spent:
                break
            action = action.clip(-1, 1)
            unscaled = self._box.low + (action.reshape(self._box.shape) + 1) / 2 * (self._box.high - self._box.low)
            observation, _, terminated, truncated, self.last_info = self.env.step(unscaled.astype(self._box.dtype))
            states.append(self._state(observation))
            self._rows.append((states[-2], action, states[-1], self._count))
            if terminated or truncated:
                break
        return states

    def run_at_random(self, total: int, length: int = 15) -> None:
        """Plays trials of random actions until there are `total` steps in all."""

        def controller(states: list[State]) -> Iterator[np.ndarray]:
            action = self.rng.uniform(-1, 1, self.n_actions)
            for _ in range(length):
                yield action
                # Some values are held, which tells a lasting effect from a passing one.
                action = np.where(self.rng.random(self.n_actions) < 0.4, action, self.rng.uniform(-1, 1, len(action)))

        while len(self) < min(total, self.budget):
            self.run(controller)

    def steps(self) -> Steps:
        """All steps so far."""
        before, actions, after, trial = zip(*self._rows, strict=True)
        first, last = (State(*map(np.array, zip(*states, strict=True))) for states in (before, after))
        return Steps(first, np.array(actions), last, np.array(trial))

    def _state(self, observation: dict[str, np.ndarray]) -> State:
        columns = np.concatenate([np.zeros(0), *(observation[key] for key in self.keys)])
        return State(columns, *(np.array(observation.get(key, ()), float).ravel() for key in GOAL_KEYS))


# The env's reward for one achieved goal and one desired goal.
Reward = Callable[[np.ndarray, np.ndarray], float]


class Workspace(NamedTuple):
    """What is known before the effector is."""

    vertical: int
    plane: list[int]
    tolerance: float
    goal_reward: float  # the reward at the goal
    length: float  # the tolerance, unless that is out of all proportion to the distances to cover

    def pushes(self, steps: Steps) -> np.ndarray:
        """The steps in which a resting object started to move: at most one in each trial."""
        moved = np.flatnonzero(self.moving(steps))
        return moved[np.unique(steps.trial[moved], return_index=True)[1]]

    def moving(self, steps: Steps) -> np.ndarray:
        """Whether the object moved in the plane in each step, by more than its sensor's noise."""
        distance = np.linalg.norm(steps.object_motion[:, self.plane], axis=1)
        return distance > max(0.02 * self.length, 4 * np.median(distance[steps.starts]))

    def goals_lie_apart(self, steps: Steps) -> np.ndarray:
        """For both axes of the plane, whether the goals clearly lie to one side of where the object starts."""
        gaps = (steps.before.goal - steps.before.object)[steps.starts][:, self.plane]
        return np.abs(gaps.mean(0)) > np.maximum(4 * gaps.std(0) / np.sqrt(len(gaps)), 2 * self.length)


def measure_workspace(steps: Steps, reward: Reward, vertical: int | None = None) -> Workspace:
    """Reads the workspace from where the trials started, and from the env's reward."""
    starts, goals = steps.before.object[steps.starts], steps.before.goal[steps.starts]
    if vertical is None:  # An object that starts on a table always starts at one height.
        fixed = np.flatnonzero(starts.std(0) < 0.05 * starts.std(0).max())
        vertical = int(fixed[0]) if len(fixed) == 1 and starts.shape[1] == 3 else 2
    plane = plane_axes(starts.shape[1], vertical)
    gaps = (goals - starts)[:, plane]
    spread = float(gaps.std(0).mean() if gaps.std(0).max() > TINY else np.abs(gaps).max())
    tolerance = sparse_tolerance(reward, goals[0], plane[0], spread) or rounded(0.4 * spread, 1)
    length = float(np.clip(tolerance, 0.25 * spread, 0.6 * spread))
    return Workspace(vertical, plane, tolerance, reward(goals[0], goals[0]), length)


def sparse_tolerance(reward: Reward, goal: np.ndarray, axis: int, spread: float) -> float | None:
    """The distance from `goal` at which the reward first changes, or None if the reward is dense or constant."""
    best, direction = reward(goal, goal), np.eye(len(goal))[axis]
    inside, outside = 1e-3 * spread, 10 * spread
    if reward(goal + inside * direction, goal) != best or reward(goal + outside * direction, goal) == best:
        return None
    for _ in range(24):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if reward(goal + middle * direction, goal) == best else (inside, middle)
    return rounded(outside, 3)
