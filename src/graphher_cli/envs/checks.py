"""Checks, made before a run starts, that an env's values keep their meaning on the way to a network."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.interface import EnvInterface, is_bounded
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.spaces.codec import ObservationCodec
from graphher_cli.spaces.graphs import Rows, row_shape
from graphher_cli.spaces.keys import GOAL_KEYS

TOLERANCE = 0.01  # the share of a value's range that rounding to float32 may blur
MIN_RANGE = 0.01  # a smaller movement may be noise, so it counts as this much


def require_bounded_actions(space: spaces.Space) -> None:
    """Refuses a Box whose bounds are infinite, or so large that they can only stand for infinity."""
    if isinstance(space, spaces.Box) and not is_bounded(space):
        raise UsageError(
            f"The action space has no finite bounds that a policy could explore ({space}). Give it some, or set "
            "pipeline.action.clip_action='{low:-1,high:1}'."
        )


class ObservationCheck(gymnasium.ObservationWrapper):
    """Watches the env's own observations during a trial, and refuses any that is NaN or infinite."""

    def __init__(self, env: gymnasium.Env, interface: EnvInterface) -> None:
        super().__init__(env)
        self._interface = interface
        self._codec = ObservationCodec(
            interface.env_observation_space, node_mask=interface.codec.node_mask, row_dtype=np.float64
        )
        # For each key, (2, width) extremes: of its values, and of the errors of rounding them to float32.
        self._lowest: dict[str, np.ndarray] = {}
        self._highest: dict[str, np.ndarray] = {}

    def observation(self, observation: Any) -> Any:
        """Takes note of an observation, and passes it on unchanged."""
        for key, values in self._codec.encode(observation).items():
            if not np.isfinite(values).all():
                self._require_finite(observation)
            elif values.size and not np.can_cast(values.dtype, np.float32):
                rows = values.reshape(-1, math.prod(row_shape(self._codec.space[key]))).astype(np.float64)
                both = np.stack([rows, rows - rows.astype(np.float32)], axis=1)
                self._lowest[key] = np.minimum(both.min(0), self._lowest.get(key, np.inf))
                self._highest[key] = np.maximum(both.max(0), self._highest.get(key, -np.inf))
        return observation

    def _require_finite(self, observation: Any) -> None:
        """Judges what leaves the env pipeline, since a piece may clip an infinity or drop its key."""
        for key, values in self._interface.observe([observation], Call()).items():
            if (bad := ~np.isfinite(values)).any():
                raise UsageError(
                    f"The env gave a NaN or infinite observation: '{key}' holds {values[bad][0]}. "
                    "No network can learn from that. Make the env give finite values."
                )

    def require_resolution(self) -> None:
        """Refuses observations and actions that lie so far from 0 that float32 blurs their movement."""
        for key in sorted(self._lowest.keys() - self._interface.recentred_keys):
            value_range, error_range = self._highest[key] - self._lowest[key]
            blurred = error_range > TOLERANCE * np.maximum(value_range, MIN_RANGE)
            if blurred.any():
                origin = np.where(blurred, self._lowest[key][0] + value_range / 2, 0).round()
                raise UsageError(
                    f"The observation's '{key}' moves by {value_range[blurred][0]:.3g} around {origin[blurred][0]:.0f}"
                    f", which the float32 of networks cannot resolve. {self._fix(key, origin)}"
                )
        actions = self._interface.env_action_space
        actions = actions.feature_space if isinstance(actions, spaces.Sequence) else actions
        if isinstance(actions, spaces.Box) and actions.dtype != np.float32 and is_bounded(actions):
            low, high = actions.low.astype(float), actions.high.astype(float)
            step = np.spacing(np.maximum(-low, high).astype(np.float32))
            if np.any((high > low) & (step > TOLERANCE * (high - low))):
                raise UsageError(
                    f"The action space {actions} lies so far from 0 that the float32 of networks cannot resolve it. "
                    "Let the env take actions relative to an origin, as Gymnasium's RescaleAction does."
                )

    def _fix(self, key: str, origin: np.ndarray) -> str:
        if key in GOAL_KEYS or isinstance(self._codec.space[key], Rows):
            return "Subtract an origin from it in the env."
        listed = ",".join(f"{value:.0f}" for value in origin) if len(origin) <= 32 else "..."
        first = "".join(f",before:{name}" for name in self._interface.env_pipeline.names[:1])
        return f"Subtract an origin first: pipeline.env.recentre='{{origin:{{{key}:[{listed}]}}{first}}}'"
