"""Turns run folders into the plain data that a report needs, whatever state they are in."""

import json
import math
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphher_cli.config.settings import Settings
from graphher_cli.config.tasks import task_entries
from graphher_cli.errors import UsageError
from graphher_cli.reports.statistics import Floats
from graphher_cli.runs.diagnosis import Finding, findings
from graphher_cli.runs.folder import RunFolder, find_runs
from graphher_cli.runs.logs import BEHAVIOURS, METRIC_COLUMNS, OUTCOMES, STAGE, Row

# What the figure of losses and hindsight shares shows, with the title of each panel.
DIAGNOSTICS = {
    "train/critic_loss": "Critic loss",
    "train/actor_loss": "Actor loss",
    "train/value_loss": "Value loss",
    "train/policy_gradient_loss": "Policy loss (PPO)",
    "train/policy_loss": "Policy loss (A2C)",
    "train/loss": "Loss",
    "her/relabelled_share": "Rows relabelled",
    "her/rewarded_share": "Relabelled rows rewarded",
    "her/unmoved_episode_share": "Episodes with the goal unmoved",
}
# The shares of evaluation episodes that the table of results shows beside success, with their headings.
SHARES = {
    "eval/success_any_step": "At any step",
    "eval/reached": "Object reached",
    "eval/moved": "Moved",
    "eval/lifted": "Lifted",
}
COLUMNS = (*METRIC_COLUMNS, *DIAGNOSTICS, STAGE)


@dataclass
class Run:
    """One run folder. If its status is `unreadable`, it has only a name and the reason in `notes`."""

    name: str
    status: str = "unreadable"
    settings: dict[str, str] = field(default_factory=dict)  # from a dotted key to its value as text
    metrics: dict[str, Floats] = field(default_factory=dict)  # an array for each of COLUMNS, with NaN in empty cells
    further: list[str] = field(default_factory=list)  # more columns of `metrics`, such as evaluation variants
    steps: float = math.nan
    scene_steps: float = 0  # those of `steps` that were spent looking for a scene
    offline_updates: float = 0  # those of `steps` that were updates on a dataset alone
    demo_steps: float = 0  # the demonstrated steps that it was given, which are not among `steps`
    seconds: float = math.nan
    outcomes: dict[str, float] = field(default_factory=dict)
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # the `outcomes` of each of `env.tasks`
    commit: str = ""
    notes: list[str] = field(default_factory=list)
    folder: RunFolder | None = None
    findings: list[Finding] = field(default_factory=list)  # why a finished run did not learn

    @property
    def finished(self) -> bool:
        """Whether the run reached `total_steps` or `eval.stop_at`."""
        return self.status == "finished"

    @property
    def stopped_early(self) -> bool:
        """Whether the run finished before `total_steps`."""
        length = sum(_number(self.settings.get(key, 0)) for key in ("total_steps", "offline.updates"))
        return self.finished and self.steps - self.scene_steps < length

    @property
    def unusual(self) -> bool:
        """Whether the run is unfinished or damaged."""
        return not self.finished or bool(self.notes)

    @property
    def remarks(self) -> str:
        """What a reader should know about the run, as one line."""
        return "; ".join(["stopped early"] * self.stopped_early + self.notes)


def read_runs(directories: Sequence[Path]) -> list[Run]:
    """Every run at any depth under the directories, once each. Raises `UsageError` unless one is readable."""
    if not directories:
        raise UsageError("No folder to report on. report needs folders that hold runs: graphher report DIR...")
    found: dict[Path, Path] = {}  # from a folder's real path to the path that it was first found by
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(f"'{directory}' is not a folder. Name a run's folder or one that holds runs.")
        if not (folders := list(find_runs(directory))):
            raise UsageError(f"No run.json at any depth under '{directory}'. Name a folder that graphher train wrote.")
        for folder in folders:
            found.setdefault(folder.resolve(), Path(os.path.abspath(folder)))  # noqa: PTH100, as links must stay
    # Relative names keep home directories out of a report that gets passed around.
    root = os.path.commonpath([folder.parent for folder in found.values()])
    runs = []
    for real, shown in found.items():
        name = printable(shown.relative_to(root).as_posix())
        try:
            runs.append(_read_run(RunFolder(real), name))
        except (ValueError, TypeError, AttributeError, LookupError) as error:  # UsageError is a ValueError
            runs.append(Run(name, notes=[_one_line(str(error).replace(f"{real}{os.sep}", ""))]))
    if all(run.status == "unreadable" for run in runs):
        reasons = "".join(f"\n  {run.name}: {run.notes[0]}" for run in runs[:5])
        raise UsageError(f"No run could be read. Repair these, or name another folder:{reasons}")
    return sorted(runs, key=lambda run: run.name)


def is_share(column: str) -> bool:
    """Whether a column of metrics.csv lies between 0 and 1."""
    is_evaluated = column.startswith("eval/") and column.rpartition("/")[2] in ("success_any_step", *BEHAVIOURS)
    return is_evaluated or column.endswith(("_share", "/success_rate"))


def printable(text: str) -> str:
    """Spells out line breaks and control characters, which would act on a terminal or break a table."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _read_run(folder: RunFolder, name: str) -> Run:
    info = folder.read_info()
    config = folder.read_config()
    run = Run(name, info["status"], dict(_flatten(_with_defaults(_comparable(config), Settings.defaults()))))
    run.offline_updates = _number(info.get("offline_updates", 0))
    run.folder = folder
    run.scene_steps = 0 if run.offline_updates else _number(info.get("scene_steps", 0))
    run.steps = _number(info["steps"]) + run.scene_steps + run.offline_updates
    run.demo_steps = _number(info.get("demo_steps", 0))
    run.seconds = _number(info.get("train_seconds"))
    totals = info.get("outcomes") or {}
    run.outcomes = {key: _number(totals.get(key)) for key in ("episodes", *OUTCOMES)}
    for task in task_entries(config.get("env") or {}):
        run.tasks[task] = {key: _number(totals.get("tasks", {}).get(task, {}).get(key, 0)) for key in OUTCOMES}
    run.commit = _one_line(info.get("git_commit") or "")
    run.notes = [_one_line(info["error"])] if info.get("error") else []
    rows = _without_rewound(folder.read_metrics(on_damage=run.notes.append))
    if run.finished:
        run.findings = findings(config, rows)
        lacking = run.outcomes["episodes"] - sum(row.get("result/episodes", 0) for row in rows)
        if lacking > 0:
            run.notes.append(f"metrics.csv lacks {lacking:,.0f} of the run's episodes")
    _add_evaluation(rows, info.get("last_eval") or {}, run.seconds)
    logged = dict.fromkeys(name for row in rows for name in row)
    run.further = [name for name in logged if _is_further_score(name, logged)]
    columns = list(dict.fromkeys((*COLUMNS, *run.further)))
    table = np.array([[row.get(column, math.nan) for column in columns] for row in rows]).reshape(-1, len(columns))
    if not_finite := sum(not math.isfinite(row[column]) for row in rows for column in columns if column in row):
        run.notes.append(f"cells in metrics.csv that are not finite numbers: {not_finite}")
    run.metrics = dict(zip(columns, np.where(np.isfinite(table), table, np.nan).T, strict=True))
    run.metrics["step"] += run.scene_steps
    return run


def _is_further_score(name: str, logged: Container[str]) -> bool:
    """Whether a column scores a variant or an info key. A run that was never evaluated has the latter from training."""
    group, _, rest = name.partition("/")
    scored = group == "eval" or (group == "result" and "/" not in rest and f"eval/{rest}" not in logged)
    return scored and name not in METRIC_COLUMNS and not name.endswith(("/length", "/goal_in_air"))


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    """The config by which a run is grouped. Scenes are imported only if needed, since they bring in Gymnasium."""
    if not config.get("scene"):
        return config
    from graphher_cli.scenes.derived import as_requested

    return as_requested(config)


def _without_rewound(rows: list[Row]) -> list[Row]:
    """Where the step falls, training went back to a checkpoint, and the later rows replace the earlier."""
    steps = np.array([_number(row["step"]) for row in rows])
    lowest_from_here = np.fmin.accumulate(steps[::-1])[::-1]
    return [rows[index] for index in np.flatnonzero(steps <= lowest_from_here)]


def _add_evaluation(rows: list[Row], evaluation: Mapping[str, Any], seconds: float) -> None:
    """Inserts the last evaluation of run.json if metrics.csv lacks it."""
    step = _number(evaluation.get("step"))
    later = [row for row in rows if row["step"] >= step]
    if math.isfinite(step) and not any("eval/return" in row or "eval/success_rate" in row for row in later):
        row = {f"eval/{name}": _number(evaluation.get(name)) for name in ("success_rate", "success_any_step", "return")}
        row |= {"step": step, "time/train_seconds": later[0].get("time/train_seconds", math.nan) if later else seconds}
        rows.insert(len(rows) - len(later), {key: value for key, value in row.items() if not math.isnan(value)})


def _one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def _number(value: Any) -> float:
    """NaN for whatever is not a finite number."""
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _with_defaults(config: Any, defaults: Any) -> Any:
    """A key that a config leaves out must not set it apart from one that states the default."""
    if not (isinstance(config, dict) and isinstance(defaults, dict)):
        return config
    return defaults | {key: _with_defaults(value, defaults.get(key)) for key, value in config.items()}


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            # A piece or a task counts even if it has no options.
            if (prefix.startswith("pipeline.") and prefix.count(".") == 2) or (prefix == "env.tasks." and not value):
                yield printable(f"{prefix}{key}"), "on"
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
