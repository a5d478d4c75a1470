"""A run's two CSV logs, `episodes.csv` and `metrics.csv`: their columns, and how they are read and written."""

import csv
import io
import itertools
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphher_cli.errors import UsageError
from graphher_cli.runs.files import replacing, sync, write_text

Row = dict[str, Any]
TASK = "task"  # the one column of episodes.csv that holds text

EPISODES, METRICS = "episodes.csv", "metrics.csv"
OUTCOMES = ("success", "failed", "truncated", "terminated")
COUNTED = (*OUTCOMES, "success_any_step")
# What an evaluation episode did with its object, and whether its goal lay above that. Reports show the first three.
BEHAVIOURS = ("reached", "moved", "lifted", "at_goal", "goal_in_air")
EPISODE_COLUMNS = ["step", "env", "length", "return", *COUNTED]
STAGE = "curriculum/stage"
METRIC_COLUMNS = [
    "step",
    "time/train_seconds",
    *(f"result/{name}" for name in ("episodes", *COUNTED, "return", "length")),
    "eval/success_rate",
    "eval/return",
]


def read_log(path: Path, finished: bool, on_damage: Callable[[str], None] | None = None) -> list[Row]:
    """The rows of a log as numbers, without their empty cells.

    A missing file or a damaged row raises `UsageError`. With `on_damage` it is described to that and skipped.
    A file that is no log at all always raises.
    """
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
        if not finished:  # the last line may be half written, and stop in the middle of a number
            text = text[: text.rfind("\n") + 1]
        header, *lines = [line for line in csv.reader(text.splitlines()) if any(line)] or [["step"]]
    except (OSError, csv.Error) as error:
        raise UsageError(f"Cannot read '{path}' ({error}). Restore it from a copy.") from None
    if "step" not in header:
        raise UsageError(
            f"'{path}' has no 'step' column. If a spreadsheet saved it, save it again as UTF-8, with commas between "
            "cells and with decimal points."
        )
    rows = [row for line in lines if (row := _numbers(header, line))]
    if len(rows) < len(lines) or not path.exists():
        damage = f"has damaged rows: {len(lines) - len(rows)}" if lines else "is missing"
        if on_damage is None:
            raise UsageError(f"'{path}' {damage}. Restore it from a copy.")
        on_damage(f"{path.name} {damage}")
    return rows


def _numbers(header: list[str], line: list[str]) -> Row | None:
    """None unless the line has a step, and a number or nothing in every column but that of the task's name."""
    try:
        row = {name: cell if name == TASK else float(cell) for name, cell in zip(header, line, strict=True) if cell}
    except ValueError:
        return None
    return row if "step" in row else None


class CsvFile:
    """A log that is open for appending. A row with a new key widens the header, and None is an empty cell.

    What another program has changed is never overwritten. The changed file is kept under another name, and the log
    goes on from whatever rows can still be read.

    :param rows_to_keep: how many rows the file should have. Later ones come from a killed run, and are dropped.
    :param checksum: the `checksum` that the log had with those rows, if it is known.
    :param warn: is told when the file is missing or has been changed.
    """

    def __init__(
        self,
        path: Path,
        columns: list[str],
        rows_to_keep: int = 0,
        checksum: int | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.path = path
        self.columns = list(columns)
        self.count = rows_to_keep
        self.checksum = checksum
        self._warn = warn
        self.rewrite(self.read())

    def read(self) -> list[Row]:
        """The log's rows as text, without their empty cells. If the file was changed, a copy of it is kept."""
        if not self.path.exists():
            if self.count:
                self._warn(f"'{self.path}' is missing. A new one goes on without its {self.count:,} rows.")
            return []
        data = self.path.read_bytes()
        whole_lines = data[: data.rfind(b"\n") + 1]  # a kill may have cut the last line short
        header, rows = _parse(whole_lines)
        as_we_write = _text(header, rows, with_header=True).encode() == whole_lines
        if as_we_write and len(rows) >= self.count and self.checksum in (None, self._checksum(rows[: self.count])):
            return rows[: self.count]
        names = (self.path.with_suffix(f".changed-{number}.csv") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        with replacing(kept) as file:
            file.write(data)
        rows = sorted(rows, key=lambda row: float(row["step"]))[: self.count]
        self._warn(
            f"'{self.path}' has been changed, and is kept as '{kept.name}'. "
            f"A new one goes on from the {len(rows):,} of its {self.count:,} rows that could be read."
        )
        return rows

    def append(self, rows: list[Row]) -> None:
        """Adds rows at the end."""
        if rows and (self._looks_changed() or any(key not in self.columns for row in rows for key in row)):
            self.rewrite(self.read() + rows)
        elif rows:
            with self.path.open("ab") as file:
                self._size += file.write(_text(self.columns, rows, with_header=False).encode())
            self.count += len(rows)
            self.checksum = self._checksum(rows, start=self.checksum or 0)

    def rewrite(self, rows: list[Row]) -> None:
        """Replaces all rows."""
        self.columns = list(dict.fromkeys([*self.columns, *(key for row in rows for key in row)]))
        write_text(self.path, _text(self.columns, rows, with_header=True))
        self._size = self.path.stat().st_size
        self.count = len(rows)
        self.checksum = self._checksum(rows)

    def sync(self) -> None:
        """Waits until all rows are on disk."""
        if self._looks_changed():
            self.rewrite(self.read())
        sync(self.path)

    def _looks_changed(self) -> bool:
        """A quick test for each write. A change that keeps the size is found when the file is next read."""
        return not self.path.exists() or self.path.stat().st_size != self._size

    def _checksum(self, rows: list[Row], start: int = 0) -> int:
        """A running CRC of the cells. Neither the order of the columns nor a new, empty one changes it."""
        cells = (f"{key}={row[key]!s};" for row in rows for key in sorted(row) if row[key] is not None)
        return zlib.crc32("".join(cells).encode(), start)


def _parse(data: bytes) -> tuple[list[str], list[Row]]:
    """The header, and the rows that hold a step and only numbers."""
    try:
        header, *lines = list(csv.reader(data.decode("utf-8-sig", "replace").splitlines())) or [[]]
    except csv.Error:
        return [], []
    readable = [line for line in lines if _numbers(header, line)]
    return header, [{name: cell for name, cell in zip(header, line, strict=True) if cell} for line in readable]


def _text(columns: list[str], rows: list[Row], with_header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if with_header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
