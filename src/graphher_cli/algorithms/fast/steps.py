"""Calls of the compiled kernels, whose arguments are checked and bound in advance."""

import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphher_cli.algorithms.fast.kernels import compiled

Step = Callable[[], Any]
COLUMN_BLOCK = 32  # The kernels work on up to this many columns at once.
CACHE_LINE = 16  # floats
THREADED_WEIGHTS = 2**15  # The kernels use one thread, so a layer this large is left to torch if that has several.


def run(steps: list[Step]) -> None:
    """Takes the steps in order."""
    for step in steps:
        step()


def joined(steps: list[Step]) -> list[Step]:
    """The same steps, with each series of kernels as one. A call from Python costs as much as a narrow layer does."""
    fewer: list[Step] = []
    for are_kernels, group in groupby(steps, lambda step: getattr(step, "func", None) in compiled()):
        series: list[Any] = list(group)
        if are_kernels:
            pairs = [(ctypes.cast(own.func, ctypes.c_void_p).value, ctypes.addressof(*own.args)) for own in series]
            series = [_call(compiled().series, [len(series), *chain(*pairs)], series)]
        fewer += series
    return fewer


def matrices(count: int, rows: int, batch: int) -> Tensor:
    """Zeros of shape (count, rows, batch), with the batch rounded up to whole blocks of columns.

    A gap follows each row. Without it, a column's values would all compete for the same few places in the cache.
    """
    columns = math.ceil(batch / COLUMN_BLOCK) * COLUMN_BLOCK
    return torch.zeros(count, rows, columns + CACHE_LINE)[:, :, :columns]


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    add: bool = False,
    relu: bool = False,
    gate: Tensor | None = None,
) -> Step:
    """A step that writes `left @ right + bias` to `out`, or with `add` adds it. Its wide operands are `matrices`.

    `bias` is a column. With `relu`, negative results become 0, and so do all where `gate` ≤ 0. `gate` may be `out`.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    zeros = torch.zeros(columns).expand(rows, columns)
    bias = zeros[:, :1] if bias is None else bias
    addend, passed = out if add else zeros, torch.ones(columns).expand(rows, columns) if gate is None else gate
    _require_vectors((depth, columns), right)
    _require_vectors((rows, columns), out, passed)
    if _suits_threads(rows * depth):
        return partial(_torch_product, left, right, bias.expand(rows, 1), out if add else None, relu, gate, out)
    floor = torch.full((1, 1), 0 if relu else -math.inf, dtype=torch.float32)
    operands = left, right, bias.expand(rows, 1), addend, floor, passed, out
    kernel = compiled().product if add or gate is not None else compiled().plain_product
    return _bound(kernel, (rows, depth, columns), *operands)


def dots(left: Tensor, right: Tensor, out: Tensor) -> Step:
    """A step that writes `left @ right.T` to `out`. `left` and `right` are `matrices`."""
    (rows, columns), depth = out.shape, left.shape[1]
    _require_vectors((rows, depth), left)
    _require_vectors((columns, depth), right)
    if _suits_threads(rows * columns) or (columns > 1 and out.stride(1) != 1):
        return partial(torch.mm, left, right.t(), out=out)
    return _bound(compiled().dots, (rows, depth, columns), left, right, out)


class Links:
    """Links from the first columns of one matrix, each to a column of another. `sizes` are their numbers of columns."""

    def __init__(self, *sizes: int) -> None:
        self.sizes = sizes
        self.count, self.ends = torch.zeros(1, 1, dtype=torch.int32), torch.arange(sizes[0]).int().repeat(2, 1)
        self.ends[1] = 0
        self._count, self._targets, self._limit = self.count.numpy(), self.ends[1].numpy(), sizes[1]
        self.source, self.target = self.ends.split(1)

    def set(self, targets: np.ndarray) -> None:
        """Links column i to column `targets[i]`, for as many as there are."""
        if np.maximum.reduce(targets.astype(np.uint64), initial=0) >= self._limit:  # A negative number becomes huge.
            raise IndexError("A link names a node that is not in its graph.")
        self._targets[: len(targets)], self._count[0, 0] = targets, len(targets)

    def reversed(self) -> "Links":
        """The same links the other way round, which `set` on this object changes too."""
        other = copy.copy(self)
        other.sizes, other.source, other.target = self.sizes[::-1], self.target, self.source
        return other


def move(links: Links, source: Tensor, out: Tensor, *, add: bool = False, gate: Tensor | None = None) -> list[Step]:
    """Steps that sum `source`'s columns along `links` into `out`, or with `add` onto it, except where `gate` ≤ 0."""
    passed = torch.ones(out.shape[1]).expand(out.shape) if gate is None else gate
    _require_vectors((len(out), links.sizes[0]), source)
    _require_vectors((len(out), links.sizes[1]), out, passed)
    numbers = (own.view(torch.float32) for own in (links.count, links.source, links.target))
    step = _bound(compiled().move, (len(out),), *numbers, source, passed, out)
    return [step] if add else [partial(out.numpy().fill, 0), step]


def quantile_huber(quantiles: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each of the (batch, critics, quantiles) against all the (batch, targets), and its slope."""
    (batch, critics, count), (_, n_targets) = quantiles.shape, targets.shape
    given, losses, slopes = matrices(3, critics * count, batch)
    goals, levels = (
        matrices(1, n_targets, batch)[0],
        (np.arange(critics * count, dtype=np.float32) % count + 0.5) / count,
    )
    given.numpy()[:, :batch], goals.numpy()[:, :batch] = quantiles.reshape(batch, -1).T, targets.T
    operands = given, torch.from_numpy(levels[:, None]), goals, losses, slopes
    _bound(compiled().quantile_huber, (len(given), n_targets, given.shape[1]), *operands)()
    return losses.numpy()[:, :batch], slopes.numpy()[:, :batch].T.reshape(quantiles.shape)


def adam(records: list[Any]) -> Callable[..., None]:
    """A function that takes one step of Adam, given the learning rate, the betas and ε.

    Each record holds a parameter, its two moments, its gradient and its count of steps. All counts must be equal.
    """
    settings, count = np.zeros(5, np.float32), records[0][-1].numpy()
    step = _elementwise(compiled().adam, settings, records, 4)

    def take_step(rate: float, betas: tuple[float, float], eps: float) -> None:
        # Both corrections of the moments' bias are folded into the step size and ε.
        (first, second), number = betas, count.item() + 1
        correction = math.sqrt(1 - second**number)
        settings[:] = 1 - first, second, 1 - second, rate * correction / (1 - first**number), eps * correction
        step()

    return take_step


def lerp(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[float], None]:
    """A function that moves each target toward its source, by the share that it is given."""
    settings = np.zeros(1, np.float32)
    step = _elementwise(compiled().lerp, settings, list(zip(targets, sources, strict=True)), 2)

    def take_step(share: float) -> None:
        settings[0] = share
        step()

    return take_step


def _elementwise(kernel: Callable[[Any], None], settings: np.ndarray, records: list[Any], alike: int) -> Step:
    """Binds a kernel that goes through records of tensors. The first `alike` of a record are equally large."""
    numbers = [len(records), settings.ctypes.data]
    for record in records:
        sizes = list(map(Tensor.numel, record))
        if sizes != sizes[:1] * alike + [1] * (len(record) - alike) or not all(map(is_dense, record)):
            raise ValueError("This kernel needs contiguous float32 tensors of matching sizes.")
        numbers += [sizes[0], *map(Tensor.data_ptr, record)]
    return _call(kernel, numbers, settings, [tensor.data for record in records for tensor in record])


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is an unbroken run of float32 values in the CPU's memory."""
    on_cpu = tensor.device.type == "cpu"
    return on_cpu and tensor.dtype is torch.float32 and not tensor.is_sparse and tensor.is_contiguous()


def _suits_threads(weights: int) -> bool:
    return torch.get_num_threads() > 1 and weights >= THREADED_WEIGHTS


def _torch_product(
    left: Tensor, right: Tensor, bias: Tensor, addend: Tensor | None, relu: bool, gate: Tensor | None, out: Tensor
) -> None:
    result = torch.addmm(bias if addend is None else addend + bias, left, right)
    result = result.relu_() if relu else result
    out.copy_(result if gate is None else torch.ops.aten.threshold_backward(result, gate, 0))


def _require_vectors(shape: tuple[int, int], *operands: Tensor) -> None:
    """The kernels check no bounds, so whatever would make them read or write elsewhere is refused here."""
    if shape[1] % COLUMN_BLOCK or any(one.shape != shape or one.stride(1) != 1 for one in operands):
        raise ValueError(f"This product needs operands of shape {shape}. Make them with `matrices`.")


def _bound(kernel: Callable[[Any], None], sizes: tuple[int, ...], *operands: Tensor) -> Step:
    if any(operand.dtype != torch.float32 or not operand.is_cpu for operand in operands):
        raise ValueError("The kernels take only float32 tensors on the CPU.")
    numbers = [*sizes, *(number for operand in operands for number in (operand.data_ptr(), *operand.stride()))]
    return _call(kernel, numbers, operands)


def _call(kernel: Callable[[Any], None], numbers: list[Any], *memory: Any) -> Step:
    arguments: Any = (ctypes.c_int64 * len(numbers))(*numbers)
    arguments.memory = memory  # It must last as long as the step.
    return partial(kernel, arguments)
