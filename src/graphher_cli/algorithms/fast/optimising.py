"""Optimiser steps and target updates, with little Python between the kernels."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from graphher_cli.algorithms.fast.packing import PackedGradients, pack, vector_of
from graphher_cli.algorithms.fast.steps import adam
from graphher_cli.policies.base import Adam


class FusedOptimizer:
    """Steps a torch optimiser. For fused Adam, it calls the kernel directly on the optimiser's own state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.group, *other_groups = optimizer.param_groups
        variant = other_groups or self.group.get("amsgrad") or self.group.get("decoupled_weight_decay")
        self.fused = type(optimizer) in (Adam, torch.optim.Adam) and self.group["fused"] and not variant
        if self.fused:
            for parameter in self.parameters:  # Adam makes its state in its first step, which is never called.
                optimizer.state[parameter] = optimizer.state[parameter] or {
                    "step": torch.zeros((), device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
            self._steps, self._means, self._squares = (
                [optimizer.state[parameter][name] for parameter in self.parameters]
                for name in ("step", "exp_avg", "exp_avg_sq")
            )
        self._packed: PackedGradients | None = None  # The gradients that `_packed_step` was made for.

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The gradients of `loss` in this optimiser's parameters, by autograd."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [gradient.contiguous() for gradient in found]  # The fused kernel ignores strides.

    def step(self, grads: list[Tensor]) -> None:
        """Takes one step, given a gradient for each of `parameters`."""
        if not self.fused:
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.grad = grad
            self.optimizer.step()
            return
        if isinstance(grads, PackedGradients) and grads is not self._packed:
            self._packed, self._packed_step = grads, self._compiled_step(grads)
        group = self.group
        if grads is self._packed and self._packed_step is not None:
            self._counts += 1
            self._packed_step(self._counts.item(0), group["lr"], group["betas"], group["eps"])
            return
        torch._foreach_add_(self._steps, 1)
        torch._fused_adam_(
            [parameter.detach() for parameter in self.parameters], grads, self._means, self._squares, [], self._steps,
            lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
            weight_decay=group["weight_decay"], amsgrad=False, maximize=group["maximize"],
        )  # fmt: skip

    def _compiled_step(self, grads: PackedGradients) -> Callable[..., None] | None:
        """Plain Adam on packed weights, whose state it packs too. None if the step would be another one."""
        weights, self._counts = vector_of(self.parameters), pack(self._steps).numpy()
        # The counts differ if a layer was frozen for a while.
        if weights is None or np.ptp(self._counts) or self.group["weight_decay"] or self.group["maximize"]:
            return None
        return adam(weights, grads.vector, pack(self._means), pack(self._squares))


def restart_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Zeroes the moments and step counts in place, since a `FusedOptimizer` may hold them."""
    for state in optimizer.state.values():
        for value in state.values():
            if isinstance(value, Tensor):
                value.zero_()


class PolyakUpdater:
    """Moves target networks toward their sources. Each pair is (source, target)."""

    def __init__(self, *pairs: tuple[nn.Module, nn.Module]) -> None:
        self._sources: list[Tensor] = []
        self._targets: list[Tensor] = []
        for pair in pairs:
            sources, targets = ([parameter.detach() for parameter in network.parameters()] for network in pair)
            if (source := vector_of(sources)) is not None and (target := vector_of(targets)) is not None:
                sources, targets = [source], [target]
            self._sources += sources
            self._targets += targets
        self._statistics = [
            (target.get_buffer(name), buffer)
            for source, target in pairs
            for name, buffer in source.named_buffers()
            if "running_" in name
        ]

    def step(self, rate: float) -> None:
        """target += rate × (source - target). Batch normalisation's statistics are copied whole, as in SB3."""
        torch._foreach_lerp_(self._targets, self._sources, rate)
        for target, source in self._statistics:
            target.copy_(source)
