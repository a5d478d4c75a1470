"""The SB3 callbacks that a config names, and what they need of a run."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from graphher_cli.config.instantiating import RUN_DIR, instance_of
from graphher_cli.config.settings import Settings
from graphher_cli.config.yaml_files import map_text
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.timing import with_repeat
from graphher_cli.envs.vector import RecordVecEnv
from graphher_cli.errors import UsageError
from graphher_cli.loggers.wandb import disabled_run
from graphher_cli.training.snapshot import get_numeric_state, set_numeric_state


def build_callbacks(specs: list[dict[str, Any]], folder: Path | str) -> list[BaseCallback]:
    """New instances of the config's `callbacks`, with `folder` for each `${run_dir}` in their arguments."""
    specs = map_text(specs, lambda text: text.replace(RUN_DIR, str(folder)))
    return [instance_of(BaseCallback, spec, f"callbacks[{index}]") for index, spec in enumerate(specs)]


def check_callbacks(settings: Settings) -> None:
    """Raises `UsageError` unless the callbacks can be built. They are not called, as they may write or send things."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if settings.callbacks and settings.logger.wandb is not None:  # W&B's own callback asks for a run.
            stack.enter_context(disabled_run(folder))
        try:
            build_callbacks(settings.callbacks, folder)
        except UsageError as error:
            if settings.logger.wandb is None and "wandb.init" in str(error):
                raise UsageError(f"{error} It needs a W&B run, so set logger=wandb.") from error
            raise


def adapt_eval_envs(callbacks: list[BaseCallback], interface: EnvInterface) -> None:
    """Gives the envs of SB3's `EvalCallback` the env and action pipelines, which the model relies on."""
    for callback in _nested(callbacks):
        if isinstance(callback, EvalCallback):
            if not isinstance(callback.eval_env, DummyVecEnv):
                raise UsageError("EvalCallback needs a Gymnasium env, or a DummyVecEnv, as its eval_env.")
            envs = [with_repeat(env, interface.action_repeat) for env in callback.eval_env.envs]
            interface.require_fit(envs[0], "give EvalCallback an eval_env like the run's")
            callback.eval_env = VecMonitor(RecordVecEnv([partial(AdaptedEnv, env, interface) for env in envs]))


def _nested(callbacks: list[Any]) -> Iterator[BaseCallback]:
    """Each callback, and those that it calls in turn."""
    for callback in callbacks:
        if isinstance(callback, BaseCallback):
            yield callback
            yield from _nested([*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)])


class CollectingLogger(Logger):
    """Only collects values, which the trainer writes to the run's logs."""

    def dump(self, step: int = 0) -> None:
        """Keeps the values for the run's next row. SB3's own logger would forget them when a callback dumps it."""


class RunCallbacks(CallbackList):
    """Calls the user's callbacks, and then `after_step`, which says whether the rollout goes on.

    A user's callback that returns False only sets `stop_requested`. SB3 would drop the step that is under way and leave
    the rollout, in a state from which the run could not be resumed.
    """

    def __init__(self, after_step: Callable[[], bool]) -> None:
        super().__init__([])
        self.stop_requested = False
        self._after_step = after_step
        self._at_start: list[dict[str, Any]] = []
        self._at_end: list[dict[str, Any]] | None = None

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._at_start = [get_numeric_state(callback) for callback in _nested(self.callbacks)]

    def _on_step(self) -> bool:
        self.stop_requested |= not super()._on_step()
        return self._after_step()

    def _on_training_end(self) -> None:
        """Tells the user's callbacks only once."""
        if self._at_end is None:
            self._at_end = self.get_state()  # An extended run goes on as if they had not been told.
            super()._on_training_end()

    def get_state(self) -> list[dict[str, Any]]:
        """Each callback's numbers that training has changed. What it set up at the start, it will set up again."""
        if self._at_end is not None:
            return self._at_end
        return [
            {
                name: value
                for name, value in get_numeric_state(callback).items()
                if name not in at_start or pickle.dumps(value) != pickle.dumps(at_start[name])
            }
            for callback, at_start in zip(_nested(self.callbacks), self._at_start, strict=False)
        ]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        """Restores what `get_state` gave, once training has started."""
        for callback, numbers in zip(_nested(self.callbacks), state, strict=False):
            set_numeric_state(callback, numbers)
