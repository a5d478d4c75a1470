"""Kills runs with SIGKILL at random moments, and checks that each resumes to the result of one left alone.

Run: python scripts/soak.py [--kills 70] [--seed 0] [CASE ...]

Each attempt is forked from this process, which has imported everything, so a kill costs little. This process
adopts whatever an attempt leaves behind, and fails if that does not end by itself. It needs Linux.
"""

import argparse
import contextlib
import csv
import ctypes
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
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from graphher_cli.cli.main import exit_status
from graphher_cli.processes import end_descendants_at_exit
from graphher_cli.runs.folder import MODELS, RunFolder

COMMON = "n_envs=2 total_steps=480 log.every=50 eval.every=200 eval.episodes=1 checkpoint.every=60 device=cpu"
ON_POLICY = "algo=ppo algo.n_steps=16 algo.batch_size=16 algo.n_epochs=2"
# The buffer is smaller than the run, so that it wraps.
OFF_POLICY = "algo.learning_starts=50 algo.train_freq=8 algo.gradient_steps=4 algo.batch_size=16 algo.buffer_size=300"
HER = f"buffer=her algo=ddpg {OFF_POLICY} policy.net_arch=[32]"
GOAL = "env.goal={achieved:[17,18],desired:[20,21],tolerance:0.05}"
CASES = {
    "rollout": f"env=cartpole buffer=rollout {ON_POLICY} policy.net_arch=[32]",
    "graph": f"env=spring_network buffer=graph {ON_POLICY} policy.width=16 policy.depth=1",
    "replay": f"env=pendulum env.max_episode_steps=45 buffer=replay algo=sac {OFF_POLICY} policy.net_arch=[32]",
    "her": f"env=fetch_reach {HER}",
    "goal": f"env.id=Pusher-v5 env.max_episode_steps=45 {GOAL} scene=null {HER}",
    "panda": f"env.id=panda_gym:PandaPush-v3 {HER}",
    "workers": f"env=fetch_push workers=true {HER}",
}
PR_SET_CHILD_SUBREAPER = 36
ORPHAN_SECONDS = 60  # They need a second or two, unless the machine is busy.


def train_command(case: str, run: Path) -> list[str]:
    return ["train", *CASES[case].split(), *COMMON.split(), f"run_dir={run}"]


def await_orphans() -> None:
    """Reaps the processes that this one has adopted, and raises if any lives on."""
    deadline = time.monotonic() + ORPHAN_SECONDS
    with contextlib.suppress(ChildProcessError):  # There is no child left.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)
        left = [child.cmdline() for child in psutil.Process().children(recursive=True)]
        raise RuntimeError(f"These processes outlived their run: {left}")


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
                end_descendants_at_exit()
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
        await_orphans()
        if self.code not in (0, -signal.SIGKILL):
            raise RuntimeError(f"The run in {self.run} ended with status {self.code}.")
        return bool(self.code)

    def _reap(self, options: int) -> None:
        pid, status = os.waitpid(self.pid, options)
        self.code = os.waitstatus_to_exitcode(status) if pid else None


def soak(case: str, kills: int, rng: random.Random, scratch: Path) -> Counter[str]:
    """A third of the kills are aimed at a checkpoint, and count only if they leave its unfinished file."""
    alone = scratch / f"{case}-alone"
    run_quietly(train_command(case, alone))
    expected, seconds = result(alone), RunFolder(alone).read_info()["train_seconds"]
    tally: Counter[str] = Counter()
    for number in itertools.count():
        run = scratch / f"{case}-{number}"
        while tally["kills"] < kills:
            resuming = RunFolder(run).is_run() and rng.random() < 0.5
            attempt = Attempt(["resume", str(run)] if resuming else train_command(case, run), run)
            aimed = tally["in a checkpoint"] <= tally["kills"] // 3
            try:
                # Most kills wait until the logs are open, since starting workers takes longer than the training.
                attempt.wait_for(partial(attempt.wrote, "config.yaml" if rng.random() < 0.2 else "metrics.csv"))
                attempt.sleep(rng.uniform(0, seconds * 0.7))
                if aimed:
                    attempt.wait_for(attempt.in_checkpoint)
            finally:
                killed = attempt.kill()
            if not killed or (RunFolder(run).is_run() and RunFolder(run).read_info()["status"] == "finished"):
                break
            tally["in a checkpoint"] += attempt.in_checkpoint()
            tally["kills"] += attempt.in_checkpoint() or not aimed
        run_quietly(train_command(case, run))
        await_orphans()
        found = result(run)
        if differing := [key for key in expected if found[key] != expected[key]]:
            raise RuntimeError(f"{case}: a resumed run differs in {', '.join(differing)}.")
        tally["runs"] += 1
        if tally["kills"] >= kills:
            break
    return tally


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"by default, all of: {', '.join(CASES)}")
    parser.add_argument("--kills", type=int, default=70, help="shared among the cases")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    cases, rng = options.cases or list(CASES), random.Random(options.seed)
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("This process cannot adopt orphans.")
    table = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # PyBullet prints from C.
    print("| Case | Kills | In a checkpoint write | Runs, all identical |\n|---|---|---|---|", file=table)
    with tempfile.TemporaryDirectory() as scratch:
        for index, case in enumerate(cases):
            tally = soak(case, len(range(index, options.kills, len(cases))), rng, Path(scratch))
            print(f"| {case} | {tally['kills']} | {tally['in a checkpoint']} | {tally['runs']} |", file=table)


if __name__ == "__main__":
    main(sys.argv[1:])
