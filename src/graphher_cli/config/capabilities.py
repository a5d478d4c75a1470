"""The bundled config groups, and what each algorithm, buffer and policy can do.

Each says that itself, under the key `component` of its YAML file, so a new one takes only a module and that file.
Classes go by their dotted names, so that settings and Tab completion can read these tables without importing torch.
"""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from graphher_cli.config.yaml_files import read_unresolved
from graphher_cli.errors import UsageError

CONF = Path(str(files("graphher_cli.conf")))
GROUPS = ("env", "buffer", "algo", "policy", "logger", "experiment")
AUTO = "auto"
COMPONENT = "component"

# "other" stands for any action space that is neither a Box nor one Discrete choice, such as MultiDiscrete.
ActionKind = Literal["continuous", "discrete", "other"]


class Algorithm(NamedTuple):
    """An algorithm's class, the kinds of action that it takes, and whether it learns from fresh rollouts only."""

    target: str
    actions: Sequence[ActionKind]
    on_policy: bool = False


class Buffer(NamedTuple):
    """A buffer's class (None for SB3's own), the policies that it can feed, and whether it relabels goals."""

    target: str | None
    policies: Sequence[str]
    on_policy: bool = False
    hindsight: bool = False


class Policy(NamedTuple):
    """A policy's key in each algorithm's `policy_aliases`, and whether it reads graphs, or images as images."""

    alias: str
    reads_graphs: bool = False
    reads_images: bool = False


def descriptions(group: str) -> dict[str, str]:
    """Each bundled option of `group`, with the first comment in its file that is no Hydra directive."""
    return {
        path.stem: next(iter(re.findall(r"^# ([^@].*)", path.read_text("utf-8"), re.MULTILINE)), "")
        for path in sorted((CONF / group).glob("*.yaml"))
    }


@cache
def lineage(group: str, name: str) -> list[str]:
    """A bundled option's name, and then those of the options that it extends through its defaults list."""
    bases = [base for base in read_unresolved(CONF / group / f"{name}.yaml").get("defaults", ()) if base != "_self_"]
    return [name, *(ancestor for base in reversed(bases) for ancestor in lineage(group, base))]


def _row(group: str, name: str, row: Any) -> Any:
    """An option's `component`, laid over those of the options that it extends."""
    component: dict[str, Any] = {}
    for option in reversed(lineage(group, name)):
        values = read_unresolved(CONF / group / f"{option}.yaml")
        component |= values.get(group, values).get(COMPONENT, {})
    try:
        return row(**component)
    except TypeError:
        raise UsageError(f"conf/{group}/{name}.yaml needs a `component` with {', '.join(row._fields)}.") from None


def _table(group: str, row: Any) -> dict[str, Any]:
    return {name: _row(group, name, row) for name in descriptions(group) if name != AUTO}


ALGORITHMS: dict[str, Algorithm] = _table("algo", Algorithm)
BUFFERS: dict[str, Buffer] = _table("buffer", Buffer)
POLICIES: dict[str, Policy] = _table("policy", Policy)
TABLES: dict[str, dict] = {"algo": ALGORITHMS, "buffer": BUFFERS, "policy": POLICIES}
