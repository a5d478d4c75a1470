"""How an off-policy algorithm learns from a series of minibatches."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from graphher_cli.algorithms.common import AT_BOUND
from graphher_cli.algorithms.fast.optimising import FusedOptimizer
from graphher_cli.algorithms.fast.replay import Replayer
from graphher_cli.algorithms.minibatch import Loss, Minibatch, Update
from graphher_cli.algorithms.sampling import Minibatches
from graphher_cli.spaces.graphs import NodeRows

LOGGED_UPDATES = 2  # the last of each series; two, so that one of them trains an actor that is delayed by one


def with_share_at_bound(loss: Loss, actions: Tensor) -> Loss:
    """Adds the share of action values that are at a bound to an actor's metrics."""
    return loss[0], loss[1] | {"actions_at_bound_share": lambda: (actions.abs() > AT_BOUND).float().mean()}


class Updates(Minibatches):
    """The part of `TunedOffPolicy` that makes gradient steps. A subclass writes `prepare_update`."""

    fast_losses: bool | None = True  # whether the losses may be traced once and then replayed
    _replayer: Replayer | None = None  # It keeps its traces and its memory from one series of updates to the next.
    actor_learning_rate: float | None = None

    def _setup_updates(self) -> None:
        self.actions_per_node = isinstance(self.action_space, NodeRows)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_replayer"]

    @abstractmethod
    def prepare_update(self) -> Update:
        """Sets the learning rates, and returns the function that learns from one minibatch.

        It is called before each series of updates. That function is called with autograd off.
        """

    def minimise(self, optimizer: FusedOptimizer, loss_and_metrics: Loss, log: bool) -> None:
        """Takes one step down a loss, and if `log` is true records its metrics as train/NAME.

        A metric may be a function that computes it.
        """
        loss, metrics = loss_and_metrics
        optimizer.minimise(loss)
        if log:
            with torch.no_grad():
                for name, value in metrics.items():
                    self.logger.record(f"train/{name}", float(value() if callable(value) else value))

    def _losses(self, batch: Minibatch) -> Iterator[Loss]:
        """Yields an update's losses in turn, each after the step down the one before it."""
        raise NotImplementedError

    def _choose_losses(self) -> Callable[[Minibatch], Iterator[Loss]]:
        """`_losses`, or a function that replays its trace wherever that gives the same."""
        if not self.fast_losses or type(self).minimise is not Updates.minimise:  # An override expects tensors.
            return self._losses
        if self._replayer is None or not self._replayer.is_current(self):
            self._replayer = Replayer(self)
        return self._replayer.losses if self._replayer.usable else self._losses

    def _reused(self, kind: Callable[..., Any], *arguments: Any) -> Any:
        """`kind(*arguments)`. The last series' `FusedOptimizer` or `PolyakUpdater` serves again, if it can."""
        kept = self._replayer.kept if self._replayer and self.fast_losses else {}
        if (kind, arguments) not in kept:
            kept[kind, arguments] = kind(*arguments)
        if kind is FusedOptimizer:
            kept[kind, arguments].checked = False
        return kept[kind, arguments]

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
        self.policy.set_training_mode(True)
        try:
            with torch.no_grad(), np.errstate(all="ignore"):  # As in torch, an overflow shows in the weights.
                for _ in itertools.islice(updates, count):
                    pass
        finally:
            torch.set_flush_denormal(False)
            self.policy.set_training_mode(False)
