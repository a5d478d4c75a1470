"""Ends the processes that a run leaves behind: workers, and the simulators and daemons that its envs start.

A process marks itself by its limit on file locks, which Linux has long ignored. Every descendant inherits the limit,
however it is started or detaches itself, and other processes can read it. A watchdog, which is this file run as a
script, ends whatever has the mark once the run is gone, so not even SIGKILL leaves anything.
"""

import atexit
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

RLIMIT_LOCKS = 10  # Python has no name for it.
POLL_SECONDS = 0.05
GRACE_SECONDS = 2.0  # between SIGTERM and SIGKILL


def end_descendants_at_exit() -> None:
    """From now on, no process that this one starts outlives it. Only Linux can promise that."""
    if sys.platform != "linux":
        return
    import multiprocessing.util  # Its exit handler waits for children, so it must be registered before ours.
    import resource
    import subprocess

    def end_descendants() -> None:
        if os.getpid() != owner:  # A fork inherits the exit handlers.
            return
        left = _terminate(mark)
        for child in multiprocessing.active_children():
            child.kill()
        if not left:
            watchdog.kill()
            watchdog.wait()

    owner, hard = os.getpid(), resource.getrlimit(RLIMIT_LOCKS)[1]
    mark = 2**40 + int.from_bytes(os.urandom(5))
    if hard != resource.RLIM_INFINITY:  # There is no room for a mark that is surely ours alone.
        return
    resource.setrlimit(RLIMIT_LOCKS, (hard, hard))  # The watchdog of a sweep must not end that of its job.
    null = subprocess.DEVNULL
    command = [sys.executable, "-I", "-S", __file__, str(owner), str(mark)]
    watchdog = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)
    resource.setrlimit(RLIMIT_LOCKS, (mark, hard))
    atexit.register(end_descendants)


def _marked(mark: int) -> dict[int, bool]:
    """The other living processes that have the mark, and whether each heeds SIGTERM."""
    import resource

    found = {}
    for pid in (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()):
        with contextlib.suppress(OSError):  # It has ended, or belongs to someone else.
            if pid != os.getpid() and resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
                status = dict(line.partition(":\t")[::2] for line in lines)
                if not status["State"].startswith("Z"):
                    found[pid] = not int(status.get("SigIgn", "0"), 16) >> (signal.SIGTERM - 1) & 1
    return found


def _signal_marked(mark: int, number: int) -> bool:
    """Sends the signal to every process with the mark, and says whether there was any."""
    for pid in (pids := _marked(mark)):
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    return bool(pids)


def _terminate(mark: int) -> bool:
    """Sends SIGTERM, waits a while for those that heed it, and says whether any process is left.

    Python's resource trackers ignore it. They clean up and end by themselves once their parent has gone.
    """
    if not _signal_marked(mark, signal.SIGTERM):
        return False
    deadline = time.monotonic() + GRACE_SECONDS
    while any((left := _marked(mark)).values()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return bool(left)


def _watch(owner: int, mark: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler sends these to every process of a job.
    while os.getppid() == owner:
        time.sleep(4 * POLL_SECONDS)
    if _marked(mark):
        time.sleep(10 * POLL_SECONDS)  # Workers notice by themselves, and close their envs.
        _terminate(mark)
    while _signal_marked(mark, signal.SIGKILL):
        time.sleep(POLL_SECONDS)


def _heed_sigterm() -> None:
    """A fork inherits our handler, which only takes note, and so its parent could not terminate it."""
    if str(getattr(signal.getsignal(signal.SIGTERM), "__module__", "")).startswith("graphher_cli."):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_heed_sigterm)
