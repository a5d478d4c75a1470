"""Finds an env's action mask, and brings it into the observation, where buffers and policies read it.

Workers import this, so it must not import torch.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import MASK, OBSERVATION
from graphher_cli.spaces.records import RecordSpace

MASKS = "action_masks"  # sb3-contrib's name, where Gymnasium's is `MASK`
CHOICES = (spaces.Discrete, spaces.MultiDiscrete)
OPT_OUT = "set env.mask_actions=false to ignore the mask"


def _nested(space: spaces.Space) -> spaces.Space:
    return space.nested if isinstance(space, RecordSpace) else space


def _observed(env: gymnasium.Env) -> spaces.Space | None:
    space = _nested(env.observation_space)
    return space.spaces.get(MASK) if isinstance(space, spaces.Dict) else None


def _offered(env: gymnasium.Env, info: Mapping[str, Any]) -> Any:
    """The mask that a method, an attribute or the info gives for the env's present state, or else None."""
    if (mask := _attribute(env, MASKS)) is not None:
        return mask
    if (mask := info.get(MASK, info.get(MASKS))) is not None:
        return mask
    # Beside continuous actions, this name is as likely to mean the joints that are in use.
    return _attribute(env, MASK) if isinstance(env.action_space, CHOICES) else None


def _attribute(env: gymnasium.Env, name: str) -> Any:
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if not callable(value):
        return value
    return None if _needs_arguments(value) else value()  # Taxi's `action_mask(state)` is only the env's own helper.


def _needs_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    return False


def _require_choices(env: gymnasium.Env) -> None:
    if not isinstance(env.action_space, CHOICES):
        raise UsageError(
            f"An action mask can limit only Discrete or MultiDiscrete actions, not {env.action_space}. "
            f"Change the action space, or {OPT_OUT}."
        )


def detect_mask(env: gymnasium.Env, info: Mapping[str, Any], configured: bool | None = None) -> bool | None:
    """`env.mask_actions` for an env whose reset has just given `info`: true if it is left open and there is a mask.

    A mask for each node leaves it open, since the env's interface obeys or refuses that one.
    """
    observed = _observed(env)
    is_flat = _offered(env, info) is not None if observed is None else not isinstance(observed, spaces.Sequence)
    if configured or (configured is None and is_flat):
        _require_choices(env)
        return True
    return configured


def refuse_late_mask(env: gymnasium.Env, info_keys: Collection[str]) -> None:
    """Refuses a mask that `detect_mask` did not find at the reset, and that steps have shown since."""
    if _observed(env) is None and (MASK in info_keys or MASKS in info_keys or _offered(env, {}) is not None):
        raise UsageError(f"The env gives an action mask after steps, but none at its reset. Add that, or {OPT_OUT}.")


def with_observed_mask(env: gymnasium.Env) -> gymnasium.Env:
    """The env itself if its observation has a mask, and otherwise wrapped so that it has."""
    _require_choices(env)
    return ObservedMask(env) if _observed(env) is None else env


def flat_mask(mask: Any) -> np.ndarray:
    """A mask as one row of 0 and 1. Gymnasium gives each part of an action its own array."""
    return (np.ravel(np.hstack(mask) if isinstance(mask, tuple | list) and len(mask) else mask) != 0).astype(np.int8)


def add_mask(observation: Any, mask: Any) -> dict[str, Any]:
    """An observation with its mask. One that is no dict goes under `observation`."""
    return {**(observation if isinstance(observation, dict) else {OBSERVATION: observation}), MASK: mask}


class ObservedMask(gymnasium.Wrapper):
    """Adds `action_mask` to the observation, from a method, an attribute or the info.

    The mask of a MultiDiscrete action has the choices of all its parts end to end, as in sb3-contrib.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        space, self._size = _nested(env.observation_space), spaces.flatdim(env.action_space)
        leaves = space.spaces if isinstance(space, spaces.Dict) else space
        self.observation_space = spaces.Dict(add_mask(leaves, spaces.MultiBinary(self._size)))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Starts an episode."""
        observation, info = self.env.reset(**kwargs)
        return self._masked(observation, info, ended=False), info

    def step(self, action: Any) -> Any:
        """Steps the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._masked(observation, info, terminated or truncated), reward, terminated, truncated, info

    def _masked(self, observation: Any, info: dict[str, Any], ended: bool) -> dict[str, Any]:
        mask = _offered(self.env, info)
        if mask is None and not ended:
            raise UsageError(
                f"env.mask_actions needs '{MASK}' in the observation or in every info, or else action_masks as a "
                f"method or an attribute. Give the env one, or {OPT_OUT}."
            )
        if mask is None:  # No action follows an episode's last step.
            mask = np.ones(self._size)
        if isinstance(space := self.env.observation_space, RecordSpace):
            observation = space.to_dict(observation)
        return add_mask(observation, flat_mask(mask))
