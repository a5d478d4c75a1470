"""Replayed losses beside autograd: the bundled ones, a user's own, and whatever a replay must leave to torch."""

import copy
import random
import subprocess
import sys

import pytest
import stable_baselines3 as sb3
import torch
from fixed_batches import BATCH, build, trained
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from graphher_cli import algorithms


@pytest.mark.parametrize(
    ("name", "options", "policy"),
    [
        ("DDPG", {"action_penalty": 3.0, "saturation_penalty": 0.5, "bound_targets": True, "gamma": 0.1}, {}),
        ("TD3", {"discounts": True}, {"layer_norm": True, "n_critics": 4}),
        ("TD3", {}, {"net_arch": []}),
        ("TD3", {}, {"value_range": (-20, 25)}),
        ("SAC", {}, {"net_arch": [1, 5], "activation_fn": nn.Tanh}),
        ("SAC", {"ent_coef": 0.3, "discounts": True}, {"layer_norm": True, "n_critics": 3}),
        ("TQC", {}, {}),
        ("DQN", {"double_q": True, "bound_targets": True}, {}),
    ],
)
def test_a_replay_gives_autograds_gradients_and_metrics(name, options, policy, gradients_and_metrics):
    model = build(getattr(algorithms, name), policy=policy, **options)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        if name in ("SAC", "TQC"):
            model.actor.log_std.bias.copy_(torch.tensor([-1.0, -2.0]))
    found, expected = (gradients_and_metrics(model, BATCH, replayed=replayed) for replayed in (True, False))
    assert len(expected[0]) >= 2 and all(any(grad.any() for grad in grads) for grads in expected[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def with_term(term, algorithm=algorithms.TD3, **attributes):
    """A model whose actor's loss has `term(self, batch, actions)` added."""

    class Own(algorithm):
        def actor_loss(self, batch, actions, *others):
            loss, metrics = super().actor_loss(batch, actions, *others)
            added = term(self, batch, actions)
            loss += added
            return loss, metrics | {"added": added}

    model = build(Own, learning_rate=1e-3)
    vars(model).update(copy.deepcopy(attributes), policy_delay=1)
    return model


def clamped_log_std(self, batch, actions):
    return self.actor.action_log_prob(30 * batch.inputs)[0].mean()


def in_place(self, batch, actions):
    noisy = actions.clone()
    noisy.add_(batch.actions.clone().normal_(0, 0.3)).mul_(2)
    return noisy.square().mean()


PURE = {
    "cloning": lambda self, batch, a: self.weight * functional.mse_loss(a, batch.actions),
    "arithmetic": lambda self, batch, a: (a.abs() ** 1.5 / (2 - a) + (-a).exp() * (a + 2).log().sum(0)).mean(),
    "no rule": lambda self, batch, a: torch.logsumexp(a @ a.T, 1).mean() + a.max(1).values.sum() + a[:, [0, 0]].std(),
    "other arguments": lambda self, batch, a: (
        functional.mse_loss(a, batch.actions, reduction="sum").sub(a, alpha=2).sum()
    ),
    "a mask": lambda self, batch, a: a[batch.rewards[:, 0] > 0].square().mean(),
    "a size": lambda self, batch, a: a[: len(a) // 2].sum() / a.shape[1],
    "more passes": lambda self, batch, a: (
        (self.actor(batch.next_inputs) - a).square().mean() + self.critic(batch.next_inputs, a)[1].mean()
    ),
    "weight decay": lambda self, batch, a: sum(parameter.square().sum() for parameter in self.actor.parameters()),
    "noise": lambda self, batch, a: (a * torch.rand_like(a) + functional.dropout(a)).mean(),
    "in place": in_place,
    "an infinite slope": lambda self, batch, a: (
        a.clamp(min=0).sqrt().mean() + torch.minimum(a, torch.zeros_like(a)).neg().sqrt().mean()
    ),
    "ties": lambda self, batch, a: torch.minimum(a, a.detach()).sum() + (a - a.detach()).clamp(0, 1).sum(),
}


@pytest.mark.parametrize(
    ("term", "algorithm"),
    [*((term, algorithms.TD3) for term in PURE), ("cloning", algorithms.TQC), ("more passes", algorithms.SAC)],
)
def test_a_users_term_is_replayed_with_no_calculus(term, algorithm, gradients_and_metrics):
    model = with_term(PURE[term], algorithm, weight=5.0)
    found, expected = (gradients_and_metrics(model, BATCH, 3, replayed) for replayed in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(found[0][-1][0], gradients_and_metrics(build(algorithm), BATCH, 2)[0][-1][0])


def test_no_gradient_passes_a_clamped_log_std(gradients_and_metrics):
    model = with_term(clamped_log_std, algorithms.SAC)
    assert 0 < (model.actor.get_action_dist_params(30 * model.replay_buffer.columns[0])[1] == 2).float().mean() < 1
    found, expected = (gradients_and_metrics(model, BATCH, replayed=replayed) for replayed in (True, False))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def counting(self, batch, a):
    self.weight += 1
    return self.weight * a.mean()


def appending(self, batch, a):
    self.history.append(1)
    return len(self.history) * a.mean()


def swallowing(self, batch, a):
    try:
        return batch.rewards.mean().item() * a.mean()
    except Exception:
        return a.sum()


def through_a_view(self, batch, a):
    doubled = 2 * a
    doubled[:, 0].mul_(3)
    return doubled.mean()


def penalising(self, batch, a):
    (slope,) = torch.autograd.grad(self.critic.q1_forward(batch.inputs, a).tanh().sum(), a, create_graph=True)
    return slope.square().sum()


GLOBAL_WEIGHT = 1.0
CHANGING = {
    "an attribute": counting,
    "a list": appending,
    "a tensor": lambda self, batch, a: (self.mean.lerp_(batch.rewards.mean(), 0.5) * a).mean(),
    "item": lambda self, batch, a: batch.rewards.mean().item() * a.mean(),
    "a caught error": swallowing,
    "a branch": lambda self, batch, a: 9 * a.mean() if batch.rewards.mean() > 0 else -9 * a.mean(),
    "a masked size": lambda self, batch, a: len(a[batch.rewards[:, 0] > 0]) * a.mean(),
    "Python's random": lambda self, batch, a: 9 * random.random() * a.mean(),
    "the update's number": lambda self, batch, a: self._n_updates * a.mean(),
    "a schedule": lambda self, batch, a: self.schedule(self._current_progress_remaining) * a.mean(),
    "a global": lambda self, batch, a: GLOBAL_WEIGHT * a.mean(),
    "a view": through_a_view,
    "a custom derivative": lambda self, batch, a: 9 * Reversed.apply(a).mean(),
    "a gradient penalty": penalising,
}


@pytest.mark.parametrize("term", CHANGING)
def test_nothing_that_a_loss_keeps_or_reads_is_frozen(term, monkeypatch):
    def run(fast_losses):
        schedule = sb3.common.utils.LinearSchedule(9, -9, 1)
        model = with_term(CHANGING[term], weight=0, history=[], mean=torch.zeros(()), schedule=schedule)
        model.fast_losses, logged = fast_losses, []
        random.seed(0)
        for series in range(3):
            monkeypatch.setitem(globals(), "GLOBAL_WEIGHT", 9.0 * series)
            model._current_progress_remaining = 1 - series / 2
            trained(model, 2)
            logged.append(model.logger.name_to_value["train/added"])
        return model.policy.state_dict(), logged, model.weight, model.history, model.mean

    torch.testing.assert_close(run(True), run(None), atol=1e-5, rtol=1e-3)


class Options:
    weight = 1.0


def weigh(model, weight):
    model.weight, model.weights = weight, torch.full((2,), weight)
    if weight > 1:
        model.options.weight = weight


# Each term is with the number of traces that it needs, for the weights 1 to 5.
SCHEDULED = {
    "a factor": (lambda self, batch, a: self.weight * a.mean() + a.sum() / int(self.weight), 1),
    "named arguments": (lambda self, batch, a: a.clamp(max=self.weight / 30).add(a, alpha=self.weight).sum(), 1),
    "no rule": (lambda self, batch, a: torch.where(a > self.weight / 30, a, functional.dropout(a, 0.1)).sum(), 1),
    "a new tensor": (lambda self, batch, a: (self.weights * a).mean(), 1),
    "a default on a class": (lambda self, batch, a: self.options.weight * a.mean(), 1),
    "item": (lambda self, batch, a: self.weight * batch.rewards.mean().item() * a.mean(), 1),
    "a branch": (lambda self, batch, a: self.weight * (a.mean() if self.weight % 2 else a.square().sum()), 2),
    "a shape": (lambda self, batch, a: a[: 2 + int(self.weight > 2)].mean(), 2),
}


@pytest.mark.parametrize("case", SCHEDULED)
def test_a_weight_that_changes_at_every_update_needs_no_new_trace_and_gives_what_one_would(case):
    def run(fast_losses, afresh=False):
        model, logged = with_term(SCHEDULED[case][0], options=Options(), fast_losses=fast_losses), []
        for weight in range(1, 6):
            weigh(model, float(weight))
            model._replayer = None if afresh else model._replayer  # as after resuming
            trained(model, 1)
            logged.append(model.logger.name_to_value["train/added"])
        return (model.policy.state_dict(), logged), model._replayer

    found, replayer = run(True)
    assert len(replayer._traces) == SCHEDULED[case][1] and bool(replayer.refusal) == (case == "item")
    torch.testing.assert_close(found, run(True, afresh=True)[0], atol=0, rtol=0)
    torch.testing.assert_close(found, run(None)[0], atol=1e-5, rtol=1e-3)


def clip_in_step(optimizer, *_):
    nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 1e-3)


def limit_weights(layer, _):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)


def zero_some(parameter):
    parameter.grad[0] = 0


def move(model):
    for parameter in model.policy.parameters():
        parameter.data = parameter.data.clone()


CHANGES = {
    "forward hook": lambda model: model.critic.qf0[2].register_forward_hook(lambda _, x, y: y / 2),
    "forward pre-hook": lambda model: model.critic_target.qf0[2].register_forward_pre_hook(limit_weights),
    "backward hook": lambda model: model.critic.qf0[2].register_full_backward_hook(lambda _, g, h: (-g[0],)),
    "tensor hook": lambda model: model.critic.qf0[0].weight.register_hook(lambda grad: grad.clamp(min=0)),
    "accumulation hook": lambda model: model.critic.qf0[0].weight.register_post_accumulate_grad_hook(zero_some),
    "optimiser hook": lambda model: model.critic.optimizer.register_step_pre_hook(clip_in_step),
    "spectral norm": lambda model: [
        nn.utils.parametrizations.spectral_norm(critic.qf0[2]) for critic in (model.critic, model.critic_target)
    ],
    "older spectral norm": lambda model: [
        nn.utils.spectral_norm(critic.qf0[2]) for critic in (model.critic, model.critic_target)
    ],
    "patched layer": lambda model: setattr(model.critic.qf0[1], "forward", torch.sin),
    "frozen layer": lambda model: model.critic.qf0[0].requires_grad_(False),
    "weight decay": lambda model: model.critic.optimizer.param_groups[0].update(weight_decay=9.0),
    "cleared optimiser": lambda model: model.critic.optimizer.state.clear(),
    "reloaded": lambda model: model.set_parameters(copy.deepcopy(model.get_parameters())),
    "moved": move,
}


@pytest.mark.parametrize(
    ("name", "change"), [*(("TD3", change) for change in CHANGES), ("SAC", "optimiser hook"), ("SAC", "spectral norm")]
)
def test_whatever_is_done_to_a_model_between_updates_acts_as_in_sb3(name, change):
    def run(algorithm):
        model = build(algorithm, learning_rate=1e-3)
        model.policy.load_state_dict(initial)
        trained(model, 2)
        model.policy.set_training_mode(False)  # SB3 leaves that to its next rollout.
        CHANGES[change](model)
        return dict(trained(model, 4))

    initial = build(getattr(sb3, name)).policy.state_dict()
    torch.testing.assert_close(run(getattr(algorithms, name)), run(getattr(sb3, name)), atol=2e-5, rtol=1e-3)


def test_a_mode_that_counts_arithmetic_sees_the_networks():
    model = build(algorithms.TD3)
    trained(model, 1)
    with FlopCounterMode(display=False) as counter:
        trained(model, 1)
    assert counter.get_total_flops() > 6 * BATCH * 12 * 8


FORBIDDING_EXECUTION = """
import ctypes, gymnasium, sys
from graphher_cli.algorithms import TD3
env = gymnasium.make("Pendulum-v1", max_episode_steps=4)
model = TD3("MlpPolicy", env, learning_starts=5, batch_size=4, policy_kwargs={"net_arch": [4]})
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE, as with MemoryDenyWriteExecute
    sys.exit(77)
before = model.critic.qf0[0].weight.clone()
assert not model.learn(20).critic.qf0[0].weight.equal(before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can forbid compiled code in this way.")
def test_torch_takes_over_where_compiled_code_may_not_run():
    result = subprocess.run([sys.executable, "-c", FORBIDDING_EXECUTION], check=False)
    if result.returncode == 77:
        pytest.skip("This kernel is older than Linux 6.3.")
    assert result.returncode == 0
