"""Users' own YAML, as their editors save it."""

from pathlib import Path

import pytest
import yaml
from tiny_runs import assert_same_run, resume, tiny, trained

from graphher_cli.cli.main import exit_status

MINE = """\
# Größere Puffer – für später
env: pendulum
buffer: replay
total_steps: 1e6
algo:
  buffer_size: 1_000_000
  learning_rate: 3e-4
logger: [csv, wandb]
logger.wandb.name: née
"""


def shown(capsys, *arguments):
    assert exit_status(["train", *arguments, "--cfg", "job"]) == 0, capsys.readouterr().err
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "newline", "encoding"),
    [
        ("mine.yaml", "\n", "utf-8"),
        ("my file.v2.yml", "\r\n", "utf-8-sig"),
        ("mine.yaml", "\r", "utf-8"),
        ("mine.yaml.txt", "\r\n", "utf-16"),
    ],
)
def test_a_file_is_laid_over_the_defaults(name, newline, encoding, capsys):
    Path(name).write_text(MINE, encoding, newline=newline)
    config = shown(capsys, "--config-name", name, "seed=3")
    assert (config["env"]["id"], config["algo"]["name"], config["seed"]) == ("Pendulum-v1", "sac", 3)
    assert config["total_steps"] == config["algo"]["buffer_size"] == 1_000_000
    assert config["algo"]["learning_rate"] == 3e-4 and config["logger"]["wandb"]["name"] == "née"


def test_a_config_dir_adds_options_and_main_files(capsys):
    Path("my conf/env").mkdir(parents=True)
    Path("my conf/experiment").mkdir()
    Path("my conf/env/point.yaml").write_text("name: point\r\nid: toy_run_envs:Point-v0\r\n", "utf-8-sig")
    Path("my conf/experiment/long.yaml").write_text("# @package _global_\r\ntotal_steps: 2e6\r\n", "utf-8-sig")
    Path("my conf/main.yaml").write_text("defaults: [train, _self_, override env: point]\nseed: 7\n")
    config = shown(capsys, "--config-dir", "my conf", "env=point", "experiment=long")
    assert (config["env"]["name"], config["buffer"]["name"], config["total_steps"]) == ("point", "her", 2_000_000)
    config = shown(capsys, "--config-dir=my conf", "--config-name=main", "algo=sac")
    assert (config["env"]["name"], config["algo"]["name"], config["seed"]) == ("point", "sac", 7)


@pytest.mark.parametrize(
    ("text", "name", "env_id"),
    [("env: {name: cartpole}", "cartpole", "CartPole-v1"), ("env: {id: Pendulum-v1}", "gym", "Pendulum-v1")],
)
def test_an_env_section_takes_nothing_from_the_default_env(text, name, env_id, capsys):
    Path("mine.yaml").write_text(text)
    env = shown(capsys, "-cn", "mine")["env"]
    assert (env["name"], env["id"], env["entity_graph"]) == (name, env_id, None)


def test_a_runs_config_repeats_the_run_and_survives_an_editor():
    config = trained("first", tiny("Point", "her", "ddpg", "total_steps=80")) / "config.yaml"
    text = config.read_text().replace("total_steps: 80", "total_steps: 1.2e2 # länger")
    config.write_text(text, "utf-8-sig", newline="\r\n")
    again = trained("again", ["--config-name", str(config)])
    assert resume("first") == 0
    assert_same_run(again, "first")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"seed: 1\nalgo:\n\tgamma: 0.9\n", "mine.yaml', line 3"),
        (b"seed: 1\nn_envs: 2\nseed: 2\n", "mine.yaml', line 3: found duplicate key seed"),
        (b"seed: 1\n# Gr\xf6\xdfe\n", "mine.yaml', line 2: this is not UTF-8"),
        (b"seed: 1\nn_envs: 2\x1a\n", "mine.yaml', line 2"),
        (b"seed: 1\nn_envs:\xc2\xa02\nthreads: 1\n", "no-break spaces"),
        (b"", "sets nothing"),
        (b"algo: PPO\n", "Did you mean 'ppo'?"),
        (b"- seed: 1\n", "mine.yaml', line 1"),
        (b"seed: ${oops\n", "mine.yaml"),
        (b"total_step: 5\n", "Did you mean 'total_steps'?"),
        (b"env: cartpol\n", "Did you mean 'cartpole'?"),
        (b"env: {name: cartpol}\n", "env.id"),
        (b"defaults: [trian]\n", "trian"),
    ],
)
def test_what_cannot_be_read_is_named(data, message, capsys):
    Path("mine.yaml").write_bytes(data)
    assert exit_status(["train", "--config-name", "mine.yaml"]) == 2
    printed = capsys.readouterr().err
    assert message in printed and len(printed.splitlines()) <= 3


@pytest.mark.parametrize(("name", "arguments"), [("train.yaml", "-cn train.yaml"), ("env/gym.yaml", "-cd . env=gym")])
def test_a_file_that_a_bundled_one_would_hide_is_refused(name, arguments, capsys):
    Path("env").mkdir()
    Path(name).write_text("seed: 1\n")
    assert exit_status(["train", *arguments.split()]) == 2
    assert "Rename it" in capsys.readouterr().err
