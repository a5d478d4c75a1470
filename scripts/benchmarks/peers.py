"""Training to the pass mark, beside SBX, which is SB3 on JAX.

It needs `pip install -c constraints.txt sbx-rl`. Everything takes turns on one core, and is timed in CPU seconds.
"""

import os

import sbx
from harness import Ours, Peer, median, run_parts, save_curves, steps_of, stock_her, table
from reach import ENV_ID, ZOO

from graphher_cli.envs.factory import make_env

ZOO_PUSH = {"batch_size": 2048, "gamma": 0.95, "learning_rate": 1e-3, "tau": 0.05}
PEER_SECONDS = 600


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
    run_parts(__doc__, reach, panda_push)
