"""Batches with a share of demonstrations, and the cloning loss on them."""

import math

import numpy as np
import pytest
import torch
from stable_baselines3.common.logger import Logger
from toy_datasets import episodes_of, stored, to_goal
from toy_goal_envs import filled_buffer, make
from toy_graph_envs import adapted

from graphher_cli import algorithms
from graphher_cli.algorithms.cloning import Cloning
from graphher_cli.algorithms.minibatch import Minibatch
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.demos import write_dataset
from graphher_cli.demos.fitting import open_dataset
from graphher_cli.demos.loading import load_demonstrations
from graphher_cli.envs.adapter import AdaptedEnv

SHOWN = 0.625  # Every demonstrated action has this value, on a scale of -1 to 1.


def taught(algorithm, env, cloning=None, **options):
    """A model that has taken 60 random steps, and has the dataset in "set"."""
    policy = "GnnPolicy" if env.interface.action == "per_node" else "MultiInputPolicy"
    model = algorithm(policy, env, replay_buffer_class=HindsightReplayBuffer, learning_starts=99, seed=0, **options)
    demonstrations = load_demonstrations(
        open_dataset("set"), env.interface, model.replay_buffer, filled_buffer(env, 40).contract
    )
    model.learn_from(demonstrations, 0.25, cloning, 0)
    model.learn(60).set_logger(Logger(None, []))
    return model


@pytest.fixture
def puck():
    stored("set", env := make("Puck"), episodes_of(env, lambda _: np.full(2, 2 * SHOWN, np.float32), count=5))
    return AdaptedEnv(env)


def test_each_minibatch_ends_in_relabelled_demonstrations_that_outlast_the_buffer(puck):
    model = taught(algorithms.TD3, puck, Cloning(1.0), buffer_size=20)
    assert (model.replay_buffer.size(), len(model.demonstrations.store)) == (20, 100)
    batches = model._minibatches(40, 8)
    assert all(batch.to_clone.tolist() == [[0]] * 6 + [[4]] * 2 for batch in batches)
    assert all((batch.actions == SHOWN).all(1).tolist() == [False] * 6 + [True] * 2 for batch in batches)
    following = torch.cat([batch.next_inputs[6:] for batch in batches])  # It holds the two goals, then the position.
    at_goal = (following[:, :2] - following[:, 2:4]).norm(dim=1) <= 0.1
    assert torch.equal(torch.cat([batch.rewards[6:, 0] for batch in batches]), at_goal.float() - 1)
    assert at_goal.float().mean() > 0.3  # These episodes never reach their real goals.
    assert model.replay_buffer._tally["rows"] == 40 * 6


def test_with_an_action_per_node_only_the_demonstrated_graphs_nodes_are_cloned():
    env = adapted("Tanks")
    write_dataset("set", env.env, lambda seen: np.full((len(seen["achieved_goal"]), 1), SHOWN), episodes=4)
    for batch in taught(algorithms.DDPG, env, Cloning(1.0))._minibatches(3, 8):
        assert torch.equal(batch.actions[:, 0] == SHOWN, batch.inputs.structure.graph_of_node >= 6)
        actions = torch.zeros_like(batch.actions, requires_grad=True)
        Cloning(1.0).loss(batch, actions, torch.ones(8, 1), None, per_node=True)[0].backward()
        assert torch.equal(actions.grad != 0, batch.actions == SHOWN)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 1, 0]),
        ({"q_filter": True}, [1, 0, 0]),
        ({"temperature": 1.0}, [2 / (1 + math.exp(-2)), 2 / (1 + math.exp(2)), 0]),
    ],
)
def test_the_loss_scales_with_the_values_and_favours_the_step_that_gets_on(options, weights):
    # A state's value is its input. The first step gains 2, the second is a pause, and the third is not to be cloned.
    values, following = torch.full((3, 1), -4.0), torch.tensor([[-2.0], [-4.0], [9.0]])
    ones, actions = torch.ones(3, 1), torch.zeros(3, 1, requires_grad=True)
    batch = Minibatch(values, ones, following, -ones, ones, torch.tensor([[1.0], [1.0], [0.0]]))
    Cloning(3.0, **options).loss(batch, actions, values, lambda inputs: inputs, False)[0].backward()
    torch.testing.assert_close(actions.grad[:, 0], -2 * 4 * torch.tensor(weights, dtype=torch.float32))


def test_own_successes_are_cloned_at_the_floor_whoever_is_ahead(puck, monkeypatch):
    def scripted(self, *_):
        action = to_goal({key: values[0] for key, values in self._last_obs.items()})[None]
        return action, action / 2

    monkeypatch.setattr(algorithms.TD3, "_sample_action", scripted)  # The run succeeds, and the demonstrations fail.
    model = taught(algorithms.TD3, puck, Cloning(1.0, return_filter=True, floor=0.125), random_action_share=0.5)
    assert model._minibatches(1, 8)[0].to_clone[:, 0].tolist() == [0.125] * 6 + [0] * 2
    assert model.explorer.random_share == 0.5
    model._recent_returns = (-99,) * 3
    assert model._minibatches(1, 8)[0].to_clone[:, 0].tolist() == [0.125] * 6 + [4] * 2
    assert model.explorer.random_share == 0


@pytest.mark.parametrize(
    ("demonstrated", "own", "cloned"),
    [
        ([-50, -50, -10, -20], [], [-10, -20]),
        ([1, 1], [0], [1, 1]),
        ([-50, -10, -20, -10, -20], [-50, -50, -44], [-10, -20, -10, -20]),
        ([-50, -10, -20], [-50, -50, 0], []),  # The lead may be luck.
        ([-50, -50, -12, -14], [-50, -40, -30, -34], [-12, -14]),  # Only the better half is ahead.
        ([-50, -50], [-50, -50, -50], []),
    ],
)
def test_episodes_are_cloned_while_they_are_clearly_ahead(demonstrated, own, cloned):
    to_beat = Cloning(1.0, return_filter=True).return_to_beat(np.array(demonstrated, float), own)
    assert [value for value in demonstrated if value > to_beat] == cloned


@pytest.mark.parametrize("name", ["DDPG", "SAC", "TQC"])
def test_a_replay_gives_the_cloning_losss_gradients(name, puck, gradients_and_metrics):
    def one_update(cloning, plain):
        model = taught(getattr(algorithms, name), puck, cloning, policy_kwargs={"net_arch": [16, 16]})
        with torch.no_grad():  # Untrained networks give every state nearly the same preference.
            for parameter in model.policy.parameters():
                parameter.normal_(0, 0.3)
        return gradients_and_metrics(model, 64, replayed=not plain)

    fast, plain = (one_update(Cloning(5.0, q_filter=True, temperature=1.0), plain) for plain in (False, True))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-3)
    assert 0 < fast[1]["train/cloned_share"] < 1
    assert not torch.allclose(fast[0][-1][0], one_update(None, False)[0][-1][0], atol=1e-3)
