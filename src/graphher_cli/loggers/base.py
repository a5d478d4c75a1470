"""Loggers are views of the run folder: one that fails is dropped, and training goes on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol


class Logger(Protocol):
    logged_step: float  # rows up to this step are already in it

    def write(self, row: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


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
        self._loggers.pop(name, None)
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
