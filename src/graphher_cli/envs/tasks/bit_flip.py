"""Bit flipping, the task from the HER paper (arXiv 1707.01495) that exploration alone cannot solve."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.envs.tasks.common import BLUE, FAINT, GREEN, ORANGE, Canvas, DrawnEnv
from graphher_cli.errors import UsageError

MAX_BITS = 10_000


class BitFlipEnv(DrawnEnv):
    """Flip one bit a step until the state equals the goal, within `n_bits` steps."""

    def __init__(self, n_bits: int = 20, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if not isinstance(n_bits, Integral) or not 1 <= n_bits <= MAX_BITS:
            raise UsageError(f"n_bits is {n_bits!r}. Give a positive integer of at most {MAX_BITS:,}.")
        self.n_bits: int = int(n_bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(self.n_bits) for key in keys})
        self.action_space = spaces.Discrete(self.n_bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Draws a random state, and a goal that differs from it."""
        super().reset(seed=seed)
        self._bits = self._goal = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        while np.array_equal(self._bits, self._goal):
            self._goal = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        self._steps = 0
        self.show()
        return self._observe(), {"is_success": False}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Flips the bit whose index is `action`."""
        if not 0 <= action < self.n_bits:
            raise UsageError(f"The action is {action}. Choose a bit from 0 to {self.n_bits - 1}.")
        self._bits[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._bits, self._goal, None))
        truncated = not success and self._steps >= self.n_bits
        self.show()
        return self._observe(), success - 1.0, success, truncated, {"is_success": success}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """Whether all bits match the goal. Takes batches."""
        return np.equal(achieved_goal, desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """Gives 0 where all bits match the goal and -1 elsewhere. Takes batches."""
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(np.float32) - 1

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def draw(self) -> Canvas:
        """A dot per bit, blue when set, in a ring that is green where the bit matches the goal."""
        columns = math.ceil(math.sqrt(self.n_bits))
        rows = math.ceil(self.n_bits / columns)
        canvas = Canvas(((columns - 1) / 2, (1 - rows) / 2), columns / 2 + 0.25)
        for index, (bit, goal) in enumerate(zip(self._bits, self._goal, strict=True)):
            place = (index % columns, -(index // columns))
            canvas.dot(place, 0.28 * canvas.pixels_per_unit, BLUE if bit else FAINT)
            canvas.dot(place, 0.4 * canvas.pixels_per_unit, GREEN if bit == goal else ORANGE, filled=False)
        return canvas
