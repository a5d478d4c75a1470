"""Our updates beside SB3's own, and the arguments that we add."""

import copy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from fixed_batches import BATCH, build, trained
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli.algorithms.fast.optimising import FusedOptimizer, PolyakUpdater
from graphher_cli.algorithms.sampling import widened_bounds
from graphher_cli.buffers import HindsightReplayBuffer


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.norm = nn.BatchNorm1d(space.shape[0])

    def forward(self, observations):
        return self.norm(observations)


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


def test_a_copy_of_a_trained_model_learns_on_its_own_and_pickles_each_weight_once():
    model = build(algorithms.SAC)
    before = copy.deepcopy(trained(model, 2))
    twin = copy.deepcopy(model)
    learnt = trained(twin, 2)
    torch.testing.assert_close(model.policy.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(trained(model, 2), learnt, atol=0, rtol=0)
    assert all(weights.untyped_storage().nbytes() == weights.nbytes for weights in model.policy.parameters())


def test_a_subclass_may_write_the_whole_update():
    class Own(algorithms.DDPG):
        def prepare_update(self):
            optimizer = FusedOptimizer(self.critic.optimizer)
            targets = PolyakUpdater((self.critic, self.critic_target))

            @torch.enable_grad()
            def update(batch, log):
                logged.append(log)
                self.minimise(optimizer, self.critic_loss(batch), log)
                for parameter in self.critic.parameters():
                    parameter.data = parameter.data.clamp(-0.05, 0.05)
                targets.step(1.0)

            return update

    model, logged = build(Own), []
    before = copy.deepcopy(model.policy.state_dict())
    after = trained(model, 4)
    assert logged == [False, False, True, True]
    changed = {key.split(".")[0] for key in after if not torch.equal(before[key], after[key])}
    assert changed == {"critic", "critic_target"}
    torch.testing.assert_close(model.critic_target.state_dict(), model.critic.state_dict(), atol=0, rtol=0)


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
