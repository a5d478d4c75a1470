"""The arguments of commands that work on a stored run: `RUN [key=value...] [--flag...]`."""

from collections.abc import Collection
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from graphher_cli.config.request import normalised
from graphher_cli.errors import UsageError, suggest


class RunArguments(NamedTuple):
    """A run's path, the `key=value` arguments, and the flags that were given."""

    run: str
    values: dict[str, Any]
    flags: set[str]


def parse_run_arguments(command: str, arguments: list[str], flags: Collection[str] = ()) -> RunArguments:
    """Splits a command's arguments. `flags` are those that it accepts.

    The run and the value of `out` are paths, which may hold any character, so Hydra's grammar is not applied to them.
    """
    for word in arguments:
        if word.startswith("--") and word not in flags:
            raise UsageError(f"Unknown option '{word}'. {suggest(word, [*flags, '--help'])}")
    words = [word for word in arguments if word not in flags]
    if not words:
        raise UsageError(f"{command} needs a run folder: graphher {command} RUN")
    values = {}
    for word in words[1:]:
        key, _, text = word.partition("=")
        try:
            override = None if key == "out" else OverridesParser.create().parse_override(normalised(word))
        except HydraException:
            raise UsageError(f"Cannot read '{word}'. After the run folder, write key=value.") from None
        if override is not None and (override.is_sweep_override() or override.is_delete()):
            raise UsageError(f"{command} takes one value for '{key}'. Write a list as [a,b].")
        values[key.lstrip("+")] = text if override is None else override.value()
    return RunArguments(words[0], values, set(arguments) & set(flags))


def set_key(config: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key, making the sections on its way."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[name] = value


def with_env_overrides(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Moves the `env.…` keys of `values` into `config`."""
    for key in [key for key in values if key.startswith("env.")]:
        set_key(config, key, values.pop(key))
    return config
