"""Tells Hydra's launchers apart, sizes what they run at once, and follows the jobs that submitit has submitted."""

import getpass
import math
import shutil
import subprocess
import time
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig

from graphher_cli.errors import RunFailed, UsageError
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.task import announce

POLL_SECONDS = 0.2
SQUEUE_SECONDS = 10  # Slurm's controller serves the whole cluster, so it is asked rarely.
RESULT_SECONDS = 30  # How long a shared disk may take to show a job's result. It is submitit's longest wait.


def launcher_kind(config: DictConfig) -> str:
    """The launcher's class in one word: "basic", "joblib", "local" or "slurm" (both submitit's), "ray", or another."""
    return config.hydra.launcher._target_.rpartition(".")[2].removesuffix("Launcher").lower()


def pool_size(jobs: int, cores_per_job: int) -> int:
    """How many jobs fit on this machine at once. joblib's count of cores heeds affinity and container limits."""
    import joblib

    return max(1, min(jobs, joblib.cpu_count() // cores_per_job))


def ray_gpus(devices: list[str], cpus_per_job: float, cluster: dict[str, float]) -> float:
    """How much of a GPU each of the jobs with these `devices` asks of a Ray cluster with these resources.

    A job with `device=auto` may stay on the CPU, so it asks only for a share that keeps no job waiting.
    """
    gpus = cluster.get("GPU", 0)
    if any(device.startswith("cuda") for device in devices):
        return 1
    if not gpus or "auto" not in devices:
        return 0
    at_once = max(1, min(len(devices), cluster.get("CPU", 0) // max(cpus_per_job, 1)))
    return math.floor(1e4 / math.ceil(at_once / gpus)) / 1e4  # Ray counts in units of 0.0001.


class SubmititQueue:
    """Follows the jobs of a submitit launcher, on Slurm or as local processes.

    The launcher's own waiting shows no job's error, gives up at the first job that is lost, and without Slurm's
    accounting waits for ever for one that was cancelled.
    """

    def __init__(self, launcher: Any, sweep: SweepFolder, slurm: bool) -> None:
        self._sweep = sweep
        self._slurm = slurm
        self.logs = Path(str(launcher.params["submitit_folder"]).partition("%")[0])
        if slurm and not (shutil.which("sbatch") and shutil.which("squeue")):
            raise UsageError("Slurm's commands are not on the PATH. Start from a login node, or use another launcher.")
        if slurm and (earlier := self._live()):
            raise UsageError(
                f"Slurm still has jobs of the sweep in '{sweep.given_path}'. "
                f"Wait for them, or: scancel {' '.join(earlier)}"
            )

    def _submitted(self) -> set[str]:
        return {path.name.removesuffix("_submitted.pkl") for path in self.logs.rglob("*_submitted.pkl")}

    def _live(self) -> list[str] | None:
        """The ids of this sweep's waiting and running jobs, or None if Slurm does not answer."""
        if not (submitted := self._submitted()):
            return []
        if not self._slurm:  # A local job's id is its pid.
            try:
                children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
            except psutil.NoSuchProcess:
                return None
            return sorted(submitted & {str(child.pid) for child in children})
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}"]
        answer = subprocess.run(command, capture_output=True, text=True)
        return None if answer.returncode else sorted(submitted & set(answer.stdout.split()))

    def run(self, launch: Callable[[], object], runs: list[Path]) -> None:
        """Calls `launch`, and returns once the job of each of `runs` has posted its result or has left the queue."""
        earlier = self._submitted()
        errors: list[BaseException] = []
        # The launcher may wait for ever. A ThreadPool's thread is a daemon, so it does not hold up the exit.
        pool = ThreadPool(1)
        launching = pool.apply_async(launch, error_callback=errors.append)
        pool.close()
        waiting = runs
        last_asked = time.monotonic()
        while (waiting := self._announce_results(waiting)) or not launching.ready():
            time.sleep(POLL_SECONDS)
            launcher_ended = launching.ready()
            if errors and self._submitted() == earlier:
                raise RunFailed(f"The jobs could not be submitted: {errors[0]}") from errors[0]
            stopping = self._sweep.stopping()
            if time.monotonic() - last_asked < (SQUEUE_SECONDS if self._slurm and waiting and not stopping else 1):
                continue
            last_asked = time.monotonic()
            all_submitted = len(self._submitted() - earlier) >= len(runs) or launcher_ended
            live = self._live()
            if live and stopping and self._slurm:
                subprocess.run(["scancel", "--state=PENDING", *live], capture_output=True)
            if all_submitted and live == []:
                self._await_late_results(waiting)
                return

    def _await_late_results(self, runs: list[Path]) -> None:
        """Gives the results of jobs that have left the queue time to arrive from their nodes."""
        # After a stop, the jobs that were cancelled while they waited will never post one.
        deadline = time.monotonic() + (RESULT_SECONDS if self._slurm and not self._sweep.stopping() else 0)
        self._sweep.refresh()
        while (runs := self._announce_results(runs)) and time.monotonic() < deadline:
            time.sleep(5 * POLL_SECONDS)
            self._sweep.refresh()

    def _announce_results(self, runs: list[Path]) -> list[Path]:
        """Announces the results that have been posted for `runs`, and returns the runs that still have none."""
        results = {run: self._sweep.posted(run) for run in runs}
        for run, result in results.items():
            if result is not None:
                announce(self._sweep.name(run), result)
        return [run for run in runs if results[run] is None]
