"""Mixing demonstrations into an off-policy algorithm's minibatches."""

import copy
import math
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from graphher_cli.algorithms.cloning import RECENT_EPISODES, Cloning
from graphher_cli.algorithms.fast.optimising import restart_optimizer
from graphher_cli.buffers.demonstrations import Demonstrations


class DemonstrationLearning(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that samples demonstrations, and decides which of them are cloned."""

    policy: Any
    replay_buffer: Any
    # `learn_from` sets these.
    demonstrations: Demonstrations | None = None
    demonstrated_share = 0.0
    cloning: Cloning | None = None
    pretrain_updates = 0
    # While cloning: each env's return so far, and those of the last episodes.
    _open_returns: Any = 0.0
    _recent_returns: tuple[float, ...] = ()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations", "demonstrated_share", "cloning", "pretrain_updates"]

    def learn_from(
        self, demonstrations: Demonstrations, share: float, cloning: Cloning | None, pretrain_updates: int
    ) -> None:
        """Fills `share` of each batch with demonstrations, and makes `pretrain_updates` on them before any step."""
        self.demonstrations, self.demonstrated_share = demonstrations, share
        self.cloning, self.pretrain_updates = cloning, pretrain_updates
        if demonstrations.facts is not None:  # Relabelling needs them before the env has shown any.
            self.replay_buffer.contract.set_state(copy.deepcopy(demonstrations.facts))

    def _sample(self, count: int, size: int) -> tuple[Any, Any]:
        """The transitions of `count` minibatches end to end, and each minibatch's `to_clone`."""
        shown = math.ceil(self.demonstrated_share * size) if self.num_timesteps else size
        if self.demonstrations is None or not shown:
            return self.replay_buffer.sample(count * size, env=self._vec_normalize_env), [None] * count
        to_beat = math.inf if self.cloning is None else self._return_to_beat()
        sample, returns = self.demonstrations.mixed_sample(self.replay_buffer, count, size, shown, to_beat < math.inf)
        if self.cloning is None:
            return sample, [None] * count
        return sample, (returns > to_beat) * self.cloning.fading(self.num_timesteps)

    def _return_to_beat(self) -> float:
        assert self.cloning is not None and self.demonstrations is not None
        return self.cloning.return_to_beat(self.demonstrations.returns, self._recent_returns)

    def _store_transition(
        self, buffer: Any, action: Any, observation: Any, rewards: Any, dones: Any, infos: Any
    ) -> None:
        super()._store_transition(buffer, action, observation, rewards, dones, infos)
        if self.cloning is None:
            return
        self._open_returns = self._open_returns + rewards.astype(float)
        if dones.any():
            before = self._return_to_beat()
            self._recent_returns = (*self._recent_returns, *self._open_returns[dones].tolist())[-RECENT_EPISODES:]
            self._open_returns[dones] = 0
            if before < self._return_to_beat() == math.inf:
                # Cloning has stopped. Adam remembers its large gradients, and would freeze the actor for long.
                restart_optimizer(self.policy.actor.optimizer)
