import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


@pytest.fixture
def gradients_and_metrics():
    """What some updates give each optimiser, and what they log. No weight moves, and `replayed` must be true to it."""

    def observe(model, size, updates=2, replayed=True):
        gradients = []

        def keep(optimizer, *_):
            gradients.append([parameter.grad.clone() for parameter in optimizer.param_groups[0]["params"]])

        model.fast_losses, model.tau, model.lr_schedule = replayed or None, 0.0, lambda _: 0.0
        model._n_updates, model.replay_buffer.at = 0, 0
        if "_minibatches" not in vars(model):  # Later calls get the same minibatches.
            model._minibatches = functools.cache(model._minibatches)
        torch.manual_seed(0)
        with register_optimizer_step_pre_hook(keep):
            model.train(updates, size)
        assert not replayed or (model._replayer.usable and model._replayer.refusal == ""), model._replayer.refusal
        return gradients, dict(model.logger.name_to_value)

    return observe
