"""What the off-policy algorithms share: when they update, and on which minibatches."""

import contextlib
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer
from torch import Tensor

from graphher_cli.algorithms.bounds import UNBOUNDED, BoundedTargets
from graphher_cli.algorithms.common import PipelineAlgorithm, SteppedEnv
from graphher_cli.algorithms.demonstrated import DemonstrationLearning
from graphher_cli.algorithms.exploration import Exploration
from graphher_cli.algorithms.fast.losses import NeedsAutograd
from graphher_cli.algorithms.fast.optimising import FusedOptimizer
from graphher_cli.algorithms.minibatch import Minibatch, Update, learner_names
from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.graphs import NodeRows, Rows, has_graph
from graphher_cli.spaces.keys import ACTION, COUNTS, NEXT, OBSERVATION, REWARD

GATHER_ROWS = 8192  # transitions sampled at once: enough to spread the overhead, and few enough for the CPU's cache
GATHER_BYTES = 2**27  # fewer are sampled if their observations would take more than this
LOGGED_UPDATES = 2  # the last of each series; two, so that one of them trains an actor that is delayed by one
PRETRAINING_SERIES = 250  # updates before the first step, between which the run can be saved


class TunedOffPolicy(Exploration, BoundedTargets, DemonstrationLearning, PipelineAlgorithm, OffPolicyAlgorithm):
    """Mixed in before an off-policy SB3 algorithm, whose `train` it replaces. A subclass writes `prepare_update`.

    Unlike in SB3, `gradient_steps` is for each env, so the updates per transition do not depend on the number of envs.

    :param overlap: update while the envs step, which pays when they run in worker processes.
    """

    resumable_attributes = (
        *PipelineAlgorithm.resumable_attributes, "_scheduled_updates", "value_bounds", "_bounds_end_at_goal",
        "_open_returns", "_recent_returns",
    )  # fmt: skip
    fast_losses: Any = None  # the class in `fast.losses` that may stand in for this class's losses
    _kept_losses: Any = None  # an instance of it, which holds its memory from one series of updates to the next
    policy: Any
    replay_buffer: Any
    train_freq: Any
    _learning = False
    actor_learning_rate: float | None = None

    def __init__(self, *args: Any, overlap: bool = False, **kwargs: Any) -> None:
        self.overlap = overlap
        self._scheduled_updates = 0  # those that `learn` has made, leaving out direct calls of `train`
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        if isinstance(self.action_space, NodeRows) and self.action_space.dtype.kind != "f":
            raise UsageError("A discrete action per node needs algo=ppo or a2c, with buffer=graph.")
        buffer_class: Any = self.replay_buffer_class or EpisodeReplayBuffer
        self.replay_buffer_class = buffer_class  # Otherwise SB3 saves its own default, and loads the model with that.
        if issubclass(buffer_class, EpisodeReplayBuffer):
            self.optimize_memory_usage = False  # Ours always stores an observation once, without SB3's workarounds.
        elif has_graph(self.observation_space):
            raise UsageError(
                f"replay_buffer_class={buffer_class.__name__} cannot hold graphs. Leave it unset, or use "
                "graphher_cli.buffers.HindsightReplayBuffer."
            )
        if self.replay_buffer is None and issubclass(buffer_class, EpisodeReplayBuffer):
            # It is built here, since SB3 would drop n_steps and would refuse to load a HER model without an env.
            kwargs = {"n_steps": self.n_steps, "gamma": self.gamma, **self.replay_buffer_kwargs}
            if issubclass(buffer_class, HerReplayBuffer):
                kwargs.setdefault("env", self.env)
            self.set_random_seed(self.seed)
            self.replay_buffer = buffer_class(
                self.buffer_size, self.observation_space, self.action_space,
                device=self.device, n_envs=self.n_envs, **kwargs,
            )  # fmt: skip
        n_steps = self.n_steps
        if isinstance(self.replay_buffer, EpisodeReplayBuffer):
            self.n_steps = 1  # Otherwise SB3 warns that it ignores n_steps, which our buffer has been given.
        super()._setup_model()
        self.n_steps = n_steps
        # Switching between training and evaluation mode visits every layer, so it is skipped if no layer cares.
        self._has_modes = any(
            isinstance(layer, torch.nn.Dropout) or hasattr(layer, "running_mean") or getattr(layer, "dropout", 0)
            for layer in self.policy.modules()
        )
        self._prepare_learner_pipeline(self._transition_leaves())
        self._choose_losses()  # The fast path moves the weights in memory, before anything else can point at them.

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

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        if reset_num_timesteps:
            self._scheduled_updates = 0
        if isinstance(buffer := self.replay_buffer, HindsightReplayBuffer) and self.env is not None:
            if buffer.env is None:  # The model was loaded without an env.
                buffer.set_env(self.env)
            if self._overlapping and buffer.contract.functions and buffer.contract.functions.remote:
                raise UsageError(
                    "With overlap, workers are stepping when hindsight needs their compute_reward. "
                    "Give the buffer an env in this process: model.replay_buffer.set_env(gymnasium.make(...))."
                )
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_learning", "_kept_losses"]

    def dump_logs(self) -> None:
        """Writes SB3's logs, with the buffer's diagnostics among them."""
        if isinstance(self.replay_buffer, EpisodeReplayBuffer):
            for name, value in self.replay_buffer.diagnostics().items():
                self.logger.record(name, value)
        super().dump_logs()

    @abstractmethod
    def prepare_update(self) -> Update:
        """Sets the learning rates, and returns the function that learns from one minibatch.

        It is called before each series of updates. That function is called with autograd off.
        """

    def minimise(self, optimizer: FusedOptimizer, loss_and_metrics: tuple[Any, dict[str, Any]], log: bool) -> None:
        """Takes one step down a loss, and if `log` is true records its metrics as train/NAME.

        The loss may also be a list of its gradients, and a metric may be a function that computes it.
        """
        loss, metrics = loss_and_metrics
        optimizer.step(optimizer.gradients(loss) if isinstance(loss, Tensor) else loss)
        if log:
            with torch.no_grad():
                for name, value in metrics.items():
                    self.logger.record(f"train/{name}", float(value() if callable(value) else value))

    def _choose_losses(self) -> Any:
        """The hand-derived `fast_losses` if they equal this model's own, and otherwise the model itself."""
        owner = next(cls for cls in type(self).__mro__ if "fast_losses" in vars(cls))
        fast = self.fast_losses
        if fast and all(getattr(self, name) == getattr(owner, name).__get__(self) for name in fast.replaces):
            with contextlib.suppress(NeedsAutograd):
                kept = self._kept_losses
                if type(kept) is not fast or kept.model is not self or not kept.is_current():
                    self._kept_losses = fast(self)
                return self._kept_losses
        return self

    def _set_learning_rates(self, actor: torch.optim.Optimizer, *others: torch.optim.Optimizer) -> None:
        self._update_learning_rate([actor, *others])
        if self.actor_learning_rate is not None:  # It follows the schedule in proportion.
            decay = self.lr_schedule(self._current_progress_remaining) / self.lr_schedule(1)
            update_learning_rate(actor, self.actor_learning_rate * decay)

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

    def _encoded(self, batch: Minibatch) -> Minibatch:
        """Applies a CNN's shared encoder, once for all losses. Only the critics' optimiser holds its weights."""
        if not self.policy.reads_images:
            return batch
        with torch.enable_grad():
            inputs = self.policy.encode(batch.inputs)
        return batch._replace(inputs=inputs, next_inputs=self.policy.encode(batch.next_inputs))

    def _updates(self, count: int, size: int) -> Iterator[None]:
        """Does one of `count` updates each time that it is advanced."""
        update = self.prepare_update()
        per_gather = max(self._gather_rows() // size, 1)
        for done in range(0, count, per_gather):
            for number, minibatch in enumerate(self._minibatches(min(per_gather, count - done), size), done):
                self._n_updates += 1
                self._scheduled_updates += self._learning
                is_logged = count - number <= LOGGED_UPDATES
                update(self._encoded(minibatch), is_logged)
                yield
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _advance(self, updates: Iterator[None], count: int | None = None) -> None:
        """Makes the next `count` updates, or all that are left."""
        # Adam's moments decay into denormal numbers, on which a CPU is very slow, so updates flush those to zero.
        # The setting is put back afterwards, because it would also change the results of an env's physics.
        torch.set_flush_denormal(True)
        if self._has_modes:
            self.policy.set_training_mode(True)
        try:
            with torch.no_grad(), np.errstate(all="ignore"):  # As in torch, an overflow shows in the weights.
                for _ in itertools.islice(updates, count):
                    pass
        finally:
            torch.set_flush_denormal(False)
            if self._has_modes:
                self.policy.set_training_mode(False)

    def pretrain(self, count: int) -> None:
        """Makes one series of updates on demonstrations alone. They do not count toward those that steps are owed."""
        self._advance(self._updates(count, self.batch_size))
        self._scheduled_updates = 0

    def _updates_owed(self, gradient_steps: int) -> int:
        """The updates that `learn` should make now. Those that it skipped while the buffer was empty are made up."""
        if not self.replay_buffer.size():
            return 0
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE:
            return gradient_steps
        transitions = self.num_timesteps - self.learning_starts
        if self.gradient_steps >= 0:
            transitions = transitions * self.gradient_steps // self.train_freq.frequency
        return max(transitions - self._scheduled_updates, 0)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """In `learn`, does the updates that are owed; called directly, does `gradient_steps` of them."""
        if self._learning:
            gradient_steps = 0 if self._overlapping else self._updates_owed(gradient_steps)
        if gradient_steps:
            self._advance(self._updates(gradient_steps, batch_size))

    @property
    def _overlapping(self) -> bool:
        return self.overlap and self.train_freq.unit is TrainFrequencyUnit.STEP

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """SB3's `learn`, during which `train` keeps to the schedule of updates."""
        self._learning = True
        try:
            return super().learn(*args, **kwargs)
        finally:
            self._learning = False

    def collect_rollouts(
        self, env: VecEnv, callback: Any, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """SB3's rollout, cut short at the run's last step. With `overlap`, it also makes the updates that are owed."""
        self._start_rollout()
        while not self.num_timesteps and self._n_updates < self.pretrain_updates:
            self.pretrain(min(PRETRAINING_SERIES, self.pretrain_updates - self._n_updates))
            self._start_rollout()
        if train_freq.unit is TrainFrequencyUnit.STEP:
            steps_left = math.ceil((self._total_timesteps - self.num_timesteps) / env.num_envs)
            train_freq = TrainFreq(min(train_freq.frequency, steps_left), train_freq.unit)
        owed = self._updates_owed(0) if self._overlapping else 0
        if not owed:
            return super().collect_rollouts(env, callback, train_freq, *args, **kwargs)
        updates = self._updates(owed, self.batch_size)

        def step(actions: np.ndarray) -> Any:
            env.step_async(actions)
            self._advance(updates, math.ceil(owed / train_freq.frequency))
            return env.step_wait()

        stepped: Any = SteppedEnv(env, step)
        rollout = super().collect_rollouts(stepped, callback, train_freq, *args, **kwargs)
        self._advance(updates)
        return rollout
