"""Times FetchReach seeds run one after another against the same seeds as a joblib sweep."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

TRAIN = [sys.executable, "-m", "graphher_cli", "train", "env=fetch_reach", "buffer=her"]


def seconds(commands: list[list[str]], cores: set[int]) -> float:
    start = time.perf_counter()
    for command in commands:
        done = subprocess.run(
            command, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, cores)
        )
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return time.perf_counter() - start


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("overrides", nargs="*", help="for every run, as in total_steps=200")
    options = parser.parse_args(arguments)
    cores = set(sorted(os.sched_getaffinity(0))[: options.cores])
    train, seeds = [*TRAIN, *options.overrides], range(options.seeds)
    with tempfile.TemporaryDirectory() as folder:
        alone = seconds([[*train, f"seed={seed}", f"run_dir={folder}/alone/{seed}"] for seed in seeds], cores)
        sweep = ["-m", f"seed=range({options.seeds})", "hydra/launcher=parallel", f"hydra.sweep.dir={folder}/sweep"]
        swept = seconds([[*train, *sweep]], cores)
        same = sum(
            len({Path(folder, way, str(seed), "episodes.csv").read_bytes() for way in ("alone", "sweep")}) == 1
            for seed in seeds
        )
    print(f"| {options.seeds} FetchReach seeds on {len(cores)} cores | Seconds | Relative | Same `episodes.csv` |")
    print("|---|--:|--:|--:|")
    print(f"| One command after another | {alone:.1f} | 1.00 | |")
    print(f"| `-m hydra/launcher=parallel` | {swept:.1f} | {swept / alone:.2f} | {same} of {options.seeds} |")


if __name__ == "__main__":
    main(sys.argv[1:])
