"""One env that holds several tasks, and plays one of them in each episode."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.outcomes import SUCCESS_KEYS, find_success_key
from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import OBSERVATION, TASK, TASK_INDEX
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.tasks import TaskIndex
from graphher_cli.spaces.values import members


class TaskSet(gymnasium.Wrapper):
    """Stands for one of `envs` at a time, and adds its index among `names` to each observation and info.

    `reset(options={"task": name})` chooses the task, and otherwise the seed does. To save memory, a set may hold only
    some of the tasks that it names.
    """

    def __init__(self, envs: Mapping[str, gymnasium.Env], names: Sequence[str]) -> None:
        (first_name, first), *others = envs.items()
        super().__init__(first)
        self.task_envs, self._names, self._index = dict(envs), list(names), names.index(first_name)
        leaves = _leaves(first.observation_space)
        if TASK in leaves:
            raise UsageError(f"env.tasks adds the key '{TASK}', which the env has already. Rename or drop that key.")
        for name, env in others:
            try:
                leaves = _joined(leaves, _leaves(env.observation_space))
                if env.action_space != first.action_space:
                    raise ValueError(f"its actions are {env.action_space} and not {first.action_space}")
            except ValueError as difference:
                raise UsageError(
                    f"Task '{name}' cannot share a policy with '{first_name}': {difference}. "
                    "Make their spaces agree, or train them apart."
                ) from None
        self.observation_space = spaces.Dict(leaves | {TASK: TaskIndex(names, type(first.observation_space).__name__)})
        for limit in ("max_nodes", "max_edges"):  # Padding must hold every task's graphs.
            stated = [env.get_wrapper_attr(limit) if env.has_wrapper_attr(limit) else 0 for env in envs.values()]
            setattr(self, limit, max(stated) if all(stated) else None)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The first task's, with the longest time limit, and a reward threshold only if the tasks agree on it."""
        first, *_ = specs = [env.spec for env in self.task_envs.values()]
        if first is None or None in specs:
            return None
        limits: list[Any] = [spec and spec.max_episode_steps for spec in specs]
        agree = all(spec and spec.reward_threshold == first.reward_threshold for spec in specs)
        limit, threshold = None if None in limits else max(limits), first.reward_threshold if agree else None
        return dataclasses.replace(first, max_episode_steps=limit, reward_threshold=threshold)

    def only(self, name: str) -> "TaskSet":
        """A set that shares one task's env with this one, and so should not be closed."""
        return TaskSet({name: self.task_envs[name]}, self._names)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode. Any other options go to the task's env."""
        options, held = dict(options or {}), list(self.task_envs)
        name = options.pop(TASK, self._names[self._index] if seed is None else held[seed % len(held)])
        self.env, self._index = self.task_envs[name], self._names.index(name)
        extra: Any = {"options": options} if options else {}  # Some envs' reset takes no options.
        observation, info = self.env.reset(seed=seed, **extra)
        return self._with_task(observation), info

    def step(self, action: Any) -> Any:
        """Steps the task. Whichever usual key its success flag has, the info also holds it as `is_success`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        flag = {SUCCESS_KEYS[0]: info[key]} if (key := find_success_key(info)) else {}
        return self._with_task(observation), reward, terminated, truncated, {**info, **flag, TASK_INDEX: self._index}

    def _with_task(self, observation: Any) -> dict[str, Any]:
        space: Any = self.env.observation_space
        if isinstance(space, RecordSpace):
            observation, space = space.to_dict(observation), space.nested
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return {OBSERVATION: observation, TASK: self._index}
        return {str(key): observation[key] for key, _ in members(space)} | {TASK: self._index}

    def close(self) -> None:
        """Closes every task's env."""
        for env in self.task_envs.values():
            env.close()


def _leaves(space: spaces.Space) -> dict[str, spaces.Space]:
    """The parts of a space, under the keys that the codec would give them."""
    space = space.nested if isinstance(space, RecordSpace) else space
    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    return {str(key): child for key, child in members(space)} if is_nested else {OBSERVATION: space}


def _joined(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, spaces.Space]:
    """Leaves that hold the values of both. Raises `ValueError` if they differ in more than a Box's bounds."""
    if ours.keys() != theirs.keys():
        raise ValueError(f"its observation has the keys {sorted(theirs)} and not {sorted(ours)}")
    joined = dict(ours)
    for key, leaf in ours.items():
        other = theirs[key]
        if type(leaf) is type(other) is spaces.Box and leaf.shape == other.shape:
            dtype = np.promote_types(leaf.dtype, other.dtype).type
            joined[key] = spaces.Box(np.minimum(leaf.low, other.low), np.maximum(leaf.high, other.high), dtype=dtype)
        elif type(leaf) is type(other) is spaces.Dict:
            joined[key] = spaces.Dict(_joined(leaf.spaces, other.spaces))
        elif leaf != other:
            found, wanted = (f"of shape {one.shape}" if type(one) is spaces.Box else one for one in (other, leaf))
            raise ValueError(f"its '{key}' is {found} and not {wanted}")
    return joined
