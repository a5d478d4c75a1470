"""Imports the classes that a config names, and checks its keys against their constructors."""

import contextlib
import gc
import importlib
import inspect
import math
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from graphher_cli.errors import UsageError, suggest


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """Keeps the garbage collector from searching what large imports make, which stays for good anyway."""
    enabled, before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before:
            gc.freeze()
        if enabled:
            gc.enable()


def search_current_folder() -> None:
    """Lets imports find modules in the current folder, which a console script leaves off `sys.path`."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()


def import_user_module(name: str) -> ModuleType:
    """Imports a module, also from the current folder."""
    search_current_folder()
    return importlib.import_module(name)


def import_target(target: str, base: type, trust_code: bool = True) -> type:
    """The subclass of `base` that a `_target_` names. Without `trust_code` this refuses, and imports nothing."""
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


def constructor_arguments(cls: type) -> dict[str, tuple[Any, bool]]:
    """Each argument's type and whether it is required, following `**kwargs` up the class hierarchy."""
    arguments: dict[str, tuple[Any, bool]] = {}
    for constructor in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        try:
            hints = typing.get_type_hints(constructor, include_extras=True)
        except NameError:  # The annotations use names that only a type checker imports.
            hints = {}
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                required = parameter.default is parameter.empty
                arguments.setdefault(parameter.name, (hints.get(parameter.name, Any), required))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return arguments


def checked_arguments(
    accepted: Mapping[str, tuple[Any, bool]],
    given: Mapping[str, Any],
    where: str,
    owner: str = "",
    finite: bool = False,
) -> dict[str, Any]:
    """`given`, checked against the result of `constructor_arguments` and converted to its types.

    Errors name the section `where`, such as "algo", and the option `owner`, such as "algo=ppo".
    With `finite`, infinite numbers are refused as well as NaN.
    """
    checked = {}
    for name, value in given.items():
        if name not in accepted:
            raise UsageError(f"Unknown key '{where}.{name}'{owner and f' for {owner}'}. {suggest(name, accepted)}")
        try:
            checked[name] = pydantic.TypeAdapter(accepted[name][0]).validate_python(value)
        except pydantic.PydanticUserError:  # Pydantic cannot check this type.
            checked[name] = value
        except pydantic.ValidationError as error:
            # A union reports once for each member, and the member that the value was meant for has its type right.
            problem = min(error.errors(), key=lambda problem: problem["type"].endswith("_type"))
            inner = f" (at {problem['loc'][-1]})" if problem["loc"] and isinstance(value, dict) else ""
            fix = f" Lower {where}.{name}." if problem["type"] == "less_than_equal" else ""
            raise UsageError(f"{where}.{name}={value!r}: {problem['msg']}{inner}.{fix}") from None
        number = checked[name]
        if isinstance(value, bool) and type(number) in (int, float):
            raise UsageError(f"{where}.{name}={value!r}: this key is no switch. To turn it off, use null or 0.")
        if isinstance(number, float) and (math.isnan(number) or (finite and math.isinf(number))):
            raise UsageError(f"{where}.{name}={value!r}: Input should be a finite number.")
    for name, (_, required) in accepted.items():
        if required and name not in given:
            raise UsageError(f"'{where}' needs a value for '{name}'.")
    return checked
