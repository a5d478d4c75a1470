"""Loggers are views of the run folder: one that fails is dropped, and training goes on."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol


class Logger(Protocol):
    logged_step: float  # rows up to this step are already in it

    def write(self, row: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class StepMarker:
    """The last step that a logger took, kept in a file so that a resumed run knows where to go on."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._path = directory / "logged_step"

    def read(self) -> float:
        try:
            return float(self._path.read_text())
        except (FileNotFoundError, ValueError):
            return -1

    def write(self, step: float) -> None:
        partial = self._path.with_suffix(".partial")  # a kill must not leave the marker empty
        partial.write_text(str(step))
        partial.replace(self._path)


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
            with contextlib.suppress(Exception):  # or a sweep would keep its threads and its W&B run open
                logger.close(failed=True)
        self._warn(f"The {name} logger failed ({type(error).__name__}: {error}). metrics.csv still has everything.")

    def each(self, action: Callable[[Logger], None]) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                action(logger)
            except Exception as error:
                self._drop(name, error)

    def write(self, row: Mapping[str, Any]) -> None:
        numbers = {key: float(value) for key, value in row.items()}
        self.each(lambda logger: logger.write(numbers) if numbers["step"] > logger.logged_step else None)

    def close(self, failed: bool) -> None:
        self.each(lambda logger: logger.close(failed))
        self._loggers.clear()
