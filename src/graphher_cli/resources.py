"""The memory that this job may use, which in a container or on a cluster is less than the machine's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The least of the machine's memory, the limits of the job's control groups and `ulimit -v`, in bytes."""
    address_space = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return min(limit for limit in (psutil.virtual_memory().total, address_space, *_cgroup_limits()) if limit > 0)


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's group and of all groups above it, in versions 2 and 1 of cgroups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # A group without a limit has no file, or the word "max".
                yield int((CGROUPS / controllers / folder / name).read_text())
