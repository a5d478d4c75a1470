"""One update, sampling included, beside stock SB3 with the same algorithm, network and batch."""

from functools import partial
from typing import Any

import stable_baselines3 as sb3
import torch
from harness import per_call, table
from torch.utils.flop_counter import FlopCounterMode

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.factory import make_env

BATCH, UPDATES = 256, 50


def ready(algorithm: Any, buffer_class: Any, width: int) -> Any:
    arguments = {"buffer_size": 10_000, "learning_starts": 500, "policy_kwargs": {"net_arch": [width, width]}}
    model = algorithm(
        "MultiInputPolicy", make_env("FetchPush-v4"), replay_buffer_class=buffer_class, seed=0, **arguments
    )
    return model.learn(500)


def main() -> None:
    square = torch.randn(1024, 1024)
    peak = 2 * 1024**3 / per_call(partial(torch.mm, square, square), repeats=3)[0]
    rows = []
    for name in ("DDPG", "TD3", "SAC"):
        for width in (64, 256):
            peer = ready(getattr(sb3, name), sb3.HerReplayBuffer, width)
            ours = ready(getattr(algorithms, name), HindsightReplayBuffer, width)
            theirs, mine = per_call(
                *(partial(model.train, UPDATES, BATCH) for model in (peer, ours)), repeats=1, rounds=5
            )
            with FlopCounterMode(display=False) as counter:
                ours.train(2, BATCH)
            share = counter.get_total_flops() / 2 / (mine / UPDATES) / peak
            times = (f"{seconds / UPDATES * 1e3:.2f} ms" for seconds in (theirs, mine))
            rows.append([f"{name} 2×{width}", *times, f"{theirs / mine:.1f}×", f"{share:.0%}"])
    table(["Update", "SB3", "graphher", "Ratio", f"Share of the matmul peak ({peak / 1e9:.0f} GFLOP/s)"], rows)


if __name__ == "__main__":
    main()
