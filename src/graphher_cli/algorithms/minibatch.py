"""What the off-policy losses take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

NEARLY_ONE = 1 - 1e-7  # the largest action whose atanh is taken


class Minibatch(NamedTuple):
    """Transitions as the networks take them, after relabelling and the pipelines."""

    inputs: Any  # (batch, features) for an MLP; a `GraphInput` for a graph network
    actions: Tensor  # (batch, actions), or (nodes, actions) with an action per node; continuous ones are in [-1, 1]
    next_inputs: Any
    rewards: Tensor  # (batch, 1), summed over the n steps
    discounts: Tensor  # (batch, 1): γ to the power of those steps, or 0 where the episode ended
    to_clone: Tensor | None = None  # (batch, 1) weights of the transitions in the cloning loss
    for_actor: "Minibatch | None" = None  # other transitions, if the actor learns under goals of its own

    def td_target(self, next_value: Tensor) -> Tensor:
        """rewards + discounts × next_value."""
        return torch.addcmul(self.rewards, self.discounts, next_value)


# A scalar to minimise, and scalar metrics by name. Each metric is logged as train/NAME, and may be a function that
# computes it only then.
Loss = tuple[Tensor, dict[str, Any]]
# Learns from one minibatch. The second argument says whether this update's metrics should be logged.
Update = Callable[[Minibatch, bool], None]
