"""Deep Q-networks (Mnih et al., 2015), whose action may also be the choice of a node."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import polyak_update

from graphher_cli.algorithms.fast.optimising import FusedOptimizer
from graphher_cli.algorithms.minibatch import Loss, Minibatch, Update
from graphher_cli.algorithms.off_policy import TunedOffPolicy
from graphher_cli.policies.off_policy import DQNPolicy
from graphher_cli.policies.options import NETWORKS
from graphher_cli.spaces.graphs import NodeChoice
from graphher_cli.spaces.keys import COUNTS, MASK


class DQN(TunedOffPolicy, sb3.DQN):  # type: ignore[misc]
    """SB3's DQN. With the extras below left off, it learns the same parameters from the same batches.

    :param bound_targets: clamp Q-targets to the values that the rewards and endings seen so far allow.
    :param double_q: the online network picks the next action (van Hasselt et al., 2016).
    """

    policy_aliases = dict.fromkeys(NETWORKS, DQNPolicy)
    resumable_attributes = (*TunedOffPolicy.resumable_attributes, "_n_calls", "exploration_rate")

    def __init__(self, *args: Any, bound_targets: bool = False, double_q: bool = False, **kwargs: Any) -> None:
        self.bound_targets, self.double_q = bound_targets, double_q
        super().__init__(*args, **kwargs)

    def q_loss(self, batch: Minibatch) -> Loss:
        """The Huber loss of Q(s, a) against r + γ Q'(s', a'), where a' is the greedy next action."""
        with torch.no_grad():
            next_values = self.q_net_target(batch.next_inputs)
            greedy = (self.q_net(batch.next_inputs) if self.double_q else next_values).argmax(1, keepdim=True)
            target, metrics = self.bounded_target(batch.td_target(next_values.gather(1, greedy)))
        loss = torch.nn.functional.smooth_l1_loss(self.q_net(batch.inputs).gather(1, batch.actions.long()), target)
        return loss, {"loss": loss} | metrics

    def _losses(self, batch: Minibatch) -> Iterator[Loss]:
        yield self.q_loss(batch)

    def prepare_update(self) -> Update:
        """Each update is one step with clipped gradients. SB3's `_on_step` updates the target network."""
        self._set_learning_rates(self.policy.optimizer)
        losses_of = self._choose_losses()
        optimizer = self._reused(FusedOptimizer, self.policy.optimizer, self.max_grad_norm)

        @torch.enable_grad()
        def update(batch: Minibatch, log: bool) -> None:
            self.minimise(optimizer, next(losses_of(batch)), log)

        return update

    def pretrain(self, count: int) -> None:
        """Also moves the target network after each series, since no env step does so yet."""
        super().pretrain(count)
        polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), self.tau)
        polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

    def _random_action(self, observations: Any, env: int) -> int:
        chooses_node = isinstance(self.action_space, NodeChoice)
        count = observations[COUNTS][env, 0] if chooses_node else spaces.flatdim(self.action_space)
        masked = self.policy.masked or (chooses_node and MASK in observations)
        allowed = np.flatnonzero(observations[MASK][env, :count]) if masked else ()
        return int(np.random.choice(allowed) if len(allowed) else np.random.randint(count))

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each env explores on its own, and only among the choices that its mask allows."""
        at_random = np.random.random(n_envs) < (1 if self.num_timesteps < learning_starts else self.exploration_rate)
        observations = self._guided_observations()
        actions = np.zeros(n_envs, np.int64) if at_random.all() else self._greedy(self.policy.to_batch(observations))
        for env in np.flatnonzero(at_random).tolist():
            actions[env] = self._random_action(self._last_obs, env)
        return actions, actions

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        """SB3's `predict`. With nodes or a mask it is always greedy, as SB3's random action would ignore those."""
        if not (isinstance(self.action_space, NodeChoice) or self.policy.masked):
            return super().predict(observation, state, episode_start, deterministic)
        return self.policy.predict(observation, state, episode_start, deterministic)
