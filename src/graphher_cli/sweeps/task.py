"""The task function: what a launcher runs for each job, wherever that is."""

import contextlib
import io
import os
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from graphher_cli.config.request import Request, normalised
from graphher_cli.errors import RunFailed, RunInterrupted, UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.isolation import ProcessDied, isolated
from graphher_cli.sweeps.results import Result
from graphher_cli.training.signals import StopSignals


def announce(name: str, result: Result) -> None:
    """Says on stderr how a job ended."""
    print(f"job {name} {result.status}{f': {result.error}' if result.error else '.'}", file=sys.stderr, flush=True)


def take_gpu(turn: int) -> None:
    """Hides all but one GPU from this process, which has not used any yet. Consecutive turns get different ones."""
    import torch

    if (count := torch.cuda.device_count()) > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[turn % count] if visible else str(turn % count)


class WorkerSignals(StopSignals):
    """Notes every signal in `seen`, because Slurm may send SIGTERM just before the SIGUSR2 that asks for a requeue."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def _note(self, number: int, frame: object) -> None:
        self.seen.add(number)
        super()._note(number, frame)


class _LabelledStream(io.TextIOBase):
    """Writes whole lines under a job's name, since several jobs share the terminal."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._open_line = ""

    def write(self, text: str) -> int:
        *lines, self._open_line = (self._open_line + text).split("\n")
        self._stream.write("".join(f"[{self._name}] {line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


@dataclass
class Task:
    """Runs one job in a fork and posts its result. It never raises an `Exception`, which would end the sweep.

    Launchers pickle it. `launcher` is what `launcher_kind` gives, and `sweep_pid` and `cwd` are those of the command.
    """

    sweep: SweepFolder
    config_dir: str | None
    config_name: str
    launcher: str
    sweep_pid: int
    cwd: str

    def __call__(self, config: DictConfig) -> Result:
        """Runs the job that Hydra's global config describes. Its overrides are composed again, to settle `auto`."""
        hydra = HydraConfig.get()
        run = self.sweep.path / hydra.sweep.subdir
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)  # Interpolations stay as they were written.
        in_sweep_process = self.launcher in ("basic", "joblib") and os.getpid() == self.sweep_pid
        in_pool = self.launcher == "joblib" and not in_sweep_process
        signals = WorkerSignals()

        def should_stop() -> bool:
            return bool(signals.received) or self.sweep.stopping() or (in_pool and os.getppid() != self.sweep_pid)

        if in_pool:  # It keeps the handlers: if Ctrl-C ended an idle worker, joblib would kill the rest unsaved.
            signals.__enter__()
        # The sweep's own process has its handlers already.
        with contextlib.nullcontext() if in_pool or in_sweep_process else signals:
            result = Result("not started")
            if not should_stop():
                try:
                    with self.sweep.slot() as slot:
                        turn = slot if config.device in ("auto", "cuda") else None
                        result = isolated(lambda: self._train(run, overrides, in_pool, turn), should_stop)
                except ProcessDied as error:
                    result = Result.read(run, "interrupted") if should_stop() else self._record_death(run, str(error))
                announce(self.sweep.name(run), result)
        if signals.received and not (result.done or in_pool or self.sweep.stopping()):
            self._hand_back(signals.seen)
        self.sweep.post(run, result)
        return result

    def _hand_back(self, seen: set[int]) -> None:
        """Ends the process in the way that makes the scheduler start the job again. The run has already saved."""
        if self.launcher in ("slurm", "local") and signal.SIGUSR2 in seen:
            with contextlib.suppress(RuntimeError):  # submitit raises this once max_num_timeout is used up.
                signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues the job and exits.
        elif self.launcher in ("slurm", "ray") and signal.SIGTERM in seen:
            sys.exit(128 + signal.SIGTERM)  # No result is posted, or the sweep would take the job for ended.

    def _train(self, run: Path, overrides: list[str], labelled: bool, gpu_turn: int | None) -> Result:
        from graphher_cli.training.launch import launch

        if gpu_turn is not None:
            take_gpu(gpu_turn)
        options = ["--config-dir", self.config_dir, "--config-name", self.config_name] if self.config_dir else []
        stream = _LabelledStream(sys.stderr, self.sweep.name(run)) if labelled else sys.stderr
        try:
            os.chdir(self.cwd)
            draft = Request([*overrides, normalised(f"run_dir={run}")], self.config_dir, self.config_name).draft()
            group = self.sweep.path.name
            draft.wandb_names = {"group": group, "name": f"{group}/{self.sweep.name(run)}"}
            with contextlib.redirect_stderr(stream):
                launch(draft, ["graphher", "train", *options, *overrides])
        except RunInterrupted:
            return Result.read(run, "interrupted")
        except (UsageError, RunFailed) as error:
            return Result.read(run, "failed", str(error))
        except Exception as error:
            traceback.print_exc()
            return Result.read(run, "failed", f"{type(error).__name__}: {error}")
        return Result.read(run, "finished")

    @staticmethod
    def _record_death(run: Path, error: str) -> Result:
        """Marks a run whose process has died as failed, which it could not do itself."""
        folder = RunFolder(run)
        with contextlib.suppress(UsageError, OSError), folder.locked():
            if (info := folder.read_info())["status"] == "running":
                folder.write_info(info | {"status": "failed", "error": error})
        return Result.read(run, "failed", error)
