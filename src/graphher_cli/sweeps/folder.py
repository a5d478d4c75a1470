"""A sweep's folder. The sweep and its jobs talk through files in its `.sweep/`, which works under any launcher."""

import contextlib
import hashlib
import itertools
import json
import shutil
import socket
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import filelock

from graphher_cli.errors import UsageError
from graphher_cli.runs.files import locked, to_json, write_text
from graphher_cli.runs.folder import RunFolder, find_runs, is_left_by_launcher
from graphher_cli.sweeps.results import Result


def _belongs_to_a_sweep(entry: Path) -> bool:
    """Whether a folder that has no `.sweep/`, such as a copy of a sweep's, may hold this and still be swept in."""
    if entry.name == "multirun.yaml":
        return b"name: graphher" in entry.read_bytes()
    if entry.name == "optimization_results.yaml":
        return entry.with_name("multirun.yaml").exists()
    return is_left_by_launcher(entry) or entry.suffix == ".db" or any(find_runs(entry))


class SweepFolder:
    """The folder `hydra.sweep.dir`. `given_path` is its path as the user wrote it, for messages."""

    def __init__(self, path: str) -> None:
        self.given_path = Path(path).expanduser()
        self.path = self.given_path.resolve()  # Jobs may start in another working directory.
        self._messages = self.path / ".sweep"
        self.has_jobs = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder. If it is new and the sweep is refused, it is removed again."""
        if RunFolder(self.path).is_run():
            raise UsageError(f"'{self.given_path}' holds a single run. Choose another hydra.sweep.dir.")
        if (
            self.path.is_dir()
            and not self._messages.is_dir()
            and not all(map(_belongs_to_a_sweep, self.path.iterdir()))
        ):
            raise UsageError(
                f"hydra.sweep.dir '{self.given_path}' holds other files and is no sweep. Choose an empty or new folder."
            )
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = locked(self._messages / "lock", self.given_path, "Another sweep is running", "hydra.sweep.dir")
        with contextlib.ExitStack() as cleanup, lock:
            # Only the sweep that got the lock removes the folder, and only after it has released the lock.
            cleanup.callback(self._remove_if_unused, made)
            yield

    def _remove_if_unused(self, made: list[Path]) -> None:
        if made and not self.has_jobs and not any(self.path.rglob(".lock")):  # A run may have started there since.
            shutil.rmtree(self.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another process may have put files there since.
                for parent in made[1:]:
                    parent.rmdir()

    def clear_messages(self) -> None:
        """Removes the stop request and the results that an earlier sweep left."""
        for path in [self._messages / "stop", *self._messages.glob("*.json")]:
            path.unlink(missing_ok=True)

    def ask_to_stop(self) -> None:
        """Asks the running jobs to save and stop, and the waiting ones not to start."""
        (self._messages / "stop").touch()

    def stopping(self) -> bool:
        """Whether the sweep has asked its jobs to stop."""
        return (self._messages / "stop").exists()

    @contextlib.contextmanager
    def slot(self) -> Iterator[int]:
        """Holds the lowest number that no other job of the sweep holds on this machine."""
        for number in itertools.count():
            lock = filelock.FileLock(self._messages / f"slot-{socket.gethostname()}-{number}", timeout=0)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire()
                break
        try:
            yield number
        finally:
            lock.release()

    def name(self, run: Path) -> str:
        """A job's name, which is the path of its folder within the sweep's."""
        return str(run.relative_to(self.path))

    def _result_path(self, run: Path) -> Path:
        return self._messages / f"{hashlib.sha256(bytes(run)).hexdigest()[:16]}.json"

    def post(self, run: Path, result: Result) -> None:
        """Leaves a job's result for the sweep to find."""
        with contextlib.suppress(OSError):  # A full disk should not hide the job's own error.
            write_text(self._result_path(run), to_json(asdict(result)))

    def posted(self, run: Path) -> Result | None:
        """The result that a job has posted, if any."""
        path = self._result_path(run)
        return Result(**json.loads(path.read_bytes())) if path.exists() else None

    def refresh(self) -> None:
        """Makes NFS forget that a result was missing, which it would otherwise remember for up to a minute."""
        with contextlib.suppress(OSError):  # Only the folder's owner may do this.
            self._messages.chmod(self._messages.stat().st_mode)
