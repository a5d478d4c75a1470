"""Chooses the task of each training episode, so that steps go where they are needed."""

import math
from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from graphher_cli.envs.outcomes import Outcome
from graphher_cli.envs.vector.tracker import EpisodeTracker, Options
from graphher_cli.spaces.keys import TASK

SOLVED_SHARE = 0.2  # A task that always succeeds gets this much of the steps of one that never does.
RECENCY = 0.1  # the weight of the newest episode in a task's success rate and length
FEWEST_EACH = 10  # An env needs this many tasks to choose from, or the steps could not follow the need.


def held_tasks(names: Sequence[str], n_envs: int, index: int) -> list[str]:
    """The tasks of one training env. Many are divided among the envs, since each copy of a simulator takes memory."""
    count = len(names)
    dealt = sorted(range(count), key=lambda task: task % n_envs)  # Neighbours in the list are often alike.
    first, size = index * count // n_envs, max(math.ceil(count / n_envs), FEWEST_EACH)
    return [names[task] for task in sorted({dealt[place % count] for place in range(first, first + size)})]


class TaskTracker(EpisodeTracker):
    """A tracker of `TaskSet`s. Each env's next episode goes to the task that is furthest behind its share of steps.

    Replay draws evenly from the stored steps, so its samples follow the same shares at no cost.
    """

    def __init__(self, venv: VecEnv, names: Sequence[str]) -> None:
        super().__init__(venv)
        self._held = [held_tasks(names, self.num_envs, env) for env in range(self.num_envs)]
        # `used` counts the steps that a task was given, each divided by its share at that time.
        self._tasks = {name: {"used": 0.0, "success": 0.0, "length": 0.0} for name in names}

    def reset(self) -> Any:
        """Resets every env. An env resets by itself at an episode's end, so tasks are chosen an episode ahead."""
        self._choose_missing()
        observations = super().reset()
        self._choose_missing()
        return observations

    def set_options(self, options: list[dict[str, Any]] | Options = None) -> None:
        """Gives options to each env's next reset, and keeps its task."""
        each = options if isinstance(options, list) else [options] * self.num_envs
        for env, own in enumerate(each):
            chosen = self._episodes[env].next_options or {}
            self._send(env, {key: chosen[key] for key in chosen.keys() & {TASK}} | (own or {}))

    def restart_first_env(self) -> None:
        """As the base class's, whose reset uses up the next episode's options."""
        super().restart_first_env()
        self._send(0, self._episodes[0].next_options)

    def _finish(self, env: int, result: Outcome) -> None:
        name = (self._episodes[env].options or {})[TASK]
        task = self._tasks[name]
        task["success"] += RECENCY * ((result["success"] or 0) - task["success"])
        task["length"] += (RECENCY if task["length"] else 1) * (result["length"] - task["length"])
        super()._finish(env, result | {TASK: name})
        self._choose_missing()

    def _choose_missing(self) -> None:
        for env, episode in enumerate(self._episodes):
            if TASK not in (episode.next_options or {}):
                name = min(self._held[env], key=lambda name: self._tasks[name]["used"])
                task = self._tasks[name]
                length = task["length"] or max(1, *(one["length"] for one in self._tasks.values()))
                task["used"] += length / (1 - (1 - SOLVED_SHARE) * task["success"])
                self._send(env, (episode.next_options or {}) | {TASK: name})

    def _send(self, env: int, options: Options) -> None:
        self._episodes[env].next_options = options
        self.venv.set_attr("next_options", dict(options or {}), env)

    def get_state(self) -> dict[str, Any]:
        """Also holds each task's record."""
        return super().get_state() | {"tasks": self._tasks}

    def restore(self, state: dict[str, Any], has_success: bool) -> Any:
        """As the base class's."""
        self._tasks = state["tasks"]
        return super().restore(state, has_success)
