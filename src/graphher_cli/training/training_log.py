"""All that a run reports while it trains: its two CSV files, the loggers that copy them, and the progress bar."""

from functools import partial
from typing import Any

from graphher_cli.loggers.base import Loggers
from graphher_cli.loggers.tensorboard import TensorBoardLogger
from graphher_cli.loggers.wandb import WandbLogger
from graphher_cli.runs.episode_log import EpisodeLog
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.checks import CheckedRun
from graphher_cli.training.console import Progress, say, warn
from graphher_cli.training.snapshot import recorded_numbers, rng_kept


class TrainingLog(EpisodeLog):
    """Adds the model's own figures to each row of metrics.csv, and passes the row on to the loggers.

    :param state: a checkpoint's `get_state()`.
    """

    def __init__(self, checked: CheckedRun, model: Any, folder: RunFolder, state: dict[str, Any] | None) -> None:
        self._settings, self._model, self._folder = checked.settings, model, folder
        super().__init__(folder.path, checked.task.rule, state, self._settings.log.info_keys, warn)
        self.step: int = 0 if state is None else state["step"]  # of the last row
        self._pipelines = {"input": model.policy.pipeline, "learner": model.learner_pipeline}
        for pipeline in self._pipelines.values():
            pipeline.timed = self._settings.log.timings
        model.logger.dir = str(folder.path)  # This is where SB3's callbacks look for a run's folder.
        self._loggers = Loggers({}, (), warn)
        self._progress: Progress | None = None

    def open(self, run_id: str) -> None:
        """Opens the loggers, gives them the rows that they lack, and starts the progress bar."""
        chosen, path = self._settings.logger, self._folder.path
        openers: dict[str, Any] = {}
        if chosen.tensorboard is not None:
            openers["TensorBoard"] = partial(TensorBoardLogger, path, self.step)
        if chosen.wandb is not None:
            config = self._settings.as_config()
            openers["W&B"] = partial(WandbLogger, path, run_id, config, chosen.wandb.model_dump(), say)
        with rng_kept():
            self._loggers = Loggers(openers, self.metrics.read() if openers else (), warn)
        settings = self._settings
        self._progress = Progress(settings.step_of(self._model), settings.last_step, settings.offline.updates)

    def show_progress(self, step: int) -> None:
        """Updates the progress bar."""
        if self._progress is not None:
            self._progress.update(step, self.totals)

    def write_row(self, step: int, train_seconds: float, more: dict[str, Any]) -> None:
        """Ends the interval at `step`, with the model's figures since the last row and the values in `more`."""
        values = {"time/train_seconds": round(train_seconds, 3)} | recorded_numbers(self._model) | more
        self._model.logger.name_to_value.clear()
        self._model.logger.name_to_count.clear()
        if not self._settings.on_policy:
            values |= self._model.diagnostics()
        for place, pipeline in self._pipelines.items():
            values |= {f"time/{place}/{name}": seconds for name, seconds in pipeline.timings.items()}
            pipeline.timings.clear()
        self._loggers.write(self.close_interval(step, values))
        self.step = step

    def write_open_interval(self, step: int, train_seconds: float) -> None:
        """Makes a stopped run's metrics.csv sum to its episodes.csv.

        No checkpoint or logger has this row: a resumed run drops it, and logs the whole interval.
        """
        if step > self.step:
            self.close_interval(step, {"time/train_seconds": round(train_seconds, 3)})

    def get_state(self) -> dict[str, Any]:
        """The state for a checkpoint."""
        return super().get_state() | {"step": self.step}

    def close(self, failed: bool) -> None:
        """Removes the progress bar, and closes the loggers."""
        if self._progress is not None:
            self._progress.close()
        self._loggers.close(failed)
