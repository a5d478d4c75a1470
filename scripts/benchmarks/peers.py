"""Speed beside SB3 and SBX, which is SB3 on JAX: one update, and training to the pass mark.

It needs `pip install -c constraints.txt sbx-rl`. Everything takes turns on one core, and is timed in CPU seconds.
"""

import os
import time
from functools import partial
from typing import Any

import jax
import numpy as np
import sbx
import stable_baselines3 as sb3
from harness import Ours, Peer, median, run_parts, save_curves, steps_of, stock_her, table
from reach import ENV_ID, ZOO

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.factory import make_env

BATCH, UPDATES, ROUNDS = 256, 50, 25
STOCK_UPDATES = 6  # SB3 samples for each update apart, so a shorter series costs it nothing.
ZOO_PUSH = {"batch_size": 2048, "gamma": 0.95, "learning_rate": 1e-3, "tau": 0.05}
PEER_SECONDS = 600


def ready(algorithm: Any, buffer_class: Any, width: int, depth: int) -> Any:
    arguments = {"buffer_size": 10_000, "learning_starts": 500, "policy_kwargs": {"net_arch": [width] * depth}}
    env = make_env("FetchPush-v4")
    return algorithm("MultiInputPolicy", env, replay_buffer_class=buffer_class, seed=0, **arguments).learn(500)


def seconds(model: Any, updates: int) -> float:
    start = time.process_time()
    model.train(updates, BATCH)
    jax.block_until_ready(getattr(model.policy, "qf_state", None))  # JAX returns before its work is done.
    return (time.process_time() - start) / updates


def update() -> None:
    """One update with its sampling, for the same algorithm, network and batch."""
    rows = []
    for name in ("TD3", "SAC"):
        for depth, width in ((2, 64), (3, 128), (2, 256)):
            arms = (
                partial(seconds, ready(getattr(sb3, name), sb3.HerReplayBuffer, width, depth), STOCK_UPDATES),
                partial(seconds, ready(getattr(sbx, name), sb3.HerReplayBuffer, width, depth), UPDATES),
                partial(seconds, ready(getattr(algorithms, name), HindsightReplayBuffer, width, depth), UPDATES),
            )
            rounds = [[arm() for arm in arms] for _ in range(2 + ROUNDS)][2:]  # SBX compiles in the first two.
            times = (f"{taken * 1e3:.2f} ms" for taken in np.median(rounds, axis=0))
            # Each ratio is taken within a round, since the machine's speed drifts between rounds.
            stock, compiled, _ = np.median([np.divide(taken, taken[-1]) for taken in rounds], axis=0)
            rows.append([f"{name} {depth}×{width}", *times, f"{stock:.1f}×", f"{compiled:.2f}×"])
    table(["Update", "SB3", "SBX", "graphher", "Faster than SB3", "Faster than SBX"], rows)


def reach() -> None:
    """SBX compiles once in a process, so its median leaves that out."""
    env, seeds, rows = make_env(ENV_ID), range(5), []
    compiled = stock_her(sbx.SAC, ENV_ID, normalise=True, policy_kwargs={"net_arch": [64, 64]}, **ZOO)
    peers = [Peer("reach_sbx", seed, env, compiled) for seed in seeds]
    ours = [Ours("reach_speed", seed, env, ["env=fetch_reach", "buffer=her"]) for seed in seeds]
    for name, runs, checks in (("SBX", peers, range(2000, 10_001, 250)), ("graphher", ours, range(200, 2001, 50))):
        points = [run.first(0.95, checks) for run in runs]
        rows.append([name, steps_of(points), f"{median(points, 'cpu_seconds'):.2f} s"])
    table(["FetchReach to 95%", "Steps", "Median CPU time"], rows)
    save_curves("fetch_reach_sbx", peers)


def panda_push() -> None:
    env_id = "panda_gym:PandaPush-v3"
    env = make_env(env_id)
    ours = Ours("scene_panda_push", 0, env, [f"env.id={env_id}", "buffer=her"])
    peer = Peer("panda_push_sbx", 0, env, stock_her(sbx.TQC, env_id, policy_kwargs={"net_arch": [512] * 3}, **ZOO_PUSH))
    points = {"graphher": ours.first(0.9, range(3500, 15_000, 1000)), "SBX TQC+HER": peer.after(PEER_SECONDS)}
    rows = [[name, f"{p.steps:,}", f"{p.cpu_seconds:.0f} s", f"{p.success:.0%}"] for name, p in points.items() if p]
    table(["PandaPush, seed 0", "Steps", "CPU time", "Success"], rows)


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX sizes its thread pool by this at its first call.
    run_parts(__doc__, update, reach, panda_push)
