"""`graphher completion`. It runs at every Tab, so it reads the YAML itself and imports neither Hydra nor torch."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from graphher_cli.cli.help import COMMANDS
from graphher_cli.config.capabilities import COMPONENT, CONF, GROUPS, TABLES
from graphher_cli.config.settings import Settings
from graphher_cli.config.yaml_files import read_yaml
from graphher_cli.errors import UsageError
from graphher_cli.policies.options import LAYERS, Pooling

# $2 is the part of the last word that bash will replace. With no answer, bash completes file names.
BASH = """\
_graphher() {
    mapfile -t COMPREPLY < <("${1/#\\~/$HOME}" completion bash "${COMP_LINE:0:COMP_POINT}" "${#2}" 2>/dev/null)
}
complete -o default -o nospace -F _graphher graphher"""

# The options that Hydra and its plugins add to these groups.
PLUGINS = {
    "hydra/launcher": ["basic", "joblib", "ray", "submitit_local", "submitit_slurm"],
    "hydra/sweeper": ["basic", "optuna"],
}
PATH_FLAGS = ("--config-dir", "-cd", "--config-name", "-cn")
# The flags that a command takes beyond those in its usage line.
MORE_FLAGS = {"train": ["--multirun"], "check": ["--config-dir", "--config-name"]}
RESUMABLE = re.compile(r"total_steps|offline\.updates|device|env\.max_(nodes|edges)|eval\.workers|checkpoint\..*")
VALUES = {
    **{f"{group}.name": list(table) for group, table in TABLES.items()},
    "device": ["auto", "cpu", "cuda"],
    "policy.action": ["auto", "graph", "per_node", "node"],
    "policy.layer": list(LAYERS),
    "policy.pooling": list(get_args(Pooling)),
}

# Each dotted key, with the values that can be offered for it.
Keys = dict[str, list[str]]


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _values(key: str, value: Any) -> list[str]:
    """The values to offer for a key that now holds `value`."""
    return ["true", "false"] if isinstance(value, bool) else VALUES.get(key, [])


def _keys(path: Path, group: str | None = None) -> Keys:
    """The keys that a config file sets, with those of the files that it extends. A broken file has none."""
    keys: Keys = {}
    with contextlib.suppress(OSError, UsageError):
        prefix = "" if group is None or b"@package _global_" in path.read_bytes() else f"{group}."
        for key, value in _dotted(read_yaml(path)):
            if key == "defaults" and group is not None:
                for base in (path.with_name(f"{name}.yaml") for name in value or () if str(name).isidentifier()):
                    keys |= {} if base == path else _keys(base, group)
            elif key != "defaults" and not key.startswith("hydra.") and COMPONENT not in key.split("."):
                keys[prefix + key] = _values(prefix + key, value)
    return keys


def _options(folders: list[Path], group: str) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted((folder / group).glob("*.yaml"))}


def _config_choices(words: list[str]) -> Keys:
    """The keys of `train` and `check`. If the line already names a group's option, only its keys are offered."""
    given = dict(word.lstrip("+").split("=", 1) for word in words if "=" in word)
    given |= {word: following for word, following in pairwise(words) if word.startswith("-")}
    folders = [CONF, *(Path(given[flag]).expanduser() for flag in ("--config-dir", "-cd") if flag in given)]
    choices = {key: _values(key, value) for key, value in _dotted(Settings.defaults()) if key not in GROUPS}
    choices |= _keys(CONF / "train.yaml")
    for group in GROUPS:
        options = _options(folders, group)
        named = [name for name in re.split(r"[\[\],]", given.get(group, "")) if name in options and name != "auto"]
        for name in named or options:
            choices |= _keys(options[name], group)
        choices[group] = list(options)
    for section in [key for key in choices if key.count(".") == 1 and key.startswith(("pipeline.", "logger."))]:
        if section.startswith("logger.") or any(key.startswith(f"{section}.") for key in choices):
            del choices[section]  # An empty section is not a key that one would set.
    return choices | {group: sorted({*names, *_options(folders, group)}) for group, names in PLUGINS.items()}


def _run_choices(command: str, run: str) -> Keys:
    """The keys in the command's usage line, and those of the run that it may change."""
    usage = COMMANDS[command].usage
    choices: Keys = {
        key: values.split("|") if "|" in values else [] for key, values in re.findall(r"[\[ ](\w+)=([^\] ]*)", usage)
    }
    stored: Keys = {}
    with contextlib.suppress(OSError, UsageError):
        stored = {key: _values(key, value) for key, value in _dotted(read_yaml(Path(run, "config.yaml").expanduser()))}
    if command == "resume":
        choices |= {key: values for key, values in stored.items() if RESUMABLE.fullmatch(key)}
        choices["logger"] = list(_options([CONF], "logger"))
    if "env.kwargs" in usage:
        choices |= {key: values for key, values in stored.items() if key.startswith("env.kwargs.")}
    return choices


def _overrides(word: str, choices: Keys) -> set[str]:
    """The values of the key that `word` names, or else the keys."""
    sign, key, equals, value = re.fullmatch(r"([+~]*)([^=]*)(=?)(.*)", word, re.DOTALL).groups()  # type: ignore[union-attr]
    if equals:
        earlier = re.sub(r"[^,\[]*$", "", value)  # The values so far, in a sweep or a list.
        return {f"{sign}{key}={earlier}{option}{'' if earlier else ' '}" for option in choices.get(key, [])}
    # One level at a time: `algo.` stands for all the keys below it.
    ends = {name: name.find(".", len(key)) for name in choices}
    return {sign + (f"{name}=" if end < 0 else name[: end + 1]) for name, end in ends.items()}


def _offers(words: list[str], word: str) -> set[str]:
    """What may follow `words`. The caller keeps the offers that start with `word`."""
    if not words:
        return {f"{name} " for name in (["--help", "--version"] if word.startswith("-") else COMMANDS)}
    command, *rest = words
    if command not in COMMANDS:
        return {f"{name} " for name in COMMANDS} if command == "help" and not rest else set()
    if word.startswith("-"):
        flags = re.findall(r"\[(-[\w-]+)", COMMANDS[command].usage) + MORE_FLAGS.get(command, [])
        return {f"{flag} " for flag in ["--help", *flags]}
    if command in ("list", "completion"):
        return {f"{name} " for name in (GROUPS if command == "list" else ["bash"]) if name not in rest}
    if command in ("train", "check"):
        if rest and rest[-1] in ("--cfg", "-c"):
            return {"job ", "hydra ", "all "}
        return set() if rest and rest[-1] in PATH_FLAGS else _overrides(word, _config_choices(rest))
    paths = [path for path in rest if not path.startswith("--")]
    if not paths or (command == "report" and any(path.name.startswith(word) for path in Path().iterdir())):
        return set()  # A folder comes next, which bash completes.
    return _overrides(word, _run_choices(command, paths[0]))


def complete(line: str) -> tuple[str, list[str]]:
    """The last word of a command line, and what it may become. A finished word ends in a space."""
    try:
        *words, word = shlex.split(line + "\0")  # The added character keeps an empty last word.
    except ValueError:  # The cursor is within quotes.
        return "", []
    word = word[:-1]
    start = next((index for index, name in enumerate(words) if Path(name).name == "graphher"), 0)
    return word, sorted(offer for offer in _offers(words[start + 1 :], word) if offer.startswith(word))


def run(arguments: list[str]) -> None:
    """Prints the script for bash or, when that script calls back with a line, the offers for it."""
    if arguments == ["bash"]:
        print(BASH)
    elif len(arguments) == 3 and arguments[0] == "bash" and arguments[2].isdigit():
        word, offers = complete(arguments[1])
        for offer in offers:  # Bash also breaks words at = and :, and wants only the last part.
            print(offer[max(len(word) - int(arguments[2]), 0) :])
    else:
        raise UsageError('Only bash is supported. Run: eval "$(graphher completion bash)"')
