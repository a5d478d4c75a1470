"""The policy of PPO and A2C."""

import math
from functools import partial
from typing import Any, Self

import torch
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import CategoricalDistribution, Distribution
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.policies.base import PipelinePolicy
from graphher_cli.policies.gnn import node_scores
from graphher_cli.policies.graph_network import pool
from graphher_cli.policies.options import Network, OnPolicyWidths
from graphher_cli.policies.readers import mask_scores
from graphher_cli.spaces.graphs import Batch, NodeChoice


class Choices(CategoricalDistribution):
    """SB3's distribution without torch's check of its arguments, which fails on a batch that has no nodes."""

    def proba_distribution(self, action_logits: torch.Tensor) -> Self:
        """Sets the (rows, choices) scores."""
        self.distribution = torch.distributions.Categorical(logits=action_logits, validate_args=False)
        return self


class ActorCriticPolicy(PipelinePolicy, policies.ActorCriticPolicy):
    """SB3's actor and critic, or a graph network for each. Only the actions that a mask allows have any probability.

    With an action per node, log-probabilities and entropies are sums over real nodes, so padding never affects them.

    :param net_arch: the widths of the hidden layers: one list, or a list each under `pi` (actor) and `vf` (critic).
    :param ortho_init: start from orthogonal weights. By default that is on, except for graph networks.
    """

    adam_defaults = {"eps": 1e-5}  # noqa: RUF012
    action_dist: Any

    def __init__(
        self,
        *args: Any,
        network: Network = "mlp",
        net_arch: OnPolicyWidths | None = None,
        ortho_init: bool | None = None,
        **kwargs: Any,
    ) -> None:
        ortho_init = network != "gnn" if ortho_init is None else ortho_init
        kwargs |= {"network": network, "net_arch": net_arch, "ortho_init": ortho_init}
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        if not self.graphs:
            super()._build(lr_schedule)
            return
        if not isinstance(self.action_space, spaces.Box | spaces.Discrete):
            raise UsageError(f"policy=gnn takes Box or Discrete actions, not {self.action_space}.")
        if self.continuous:
            self.log_std = nn.Parameter(torch.full((self.graphs.action_width,), float(self.log_std_init)))
        else:
            self.action_dist = Choices(self.graphs.action_width)
        self.actor, self.critic = self.graphs.action_network(), self.graphs.value_network()
        if self.ortho_init:  # These are SB3's gains.
            self.apply(partial(self.init_weights, gain=math.sqrt(2)))
            self.init_weights(self.critic.output, gain=1)
        self.init_weights(self.actor.output, gain=0.01)  # The first policy is then close to uniform.
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _features(self, inputs: Any, extractor: nn.Module) -> Any:
        """The output of a features extractor. Graph networks have none, and take the inputs themselves."""
        return inputs if self.graphs else extractor(self.preprocessed(inputs.inputs if self.masked else inputs))

    def _both_features(self, inputs: Any) -> tuple[Any, Any]:
        for_actor = self._features(inputs, self.pi_features_extractor)
        if self.share_features_extractor:
            return for_actor, for_actor
        return for_actor, self._features(inputs, self.vf_features_extractor)

    def _distribution(self, inputs: Any, features: Any) -> Distribution:
        if not self.graphs:
            latent = self.mlp_extractor.forward_actor(features)
            if not self.masked:
                return self._get_action_dist_from_latent(latent)
            # Each part of a MultiDiscrete action has its own share of the scores and of the mask.
            sizes = self.action_space.nvec.tolist() if isinstance(self.action_space, spaces.MultiDiscrete) else None
            scores, allowed = self.action_net(latent), inputs.allowed
            parts = map(mask_scores, *(values.split(sizes or scores.shape[1], dim=1) for values in (scores, allowed)))
            return self.action_dist.proba_distribution(torch.cat(list(parts), dim=1))
        outputs = self.actor(inputs)
        if self.continuous:
            return self.action_dist.proba_distribution(outputs, self.log_std)
        if isinstance(self.action_space, NodeChoice):
            return self.action_dist.proba_distribution(node_scores(outputs[:, 0], inputs))
        return self.action_dist.proba_distribution(mask_scores(outputs, inputs.allowed))

    def _values(self, features: Any) -> torch.Tensor:
        return self.critic(features) if self.graphs else self.value_net(self.mlp_extractor.forward_critic(features))

    def _per_observation(self, values: Any, inputs: Any) -> torch.Tensor:
        return pool(values[:, None], inputs.structure, "sum")[:, 0] if self.per_node else values

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """The features of the actor and the critic: one value if they share their extractor, and else a pair."""
        both = self._both_features(self.inputs(obs, Call(exploring=True)))
        return both[0] if self.share_features_extractor else both

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Actions (padded if `obs` is), values and log-probabilities."""
        inputs = self.inputs(obs, Call(exploring=True))
        for_actor, for_critic = self._both_features(inputs)
        distribution = self._distribution(inputs, for_actor)
        actions = distribution.get_actions(deterministic)
        log_prob = self._per_observation(distribution.log_prob(actions), inputs)
        if not self.per_node:
            actions = actions.reshape(-1, *self.action_space.shape or ())
        return self.padded_like(obs, actions), self._values(for_critic), log_prob

    def evaluate_actions(self, obs: Any, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The values, the actions' log-probabilities and the entropies, each with a row for each observation."""
        if self.per_node and not isinstance(obs, Batch):
            raise UsageError("An action per node needs rollout_buffer_class=GraphRolloutBuffer (buffer=graph).")
        inputs = self.inputs(obs, Call(exploring=True))
        for_actor, for_critic = self._both_features(inputs)
        distribution = self._distribution(inputs, for_actor)
        if isinstance(distribution, CategoricalDistribution):
            actions = actions.long().flatten()
        log_prob = self._per_observation(distribution.log_prob(actions), inputs)
        return self._values(for_critic), log_prob, self._per_observation(distribution.entropy(), inputs)

    def get_distribution(self, obs: Any) -> Distribution:
        """The distribution of actions: a row for each observation, or for each node."""
        inputs = self.inputs(obs, Call(exploring=True))
        return self._distribution(inputs, self._features(inputs, self.pi_features_extractor))

    def predict_values(self, obs: Any) -> torch.Tensor:
        """The critic's (batch, 1) values."""
        return self._values(self._features(self.inputs(obs, Call(exploring=True)), self.vf_features_extractor))

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        """The distribution's mode, or a sample of it."""
        distribution = self._distribution(inputs, self._features(inputs, self.pi_features_extractor))
        return distribution.get_actions(deterministic)
