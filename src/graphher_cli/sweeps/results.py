"""How a job ended, and its objective: one number for a hyperparameter search to optimise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from graphher_cli.config.settings import ObjectiveSettings, Settings
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder

Curve = Sequence[tuple[int, float]]  # (step, value) for each evaluation
Status = Literal["finished", "skipped", "failed", "interrupted", "not started"]


@dataclass
class Result:
    """How a job ended. A skipped job had already finished in an earlier sweep."""

    status: Status
    error: str | None = None
    steps: int | None = None
    success_rate: float | None = None
    mean_return: float | None = None
    objective: float | None = None

    @property
    def done(self) -> bool:
        """Whether the job's run is complete."""
        return self.status in ("finished", "skipped")

    @classmethod
    def read(cls, run: Path, status: Status, error: str | None = None) -> Self:
        """Makes a result with the steps and scores that the folder `run` holds. A damaged file makes it a failure."""
        folder = RunFolder(run)
        result = cls(status, error)
        try:
            if folder.is_run():
                info = folder.read_info()
                evaluation = info.get("last_eval") or {}
                result.steps = info["steps"] + info.get("offline_updates", 0)
                result.success_rate = evaluation.get("success_rate")
                result.mean_return = evaluation.get("return")
            if result.done:
                settings = stored_settings(run)
                curve = evaluation_curve(run)
                result.objective = score(curve, settings.objective, settings.last_step)
        except UsageError as damage:
            result.status = "failed"
            result.error = error or str(damage)
        return result


def stored_settings(run: Path) -> Settings:
    """The settings of the run in the folder `run`. Raises a `UsageError` that names the file if they cannot be read."""
    folder = RunFolder(run)
    config = folder.read_config()
    try:
        return Settings.checked(config)
    except UsageError as error:
        raise UsageError(f"'{folder.config_path}' is damaged. Restore it from a copy.\n{error}") from None


def minimised(metric: str) -> bool:
    """Whether a lower value of `objective.metric` is better."""
    return metric == "steps_to_threshold"


def worst(metric: str) -> float:
    """The score of a failed trial. Returns have no bound, so only infinity is worse than every finished run."""
    return math.inf if minimised(metric) else -math.inf


def evaluation_curve(folder: Path) -> Curve:
    """Each evaluation's step and success rate, or its mean return where the env has no success signal."""
    rows = [row for row in RunFolder(folder).read_metrics() if "eval/return" in row]
    return [(int(row["step"]), row.get("eval/success_rate", row["eval/return"])) for row in rows]


def score(curve: Curve, objective: ObjectiveSettings, total_steps: int) -> float | None:
    """The value of `objective.metric` for a curve, or None if the run was never evaluated."""
    if not curve:
        return None
    if not all(math.isfinite(value) for _, value in curve):
        return worst(objective.metric)
    if objective.metric == "final":
        return curve[-1][1]
    # A run may end a rollout past its budget, or before it with eval.stop_at.
    end = max(total_steps, curve[-1][0])
    if objective.metric == "steps_to_threshold":
        return float(next((step for step, value in curve if value >= objective.threshold), 2 * end))
    # Each evaluation stands for the steps that led up to it, and the last one also for the steps after it.
    edges = [0, *(step for step, _ in curve[:-1]), end]
    return sum(value * (edges[index + 1] - edges[index]) for index, (_, value) in enumerate(curve)) / end
