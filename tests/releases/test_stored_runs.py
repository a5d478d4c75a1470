"""Runs in format 1, which every release must evaluate and resume. Never make them again: add a migration."""

import json
import pickle
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny_runs import assert_logs_agree, assert_same_run, info, resume, rows, same_weights, weights

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.tasks.spring_network import SpringNetworkEnv
from graphher_cli.runs.folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("*/*/run.json"))
ACTIONS = json.loads((FIXTURES / "da768c8" / "actions.json").read_text())
STARTS = pickle.loads((FIXTURES / "da768c8" / "starts.pkl").read_bytes())
# Under `env.goal`, format 1 logged the goal's reward. These are the env's own returns in those same episodes.
OWN_RETURNS = {"da768c8/goal_columns": {"return": -5.10504}, "da768c8/mirror": {"return": -5.12309}}


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_evaluates_and_resumes(name, capsys):
    stored, run = FIXTURES / name, Path(shutil.copytree(FIXTURES / name, "run"))
    then = info(stored)["last_eval"] | OWN_RETURNS.get(name, {})
    assert exit_status(["eval", "run", f"episodes={then['episodes']}", "model=latest", "--json"]) == 0
    now = json.loads(capsys.readouterr().out)
    assert {key: now[key] for key in then} == pytest.approx(then, abs=5e-3)  # MuJoCo's versions differ by this much.
    assert resume(run, f"total_steps={then['step'] + 80}") == 0
    said = capsys.readouterr().err
    assert f"Continuing from step {then['step']:,}" in said
    if info(stored)["versions"]["mujoco"] == version("mujoco"):
        assert "did not repeat" not in said
    assert info(run)["status"] == "finished"
    assert info(run)["steps"] >= then["step"] + 80
    for log in ("episodes", "metrics"):
        kept = rows(stored, log)
        assert [{key: new[key] for key in old} for old, new in zip(kept, rows(run, log), strict=False)] == kept
    assert not same_weights(weights(run), weights(stored))
    new = list(enumerate(rows(run, "episodes")))[len(rows(stored, "episodes")) :]
    assert_logs_agree(
        run, [index for index, row in new if "did not repeat" in said and int(row["step"]) == then["step"]]
    )


@pytest.mark.parametrize("name", ACTIONS)
def test_a_stored_policy_gives_the_actions_that_it_gave(name):
    run = FIXTURES / "da768c8" / name
    agent, config = graphher_cli.load(run, "latest"), yaml.safe_load((run / "config.yaml").read_text())
    env = make_env(config["env"]["id"], config["env"]["kwargs"])
    for seed, then in enumerate(ACTIONS[name]):
        observation = STARTS[name][seed] if name in STARTS else env.reset(seed=seed)[0]
        if "observation" in then:  # The policy of a run with `env.goal` takes the goal env's observations.
            observation = {key: np.array(value, np.float32) for key, value in then["observation"].items()}
        mask = np.array(then["mask"]) if "mask" in then else None
        action, _ = agent.predict(observation, deterministic=True, action_masks=mask)
        np.testing.assert_allclose(action, then["action"], atol=1e-4)


def test_a_stored_graph_policy_gives_the_actions_that_it_gave():
    observation, _ = SpringNetworkEnv(3).reset(seed=0)
    action, _ = graphher_cli.load(FIXTURES / "9a2ee59/graph").predict(observation, deterministic=True)
    np.testing.assert_allclose(action, [[0.003685, 0.006450], [0.002567, 0.004191], [0.001702, 0.006491]], atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("9a2ee59/her_mlp", "9a2ee59/graph", "9a2ee59/fetch_relay", "9a2ee59/episode_end", "9a2ee59/graph_her"),
        *("da768c8/found_objects", "da768c8/stack", "da768c8/cnn", "da768c8/mirror", "da768c8/mask_info"),
    ],
)
def test_a_stored_run_goes_on_by_the_command_that_started_it(name, capsys):
    run = Path(shutil.copytree(FIXTURES / name, Path(name).name))
    then = info(run)
    assert exit_status([*then["command"][1:], f"total_steps={then['steps'] + 40}"]) == 0
    assert f"Continuing from step {then['steps']:,}" in capsys.readouterr().err
    assert info(run)["steps"] == then["steps"] + 40


def test_a_stored_sweep_keeps_its_runs_gains_a_seed_and_is_reported(capfd):
    sweep = Path(shutil.copytree(FIXTURES / "9a2ee59/sweep", "sweep"))
    overrides = info(sweep / "0")["command"][2:]
    assert exit_status(["train", "-m", *overrides[:-1], "seed=0,1,2", "hydra.sweep.dir=sweep"]) == 0
    assert capfd.readouterr().out.count("skipped") == 2
    assert same_weights(weights(sweep / "1"), weights(FIXTURES / "9a2ee59/sweep/1"))
    assert info(sweep / "2")["status"] == "finished"
    assert exit_status(["report", "sweep", "out=report"]) == 0
    assert Path("report/report.html").is_file()


def test_a_stored_run_stays_readable_wherever_its_first_resume_is_killed(monkeypatch):
    """Each file is replaced whole, so the folder after each replacement is all that a kill can leave."""
    run, replace, states = Path(shutil.copytree(FIXTURES / "da768c8/mask_key", "run")), Path.replace, []
    config = RunFolder(run).read_config()

    def replace_and_copy(source, target):
        replaced = replace(source, target)
        states.append(Path(shutil.copytree(run, f"killed_{len(states)}")))
        return replaced

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        assert resume(run, "total_steps=100") == 0
    assert len(states) > 4
    for killed in states:
        assert RunFolder(killed).read_config() | {"total_steps": 0} in [
            known | {"total_steps": 0} for known in (config, RunFolder(run).read_config())
        ]
        graphher_cli.load(killed)
        assert resume(killed, "total_steps=100") == 0
        assert_same_run(killed, run)
