"""What a group of runs achieved, and how the groups of one env compare."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from graphher_cli.reports.curves import Series, evaluation_series, logged_series, training_series
from graphher_cli.reports.grouping import Group
from graphher_cli.reports.statistics import Estimate, censored_median, iqm, probability_of_improvement
from graphher_cli.runs import STATUSES

METRICS = {"success": "Success rate", "return": "Return"}
AXES = {"steps": "Env steps", "seconds": "Training time"}
FEW_RUNS = 5


class Arrivals(NamedTuple):
    """When each run first met the threshold. For a run that never did, the time is that of its last score."""

    times: list[float]
    reached: list[bool]
    median: Estimate

    @property
    def horizon(self) -> float:
        """The latest of the times. A median that was not reached lies beyond it."""
        return max(self.times, default=math.nan)


@dataclass
class Summary:
    """A group's scores over training and at its end, and the caveats on them."""

    group: Group
    source: str  # of the scores: "evaluation", or "training" for a group that was never evaluated
    series: dict[str, list[Series]]  # by metric, then in the order of group.runs
    scores: dict[str, list[float]]  # by metric: the final scores of the finished runs, or of all if none has finished
    final: dict[str, Estimate]  # by metric
    arrivals: dict[str, Arrivals]  # by axis; empty without a success signal
    notes: list[str]
    further: dict[str, Estimate] = field(default_factory=dict)  # the final scores of variants and info keys, by column

    @property
    def label(self) -> str:
        """The group's label."""
        return self.group.label


class Comparison(NamedTuple):
    """The probability that a run of `first` ends above a run of `second`."""

    first: Summary
    second: Summary
    probability: dict[str, Estimate]  # by metric


def summarise(group: Group, threshold: float) -> Summary:
    """Scores a group by its evaluations, or by its training episodes if it was never evaluated."""
    source = "evaluation"
    series = {metric: [evaluation_series(run, metric) for run in group.runs] for metric in METRICS}
    if not any(len(one.values) for per_run in series.values() for one in per_run):
        source = "training"
        series = {metric: [training_series(run, metric) for run in group.runs] for metric in METRICS}
    any_finished = any(run.finished for run in group.runs)
    counted = [run.finished or not any_finished for run in group.runs]
    scores = {metric: [one.last for one in compress(series[metric], counted) if len(one.values)] for metric in METRICS}
    has_success = any(len(one.values) for one in series["success"])
    arrivals = {axis: _arrivals(series["success"], axis, threshold) for axis in AXES if has_success}
    final = {metric: iqm(values) for metric, values in scores.items()}
    further = {}
    for column in dict.fromkeys(column for run in group.runs for column in run.further):
        logged = [logged_series(run, column) for run in compress(group.runs, counted)]
        further[column] = iqm([one.last for one in logged if len(one.values)])
    return Summary(group, source, series, scores, final, arrivals, _notes(group, source, scores), further)


def further_columns(summaries: Sequence[Summary]) -> list[str]:
    """The columns of the further scores that any of the groups has. Those of single tasks have their own table."""
    tasks = tuple({f"eval/{name}/" for summary in summaries for run in summary.group.runs for name in run.tasks})
    columns = (column for summary in summaries for column in summary.further if not column.startswith(tasks))
    return list(dict.fromkeys(columns))


def ranked(summaries: Sequence[Summary]) -> list[Summary]:
    """Best first: by final success, then by steps to the threshold, then by final return."""

    def rank(summary: Summary) -> list[float]:
        steps = summary.arrivals["steps"].median.value if summary.arrivals else math.inf
        keys = (-round(summary.final["success"].value, 9), steps, -summary.final["return"].value)
        return [math.inf if math.isnan(key) else key for key in keys]

    return sorted(summaries, key=rank)


def compare(summaries: Sequence[Summary]) -> list[Comparison]:
    """Each pair of groups once, the better ranked first.

    Training scores include exploration, so they are never compared with evaluations.
    """
    comparisons = []
    for first, second in combinations([one for one in ranked(summaries) if any(one.scores.values())], 2):
        if first.source == second.source:
            probability = {key: probability_of_improvement(first.scores[key], second.scores[key]) for key in METRICS}
            comparisons.append(Comparison(first, second, probability))
    return comparisons


def _arrivals(series: Sequence[Series], axis: str, threshold: float) -> Arrivals:
    times, reached = [], []
    for one in series:
        x = getattr(one, axis)
        met = np.flatnonzero(one.values >= threshold - 1e-9)
        time = float(x[met[0] if len(met) else -1]) if len(x) else 0.0
        if not math.isnan(time):
            times.append(time)
            reached.append(bool(len(met)))
    return Arrivals(times, reached, censored_median(times, reached))


def _notes(group: Group, source: str, scores: dict[str, list[float]]) -> list[str]:
    """All that a reader should know before quoting this group's numbers."""
    runs = group.runs
    statuses = Counter(run.status for run in runs)
    notes = [f"{statuses[status]} {status}" for status in STATUSES[1:] if statuses[status]]
    scored = max(map(len, scores.values()))
    if not scored:
        notes.append("no final scores")
    elif not statuses["finished"]:
        notes.append("provisional: no run has finished")
    if 0 < scored < len(runs):
        notes.append(f"final scores from {scored} of {len(runs)} runs")
    if scored and source == "training":
        notes.append("never evaluated: scores are from training episodes")
    if early := sum(run.stopped_early for run in runs):
        notes.append(f"{early} stopped early")
    lengths = [run.steps for run in runs if run.finished]
    if lengths and min(lengths) < 0.99 * max(lengths):
        notes.append(f"uneven lengths: {min(lengths):,.0f} to {max(lengths):,.0f} steps")
    seeds = Counter(run.settings["seed"] for run in runs if run.settings.get("seed", "null") != "null")
    if repeated := [seed for seed, count in seeds.items() if count > 1]:
        notes.append(f"not independent: seed {', '.join(repeated)} repeated")
    if len(commits := {run.commit for run in runs if run.commit}) > 1:
        notes.append(f"from {len(commits)} git commits")
    if damaged := sum(bool(run.notes) for run in runs if run.finished):
        notes.append(f"{damaged} with missing or damaged metrics")
    return notes
