"""A stored run's policy as a dataset."""

import copy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from graphher_cli.agent.agent import Agent, torch_threads
from graphher_cli.agent.evaluation import require_finite
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.demos.episodes import given_action_space, row_bounds
from graphher_cli.demos.writing import write_dataset
from graphher_cli.envs.adapter import random_action
from graphher_cli.envs.outcomes import OUTCOME, Outcome, OutcomeRecorder, SuccessRule, judged_together
from graphher_cli.errors import RunFailed, UsageError, brief
from graphher_cli.pipelines import Call
from graphher_cli.spaces.graphs import Batch, NodeChoice, to_tensor
from graphher_cli.spaces.keys import COUNTS, MASK


class NoisyPolicy:
    """An agent's deterministic actions, with noise added before the action pipeline.

    For continuous actions, `noise` is a standard deviation on a scale of -1 to 1. For discrete ones, it is the chance
    of a random action.
    """

    def __init__(self, agent: Agent, noise: float, seed: int) -> None:
        if noise > 1 and not agent.policy.continuous:
            raise UsageError(f"With discrete actions, noise is the chance of a random one. Lower noise={noise:g} to 1.")
        self._policy, self._interface, self._navigator = agent.policy, agent.interface, agent.navigator
        self._noise, self._rng = noise, np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Forgets the last episode."""
        self._history: dict[str, torch.Tensor] = {}
        self._age = 0

    def __call__(self, observation: Any) -> Any:
        if self._age % self._interface.action_repeat == 0:
            self._action = self._decided(observation)
        self._age += 1
        return copy.deepcopy(self._action)

    def _decided(self, observation: Any) -> Any:
        call = Call(episode_start=torch.tensor([False]), history=self._history)
        arrays = self._interface.observe([observation], call)
        if self._navigator:
            arrays = self._navigator.guide(arrays, self._history, np.array([False]))
        with torch.no_grad():
            rows = self._policy.act(Batch({key: to_tensor(values) for key, values in arrays.items()})).numpy()
        if not np.isfinite(rows).all():
            raise FloatingPointError("the policy gave a NaN action; check the env's observations")
        if self._noise:
            rows = self._disturbed(rows, arrays)
        return self._interface.to_env(rows if self._policy.per_node else np.asarray(rows[0]), call)

    def _disturbed(self, rows: np.ndarray, observation: dict[str, np.ndarray]) -> np.ndarray:
        space, rng = self._interface.action_space, self._rng
        low, high = row_bounds(space)
        if self._policy.continuous:
            return (rows + rng.normal(0, self._noise, rows.shape) * (high - low) / 2).clip(low, high).astype(rows.dtype)
        if rng.random() >= self._noise:
            return rows
        if self._policy.per_node:
            return rng.integers(low, high, rows.shape, endpoint=True).astype(rows.dtype)
        if isinstance(space, NodeChoice):
            allowed = np.flatnonzero(observation.get(MASK, ()))
            return rng.choice(allowed if len(allowed) else observation[COUNTS][0, 0], 1)
        space.seed(int(rng.integers(2**32)))
        first = {key: values[0] for key, values in observation.items() if key == MASK}
        return np.array([random_action(space, self._interface.observation_space, first)])


class _KeptOutcomes(OutcomeRecorder):
    """Keeps each episode's outcome for itself, so that the dataset holds only the env's own infos."""

    def __init__(self, env: gymnasium.Env, rule: SuccessRule) -> None:
        super().__init__(env, rule)
        self.outcomes: list[Outcome] = []

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own spec, from which Minari can build it again."""
        return self.env.spec

    def step(self, action: Any) -> Any:
        *result, info = super().step(action)
        if OUTCOME in info:
            self.outcomes.append(info.pop(OUTCOME))
            require_finite(self.outcomes[-1])
        return *result, info


def record(
    saved: SavedRun, out: Path, episodes: int, noise: float = 0.0, seed: int | None = None, format: str = "minari"
) -> list[Outcome]:
    """Writes the policy's episodes to `out`, and gives their outcomes. No evaluation starts as any of them does."""
    settings, interface = saved.settings, saved.agent.interface
    seed = settings.seed if seed is None else seed
    policy = NoisyPolicy(saved.agent, noise, seed)
    description = f"graphher's {settings.algo.name} policy of step {saved.step:,}, with noise {noise:g}."
    with torch_threads(settings.threads), saved.build_env() as env:
        endless = env.spec is None or env.spec.max_episode_steps is None
        kept = _KeptOutcomes(gymnasium.wrappers.TimeLimit(env, settings.eval.max_steps) if endless else env, saved.rule)
        actions = given_action_space(interface, env.action_space)
        try:
            write_dataset(
                out, kept, policy, episodes, seed, action_space=actions, description=description, format=format
            )
        except UsageError:
            raise
        except Exception as error:
            raise RunFailed(f"The recording failed: {brief(error)}") from error
    return judged_together(kept.outcomes)
