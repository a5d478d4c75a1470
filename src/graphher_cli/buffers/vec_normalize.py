"""An episode's last observation as the env gave it, from under a user's `VecNormalize`.

SB3 hands buffers every other observation raw, but this one normalised, clipped and scaled back. Clipping does no harm
to what only the networks read, since they get it clipped again. It does to the goals, from which rewards are computed.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnv, VecMonitor, unwrap_vec_normalize

from graphher_cli.errors import UsageError
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import GOAL_KEYS

LAST = "terminal_observation"


def raw_last_observation(envs: VecEnv, index: int, info: dict[str, Any], given: Arrays) -> Arrays | None:
    """The observation that ended an episode of env `index`, as a batch of one. SB3 has `given` that of every env.

    None means that a time-out's goals were clipped in a worker, so that its step must be left out.
    """
    if (normaliser := unwrap_vec_normalize(envs)) is None or not normaliser.norm_obs:
        return {key: values[index : index + 1] for key, values in given.items()}
    inner = normaliser.venv
    while isinstance(inner, VecMonitor | VecCheckNan):
        inner = inner.venv
    if isinstance(inner, DummyVecEnv) and LAST in inner.buf_infos[index]:
        raw = inner.buf_infos[index][LAST]
    else:  # The raw observation stayed in a worker, so the normalisation has to be undone.
        raw = dict(normaliser.unnormalize_obs(info[LAST]))
        for key in normaliser.norm_obs_keys or ():
            if key in GOAL_KEYS and np.abs(info[LAST][key]).max() >= normaliser.clip_obs:
                if info.get("TimeLimit.truncated"):
                    return None
                raise UsageError(  # Without its endings, the learner would not know what they cost.
                    f"VecNormalize clipped the '{key}' with which an episode terminated, and the raw one stayed in "
                    "the worker. Raise clip_obs, or use DummyVecEnv."
                )
            whole = np.rint(raw[key])  # Rewards may compare whole numbers for equality.
            raw[key] = np.where(np.abs(raw[key] - whole) <= 1e-6 * (1 + np.abs(whole)), whole, raw[key])
    return {key: np.array([raw[key]], values.dtype) for key, values in given.items()}
