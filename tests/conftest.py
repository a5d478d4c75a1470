import gc
import importlib.util
import os
import sys

import absl.logging
import pytest
import torch

from graphher_cli.envs import gl

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true")
torch.set_num_threads(1)
gc.set_threshold(20_000)  # By default the collector searches the libraries' millions of objects far too often.
# Hydra's launchers close all log handlers, and absl's would take pytest's capture file with it.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail every test that would be skipped.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gl") and not gl.works(os.environ.get("MUJOCO_GL", "egl")):
        pytest.skip(f"MuJoCo cannot draw here. {gl.INSTALL}")
    if item.get_closest_marker("pybullet") and not importlib.util.find_spec("panda_gym"):
        pytest.skip("PyBullet has no wheel for this Python. With a compiler: scripts/setup panda")


def failed_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_skipped((yield), collector.config)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """No test writes runs into the checkout, or datasets into the user's own store."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)
