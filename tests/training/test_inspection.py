"""Nothing moves until the config and the folder are accepted, and then only as far as was announced."""

import re
from pathlib import Path

import gymnasium
import pytest
import yaml
from tiny_runs import tiny, trained
from toy_run_envs import Point

from graphher_cli.cli.main import exit_status
from graphher_cli.runs.folder import RunFolder

COUNTED = f"env.wrappers=[{{_target_:{__name__}.Counted}}]"
SHORT = ["policy.net_arch=[8]", "algo.batch_size=8", "total_steps=20", "eval.episodes=1"]
ROBOT = ["env.id=scene_envs:Pusher-v0", COUNTED, *SHORT]


class Counted(gymnasium.Wrapper):
    """Logs to a file, so that the steps of a sweep's forks count too."""

    def __init__(self, env):
        super().__init__(env)
        self.log("b")

    def log(self, letter):
        with Path("moves").open("a") as file:
            file.write(letter)

    def step(self, action):
        self.log("s")
        return self.env.step(action)


def run(*arguments):
    """The exit status, the steps that the envs took, and how many envs were built."""
    Path("moves").write_text("")
    status = exit_status(list(arguments))
    return status, Path("moves").read_text().count("s"), Path("moves").read_text().count("b")


@pytest.mark.parametrize(
    "mistake",
    [
        "algo.gama=0.9",
        "algo.gamma=7",
        "algo.action_penalty=nan",
        "algo.exploration_noise=true",
        "policy.optimizer_kwargs={momentum:1}",
        "pipeline.input.near_object.scael=0.1",
        "buffer.relay.shaer=0.1",
        "scene={tolerance:0.05,effector:{position:[0,99]}}",
        "callbacks=[{_target_:nowhere.Callback}]",
        "curriculum=[{kwargs:{nothing:1}}]",
        "eval.variants={big:{nothing:1}}",
        "demos.source=nowhere",
        "init_from=nowhere",
        "device=cuda:99",
        "algo.buffer_size=5",
        "run_dir=.",
        "run_dir=moves/run",
    ],
)
def test_a_mistake_is_refused_before_any_step(mistake):
    assert run("train", *ROBOT, mistake)[:2] == (2, 0)


def test_one_bad_job_stops_a_sweep_before_any_step():
    assert run("train", "-m", *ROBOT, "algo.gamma=0.9,7")[:2] == (2, 0)


def test_printing_the_config_takes_no_step_and_check_settles_the_scene(capsys):
    assert run("train", *ROBOT, "--cfg", "job") == (0, 0, 1)
    assert yaml.safe_load(capsys.readouterr().out)["scene"] == "auto"
    status, steps, envs = run("check", *ROBOT, "buffer.relay.share=0.1", "--cfg", "job")
    printed = capsys.readouterr()
    config = yaml.safe_load(printed.out)
    assert (status, envs, config["buffer"]["relay"]["share"]) == (0, 1, 0.1)
    assert config["scene"]["found_in"] < steps <= announced(printed.err)


def announced(printed):
    return int(re.search(r"at most ([\d,]+) steps", printed)[1].replace(",", ""))


@pytest.mark.parametrize("more", [["scene=null"], ["buffer=rollout"]])
def test_the_announced_steps_are_a_close_bound_without_a_scene(more, capsys):
    status, steps, _ = run("check", *ROBOT, *more)
    assert status == 0 and steps <= announced(capsys.readouterr().err) < 2 * steps


@pytest.mark.slow
def test_a_finished_or_locked_run_moves_nothing():
    sweep = ["train", "-m", *ROBOT, "seed=0,1", "hydra.sweep.dir=out"]
    assert run(*sweep)[0] == 0
    assert run(*sweep)[:2] == (0, 0)
    assert run("resume", "out/0") == (0, 0, 0)
    assert run("train", *ROBOT, "run_dir=out/0")[:2] == (0, 0)
    assert run("train", *ROBOT, "run_dir=out/0", "algo.gamma=0.5")[:2] == (2, 0)
    with RunFolder("out/0").locked():
        assert run("resume", "out/0", "total_steps=40") == (2, 0, 0)


@pytest.mark.slow
def test_a_run_without_a_scene_never_passes_for_one_that_looked_for_it():
    assert run("train", "-m", *ROBOT, "scene=null", "hydra.sweep.dir=out")[0] == 0
    assert run("train", *ROBOT, "run_dir=out/0")[:2] == (2, 0)
    assert run("train", "-m", *ROBOT, "scene=auto,null", "hydra.sweep.dir=out")[0] == 0
    assert [bool(RunFolder(f"out/{job}").read_config()["scene"]) for job in (0, 1)] == [False, True]


def test_a_run_keeps_its_settings_across_an_upgrade_but_not_across_an_edit_of_the_presets(capsys):
    folder = RunFolder(trained("run", tiny(), "total_steps=20", "checkpoint.every=null"))
    folder.write_config(folder.read_config() | {"tuning": "as it was then"})
    assert exit_status(["train", *tiny(), "total_steps=20", "run_dir=run"]) == 2
    assert "other settings: tuning" in capsys.readouterr().err
    info = folder.read_info()
    folder.write_info(info | {"versions": info["versions"] | {"graphher": "0.0"}})
    assert exit_status(["train", *tiny(), "total_steps=20", "run_dir=run"]) == 0
    assert exit_status(["train", *tiny(), "total_steps=20", "run_dir=run", "algo.gamma=0.5"]) == 2


class Failing(Point):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if self.fault == "own":
            _, _ = action[:1]
        return super().step(action)[: 4 if self.fault == "four values" else 5]


@pytest.mark.parametrize(("fault", "is_advised"), [("own", False), ("'four values'", True)])
def test_gymnasiums_api_is_named_only_where_it_is_the_cause(fault, is_advised, capsys):
    env = [f"env.id={__name__}:Failing", f"env.kwargs.fault={fault}", "env.max_episode_steps=5", "buffer=rollout"]
    assert exit_status(["check", *env]) == 2
    printed = capsys.readouterr().err
    assert "values to unpack" in printed and ("Gymnasium's API" in printed) == is_advised


def test_a_flat_env_with_hindsight_is_told_of_env_goal(capsys):
    assert exit_status(["check", "env=pendulum", "buffer=her"]) == 2
    assert "env.goal" in capsys.readouterr().err
