"""Makes the minibatches of a series of updates from a buffer's samples."""

import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from graphher_cli.algorithms.bounds import UNBOUNDED, BoundedTargets
from graphher_cli.algorithms.common import PipelineAlgorithm
from graphher_cli.algorithms.demonstrated import DemonstrationLearning
from graphher_cli.algorithms.minibatch import Minibatch, learner_names
from graphher_cli.pipelines import Call
from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.graphs import NodeRows, Rows
from graphher_cli.spaces.keys import ACTION, COUNTS, NEXT, OBSERVATION, REWARD

GATHER_ROWS = 8192  # transitions sampled at once: enough to spread the overhead, and few enough for the CPU's cache
GATHER_BYTES = 2**27  # fewer are sampled if their observations would take more than this


class Minibatches(BoundedTargets, DemonstrationLearning, PipelineAlgorithm, OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that turns samples into minibatches."""

    resumable_attributes = (
        *PipelineAlgorithm.resumable_attributes, "value_bounds", "_bounds_end_at_goal", "_open_returns",
        "_recent_returns",
    )  # fmt: skip

    def _setup_minibatches(self) -> None:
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
        rows = now[COUNTS][:, 0].reshape(count, size).sum(1).tolist() if policy.per_node else size
        next_inputs = policy.minibatch_inputs(policy.pipeline.forward(after, Call()), size)
        parts = (inputs, actions.split(rows), next_inputs, rewards.split(size), discounts.split(size))
        return [Minibatch(*part) for part in zip(*parts, to_clone, strict=True)]

    def _gather_rows(self) -> int:
        """The most transitions to sample at once. Graphs are left out, so that their padding changes no run."""
        leaves = [leaf for leaf in as_dict_space(self.observation_space).values() if not isinstance(leaf, Rows)]
        size = sum(math.prod(leaf.shape or ()) * min(np.dtype(leaf.dtype).itemsize, 4) for leaf in leaves)
        return min(GATHER_ROWS, GATHER_BYTES // max(2 * size, 1))
