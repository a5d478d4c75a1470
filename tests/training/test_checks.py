"""`check` runs training's own path, and judges sizes before it builds anything large."""

import weakref

import gymnasium
import numpy as np
import pytest
from tiny_runs import tiny
from toy_run_envs import Point

from graphher_cli.buffers import table
from graphher_cli.cli.main import exit_status
from graphher_cli.config.request import Request
from graphher_cli.pipelines import Piece
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training import memory
from graphher_cli.training.building import build_envs, build_model
from graphher_cli.training.checks import check
from graphher_cli.training.snapshot import get_model_state, set_model_state

IMAGES = tiny("Sampled", "replay", "td3", "env.kwargs.observes=image", "algo.buffer_size=1000000")


def checked(capsys, *overrides):
    """The exit status, and all that was printed."""
    return exit_status(["check", *overrides]), "".join(capsys.readouterr())


@pytest.fixture
def four_gigabytes(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 4e9)


class Brittle(Piece):
    """Fails in one part of training only."""

    def __init__(self, when: str):
        super().__init__()
        self.when = when

    def forward(self, batch, call):
        if self.when == ("learning" if call.learning else "exploring" if call.exploring else "evaluating"):
            raise RuntimeError(f"broke while {self.when}")
        return batch


@pytest.mark.parametrize(("buffer", "algo"), [("rollout", "ppo"), ("her", "ddpg")])
@pytest.mark.parametrize("when", ["learning", "evaluating"])
def test_what_fails_only_in_an_update_or_an_evaluation_is_refused(buffer, algo, when, capsys):
    piece = f"+pipeline.input.brittle={{_target_:{__name__}.Brittle,when:{when}}}"
    status, printed = checked(capsys, *tiny("Point", buffer, algo), piece)
    assert status == 2 and f"broke while {when}" in printed


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("nan_reward", "NaN or infinite reward"), ("nan_observation", "NaN or infinite observation"), ("exit", "exit()")],
)
def test_what_would_fail_a_run_fails_the_check(fault, cause, monkeypatch, capsys):
    monkeypatch.setenv("TOY_FAULT", f"{fault}:50")
    status, printed = checked(capsys, *tiny("Point", "rollout", "ppo"), "env.kwargs.faulty=true")
    assert status == 2 and cause in printed


class Tolerant(Point):
    """Its reward needs an object from the info, which no checkpoint can hold."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        tolerance = 0.4 if info is None else info["tolerance"].radius
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < tolerance).astype(np.float32) - 1

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"tolerance": Tolerance()}


class Tolerance:
    radius = 0.4


gymnasium.register("Tolerant-v0", Tolerant, max_episode_steps=7)


def test_an_info_that_no_checkpoint_can_hold_is_refused_by_key(capsys):
    status, printed = checked(capsys, *tiny("Tolerant"))
    assert status == 2 and "tolerance" in printed


def test_each_kind_of_training_env_is_tried(capsys):
    status, printed = checked(capsys, *tiny(), "env.per_env_kwargs=[{},{size:3}]")
    assert status == 2 and "shape (3,)" in printed


def test_an_env_that_ignores_its_seed_is_named(capsys):
    status, printed = checked(capsys, *tiny(), "env.kwargs.noisy=true")
    assert status == 0 and "the env ignores its seed" in printed


def test_a_buffer_counts_the_steps_that_the_run_will_store(four_gigabytes, capsys):
    status, printed = checked(capsys, *IMAGES, "total_steps=500")
    megabytes = float(printed.partition("replay, ")[2].partition(" MB for the run's 500 steps")[0])
    assert status == 0 and 1 < megabytes / (500 * 96 * 96 * 3 / 1e6) < 1.3  # an episode also stores its last image


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([*IMAGES, "total_steps=1000000"], "algo.buffer_size"),
        ([*IMAGES, "algo.batch_size=100000"], "algo.batch_size"),
        ([*IMAGES, "policy.net_arch=[16000]"], "policy.net_arch"),
        (tiny("Sampled", "rollout", "ppo", "env.kwargs.observes=image", "n_envs=16000"), "algo.n_steps or n_envs"),
        (tiny("Growing", "graph", "ppo", "env.max_edges=100000000"), "n_envs, env.max_nodes or env.max_edges"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_by_key(overrides, key, four_gigabytes, capsys):
    status, printed = checked(capsys, *overrides)
    assert status == 2 and f"has 4.0 GB for it. Lower {key}." in printed


@pytest.mark.slow
def test_restoring_frees_the_checkpoints_buffer_as_it_copies_it(monkeypatch):
    monkeypatch.setattr(table, "PART_BYTES", 2**18)
    overrides = [*IMAGES, "env.kwargs.observes=long", "algo.learning_starts=1000"]
    with check(Request.parse(overrides).draft()) as run:
        settings = run.settings
        first, second = (
            build_model(settings, build_envs(settings, run.task.interface, run.task.rule), run.input_pipeline, "cpu")
            for _ in range(2)
        )
    first.learn(300)
    RunFolder(".").save_checkpoint(300, get_model_state(first), keep=2)
    state = RunFolder(".").load_checkpoint(pytest.fail)
    parts = [weakref.ref(part) for part in state["buffer"]["store"]["table"][0]["parts"]]
    alive, append = [], table.Ring.append

    def counting_append(*given):
        alive.append(sum(part() is not None for part in parts))
        append(*given)

    monkeypatch.setattr(table.Ring, "append", counting_append)
    set_model_state(second, state)
    assert len(parts) > 30 and alive == list(range(len(parts), 0, -1))
    assert second.replay_buffer.size() == first.replay_buffer.size() > 280
