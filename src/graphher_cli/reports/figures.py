"""The figures of one env."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from graphher_cli.reports import drawing
from graphher_cli.reports.curves import aggregate, logged_series, outcome_counts, stage_starts
from graphher_cli.reports.formats import share, short_number, time_unit
from graphher_cli.reports.reading import DIAGNOSTICS, is_share, printable
from graphher_cli.reports.routes import routes
from graphher_cli.reports.statistics import Floats, kaplan_meier
from graphher_cli.reports.summary import AXES, FEW_RUNS, METRICS, Comparison, Summary, further_columns, ranked
from graphher_cli.reports.tables import unlabelled_note
from graphher_cli.reports.tasks import task_map
from graphher_cli.runs.logs import OUTCOMES

Colours = Mapping[str, str]

MATRIX_GROUPS = 8
RANKING_GROUPS = 50
FURTHER_PANELS = 18
_OUTCOME_BINS = 30
_SHARE_LIMITS = (-0.03, 1.03)


def write_figures(
    summaries: Sequence[Summary],
    comparisons: Sequence[Comparison],
    all_labels: Sequence[str],
    threshold: float,
    prefix: Path,
) -> dict[str, Path]:
    """Saves each figure that has something to show as `<prefix>_<kind>`, and gives the PNG files by kind."""
    colours = drawing.choose_colours(summaries, all_labels)
    runs = [run for summary in summaries for run in summary.group.runs]
    losses = {
        name: title for name, title in DIAGNOSTICS.items() if any(np.isfinite(run.metrics[name]).any() for run in runs)
    }
    further = {name: printable(name) for name in further_columns(summaries)[:FURTHER_PANELS]}
    with drawing.style():
        figures = {metric: learning_curves(summaries, colours, metric, threshold) for metric in METRICS} | {
            "tasks": task_map(summaries),
            "further": logged_curves(summaries, colours, further, interval=True),
            "threshold": threshold_curves(summaries, colours, threshold),
            "outcomes": outcomes(summaries, colours),
            "losses": logged_curves(summaries, colours, losses, interval=False),
            "final": final_scores(summaries, colours),
            "routes": routes(summaries),
            "improvement": improvement_matrix(summaries, comparisons),
        }
        if note := unlabelled_note(summaries):
            for figure in filter(None, figures.values()):
                drawing.add_note(figure, note)
        return {kind: drawing.save(one, Path(f"{prefix}_{kind}")) for kind, one in figures.items() if one}


def _draw_group(
    axes: Axes,
    summary: Summary,
    colours: Colours,
    lines: Sequence[tuple[Floats, Floats]],
    unit: float = 1,
    hold: bool = False,
    interval: bool = True,
) -> None:
    """Draws the interquartile mean of a line for each run. With `hold`, a finished run keeps its last value."""
    held = [hold and run.finished for run in summary.group.runs]
    if curve := aggregate(lines, held, interval and summary.label in colours):
        drawing.draw_curve(axes, curve, colours.get(summary.label), unit)


def learning_curves(summaries: Sequence[Summary], colours: Colours, metric: str, threshold: float) -> Figure | None:
    """The success rate or the return over training. Like the other figures, it is None without data."""

    def draw(axes: Axes, summary: Summary, axis: str, unit: float) -> None:
        lines = [(getattr(one, axis), one.values) for one in summary.series[metric]]
        _draw_group(axes, summary, colours, lines, unit, hold=True)
        if colour := colours.get(summary.label):
            for stage, start in stage_starts(summary.group.runs, axis).items():
                drawing.mark_stage(axes, stage, start / unit, colour)

    plotted = [summary for summary in summaries if any(len(one.values) for one in summary.series[metric])]
    figure = _against_steps_and_time(plotted, colours, f"{METRICS[metric]} (IQM)", draw)
    for axes in figure.axes if figure and metric == "success" else ():
        axes.axhline(threshold, color=drawing.INK, linewidth=0.6, linestyle=":", zorder=1)
        axes.set_ylim(*_SHARE_LIMITS)
    return figure


def threshold_curves(summaries: Sequence[Summary], colours: Colours, threshold: float) -> Figure | None:
    """The share of runs that have reached the threshold, with a tick where a run ended without reaching it."""

    def draw(axes: Axes, summary: Summary, axis: str, unit: float) -> None:
        times, reached, _ = summary.arrivals[axis]
        x, y = (np.concatenate([[0], part]) for part in kaplan_meier(times, reached))
        look = drawing.line_style(colours.get(summary.label))
        axes.step(x / unit, y, where="post", **look)
        ended = np.compress(np.logical_not(reached), times)
        axes.plot(ended / unit, y[np.searchsorted(x, ended, side="right") - 1], "|", **look)
        axes.set_ylim(*_SHARE_LIMITS)

    plotted = [summary for summary in summaries if summary.arrivals]
    return _against_steps_and_time(plotted, colours, f"Share that reached {threshold:g}", draw)


def _steps_label(summaries: Sequence[Summary]) -> str:
    runs = [run for summary in summaries for run in summary.group.runs]
    if not any(run.offline_updates for run in runs):
        return AXES["steps"]
    return "Updates" if all(run.steps == run.offline_updates for run in runs) else "Offline updates, then env steps"


def _against_steps_and_time(
    summaries: Sequence[Summary], colours: Colours, y_label: str, draw: Callable[[Axes, Summary, str, float], None]
) -> Figure | None:
    """Two panels. `draw(axes, summary, axis, unit)` adds a group to one of them, with x divided by `unit`."""
    if not summaries:
        return None
    figure, (by_steps, by_time) = drawing.new_figure(summaries[0].group.env, height=2.7, rows=1, columns=2, sharey=True)
    seconds = [run.seconds for summary in summaries for run in summary.group.runs if run.seconds > 0]
    unit, unit_name = time_unit(max(seconds, default=0))
    for summary in summaries:
        draw(by_steps, summary, "steps", 1)
        draw(by_time, summary, "seconds", unit)
    drawing.finish_axes(by_steps, _steps_label(summaries))
    drawing.finish_axes(by_time, f"{AXES['seconds']} ({unit_name})")
    by_steps.set_ylabel(y_label)
    drawing.add_legend(figure, summaries, colours)
    return figure


def outcomes(summaries: Sequence[Summary], colours: Colours) -> Figure | None:
    """The four outcome counts of training episodes, per bin of steps."""
    runs = [run for summary in summaries for run in summary.group.runs]
    logged = [run.metrics["step"] for run in runs if (run.metrics["result/episodes"] > 0).any()]
    if not logged:
        return None
    interval = max(float(np.median(np.diff(steps, prepend=0))) for steps in logged)
    width = _round_up(max(max(steps[-1] for steps in logged) / _OUTCOME_BINS, interval, 1))
    figure, panels = drawing.new_figure(summaries[0].group.env, height=3.9, rows=2, columns=2, sharex=True)
    for axes, outcome in zip(panels, OUTCOMES, strict=True):
        for summary in summaries:
            _draw_group(axes, summary, colours, [outcome_counts(run, outcome, width) for run in summary.group.runs])
        if not axes.lines:
            axes.tick_params(left=False, labelleft=False)
            axes.text(0.5, 0.5, "no success signal", ha="center", va="center", transform=axes.transAxes)
        top = max(axes.get_ylim()[1], 1)
        axes.set_ylim(-0.03 * top, top)
        axes.set_title(outcome.capitalize())
    # This fixes the shared x limits, so it must wait until every panel is drawn.
    for index, axes in enumerate(panels):
        drawing.finish_axes(axes, _steps_label(summaries) if index >= 2 else "")
        axes.set_ylabel("" if index % 2 else f"Episodes per {short_number(width)} steps")
    drawing.add_legend(figure, summaries, colours)
    return figure


def logged_curves(
    summaries: Sequence[Summary], colours: Colours, titles: Mapping[str, str], interval: bool
) -> Figure | None:
    """A panel for each column of metrics.csv in `titles`, over training."""
    if not (names := list(titles)):
        return None
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure, panels = drawing.new_figure(summaries[0].group.env, 0.7 + 1.6 * rows, rows, columns, sharex=True)
    for axes, name in zip(panels, names, strict=False):
        for summary in summaries:
            lines = [(one.steps, one.values) for one in (logged_series(run, name) for run in summary.group.runs)]
            _draw_group(axes, summary, colours, lines, interval=interval)
        axes.set_title(titles[name])
        if is_share(name):
            axes.set_ylim(*_SHARE_LIMITS)
    for axes in panels[len(names) :]:
        axes.remove()
    for axes in panels[: len(names)]:
        drawing.finish_axes(axes, _steps_label(summaries))
        axes.tick_params(labelbottom=True)
    drawing.add_legend(figure, summaries, colours)
    return figure


def final_scores(summaries: Sequence[Summary], colours: Colours) -> Figure | None:
    """Each group's final scores, best group first, with a dot for each run."""
    plotted = [summary for summary in ranked(summaries) if any(summary.scores.values())][:RANKING_GROUPS]
    if not plotted:
        return None
    metrics = [metric for metric in METRICS if any(summary.scores[metric] for summary in plotted)]
    labels = [drawing.wrapped(drawing.label_of(summary), 48) for summary in plotted]
    row_height = 0.08 + 0.12 * max(label.count("\n") + 1 for label in labels)
    height = 0.95 + row_height * len(plotted)
    figure, panels = drawing.new_figure(plotted[0].group.env, height, rows=1, columns=len(metrics))
    rows = np.arange(len(plotted))
    tints = [colours.get(summary.label, "#8B949E") for summary in plotted]
    for axes, metric in zip(panels, metrics, strict=True):
        value, low, high = np.array([summary.final[metric] for summary in plotted]).T
        axes.hlines(rows, low, high, colors=tints, linewidth=7, alpha=0.35)
        axes.scatter(value, rows, s=90, c=tints, marker="|", linewidths=2, zorder=4)
        dots = [(score, row) for row, summary in enumerate(plotted) for score in summary.scores[metric]]
        axes.plot(*zip(*dots, strict=True), "o", color=drawing.INK, markersize=2, alpha=0.6, mew=0)
        axes.set(xlabel=f"Final {METRICS[metric].lower()}", ylim=(len(plotted) - 0.4, -0.6), yticks=[])
        axes.locator_params(axis="x", nbins=5)
        if metric == "success":
            axes.set_xlim(*_SHARE_LIMITS)
    panels[0].set_yticks(rows, labels, fontsize=7)
    panels[0].grid(False, axis="y")
    return figure


def improvement_matrix(summaries: Sequence[Summary], comparisons: Sequence[Comparison]) -> Figure | None:
    """The probability that a run of the row's group beats a run of the column's."""
    compared = {one.label for pair in comparisons for one in (pair.first, pair.second)}
    plotted = [summary for summary in ranked(summaries) if summary.label in compared][:MATRIX_GROUPS]
    if not plotted:
        return None
    size = len(plotted)
    position = {summary.label: index for index, summary in enumerate(plotted)}
    pairs = [pair for pair in comparisons if pair.first.label in position and pair.second.label in position]
    metrics = [metric for metric in METRICS if any(summary.scores[metric] for summary in plotted)]
    labels = [f"{drawing.wrapped(one.label, 40)}  ({index + 1})" for index, one in enumerate(plotted)]
    row_height = 0.16 + 0.11 * max(label.count("\n") + 1 for label in labels)
    figure, panels = drawing.new_figure(plotted[0].group.env, 0.9 + row_height * size, rows=1, columns=len(metrics))
    shades = LinearSegmentedColormap.from_list("improvement", ["#EBA97A", "#F4F5F7", "#78B4DC"])
    for axes, metric in zip(panels, metrics, strict=True):
        matrix = np.full((size, size), np.nan)
        for pair in pairs:
            value, low, high = pair.probability[metric]
            first, second = position[pair.first.label], position[pair.second.label]
            enough = min(len(pair.first.scores[metric]), len(pair.second.scores[metric])) >= FEW_RUNS
            star = "*" * (enough and (low > 0.5 or high < 0.5))
            for row, column, chance in ((first, second, value), (second, first, 1 - value)):
                matrix[row, column] = chance
                look = {"ha": "center", "va": "center", "size": 7.5 if size < 7 else 6}
                axes.text(column, row, share(chance) + star, look, in_layout=False)
        edges = np.arange(size + 1) - 0.5
        axes.pcolormesh(edges, edges, matrix, cmap=shades, vmin=0, vmax=1, edgecolors="white", linewidth=1)
        axes.set(ylim=(size - 0.5, -0.5), yticks=[], title=f"P(row > column), {metric}")
        axes.set_xticks(range(size), [f"({index + 1})" for index in range(size)])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(False)
    panels[0].set_yticks(range(size), labels, fontsize=7)
    return figure


def _round_up(value: float) -> float:
    """The next round number, such as 200, 250 or 500."""
    power = 10 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power >= value)
