"""A policy as a function for a control loop, with all that a run puts between it and the env."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from graphher_cli.config.environment import goal_mapping
from graphher_cli.config.settings import EnvSettings
from graphher_cli.envs.masks import MASKS, flat_mask
from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import MASK


class Controller:
    """Gives the action for each observation of one env, as `env.id`, `env.kwargs` and `env.wrappers` make it.

    Call it at every step, also while it holds an action, and call `reset` before each episode.
    """

    def __init__(self, predict: Callable[..., tuple[Any, Any]], env: EnvSettings) -> None:
        self._predict, self._env = predict, env
        self._goals = goal_mapping(env.goal) if env.goal else None
        self.reset()

    def reset(self) -> None:
        """Forgets the last episode: its goal, its history and the action that is being held."""
        self._state: Any = None
        if self._goals:
            self._goals.reset()

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The deterministic action. `info` is needed only if the env gives its goal or its action mask there."""
        info, mask = info or {}, None
        if self._goals:
            observation = self._goals(observation, info)
        if self._env.drop_keys:
            observation = {key: value for key, value in observation.items() if key not in self._env.drop_keys}
        if self._env.mask_actions and MASK not in _keys(observation):
            if (given := info.get(MASK, info.get(MASKS))) is None:
                raise UsageError(f"This policy needs the env's action mask: act(observation, {{'{MASK}': mask}}).")
            mask = flat_mask(given)
        action, self._state = self._predict(observation, self._state, deterministic=True, action_masks=mask)
        return action


def _keys(observation: Any) -> Container[str]:
    """The keys of a dict or of a record."""
    if isinstance(observation, np.ndarray | np.void):
        return observation.dtype.names or ()
    return observation if isinstance(observation, Mapping) else ()
