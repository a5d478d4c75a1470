"""On-policy storage for graph observations."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples

from graphher_cli.buffers.table import Table
from graphher_cli.errors import UsageError
from graphher_cli.spaces.features import as_dict_space, dict_space
from graphher_cli.spaces.graphs import Batch, NodeRows, Rows, to_tensor
from graphher_cli.spaces.keys import COUNTS, FIRST_ROWS, OBSERVATION, STEP_ACTION


class GraphRolloutBuffer(RolloutBuffer):
    """Keeps real nodes and edges only, and yields packed batches: `samples.observations.pyg()` is PyG's.

    Advantages (GAE) are SB3's own, and so is the bootstrapping of time limits.
    """

    def reset(self) -> None:
        """Empties the buffer, without allocating the padded arrays that SB3 would."""
        action = self.action_space
        if not isinstance(action, NodeRows):
            action = spaces.Box(0, 1, (math.prod(action.shape or ()),))
        leaves = as_dict_space(self.observation_space).spaces
        if taken := sorted(leaves.keys() & {STEP_ACTION, FIRST_ROWS}):
            raise UsageError(f"The rollout buffer uses the key '{taken[0]}' itself. Rename that key in the env.")
        self.table = Table(dict_space(leaves | {STEP_ACTION: action}))
        for name in ("rewards", "returns", "episode_starts", "values", "log_probs", "advantages"):
            setattr(self, name, np.zeros((self.buffer_size, self.n_envs), np.float32))
        BaseBuffer.reset(self)

    def add(
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: torch.Tensor,
        log_prob: torch.Tensor,
    ) -> None:
        """Adds one step of every env, less its padding."""
        if not isinstance(self.action_space, NodeRows):
            action = action.reshape(self.n_envs, -1)
        columns = (obs if isinstance(obs, dict) else {OBSERVATION: obs}) | {STEP_ACTION: action}
        for key, leaf in self.table.space.items():
            if isinstance(leaf, Rows):
                real = np.arange(columns[key].shape[1]) < obs[COUNTS][:, leaf.column, None]
                columns[key] = columns[key][real]
        self.table.append(columns, self.n_envs)
        self.rewards[self.pos] = reward
        self.episode_starts[self.pos] = episode_start
        self.values[self.pos] = value.cpu().numpy().ravel()
        self.log_probs[self.pos] = log_prob.cpu().numpy().ravel()
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def get(self, batch_size: int | None = None) -> Generator[DictRolloutBufferSamples, None, None]:  # type: ignore[override]
        """Yields every step once, in shuffled minibatches."""
        order = np.random.permutation(self.pos * self.n_envs)
        size = batch_size or len(order)
        for start in range(0, len(order), size):
            yield self.take(order[start : start + size])

    def take(self, indices: np.ndarray) -> DictRolloutBufferSamples:
        """The steps at `indices`, numbered in the order in which they were added."""
        arrays = self.table.take(indices, list(self.table.space))
        batch = Batch({key: to_tensor(values, self.device) for key, values in arrays.items()})
        actions = batch.pop(STEP_ACTION)
        columns = (self.values, self.log_probs, self.advantages, self.returns)
        return DictRolloutBufferSamples(
            batch, actions, *(to_tensor(column.ravel()[indices], self.device) for column in columns)
        )
