"""No process outlives its run, however an env starts it and however the run ends."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux can promise this")]

ENV = """
import multiprocessing, os, subprocess, time
import gymnasium, numpy as np

def note(pid):
    with open("pids", "a") as file:
        print(pid, file=file)

class Untidy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.simulator = subprocess.Popen(["sleep", "600"])
        self.helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        self.helper.start()
        forgotten = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
        forgotten.start()
        script = "trap '' TERM; /bin/sleep 600 >/dev/null 2>&1 & echo $!"
        detached = subprocess.run(["/bin/sh", "-c", script], env={}, start_new_session=True, stdout=subprocess.PIPE)
        for pid in (os.getpid(), self.simulator.pid, self.helper.pid, forgotten.pid, int(detached.stdout)):
            note(pid)

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), 0.0, False, False, {}

    def close(self):
        self.simulator.terminate(), self.helper.terminate()
        self.simulator.wait(), self.helper.join()
        open("closed", "a").write(".")

gymnasium.register("Untidy-v0", Untidy, max_episode_steps=4)
"""
JOB = ["env.id=untidy:Untidy-v0", "algo=a2c", "n_envs=1", "eval.episodes=0", "policy.net_arch=[8]"]
SWEEP = ["-m", "hydra.sweep.dir=out"]


def start(*overrides):
    Path("untidy.py").write_text(ENV)
    with Path("log").open("w") as log:
        command = [sys.executable, "-m", "graphher_cli", "train", *JOB, *overrides]
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.1)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(more=()):
    pids = [*map(int, Path("pids").read_text().split()), *more]
    assert len(pids) >= 5
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("how", [["workers=true"], SWEEP], ids=["workers", "sweep"])
def test_a_run_that_finishes_closes_its_envs_and_leaves_nothing(how):
    assert start(*how, "total_steps=16").wait(300) == 0, Path("log").read_text()
    assert len(Path("closed").read_text()) * 5 == len(Path("pids").read_text().split())
    assert_all_end()


@pytest.mark.parametrize(
    ("how", "number"),
    [
        (["run_dir=out/0"], signal.SIGKILL),
        (["run_dir=out/0", "workers=true"], signal.SIGINT),
        ([*SWEEP, "hydra/launcher=parallel", "hydra.launcher.n_jobs=2", "workers=true"], signal.SIGKILL),
    ],
    ids=["killed", "ctrl_c", "killed_sweep"],
)
def test_a_run_that_is_stopped_leaves_nothing(how, number):
    process, log = start(*how, "total_steps=100000000"), Path("out/0/episodes.csv")
    try:
        wait_for(lambda: process.poll() is not None or (log.exists() and log.read_text().count("\n") > 1))
        descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait(300) in (-number, 128 + number), Path("log").read_text()
    finally:
        process.kill()
    assert_all_end(descendants)
