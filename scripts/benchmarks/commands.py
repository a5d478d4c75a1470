"""Whole commands, from Enter to the result: beside another checkout, and as sweeps. Run it on an idle machine.

The part `train` needs OTHER_CHECKOUT, the folder of another checkout that has been set up with its own `.venv`.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import run_parts, table

REACH = ["train", "env=fetch_reach", "buffer=her"]
ROUNDS = 3
TRAIN_ROUNDS = 5
SWEPT_SEEDS = 8


def seconds(*arguments: str, python: str = sys.executable) -> float:
    start = time.perf_counter()
    subprocess.run([python, "-m", "graphher_cli", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def whole_run(env: str, seed: int, python: str) -> tuple[float, float, float]:
    """The command's seconds on the clock and on all cores, and the success rate of its closing evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        before = os.times()
        taken = seconds("train", f"env={env}", "buffer=her", f"seed={seed}", f"run_dir={folder}", python=python)
        cpu = sum(os.times()[2:4]) - sum(before[2:4])  # Those two are the times of child processes.
        return taken, cpu, json.loads(Path(folder, "run.json").read_text())["last_eval"]["success_rate"]


def train(envs: tuple[str, ...] = ("fetch_reach", "spring_network")) -> None:
    """The two checkouts take turns to go first, with a seed for each round. One run of each warms the caches."""
    pythons = {"Other": str(Path(os.environ["OTHER_CHECKOUT"], ".venv/bin/python")), "This": sys.executable}
    rows = []
    for python in pythons.values():
        whole_run("fetch_reach", 0, python)
    for env in envs:
        runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in pythons}
        for seed in range(TRAIN_ROUNDS):
            for name in sorted(pythons, reverse=bool(seed % 2)):
                runs[name].append(whole_run(env, seed, pythons[name]))
        cells, medians = [], []
        for name in pythons:
            taken, cpu, successes = zip(*runs[name], strict=True)
            medians.append(statistics.median(taken))
            cells.append(f"{medians[-1]:.1f} s, {statistics.median(cpu):.1f} s, {min(successes):.0%}")
        rows.append([env, *cells, f"{medians[1] / medians[0]:.2f}×"])
    table(["Median time, CPU time, lowest success", *(f"{name} checkout" for name in pythons), "Ratio"], rows)
    print(f"graphher --help takes {seconds('--help'):.2f} s.\n")


def until_first_job(seeds: int) -> float:
    """The seconds until a sweep has made its first run folder."""
    with tempfile.TemporaryDirectory() as folder:
        sweep = [
            sys.executable,
            "-m",
            "graphher_cli",
            *REACH,
            "-m",
            f"seed=range({seeds})",
            f"hydra.sweep.dir={folder}",
        ]
        start = time.perf_counter()
        with subprocess.Popen(sweep, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while not Path(folder, "0", "run.json").exists():
                if process.poll() is not None:
                    sys.exit(f"{' '.join(sweep)} ended before its first job.")
                time.sleep(0.02)
            taken = time.perf_counter() - start
            process.send_signal(signal.SIGTERM)
    return taken


def sweep_start() -> None:
    rounds = [[until_first_job(seeds) for seeds in (2, 100)] for _ in range(ROUNDS)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    row = ["Until the first job starts", f"{few:.1f} s", f"{many:.1f} s", f"{many / few:.2f}×"]
    table(["A sweep", "2 seeds", "100 seeds", "Ratio"], [row])


def parallel() -> None:
    """Seeds run one after another, against the same seeds as a joblib sweep."""
    seeds = range(SWEPT_SEEDS)
    with tempfile.TemporaryDirectory() as folder:
        alone = sum(seconds(*REACH, f"seed={seed}", f"run_dir={folder}/alone/{seed}") for seed in seeds)
        sweep = ["-m", f"seed=range({SWEPT_SEEDS})", "hydra/launcher=parallel", f"hydra.sweep.dir={folder}/sweep"]
        swept = seconds(*REACH, *sweep)
        same = sum(
            len({Path(folder, way, str(seed), "episodes.csv").read_bytes() for way in ("alone", "sweep")}) == 1
            for seed in seeds
        )
    row = [f"{SWEPT_SEEDS} FetchReach seeds", f"{alone:.0f} s", f"{swept:.0f} s", f"{swept / alone:.2f}×", same]
    table(["", "One after another", "hydra/launcher=parallel", "Ratio", "With the same episodes.csv"], [row])


if __name__ == "__main__":
    run_parts(__doc__, train, sweep_start, parallel)
