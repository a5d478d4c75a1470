"""The contents of run.json at a run's start, and the status with which training ends."""

import contextlib
import importlib.metadata
import platform
import re
import shlex
import subprocess
import traceback
import uuid
from collections.abc import Iterator
from typing import Any

from graphher_cli.errors import GraphTooLarge, RunFailed, RunInterrupted, cause_of
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.console import say

RECORDED_PACKAGES = (
    *("graphher", "torch", "numpy", "stable-baselines3", "sb3-contrib", "torch-geometric"),
    *("gymnasium", "gymnasium-robotics", "mujoco"),
)


def _git_commit() -> str | None:
    """The commit of the folder that the run is started from, where a user's env and configs live."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def new_info(command: list[str], scene_steps: int) -> dict[str, Any]:
    """The contents of run.json for a run that `command` is about to start."""
    versions = {name: importlib.metadata.version(name) for name in RECORDED_PACKAGES}
    return {
        "id": uuid.uuid4().hex[:12],
        "status": "running",
        "error": None,
        "steps": 0,
        "scene_steps": scene_steps,
        "train_seconds": 0.0,
        "checkpoint_seconds": 0.0,
        **dict.fromkeys(("outcomes", "last_eval", "best_eval")),
        "versions": {"python": platform.python_version(), **versions},
        "git_commit": _git_commit(),
        "command": command,
    }


@contextlib.contextmanager
def ending_recorded(folder: RunFolder, info: dict[str, Any]) -> Iterator[None]:
    """Writes the final status, and raises whatever ended the run as an error that says how to go on."""
    resume = f"graphher resume {shlex.quote(str(folder.path))}"

    def record(status: str, error: str | None = None) -> None:
        info.update(status=status, error=error)
        if folder.has_config():  # A run.json without a config would make the folder a run that cannot be read.
            folder.write_info(info)

    try:
        if kept := folder.begin():
            say(f"What the run wrote after its last checkpoint is kept in '{kept}'.")
        yield
        record("finished")
    except RunInterrupted as stop:
        record("interrupted")
        raise RunInterrupted(f"{stop} To continue: {resume}", stop.signal_number) from None
    except KeyboardInterrupt:
        record("interrupted")
        raise
    except GraphTooLarge as error:
        record("interrupted", str(error))
        override = " ".join(re.findall(r"env\.max_\w+=\d+", str(error)))
        raise GraphTooLarge(
            f"{error}\nTo continue from step {folder.checkpoint_step():,}: {resume} {override}"
        ) from error
    except (Exception, SystemExit) as error:
        cause = cause_of(error)
        lines = [f"The run failed at step {info['steps']:,}: {cause}"]
        with contextlib.suppress(OSError):  # The cause may be a full disk.
            record("failed", cause)
            lines.append(f"The traceback is in '{folder.write_error(traceback.format_exc())}'.")
        lines.append(f"To continue from step {folder.checkpoint_step():,}: {resume}")
        raise RunFailed("\n".join(lines)) from error
