"""A stored run, opened to play its policy in its env or in a changed one."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium

from graphher_cli.agent.agent import Agent, agent_from_model
from graphher_cli.agent.behaviour import Behaviour
from graphher_cli.agent.evaluation import play
from graphher_cli.agent.one_task import task_interface
from graphher_cli.agent.workers import started_workers
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.config.tasks import task_config
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import Outcome, SuccessRule
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder


def env_for(trained: EnvInterface, settings: Settings, kwargs: dict[str, Any], fix: str) -> gymnasium.Env:
    """A run's env with more `kwargs`. If its spaces do not fit the policy, a `UsageError` ends with `fix`."""
    env = build_env(settings.env, settings.seed, **kwargs)
    try:
        trained.require_fit(env, fix)
    except UsageError:
        env.close()
        raise
    return env


class SavedRun:
    """A run's settings, agent and success rule. If `config` is given, it replaces the stored one.

    With `task`, it is as if the run had only that one of `env.tasks`, and `config` must be so too.
    Opening a run this way imports the env and the pieces that it names.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str = "best",
        config: dict[str, Any] | None = None,
        task: str | None = None,
    ) -> None:
        folder = RunFolder(path)
        self.settings = Settings.checked(config or task_config(folder.read_config(), task))
        saved = folder.load_model(model)
        self.step: int = saved["step"]
        self.agent = agent_from_model(saved, trust_code=True)
        if self.settings.env.action_repeat not in ("auto", repeat := self.agent.interface.action_repeat):
            raise UsageError(f"The policy was trained with env.action_repeat={repeat}. Leave that key as it is.")
        key, _, registered = saved["success_rule"]
        # The run may have met its success key only after this model was saved.
        key = self.settings.env.success_key or key or folder.read_info().get("success_key")
        if task is not None:
            self.agent = Agent(self.agent.policy, task_interface(self.agent.interface, task))
            key = self.settings.env.success_key  # The set gave every task's flag one key.
        self.rule = SuccessRule(key, self.settings.env.success_threshold, registered)

    def build_env(self, **kwargs: Any) -> gymnasium.Env:
        """The run's env with more `kwargs`. Raises `UsageError` if its spaces no longer fit the policy."""
        return env_for(self.agent.interface, self.settings, kwargs, "undo the override")

    def play(
        self,
        env: gymnasium.Env,
        episodes: int,
        seed: int | None = None,
        on_step: Callable[[dict[str, Any]], None] = lambda info: None,
        deterministic: bool = True,
        in_workers: bool = False,
    ) -> list[Outcome]:
        """Plays episodes. Without `seed`, they are those of the run's own evaluations.

        With `in_workers`, the run's `eval.workers` play in place of `env`, if it has any.
        """
        settings = self.settings
        seed = settings.evaluation_seed if seed is None else seed
        with started_workers(settings, self.rule, episodes if in_workers and deterministic else 0) as workers:
            options: Any = {"info_keys": settings.log.info_keys, "deterministic": deterministic, "workers": workers}
            options |= {"behaviour": Behaviour(self.agent, settings.scene), "tasks": settings.env.task_names}
            return play(self.agent, env, self.rule, episodes, seed, settings.eval.max_steps, on_step, **options)
