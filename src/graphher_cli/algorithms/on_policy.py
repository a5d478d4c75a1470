"""PPO and A2C with pipelines, graph policies and scheduled noise. Their updates are SB3's own."""

from typing import Annotated, Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from pydantic import Field
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import LOG_STD_MIN

from graphher_cli.algorithms.common import PipelineAlgorithm, SteppedEnv
from graphher_cli.buffers import GraphRolloutBuffer
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.policies.on_policy import ActorCriticPolicy
from graphher_cli.policies.options import NETWORKS
from graphher_cli.spaces.graphs import has_graph
from graphher_cli.spaces.keys import REWARD, TASK
from graphher_cli.spaces.tasks import TaskIndex, task_names

DIAGNOSED_STEPS = 256  # the steps of each rollout on which actions at a bound are counted


class PipelineOnPolicy(PipelineAlgorithm, OnPolicyAlgorithm):
    """Mixed in before an on-policy SB3 algorithm.

    Learner pieces see rewards only, because any other change would make the data off-policy.

    :param final_log_std: the log of the action noise falls linearly from the policy's `log_std_init` to this value,
        and is not learnt.
    :param final_gamma: the horizon, 1 / (1 - γ), grows by equal factors from that of `gamma` to that of this value.
        A short one first pays for moving at all, and a long one then for not falling later.
    """

    policy_aliases = dict.fromkeys(NETWORKS, ActorCriticPolicy)
    default_log_interval = 1
    policy: Any
    env: Any
    _last_obs: Any

    def __init__(
        self,
        *args: Any,
        final_log_std: float | None = None,
        final_gamma: Annotated[float, Field(ge=0, lt=1)] | None = None,
        **kwargs: Any,
    ) -> None:
        self.final_log_std, self.final_gamma = final_log_std, final_gamma
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self._restore_gamma()  # A callback may have saved the model in mid-rollout, with the scheduled value.
        if self.rollout_buffer_class is None and has_graph(self.observation_space):
            self.rollout_buffer_class = GraphRolloutBuffer
        super()._setup_model()
        task = {TASK: TaskIndex(names)} if (names := task_names(self.observation_space)) else {}
        self._prepare_learner_pipeline({REWARD: spaces.Box(-np.inf, np.inf, (1,)), **task})
        if self.final_log_std is not None:
            if not hasattr(self.policy, "log_std"):
                raise UsageError("algo.final_log_std needs continuous actions. Set it to null, and use algo.ent_coef.")
            if not LOG_STD_MIN <= self.final_log_std <= self.policy.log_std_init:
                raise UsageError(
                    f"algo.final_log_std is {self.final_log_std}, but it is the log of a noise that falls. "
                    f"Set it between {LOG_STD_MIN} and policy.log_std_init, which is {self.policy.log_std_init}."
                )
            self.policy.log_std.requires_grad_(False)

    def _remaining(self) -> float:
        return max(1 - self.num_timesteps / self._total_timesteps, 0)

    def _set_scheduled_noise(self) -> None:
        if (final := self.final_log_std) is not None:
            self.policy.log_std.fill_(final + self._remaining() * (self.policy.log_std_init - final))

    def collect(self, callback: BaseCallback, log_interval: int | None = None) -> bool:
        """Fills the rollout buffer. SB3's logs are written after every `log_interval` rollouts."""
        self._record_update_count()
        if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps):
            return False
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        rollouts = self._decisions_in(self.num_timesteps - self._num_timesteps_at_start) // (self.n_steps * self.n_envs)
        if log_interval is not None and rollouts % log_interval == 0:
            self.dump_logs(rollouts)
        return True

    def update(self) -> None:
        """Learns from the rollout."""
        self.train()

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        """SB3's rollout, with each step's rewards passed through the learner pipeline."""
        self._set_scheduled_noise()  # The weights may come from another run, or `total_steps` may have grown.

        def step(actions: np.ndarray) -> Any:
            observations, rewards, dones, infos = self._counted(env.step(actions))
            if len(self.learner_pipeline):
                batch = {REWARD: torch.tensor(rewards[:, None], dtype=torch.float32, device=self.device)}
                if task_names(self.observation_space):
                    batch[TASK] = torch.tensor(self._last_obs[TASK], device=self.device)
                rewards = self.learner_pipeline.forward(batch, Call(learning=True))[REWARD][:, 0].cpu().numpy()
            return observations, rewards.astype(np.float32), dones, infos

        stepped: Any = SteppedEnv(env, step)
        if self.final_gamma is not None:
            remaining, self._given_gamma = self._remaining(), self.gamma
            self.gamma = 1 - (1 - self.gamma) ** remaining * (1 - self.final_gamma) ** (1 - remaining)
            self.rollout_buffer.gamma = self.gamma
        try:
            return super().collect_rollouts(stepped, *args, **kwargs)
        finally:
            self._restore_gamma()

    def _restore_gamma(self) -> None:
        self.gamma = vars(self).pop("_given_gamma", self.gamma)

    def train(self) -> None:
        """SB3's update, after which the input pipeline takes in the rollout's observations."""
        super().train()
        # The pipeline's statistics change only after the update, so that it sees the inputs that the rollout saw.
        if len(self.policy.pipeline):
            with torch.no_grad():
                self.policy.inputs(next(self.rollout_buffer.get(None)).observations, Call(learning=True))
        if self.policy.continuous:
            self._record_actions_at_bound(self._deterministic_actions())
        self._set_scheduled_noise()

    def _deterministic_actions(self) -> torch.Tensor:
        """The policy's actions in [-1, 1] on a sample of the rollout. No random generator moves on."""
        numpy_state = np.random.get_state()
        observations = next(self.rollout_buffer.get(DIAGNOSED_STEPS)).observations
        np.random.set_state(numpy_state)
        policy = self.policy
        policy.set_training_mode(False)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            actions = policy.act(policy.to_batch(observations), deterministic=True)
        return 2 * (actions - policy.action_low) / (policy.action_high - policy.action_low) - 1


class PPO(PipelineOnPolicy, sb3.PPO):
    """Proximal policy optimisation (Schulman et al., 2017). Its loss is the one in `stable_baselines3.PPO.train`."""


class A2C(PipelineOnPolicy, sb3.A2C):
    """Advantage actor-critic (Mnih et al., 2016). Its loss is the one in `stable_baselines3.A2C.train`."""

    default_log_interval = 100
