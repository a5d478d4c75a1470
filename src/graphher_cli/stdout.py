"""Keeps stdout for a command's results, whatever envs and their libraries print."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

_results: ContextVar[TextIO | None] = ContextVar("results", default=None)


def print_result(text: object, end: str = "\n") -> None:
    """Prints to the real stdout, also inside `only_results_on_stdout`."""
    print(text, end=end, file=_results.get(), flush=True)


@contextlib.contextmanager
def only_results_on_stdout() -> Iterator[None]:
    """Sends what Python code prints to stderr, unless it uses `print_result`."""
    token = _results.set(sys.stdout)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _results.reset(token)


@contextlib.contextmanager
def private_stdout() -> Iterator[None]:
    """Gives `sys.stdout` a file descriptor of its own, and points descriptor 1 at stderr for good.

    C libraries and child processes write to descriptor 1, and some do so as the process exits.
    """
    if sys.stdout is None:  # The program was started with its stdout closed.
        yield
        return
    # With backslashreplace, a narrow locale cannot cost a run its closing line.
    stream = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(stream):
            yield
    finally:
        with contextlib.suppress(BrokenPipeError):
            stream.close()
