"""Demonstrations: FetchPickAndPlace from scripted ones, a round trip on a graph task, and loading a large dataset."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
from harness import RUNS, Ours, median, percentages, preset_steps, run_parts, save_curves, steps_of, table
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from graphher_cli.cli.main import exit_status
from graphher_cli.demos import write_dataset
from graphher_cli.demos.dataset import RawEpisode
from graphher_cli.demos.lerobot_writer import write_lerobot
from graphher_cli.envs.factory import make_env

SEEDS = range(1, 4)  # Cloning was tuned on seed 0.
DATASETS = RUNS / "datasets"
FETCH = "FetchPickAndPlace-v4"
ARRAY_BYTES = 10**6 * (25 + 3 + 3 + 4 + 1) * 4  # of 1M steps' observations, goals, actions and rewards in float32
PLAIN_HER = ("env=fetch_pick_and_place", "buffer=her", "experiment=plain_her")


def pick_and_place(observation: dict[str, np.ndarray]) -> tuple[str, np.ndarray]:
    """Goes above the block, down around it, grips it, and carries it to the goal. It also names the present move."""
    to_block, fingers = observation["observation"][6:9], observation["observation"][9:11].sum()
    if np.linalg.norm(to_block[:2]) > 0.015:
        name, move, grip = "approach", to_block + np.array([0, 0, 0.05]), 1.0
    elif np.linalg.norm(to_block) > 0.015:
        name, move, grip = "descend", to_block, 1.0
    elif fingers > 0.055:
        name, move, grip = "grip", to_block, -1.0
    else:
        name, move, grip = "carry", observation["desired_goal"] - observation["achieved_goal"], -1.0
    return name, np.append(10 * move, grip).clip(-1, 1)


class Demonstrator:
    """The script, in the ways that `kinds` names in turn, each for an episode.

    `pausing` holds still for 3 to 8 steps between moves, and `random` never follows the script. `playing` has noise,
    and carries the block to points of its own, a new one every 25 steps, whatever the goal is.
    """

    def __init__(self, kinds: Iterable[str], seed: int) -> None:
        self._kinds, self._rng = itertools.cycle(kinds), np.random.default_rng(seed)

    def reset(self) -> None:
        self._kind, self._step, self._pause = next(self._kinds), 0, 0
        self._moves, self._grip = ["approach"], 1.0

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        rng = self._rng
        if self._kind == "playing":
            if self._step % 25 == 0:
                self._point = rng.uniform([1.19, 0.6, 0.425], [1.49, 0.9, 0.425 + 0.45 * rng.integers(2)])
            self._step, observation = self._step + 1, observation | {"desired_goal": self._point}
        move, action = pick_and_place(observation)
        if self._kind == "pausing" and move not in self._moves and not self._pause:
            self._moves, self._pause = [*self._moves, move], rng.integers(3, 9)
        if self._pause:
            self._pause, action = self._pause - 1, np.array([0, 0, 0, self._grip])
        self._grip = action[3]
        if self._kind == "playing":
            action = action + rng.normal(0, 0.2, 4)
        return (rng.uniform(-1, 1, 4) if self._kind == "random" else action.clip(-1, 1)).astype(np.float32)


def fetch_dataset(kinds: str, seed: int) -> Path:
    """25 episodes of the `kinds` that are joined by `_`, in turn. Play has 300."""
    folder = DATASETS / f"{kinds}{seed}"
    if not (folder / "data").exists():
        episodes = 300 if kinds == "playing" else 25
        write_dataset(folder, make_env(FETCH), Demonstrator(kinds.split("_"), seed), episodes, seed)
    return folder


def fetch_runs(name: str, dataset: str | None, more: Sequence[str] = ()) -> list[Ours]:
    env = make_env(FETCH)
    sources = {seed: fetch_dataset(dataset, seed) if dataset else "null" for seed in SEEDS}
    return [Ours(name, seed, env, [*PLAIN_HER, f"demos.source={sources[seed]}", *more]) for seed in SEEDS]


def demonstrated(runs: Sequence[Ours]) -> str:
    return f"{max(json.loads((run.folder / 'run.json').read_text()).get('demo_steps', 0) for run in runs):,}"


def to_ninety(runs: Sequence[Ours], checks: Sequence[int]) -> None:
    points = [run.first(0.9, checks) for run in runs]
    row = [demonstrated(runs), steps_of(points), f"{median(points, 'steps'):,}"]
    table([runs[0].name, "Demonstrated steps", "Steps to 90%", "Median"], [["", *row]])
    save_curves(runs[0].name, runs)


def success_at(runs: Sequence[Ours], checks: Sequence[int]) -> None:
    results = [percentages([run.at(steps) for run in runs]) for steps in checks]
    cpu = f"{median([run.curve[-1] for run in runs], 'cpu_seconds'):.0f} s"
    header = [runs[0].name, "Demonstrated steps", *(f"At {steps:,}" for steps in checks), "CPU time"]
    table(header, [["", demonstrated(runs), *results, cpu]])
    save_curves(runs[0].name, runs)


def scripted() -> None:
    to_ninety(fetch_runs("demos_scripted", "scripted"), range(2500, 15_001, 2500))


def plain_cloning() -> None:
    success_at(fetch_runs("demos_plain", "scripted", ["demos.temperature=0", "demos.cloning_floor=0"]), [2500])


def pausing() -> None:
    success_at(fetch_runs("demos_pausing", "pausing"), range(10_000, 30_001, 5000))


def mixed() -> None:
    success_at(fetch_runs("demos_mixed", "random_scripted"), [10_000, 20_000])


def without() -> None:
    success_at(fetch_runs("demos_none", None), [15_000])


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
import sys, time
import minari, ogbench, pyarrow.parquet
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
READERS = {
    "minari": lambda: sum(len(episode) for episode in minari.MinariDataset(source + "/data")),
    "ogbench": lambda: ogbench.load_dataset(source),
    "pyarrow": lambda: pyarrow.parquet.read_table(source + "/data"),
}
if task in READERS:
    timed(READERS[task])()
else:
    import graphher_cli, tempfile
    demonstrations.load_demonstrations = timed(demonstrations.load_demonstrations)
    with tempfile.TemporaryDirectory() as run:
        short = ["total_steps=50", "eval.episodes=0", "demos.pretrain_updates=10"]
        graphher_cli.train([*task.split(), *short, f"demos.source={source}", f"run_dir={run}"])
# Unlike ru_maxrss, this peak does not start at the parent's.
print(seconds, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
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


def million_frames() -> tuple[Path, Path]:
    """Those steps in episodes of 1,000, as OGBench and LeRobot have them. Slight noise keeps repeats from packing."""
    file, folder, env = DATASETS / "million.npz", DATASETS / "million_lerobot", make_env(FETCH)
    if not (folder / "data").exists():
        small, rng = minari.MinariDataset(fetch_dataset("scripted", 0) / "data"), np.random.default_rng(0)
        one = joined(list(small.storage.get_episodes(range(20))))
        states = np.float32(one.observations["observation"] * rng.normal(1, 1e-5, (1000, 1001, 25)))
        actions = np.float32(one.actions * rng.uniform(1 - 1e-5, 1, (1000, 1000, 4)))
        arrays = {"observations": states[:, :-1].reshape(-1, 25), "actions": actions.reshape(-1, 4)}
        np.savez_compressed(file, **arrays, terminals=np.tile(one.truncations, 1000))
        goals = {(key,): np.float32(one.observations[key]) for key in ("achieved_goal", "desired_goal")}
        episodes = (
            RawEpisode(
                goals | {("observation",): seen}, {(): acted}, one.rewards, one.terminations, one.truncations, {}
            )
            for seen, acted in zip(states, actions, strict=True)
        )
        write_lerobot(folder, env, env.observation_space, env.action_space, episodes, None)
    return file, folder


def compare_loading(sources: dict[str, tuple[str, Path]]) -> None:
    """The memory is that of a whole short run, with its own copy of the demonstrations and its checkpoint."""
    task, rows = " ".join(PLAIN_HER), []
    _, empty = measured(task, "null")
    for name, (reader, source) in sources.items():
        (theirs, _), (ours, peak) = measured(reader, source), measured(task, source)
        times = [f"{reader}: {theirs:.1f} s", f"{ours:.1f} s, or {ours / theirs:.2f}×"]
        rows.append([name, *times, f"{(peak - empty) / 1e6:.0f} MB, or {(peak - empty) / ARRAY_BYTES:.2f}×"])
    table(["1M steps", "Plain read", "graphher loads", "Peak above an empty run"], rows)


def loading() -> None:
    compare_loading({f"Minari, episodes of {length}": ("minari", million_steps(length)) for length in (50, 1000)})


def loading_frames() -> None:
    file, folder = million_frames()
    compare_loading({"OGBench": ("ogbench", file), "LeRobot": ("pyarrow", folder)})


if __name__ == "__main__":
    run_parts(__doc__, scripted, plain_cloning, pausing, mixed, without, round_trip, loading, loading_frames)
