"""Job-shop scheduling on job-shop-lib's dispatcher and benchmark instances."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.tasks.common import node_range
from graphher_cli.errors import UsageError, suggest

try:
    from job_shop_lib import JobShopInstance
    from job_shop_lib.benchmarking import load_benchmark_instance, load_benchmark_json
    from job_shop_lib.dispatching import Dispatcher
except ModuleNotFoundError as error:
    # Its OR-Tools is not used here, and would need an older protobuf than TensorBoard and ONNX do.
    raise UsageError("This env needs job-shop-lib. Install it with: pip install --no-deps job-shop-lib") from error

MAX_OPERATIONS = 20_000  # ten times the largest benchmark instance
LONGEST = 99  # Random durations are uniform from 1 to this, as Taillard's are.
LOOKAHEAD = 3  # A job has an edge to the machine of each of its next few operations.
JOB_FEATURES, MACHINE_FEATURES, EDGE_FEATURES = 7, 5, LOOKAHEAD + 2


class JobShopEnv(gymnasium.Env):
    """Builds a non-delay schedule. At each step, several jobs wait for one free machine, and the action picks one.

    The nodes are the jobs and then the machines. Like many envs, it gives its graph as padded arrays. Operations
    without a rival start by themselves. The rewards sum to a constant less the makespan, in mean durations.

    :param n_jobs: of random instances: a number, or a range.
    :param n_machines: the same. An instance has no more machines than jobs, unless the range asks for that.
    :param instances: names of benchmark instances, which are played in turn instead of random ones.
    """

    def __init__(
        self,
        n_jobs: int | Sequence[int] = (6, 10),
        n_machines: int | Sequence[int] = (6, 10),
        instances: Sequence[str] = (),
    ) -> None:
        self._job_range = node_range(n_jobs, 1_000, "n_jobs")
        self._machine_range = node_range(n_machines, 1_000, "n_machines")
        if self._job_range[1] * self._machine_range[1] > MAX_OPERATIONS:
            raise UsageError(f"n_jobs × n_machines is above the limit of {MAX_OPERATIONS:,} operations. Lower them.")
        for name in instances:
            if name not in load_benchmark_json():
                raise UsageError(f"job-shop-lib has no instance '{name}'. {suggest(name, load_benchmark_json())}")
        named = [load_benchmark_instance(name) for name in instances]
        self._instances = itertools.cycle(named) if named else None
        jobs = max((one.num_jobs for one in named), default=self._job_range[1])
        nodes = jobs + max((one.num_machines for one in named), default=self._machine_range[1])
        self.action_space = spaces.Discrete(nodes)
        self._spaces: dict[str, Any] = {
            "features": spaces.Box(-np.inf, np.inf, (nodes, JOB_FEATURES + MACHINE_FEATURES)),
            "edge_index": spaces.Box(-1, nodes - 1, (2, LOOKAHEAD * jobs), np.int32),
            "edge_features": spaces.Box(-np.inf, np.inf, (LOOKAHEAD * jobs, EDGE_FEATURES)),
            "action_mask": spaces.MultiBinary(nodes),
        }
        self.observation_space = spaces.Dict(self._spaces)

    def _random_instance(self) -> JobShopInstance:
        random, (fewest, most) = self.np_random, self._machine_range
        jobs = int(random.integers(*self._job_range, endpoint=True))
        machines = random.integers(fewest, max(min(most, jobs), fewest), endpoint=True)
        durations = random.integers(1, LONGEST, (jobs, machines), endpoint=True)
        routes = random.permuted(np.tile(np.arange(machines), (jobs, 1)), axis=1)
        return JobShopInstance.from_matrices(durations.tolist(), routes.tolist())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Takes the next benchmark instance, or draws one."""
        super().reset(seed=seed)
        self.instance = self._random_instance() if self._instances is None else next(self._instances)
        self.dispatcher = Dispatcher(self.instance)
        # Both are (jobs, operations + LOOKAHEAD), with durations of 0 past a job's end.
        self._durations, self._routes = (
            np.array([[getattr(step, name) for step in job] + [0] * LOOKAHEAD for job in self.instance.jobs])
            for name in ("duration", "machine_id")
        )
        self._unit = self._durations[:, :-LOOKAHEAD].mean()
        self._work = self._durations.sum(axis=1)  # what remains of each job
        self._load = np.bincount(self._routes.ravel(), self._durations.ravel())  # and of each machine
        self._advance()
        self._bound = self._soft_bound()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Starts the next operation of job `action`. A job that the mask forbids raises `ValueError`."""
        if len(self._waiting):  # An instance may have no conflict at all.
            if action not in self._waiting:
                raise ValueError(f"job {action} is not among those that wait: {self._waiting}")
            self._dispatch(int(action))
            self._advance()
        done = not len(self._waiting)
        before, self._bound = self._bound, self.dispatcher.schedule.makespan() if done else self._soft_bound()
        best = self.instance.metadata.get("upper_bound")  # the best known makespan, which random instances lack
        info = {"makespan": self._bound, "gap": best and self._bound / best - 1} if done else {}
        return self._observe(), (before - self._bound) / self._unit, done, False, info

    def _dispatch(self, job: int) -> None:
        operation = self.instance.jobs[job][self.dispatcher.job_next_operation_index[job]]
        self.dispatcher.dispatch(operation)
        self._work[job] -= operation.duration
        self._load[operation.machine_id] -= operation.duration

    def _advance(self) -> None:
        """Starts operations in order of time, until several jobs could start on one machine or none is left."""
        dispatcher = self.dispatcher
        self._now, self._waiting = 0, np.zeros(0, int)
        while ready := dispatcher.raw_ready_operations():
            starts = [(dispatcher.start_time(one, one.machine_id), one.machine_id) for one in ready]
            first = min(starts)
            jobs = [one.job_id for one, start in zip(ready, starts, strict=True) if start == first]
            if len(jobs) > 1:
                self._now, self._waiting = first[0], np.array(jobs)
                return
            self._dispatch(jobs[0])

    def _delays(self) -> tuple[np.ndarray, np.ndarray]:
        """The time until each job, and each machine, is free."""
        times = self.dispatcher.job_next_available_time, self.dispatcher.machine_next_available_time
        job, machine = (np.maximum(np.array(free) - self._now, 0) for free in times)
        return job, machine

    def _soft_bound(self) -> float:
        """A smooth maximum of when each job and each machine would finish, if it never had to wait again."""
        job_delay, machine_delay = self._delays()
        ends = np.concatenate([job_delay + self._work, machine_delay + self._load])
        return self._now + self._unit * float(np.logaddexp.reduce(ends / self._unit))

    def _observe(self) -> dict[str, np.ndarray]:
        observation = {key: np.full(space.shape, -1, space.dtype) for key, space in self._spaces.items()}
        (job_delay, machine_delay), unit = self._delays(), self._unit
        jobs, machines = len(job_delay), len(machine_delay)
        steps = np.array(self.dispatcher.job_next_operation_index)[:, None] + np.arange(LOOKAHEAD)
        durations, routes = (np.take_along_axis(table, steps, axis=1) for table in (self._durations, self._routes))
        left = self._durations.shape[1] - LOOKAHEAD - steps  # the operations that remain, counting each of these
        arrivals = job_delay[:, None] + durations.cumsum(axis=1) - durations
        job_end, machine_end = job_delay + self._work, machine_delay + self._load
        horizon = max(job_end.max(), machine_end.max(), 1)

        mask = observation["action_mask"]
        mask[:] = 0
        mask[self._waiting] = 1
        features = observation["features"]
        features[: jobs + machines] = 0
        # Times that grow with the instance are shares of the horizon, so that they mean the same in larger ones.
        features[:jobs, :JOB_FEATURES].T[:] = (
            *(left[:, 0] > 0, mask[:jobs], durations[:, 0] / unit, job_delay / unit, self._work / horizon),
            *(np.exp((job_end - horizon) / (2 * unit)), left[:, 0] / max(left.max(), 1)),
        )
        queued = np.bincount(routes[:, 0], durations[:, 0], machines)
        features[jobs : jobs + machines, JOB_FEATURES:].T[:] = (
            *(np.ones(machines), machine_delay / unit, self._load / horizon, queued / unit),
            np.exp((machine_end - horizon) / (2 * unit)),
        )
        job, ahead = np.nonzero(left > 0)
        observation["edge_index"][:, : len(job)] = job, jobs + routes[job, ahead]
        times = np.stack([durations[job, ahead], arrivals[job, ahead]], axis=1) / unit
        observation["edge_features"][: len(job)] = np.hstack([np.eye(LOOKAHEAD)[ahead], times])
        return observation
