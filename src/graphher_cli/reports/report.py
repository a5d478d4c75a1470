"""`graphher report`: from run folders to tables, figures and a page. It imports nothing that a run names."""

import base64
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import jinja2

from graphher_cli.errors import UsageError
from graphher_cli.reports import figures, tables
from graphher_cli.reports.formats import to_csv, to_latex, to_terminal
from graphher_cli.reports.grouping import Group, group_runs, renamed
from graphher_cli.reports.reading import Run, printable, read_runs
from graphher_cli.reports.statistics import RESAMPLES
from graphher_cli.reports.summary import Comparison, Summary, compare, summarise
from graphher_cli.reports.tasks import task_table

TITLE = "graphher report"
_KEY = "Scores: interquartile mean [95% interval]. Steps and time: censored median; >X means not by X."
_LATEX_HEAD = r"% A tabular per env. Needs \usepackage{booktabs}."  # It also marks a folder as a report's.


class Section(NamedTuple):
    """All that the report says about one env."""

    title: str
    stem: str  # of its figures' file names
    summaries: list[Summary]
    comparisons: list[Comparison]


def write_report(
    directories: Sequence[Path],
    out: Path,
    threshold: float = 0.9,
    *,
    title: str = TITLE,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Writes the report on all runs under `directories` into `out`, and returns its table as text.

    :param threshold: the success rate that steps and time are measured to.
    :param title: the heading of the page.
    :param labels: new names for envs and groups, by the names that the table gives them otherwise.
    """
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 < threshold <= 1:
        raise UsageError(f"threshold={threshold} is not a success rate. Give one above 0 and up to 1, such as 0.9.")
    runs = read_runs(directories)
    unreadable = [run for run in runs if run.status == "unreadable"]
    sections = _sections(renamed(group_runs(runs), labels or {}), threshold)
    summaries = [summary for section in sections for summary in section.summaries]
    files = {
        "summary.tex": _latex(sections, len(unreadable), threshold),
        "summary.csv": to_csv(tables.summary_data(summaries, threshold)),
        "runs.csv": to_csv(tables.run_data(summaries, unreadable)),
        "comparisons.csv": to_csv(tables.comparison_data([pair for one in sections for pair in one.comparisons])),
    }
    try:
        _require_ours(out, [*files, "report.html", *(f"figures/{section.stem}_*" for section in sections)])
        (out / "figures").mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (out / name).write_text(text, encoding="utf-8", newline="")
        all_labels = list(dict.fromkeys(summary.label for summary in summaries))
        pictures = [
            figures.write_figures(one.summaries, one.comparisons, all_labels, threshold, out / "figures" / one.stem)
            for one in sections
        ]
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
        templates.globals.update(tables=tables, figures=figures, task_table=task_table)
        templates.globals.update(base64=base64.b64encode, resamples=RESAMPLES)
        page = templates.get_template("report.html").render(
            title=printable(title),
            runs=runs,
            unreadable=unreadable,
            sections=sections,
            pictures=pictures,
            threshold=threshold,
        )
        (out / "report.html").write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write to '{out}': {error.strerror or error}. Name another with out=DIR.") from error
    return _terminal(sections, unreadable, threshold)


def _sections(envs: Mapping[str, list[Group]], threshold: float) -> list[Section]:
    sections: list[Section] = []
    for title, groups in envs.items():
        base = re.sub(r"[^a-z0-9]+", "_", title.lower())[:80].strip("_") or "env"  # a safe file name on any system
        stems = chain([base], (f"{base}_{number}" for number in count(2)))
        stem = next(stem for stem in stems if all(stem != section.stem for section in sections))
        summaries = [summarise(group, threshold) for group in groups]
        sections.append(Section(groups[0].env, stem, summaries, compare(summaries)))
    return sections


def _require_ours(out: Path, patterns: Sequence[str]) -> None:
    """Refuses to overwrite files, unless an earlier report wrote them."""
    mark = out / "summary.tex"
    if mark.is_file() and mark.read_bytes().startswith(_LATEX_HEAD.encode()):
        return
    if taken := [path for pattern in patterns for path in out.glob(pattern)]:
        raise UsageError(f"The report would overwrite '{taken[0]}', which no report wrote. Name another with out=DIR.")


def _terminal(sections: Sequence[Section], unreadable: Sequence[Run], threshold: float) -> str:
    blocks = []
    for title, _, summaries, _ in sections:
        table = to_terminal(tables.results(summaries, threshold))
        hints = [f"hint: {hint}" for hint in tables.hints(summaries)]
        blocks.append("\n".join([title, table, *tables.footnotes(summaries), *hints]))
        blocks += [to_terminal(one) for one in (task_table(summaries), tables.further_scores(summaries)) if one.rows]
    if unreadable:
        blocks.append("\n".join(f"Unreadable: {run.name}: {run.remarks}" for run in unreadable))
    return "\n\n".join([*blocks, _KEY])


def _latex(sections: Sequence[Section], unreadable: int, threshold: float) -> str:
    blocks = [_LATEX_HEAD]
    for title, _, summaries, _ in sections:
        table = tables.results(summaries, threshold)
        notes = [_KEY, *tables.footnotes(summaries)]
        notes += [f"Unreadable runs, of unknown env: {unreadable}."] if unreadable else []
        blocks.append(to_latex(table._replace(header=[title, *table.header[1:]]), notes))
        blocks += [to_latex(one, []) for one in (task_table(summaries), tables.further_scores(summaries)) if one.rows]
    return "\n\n".join(blocks) + "\n"
