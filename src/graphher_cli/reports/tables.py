"""The content of each table: rounded text for reading, and full numbers for CSV."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from graphher_cli.reports.curves import logged_series
from graphher_cli.reports.formats import MISSING, Table, duration, score, share, short_number, time_unit, with_interval
from graphher_cli.reports.grouping import UNSET, differing_keys, natural_order
from graphher_cli.reports.reading import SHARES, Run, is_share, printable
from graphher_cli.reports.statistics import Estimate
from graphher_cli.reports.summary import AXES, FEW_RUNS, METRICS, Comparison, Summary, further_columns
from graphher_cli.runs import STATUSES
from graphher_cli.runs.logs import OUTCOMES

Row = dict[str, str | float]

_KEYS_NAMED = 6  # summary.csv and the page list the rest


def results(summaries: Sequence[Summary], threshold: float) -> Table:
    """One env's headline numbers. A star points to the group's notes."""
    timed = [summary for summary in summaries if summary.arrivals]
    unit, unit_name = time_unit(max((time for one in timed for time in one.arrivals["seconds"].times), default=0))
    clock = (
        "Updates" if all(run.steps == run.offline_updates for one in summaries for run in one.group.runs) else "Steps"
    )
    rows = []
    for summary in summaries:
        row: Row = {"Group": summary.label + " *" * bool(summary.notes), "Runs": str(len(summary.group.runs))}
        if any(run.demo_steps for one in summaries for run in one.group.runs):
            row["Demonstrated steps"] = short_number(_demo_steps(summary))
        if timed:
            row["Success"] = with_interval(summary.final["success"], share)
        for column in filter(further_columns(summaries).__contains__, SHARES):
            row[SHARES[column]] = with_interval(summary.further.get(column, Estimate()), share)
        row["Return"] = with_interval(summary.final["return"], score)
        if summary.arrivals:
            steps, seconds = summary.arrivals["steps"], summary.arrivals["seconds"]
            row["Reached"] = f"{sum(steps.reached)}/{len(steps.reached)}"
            row[f"{clock} to {threshold:g}"] = with_interval(steps.median, short_number, steps.horizon)
            time = with_interval(seconds.median, lambda time: short_number(time / unit), seconds.horizon)
            row[f"Time to {threshold:g} ({unit_name})"] = time
        rows.append(row)
    return Table.of(rows, missing=MISSING)


def further_scores(summaries: Sequence[Summary]) -> Table:
    """The final scores of one env's evaluation variants and info keys. It has no rows if no run logged any."""
    rows = [
        [printable(column), one.label, with_interval(one.further[column], share if is_share(column) else score)]
        for column in further_columns(summaries)
        for one in summaries
        if column in one.further and column not in SHARES
    ]
    return Table(["Further score", "Group", "Final"], rows)


def footnotes(summaries: Sequence[Summary]) -> list[str]:
    """The lines below the table of results."""
    notes = [f"* {summary.label}: {'; '.join(summary.notes)}" for summary in summaries if summary.notes]
    if note := unlabelled_note(summaries):
        notes.append(note)
    if any(0 < len(scores) < FEW_RUNS for summary in summaries for scores in summary.scores.values()):
        notes.append(f"Intervals from fewer than {FEW_RUNS} runs are too narrow, and one run gives none.")
    return notes


def unlabelled_note(summaries: Sequence[Summary]) -> str | None:
    """A warning, if an env's groups differ in settings that their labels do not name."""
    keys = summaries[0].group.unlabelled
    more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
    return f"These groups also differ in {', '.join(keys[:_KEYS_NAMED])}{more}." if keys else None


def hints(summaries: Sequence[Summary]) -> list[str]:
    """A line for each group and kind of finding, with the figures of the first run that has it."""
    lines = []
    for summary in summaries:
        found = [(run, finding) for run in summary.group.runs for finding in run.findings]
        for kind, count in Counter(finding.kind for _, finding in found).items():
            run, finding = next(pair for pair in found if pair[1].kind == kind)
            lines.append(f"{summary.label}, {count} of {len(summary.group.runs)} runs (first: {run.name}): {finding}")
    return lines


def improvements(comparisons: Sequence[Comparison]) -> Table:
    """The probability of improvement for each pair of groups."""
    rows = [
        [pair.first.label, pair.second.label, *(with_interval(pair.probability[key], share) for key in METRICS)]
        for pair in comparisons
    ]
    return Table(["Group A", "Group B", "P(A > B), success", "P(A > B), return"], rows)


def settings(summaries: Sequence[Summary]) -> Table:
    """The settings that differ between groups. The longer of the two lists runs down the page."""
    keys = differing_keys([summary.group.settings for summary in summaries])
    rows = [["Group", *keys]]
    rows += [[one.label, *(one.group.settings.get(key, UNSET) for key in keys)] for one in summaries]
    if len(keys) > len(summaries):
        rows = [list(column) for column in zip(*rows, strict=True)]
        rows[0][0] = "Setting"
    return Table(rows[0], rows[1:])


class ScoredRun(NamedTuple):
    """A run, with its latest score by metric."""

    run: Run
    summary: Summary
    last: dict[str, float]


def scored_runs(summaries: Sequence[Summary]) -> list[ScoredRun]:
    """The runs group by group, and then in order of name."""
    return [
        ScoredRun(run, summary, {metric: summary.series[metric][index].last for metric in METRICS})
        for summary in summaries
        for index, run in sorted(enumerate(summary.group.runs), key=lambda pair: natural_order(pair[1].name))
    ]


def run_list(summaries: Sequence[Summary]) -> Table:
    """A row for each of an env's runs."""
    rows = [
        [
            *(run.name, summary.label, run.settings.get("seed", MISSING), run.status, short_number(run.steps)),
            *(duration(run.seconds), share(last["success"]), score(last["return"]), run.remarks),
        ]
        for run, summary, last in scored_runs(summaries)
    ]
    return Table(["Run", "Group", "Seed", "Status", "Steps", "Time", "Success", "Return", "Notes"], rows)


def unreadable_list(runs: Sequence[Run]) -> Table:
    """A row for each run that could not be read."""
    return Table(["Run", "Reason"], [[run.name, run.remarks] for run in runs])


def summary_data(summaries: Sequence[Summary], threshold: float) -> Table:
    """summary.csv: a row for each group."""
    keys = differing_keys([summary.group.settings for summary in summaries])
    rows = []
    for summary in summaries:
        runs = summary.group.runs
        row: Row = {"env": summary.group.env, "group": summary.label, "runs": len(runs)}
        row |= {f"runs_{status}": sum(run.status == status for run in runs) for status in STATUSES}
        row |= {"runs_scored": max(map(len, summary.scores.values())), "score_source": summary.source}
        for column, estimate in (summary.final | summary.further).items():
            row |= _columns(column, estimate)
        row["threshold"] = threshold
        row["runs_reached"] = sum(summary.arrivals["steps"].reached) if summary.arrivals else math.nan
        for axis in AXES:
            arrivals = summary.arrivals.get(axis)
            row |= _columns(f"{axis}_to_threshold", arrivals.median if arrivals else Estimate())
            row[f"{axis}_watched"] = arrivals.horizon if arrivals else math.nan
        row["episodes"] = sum(run.outcomes["episodes"] for run in runs)
        row |= {f"episodes_{name}": sum(run.outcomes[name] for run in runs) for name in OUTCOMES}
        row["demo_steps"] = _demo_steps(summary)
        row["notes"] = "; ".join(summary.notes)
        row["unlabelled_differences"] = " ".join(summary.group.unlabelled)
        rows.append(row | {f"config.{key}": summary.group.settings.get(key, "") for key in keys})
    return Table.of(rows)


def run_data(summaries: Sequence[Summary], unreadable: Sequence[Run]) -> Table:
    """runs.csv: a row for each run."""
    rows: list[Row] = [
        {"run": run.name, "env": summary.group.env, "group": summary.label}
        | {"seed": run.settings.get("seed", ""), "status": run.status}
        | {"steps": run.steps, "demo_steps": run.demo_steps, "train_seconds": run.seconds}
        | last
        | {column: logged_series(run, column).last for column in run.further}
        | {"git_commit": run.commit, "notes": run.remarks}
        | {"findings": " ".join(finding.kind for finding in run.findings)}
        for run, summary, last in scored_runs(summaries)
    ]
    rows += [{"run": run.name, "status": run.status, "notes": run.remarks} for run in unreadable]
    return Table.of(rows)


def comparison_data(comparisons: Sequence[Comparison]) -> Table:
    """comparisons.csv: a row for each pair of groups and each metric."""
    rows: list[list[str | float]] = [
        [pair.first.group.env, pair.first.label, pair.second.label, metric, *estimate]
        for pair in comparisons
        for metric, estimate in pair.probability.items()
        if not math.isnan(estimate.value)
    ]
    return Table(["env", "group_a", "group_b", "metric", *_columns("probability", Estimate())], rows)


def _demo_steps(summary: Summary) -> float:
    """The most demonstrated steps that any run of the group had."""
    return max(run.demo_steps for run in summary.group.runs)


def _columns(name: str, estimate: Estimate) -> Row:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
