"""`graphher_cli.train` and `load`: what a stored run gives back, and what it never does."""

import importlib
import json
import pickle
import sys
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tiny_runs import contents, info, resume, rows, same_weights, tiny, trained, weights
from toy_run_envs import Nested, Point

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.tasks.spring_network import SpringNetworkEnv
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder

SHORT = ("total_steps=40", "eval.episodes=1")


def test_train_returns_a_new_folder_and_load_builds_no_env(monkeypatch):
    first, second = (graphher_cli.train(tiny("Point", "her", "ddpg", *SHORT)) for _ in range(2))
    assert isinstance(first, Path) and first != second and first.parts[:2] == ("runs", "gym")
    monkeypatch.setattr(gymnasium, "make", pytest.fail)
    rng = torch.get_rng_state()
    agent = graphher_cli.load(first)
    assert torch.equal(torch.get_rng_state(), rng)
    observations = [Point().reset(seed=seed)[0] for seed in range(3)]
    singly = [agent.predict(observation, deterministic=True) for observation in observations]
    assert all(action in Point().action_space and state is None for action, state in singly)
    stacked = {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    for many in (stacked, observations):
        np.testing.assert_allclose(agent.predict(many, deterministic=True)[0], [a for a, _ in singly], atol=1e-6)
    with pytest.raises(UsageError, match="desired_goal"):
        agent.predict({"observation": np.zeros(2), "achieved_goal": np.zeros(2)})


def test_pieces_with_history_keep_it_in_predicts_state():
    pieces = ("pipeline.env.frame_stack={frames:3}", "pipeline.env.time_feature={}")
    agent = graphher_cli.load(trained("run", tiny("Point", "rollout", "ppo", *SHORT, *pieces)))
    first, second = (Point().reset(seed=seed)[0] for seed in range(2))
    fresh, _ = agent.predict(second, deterministic=True)
    _, state = agent.predict(first, deterministic=True)
    remembering, _ = agent.predict(second, state, deterministic=True)
    assert not np.array_equal(remembering, fresh)
    assert np.array_equal(agent.predict(second, state, deterministic=True)[0], remembering)
    assert np.array_equal(agent.predict(second, state, np.array([True]), deterministic=True)[0], fresh)


@pytest.mark.parametrize(("buffer", "algo"), [("graph", "ppo"), ("her", "sac")])
def test_predict_takes_graphs_far_past_the_padding(buffer, algo):
    agent = graphher_cli.load(trained("run", tiny("Springs", buffer, algo, *SHORT)))
    large, small = (SpringNetworkEnv(size).reset(seed=0)[0] for size in (200, 3))
    action, _ = agent.predict(large, deterministic=True)
    assert action.shape == (200, 2) and np.abs(action).max() <= 1
    together, _ = agent.predict([small, large], deterministic=True)
    assert together[0].shape == (3, 2)
    np.testing.assert_allclose(together[1], action, atol=1e-5)


@pytest.mark.parametrize(("buffer", "algo", "records"), [("rollout", "a2c", False), ("replay", "dqn", True)])
def test_nested_and_record_observations_train_resume_and_predict(buffer, algo, records, capsys):
    run = trained("run", tiny("Nested", buffer, algo, *SHORT, f"env.kwargs.records={records}", "total_steps=34"))
    assert resume(run, "total_steps=60") == 0
    assert "did not repeat" not in capsys.readouterr().err
    agent, env = graphher_cli.load(run), Nested(records)
    observations = [env.reset(seed=seed)[0] for seed in range(4)]
    actions = [agent.predict(observation, deterministic=True)[0] for observation in observations]
    assert set(actions) <= {-1, 0, 1}
    if records:
        assert agent.predict(np.stack(observations), deterministic=True)[0].tolist() == actions


def test_the_best_model_is_the_latest_of_the_best_evaluated():
    overrides = tiny("Point", "her", "ddpg", "eval.every=10", "eval.episodes=4", "algo.learning_rate=0.3")
    for seed in range(20):  # which seed ends below its best depends on the CPU
        run = trained(f"run{seed}", overrides, f"seed={seed}")
        scores = [(float(row["eval/success_rate"]), int(row["step"])) for row in rows(run, "metrics")]
        if max(scores) != scores[-1]:
            break
    best = max(scores)[1]
    assert best == info(run)["best_eval"]["step"] == RunFolder(run).load_model()["step"] < 120
    assert same_weights(weights(run, "best"), weights(trained("cut", overrides, f"seed={seed}", f"total_steps={best}")))
    for model in ("best", "latest"):
        assert same_weights(graphher_cli.load(run, model).policy.state_dict(), weights(run, model))


def test_evaluating_does_not_change_training_and_without_it_best_is_latest():
    overrides = tiny("Point", "replay", "sac")
    often, never = trained("often", overrides, "eval.every=10"), trained("never", overrides, "eval.episodes=0")
    assert info(never)["last_eval"] is None
    assert rows(often, "episodes") == rows(never, "episodes")
    assert same_weights(weights(often, "latest"), weights(never, "best"))


def test_stop_at_ends_the_run_at_that_evaluation():
    run = trained("run", tiny("Point", "her", "ddpg", "eval.stop_at=0"))
    assert resume(run) == 0
    assert (info(run)["status"], info(run)["steps"]) == ("finished", 40)


def test_nothing_in_a_run_is_pickled_or_unpickled(monkeypatch):
    run = trained("run", tiny("Springs", "her", "td3", *SHORT, "buffer.copy_info_dict=true"))
    for path in contents(run):
        assert path.suffix in (".json", ".yaml", ".csv", ".npz")
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
                assert json.loads(archive.read("tree.json"))
                assert not any(arrays[name].dtype.hasobject for name in arrays if name != "tree.json")
    importlib.import_module("torch._dynamo")  # Optimisers import it late, and it subclasses pickle.Unpickler.
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, pytest.fail)
    assert graphher_cli.load(run).predict(SpringNetworkEnv(3).reset(seed=0)[0])[0].shape == (3, 2)
    assert exit_status(["eval", "run", "episodes=1"]) == resume(run, "total_steps=60") == 0


OWN_CODE = """
from torch_geometric.nn import SAGEConv
from graphher_cli.pipelines.piece import Piece

class Same(Piece):
    pass

class Layer(SAGEConv):
    pass
"""


@pytest.mark.parametrize(
    "override",
    [
        "pipeline.input.own={_target_:own_run_code.Same}",
        "pipeline.env.own={_target_:own_run_code.Same}",
        "policy.layer={_target_:own_run_code.Layer}",
    ],
)
def test_load_and_report_import_no_code_that_a_run_names(override, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_run_code.py").write_text(OWN_CODE)
    run = trained("run", tiny("Springs", "graph", "a2c", *SHORT, override))
    del sys.modules["own_run_code"]
    with pytest.raises(UsageError, match="trust_code=True"):
        graphher_cli.load(run)
    if "input" in override:
        assert exit_status(["report", "run"]) == 0
    assert "own_run_code" not in sys.modules
    assert graphher_cli.load(run, trust_code=True).predict(SpringNetworkEnv(3).reset(seed=0)[0])[0].shape == (3, 2)
    del sys.modules["own_run_code"]
