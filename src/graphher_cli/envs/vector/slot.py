"""One env's part in a vector env. Workers import this, so it must not import torch or SB3."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.records import RecordSpace, record_dtype
from graphher_cli.spaces.values import LEAF_TYPES, cast, read_nested, write_nested

Info = dict[str, Any]
# The reward, whether the episode ended, the step's info, and the info of the reset that followed, if any.
StepResult = tuple[float, bool, Info, Info | None]

_IMMUTABLE = (bool, int, float, str, type(None), np.number, np.bool_)


def snapshot(value: Any) -> Any:
    """Makes a deep copy, with shortcuts for the usual types. An object that cannot be copied is kept as it is."""
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    try:
        return deepcopy(value)
    except Exception:  # a lock or a simulator's handle has no copy, and each library says so in its own way
        return value


class ObservationRows:
    """The latest observation of each env, a record per row, in private or shared memory."""

    def __init__(self, space: spaces.Space, count: int, memory: Any = None) -> None:
        self.space = space
        dtype = record_dtype(space)
        if memory is None:
            memory = bytearray(count * dtype.itemsize)
        self.rows = np.ndarray((count, *dtype.shape), dtype.base, memory)
        # A one-level Dict is the common case, and is quickest through a ready view of each field.
        self._columns: dict[str, np.ndarray] | None = None
        if isinstance(space, spaces.Dict) and all(isinstance(leaf, LEAF_TYPES) for leaf in space.values()):
            self._columns = {key: self.rows[key] for key in space.spaces}

    def write(self, index: int, observation: Any) -> None:
        """Stores the observation of env `index`."""
        if self._columns is not None:
            for key, column in self._columns.items():
                column[index] = cast(observation[key], column.dtype, key)
        elif isinstance(self.space, RecordSpace):
            self.space.store(self.rows, index, observation)
        elif isinstance(self.space, LEAF_TYPES):
            self.rows[index] = cast(observation, self.rows.dtype, "the observation")
        else:
            write_nested(self.space, self.rows[index, ...], observation, batch_axes=0)

    def read(self) -> Any:
        """Returns a copy of all rows, in the form that SB3 expects for the space."""
        if self._columns is not None:
            return {key: column.copy() for key, column in self._columns.items()}
        if isinstance(self.space, RecordSpace):
            return np.ndarray(self.rows.shape, self.rows.dtype, bytearray(self.rows.tobytes()))
        return read_nested(self.space, self.rows, batch_axes=1)


def build_env(env_fn: Callable[[], gym.Env]) -> gym.Env:
    """Calls an env function, and checks that it returned an env."""
    env = env_fn()
    if not isinstance(env, gym.Env):
        raise UsageError(f"An env function returned a {type(env).__name__}. It must return a gymnasium.Env.")
    return env


class EnvSlot:
    """Steps one env as SB3 expects, and writes its observations into its row."""

    def __init__(self, env: gym.Env, rows: ObservationRows, index: int) -> None:
        self.env = env
        self.rows = rows
        self.index = index

    def step(self, action: Any) -> StepResult:
        """Takes one step, and resets the env if its episode ended."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        if not (terminated or truncated):
            self.rows.write(self.index, observation)
            return value, False, info, None
        # Copied before the reset, which may reuse the env's arrays.
        info = snapshot({**info, "terminal_observation": observation})
        observation, reset_info = self.env.reset()
        self.rows.write(self.index, observation)
        return value, True, info, reset_info

    def reset(self, seed: int | None, options: Info | None) -> Info:
        """Resets the env, and returns the info."""
        extra = {"options": options} if options else {}  # some envs' `reset` takes no options
        observation, info = self.env.reset(seed=seed, **extra)
        self.rows.write(self.index, observation)
        return info

    def env_method(self, name: str, args: tuple[Any, ...], kwargs: Info) -> Any:
        """Calls a method through the wrappers."""
        return self.env.get_wrapper_attr(name)(*args, **kwargs)

    def is_wrapped(self, wrapper_class: type) -> bool:
        """Whether any of the env's wrappers is of this class."""
        env = self.env
        while isinstance(env, gym.Wrapper):
            if isinstance(env, wrapper_class):
                return True
            env = env.env
        return False
