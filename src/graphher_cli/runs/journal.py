"""`episodes.csv` and `metrics.csv`, and the outcome counts that tie them together."""

import csv
import io
import os
from pathlib import Path
from typing import Any

from graphher_cli.runs.tree import replacing

Row = dict[str, Any]
OUTCOMES = ("success", "failed", "truncated", "terminated")
COUNTED = (*OUTCOMES, "success_any_step")
EPISODE_COLUMNS = ["step", "env", "length", "return", *COUNTED]
METRIC_COLUMNS = [
    "step",
    "time/train_seconds",
    *(f"result/{name}" for name in ("episodes", *COUNTED, "return", "length")),
    "eval/success_rate",
    "eval/return",
]


class CsvFile:
    """Appends rows. A row with a new key widens the header, and None is an empty cell."""

    def __init__(self, path: Path, columns: list[str], rows_to_keep: int = 0) -> None:
        self.path, self.columns = path, list(columns)
        self._rewrite(self.read()[:rows_to_keep] if rows_to_keep else [])

    def read(self) -> list[Row]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            return [{key: cell for key, cell in row.items() if key and cell} for row in csv.DictReader(file)]

    def _text(self, rows: list[Row], header: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    def _rewrite(self, rows: list[Row]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(key for row in rows for key in row)]))
        with replacing(self.path) as file:
            file.write(self._text(rows, header=True))
        self.count = len(rows)

    def append(self, rows: list[Row]) -> None:
        if any(key not in self.columns for row in rows for key in row):
            self._rewrite(self.read() + rows)
        elif rows:
            with self.path.open("ab") as file:
                file.write(self._text(rows, header=False))
            self.count += len(rows)

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


def _add(sums: Row, episode: Row, names: tuple[str, ...]) -> None:
    sums["episodes"] += 1
    for name in names:
        if episode[name] is not None:
            sums[name] = (sums[name] or 0) + episode[name]


class Journal:
    """Opened with a checkpoint's state, it cuts off whatever was written after that checkpoint."""

    def __init__(self, folder: Path, has_success: bool, state: Row | None = None) -> None:
        self._has_success = has_success
        state = state or {"episodes": 0, "metrics": 0, "totals": self._zero(OUTCOMES), "interval": None}
        self.episodes = CsvFile(folder / "episodes.csv", EPISODE_COLUMNS, state["episodes"])
        self.metrics = CsvFile(folder / "metrics.csv", METRIC_COLUMNS, state["metrics"])
        self.totals: Row = state["totals"]
        self._interval: Row = state["interval"] or self._zero((*COUNTED, "return", "length"))

    def _zero(self, names: tuple[str, ...]) -> Row:
        unknown = () if self._has_success else ("success", "failed", "success_any_step")
        return {name: None if name in unknown else 0 for name in ("episodes", *names)}

    def add_episodes(self, episodes: list[Row]) -> None:
        self.episodes.append(episodes)
        for episode in episodes:
            _add(self.totals, episode, OUTCOMES)
            _add(self._interval, episode, (*COUNTED, "return", "length"))

    def close_interval(self, step: int, values: Row) -> Row:
        """Writes, and returns, the row of the interval that ends at `step`."""
        sums, self._interval = self._interval, self._zero((*COUNTED, "return", "length"))
        for name in ("return", "length"):
            sums[name] = sums[name] / sums["episodes"] if sums["episodes"] else None
        row = {"step": step, **{f"result/{name}": value for name, value in sums.items()}, **values}
        row = {key: value for key, value in row.items() if value is not None}
        self.metrics.append([row])
        return row

    def get_state(self) -> Row:
        """Flushes both files to disk, since a checkpoint is about to count on them."""
        self.episodes.sync()
        self.metrics.sync()
        counts = {"episodes": self.episodes.count, "metrics": self.metrics.count}
        return {**counts, "totals": dict(self.totals), "interval": dict(self._interval)}
