"""Our updates beside SB3's own, the fast path beside the plain losses, and losses that a user changes."""

import copy
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli.algorithms.fast.actors import GaussianActorPass
from graphher_cli.algorithms.fast.layers import Workspace
from graphher_cli.algorithms.fast.mlps import MlpInputs
from graphher_cli.algorithms.fast.optimising import FusedOptimizer
from graphher_cli.algorithms.gradients import CriticPass
from graphher_cli.algorithms.sampling import widened_bounds
from graphher_cli.buffers import HindsightReplayBuffer

BATCH, UPDATES = 16, 6


class Batches:
    """Hands out the same transitions in the same order, however many are asked for at once."""

    def __init__(self, env, discounts=False):
        generator, rows, self.at = torch.Generator().manual_seed(0), BATCH * UPDATES, 0
        width = env.observation_space.shape[0]

        def uniform(columns):
            return torch.rand(rows, columns, generator=generator) * 2 - 1

        actions = (uniform(1) > 0).long() if isinstance(env.action_space, spaces.Discrete) else uniform(2)
        dones, rewards = (uniform(1) > 0.6).float(), 30 * uniform(1)
        self.columns = (
            uniform(width),
            actions,
            uniform(width),
            dones,
            rewards,
            uniform(1).abs() if discounts else None,
        )

    def sample(self, count, env=None):
        self.at += count
        return ReplayBufferSamples(*(c if c is None else c[self.at - count : self.at].clone() for c in self.columns))


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.norm = nn.BatchNorm1d(space.shape[0])

    def forward(self, observations):
        return self.norm(observations)


def build(algorithm, discounts=False, policy=None, **options):
    discrete = issubclass(algorithm, sb3.DQN)
    env = gym.make("CartPole-v1") if discrete else gym.wrappers.FlattenObservation(make("Puck"))
    options = {
        "learning_rate": 1e-2,
        "buffer_size": 100,
        "policy_kwargs": {"net_arch": [12, 8], **(policy or {})},
    } | options
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", **options)
    model.set_logger(Logger(None, []))
    model.replay_buffer = Batches(env, discounts)
    return model


def trained(model, updates=UPDATES):
    torch.manual_seed(1)
    model.train(updates, BATCH)
    return model.policy.state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DDPG", {}),
        ("DDPG", {"discounts": True, "policy": {"activation_fn": nn.Tanh}}),
        ("TD3", {}),
        ("TD3", {"policy": {"activation_fn": nn.ELU, "n_critics": 3}}),
        ("TD3", {"policy": {"optimizer_class": torch.optim.RMSprop}}),
        ("TD3", {"policy": {"features_extractor_class": Normed}}),
        ("SAC", {}),
        ("SAC", {"discounts": True, "ent_coef": 0.3, "target_update_interval": 2, "policy": {"n_critics": 3}}),
        ("SAC", {"use_sde": True}),
        ("TQC", {}),
        ("TQC", {"use_sde": True, "discounts": True}),
        ("DQN", {}),
        ("DQN", {"discounts": True, "max_grad_norm": 0.05}),
    ],
)
def test_with_extras_off_the_tuned_update_learns_sb3s_parameters(name, options):
    stock = build(getattr(sb3_contrib if name == "TQC" else sb3, name), **options)
    ours = build(getattr(algorithms, name), **options)
    initial = copy.deepcopy(stock.policy.state_dict())
    ours.policy.load_state_dict(initial)
    expected, found = trained(stock), trained(ours)
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=1e-3)
    assert all(not torch.equal(initial[key], found[key]) for key in found if "weight" in key and "target" not in key)
    if getattr(stock, "log_ent_coef", None) is not None:
        assert ours.log_ent_coef.item() == pytest.approx(stock.log_ent_coef.item(), abs=1e-5)


def gradients_and_metrics(model):
    """What one update would give each optimiser, and what it logs. No weight moves."""
    gradients = []
    with mock.patch.object(FusedOptimizer, "step", lambda _, grads: gradients.append(grads)):
        trained(model, 1)
    return gradients, dict(model.logger.name_to_value)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DDPG", {"action_penalty": 3.0, "saturation_penalty": 0.5, "bound_targets": True, "gamma": 0.1}),
        ("TD3", {"policy_delay": 1, "discounts": True}),
        ("SAC", {}),
        ("SAC", {"ent_coef": 0.3, "discounts": True}),
        ("TQC", {}),
    ],
)
@pytest.mark.parametrize(
    "policy",
    [{}, {"layer_norm": True, "n_critics": 4}, {"net_arch": [1, 5], "activation_fn": nn.Tanh}, {"net_arch": []}],
)
def test_the_fast_path_gives_the_plain_losses_gradients_and_metrics(name, options, policy):
    algorithm = getattr(algorithms, name)
    fast = build(algorithm, policy=policy, **options)
    plain = build(type("Plain", (algorithm,), {"fast_losses": None}), policy=policy, **options)
    assert isinstance(fast._choose_losses(), algorithm.fast_losses) and plain._choose_losses() is plain
    assert any(isinstance(layer, nn.LayerNorm) for layer in fast.critic.modules()) == ("layer_norm" in policy)
    with torch.no_grad():
        for parameter in fast.policy.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        if name in ("SAC", "TQC"):
            fast.actor.log_std.bias.copy_(torch.tensor([-1.0, -2.0]))
    plain.policy.load_state_dict(fast.policy.state_dict())
    found, expected = gradients_and_metrics(fast), gradients_and_metrics(plain)
    assert len(expected[0]) >= 2 and all(any(grad.any() for grad in grads) for grads in expected[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_fast_path_passes_no_gradient_through_a_clamped_log_std():
    actor = build(algorithms.SAC).actor
    with torch.no_grad():
        actor.log_std.bias.copy_(torch.tensor([2.0, -1.0]))  # Some rows meet the clamp.
    inputs, weights = torch.randn(30, 6), torch.randn(30, 2)
    held = MlpInputs(inputs, 2, Workspace())
    held.observe(inputs)
    by_hand = GaussianActorPass(actor, held)
    torch.manual_seed(0)
    by_hand.forward()
    torch.manual_seed(0)
    actions, log_prob = actor.action_log_prob(inputs)
    expected = torch.autograd.grad((weights * actions).sum() + 0.01 * log_prob.sum(), list(actor.parameters()))
    torch.testing.assert_close(
        by_hand.parameter_gradients(weights.numpy().T, 0.01), list(expected), atol=2e-3, rtol=2e-3
    )


class Cloning:
    """Adds a behaviour-cloning term to any actor's loss."""

    def actor_loss(self, batch, actions, *others):
        loss, metrics = super().actor_loss(batch, actions, *others)
        cloning = nn.functional.mse_loss(actions, batch.actions)
        return loss + 5 * cloning, metrics | {"cloning_loss": cloning}


@pytest.mark.parametrize("name", ["DDPG", "SAC", "TQC"])
def test_a_subclass_adds_a_loss_term_with_no_calculus(name):
    algorithm = getattr(algorithms, name)
    model = build(type("Cloner", (Cloning, algorithm), {}))
    without, _ = gradients_and_metrics(build(algorithm))
    found, metrics = gradients_and_metrics(model)
    inputs, stored = (column[:BATCH] for column in model.replay_buffer.columns[:2])
    torch.manual_seed(1)
    cloning = nn.functional.mse_loss(model.actor(inputs), stored)
    added = torch.autograd.grad(5 * cloning, list(model.actor.parameters()))
    torch.testing.assert_close(found[-1], [a + b for a, b in zip(without[-1], added, strict=True)])
    assert metrics["train/cloning_loss"] == pytest.approx(cloning.item())


def test_the_fast_path_is_left_for_whatever_it_does_not_compute():
    def is_fast(model):
        return model._choose_losses() is not model

    assert is_fast(build(type("Renamed", (algorithms.TD3,), {})))
    for algorithm in (algorithms.DDPG, algorithms.SAC, algorithms.TQC):
        for method in algorithm.fast_losses.replaces:
            assert not is_fast(build(type("Changed", (algorithm,), {method: lambda *_: None}))), method
    patched, subclassed = build(algorithms.TD3), build(algorithms.TD3)
    patched.critic_loss = lambda batch: None
    subclassed.actor.__class__ = type("OwnActor", (type(subclassed.actor),), {})
    assert not is_fast(patched) and not is_fast(subclassed)


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_the_fast_path_follows_whatever_is_done_to_a_model_between_updates(name):
    def freeze(model):
        next(model.actor.parameters()).requires_grad_(False)

    def reload(model):
        model.set_parameters(copy.deepcopy(model.get_parameters()))

    def move(model):
        for parameter in model.policy.parameters():
            parameter.data = parameter.data.clone()

    def run(fast_losses):
        model = build(type("Either", (algorithm,), {"fast_losses": fast_losses}), learning_rate=1e-3)
        # After the frozen layer has thawed, its count of Adam's steps differs from the other layers'.
        for change in (reload, move, freeze, lambda model: model.actor.requires_grad_(True), reload):
            model.replay_buffer.at = 0
            trained(model, 2)
            model.train(2, BATCH // 2)
            change(model)
        model.replay_buffer.at = 0
        return trained(model, 2)

    algorithm = getattr(algorithms, name)
    torch.testing.assert_close(run(algorithm.fast_losses), run(None), atol=1e-5, rtol=1e-3)


def test_a_copy_of_a_trained_model_learns_on_its_own_and_pickles_each_weight_once():
    model = build(algorithms.SAC)
    before = copy.deepcopy(trained(model, 2))
    twin = copy.deepcopy(model)
    learnt = trained(twin, 2)
    torch.testing.assert_close(model.policy.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(trained(model, 2), learnt, atol=0, rtol=0)
    assert all(weights.untyped_storage().nbytes() == weights.nbytes for weights in model.policy.parameters())


def test_a_subclass_may_write_the_whole_update_as_the_first_release_did():
    class Own(algorithms.DDPG):
        def prepare_update(self):
            self._set_learning_rates(self.actor.optimizer, self.critic.optimizer)
            critic, optimizer = CriticPass(self.critic), FusedOptimizer(self.critic.optimizer)

            def update(batch, log):
                calls.append((log, torch.is_grad_enabled()))
                (value,) = critic.forward(batch.inputs, batch.actions, track=True)
                optimizer.step(critic.parameter_gradients([value - self._bounded(batch.rewards)]))

            return update

    model, calls = build(Own), []
    before = copy.deepcopy(model.policy.state_dict())
    after = trained(model, 4)
    assert calls == [(False, False), (False, False), (True, False), (True, False)]
    assert {key.split(".")[0] for key in after if not torch.equal(before[key], after[key])} == {"critic"}


@pytest.mark.parametrize("name", ["DDPG", "SAC", "TQC"])
def test_the_actor_has_a_learning_rate_of_its_own(name):
    model = build(getattr(algorithms, name), actor_learning_rate=1e-4, learning_rate=lambda left: 1e-2 * left)
    model._current_progress_remaining = 0.5
    before = copy.deepcopy(model.policy.state_dict())
    after = trained(model, 1)
    for network, rate in (("actor.", 5e-5), ("critic.", 5e-3)):  # Adam's first step is the learning rate
        moved = max((after[key] - before[key]).abs().max() for key in after if key.startswith(network))
        assert moved == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(("penalty", "layers"), [("action_penalty", None), ("saturation_penalty", -1)])
def test_a_penalty_adds_the_mean_squared_action_after_or_before_its_tanh_to_the_actors_loss(penalty, layers):
    model = build(algorithms.DDPG, policy={"optimizer_class": torch.optim.SGD}, **{penalty: 3.0})
    actor, inputs = copy.deepcopy(model.actor), model.replay_buffer.columns[0][:BATCH]
    trained(model, 1)
    (3 * actor.mu[:layers](inputs).square().mean() - model.critic(inputs, actor(inputs))[0].mean()).backward()
    expected = [parameter - 1e-2 * parameter.grad for parameter in actor.parameters()]
    torch.testing.assert_close(list(model.actor.parameters()), expected)


def test_deterministic_actions_come_from_the_averaged_actor():
    model, weights = build(algorithms.DDPG, policy={"actor_averaging": 0.01}), []
    for _ in range(3):
        weights.append(trained(model, 1)["actor.mu.0.weight"].clone())
    torch.testing.assert_close(model.policy.actor_average.mu[0].weight, torch.stack(weights).mean(0))
    expected = 2 * model.policy.actor_average(torch.ones(1, 6))[0].detach()
    assert np.allclose(model.predict(np.ones(6), deterministic=True)[0], expected, atol=1e-6)


def test_double_q_values_the_online_networks_choice_with_the_target_network():
    model = build(algorithms.DQN, double_q=True)
    with torch.no_grad():
        model.q_net_target.q_net[-1].weight.mul_(-20)
        states, actions, following, dones, rewards = (column[:BATCH] for column in model.replay_buffer.columns[:5])
        later = model.q_net_target(following).gather(1, model.q_net(following).argmax(1, keepdim=True))
        loss = nn.functional.smooth_l1_loss(
            model.q_net(states).gather(1, actions), rewards + 0.99 * (1 - dones) * later
        )
    trained(model, 1)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "kwargs", "bounds"),
    [("Puck", {}, (-10, 0)), ("Puck", {"ends": True}, (-10, 0)), ("Dials", {"size": 3}, (0, 1))],
)
def test_q_bounds_follow_the_envs_rewards_and_endings(name, kwargs, bounds):
    algorithm = algorithms.DQN if name == "Dials" else algorithms.DDPG
    model = algorithm(
        "MultiInputPolicy", make(name, **kwargs), gamma=0.9, bound_targets=True, learning_starts=99, train_freq=100,
        replay_buffer_class=HindsightReplayBuffer, policy_kwargs={"net_arch": [8]}, gradient_steps=100, seed=0,
    )  # fmt: skip
    assert model.learn(100).value_bounds == pytest.approx(bounds, abs=1e-4)


def test_q_bounds_of_an_env_that_pays_for_staying_and_of_one_with_no_discount():
    rewards, nothing = torch.tensor([0.0, 1.0]), (np.inf, -np.inf)
    assert widened_bounds(nothing, rewards, torch.tensor([0.9, 0.9])) == pytest.approx((0, 10))
    assert widened_bounds(nothing, rewards, torch.tensor([1.0, 0.0])) == (-np.inf, np.inf)


def test_bounded_targets_ignore_a_target_network_that_has_run_away():
    model = build(algorithms.DDPG, bound_targets=True, gamma=0.5)
    with torch.no_grad():
        model.critic_target.qf0[-1].bias.fill_(1e6)
    trained(model, 1)
    assert model.logger.name_to_value["train/critic_loss"] < 61**2


@pytest.mark.slow
def test_q_bounds_start_afresh_once_the_env_proves_to_end_at_its_goal():
    model = algorithms.DQN(
        "MultiInputPolicy", make("Dials", size=12), gamma=0.9, bound_targets=True, learning_starts=39, train_freq=40,
        replay_buffer_class=HindsightReplayBuffer, policy_kwargs={"net_arch": [8]}, gradient_steps=40, seed=0,
        exploration_final_eps=1.0,
    )  # fmt: skip
    assert model.learn(40).value_bounds == pytest.approx((0, 10), abs=1e-4)
    assert model.learn(2000, reset_num_timesteps=False).value_bounds == pytest.approx((0, 1), abs=1e-4)
