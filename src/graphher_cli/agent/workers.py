"""An evaluation's envs, in this process or in workers. The policy stays in the main process either way.

The workers import this module, so it must not import torch.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from graphher_cli.config.environment import build_env, build_tasks
from graphher_cli.config.settings import Settings
from graphher_cli.envs.outcomes import OUTCOME, Outcome, OutcomeRecorder, SuccessRule, with_time_limit
from graphher_cli.envs.vector.worker import Worker, receive_message
from graphher_cli.errors import RunFailed
from graphher_cli.importing import importing_libraries
from graphher_cli.spaces.keys import TASK

ENVS_EACH = 10  # Each message carries a step of them all, so the processes take turns less often.
MIN_EPISODES_EACH = 10  # Fewer would not repay a worker's start.
CLOSING_SECONDS = 5.0

Result = tuple[Any, Outcome | None]  # an observation, and the outcome if the episode has ended


class Request(NamedTuple):
    """What an env does next: a reset with `seed` if that is set, and otherwise a step with `action`."""

    seed: int | None = None
    action: Any = None
    task: str | None = None  # what a `TaskSet` plays after the reset


class EnvGroup(gymnasium.Env):
    """Envs that record their outcomes, by index. `on_step` gets the info of each reset and step.

    It is itself an env only so that a worker can hold it.
    """

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, envs: list[OutcomeRecorder], on_step: Callable[[Any], None] = lambda info: None) -> None:
        self._envs, self._on_step, self.size = envs, on_step, len(envs)

    def send(self, requests: dict[int, Request]) -> dict[int, Result]:
        """Carries out the requests."""
        self._results = {}
        for index, (seed, action, task) in requests.items():
            env, extra = self._envs[index], {} if task is None else {"options": {TASK: task}}
            observation, *_, info = env.step(action) if seed is None else env.reset(seed=seed, **extra)
            self._on_step(info)
            self._results[index] = observation, info.get(OUTCOME)
        return self._results

    def receive(self) -> dict[int, Result]:
        """The results of the last requests."""
        return self._results

    def close(self) -> None:
        """Closes the envs."""
        for env in self._envs:
            env.close()


def _build(settings: Settings, rule: SuccessRule, tasks: list[str]) -> EnvGroup:
    with importing_libraries():
        envs: list[gymnasium.Env] = [build_tasks(settings.env, [name], settings.seed) for name in tasks]
        envs = envs or [build_env(settings.env, settings.seed) for _ in range(ENVS_EACH)]
    limited = (with_time_limit(env, settings.eval.max_steps) for env in envs)
    return EnvGroup([OutcomeRecorder(env, rule, settings.log.info_keys) for env in limited])


class EnvWorker:
    """An `EnvGroup` in a process of its own. The constructor does not wait for it to start.

    :param tasks: those of `env.tasks` that it plays, in one env each.
    """

    def __init__(self, settings: Settings, rule: SuccessRule, tasks: list[str]) -> None:
        self.tasks, self.size = tasks, len(tasks) or ENVS_EACH
        with open(os.devnull) as no_shared_memory:  # noqa: PTH123
            self.worker = Worker(no_shared_memory.fileno())
        self.worker.send(pickle.dumps(("build", (partial(_build, settings, rule, tasks),))))

    def send(self, requests: dict[int, Request]) -> None:
        """Starts on the requests. An answer that is still due is dropped."""
        if self.worker.busy:
            self.receive()
        self.worker.send(pickle.dumps(("env_method", ("send", (requests,), {}))))

    def receive(self) -> Any:
        """Waits for the results of the last requests."""
        try:
            succeeded, value = pickle.loads(receive_message(self.worker.replies))
        except EOFError:
            raise RunFailed("A worker of the evaluation has died. Set eval.workers=0 to see more.") from None
        self.worker.busy = False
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
    tasks = settings.env.task_names
    count = min(settings.eval.workers, episodes * max(len(tasks), 1) // MIN_EPISODES_EACH) if usable else 0
    count = min(count, len(tasks) - 1) if tasks else count  # This process plays a share of the tasks too.
    try:
        for number in range(count):
            workers.append(EnvWorker(settings, rule, tasks[number :: count + 1]))
        yield workers
    finally:
        for one in workers:
            one.worker.ask_to_stop()
        deadline = time.monotonic() + CLOSING_SECONDS
        for one in workers:
            one.worker.reap(deadline)
