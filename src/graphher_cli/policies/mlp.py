"""SB3's multi-layer perceptrons behind an input pipeline."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.policies.base import PipelinePolicy
from graphher_cli.spaces.features import features, width
from graphher_cli.spaces.graphs import has_graph


class FlatInputs(PipelinePolicy):
    """Joins all of the pipeline's leaves into one vector."""

    def network_space(self) -> spaces.Box:
        if has_graph(self.input_space):
            raise UsageError("An MLP cannot read graphs of changing size. Use policy=gnn (in Python, GnnPolicy).")
        return spaces.Box(-np.inf, np.inf, (sum(map(width, self.input_space.values())),), np.float32)

    def network_input(self, batch: Tensors) -> torch.Tensor:
        return torch.cat([features(leaf, batch[key]) for key, leaf in self.input_space.items()], dim=1)

    def minibatch_inputs(self, batch: Tensors, size: int) -> list[Any]:
        return list(self.network_input(batch).split(size))


class CriticOptions(PipelinePolicy):
    """For the actor-critics. `layer_norm` normalises each hidden layer of the critics."""

    turnable_actions = True

    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        if kwargs.get("share_features_extractor"):
            raise UsageError("share_features_extractor is not supported: actor and critics each own theirs.")
        self.layer_norm = layer_norm
        super().__init__(*args, **kwargs)

    def make_critic(self, features_extractor: Any = None) -> Any:
        critic = super().make_critic(features_extractor)  # type: ignore[misc]
        for network in critic.q_networks if self.layer_norm else ():
            for position in reversed(range(len(network) - 1)):
                if isinstance(network[position], nn.Linear):
                    network.insert(position + 1, nn.LayerNorm(network[position].out_features))
        return critic


class AveragedActor(PipelinePolicy):
    """With `actor_averaging` above 0, deterministic actions come from a running average of the actor."""

    actor: Any

    def __init__(self, *args: Any, actor_averaging: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.actor_averaging = actor_averaging
        if actor_averaging:
            self.actor_average = copy.deepcopy(self.actor_target)

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        actor: Any = self.actor_average if deterministic and self.actor_averaging else self.actor
        return actor(inputs)


class MlpTD3Policy(FlatInputs, AveragedActor, CriticOptions, TD3Policy):
    """For TD3 and DDPG."""


class MlpSACPolicy(FlatInputs, CriticOptions, SACPolicy):
    """For SAC."""


class MlpTQCPolicy(FlatInputs, CriticOptions, TQCPolicy):
    """For TQC."""


class MlpDQNPolicy(FlatInputs, DQNPolicy):
    """For DQN."""


class MlpActorCriticPolicy(FlatInputs, ActorCriticPolicy):
    """For PPO and A2C."""

    def adam_defaults(self) -> dict[str, Any]:
        return {"eps": 1e-5}  # SB3's, which it sets only when given no optimiser arguments

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        inputs = self.inputs(obs, Call(exploring=True))
        return inputs if self.share_features_extractor else (inputs, inputs)

    def _distribution(self, inputs: torch.Tensor) -> Distribution:
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(inputs))

    def get_distribution(self, obs: Any) -> Distribution:
        return self._distribution(self.inputs(obs, Call(exploring=True)))

    def predict_values(self, obs: Any) -> torch.Tensor:
        latent = self.mlp_extractor.forward_critic(self.inputs(obs, Call(exploring=True)))
        return self.value_net(latent)

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        return self._distribution(inputs).get_actions(deterministic)
