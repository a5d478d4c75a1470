"""All code for what earlier releases stored: run folders, SB3 zips and pickles.

Whatever is stored carries its own format, and `upgrade` brings it up to date as it is read. So a run folder may hold
files of several formats. The package imports this module first, so a migration imports heavy things only when it runs.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import pkgutil
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from graphher_cli.errors import UsageError
from graphher_cli.runs import FORMAT_VERSION

Stored = dict[str, Any]
Migration = Callable[[Stored], None]
PACKAGE = "graphher_cli."

_MIGRATIONS: dict[tuple[str, int], list[Migration]] = {}


def upgrades(kind: str, *, to: int) -> Callable[[Migration], Migration]:
    """Registers a function that changes stored data of a kind, in place, from the format before `to`."""

    def register(migration: Migration) -> Migration:
        _MIGRATIONS.setdefault((kind, to), []).append(migration)
        return migration

    return register


def stamped(data: Stored) -> Stored:
    """`data` with the mark of today's format, ready to be stored."""
    return data | {"format_version": FORMAT_VERSION}


def upgrade(kind: str, stored: Stored) -> Stored:
    """Takes the mark off `stored`, and brings it up to today's format in place. Format 1 had no mark."""
    version = stored.pop("format_version", 1)
    if version > FORMAT_VERSION:
        raise UsageError(
            f"This {kind} has format {version}, and this graphher reads up to {FORMAT_VERSION}. Upgrade graphher."
        )
    for to in range(version + 1, FORMAT_VERSION + 1):
        for migration in _MIGRATIONS.get((kind, to), ()):
            # Users edit configs, so one may lack a section or hold nonsense. Checking the settings then names that.
            with contextlib.suppress(*(KeyError, TypeError, AttributeError) if kind == "config" else ()):
                migration(stored)
    return stored


def upgrade_with_config(kind: str, stored: Stored, run_config: Callable[[], Stored]) -> Stored:
    """`upgrade` for checkpoints and demonstrations, whose migrations find an upgraded config under "config"."""
    version = stored.get("format_version", 1)
    if version < FORMAT_VERSION:
        own = stored.get("config")
        stored["config"] = upgrade("config", own | {"format_version": version}) if own else run_config()
        if stored.get("best_model"):
            stored["best_model"] = stamped(upgrade("model", stored["best_model"]))
    return upgrade(kind, stored)


def upgraded_zip(path: Any, custom_objects: Stored | None = None) -> Any:
    """An SB3 zip of one of our algorithms in today's format: `path` itself, or a converted copy in memory."""
    from stable_baselines3.common import save_util

    file = save_util.open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            described = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError):
        return path  # SB3 says what is wrong with it.
    finally:
        if file is not path:
            file.close()
    if (version := described.get("format_version", 1)) == FORMAT_VERSION:
        return path
    data, params, variables = save_util.load_from_zip_file(path, custom_objects=custom_objects, device="cpu")
    parts = {"format_version": version, "data": data, "params": params, "variables": variables, "described": described}
    upgrade("zip", parts)
    save_util.save_to_zip_file(copy := io.BytesIO(), stamped(parts["data"]), parts["params"], parts["variables"])
    return copy


# Where to find what old pickles name, as `module` or `module:name` within the package. A name's line overrules its
# module's. None stands for a class that is gone, whose objects are read as a `Remnant`.
RENAMED: dict[str, str | None] = {
    "buffers.goal_selection": "goals.selection",
    "buffers.relay:Relay": "goals.relay:Relay",
    "buffers.relay:RelayReplayBuffer": "buffers:HindsightReplayBuffer",
    "envs.body_layout": "scenes.body_layout",
    "envs.contract": "goals.contract",
    "envs.goal_leaks": "goals.leaks",
    "envs.graph_layout": "scenes.graph_layout",
    "training.agent": "agent.agent",
}


class Remnant:
    """A pickled object whose class is gone. It keeps its state, for the migration of the object that holds it."""

    def __init__(self, *args: Any) -> None:
        self.args = args


def _renamed(module: str, name: str) -> Any:
    old = module.removeprefix(PACKAGE)
    target = RENAMED.get(f"{old}:{name}", RENAMED.get(old, ""))
    if target == "" or name.startswith("__"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    if target is None:
        return type(name, (Remnant,), {})
    new_module, _, new_name = target.partition(":")
    return getattr(importlib.import_module(PACKAGE + new_module), new_name or name)


class _RenamingImporter(SourceFileLoader):
    """Gives each module in `RENAMED` its old names. Pickle looks for them by `import`, and SB3 offers no other hook."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(PACKAGE):
            return None
        modules = {PACKAGE + old.partition(":")[0] for old in RENAMED}
        found = PathFinder.find_spec(name, path)
        is_lost_package = found is None and any(module.startswith(f"{name}.") for module in modules)
        if name not in modules and not is_lost_package:
            return None
        spec = found or ModuleSpec(name, None, is_package=is_lost_package)
        spec.loader = cls(name, spec.origin or "")
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module).setdefault("__getattr__", partial(_renamed, self.name))


def install() -> None:
    """Lets pickle find the names in `RENAMED`."""
    for part in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{part.name}")
    sys.meta_path.insert(0, _RenamingImporter)
