"""Safe access to an env's `compute_reward` and `compute_terminated`."""

import copy
import types
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import ranges
from graphher_cli.spaces.keys import ACHIEVED_GOAL, GOAL_KEYS, TASK_INDEX
from graphher_cli.spaces.tasks import task_names

GoalFunction = Callable[[Any, Any, Any], Any]


class Goals(NamedTuple):
    """A batch of goals. With `counts`, goal i is `counts[i]` consecutive rows of `values`, one for each node."""

    values: np.ndarray
    counts: np.ndarray | None = None

    def _value_rows(self, indices: np.ndarray) -> np.ndarray:
        if self.counts is None:
            return indices
        return ranges((self.counts.cumsum() - self.counts)[indices], self.counts[indices])

    def take(self, indices: np.ndarray) -> "Goals":
        """A copy of the goals at `indices`."""
        counts = None if self.counts is None else self.counts[indices]
        return Goals(self.values.take(self._value_rows(indices), 0), counts)

    def put(self, indices: np.ndarray, goals: "Goals") -> None:
        """Overwrites the goals at `indices` with others that have as many nodes."""
        self.values[self._value_rows(indices)] = goals.values

    def copy(self) -> "Goals":
        """A copy that can be changed in place."""
        return Goals(self.values.copy(), self.counts)

    @staticmethod
    def join(parts: Sequence["Goals"]) -> "Goals":
        """Several batches end to end."""
        counts = [part.counts for part in parts if part.counts is not None]
        return Goals(np.concatenate([part.values for part in parts]), np.concatenate(counts) if counts else None)

    def each(self) -> Iterator[np.ndarray]:
        """The goals one by one, as the env gave them."""
        return iter(self.values if self.counts is None else np.split(self.values, np.cumsum(self.counts)[:-1]))

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Repeats one value for each goal over that goal's rows."""
        return values if self.counts is None else np.repeat(values, self.counts)

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Sums one value for each row over each goal's rows."""
        if self.counts is None:
            return values
        return np.bincount(self.per_row(np.arange(len(self.counts))), values, len(self.counts)).astype(float)

    def distances(self, other: "Goals") -> np.ndarray:
        """The Euclidean distance from each goal to its counterpart in `other`."""
        squares = np.square(self.values - other.values.astype(float))
        return np.sqrt(self.sum_rows(squares.sum(tuple(range(1, squares.ndim)))))

    def toward(self, other: "Goals", share: float) -> "Goals":
        """The goals that lie `share` of the way to `other`. Whole numbers get there one after another."""
        values = (1 - share) * self.values.astype(float) + share * other.values.astype(float)
        if other.values.dtype.kind != "f":
            values = np.floor(values + (np.arange(values.size).reshape(values.shape) + 0.5) / values.size)
        return Goals(values.astype(other.values.dtype), self.counts)

    def mask_of(self, parts: list[list[int]], picks: np.ndarray) -> np.ndarray:
        """A mask over `values` that selects, along goal i's first axis, the indices in `parts[picks[i]]`."""
        indices = np.arange(self.values.shape[1] if self.counts is None else self.counts.max(initial=0))
        masks = np.array([np.isin(indices, part) for part in parts])[picks]
        return masks if self.counts is None else masks[indices < self.counts[:, None]]


class GoalFunctions(NamedTuple):
    """An env's `compute_reward`, and its `compute_terminated` if it has one."""

    reward: GoalFunction
    terminated: GoalFunction | None
    remote: bool = False  # Each call is a round trip to a worker, which must not be in the middle of a step.


def require_goal_keys(space: spaces.Space) -> None:
    """Raises `UsageError` unless `space` has an achieved goal that can take the desired goal's place."""
    keys = space.spaces if isinstance(space, spaces.Dict) else {}
    if missing := [key for key in GOAL_KEYS if key not in keys]:
        found = f"has the keys {', '.join(keys)}" if keys else f"is a {type(space).__name__}"
        raise UsageError(
            f"Hindsight needs a Dict observation with {' and '.join(missing)}, but this one {found}. "
            "Say where the env keeps its goals with env.goal, add those keys to it, or use buffer=replay."
        )
    achieved, desired = (keys[key] for key in GOAL_KEYS)
    if achieved.shape != desired.shape:
        raise UsageError(
            f"Hindsight swaps one goal for the other, but achieved_goal has shape {achieved.shape} and "
            f"desired_goal {desired.shape}. Give them one shape, or use buffer=replay."
        )
    if achieved.dtype and desired.dtype and achieved.dtype.kind == "f" and desired.dtype.kind != "f":
        raise UsageError(
            f"Hindsight swaps one goal for the other, but a desired_goal of {desired.dtype} cannot hold an "
            f"achieved_goal of {achieved.dtype}. Give them one dtype."
        )


def goal_functions(env: gymnasium.Env | VecEnv) -> GoalFunctions:
    """The env's goal functions. If it is in this process they run on a shallow copy, and so cannot disturb it."""
    if isinstance(env, VecEnv):
        env = getattr(env.unwrapped, "envs", [env])[0]
    if isinstance(env, VecEnv):
        # A worker's compute_terminated is left alone: it may move the live goal, or raise and end the worker.
        if env.has_attr("compute_reward"):
            return GoalFunctions(partial(_remote_reward, env), None, remote=True)
    elif env.has_wrapper_attr("task_envs"):
        envs = [env.get_wrapper_attr("task_envs").get(name) for name in task_names(env.observation_space)]
        if all(one.has_wrapper_attr("compute_reward") for one in envs if one):
            ends = all(one.has_wrapper_attr("compute_terminated") for one in envs if one)
            return GoalFunctions(_ByTask(envs, "compute_reward"), _ByTask(envs, "compute_terminated") if ends else None)
    elif reward := _local(env, "compute_reward"):
        return GoalFunctions(reward, _local(env, "compute_terminated"))
    raise UsageError(
        "Hindsight needs the env to have compute_reward(achieved_goal, desired_goal, info). "
        "Add it, or use buffer=replay."
    )


def _remote_reward(envs: VecEnv, *arguments: Any) -> Any:
    try:
        return envs.env_method("compute_reward", *arguments, indices=[0])[0]
    except (EOFError, ConnectionError) as error:
        raise UsageError(
            "compute_reward raised in a worker, which ended it. Make it accept batches of goals, or give the "
            "buffer an env in this process: model.replay_buffer.set_env(gymnasium.make(...))."
        ) from error


def _local(env: gymnasium.Env, name: str) -> GoalFunction | None:
    if not env.has_wrapper_attr(name):
        return None
    function = env.get_wrapper_attr(name)
    native = env.unwrapped.observation_space
    if isinstance(function, types.MethodType):
        native = getattr(function.__self__, "observation_space", native)  # A wrapper may have its own goals.
        function = types.MethodType(function.__func__, _detached(function.__self__))
    goal_space = native.spaces.get(ACHIEVED_GOAL) if isinstance(native, spaces.Dict) else None
    if isinstance(goal_space, spaces.Dict | spaces.Tuple):  # Nested goals are stored flat.
        unflatten = partial(spaces.unflatten, goal_space)
        return lambda achieved, desired, info: function(unflatten(achieved), unflatten(desired), info)
    return function


def _detached(owner: Any) -> Any:
    """A shallow copy of an env, with its own arrays, containers and RNGs, so that its goal can change harmlessly."""
    if not hasattr(owner, "__dict__") or isinstance(owner, type):
        return owner
    twin = object.__new__(type(owner))
    for name, value in vars(owner).items():
        if isinstance(value, gymnasium.Env) and name == "env":
            value = _detached(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            value = copy.deepcopy(value)
        elif isinstance(value, np.ndarray | list | dict | set):
            value = copy.copy(value)
        twin.__dict__[name] = value
    # The twin shares the simulator, so its finaliser, if the class has one, must not close that.
    if hasattr(type(owner), "__del__"):
        twin.__class__ = _without_finaliser(owner.__class__)
    return twin


@cache
def _without_finaliser(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda self: None})


class _ByTask:
    """The goal function `name` of whichever task each step's info names."""

    def __init__(self, envs: list[Any], name: str) -> None:
        self.__name__ = name
        self._function_of: Any = cache(lambda index: _local(envs[index], name))  # Copying an env takes time.

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> Any:
        if isinstance(infos, dict):
            return self._function_of(infos[TASK_INDEX])(achieved, desired, infos)
        indices, results = np.array([info[TASK_INDEX] for info in infos]), np.empty(len(infos))
        for index in set(indices.tolist()):
            rows = (indices == index).nonzero()[0]
            results[rows] = np.ravel(self._function_of(index)(achieved[rows], desired[rows], infos[rows]))
        return results
