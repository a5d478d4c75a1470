"""The range that Q-values can have, and clamping Q-targets to it."""

import math
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from graphher_cli.buffers import HindsightReplayBuffer

UNBOUNDED = (-math.inf, math.inf)
NO_VALUES_SEEN = (math.inf, -math.inf)


def widened_bounds(bounds: tuple[float, float], rewards: Tensor, discounts: Tensor) -> tuple[float, float]:
    """The range that Q-values can have, given these transitions as well as those behind `bounds`.

    Repeating one transition for ever is worth reward / (1 - discount), which at an episode's end is the
    reward alone. Every value is a weighted mean of such terms, whatever the env's rewards and endings.
    """
    if (discounts >= 1).any():
        return UNBOUNDED
    low, high = (rewards / (1 - discounts)).aminmax()
    return min(bounds[0], low.item()), max(bounds[1], high.item())


class BoundedTargets(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that keeps `value_bounds`."""

    bound_targets = False
    value_bounds = NO_VALUES_SEEN
    _bounds_end_at_goal = False

    def _update_bounds(self, rewards: Tensor, discounts: Tensor) -> None:
        buffer = self.replay_buffer
        ends_at_goal = isinstance(buffer, HindsightReplayBuffer) and bool(buffer.contract.ends_on_success)
        if ends_at_goal != self._bounds_end_at_goal:
            # The first real success has shown that episodes end at the goal. The old bounds allow the value of
            # staying there for ever, which would linger and make the policy avoid the goal.
            self.value_bounds = NO_VALUES_SEEN
            self._bounds_end_at_goal = ends_at_goal
        self.value_bounds = widened_bounds(self.value_bounds, rewards, discounts)

    def _bounded(self, targets: Tensor) -> Tensor:
        return targets.clamp(*self.value_bounds) if self.bound_targets else targets

    def bounded_target(self, target: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """With `bound_targets`, clamps Q-targets to `value_bounds`. Its metric is the share that this changes."""
        bounded = self._bounded(target)
        metrics = {"targets_at_clamp_share": lambda: (bounded != target).float().mean()}
        return bounded, metrics if self.bound_targets else {}
