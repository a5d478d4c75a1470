"""Whether the run that a folder holds may go on with given settings."""

import os
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from graphher_cli.config.capabilities import AUTO
from graphher_cli.config.choices import SpaceFacts
from graphher_cli.config.draft import Draft
from graphher_cli.config.request import Request
from graphher_cli.config.settings import Settings
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.scenes.claims import split_found
from graphher_cli.scenes.derived import merged
from graphher_cli.scenes.scene import Scene

MAY_DIFFER = (
    *("total_steps", "env.max_nodes", "env.max_edges", "run_dir", "device", "logger", "checkpoint", "pass_mark"),
    *("eval.workers", "offline.updates"),
)


def differences(stored: Any, given: Any, key: str = "") -> Iterator[str]:
    """Describes each change between two configs that a continued run cannot take."""
    if key in MAY_DIFFER or key == "scene":  # A scene acts only through the keys that follow from it.
        return
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in stored | given:
            yield from differences(stored.get(name), given.get(name), f"{key}.{name}".lstrip("."))
        # Dicts compare equal in any order, but the order of a pipeline's pieces matters.
        if key.startswith("pipeline.") and key.count(".") == 1 and list(stored) != list(given) and stored == given:
            yield f"the order of {key}"
    elif stored != given:
        yield f"{key} ({stored!r} there, {given!r} here)"


def require_unchanged(folder: RunFolder, stored: Settings, settings: Settings) -> None:
    """Raises `UsageError` if `settings` differ from the run's in anything but `MAY_DIFFER`."""
    if changes := list(differences(stored.as_config(), settings.as_config())):
        raise _other_settings(folder, changes)


def _other_settings(folder: RunFolder, changes: list[str]) -> UsageError:
    listed = "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")
    return UsageError(
        f"'{folder.path}' holds a run with other settings: {listed}.\nOnly {', '.join(MAY_DIFFER)} may "
        "change. For a new run choose another run_dir; init_from starts it from these weights.\n"
        f"To continue it as it was: graphher resume {shlex.quote(str(folder.path))}"
    )


def require_free(folder: RunFolder) -> None:
    """Refuses a folder in which no new run may start."""
    if folder.is_run() or not folder.is_free():
        raise UsageError(f"run_dir '{folder.path}' holds other files and is no run. Choose an empty or new folder.")
    nearest = next(path for path in (folder.path, *folder.path.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(f"Cannot write to '{folder.path}': '{nearest}' is no writable folder. Choose another run_dir.")


def require_continuable(folder: RunFolder, stored: Settings, settings: Settings) -> None:
    """Raises `UsageError` if the run in `folder`, whose settings are `stored`, cannot go on with `settings`."""
    require_unchanged(folder, stored, settings)
    info = folder.read_info()
    steps, updates = info["steps"], info.get("offline_updates", 0)
    if settings.total_steps != stored.total_steps and settings.total_steps <= steps > 0:
        raise UsageError(f"The run has already done {steps:,} steps. Set total_steps above that.")
    if settings.offline != stored.offline and (steps or not stored.offline.updates):
        raise UsageError("offline.updates can change only while a run is offline. Start a new run, with init_from.")
    if settings.offline != stored.offline and settings.offline.updates <= updates:
        raise UsageError(f"The run has already made {updates:,} updates. Set offline.updates above that.")


def settings_for(folder: RunFolder, stored: Settings, draft: Draft, facts: SpaceFacts, scene: Scene | None) -> Settings:
    """What a draft, which may declare a `scene`, asks of the run in `folder`.

    The run keeps the scene, the steps and the mask that its inspection found, so that no step is needed.
    """
    draft = draft.with_task_goals({name: stored.env.of_task(name).goal for name in stored.env.task_names})
    draft = draft.with_step_action((stored.pipeline.action or {}).get("step_action"))
    asked = draft.chosen(facts).get("scene")
    if asked == AUTO and not stored.on_policy:
        if not folder.read_info()["scene_auto"]:
            raise _other_settings(folder, ["scene (given there, auto here)"])
        scene = Scene.checked(stored.scene) if stored.scene else None
    elif isinstance(asked, dict) and stored.scene:
        found = split_found(stored.scene)[1] | {"found": stored.scene.get("found", [])}
        scene = Scene.checked(merged(found, scene.as_config() if scene else asked))
    return draft.with_goal(stored.env.goal).settings(facts, scene, masked=bool(stored.env.mask_actions))


def kept_across_upgrade(folder: RunFolder, stored: Settings, asked: Settings, request: Request) -> Settings:
    """`asked`, unless another version of graphher started the run with this same command, as for a requeued job.

    The presets may have changed since, so the run then keeps its own settings, and takes only `MAY_DIFFER`.
    """
    info = folder.read_info()
    if request.config_dir is not None or info.get("versions", {}).get("graphher") == version("graphher"):
        return asked
    try:
        first = Request.parse(info.get("command", [])[2:])
    except UsageError:  # The folder of its config files has gone.
        return asked
    if first.config_dir is not None or _lasting(first.overrides) != _lasting(request.overrides):
        return asked
    config, changes = stored.as_config(), asked.as_config()
    for key in MAY_DIFFER:
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = (changes[section] if section else changes)[name]
    return Settings.checked(config)


def _lasting(overrides: list[str]) -> set[str]:
    """The overrides that a continued run must keep."""
    free = tuple(f"{key}{end}" for key in MAY_DIFFER for end in "=.")
    return {override.lstrip("+") for override in overrides if not override.lstrip("+").startswith(free)}


def is_done(folder: RunFolder, stored: Settings, settings: Settings) -> bool:
    """Whether the run has finished, and `settings` ask for no more steps.

    A run with a damaged model does not count as done, because continuing it writes that model again.
    """
    info = folder.read_info()
    reached = info["steps"] + info.get("offline_updates", 0)
    goal = reached if stored.eval.stop_at is None and not stored.callbacks else stored.last_step
    if info["status"] != "finished" or settings.last_step > goal:
        return False
    try:
        folder.load_model("best")
        folder.load_model("latest")
    except UsageError:
        return False
    return True
