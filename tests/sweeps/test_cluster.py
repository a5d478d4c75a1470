"""Slurm's queue and the cluster templates, with stand-ins for the commands on the PATH."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from graphher_cli.sweeps import launchers
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.results import Result

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the templates are for Linux clusters")

CLUSTER = Path(__file__).parents[2] / "scripts" / "cluster"
OVERRIDES = ["env.kwargs.note='a b; $(c) ${seed}'", "policy.net_arch=[8,8]"]


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    """Each command writes its arguments to a file of its name, one to a line."""
    Path("bin").mkdir()
    for name in ("apptainer", "docker", "sbatch", "squeue"):
        Path("bin", name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {name}.called\nexit "${{STATUS:-0}}"\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def array_task(**variables):
    variables = {"PATH": os.environ["PATH"], "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"} | variables
    return subprocess.run(["bash", CLUSTER / "array.sbatch", *OVERRIDES], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("gpus", ["", "0,2"])
@pytest.mark.parametrize(
    ("image", "engine", "gpu_option"), [("image.sif", "apptainer", "--nv"), ("image:1", "docker", '"device=0,2"')]
)
def test_an_array_task_passes_on_its_overrides_its_gpus_and_its_status(image, engine, gpu_option, gpus):
    allocated = {"SLURM_JOB_GPUS": gpus} if gpus else {}
    assert array_task(IMAGE=image, STATUS="2", **allocated).returncode == 2
    options, _, command = Path(f"{engine}.called").read_text().partition(f"\n{image}\n")
    assert command.splitlines() == ["train", *OVERRIDES, "seed=3", "run_dir=/runs/seed3"]
    assert (gpu_option in options.splitlines()) == bool(gpus)
    assert ("--no-eval" in options.splitlines()) == (engine == "apptainer")


def test_an_array_task_that_wants_a_gpu_and_has_none_says_how_to_ask():
    done = array_task(IMAGE="image:1", GPU="1")
    assert done.returncode == 2 and "sbatch --gpus=1" in done.stderr
    assert not Path("docker.called").exists()


def test_a_refused_seed_fails_only_its_index_of_the_kubernetes_job():
    spec = yaml.safe_load((CLUSTER / "job.yaml").read_text())["spec"]
    assert [rule["action"] for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule] == ["FailIndex"]
    assert "backoffLimitPerIndex" in spec  # FailIndex needs it.


@pytest.mark.parametrize("arrives", [True, False])
def test_the_result_of_a_job_that_has_left_the_queue_is_waited_for(arrives, monkeypatch, capsys):
    for name, seconds in {"POLL_SECONDS": 0.001, "SQUEUE_SECONDS": 0, "RESULT_SECONDS": 60 if arrives else 0.1}.items():
        monkeypatch.setattr(launchers, name, seconds)
    sweep = SweepFolder("out")
    run = sweep.path / "0"
    refreshes, refresh = [], sweep.refresh

    def slow_disk():
        refreshes.append(refresh())
        if arrives and len(refreshes) == 3:
            sweep.post(run, Result("finished"))

    monkeypatch.setattr(sweep, "refresh", slow_disk)
    with sweep.opened():
        queue = launchers.SubmititQueue(SimpleNamespace(params={"submitit_folder": "out/%j"}), sweep, slurm=True)
        queue.run(Path("out/7_0_submitted.pkl").touch, [run])
    assert Path("squeue.called").exists()
    assert ("job 0 finished" in capsys.readouterr().err) == arrives
