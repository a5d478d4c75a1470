"""Learning on graphs: springs, routes, Fetch as entities, and one policy for three walkers."""

import statistics
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from harness import (
    Ours,
    judge,
    median,
    percentages,
    policy_of,
    preset_steps,
    run_parts,
    save_curves,
    settings_of,
    table,
)

from graphher_cli.envs.factory import make_env

SEEDS = range(5, 10)  # lower ones helped to choose the springs and routes presets
WALKERS_EPISODES = 20
MLP_SEEDS = range(1, 4)  # PPO leaves one in a local optimum now and then, which would flatter the comparison
SPRINGS = "graphher/SpringNetwork-v0"
BODIES = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
MESSAGE_PASSING = [
    *("policy.layer=message", "policy.width=64", "policy.context=true", "policy.layer_norm=true"),
    "policy.log_std_init=-0.9",
    "pipeline.learner.reward_scale.scale=0.02",  # With this layer, HalfCheetah needs as much to start to run.
]


class PaddedSprings(gymnasium.Wrapper):
    """The control for an MLP: six slots of positions, and the matrix of stiffnesses."""

    SLOTS = 6

    def __init__(self) -> None:
        super().__init__(make_env(SPRINGS))
        goal = spaces.Box(-np.inf, np.inf, (self.SLOTS, 2))
        state = spaces.Box(0, 1, (self.SLOTS, self.SLOTS + 1))
        self.observation_space = spaces.Dict(observation=state, achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Box(-1, 1, (self.SLOTS, 2))

    def _padded(self, observation: Any) -> dict[str, np.ndarray]:
        graph, self._n_nodes = observation["observation"], len(observation["achieved_goal"])
        state = np.zeros((self.SLOTS, self.SLOTS + 1), np.float32)
        state[tuple(graph.edge_links.T)], state[: self._n_nodes, -1] = graph.edges.ravel(), 1
        rest = ((0, self.SLOTS - self._n_nodes), (0, 0))
        return {"observation": state} | {
            key: np.pad(observation[key], rest) for key in ("achieved_goal", "desired_goal")
        }

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self._padded(observation), info

    def step(self, action: np.ndarray) -> Any:
        observation, *rest = self.env.step(action[: self._n_nodes])
        return self._padded(observation), *rest

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        rows = self.env.unwrapped.compute_reward(achieved.reshape(-1, 2), desired.reshape(-1, 2), {})
        return rows.reshape(achieved.shape[:-1]).sum(-1)


gymnasium.register("PaddedSprings-v0", lambda: PaddedSprings(), max_episode_steps=30)


def springs() -> None:
    base, steps = ["env=spring_network", "buffer=her"], preset_steps("env=spring_network")
    envs, runs, rows = [make_env(SPRINGS, {"n_nodes": size}) for size in ([3, 6], 24, 100)], [], []
    arms = {"gnn": [], "deep_set": ["policy.layer=deep_set"], "no_her": ["buffer.n_sampled_goal=0"]}
    for name, overrides in arms.items():
        seeds = [Ours(f"springs_{name}", seed, envs[0], [*base, *overrides]) for seed in SEEDS]
        points = [run.at(steps) for run in seeds]
        larger = [percentages(judge(policy_of(run.folder), env) for run in seeds) for env in envs[1:]]
        rows.append([name, percentages(points), *larger, f"{median(points, 'seconds'):.0f} s"])
        runs += seeds
    padded = ["env=gym", "env.id=PaddedSprings-v0", "buffer=her", "policy.actor_averaging=0.02"]
    padded += [f"algo.{key}={value}" for key, value in settings_of(base).algo.options().items()]
    padded += [  # It has the preset's inputs too, but for the edge features.
        "pipeline.input.near_goal={piece:close_up,before:normalise,key:relative_goal,scale:0.05}",
        "pipeline.input.select={before:normalise,drop:[desired_goal]}",
    ]
    seeds = [Ours("springs_padded_mlp", seed, make_env("PaddedSprings-v0"), padded) for seed in SEEDS]
    rows.append(["padded_mlp", percentages(run.at(steps) for run in seeds), "cannot run", "cannot run", ""])
    table([f"{steps:,} steps", "3–6 nodes", "24 nodes", "100 nodes", "Median training time"], rows)
    save_curves("spring_network", runs + seeds)


def routes() -> None:
    steps, rows = preset_steps("env=graph_route", "buffer=graph"), []
    envs = {size: make_env("graphher/GraphRoute-v0", {"n_nodes": list(size)}) for size in ((8, 12), (16, 24))}
    runs = [Ours("graph_route", seed, envs[8, 12], ["env=graph_route", "buffer=graph"]) for seed in SEEDS]
    for run in runs:
        run.at(steps)
    for size, env in envs.items():
        played = [judge(policy_of(run.folder), env) for run in runs]
        arrived = [info for result in played for info in result.last_infos if info["is_success"]]
        detour = statistics.mean(info["path_length"] / info["shortest_length"] for info in arrived)
        rows.append([f"{size[0]}–{size[1]} nodes", percentages(played), f"{detour:.3f}×"])
    table([f"{steps:,} steps on 8–12 nodes", "Arrivals", "Path length against Dijkstra's"], rows)
    save_curves("graph_route", runs)


def fetch() -> None:
    runs, rows = [], []
    for task, env_id in (("fetch_reach", "FetchReach-v4"), ("fetch_push", "FetchPush-v4")):
        overrides, env = [f"env={task}", "buffer=her", "policy=gnn"], make_env(env_id)
        seeds, steps = [Ours(f"{task}_gnn", seed, env, overrides) for seed in range(5)], preset_steps(*overrides)
        rows.append([task, f"{steps:,}", percentages(run.at(steps) for run in seeds)])
        runs += seeds
    table(["policy=gnn", "Steps", "Success"], rows)
    save_curves("fetch_gnn", runs)


def mlp_returns(body: str, steps: int) -> list[float]:
    """The returns of MLPs trained on one body, with all that the preset sets for that body, and as many envs."""
    settings, index = settings_of(["env=walkers"]), BODIES.index(body)
    overrides = ["env=gym", f"env.id={body}", "buffer=rollout", f"n_envs={settings.n_envs // len(BODIES)}"]
    overrides += [f"algo.{key}={value}" for key, value in settings.algo.options().items()]
    overrides += [
        f"policy.log_std_init={settings.policy.options()['log_std_init']}",
        f"pipeline.learner.reward_scale.scale={settings.pipeline.learner['reward_scale']['scale'][index]}",
        f"env.training_episode_steps={settings.env.training_episode_steps[index] or 'null'}",
    ]
    runs = [Ours(f"walkers_mlp_{body}", seed, make_env(body), overrides) for seed in MLP_SEEDS]
    return [run.at(steps, WALKERS_EPISODES).mean_return for run in runs]


def random_return(body: str) -> float:
    env = make_env(body)
    env.action_space.seed(0)
    return judge(lambda _: env.action_space.sample(), env, WALKERS_EPISODES).mean_return


def spread(returns: Sequence[float]) -> str:
    return f"{statistics.median(returns):,.0f} ({min(returns):,.0f} to {max(returns):,.0f})"


def shared_policies(layer: str, overrides: Sequence[str], seeds: range) -> None:
    env, steps = make_env("graphher/Walkers-v0"), preset_steps("env=walkers")
    for seed in seeds:
        run = Ours(f"walkers_{layer}", seed, env, ["env=walkers", *overrides])
        minutes, policy = run.at(steps, episodes=3).cpu_seconds / 60, policy_of(run.folder)
        returns = [judge(policy, env, WALKERS_EPISODES, options={"body": body}).mean_return for body in BODIES]
        table([layer, "CPU time", *BODIES], [[f"Seed {seed}", f"{minutes:.0f} min", *(f"{r:,.0f}" for r in returns)]])


def walkers() -> None:
    shared_policies("keyed", [], range(5))


def walkers_by_messages() -> None:
    shared_policies("message", MESSAGE_PASSING, range(1, 2))


def walker_mlps() -> None:
    steps = preset_steps("env=walkers") // len(BODIES)
    rows = [["Random", *(f"{random_return(body):,.0f}" for body in BODIES)]]
    rows.append(["An MLP each", *(spread(mlp_returns(body, steps)) for body in BODIES)])
    table([f"{steps:,} steps", *BODIES], rows)


if __name__ == "__main__":
    run_parts(__doc__, springs, routes, fetch, walkers, walker_mlps, walkers_by_messages)
