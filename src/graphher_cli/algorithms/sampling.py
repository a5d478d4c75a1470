"""Makes the minibatches of a series of updates, from a buffer's samples and any demonstrations."""

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from graphher_cli.algorithms.cloning import RECENT_EPISODES, Cloning
from graphher_cli.algorithms.common import PipelineAlgorithm
from graphher_cli.algorithms.fast.optimising import restart_optimizer
from graphher_cli.algorithms.minibatch import Minibatch
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.buffers.demonstrations import Demonstrations
from graphher_cli.pipelines import Call
from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.graphs import NodeRows, Rows
from graphher_cli.spaces.keys import ACTION, COUNTS, EXEMPLARY, NEXT, OBSERVATION, REWARD

GATHER_ROWS = 8192  # transitions sampled at once: enough to spread the overhead, and few enough for the CPU's cache
GATHER_BYTES = 2**27  # fewer are sampled if their observations would take more than this
UNBOUNDED = (-math.inf, math.inf)
NO_VALUES_SEEN = (math.inf, -math.inf)


def widened_bounds(bounds: tuple[float, float], rewards: Tensor, discounts: Tensor) -> tuple[float, float]:
    """The range that Q-values can have, given these transitions as well as those behind `bounds`.

    Repeating one transition for ever is worth reward / (1 - discount), which at an episode's end is the
    reward alone. Every value is a weighted mean of such terms, whatever the env's rewards and endings.
    """
    if (discounts >= 1).any():
        return UNBOUNDED
    low, high = (rewards / (1 - discounts)).aminmax()
    return min(bounds[0], low.item()), max(bounds[1], high.item())


class BoundedTargets(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that keeps `value_bounds`."""

    bound_targets = False
    value_bounds = NO_VALUES_SEEN
    _bounds_end_at_goal = False

    def _update_bounds(self, rewards: Tensor, discounts: Tensor) -> None:
        buffer = self.replay_buffer
        ends_at_goal = isinstance(buffer, HindsightReplayBuffer) and bool(buffer.contract.ends_on_success)
        if ends_at_goal != self._bounds_end_at_goal:
            # The first real success has shown that episodes end at the goal. The old bounds allow the value of
            # staying there for ever, which would linger and make the policy avoid the goal.
            self.value_bounds = NO_VALUES_SEEN
            self._bounds_end_at_goal = ends_at_goal
        self.value_bounds = widened_bounds(self.value_bounds, rewards, discounts)

    def _bounded(self, targets: Tensor) -> Tensor:
        return targets.clamp(*self.value_bounds) if self.bound_targets else targets

    def bounded_target(self, target: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """With `bound_targets`, clamps Q-targets to `value_bounds`. Its metric is the share that this changes."""
        bounded = self._bounded(target)
        metrics = {"targets_at_clamp_share": lambda: (bounded != target).float().mean()}
        return bounded, metrics if self.bound_targets else {}


class DemonstrationLearning(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that samples demonstrations, and decides which of them are cloned."""

    policy: Any
    replay_buffer: Any
    # `learn_from` sets these.
    demonstrations: Demonstrations | None = None
    demonstrated_share = 0.0
    cloning: Cloning | None = None
    pretrain_updates = 0
    imitation = 0.0
    # While cloning: each env's return so far, and those of the last episodes.
    _open_returns: Any = 0.0
    _recent_returns: tuple[float, ...] = ()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations", "demonstrated_share", "cloning", "pretrain_updates"]

    def _setup_imitation(self) -> None:
        if self.imitation and isinstance(self.replay_buffer, HindsightReplayBuffer):
            self.cloning, self.replay_buffer.marks_successes = Cloning(self.imitation, temperature=1.0), True

    def learn_from(
        self, demonstrations: Demonstrations, share: float, cloning: Cloning | None, pretrain_updates: int
    ) -> None:
        """Fills `share` of each batch with demonstrations, and makes `pretrain_updates` on them before any step."""
        self.demonstrations, self.demonstrated_share = demonstrations, share
        self.cloning, self.pretrain_updates = cloning, pretrain_updates
        hindsight = isinstance(self.replay_buffer, HindsightReplayBuffer)
        self.replay_buffer.marks_successes = hindsight and cloning is not None and cloning.floor > 0
        if demonstrations.facts is not None:  # Relabelling needs them before the env has shown any.
            self.replay_buffer.contract.set_state(copy.deepcopy(demonstrations.facts))

    def _sample(self, count: int, size: int) -> tuple[Any, Any]:
        """The transitions of `count` minibatches end to end, and each minibatch's `to_clone`."""
        buffer, cloning = self.replay_buffer, self.cloning
        n_demo = math.ceil(self.demonstrated_share * size) if self.num_timesteps else size
        marked = getattr(buffer, "marks_successes", False)
        if self.demonstrations is None or not n_demo:
            sample = buffer.sample(count * size, env=self._vec_normalize_env)
            imitates = marked and self.demonstrations is None
            return sample, sample.observations[EXEMPLARY].split(size) if imitates else [None] * count
        to_beat = self._return_to_beat()
        sample, returns = self.demonstrations.mixed_sample(buffer, count, size, n_demo, marked or to_beat < math.inf)
        if cloning is None:
            return sample, [None] * count
        succeeded = (sample.observations[EXEMPLARY] if marked else 0 * sample.rewards).reshape(count, size, 1)
        # The run's own successes keep only the floor: their actions are noisy, and the critic should improve on them.
        chosen = torch.hstack([0 * succeeded[:, : size - n_demo], returns > to_beat])
        fading = cloning.fading(self.num_timesteps) / max(chosen.mean().item(), n_demo / size)
        return sample, torch.maximum(chosen * fading, succeeded * cloning.floor)

    def _return_to_beat(self) -> float:
        if self.cloning is None or self.demonstrations is None:
            return math.inf
        return self.cloning.return_to_beat(self.demonstrations.returns, self._recent_returns)

    def _store_transition(
        self, buffer: Any, action: Any, observation: Any, rewards: Any, dones: Any, infos: Any
    ) -> None:
        super()._store_transition(buffer, action, observation, rewards, dones, infos)
        if self.cloning is None or self.demonstrations is None:
            return
        self._open_returns = self._open_returns + rewards.astype(float)
        if dones.any():
            before = self._return_to_beat()
            self._recent_returns = (*self._recent_returns, *self._open_returns[dones].tolist())[-RECENT_EPISODES:]
            self._open_returns[dones] = 0
            if before < self._return_to_beat() == math.inf:
                # Cloning has stopped. Adam remembers its large gradients, and would freeze the actor for long.
                restart_optimizer(self.policy.actor.optimizer)


class Minibatches(BoundedTargets, DemonstrationLearning, PipelineAlgorithm, OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that turns samples into minibatches."""

    resumable_attributes = (
        *PipelineAlgorithm.resumable_attributes, "value_bounds", "_bounds_end_at_goal", "_open_returns",
        "_recent_returns",
    )  # fmt: skip

    def _setup_minibatches(self) -> None:
        self._setup_imitation()
        self._prepare_learner_pipeline(self._transition_leaves())

    def _transition_leaves(self) -> dict[str, spaces.Space]:
        """The spaces of the transitions that learner pieces take."""
        observed = as_dict_space(self.observation_space).spaces
        leaves = {name: observed[key] for key, name in learner_names(observed).items()}
        action = self.action_space
        if isinstance(action, spaces.Discrete):
            action = spaces.MultiDiscrete([int(action.n)])
        elif not isinstance(action, NodeRows):
            action = spaces.Box(-1, 1, (math.prod(action.shape or ()),))
        step = {ACTION: action, REWARD: spaces.Box(*UNBOUNDED, (1,))}
        return leaves | {NEXT + name: leaf for name, leaf in leaves.items()} | step

    def _minibatches(self, count: int, size: int) -> list[Minibatch]:
        """Samples `count` minibatches of `size` transitions at once, with one pass through the pipelines."""
        sample, to_clone = self._sample(count, size)
        return self._as_minibatches(sample, size, to_clone)

    def _as_minibatches(self, sample: Any, size: int, to_clone: Sequence[Tensor | None]) -> list[Minibatch]:
        """Turns a buffer's `sample` into the networks' inputs, and cuts it into one minibatch for each `to_clone`."""
        now, after = (
            {key: v.float() if v.dtype == torch.float64 else v for key, v in o.items()}
            if isinstance(o, dict)
            else {OBSERVATION: o.float()}
            for o in (sample.observations, sample.next_observations)
        )
        actions, rewards = sample.actions, sample.rewards
        if len(self.learner_pipeline):
            names = learner_names(now)
            step = {name: now[key] for key, name in names.items()} | {ACTION: actions, REWARD: rewards}
            step |= {NEXT + name: after[key] for key, name in names.items()}
            step = self.learner_pipeline.forward(step, Call(learning=True))
            now, after = ({key: step[prefix + name] for key, name in names.items()} for prefix in ("", NEXT))
            actions, rewards = step[ACTION], step[REWARD]
        discounts = (1 - sample.dones) * (self.gamma if sample.discounts is None else sample.discounts)
        if self.bound_targets:
            self._update_bounds(rewards, discounts)
        policy = self.policy
        call = Call(learning=True)
        inputs = policy.minibatch_inputs(policy.pipeline.forward(now, call), size)
        actions = policy.pipeline.action_to_network(actions, call)
        rows = now[COUNTS][:, 0].reshape(-1, size).sum(1).tolist() if policy.per_node else size
        next_inputs = policy.minibatch_inputs(policy.pipeline.forward(after, Call()), size)
        parts = (inputs, actions.split(rows), next_inputs, rewards.split(size), discounts.split(size))
        return [Minibatch(*part) for part in zip(*parts, to_clone, strict=True)]

    def _gather_rows(self) -> int:
        """The most transitions to sample at once. Graphs are left out, so that their padding changes no run."""
        leaves = [leaf for leaf in as_dict_space(self.observation_space).values() if not isinstance(leaf, Rows)]
        size = sum(math.prod(leaf.shape or ()) * min(np.dtype(leaf.dtype).itemsize, 4) for leaf in leaves)
        return min(GATHER_ROWS, GATHER_BYTES // max(2 * size, 1))


def learner_names(keys: Collection[str]) -> dict[str, str]:
    """The name under which learner pieces see each key of the observation.

    It is the key itself, unless the transition has another use for that: the action, the reward, or a key of the next
    observation. Then it has the prefix `observation.`, as many times as make it unique.
    """
    ours = {ACTION, REWARD, *(NEXT + key for key in keys)}
    names: dict[str, str] = {}
    for key in keys:
        name = key
        while key in ours and (name in keys or NEXT + name in keys or name in names.values()):
            name = f"{OBSERVATION}.{name}"
        names[key] = name
    return names
