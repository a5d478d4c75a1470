"""The vector env that steps each env in a worker process. It needs a POSIX system."""

import mmap
import os
import pickle
import select
import tempfile
import time
import weakref
from typing import IO, Any

import cloudpickle
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from graphher_cli.envs.vector.in_process import EnvFns, SlotVecEnv, common_space
from graphher_cli.envs.vector.slot import ObservationRows, StepResult
from graphher_cli.envs.vector.worker import Worker, encode_step, receive_message
from graphher_cli.errors import RunFailed, UsageError
from graphher_cli.spaces.records import record_dtype


def _nameless_file() -> IO[bytes]:
    """Opens a file without a name, which the kernel frees however the processes that share it end."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("graphher-observations"), "r+b")
    return tempfile.TemporaryFile()


def _stop(workers: list[Worker], owner: int, grace_seconds: float) -> None:
    """Asks the workers to close their envs, and kills those that outlast the grace period."""
    if os.getpid() != owner:  # a forked copy does not own the workers
        return
    for worker in workers:
        worker.ask_to_stop()
    deadline = time.monotonic() + grace_seconds
    while workers:
        workers.pop().reap(deadline)


class SharedMemoryVecEnv(SlotVecEnv):
    """Runs each env in a worker process that writes its observations into shared memory.

    An error in building, resetting or stepping an env closes all workers and is raised here. An error in
    `env_method` or `get_attr` is raised too, but the workers live on.
    """

    def __init__(self, env_fns: EnvFns) -> None:
        if not hasattr(select, "poll"):
            raise UsageError("Worker processes need a POSIX system. Set workers=false (in Python, use RecordVecEnv).")
        self._workers: list[Worker] = []
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid(), grace_seconds=5.0)
        self._poller = select.poll()
        self._index_of: dict[int, int] = {}  # from a reply pipe's descriptor to its env's index
        self._stepping = False
        self._results: list[StepResult] | None = None
        try:
            with _nameless_file() as file:
                for index, env_fn in enumerate(env_fns):
                    self._workers.append(worker := Worker(file.fileno()))
                    self._index_of[worker.replies.fileno()] = index
                    self._poller.register(worker.replies, select.POLLIN)
                    worker.send(cloudpickle.dumps(("build", (env_fn,))))
                built = self._collect()
                space = common_space([observation_space for observation_space, _, _ in built])
                count = len(built)
                file.truncate(max(1, count * record_dtype(space).itemsize))
                self._rows = ObservationRows(space, count, mmap.mmap(file.fileno(), 0))
            for index, worker in enumerate(self._workers):
                worker.send(pickle.dumps(("attach", (index, count))))
            self._collect()
            _, action_space, metadata = built[0]
            super().__init__(count, space, action_space)
            self.metadata = metadata
        except BaseException:
            self._abort()
            raise

    @property
    def pids(self) -> list[int]:
        """The workers' process ids; empty once closed."""
        return [worker.process.pid for worker in self._workers]

    def reset(self) -> VecEnvObs:
        """Resets every env, with the seeds and options that were set for this reset."""
        self._await_step()
        self._results = None
        for worker, seed, options in zip(self._workers, self._seeds, self._options, strict=True):
            worker.send(cloudpickle.dumps(("reset", (seed, options))))
        return self._finish_reset(self._collect())

    def step_async(self, actions: np.ndarray) -> None:
        """Sends the actions. The workers start on them at once."""
        self._await_step()
        requests = [encode_step(actions[index]) for index in range(self.num_envs)]
        self._stepping = True
        for worker, request in zip(self._workers, requests, strict=True):
            worker.send(request)

    def step_wait(self) -> VecEnvStepReturn:
        """Waits for the step that `step_async` started."""
        self._await_step()
        results, self._results = self._results, None
        if results is None:
            raise UsageError("No step is under way. Call step_async before step_wait.")
        return self._finish_step(results)

    def close(self) -> None:
        """Closes the envs and ends the workers. A second call does nothing."""
        self._finalizer()

    def _abort(self) -> None:
        _stop(self._workers, os.getpid(), grace_seconds=1.0)
        self._finalizer.detach()

    def _await_step(self) -> None:
        """Waits for any step that is under way and keeps its results, so that the pipes are free."""
        if not self._workers:
            raise RunFailed("This vector env is closed. Build a new one.")
        if self._stepping:
            self._stepping = False
            self._results = self._collect()

    def _call(self, indices: VecEnvIndices, command: str, *args: Any) -> list[Any]:
        self._await_step()
        request = cloudpickle.dumps((command, args))
        results = []
        for index in self._get_indices(indices):
            self._workers[index].send(request)
            results += self._collect(fatal=False)
        return results

    def _collect(self, fatal: bool = True) -> list[Any]:
        """Returns the busy workers' replies in env order. With `fatal`, an env's error ends all workers.

        Replies are read as they arrive, so that a hung env cannot hide another's error.
        """
        replies: dict[int, Any] = {}
        expected = sum(worker.busy for worker in self._workers)
        try:
            while len(replies) < expected:
                events = self._poller.poll(200)  # milliseconds
                if not events:
                    # A dead worker's pipe stays open if its env forked a child, so the processes are checked too.
                    for index, worker in enumerate(self._workers):
                        if worker.process.poll() is not None:
                            raise self._death_error(index)
                for fd, _ in events:
                    index = self._index_of[fd]
                    try:
                        succeeded, value = pickle.loads(receive_message(self._workers[index].replies))
                    except EOFError:
                        raise self._death_error(index) from None
                    self._workers[index].busy = False
                    if not succeeded:
                        error, trace = value
                        error.add_note(f"In the worker of env {index}:\n{trace}")
                        raise error
                    replies[index] = value
        except BaseException:
            if fatal or any(worker.busy for worker in self._workers):
                self._abort()
            raise
        return [replies[index] for index in sorted(replies)]

    def _death_error(self, index: int) -> RunFailed:
        worker = self._workers[index]
        worker.reap(time.monotonic() + 1.0)
        code = worker.process.returncode
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return RunFailed(f"The worker of env {index} {cause}. Run the env in-process to see more.")
