"""Real steps of an env as plain arrays, and the short trials that collect them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.finder.limits import MAX_COLUMNS, MAX_STEPS
from graphher_cli.spaces.keys import GOAL_KEYS


class NoScene(Exception):
    """The env has no scene that can be found. The message says why."""


class State(NamedTuple):
    """One observation, or a row for each of many."""

    columns: np.ndarray
    object: np.ndarray
    goal: np.ndarray

    @classmethod
    def of(cls, observation: Mapping[str, np.ndarray], keys: list[str]) -> "State":
        """The state whose columns are the vectors `keys`, end to end."""
        columns = np.hstack([observation[key] for key in keys] or [np.zeros(0)]).astype(float)
        shape = (*columns.shape[:-1], -1)
        return cls(columns, *(np.array(observation.get(key, ()), float).reshape(shape) for key in GOAL_KEYS))


@dataclass(frozen=True)
class Steps:
    """Each array has a row for every step, in the order in which they were taken."""

    before: State
    actions: np.ndarray  # scaled to [-1, 1]
    after: State
    trial: np.ndarray  # the number of the step's trial

    @classmethod
    def of(cls, trials: Sequence[tuple[State, np.ndarray]]) -> "Steps":
        """The steps of trials that are given as T + 1 states and T actions."""
        states, actions = zip(*trials, strict=True)
        before, after = (
            State(*(np.concatenate([values[rows] for values in field]) for field in zip(*states, strict=True)))
            for rows in (slice(-1), slice(1, None))
        )
        return cls(before, np.concatenate(actions), after, np.repeat(range(len(trials)), list(map(len, actions))))

    def __len__(self) -> int:
        return len(self.trial)

    def __getitem__(self, rows: np.ndarray) -> "Steps":
        before, after = (State(*(values[rows] for values in state)) for state in (self.before, self.after))
        return Steps(before, self.actions[rows], after, self.trial[rows])

    @cached_property
    def age(self) -> np.ndarray:
        """How many steps of its trial came before each."""
        return np.arange(len(self)) - np.searchsorted(self.trial, self.trial)

    @cached_property
    def starts(self) -> State:
        """Each trial's first state. The goals are read a step later, since some envs' first ones are stale."""
        first = self[self.age == 0]
        return first.after._replace(columns=first.before.columns)

    @cached_property
    def change(self) -> State:
        """How each value changed in each step."""
        return State(*map(np.subtract, self.after, self.before))


# Takes a trial's states so far, which grow as it runs, and yields an action in [-1, 1] for each decision.
Motion = Callable[[list[State]], Iterable[np.ndarray]]
# The env's reward for one achieved goal and one desired goal.
Reward = Callable[[np.ndarray, np.ndarray], float]


def vector_keys(space: spaces.Dict) -> list[str]:
    """The keys, other than the goals, that hold a vector of floats."""
    return [
        key
        for key, leaf in space.items()
        if key not in GOAL_KEYS and type(leaf) is spaces.Box and leaf.dtype.kind == "f"
        if len(leaf.shape) == 1 and leaf.shape[0] <= MAX_COLUMNS
    ]


class Trials:
    """Plays short trials in a goal env with `Box` actions, through `reset` and `step` alone."""

    def __init__(self, env: gymnasium.Env, keys: list[str], seed: int = 0, spent: int = 0) -> None:
        assert isinstance(env.action_space, spaces.Box)
        self.env, self.keys, self._box = env, keys, env.action_space
        self.n_actions, self._mixing = self._box.low.size, np.eye(self._box.low.size)
        self.rng = np.random.default_rng(seed)
        self.last_info: dict[str, Any] = {}
        self.played: list[tuple[State, np.ndarray]] = []
        self.n_steps = spent

    @property
    def spent(self) -> bool:
        """Whether the budget is used up."""
        return self.n_steps >= MAX_STEPS

    def mix(self, mixing: list[list[float]]) -> None:
        """Starts afresh with other actions, each of which stands for a row of the env's."""
        if {len(row) for row in mixing} != {self._box.low.size}:
            raise NoScene(
                f"each row of scene.mixing needs {self._box.low.size} values, one for each of the env's actions"
            )
        self.n_actions, self._mixing, self.played = len(mixing), np.array(mixing), []

    def run(self, motion: Motion, repeat: int = 1) -> list[State]:
        """Plays one trial until the motion, the episode or the budget ends, and returns its states."""
        observation, _ = self.env.reset(seed=int(self.rng.integers(2**31)))
        states, actions, ended = [State.of(observation, self.keys)], [], False
        for action in motion(states):
            action = action.clip(-1, 1)
            share = ((action @ self._mixing).clip(-1, 1).reshape(self._box.shape) + 1) / 2
            unscaled = self._box.low + share * (self._box.high - self._box.low)
            for _ in range(repeat):
                observation, _, *flags, self.last_info = self.env.step(unscaled.astype(self._box.dtype))
                states.append(State.of(observation, self.keys))
                actions.append(action)
                self.n_steps += 1
                if ended := any(flags) or self.spent:
                    break
            if ended:
                break
        self.played.append((State(*map(np.array, zip(*states, strict=True))), np.array(actions)))
        return states

    def run_at_random(self, count: int, decisions: int, amplitude: float = 1, repeat: int = 1) -> None:
        """Plays `count` trials of random actions."""
        for _ in range(count):
            self.run(lambda _: amplitude * self.rng.uniform(-1, 1, (decisions, self.n_actions)), repeat)

    def steps(self, first: int = 0) -> Steps:
        """The steps of all trials from number `first` on."""
        return Steps.of(self.played[first:])
