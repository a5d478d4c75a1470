"""Runs of a fraction of a second, and ways to read them."""

import csv
import json
from pathlib import Path

import torch

from graphher_cli.cli.main import exit_status
from graphher_cli.runs.folder import RunFolder

ON_POLICY = ("algo.n_steps=10",)
OFF_POLICY = ("algo.learning_starts=20", "algo.train_freq=5", "algo.gradient_steps=1", "algo.buffer_size=60")
ALGOS = {
    "ppo": (*ON_POLICY, "algo.batch_size=10", "algo.n_epochs=1"),
    "a2c": ON_POLICY,
    **dict.fromkeys(("ddpg", "td3", "iql", "sac", "tqc", "dqn"), (*OFF_POLICY, "algo.batch_size=8")),
}
POLICIES = {"mlp": ("policy.net_arch=[8]",), "gnn": ("policy.width=8", "policy.depth=1")}
POLICIES["cnn"] = POLICIES["mlp"]
RUN = (
    *("seed=0", "total_steps=120", "n_envs=2", "workers=false", "device=cpu", "log.every=30"),
    *("eval.every=40", "eval.episodes=2", "eval.stop_at=null", "checkpoint.every=40", "checkpoint.keep=2"),
)
FAULTY = "env.per_env_kwargs=[{faulty:true}]"


def tiny(env="Point", buffer="her", algo="ddpg", *more):
    """Overrides that leave nothing that a test relies on to conf/. Later ones win."""
    policy = "gnn" if env in ("Springs", "Growing", "OldApi") else "mlp"
    groups = ("env=gym", f"env.id=toy_run_envs:{env}-v0", f"buffer={buffer}", f"algo={algo}", f"policy={policy}")
    discrete = ("env.kwargs.discrete=true",) if algo == "dqn" and env != "Nested" else ()
    return [*groups, *RUN, *ALGOS[algo], *POLICIES[policy], *discrete, *more]


def unregistered(env, algo, policy, *more):
    """As `tiny`, for a class in `toy_part_envs`. The buffer is left to `auto`, and so is the policy's name."""
    run = (*RUN, "total_steps=40", "n_envs=1", "eval.episodes=1")
    return ["env=gym", f"env.id=toy_part_envs:{env}", f"algo={algo}", *run, *ALGOS[algo], *POLICIES[policy], *more]


def train(run, overrides, *more):
    """The exit status."""
    return exit_status(["train", *overrides, *more, f"run_dir={run}"])


def trained(run, overrides, *more):
    assert train(run, overrides, *more) == 0
    return Path(run)


def resume(run, *overrides):
    return exit_status(["resume", str(run), *overrides])


def info(run):
    return json.loads(Path(run, "run.json").read_text())


def rows(run, name):
    with Path(run, f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file() and path.name != ".lock"}


def weights(run, model="latest"):
    return RunFolder(run).load_model(model)["weights"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def assert_same_run(run, other):
    assert info(run)["status"] == "finished"
    assert Path(run, "episodes.csv").read_text() == Path(other, "episodes.csv").read_text()
    for model in ("latest", "best"):
        assert same_weights(weights(run, model), weights(other, model))
    untimed = ([row | {"time/train_seconds": ""} for row in rows(path, "metrics")] for path in (run, other))
    assert next(untimed) == next(untimed)
    assert all(info(run)[key] == info(other)[key] for key in ("steps", "outcomes", "last_eval", "best_eval"))


def assert_logs_agree(run, closed=()):
    """Each interval counts exactly the episodes that ended in it, and no step is logged twice.

    The episodes at the indices `closed` were cut short on resuming, after the row of their step had been written.
    """
    episodes, start = rows(run, "episodes"), 0
    for index in closed:
        episodes[index]["step"] = int(episodes[index]["step"]) + 1
    for row in rows(run, "metrics"):
        assert int(row["step"]) > start
        ended = [episode for episode in episodes if start < int(episode["step"]) <= int(row["step"])]
        assert int(row["result/episodes"]) == len(ended)
        for name in ("success", "failed", "truncated", "terminated", "success_any_step"):
            assert int(row[f"result/{name}"] or 0) == sum(int(episode[name] or 0) for episode in ended)
        start = int(row["step"])
    assert start == info(run)["steps"]
    assert info(run)["outcomes"]["episodes"] == len(episodes)
