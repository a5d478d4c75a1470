"""The bundled presets learn, in the real simulators, within a fraction of their steps."""

import json

import pytest

import graphher_cli


def evaluation(*overrides):
    run = graphher_cli.train(["seed=0", "eval.every=null", "eval.episodes=20", *overrides])
    return json.loads((run / "run.json").read_text())["last_eval"]


def test_the_bare_command_solves_fetch_reach():
    assert evaluation("total_steps=700")["success_rate"] >= 0.95


def test_fetch_push_is_learnt_in_a_few_thousand_steps():
    assert evaluation("env=fetch_push", "buffer=her", "total_steps=5000")["success_rate"] >= 0.7


@pytest.mark.parametrize(("goals", "low", "high"), [(4, 0.8, 1.0), (0, 0.0, 0.1)])
def test_twenty_bits_are_learnt_with_hindsight_and_not_without(goals, low, high):
    result = evaluation("env=bit_flip", "buffer=her", f"buffer.n_sampled_goal={goals}", "total_steps=7000")
    assert low <= result["success_rate"] <= high


def test_cartpole_is_balanced():
    options = ("eval.every=5000", "eval.episodes=3", "eval.stop_at=1")
    assert evaluation("env=cartpole", "buffer=rollout", *options)["return"] >= 475


def test_the_pendulum_swings_up():
    assert evaluation("env=pendulum", "buffer=replay", "total_steps=5000", "eval.episodes=5")["return"] > -400
