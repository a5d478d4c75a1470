"""Soft actor-critic (Haarnoja et al., 2018), and truncated quantile critics (Kuznetsov et al., 2020)."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import sb3_contrib
import stable_baselines3 as sb3
import torch
from pydantic import PositiveFloat
from sb3_contrib.common.utils import quantile_huber_loss
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.overrides import wrap_torch_function

from graphher_cli.algorithms.fast.optimising import FusedOptimizer, PolyakUpdater
from graphher_cli.algorithms.minibatch import Loss, Minibatch, Update
from graphher_cli.algorithms.off_policy import TunedOffPolicy
from graphher_cli.algorithms.updates import with_share_at_bound
from graphher_cli.policies.off_policy import SACPolicy, TQCPolicy
from graphher_cli.policies.options import NETWORKS
from graphher_cli.spaces.graphs import row_shape


class SoftActorCritic(TunedOffPolicy):
    """The losses and the update of SAC and TQC, which differ only in how they combine their critics.

    There is no `bound_targets`, because the entropy bonus has no bound.

    :param actor_learning_rate: the actor's own rate; `learning_rate` is then the critics'.
    """

    actor: Any
    critic: Any
    critic_target: Any
    target_entropy: Any
    target_update_interval: int
    log_ent_coef: Any
    ent_coef_tensor: Tensor
    ent_coef_optimizer: Any

    def __init__(self, *args: Any, actor_learning_rate: PositiveFloat | None = None, **kwargs: Any) -> None:
        self.actor_learning_rate = actor_learning_rate
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        if self.target_entropy == "auto":  # SB3's choice would count the actions of padded nodes.
            self.target_entropy = -float(math.prod(row_shape(self.action_space)))
        super()._setup_model()

    @abstractmethod
    def next_value(self, values: Any) -> Tensor:
        """Combines the target critics' outputs into (batch, 1) values or (batch, quantiles) quantiles."""

    @abstractmethod
    def regression_loss(self, values: Any, target: Tensor) -> Tensor:
        """How far the critics' outputs are from the target."""

    @abstractmethod
    def policy_value(self, values: Any) -> Tensor:
        """Combines the critics' outputs into the (batch, 1) values that the actor maximises."""

    def sample_actions(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """Reparameterised samples of the policy, and their (batch, 1) log-probabilities."""
        actions, log_prob = self.actor.action_log_prob(inputs)
        return actions, log_prob.reshape(-1, 1)

    def q_target(self, batch: Minibatch, next_values: Any, log_prob: Tensor, ent_coef: Tensor) -> Tensor:
        """r + γ (Q'(s', a') - α log π(a'|s')), where α is `ent_coef`."""
        return batch.td_target(self.next_value(next_values) - ent_coef * log_prob)

    def critic_loss(self, batch: Minibatch, ent_coef: Tensor) -> Loss:
        """The regression of the critics on the soft Q-target."""
        with torch.no_grad():
            next_actions, next_log_prob = self.sample_actions(batch.next_inputs)
            next_values = self.critic_target(batch.next_inputs, next_actions)
            target = self.q_target(batch, next_values, next_log_prob, ent_coef)
        loss = self.regression_loss(self.critic(batch.inputs, batch.actions), target)
        return loss, {"critic_loss": loss}

    def actor_loss(self, batch: Minibatch, actions: Tensor, log_prob: Tensor, ent_coef: Tensor) -> Loss:
        """α log π(a|s) - Q(s, a), plus the cloning loss. `actions` and `log_prob` are from `sample_actions`."""
        loss = (ent_coef * log_prob - self.policy_value(self.critic(batch.inputs, actions))).mean()
        if self.cloning is None or batch.to_clone is None:
            return loss, {"actor_loss": loss}

        def value_of(inputs: Any) -> Tensor:
            return self.policy_value(self.critic(inputs, self.actor(inputs, deterministic=True)))

        # Cloning the samples would shrink their spread, and α would grow without end to restore it.
        modes = self.actor(batch.inputs, deterministic=True)
        with torch.no_grad():
            values = self.policy_value(self.critic(batch.inputs, modes))
        cloning, metrics = self.cloning.loss(batch, modes, values, value_of, self.actions_per_node)
        return loss + cloning, {"actor_loss": loss} | metrics

    def ent_coef_loss(self, log_prob: Tensor) -> Loss:
        """Raises α while the policy's entropy is below `target_entropy`, and lowers it while it is above."""
        return self.log_ent_coef[0] * (-self.target_entropy - log_prob.detach().mean()), {}

    def _losses(self, batch: Minibatch) -> Iterator[Loss]:
        actions, log_prob = self.sample_actions(batch.inputs)
        if self.log_ent_coef is None:
            ent_coef = self.ent_coef_tensor
        else:
            ent_coef = self.log_ent_coef.detach()[0].exp()
            yield self.ent_coef_loss(log_prob)
        loss, metrics = self.critic_loss(batch, ent_coef)
        yield loss, metrics | {"ent_coef": ent_coef}
        yield with_share_at_bound(self.actor_loss(batch, actions, log_prob, ent_coef), actions)

    def prepare_update(self) -> Update:
        """Each update trains α (unless it is fixed), the critics and the actor, in SB3's order."""
        tuned = [] if self.ent_coef_optimizer is None else [self.ent_coef_optimizer]
        self._set_learning_rates(self.actor.optimizer, self.critic.optimizer, *tuned)
        losses_of = self._choose_losses()
        optimizers = [
            self._reused(FusedOptimizer, own) for own in (*tuned, self.critic.optimizer, self.actor.optimizer)
        ]
        targets = self._reused(PolyakUpdater, (self.critic, self.critic_target))

        @torch.enable_grad()
        def update(batch: Minibatch, log: bool) -> None:
            if self.use_sde:  # gSDE learns its spread through freshly drawn noise.
                noise = self.actor.action_dist
                rollout_noise = noise.exploration_mat, noise.exploration_matrices
                self.actor.reset_noise()
            for optimizer, loss in zip(optimizers, losses_of(batch), strict=True):
                self.minimise(optimizer, loss, log)
            if (self._n_updates - 1) % self.target_update_interval == 0:
                targets.step(self.tau)
            if self.use_sde:  # With `overlap`, a rollout is under way and must keep its own noise.
                noise.exploration_mat, noise.exploration_matrices = rollout_noise

        return update


class SAC(SoftActorCritic, sb3.SAC):  # type: ignore[misc]
    """SB3's SAC: it learns the same parameters from the same batches, faster."""

    policy_aliases = dict.fromkeys(NETWORKS, SACPolicy)

    def next_value(self, values: Any) -> Tensor:
        """The lowest of the critics' values (clipped double Q-learning)."""
        return reduce(torch.minimum, values)

    def regression_loss(self, values: Any, target: Tensor) -> Any:
        """Half the sum over the critics of the mean squared error."""
        return 0.5 * reduce(add, (mse_loss(value, target) for value in values))

    def policy_value(self, values: Any) -> Tensor:
        """The lowest of the critics' values."""
        return reduce(torch.minimum, values)


class TQC(SoftActorCritic, sb3_contrib.TQC):  # type: ignore[misc]
    """sb3-contrib's TQC: SAC whose critics each give (batch, quantiles) quantiles of the return."""

    policy_aliases = dict.fromkeys(NETWORKS, TQCPolicy)

    def next_value(self, values: Any) -> Tensor:
        """All the critics' quantiles, sorted, less the highest. Dropping those curbs overestimation."""
        quantiles = _stacked(values)
        _, critics, count = quantiles.shape
        return quantiles.flatten(1).sort().values[:, : critics * (count - self.top_quantiles_to_drop_per_net)]

    def regression_loss(self, values: Any, target: Tensor) -> Tensor:
        """The quantile Huber loss of every critic's quantiles against every target quantile."""
        return quantile_loss(_stacked(values), target)

    def policy_value(self, values: Any) -> Tensor:
        """The mean of all the quantiles, with none dropped."""
        return _stacked(values).mean((1, 2)).reshape(-1, 1)


def _stacked(values: Any) -> Tensor:
    """(batch, critics, quantiles), as sb3-contrib's critics give them. Graph critics give a tuple."""
    return torch.stack(values, dim=1) if isinstance(values, tuple) else values


@wrap_torch_function(lambda quantiles, targets: (quantiles, targets))  # This lets the fast path take it whole.
def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The mean quantile Huber loss of (batch, critics, quantiles) against all the (batch, targets)."""
    return quantile_huber_loss(quantiles, targets[:, None], sum_over_quantiles=False)
