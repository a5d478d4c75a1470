"""The table and the heat map of runs with `env.tasks`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from graphher_cli.reports import drawing
from graphher_cli.reports.curves import logged_series
from graphher_cli.reports.formats import MISSING, Table, score, share, short_number, with_interval
from graphher_cli.reports.reading import SHARES, printable
from graphher_cli.reports.statistics import Estimate
from graphher_cli.reports.summary import AXES, Summary, ranked
from graphher_cli.runs.logs import OUTCOMES

MAPPED_GROUPS = 3


def _names(summary: Summary) -> list[str]:
    return list(dict.fromkeys(name for run in summary.group.runs for name in run.tasks))


def task_table(summaries: Sequence[Summary]) -> Table:
    """A row for each task and group: its final scores, and the outcomes of all its runs' training episodes."""
    rows = []
    for summary in summaries:
        for name in _names(summary):
            row: dict[str, str | float] = {"Task": printable(name)}
            row |= {"Group": summary.label} if summaries[1:] else {}
            for column, heading in ({"eval/success_rate": "Success"} | SHARES | {"eval/return": "Return"}).items():
                final = summary.further.get(column.replace("/", f"/{name}/"), Estimate())
                if not np.isnan(final.value):
                    row[heading] = with_interval(final, score if heading == "Return" else share)
            for outcome in OUTCOMES:
                total = sum(run.tasks[name][outcome] for run in summary.group.runs if name in run.tasks)
                row[f"Training: {outcome}" if outcome == OUTCOMES[0] else outcome] = short_number(total)
            rows.append(row)
    return Table.of(rows, missing=MISSING)


def task_map(summaries: Sequence[Summary]) -> Figure | None:
    """Each task's evaluated success against the steps of all tasks, as the mean over a group's runs."""
    maps = [(one, *grid) for one in ranked(summaries) if (grid := _success_grid(one))][:MAPPED_GROUPS]
    if not maps:
        return None
    names = _names(maps[0][0])
    order = np.argsort(-maps[0][2].mean(1), kind="stable")  # The tasks that are learnt first come first.
    figure, panels = drawing.new_figure(maps[0][0].group.env, 1.1 + 0.14 * len(names), rows=1, columns=len(maps))
    for axes, (summary, steps, rates) in zip(panels, maps, strict=True):
        rows = [_names(summary).index(names[index]) for index in order]
        cells = axes.pcolormesh(
            [0, *steps], np.arange(len(names) + 1) - 0.5, rates[rows], cmap="viridis", vmin=0, vmax=1
        )
        drawing.finish_axes(axes, AXES["steps"])
        axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[], title=drawing.wrapped(summary.label, 40))
        axes.grid(False)
    panels[0].set_yticks(range(len(names)), [drawing.wrapped(printable(names[i]), 32, 1) for i in order], fontsize=7)
    figure.colorbar(cells, ax=panels, label="Success rate")
    return figure


def _success_grid(summary: Summary) -> tuple[np.ndarray, np.ndarray] | None:
    """The steps of the longest run's evaluations, and (tasks, steps) rates from the runs that got to each."""
    series = [
        [logged_series(run, f"eval/{name}/success_rate") for run in summary.group.runs] for name in _names(summary)
    ]
    steps = max((one.steps for runs in series for one in runs), key=len, default=np.zeros(0))
    if not len(steps):
        return None
    rates = np.full((len(series), len(summary.group.runs), len(steps)), np.nan)
    for task, runs in enumerate(series):
        for index, one in enumerate(runs):
            if len(one.steps):
                held = one.last if summary.group.runs[index].finished else np.nan
                rates[task, index] = np.interp(steps, one.steps, one.values, right=held)
    return steps, np.ma.masked_invalid(rates).mean(1)
