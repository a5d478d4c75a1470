"""Gives every episode a seed of its own, so that any episode can be played again."""

from typing import Any

import gymnasium
import numpy as np

from graphher_cli.errors import GraphTooLarge

TRAINING, EVALUATION, PROBING, RECORDING = range(4)  # Independent streams of seeds.


def episode_seed(seed: int, stream: int, env: int, episode: int) -> int:
    """The seed of one episode of one env, in a run with this `seed`."""
    return int(np.random.SeedSequence([seed, stream, env, episode]).generate_state(1)[0])


class SeededEpisodes(gymnasium.Wrapper):
    """Seeds each episode by its number, whatever seed `reset` is given.

    A vector env resets its envs by itself, so its owner steers those resets through two attributes.
    """

    next_options: dict[str, Any] | None = None  # for the next reset alone
    holds_reset = False  # While it is set, `reset` leaves the env alone, and `replay` starts the next episode.

    def __init__(self, env: gymnasium.Env, seed: int, index: int, stream: int = TRAINING) -> None:
        super().__init__(env)
        self._stream, self._episode = (seed, stream, index), 0

    def reset(self, **_: Any) -> Any:
        """Starts the next episode. A reset that is held repeats the last one's result as a placeholder."""
        if not self.holds_reset:
            extra = {"options": self.next_options} if self.next_options else {}  # Some envs' reset takes no options.
            self._start = self.env.reset(seed=episode_seed(*self._stream, self._episode), **extra)
            self._episode, self.next_options = self._episode + 1, None
        return self._start

    def replay(self, episode: int, options: dict[str, Any] | None, actions: list[np.ndarray]) -> Any:
        """Plays `actions` in that episode. Gives the last observation, or None if the env ends or raises first."""
        self._episode, self.next_options, self.holds_reset = episode, options, False
        observation, _ = self.reset()
        for action in actions:
            try:
                observation, _, terminated, truncated, _ = self.env.step(action)
            except GraphTooLarge:
                raise
            except Exception:  # The env may be in another state now, in which this action is not valid.
                return None
            if terminated or truncated:
                return None
        return observation
