"""Finds whatever a replay would miss: Python state that a loss keeps or reads, and torch's hooks."""

import builtins
import dis
import functools
import gc
import operator
from collections.abc import Collection, Iterable
from itertools import chain, starmap
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from graphher_cli.algorithms.minibatch import Minibatch

CONSTANTS = (NoneType, EllipsisType, int, float, str, np.number, np.bool_, torch.dtype, torch.device, torch.layout)
SIDE_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
# What gives the same result from the same arguments, and changes nothing. Torch's operations are left to the trace.
PURE_BUILTINS = (
    abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, map, max, min, pow, range, reversed, round,
    slice, sorted, sum, super, tuple, zip, Any, Tensor, torch.device, torch.no_grad, torch.enable_grad,
)  # fmt: skip
NEVER_CALLED = ("__init__", "__new__", "__repr__")
PURE_KINDS = (np.ufunc, type(np.mean), type(Minibatch.rewards))  # The last is a field of a named tuple.
PURE_C_MODULES = ("torch", "torch._C._nn", "torch._C._linalg", "torch._C._special", "math", "_operator", "_functools")
PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch.overrides", "torch._jit_internal")
UNCHANGING = ("torch.", "graphher_cli.")  # The globals of these modules are not watched, which saves time.
# Torch has no public way to ask whether there are hooks, modes or transforms.
HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The dictionaries that hold whatever hooks these modules have now or get later."""
    everywhere = [getattr(nn.modules.module, f"_global_{name}") for name in HOOKS]
    return everywhere + [getattr(module, f"_{name}") for module in modules for name in HOOKS]


def torch_is_observed(tensors: list[Tensor]) -> bool:
    """Whether one of these tensors has a hook or is of a special class, or a mode is watching all operations."""
    hooked = any(tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in tensors)
    return hooked or torch.overrides.has_torch_function(tensors) or torch._C._len_torch_dispatch_stack() > 0


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, or a scheduler's wrapper, is waiting for the optimiser's own `step`."""
    everywhere = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(everywhere or own) or "step" in vars(optimizer)


class Reach:
    """Everything that a method of a model can get at, except the attributes in `skipped`.

    Python code reaches things by name alone. So this reads the names that each function mentions, and looks them up on
    every object reached so far. If all that it finds is constant, a tensor or a pure function, `impurity` is empty, and
    the method runs the same torch operations until `has_changed`. Otherwise `impurity` names the first exception.
    """

    def __init__(self, model: Any, method: str, skipped: Collection[str]) -> None:
        self._model, self._method = model, method
        self._skipped = {(id(vars(model)), name) for name in skipped}
        self._survey()

    def _survey(self) -> None:
        self._names, self._owners = {self._method}, [_tables(self._model)]
        self._read: dict[tuple[int, str], tuple[Any, str]] = {}
        self._tensors: list[Tensor] = []
        self.impurity = self._search()
        # What an object inherits can be overridden later, on the object itself or on its class.
        for tables in self._owners:
            inherited = {name for table in tables[1:] for name in table.keys() & self._names}
            self._read |= {(id(table), name): (table, name) for table in tables[:2] for name in inherited}
        read = [own for own in self._read.values() if not str(own[0].get("__name__")).startswith(UNCHANGING)]
        self._getters, self._keys = [table.get for table, _ in read], [name for _, name in read]
        self._values, self._flags = list(map(operator.call, self._getters, self._keys)), self._tensor_flags()

    def has_changed(self) -> bool:
        """Whether any name stands for something else than when this was last asked. It keeps `impurity` up to date."""
        values = list(map(operator.call, self._getters, self._keys))
        if all(map(operator.is_, values, self._values)) and self._tensor_flags() == self._flags:
            return False
        changes = [(new, old) for new, old in zip(values, self._values, strict=True) if new is not old]
        self._values = values
        if self._tensor_flags() != self._flags or not all(starmap(self._replaces, changes)):
            self._survey()
            return True
        return not all(starmap(_same, changes))

    def _replaces(self, new: Any, old: Any) -> bool:
        """Notes a new value, and returns whether it is sure to be as pure as the old one."""
        if type(new) is tuple is type(old):
            return len(new) == len(old) and all(map(self._replaces, new, old))
        if type(new) is Tensor is type(old) and not any(value is old for value in self._values):
            self._tensors = [new if own is old else own for own in self._tensors]
            return self._tensor_flags() == self._flags
        return new is old or (isinstance(new, CONSTANTS) and isinstance(old, CONSTANTS))

    def _tensor_flags(self) -> list[Any]:
        return [
            (own.requires_grad, own.shape, own.dtype, not (own._backward_hooks or own._post_accumulate_grad_hooks))
            for own in self._tensors
        ]

    def _search(self) -> str:
        seen: dict[int, Any] = {}
        while True:
            found = [(own, name) for own in chain(*self._owners) for name in sorted(own.keys() & self._names)]
            new = {(id(table), name): (table, name) for table, name in found if (id(table), name) not in self._read}
            if not new:
                break
            self._read |= new
            waiting = [table[name] for table, name in new.values() if (id(table), name) not in self._skipped]
            for own in waiting:
                if id(own) not in seen:
                    seen[id(own)] = own
                    if (more := self._follow(own)) is None:
                        return f"{getattr(own, '__qualname__', type(own).__name__)} may have state or side effects."
                    waiting += more
        return "The losses change at every update." if "_n_updates" in self._names else ""

    def _follow(self, own: Any) -> Iterable[Any] | None:
        """What an object holds under no name, or None if it may have state or side effects."""
        if isinstance(own, (*CONSTANTS, *PURE_KINDS)) or any(own is pure for pure in PURE_BUILTINS):
            return ()
        if isinstance(own, Tensor):
            self._tensors.append(own)
            return None if torch_is_observed([own]) else ()
        if isinstance(own, BuiltinFunctionType):
            return () if own.__module__ in PURE_C_MODULES else None
        if isinstance(own, FunctionType):
            return self._follow_function(own)
        if isinstance(own, staticmethod | classmethod | property):
            return [own.fget if isinstance(own, property) else own.__func__]
        if isinstance(own, type):
            return () if own in type(self._model).__mro__ or issubclass(own, Exception) else None
        self._owners.append(_tables(own))
        if isinstance(own, tuple | ModuleType):
            return own if isinstance(own, tuple) else ()
        if not hasattr(own, "__dict__"):  # It is written in C, like a list or an array, and so cannot be read.
            return None
        # Operators and calls use an object's special methods without naming them.
        classes = type(own).__mro__[:-1]
        special = (item for cls in classes for item in vars(cls).items() if item[0].startswith("__"))
        return [method for name, method in special if callable(method) and name not in NEVER_CALLED]

    def _follow_function(self, function: FunctionType) -> Iterable[Any] | None:
        held = [
            *gc.get_referents(*function.__closure__ or ()),
            function.__defaults__,
            *(function.__kwdefaults__ or {}).values(),
        ]
        home = function.__globals__.get("__name__")
        if home in PURE_MODULES or home == "torch.utils._contextlib":  # Only what they wrap matters.
            return [own for own in held if isinstance(own, FunctionType)]
        attributes, variables, has_effects = _mentions(function.__code__)
        self._names |= attributes
        self._owners.append([vars(function)])
        for name in variables:
            self._read[id(function.__globals__), name] = function.__globals__, name
        for cell in function.__closure__ or ():
            self._read[id(cell), ""] = _Cell(cell), ""
        used = [function.__globals__.get(name, getattr(builtins, name, None)) for name in sorted(variables)]
        return None if has_effects or any(name.startswith("__") for name in attributes) else held + used


class _Cell:
    """Lets a closure's variable be read like an entry of a dictionary."""

    def __init__(self, cell: Any) -> None:
        self.get = lambda _: cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> tuple[set[str], set[str], bool]:
    """The attributes and globals that a function reads, and whether it sets any. Inner functions are included."""
    attributes, variables, has_effects = set(), set(), False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            variables.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(step.argval)
        has_effects |= step.opname in SIDE_EFFECTS or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more = _mentions(inner)
            attributes, variables, has_effects = attributes | more[0], variables | more[1], has_effects or more[2]
    return attributes, variables, has_effects


def _tables(own: Any) -> list[Any]:
    """Where an object's attributes are looked up."""
    return [getattr(own, "__dict__", {}), *map(vars, type(own).__mro__)]


def _same(new: Any, old: Any) -> bool:
    if type(new) is tuple is type(old):
        return len(new) == len(old) and all(map(_same, new, old))
    return new is old or (type(new) is type(old) and isinstance(new, CONSTANTS) and new == old)
