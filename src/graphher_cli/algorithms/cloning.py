"""The loss that draws an actor toward demonstrated actions, and which of those it heeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphher_cli.algorithms.minibatch import Loss, Minibatch

Critic = Callable[[Any, Tensor], Tensor]  # From inputs and actions to the (batch, 1) values that the actor maximises.

RECENT_EPISODES = 20  # This many of the run's own are compared with the demonstrations.
FEWEST_EPISODES = 3
STANDARD_ERRORS = 2.0  # A smaller lead in mean return is put down to luck.


class Cloning(NamedTuple):
    """Behaviour cloning on the demonstrated rows of a minibatch.

    :param weight: relative to the mean size of the critic's values, as in TD3+BC (Fujimoto and Gu, 2021), so that it
        does not depend on the scale of the rewards.
    :param half_life: the env steps in which the weight halves, so that the policy can outgrow its demonstrator.
    :param return_filter: clone only episodes that beat the run's own, and only while the demonstrations are ahead.
    :param q_filter: clone only where the critic prefers the demonstrated action to the actor's (Nair et al., 2018).
    """

    weight: float
    half_life: int | None = None
    return_filter: bool = False
    q_filter: bool = False

    def fading(self, steps: int) -> float:
        """The share of `weight` that is left after this many env steps."""
        return 0.5 ** (steps / self.half_life) if self.half_life else 1.0

    def return_to_beat(self, demonstrated: np.ndarray, own: Sequence[float]) -> float:
        """The return above which an episode is cloned, given those of all demonstrations and of recent own episodes.

        Real returns decide this, because a young critic always prefers the actor that was trained to please it.
        """
        if not self.return_filter:
            return -math.inf
        if len(own) < FEWEST_EPISODES:  # With sparse rewards, the failures all have the lowest return.
            return float(demonstrated.min()) if np.ptp(demonstrated) else -math.inf
        # Only the better half is compared, so that bad demonstrations do not hide the good ones.
        better = np.sort(demonstrated)[len(demonstrated) // 2 :]
        error = math.sqrt(better.var() / len(better) + np.var(own, ddof=1) / len(own))
        return float(np.mean(own)) if better.mean() - np.mean(own) > STANDARD_ERRORS * error else math.inf

    def loss(self, batch: Minibatch, actions: Tensor, values: Tensor, critic: Critic, per_node: bool = False) -> Loss:
        """The weighted mean squared error of the actor's `actions`. `values` are the `critic`'s for the actor."""
        assert batch.to_clone is not None
        cloned, n_demo = batch.to_clone, len(batch.to_clone)
        with torch.no_grad():
            # A critic that has seen nothing but demonstrations has no grounds for a preference.
            if self.q_filter and n_demo < len(values):
                cloned = cloned * (critic(batch.inputs, batch.actions) > values)[-n_demo:]
            weights = cloned * (self.weight * values.abs().mean())
        loss, metrics = cloning_loss(batch, actions, weights, n_demo, per_node)
        return loss, metrics | {"cloned_share": lambda: cloned.count_nonzero() / n_demo}


def cloning_loss(batch: Minibatch, actions: Tensor, weights: Tensor, count: int, per_node: bool) -> Loss:
    """The mean squared error of `actions` on the batch's last `count` rows, each of which has one of the `weights`."""
    rows = count
    errors = (actions - batch.actions).square().mean(1, keepdim=True)
    if per_node:  # Each graph's error is the sum of its nodes'.
        _, graph_of_node, n_nodes = batch.inputs.structure
        errors = torch.zeros_like(batch.rewards).index_add(0, graph_of_node, errors)
        rows = n_nodes[-count:].sum().clamp(1)
    return (weights * errors[-count:]).sum() / rows, {"cloning_error": lambda: errors[-count:].sum() / rows}
