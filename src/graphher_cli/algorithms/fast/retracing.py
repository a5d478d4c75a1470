"""Brings a trace up to date when a loss's numbers have changed, such as a weight that follows a schedule.

The loss runs again, but each of its calls is answered from the log of the trace, so next to nothing is computed. The
program ends up as a new trace would make it, and so a run's results do not depend on when it was last traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

NUMBERS = (int, float, np.number)


@dataclass
class Call:
    """One call that a trace has seen."""

    leaves: list[Any]
    result: Any = None
    error: str = ""
    renew: Callable[[Any, Any], None] | None = None  # It gives the call's steps new positional and named arguments.


def leaves(function: Any, args: Any, kwargs: dict[str, Any] | None) -> list[Any]:
    """A call as a flat list, in which a tuple describes each container."""
    found = [function, tuple(kwargs or ()), *args, *(kwargs or {}).values()]
    for place, own in enumerate(found):
        if place > 1 and isinstance(own, tuple | list | slice):
            parts = (own.start, own.stop, own.step) if type(own) is slice else own
            found[place] = type(own), len(parts)
            found += parts
    return found


class CallLog(TorchFunctionMode):
    """The calls of a trace. As a mode, it expects them again, and puts their new numbers into a program's `values`."""

    def __init__(self, values: list[Any]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: dict[int, Tensor] = {}  # all that the trace has seen, which keeps their ids from being used again
        self._values = values
        self._outside: dict[int, tuple[int, Any]] = {}  # the slot and the layout of each that the loss did not make
        self._replacements: dict[int, Tensor] = {}
        self._position, self._differs = 0, False

    def slot_of(self, tensor: Tensor) -> int:
        """The slot that holds a tensor from outside the loss, or whichever has taken its place."""
        if id(tensor) not in self._outside:
            self._outside[id(tensor)] = len(self._values), _layout(tensor)
            self._values.append(tensor)
        return self._outside[id(tensor)][0]

    def was_repeated(self) -> bool:
        """Whether the calls since this was last asked were those of the trace."""
        repeated = self._position == len(self.calls) and not self._differs
        self._position, self._differs, self._replacements = 0, False, {}
        return repeated

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            call = self.calls[self._position]
            self._position += 1
            found = leaves(function, args, kwargs)
            changed = [i for i, pair in enumerate(zip(found, call.leaves, strict=True)) if not self._matches(*pair)]
            for i in changed:
                new, old = found[i], call.leaves[i]
                if not (call.renew and isinstance(new, NUMBERS) and type(new) is type(old) is not bool):
                    raise ValueError("The loss makes another call.")
            if changed and call.renew:
                call.leaves, logged = [], call.leaves  # If this fails halfway, the call matches nothing.
                call.renew(args, kwargs or {})
                call.leaves = [found[i] if i in changed else old for i, old in enumerate(logged)]
        except Exception:
            self._differs = True
            raise
        if call.error:
            raise ValueError(call.error)
        return function(*args) if function is torch._C._set_grad_enabled else call.result

    def _matches(self, new: Any, old: Any) -> bool:
        if id(old) not in self._outside:
            return new is old or (type(new) is type(old) and not isinstance(old, Tensor) and new == old)
        slot, layout = self._outside[id(old)]
        if not isinstance(new, Tensor) or _layout(new) != layout:
            return False
        if new is not old and (new.requires_grad or id(new) in self.tensors):
            return False
        self._values[slot] = self._replacements.setdefault(slot, new)
        return self._values[slot] is new


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
