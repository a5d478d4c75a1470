"""The configs under examples/: MiniGrid, OGBench, reaching from pixels, and job shops. Also masks."""

import contextlib
import csv
import io
import json
import statistics
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from harness import (
    ROOT,
    RUNS,
    Ours,
    Peer,
    Predict,
    judge,
    percentages,
    policy_of,
    run_parts,
    save_curves,
    settings_of,
    table,
)
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import graphher_cli
from graphher_cli.algorithms import DDPG
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.envs.adapter import AdaptedEnv

SEEDS = range(2)
# The example evaluates on the first ten as it trains, and never sees the others.
TAILLARD = {size: [f"ta{first + n:02}" for n in range(10)] for size, first in (("15×15", 1), ("20×20", 21))}
WORK_COLUMN = 4  # of the job-shop env's features: the work that remains of a job


def example(name: str) -> tuple[Settings, list[str]]:
    """An example's settings, and the arguments that train it."""
    arguments = ["--config-name", str(ROOT / "examples" / f"{name}.yaml")]
    return settings_of(arguments), arguments


class RewardIsSuccess(gymnasium.Wrapper):
    """MiniGrid has no success flag, and rewards nothing but reaching the goal."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"is_success": reward > 0}


def minigrid() -> None:
    settings, arguments = example("minigrid")
    runs = [Ours("minigrid", seed, RewardIsSuccess(build_env(settings.env, seed)), arguments) for seed in SEEDS]
    points = [run.at(settings.total_steps) for run in runs]
    rows = [[f"{point.steps:,}", f"{point.cpu_seconds:.0f} s", percentages([point])] for point in points]
    table(["MiniGrid, steps", "CPU time", "Success"], rows)
    save_curves("minigrid", runs)


def ogbench() -> None:
    settings, arguments = example("ogbench_pointmaze")
    env, runs, rows = build_env(settings.env, 0), [], []
    for name, more in (("her", []), ("no_her", ["buffer.n_sampled_goal=0"])):
        seeds = [Ours(f"ogbench_{name}", seed, env, [*arguments, *more]) for seed in SEEDS]
        points = [run.at(settings.total_steps) for run in seeds]
        rows.append([name, ", ".join(f"{point.cpu_seconds:.0f} s" for point in points), percentages(points)])
        runs += seeds
    table(["pointmaze-medium", "CPU time", f"Success at {settings.total_steps:,} steps"], rows)
    save_curves("ogbench", runs)


class WithoutAchievedGoal(CombinedExtractor):
    """SB3's NatureCNN beside the goal. As in the example, the policy is not told where the gripper is."""

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return super().forward(observations | {"achieved_goal": torch.zeros_like(observations["achieved_goal"])})


def pixels() -> None:
    """The peer is SAC, with the example's values wherever SAC has the same argument."""
    settings, arguments = example("pixel_reach")
    values = settings.algo.model_dump(include={"learning_rate", "gamma", "tau", "learning_starts", "batch_size"})
    policy = {"net_arch": settings.policy.net_arch, "features_extractor_class": WithoutAchievedGoal}

    def stock(seed: int) -> sb3.SAC:
        envs = VecTransposeImage(DummyVecEnv([lambda: build_env(settings.env, seed)]))
        return sb3.SAC(
            "MultiInputPolicy", VecNormalize(envs, norm_reward=False, norm_obs_keys=["desired_goal"]),
            replay_buffer_class=sb3.HerReplayBuffer, buffer_size=50_000, ent_coef="auto_0.1", policy_kwargs=policy,
            seed=seed, **values,
        )  # fmt: skip

    runs, rows = [], []
    for seed in SEEDS:
        ours = Ours("pixel_reach", seed, build_env(settings.env, seed), arguments)
        mine = ours.at(settings.total_steps)
        peer = Peer("pixel_reach_sb3", seed, build_env(settings.env, seed), stock)
        theirs = peer.after(mine.cpu_seconds)
        rows.append([f"{mine.cpu_seconds:.0f} s", *(f"{p.success:.0%} at {p.steps:,} steps" for p in (mine, theirs))])
        runs += [ours, peer]
    table(["Reaching from pixels, CPU time", "graphher", "SB3 SAC+HER"], rows)
    save_curves("pixel_reach", runs)


class Static(gymnasium.Env):
    """Pictures of noise, so that no two frames are alike, with goals and the episodes of FetchReach."""

    goal = spaces.Box(-1, 1, (3,))
    observation_space = spaces.Dict(
        pixels=spaces.Box(0, 255, (48, 48, 3), np.uint8), achieved_goal=goal, desired_goal=goal
    )
    action_space = spaces.Box(-1, 1, (4,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self) -> dict[str, np.ndarray]:
        pixels = self.np_random.integers(256, size=(48, 48, 3), dtype=np.uint8)
        return {"pixels": pixels, "achieved_goal": np.zeros(3, np.float32), "desired_goal": np.ones(3, np.float32)}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self._observe(), -1.0, False, self.steps == 50, {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)


def memory() -> None:
    """All that building a model and filling its buffer allocates outside torch, in frames for each step."""
    steps, frame = 10_000, 48 * 48 * 3

    def frames_a_step(algorithm: Any, env: Any, buffer: type) -> str:
        def filled(size: int) -> Any:
            arguments = {"replay_buffer_class": buffer, "buffer_size": size, "learning_starts": size, "seed": 0}
            return algorithm("CnnPolicy" if algorithm is DDPG else "MultiInputPolicy", env, **arguments).learn(size)

        filled(100)  # This makes the imports, which are no part of the buffer.
        tracemalloc.start()
        filled(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{peak / steps / frame:.2f}"

    rows = []
    for frames in (1, 3):
        stack = {"frame_stack": {"frames": frames}} if frames > 1 else {}
        ours = AdaptedEnv(Static(), env_pipeline=stack, for_cnn=True)
        theirs = VecFrameStack(DummyVecEnv([Static]), frames)
        arms = (DDPG, ours, HindsightReplayBuffer), (sb3.DDPG, theirs, DictReplayBuffer)
        rows.append([frames, *(frames_a_step(*arm) for arm in arms)])
    table(["Stacked frames", "graphher", "SB3"], rows)


class CountIllegal(gymnasium.Wrapper):
    """Adds `illegal` to the info: how many of the episode's actions the env's own mask forbade."""

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        self.mask, self.illegal = info["action_mask"], 0
        return observation, info

    def step(self, action: Any) -> Any:
        self.illegal += int(not self.mask[action])
        *result, info = self.env.step(action)
        self.mask = info["action_mask"]
        return *result, info | {"illegal": self.illegal}


def masks() -> None:
    """Gymnasium's Taxi, which accepts illegal actions and so lets them be counted."""
    common = ["env.id=Taxi-v4", "env.wrappers=[{_target_:examples.CountIllegal}]", "log.info_keys=[illegal]"]
    common += ["total_steps=4096", "eval.episodes=5", "eval.sampled=true"]

    def illegal(algo: str, masked: bool) -> str:
        folder = RUNS / "masks" / f"{algo}_{masked}"
        with contextlib.redirect_stderr(io.StringIO()):
            graphher_cli.train([*common, f"algo={algo}", f"env.mask_actions={masked}", f"run_dir={folder}"])
        with (folder / "episodes.csv").open() as file:
            training = sum(float(row["illegal"]) for row in csv.DictReader(file))
        result = json.loads((folder / "run.json").read_text())["last_eval"]
        evaluation = sum(one["illegal"] * one["episodes"] for one in (result, result["variants"]["sampled"]))
        return f"{training:,.0f} and {evaluation:,.0f}"

    rows = [[algo, illegal(algo, True), illegal(algo, False)] for algo in ("ppo", "a2c", "dqn")]
    table(["Illegal actions in training and in evaluation", "Masked", "Unmasked"], rows)


def most_work_remaining(observation: dict[str, np.ndarray]) -> int:
    return int(np.argmax(np.where(observation["action_mask"], observation["features"][:, WORK_COLUMN], -1)))


def job_shop() -> None:
    """The env raises at an illegal action, and job-shop-lib checks each finished schedule."""
    from job_shop_lib import Schedule
    from job_shop_lib.benchmarking import load_benchmark_instance
    from job_shop_lib.dispatching.rules import DispatchingRuleSolver

    settings, arguments = example("job_shop")

    def gap(predict: Predict, names: list[str]) -> float:
        env, gaps = build_env(settings.env, 0, instances=names), []
        for _ in names:
            gaps.append(judge(predict, env, 1).last_infos[0]["gap"])
            schedule = env.get_wrapper_attr("dispatcher").schedule
            Schedule.check_schedule(schedule.schedule)
            assert schedule.is_complete()
        return statistics.mean(gaps)

    def gap_of_solver(names: list[str]) -> float:
        solver = DispatchingRuleSolver("most_work_remaining", ready_operations_filter="non_immediate_operations")
        instances = map(load_benchmark_instance, names)
        return statistics.mean(solver.solve(one).makespan() / one.metadata["upper_bound"] - 1 for one in instances)

    random = np.random.default_rng(0)
    arms: dict[str, Callable[[list[str]], float]] = {
        "A random waiting job": partial(gap, lambda seen: random.choice(np.flatnonzero(seen["action_mask"]))),
        "Most work remaining": partial(gap, most_work_remaining),
        "The same, by job-shop-lib's solver": gap_of_solver,
    }
    for seed in SEEDS:
        run = Ours("job_shop", seed, build_env(settings.env, seed), arguments)
        point = run.at(settings.total_steps, episodes=1)
        arms[f"policy=gnn, seed {seed}, {point.cpu_seconds:.0f} s"] = partial(gap, policy_of(run.folder))
    rows = [[name, *(f"{arm(names):.1%}" for names in TAILLARD.values())] for name, arm in arms.items()]
    table(["Mean gap on Taillard's instances", *TAILLARD], rows)


if __name__ == "__main__":
    run_parts(__doc__, minigrid, ogbench, pixels, memory, masks, job_shop)
