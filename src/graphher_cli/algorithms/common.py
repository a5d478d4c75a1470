"""What our on-policy and off-policy algorithms share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torch import Tensor

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Pipeline, build_pipeline
from graphher_cli.pipelines.spec import Spec
from graphher_cli.policies.base import PipelinePolicy
from graphher_cli.policies.options import NETWORKS
from graphher_cli.runs.migrations import FORMAT_VERSION, upgraded_zip
from graphher_cli.spaces.codec import LEAF_TYPES
from graphher_cli.spaces.keys import ENV_STEPS

AT_BOUND = 0.99  # An action value in [-1, 1] that is further from 0 than this counts as being at a bound.


class SteppedEnv:
    """Stands in for a vector env during one of SB3's rollouts, to give it another `step`."""

    def __init__(self, env: VecEnv, step: Callable[[np.ndarray], Any]) -> None:
        self.step = step
        self.num_envs = env.num_envs


VecEnv.register(SteppedEnv)


class PipelineAlgorithm(BaseAlgorithm):
    """The base of all our algorithms, mixed in before an SB3 algorithm.

    Learning is `start_learning`, and then `collect` and `update` in turns. `learn` and the trainer each run that loop.

    :param learner_pipeline: the pieces that transform the data that the algorithm learns from.
    """

    default_log_interval: int  # SB3's for this algorithm: how often `learn` writes its logs
    learns_offline = False  # whether the next update needs no new steps, so that `collect` is skipped
    _repeated_steps = 0  # those of `num_timesteps` on which an action was only held
    # What a checkpoint keeps beside the parameters, optimisers, pipelines and buffer. Subclasses add their own.
    resumable_attributes: tuple[str, ...] = (
        "num_timesteps", "_n_updates", "_episode_num", "_current_progress_remaining", "_last_episode_starts",
        "_repeated_steps",
    )  # fmt: skip

    def __init__(self, policy: Any, *args: Any, learner_pipeline: Spec | Pipeline | None = None, **kwargs: Any) -> None:
        self.format_version = FORMAT_VERSION  # SB3 saves it with the other attributes.
        self.learner_pipeline = build_pipeline(learner_pipeline, "learner")
        if isinstance(policy, str) and policy in NETWORKS and policy in self.policy_aliases:
            # One class serves all of SB3's names for a policy, and takes the network as an argument.
            kwargs["policy_kwargs"] = {"network": NETWORKS[policy], **(kwargs.get("policy_kwargs") or {})}
            policy = self.policy_aliases[policy]
        if isinstance(policy, type) and not issubclass(policy, PipelinePolicy):
            raise UsageError(
                f"policy={policy.__name__} has no input pipeline, which our algorithms need. Use "
                f"{', '.join(self.policy_aliases)}, or a subclass of one of them from graphher_cli.policies."
            )
        super().__init__(policy, *args, **kwargs)

    def _prepare_learner_pipeline(self, leaves: dict[str, spaces.Space]) -> None:
        self.learner_pipeline.output_space(spaces.Dict(leaves))
        self.learner_pipeline.to(self.device)  # Pieces may make their tensors in `output_space`.

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """SB3's `learn`. By default, `log_interval` is SB3's for the algorithm and `tb_log_name` is its class's."""
        log_interval = self.default_log_interval if log_interval == -1 else log_interval
        callback = self.start_learning(total_timesteps, callback, tb_log_name, reset_num_timesteps, progress_bar)
        while self.num_timesteps < self._total_timesteps:
            if not (self.learns_offline or self.collect(callback, log_interval)):
                break
            self.update()
        callback.on_training_end()
        return self

    def start_learning(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> BaseCallback:
        """Prepares the envs, the schedules and the callback as SB3's `learn` does, and returns the callback."""
        tb_log_name = tb_log_name or type(self).__name__
        if reset_num_timesteps:
            self._repeated_steps = 0
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())  # SB3's callbacks read the names above.
        return callback

    @abstractmethod
    def collect(self, callback: BaseCallback, log_interval: int | None = None) -> bool:
        """Steps the envs for one rollout. Returns False if the callback ended it early."""

    @abstractmethod
    def update(self) -> None:
        """Makes the updates that are due after a rollout."""

    @property
    def num_decisions(self) -> int:
        """The actions that were chosen so far. With an action repeat, they are fewer than `num_timesteps`."""
        return self.num_timesteps - self._repeated_steps

    def _decisions_in(self, env_steps: int) -> int:
        """The decisions that so many env steps hold, at the rate so far and rounded up."""
        return -(-env_steps * self.num_decisions // self.num_timesteps) if self._repeated_steps else env_steps

    def _counted(self, result: Any) -> Any:
        """Passes on the result of a vector env's step, and counts the repeated steps, which SB3 would miss."""
        repeated = sum(info.get(ENV_STEPS, 1) - 1 for info in result[3])
        self.num_timesteps += repeated
        self._repeated_steps += repeated
        return result

    def _record_update_count(self) -> None:
        """It is recorded with each rollout, so that the log of a run with no updates says so."""
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def save(self, *args: Any, **kwargs: Any) -> None:
        """SB3's `save`. It pickles the learner pipeline, which must be on the CPU to load where there is no GPU."""
        self.learner_pipeline.cpu()
        try:
            super().save(*args, **kwargs)
        finally:
            self.learner_pipeline.to(self.device)

    @classmethod
    def load(
        cls, path: Any, env: Any = None, device: Any = "auto", custom_objects: Any = None, *args: Any, **kwargs: Any
    ) -> Self:
        """SB3's `load`, which also opens the zips of earlier releases."""
        return super().load(upgraded_zip(path, custom_objects), env, device, custom_objects, *args, **kwargs)

    def _record_actions_at_bound(self, scaled_actions: Tensor | np.ndarray) -> None:
        share = (torch.as_tensor(scaled_actions).detach().abs() > AT_BOUND).float().mean()
        self.logger.record("train/actions_at_bound_share", share.item())

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """As SB3's, but images keep their axes: policies must see what the env gives."""
        if isinstance(env, VecEnv):
            return env
        space = env.observation_space
        leaves = space.values() if isinstance(space, spaces.Dict) else [space]
        if not all(isinstance(leaf, LEAF_TYPES) for leaf in leaves):
            raise UsageError(
                "SB3 cannot carry graphs, records or nested observations as they are. "
                "Wrap the env in graphher_cli.envs.adapter.AdaptedEnv."
            )
        return DummyVecEnv([lambda: Monitor(env) if monitor_wrapper else env])
