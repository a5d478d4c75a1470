"""Whatever goes wrong, the run says what and where, and keeps its last good checkpoint."""

import contextlib
import resource
import shutil
from pathlib import Path

import pytest
from tiny_runs import FAULTY, assert_same_run, contents, info, resume, tiny, train, trained

from graphher_cli.cli.main import exit_status
from graphher_cli.runs.folder import RunFolder

HER = tiny("Point", "her", "ddpg", FAULTY, "scene=null")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone") / "run", HER)


@pytest.fixture(scope="module")
def shorter(tmp_path_factory):
    """With checkpoints at steps 40 and 80."""
    return trained(tmp_path_factory.mktemp("shorter") / "run", HER, "total_steps=80")


@pytest.fixture
def run(shorter):
    return Path(shutil.copytree(shorter, "run"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@contextlib.contextmanager
def files_limited_to(size):
    """The system refuses to write more, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# After the first, each fault comes in a run that has resumed at step 40 and replayed 6 steps of each env.
FAULTS = [
    ("raise:23", 44, "RuntimeError: the gearbox jammed"),
    ("exit:9", 44, "called sys.exit()"),
    ("nan_reward:9", 44, "NaN or infinite reward"),
    ("nan_observation:9", 44, "NaN or infinite observation"),
    ("nan_observation:14", 54, "NaN or infinite observation"),  # an episode's last
]


def test_a_faulty_env_fails_the_run_with_the_step_and_the_cause(alone, monkeypatch, capsys):
    for fault, step, cause in FAULTS:
        monkeypatch.setenv("TOY_FAULT", fault)
        assert train("run", HER) == 1
        message = capsys.readouterr().err.partition("error: ")[2]
        assert f"failed at step {step}" in message and cause in message and "from step 40" in message
        assert len(message.splitlines()) == 3
        assert (info("run")["status"], info("run")["steps"]) == ("failed", step) and cause in info("run")["error"]
        assert "Traceback" in Path("run/error.log").read_text()
    monkeypatch.delenv("TOY_FAULT")
    assert resume("run") == 0
    assert_same_run("run", alone)
    assert info("run")["error"] is None and not Path("run/error.log").exists()


def test_a_nan_reward_in_an_evaluation_fails_the_run(monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "nan_reward:2")
    assert train("run", tiny(), "env.kwargs.faulty=evaluation") == 1
    assert (info("run")["status"], info("run")["steps"], info("run")["last_eval"]["step"]) == ("failed", 80, 40)
    assert "NaN or infinite reward in an evaluation" in info("run")["error"]


@pytest.mark.parametrize(("buffer", "algo"), [("rollout", "ppo"), ("her", "ddpg"), ("replay", "sac"), ("her", "dqn")])
def test_nan_weights_fail_the_run_and_are_never_saved(buffer, algo, capsys):
    assert train("run", tiny("Point", buffer, algo, "algo.learning_rate=1e38", "checkpoint.every=10")) == 1
    assert "algo.learning_rate" in capsys.readouterr().err
    assert info("run")["status"] == "failed" and "NaN" in info("run")["error"]
    if state := RunFolder("run").load_checkpoint(pytest.fail):
        assert all(values.isfinite().all() for values in state["model"]["parameters"]["policy"].values())


@pytest.mark.parametrize(("buffer", "algo"), [("rollout", "a2c"), ("her", "ddpg"), ("replay", "sac")])
def test_an_infinite_loss_fails_the_run_even_if_the_weights_stay_finite(buffer, algo):
    # The squared error overflows float32, and its gradient does not.
    assert train("run", tiny("Point", buffer, algo, "+pipeline.learner.reward_scale.scale=1e25")) == 1
    assert info("run")["status"] == "failed" and "_loss has become inf" in info("run")["error"]
    assert "or the rewards" in info("run")["error"]
    assert not Path("run/models/best.npz").exists()


def test_a_full_disk_fails_the_run_and_leaves_the_checkpoints_whole(run, alone, capsys):
    before = contents(run / "checkpoints")
    with files_limited_to(max(path.stat().st_size for path in (run / "models").iterdir()) + 1000):
        status = resume(run, "total_steps=120")
    assert status == 1
    assert "failed at step 120: OSError" in capsys.readouterr().err
    assert info(run)["status"] == "failed"
    assert contents(run / "checkpoints") == before
    assert resume(run) == 0
    assert_same_run(run, alone)


def test_a_disk_that_is_full_from_the_start_spoils_nothing(alone, capsys):
    with files_limited_to(100):
        status = train("run", HER)
    assert status == 1
    assert "failed at step 0: OSError" in capsys.readouterr().err
    assert_same_run(trained("run", HER), alone)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:2000])])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, run, alone, capsys):
    damage(RunFolder(run).checkpoints()[0])
    assert resume(run, "total_steps=120") == 0
    printed = capsys.readouterr().err
    assert "warning: Checkpoint step-000000000080.npz is damaged" in printed and "from step 40" in printed
    assert_same_run(run, alone)


@pytest.mark.parametrize(("damage", "word"), [(flip_a_bit, "damaged"), (Path.unlink, "gone")])
def test_without_a_whole_checkpoint_the_run_is_not_started_over(damage, word, run, capsys):
    for path in RunFolder(run).checkpoints():
        damage(path)
    before = contents(run)
    assert resume(run, "total_steps=120") == 2
    assert f"is {word}, so the run cannot go on" in capsys.readouterr().err
    assert contents(run) == before
    assert exit_status(["eval", "run", "episodes=1"]) == 0


def test_resume_mends_a_damaged_model(run, shorter, capsys):
    flip_a_bit(run / "models" / "best.npz")
    assert exit_status(["eval", "run"]) == 2
    assert "graphher resume writes it again" in capsys.readouterr().err
    assert resume(run) == 0
    assert_same_run(run, shorter)


def test_an_edit_of_config_yaml_is_refused_like_any_other_change(run, capsys):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("net_arch: [8]", "net_arch: [9]"))
    before = contents(run)
    assert resume(run, "total_steps=120") == 2
    assert "policy.net_arch ([8] there, [9] here)" in capsys.readouterr().err
    assert contents(run) == before


def test_a_logger_that_fails_does_not_stop_training(run, alone, capsys):
    (run / "tensorboard").write_text("a file where its folder should be")
    assert resume(run, "total_steps=120", "logger=tensorboard") == 0
    assert "TensorBoard logger failed" in capsys.readouterr().err
    assert_same_run(run, alone)
