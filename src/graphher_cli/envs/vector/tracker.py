"""Follows the episodes of a run's training envs, so that they can be counted, and replayed instead of pickled."""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from graphher_cli.envs.outcomes import OUTCOME, Outcome, outcome
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import ENV_REWARD, ENV_STEPS

Options = dict[str, Any] | None


@dataclass
class _Episode:
    """One env's unfinished episode. Its number gives its seed."""

    number: int = -1
    options: Options = None
    next_options: Options = None
    actions: list[np.ndarray] = field(default_factory=list)
    total_return: float = 0.0
    repeated_steps: int = 0  # the env steps beyond the first of each action

    def following(self) -> "_Episode":
        return _Episode(self.number + 1, self.next_options)


class EpisodeTracker(VecEnvWrapper):
    """Notes the actions in a vector env of `SeededEpisodes`, and collects the episodes that end.

    It lives in the training process, so what it holds outlasts a worker's death.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.steps = 0
        self.finished: list[Outcome] = []
        self._episodes = [_Episode() for _ in range(self.num_envs)]
        self._between_episodes: Callable[[], None] | None = None
        self._started_at = time.time()

    def reset(self) -> Any:
        """Resets every env. Unfinished episodes are not counted."""
        self._cancel_between_episodes()
        self._observations: Any = self.venv.reset()
        self._episodes = [episode.following() for episode in self._episodes]
        return self._observations

    def set_options(self, options: list[dict[str, Any]] | Options = None) -> None:
        """Gives options to each env's next reset, also if that is the automatic one at an episode's end."""
        each = options if isinstance(options, list) else [options] * self.num_envs
        for env, (episode, own) in enumerate(zip(self._episodes, each, strict=True)):
            episode.next_options = copy.deepcopy(own)
            self.venv.set_attr("next_options", copy.deepcopy(own), env)

    def call_between_episodes(self, function: Callable[[], None]) -> None:
        """Calls `function` once, when env 0 has next ended an episode and has not been reset yet."""
        if self._between_episodes is None:
            self.venv.set_attr("holds_reset", True, 0)
        self._between_episodes = function

    def _cancel_between_episodes(self) -> None:
        if self._between_episodes is not None:
            self.venv.set_attr("holds_reset", False, 0)
        self._between_episodes = None

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step, unless an action is NaN or infinite."""
        if not np.isfinite(actions).all():
            raise FloatingPointError("the policy gave a NaN action; try a lower algo.learning_rate")
        self._pending = actions.copy()
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        """Ends the step and notes it, unless a reward or an observation is NaN or infinite."""
        observations: Any
        observations, rewards, dones, infos = self.venv.step_wait()
        _require_finite({"reward": rewards, **observations})
        for info in itertools.compress(infos, dones):
            _require_finite(info["terminal_observation"])
        self.steps += sum(info.get(ENV_STEPS, 1) for info in infos)
        self._observations = observations
        for env, (episode, info) in enumerate(zip(self._episodes, infos, strict=True)):
            episode.actions.append(self._pending[env])
            episode.repeated_steps += info.get(ENV_STEPS, 1) - 1
            episode.total_return += np.asarray(info.get(ENV_REWARD, rewards[env]), float).item()
            if dones[env]:
                self._finish(env, result := info.pop(OUTCOME))
                seconds = round(time.time() - self._started_at, 6)
                # SB3's callbacks and `ep_info_buffer` expect this entry, which its Monitor would add.
                info.setdefault("episode", {"r": round(result["return"], 6), "l": result["length"], "t": seconds})
        if dones[0] and (function := self._between_episodes) is not None:
            self._cancel_between_episodes()
            function()
            self.restart_first_env()
        return observations, rewards, dones, infos

    def restart_first_env(self) -> None:
        """Resets env 0 for the episode that it is about to play, and corrects the last observations in place."""
        for key, value in self._replay(0).items():
            self._observations[key][0] = value

    def _finish(self, env: int, result: Outcome) -> None:
        self.finished.append({"step": self.steps, "env": env, **result})
        self._episodes[env] = self._episodes[env].following()

    def take_finished(self) -> list[Outcome]:
        """The episodes that have ended since the last call."""
        finished, self.finished = self.finished, []
        return finished

    def get_state(self) -> dict[str, Any]:
        """What `restore` needs to replay the unfinished episodes, and to tell whether that worked."""
        episodes = [vars(episode) | {"actions": _stacked(episode.actions)} for episode in self._episodes]
        return {"steps": self.steps, "episodes": episodes, "observations": self._observations}

    def restore(self, state: dict[str, Any], has_success: bool) -> tuple[Arrays, list[int]]:
        """Replays the unfinished episodes. Returns the observations, and the indices of the envs that diverged.

        The episode of an env that diverged is closed as truncated, and a new one starts.
        """
        self.steps = state["steps"]
        self._episodes = [_Episode(**one | {"actions": list(one["actions"])}) for one in state["episodes"]]
        observations, diverged = [], []
        for env, episode in enumerate(self._episodes):
            found = self._replay(env)
            if found is None or not all(_same(found[key], saved[env]) for key, saved in state["observations"].items()):
                diverged.append(env)
                if episode.actions:
                    flags = {"success": False, "failed": True, "success_any_step": False} if has_success else {}
                    length = len(episode.actions) + episode.repeated_steps
                    self._finish(env, outcome(length, episode.total_return, **flags))
                found = self._replay(env)
            self.venv.set_attr("next_options", copy.deepcopy(self._episodes[env].next_options), env)
            observations.append(found)
        self._observations = {key: np.stack([item[key] for item in observations]) for key in observations[0]}
        return self._observations, diverged

    def _replay(self, env: int) -> Any:
        episode = self._episodes[env]
        arguments = (episode.number, copy.deepcopy(episode.options), episode.actions)
        return self.venv.env_method("replay", *arguments, indices=[env])[0]


def _require_finite(arrays: Arrays) -> None:
    for name, values in arrays.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise FloatingPointError(f"the env gave a NaN or infinite {name}")


def _stacked(actions: list[np.ndarray]) -> Any:
    """One array, which saves much faster than many, unless padding that was raised left two shapes of action."""
    return np.array(actions) if actions and actions[0].shape == actions[-1].shape else list(actions)


def _same(found: np.ndarray, saved: np.ndarray) -> bool:
    """Whether two arrays are equal apart from their padding, which may have been raised since the save."""
    shared = slice(min(len(found), len(saved))) if np.ndim(saved) else ()
    return np.array_equal(np.asarray(found)[shared], np.asarray(saved)[shared])
