"""The worker process of `SharedMemoryVecEnv`, and the parent's handle on it.

A worker is a fresh interpreter: forking is unsafe once torch has threads, and `multiprocessing` would
import the parent's main module again and refuses to start from a daemonic process.
"""

import contextlib
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from typing import IO, Any

import cloudpickle
import numpy as np

from graphher_cli import processes  # noqa: F401  (It lets an env terminate the processes that it forks.)
from graphher_cli.envs.vector.slot import EnvSlot, ObservationRows, build_env
from graphher_cli.errors import RunFailed

# A scheduler sends stop signals to every process. Workers ignore them, since the parent needs its envs to save.
IGNORED_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")]
_BOOT = (
    "import sys; sys.path[:] = sys.argv[5:]; from graphher_cli.envs.vector.worker import serve; "
    "serve(*map(int, sys.argv[1:5]))"
)


def send_message(pipe: IO[bytes], payload: bytes) -> None:
    """Writes `payload` after its length. `multiprocessing.Connection` would slow a cheap env's step by a fifth."""
    pipe.write(len(payload).to_bytes(8) + payload)
    pipe.flush()


def receive_message(pipe: IO[bytes]) -> bytes:
    """Reads one message, and raises `EOFError` if the other side is gone."""
    size = int.from_bytes(pipe.read(8))
    if not size or len(payload := pipe.read(size)) < size:
        raise EOFError
    return payload


def encode_step(action: Any) -> bytes:
    """Builds the request for one step."""
    # Pickling an array costs more than a cheap env's step, so plain ones travel as bytes.
    if isinstance(action, np.ndarray | np.generic) and action.dtype.kind in "biuf":
        return pickle.dumps(("step_array", (action.tobytes(), action.dtype.str, action.shape)))
    return cloudpickle.dumps(("step", (action,)))


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    read_fd, write_fd = os.pipe()
    return os.fdopen(read_fd, "rb"), os.fdopen(write_fd, "wb")


class Worker:
    """The parent's end of one worker process."""

    def __init__(self, memory_fd: int) -> None:
        child_requests, self.requests = _pipe()
        self.replies, child_replies = _pipe()
        self.busy = False  # whether a request awaits its reply
        self._reaped = False
        passed = (child_requests.fileno(), child_replies.fileno(), memory_fd)
        # The child inherits the blocked signals, which protects it until it can ignore them itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
        try:
            with child_requests, child_replies:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, *map(str, (*passed, os.getpid(), *sys.path))],
                    stdin=subprocess.DEVNULL,
                    pass_fds=passed,
                    env={"OMP_NUM_THREADS": "1", **os.environ},
                    start_new_session=True,  # Ctrl-C then spares the env's simulator, and `reap` can find it.
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, payload: bytes) -> None:
        """Sends a pickled request: the name of a slot's method, and its arguments."""
        self.busy = True
        # A dead worker is reported when its reply is awaited.
        with contextlib.suppress(BrokenPipeError):
            send_message(self.requests, payload)

    def ask_to_stop(self) -> None:
        """Tells an idle worker to close its env. A busy one stops when it finds its pipes closed."""
        if not self.busy:
            self.send(pickle.dumps(("close", ())))
        with contextlib.suppress(BrokenPipeError), self.replies:
            self.requests.close()

    def reap(self, deadline: float) -> None:
        """Waits for the process until `deadline`, a time of `time.monotonic`. Then kills it and all that it started."""
        if self._reaped:  # Another process may have its id by now.
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0.0, deadline - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a dead group.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reaped = True


def _exit_with_parent(parent: int) -> None:
    """Ends the worker and its children once its parent is gone. If it is stuck in its env, it sees no pipe close."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1.0)  # lets an idle worker close its env
    os.killpg(0, signal.SIGKILL)


def _encode_error(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        # Exceptions with their own constructors often fail to unpickle, or come back with another message.
        intact = str(pickle.loads(cloudpickle.dumps(error))) == str(error)
    except Exception:
        intact = False
    if not intact:
        error = RunFailed(f"{type(error).__name__}: {error}")
    return cloudpickle.dumps((False, (error, trace)))


def _without_unsendable(value: Any) -> Any:
    """Returns a step's or a reset's result without the entries of its infos that cannot be pickled."""
    if type(value) is tuple:
        return tuple(map(_without_unsendable, value))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        item = _without_unsendable(item) if isinstance(item, dict) else item
        try:
            cloudpickle.dumps(item)
        except Exception as error:
            message = f"The info's '{key}' cannot leave its worker ({error}). It is left out; workers=false keeps it."
            warnings.warn(message, stacklevel=1)
        else:
            kept[key] = item
    return kept


def _encode_result(result: Any, command: str) -> bytes:
    try:
        return pickle.dumps((True, result), pickle.HIGHEST_PROTOCOL)
    except Exception:  # cloudpickle is slower, but also takes lambdas and local classes
        holds_infos = command in ("reset", "step", "step_array")
        return cloudpickle.dumps((True, _without_unsendable(result) if holds_infos else result))


class _WorkerSlot(EnvSlot):
    """A slot that is set up in two requests, because the memory's size follows from the env's space."""

    def __init__(self, memory_fd: int) -> None:
        self.memory_fd = memory_fd

    def build(self, env_fn: Any) -> tuple[Any, ...]:
        """Builds the env, and returns its spaces and metadata."""
        self.env = build_env(env_fn)
        return self.env.observation_space, self.env.action_space, self.env.metadata

    def attach(self, index: int, count: int) -> None:
        """Maps the shared memory, of whose `count` rows this env writes row `index`."""
        self.index = index
        self.rows = ObservationRows(self.env.observation_space, count, mmap.mmap(self.memory_fd, 0))

    def step_array(self, data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
        """Steps with an action that came as raw bytes."""
        return self.step(np.ndarray(shape, dtype, bytearray(data))[()])


def _ignore(number: int, frame: object) -> None:
    """Unlike `SIG_IGN`, a handler does not pass to the programs that an env starts."""


def serve(read_fd: int, write_fd: int, memory_fd: int, parent: int) -> None:
    """Answers the parent's requests until it closes the worker or disappears."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, _ignore)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    for fd in (read_fd, write_fd, memory_fd):
        os.set_inheritable(fd, False)
    del sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    slot = _WorkerSlot(memory_fd)
    requests, replies = os.fdopen(read_fd, "rb"), os.fdopen(write_fd, "wb")
    with contextlib.suppress(EOFError, BrokenPipeError), requests, replies:
        while True:
            request = receive_message(requests)
            try:
                command, args = pickle.loads(request)
                if command == "close":
                    break
                reply = _encode_result(getattr(slot, command)(*args), command)
            except Exception as error:
                reply = _encode_error(error)
            send_message(replies, reply)
    if hasattr(slot, "env"):
        slot.env.close()
    if os.getppid() != parent:  # Nobody is left to reap what the env has started.
        os.killpg(0, signal.SIGTERM)
