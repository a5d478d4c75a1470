"""Sorts runs into envs and groups of equal settings, and names each by what sets it apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from graphher_cli.errors import UsageError, suggest
from graphher_cli.reports.reading import Run, printable

Settings = Mapping[str, str]

UNSET = "(unset)"
_IGNORED = {"seed", "run_dir", "logger", "log", "checkpoint", "tuning", "pass_mark", "objective"}
_CHOICES = ("env.name", "buffer.name", "algo.name", "policy.name")
_ENV_KEYS = ("env.name", "env.id", "env.max_episode_steps")


@dataclass
class Group:
    """Runs that differ only in their seed, and in where and how they were recorded."""

    env: str
    label: str
    settings: Settings
    runs: list[Run]
    unlabelled: list[str] = field(default_factory=list)  # where the env's groups differ beyond their labels


def group_runs(runs: Sequence[Run]) -> dict[str, list[Group]]:
    """The groups of each env, by the env's title. Unreadable runs are in none."""
    readable = [run for run in runs if run.status != "unreadable"]
    envs = _split(readable, lambda key: key in _ENV_KEYS or key.startswith(("env.kwargs.", "env.tasks.")))
    titles = _labels([settings for settings, _ in envs])
    grouped = {}
    for (env, members), words in zip(envs, titles, strict=True):
        title = _env_title(env, words)
        groups = _split(members, lambda key: key.partition(".")[0] not in _IGNORED)
        labels = _labels([settings for settings, _ in groups])
        unlabelled = _unlabelled([settings for settings, _ in groups], labels)
        named = [
            Group(title, " ".join(label or _choices(settings)), settings, seeds, unlabelled)
            for (settings, seeds), label in zip(groups, labels, strict=True)
        ]
        grouped[title] = sorted(named, key=lambda group: natural_order(group.label))
    return {title: grouped[title] for title in sorted(grouped, key=natural_order)}


def renamed(envs: Mapping[str, list[Group]], labels: Mapping[str, str]) -> dict[str, list[Group]]:
    """The same envs under the same keys, with `labels` applied to each group's `env` and `label`."""
    known = {*envs, *(group.label for groups in envs.values() for group in groups)}
    for name, text in labels.items():
        if name not in known:
            raise UsageError(f"labels names '{printable(name)}', which is no env or group here. {suggest(name, known)}")
        if not text.strip():
            raise UsageError(f"labels gives '{name}' an empty name. Give it text, or remove the line.")

    def new(name: str) -> str:
        return printable(labels.get(name, name))

    for names in (envs, *([group.label for group in groups] for groups in envs.values())):
        if repeated := [name for name, count in Counter(map(new, names)).items() if count > 1]:
            raise UsageError(f"labels gives two envs, or two groups of one env, the name '{repeated[0]}'. Change one.")
    return {
        title: [replace(group, env=new(title), label=new(group.label)) for group in groups]
        for title, groups in envs.items()
    }


def differing_keys(settings: Sequence[Settings]) -> list[str]:
    """The keys whose values are not all equal, with the choices of env, buffer, algo and policy first."""
    keys = {key for one in settings for key in one}
    differing = [key for key in keys if len({one.get(key) for one in settings}) > 1]
    return sorted(differing, key=lambda key: (_CHOICES.index(key) if key in _CHOICES else len(_CHOICES), key))


def natural_order(text: str) -> list[str | float]:
    """A sort key that puts 8 before 16, and 1e-05 before 0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _unlabelled(settings: Sequence[Settings], labels: Sequence[Sequence[str]]) -> list[str]:
    """The keys in which some two groups differ, although their labels do not both name the key."""

    def is_hidden(key: str, first: int, second: int) -> bool:
        values = {index: settings[index].get(key, UNSET) for index in (first, second)}
        if values[first] == values[second] or all(_word(key, values[index]) in labels[index] for index in values):
            return False
        # An option that only one choice has, such as buffer.n_sampled_goal, is part of what that choice means.
        choice = f"{key.partition('.')[0]}.name"
        return UNSET not in values.values() or settings[first].get(choice) == settings[second].get(choice)

    pairs = list(combinations(range(len(settings)), 2))
    return [key for key in differing_keys(settings) if any(is_hidden(key, *pair) for pair in pairs)]


def _split(runs: Sequence[Run], counts: Callable[[str], bool]) -> list[tuple[Settings, list[Run]]]:
    """Parts the runs by their values of the keys that `counts` accepts."""
    parts = defaultdict(list)
    for run in runs:
        parts[frozenset(item for item in run.settings.items() if counts(item[0]))].append(run)
    return [(dict(settings), members) for settings, members in parts.items()]


def _labels(settings: Sequence[Settings]) -> list[list[str]]:
    """A list of `key=value` words for each of the settings, which together tell them apart.

    It splits on the most telling key and then labels each part, so a label names only the keys that it needs.
    """
    keys = differing_keys(settings)
    labels: list[list[str]] = [[] for _ in settings]
    if not keys:
        return labels

    def merit(key: str) -> tuple[bool, bool, int]:
        """The env's name tells most, then the other choices, then the key with the most values."""
        return key == "env.name", key.endswith(".name") or key == "scene", len({one.get(key) for one in settings})

    key = max(keys, key=merit)
    parts = defaultdict(list)
    for index, one in enumerate(settings):
        parts[one.get(key)].append(index)
    for value, indices in parts.items():
        for index, rest in zip(indices, _labels([settings[index] for index in indices]), strict=True):
            labels[index] = [_word(key, UNSET if value is None else value), *rest]
    return labels


def _word(key: str, value: str) -> str:
    return f"{key.removesuffix('.name') if key in _CHOICES else key}={value}"


def _choices(settings: Settings) -> list[str]:
    """The label of an env's only group."""
    return [_word(key, settings[key]) for key in ("buffer.name", "algo.name") if key in settings] or ["all"]


def _env_title(env: Settings, words: Sequence[str]) -> str:
    name = env.get("env.name", "env")
    details = [word.removeprefix("env.").removeprefix("kwargs.") for word in words if word[:4] != "env="]
    if name == "gym" and not any(word.startswith("env.id=") for word in words):
        details.insert(0, f"id={env.get('env.id', UNSET)}")  # "gym" alone says nothing
    return " ".join([name, *details])
