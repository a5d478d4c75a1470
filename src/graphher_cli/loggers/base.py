"""What the loggers share. They only copy metrics.csv, so one that fails is dropped and training goes on."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from graphher_cli.runs.files import write_text


class Logger(Protocol):
    """A destination for the rows of metrics.csv."""

    logged_step: float  # It already holds the rows up to this step.

    def write(self, row: Mapping[str, float]) -> None:
        """Logs one row, whose `step` is above `logged_step`."""

    def close(self, failed: bool) -> None:
        """Flushes what is left. `failed` says whether the run ended with an error."""


class StepMarker:
    """The last step that a logger took, kept in a file so that a resumed run knows where to go on."""

    def __init__(self, directory: Path, name: str = "logged_step") -> None:
        directory.mkdir(exist_ok=True)
        self._path = directory / name

    def read(self) -> float:
        """The stored step, or -1 if there is none."""
        try:
            return float(self._path.read_text())
        except (FileNotFoundError, ValueError):
            return -1

    def write(self, step: float) -> None:
        """Stores `step` atomically, so that a kill cannot leave the file empty."""
        write_text(self._path, str(step))


class Loggers:
    """Opens each logger, and brings it up to date with the rows that the run already has."""

    def __init__(
        self,
        openers: Mapping[str, Callable[[], Logger]],
        history: Iterable[Mapping[str, Any]],
        warn: Callable[[str], None],
    ) -> None:
        self._loggers: dict[str, Logger] = {}
        self._warn = warn
        for name, opener in openers.items():
            try:
                self._loggers[name] = opener()
            except Exception as error:
                self._drop(name, error)
        for row in history:
            self.write(row)

    def _drop(self, name: str, error: Exception) -> None:
        if (logger := self._loggers.pop(name, None)) is not None:
            with contextlib.suppress(Exception):  # Left open, it would keep its threads and its W&B run alive.
                logger.close(failed=True)
        self._warn(f"The {name} logger failed ({type(error).__name__}: {error}). metrics.csv still has everything.")

    def each(self, action: Callable[[Logger], None]) -> None:
        """Calls `action` on each logger, and drops those on which it raises."""
        for name, logger in list(self._loggers.items()):
            try:
                action(logger)
            except Exception as error:
                self._drop(name, error)

    def write(self, row: Mapping[str, Any]) -> None:
        """Gives a row to each logger that does not have it yet."""
        numbers = {key: float(value) for key, value in row.items()}
        self.each(lambda logger: logger.write(numbers) if numbers["step"] > logger.logged_step else None)

    def close(self, failed: bool) -> None:
        """Closes every logger. Calling it again does nothing."""
        self.each(lambda logger: logger.close(failed))
        self._loggers.clear()
