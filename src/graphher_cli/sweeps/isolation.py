"""Calls a function in a fork of this process.

Launchers reuse their workers. A fork leaves nothing behind for the next job, takes no other job with it when it
crashes, and does not pay for importing the ML stack again.
"""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from graphher_cli.importing import importing_libraries
from graphher_cli.processes import end_descendants_at_exit
from graphher_cli.training.signals import STOP_SIGNALS, StopSignals

Result = TypeVar("Result")
POLL_SECONDS = 0.1
# A run saves on this signal however often it comes, while a second SIGTERM would end it unsaved.
RELAYED_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)
CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork.


class ProcessDied(RuntimeError):
    """The fork ended without a result."""


def import_training_stack() -> None:
    """Imports once, before forking, what every job would otherwise import again."""
    # Without this, a library that asks for CUDA on import starts the driver, which a fork then cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with importing_libraries():
        importlib.import_module("graphher_cli.training.launch")
        importlib.import_module("torch._dynamo")  # SAC, PPO and PyG's layers import it, which takes a second.


def _stop_when_orphaned() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    while True:
        os.kill(os.getpid(), RELAYED_SIGNAL)
        time.sleep(5 * POLL_SECONDS)


def _run_in_fork(function: Callable[[], object], receiver: Connection, sender: Connection) -> None:
    receiver.close()  # If the parent dies, `send` must fail and not block.
    atexit._clear()  # The exit handlers registered so far belong to the parent.
    end_descendants_at_exit()
    StopSignals().__enter__()  # It is never left, so that a late signal cannot cut short the run's last writes.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    try:
        result = function()
        # The parent ends this process once it has the result, so all cleaning up comes first.
        gc.collect()
        atexit._run_exitfuncs()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        sender.send(result)
    except (KeyboardInterrupt, BrokenPipeError):
        sys.exit(1)


def isolated(function: Callable[[], Result], should_stop: Callable[[], object], kill: bool = False) -> Result:
    """Returns `function()`, called in a fork. Raises `ProcessDied` if the fork ends without a result.

    While `should_stop()` is true, the fork is told to save and stop again and again, because a run heeds that only once
    it trains. With `kill`, it is ended at once.
    """
    import_training_stack()
    if not CAN_FORK:
        return function()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=_run_in_fork, args=(function, receiver, sender))
    fork.start()
    assert fork.pid is not None
    try:
        # The pipe never reports the fork's death, because this process and the fork's children also hold it open.
        while not receiver.poll(POLL_SECONDS) and fork.is_alive():
            if should_stop():
                os.kill(fork.pid, signal.SIGKILL if kill else RELAYED_SIGNAL)
        sender.close()
        with receiver, contextlib.suppress(EOFError):
            if receiver.poll():
                return receiver.recv()
    finally:
        fork.kill()
        fork.join()
    code = fork.exitcode or 0
    cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    raise ProcessDied(f"Its process {cause}.")
