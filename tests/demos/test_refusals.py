"""A dataset that does not fit is refused before anything is written, by episode and key."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from minari.serialization import serialize_space
from tiny_runs import info, tiny, train, trained
from toy_datasets import episodes_of, read, stored, to_goal
from toy_goal_envs import make

from graphher_cli.demos import write_dataset
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError


def overrides(env="Puck", buffer="her", *more):
    short = ("total_steps=2", "eval.episodes=0", "demos.pretrain_updates=2", "scene=null")
    return tiny("Point", buffer, "ddpg", f"env.id=toy_goal_envs:{env}-v0", "demos.source=set", *short, *more)


def refusal(source="set", env=None, **options):
    with pytest.raises(UsageError) as error:
        read(source, env or make("Puck"), **options)
    return str(error.value)


def with_value(array, index, value):
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("actions", lambda a: with_value(a, (4, 1), 2.5), "'actions' holds 2.5 at step 4, outside the range -2 to 2"),
        ("actions", lambda a: with_value(a, 3, np.nan), "'actions' holds nan at step 3"),
        ("actions", lambda a: a[:-1], "'actions' holds float32 of shape (19, 2)"),
        ("rewards", lambda a: with_value(a, 5, np.inf), "'rewards' holds inf at step 5"),
        ("terminations", lambda a: with_value(a, 2, True), "'terminations' holds 1 at step 2"),
        ("observations", lambda o: o | {"observation": o["observation"][1:]}, "'observations/observation' holds"),
        ("observations", lambda o: {"observation": o["observation"]}, "it has no 'observations/achieved_goal'"),
        (
            "observations",
            lambda o: o | {"observation": with_value(o["observation"], 7, np.nan)},
            "the observation's 'observation' holds nan at step 7",
        ),
    ],
)
def test_a_bad_episode_is_named_with_its_key(key, spoil, message):
    episodes = episodes_of(env := make("Puck"))
    episodes[1][key] = spoil(episodes[1][key])
    stored("set", env, episodes)
    assert f"demos.source 'set', episode 1: {message}" in refusal()


@pytest.mark.parametrize(
    ("other", "declared", "message"),
    [
        (make("Puck", shape=(3,)), {}, "'observations/achieved_goal' has shape (3,), and in the env (2,)"),
        (make("Puck"), {"action_space": spaces.Box(-1, 1, (2,))}, "'actions' has the range -1. to 1., and in the env"),
        (make("Puck"), {"action_space": spaces.Discrete(2)}, "'actions' is a Discrete, and in the env a Box"),
        (make("Puck"), {"observation_space": spaces.Box(-1, 1, (2,))}, "it has no 'observations/achieved_goal'"),
    ],
)
def test_other_spaces_are_named(other, declared, message):
    storage = stored("set", other, episodes_of(other, count=1)) / "data" / "metadata.json"
    changes = {key: serialize_space(space) for key, space in declared.items()}
    storage.write_text(json.dumps(json.loads(storage.read_text()) | changes))
    assert message in refusal()


def test_actions_that_the_policy_cannot_take_are_refused():
    stored("set", env := make("Puck"), episodes_of(env, to_goal))
    assert "outside the range -1 to 1" in refusal(action_pipeline={"clip_action": {"low": -1, "high": 1}})
    route = make_env("graphher/GraphRoute-v0")
    write_dataset("route", route, lambda observation: int(np.argmin(observation["action_mask"])), episodes=1)
    assert "which that step's 'action_mask' rules out" in refusal("route", route, action="node")


def test_missing_empty_and_damaged_datasets():
    assert "Nothing is downloaded" in refusal("D4RL/door/human-v2")
    stored("empty", env := make("Puck"), [])
    assert "it has no episodes" in refusal("empty")
    data = stored("set", env, episodes_of(env)) / "data"
    metadata = json.loads((data / "metadata.json").read_text())
    (data / "metadata.json").write_text(json.dumps(metadata | {"total_episodes": 4}))
    assert "episode 3 cannot be read" in refusal()
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:3000])
    assert "episode 0 cannot be read" in refusal()
    (data / "metadata.json").write_text("{")
    assert "'metadata.json' cannot be read" in refusal()


def test_code_that_a_dataset_names_is_never_imported(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("named_by_dataset.py").write_text("Env = None")
    path = stored("set", env := make("Puck"), episodes_of(env)) / "data" / "metadata.json"
    spec = {"id": "Named-v0", "entry_point": "named_by_dataset:Env", "additional_wrappers": []}
    metadata = json.loads(path.read_text()) | {"env_spec": json.dumps(spec)}
    path.write_text(json.dumps(metadata))
    assert len(read("set", env)) == 3
    path.write_text(json.dumps({key: value for key, value in metadata.items() if key != "action_space"}))
    assert "has no action_space" in refusal()
    assert "named_by_dataset" not in sys.modules


@pytest.mark.parametrize("buffer", ["her", "replay"])
def test_rewards_that_compute_reward_contradicts_stop_the_run_before_it_writes(buffer, capsys):
    episodes = episodes_of(env := make("Puck"), count=13)  # The last lies beyond the steps that a run studies closely.
    episodes[12]["rewards"][6:] = -0.3
    stored("set", env, episodes)
    assert train("run", overrides("Puck", buffer)) == 2
    assert "episode 12: 'rewards' holds -0.3 at step 6, where the env's compute_reward gives" in capsys.readouterr().err
    assert not Path("run").exists()


def test_infos_are_needed_only_where_hindsight_reads_them(capsys, monkeypatch, tmp_path):
    episodes = episodes_of(env := make("Effort"))
    stored("store/toy/whole-v0", env, episodes)
    del episodes[2]["infos"]["effort"]
    stored("set", env, episodes)
    assert train("run", overrides("Effort")) == 2
    assert "episode 2: it has no 'infos/effort'" in capsys.readouterr().err
    assert info(trained("replay", overrides("Effort", "replay")))["demo_steps"] == 60
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    assert info(trained("run", overrides("Effort"), "demos.source=toy/whole-v0"))["demo_episodes"] == 3


def test_episodes_must_end_where_the_env_ends_them(capsys):
    stored("set", env := make("Terminating"), episodes_of(env, to_goal))
    assert train("run", overrides("Terminating", "her", "env.kwargs.ends=true")) == 2
    assert "episode 0: 'terminations' is false at the goal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny("Point", "rollout", "ppo"), "use buffer=replay or her"),
        (tiny("Point", "her", "dqn", "demos.cloning=1"), "has no actor"),
        (tiny("Point", "her", "sac", "demos.share=0", "demos.pretrain_updates=0"), "nothing learns"),
    ],
)
def test_settings_that_cannot_use_demonstrations(config, message, capsys):
    assert train("run", config, "demos.source=set", "scene=null") == 2
    assert message in capsys.readouterr().err
