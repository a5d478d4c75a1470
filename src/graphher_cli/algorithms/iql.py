"""Implicit Q-learning (Kostrikov et al., 2022). With hindsight it is goal-conditioned, as in Park et al. (2025)."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from graphher_cli.algorithms.cloning import cloning_loss
from graphher_cli.algorithms.minibatch import Loss, Minibatch
from graphher_cli.algorithms.td3 import DDPG
from graphher_cli.algorithms.updates import with_share_at_bound
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.buffers.samplers import GoalSelection, Strategy
from graphher_cli.errors import UsageError
from graphher_cli.policies.off_policy import TD3Policy
from graphher_cli.policies.options import NETWORKS

LARGEST_EXPONENT = 3.0  # A step is cloned at most e³ = 20 times as much as one without an advantage.


class IQLPolicy(TD3Policy):
    """TD3's policy, and a network for the value of a state, which the critics' optimiser trains too."""

    def _build(self, lr_schedule: Schedule) -> None:
        if self.bins:
            raise UsageError("IQL's expectiles need plain critics. Drop policy.value_range.")
        super()._build(lr_schedule)
        # It is one more critic, whose action is always zero, so that it reads whatever the critics read.
        count, self.critic_kwargs["n_critics"] = self.critic_kwargs["n_critics"], 1
        self.value = self.make_critic()
        self.critic_kwargs["n_critics"] = count
        self.critic.optimizer.param_groups[0]["params"] += self.value.parameters()


class IQL(DDPG):
    """Its targets use only actions that are in the data, so no error grows where nothing can correct it.

    The values learn under the buffer's goals. The actor has goals of its own, and both climbs Q and clones the data.

    :param expectile: how far a state's value leans toward the best of its actions; 0.5 is their mean.
    :param cloning_weight: the weight of the actor's squared error, relative to the mean size of the values.
    :param temperature: how much more the better steps are cloned: by exp(temperature × advantage / its mean size).
    :param actor_goals: the actor's `goal_selection_strategy`.
    """

    policy_aliases = dict.fromkeys(NETWORKS, IQLPolicy)

    def __init__(
        self,
        *args: Any,
        expectile: Annotated[float, Field(ge=0.5, le=0.999)] = 0.9,
        cloning_weight: NonNegativeFloat = 1.0,
        temperature: NonNegativeFloat = 1.0,
        actor_goals: Strategy = "future",
        **kwargs: Any,
    ) -> None:
        GoalSelection(actor_goals)  # It refuses an unknown strategy.
        self.expectile, self.cloning_weight, self.temperature = expectile, cloning_weight, temperature
        self.actor_goals = actor_goals
        super().__init__(*args, **kwargs)

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.value = self.policy.value

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "value"]

    def state_value(self, inputs: Any, actions: Tensor) -> Tensor:
        """V(s), as (batch, 1). Only the shape of `actions` matters."""
        return self.value.q1_forward(inputs, actions * 0)

    def advantage(self, batch: Minibatch) -> Tensor:
        """min_i Q'_i(s, a) - V(s), with a gradient only in V."""
        with torch.no_grad():
            value, *others = self.critic_target(batch.inputs, batch.actions)
            for other in others:
                value = torch.minimum(value, other)
        return value - self.state_value(batch.inputs, batch.actions)

    def q_target(self, batch: Minibatch) -> Tensor:
        """r + γ V(s')."""
        # With an action per node, the next graph may have another number of them.
        actions = self.actor_target(batch.next_inputs) if self.actions_per_node else batch.actions
        return batch.td_target(self.state_value(batch.next_inputs, actions))

    def critic_loss(self, batch: Minibatch) -> Loss:
        """The critics' squared error, plus the expectile loss of V."""
        advantage = self.advantage(batch)
        with torch.no_grad():
            weights = (self.expectile - (advantage < 0).float()).abs()
        value_loss = (weights * advantage.square()).mean()
        loss, metrics = super().critic_loss(batch)
        return loss + value_loss, metrics | {"value_loss": value_loss}

    def actor_loss(self, batch: Minibatch, actions: Tensor) -> Loss:
        """DDPG's loss, plus the cloning of every row, weighted by its advantage."""
        with torch.no_grad():
            advantage = self.advantage(batch)
            weights = (self.temperature * advantage / (advantage.abs().mean() + 1e-8)).clamp(max=LARGEST_EXPONENT).exp()
            scale = self.cloning_weight * self.state_value(batch.inputs, batch.actions).abs().mean()
            weights = weights * (scale / weights.mean())
        loss, metrics = super().actor_loss(batch, actions)
        cloning, more = cloning_loss(batch, actions, weights, self.actions_per_node)
        return loss + cloning, metrics | more

    def _losses(self, batch: Minibatch) -> Iterator[Loss]:
        yield self.critic_loss(batch)
        batch = batch.for_actor or batch
        actions = self.actor(batch.inputs)
        yield with_share_at_bound(self.actor_loss(batch, actions), actions)

    def _minibatches(self, count: int, size: int) -> list[Minibatch]:
        batches, buffer = super()._minibatches(count, size), self.replay_buffer
        if not isinstance(buffer, HindsightReplayBuffer):
            return batches
        own, buffer.selection = buffer.selection, GoalSelection(self.actor_goals, buffer.horizon)
        try:
            for_actor = super()._minibatches(math.ceil(count / self.policy_delay), size)
        finally:
            buffer.selection = own
        return [one._replace(for_actor=for_actor[index // self.policy_delay]) for index, one in enumerate(batches)]

    def _encoded(self, batch: Minibatch) -> Minibatch:
        encoded = super()._encoded(batch)
        if batch.for_actor is None or not self.policy.reads_images:
            return encoded
        return encoded._replace(for_actor=batch.for_actor._replace(inputs=self.policy.encode(batch.for_actor.inputs)))
