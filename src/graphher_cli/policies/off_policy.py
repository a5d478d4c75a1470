"""The policies of DDPG, TD3, SAC, TQC and DQN."""

import copy
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, FiniteFloat
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from graphher_cli.errors import UsageError
from graphher_cli.policies.base import PipelinePolicy
from graphher_cli.policies.gnn import GaussianGraphActor, GraphActor, GraphCritic, GraphQNetwork
from graphher_cli.policies.options import EnsembleSize, Network, OffPolicyWidths, Widths
from graphher_cli.policies.readers import mask_scores
from graphher_cli.policies.value_bins import BINS, ValueBins


class Encoded(FlattenExtractor):
    """Passes the shared encoder's features on. Unlike a plain MLP's input, they need their gradient."""


class ContinuousPolicy(PipelinePolicy):
    """Mixed in before an SB3 policy that has an actor and an ensemble of critics.

    A CNN has one encoder before all of them, which only the critics' loss trains (Yarats et al., 2022). The algorithms
    call `encode` once for each update, and so their losses see flat features.

    :param net_arch: the widths of the hidden layers: one list, or a list each under `pi` (actor) and `qf` (critics).
    :param n_critics: the size of the critic ensemble. DDPG has 1 unless this is set.
    :param layer_norm: put a LayerNorm after each hidden layer of the critics.
    :param share_features_extractor: it cannot be changed: actor and critics share a CNN's encoder, and nothing else.
    """

    turnable_actions = True
    bins: ValueBins | None = None
    critic: Any
    actor_kwargs: dict[str, Any]
    critic_kwargs: dict[str, Any]

    def __init__(
        self,
        *args: Any,
        network: Network = "mlp",
        net_arch: OffPolicyWidths | None = None,
        n_critics: EnsembleSize = 2,
        layer_norm: bool = False,
        share_features_extractor: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if share_features_extractor not in (None, network == "cnn"):
            sharing = "share one encoder" if network == "cnn" else "each have their own network"
            raise UsageError(f"With policy={network}, actor and critics {sharing}. Drop share_features_extractor.")
        self.layer_norm = layer_norm
        if network == "gnn":
            kwargs["layer_norm"] = layer_norm
        kwargs |= {"network": network, "net_arch": net_arch, "n_critics": n_critics}
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        if self.reads_images:
            self.encoder = super().make_features_extractor()
            features = spaces.Box(-np.inf, np.inf, (self.encoder.features_dim,), np.float32)
            self.actor_kwargs["observation_space"] = self.critic_kwargs["observation_space"] = features
        super()._build(lr_schedule)  # type: ignore[misc]
        if self.reads_images:
            trained = [*self.critic.parameters(), *self.encoder.parameters()]
            self.critic.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """What SB3 puts before the actor and before the critics."""
        if self.reads_images:
            return Encoded(self.actor_kwargs["observation_space"])
        return super().make_features_extractor()

    def make_actor(self, features_extractor: Any = None) -> Any:
        """SB3's actor, or a graph network that gives a mean and a log standard deviation for each action value."""
        if self.graphs:
            return GaussianGraphActor(self.graphs.action_network(copies=2))
        return super().make_actor(features_extractor)  # type: ignore[misc]

    def make_critic(self, features_extractor: Any = None) -> Any:
        """The ensemble of critics."""
        if self.graphs:
            outputs = BINS if self.bins else self.critic_kwargs.get("n_quantiles", 1)
            count = self.critic_kwargs["n_critics"]
            return GraphCritic([self.graphs.value_network(outputs, takes_action=True) for _ in range(count)])
        critic = super().make_critic(features_extractor)  # type: ignore[misc]
        for network in critic.q_networks if self.bins else ():
            network[-1] = nn.Linear(network[-1].in_features, BINS).to(network[-1].weight.device)
        for network in critic.q_networks if self.layer_norm else ():
            for position in reversed(range(len(network) - 1)):
                if isinstance(network[position], nn.Linear):
                    network.insert(position + 1, nn.LayerNorm(network[position].out_features))
        return critic

    def encode(self, inputs: Any) -> Any:
        """A CNN's (batch, features) output. Any other network's inputs are returned as they are."""
        return self.encoder(self.preprocessed(inputs)) if self.reads_images else inputs

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        """The actor's action in [-1, 1]."""
        return super().network_action(self.encode(inputs), deterministic)

    def set_training_mode(self, mode: bool) -> None:
        """Also switches a CNN's encoder, which SB3 does not know of."""
        super().set_training_mode(mode)
        if self.reads_images:
            self.encoder.train(mode)


class TD3Policy(ContinuousPolicy, td3.TD3Policy):
    """The policy of TD3 and DDPG.

    :param actor_averaging: the weight of each new actor in a running average of its weights, which acts more steadily
        than the latest ones. 0 keeps no average.
    :param value_range: the lowest and the highest Q-value. It makes the critics categorical: each gives logits for
        values in that range, and learns by cross-entropy. Targets beyond the range count as its ends.
    """

    def __init__(
        self,
        *args: Any,
        actor_averaging: Annotated[float, Field(ge=0, le=1)] = 0.0,
        value_range: tuple[FiniteFloat, FiniteFloat] | None = None,
        **kwargs: Any,
    ) -> None:
        if value_range is not None:
            if value_range[0] >= value_range[1]:
                raise UsageError(f"policy.value_range is {list(value_range)}. Give the lower end first.")
            self.bins = ValueBins(*value_range)
        super().__init__(*args, **kwargs)
        self.actor_averaging = actor_averaging
        if actor_averaging:
            self.actor_average = copy.deepcopy(self.actor_target)

    def make_actor(self, features_extractor: Any = None) -> Any:
        """A deterministic actor."""
        return GraphActor(self.graphs.action_network()) if self.graphs else super().make_actor(features_extractor)

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        """Deterministic actions come from the averaged actor, and exploring ones from the latest."""
        actor: Any = self.actor_average if deterministic and self.actor_averaging else self.actor
        return actor(self.encode(inputs))


class SACPolicy(ContinuousPolicy, sac.SACPolicy):
    """The policy of SAC."""


class TQCPolicy(ContinuousPolicy, tqc.TQCPolicy):
    """The policy of TQC.

    :param n_quantiles: the number of quantiles of the return that each critic gives.
    """

    def __init__(self, *args: Any, n_quantiles: EnsembleSize = 25, **kwargs: Any) -> None:
        super().__init__(*args, n_quantiles=n_quantiles, **kwargs)


class MaskedQNetwork(dqn.QNetwork):
    """DQN's network. Its greedy actions, and so its targets, are those that the mask allows."""

    def forward(self, obs: Any) -> torch.Tensor:
        """The (batch, actions) Q-values of `Masked` inputs."""
        return mask_scores(super().forward(obs.inputs), obs.allowed)


class DQNPolicy(PipelinePolicy, dqn.DQNPolicy):
    """The policy of DQN. With a CNN, its target network has an encoder of its own.

    :param net_arch: the widths of the hidden layers.
    """

    def __init__(self, *args: Any, net_arch: Widths | None = None, **kwargs: Any) -> None:
        super().__init__(*args, net_arch=net_arch, **kwargs)

    def make_q_net(self) -> Any:
        """A network with a Q-value for each action or for each node, which obeys the mask if there is one."""
        if self.graphs:
            return GraphQNetwork(self.graphs.action_network())
        if self.masked:
            return MaskedQNetwork(**self._update_features_extractor(self.net_args, None)).to(self.device)
        return super().make_q_net()
