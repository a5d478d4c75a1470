"""Push-T and Push-L from nothing, what each ingredient adds, and graded rewards on a position goal."""

import functools

from harness import Deployed, Ours, percentages, run_parts, save_curves, table

from graphher_cli.envs.factory import make_env

SEEDS = (6, 7, 8)
EARLY, FEW = 20_000, 40  # the steps after which controls are judged, and their episodes
PUSH_T, PUSH_L = "gym_pusht:gym_pusht/PushT-v0", "graphher/PushL-v0"
FLIP = "panda_gym:PandaFlip-v3"
GOAL = "env.goal={achieved:[2,3,4],desired:{info:goal_pose},angles:[2]}"
CONTROLS = {
    # These are the values that follow from five levels, so that only the reward differs.
    "one tolerance": [
        *("env.goal.levels=1", "env.goal.tolerance=0.618", "env.goal.reward=tolerance", "buffer.jitter_share=0.5"),
        "scene={tolerance:16.7}",
    ],
    "no jitter": ["buffer.jitter_share=0"],
    "the world's frame": ["scene={frame:false}"],
    "no mirror": ["pipeline.learner={mirror_x:null,mirror_y:null}"],
    "no play": ["scene={play:false}"],
    "no waves": ["pipeline.input={outline_0:null,outline_1:null}"],
    "absolute targets, and so no scene": ["pipeline.action.step_action=null"],
}


@functools.cache
def pushing(name: str, env_id: str, seed: int, *more: str) -> Deployed:
    return Deployed(f"poses/{name}", seed, make_env(env_id), [f"env.id={env_id}", GOAL, *more])


def shape(name: str, env_id: str, stages: dict[int, int]) -> None:
    runs = [pushing(name, env_id, seed) for seed in SEEDS]
    curves = [[run.at(steps, episodes) for steps, episodes in stages.items()] for run in runs]
    rows = [
        [f"{points[0].steps:,}", percentages(points), ", ".join(f"{point.cpu_seconds:.0f}" for point in points)]
        for points in zip(*curves, strict=True)
    ]
    table([f"{name}: steps", "Success", "CPU seconds"], rows)
    save_curves(f"poses_{name}", runs)


def push_t() -> None:
    shape("push_t", PUSH_T, {EARLY: FEW, 39_750: 100})  # The search for the scene takes the rest of 40,000 steps.


def push_l() -> None:
    shape("push_l", PUSH_L, {59_750: 100})


def controls() -> None:
    runs = {name: pushing(f"control_{n}", PUSH_T, SEEDS[0], *more) for n, (name, more) in enumerate(CONTROLS.items())}
    runs = {"nothing": pushing("push_t", PUSH_T, SEEDS[0])} | runs
    table(["Changed", "Success"], [[name, percentages([run.at(EARLY, FEW)])] for name, run in runs.items()])


def position() -> None:
    """Meta-World's push, whose flag stays the task. The levels and their jitter grade hindsight's goals."""
    env, rows = make_env("graphher/MetaWorld-v0", {"task": "push"}), []
    for levels in (1, 3):
        overrides = ["env=metaworld", "env.kwargs.task=push", "env.goal.reward=flag", f"env.goal.levels={levels}"]
        runs = [Deployed(f"poses/position_{levels}", seed, env, overrides) for seed in SEEDS[:2]]
        rows.append([levels, percentages(run.at(12_000, 50) for run in runs)])
    table(["Levels", "Success"], rows)


def flip() -> None:
    """PandaFlip's goal is only a quaternion, which gets no scene. So the arms differ in the networks' input alone."""
    env, rows = make_env(FLIP), []
    task = [f"env.id={FLIP}", "buffer=her", "scene=null", "buffer.priority_share=0.5", "algo.n_steps=2"]
    for name, more in (("rotation", ["pipeline.input.relative_goal={quaternion:[3,0,1,2]}"]), ("plain", [])):
        run = Ours(f"poses/flip_{name}", SEEDS[0], env, [*task, *more])
        rows.append([name, percentages(run.at(steps) for steps in (1_000, 150_000))])
    table(["PandaFlip", "Success at 1,000 and 150,000 steps"], rows)


if __name__ == "__main__":
    run_parts(__doc__, push_t, push_l, controls, position, flip)
