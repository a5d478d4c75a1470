"""The loss that draws an actor toward demonstrated actions, and which of those it heeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphher_cli.algorithms.minibatch import Loss, Minibatch

LARGEST_EXPONENT = 1.0  # No row counts for more than e times an average one, since a large advantage is often an error.
TINY = 1e-8
RECENT_EPISODES = 20  # This many of the run's own are compared with the demonstrations.
FEWEST_EPISODES = 3
STANDARD_ERRORS = 2.0  # A smaller lead in mean return is put down to luck.


class Cloning(NamedTuple):
    """Behaviour cloning on the rows of a minibatch that its `to_clone` weights.

    :param weight: relative to the mean size of the critic's values, as in TD3+BC (Fujimoto and Gu, 2021), so that it
        does not depend on the scale of the rewards.
    :param half_life: the env steps in which the weight halves, so that the policy can outgrow its demonstrator.
    :param return_filter: clone only episodes that beat the run's own, and only while the demonstrations are ahead.
    :param q_filter: clone only where the critic prefers the demonstrated step to the actor's (Nair et al., 2018).
    :param temperature: how much more the better steps are cloned.
    :param floor: the share of `weight` that successful episodes keep, whatever has faded or been filtered.
    """

    weight: float
    half_life: int | None = None
    return_filter: bool = False
    q_filter: bool = False
    temperature: float = 0.0
    floor: float = 0.0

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

    def loss(
        self, batch: Minibatch, actions: Tensor, values: Tensor, value_of: Callable[[Any], Tensor], per_node: bool
    ) -> Loss:
        """The weighted mean squared error of the actor's `actions`, whose `values` the critic has given.

        `value_of` gives the same for other inputs. A step's advantage comes from the state that it led to, as in WGCSL
        (Yang et al., 2022). So a pause is seen to waste time long before the critic can tell actions apart.
        """
        assert batch.to_clone is not None
        with torch.no_grad():
            cloned = batch.to_clone
            if self.temperature or self.q_filter:
                advantage = batch.td_target(value_of(batch.next_inputs)) - values
                cloned = cloned * (advantage > 0) if self.q_filter else cloned
                cloned = by_advantage(cloned, advantage, self.temperature)
            weights = cloned * (self.weight * values.abs().mean())
        loss, metrics = cloning_loss(batch, actions, weights, per_node)
        return loss, metrics | {"cloned_share": lambda: (cloned > 0).float().mean()}


def by_advantage(weights: Tensor, advantage: Tensor, temperature: float) -> Tensor:
    """Moves weight from the worse rows to the better ones. Neither the advantages' scale nor their mean matters."""
    shares = weights / (weights.sum() + TINY)
    lead = advantage - (shares * advantage).sum()
    factors = (temperature * lead / ((shares * lead.abs()).sum() + TINY)).clamp(max=LARGEST_EXPONENT).exp()
    return weights * factors / ((shares * factors).sum() + TINY)


def cloning_loss(batch: Minibatch, actions: Tensor, weights: Tensor, per_node: bool) -> Loss:
    """The mean squared error of `actions`, with one of the `weights` for each transition."""
    errors = (actions - batch.actions).square().mean(1, keepdim=True)
    if per_node:
        weights = weights[batch.inputs.structure.graph_of_node]
    loss = (weights * errors).mean()
    return loss, {"cloning_error": lambda: loss / (weights.mean() + TINY)}
