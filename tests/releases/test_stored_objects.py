"""SB3 zips and pickles in format 1, which every release must open."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import yaml

import graphher_cli
from graphher_cli import algorithms
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.runs.migrations import Remnant

FIXTURES = Path(__file__).parents[1] / "fixtures"
STARTS = pickle.loads((FIXTURES / "da768c8" / "starts.pkl").read_bytes())
SPRINGS = {"id": "graphher/SpringNetwork-v0", "kwargs": {"n_nodes": 3}, "adapter": {"max_nodes": 4, "max_edges": 16}}
# The later release's expected.json names its algorithms and envs itself.
FIRST_MODELS = {
    "ddpg_relay": {"algorithm": "DDPG", "env": {"id": "FetchPush-v4"}},
    "td3_graph": {"algorithm": "TD3", "env": SPRINGS},
    "sac": {"algorithm": "SAC", "env": {"id": "Pendulum-v1", "max_episode_steps": 20}},
    "tqc": {"algorithm": "TQC", "env": {"id": "FetchReach-v4"}},
    "dqn": {"algorithm": "DQN", "env": {"id": "graphher/BitFlip-v0", "kwargs": {"n_bits": 4}}},
    "ppo_graph": {"algorithm": "PPO", "env": SPRINGS},
    "a2c": {"algorithm": "A2C", "env": {"id": "CartPole-v1"}},
    "stock_sac": {"algorithm": "sb3.SAC", "env": {"id": "FetchReach-v4"}},
}
EXPECTED = {
    f"{release}/sb3/{name}": FIRST_MODELS.get(name, {}) | expected
    for release in ("9a2ee59", "da768c8")
    for name, expected in json.loads((FIXTURES / release / "sb3" / "expected.json").read_text()).items()
}
AGENTS = sorted(path.stem.removeprefix("agent_") for path in FIXTURES.glob("da768c8/sb3/agent_*.pkl"))


def build_env(spec):
    env = make_env(spec["id"], spec.get("kwargs"), spec.get("max_episode_steps"))
    return AdaptedEnv(env, **spec["adapter"]) if "adapter" in spec else env


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_zip_and_buffer_give_what_they_gave_and_go_on_learning(name):
    expected = EXPECTED[name]
    stock, _, algorithm = expected["algorithm"].rpartition(".")
    env = build_env(expected["env"])
    model = getattr(sb3 if stock else algorithms, algorithm).load(FIXTURES / name, env, device="cpu")
    start = STARTS.get(expected["env"]["id"], env.reset(seed=0))[0]
    action, _ = model.predict(start, deterministic=True)
    np.testing.assert_allclose(action, expected["action"], atol=1e-4)
    if "size" in expected:
        model.load_replay_buffer(FIXTURES / f"{name}_buffer.pkl", truncate_last_traj=False)
        assert model.replay_buffer.size() == expected["size"]
        sample = model.replay_buffer.sample(12)
        np.testing.assert_allclose(sample.rewards.ravel(), expected["sampled_rewards"], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(sample.actions[:3].ravel(), expected["sampled_actions"], rtol=1e-5, atol=1e-6)
    updates = model._n_updates
    model.learn(80, reset_num_timesteps=False)
    assert model.num_timesteps == expected["steps"] + 80
    assert model._n_updates > updates


@pytest.mark.parametrize(
    ("pickled", "run"),
    [
        ("9a2ee59/sb3/agent.pkl", "9a2ee59/graph_her"),
        *((f"da768c8/sb3/agent_{name}.pkl", f"da768c8/{name}") for name in AGENTS),
    ],
)
def test_a_pickled_agent_acts_as_its_run_does(pickled, run):
    env = yaml.safe_load((FIXTURES / run / "config.yaml").read_text())["env"]
    observation, _ = make_env(env["id"], env["kwargs"]).reset(seed=0)
    agents = pickle.loads((FIXTURES / pickled).read_bytes()), graphher_cli.load(FIXTURES / run)
    np.testing.assert_array_equal(*(agent.predict(observation, deterministic=True)[0] for agent in agents))


def test_every_policy_piece_buffer_and_space_that_a_zip_may_name_is_found():
    classes = pickle.loads((FIXTURES / "da768c8/sb3/classes.pkl").read_bytes())
    assert [cls for cls in classes if issubclass(cls, Remnant)] == []


@pytest.mark.slow
def test_plain_pickle_opens_every_stored_pickle_without_a_prior_import():
    program = "import pickle, sys\nfor path in sys.argv[1:]: pickle.load(open(path, 'rb'))"
    subprocess.run([sys.executable, "-c", program, *sorted(FIXTURES.glob("*/sb3/*.pkl"))], check=True)
