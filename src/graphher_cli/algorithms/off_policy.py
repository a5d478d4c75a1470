"""What the off-policy algorithms share: their buffer, and when they collect and update."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from graphher_cli.algorithms.common import SteppedEnv
from graphher_cli.algorithms.exploration import Exploration, Explorer
from graphher_cli.algorithms.play import Play, Player
from graphher_cli.algorithms.updates import Updates
from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import NodeRows, has_graph

PRETRAINING_SERIES = 250  # updates before the first step, between which the run can be saved


class TunedOffPolicy(Exploration, Updates, OffPolicyAlgorithm):
    """Mixed in before an off-policy SB3 algorithm, whose `train` it replaces. A subclass writes `prepare_update`.

    Unlike in SB3, `gradient_steps` is for each env, so the updates per transition do not depend on the number of envs.

    :param overlap: update while the envs step, which pays when they run in worker processes.
    :param play: lets a searched controller explore in some episodes. A scene sets it.
    :param imitation: the weight of cloning the run's own successful episodes, relative to the size of the critic's
        values. It needs hindsight's buffer, and demonstrations take its place.
    """

    resumable_attributes = (*Updates.resumable_attributes, "_scheduled_updates", "_play_state")
    default_log_interval = 4
    policy: Any
    env: Any
    replay_buffer: Any
    train_freq: Any
    _rollout_steps: int  # the decisions of the last rollout

    def __init__(
        self,
        *args: Any,
        overlap: bool = False,
        play: Play | None = None,
        imitation: NonNegativeFloat = 0.0,
        **kwargs: Any,
    ) -> None:
        self.overlap, self.play, self.imitation = overlap, play, imitation
        self._scheduled_updates = 0  # those that steps were owed, as opposed to pretraining and calls of `train`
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
            # `save` pickles these arguments, and an env must stay out of that. A loaded model uses its own.
            self.replay_buffer_kwargs = {key: v for key, v in self.replay_buffer_kwargs.items() if key != "env"}
        n_steps = self.n_steps
        if isinstance(self.replay_buffer, EpisodeReplayBuffer):
            self.n_steps = 1  # Otherwise SB3 warns that it ignores n_steps, which our buffer has been given.
        super()._setup_model()
        self.n_steps = n_steps
        self._setup_play()
        self._setup_minibatches()
        self._setup_updates()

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

    def diagnostics(self) -> dict[str, float]:
        """The figures of the buffer and of guided play since the last call."""
        parts = [part for part in (self.replay_buffer, self.player) if isinstance(part, EpisodeReplayBuffer | Player)]
        return {name: value for part in parts for name, value in part.diagnostics().items()}

    def dump_logs(self) -> None:
        """Writes SB3's logs, with the diagnostics among them."""
        for name, value in self.diagnostics().items():
            self.logger.record(name, value)
        super().dump_logs()

    @property
    def learns_offline(self) -> bool:  # type: ignore[override]
        """Whether pretraining on demonstrations is still under way."""
        return not self.num_timesteps and self._n_updates < self.pretrain_updates

    @property
    def explorer(self) -> Explorer:
        """No action is random while demonstrations are ahead, since one such can spoil an episode that follows them."""
        explorer = super().explorer
        return replace(explorer, random_share=0.0) if self._return_to_beat() < math.inf else explorer

    def collect(self, callback: BaseCallback, log_interval: int | None = None) -> bool:
        """Adds `train_freq` steps or episodes to the buffer. SB3's logs are written every `log_interval` episodes."""
        self._record_update_count()
        rollout = self.collect_rollouts(
            self.env, callback, self.train_freq, replay_buffer=self.replay_buffer, action_noise=self.action_noise,
            learning_starts=self.learning_starts, log_interval=log_interval,
        )  # fmt: skip
        self._rollout_steps = rollout.episode_timesteps
        return rollout.continue_training

    def update(self) -> None:
        """Makes the updates that the steps so far are owed, or one series of pretraining."""
        if self.learns_offline:
            self.pretrain(min(PRETRAINING_SERIES, self.pretrain_updates - self._n_updates))
        elif not self._overlapping and (owed := self._take_owed_updates()):
            self.train(gradient_steps=owed, batch_size=self.batch_size)

    def pretrain(self, count: int) -> None:
        """Makes `count` updates on demonstrations alone."""
        self.train(gradient_steps=count, batch_size=self.batch_size)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Makes `gradient_steps` updates."""
        if gradient_steps:
            self._advance(self._updates(gradient_steps, batch_size))

    def _take_owed_updates(self) -> int:
        """The number of updates to make now. Those that were skipped while the buffer was empty are made up."""
        transitions = self._decisions_in(self.num_timesteps - self.learning_starts)
        if transitions <= 0 or not self.replay_buffer.size():
            return 0
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE:
            return self.gradient_steps if self.gradient_steps >= 0 else self._rollout_steps
        due = transitions
        if self.gradient_steps >= 0:
            due = transitions * self.gradient_steps // self.train_freq.frequency
        owed = max(due - self._scheduled_updates, 0)
        self._scheduled_updates += owed
        return owed

    @property
    def _overlapping(self) -> bool:
        return self.overlap and self.train_freq.unit is TrainFrequencyUnit.STEP

    def collect_rollouts(
        self, env: VecEnv, callback: Any, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """SB3's rollout, cut short at the run's last step. With `overlap`, it also makes the updates that are owed."""
        if train_freq.unit is TrainFrequencyUnit.STEP:
            steps_left = math.ceil(self._decisions_in(self._total_timesteps - self.num_timesteps) / env.num_envs)
            train_freq = TrainFreq(min(train_freq.frequency, steps_left), train_freq.unit)
        owed = self._take_owed_updates() if self._overlapping else 0
        if not owed:
            counted: Any = SteppedEnv(env, lambda actions: self._counted(env.step(actions)))
            return super().collect_rollouts(counted, callback, train_freq, *args, **kwargs)
        updates = self._updates(owed, self.batch_size)

        def step(actions: np.ndarray) -> Any:
            env.step_async(actions)
            self._advance(updates, math.ceil(owed / train_freq.frequency))
            return self._counted(env.step_wait())

        stepped: Any = SteppedEnv(env, step)
        rollout = super().collect_rollouts(stepped, callback, train_freq, *args, **kwargs)
        self._advance(updates)
        return rollout
