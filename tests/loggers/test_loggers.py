"""Real TensorBoard files and the real W&B client, offline, read back with their own tools."""

import csv
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import wandb
import yaml
from gymnasium import spaces
from PIL import Image
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from wandb.util import get_core_path

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.loggers.base import Loggers
from graphher_cli.loggers.tensorboard import TensorBoardLogger
from graphher_cli.runs.folder import RunFolder

COUNTS = [f"result/{name}" for name in ("success", "failed", "truncated", "terminated", "episodes")]
RUN = Path("a run")
TRAIN = ["env=gym", "env.id=LoggedCoin-v0", "algo=a2c", "algo.n_steps=10", "n_envs=1", f"run_dir={RUN}"]
TRAIN += ["total_steps=60", "log.every=10", "eval.episodes=0", "checkpoint.every=20"]
BOTH = "logger=[tensorboard,wandb]"


class Coin(gymnasium.Env):
    """Ends in each of the four ways."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, render_mode=None, flag_from=0):
        self.render_mode, self.flag_from, self.steps = render_mode, flag_from, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended, won = self.np_random.random(2) < (0.3, 0.5)
        info = {"is_success": won} if self.steps > self.flag_from else {}
        return np.zeros(1, np.float32), float(action), bool(ended), False, info

    def render(self):
        return np.full((48, 48, 3), 60 * self.steps % 256, np.uint8)


gymnasium.register("LoggedCoin-v0", Coin, max_episode_steps=3)


@pytest.fixture(autouse=True)
def offline(server, monkeypatch):
    """The server must stay unused."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    assert not server.requests


def csv_counts():
    with (RUN / "metrics.csv").open() as file:
        return [[int(row[key]) for key in ("step", *COUNTS)] for row in csv.DictReader(file)]


def events():
    return EventAccumulator(str(RUN / "tensorboard"), {"images": 0}).Reload()


def plugin_steps(tag):
    """The steps as TensorBoard's plugins read them, which differs from `events` in how a restart is told."""
    return [
        event.step
        for event in plugin_event_accumulator.EventAccumulator(str(RUN / "tensorboard")).Reload().Tensors(tag)
    ]


def tensorboard_counts():
    found = events()
    assert plugin_steps(COUNTS[0]) == [point.step for point in found.Scalars(COUNTS[0])]
    return [[row[0].step, *(point.value for point in row)] for row in zip(*map(found.Scalars, COUNTS), strict=True)]


def leet(command, *options):
    """The answer for each stretch of the run."""
    files = sorted(RUN.glob("wandb/offline-run-*/*.wandb"))
    program = [get_core_path(), "leet", command]
    return [json.loads(subprocess.check_output([*program, *options, str(file)])) for file in files]


def wandb_counts():
    stretches = leet("history", "--keys", "step,result/*")
    rows = [row for stretch in stretches for row in stretch["rows"]]
    assert {stretch["run_id"] for stretch in stretches} == {RunFolder(RUN).read_info()["id"]}
    assert all(row["_step"] == row["step"] for row in rows)  # so that stretches do not overlap once synced
    return [[row[key] for key in ("step", *COUNTS)] for row in rows]


def without_empty(config):
    """leet leaves out empty sections."""
    values = {key: without_empty(value) if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in values.items() if value != {}}


@pytest.mark.slow
def test_both_at_once_hold_the_config_the_counts_and_the_videos():
    graphher_cli.train([*TRAIN, BOTH, "eval.episodes=1", "eval.every=30", "eval.video=true"])
    assert tensorboard_counts() == wandb_counts() == csv_counts()
    assert np.sum(csv_counts(), axis=0).all()

    config, (summary,) = RunFolder(RUN).read_config(), leet("summary")
    assert without_empty(summary["config"]) == without_empty(config)
    assert (summary["state"], summary["exit_code"]) == ("finished", 0)
    assert yaml.safe_load(events().Tensors("config/text_summary")[-1].tensor_proto.string_val[0]) == config

    images = events().Images("eval/video")
    assert [image.step for image in images] == [30, 60]
    assert Image.open(io.BytesIO(images[0].encoded_image_string)).n_frames > 1
    sent = {path.read_bytes() for path in RUN.glob("wandb/offline-run-*/files/media/videos/eval/*.mp4")}
    assert sent == {path.read_bytes() for path in RUN.glob("videos/*.mp4")}


class LogsToWandb(BaseCallback):
    """Logs twice as often as the env steps, so that W&B's own step runs ahead of the run's."""

    def _on_step(self):
        for _ in range(2):
            wandb.log({"mine": self.num_timesteps})
        return True


@pytest.mark.slow
def test_callbacks_can_use_the_global_wandb_run_in_each_job_of_a_sweep(monkeypatch):
    callbacks = f"callbacks=[{{_target_:{__name__}.LogsToWandb}},{{_target_:wandb.integration.sb3.WandbCallback}}]"
    monkeypatch.setattr(sys.modules[__name__], "RUN", Path("sweep/1"))
    overrides = [word for word in TRAIN if "run_dir" not in word] + [callbacks, "total_steps=20"]
    assert exit_status(["train", *overrides]) == 2
    assert exit_status(["train", "-m", *overrides, "logger=wandb", "seed=0,1", "hydra.sweep.dir=sweep"]) == 0
    assert exit_status(["resume", str(RUN), "total_steps=40"]) == 0
    sent = [row for stretch in leet("history", "--keys", "mine,step,result/*") for row in stretch["rows"]]
    assert [row["mine"] for row in sent if "mine" in row] == sorted([*range(1, 41)] * 2)
    assert [[row[key] for key in ("step", *COUNTS)] for row in sent if COUNTS[0] in row] == csv_counts()
    assert [row["_step"] for row in sent] == list(range(84))
    assert wandb.run is None


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [None, 0])
def test_all_loggers_count_alike_when_the_success_flag_appears_late(threshold):
    gymnasium.register(f"LateCoin{threshold}-v0", Coin, threshold, max_episode_steps=3, kwargs={"flag_from": 400})
    graphher_cli.train([*TRAIN, BOTH, f"env.id=LateCoin{threshold}-v0", "total_steps=450", "log.every=150"])
    (stretch,), found, folder = leet("history", "--keys", "result/*"), events(), RunFolder(RUN)
    for name in ("success", "failed"):
        key, total = f"result/{name}", folder.read_info()["outcomes"][name]
        assert total > 0 and total == sum(row.get(name, 0) for row in folder.read_episodes())
        assert total == sum(point.value for point in found.Scalars(key))
        assert total == sum(row.get(key, 0) for row in stretch["rows"])
        assert total == sum(row.get(key, 0) for row in folder.read_metrics())


@pytest.mark.slow
def test_no_key_means_offline_with_a_hint_and_no_prompt(monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr("sys.stdin", None)
    graphher_cli.train([*TRAIN, "logger=wandb"])
    said = capsys.readouterr().err
    assert "wandb login" in said
    assert "wandb sync 'a run'/wandb/offline-run-*" in said
    assert wandb_counts() == csv_counts()


def crash():
    raise OSError("it broke")


@pytest.mark.parametrize(
    ("trap", "status", "exit_codes"),
    [(crash, 1, [1, 0]), (lambda: signal.raise_signal(signal.SIGTERM), 128 + signal.SIGTERM, [0, 0])],
    ids=["crash", "signal"],
)
@pytest.mark.slow
def test_a_resumed_run_is_the_same_run_with_no_gaps_or_repeats(trap, status, exit_codes, monkeypatch):
    graphher_cli.train([*TRAIN, "total_steps=10"])  # The loggers get this stretch's rows when they are added.
    step = EpisodeTracker.step_wait

    def trapped_step(envs):
        if (RUN / "metrics.csv").read_text().count("\n50,"):  # a row that no checkpoint holds yet
            trap()
        return step(envs)

    with monkeypatch.context() as patch:
        patch.setattr(EpisodeTracker, "step_wait", trapped_step)
        assert exit_status(["resume", str(RUN), "total_steps=70", BOTH]) == status
    assert exit_status(["resume", str(RUN), "total_steps=80"]) == 0
    assert [row[0] for row in csv_counts()] == list(range(10, 81, 10))
    assert tensorboard_counts() == wandb_counts() == csv_counts()
    summaries = leet("summary")
    assert [summary["exit_code"] for summary in summaries] == exit_codes
    assert summaries[-1]["config"]["total_steps"] == 80


@pytest.mark.slow
def test_what_a_kill_takes_with_it_is_logged_again():
    def train_until_killed():
        write = Loggers.write
        Loggers.write = lambda self, row: (write(self, row), row["step"] == 50 and os.kill(os.getpid(), signal.SIGKILL))
        graphher_cli.train([*TRAIN, BOTH])

    fork = multiprocessing.get_context("fork").Process(target=train_until_killed)
    fork.start()
    fork.join()
    assert fork.exitcode == -signal.SIGKILL
    assert exit_status(["resume", str(RUN)]) == 0
    assert len(csv_counts()) == 6
    assert tensorboard_counts() == wandb_counts() == csv_counts()


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
@pytest.mark.slow
def test_a_failing_logger_stops_neither_training_nor_the_other_logger(method, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoardLogger, method, lambda *_, **__: crash())
    graphher_cli.train([*TRAIN, BOTH])
    assert RunFolder(RUN).read_info()["status"] == "finished"
    assert capsys.readouterr().err.count("The TensorBoard logger failed (OSError: it broke)") == 1
    assert wandb_counts() == csv_counts()


@pytest.mark.slow
def test_tensorboard_hides_repeats_also_in_files_that_have_no_start_event():
    with SummaryWriter(str(RUN / "tensorboard")) as earlier:
        for step in (10, 20):
            earlier.add_scalar("loss", 1, step)
    (RUN / "tensorboard" / "logged_step").write_text("20")
    logger = TensorBoardLogger(RUN, last_row=10)
    logger.write({"step": 20, "loss": 2})
    logger.close(failed=False)
    assert plugin_steps("loss") == [10, 20]


@pytest.mark.parametrize(
    ("option", "message"), [("project=a/b", "cannot contain"), (f"tags=[{'t' * 70}]", "is 70 char")]
)
@pytest.mark.slow
def test_options_that_wandb_rejects_are_refused_before_training(option, message, capsys):
    assert exit_status(["train", *TRAIN, "logger=wandb", f"logger.wandb.{option}"]) == 2
    assert message in capsys.readouterr().err
    assert not RUN.exists()
