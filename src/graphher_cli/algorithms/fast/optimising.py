"""Optimiser steps and target updates, with little Python between the kernels."""

import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphher_cli.algorithms.fast.kernels import can_execute
from graphher_cli.algorithms.fast.program import ReplayedLoss
from graphher_cli.algorithms.fast.steps import adam, is_dense, lerp
from graphher_cli.algorithms.fast.vetting import step_is_observed, torch_is_observed
from graphher_cli.policies.base import Adam

ADAM_VARIANTS = ("amsgrad", "weight_decay", "maximize", "capturable", "differentiable")


class FusedOptimizer:
    """Steps a torch optimiser. Plain Adam on the CPU runs as one kernel, on the optimiser's own state.

    :param max_grad_norm: gradients are scaled down to this norm if theirs is larger.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None = None) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.checked = False  # whether the optimiser is known to be as it was at the last step
        self._state: Any = None
        self._bound: list[Any] = []  # the gradients that the kernel reads

    def minimise(self, loss: Tensor | ReplayedLoss) -> None:
        """Takes one step down the gradient of `loss` in the optimiser's parameters."""
        if not self.checked and self._state != self._current_state():
            self._examine()
        self.checked = isinstance(loss, ReplayedLoss)  # A replay runs none of a user's code.
        if not self._parameters:
            return
        gradients = loss.gradients(self._ids) if isinstance(loss, ReplayedLoss) else self._by_autograd(loss)
        if not (self._bound and all(map(is_, gradients, self._bound))) and not self._bind(gradients):
            self._step_in_torch(gradients)
            return
        if (
            self.max_grad_norm is not None
            and (norm := math.hypot(*map(np.linalg.norm, self._bound))) > self.max_grad_norm
        ):
            for gradient in self._bound:
                gradient *= self.max_grad_norm / (norm + 1e-6)
        group = self.optimizer.param_groups[0]
        self._kernel(float(group["lr"]), group["betas"], group["eps"])

    def _by_autograd(self, loss: Tensor) -> Sequence[Tensor | None]:
        if not torch_is_observed(self._parameters):
            return torch.autograd.grad(loss, self._parameters, allow_unused=True)
        self.optimizer.zero_grad()
        loss.backward(inputs=self._parameters)
        return [parameter.grad for parameter in self._parameters]

    def _bind(self, gradients: Sequence[Any]) -> bool:
        """Makes the kernel read these gradients, if it can. A replay's lie in the same arrays each time."""
        if not self._is_plain_adam or any(own is None or getattr(own, "is_sparse", False) for own in gradients):
            return False
        if self._bound and isinstance(gradients[0], Tensor):
            for place, gradient in zip(self._bound, gradients, strict=True):
                place[...] = gradient.numpy()
            return True
        self._bound = [own.numpy().copy() if isinstance(own, Tensor) else own for own in gradients]
        records = []
        for parameter, gradient in zip(self._parameters, self._bound, strict=True):
            # Adam makes its state in its first `step`, which is never called.
            state = self.optimizer.state[parameter] = self.optimizer.state[parameter] or {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            records.append(
                [parameter, state["exp_avg"], state["exp_avg_sq"], torch.from_numpy(gradient), state["step"]]
            )
        self._kernel, self._state = adam(records), self._current_state()
        return True

    def _step_in_torch(self, gradients: Sequence[Any]) -> None:
        self.optimizer.zero_grad()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:
                own = torch.as_tensor(gradient)
                # Torch's fused kernels take for granted that a gradient is laid out like its parameter.
                parameter.grad = own if own.is_sparse else torch.empty_like(parameter).copy_(own)
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.max_grad_norm)
        self.optimizer.step()
        self._is_plain_adam, self._bound = False, []  # The parameters' counts of steps may now differ.

    def _current_state(self) -> list[Any]:
        """It changes when a parameter is moved or frozen, or when the optimiser's state or options are replaced."""
        groups, states = self.optimizer.param_groups, self.optimizer.state.values()
        tensors = [p for group in groups for p in group["params"] if p.requires_grad]
        tensors += [value for state in states for value in state.values() if isinstance(value, Tensor)]
        return [step_is_observed(self.optimizer), *map(groups[-1].get, ADAM_VARIANTS), *map(Tensor.data_ptr, tensors)]

    def _examine(self) -> None:
        optimizer, (group, *others) = self.optimizer, self.optimizer.param_groups
        self._parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._ids, self._state, self._bound = tuple(map(id, self._parameters)), self._current_state(), []
        self._is_plain_adam = (
            type(optimizer) in (Adam, torch.optim.Adam)
            and not (others or any(map(group.get, ADAM_VARIANTS)) or step_is_observed(optimizer))
            and all(map(is_dense, self._parameters))
            # The counts differ if a layer was frozen for a while.
            and len({float(optimizer.state.get(p, {}).get("step", 0)) for p in self._parameters}) == 1
            and can_execute()
        )


def restart_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Zeroes the moments and step counts in place, since a `FusedOptimizer` may hold them."""
    for state in optimizer.state.values():
        for value in state.values():
            if isinstance(value, Tensor):
                value.zero_()


class PolyakUpdater:
    """Moves target networks toward their sources. Each pair is (source, target)."""

    def __init__(self, *pairs: tuple[nn.Module, nn.Module]) -> None:
        self._sources: list[Tensor] = [parameter for source, _ in pairs for parameter in source.parameters()]
        self._targets: list[Tensor] = [parameter for _, target in pairs for parameter in target.parameters()]
        self._addresses: list[int] = []
        self._statistics = [
            (target.get_buffer(name), buffer)
            for source, target in pairs
            for name, buffer in source.named_buffers()
            if "running_" in name
        ]

    def step(self, rate: float) -> None:
        """target += rate × (source - target). Batch normalisation's statistics are copied whole, as in SB3."""
        if self._addresses != (addresses := list(map(Tensor.data_ptr, self._sources + self._targets))):
            plain = all(map(is_dense, self._sources + self._targets)) and can_execute()
            self._addresses, self._kernel = addresses, lerp(self._targets, self._sources) if plain else None
        if self._kernel is None:
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._sources, rate)
        else:
            self._kernel(rate)
        for target, source in self._statistics:
            target.copy_(source)
