"""Starting a run, or continuing the one that its folder already holds."""

import contextlib
import importlib.metadata
import itertools
import platform
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from graphher_cli.errors import UsageError
from graphher_cli.runs import FORMAT_VERSION
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training import console, evaluation
from graphher_cli.training.plan import Plan
from graphher_cli.training.settings import Settings
from graphher_cli.training.trainer import Trainer

MAY_DIFFER = ("total_steps", "env.max_nodes", "env.max_edges", "run_dir", "device", "logger", "checkpoint")
RECORDED_PACKAGES = (
    *("graphher", "torch", "numpy", "stable-baselines3", "sb3-contrib", "torch-geometric"),
    *("gymnasium", "gymnasium-robotics", "mujoco"),
)
LAUNCHER_FILES = (".hydra", ".submitit")


def differences(stored: Any, given: Any, key: str = "") -> Iterator[str]:
    """The changes that a continued run cannot take."""
    if key in MAY_DIFFER:
        return
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored | given:
            yield from differences(stored.get(name), given.get(name), f"{key}.{name}".lstrip("."))
        if key.startswith("pipeline.") and key.count(".") == 1 and list(stored) != list(given) and stored == given:
            yield f"the order of {key}"
    elif stored != given:
        yield f"{key} ({stored!r} there, {given!r} here)"


def require_continuable(folder: RunFolder, settings: Settings) -> Settings | None:
    """The settings of the run in `folder`, if it holds one that `settings` may continue."""
    if not folder.is_run():
        if folder.path.is_file() or (
            folder.path.is_dir()
            and not (folder.path / ".lock").exists()
            and any(
                path.name not in LAUNCHER_FILES
                for path in folder.path.iterdir()
                if path.suffix not in (".log", ".out", ".err")
            )
        ):
            raise UsageError(f"run_dir '{folder.path}' holds other files and is no run. Choose an empty or new folder.")
        return None
    stored = Settings.checked(folder.read_config())
    if changes := list(differences(stored.as_config(), settings.as_config())):
        listed = "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")
        raise UsageError(
            f"'{folder.path}' holds a run with other settings: {listed}.\nOnly {', '.join(MAY_DIFFER)} may "
            "change. For a new run choose another run_dir; init_from starts it from these weights."
        )
    if stored.total_steps != settings.total_steps < (steps := folder.read_info()["steps"]):
        raise UsageError(f"The run has already done {steps:,} steps. Set total_steps to that or more.")
    return stored


def _new_folder(settings: Settings) -> RunFolder:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}_{settings.buffer.name}_{settings.algo.name}_seed{settings.seed}"
    for attempt in itertools.count():
        path = Path("runs", settings.env.name, f"{name}_{attempt}" if attempt else name)
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot create '{path}': {error.strerror}. Set run_dir.") from None
    return RunFolder(path)


def _git_commit() -> str | None:
    """Of the folder that the run is started from, where a user's env and configs live."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def _new_info(command: list[str]) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in RECORDED_PACKAGES}
    return {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex[:12],
        "status": "running",
        "steps": 0,
        "versions": {"python": platform.python_version(), **versions},
        "git_commit": _git_commit(),
        "command": command,
    }


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def launch(settings: Settings, command: list[str]) -> RunFolder:
    """Trains to the end. Raises `UsageError` before anything is written, or `RunFailed` or `RunInterrupted`."""
    folder = None if settings.run_dir is None else RunFolder(settings.run_dir)
    resuming = folder is not None and require_continuable(folder, settings) is not None and bool(folder.checkpoints())
    with torch_threads(settings.threads), Plan(settings, resuming) as plan:
        folder = folder or _new_folder(settings)
        with folder.locked():
            stored = require_continuable(folder, settings)  # again, now that no other process can write
            info = _new_info(command) if stored is None else folder.read_info()
            if stored and info["status"] == "finished" and settings.total_steps <= stored.total_steps:
                with contextlib.suppress(UsageError):  # a damaged model is written again below
                    folder.load_model("best"), folder.load_model("latest")
                    console.say("This run has finished. To extend it, give a larger total_steps.")
                    return folder
            state = folder.load_checkpoint(console.warn)
            console.say(console.summary(plan, folder=folder.path))
            info["status"] = "running"
            if stored:  # first, or a kill here would leave a longer run marked as finished
                folder.write_info(info)
            folder.write_config(settings.as_config())
            folder.write_info(info)
            with contextlib.closing(plan.build_envs()) as envs:
                Trainer(plan, folder, info, envs, state).run()
    return folder


def result_line(folder: RunFolder) -> str:
    info = folder.read_info()
    result = f": {evaluation.describe(info['last_eval'])}" if info["last_eval"] else ""
    return f"Finished {info['steps']:,} steps in {info['train_seconds']:.1f} s of training{result}. Run: {folder.path}"
