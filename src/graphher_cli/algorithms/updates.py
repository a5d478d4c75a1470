"""How an off-policy algorithm learns from a series of minibatches."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from graphher_cli.algorithms.fast.losses import NeedsAutograd
from graphher_cli.algorithms.fast.optimising import FusedOptimizer
from graphher_cli.algorithms.minibatch import Minibatch, Update
from graphher_cli.algorithms.sampling import Minibatches

LOGGED_UPDATES = 2  # the last of each series; two, so that one of them trains an actor that is delayed by one


class Updates(Minibatches):
    """The part of `TunedOffPolicy` that makes gradient steps. A subclass writes `prepare_update`."""

    fast_losses: Any = None  # the class in `fast.losses` that may stand in for this class's losses
    _kept_losses: Any = None  # an instance of it, which holds its memory from one series of updates to the next
    actor_learning_rate: float | None = None

    def _setup_updates(self) -> None:
        # Switching between training and evaluation mode visits every layer, so it is skipped if no layer cares.
        self._has_modes = any(
            isinstance(layer, torch.nn.Dropout) or hasattr(layer, "running_mean") or getattr(layer, "dropout", 0)
            for layer in self.policy.modules()
        )
        self._choose_losses()  # The fast path moves the weights in memory, before anything else can point at them.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_kept_losses"]

    @abstractmethod
    def prepare_update(self) -> Update:
        """Sets the learning rates, and returns the function that learns from one minibatch.

        It is called before each series of updates. That function is called with autograd off.
        """

    def minimise(self, optimizer: FusedOptimizer, loss_and_metrics: tuple[Any, dict[str, Any]], log: bool) -> None:
        """Takes one step down a loss, and if `log` is true records its metrics as train/NAME.

        The loss may also be a list of its gradients, and a metric may be a function that computes it.
        """
        loss, metrics = loss_and_metrics
        optimizer.step(optimizer.gradients(loss) if isinstance(loss, Tensor) else loss)
        if log:
            with torch.no_grad():
                for name, value in metrics.items():
                    self.logger.record(f"train/{name}", float(value() if callable(value) else value))

    def _choose_losses(self) -> Any:
        """The hand-derived `fast_losses` if they equal this model's own, and otherwise the model itself."""
        owner = next(cls for cls in type(self).__mro__ if "fast_losses" in vars(cls))
        fast = self.fast_losses
        if fast and all(getattr(self, name) == getattr(owner, name).__get__(self) for name in fast.replaces):
            with contextlib.suppress(NeedsAutograd):
                kept = self._kept_losses
                if type(kept) is not fast or kept.model is not self or not kept.is_current():
                    self._kept_losses = fast(self)
                return self._kept_losses
        return self

    def _set_learning_rates(self, actor: torch.optim.Optimizer, *others: torch.optim.Optimizer) -> None:
        self._update_learning_rate([actor, *others])
        if self.actor_learning_rate is not None:  # It follows the schedule in proportion.
            decay = self.lr_schedule(self._current_progress_remaining) / self.lr_schedule(1)
            update_learning_rate(actor, self.actor_learning_rate * decay)

    def _encoded(self, batch: Minibatch) -> Minibatch:
        """Applies a CNN's shared encoder, once for all losses. Only the critics' optimiser holds its weights."""
        if not self.policy.reads_images:
            return batch
        with torch.enable_grad():
            inputs = self.policy.encode(batch.inputs)
        return batch._replace(inputs=inputs, next_inputs=self.policy.encode(batch.next_inputs))

    def _updates(self, count: int, size: int) -> Iterator[None]:
        """Does one of `count` updates each time that it is advanced."""
        update = self.prepare_update()
        per_gather = max(self._gather_rows() // size, 1)
        for done in range(0, count, per_gather):
            for number, minibatch in enumerate(self._minibatches(min(per_gather, count - done), size), done):
                self._n_updates += 1
                is_logged = count - number <= LOGGED_UPDATES
                update(self._encoded(minibatch), is_logged)
                yield
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _advance(self, updates: Iterator[None], count: int | None = None) -> None:
        """Makes the next `count` updates, or all that are left."""
        # Adam's moments decay into denormal numbers, on which a CPU is very slow, so updates flush those to zero.
        # The setting is put back afterwards, because it would also change the results of an env's physics.
        torch.set_flush_denormal(True)
        if self._has_modes:
            self.policy.set_training_mode(True)
        try:
            with torch.no_grad(), np.errstate(all="ignore"):  # As in torch, an overflow shows in the weights.
                for _ in itertools.islice(updates, count):
                    pass
        finally:
            torch.set_flush_denormal(False)
            if self._has_modes:
                self.policy.set_training_mode(False)
