"""Makes a goal env of one that keeps its goals in columns or in `info`, and charges goal envs for ending early."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.outcomes import SUCCESS_KEYS, read_flag, read_success
from graphher_cli.errors import UsageError, suggest
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    ENV_REWARD,
    ENV_STEPS,
    GOAL_KEYS,
    GOAL_REWARD,
    OBSERVATION,
)
from graphher_cli.spaces.poses import LEVEL_RATIO, Pose

UNDISCOUNTED_HORIZON = 1000  # the steps that stand for "for ever" if gamma is 1


class Place(NamedTuple):
    """Where a goal is: under `info` if that is set, and otherwise under the observation's `key`.

    A desired goal may instead be a constant `value`, or an `offset` from the achieved goal at the reset.
    """

    key: str = OBSERVATION
    info: str | None = None
    columns: list[int] | None = None  # None takes all
    value: list[float] | None = None
    offset: list[float] | None = None

    @property
    def is_observed(self) -> bool:
        """Whether the goal is a part of the observation."""
        return self.info is None and self.value is None and self.offset is None


class GoalMapping:
    """Gives an env's observations an `achieved_goal` and a `desired_goal`. It needs no env, so deployment shares it.

    The desired goal leaves the rest of the observation, where hindsight could not replace it. A value from `info`
    holds until the env gives another, since many envs give their goal at the reset only.
    """

    def __init__(self, achieved: Place, desired: Place) -> None:
        self.achieved, self.desired = achieved, desired
        self.reset()

    def reset(self) -> None:
        """Forgets the goals of the last episode."""
        self._held: dict[str, np.ndarray] = {}

    def __call__(self, observation: Any, info: Mapping[str, Any]) -> dict[str, Any]:
        """The observation with its goals."""
        arrays = dict(observation) if isinstance(observation, Mapping) else {OBSERVATION: observation}
        achieved = self._read(ACHIEVED_GOAL, self.achieved, arrays, info)
        if self.desired.offset is not None:
            desired = self._held.setdefault(DESIRED_GOAL, achieved + self.desired.offset).copy()
        else:
            desired = self._read(DESIRED_GOAL, self.desired, arrays, info)
        if len(achieved) != len(desired):
            raise UsageError(
                f"The two goals of env.goal have {len(achieved)} and {len(desired)} values. "
                "Match them with env.goal.achieved.columns or env.goal.desired.columns."
            )
        if self.desired.is_observed:
            rest = np.delete(arrays.pop(self.desired.key), self.desired.columns or slice(None))
            arrays |= {self.desired.key: rest} if len(rest) else {}
        return arrays | {ACHIEVED_GOAL: achieved, DESIRED_GOAL: desired}

    def _read(self, key: str, place: Place, arrays: dict[str, Any], info: Mapping[str, Any]) -> np.ndarray:
        if place.info is None:
            return np.array(place.value or arrays[place.key], np.float64)[place.columns or slice(None)]
        if place.info in info or key not in self._held:
            self._held[key] = _info_value(key, place, info)
        return self._held[key].copy()


class GoalWrapper(gymnasium.Wrapper):
    """Adds the goals of a `GoalMapping`, and a `compute_reward` that gives 0 within `tolerance` and else -1.

    :param tolerance: a distance, or a limit for each column. None is one that inspection has yet to measure.
    :param reward: what a step pays. `tolerance` is that test, `flag` is the env's success flag less 1, and `env` is
        the env's own reward. `auto`, which inspection has yet to settle, pays as `flag` does.
    :param pose: which of the goal's columns are rotations.
    :param levels: the test is the mean of so many, each `LEVEL_RATIO` times as loose as the last.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        achieved: Place,
        desired: Place,
        tolerance: float | list[float] | None,
        reward: str = "tolerance",
        success_key: str | None = None,
        pose: Pose | None = None,
        levels: int = 1,
    ) -> None:
        super().__init__(env)
        self.pose, self._looseness = pose or Pose(), float(LEVEL_RATIO) ** np.arange(levels)
        self.tolerance, self.pays, self._success_key = tolerance, reward, success_key
        self.mapping = GoalMapping(achieved, desired)
        space = env.observation_space
        leaves: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {OBSERVATION: space}
        if all(key in leaves for key in GOAL_KEYS):
            raise UsageError("This env has an achieved_goal and a desired_goal already. Set env.goal=null.")
        sizes = {_size(ACHIEVED_GOAL, achieved, leaves), _size(DESIRED_GOAL, desired, leaves)} - {0}
        if len(sizes) > 1:
            raise UsageError(
                f"The two goals of env.goal have {min(sizes)} and {max(sizes)} values. Match their columns."
            )
        size = sizes.pop() if sizes else np.size(_info_value(ACHIEVED_GOAL, achieved, env.reset(seed=0)[1]))
        if isinstance(tolerance, list) and len(tolerance) != size:
            raise UsageError(f"env.goal.tolerance has {len(tolerance)} values, and a goal {size}. Give 1 or {size}.")
        self.pose.require_fit(size)
        if desired.is_observed:
            leaf = leaves.pop(desired.key)
            if len(kept := np.delete(np.arange(leaf.shape[0]), desired.columns or slice(None))):
                leaves[desired.key] = spaces.Box(leaf.low[kept], leaf.high[kept], dtype=leaf.dtype)
        goals = {key: spaces.Box(-np.inf, np.inf, (size,), np.float64) for key in GOAL_KEYS}
        self.observation_space = spaces.Dict(leaves | goals)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """The reward of one pair of goals, or of each pair in a batch."""
        gap = self.pose.gap(achieved_goal, desired_goal)
        if isinstance(self.tolerance, list):
            met = (np.abs(gap)[..., None, :] <= np.outer(self._looseness, self.tolerance)).all(axis=-1)
        else:
            met = np.linalg.norm(gap, axis=-1, keepdims=True) <= self._looseness * (self.tolerance or 0)
        return met.mean(axis=-1) - 1.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Starts an episode, and forgets the goals of the last one."""
        observation, info = self.env.reset(**kwargs)
        self.mapping.reset()
        return self.mapping(observation, info), info

    def flag_key(self, info: Mapping[str, Any]) -> str | None:
        """Where `info` has the env's flag. Our own `is_success` comes last, since it must not hide that."""
        keys = [self._success_key] if self._success_key else SUCCESS_KEYS[::-1]
        return next((key for key in keys if key in info), None)

    def step(self, action: Any) -> Any:
        """Steps the env and replaces its reward. `is_success` is the env's flag or, failing that, what is rewarded."""
        observation, own_reward, terminated, truncated, info = self.env.step(action)
        observation = self.mapping(observation, info)
        reward = float(self.compute_reward(observation[ACHIEVED_GOAL], observation[DESIRED_GOAL], info))
        info = {**info, ENV_REWARD: np.asarray(own_reward, float).item()}
        key = self._success_key or self.flag_key(info)
        if key is not None or self.pays == "flag":
            info.setdefault("is_success", info.get(str(key), False))
        if self.pays != "tolerance":
            info[GOAL_REWARD] = reward
            reward = info[ENV_REWARD] if self.pays == "env" else read_flag(info, key or "is_success") - 1.0
        elif self.tolerance is not None:
            info.setdefault("is_success", reward == 0)
        return observation, reward, terminated, truncated, info


def goal_wrapper(env: gymnasium.Env) -> GoalWrapper | None:
    """The layer that `env.goal` has added, if there is one."""
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, GoalWrapper):
        env = env.env
    return env if isinstance(env, GoalWrapper) else None


class PositionGoals(gymnasium.ObservationWrapper):
    """A view of an env whose goals end in an angle, with their positions alone. It is what a scene describes."""

    def __init__(self, env: gymnasium.Env, axes: int, tolerance: float) -> None:
        super().__init__(env)
        self._axes, self._tolerance = axes, tolerance
        self._copies: dict[str, Any] = {}  # for each array, which of its values have always been the angle
        goals = {key: spaces.Box(-np.inf, np.inf, (axes,), np.float64) for key in GOAL_KEYS}
        self.observation_space = spaces.Dict(env.observation_space.spaces | goals)  # type: ignore[attr-defined]

    def observation(self, observation: Any) -> Any:
        """Leaves the angles out."""
        for key, values in observation.items():
            if isinstance(values, np.ndarray) and values.dtype.kind == "f":
                self._copies[key] = self._copies.get(key, True) & np.isclose(values, observation[ACHIEVED_GOAL][-1])
        return observation | {key: observation[key][: self._axes] for key in GOAL_KEYS}

    def angle_columns(self, keys: list[str]) -> list[int]:
        """The columns, counted through the vectors `keys`, that have repeated the angle in all steps so far."""
        if not self._copies.keys() >= set(keys):  # An env piece has made those.
            return []
        return np.flatnonzero(np.concatenate([self._copies[key] for key in keys])).tolist()

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """0 within the tolerance, and otherwise -1."""
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= self._tolerance) - 1.0


def worst_return(worst_reward: float, gamma: float) -> float:
    """What an episode is worth that gets `worst_reward` for ever. An early ending that pays no more is never a gain."""
    return worst_reward / (1 - gamma) if gamma < 1 else worst_reward * UNDISCOUNTED_HORIZON


class EarlyEndingCharge(gymnasium.Wrapper):
    """Lowers the reward of an early ending away from the goal to `worst_return`, for learners without hindsight.

    Where each step costs something, the learner would otherwise crash to stop the costs.
    """

    def __init__(self, env: gymnasium.Env, gamma: float, success_key: str | None) -> None:
        super().__init__(env)
        self._gamma, self._success_key = gamma, success_key
        self._time_limit = (env.spec and env.spec.max_episode_steps) or math.inf
        self._steps: list[tuple[float, float]] = []  # The reward and the distance to the goal, of the episode so far.
        self._env_steps = 0

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode. Nothing carries over, so that a resumed run gives the same rewards."""
        self._steps, self._env_steps = [], 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        """Steps the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = np.asarray(reward, float).item()
        achieved, desired = (observation[key] for key in GOAL_KEYS)
        is_plain = isinstance(achieved, np.ndarray) and not achieved.dtype.names  # A nested goal has no distance.
        distance = float(np.linalg.norm(np.subtract(achieved, desired, dtype=float))) if is_plain else 0.0
        self._env_steps += info.get(ENV_STEPS, 1)
        if terminated and self._env_steps < self._time_limit:
            reward = self._charged(reward, distance, info)
        self._steps.append((reward, distance))
        return observation, reward, terminated, truncated, info

    def _charged(self, reward: float, distance: float, info: dict[str, Any]) -> float:
        # The last reward may hold a penalty, so it is no guide to what a step costs.
        worst = min((earlier for earlier, _ in self._steps), default=max(reward, -1.0))
        if (success := read_success(info, self._success_key)) is not None:
            is_away = not success
        else:  # This step is not at the goal if an earlier one was as near and as well paid, and yet went on.
            is_away = reward <= worst or any(paid >= reward and near <= distance for paid, near in self._steps)
        return min(reward, worst_return(worst, self._gamma)) if is_away and worst < 0 else reward


def charge_early_endings(env: gymnasium.Env, gamma: float, success_key: str | None) -> gymnasium.Env:
    """A goal env in an `EarlyEndingCharge`, and any other env as it is."""
    return EarlyEndingCharge(env, gamma, success_key) if has_goals(env) else env


def has_goals(env: gymnasium.Env) -> bool:
    """Whether the env observes an achieved and a desired goal."""
    space = getattr(env.observation_space, "nested", env.observation_space)
    return isinstance(space, spaces.Dict) and all(key in space.spaces for key in GOAL_KEYS)


def _config_key(goal_key: str) -> str:
    return f"env.goal.{goal_key.removesuffix('_goal')}"


def _size(key: str, place: Place, leaves: dict[str, spaces.Space]) -> int:
    """The number of a goal's values, or 0 if only a reset can tell."""
    if not place.is_observed:
        return len(place.columns or place.value or place.offset or ())
    if place.key not in leaves:
        raise UsageError(
            f"{_config_key(key)} reads the key '{place.key}', which the env lacks. {suggest(place.key, leaves)}"
        )
    leaf = leaves[place.key]
    if not isinstance(leaf, spaces.Box) or len(leaf.shape) != 1:
        raise UsageError(f"{_config_key(key)} needs '{place.key}' to be a Box of one dimension, not {leaf}.")
    _require_columns(key, place, leaf.shape[0])
    return len(place.columns) if place.columns else leaf.shape[0]


def _info_value(key: str, place: Place, info: Mapping[str, Any]) -> np.ndarray:
    name = str(place.info)
    if name not in info:
        raise UsageError(
            f"{_config_key(key)} reads info['{name}'], which the reset does not give. "
            + (suggest(name, info) if info else "A controller needs that info as its second argument.")
        )
    try:
        values = np.array(info[name], np.float64).ravel()
    except (TypeError, ValueError):
        raise UsageError(f"{_config_key(key)} needs numbers, and info['{name}'] is {info[name]!r:.60}.") from None
    _require_columns(key, place, len(values))
    return values[place.columns or slice(None)]


def _require_columns(key: str, place: Place, size: int) -> None:
    for column in place.columns or ():
        if not -size <= column < size:
            raise UsageError(f"{_config_key(key)} names column {column} of {size} values. Use 0 to {size - 1}.")
