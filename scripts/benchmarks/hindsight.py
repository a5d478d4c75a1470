"""Hindsight on bit flipping, the U-maze, parking and HandReach."""

import stable_baselines3 as sb3
from harness import Ours, Peer, percentages, preset_steps, run_parts, save_curves, stock_her, table

from graphher_cli.envs.factory import make_env

SEEDS = range(3)
MAZE_SEEDS = range(10, 13)  # Lower seeds helped to choose that preset.


def bit_flip() -> None:
    env, steps, runs, rows = make_env("graphher/BitFlip-v0"), preset_steps("env=bit_flip"), [], []
    for name, overrides in (("her", []), ("no_her", ["buffer.n_sampled_goal=0"])):
        seeds = [Ours(f"bit_flip_{name}", seed, env, ["env=bit_flip", "buffer=her", *overrides]) for seed in SEEDS]
        rows.append([name, percentages(run.at(steps) for run in seeds)])
        runs += seeds
    table(["20 bits, DQN", f"Success at {steps:,} steps"], rows)
    save_curves("bit_flip", runs)


def point_maze() -> None:
    steps, runs, rows = preset_steps("env=point_maze"), [], []
    for name, continuing in (("continuing", True), ("ending", False)):
        env = make_env("PointMaze_UMaze-v3", {"continuing_task": continuing})
        overrides = ["env=point_maze", "buffer=her", f"env.kwargs.continuing_task={continuing}"]
        seeds = [Ours(f"point_maze_{name}", seed, env, overrides) for seed in MAZE_SEEDS]
        rows.append([name, percentages(run.at(steps) for run in seeds)])
        runs += seeds
    table(["U-maze", f"Success at {steps:,} steps"], rows)
    save_curves("point_maze", runs)


def at_equal_time(task: str, env_id: str, checkpoints: list[int], episodes: int, **peer_arguments: object) -> None:
    env = make_env(env_id)
    ours = Ours(task, 0, env, [f"env={task}", "buffer=her"])
    peer, rows = Peer(f"{task}_sb3", 0, env, stock_her(sb3.SAC, env_id, **peer_arguments)), []
    for steps in checkpoints:
        mine = ours.at(steps, episodes)
        theirs = peer.after(mine.cpu_seconds, episodes)
        rows.append([f"{mine.cpu_seconds:.0f} s", *(f"{p.success:.0%} at {p.steps:,} steps" for p in (mine, theirs))])
    table([f"{task}, CPU time", "graphher", "SB3 SAC+HER"], rows)
    save_curves(task, [ours, peer])


def parking() -> None:
    run = Ours("parking", 0, make_env("highway_env:parking-v0"), ["env=parking", "buffer=her"])
    point = run.at(preset_steps("env=parking"), episodes=30)
    table(["parking", f"Success at {point.steps:,} steps"], [["", percentages([point])]])
    save_curves("parking", [run])


def hand_reach() -> None:
    """The peer has RL Zoo's FetchReach values, with SB3's default 2×256 network."""
    zoo = {"normalise": True, "gamma": 0.95, "learning_rate": 1e-3, "learning_starts": 1000}
    at_equal_time("hand_reach", "HandReach-v3", [10_000, 20_000, 30_000], 50, **zoo)


if __name__ == "__main__":
    run_parts(__doc__, bit_flip, point_maze, parking, hand_reach)
