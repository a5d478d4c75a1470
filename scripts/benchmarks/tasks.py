"""Several tasks in one policy: MT10, MT50, five held-out tasks, and the cost of a step with 5 tasks and with 50."""

import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from harness import FIRST_JUDGED_SEED, RUNS, per_call, run_parts, table

import graphher_cli
from graphher_cli.config.request import Request
from graphher_cli.envs.factory import make_env
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.building import build_envs, build_model
from graphher_cli.training.checks import check

EPISODES, LAST_STEP, METAWORLD_STEPS = 20, 200, 500
HELD_OUT = ("bin-picking", "box-close", "door-lock", "door-unlock", "hand-insert")  # the test tasks of ML45
TIMED = ("push", "pick-place", "door-open", "drawer-open", "window-open")


def tasks_key(tasks: dict[str, str]) -> str:
    return "env.tasks={" + ",".join(f"{name}:{{task:{task}}}" for name, task in tasks.items()) + "}"


def trained(name: str, seed: int, *overrides: str) -> tuple[Path, dict[str, float]]:
    """A finished run, and what its whole command took. That includes the checks and any workers."""
    run = RUNS / name / f"seed{seed}"
    if not (log := run.with_suffix(".json")).exists():
        wall, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "graphher_cli", "train", *overrides, f"seed={seed}", f"run_dir={run}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        log.write_text(json.dumps({"wall": time.perf_counter() - wall, "cpu": sum(after[:2]) - sum(before[:2])}))
    return run, json.loads(log.read_text())


def judged(run: Path, task: str) -> np.ndarray:
    """In the bare env: the success at step 200, and Meta-World's own measure, which is success on any of 500 steps."""
    act, results = graphher_cli.load(run, model="latest").controller(task=task), []
    with make_env("graphher/MetaWorld-v0", {"task": task}, METAWORLD_STEPS) as env:
        for episode in range(EPISODES):
            (observation, info), flags = env.reset(seed=FIRST_JUDGED_SEED + episode), []
            act.reset()
            while len(flags) < (LAST_STEP if any(flags) else METAWORLD_STEPS):
                observation, *_, info = env.step(act(observation, info))
                flags.append(bool(info["success"]))
            results.append((flags[LAST_STEP - 1], any(flags)))
    return np.mean(results, axis=0)


def whole_set(preset: str, seeds: tuple[int, ...], *more: str) -> None:
    rows = []
    for seed in seeds:
        run, cost = trained(preset, seed, f"env={preset}", "eval.episodes=0", *more)
        folder = RunFolder(run)
        scores = {task: judged(run, task) for task in folder.read_config()["env"]["tasks"]}
        weak = ", ".join(f"{task} {last:.0%}" for task, (last, _) in scores.items() if last < 0.9)
        means = (f"{mean:.1%}" for mean in np.mean(list(scores.values()), axis=0))
        rows.append([seed, f"{folder.read_info()['steps']:,}", *means, *(f"{s:.0f} s" for s in cost.values()), weak])
        print(*rows[-1], file=sys.stderr)
    table([f"{preset}: seed", "Steps", "At step 200", "On any of 500", "Wall time", "CPU time", "Under 90%"], rows)


def mt10() -> None:
    whole_set("metaworld_mt10", (0, 1, 2), "experiment=two_cores")


def mt50() -> None:
    whole_set("metaworld_mt50", (0,), "experiment=two_cores")


def held_out() -> None:
    """Both arms have MT50's networks and MT10's half an update a decision, and differ only in `init_from`."""
    names = Request.parse(["env=metaworld_mt50"]).draft().env.task_names
    others, five = ([f"env.tasks.{name}=null" for name in names if (name in HELD_OUT) == held] for held in (1, 0))
    learner = ["env=metaworld_mt50", "algo.gradient_steps=25"]
    source, _ = trained("held_out_source", 0, *learner, *others, "total_steps=540000", "eval.episodes=10")
    five += [*learner, "total_steps=200000", "eval.every=10000", "eval.episodes=20", "eval.stop_at=0.9"]
    rows = []
    for name, start in (("from_nothing", []), ("from_45", [f"init_from={source}"])):
        best = RunFolder(trained(f"held_out_{name}", 0, *five, *start)[0]).read_info()["best_eval"]
        rate = best["success_rate"]
        rows.append([name, f"{best['step']:,}" if rate >= 0.9 else "not by 200,000", f"{rate:.0%}"])
    table(["Five held-out tasks", "Steps to 90%", "Best success"], rows)


def scaling() -> None:
    """The 50 are the 5 under ten names each, so that both sets simulate the same things."""
    models, rows = [], []
    with contextlib.ExitStack() as opened:
        for copies in (1, 10):
            tasks = tasks_key({f"{task}_{copy}": task for copy in range(copies) for task in TIMED})
            # Play never ends, so both sets meet the same kind of episode.
            draft = Request.parse(["env=metaworld", tasks, "scene.play={episodes:1000000}"]).draft()
            checked = opened.enter_context(check(draft))
            before = resident_megabytes()
            envs = build_envs(checked.settings, checked.task.interface, checked.task.rule)
            simulators = resident_megabytes() - before
            opened.callback(envs.close)
            models.append(model := build_model(checked.settings, envs, checked.input_pipeline, "cpu", checked.task.env))
            model.learn(8000)
            rows.append([5 * copies, f"{simulators:.0f} MB", f"{checked.task.probe.step_bytes:.0f}"])
        calls = (lambda model=model: model.learn(1000, reset_num_timesteps=False) for model in models)
        seconds = per_call(*calls, repeats=1, clock=time.process_time)
    header = ["Tasks", "Memory of their simulators", "Bytes for a stored decision", "CPU time for a step"]
    table(header, [[*row, f"{taken:.3f} ms"] for row, taken in zip(rows, seconds, strict=True)])
    print(f"A step takes {seconds[1] / seconds[0]:.2f}× as long with 50 tasks (target 1.2×)\n")


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


if __name__ == "__main__":
    run_parts(__doc__, mt10, mt50, held_out, scaling)
