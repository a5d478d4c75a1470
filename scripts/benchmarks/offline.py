"""Training on a dataset alone: play in FetchPickAndPlace, and two of OGBench's tasks on data that we make its way."""

import contextlib
import functools
import io
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from demos import DATASETS, FETCH, SEEDS, fetch_dataset
from harness import FIRST_JUDGED_SEED, RUNS, judge, policy_of, run_parts, table

import graphher_cli
from graphher_cli.envs.factory import make_env

MAZE, CUBE = "ogbench:pointmaze-giant-v0", "ogbench:cube-single-v0"
TASKS, EPISODES_PER_TASK = range(1, 6), 20
Step = tuple[np.ndarray, np.ndarray]  # an observation, and the action that was taken on it


def stitching(env: Any) -> Iterator[Step]:
    """OGBench's `stitch`: from any cell to one that is 4 cells away, with noise of 0.5 on each action."""
    maze = env.unwrapped
    cells = [tuple(cell) for cell in np.argwhere(maze.maze_map == 0)]
    start = cells[np.random.randint(len(cells))]
    ends = np.argwhere(maze.get_oracle_subgoal(*[maze.ij_to_xy(start)] * 2)[1] == 4)
    end = tuple(ends[np.random.randint(len(ends))])
    observation, _ = env.reset(options={"task_info": {"init_ij": start, "goal_ij": end}})
    next_cell = functools.cache(lambda cell: maze.get_oracle_subgoal(maze.ij_to_xy(cell), maze.cur_goal_xy)[0])
    for _ in range(201):
        way = next_cell(maze.xy_to_ij(observation)) - observation
        action = np.random.normal(way / (np.linalg.norm(way) + 1e-6), 0.5).clip(-1, 1)
        yield observation, action
        observation = env.step(action)[0]


def playing(env: Any) -> Iterator[Step]:
    """OGBench's `play`: its own open-loop oracle carries the cube to one random place after another."""
    from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle

    oracle, (observation, info) = CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5), env.reset()
    oracle.reset(observation, info)
    for _ in range(1001):
        action = np.clip(oracle.select_action(observation, info), -1, 1)
        yield observation, action
        observation, *_, info = env.step(action)
        if oracle.done:
            oracle.reset(*env.unwrapped.set_new_target(p_stack=0))


def ogbench_dataset(env_id: str, episode: Callable[[Any], Iterator[Step]], count: int, **kwargs: Any) -> Path:
    """A file in OGBench's layout. All seeds share it, as they share a published one."""
    path = DATASETS / f"{episode.__name__}{count}.npz"
    if not path.exists():
        env = gymnasium.make(env_id, max_episode_steps=-1, terminate_at_goal=False, **kwargs)
        np.random.seed(0)
        env.reset(seed=0)
        episodes = [list(episode(env)) for _ in range(count)]
        observations, actions = (np.float32([step[part] for one in episodes for step in one]) for part in (0, 1))
        terminals = np.concatenate([np.arange(len(one)) == len(one) - 1 for one in episodes])
        DATASETS.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, observations=observations, actions=actions, terminals=terminals)
    return path


def ogbench_success(env_id: str, run: Path) -> float:
    """OGBench's measure: the share of episodes that reach their goal, over its five tasks."""
    env, act, reached = make_env(env_id), graphher_cli.load(run, model="latest").controller(), 0
    for number, task in enumerate([*TASKS] * EPISODES_PER_TASK):
        observation, info = env.reset(seed=FIRST_JUDGED_SEED + number, options={"task_id": task})
        act.reset()
        ended = False
        while not ended:
            observation, _, terminated, truncated, info = env.step(act(observation, info))
            ended = terminated or truncated
        reached += bool(info["success"])
    return reached / (len(TASKS) * EPISODES_PER_TASK)


def measure(name: str, seed: int, overrides: Sequence[str], success: Callable[[Path], float], stage: str) -> list[Any]:
    """The success after one more `stage` of a run, and that command's CPU seconds, its checks and loading included."""
    run = RUNS / name / f"seed{seed}"
    log = run.with_name(f"{run.name} {stage}.json")
    if not log.exists():
        start = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()):
            graphher_cli.train([*overrides, stage, f"seed={seed}", f"run_dir={run}", "eval.episodes=0"])
        seconds = time.process_time() - start
        log.write_text(json.dumps([success(run), seconds]))
    return json.loads(log.read_text())


def report(name: str, overrides: Callable[[int], list[str]], success: Callable[[Path], float], *stages: str) -> None:
    rows = []
    for stage in stages:
        results = [measure(name, seed, overrides(seed), success, stage) for seed in SEEDS]
        shares = ", ".join(f"{100 * share:.0f}" for share, _ in results)
        rows.append([stage, f"{shares}%", ", ".join(f"{seconds:.0f}" for _, seconds in results) + " s"])
    table([name, "Success, by seed", "CPU time"], rows)


def fetch_play() -> None:
    """It then goes on online, and is judged again."""

    def overrides(seed: int) -> list[str]:
        return ["env=fetch_pick_and_place", f"demos.source={fetch_dataset('playing', seed)}", "offline.updates=30000"]

    def success(run: Path) -> float:
        return judge(policy_of(run), make_env(FETCH)).success

    report("offline_fetch", overrides, success, "total_steps=0", "total_steps=2000")


def giant_stitch() -> None:
    task = ["env=gym", f"env.id={MAZE}", "env.goal={achieved:[0,1],desired:{info:goal},tolerance:1}", "planner=graph"]
    task += [f"demos.source={ogbench_dataset(MAZE, stitching, 1000)}"]
    report("offline_stitch", lambda _: task, functools.partial(ogbench_success, MAZE), "offline.updates=3000")


def cube_play() -> None:
    task = ["env=ogbench_cube", f"demos.source={ogbench_dataset(CUBE, playing, 200, mode='data_collection')}"]
    report("offline_cube", lambda _: task, functools.partial(ogbench_success, CUBE), "offline.updates=100000")


if __name__ == "__main__":
    run_parts(__doc__, fetch_play, giant_stitch, cube_play)
