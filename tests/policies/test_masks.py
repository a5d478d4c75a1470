"""The env of these tests raises on any illegal action, in the checks, in training and in evaluation."""

import numpy as np
import pytest
import torch
from tiny_runs import info, train, trained, unregistered
from toy_part_envs import Forbidden

import graphher_cli
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.algorithms import DQN, PPO
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import Batch

POLICY = {"vector": "mlp", "image": "cnn", "graph": "gnn"}


def forbidden(algo, mask="observation", sees="vector", *more):
    return unregistered("Forbidden", algo, POLICY[sees], f"env.kwargs={{mask:{mask},sees:{sees}}}", *more)


@pytest.mark.parametrize(
    ("algo", "mask", "sees"),
    [
        *(("ppo", "observation", "vector"), ("a2c", "attribute", "vector"), ("dqn", "method", "vector")),
        *(("ppo", "method", "graph"), ("dqn", "observation", "graph")),
    ],
)
def test_no_action_is_illegal(algo, mask, sees):
    assert info(trained("run", forbidden(algo, mask, sees, "eval.sampled=true")))["status"] == "finished"


def test_each_part_of_a_multidiscrete_action_obeys_its_mask():
    assert train("run", unregistered("Knobs", "ppo", "mlp", "eval.sampled=true")) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (forbidden("a2c", "method", "vector", "env.kwargs.continuous=true"), "only Discrete or MultiDiscrete"),
        (forbidden("a2c", "late"), "none at its reset"),
        (forbidden("a2c", "info", "vector", "env.mask_actions=false"), "an illegal action"),
    ],
)
def test_a_mask_that_is_not_obeyed_stops_the_check(overrides, message, capsys):
    assert exit_status(["check", *overrides]) == 2
    assert message in capsys.readouterr().err


def test_a_mask_in_the_info_is_obeyed_and_predict_needs_it():
    agent = graphher_cli.load(trained("run", forbidden("a2c", "info")))
    assert agent.predict(np.zeros((5, 2)), action_masks=np.eye(5))[0].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(UsageError, match="action_masks="):
        agent.predict(np.zeros(2))


def test_dqns_targets_come_from_allowed_actions_only():
    model = DQN("MultiInputPolicy", AdaptedEnv(Forbidden(), mask_actions=True), learning_starts=99, seed=0).learn(20)
    with torch.no_grad():
        for network in (model.q_net, model.q_net_target):
            network.q_net[-1].weight.zero_()
            network.q_net[-1].bias.copy_(torch.arange(5.0))
        batch = model._minibatches(1, 16)[0]
        best = (batch.next_inputs.allowed * torch.arange(5.0)).amax(1, keepdim=True)
        assert best.min() < 4
        expected = torch.nn.functional.smooth_l1_loss(batch.actions.float(), batch.td_target(best))
        assert model.q_loss(batch)[0] == pytest.approx(expected)


def test_ppos_probabilities_and_entropy_count_allowed_actions_only():
    policy = PPO("MultiInputPolicy", AdaptedEnv(Forbidden(), mask_actions=True)).policy
    batch = Batch(seen=torch.zeros(2, 2), action_mask=torch.tensor([[0.0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]))
    _, log_prob, entropy = policy.evaluate_actions(batch, torch.tensor([1, 1]))
    assert log_prob.exp().tolist() == pytest.approx([1 / 2, 1 / 5])
    assert entropy.exp().tolist() == pytest.approx([2, 5])


@pytest.mark.parametrize(
    "override", ["pipeline.input.select.drop=[action_mask]", "pipeline.env.clip.keys=[action_mask]"]
)
def test_a_piece_may_not_lose_the_mask(override, capsys):
    assert train("run", forbidden("a2c", "observation", "vector", override)) == 2
    assert "drops or changes 'action_mask'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_exported_policy_obeys_the_mask():
    import onnxruntime

    run = trained("run", forbidden("dqn", "method"))
    assert exit_status(["export", str(run)]) == 0
    feed = {"observation": np.zeros((5, 2), np.float32), "action_mask": np.eye(5, dtype=np.int64)}
    assert onnxruntime.InferenceSession("run/policy.onnx").run(None, feed)[0].tolist() == [1, 2, 3, 4, 5]
    assert SavedRun(run).settings.env.mask_actions
