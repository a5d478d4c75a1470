"""Worker processes that step an evaluation's envs, while the policy stays in the main process.

The workers import this module, so it must not import torch.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Iterator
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


class _WorkerEnv(OutcomeRecorder):
    """The env in a worker. It answers with the observation, and with the outcome if the episode has ended."""

    def start(self, seed: int) -> tuple[Any, None]:
        return self.reset(seed=seed)[0], None

    def act(self, action: Any) -> tuple[Any, Outcome | None]:
        observation, *_, info = self.step(action)
        return observation, info.get(OUTCOME)


def _build(settings: Settings, rule: SuccessRule) -> gymnasium.Env:
    env = with_time_limit(build_env(settings.env, settings.seed), settings.eval.max_steps)
    return _WorkerEnv(env, rule, settings.log.info_keys)


class EnvWorker(Worker):
    """An evaluation env in a process of its own. No method but `result` waits for it, not even the constructor."""

    def __init__(self, settings: Settings, rule: SuccessRule) -> None:
        with open(os.devnull) as no_shared_memory:  # noqa: PTH123
            super().__init__(no_shared_memory.fileno())
        self.send(pickle.dumps(("build", (partial(_build, settings, rule),))))

    def reset(self, seed: int) -> None:
        """Starts an episode. An answer that is still due is dropped."""
        if self.busy:
            self.result()
        self.send(pickle.dumps(("env_method", ("start", (seed,), {}))))

    def step(self, action: Any) -> None:
        """Starts a step."""
        self.send(pickle.dumps(("env_method", ("act", (action,), {}))))

    def result(self) -> Any:
        """Waits for the observation and the outcome, which is None until the episode ends."""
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
        for _ in range(min(getattr(settings.eval, "workers", 0), episodes // MIN_EPISODES_EACH) if usable else 0):
            workers.append(EnvWorker(settings, rule))
        yield workers
    finally:
        for worker in workers:
            worker.ask_to_stop()
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in workers:
            worker.reap(deadline)
