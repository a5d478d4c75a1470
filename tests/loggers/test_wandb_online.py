"""The real W&B client against the stand-in server of conftest.py."""

import base64
import json
import subprocess
from pathlib import Path

import psutil
import pytest
import wandb
from wandb.sdk import wandb_setup
from wandb.util import get_core_path

from graphher_cli.loggers import wandb as wandb_logger
from graphher_cli.loggers.base import Loggers
from graphher_cli.loggers.wandb import WandbLogger

KEY = "k" * 40


@pytest.fixture(autouse=True)
def logged_in(server, tmp_path):
    """As `wandb login` leaves it."""
    (tmp_path / ".netrc").write_text(f"machine {server.host}\n  login user\n  password {KEY}\n")
    Path("run").mkdir()


def opened(steps, said, **options):
    rows = [{"step": step, "loss": 1 / step} for step in steps]
    return Loggers({"W&B": lambda: WandbLogger(Path("run"), "id", {}, options, said.append)}, rows, said.append)


def steps_on_disk(pattern):
    (file,) = Path("run/wandb").glob(f"{pattern}/*.wandb")
    history = json.loads(subprocess.check_output([get_core_path(), "leet", "history", "--keys", "loss", str(file)]))
    return [row["_step"] for row in history["rows"]]


def test_the_host_and_key_of_wandb_login_are_used(server, monkeypatch):
    Path("settings").write_text(f"[default]\nbase_url = http://{server.host}\n")
    monkeypatch.delenv("WANDB_BASE_URL")
    assert wandb_setup.singleton().settings.base_url == f"http://{server.host}"  # checked before the service starts
    said = []
    opened([10, 20], said).close(failed=False)
    assert server.steps() == [10, 20] and not said
    assert server.credentials == {f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}"}


def test_rows_are_not_lost_on_resuming_when_a_callback_has_logged_ahead(server):
    for steps in ([10], [10, 20]):
        loggers = opened(steps, [])
        wandb.log({"mine": 1}, step=100 * steps[-1], commit=True)
        loggers.close(failed=False)
    assert [row["step"] for row in map(json.loads, server.lines) if "loss" in row] == [10, 20]
    assert server.steps() == [10, 1000, 1001, 2000]


@pytest.mark.parametrize(("options", "uploaded"), [({}, []), ({"mode": "online"}, [10]), ({"mode": "disabled"}, [])])
def test_wandb_offline_is_heeded_unless_the_run_names_a_mode(options, uploaded, server):
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\n")  # as `wandb offline` leaves it
    opened([10], said := [], **options).close(failed=False)
    assert not any("failed" in line for line in said)
    assert server.steps() == uploaded
    assert bool(server.requests) == bool(uploaded)


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 503])
def test_rows_are_kept_offline_when_the_server_refuses(status, server, monkeypatch):
    monkeypatch.setattr(wandb_logger, "CONNECT_SECONDS", 0.5)
    server.status = status
    said = []
    opened([10, 20], said).close(failed=False)
    assert "could not connect" in said[0] and "logs offline" in said[1] and len(said) == 2
    assert steps_on_disk("offline-run-*") == [10, 20]


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 503])
def test_an_outage_does_not_block_the_exit_and_a_resumed_run_fills_the_gap(status, server, monkeypatch):
    opened([10], []).close(failed=False)
    said = []
    with monkeypatch.context() as patch:
        patch.setattr(wandb_logger, "FINISH_SECONDS", 0.5)
        loggers = opened([10], said)
    server.status = status
    loggers.write({"step": 20, "loss": 0})
    loggers.close(failed=False)
    assert server.steps() == [10]
    assert steps_on_disk(max(Path("run/wandb").glob("run-*")).name) == [20]
    assert status == 401 or "wandb sync run/wandb/run-" in said[0]  # after a 401, the client says so itself
    server.status = 200
    opened([10, 20, 30], []).close(failed=False)
    assert server.steps() == [10, 20, 30]


@pytest.mark.slow
def test_a_signal_that_also_ends_the_clients_service_leaves_no_traceback(server, capfd):
    said = []
    loggers = opened([10], said)
    (service,) = (child for child in psutil.Process().children() if child.name() == "wandb-core")
    service.terminate()  # Slurm and systemd signal every process of a job.
    loggers.write({"step": 20, "loss": 0})
    loggers.close(failed=False)
    wandb.teardown()  # as at exit
    assert len(said) == 1 and "metrics.csv still has everything" in said[0]
    assert "Traceback" not in capfd.readouterr().err
    opened([10, 20], said).close(failed=False)
    assert server.steps() == [10, 20]
