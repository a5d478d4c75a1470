"""Writes the reference at the end of docs/configuration.md: `python scripts/config_reference.py`.

Meanings come from the typed settings and from constructors' `:param` lines, bounds from annotations and
config/limits.py, and defaults from those and from the options' YAML files.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pydantic

from graphher_cli.config import constructors, limits
from graphher_cli.config.capabilities import ALGORITHMS, BUFFERS, CONF, POLICIES
from graphher_cli.config.sections import OpenSection, is_section
from graphher_cli.config.settings import AlgoSettings, PolicySettings, Settings
from graphher_cli.config.yaml_files import read_unresolved
from graphher_cli.importing import constructor_arguments
from graphher_cli.pipelines.spec import BUILT_IN, built_in_class
from graphher_cli.policies.options import GraphArchitecture

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- scripts/config_reference.py writes the rest of this page. -->\n"
REQUIRED = inspect.Parameter.empty
AS_IN_SB3 = "As in SB3."
OFF_POLICY = frozenset(name for name, row in ALGORITHMS.items() if not row.on_policy)


class Key(NamedTuple):
    """One key of the config, as one option of its group takes it."""

    name: str
    default: str
    bounds: str
    meaning: str
    option: str = ""


def literal(value: Any) -> str:
    """A default as a user would write it."""
    if value is REQUIRED:
        return "required"
    if isinstance(value, type):
        return f"`{value.__name__}`"
    if isinstance(value, str):
        return f"`{value}`"
    return f"{value:,}".removesuffix(".0") if type(value) in (int, float) else f"`{json.dumps(value)}`"


def bounds(annotation: Any, limit: int | None = None) -> str:
    """The range of the numbers that an annotation allows, or its choices."""
    try:
        schema = pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:  # It is a class that YAML gives by name.
        return ""
    for member in schema.get("anyOf", [schema]):
        member = member.get("items", member)
        if "enum" in member:
            return ", ".join(map(literal, member["enum"]))
        low, high = member.get("minimum", member.get("exclusiveMinimum")), member.get("maximum", limit)
        high, end = (member["exclusiveMaximum"], ")") if "exclusiveMaximum" in member else (high, "]")
        is_open = "exclusiveMinimum" in member
        if is_open and member["type"] == "integer":
            low, is_open = low + 1, False
        if low is not None and high is not None:
            return f"{'(' if is_open else '['}{literal(low)}, {literal(high)}{end}"
        if low is not None:
            return f"{'>' if is_open else '≥'} {literal(low)}"
    return ""


def sentence(text: str) -> str:
    """Docstring text on one line, from a capital letter."""
    text = " ".join(text.split())
    return text[:1].upper() + text[1:]


def param_lines(cls: type) -> dict[str, str]:
    """What the docstrings of a class and its bases say of each argument. SB3's own words stay in SB3's manual."""
    meanings: dict[str, str] = {}
    for base in cls.__mro__:
        text = inspect.cleandoc(base.__doc__ or "")
        for name, meaning in re.findall(r"^:param (\w+):(.*(?:\n +.*)*)", text, re.MULTILINE):
            meanings.setdefault(name, sentence(meaning) if base.__module__.startswith("graphher_cli") else AS_IN_SB3)
    return meanings


def default_of(cls: type, name: str) -> Any:
    """An argument's default in the nearest constructor that names it."""
    signatures = (inspect.signature(base.__init__) for base in cls.__mro__ if "__init__" in vars(base))
    default = next(found.parameters[name].default for found in signatures if name in found.parameters)
    factory = getattr(getattr(cls, "__dataclass_fields__", {}).get(name), "default_factory", None)
    return factory() if callable(factory) else default


def preset(group: str, name: str) -> dict[str, Any]:
    """An option's values, laid over those of the options in its defaults list."""
    values, inherited = read_unresolved(CONF / group / f"{name}.yaml"), {}
    for base in values.get("defaults", ()):
        inherited |= {} if base == "_self_" else preset(group, base)
    return inherited | values.get(group, values)


def settings_keys(section: Any = Settings, prefix: str = "") -> Iterator[Key]:
    """The keys that the typed settings define."""
    for name, field in section.model_fields.items():
        key, members = prefix + name, (field.annotation, *get_args(field.annotation))
        inner = next(filter(is_section, members), None)
        if inner is not None and issubclass(inner, OpenSection):
            continue
        if field.description or inner is None:
            default = REQUIRED if field.is_required() else field.default
            default = read_unresolved(CONF / "train.yaml").get(key, default)
            allowed = bounds(field.rebuild_annotation(), limits.MAX_SIZES.get(key))
            yield Key(key, literal(default), allowed, field.description or "")
        # A section whose own line explains its keys gets no line for each.
        if inner and (not field.description or any(member.description for member in inner.model_fields.values())):
            yield from settings_keys(inner, f"{key}.N." if isinstance(field.default, list) else f"{key}.")


def argument_keys(
    prefix: str, cls: type, names: Iterable[str], option: str, values: dict[str, Any], section: Any = None
) -> Iterator[Key]:
    """The keys for the arguments `names` of a class. `values` and the typed `section` overrule its constructor."""
    arguments, meanings, fields = constructor_arguments(cls), param_lines(cls), getattr(section, "model_fields", {})
    for name in names:
        key, field, in_python = f"{prefix}.{name}", fields.get(name), default_of(cls, name)
        annotation = arguments[name][0] if field is None else field.rebuild_annotation()
        default = literal(values.get(name, in_python))
        if prefix == "algo" and default != literal(in_python):
            default += f" ({literal(in_python)})"
        meaning = getattr(field, "description", None) or meanings.get(name, "")
        yield Key(key, default, bounds(annotation, limits.MAX_SIZES.get(key)), meaning, option)
        for inner in get_args(annotation):
            if isinstance(inner, type) and dataclasses.is_dataclass(inner):
                yield from argument_keys(key, inner, constructor_arguments(inner), option, {})


def settable(arguments: Iterable[str], wired: set[str]) -> list[str]:
    """The arguments that a config may set."""
    return [name for name in arguments if name not in constructors.WIRED | wired]


def buffer_keys(name: str) -> Iterator[Key]:
    """The keys of a replay buffer."""
    cls = pkgutil.resolve_name(str(BUFFERS[name].target))
    names = settable(constructor_arguments(cls), constructors.SET_BY_ALGORITHM)
    return argument_keys("buffer", cls, names, name, preset("buffer", name))


def algo_keys() -> Iterator[Key]:
    """The keys of each algorithm."""
    for name in ALGORITHMS:
        cls, field = constructors.algorithm_class(name), AlgoSettings.model_fields["final_learning_rate"]
        yield Key("algo.final_learning_rate", literal(field.default), bounds(field.annotation), field.description, name)
        yield Key("algo._target_", literal(None), "", sentence(AlgoSettings.target.__doc__.partition(":")[2]), name)
        names = settable(constructor_arguments(cls), set())
        yield from argument_keys("algo", cls, names, name, preset("algo", name), AlgoSettings)


def policy_keys() -> Iterator[Key]:
    """The keys of each algorithm's policy, and then those that only graph networks take."""
    for algo in ALGORITHMS:
        cls, field = constructors.policy_class(algo, "mlp"), PolicySettings.model_fields["action"]
        yield Key("policy.action", literal("auto"), "", field.description, algo)
        names = settable(cls.accepted_arguments("mlp"), constructors.SET_BY_ALGORITHM)
        yield from argument_keys("policy", cls, names, algo, preset("policy", "mlp"), PolicySettings)


def graph_keys() -> Iterator[Key]:
    """The keys that only graph networks take."""
    (name,) = (name for name, row in POLICIES.items() if row.reads_graphs)
    names = constructor_arguments(GraphArchitecture)
    yield from argument_keys("policy", GraphArchitecture, names, "", preset("policy", name))


def sections() -> dict[str, list[Key]]:
    """Every key, under its heading."""
    found = defaultdict(list)
    for key in settings_keys():
        first = key.name.partition(".")[0]
        found[f"`{first}`" if first in ("env", "eval", "demos", "curriculum") else "The run"].append(key)
    groups = {f"`buffer={name}`": buffer_keys(name) for name, row in BUFFERS.items() if not row.on_policy}
    groups |= {"`algo`": algo_keys(), "`policy`": policy_keys(), "`policy=gnn`": graph_keys()}
    return found | {heading: list(keys) for heading, keys in groups.items()}


def by_option(cells: dict[str, str], everyone: set[str]) -> str:
    """One cell for all options. It names them, unless all agree."""
    options = defaultdict(list)
    for option, text in cells.items():
        options[text].append(option)
    prefixes = {frozenset(everyone): "", OFF_POLICY: "off-policy: "}
    return "; ".join(prefixes.get(frozenset(own), f"{', '.join(own)}: ") + text for text, own in options.items())


def table(keys: list[Key]) -> str:
    """A row for each key, with SB3's own keys last."""
    rows, everyone = defaultdict(list), {key.option for key in keys}
    for key in sorted(keys, key=lambda key: key.meaning == AS_IN_SB3):
        rows[key.name].append(key)
    lines = ["| Key | Default | Range | Meaning |", "|---|---|---|---|"]
    for name, same in rows.items():
        default = by_option({key.option: key.default for key in same}, everyone)
        lines.append(f"| `{name}` | {default} | {same[0].bounds} | {same[0].meaning} |")
    return "\n".join(lines)


def piece(name: str) -> str:
    """A built-in piece's places, arguments and docstring, as an item of a list."""
    cls = built_in_class(name)
    arguments = []
    for argument, (annotation, required) in constructor_arguments(cls).items():
        default = "" if required else "=" + json.dumps(default_of(cls, argument)).strip('"')
        allowed = bounds(annotation)
        arguments.append(f"`{argument}{default}`" + f" in {allowed}" * allowed.endswith(("]", ")")))
    places = ", ".join(("env",) if cls.has_history else cls.places)
    text = sentence(re.sub(r":param (\w+):", r"`\1`:", cls.__doc__))
    return f"- **`{name}`** ({'; '.join(filter(None, [places, ', '.join(arguments)]))}). {text}"


def page() -> str:
    """The page as it should be: its written part, and then the reference."""
    parts = [f"### {heading}\n\n{table(keys)}" for heading, keys in sections().items()]
    parts.append("### Pieces\n\n" + "\n".join(map(piece, BUILT_IN)))
    parts.append(
        f"### Other limits\n\nA sweep has at most {limits.MAX_JOBS:,} jobs or trials, and a run at most "
        f"{limits.MAX_WORKERS:,} workers. An off-policy `algo.n_steps` is at most {limits.MAX_RETURN_STEPS:,}. The "
        f"hidden layers of all critics hold at most {limits.MAX_WEIGHTS:,} weights. A YAML file has at most "
        f"{limits.MAX_FILE_BYTES:,} bytes, {limits.MAX_DEPTH} levels and {limits.MAX_VALUES:,} keys and values, "
        "counting each alias and interpolation as a copy."
    )
    written, _ = PAGE.read_text("utf-8").split(MARKER)
    return f"{written}{MARKER}\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
