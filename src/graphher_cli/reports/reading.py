"""Finds run folders and reads them as plain data, whatever state they are in."""

import csv
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from graphher_cli.errors import UsageError
from graphher_cli.reports.statistics import Floats

FORMAT_VERSION = 1
STATUSES = ("finished", "running", "interrupted", "failed")
OUTCOMES = ("success", "failed", "truncated", "terminated")
COLUMNS = (
    "step",
    "time/train_seconds",
    "eval/success_rate",
    "eval/return",
    "result/return",
    "result/episodes",
    *(f"result/{name}" for name in OUTCOMES),
)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Run:
    """One run folder. If its status is `unreadable`, it has only a name and the reason in `notes`."""

    name: str
    status: str = "unreadable"
    settings: dict[str, str] = field(default_factory=dict)  # dotted key to the value as text
    metrics: dict[str, Floats] = field(default_factory=dict)  # COLUMNS; NaN in empty cells
    steps: float = math.nan
    seconds: float = math.nan
    outcomes: dict[str, float] = field(default_factory=dict)
    commit: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def stopped_early(self) -> bool:
        return self.finished and self.steps < _number(self.settings.get("total_steps"))


def read_runs(directories: Sequence[Path]) -> list[Run]:
    """Every run at any depth under the directories, once each. At least one is readable."""
    if not directories:
        raise UsageError("No folder to report on. Name a run or a sweep: graphher report DIR")
    found: dict[Path, Path] = {}
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(f"'{directory}' is not a folder. Name a run's folder or one that holds runs.")
        folders = list(_run_folders(directory))
        if not folders:
            raise UsageError(
                f"No run.json at any depth under '{directory}'. Name a folder that `graphher train` wrote."
            )
        for folder in folders:
            found.setdefault(folder.resolve(), Path(os.path.normpath(folder.absolute())))
    # Relative names keep home directories out of a report that gets passed around.
    root = os.path.commonpath([folder.parent for folder in found.values()])
    runs = [_read_run(real, printable(shown.relative_to(root).as_posix())) for real, shown in found.items()]
    if all(run.status == "unreadable" for run in runs):
        reasons = "".join(f"\n  {run.name}: {run.notes[0]}" for run in runs[:5])
        raise UsageError(f"No run could be read. Repair these, or name another folder:{reasons}")
    return sorted(runs, key=lambda run: run.name)


def printable(text: str) -> str:
    """Spells out line breaks and control characters, which would act on a terminal or break a table."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _run_folders(directory: Path) -> Iterator[Path]:
    visited: set[Path] = set()
    for name, children, files in os.walk(directory, followlinks=True):
        real = Path(name).resolve()
        if real in visited:  # links can form a loop
            children.clear()
            continue
        visited.add(real)
        children.sort()
        if "run.json" in files:
            yield Path(name)


def _read_run(folder: Path, name: str) -> Run:
    run = Run(name)
    file = "run.json"
    try:
        record = _mapping(json.loads((folder / file).read_bytes()))
        _read_record(record, run)
        last_evaluation = _mapping(record.get("last_eval") or {})
        file = "config.yaml"
        run.settings = dict(_flatten(_mapping(yaml.load((folder / file).read_bytes(), _YAML_LOADER))))
        file = "metrics.csv"
        table = _with_evaluation(_read_metrics(folder / file, run), last_evaluation, run.seconds)
    except (OSError, ValueError, RecursionError, yaml.YAMLError, csv.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        return Run(name, notes=[printable(f"{file}: {reason}")])
    run.metrics = dict(zip(COLUMNS, table.T, strict=True))
    return run


def _read_record(record: Mapping[str, Any], run: Run) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise ValueError("it has no format_version, so graphher did not write it")
    if version > FORMAT_VERSION:
        raise ValueError(f"format version {version} is newer than {FORMAT_VERSION}; upgrade graphher")
    if record.get("status") not in STATUSES:
        raise ValueError(f"unknown status {record.get('status')!r}")
    run.status = record["status"]
    run.steps, run.seconds = _number(record.get("steps")), _number(record.get("train_seconds"))
    totals = _mapping(record.get("outcomes") or {})
    run.outcomes = {name: _number(totals.get(name)) for name in ("episodes", *OUTCOMES)}
    run.commit = printable(str(record.get("git_commit") or ""))
    if record.get("error"):
        run.notes.append(printable(" ".join(str(record["error"]).split())))


def _read_metrics(path: Path, run: Run) -> Floats:
    """(rows, COLUMNS), with steps that never fall."""
    if not path.exists():
        run.notes.append("no metrics.csv")
        return np.empty((0, len(COLUMNS)))
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not run.finished:  # an unended line may stop in the middle of a number
        text = text[: text.rfind("\n") + 1]
    header, *lines = [line for line in csv.reader(text.splitlines()) if line] or [["step"]]
    if "step" not in header:
        raise ValueError("it has no 'step' column")
    rows = [line for line in lines if len(line) == len(header)]
    table = np.full((len(rows), len(COLUMNS)), np.nan)
    damaged = 0
    for column, name in enumerate(COLUMNS):
        if name in header:
            position = header.index(name)
            cells = [row[position] for row in rows]
            table[:, column] = [_number(cell) if cell else math.nan for cell in cells]
            damaged += int(np.isnan(table[:, column]).sum()) - cells.count("")
    table = table[~np.isnan(table[:, 0])]
    if len(table) < len(lines):
        run.notes.append(f"damaged rows skipped in metrics.csv: {len(lines) - len(table)}")
    if damaged:
        run.notes.append(f"cells in metrics.csv that are not finite numbers: {damaged}")
    # Where steps fall, training went back to a checkpoint and the later rows replace the earlier.
    return table[table[:, 0] <= np.minimum.accumulate(table[::-1, 0])[::-1]]


def _with_evaluation(table: Floats, evaluation: Mapping[str, Any], seconds: float) -> Floats:
    """Adds run.json's last evaluation if metrics.csv lacks it."""
    step = _number(evaluation.get("step"))
    evaluated = table[~np.isnan(table[:, 2:4]).all(axis=1), 0]
    if math.isnan(step) or (evaluated >= step).any():
        return table
    row = np.full(len(COLUMNS), np.nan)
    position = int(np.searchsorted(table[:, 0], step))
    seconds = table[position, 1] if position < len(table) else seconds
    row[:4] = step, seconds, _number(evaluation.get("success_rate")), _number(evaluation.get("return"))
    return np.insert(table, position, row, axis=0)


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected keys and values, found {type(value).__name__}")
    return value


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield printable(f"{prefix}{key}"), printable(_text(value))


def _text(value: Any) -> str:
    """A value as it is written in an override. Equal values get equal text."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key}:{_text(item)}" for key, item in value.items())) + "}"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value)
