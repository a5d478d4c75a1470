"""Critics that learn by classification: HL-Gauss (Farebrother et al., arXiv 2403.03950)."""

from typing import NamedTuple

import torch
from torch import Tensor

BINS = 51
MARGIN = 0.04  # of the range, at each end, so that the bell curve of a value at that end is not cut off
SPREAD = 0.75  # the bell curve's standard deviation, in bins


class ValueBins(NamedTuple):
    """Evenly spaced values that cover `low` to `high`. A critic gives a logit for each."""

    low: float
    high: float

    def _centres(self, like: Tensor) -> Tensor:
        margin = MARGIN * (self.high - self.low)
        return torch.linspace(self.low - margin, self.high + margin, BINS, device=like.device)

    def mean(self, logits: Tensor) -> Tensor:
        """The (batch, 1) values that (batch, bins) logits stand for."""
        return (logits.softmax(1) * self._centres(logits)).sum(1, keepdim=True)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean loss against a bell curve around each of the (batch, 1) targets, which are kept in the range."""
        deviation = SPREAD * (1 + 2 * MARGIN) * (self.high - self.low) / (BINS - 1)
        distances = (targets.clamp(self.low, self.high) - self._centres(logits)) / deviation
        return -((distances.square() / -2).softmax(1) * logits.log_softmax(1)).sum(1).mean()
