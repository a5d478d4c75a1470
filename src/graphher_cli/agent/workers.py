"""An evaluation's envs, in this process or in workers. The policy stays in the main process either way.

The workers import this module, so it must not import torch.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium

from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.envs.outcomes import OUTCOME, Outcome, OutcomeRecorder, SuccessRule, with_time_limit
from graphher_cli.envs.vector.worker import Worker, receive_message
from graphher_cli.errors import RunFailed

MIN_EPISODES_EACH = 10  # Fewer would not repay a worker's start.
CLOSING_SECONDS = 5.0

Result = tuple[Any, Outcome | None]  # an observation, and the outcome if the episode has ended


class LocalEnv(OutcomeRecorder):
    """An env that is played through `start` and `act`. `on_step` gets the info of each."""

    def __init__(
        self,
        env: gymnasium.Env,
        rule: SuccessRule,
        max_steps: int,
        info_keys: Sequence[str],
        on_step: Callable[[dict[str, Any]], None] = lambda info: None,
    ) -> None:
        super().__init__(with_time_limit(env, max_steps), rule, info_keys)
        self._on_step = on_step

    def start(self, seed: int) -> Result:
        """Starts an episode."""
        return self._keep(*self.reset(seed=seed))

    def act(self, action: Any) -> Result:
        """Takes a step."""
        observation, *_, info = self.step(action)
        return self._keep(observation, info)

    def _keep(self, observation: Any, info: dict[str, Any]) -> Result:
        self._on_step(info)
        self._result = observation, info.get(OUTCOME)
        return self._result

    def result(self) -> Result:
        """What the last `start` or `act` gave."""
        return self._result


def _build(settings: Settings, rule: SuccessRule) -> LocalEnv:
    return LocalEnv(build_env(settings.env, settings.seed), rule, settings.eval.max_steps, settings.log.info_keys)


class EnvWorker(Worker):
    """A `LocalEnv` in a process of its own. No method but `result` waits for it, not even the constructor."""

    def __init__(self, settings: Settings, rule: SuccessRule) -> None:
        with open(os.devnull) as no_shared_memory:  # noqa: PTH123
            super().__init__(no_shared_memory.fileno())
        self.send(pickle.dumps(("build", (partial(_build, settings, rule),))))

    def start(self, seed: int) -> None:
        """Starts an episode. An answer that is still due is dropped."""
        if self.busy:
            self.result()
        self.send(pickle.dumps(("env_method", ("start", (seed,), {}))))

    def act(self, action: Any) -> None:
        """Starts a step."""
        self.send(pickle.dumps(("env_method", ("act", (action,), {}))))

    def result(self) -> Any:
        """Waits for what the last `start` or `act` gives."""
        try:
            succeeded, value = pickle.loads(receive_message(self.replies))
        except EOFError:
            raise RunFailed("A worker of the evaluation has died. Set eval.workers=0 to see more.") from None
        self.busy = False
        if not succeeded:
            error, trace = value
            error.add_note(f"In a worker of the evaluation:\n{trace}")
            raise error
        return value


@contextlib.contextmanager
def started_workers(settings: Settings, rule: SuccessRule, episodes: int) -> Iterator[list[EnvWorker]]:
    """Up to `eval.workers` workers for evaluations of `episodes`.

    There are none for an env with `env.wrappers`, since a wrapper may carry something from one episode to the next.
    """
    usable = os.name == "posix" and not (settings.env.wrappers or settings.eval.in_training_env)
    workers: list[EnvWorker] = []
    try:
        for _ in range(min(settings.eval.workers, episodes // MIN_EPISODES_EACH) if usable else 0):
            workers.append(EnvWorker(settings, rule))
        yield workers
    finally:
        for worker in workers:
            worker.ask_to_stop()
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in workers:
            worker.reap(deadline)
