"""What the learning benchmarks share: training in stages, judging in the unmodified env, and tables."""

import abc
import argparse
import contextlib
import csv
import io
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

import graphher_cli
from graphher_cli.config.request import Request
from graphher_cli.config.settings import Settings
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.outcomes import read_success
from graphher_cli.training.inspection import OpenEnv, read_spaces, settle

ROOT = Path(__file__).resolve().parents[2]
RUNS = ROOT / "runs" / "benchmarks"  # delete it to measure afresh; otherwise finished stages are reused
CURVES = Path(__file__).parent / "curves"
FIRST_JUDGED_SEED = 1_000_000
Predict = Callable[[Any], Any]

torch.set_num_threads(1)


class Point(NamedTuple):
    steps: int
    seconds: float  # of training, evaluation excluded
    cpu_seconds: float
    success: float
    mean_return: float
    episodes: int
    any_step: float = math.nan  # the share of episodes with a success on any step


class Trained(NamedTuple):
    """A policy, and what it has cost so far."""

    predict: Predict
    steps: int
    updates: int
    seconds: float
    cpu_seconds: float


class Played(NamedTuple):
    success: float
    mean_return: float
    last_infos: list[dict[str, Any]]
    any_step: float


def judge(predict: Predict, env: gymnasium.Env, episodes: int = 100, bar: float = 0.0, **reset: Any) -> Played:
    """Last-step success under deterministic actions. It gives up once `bar` is out of reach."""
    successes, ever, returns, infos = [], [], [], []
    while len(returns) < episodes and successes.count(False) <= round((1 - bar) * episodes):
        observation, _ = env.reset(seed=FIRST_JUDGED_SEED + len(returns), **reset)
        total, ended, flags = 0.0, False, []
        while not ended:
            observation, reward, terminated, truncated, info = env.step(predict(observation))
            total, ended = total + float(reward), terminated or truncated
            flags.append(bool(read_success(info)))
        successes.append(flags[-1])
        ever.append(any(flags))
        returns.append(total)
        infos.append(info)
    return Played(float(np.mean(successes)), float(np.mean(returns)), infos, float(np.mean(ever)))


def settings_of(overrides: Sequence[str]) -> Settings:
    """The settings that a run with these arguments would have, with the scene that it would find."""
    draft = Request.parse(list(overrides)).draft()
    with contextlib.closing(OpenEnv()) as open_env:
        return settle(draft, read_spaces(draft, open_env), open_env)[0]


def preset_steps(*overrides: str) -> int:
    return settings_of(overrides).total_steps


def policy_of(run: Path) -> Predict:
    agent = graphher_cli.load(run, model="latest")
    return lambda observation: agent.predict(observation, deterministic=True)[0]


class Trial(abc.ABC):
    """One seed of one arm. Its curve is kept on disk, so a benchmark that was stopped goes on."""

    def __init__(self, name: str, seed: int, env: gymnasium.Env) -> None:
        self.name, self.seed, self.env = name, seed, env
        self.folder = RUNS / name / f"seed{seed}"
        self._log = self.folder.with_suffix(".json")
        self.curve = [Point(*point) for point in json.loads(self._log.read_text())] if self._log.exists() else []

    @abc.abstractmethod
    def train_to(self, steps: int) -> Trained:
        """Trains on until the run has `steps` steps in all."""

    def at(self, steps: int, episodes: int = 100, bar: float = 0.0) -> Point:
        if known := [point for point in self.curve if point.steps >= steps]:
            return known[0]
        return self._note(self.train_to(steps), episodes, bar)

    def _note(self, trained: Trained, episodes: int, bar: float) -> Point:
        predict, steps, updates, seconds, cpu = trained
        if not updates:
            raise ValueError(f"'{self.name}' made no update in {steps:,} steps, so its result would say nothing.")
        played = judge(predict, self.env, episodes, bar)
        return self._keep(Point(steps, seconds, cpu, *played[:2], len(played.last_infos), played.any_step))

    def cost(self, steps: int) -> Point:
        """As `at`, for a caller that judges the policy itself."""
        if known := [point for point in self.curve if point.steps >= steps]:
            return known[0]
        trained = self.train_to(steps)
        return self._keep(Point(trained.steps, trained.seconds, trained.cpu_seconds, math.nan, math.nan, 0))

    def _keep(self, point: Point) -> Point:
        self.curve.append(point)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_text(json.dumps(self.curve))
        return self.curve[-1]

    def first(self, bar: float, checkpoints: Iterable[int]) -> Point | None:
        """The first checkpoint at which 100 episodes reach `bar`."""
        return next((point for steps in checkpoints if (point := self.at(steps, bar=bar)).success >= bar), None)


class Ours(Trial):
    """A run of the command line, extended stage by stage. Its steps include those that found its scene."""

    def __init__(self, name: str, seed: int, env: gymnasium.Env, overrides: Sequence[str]) -> None:
        super().__init__(name, seed, env)
        self.overrides = [*overrides, f"seed={seed}", f"run_dir={self.folder}", "eval.episodes=0"]

    def train_to(self, steps: int) -> Trained:
        wall, cpu = time.perf_counter(), time.process_time()
        with contextlib.redirect_stderr(io.StringIO()):
            graphher_cli.train([*self.overrides, f"total_steps={steps}"])
        busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
        info = json.loads((self.folder / "run.json").read_text())
        seconds, cpu = self.curve[-1][1:3] if self.curve else (0.0, 0.0)
        cpu += (info["train_seconds"] - seconds) * busy  # estimated from the stage's share of a core
        with (self.folder / "metrics.csv").open() as file:
            updates = max(int(float(row.get("train/n_updates") or 0)) for row in csv.DictReader(file))
        steps = info["steps"] + info["scene_steps"]
        return Trained(policy_of(self.folder), steps, updates, info["train_seconds"], cpu)


class Controlled(gymnasium.Wrapper):
    """The bare env, which `judge` steps with whatever the controller makes of its last observation and info."""

    act: Any

    def reset(self, **kwargs: Any) -> Any:
        self.act.reset()
        observation, info = self.env.reset(**kwargs)
        return (observation, info), info

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return (observation, info), *rest, info


class Deployed(Ours):
    """A run that is judged through `controller()` in the bare env."""

    def __init__(self, name: str, seed: int, env: gymnasium.Env, overrides: Sequence[str]) -> None:
        super().__init__(name, seed, Controlled(env), overrides)

    def _note(self, trained: Trained, episodes: int, bar: float) -> Point:
        act = self.env.act = graphher_cli.load(self.folder, model="latest").controller()
        return super()._note(trained._replace(predict=lambda seen: act(*seen)), episodes, bar)


class Peer(Trial):
    """A stock SB3 model, built by `build(seed)`."""

    def __init__(self, name: str, seed: int, env: gymnasium.Env, build: Callable[[int], Any]) -> None:
        super().__init__(name, seed, env)
        self._build, self._model = build, None
        self._seconds = self._cpu = 0.0

    def train_to(self, steps: int, cpu_limit: float = math.inf) -> Trained:
        model = self._model = self._model or self._build(self.seed)
        wall, cpu = time.perf_counter(), time.process_time()
        in_time = lambda *_: self._cpu + time.process_time() - cpu < cpu_limit  # noqa: E731
        model.learn(steps - model.num_timesteps, in_time, log_interval=None, reset_num_timesteps=False)
        self._seconds += time.perf_counter() - wall
        self._cpu += time.process_time() - cpu
        scaler = model.get_vec_normalize_env()

        def predict(observation: Any) -> Any:
            return model.predict(scaler.normalize_obs(observation) if scaler else observation, deterministic=True)[0]

        return Trained(predict, model.num_timesteps, model._n_updates, self._seconds, self._cpu)

    def after(self, cpu_seconds: float, episodes: int = 100) -> Point:
        """Where it stands after this much training."""
        if known := [point for point in self.curve if point.cpu_seconds >= cpu_seconds]:
            return known[0]
        return self._note(self.train_to(10**9, cpu_seconds), episodes, 0.0)


def stock_her(algorithm: Any, env_id: str, normalise: bool = False, **arguments: Any) -> Callable[[int], Any]:
    """Stock SB3 with its own `HerReplayBuffer`: four future goals for each real one."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def build(seed: int) -> Any:
        envs = DummyVecEnv([lambda: make_env(env_id)])
        envs = VecNormalize(envs) if normalise else envs
        return algorithm("MultiInputPolicy", envs, replay_buffer_class=HerReplayBuffer, seed=seed, **arguments)

    return build


def median(points: Sequence[Point | None], field: str) -> float:
    """A seed that never got there counts as infinite."""
    return statistics.median(math.inf if point is None else getattr(point, field) for point in points)


def steps_of(points: Sequence[Point | None]) -> str:
    return ", ".join("never" if point is None else f"{point.steps:,}" for point in points)


def percentages(results: Iterable[Point | Played]) -> str:
    return ", ".join(f"{100 * result.success:.0f}" for result in results) + "%"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def save_curves(name: str, trials: Iterable[Trial]) -> None:
    CURVES.mkdir(exist_ok=True)
    with (CURVES / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["arm", "seed", *Point._fields])
        for trial in trials:
            writer.writerows([trial.name, trial.seed, *(round(v, 2) for v in point)] for point in trial.curve)


def per_call(
    *calls: Callable[[], object], repeats: int, rounds: int = 9, clock: Any = time.perf_counter
) -> list[float]:
    """Each call's median seconds. The calls take turns, so that they meet the same machine."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            start = clock()
            for _ in range(repeats):
                call()
            taken.append((clock() - start) / repeats)
    return [statistics.median(taken[1:]) for taken in times]


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(named)}; by default all")
    for name in parser.parse_args().parts or named:
        if name not in named:
            parser.error(f"no part '{name}'")
        named[name]()
