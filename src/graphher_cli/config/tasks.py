"""What a config with `env.tasks` says of one of its tasks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from graphher_cli.errors import UsageError, suggest

Config = dict[str, Any]


def task_entries(env: Config) -> Config:
    """The section's tasks, less those that `null` has dropped."""
    return {str(name): entry for name, entry in (env.get("tasks") or {}).items() if entry is not None}


def require_task(names: list[str], name: str | None) -> None:
    """Raises a `UsageError` unless `name` is one of `names`, or there are none and it is None."""
    if name is None and names:
        raise UsageError(f"This run has several tasks. Choose one with task=NAME, from: {', '.join(names)}.")
    if name is not None and name not in names:
        raise UsageError(f"There is no task '{name}'. {suggest(name, names) if names else 'The run has no env.tasks.'}")


@contextlib.contextmanager
def naming_task(name: str) -> Iterator[None]:
    """Puts the task's name before any `UsageError` of the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"env.tasks.{name}: {error}") from error


def task_env(env: Config, name: str) -> Config:
    """The section `env` as it would be for this task alone. The task's kwargs and goal are laid over the shared."""
    require_task(list(tasks := task_entries(env)), name)
    kwargs = dict(tasks[name])
    own_id, goal = kwargs.pop("id", env["id"]), kwargs.pop("goal", {})
    if isinstance(goal, dict):
        goal = (env["goal"] or {}) | goal or None
    return env | {"tasks": {}, "id": own_id, "goal": goal, "kwargs": env["kwargs"] | kwargs}


def task_scene(scene: Config | None, name: str | None) -> Config | None:
    """A run's scene with one task's own lengths."""
    if not (scene and scene.get("tasks")):
        return scene
    own = scene["tasks"].get(name, {})
    inner = {key: scene.get(key, {}) | value for key, value in own.items() if isinstance(value, dict)}
    return scene | own | inner | {"tasks": {}}


def task_config(config: Config, name: str | None) -> Config:
    """A stored run's config as if it had only this task. None leaves it as it is."""
    if name is None:
        return config
    return config | {"env": task_env(config["env"], name), "scene": task_scene(config.get("scene"), name)}
