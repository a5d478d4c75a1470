"""A stopped run goes on to the result of one left alone."""

import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_runs import (
    FAULTY,
    assert_logs_agree,
    assert_same_run,
    contents,
    info,
    resume,
    rows,
    same_weights,
    tiny,
    train,
    trained,
    weights,
)

from graphher_cli.runs.folder import RunFolder
from graphher_cli.training import signals, trainer

HER = tiny("Point", "her", "ddpg", FAULTY, "scene=null")
SCHEDULES = ("algo.final_learning_rate=0", "algo.final_log_std=-1", "algo.final_gamma=0.5")
HISTORY = ("pipeline.env.frame_stack={frames:2}", "pipeline.env.time_feature={}")
CASES = {
    "rollout": tiny("Point", "rollout", "ppo", *SCHEDULES, *HISTORY),
    "rollout-sde": tiny("Point", "rollout", "a2c", "algo.use_sde=true", "n_envs=1"),
    "graph": tiny("Springs", "graph", "ppo"),
    "replay": tiny("Point", "replay", "sac", "algo.n_steps=2", *HISTORY),
    "replay-by-episode": tiny("Point", "replay", "td3", "n_envs=1", "algo.train_freq=[1,episode]"),
    "her": tiny("Point", "her", "ddpg", "policy.actor_averaging=0.1", "buffer.priority_share=0.5"),
    "her-dqn": tiny("Point", "her", "dqn", "algo.target_update_interval=14", "algo.exploration_fraction=0.8"),
    "her-tqc": tiny("Point", "her", "tqc", "buffer.relabel=episode_end"),
    "her-graph": tiny("Springs", "her", "td3"),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone") / "run", HER)


@pytest.fixture
def run(alone):
    return Path(shutil.copytree(alone, "run"))


@pytest.fixture
def stop(monkeypatch):
    """Trains in "run" until an env's `fault`, and gives the exit status."""

    def until(fault, overrides):
        with monkeypatch.context() as patch:
            patch.setenv("TOY_FAULT", fault)
            return train("run", overrides)

    return until


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_signal_and_a_crash_leave_no_trace_in_the_result(case, stop):
    overrides = [*CASES[case], FAULTY, "scene=null"]
    assert stop("SIGTERM:23", overrides) == 143
    assert_logs_agree("run")
    assert stop("raise:25", overrides) == 1
    assert_logs_agree("run")
    assert resume("run") == 0
    assert_same_run("run", trained("alone", overrides))


TAKES = {
    **dict.fromkeys(("ppo", "a2c"), ("box", "grid", "discrete", "choices", "bits")),
    **dict.fromkeys(("ddpg", "td3", "sac", "tqc"), ("box", "grid")),
    "dqn": ("discrete",),
}


@st.composite
def sampled_runs(draw):
    algo = draw(st.sampled_from(sorted(TAKES)))
    observes = draw(st.sampled_from(["box", "grid", "bytes", "discrete", "choices", "bits", "nested"]))
    spaces = f"env.kwargs={{observes:{observes},takes:{draw(st.sampled_from(TAKES[algo]))}}}"
    buffer = "rollout" if algo in ("ppo", "a2c") else "replay"
    common = tiny("Sampled", buffer, algo, FAULTY, f"n_envs={draw(st.integers(1, 2))}", "total_steps=80")
    return [*(word for word in common if word != "env.kwargs.discrete=true"), spaces]


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(sampled_runs(), st.sampled_from(["SIGTERM", "raise"]), st.integers(1, 30))
def test_a_run_that_stops_anywhere_resumes_to_the_whole_one(overrides, fault, step):
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOY_FAULT", f"{fault}:{step}")
            assert train(run, overrides) == (1 if fault == "raise" else 143)
        assert resume(run) == 0
        assert_same_run(run, trained(Path(scratch, "whole"), overrides))


def test_another_seed_gives_another_run(alone):
    other = trained("other", HER, "seed=1")
    assert rows(other, "episodes") != rows(alone, "episodes")
    assert not same_weights(weights(other), weights(alone))


@pytest.mark.slow
def test_workers_give_the_same_run_also_overlapped_and_after_one_dies(stop, capsys):
    overrides = [*HER, "algo.overlap=true", "env.per_env_kwargs=[{},{faulty:true}]"]
    assert stop("SIGKILL:33", [*overrides, "workers=true"]) == 1
    assert "failed at step 64: The worker of env 1 was killed by signal 9" in capsys.readouterr().err
    assert info("run")["status"] == "failed"
    assert resume("run") == 0
    assert_same_run("run", trained("alone", overrides))


def test_each_signal_saves_and_the_same_command_continues(stop, alone, monkeypatch, capsys):
    monkeypatch.setattr(signals, "ECHO_SECONDS", 3600)  # both envs send it
    # A resumed env first replays its unfinished episode, which counts toward its fault.
    for name, step in (("SIGINT", 20), ("SIGTERM", 40), ("SIGUSR1", 50), ("SIGUSR2", 60)):
        number = getattr(signal, name)
        handler = signal.getsignal(number)
        assert stop(f"{name}:9", HER) == 128 + number
        assert f"{name}: saved at step {step}. To continue: graphher resume run" in capsys.readouterr().err
        assert (info("run")["status"], RunFolder("run").checkpoint_step()) == ("interrupted", step)
        assert signal.getsignal(number) == handler
    assert_same_run(trained("run", HER), alone)


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_repeated_signal_does_not_wait(name, status, stop, alone, monkeypatch, capsys):
    monkeypatch.setattr(signals, "ECHO_SECONDS", 0)
    monkeypatch.setattr(signals, "GRACE_SECONDS", 3600)
    assert stop(f"{name}+{name}:23", HER) == status
    assert capsys.readouterr().err.count(f"{name}: stopping once the run is saved. Send it again") == 1
    assert (info("run")["status"], RunFolder("run").checkpoint_step()) == ("interrupted", 40)
    assert_same_run(trained("run", HER), alone)


def test_a_signal_does_not_wait_for_a_slow_rollout(stop, monkeypatch):
    monkeypatch.setattr(trainer, "SLOW_ROLLOUT_SECONDS", 0)
    overrides = tiny("Point", "rollout", "ppo", FAULTY)
    assert stop("SIGTERM:39", overrides) == 143
    assert info("run")["steps"] == 60  # the start of the rollout that the signal came in
    assert_same_run(trained("run", overrides), trained("alone", overrides))


@pytest.mark.parametrize(("fault", "step"), [("SIGTERM:2", 80), ("SIGTERM:3", 120)])
def test_an_evaluation_that_a_signal_cuts_short_is_done_again(fault, step, stop, alone):
    overrides = tiny("Point", "her", "ddpg", "scene=null", "env.kwargs.faulty=evaluation")
    assert stop(fault, overrides) == 143
    assert (info("run")["steps"], info("run")["last_eval"]["step"]) == (step, step - 40)
    assert resume("run") == 0
    assert_same_run("run", alone)


def test_checkpoints_follow_the_clock_too(stop):
    assert stop("raise:18", [*HER, "checkpoint.every=null", "checkpoint.seconds=1e-9", "checkpoint.keep=3"]) == 1
    assert [int(path.stem[5:]) for path in RunFolder("run").checkpoints()] == [30, 20, 10]


def test_a_moved_run_extends_to_the_result_of_a_longer_one(alone):
    trained("first", HER, "total_steps=80").rename("moved")
    assert resume("moved", "total_steps=1.2e2") == 0
    assert_same_run("moved", alone)


def test_a_finished_run_is_left_as_it_is(run, capsys):
    before = contents(run)
    assert train(run, HER) == resume(run) == 0
    assert "has finished" in capsys.readouterr().err
    assert contents(run) == before


def test_what_may_differ_is_taken_and_stored(stop, alone):
    assert stop("SIGTERM:13", [*HER, "total_steps=1000"]) == 143
    changes = ("checkpoint.every=10", "device=auto", "env.max_nodes=9", "eval.workers=1", "logger=csv")
    assert resume("run", "total_steps=80", *changes) == 0
    assert RunFolder("run").read_config()["checkpoint"]["every"] == 10
    assert train("run", HER, "++pass_mark={success_rate:0.123}") == 0
    assert RunFolder("run").read_config()["pass_mark"]["success_rate"] == 0.123
    assert_same_run("run", alone)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed (0 there, 1 here)"),
        ("algo.gamma=0.5", "algo.gamma"),
        ("env.kwargs.size=3", "env.kwargs.size"),
        ("threads=2", "threads"),
        ("total_steps=50", "already done 120 steps"),
    ],
)
def test_other_changes_are_refused_and_nothing_is_written(run, change, named, capsys):
    before = contents(run)
    assert train(run, HER, change) == resume(run, change) == 2
    assert capsys.readouterr().err.count(named) == 2
    assert contents(run) == before


def test_keys_that_an_older_run_lacks_are_no_difference(run):
    folder = RunFolder(run)
    config, checkpoint = folder.read_config(), folder.load_checkpoint(pytest.fail)
    del config["eval"]["in_training_env"], checkpoint["config"]["eval"]["in_training_env"]
    folder.write_config(config)
    folder.save_checkpoint(120, checkpoint, keep=2)
    assert train(run, HER, "total_steps=130", "eval.in_training_env=true") == 2
    assert train(run, HER, "total_steps=130", "algo.overlap=true") == 2
    assert train(run, HER, "total_steps=130", "algo.overlap=null") == 0


def test_a_second_process_on_the_folder_is_refused(run, capsys):
    before = contents(run)
    with RunFolder(run).locked():
        assert resume(run, "total_steps=200") == 2
    assert "Another process is training" in capsys.readouterr().err
    assert contents(run) == before


def test_env_kwargs_come_back_from_config_yaml_as_they_were():
    overrides = [*HER, "total_steps=20", "env.kwargs.options={1:'1e6',top:inf,name:'né',flag:'no'}"]
    options = RunFolder(trained("run", overrides)).read_config()["env"]["kwargs"]["options"]
    assert options == {1: "1e6", "top": float("inf"), "name": "né", "flag": "no"}
    assert train("run", overrides, "total_steps=30") == 0


def test_init_from_starts_a_new_run_from_the_weights(run, stop, capsys):
    run.rename("source")
    overrides = [*HER, "init_from=source", "seed=5", "algo.learning_starts=1000"]
    assert stop("SIGTERM:13", overrides) == 143
    assert same_weights(weights("run"), weights("source", "best"))
    assert rows("run", "episodes")[0]["step"] == "14"
    assert train("wider", overrides, "policy.net_arch=[9]") == 2
    assert "do not fit" in capsys.readouterr().err
    shutil.rmtree("source")
    assert resume("run") == 0


def test_an_env_that_ignores_its_seed_has_its_episode_closed(stop, capsys):
    assert stop("SIGTERM:23", [*HER, "env.kwargs.noisy=true"]) == 143
    assert resume("run") == 0
    assert "Env 0, 1 did not repeat its steps" in capsys.readouterr().err
    closed = [
        (e["env"], e["length"], e["truncated"], e["success"]) for e in rows("run", "episodes") if e["step"] == "50"
    ]
    assert closed == [("0", "4", "1", "0"), ("1", "4", "1", "0")]
    assert_logs_agree("run")


@pytest.mark.slow
@pytest.mark.parametrize(("buffer", "algo", "saved"), [("graph", "ppo", 12), ("replay", "td3", 10)])
def test_a_run_that_outgrew_its_padding_resumes_to_one_that_had_room(buffer, algo, saved, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "SLOW_ROLLOUT_SECONDS", 0)
    overrides = tiny("Growing", buffer, algo, "env.per_env_kwargs=[{grows:true}]", "env.max_edges=20", "total_steps=48")
    overrides += ["algo.n_steps=6", "algo.batch_size=6"] if algo == "ppo" else ["checkpoint.every=10"]
    assert train("run", overrides, "env.max_nodes=9") == 2  # on each env's eighth step, within a rollout
    assert f"To continue from step {saved}: graphher resume run env.max_nodes=20" in capsys.readouterr().err
    assert info("run")["status"] == "interrupted"
    assert resume("run", "env.max_nodes=3") == 2  # too small even for the episode so far
    assert resume("run", "env.max_nodes=20") == 0
    assert_same_run("run", trained("roomy", overrides, "env.max_nodes=20"))


def test_a_run_leaves_the_callers_thread_count_alone():
    trained("run", HER, "threads=2", "total_steps=20")
    assert torch.get_num_threads() == 1
