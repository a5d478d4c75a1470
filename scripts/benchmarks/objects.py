"""Many objects: rearranging and stacking cubes, more than were trained on, PandaStack, and ablations."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem

import gymnasium
import numpy as np
from cubes import Score, score
from harness import Ours, judge, policy_of, preset_steps, run_parts, settings_of, table

from graphher_cli.envs.factory import make_env

SEEDS, ONE_SEED = range(2), range(1)
TOWER_SEEDS, ONE_TOWER_SEED = range(3, 6), range(3, 4)  # Lower seeds helped to choose the stacking presets.
IDS = {"fetch_rearrange": "graphher/FetchRearrange-v0", "fetch_stack": "graphher/FetchStack-v0"}
PANDA_CUBE = 0.04
ABLATION_STEPS = 25_000


class FlatCubes(gymnasium.ObservationWrapper):
    """The control for a flat MLP: the robot and three cubes as one vector, and the goals as another."""

    def __init__(self, inner: str, **kwargs: object) -> None:
        super().__init__(make_env(inner, kwargs))
        sizes = {"observation": 46, "achieved_goal": 9, "desired_goal": 9}
        boxes = {key: gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64) for key, size in sizes.items()}
        self.observation_space = gymnasium.spaces.Dict(boxes)

    def observation(self, observation: dict) -> dict:
        goals = {key: observation[key].ravel() for key in ("achieved_goal", "desired_goal")}
        return goals | {"observation": np.append(observation["observation"], observation["objects"].nodes)}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        rows = (goal.reshape(*goal.shape[:-1], 3, 3) for goal in (achieved, desired))
        return self.env.unwrapped.compute_reward(*rows, info)


def trained(name: str, seed: int, overrides: Sequence[str], steps: int) -> Ours:
    """A run with this many steps. Its curve has one point, which holds its cost."""
    run = Ours(f"objects_{name}", seed, None, ["buffer=her", *overrides])
    run.cost(steps)
    return run


def by_count(task: str, counts: Sequence[int], name: str = "", more: Sequence[str] = (), seeds: range = SEEDS) -> None:
    steps = preset_steps(f"env={task}", "buffer=her", *more)
    for seed in seeds:
        run = trained(name or task, seed, [f"env={task}", *more], steps)
        scores: list[Score] = [score(run.folder, IDS[task], count) for count in counts]
        cost = [f"{run.curve[-1].steps:,}", f"{run.curve[-1].cpu_seconds / 60:.1f} min"]
        header = [name or task, "Steps", "CPU time", *(f"{count} cubes (placed)" for count in counts), "Standing"]
        table(header, [[f"Seed {seed}", *cost, *scores, ", ".join(f"{one.standing:.0%}" for one in scores)]])


def rearrange() -> None:
    by_count("fetch_rearrange", [3, 6, 8])


def stack() -> None:
    by_count("fetch_stack", [3, 4, 6], seeds=TOWER_SEEDS)


def tall() -> None:
    by_count("fetch_stack", [6], "tall", ["env.kwargs.n_objects=6", "total_steps=80000"], ONE_TOWER_SEED)


def no_play() -> None:
    by_count("fetch_stack", [3], "no_play", ["scene.play=false"], ONE_TOWER_SEED)


def ablation(name: str, more: Sequence[str] = (), counts: Sequence[int] = (3, 6)) -> None:
    by_count("fetch_rearrange", counts, name, [*more, f"total_steps={ABLATION_STEPS}"], ONE_SEED)


def whole() -> None:
    ablation("whole")


def plain() -> None:
    """The focus with hindsight alone, and so without the relay, which the graph and flat arms cannot have either."""
    ablation("plain", ["buffer.relay=null", "buffer.priority_share=0"])


def no_curriculum() -> None:
    ablation("no_curriculum", ["curriculum=[]"])


def rearranging_values() -> list[str]:
    """The preset's values that do not depend on the focus, as overrides for the arms that get no preset."""
    preset = settings_of(["env=fetch_rearrange", "buffer=her"]).model_dump(exclude_none=True)
    keys = ["n_envs", "curriculum", "env.per_env_kwargs", "pipeline.action", "policy.actor_averaging"]
    keys += [f"algo.{key}" for key in ("gamma", "n_steps", "train_freq", "gradient_steps", "final_learning_rate")]
    keys += ["algo.action_penalty", "algo.random_action_share"]
    values = (reduce(getitem, key.split("."), preset) for key in keys)
    return [f"{key}={value}".replace("'", "") for key, value in zip(keys, values, strict=True)]


def graph() -> None:
    """A graph network over all cubes, with hindsight and credit for each."""
    ablation("graph", [*rearranging_values(), "scene={objects:{focus:false}}"], [3])


def flat() -> None:
    """As the graph network's arm, but a vector cannot change its length, so there is no stage with one cube."""
    inner = IDS["fetch_rearrange"]
    overrides = [
        *rearranging_values(), "env.id=objects:FlatCubes", f"env.kwargs.inner={inner}", "scene=null", "curriculum=[]",
        "buffer.objects={size:3,relabel_apart:true,credit_within:0.03}", "buffer.priority_share=0.5",
        "buffer.priority_cap=0.01", "policy.net_arch=[256,256,256]",
    ]  # fmt: skip
    run = trained("flat", 0, overrides, ABLATION_STEPS)
    played = judge(policy_of(run.folder), FlatCubes(inner))
    placed = np.mean([info["placed_share"] for info in played.last_infos])
    table(
        ["flat", "CPU time", "3 cubes (placed)"],
        [["", f"{run.curve[-1].cpu_seconds / 60:.1f} min", f"{played.success:.0%} ({placed:.0%})"]],
    )


class TrueStacks(gymnasium.Wrapper):
    """Notes whether the second cube rests on the first. With `play_on`, the env's success does not end an episode."""

    def __init__(self, play_on: bool) -> None:
        super().__init__(make_env("panda_gym:PandaStack-v3"))
        self.play_on = play_on

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        *across, up = np.diff(observation["achieved_goal"].reshape(2, 3), axis=0)[0] / PANDA_CUBE
        stacked = np.hypot(*across) < 0.5 and abs(up - 1) < 0.1
        return observation, reward, terminated and not self.play_on, truncated, info | {"stacked": stacked}


def panda_stack() -> None:
    envs, rows = [TrueStacks(play_on) for play_on in (False, True)], []
    for seed in TOWER_SEEDS:
        run = trained("panda_stack", seed, ["env=panda_stack"], preset_steps("env=panda_stack", "buffer=her"))
        plays = [judge(policy_of(run.folder), env) for env in envs]
        stacked = [f"{np.mean([info['stacked'] for info in played.last_infos]):.0%}" for played in plays]
        cost = [f"{run.curve[-1].steps:,}", f"{run.curve[-1].cpu_seconds / 60:.1f} min"]
        rows.append([f"Seed {seed}", *cost, f"{plays[0].success:.0%}", *stacked])
    table(["PandaStack", "Steps", "CPU time", "Success", "True stacks", "The same, if play goes on"], rows)


if __name__ == "__main__":
    run_parts(__doc__, rearrange, stack, panda_stack, whole, graph, flat, plain, no_play, no_curriculum, tall)
