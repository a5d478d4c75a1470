"""Migrations of the trainer's state."""

from graphher_cli.runs.migrations import Stored, upgrades


@upgrades("info", to=2)
def _add_any_step_success(info: Stored) -> None:
    for name in ("last_eval", "best_eval"):
        if info.get(name):
            info[name].setdefault("success_any_step", None)


@upgrades("checkpoint", to=2)
def _split_trainer_state(checkpoint: Stored) -> None:
    marks, log = checkpoint.pop("marks"), checkpoint.pop("journal")
    checkpoint |= {name: marks[name] for name in ("train_seconds", "stopped_early", "last_eval", "best_eval")}
    checkpoint["checkpoint_seconds"] = marks.get("checkpoint_seconds", 0.0)
    checkpoint["config"]["total_steps"] = marks["total_steps"]
    _add_any_step_success(checkpoint)
    checkpoint["log"] = {"step": marks["logged_step"], "success_key": None, "info_sums": {}} | log
    if not log.get("success_key"):  # The checksums then left out the columns of success, if there were any.
        checkpoint["log"]["checksums"] = [None, None]
    checkpoint |= {"curriculum": checkpoint.get("curriculum"), "callbacks": []}
    checkpoint["model"] = {"noise": [], "recent_episodes": [], "recent_successes": []} | checkpoint["model"]
    envs = checkpoint["envs"]
    each = zip(envs["episodes"], envs.pop("actions"), envs.pop("returns"), strict=True)
    envs["episodes"] = [{"number": n, "actions": actions, "total_return": total} for n, actions, total in each]
