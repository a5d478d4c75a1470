import errno
import json
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny_runs import assert_same_run, contents, info, resume, rows, same_weights, tiny, train, trained, weights

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.errors import UsageError
from graphher_cli.runs.files import output_file, to_json
from graphher_cli.runs.folder import RunFolder

SHORT = tiny("Point", "her", "ddpg", "total_steps=40")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("original") / "run", tiny())


@pytest.fixture
def finished(original):
    """A run of 120 steps, with checkpoints at 80 and 120."""
    return Path(shutil.copytree(original, "run"))


def remove(run, patterns):
    for path in [path for pattern in patterns.split() for path in run.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    "lost",
    [
        "checkpoints models/latest.npz",
        "checkpoints/* models/best.npz",
        "checkpoints models",
        "checkpoints models *.csv",
        "run.json",
        "run.json config.yaml checkpoints",
    ],
)
def test_a_run_that_has_lost_files_is_never_started_again(finished, lost):
    remove(finished, lost)
    before = contents(finished)
    assert resume(finished) == resume(finished, "total_steps=200") == train(finished, tiny()) == 2
    assert contents(finished) == before


@pytest.mark.parametrize("trace", ["models/best.npz", "episodes.csv", "metrics.csv"])
def test_any_one_file_counts_as_progress(finished, trace):
    kept = (finished / trace).read_bytes()
    remove(finished, "checkpoints models/* *.csv")
    (finished / trace).write_bytes(kept)
    RunFolder(finished).write_info(info(finished) | {"status": "running", "steps": 0})
    assert resume(finished) == 2
    assert (finished / trace).read_bytes() == kept


def test_what_a_run_wrote_after_its_last_checkpoint_is_kept(finished, original):
    remove(finished, "checkpoints/*120.npz")
    RunFolder(finished).write_info(info(finished) | {"status": "running"})
    assert resume(finished) == 0
    assert_same_run(finished, original)
    kept = finished / "superseded" / "1"
    assert (kept / "latest.npz").read_bytes() == (original / "models" / "latest.npz").read_bytes()
    for log in ("episodes", "metrics"):
        assert rows(kept, log) == [row for row in rows(original, log) if int(row["step"]) > 80] != []


def test_a_run_that_fails_before_its_first_checkpoint_starts_again_and_keeps_what_it_wrote(original, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_checkpoint", lambda *_, **__: 1 / 0)
        assert train("run", tiny()) == 1
    written = {name: Path("run", name).read_bytes() for name in ("episodes.csv", "error.log", "models/best.npz")}
    assert resume("run") == 0
    assert_same_run("run", original)
    assert {name: Path("run/superseded/1", Path(name).name).read_bytes() for name in written} == written
    assert not Path("run/error.log").exists()


@pytest.mark.parametrize(
    "files", [".lock", "error.log", "run.json", ".lock config.yaml", ".lock models/best.npz", "checkpoints/mine.pt"]
)
def test_someone_elses_files_are_never_written_to(files):
    for path in (Path("run", name) for name in files.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("" if path.name == ".lock" != files else "mine")
    before = {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}
    assert train("run", SHORT) == 2
    assert {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")} == before


def test_a_run_that_died_before_it_wrote_run_json_leaves_its_folder_free():
    folder = RunFolder("run")
    with folder.locked():
        assert folder.is_free()
        folder.begin()
        folder.write_config({"seed": 0})
    assert folder.is_free()


def test_a_run_holds_these_files_and_facts():
    run = trained("run", tiny(), "checkpoint.every=20")
    assert {str(path.relative_to(run)) for path in run.rglob("*.*")} - {".lock"} == {
        *("config.yaml", "run.json", "metrics.csv", "episodes.csv", "models/best.npz", "models/latest.npz"),
        *("checkpoints/step-000000000100.npz", "checkpoints/step-000000000120.npz"),
    }
    facts = info(run)
    assert (facts["format_version"], facts["status"], facts["steps"]) == (2, "finished", 120)
    assert facts["last_eval"]["step"] == 120 and {"train_seconds", "checkpoint_seconds", "git_commit"} <= set(facts)
    assert {"python", "torch", "mujoco", "graphher"} <= set(facts["versions"])
    assert facts["command"] == ["graphher", "train", *tiny(), "checkpoint.every=20", "run_dir=run"]


def test_a_checkpoints_size_follows_the_data_not_the_capacity():
    runs = (trained(f"run{size}", SHORT, f"algo.buffer_size={size}") for size in (100, 5_000_000))
    small, large = (RunFolder(run).checkpoints()[0].stat().st_size for run in runs)
    assert large < 1.01 * small


@pytest.mark.parametrize("name", ["my runs/a,b=c [1] (née *)", "it's 1e3", "007"])
def test_a_path_may_hold_any_character(name, capsys):
    assert trained(name, SHORT).is_dir()
    assert resume(name, "total_steps=50") == exit_status(["eval", name, "episodes=1"]) == 0
    assert train("next", SHORT, f"init_from={name}", "total_steps=2") == 0
    assert f"Run: {name}" in capsys.readouterr().out


def test_a_folder_with_other_files_is_not_taken_but_a_launchers_is(capsys):
    Path("run").mkdir()
    Path("run/slurm-1.out").touch()
    Path("run/thesis.tex").touch()
    assert train("run", SHORT) == train("run/thesis.tex", SHORT) == 2
    assert capsys.readouterr().err.count("holds other files") == 2
    assert train("run/thesis.tex/inner", SHORT) == 2
    Path("run/thesis.tex").unlink()
    assert train("run", SHORT) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format_version": 3}), "Upgrade graphher"),
        (json.dumps({"format_version": 1}), "is damaged"),
        ('{"format_ver', "is damaged"),
    ],
)
def test_a_newer_or_damaged_run_json_is_refused_by_every_command(text, message, capsys):
    Path("run").mkdir()
    Path("run/run.json").write_text(text)
    assert resume("run") == exit_status(["eval", "run"]) == train("run", SHORT) == 2
    assert capsys.readouterr().err.count(message) == 3
    with pytest.raises(UsageError, match=re.escape(message)):
        graphher_cli.load("run")


def test_a_missing_best_model_is_named_and_written_again(finished, capsys):
    run = finished
    best = weights(run, "best")
    (run / "models" / "best.npz").unlink()
    assert exit_status(["eval", "run", "episodes=1"]) == 2
    assert re.search(r"best.npz' is missing.*model=latest", capsys.readouterr().err)
    assert exit_status(["eval", "run", "episodes=1", "model=latest"]) == resume(run) == 0
    assert same_weights(weights(run, "best"), best)


def test_a_run_that_was_never_evaluated_offers_its_latest_model_as_the_best():
    run = trained("run", SHORT, "eval.episodes=0")
    assert same_weights(weights(run, "best"), weights(run, "latest"))


def test_json_holds_no_nan_or_infinity():
    value = {"return": [math.nan, np.float32("inf"), np.int64(3), np.array([0.1, -np.inf])], "note": "NaN"}
    assert to_json(value) == '{"return": [null, null, 3, [0.1, null]], "note": "NaN"}'
    RunFolder(".").write_info({"score": math.nan})
    assert info(".")["score"] is None


def test_a_held_lock_is_named():
    refusal = pytest.raises(UsageError, match=r"Another process .* lock 'run/\.lock'")
    with RunFolder("run").locked(), refusal, RunFolder("run").locked():
        pass


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_the_lock_of_another_host_is_named_with_its_owner(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    Path("run").mkdir()
    Path("run/.lock").write_text("4242\nnode-17\n")
    message = r"'run/\.lock' belongs to process 4242 on node-17. If that process has ended, delete the file"
    with pytest.raises(UsageError, match=message), RunFolder("run").locked():
        pass
    Path("run/.lock").unlink()
    with RunFolder("run").locked():
        assert Path("run/.lock").read_text().split()[0] == str(os.getpid())


def test_a_broken_link_above_a_new_run_is_refused():
    Path("runs").symlink_to("unmounted/scratch")
    with pytest.raises(UsageError, match=r"Cannot create 'runs/point/today'.*Set run_dir"):
        RunFolder.create(Path("runs/point"), "today")


def test_an_output_path_that_the_system_rejects_is_refused():
    with pytest.raises(UsageError, match="Cannot write"), output_file(Path("x" * 300 + ".onnx"), ".onnx"):
        pass


def test_an_output_on_a_read_only_disk_is_refused(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "touch", refuse)
    monkeypatch.setattr(Path, "unlink", refuse)  # Linux says so even of a file that does not exist.
    with pytest.raises(UsageError, match="Read-only file system"), output_file(Path("policy.onnx"), ".onnx"):
        pass
