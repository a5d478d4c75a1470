"""What checkpoints cost: in a FetchPush run, for a large buffer beside SB3's pickle, and in memory.

Run: python scripts/benchmarks/checkpoints.py [--transitions 1000000] [--steps N]
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from stable_baselines3.common.vec_env import DummyVecEnv

import graphher_cli
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.factory import make_env
from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.tree import load_tree, save_tree

N_ENVS, EPISODE = 20, 50
MEMORY_CAPACITY = 100_000  # it is filled ten times over
Row = tuple[str, str, str, str]


def share_of_a_run(scratch: Path, steps: int | None) -> Row:
    """The run's own record of its time in checkpoints, the last one included."""
    overrides = ["env=fetch_push", "buffer=her", "eval.episodes=0", f"run_dir={scratch / 'run'}"]
    with contextlib.redirect_stderr(io.StringIO()):
        info = RunFolder(graphher_cli.train(overrides + [f"total_steps={steps}"] * bool(steps))).read_info()
    saving, training = info["checkpoint_seconds"], info["train_seconds"]
    ours = f"{saving / training:.2%} ({saving:.2f} s of {training:.1f} s)"
    return f"Checkpoints in a FetchPush run of {info['steps']:,} steps", "", ours, "≤ 3%"


class Filler:
    """Fills buffers with copies of a real FetchPush episode."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.envs = capacity, DummyVecEnv([partial(make_env, "FetchPush-v4")])
        self.envs.seed(0)
        self.envs.action_space.seed(0)
        self.episode = list(itertools.islice(self._steps(), EPISODE))

    def _steps(self) -> Iterator[tuple[Any, ...]]:
        before = self.envs.reset()
        while True:
            action = self.envs.action_space.sample()[None]
            after, reward, done, infos = self.envs.step(action)
            if done[0]:
                after = {key: value[None] for key, value in infos[0]["terminal_observation"].items()}
            observations = ({key: value.repeat(N_ENVS, 0) for key, value in o.items()} for o in (before, after))
            yield *observations, *(value.repeat(N_ENVS, 0) for value in (action, reward, done)), infos * N_ENVS
            before = after

    def empty(self, buffer_class: Any) -> Any:
        envs = self.envs
        return buffer_class(self.capacity, envs.observation_space, envs.action_space, envs, "cpu", N_ENVS)

    def fill(self, buffer: Any) -> Any:
        for step in self.episode * (self.capacity // (N_ENVS * EPISODE)):
            buffer.add(*step)
        return buffer


def median_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def save_and_load(scratch: Path, capacity: int) -> list[Row]:
    filler, pickled, saved = Filler(capacity), scratch / "peer.pkl", scratch / "ours.npz"
    peer, ours = (filler.fill(filler.empty(cls)) for cls in (HerReplayBuffer, HindsightReplayBuffer))
    loaded = filler.empty(HindsightReplayBuffer)

    def save_peer() -> None:
        save_to_pkl(pickled, peer)
        with pickled.open("ab") as file:
            os.fsync(file.fileno())  # ours waits for the disk too

    peer_save, our_save = median_seconds(save_peer), median_seconds(lambda: save_tree(saved, ours.get_state()))
    peer_load = median_seconds(lambda: load_from_pkl(pickled))
    our_load = median_seconds(lambda: loaded.set_state(load_tree(saved)))
    assert loaded.size() == capacity
    return [
        (f"Save {capacity:,} transitions", f"{peer_save:.2f} s", f"{our_save:.2f} s", ""),
        ("Load them", f"{peer_load:.2f} s", f"{our_load:.2f} s", ""),
        ("Both", f"{peer_save + peer_load:.2f} s", f"{our_save + our_load:.2f} s", "≤ 3 s for 1M"),
        ("File", *(f"{path.stat().st_size / 1e6:,.0f} MB" for path in (pickled, saved)), ""),
    ]


def resident_memory(scratch: Path, capacity: int) -> Row:
    """After each pass through the buffer, with sampling and a checkpoint."""
    filler, sizes = Filler(capacity), []
    buffer = filler.empty(HindsightReplayBuffer)
    for _ in range(10):
        filler.fill(buffer).sample(256)
        save_tree(scratch / "ours.npz", buffer.get_state())
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    ours = f"{sizes[0]:,.0f} MB, then {min(sizes[1:]):,.0f} to {max(sizes[1:]):,.0f} MB"
    return f"Resident memory with {capacity:,} held, then over ten times that", "", ours, "flat"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--transitions", type=int, default=1_000_000, help="a multiple of 1000")
    parser.add_argument("--steps", type=int, help="of the FetchPush run; by default its preset's")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows = [share_of_a_run(scratch, options.steps), *save_and_load(scratch, options.transitions)]
        # In a fresh process, where memory that the other parts have freed cannot hide growth.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(resident_memory, scratch, MEMORY_CAPACITY).result())
    for row in [("", "SB3's pickle", "graphher", "Bar"), ("---",) * 4, *rows]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
