"""Numbers as text, and tables for the terminal, CSV and LaTeX, each with its own escaping."""

import contextlib
import csv
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from graphher_cli.reports.statistics import Estimate

MISSING = "-"
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    """A header and rows of cells, which the functions below write in each format."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | float]]  # numbers only in tables for CSV

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, str | float]], missing: str = "") -> "Table":
        """A table with a column for every key of any row."""
        header = list(dict.fromkeys(name for row in rows for name in row))
        return cls(header, [[row.get(name, missing) for name in header] for row in rows])


def short_number(value: float) -> str:
    """Three significant digits: 0.512, 12.3k, 1.5M."""
    if math.isnan(value):
        return MISSING
    value = float(f"{value:.3g}") + 0.0  # also turns -0 into 0
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def score(value: float) -> str:
    """A return as text, with the digits that tell returns apart however large they are."""
    if math.isnan(value):
        return MISSING
    if 0 < abs(value) < 0.1:
        return f"{value:#.2g}"
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
    return f"{value:z.{decimals}f}"


def share(value: float) -> str:
    """A rate between 0 and 1 as text."""
    return MISSING if math.isnan(value) else f"{value:.2f}"


def time_unit(seconds: float) -> tuple[float, str]:
    """The length in seconds and the name of a unit that suits this duration."""
    return (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 180 else (1, "s")


def duration(seconds: float) -> str:
    """A time as text, in a unit that suits it."""
    size, name = time_unit(seconds)
    return MISSING if math.isnan(seconds) else f"{short_number(seconds / size)} {name}"


def with_interval(estimate: Estimate, style: Callable[[float], str], horizon: float = math.nan) -> str:
    """`value [low, high]`. An infinite entry is known only to lie beyond `horizon`."""
    value, low, high = (f">{style(horizon)}" if math.isinf(part) else style(part) for part in estimate)
    return f"{value} [{low}, {high}]" if math.isfinite(estimate.low) else value


def to_terminal(table: Table) -> str:
    """Left-aligned columns of plain text."""
    return tabulate(table.rows, table.header, disable_numparse=True)


def to_csv(table: Table) -> str:
    """A table that a spreadsheet can open safely: text that looks like a formula gets a leading quote."""
    csv.writer(text := io.StringIO()).writerows(map(_csv_cell, row) for row in (table.header, *table.rows))
    return text.getvalue()


def _csv_cell(cell: str | float) -> str:
    if not isinstance(cell, str):
        return f"{cell:.12g}" if math.isfinite(cell) else ""
    with contextlib.suppress(ValueError):
        if math.isfinite(float(cell)):  # a negative setting is a number, not a formula
            return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def to_latex(table: Table, notes: Sequence[str]) -> str:
    """A booktabs `tabular` with a label column, numeric columns and notes at its foot."""

    def line(row: Sequence[str | float]) -> str:
        label, *numbers = (str(cell).translate(_LATEX) for cell in row)
        numbers = ["--" if cell == MISSING else cell.replace("-", "$-$") for cell in numbers]
        # The braces keep a leading [ or * from being read as an argument of the line break before it.
        return " & ".join([f"{{{label}}}", *numbers]) + r" \\"

    columns = len(table.header)
    foot = rf"\multicolumn{{{columns}}}{{p{{\linewidth}}}}"
    lines = [rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", r"\toprule", line(table.header), r"\midrule"]
    lines += [*map(line, table.rows), r"\bottomrule"]
    lines += [rf"{foot}{{\footnotesize {note.translate(_LATEX)}}} \\" for note in notes]
    return "\n".join([*lines, r"\end{tabular}"])
