"""The figure of a planner's graph, with the routes of an evaluation."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from graphher_cli.errors import UsageError
from graphher_cli.reports import drawing
from graphher_cli.reports.reading import Run
from graphher_cli.reports.summary import Summary, ranked

MOST_PANELS = 4


def routes(summaries: Sequence[Summary]) -> Figure | None:
    """The first run of each of the best groups that plan over goals in a plane, or None if there is no such group."""
    found = [(one, saved) for one in ranked(summaries) if (saved := _navigator(one.group.runs[0]))][:MOST_PANELS]
    if not found:
        return None
    rows, columns = (len(found) + 1) // 2, min(len(found), 2)
    title = f"{found[0][0].group.env}: the planner's graph, and routes from ● to ★"
    figure, panels = drawing.new_figure(title, 5.4 * rows / columns, rows, columns)
    for axes, (summary, saved) in zip(panels, found, strict=False):
        _draw(axes, saved["graph"], saved["trails"])
        axes.set_title(drawing.wrapped(summary.label, 44, 2))
    for axes in panels[len(found) :]:
        axes.set_visible(False)
    return figure


def _navigator(run: Run) -> dict[str, Any] | None:
    if run.folder is None or run.settings.get("planner") != "graph":
        return None
    try:
        saved = run.folder.load_model().get("navigator")
    except UsageError:  # The run has saved no model yet, or only its logs were copied.
        return None
    return saved if saved and saved["graph"]["points"].shape[1] == 2 else None


def _draw(axes: Axes, graph: dict[str, Any], trails: list[np.ndarray]) -> None:
    from graphher_cli.planner.graph import MAX_FAILURES  # It brings in SciPy, which other reports do without.

    points, edges = graph["points"], graph["edges"][graph["failures"] < MAX_FAILURES]
    axes.add_collection(LineCollection(list(points[edges]), colors=drawing.GREY, linewidths=0.5))
    axes.plot(*points.T, ".", color=drawing.GREY, markersize=3)
    for trail, colour in zip(trails, cycle(drawing.PALETTE)):
        axes.plot(*trail.T, color=colour, linewidth=1.1)
        axes.plot(*trail[0], "o", color=colour, markersize=4)
        axes.plot(*trail[-1], "*", color=colour, markersize=9)
    axes.set_aspect("equal")
    axes.grid(visible=False)
