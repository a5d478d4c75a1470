"""Twin delayed DDPG (Fujimoto et al., 2018), and DDPG itself (Lillicrap et al., 2016)."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Annotated, Any

import stable_baselines3 as sb3
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss

from graphher_cli.algorithms.fast.optimising import FusedOptimizer, PolyakUpdater
from graphher_cli.algorithms.minibatch import NEARLY_ONE, Loss, Minibatch, Update
from graphher_cli.algorithms.off_policy import TunedOffPolicy
from graphher_cli.algorithms.updates import with_share_at_bound
from graphher_cli.policies.off_policy import TD3Policy
from graphher_cli.policies.options import NETWORKS
from graphher_cli.policies.value_bins import ValueBins


class TD3(TunedOffPolicy, sb3.TD3):  # type: ignore[misc]
    """SB3's TD3. With the extras below left off, it learns the same parameters from the same batches.

    :param actor_learning_rate: the actor's own rate; `learning_rate` is then the critics'.
    :param bound_targets: clamp Q-targets to the values that the rewards and endings seen so far allow.
    :param action_penalty: the weight of the mean squared action in the actor's loss.
    :param saturation_penalty: the same for the action before its tanh. Unlike `action_penalty`, it still acts on
        an action that is stuck at a bound, where the tanh passes no gradient.
    :param exploration_noise: the standard deviation of Gaussian noise on exploring actions, in [-1, 1] units.
    :param random_action_share: the share of exploring actions that are uniformly random.
    """

    policy_aliases = dict.fromkeys(NETWORKS, TD3Policy)

    def __init__(
        self,
        *args: Any,
        actor_learning_rate: PositiveFloat | None = None,
        bound_targets: bool = False,
        action_penalty: NonNegativeFloat = 0.0,
        saturation_penalty: NonNegativeFloat = 0.0,
        exploration_noise: NonNegativeFloat = 0.0,
        random_action_share: Annotated[float, Field(ge=0, le=1)] = 0.0,
        **kwargs: Any,
    ) -> None:
        self.actor_learning_rate = actor_learning_rate
        self.bound_targets = bound_targets
        self.action_penalty, self.saturation_penalty = action_penalty, saturation_penalty
        self.exploration_noise, self.random_action_share = exploration_noise, random_action_share
        super().__init__(*args, **kwargs)

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.bins: ValueBins | None = self.policy.bins

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "bins"]

    def q_values(self, outputs: Tensor) -> Tensor:
        """The (batch, 1) values for one critic's outputs, which are logits if the policy has a `value_range`."""
        return self.bins.mean(outputs) if self.bins else outputs

    def q_target(self, batch: Minibatch) -> Tensor:
        """r + γ min_i Q'_i(s', π'(s') + clipped noise), from the target networks. It is (batch, 1)."""
        next_actions = self.actor_target(batch.next_inputs)
        if clip := self.target_noise_clip:
            noise = (self.target_policy_noise * torch.randn_like(next_actions)).clamp(-clip, clip)
            next_actions = (next_actions + noise).clamp(-1, 1)
        values = map(self.q_values, self.critic_target(batch.next_inputs, next_actions))
        return batch.td_target(reduce(torch.minimum, values))

    def critic_loss(self, batch: Minibatch) -> Loss:
        """The sum over the critics of the mean squared error to the Q-target, or of the cross-entropy."""
        with torch.no_grad():
            target, metrics = self.bounded_target(self.q_target(batch))
        error = self.bins.cross_entropy if self.bins else mse_loss
        loss = reduce(add, (error(outputs, target) for outputs in self.critic(batch.inputs, batch.actions)))
        return loss, {"critic_loss": loss} | metrics

    def actor_loss(self, batch: Minibatch, actions: Tensor) -> Loss:
        """-Q_1(s, π(s)), plus the penalties and the cloning loss. `actions` are π(s), with their gradient."""
        values = self.q_values(self.critic.q1_forward(batch.inputs, actions))
        loss = q_loss = -values.mean()
        if self.action_penalty:
            loss = loss + self.action_penalty * actions.square().mean()
        if self.saturation_penalty:
            before_tanh = actions.clamp(-NEARLY_ONE, NEARLY_ONE).atanh()
            loss = loss + self.saturation_penalty * before_tanh.square().mean()
        if self.cloning is None or batch.to_clone is None:
            return loss, {"actor_loss": q_loss}

        def value_of(inputs: Any) -> Tensor:
            return self.q_values(self.critic.q1_forward(inputs, self.actor(inputs)))

        cloning, metrics = self.cloning.loss(batch, actions, values, value_of, self.actions_per_node)
        return loss + cloning, {"actor_loss": q_loss} | metrics

    def _losses(self, batch: Minibatch) -> Iterator[Loss]:
        yield self.critic_loss(batch)
        actions = self.actor(batch.inputs)
        yield with_share_at_bound(self.actor_loss(batch, actions), actions)

    def prepare_update(self) -> Update:
        """Each update trains the critics. Every `policy_delay`-th also trains the actor and moves the targets."""
        self._set_learning_rates(self.actor.optimizer, self.critic.optimizer)
        losses_of = self._choose_losses()
        actor_optimizer = self._reused(FusedOptimizer, self.actor.optimizer)
        critic_optimizer = self._reused(FusedOptimizer, self.critic.optimizer)
        targets = self._reused(PolyakUpdater, (self.actor, self.actor_target), (self.critic, self.critic_target))
        averaging = self.policy.actor_averaging
        average = self._reused(PolyakUpdater, (self.actor, self.policy.actor_average)) if averaging else None

        @torch.enable_grad()
        def update(batch: Minibatch, log: bool) -> None:
            losses = losses_of(batch)
            self.minimise(critic_optimizer, next(losses), log)
            if self._n_updates % self.policy_delay == 0:
                self.minimise(actor_optimizer, next(losses), log)
                targets.step(self.tau)
                if average is not None:  # It is a plain mean at first, so that the initial weights leave no trace.
                    average.step(max(averaging, self.policy_delay / self._n_updates))

        return update


class DDPG(TD3, sb3.DDPG):  # type: ignore[misc]
    """As in SB3, DDPG is TD3 with one critic and no target smoothing, so it has TD3's losses and extra arguments.

    :param policy_delay: the number of critic updates for each update of the actor and the target networks.
    """

    def __init__(self, *args: Any, policy_delay: PositiveInt = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.policy_delay = policy_delay
