"""Users' own envs, unlike the bundled tasks, learn with the defaults."""

import csv
import json
from pathlib import Path

import gymnasium as gym
import pytest
import toy_graph_envs  # noqa: F401  (registers the envs)
import yaml

import graphher_cli

pytestmark = pytest.mark.slow


def train(env_id, buffer, steps, *overrides):
    evaluation = [f"eval.every={steps}", "eval.episodes=20"]
    run = graphher_cli.train(
        ["env=gym", f"env.id={env_id}", f"buffer={buffer}", f"total_steps={steps}", *evaluation, *overrides]
    )
    return run, json.loads((run / "run.json").read_text())["last_eval"]


def test_a_goal_env_with_continuous_actions_learns_and_logs_what_hindsight_does():
    run, result = train("toy_goal_envs:Puck-v0", "her", 1500)
    assert result["success_rate"] >= 0.9
    with (run / "metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert float(last["her/relabelled_share"]) == pytest.approx(0.8, abs=0.02)
    assert 0 < float(last["her/rewarded_share"]) < 1 and float(last["her/unmoved_episode_share"]) == 0


def test_a_goal_env_with_discrete_actions_that_ends_on_success_learns():
    assert train("toy_goal_envs:Dials-v0", "her", 4000)[1]["success_rate"] >= 0.9


def test_several_objects_are_learnt_one_at_a_time(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "fixtures" / "da768c8")
    two_pucks = ("+env.kwargs.count=2", "env.max_episode_steps=60", "policy.net_arch=[64,64]", "algo.batch_size=128")
    run, result = train("stored_envs:StoredPucks-v0", "her", 4000, *two_pucks)
    assert "focus" in yaml.safe_load((run / "config.yaml").read_text())["pipeline"]["env"]
    assert result["success_rate"] >= 0.8


def test_a_graph_env_learns_on_policy_and_acts_on_larger_graphs():
    run, result = train("toy_graph_envs:Whispers-v0", "graph", 6144)
    assert result["success_rate"] >= 0.9
    env = gym.make("Whispers-v0", sizes=(200, 200), disable_env_checker=True)
    action, _ = graphher_cli.load(run).predict(env.reset(seed=0)[0], deterministic=True)
    assert env.step(action)[1] >= 0.95


def test_a_graph_goal_env_learns_with_hindsight():
    assert train("toy_graph_envs:Tanks-v0", "her", 1500)[1]["success_rate"] >= 0.9
