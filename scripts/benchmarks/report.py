"""Times `graphher report` on 200 synthetic runs, beside a plain read of the same files."""

import csv
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import yaml

from graphher_cli.reports.report import write_report
from graphher_cli.runs import FORMAT_VERSION

TARGET_SECONDS = 20
ROWS = 500
INTERVAL = 1000
ENVS = ("fetch_push", "fetch_reach", "fetch_slide", "hand_reach")
RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01)
LOSSES = ("critic_loss", "actor_loss", "ent_coef")
SHARES = ("relabelled", "rewarded", "unmoved_episode")
# 200 runs each, as (envs, learning rates, seeds), with two buffers.
SWEEPS = {
    "1 env, 4 groups of 50 seeds": (ENVS[:1], RATES[:2], 50),
    "1 env, 40 groups of 5 seeds": (ENVS[:1], tuple(index / 10000 for index in range(1, 21)), 5),
    "4 envs, 40 groups of 5 seeds": (ENVS, RATES, 5),
}


def write_run(folder: Path, env: str, buffer: str, rate: float, seed: int, rng: np.random.Generator) -> None:
    """A finished run whose success follows a noisy logistic curve, evaluated on every tenth row."""
    steps = INTERVAL * np.arange(1, ROWS + 1)
    midpoint = (0.2 if buffer == "her" else 0.7) * (1 + abs(np.log10(rate) + 3)) * rng.lognormal(0, 0.25)
    skill = 1 / (1 + np.exp(-6 * (steps / steps[-1] / midpoint - 1)))
    seconds = steps / rng.normal(400 if buffer == "her" else 550, 20)
    success, evaluated = rng.binomial(20, 0.85 * skill), rng.binomial(50, skill) / 50
    returns = -50 + 40 * skill + rng.normal(0, 1, ROWS)
    outcomes = {"episodes": 20, "success": success, "failed": 20 - success, "truncated": 20, "terminated": 0}
    counts = {name: np.broadcast_to(value, ROWS) for name, value in outcomes.items()}
    columns = {"step": steps, "time/train_seconds": seconds, "result/return": returns - 2}
    columns |= {f"result/{name}": value for name, value in counts.items()}
    columns |= {"train/n_updates": steps, "train/learning_rate": np.full(ROWS, rate)}
    columns |= {f"train/{name}": (1.1 - skill) * rng.lognormal(0, 0.1, ROWS) for name in LOSSES}
    if buffer == "her":
        columns |= {f"her/{name}_share": rng.uniform(0.3, 0.4, ROWS) + 0.4 * skill for name in SHARES}
    cells = {name: value.tolist() for name, value in columns.items()}
    for name, values in (("eval/success_rate", evaluated), ("eval/return", returns)):
        cells[name] = [value if row % 10 == 9 else "" for row, value in enumerate(values.tolist())]
    config = {
        "seed": seed,
        "total_steps": ROWS * INTERVAL,
        "env": {"name": env, "id": f"{env}-v0", "kwargs": {}},
        "buffer": {"name": buffer, **({"n_sampled_goal": 4} if buffer == "her" else {})},
        "algo": {"name": "sac", "learning_rate": rate, **{f"option_{index}": index for index in range(50)}},
    }
    record = {
        "format_version": FORMAT_VERSION,
        "status": "finished",
        "steps": ROWS * INTERVAL,
        "train_seconds": seconds[-1],
        "outcomes": {name: int(value.sum()) for name, value in counts.items()},
    }
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "run.json").write_text(json.dumps(record))
    with (folder / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(cells), *zip(*cells.values(), strict=True)])


def write_sweep(root: Path, envs: tuple[str, ...], rates: tuple[float, ...], seeds: int) -> None:
    """A run for each env, buffer, learning rate and seed."""
    rng = np.random.default_rng(0)
    for index, choice in enumerate(product(envs, ("her", "replay"), rates, range(seeds))):
        write_run(root / str(index), *choice, rng)


def plain_read(root: Path) -> None:
    """Parses the same files with the same libraries, and does nothing with them."""
    for path in root.rglob("run.json"):
        json.loads(path.read_text())
        yaml.load(path.with_name("config.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        list(csv.reader(path.with_name("metrics.csv").read_text().splitlines()))


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and on the CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    """Prints the table of timings as Markdown."""
    print(f"| 200 runs of {ROWS} rows | Plain read (s) | Report (s) | Report, CPU (s) | Target (s) |")
    print("|---|--:|--:|--:|--:|")
    for name, sweep in SWEEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            runs = Path(folder, "runs")
            write_sweep(runs, *sweep)
            read, _ = timed(partial(plain_read, runs))
            wall, cpu = timed(partial(write_report, [runs], Path(folder, "report")))
        print(f"| {name} | {read:.1f} | {wall:.1f} | {cpu:.1f} | {TARGET_SECONDS} |", flush=True)


if __name__ == "__main__":
    main()
