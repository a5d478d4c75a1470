"""Records a network's operations once, as steps forward, and derives the steps of its backward passes from them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphher_cli.algorithms.fast.steps import Links, Step, dots, matrices, move, product

WEIGHTS, ACTIONS = "weights", "actions"  # what a gradient may be wanted in
Blocks = dict[tuple[int, ...], Tensor]


@dataclass(eq=False)
class Value:
    """A (width, items) matrix within a pass. With the items last, narrow layers fill the CPU's vectors too."""

    data: Tensor
    sources: frozenset[str] = frozenset()  # what it depends on, of `WEIGHTS` and `ACTIONS`
    after_relu: bool = False
    readers: int = 0
    actions: "Value | None" = None  # its last rows, if it is the input of a flat critic

    @property
    def gate(self) -> Tensor | None:
        """Its gradient is 0 where this is."""
        return self.data if self.after_relu else None


class Memory:
    """Hands out matrices. Passes that share `blocks` get the same ones, which then stay in the CPU's cache."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._counts: Counter[tuple[int, int]] = Counter()

    def take(self, rows: int, columns: int) -> Tensor:
        """A matrix that this object has not handed out before."""
        self._counts[rows, columns] += 1
        key = rows, columns, self._counts[rows, columns]
        if key not in self._blocks:
            self._blocks[key] = matrices(1, rows, columns)[0]
        return self._blocks[key]


class Backward:
    """The steps of one backward pass, toward the source that is `wanted`."""

    def __init__(self, wanted: str, gradients: dict[Value, Tensor], memory: Memory) -> None:
        self.wanted, self.gradients, self._memory = wanted, gradients, memory
        self.steps: list[Step] = []

    def place(self, value: Value, in_place: bool = False) -> tuple[Tensor, bool]:
        """The matrix for the gradient in `value`, and whether an earlier step has written to it."""
        if not (begun := value in self.gradients):
            self.gradients[value] = value.data if in_place else self._memory.take(*value.data.shape)
        return self.gradients[value], begun


class Tape:
    """The operations of one network. `gradients` has the place for each parameter's gradient."""

    def __init__(self, gradients: Mapping[Tensor, Tensor], memory: Memory) -> None:
        self._gradients, self._memory = gradients, memory
        self.forward_steps: list[Step] = []
        self._records: list[tuple[Value, Callable[[Backward, Tensor], None]]] = []

    def linear(self, layer: nn.Linear, *parts: Value, relu: bool = False, onto: Value | None = None) -> Value:
        """`layer` of the parts, which are never joined in memory. With `onto`, the result is added to that value."""
        for part in parts:
            part.readers += 1
        sources = frozenset({WEIGHTS}).union(*(part.sources for part in parts))
        out = onto or Value(self._memory.take(layer.out_features, parts[0].data.shape[1]))
        out.sources, out.after_relu = out.sources | sources, relu
        ends = list(accumulate(len(part.data) for part in parts))
        if ends[-1] != layer.in_features:
            raise ValueError(f"{layer} was given {ends[-1]} features.")
        columns = [slice(end - len(part.data), end) for part, end in zip(parts, ends, strict=True)]
        weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()[:, None]
        for part, own in zip(parts, columns, strict=True):
            first, last = own is columns[0], own is columns[-1]
            options: dict[str, Any] = {"add": onto is not None or not first, "relu": relu and last}
            self.forward_steps.append(
                product(weight[:, own], part.data, out.data, bias=bias if first else None, **options)
            )

        def differentiate(back: Backward, grad: Tensor) -> None:
            self._to_bias(back, layer, grad)
            for part, own in zip(parts, columns, strict=True):
                if back.wanted == WEIGHTS:
                    back.steps.append(dots(grad, part.data, self._gradients[layer.weight][:, own]))
                if back.wanted in part.sources:
                    # Behind a ReLU, the gradient replaces the activations as it reads them, which spares the cache.
                    below, begun = back.place(part.actions or part, in_place=part.after_relu and part.readers == 1)
                    weights = weight[:, own.stop - len(below) : own.stop].t()
                    back.steps.append(product(weights, grad, below, add=begun, gate=part.gate))

        self._records.append((out, differentiate))
        return out

    def _to_bias(self, back: Backward, layer: nn.Linear | nn.LayerNorm, grad: Tensor) -> None:
        if back.wanted == WEIGHTS and layer.bias is not None:
            back.steps.append(dots(grad, grad.new_ones(1, grad.shape[1]), self._gradients[layer.bias][:, None]))

    def moved(self, value: Value, links: Links, onto: Value | None = None) -> Value:
        """The sums of `value`'s columns along `links`. With `onto`, they are added to that value."""
        out = onto or Value(self._memory.take(len(value.data), links.sizes[1]))
        out.sources |= value.sources
        value.readers += 1
        self.forward_steps += move(links, value.data, out.data, add=onto is not None)

        def differentiate(back: Backward, grad: Tensor) -> None:
            if back.wanted in value.sources:
                below, begun = back.place(value)
                back.steps += move(links.reversed(), grad, below, add=begun, gate=value.gate)

        self._records.append((out, differentiate))
        return out

    # The operations below work in place, on a value that nothing has read yet.

    def relu(self, value: Value) -> None:
        """Sets negative entries to 0. The operations that read the value then gate its gradient."""
        self.forward_steps.append(value.data.relu_)
        value.after_relu = True

    def tanh(self, value: Value) -> None:
        """Takes the tanh of every entry."""

        def differentiate(back: Backward, grad: Tensor) -> None:
            back.steps.append(partial(torch.ops.aten.tanh_backward.grad_input, grad, value.data, grad_input=grad))

        self.forward_steps.append(partial(np.tanh, value.data.numpy(), value.data.numpy()))
        self._records.append((value, differentiate))

    def scale(self, value: Value, factors: np.ndarray) -> None:
        """Multiplies each column by its factor."""

        def scaling(matrix: Tensor) -> Step:
            return partial(np.multiply, matrix.numpy(), factors, matrix.numpy())

        self.forward_steps.append(scaling(value.data))
        self._records.append((value, lambda back, grad: back.steps.append(scaling(grad))))

    def layer_norm(self, layer: nn.LayerNorm, value: Value) -> None:
        """Standardises each column, and applies the layer's weight and bias."""
        x, weight, bias = value.data, layer.weight.detach()[:, None], layer.bias.detach()[:, None]
        standard, inverse_deviation = self._memory.take(*x.shape), self._memory.take(1, x.shape[1])

        def forward() -> None:
            torch.sub(x, x.mean(0), out=standard)
            torch.rsqrt(torch.mul(standard, standard, out=x).mean(0, True).add_(layer.eps), out=inverse_deviation)
            torch.mul(standard.mul_(inverse_deviation), weight, out=x).add_(bias)

        def backward(grad: Tensor, to_weight: bool) -> None:
            weighted, averaging = grad * standard, weight.t() / len(weight)
            if to_weight:
                torch.sum(weighted, 1, out=self._gradients[layer.weight])
            shift, slope = averaging @ grad, averaging @ weighted
            grad.mul_(weight).sub_(shift).addcmul_(standard, slope, value=-1).mul_(inverse_deviation)

        def differentiate(back: Backward, grad: Tensor) -> None:
            self._to_bias(back, layer, grad)
            back.steps.append(partial(backward, grad, back.wanted == WEIGHTS))

        self.forward_steps.append(forward)
        self._records.append((value, differentiate))

    def backward(self, wanted: str, of_outputs: Mapping[Value, Tensor], memory: Memory) -> Backward:
        """The pass that takes the gradients in some outputs back to `wanted`."""
        back = Backward(wanted, dict(of_outputs), memory)
        for value, differentiate in reversed(self._records):
            if value in back.gradients:
                differentiate(back, back.gradients[value])
        return back
