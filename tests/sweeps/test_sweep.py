import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import joblib
import pytest
import torch
import yaml
from hydra.types import RunMode
from omegaconf import OmegaConf

from graphher_cli.cli.main import exit_status
from graphher_cli.config.composer import Composer
from graphher_cli.runs.folder import RunFolder
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.isolation import import_training_stack
from graphher_cli.sweeps.jobs import JobPlanner
from graphher_cli.sweeps.launchers import pool_size, ray_gpus
from graphher_cli.sweeps.task import take_gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs are isolated only on Linux")

# Its rewards show how many envs its process has built, so any state that leaks between jobs changes episodes.csv.
ENV = """
import os, pathlib, signal, time, traceback
import gymnasium, numpy as np

class Leaky(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    built = 0

    def __init__(self, fault="none"):
        Leaky.built += 1
        self.fault, self.steps = fault, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        self.steps += 1
        mark = pathlib.Path(f"{self.fault}.happened")
        training = self.steps == 20 and any(f.name == "collect_rollouts" for f in traceback.extract_stack())
        if training and self.fault != "none" and not mark.exists():
            mark.touch()
            getattr(self, self.fault)()
        observation = self.np_random.uniform(-1, 1, 2).astype("f")
        return observation, float(action + observation[0] + Leaky.built), False, False, {}

    def error(self):
        raise RuntimeError("the cable snapped")

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def leave(self):
        os._exit(3)

    def signal_and_wait(self, send):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        send()
        signal.sigtimedwait([signal.SIGUSR1], 60)  # the stop that the job's worker passes on
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        signal.raise_signal(signal.SIGUSR1)

    def terminate(self):
        self.signal_and_wait(lambda: os.kill(int(os.environ["SWEEP_PID"]), signal.SIGTERM))

    def preempt(self):
        self.signal_and_wait(lambda: os.kill(os.getppid(), signal.SIGUSR2))

    def hang(self):
        while True:  # It never gets back to the trainer, so only a second signal can end it.
            os.kill(int(os.environ["SWEEP_PID"]), signal.SIGTERM)
            time.sleep(1)

    def ctrl_c(self):
        while len(list(pathlib.Path("out/.sweep").glob("*.json"))) < 3:  # until the other jobs have ended
            time.sleep(0.05)
        os.killpg(0, signal.SIGINT)

gymnasium.register("SweepLeaky-v0", Leaky, max_episode_steps=4)
"""
JOB = ["env=gym", "env.id=sweep_env:SweepLeaky-v0", "buffer=rollout", "algo=a2c", "total_steps=60", "eval.episodes=1"]
GRAPHHER = [sys.executable, "-m", "graphher_cli", "train"]


@pytest.fixture(autouse=True)
def user_env(tmp_path, monkeypatch):
    (tmp_path / "sweep_env.py").write_text(ENV)
    monkeypatch.setenv("SWEEP_PID", str(os.getpid()))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """episodes.csv of seed 1, from a process of its own."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "sweep_env.py").write_text(ENV)
    import_training_stack()
    with contextlib.chdir(folder):
        fork = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(exit_status(["train", *JOB, "seed=1", "run_dir=run"]))
        )
        fork.start()
        fork.join()
    assert fork.exitcode == 0
    return (folder / "run" / "episodes.csv").read_text()


def sweep(*overrides):
    return exit_status(["train", "-m", *JOB, "hydra.sweep.dir=out", *overrides])


def info(job):
    return json.loads(Path("out", str(job), "run.json").read_text())


def config(job):
    return yaml.safe_load(Path("out", str(job), "config.yaml").read_text())


def episodes(job):
    return Path("out", str(job), "episodes.csv").read_text()


def statuses(table):
    return [
        " ".join(line.split("  ", 1)[1].strip().split("  ")[:1]) for line in table.splitlines() if line[0].isdigit()
    ]


@pytest.mark.slow
def test_a_job_gives_the_result_of_the_same_command_run_alone(alone, capfd):
    assert sweep("seed=0,1") == 0
    assert episodes(1) == alone != episodes(0)
    assert info(1)["command"][:2] == ["graphher", "train"] and "seed=1" in info(1)["command"]
    assert statuses(capfd.readouterr().out) == ["finished", "finished"]


@pytest.mark.slow
def test_failing_jobs_leave_the_rest_running_and_a_second_sweep_takes_up_only_those(alone, capfd):
    faults = "env.kwargs.fault=error,crash,leave,none"
    assert sweep("seed=1", faults) == 1
    out, err = capfd.readouterr()
    assert statuses(out) == ["failed", "failed", "failed", "finished"]
    assert err.index("the cable snapped") < err.index("killed by signal 9") < err.index("status 3")
    assert err.index("status 3") < err.index("job 3 finished") and "3 of 4 jobs did not finish" in err
    assert [info(job)["status"] for job in range(4)] == statuses(out)

    written = Path("out/3/run.json").stat().st_mtime_ns
    assert sweep("seed=1", faults) == 0
    assert statuses(capfd.readouterr().out) == ["finished", "finished", "finished", "skipped"]
    assert Path("out/3/run.json").stat().st_mtime_ns == written
    assert [episodes(job) for job in range(4)] == [alone] * 4


@pytest.mark.slow
def test_a_sweep_that_grows_finds_its_runs_by_their_settings(capfd):
    assert sweep("seed=5") == 0
    first = info(0)["id"]
    assert sweep("seed=4,5", "total_steps=80") == 0
    assert [(config(job)["seed"], info(job)["steps"]) for job in (0, 1)] == [(5, 80), (4, 80)]
    assert info(0)["id"] == first
    assert "Continuing from step 64" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo.gamma=0.9,7", "hydra.sweeper.max_batch_size=1"], "algo.gamma=7"),
        (["buffer=rollout,her"], "1 of 2 jobs cannot run"),
        (["seed=0,-1"], "seed=-1"),
        (["algo=a2c,pppo"], "Did you mean 'ppo'?"),
        (["sed=0,1"], "Did you mean 'seed'?"),
        (["seed=range(0)"], "no jobs"),
        (["seed=range(10000000)"], "10,000,000 of seed"),
        (["seed=range(1000)", "algo.gamma=range(0,1,0.001)", "algo=glob(*)"], "1,000 of seed × 1,000 of algo.gamma"),
        (["seed=range(0)", "n_envs=shuffle(range(10000000000))"], "10,000,000,000 of n_envs"),
        (["seed=range(0,5,0)"], "never ends"),
        (["algo.gamma=range(0,inf,1)"], "never ends"),
        (["run_dir=x"], "hydra.sweep.dir"),
        (["seed=0,1", "hydra.sweep.subdir=same"], "its own folder"),
        (["hydra/launcher=paralel"], "Did you mean 'parallel'?"),
        (["hydra/launcher=slurm"], "not on the PATH"),
    ],
)
@pytest.mark.slow
def test_one_bad_job_stops_the_sweep_before_anything_is_written(overrides, message, capfd, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert sweep(*overrides) == 2
    assert message in capfd.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["multirun.yaml", "optimization_results.yaml", "thesis.tex"])
def test_a_folder_with_someone_elses_files_is_not_swept_in(name, capfd):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert sweep("seed=0,1") == 2
    assert "holds other files" in capfd.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.parametrize(("visible", "expected"), [(None, "0 1 0 1"), ("5,2", "5 2 5 2")])
def test_jobs_that_run_at_once_take_turns_at_the_gpus(visible, expected, monkeypatch):
    """The count of GPUs is made up, so this shows what each job is told to use, and not that it does."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    folder = SweepFolder("out")

    def gpu_of(slot):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        take_gpu(slot)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with folder.opened(), folder.slot() as first, contextlib.ExitStack() as ended:
        second = ended.enter_context(folder.slot())
        with folder.slot() as third:
            ended.close()
            with folder.slot() as fourth:
                assert " ".join(map(gpu_of, (first, second, third, fourth))) == expected


@pytest.mark.parametrize(
    ("devices", "gpus", "asked"),
    [("cuda cuda", 1, 1), ("auto auto", 4, 1), ("auto " * 20, 2, 0.25), ("auto", 0, 0), ("cpu cpu", 2, 0)],
)
def test_ray_is_asked_for_the_gpus_that_the_jobs_can_use(devices, gpus, asked):
    assert ray_gpus(devices.split(), 1, {"CPU": 8, "GPU": gpus}) == asked


def test_two_sweeps_cannot_share_a_folder(capfd):
    Path("out/.sweep").mkdir(parents=True)
    with filelock.FileLock("out/.sweep/lock"):
        assert sweep("seed=0,1") == 2
    assert "Another sweep is running" in capfd.readouterr().err


@pytest.mark.slow
def test_a_users_file_can_hold_the_grid_and_name_the_folders(capfd):
    hydra = {"sweep": {"subdir": "gamma ${algo.gamma}"}, "sweeper": {"params": {"algo.gamma": "0.5,0.6"}}}
    Path("grid.yaml").write_text(yaml.safe_dump({"hydra": hydra}))
    job = [override for override in JOB if override != "algo=a2c"]
    arguments = ["train", "-m", "-cn", "grid.yaml", *job, "algo.n_steps=64", "hydra.sweep.dir=out"]
    assert exit_status(arguments) == 0
    assert [config(f"gamma {gamma}")["algo"]["gamma"] for gamma in (0.5, 0.6)] == [0.5, 0.6]
    assert exit_status([*arguments, "seed=1"]) == 2
    assert "holds a run with other settings: seed" in capfd.readouterr().err


def test_jobs_that_share_a_composition_get_what_hydra_would_compose():
    composer = Composer()
    config = composer.compose(["hydra/output=sweep", "seed=0,1"], RunMode.MULTIRUN)
    planner = JobPlanner(composer, config, SweepFolder("out"), remote=False, search=False)
    for seed in ("seed=3", "seed=12", "++seed=5"):
        overrides = ["env=cartpole", seed, "total_steps=${seed}"]
        job, expected = planner._composed(overrides), composer.loader.load_sweep_config(config, overrides)
        assert OmegaConf.to_container(job.config) == OmegaConf.to_container(expected)
        assert job.values["total_steps"] == int(seed.partition("=")[2])
    assert len(planner._composed_configs) == 1


@pytest.mark.slow
def test_each_job_is_a_wandb_run_in_the_sweeps_group(monkeypatch, tmp_path):
    for name, value in {"HOME": tmp_path, "WANDB_MODE": "offline", "WANDB_X_DISABLE_STATS": "true"}.items():
        monkeypatch.setenv(name, str(value))
    assert sweep("seed=0,1", "logger=wandb") == 0
    options = [config(job)["logger"]["wandb"] for job in (0, 1)]
    assert [(each["group"], each["name"]) for each in options] == [("out", "out/0"), ("out", "out/1")]
    logs = [file.name for job in (0, 1) for file in Path(f"out/{job}/wandb").glob("offline-run-*/*.wandb")]
    assert logs == [f"run-{info(job)['id']}.wandb" for job in (0, 1)] and len(set(logs)) == 2


@pytest.mark.slow
def test_a_signal_saves_the_running_job_and_starts_no_other(alone, capfd):
    overrides = ("seed=1", "env.kwargs.fault=terminate,none")
    assert sweep(*overrides) == 128 + signal.SIGTERM
    assert statuses(capfd.readouterr().out) == ["interrupted", "not started"]
    assert 0 < info(0)["steps"] < 60
    assert sweep(*overrides) == 0
    assert "Continuing from step" in capfd.readouterr().err
    assert episodes(0) == episodes(1) == alone


@pytest.mark.slow
def test_joblib_isolates_jobs_in_reused_workers_and_saves_on_ctrl_c(alone, capfd):
    overrides = ["seed=1", "env.kwargs.fault=crash,none,error,ctrl_c"]
    command = [*GRAPHHER, "-m", *JOB, *overrides, "hydra/launcher=parallel", "hydra.launcher.n_jobs=2"]
    done = subprocess.run(
        [*command, "hydra.sweep.dir=out"], capture_output=True, text=True, start_new_session=True, timeout=300
    )
    assert done.returncode == 128 + signal.SIGINT, done.stderr
    assert statuses(done.stdout) == ["failed", "finished", "failed", "interrupted"]
    assert "[3] algorithm" in done.stderr and "Traceback" not in done.stderr
    assert list(Path("out/3/checkpoints").iterdir())
    assert sweep(*overrides) == 0
    assert statuses(capfd.readouterr().out) == ["finished", "skipped", "finished", "finished"]
    assert [episodes(job) for job in range(4)] == [alone] * 4


@pytest.mark.parametrize(("jobs", "cores_per_job", "size"), [(20, 1, 8), (20, 3, 2), (3, 1, 3), (20, 16, 1)])
def test_joblib_does_not_oversubscribe_the_cores(jobs, cores_per_job, size, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    assert pool_size(jobs, cores_per_job) == size


@pytest.mark.slow
def test_submitit_requeues_a_preempted_job_and_relays_errors(alone, capfd):
    assert sweep("seed=1", "env.kwargs.fault=preempt,error", "hydra/launcher=submitit_local") == 1
    out, err = capfd.readouterr()
    assert statuses(out) == ["finished", "failed"] and "the cable snapped" in err
    assert any("Continuing from step" in log.read_text() for log in Path("out/.submitit").rglob("*.err"))
    assert episodes(0) == alone


@pytest.mark.slow
def test_a_job_with_a_damaged_file_is_reported_and_the_others_go_on(capfd):
    assert sweep("seed=0") == 0
    for job, (name, text) in enumerate([("metrics.csv", "a;b\n1;2\n"), ("config.yaml", "a: [\n"), ("config.yaml", "")]):
        shutil.copytree("out/0", f"out/{job + 1}")
        for file, old, new in (("config.yaml", "seed: 0", "seed: {}"), ("run.json", "seed=0", "seed={}")):
            path = Path(f"out/{job + 1}", file)
            path.write_text(path.read_text().replace(old, new.format(job + 1)))
        Path(f"out/{job + 1}", name).write_text(text)
    Path("out/4").mkdir()
    Path("out/4/run.json").write_text("{")
    capfd.readouterr()

    assert sweep("seed=0,1,2,3,4") == 1
    out, err = capfd.readouterr()
    assert statuses(out) == ["skipped", "failed", "failed", "failed", "finished"]
    assert all(name in out for name in ("out/1/metrics.csv", "out/2/config.yaml", "out/3/config.yaml"))
    assert "out/4/run.json" in err and config(5)["seed"] == 4
    assert Path("out/2/config.yaml").read_text() == "a: [\n"


def test_a_signal_stops_a_sweep_that_is_still_composing_its_jobs(monkeypatch, capfd):
    composed, compose = [], JobPlanner._composed

    def compose_and_signal(planner, overrides):
        composed.append(compose(planner, overrides))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(JobPlanner, "_composed", compose_and_signal)
    assert sweep("seed=range(1000)") == 128 + signal.SIGTERM
    assert len(composed) == 1
    assert "SIGTERM: waiting for the running jobs" in capfd.readouterr().err
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_second_signal_ends_a_sweep_whose_env_hangs(capfd):
    assert sweep("env.kwargs.fault=hang,none") == 128 + signal.SIGTERM
    out, err = capfd.readouterr()
    assert statuses(out) == ["interrupted", "not started"]
    assert "A second one ends them" in err and "Stopped at once" in err
    with RunFolder("out/0").locked():  # Its process is gone.
        pass
