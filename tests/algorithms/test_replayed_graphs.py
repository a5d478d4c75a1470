"""Replayed losses beside autograd, on graph networks."""

from unittest import mock

import numpy as np
import pytest
import torch
from stable_baselines3.common.logger import Logger
from toy_graph_envs import adapted

from graphher_cli import algorithms
from graphher_cli.algorithms.fast.steps import Links

ENVS = {
    "per node": lambda: adapted("Whispers", action="values"),
    "whole": lambda: adapted("Whispers", action="value"),
    "bare edges and a goal": lambda: adapted("Tanks", per_node=False),
    "some empty": lambda: adapted("Queue", most=2),
    "all empty": lambda: adapted("Queue", action="value", most=0),
}


def filled(name, env, policy):
    policy = {"width": 12, **policy}
    model = getattr(algorithms, name)("GnnPolicy", ENVS[env](), policy_kwargs=policy, learning_starts=30, tau=0, seed=0)
    model.learn(30).set_logger(Logger(None, []))
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize(
    ("name", "env", "policy"),
    [
        ("DDPG", "per node", {"layer": "edge_sum", "depth": 1, "pooling": "sum"}),
        ("TD3", "per node", {"depth": 3}),
        ("TD3", "whole", {"layer": "edge_sum"}),
        ("DDPG", "whole", {"value_range": (-5, 5)}),
        ("TD3", "bare edges and a goal", {"layer": "deep_set"}),
        ("SAC", "bare edges and a goal", {}),
        ("SAC", "whole", {"pooling": "sum"}),
        ("TQC", "per node", {"depth": 1}),
        ("SAC", "some empty", {}),
    ],
)
def test_a_replay_gives_autograds_gradients_and_metrics(name, env, policy, gradients_and_metrics):
    model = filled(name, env, policy)
    found = gradients_and_metrics(model, 14, 4)  # The nodes outgrow their room, and then shrink again.
    expected = gradients_and_metrics(model, 14, 4, replayed=False)
    assert all(sum(bool(grad.any()) for grad in grads) > len(grads) / 2 for grads in expected[0])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_a_minibatch_without_any_node_is_replayed_too(gradients_and_metrics):
    model = filled("TD3", "all empty", {})
    found, expected = (gradients_and_metrics(model, 5, replayed=replayed) for replayed in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_the_room_that_earlier_minibatches_made_changes_no_bit(gradients_and_metrics):
    model = filled("TD3", "per node", {})
    fresh = gradients_and_metrics(model, 14)
    model._replayer = None
    with mock.patch("graphher_cli.algorithms.fast.networks.SPARE_ROOM", 3):
        torch.testing.assert_close(gradients_and_metrics(model, 14), fresh, atol=0, rtol=0)


@pytest.mark.parametrize("policy", [{"context": True}, {"pooling": "max"}, {"layer_norm": True}])
def test_other_graph_networks_are_left_to_autograd(policy):
    model = algorithms.TD3("GnnPolicy", ENVS["per node"](), policy_kwargs=policy)
    assert model._choose_losses() == model._losses


@pytest.mark.parametrize("target", [-1, 32])
def test_a_link_out_of_the_matrix_is_refused(target):
    with pytest.raises(IndexError, match="not in its graph"):
        Links(32, 32).set(np.array([0, target]))
