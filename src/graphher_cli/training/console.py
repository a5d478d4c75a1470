"""What a run prints while it goes, all to stderr."""

import sys
import time
from typing import Any

from tqdm import tqdm

from graphher_cli.runs.logs import OUTCOMES

PLAIN_LINE_SECONDS = 10.0
BAR_SECONDS = 0.1
SHORT_OUTCOMES = ("succ", "fail", "trunc", "term")  # The full names overflow a bar of under 110 columns.


def say(text: str) -> None:
    """Prints a line to stderr, above the progress bar if there is one."""
    tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    """Prints a warning to stderr."""
    say(f"warning: {text}")


class Progress:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, step: int, total: int, offline_updates: int = 0) -> None:
        self._total, self._offline_updates = total, offline_updates
        self._first_step = step
        self._started_at = self._shown_at = time.monotonic()
        self._bar = tqdm(
            total=total, initial=step, unit=" steps", unit_scale=True, dynamic_ncols=True, leave=False,
            smoothing=0.05, mininterval=0, miniters=1, disable=not sys.stderr.isatty(),
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt} {rate_noinv_fmt} ETA {remaining}{postfix}",
        )  # fmt: skip

    def update(self, step: int, totals: dict[str, Any]) -> None:
        """Shows the step and the run's outcome counts, unless they were shown a moment ago."""
        now = time.monotonic()
        if now - self._shown_at < (PLAIN_LINE_SECONDS if self._bar.disable else BAR_SECONDS):
            return
        self._shown_at = now
        labels = SHORT_OUTCOMES if not self._bar.disable and (self._bar.ncols or 0) < 110 else OUTCOMES
        values = ("-" if totals[name] is None else totals[name] for name in OUTCOMES)
        counts = " ".join(f"{label} {value}" for label, value in zip(labels, values, strict=True))
        unit = "step"
        if step <= self._offline_updates:
            unit, counts = "update", "offline"
        self._bar.unit = f" {unit}s"
        if not self._bar.disable:
            self._bar.set_postfix_str(counts, refresh=False)
            self._bar.update(min(step, self._total) - self._bar.n)
        elif rate := (step - self._first_step) / (now - self._started_at):
            eta = tqdm.format_interval(max(self._total - step, 0) / rate)
            say(f"{unit} {step:,} of {self._total:,}: {rate:,.0f} {unit}s/s, ETA {eta}, {counts}")

    def close(self) -> None:
        """Removes the bar."""
        self._bar.close()
