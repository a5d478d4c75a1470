"""Recognises actions that say where the effector or the joints are to go, and not how far."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.scenes.scene import rounded
from graphher_cli.spaces.keys import GOAL_KEYS
from graphher_cli.training.probe import env_errors_explained

TRIALS, HELD_STEPS = 2, 12
TARGET_STEPS = TRIALS * HELD_STEPS
ARRIVED = 0.02  # of an action's range
STEP = 1 / 8  # of an action's range: the policy's longest step


def step_action(env: gymnasium.Env) -> tuple[dict[str, Any] | None, int]:
    """The arguments of the `step_action` piece if held actions bring columns to their own values, and the steps taken.

    A range that is symmetric and the same for all actions is taken to hold steps or forces, and costs no trial.
    """
    box, space = env.action_space, env.observation_space
    if type(box) is not spaces.Box or len(box.shape) != 1 or not box.is_bounded() or not isinstance(space, spaces.Dict):
        return None, 0
    keys = [k for k, leaf in space.items() if k not in GOAL_KEYS and type(leaf) is spaces.Box and len(leaf.shape) == 1]
    if not keys or len({*box.high, *-box.low}) == 1:
        return None, 0
    rng, span, misses, steps = np.random.default_rng(0), box.high - box.low, dict.fromkeys(keys, np.zeros(1)), 0
    with env_errors_explained(lambda: "in a trial that holds one action"):
        for trial in range(TRIALS):
            env.reset(seed=trial)
            target = (box.low + span * (0.5 + (-1) ** trial * rng.uniform(0.05, 0.2, span.shape))).astype(box.dtype)
            for _ in range(HELD_STEPS):
                observation, _, terminated, truncated, _ = env.step(target.copy())
                steps += 1
                if terminated or truncated:
                    break
            misses = {key: np.maximum(misses[key], np.abs(observation[key] - target[:, None])) for key in keys}
    arrived = {key: miss.min(1) < ARRIVED * span for key, miss in misses.items()}
    key = max(keys, key=lambda key: arrived[key].sum())
    columns = [int(row.argmin()) if arrived[key][action] else None for action, row in enumerate(misses[key])]
    arguments = {"key": key, "columns": columns, "step": [rounded(STEP * width, 3) for width in span]}
    return arguments if arrived[key].sum() > 1 else None, steps
