"""Categorical critics."""

import pytest
import torch
from fixed_batches import build
from hypothesis import given
from hypothesis import strategies as st
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.policies.value_bins import BINS, ValueBins


@given(low=st.floats(-100, 100), size=st.floats(1, 200), place=st.floats(-1, 2))
def test_the_logits_of_least_loss_stand_for_the_target_or_the_nearest_end(low, size, place):
    bins, logits = ValueBins(low, low + size), torch.zeros(1, BINS, requires_grad=True)
    bins.cross_entropy(logits, torch.tensor([[low + place * size]])).backward()
    best = (1 / BINS - logits.grad).clamp(min=1e-12).log()  # The gradient is the softmax less the target's shares.
    assert bins.mean(best).item() == pytest.approx(low + min(max(place, 0), 1) * size, abs=1e-3 * size)


def test_a_categorical_critic_learns_that_near_goals_are_worth_more_and_survives_saving(tmp_path):
    env, policy = make("Puck"), {"net_arch": [32, 32], "value_range": (-10, 0)}
    options = {"replay_buffer_class": HindsightReplayBuffer, "gamma": 0.9, "tau": 0.1, "learning_rate": 3e-3}
    model = algorithms.DDPG("MultiInputPolicy", env, policy_kwargs=policy, batch_size=64, seed=0, **options)
    model.learn(1200).save(tmp_path / "model")
    model = algorithms.DDPG.load(tmp_path / "model")
    far, _ = env.reset(seed=0)
    near = far | {"desired_goal": far["achieved_goal"]}
    inputs = [model.policy.inputs(model.policy.obs_to_tensor(one)[0], Call()) for one in (far, near)]
    far_value, near_value = (model.q_values(model.critic(one, model.actor(one))[0]).item() for one in inputs)
    assert -10 < far_value < near_value - 1


@pytest.mark.parametrize(("name", "ends", "message"), [("TD3", (0, -1), "lower end first"), ("IQL", (-1, 0), "Drop")])
def test_a_range_that_cannot_serve_is_refused(name, ends, message):
    with pytest.raises(UsageError, match=message):
        build(getattr(algorithms, name), policy={"value_range": ends})
