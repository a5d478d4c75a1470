"""`graphher train -m`: Hydra's sweepers and launchers, with a supervisor between the two."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobRuntime, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from tabulate import tabulate

from graphher_cli.config.composer import Composer
from graphher_cli.config.request import Request, normalised
from graphher_cli.errors import RunFailed, RunInterrupted, UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.stdout import print_result
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.jobs import Job, JobPlanner
from graphher_cli.sweeps.launchers import SubmititQueue, launcher_kind, pool_size, ray_gpus
from graphher_cli.sweeps.results import Result, worst
from graphher_cli.sweeps.sweepers import is_optuna, prepare_search, reopen_study, require_within_limit
from graphher_cli.sweeps.task import Task, announce
from graphher_cli.training.signals import ECHO_SECONDS, StopSignals

# These are not in train.yaml, because a run's own config.yaml can be swept too.
HYDRA_DEFAULTS = ["hydra/output=sweep", "hydra/job_logging=none", "hydra/hydra_logging=none"]
HEADER = ["job", "status", "steps", "success", "return", "objective", "overrides"]


def _literal(key: str, value: object) -> str:
    """An override that Hydra reads as plain text."""
    return f"{key}={QuotedString(str(value), Quote.single).with_quotes()}"


def labels(jobs: list[Job]) -> list[str]:
    """For each job, the overrides that set it apart."""
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    return [" ".join(override.lstrip("+") for override in job.overrides if override not in shared) for job in jobs]


def _cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def table(jobs: list[Job], sweep: SweepFolder) -> str:
    """A row for each job, followed by the first line of each job's error."""
    rows, errors = [], []
    for job, label in zip(jobs, labels(jobs), strict=True):
        result = job.result or Result("not started")
        name = sweep.name(job.folder) if job.folder else "-"
        scores = [_cell(result.success_rate, ".0%"), _cell(result.mean_return, ".2f"), _cell(result.objective, "g")]
        rows.append([name, result.status, _cell(result.steps, ","), *scores, label])
        if result.error:
            errors.append(f"job {name}: {result.error.splitlines()[0]}")
    return "\n".join([tabulate(rows, HEADER, "plain", disable_numparse=True), *errors])


class SweepSignals(StopSignals):
    """Passes the first signal on to the jobs. A second SIGINT or SIGTERM raises `KeyboardInterrupt`."""

    def __init__(self, sweep: SweepFolder) -> None:
        super().__init__()
        self._sweep = sweep
        self._first_time = 0.0

    def _note(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received = number
            self._first_time = time.monotonic()
            self._sweep.ask_to_stop()
            message = f"{signal.Signals(number).name}: waiting for the running jobs to save. A second one ends them.\n"
            with contextlib.suppress(OSError):
                os.write(2, message.encode())  # `print` fails if the signal has interrupted another `print`.
        elif number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() - self._first_time >= ECHO_SECONDS:
            raise KeyboardInterrupt


class Supervisor:
    """Stands in for the launcher: it checks each batch, passes on what is left to run, and keeps the results."""

    def __init__(self, launcher: Any, composer: Composer, config: DictConfig, sweep: SweepFolder) -> None:
        self._launcher = launcher
        self._config = config
        self._sweep = sweep
        self._kind = launcher_kind(config)
        self.search = not config.hydra.sweeper._target_.endswith(".BasicSweeper")
        remote = self._kind not in ("basic", "joblib", "local")
        self._planner = JobPlanner(composer, config, sweep, remote=remote, search=self.search)
        self._queue = SubmititQueue(launcher, sweep, slurm=remote) if self._kind in ("slurm", "local") else None
        self._sizes_pool = self._kind == "joblib" and launcher.joblib["n_jobs"] == -1
        self._asks_for_gpus = self._kind == "ray" and launcher.ray_cfg.remote.get("num_gpus") == "auto"
        self.signals = SweepSignals(sweep)
        self.batch_size: int | None = None
        self.jobs: list[Job] = []

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Hydra's `Launcher.launch`. Each job's return value is its objective."""
        if not job_overrides:
            raise UsageError("The sweep has no jobs. Check for an empty range() or glob().")
        jobs = self._planner.check(job_overrides)
        self._refuse_bad_configs(jobs)
        self._planner.place(jobs)
        if new := self._planner.try_out(jobs):
            self._refuse_bad_configs(new)
        self.jobs += jobs
        self._sweep.has_jobs = True
        pending = [job for job in jobs if job.result is None]
        print(f"Running {len(pending)} of {len(jobs)} jobs in '{self._sweep.given_path}'.", file=sys.stderr)
        size = self.batch_size or len(jobs)
        for start in range(0, len(pending), size):
            if not self.signals.received:
                self._run(pending[start : start + size], initial_job_idx + start)
        if self.signals.received:
            raise InterruptedError  # It is the only way out of the sweeper's loop.
        return [JobReturn(job.overrides, status=JobStatus.COMPLETED, _return_value=self._score(job)) for job in jobs]

    def _refuse_bad_configs(self, jobs: list[Job]) -> None:
        """A refused job stops the sweep in its first batch. In a later batch of a search it is a failed trial."""
        refused = [(label, job.result) for label, job in zip(labels(jobs), jobs, strict=True) if job.result]
        if refused and not self.jobs:
            lines: dict[str | None, str] = {}  # One line for each distinct error.
            for label, result in refused:
                lines.setdefault(result.error, f"{label}: {result.error}".removeprefix(": "))
            causes = "\n".join(list(lines.values())[:3])
            raise UsageError(f"{len(refused)} of {len(jobs)} jobs cannot run, so none was started.\n{causes}")
        for label, result in refused:
            announce(label, result)

    def _run(self, jobs: list[Job], first: int) -> None:
        """Hands `jobs` to the launcher, and gives each its result whatever becomes of the launcher."""
        sweep = self._sweep
        runs = [job.folder for job in jobs if job.folder]
        batch = [
            [*job.overrides, _literal("hydra.sweep.dir", sweep.path), _literal("hydra.sweep.subdir", sweep.name(run))]
            for job, run in zip(jobs, runs, strict=True)
        ]
        if self._sizes_pool:
            self._launcher.joblib["n_jobs"] = pool_size(len(jobs), max(job.cores for job in jobs))
        lost = "It ended without a result."
        try:
            if self._queue is not None:
                self._queue.run(lambda: self._launcher.launch(batch, first), runs)
                lost += f" Its log is under '{self._queue.logs}'."
            elif self._kind == "ray":
                self._launcher.launch([], first)  # This starts Ray, which takes over SIGTERM, so ours is set again.
                if self._asks_for_gpus:
                    self._ask_ray_for_gpus(jobs)
                with self.signals:
                    self._collect(jobs, self._launcher.launch(batch, first))
            else:
                self._collect(jobs, self._launcher.launch(batch, first))
        except UsageError:
            raise
        except Exception as error:
            if self.signals.received:  # The signal has ended one of the launcher's workers too.
                return
            raise RunFailed(f"The launcher failed: {str(error).strip() or type(error).__name__}") from error
        finally:
            for job, run in zip(jobs, runs, strict=True):
                job.result = job.result or sweep.posted(run) or self._missing(run, lost)

    def _ask_ray_for_gpus(self, jobs: list[Job]) -> None:
        import ray

        remote = self._launcher.ray_cfg.remote
        devices = [job.settings.device for job in jobs if job.settings]
        cluster = ray.cluster_resources()
        with read_write(remote):
            remote.num_gpus = ray_gpus(devices, remote.num_cpus, cluster)
        if remote.num_gpus and not cluster.get("GPU"):  # Ray would keep the jobs waiting for ever.
            raise UsageError(
                "device=cuda needs a GPU, and Ray has none. Use device=cpu, or wait for a cluster to scale up with "
                "hydra.launcher.ray.remote.num_gpus=1."
            )

    @staticmethod
    def _collect(jobs: list[Job], returns: Sequence[JobReturn]) -> None:
        for job, returned in zip(jobs, returns, strict=True):
            value = returned._return_value
            job.result = value if isinstance(value, Result) else Result("failed", f"{type(value).__name__}: {value}")

    def _missing(self, run: Path, error: str) -> Result:
        """The result of a job that has posted none."""
        if not self.signals.received:
            return Result.read(run, "failed", error)
        return Result.read(run, "interrupted" if RunFolder(run).is_run() else "not started")

    def _score(self, job: Job) -> float | None:
        if job.result is not None and job.result.objective is not None:
            return job.result.objective
        return worst(self._config.objective.metric) if self.search else None

    def conclude(self, arguments: list[str]) -> None:
        """Raises if the sweep was stopped or a job failed. A search fails only if all of its trials do."""
        undone = sum(not (job.result and job.result.done) for job in self.jobs)
        again = [word for word in arguments if not word.startswith("hydra.sweep.dir=")]
        command = shlex.join(["graphher", "train", *again, f"hydra.sweep.dir={self._sweep.given_path}"])
        if (number := self.signals.received) and (undone or self.search or not self.jobs):
            saved = f"stopped, and the running jobs have saved. To continue: {command}"
            raise RunInterrupted(f"{signal.Signals(number).name}: {saved if self.jobs else 'no job ran.'}", number)
        if undone and (not self.search or undone == len(self.jobs)):
            raise RunFailed(f"{undone} of {len(self.jobs)} jobs did not finish. To try those again: {command}")


def _compose(composer: Composer, request: Request) -> DictConfig:
    """The config of the sweep as a whole, with the sweeper's `params` written as the command line's overrides are."""
    JobRuntime().set("name", "graphher")
    config = composer.compose([*HYDRA_DEFAULTS, *request.overrides], RunMode.MULTIRUN)
    with composer.errors_explained():
        sweeper = config.hydra.sweeper
        if sweeper.get("params"):
            params = (normalised(f"{key}={value}").partition("=") for key, value in sweeper.params.items())
            sweeper.params = {key: value for key, _, value in params}
        if is_optuna(config):
            prepare_search(config, request.overrides)
        config.hydra.sweep.dir = str(Path(str(config.hydra.sweep.dir)).expanduser())
    return config


def run_sweep(request: Request, arguments: list[str]) -> None:
    """Runs `graphher train -m`. `arguments` is the command line, for the message that says how to continue."""
    composer = Composer(request.config_dir, request.config_name)
    config = _compose(composer, request)
    require_within_limit(composer, config)
    sweep = SweepFolder(config.hydra.sweep.dir)
    task = Task(sweep, request.config_dir, request.config_name, launcher_kind(config), os.getpid(), str(Path.cwd()))
    with sweep.opened(), composer.errors_explained():
        context = HydraContext(composer.loader, Callbacks(config))
        sweeper: Any = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=task, config=config)
        core = getattr(sweeper, "sweeper", sweeper)  # A plugin's sweeper wraps the one that does the work.
        core.launcher = supervisor = Supervisor(core.launcher, composer, config, sweep)
        # The supervisor composes each job anyway, and unlike Hydra's check it stops for a signal.
        core.validate_batch_is_legal = lambda batch: None
        if not supervisor.search:
            # The supervisor takes over the batching, so that it gets the whole grid and checks all of it first.
            supervisor.batch_size = core.max_batch_size
            core.max_batch_size = None
        sweep.clear_messages()
        if is_optuna(config):
            reopen_study(config, str(sweep.path))
        context.callbacks.on_multirun_start(config=config, config_name=request.config_name)
        try:
            with supervisor.signals:
                sweeper.sweep(list(OmegaConf.to_container(config.hydra.overrides.task)))  # type: ignore[arg-type]
        except (InterruptedError, UsageError):
            if not supervisor.signals.received:
                raise
        except KeyboardInterrupt:
            message = "Stopped at once. The jobs will continue from their last checkpoints."
            raise RunInterrupted(message, supervisor.signals.received or signal.SIGINT) from None
        finally:
            if supervisor.jobs:
                print_result(table(supervisor.jobs, sweep))
        context.callbacks.on_multirun_end(config=config, config_name=request.config_name)
    supervisor.conclude(arguments)
    if is_optuna(config):
        best = OmegaConf.load(sweep.path / "optimization_results.yaml")
        words = " ".join(f"{key.lstrip('+')}={value}" for key, value in best.best_params.items())
        print_result(f"Best of the study: {config.objective.metric} {best.best_value:g} with {words}")
    print_result(f"Sweep: {sweep.given_path}")
