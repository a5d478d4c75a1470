"""The torch operations that a replay computes in NumPy, whose calls cost less, under their torch names and arguments.

A rule returns its result and, for each of its first operands, a function from the result's gradient to that operand's.
Any other operation or argument is replayed by torch, so this list only needs what is common in losses.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from graphher_cli.algorithms.fast.steps import quantile_huber

Array = Any  # a float32 array or a number
Rule = Callable[..., tuple[Any, ...]]


def normal(shape: tuple[int, ...]) -> np.ndarray:
    """What `torch.randn` would draw. It is laid out column by column, since NumPy is quickest if operands agree."""
    torch.from_numpy(noise := np.empty(shape, np.float32)).normal_()
    return np.asarray(noise, order="F")


def _cut(g: Array, where: Array) -> Array:
    """Multiplying by 0 would not do, since a gradient may be infinite there, as after a square root."""
    np.putmask(g := np.array(g), where, 0)
    return g


def _clamp(a: Array, min: Array = -math.inf, max: Array = math.inf) -> tuple[Any, ...]:
    y = np.minimum(np.maximum(a, min), max)
    return y, lambda g: _cut(g, y != a)


def _minimum(a: Array, b: Array) -> tuple[Any, ...]:
    def share(own: Array, other: Array, g: Array) -> Array:
        # In a tie, each operand gets half of the gradient.
        return _cut(np.where(tied, g / 2, g) if has_ties else g, own > other)

    has_ties = np.count_nonzero(tied := a == b)
    return np.minimum(a, b), lambda g: share(a, b, g), lambda g: share(b, a, g)


def _sum(a: Array, dim: Any = None, keepdim: Any = False) -> tuple[Any, ...]:
    def spread(g: Array) -> Array:
        each = np.empty_like(a)
        each[...] = g if keepdim or dim is None else np.expand_dims(g, dim)
        return each

    return np.add.reduce(a, dim, keepdims=keepdim), spread


def _mean(a: Array, dim: Any = None, keepdim: bool = False) -> tuple[Any, ...]:
    total, spread = _sum(a, dim, keepdim)
    count = a.size // total.size if total.size else 1
    return total / count, lambda g: spread(g / count)


def _mse_loss(
    a: Array, b: Array, size_average: Any = None, reduce: Any = None, reduction: str = "mean", weight: Any = None
) -> tuple[Any, ...]:
    if (size_average, reduce, reduction, weight) != (None, None, "mean", None):
        raise TypeError("Only the plain mean has a rule.")
    errors = a - b
    size = errors.size
    return (
        np.add.reduce(errors * errors, None) / size,
        lambda g: errors * (2 * g / size),
        lambda g: errors * (-2 * g / size),
    )


def _slice(a: Array, index: Any) -> tuple[Any, ...]:
    if any(type(part) is list for part in (index if type(index) is tuple else [index])):
        raise TypeError("A list may name an entry twice.")

    def placed(g: Array) -> Array:
        whole = np.zeros(a.shape, np.float32)
        whole[index] = g
        return whole

    return a[index], placed


def _stack(*arrays: Array, dim: int = 0) -> tuple[Any, ...]:
    return np.stack(arrays, dim), *(lambda g, i=i: g.take(i, dim) for i in range(len(arrays)))


def _quantile_loss(quantiles: Array, targets: Array) -> tuple[Any, ...]:
    losses, slopes = quantile_huber(quantiles, targets)
    count = quantiles.size * targets.shape[1]
    return np.add.reduce(losses, None) / count, lambda g: slopes * (g / count)


RULES: dict[str, Rule] = {
    "add": lambda a, b: (a + b, lambda g: g, lambda g: g),
    "sub": lambda a, b: (a - b, lambda g: g, lambda g: -g),
    "rsub": lambda a, b: (b - a, lambda g: -g, lambda g: g),
    "mul": lambda a, b: (a * b, lambda g: g * b, lambda g: g * a),
    "div": lambda a, b: (y := a / b, lambda g: g / b, lambda g: -g * y / b),
    "addcmul": lambda a, b, c: (a + b * c, lambda g: g, lambda g: g * c, lambda g: g * b),
    "pow": lambda a, b: (a**b, lambda g: g * b * a ** (b - (b != 0))),
    "neg": lambda a: (-a, lambda g: -g),
    "square": lambda a: (a * a, lambda g: 2 * g * a),
    "abs": lambda a: (abs(a), lambda g: g * np.sign(a)),
    "exp": lambda a: (y := np.exp(a), lambda g: g * y),
    "log": lambda a: (np.log(a), lambda g: g / a),
    "tanh": lambda a: (y := np.tanh(a), lambda g: g * (1 - y * y)),
    "atanh": lambda a: (np.arctanh(a), lambda g: g / (1 - a * a)),
    "reshape": lambda a, *shape: (a.reshape(*shape), lambda g: g.reshape(a.shape)),
    "detach": lambda a: (a,),
    "sort": lambda a: (np.sort(a),),
    "randn_like": lambda a: (normal(a.shape),),
    "clamp": _clamp,
    "minimum": _minimum,
    "sum": _sum,
    "mean": _mean,
    "mse_loss": _mse_loss,
    "getitem": _slice,
    "stack": _stack,
    "quantile_loss": _quantile_loss,
}


def by_torch(function: Callable[..., torch.Tensor], differentiated: list[bool]) -> Rule:
    """The rule for any function of tensors, with derivatives in the operands that are to be `differentiated`."""

    def rule(*values: Array) -> tuple[Any, ...]:
        with torch.enable_grad():
            leaves = [
                torch.from_numpy(np.array(value, order="C")).requires_grad_(wanted)
                for value, wanted in zip(values, differentiated, strict=True)
            ]
            result = function(*(leaf.clone() if leaf.requires_grad else leaf for leaf in leaves))

        @torch.enable_grad()
        def derivative(leaf: torch.Tensor, g: Array) -> Array:
            # Passing `g` as grad_outputs would import SymPy, which takes longer than a short run's updates.
            weighted = (result * torch.from_numpy(np.array(g))).sum()
            return torch.autograd.grad(weighted, leaf, retain_graph=True, materialize_grads=True)[0].numpy()

        return result.detach().numpy(), *(partial(derivative, leaf) for leaf in leaves)

    return rule
