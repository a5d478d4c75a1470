"""Demonstrations: FetchPickAndPlace from scripted ones, a round trip on a graph task, and loading a large dataset."""

import itertools
import json
import math
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
from harness import ROOT, RUNS, Ours, median, percentages, preset_steps, run_parts, save_curves, steps_of, table
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from graphher_cli.cli.main import exit_status
from graphher_cli.demos import write_dataset
from graphher_cli.envs.factory import make_env

sys.path.append(str(ROOT / "tests"))
from cube_controller import TowerBuilder

SEEDS = range(5)
DATASETS = RUNS / "datasets"
FETCH = "FetchPickAndPlace-v4"
PLAIN_HER = ("env=fetch_pick_and_place", "buffer=her", "experiment=plain_her")
# The critic's share of the actor's loss vanishes beside this weight, and no real step is learnt from.
CLONING_ALONE = ("demos.cloning=1e6", "demos.return_filter=false", "demos.pretrain_updates=5000")


def pick_and_place(observation: dict[str, np.ndarray]) -> np.ndarray:
    """Goes above the block, down around it, grips it, and carries it to the goal."""
    to_block, fingers = observation["observation"][6:9], observation["observation"][9:11].sum()
    if np.linalg.norm(to_block) > 0.015:
        move, grip = to_block + np.array([0, 0, 0.05 * (np.linalg.norm(to_block[:2]) > 0.015)]), 1.0
    elif fingers > 0.055:
        move, grip = to_block, -1.0
    else:
        move, grip = observation["desired_goal"] - observation["achieved_goal"], -1.0
    return np.append(10 * move, grip).clip(-1, 1).astype(np.float32)


class Demonstrator:
    """The script, but with random actions throughout the episodes that `at_random` marks in turn."""

    def __init__(self, at_random: Iterable[bool], seed: int) -> None:
        self._turns, self._rng = itertools.cycle(at_random), np.random.default_rng(seed)

    def reset(self) -> None:
        self._at_random = next(self._turns)

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        return self._rng.uniform(-1, 1, 4).astype(np.float32) if self._at_random else pick_and_place(observation)


def fetch_dataset(name: str, seed: int) -> Path:
    """25 episodes. Of the `mixed` ones, 13 are random."""
    folder = DATASETS / f"{name}{seed}"
    if not (folder / "data").exists():
        at_random = {"scripted": [False], "mixed": [True, False], "random": [True]}[name]
        write_dataset(folder, make_env(FETCH), Demonstrator(at_random, seed), episodes=25, seed=seed)
    return folder


def tower_dataset(episodes: int, n_objects: int | Sequence[int] = 3, seed: int = 0) -> Path:
    """Scripted demonstrations for `env=fetch_stack`. A dataset that is already there is reused."""
    folder = DATASETS / f"towers{'to'.join(map(str, np.ravel(n_objects)))}_{episodes}_{seed}"
    if not (folder / "data").exists():
        env = make_env("graphher/FetchStack-v0", {"n_objects": n_objects})
        write_dataset(folder, env, TowerBuilder(), episodes, seed)
    return folder


def fetch_runs(name: str, dataset: str | None, more: Sequence[str] = ()) -> list[Ours]:
    env = make_env(FETCH)
    sources = [fetch_dataset(dataset, seed) if dataset else "null" for seed in SEEDS]
    return [Ours(name, seed, env, [*PLAIN_HER, f"demos.source={sources[seed]}", *more]) for seed in SEEDS]


def demonstrated(runs: Sequence[Ours]) -> str:
    return f"{max(json.loads((run.folder / 'run.json').read_text()).get('demo_steps', 0) for run in runs):,}"


def to_ninety(runs: Sequence[Ours], checks: Sequence[int]) -> None:
    points = [run.first(0.9, checks) for run in runs]
    row = [demonstrated(runs), steps_of(points), f"{median(points, 'steps'):,}"]
    table([runs[0].name, "Demonstrated steps", "Steps to 90%", "Median"], [["", *row]])
    save_curves(runs[0].name, runs)


def success_at(runs: Sequence[Ours], steps: int) -> None:
    results = percentages([run.at(steps) for run in runs])
    table([runs[0].name, "Demonstrated steps", f"Success at {steps:,} steps"], [["", demonstrated(runs), results]])
    save_curves(runs[0].name, runs)


def scripted() -> None:
    to_ninety(fetch_runs("demos_scripted", "scripted"), range(2500, 15_001, 2500))


def mixed() -> None:
    to_ninety(fetch_runs("demos_mixed", "mixed"), range(5000, 30_001, 5000))


def without() -> None:
    success_at(fetch_runs("demos_none", None), 15_000)


def cloning_alone() -> None:
    success_at(fetch_runs("demos_cloning_alone", "scripted", CLONING_ALONE), 1)


def round_trip() -> None:
    """Each seed learns from 25 episodes that one trained run has recorded. The learning rate does not decay."""
    env, task = make_env("graphher/SpringNetwork-v0"), ["env=spring_network", "buffer=her"]
    teacher, folder = Ours("demos_springs_teacher", 100, env, task), DATASETS / "springs"
    teacher.at(preset_steps(*task))
    if not (folder / "data").exists():
        assert exit_status(["record", str(teacher.folder), f"out={folder}", "episodes=25"]) == 0
    for name, source in (("demos_springs", folder), ("demos_springs_none", "null")):
        overrides = [*task, f"demos.source={source}", "algo.final_learning_rate=null"]
        to_ninety([Ours(name, seed, env, overrides) for seed in SEEDS], range(600, 9001, 600))


# Each runs in a process of its own, and prints its seconds and its peak memory.
MEASURED = """
import resource, sys, time
import minari
from graphher_cli.training import checks, demonstrations

def timed(function):
    def call(*arguments):
        global seconds
        start = time.process_time()
        result = function(*arguments)
        seconds = time.process_time() - start
        return result
    return call

seconds, (task, source) = 0, sys.argv[1:]
if task == "iterate":
    timed(lambda: sum(len(episode) for episode in minari.MinariDataset(source + "/data")))()
else:
    import graphher_cli, tempfile
    demonstrations.load_demonstrations = timed(demonstrations.load_demonstrations)
    with tempfile.TemporaryDirectory() as run:
        short = ["total_steps=50", "eval.episodes=0", "demos.pretrain_updates=10"]
        graphher_cli.train([*task.split(), *short, f"demos.source={source}", f"run_dir={run}"])
print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def measured(task: str, source: object) -> tuple[float, float]:
    result = subprocess.run([sys.executable, "-c", MEASURED, task, source], capture_output=True, text=True, check=True)
    seconds, peak = result.stdout.split()[-2:]
    return float(seconds), float(peak)


def million_steps(length: int) -> Path:
    """The scripted episodes over and over, joined into episodes of `length` steps."""
    folder = DATASETS / f"million{length}"
    if not folder.exists():
        small = minari.MinariDataset(fetch_dataset("scripted", 0) / "data")
        parts = itertools.cycle(list(small.storage.get_episodes(range(len(small)))))
        folder.mkdir()
        storage = MinariStorage.new(folder / "data", small.observation_space, small.action_space)
        storage.update_episodes(joined([next(parts) for _ in range(length // 50)]) for _ in range(10**6 // length))
        storage.update_metadata({"dataset_id": "million-v0", "minari_version": minari.__version__})
    return folder


def joined(parts: list[dict[str, Any]]) -> EpisodeBuffer:
    steps = {key: np.concatenate([part[key] for part in parts]) for key in ("actions", "rewards", "terminations")}
    states = {
        name: {key: np.concatenate([first[:1], *(p[name][key][1:] for p in parts)]) for key, first in group.items()}
        for name, group in parts[0].items()
        if name in ("observations", "infos")
    }
    return EpisodeBuffer(**steps, **states, truncations=np.arange(1, len(steps["rewards"]) + 1) == 50 * len(parts))


def loading() -> None:
    """The memory is that of a whole short run, with its own copy of the demonstrations and its checkpoint."""
    task = " ".join(PLAIN_HER)
    _, empty = measured(task, "null")
    rows = []
    for length in (50, 1000):
        folder = million_steps(length)
        size = math.fsum(path.stat().st_size for path in (folder / "data").iterdir())
        (theirs, _), (ours, peak) = measured("iterate", folder), measured(task, folder)
        times = [f"{theirs:.1f} s", f"{ours:.1f} s, or {ours / theirs:.2f}×"]
        rows.append(
            [length, *times, f"{size / 1e6:.0f} MB", f"{(peak - empty) / 1e6:.0f} MB, or {(peak - empty) / size:.2f}×"]
        )
    table(["Steps an episode", "Minari iterates", "graphher loads", "Stored", "Peak above an empty run"], rows)


if __name__ == "__main__":
    run_parts(__doc__, scripted, mixed, without, cloning_alone, round_trip, loading)
