"""Soft actor-critic (Haarnoja et al., 2018), and the part of it that TQC shares."""

import math
from abc import abstractmethod
from typing import Any

import stable_baselines3 as sb3
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import mse_loss

from graphher_cli.algorithms.fast.losses import FastSACLosses
from graphher_cli.algorithms.fast.optimising import FusedOptimizer, PolyakUpdater
from graphher_cli.algorithms.minibatch import Loss, Minibatch, Update
from graphher_cli.algorithms.off_policy import TunedOffPolicy
from graphher_cli.policies.off_policy import SACPolicy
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
        if self.ent_coef_optimizer is not None:
            self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], lr=self.lr_schedule(1), fused=True)

    @abstractmethod
    def next_value(self, values: list[Tensor]) -> Tensor:
        """Combines the target critics' outputs into (batch, 1) values or (batch, quantiles) quantiles."""

    @abstractmethod
    def regression_loss(self, values: list[Tensor], target: Tensor) -> Tensor:
        """How far the critics' outputs are from the target."""

    @abstractmethod
    def policy_value(self, values: list[Tensor]) -> Tensor:
        """Combines the critics' outputs into the (batch, 1) values that the actor maximises."""

    def sample_actions(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """Reparameterised samples of the policy, and their (batch, 1) log-probabilities."""
        actions, log_prob = self.actor.action_log_prob(inputs)
        return actions, log_prob.reshape(-1, 1)

    def q_target(self, batch: Minibatch, next_values: list[Tensor], log_prob: Tensor, ent_coef: float) -> Tensor:
        """r + γ (Q'(s', a') - α log π(a'|s')), where α is `ent_coef`."""
        return batch.td_target(self.next_value(next_values).sub(log_prob, alpha=ent_coef))

    def critic_loss(self, batch: Minibatch, ent_coef: float) -> Loss:
        """The regression of the critics on the soft Q-target."""
        with torch.no_grad():
            next_actions, next_log_prob = self.sample_actions(batch.next_inputs)
            next_values = _per_critic(self.critic_target(batch.next_inputs, next_actions))
            target = self.q_target(batch, next_values, next_log_prob, ent_coef)
        loss = self.regression_loss(_per_critic(self.critic(batch.inputs, batch.actions)), target)
        return loss, {"critic_loss": loss}

    def actor_loss(self, batch: Minibatch, actions: Tensor, log_prob: Tensor, ent_coef: float) -> Loss:
        """α log π(a|s) - Q(s, a), plus the cloning loss. `actions` and `log_prob` are from `sample_actions`."""

        def value_of(inputs: Any, chosen: Tensor) -> Tensor:
            return self.policy_value(_per_critic(self.critic(inputs, chosen)))

        values = value_of(batch.inputs, actions)
        loss = (ent_coef * log_prob - values).mean()
        if self.cloning is None or batch.to_clone is None:
            return loss, {"actor_loss": loss}
        # Cloning the samples would shrink their spread, and α would grow without end to restore it.
        modes = self.actor(batch.inputs, deterministic=True)
        cloning, metrics = self.cloning.loss(batch, modes, values, value_of)
        return loss + cloning, {"actor_loss": loss} | metrics

    def ent_coef_loss(self, log_prob: Tensor) -> Loss:
        """Raises α while the policy's entropy is below `target_entropy`, and lowers it while it is above."""
        return -self.log_ent_coef.sum() * (log_prob.detach().mean() + self.target_entropy), {}

    def prepare_update(self) -> Update:
        """Each update trains α (unless it is fixed), the critics and the actor, in SB3's order."""
        tuned = [] if self.ent_coef_optimizer is None else [self.ent_coef_optimizer]
        self._set_learning_rates(self.actor.optimizer, self.critic.optimizer, *tuned)
        losses = self._choose_losses()
        actor_optimizer, critic_optimizer = FusedOptimizer(self.actor.optimizer), FusedOptimizer(self.critic.optimizer)
        ent_coef_optimizer = FusedOptimizer(self.ent_coef_optimizer) if tuned else None
        targets = PolyakUpdater((self.critic, self.critic_target))

        @torch.enable_grad()
        def update(batch: Minibatch, log: bool) -> None:
            if self.use_sde:  # gSDE learns its spread through freshly drawn noise.
                noise = self.actor.action_dist
                rollout_noise = noise.exploration_mat, noise.exploration_matrices
                self.actor.reset_noise()
            actions, log_prob = losses.sample_actions(batch.inputs)
            ent_coef = math.exp(self.log_ent_coef.item()) if tuned else self.ent_coef_tensor.item()
            if log:
                self.logger.record("train/ent_coef", ent_coef)
                self._record_actions_at_bound(actions)
            if ent_coef_optimizer is not None:
                self.minimise(ent_coef_optimizer, losses.ent_coef_loss(log_prob), log)
            self.minimise(critic_optimizer, losses.critic_loss(batch, ent_coef), log)
            self.minimise(actor_optimizer, losses.actor_loss(batch, actions, log_prob, ent_coef), log)
            if (self._n_updates - 1) % self.target_update_interval == 0:
                targets.step(self.tau)
            if self.use_sde:  # With `overlap`, a rollout is under way and must keep its own noise.
                noise.exploration_mat, noise.exploration_matrices = rollout_noise

        return update


def _per_critic(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    """A tensor for each critic. sb3-contrib's quantile critic stacks them as (batch, critics, quantiles)."""
    return list(outputs.unbind(1) if isinstance(outputs, Tensor) else outputs)


class SAC(SoftActorCritic, sb3.SAC):  # type: ignore[misc]
    """SB3's SAC: it learns the same parameters from the same batches, faster."""

    policy_aliases = dict.fromkeys(NETWORKS, SACPolicy)
    fast_losses = FastSACLosses

    def next_value(self, values: list[Tensor]) -> Tensor:
        """The lowest of the critics' values (clipped double Q-learning)."""
        return torch.stack(values).amin(0)

    def regression_loss(self, values: list[Tensor], target: Tensor) -> Any:
        """Half the sum over the critics of the mean squared error."""
        return 0.5 * sum(mse_loss(value, target) for value in values)

    def policy_value(self, values: list[Tensor]) -> Tensor:
        """The lowest of the critics' values. In a tie, the gradient goes to one critic only, as in SB3."""
        return torch.stack(values).min(0).values
