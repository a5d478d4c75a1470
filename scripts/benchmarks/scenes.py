"""Scenes: the search alone, steps to 90% on robots that are given by their id alone, and the two Slide tasks."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from harness import ROOT, Ours, median, percentages, preset_steps, run_parts, save_curves, settings_of, steps_of, table

import graphher_cli
from graphher_cli.config.environment import build_env
from graphher_cli.config.request import Request
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.finder.finding import find_scene
from graphher_cli.finder.steps import NoScene, Trials, vector_keys
from graphher_cli.scenes.scene import Scene

sys.path.append(str(ROOT / "tests"))  # for scene_envs
from scene_envs import Disguised

SEEDS = (11, 12, 13)
SEARCH_SEEDS = range(300, 305)  # Lower ones helped to build the search.
PANDA = "panda_gym:Panda{}-v3".format


def to_ninety(name: str, env_id: str, checks: range, seeds: Sequence[int] = SEEDS) -> None:
    """With a name that starts with `disguised`, each seed has a disguise of its own around the env."""
    runs = []
    for seed in seeds:
        kwargs = {"inner": env_id, "seed": 70 + seed} if name.startswith("disguised") else {}
        outer = "scene_envs:Disguised-v0" if kwargs else env_id
        overrides = [f"env.id={outer}", "buffer=her", *(f"env.kwargs.{k}={v}" for k, v in kwargs.items())]
        runs.append(Ours(f"scene_{name}", seed, make_env(outer, kwargs), overrides))
    points = [run.first(0.9, checks) for run in runs]
    start = time.process_time()
    settings_of(overrides)  # Composing includes the search for the scene.
    seconds = median(points, "cpu_seconds") + time.process_time() - start
    row = [steps_of(points), f"{median(points, 'steps'):,}", f"{seconds:.0f} s"]
    table([name, "Steps to 90%", "Median", "Median CPU time, with the search"], [["", *row]])
    save_curves(f"scene_{name}", runs)


def panda_push() -> None:
    to_ninety("panda_push", PANDA("Push"), range(2500, 15_000, 1000))


def panda_pick() -> None:
    to_ninety("panda_pick", PANDA("PickAndPlace"), range(3000, 30_000, 1500))


def fetch_push() -> None:
    to_ninety("fetch_push", "FetchPush-v4", range(1500, 15_000, 1000))


def fetch_pick() -> None:
    to_ninety("fetch_pick", "FetchPickAndPlace-v4", range(3000, 30_000, 1500))


def pusher() -> None:
    to_ninety("pusher", "scene_envs:Pusher-v0", range(1500, 15_000, 1000))


def disguised() -> None:
    to_ninety("disguised_panda_push", PANDA("Push"), range(2500, 15_000, 1000))
    to_ninety("disguised_fetch_push", "FetchPush-v4", range(1500, 15_000, 1000))


def disguised_pick() -> None:
    to_ninety("disguised_panda_pick", PANDA("PickAndPlace"), range(3000, 30_000, 1500))
    to_ninety("disguised_fetch_pick", "FetchPickAndPlace-v4", range(3000, 30_000, 1500))


class Truth(NamedTuple):
    """What an env's source says of its columns and actions."""

    effector: list[int]
    gripper: tuple[list[int], int, int] | None  # the fingers' columns, their action, and its value that closes them
    stride: float
    previous: range = range(0)


META_WORLD = ("push", "pick-place", "door-open", "drawer-open", "window-open")
BY_ID = [
    "env.id=metaworld:Meta-World/MT1",
    "env.max_episode_steps=200",
    "env.goal={achieved:[4,5,6],desired:[36,37,38]}",
]
HIL = ["env.id=gym_hil:gym_hil/PandaPickCube-v0", "+env.kwargs.random_block_position=true"]
HIL += ["env.goal={achieved:{key:environment_state},desired:{offset:[0,0,0.12]}}"]
SAWYER = Truth([0, 1, 2], ([3], 3, 1), 0.01, range(18, 36))
ARMS = {f"Meta-World {task}": ([*BY_ID, f"+env.kwargs.env_name={task}-v3"], SAWYER) for task in META_WORLD} | {
    "OGBench cube-single": (["env=ogbench_cube"], Truth([12, 13, 14], ([17], 4, 1), 0.2)),
    "gym-hil PandaPickCube": (HIL, Truth([15, 16, 17], ([14], 3, 1), 0.025)),
    "SO-101 PickPlace": (["env=so101_pick_and_place"], Truth([11, 12, 13], ([10], 3, -1), 0.75)),
    "FetchPush": (["env.id=FetchPush-v4"], Truth([0, 1, 2], None, 0.032)),
    "FetchPickAndPlace": (["env.id=FetchPickAndPlace-v4"], Truth([0, 1, 2], ([9, 10], 3, -1), 0.032)),
    "PandaPush": ([f"env.id={PANDA('Push')}"], Truth([0, 1, 2], None, 0.04)),
    "PandaPickAndPlace": ([f"env.id={PANDA('PickAndPlace')}"], Truth([0, 1, 2], ([6], 3, -1), 0.04)),
}


def is_right(scene: Scene, truth: Truth, disguise: Disguised | None) -> bool:
    """Whether the effector, the fingers, their actions and a previous frame are right, and the stride nearly so."""
    source = disguise.source if disguise else np.arange(scene.columns)
    order, signs = (disguise.action_source, disguise.signs) if disguise else (np.arange(5), np.ones(5))
    effector, gripper = scene.effector, scene.gripper
    fingers = gripper.action is not None and (
        sorted(source[gripper.position]), list(order).index(gripper.action), gripper.closes * signs[gripper.action]
    )  # fmt: skip
    return (
        source[effector.position].tolist() == truth.effector
        and effector.actions == order[:3].tolist()
        and sorted(effector.reversed_actions) == sorted(action for action in order[:3] if signs[action] < 0)
        and (fingers or None) == truth.gripper
        and list(scene.previous) == list(truth.previous)
        and 2 / 3 < effector.stride / truth.stride < 3 / 2
    )


def finding() -> None:
    """The search alone, with other seeds than the fixed one of a run. Each seed has a disguise of its own."""
    rows = []
    for name, (overrides, truth) in ARMS.items():
        env = build_env(Request.parse(overrides).draft().env, 0)
        for disguised in (False, True)[: 1 + name.startswith(("Fetch", "Panda"))]:
            right, steps, repeats, start = 0, [], set(), time.process_time()
            for seed in SEARCH_SEEDS:
                disguise = Disguised(env, seed) if disguised else None
                adapted = AdaptedEnv(disguise or env)
                trials = Trials(adapted, vector_keys(adapted.observation_space), seed)
                with contextlib.suppress(NoScene):
                    right += is_right(scene := find_scene(trials, None), truth, disguise)
                    repeats.add(scene.action_repeat)
                steps.append(trials.n_steps)
            seconds = (time.process_time() - start) / len(SEARCH_SEEDS)
            counts = f"{right} of {len(SEARCH_SEEDS)}", f"{min(steps):,}–{max(steps):,}", ", ".join(map(str, repeats))
            rows.append([name + " in disguise" * disguised, *counts, f"{seconds:.1f} s"])
    table(["The search", "Right", "Steps", "Action repeat", "Mean CPU time"], rows)


def other_tasks() -> None:
    """The search on each of Meta-World's other tasks, once."""
    from metaworld import ALL_V3_ENVIRONMENTS

    outcomes, steps = dict[str, list[str]](), []
    for task in sorted(set(ALL_V3_ENVIRONMENTS) - {f"{task}-v3" for task in META_WORLD}):
        with build_env(Request.parse([*BY_ID, f"+env.kwargs.env_name={task}"]).draft().env, 0) as env:
            trials, outcome = Trials(AdaptedEnv(env), ["observation"], SEARCH_SEEDS[0]), "no scene"
            with contextlib.suppress(NoScene):
                outcome = "right" if is_right(find_scene(trials, None), SAWYER, None) else "wrong"
        outcomes.setdefault(outcome, []).append(task)
        steps.append(trials.n_steps)
    table(["Outcome", "Count", "Tasks"], [[name, len(tasks), ", ".join(tasks)] for name, tasks in outcomes.items()])
    print(f"{min(steps):,}–{max(steps):,} steps")


def joints_push() -> None:
    to_ninety("joints_push", PANDA("PushJoints"), range(5000, 15_000, 1500), range(1, 4))


def joints_pick() -> None:
    to_ninety("joints_pick", PANDA("PickAndPlaceJoints"), range(9000, 40_000, 5000), range(1, 4))


def slide(name: str, env_id: str, overrides: Sequence[str], seeds: range) -> None:
    """The learning rate falls over the whole run, so each is trained in one piece."""
    overrides = [*overrides, "buffer=her"]
    runs = [Ours(f"scene_{name}", seed, make_env(env_id), overrides) for seed in seeds]
    points = [run.at(preset_steps(*overrides)) for run in runs]
    row = [f"{points[0].steps:,}", f"{median(points, 'cpu_seconds') / 60:.0f} min", percentages(points)]
    table([name, "Steps", "Median CPU time", "Success"], [["", *row]])
    save_curves(name, runs)


def panda_slide() -> None:
    slide("panda_slide", PANDA("Slide"), ["env=panda_slide"], range(4))
    slide("panda_slide_long", PANDA("Slide"), ["env=panda_slide", "total_steps=100000"], range(2))
    slide("panda_slide_categorical", PANDA("Slide"), ["env=panda_slide", "policy.value_range=[-34,0]"], range(4))


def fetch_slide() -> None:
    """Lower seeds helped to choose the preset."""
    slide("fetch_slide", "FetchSlide-v4", ["env=fetch_slide"], range(44, 46))
    slide("fetch_slide_short", "FetchSlide-v4", ["env=fetch_slide", "total_steps=100000"], range(44, 46))


def nothing_to_push() -> None:
    """Where no scene is found, the search must leave the run exactly as it is with `scene=null`."""
    rows = []
    for env in ("fetch_reach", "panda_reach", "point_maze", "parking", "hand_reach"):
        weights = []
        for scene in ("auto", "null"):
            overrides = [f"env={env}", "buffer=her", f"scene={scene}", "algo.learning_starts=300"]
            run = Ours(f"scene_{env}_{scene}", 0, make_env(settings_of(overrides).env.id), overrides)
            searched = run.train_to(600).steps - 600
            weights.append(graphher_cli.load(run.folder, model="latest").policy.parameters())
            rows += [[env, searched]] * (scene == "auto")
        rows[-1].append(all(torch.equal(*pair) for pair in zip(*weights, strict=True)))
    table(["Env", "Steps of the search", "The same weights as with scene=null"], rows)


if __name__ == "__main__":
    run_parts(
        __doc__, finding, other_tasks, panda_push, panda_pick, fetch_push, fetch_pick, pusher, disguised,
        disguised_pick, joints_push, joints_pick, panda_slide, fetch_slide, nothing_to_push,
    )  # fmt: skip
