"""Writing files safely: each appears whole or not at all, and a folder has one writer at a time."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from graphher_cli.errors import UsageError


@contextlib.contextmanager
def replacing_path(path: Path, stem: str | None = None) -> Iterator[Path]:
    """Gives a hidden path to write to. That file replaces `path` once the block has ended and it is on disk.

    The hidden file is named after `path`. Writers that may race for one path must each give their own `stem`.
    """
    partial = path.with_name(f".{stem or path.name}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):  # On a read-only disk, this error would hide the first one.
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Like `replacing_path`, but gives an open binary file."""
    with replacing_path(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    """Replaces `path` with `text` in UTF-8."""
    with replacing(path) as file:
        file.write(text.encode())


def sync(path: Path) -> None:
    """Waits until the file's contents are on disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser accepts. NaN and the infinities, which JSON lacks, become null."""
    lenient = json.dumps(value, default=lambda item: item.tolist())  # NumPy's numbers and arrays
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None), indent=indent)


@contextlib.contextmanager
def output_file(out: Path, *suffixes: str) -> Iterator[Path]:
    """Gives a path to write, which replaces `out` if all goes well. A bad `out` is refused before any work."""
    with contextlib.ExitStack() as stack:
        try:
            if out.suffix.lower() not in suffixes or out.is_dir():
                raise UsageError(f"out must name a file that ends in {' or '.join(suffixes)}, not '{out}'.")
            out.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(replacing_path(out, stem=f"{os.getpid()}{out.suffix}"))
            partial.touch()
        except OSError as error:
            raise UsageError(f"Cannot write '{out}': {error.strerror}. Choose another file with out=FILE.") from None
        yield partial


@contextlib.contextmanager
def locked(lock_path: Path, folder: Path, holder: str, setting: str) -> Iterator[None]:
    """Holds the lock file `lock_path` for the block, or raises `UsageError` at once.

    The error says that `holder` is in `folder`, and offers `setting` as the way to choose another folder.
    """
    lock = filelock.FileLock(lock_path, timeout=0)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        held = f"It holds the lock '{lock_path}'."
        if owner := lock_owner(lock_path):
            held = f"The lock '{lock_path}' belongs to {owner}. If that process has ended, delete the file."
        raise UsageError(f"{holder} in '{folder}'. Stop it first, or choose another {setting}. {held}") from None
    except OSError as error:
        raise UsageError(f"Cannot write to '{folder}': {error.strerror}. Choose another {setting}.") from None
    try:
        yield
    finally:
        lock.release()


def lock_owner(lock_path: Path) -> str | None:
    """The process that a lock file names, if any.

    With `flock` the file is empty, and the system releases it when its process dies. On a file system without
    `flock`, filelock writes a process id and a host into it, and another host cannot tell if that process lives.
    """
    with contextlib.suppress(OSError, ValueError):
        pid, host, *_ = lock_path.read_text().split()
        return f"process {int(pid)} on {host}"
    return None
