"""The loop of a run: collect, update, evaluate, save.

Logging and saving happen between rollouts, when no step or update is under way.
"""

import contextlib
import copy
import signal
import time
from typing import Any, cast

import numpy as np

from graphher_cli.algorithms.off_policy import PRETRAINING_SERIES
from graphher_cli.config.settings import Settings
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.errors import GraphTooLarge, RunInterrupted
from graphher_cli.planner.planner import Planner
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.callbacks import RunCallbacks, adapt_eval_envs, build_callbacks
from graphher_cli.training.checks import CheckedRun
from graphher_cli.training.console import say, warn
from graphher_cli.training.curriculum import Curriculum
from graphher_cli.training.evaluator import Evaluator
from graphher_cli.training.signals import StopSignals
from graphher_cli.training.snapshot import get_model_state, require_finite, set_model_state, set_noise_state
from graphher_cli.training.symmetry import Symmetries
from graphher_cli.training.training_log import TrainingLog

SLOW_ROLLOUT_SECONDS = 1.0


class Trainer:
    """Trains a model from a fresh start or a checkpoint, until the run's end or a signal.

    It keeps `info`, the contents of run.json, up to date. Its caller writes the final status.
    """

    def __init__(
        self,
        checked: CheckedRun,
        model: Any,
        folder: RunFolder,
        info: dict[str, Any],
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.settings, self.model, self.folder, self.info = checked.settings, model, folder, info
        self.interface, self.envs = checked.task.interface, cast(EpisodeTracker, model.env)
        self.log = TrainingLog(checked, model, folder, checkpoint and checkpoint["log"])
        self.planner = Planner(model, **checked.planning) if checked.planning else None
        self.evaluator = Evaluator(checked, model, folder, self.log)
        self.curriculum = Curriculum(self.settings, self.envs, getattr(model, "replay_buffer", None))
        self.symmetries = Symmetries(model)
        self.callbacks = RunCallbacks(self._after_step)
        self.train_seconds = self.checkpoint_seconds = 0.0
        self._has_trials = bool(checked.task.scene_search.trials)
        self.stopped_early = False  # by `eval.stop_at` or a callback
        self._rollout_start: dict[str, Any] | None = None  # a copy of the state before the current rollout
        self._noise_and_callbacks = checkpoint and (checkpoint["model"]["noise"], checkpoint["callbacks"])
        self.evaluator.test_for_sharing(self._reset_envs)
        if checkpoint is not None:
            self._restore(checkpoint, checked.task.rule.has_signal)
        self.envs.steps = self.settings.offline.updates + self._env_steps  # Episodes are logged by the run's clock.
        self._saved_step, self._saved_time = self.step, time.monotonic()

    @property
    def step(self) -> int:
        """The run's clock: its offline updates so far, plus its env steps, summed over envs."""
        return self.settings.step_of(self.model)

    @property
    def _env_steps(self) -> int:
        return int(self.model.num_timesteps)

    def run(self, signals: StopSignals) -> None:
        """Trains to the end and saves. If a signal stops it first, it saves and raises `RunInterrupted`."""
        self._signals = signals
        try:
            self._start()
            if self._has_trials:  # A run that starts again would not play them again.
                self._save()
            self._train()
        except GraphTooLarge:
            # A state from within a rollout would resume to another run, so the last checkpoint may have to do.
            if self._rollout_start is not None and self._rollout_start["envs"]["steps"] > self._saved_step:
                self._save_rollout_start()
            raise
        except ValueError:
            require_finite(self.model)  # This names the cause, where torch's distributions would print a tensor.
            raise
        finally:
            with contextlib.suppress(OSError):  # The disk may be full.
                self.log.add_episodes(self.envs.take_finished())
                self.log.write_open_interval(self.step, self.train_seconds)
            self._update_info()
        if (number := signals.received) and not self._is_complete():
            raise RunInterrupted(f"{signal.Signals(number).name}: saved at step {self.step:,}.", number)

    def _train(self) -> None:
        self._evaluate_and_log()  # The run may have been stopped within an evaluation.
        seconds = None
        while not (self._is_complete() or self._signals.received):
            if self._checkpoint_is_due():
                self._save()
            started = time.perf_counter() - self.evaluator.seconds
            if not (self.model.learns_offline or self._collect(seconds)):
                self.callbacks.on_training_end()
                self._save_rollout_start()
                return
            self._update()
            self.symmetries.update(self._env_steps)
            if self.planner:
                self.planner.update(warn)
            seconds = time.perf_counter() - self.evaluator.seconds - started
            self.train_seconds += seconds
            self._evaluate_and_log()
        self.callbacks.on_training_end()
        self._save()

    def _update(self) -> None:
        settings, step = self.settings, self.step
        if step >= settings.offline.updates:
            self.model.update()
            return
        # A series ends wherever something is due.
        periods = (PRETRAINING_SERIES, settings.offline.updates, settings.eval.every, settings.log.every)
        self.model.pretrain(min(every - step % every for every in periods if every))
        self.log.show_progress(self.step)

    def _start(self) -> None:
        self.folder.write_info(self._update_info())
        self.evaluator.start_workers()
        self.log.open(self.info["id"])  # A callback may need the W&B run as soon as it is built.
        self.callbacks.callbacks = build_callbacks(self.settings.callbacks, self.folder.path)
        adapt_eval_envs(self.callbacks.callbacks, self.interface)
        self.model.start_learning(self.settings.total_steps - self._env_steps, self.callbacks, None, False)
        if self._noise_and_callbacks:  # They are restored only now, because `start_learning` starts both afresh.
            noise, callbacks = self._noise_and_callbacks
            set_noise_state(self.model.action_noise, noise)
            self.callbacks.set_state(callbacks)

    def _reset_envs(self) -> None:
        self.model._last_obs = self.envs.reset()
        self.model._last_episode_starts = np.ones(self.envs.num_envs, bool)

    def _collect(self, last_seconds: float | None) -> bool:
        """Collects a rollout. Returns False if a signal has ended it early."""
        if self.settings.on_policy and (last_seconds is None or last_seconds >= SLOW_ROLLOUT_SECONDS):
            # A signal should not wait for a long rollout, so the state that it would save is kept now.
            self._rollout_start = copy.deepcopy(self._live_state())
        self.evaluator.before_step(self.envs)
        if is_whole := self.model.collect(self.callbacks):
            self._rollout_start = None
        return bool(is_whole)

    def _after_step(self) -> bool:
        """Whether the rollout goes on. A signal can end it only if the state before it was kept."""
        self.log.show_progress(self.step)
        self.evaluator.before_step(self.envs)
        return not (self._signals.received and self._rollout_start is not None)

    def _evaluate_and_log(self) -> None:
        """Counts the episodes that have ended, and evaluates and writes a row if that is due."""
        if self._at_end:
            self.callbacks.on_training_end()  # What they record then still belongs in the last row.
        self.log.add_episodes(episodes := self.envs.take_finished())
        new_stage = self.curriculum.update(self._env_steps, episodes)
        if self.stopped_early:
            return
        scores = self.evaluator.evaluate(self.step, self._at_end, stop=lambda: bool(self._signals.received))
        if scores is None:
            return
        self.stopped_early = self.callbacks.stop_requested or (bool(scores) and self.evaluator.reached_target())
        if scores or new_stage or self._has_passed(self.settings.log.every, self.log.step):
            require_finite(self.model)
            more = self.curriculum.logged() | self.symmetries.logged() | scores
            more |= self.planner.logged() if self.planner else {}
            self.log.write_row(self.step, self.train_seconds, more)
            self.folder.write_info(self._update_info())

    @property
    def _at_end(self) -> bool:
        return self.step >= self.settings.last_step or self.callbacks.stop_requested

    def _is_complete(self) -> bool:
        evaluated = not self.settings.eval.episodes or self.evaluator.step == self.step
        return self.stopped_early or (self._at_end and evaluated)

    def _has_passed(self, every: int | None, since: int) -> bool:
        """Whether the run has reached its end, or a multiple of `every`, after the step `since`."""
        return (self._at_end and self.step > since) or (every is not None and self.step // every > since // every)

    def _checkpoint_is_due(self) -> bool:
        seconds, every = self.settings.checkpoint.seconds, self.settings.checkpoint.every
        overdue = seconds is not None and time.monotonic() - self._saved_time >= seconds
        return self._has_passed(1 if overdue else every, self._saved_step)

    def _live_state(self) -> dict[str, Any]:
        """The part of a checkpoint that changes within a rollout."""
        parts = ("envs", "curriculum", "symmetries", "callbacks", *["planner"] * bool(self.planner))
        return {"model": get_model_state(self.model)} | {name: getattr(self, name).get_state() for name in parts}

    def _save_rollout_start(self) -> None:
        """Drops the rollout that is under way, which a resumed run will repeat, and saves the state before it."""
        assert self._rollout_start is not None
        self.envs.take_finished()
        self.model.num_timesteps = self._rollout_start["envs"]["steps"]
        self._save(self._rollout_start)

    def _save(self, live_state: dict[str, Any] | None = None) -> None:
        started = time.monotonic()
        require_finite(self.model)
        own = {name: getattr(self, name) for name in ("train_seconds", "checkpoint_seconds", "stopped_early")}
        checkpoint = (live_state or self._live_state()) | self.evaluator.get_state() | own
        checkpoint |= {"config": self.settings.as_config(), "log": self.log.get_state()}
        self.folder.save_checkpoint(self.step, checkpoint, self.settings.checkpoint.keep)
        self.folder.save_model("latest", self.evaluator.saved_model())
        self._saved_step, self._saved_time = self.step, time.monotonic()
        self.checkpoint_seconds += self._saved_time - started

    def _restore(self, checkpoint: dict[str, Any], has_success: bool) -> None:
        with self.curriculum.restoring(checkpoint["curriculum"]):
            self.model._last_obs, diverged = self.envs.restore(checkpoint["envs"], has_success)
        self.symmetries.set_state(checkpoint["symmetries"])
        if self.planner:
            self.planner.set_state(checkpoint["planner"])
        set_model_state(self.model, checkpoint["model"])
        if diverged:
            warn(
                f"Env {', '.join(map(str, diverged))} did not repeat its steps from the same seed and actions. "
                "Its episode is closed as truncated, and the run goes on with a new one."
            )
            self.model._last_episode_starts[diverged] = True
        self.evaluator.set_state(checkpoint)
        self.train_seconds, self.checkpoint_seconds = checkpoint["train_seconds"], checkpoint["checkpoint_seconds"]
        is_extended = self.settings.last_step > Settings.checked(checkpoint["config"]).last_step
        self.stopped_early = checkpoint["stopped_early"] and not is_extended
        self.folder.save_model("latest", self.evaluator.saved_model())
        say(f"Continuing from step {self.step:,}.")

    def _update_info(self) -> dict[str, Any]:
        """Brings `info` up to date, and returns it."""
        self.info |= {
            "steps": self._env_steps,
            "offline_updates": self.step - self._env_steps,
            "train_seconds": round(self.train_seconds, 3),
            "checkpoint_seconds": round(self.checkpoint_seconds, 3),
            "outcomes": self.log.totals,
            "success_key": self.log.success_key,
            "last_eval": self.evaluator.last,
            "best_eval": self.evaluator.best,
        }
        return self.info

    def close(self) -> None:
        """Closes the evaluator, the curriculum and the loggers."""
        self.evaluator.close()
        self.curriculum.close()
        self.log.close(failed=self.info["status"] == "failed")
