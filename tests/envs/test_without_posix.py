"""Training without workers needs nothing that Windows lacks."""

import builtins
import importlib
import multiprocessing
import re
import sys
import warnings

import pytest
from tiny_runs import info, tiny

POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}
POSIX_NAMES = {
    "signal": r"SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN)$).*|pthread_.*|alarm|[gs]etitimer|pause|sig(?!nal$).*",
    "os": r"fork.*|register_at_fork|killpg|[gs]et(sid|pg.*|e?[ug]id|priority|loadavg)|sched_.*|memfd_create|uname|nice"
    r"|sysconf|statvfs|mkfifo|fdatasync|sync|lockf|f?chown|fchmod|pread|pwrite|pipe2|wait(3|4|id)?|W(NOHANG|IF.*)"
    r"|O_(DIRECTORY|NOFOLLOW|NONBLOCK|CLOEXEC|SYNC)",
    "select": r"e?poll|E?POLL.*",
}


class WithoutPosix:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if re.fullmatch(POSIX_NAMES[self._module.__name__], name):
            raise AttributeError(f"{self._module.__name__}.{name} does not exist on Windows")
        return getattr(self._module, name)


def train_without_posix():
    """Imports graphher afresh. The names are hidden from it alone, since libraries choose theirs by platform."""
    real_import = builtins.__import__

    def restricted_import(name, globals=None, *args, **kwargs):
        ours = (globals or {}).get("__name__", "").startswith("graphher_cli")
        if ours and name in POSIX_MODULES:
            raise ModuleNotFoundError(name)
        module = real_import(name, globals, *args, **kwargs)
        return WithoutPosix(module) if ours and name in POSIX_NAMES else module

    builtins.__import__ = restricted_import
    warnings.simplefilter("ignore")  # the bundled tasks are registered a second time
    for name in [name for name in sys.modules if name.startswith("graphher_cli")]:
        del sys.modules[name]
    from graphher_cli.cli.main import exit_status

    assert exit_status(["train", *tiny(), "total_steps=40", "run_dir=run"]) == 0
    assert exit_status(["resume", "run", "total_steps=60"]) == 0
    importlib.import_module("graphher_cli.sweeps.isolation").CAN_FORK = False
    assert exit_status(["train", "-m", *tiny(), "total_steps=40", "seed=0,1", "hydra.sweep.dir=sweep"]) == 0
    assert exit_status(["train", *tiny(), "workers=true", "run_dir=other"]) != 0


@pytest.mark.slow
def test_runs_and_sweeps_work_and_workers_are_refused(capfd):
    process = multiprocessing.get_context("fork").Process(target=train_without_posix)
    process.start()
    process.join()
    errors = capfd.readouterr().err
    assert process.exitcode == 0, errors
    assert (info("run")["status"], info("run")["steps"]) == ("finished", 60)
    assert info("sweep/1")["status"] == "finished"
    assert "need a POSIX system" in errors
