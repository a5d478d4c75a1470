"""Traced losses as lists of steps, which give their values and gradients without the overhead of torch's calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from graphher_cli.algorithms.fast.derivatives import Rule
from graphher_cli.algorithms.minibatch import Minibatch

BATCH = 0  # the slot of the minibatch


class Gradients(dict[int, np.ndarray]):
    """A lasting place for each parameter's gradient, by its id. `written` has those of the present backward pass."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        self._owners: list[Tensor] = []  # This keeps their ids from being used again.

    def place(self, parameter: Tensor) -> np.ndarray:
        """The parameter's place, which is made if need be."""
        if id(parameter) not in self:
            self[id(parameter)] = np.zeros(parameter.shape, np.float32)
            self._owners.append(parameter)
        return self[id(parameter)]


class Step(NamedTuple):
    """An operation whose operands and result lie in numbered slots."""

    rule: Rule
    operands: tuple[int, ...]
    slot: int
    needs: frozenset[int]  # the ids of the parameters in which its result has a gradient


class Program:
    """The steps of a series of losses, each of which may use the values of those before it."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.values: list[Any] = [None]
        self.steps: list[Step] = []
        self.losses: list[tuple[list[Step], ReplayedLoss, dict[str, Any]]] = []
        self.derivatives: dict[int, tuple[Any, ...]] = {}

    def run(self, steps: list[Step]) -> None:
        """Fills the slots of these steps."""
        values, derivatives = self.values, self.derivatives
        for rule, operands, slot, needs in steps:
            if len(operands) == 1:  # Unpacking arguments would cost as much as the smallest rules do.
                found = rule(values[operands[0]])
            elif len(operands) == 2:
                found = rule(values[operands[0]], values[operands[1]])
            else:
                found = rule(*[values[operand] for operand in operands])
            values[slot] = found[0]
            if needs:
                derivatives[slot] = found

    def metric(self, steps: list[Step], slot: int) -> float:
        """The number in a slot, after the steps that only logging needs."""
        self.run(steps)
        return self.values[slot].item()

    def replay(self, batch: Minibatch) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each loss and its metrics. As in the function that was traced, nothing is computed before it is asked for."""
        self.values[BATCH] = batch
        for steps, loss, metrics in self.losses:
            self.run(steps)
            yield loss, metrics


class ReplayedLoss:
    """What a `Program` gives in place of a loss's tensor."""

    def __init__(self, program: Program, slot: int) -> None:
        self._program, self._slot = program, slot
        self._one = np.ones_like(program.values[slot])[()]
        self._plans: dict[tuple[int, ...], list[Any]] = {}

    def gradients(self, ids: tuple[int, ...]) -> list[Any]:
        """The gradient in the parameter of each id, or None if the loss does not depend on it."""
        values, derivatives, found = self._program.values, self._program.derivatives, self._program.gradients
        if ids not in self._plans:
            self._plans[ids] = self._plan(ids)
        found.written.clear()
        grads: dict[int, Any] = {self._slot: self._one}
        for slot, position, operand in self._plans[ids]:
            grad = derivatives[slot][position](grads[slot])
            if type(grad) is np.ndarray and grad.shape != values[operand].shape:
                grad = _summed_to(grad, values[operand].shape)
            grads[operand] = grads[operand] + grad if operand in grads else grad
        return [found[own] if own in found.written else None for own in ids]

    def _plan(self, ids: tuple[int, ...]) -> list[Any]:
        """The derivatives to take, in order: a result's slot, the derivative's position, and the operand's slot."""
        steps = [step for step in self._program.steps if not step.needs.isdisjoint(ids)]
        relevant, reached, plan = {step.slot for step in steps}, {self._slot}, []
        for step in reversed(steps):
            for position, operand in enumerate(step.operands, 1):
                if step.slot in reached and operand in relevant:
                    plan.append((step.slot, position, operand))
                    reached.add(operand)
        return plan


def _summed_to(grad: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The gradient in an operand of this shape, given that in its broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return np.add.reduce(grad, tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
