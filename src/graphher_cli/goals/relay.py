"""The helper task of relay hindsight replay (Luo et al., arXiv 2208.00843)."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import ACHIEVED_GOAL, OBSERVATION

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Relay:
    """The helper task: bring the effector to the object, whose position is the achieved goal.

    The same networks learn it, and it guides exploration. In its rows the effector is the achieved goal and `helper`
    is 1. The policy's input pipeline needs the pieces `relative_goal` and `relay_slots`.

    :param effector: the columns of `key` that hold the effector's position, one for each value of the goal.
    :param key: the observation's key that holds those columns.
    :param share: the share of each batch that becomes the helper task.
    :param radius: the helper task's tolerance, in the goal's units.
    :param guide_share: the share of exploring actions that follow the helper task while the effector is far away.
    :param guide_distance: the distance from the object beyond which the effector is far away.
    :param grip_action: the action that works the fingers, if the effector can pick the object up.
    :param grip_closes: the value of that action that closes them.
    :param grip_share: the share of exploring actions that close the fingers at the object and open them elsewhere.
    :param grip_half_life: the env steps in which that share halves, or `None` to keep it. While the fingers are worked
        for it, the policy never meets the results of its own mistakes with them.
    :param release: the effector is to leave an object that it has placed, so exploration is not guided there.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    effector: list[int]
    key: str = OBSERVATION
    share: Share = 0.25
    radius: PositiveFloat = 0.03
    guide_share: Share = 0.5
    guide_distance: PositiveFloat = 0.05
    grip_action: NonNegativeInt | None = None
    grip_closes: Literal[-1, 1] = -1
    grip_share: Share = 0.8
    grip_half_life: PositiveInt | None = 3000
    release: bool = False

    def require_fit(self, space: spaces.Dict, actions: spaces.Space) -> None:
        """Raises `UsageError` unless the effector's position has the shape of the goal, and the grip is an action."""
        holder, goal = space.spaces.get(self.key), space[ACHIEVED_GOAL]
        size = holder.shape[0] if holder is not None and holder.shape and len(holder.shape) == 1 else 0
        if goal.shape != (len(self.effector),) or not all(0 <= index < size for index in self.effector):
            raise UsageError(
                f"relay.effector must list one index into the vector '{self.key}' for each value of the "
                f"goal, whose shape is {goal.shape}."
            )
        if self.grip_action is not None and self.grip_action >= (count := spaces.flatdim(actions)):
            raise UsageError(f"relay.grip_action is {self.grip_action}. Use 0 to {count - 1}.")

    def achieved(self, rows: Any) -> Any:
        """The effector's position."""
        return rows[self.key][:, self.effector]

    def desired(self, rows: Any) -> Any:
        """The object's position."""
        return rows[ACHIEVED_GOAL]

    def is_met(self, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """Whether the effector is within `radius` of its goal."""
        return np.linalg.norm(achieved - goals, axis=1) <= self.radius
