"""The actions that an off-policy algorithm takes while it trains."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.spaces.graphs import Batch, pad_rows, row_shape
from graphher_cli.spaces.keys import COUNTS, NODES


class Exploration(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that adds noise, random actions and a relay's guidance to the policy's actions."""

    policy: Any
    _last_obs: Any
    exploration_noise = random_action_share = 0.0

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Noise and random actions are drawn for real nodes only, so padding never changes a run."""
        policy = self.policy
        batch = policy.to_batch(self._last_obs)
        nodes = self._last_obs[COUNTS][:, 0] if policy.per_node else 1
        if self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            rows = int(np.sum(nodes)) if policy.per_node else n_envs
            scaled = np.random.uniform(-1, 1, (rows, math.prod(row_shape(self.action_space))))
        else:
            scaled = self._greedy(batch)
            if self.exploration_noise:
                scaled = scaled + np.random.normal(0, self.exploration_noise, scaled.shape)
            if self.random_action_share:
                at_random = np.repeat(np.random.random(n_envs) < self.random_action_share, nodes)
                scaled[at_random] = np.random.uniform(-1, 1, scaled[at_random].shape)
        if isinstance(self.replay_buffer, HindsightReplayBuffer) and self.replay_buffer.relay is not None:
            scaled = self.replay_buffer.relay.grip(batch, scaled, self.num_timesteps)
        if policy.per_node:
            scaled = pad_rows(torch.from_numpy(scaled), torch.tensor(nodes), self._last_obs[NODES].shape[1]).numpy()
        scaled = scaled.reshape(n_envs, *self.action_space.shape or ())
        if action_noise is not None:
            scaled = scaled + action_noise()
        scaled = scaled.clip(-1, 1).astype(np.float32)
        return policy.unscale_action(scaled), scaled

    def _greedy(self, batch: Batch) -> np.ndarray:
        """The policy's own actions in [-1, 1], for the goals that the buffer wants explored."""
        if isinstance(self.replay_buffer, EpisodeReplayBuffer):
            batch = self.replay_buffer.exploration_task(batch)
        with torch.no_grad():
            return self.policy.scaled_action(batch, deterministic=False, exploring=True).cpu().numpy()
