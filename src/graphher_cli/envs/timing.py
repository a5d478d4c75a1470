"""The time scale of training: how long an action is held, and when an episode ends."""

import copy
from typing import Any

import gymnasium
import numpy as np

from graphher_cli.envs.goal_wrapper import has_goals
from graphher_cli.envs.outcomes import read_success
from graphher_cli.spaces.keys import ENV_REWARD, ENV_STEPS


class ActionRepeat(gymnasium.Wrapper):
    """Holds each action for `repeat` steps, or until the episode ends. The info's `ENV_STEPS` says for how many.

    The reward is their sum. A goal env's is that of the last step alone, which is what `compute_reward` would give.
    """

    def __init__(self, env: gymnasium.Env, repeat: int) -> None:
        super().__init__(env)
        self._repeat, self._sums = repeat, not has_goals(env)

    def step(self, action: Any) -> Any:
        """Takes one decision."""
        own_rewards = []
        for _ in range(self._repeat):
            # An env may scale its action in place.
            observation, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            own_rewards.append(np.asarray(info.get(ENV_REWARD, reward), float).item())
            if terminated or truncated:
                break
        info = {**info, ENV_STEPS: len(own_rewards), ENV_REWARD: sum(own_rewards)}
        return observation, info[ENV_REWARD] if self._sums else reward, terminated, truncated, info


def with_repeat(env: gymnasium.Env, repeat: int) -> gymnasium.Env:
    """`env` in an `ActionRepeat`, if there is anything to repeat."""
    return ActionRepeat(env, repeat) if repeat > 1 else env


class PastSuccess(gymnasium.Wrapper):
    """Goes on where the env ends an episode with a success, so that a loose test does not hide the rest of a task."""

    def __init__(self, env: gymnasium.Env, success_key: str | None) -> None:
        super().__init__(env)
        self._key = success_key

    def step(self, action: Any) -> Any:
        """Steps the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated and not read_success(info, self._key), truncated, info


class TrainingLimit(gymnasium.Wrapper):
    """Truncates an episode after `limit` env steps, or sooner on request. It goes inside `ActionRepeat`."""

    truncates = False  # An explorer sets this just before a decision, to make that the episode's last.

    def __init__(self, env: gymnasium.Env, limit: int | None, repeat: int) -> None:
        super().__init__(env)
        self._limit, self._repeat, self._steps = limit, repeat, 0

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode."""
        self._steps, self.truncates = 0, False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        """Steps the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        is_cut = self._steps == self._limit or (self.truncates and self._steps % self._repeat == 0)
        return observation, reward, terminated, truncated or is_cut, info
