"""Runs in format 1, which every release must evaluate and resume. Never make them again: add a migration."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny_runs import assert_logs_agree, info, resume, same_weights, weights

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.tasks.spring_network import SpringNetworkEnv

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.mark.parametrize("name", ["her_mlp", "graph"])
def test_a_stored_run_evaluates_and_resumes(name, capsys):
    stored, run = FIXTURES / name, Path(shutil.copytree(FIXTURES / name, "run"))
    then = info(stored)["last_eval"]
    assert exit_status(["eval", "run", f"episodes={then['episodes']}", "model=latest", "--json"]) == 0
    # Rewards are sparse, so another CPU's rounding does not move them.
    assert json.loads(capsys.readouterr().out) == pytest.approx(then)
    assert resume(run, f"total_steps={then['step'] + 80}") == 0
    assert f"Continuing from step {then['step']:,}" in capsys.readouterr().err
    assert (info(run)["status"], info(run)["steps"]) == ("finished", then["step"] + 80)
    assert (run / "episodes.csv").read_text().startswith((stored / "episodes.csv").read_text())
    assert not same_weights(weights(run), weights(stored))
    assert_logs_agree(run)


def test_a_stored_graph_policy_gives_the_actions_that_it_gave():
    observation, _ = SpringNetworkEnv(3).reset(seed=0)
    action, _ = graphher_cli.load(FIXTURES / "graph").predict(observation, deterministic=True)
    np.testing.assert_allclose(action, [[0.003685, 0.006450], [0.002567, 0.004191], [0.001702, 0.006491]], atol=1e-5)
