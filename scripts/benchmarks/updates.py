"""The CPU time of one update with its sampling, beside SBX (SB3 on JAX), SB3, plain autograd and `torch.compile`.

It needs `pip install -c constraints.txt sbx-rl`. Everything takes turns on one core.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import sbx
import stable_baselines3 as sb3
import torch
from harness import run_parts, table
from torch.nn.functional import mse_loss

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.factory import make_env

BATCH, UPDATES, ROUNDS = 256, 50, 15
STOCK_UPDATES = 6  # SB3 samples for each update apart, so a shorter series costs it nothing.
SIZES = ((2, 64), (3, 128), (2, 256))


class OwnTerm:
    """The loss term of docs/extending.md."""

    cloning_weight = 0.1

    def actor_loss(self, batch: Any, actions: torch.Tensor, *others: Any) -> Any:
        loss, metrics = super().actor_loss(batch, actions, *others)  # type: ignore[misc]
        cloning = mse_loss(actions, batch.actions)
        return loss + self.cloning_weight * cloning, metrics | {"cloning_loss": cloning}


def ready(algorithm: Any, depth: int, width: int, **attributes: Any) -> Any:
    """A model whose buffer holds ten episodes of FetchPush."""
    buffer = HindsightReplayBuffer if issubclass(algorithm, algorithms.TD3 | algorithms.SAC) else sb3.HerReplayBuffer
    arguments = {"buffer_size": 10_000, "learning_starts": 500, "policy_kwargs": {"net_arch": [width] * depth}}
    model = algorithm("MultiInputPolicy", make_env("FetchPush-v4"), replay_buffer_class=buffer, seed=0, **arguments)
    vars(model).update(attributes)
    return model.learn(500)


def seconds(model: Any, updates: int = UPDATES) -> float:
    start = time.process_time()
    model.train(updates, BATCH)
    jax.block_until_ready(getattr(model.policy, "qf_state", None))  # JAX returns before its work is done.
    return (time.process_time() - start) / updates


def compared(arms: list[Callable[[], float]]) -> list[str]:
    """Each arm's time, and its speed as a multiple of the first's."""
    rounds = np.array([[arm() for arm in arms] for _ in range(2 + ROUNDS)][2:])  # Compiling is over after two.
    # Each ratio is taken within a round, since the machine's speed drifts between rounds.
    times, speeds = np.median(rounds, axis=0), np.median(rounds[:, :1] / rounds, axis=0)
    return [f"{taken * 1e3:.2f} ms, {speed:.2f}×" for taken, speed in zip(times, speeds, strict=True)]


def peers() -> None:
    """The same algorithm, network and batch in SBX, in graphher without and with a user's loss term, and in SB3."""
    rows = []
    for name in ("TD3", "SAC"):
        ours = getattr(algorithms, name)
        for size in SIZES:
            kinds = (getattr(sbx, name), ours, type("Own", (OwnTerm, ours), {}))
            arms = [partial(seconds, ready(kind, *size)) for kind in kinds]
            arms.append(partial(seconds, ready(getattr(sb3, name), *size), STOCK_UPDATES))
            rows.append(["{} {}×{}".format(name, *size), *compared(arms)])
    table(["Update", "SBX", "graphher", "With a user's term", "SB3"], rows)


def autograd() -> None:
    """The same losses replayed, under autograd, and under `torch.compile`, which needs a C++ compiler."""
    rows = []
    for name in ("TD3", "SAC"):
        for size in SIZES[:2]:
            models = [ready(getattr(algorithms, name), *size, fast_losses=fast) for fast in (True, None, None)]
            compiled = models[-1]
            torch.compiler.reset()
            for method in ("critic_loss", "actor_loss", *["sample_actions"] * (name == "SAC")):
                setattr(compiled, method, torch.compile(getattr(compiled, method)))
            first = seconds(compiled, 4) * 4
            rows.append(
                ["{} {}×{}".format(name, *size), *compared([partial(seconds, own) for own in models]), f"{first:.0f} s"]
            )
    table(["Update", "Replayed", "Autograd", "torch.compile", "Compiling"], rows)


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX sizes its thread pool by this at its first call.
    torch.set_num_threads(1)
    run_parts(__doc__, peers, autograd)
