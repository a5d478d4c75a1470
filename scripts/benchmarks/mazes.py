"""Far goals in mazes, with the planner and without it, and the time that planning takes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
from harness import FIRST_JUDGED_SEED, Ours, run_parts, table

import graphher_cli
from graphher_cli.envs.factory import make_env
from graphher_cli.planner.navigator import Navigator
from graphher_cli.planner.planner import Planner
from graphher_cli.training.trainer import Trainer

SEEDS = range(10, 13)  # Seed 0 chose the presets.
AT_ONCE = 25  # So many episodes share each pass of the policy.
CORRIDOR = [
    [{"#": 1, ".": 0}.get(cell, cell) for cell in row]
    for row in (
        "#########",
        "#r......#",
        "#######.#",
        "#.......#",
        "#.#######",
        "#.......#",
        "#######.#",
        "##g.....#",
        "#########",
    )
]
GIANT_ID = "ogbench:pointmaze-giant-v0"
GIANT = ["env=point_maze_large", f"env.id={GIANT_ID}", "env.goal={achieved:[0,1],desired:{info:goal},tolerance:1.0}"]


class FiveTasks(gymnasium.Wrapper):
    """An OGBench maze as a goal env, whose seed also chooses the task."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        np.random.seed(seed)  # OGBench draws from the global generator.
        position, info = self.env.reset(seed=seed, options={"task_id": seed % 5 + 1})
        self._goal = info["goal"]
        return self._with_goals(position), info

    def step(self, action: Any) -> Any:
        position, *rest = self.env.step(action)
        return self._with_goals(position), *rest

    def _with_goals(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return {"observation": position, "achieved_goal": position, "desired_goal": self._goal}


def judge(run: Ours, envs: Sequence[gymnasium.Env], episodes: int) -> tuple[float, float]:
    """The shares of episodes that reach their goal, and that end there."""
    agent, flags = graphher_cli.load(run.folder, model="latest"), []
    for first in range(FIRST_JUDGED_SEED, FIRST_JUDGED_SEED + episodes, len(envs)):
        observations, state = [env.reset(seed=first + row)[0] for row, env in enumerate(envs)], None
        playing: dict[int, list[bool]] = {row: [] for row in range(len(envs))}
        flags += playing.values()
        while playing:
            actions, state = agent.predict(observations, state, deterministic=True)
            for row in list(playing):
                observations[row], _, terminated, truncated, info = envs[row].step(actions[row])
                playing[row].append(bool(info["success"]))
                if terminated or truncated:
                    del playing[row]
    return float(np.mean([any(one) for one in flags])), float(np.mean([one[-1] for one in flags]))


def compare(
    name: str,
    make: Callable[[], gymnasium.Env],
    overrides: Sequence[str],
    checkpoints: Sequence[int],
    bar: float,
    episodes: int = 100,
    seeds: Iterable[int] = SEEDS,
) -> None:
    """Trains each seed to the first checkpoint at which it reaches `bar`, and its control for the same steps."""
    envs, rows = [make() for _ in range(AT_ONCE)], []
    for seed in seeds:
        for planner in ("graph", "null"):
            run = Ours(f"{name}_{planner}", seed, envs[0], [*overrides, f"planner={planner}"])
            for steps in checkpoints if planner == "graph" else [rows[-1][2]]:
                if run.curve and run.curve[-1].steps > steps:  # The stored run has gone further.
                    continue
                point = run.cost(steps)
                reached, ended = judge(run, envs, episodes)
                if reached >= bar:
                    break
            rows.append([planner, seed, point.steps, f"{point.cpu_seconds:.0f} s", f"{reached:.0%}", f"{ended:.0%}"])
    table([f"{name}: planner", "Seed", "Steps", "CPU time", "Reached", "Ended there"], rows)


def large() -> None:
    compare("large_maze", partial(make_env, "PointMaze_Large_Diverse_GR-v3"), ["env=point_maze_large"], [30_000], 0.95)


def corridor() -> None:
    make = partial(make_env, "PointMaze_UMaze-v3", {"maze_map": CORRIDOR}, 1200)
    overrides = ["env=point_maze_large", "env.id=PointMaze_UMaze-v3", "env.max_episode_steps=1200"]
    overrides.append(f"env.kwargs.maze_map={CORRIDOR}".replace(" ", ""))
    compare("corridor", make, overrides, range(30_000, 150_001, 30_000), 0.9, episodes=50)


def giant() -> None:
    compare("giant_maze", lambda: FiveTasks(make_env(GIANT_ID)), GIANT, range(50_000, 300_001, 25_000), 0.9)


def ant() -> None:
    make = partial(make_env, "AntMaze_UMaze-v5")
    compare("ant_maze", make, ["env=ant_maze"], [80_000], 0.5, episodes=50, seeds=SEEDS[:1])


def planning_time() -> None:
    """Planning's share of a run's next 10,000 training steps, and of the steps of its controller."""
    seconds: Counter[str] = Counter()

    def timed(owner: type, method: str, name: str) -> Any:
        original = getattr(owner, method)

        def call(*arguments: Any) -> Any:
            started = time.process_time()
            result = original(*arguments)
            seconds[name] += time.process_time() - started
            return result

        return mock.patch.object(owner, method, call)

    rows = []
    for name, env_id, overrides, steps in (
        ("large_maze", "PointMaze_Large_Diverse_GR-v3", ["env=point_maze_large"], 20_000),
        ("fine_giant_maze", GIANT_ID, [*GIANT, "planning.spacing=0.55", "planning.lookahead=4"], 60_000),
    ):
        env = make_env(env_id)
        run = Ours(f"{name}_timed", SEEDS[0], env, overrides)
        steps = run.cost(steps).steps if not run.curve else run.curve[-1].steps
        seconds.clear()
        with timed(Planner, "guide", "plan"), timed(Planner, "update", "plan"), timed(Trainer, "_train", "train"):
            run.cost(steps + 10_000)
        agent, started, taken = graphher_cli.load(run.folder, model="latest"), time.process_time(), 0
        with timed(Navigator, "guide", "guide"):
            for seed in range(10):
                act, (observation, info), ended = agent.controller(), env.reset(seed=seed), False
                while not (ended or info.get("success")):
                    observation, _, terminated, truncated, info = env.step(act(observation, info))
                    ended, taken = terminated or truncated, taken + 1
        cells = [
            f"{1e6 * part / count:.0f} of {1e6 * whole / count:.0f} µs, {part / whole:.1%}"
            for part, whole, count in (
                (seconds["plan"], seconds["train"], 10_000),
                (seconds["guide"], time.process_time() - started, taken),
            )
        ]
        rows.append([name, len(agent.navigator.graph.points), *cells])
    table(["Planning in a step", "Nodes", "Training", "Controller"], rows)


if __name__ == "__main__":
    run_parts(__doc__, large, corridor, giant, ant, planning_time)
