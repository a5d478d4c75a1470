"""Errors that are shown to users without a traceback."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator


class UsageError(ValueError):
    """Bad config or input. The message names the cause and the fix; the CLI exits with 2."""


class GraphTooLarge(UsageError):
    """A graph does not fit the padding. The run is saved, and can be resumed with a higher limit."""


class RunFailed(RuntimeError):
    """A run that had started could not go on; the CLI exits with 1."""


class RunInterrupted(RuntimeError):
    """A signal stopped the run after it had saved; the CLI exits with 128 + the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)  # With both in `args`, the error can be pickled.
        self.signal_number = signal_number

    def __str__(self) -> str:
        return str(self.args[0])


def brief(error: BaseException) -> str:
    """An error's type and the start of its message, which may hold a whole tensor."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else text[:300] + '...'}"


def cause_of(error: BaseException) -> str:
    """One line on what went wrong."""
    if isinstance(error, SystemExit):
        return f"the env, or code that it uses, called sys.exit({repr(error.code) if error.code else ''})"
    return str(error) if isinstance(error, UsageError | RunFailed) else brief(error)


@contextlib.contextmanager
def refusing(explain: Callable[[str], str]) -> Iterator[None]:
    """Raises any error of the block as a `UsageError`. `explain` makes its message from the cause."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{explain(cause_of(error))} Set GRAPHHER_TRACEBACK=1 to see where.") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(set(known))
    folded = {known_name.casefold(): known_name for known_name in names}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
