"""Records the torch operations of some losses as a `Program`."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from graphher_cli.algorithms.fast.derivatives import RULES, Rule, by_torch
from graphher_cli.algorithms.fast.program import BATCH, Gradients, Program, ReplayedLoss, Step
from graphher_cli.algorithms.fast.retracing import Call, CallLog, leaves
from graphher_cli.algorithms.fast.vetting import CONSTANTS
from graphher_cli.algorithms.minibatch import Loss, Minibatch

RAGGED_FIELDS = ("nodes", "edges", "edge_index", "graph_of_node", "mask")  # They have a row for each node or edge.
# What Python may ask of a tensor. Any other answer, such as that of `item`, could differ in the next minibatch.
ALWAYS_THE_SAME, SIZES = ("dtype", "device", "ndim", "dim", "set_grad_enabled"), ("shape", "size", "len", "numel")


class Untraceable(Exception):
    """A replay would not do what this loss does."""


@dataclass
class Traced:
    """What is known of a tensor during a trace."""

    tensor: Tensor
    slot: int
    needs: frozenset[int] = frozenset()  # as in `Step`
    ragged: bool = False  # whether its shape may differ in the next minibatch


class Tracer(TorchFunctionMode):
    """Sees every torch operation of a function that yields losses, and makes a `Program` of them.

    The operations run on copies, so a trace that is given up has changed nothing. `refusal` then says why.
    """

    def __init__(self, batch: Minibatch, per_node: bool, gradients: Gradients) -> None:
        super().__init__()
        self.program, self.refusal = Program(gradients), ""
        self.program.values[BATCH] = self._batch = batch
        # By a tensor's id, it holds its `Traced`, or a function that records the tensor at its first use.
        self.known: dict[Any, Any] = {}
        self._steps: list[Step] = []
        self._private: set[int] = set()  # the slots whose memory nothing else shares
        self._log = CallLog(self.program.values)
        self._offer(batch, "", {*RAGGED_FIELDS, "actions"} if per_node else RAGGED_FIELDS)

    def trace(self, losses: Callable[[Minibatch], Iterator[Loss]]) -> None:
        """Makes the program of `losses`."""
        self._run(losses, self)

    def retrace(self, losses: Callable[[Minibatch], Iterator[Loss]]) -> bool:
        """Gives the program the numbers that `losses` now uses. It returns False if more than those have changed."""
        refusal, self.refusal = self.refusal, ""
        self._run(losses, self._log)
        found, self.refusal = self.refusal, refusal
        return self._log.was_repeated() and bool(found) == bool(refusal)

    def _run(self, losses: Callable[[Minibatch], Iterator[Loss]], mode: TorchFunctionMode) -> None:
        random_state = torch.get_rng_state()
        try:
            with torch.enable_grad(), mode:
                for loss, metrics in losses(self._batch):
                    unobserved(self._add_loss, loss)
                    for name, value in metrics.items():
                        with torch.no_grad():
                            unobserved(self._add_metric, name, value() if callable(value) else value)
        except Exception as error:  # If the loss itself is at fault, torch will raise this again.
            self.refusal = self.refusal or f"{type(error).__name__}: {error}"
        finally:
            torch.set_rng_state(random_state)

    def _add_loss(self, tensor: Tensor) -> None:
        loss = self.traced(tensor)
        if not loss.needs or tensor.numel() != 1:
            raise Untraceable("A loss must be one number with a gradient.")
        self.program.losses.append((self._steps, ReplayedLoss(self.program, loss.slot), {}))
        self._steps, self._known_to_losses = [], dict(self.known)

    def _add_metric(self, name: str, value: Any) -> None:
        """A metric's steps run only when it is logged, so no later step may use them."""
        metrics = self.program.losses[-1][2]
        if isinstance(value, Tensor):
            metrics[name] = partial(self.program.metric, self._steps, self.traced(value).slot)
        else:
            metrics[name], self._log.calls[-1].renew = value, lambda args, _: metrics.update({name: args[-1]})
        self._steps, self.known = [], dict(self._known_to_losses)

    def add(self, rule: Rule, operands: Sequence[int], needs: frozenset[int] = frozenset(), value: Any = None) -> int:
        """Appends a step, and returns its slot. It is run once, unless its `value` is given."""
        step = Step(rule, tuple(operands), self.constant(value), needs)
        self.program.steps.append(step)
        self._steps.append(step)
        if value is None:
            self.program.run([step])
        return step.slot

    def sink(self, ids: frozenset[int]) -> int:
        """A slot that stands for the parameters of these ids. It holds the `Gradients`, for a derivative to write."""
        self.program.steps.append(Step(tuple, (), self.constant(self.program.gradients), ids))
        return self.program.steps[-1].slot

    def constant(self, value: Any) -> int:
        """A new slot that holds this value."""
        self.program.values.append(value)
        return len(self.program.values) - 1

    def name(self, tensor: Tensor, entry: Any) -> Tensor:
        """Notes what is known of a tensor, and returns it."""
        self._log.tensors[id(tensor)] = tensor
        self.known[id(tensor)] = entry
        return tensor

    def _offer(self, part: Any, path: str, ragged: Collection[str]) -> None:
        """Names the tensors in a minibatch."""
        if isinstance(part, Tensor):
            get, is_ragged = operator.attrgetter(path[1:]), path.rpartition(".")[2] in ragged
            fetch = partial(self.add, lambda batch: (get(batch).numpy(),), [BATCH])
            self.name(part, lambda: Traced(part, fetch(), ragged=is_ragged))
        for field in getattr(part, "_fields", ()):
            self._offer(getattr(part, field), f"{path}.{field}", ragged)

    def traced(self, tensor: Tensor) -> Traced:
        """What is known of a tensor. One from outside, such as a parameter, is read anew in each replay."""
        entry = self.known.get(id(tensor))
        if entry is None:
            if tensor.grad_fn is not None:
                raise Untraceable("A tensor from outside has a history of its own.")
            needs = frozenset([id(tensor)] * tensor.requires_grad)
            entry = Traced(tensor, self.add(_read, [self.sink(needs), self._log.slot_of(tensor)], needs), needs)
        self.name(tensor, entry := entry() if callable(entry) else entry)
        return entry

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._log.calls.append(call := Call(leaves(function, args, kwargs)))
        try:
            call.result = (
                function(*args) if function is operator.call else self._operation(function, args, kwargs or {})
            )
        except Exception as error:
            # The loss may catch it, and go on along a path that torch would not take.
            call.error = self.refusal = f"{type(error).__name__}: {error}"
            raise
        return call.result

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        bare = name.strip("_")
        if bare in ALWAYS_THE_SAME or (bare in SIZES and not self.traced(args[0]).ragged):
            return function(*args, **kwargs)
        if bare in SIZES:
            raise Untraceable("A size changes from one minibatch to the next.")
        if not name.endswith("_") or name.endswith("__"):
            return self._record(bare, function, args, kwargs)
        # A change in place is recorded as a new value, which the old name stands for from then on.
        target = self.traced(args[0])
        if target.slot not in self._private or (target.needs and not torch.is_grad_enabled()):
            raise Untraceable("A tensor that others can see is changed in place.")
        result = self._record(bare, lambda own, *others, **named: function(own.clone(), *others, **named), args, kwargs)
        return self.name(args[0], self.traced(result))

    def _record(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = _filled((args, kwargs), self.traced)
        operands = _tensors_in((args, kwargs))

        def call(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            positional, named = _filled((args, kwargs), lambda _: next(remaining))
            return function(*positional, **named)

        copies = [own.tensor.detach().clone().requires_grad_(bool(own.needs)) for own in operands]
        result = call(*copies)
        for own, copy in zip(operands, copies, strict=True):
            if copy._version or not np.array_equal(own.tensor.detach(), copy.detach(), equal_nan=True):
                raise Untraceable(f"{name} changes a tensor in place.")
        parts = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(part, Tensor) for part in parts):
            raise Untraceable(f"{name} gives Python a value that a replay would freeze.")
        if type(result) is tuple and any(own.ragged for own in operands):
            raise Untraceable(f"The number of results of {name} may change.")
        memory = [own.untyped_storage().data_ptr() for own in copies]
        if shares := any(part.untyped_storage().data_ptr() in memory for part in parts):
            self._private -= {own.slot for own in operands}

        ruled: list[tuple[Rule, list[int]]] = []

        def add_step(part: Tensor, compute: Callable[..., Tensor]) -> Traced:
            needs = frozenset().union(*(own.needs for own in operands if part.requires_grad))
            rule, slots = self._by_rule(name, args, kwargs, part) or (None, [own.slot for own in operands])
            ruled.extend([(rule, slots)] if rule else [])
            # Masks and indices can make a result of any size.
            selects = name.startswith("unique") or not all(own.is_floating_point() for own in (part, *copies))
            ragged = part.ndim > 0 and (selects or any(own.ragged for own in operands))
            rule = rule or by_torch(compute, [bool(own.needs and needs) for own in operands])
            slot = self.add(rule, slots, needs, part.detach().numpy())
            self._private |= set() if shares else {slot}
            return Traced(part, slot, needs, ragged)

        def renew(*arguments: Any) -> None:
            nonlocal args, kwargs
            remaining = iter(operands)
            args, kwargs = _filled(arguments, lambda _: next(remaining))
            new = call(*copies)
            if [(own.shape, own.dtype) for own in (new if isinstance(new, tuple) else (new,))] != layouts:
                raise Untraceable(f"The shape of {name} has changed.")
            for rule, slots in ruled:
                getattr(rule, "keywords", {}).update(kwargs)
                for slot, own in zip(slots, args, strict=False):
                    if type(own) is not Traced:
                        self.program.values[slot] = own

        layouts = [(part.shape, part.dtype) for part in parts]
        if name != "stack":  # Its rule takes other arguments than torch does.
            self._log.calls[-1].renew = renew
        if isinstance(result, Tensor):
            return self.name(result, add_step(result, call))
        for i, part in enumerate(parts):
            self.name(part, partial(add_step, part, lambda *tensors, i=i: call(*tensors)[i]))
        return result

    def _by_rule(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> tuple[Rule, list[int]] | None:
        """The rule of this name and its operands' slots, if it takes these arguments and has all the derivatives."""
        if name == "stack":
            args, kwargs = args[0], dict(zip(["dim"], args[1:], strict=False)) | kwargs
        if name not in RULES or _tensors_in(([own for own in args if type(own) is not Traced], kwargs)):
            return None
        if any(own.dtype != torch.float32 for own in (result, *(traced.tensor for traced in _tensors_in(args)))):
            return None
        rule = partial(RULES[name], **kwargs) if kwargs else RULES[name]
        slots = [own.slot if type(own) is Traced else self.constant(own) for own in args]
        try:
            value, *derivatives = rule(*(self.program.values[slot] for slot in slots))
        except (TypeError, ValueError):
            return None
        lacking = result.requires_grad and any(own.needs for own in _tensors_in(args[len(derivatives) :]))
        return None if lacking or (value.shape, value.dtype) != (result.shape, np.float32) else (rule, slots)


def unobserved(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that adds its own steps, from within the code that is being traced."""
    return handle_torch_function(operator.call, (), function, *arguments)


def _filled(arguments: Any, replace: Callable[[Any], Any]) -> Any:
    """The arguments of a call, with something else in place of each tensor or `Traced`."""
    if isinstance(arguments, Tensor | Traced):
        return replace(arguments)
    if type(arguments) in (tuple, list):
        return type(arguments)(_filled(own, replace) for own in arguments)
    if type(arguments) is dict:
        return {name: _filled(own, replace) for name, own in arguments.items()}
    if type(arguments) is slice:
        return slice(*_filled((arguments.start, arguments.stop, arguments.step), replace))
    if not isinstance(arguments, (*CONSTANTS, torch.Size)):
        raise Untraceable(f"An operation takes a {type(arguments).__name__}.")
    return arguments.item() if isinstance(arguments, np.generic) else arguments


def _tensors_in(arguments: Any) -> list[Traced]:
    found: list[Traced] = []
    _filled(arguments, found.append)
    return found


def _read(found: Gradients, tensor: Tensor) -> tuple[Any, ...]:
    """The rule for a tensor from outside the loss."""

    def keep(grad: np.ndarray) -> int:
        place = found.place(tensor)
        place[...] = place + grad if id(tensor) in found.written else grad
        found.written.add(id(tensor))
        return 0

    return tensor.detach().numpy(), keep
