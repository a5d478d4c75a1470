"""Kills runs with SIGKILL at random moments, and checks that each resumes to the result of one left alone.

Run: python scripts/soak.py [--kills 50] [--seed 0]

Each attempt is forked from this process, which has imported everything, so a kill costs little.
"""

import argparse
import contextlib
import csv
import io
import itertools
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphher_cli.cli.main import exit_status
from graphher_cli.runs.folder import MODELS, RunFolder

COMMON = "n_envs=2 total_steps=480 log.every=50 eval.every=200 eval.episodes=1 checkpoint.every=60 device=cpu"
ON_POLICY = "algo=ppo algo.n_steps=16 algo.batch_size=16 algo.n_epochs=2"
# The buffer is smaller than the run, so that it wraps.
OFF_POLICY = "algo.learning_starts=50 algo.train_freq=8 algo.gradient_steps=4 algo.batch_size=16 algo.buffer_size=300"
CASES = {
    "rollout": f"env=cartpole {ON_POLICY} policy.net_arch=[32]",
    "graph": f"env=spring_network {ON_POLICY} policy.width=16 policy.depth=1",
    "replay": f"env=pendulum env.max_episode_steps=45 algo=sac {OFF_POLICY} policy.net_arch=[32]",
    "her": f"env=fetch_reach algo=ddpg {OFF_POLICY} policy.net_arch=[32]",
}


def train_command(buffer: str, run: Path) -> list[str]:
    return ["train", f"buffer={buffer}", *CASES[buffer].split(), *COMMON.split(), f"run_dir={run}"]


def result(run: Path) -> dict[str, Any]:
    """All that two runs must agree on."""
    folder = RunFolder(run)
    with (run / "metrics.csv").open(newline="") as file:
        metrics = [row | {"time/train_seconds": None} for row in csv.DictReader(file)]
    models = {
        f"{model} weights": [values.numpy().tobytes() for values in folder.load_model(model)["weights"].values()]
        for model in MODELS
    }
    facts = {key: folder.read_info()[key] for key in ("status", "steps", "outcomes", "last_eval")}
    return {"episodes.csv": (run / "episodes.csv").read_bytes(), "metrics.csv": metrics, **models, **facts}


def run_quietly(command: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        status = exit_status(command)
    if status or "warning:" in printed.getvalue():  # a kill must never leave a damaged checkpoint
        raise RuntimeError(f"graphher {' '.join(command)} exited with {status}:\n{printed.getvalue()}")


class Attempt:
    """One process that trains in `run`."""

    def __init__(self, command: list[str], run: Path) -> None:
        self.run, self.started, self.code = run, time.time(), None
        self.pid = os.fork()
        if not self.pid:
            try:
                run_quietly(command)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def wrote(self, pattern: str) -> bool:
        """Whether such a file is there, and is this process's."""
        with contextlib.suppress(FileNotFoundError):
            return any(path.stat().st_mtime > self.started for path in self.run.glob(pattern))
        return False

    def in_checkpoint(self) -> bool:
        return self.wrote("checkpoints/.*.partial")

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while self.code is None and not condition():
            time.sleep(0.0005)
            self._reap(os.WNOHANG)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() > end)

    def kill(self) -> bool:
        """False if it had finished first."""
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
            self._reap(0)
        if self.code not in (0, -signal.SIGKILL):
            raise RuntimeError(f"The run in {self.run} ended with status {self.code}.")
        return bool(self.code)

    def _reap(self, options: int) -> None:
        pid, status = os.waitpid(self.pid, options)
        self.code = os.waitstatus_to_exitcode(status) if pid else None


def soak(buffer: str, kills: int, rng: random.Random, scratch: Path) -> Counter[str]:
    """A third of the kills are aimed at a checkpoint, and count only if they leave its unfinished file."""
    alone = scratch / f"{buffer}-alone"
    run_quietly(train_command(buffer, alone))
    expected, seconds = result(alone), RunFolder(alone).read_info()["train_seconds"]
    tally: Counter[str] = Counter()
    for number in itertools.count():
        run = scratch / f"{buffer}-{number}"
        while tally["kills"] < kills:
            resuming = RunFolder(run).is_run() and rng.random() < 0.5
            attempt = Attempt(["resume", str(run)] if resuming else train_command(buffer, run), run)
            aimed = tally["in a checkpoint"] <= tally["kills"] // 3
            try:
                attempt.wait_for(lambda attempt=attempt: attempt.wrote("config.yaml"))
                attempt.sleep(rng.uniform(0, seconds * 0.7))
                if aimed:
                    attempt.wait_for(attempt.in_checkpoint)
            finally:
                killed = attempt.kill()
            if not killed or (RunFolder(run).is_run() and RunFolder(run).read_info()["status"] == "finished"):
                break
            tally["in a checkpoint"] += attempt.in_checkpoint()
            tally["kills"] += attempt.in_checkpoint() or not aimed
        run_quietly(train_command(buffer, run))
        found = result(run)
        if differing := [key for key in expected if found[key] != expected[key]]:
            raise RuntimeError(f"buffer={buffer}: a resumed run differs in {', '.join(differing)}.")
        tally["runs"] += 1
        if tally["kills"] >= kills:
            break
    return tally


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50, help="shared among the four buffers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    rng = random.Random(options.seed)
    print("| Buffer | Kills | In a checkpoint write | Runs, all identical |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for index, buffer in enumerate(CASES):
            tally = soak(buffer, len(range(index, options.kills, len(CASES))), rng, Path(scratch))
            print(f"| {buffer} | {tally['kills']} | {tally['in a checkpoint']} | {tally['runs']} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
