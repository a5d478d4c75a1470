"""Imports of code that a config names."""

import importlib
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from graphher_cli.errors import UsageError, suggest


def import_user_module(name: str) -> ModuleType:
    """Imports a module, from the current folder too: a console script leaves that off the path."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()
    return importlib.import_module(name)


def import_target(target: str, base: type, trust_code: bool = True) -> type:
    """The subclass of `base` that a `_target_` names."""
    if not trust_code:
        raise UsageError(
            f"This run needs the code '{target}', and loading it would import that. "
            "If you trust the run, pass trust_code=True."
        )
    module, _, name = target.rpartition(".")
    try:
        found = getattr(import_user_module(module), name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UsageError(
            f"Cannot import _target_ '{target}' ({error}). Write it as module.Class, with the module "
            "installed or in the current folder."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"_target_ '{target}' must be a subclass of {base.__module__}.{base.__name__}.")
    return found


def checked_arguments(function: Callable[..., Any], given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`given`, checked against the function's signature and converted to its annotated types."""
    parameters = {name: p for name, p in inspect.signature(function).parameters.items() if name != "self"}
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except NameError:  # annotations that exist only for a type checker
        hints = {}
    checked = {}
    for name, value in given.items():
        if name not in named and not takes_any:
            raise UsageError(f"Unknown key '{where}.{name}'. {suggest(name, named)}")
        try:
            checked[name] = pydantic.TypeAdapter(hints.get(name, Any)).validate_python(value)
        except pydantic.PydanticUserError:  # a type that pydantic cannot check
            checked[name] = value
        except pydantic.ValidationError as error:
            raise UsageError(f"{where}.{name}={value!r}: {error.errors()[0]['msg']}.") from None
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            raise UsageError(f"'{where}' needs a value for '{name}'.")
    return checked
