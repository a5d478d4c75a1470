"""Keeps a folder to one writer at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from graphher_cli.errors import UsageError


@contextlib.contextmanager
def locked(lock_path: Path, folder: Path, holder: str, setting: str) -> Iterator[None]:
    """The system drops the lock when its process dies, however that happens.

    An error says that `holder` is in `folder`, and offers `setting` as the way to choose another.
    """
    lock = filelock.FileLock(lock_path, timeout=0)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{holder} in '{folder}'. Stop it first, or choose another {setting}.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to '{folder}': {error.strerror}. Choose another {setting}.") from None
    try:
        yield
    finally:
        lock.release()
