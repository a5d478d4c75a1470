"""Truncated quantile critics (Kuznetsov et al., 2020)."""

import sb3_contrib
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from torch import Tensor

from graphher_cli.algorithms.fast.losses import FastTQCLosses
from graphher_cli.algorithms.sac import SoftActorCritic
from graphher_cli.policies.off_policy import TQCPolicy
from graphher_cli.policies.options import NETWORKS


class TQC(SoftActorCritic, sb3_contrib.TQC):  # type: ignore[misc]
    """sb3-contrib's TQC: SAC whose critics each give (batch, quantiles) quantiles of the return."""

    policy_aliases = dict.fromkeys(NETWORKS, TQCPolicy)
    fast_losses = FastTQCLosses

    def next_value(self, values: list[Tensor]) -> Tensor:
        """All the critics' quantiles, sorted, less the highest. Dropping those curbs overestimation."""
        quantiles = torch.cat(values, dim=1).sort().values
        return quantiles[:, : quantiles.shape[1] - self.top_quantiles_to_drop_per_net * len(values)]

    def regression_loss(self, values: list[Tensor], target: Tensor) -> Tensor:
        """The quantile Huber loss of every critic's quantiles against every target quantile."""
        return quantile_huber_loss(torch.stack(values, dim=1), target[:, None], sum_over_quantiles=False)

    def policy_value(self, values: list[Tensor]) -> Tensor:
        """The mean of all the quantiles, with none dropped."""
        return torch.cat(values, dim=1).mean(1, keepdim=True)
