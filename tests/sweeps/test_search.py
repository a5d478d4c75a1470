import json
import math
from pathlib import Path

import optuna
import pytest
import yaml

from graphher_cli.cli.main import exit_status
from graphher_cli.config.settings import ObjectiveSettings
from graphher_cli.sweeps.results import score

TRIAL = [
    *("env=bit_flip", "env.kwargs.n_bits=3", "total_steps=100", "eval.episodes=2", "eval.every=50"),
    *("algo.learning_starts=20", "algo.gradient_steps=3", "algo.buffer_size=1000"),
]


def search(*overrides):
    return exit_status(["train", "-m", *TRIAL, "hydra.sweep.dir=out", *overrides])


def trials():
    return optuna.load_study("her", f"sqlite:///{Path('out/study.db').resolve()}").trials


@pytest.mark.parametrize(
    ("metric", "curve", "expected"),
    [
        ("final", [(50, 1.0), (100, 0.25)], 0.25),
        ("area", [(20, 0.0), (100, 1.0)], 0.8),
        ("area", [(25, 0.0), (50, 1.0)], 0.75),  # stopped early, so the last value holds
        ("area", [(64, 1.0), (128, 0.0)], 0.5),  # a rollout past the budget
        ("steps_to_threshold", [(30, 0.5), (60, 0.9), (100, 0.1)], 60),
        ("steps_to_threshold", [(100, 0.89)], 200),
        ("final", [(100, math.nan)], -math.inf),
        ("steps_to_threshold", [(100, math.nan)], math.inf),
        ("final", [], None),
    ],
)
def test_objectives(metric, curve, expected):
    assert score(curve, ObjectiveSettings(metric=metric, threshold=0.9), 100) == pytest.approx(expected)


@pytest.mark.slow
def test_a_study_goes_on_in_new_folders_and_takes_up_its_unfinished_trial(capfd):
    preset = ("hydra/sweeper=optuna_her", "algo.gamma=0.8")
    assert search(*preset, "hydra.sweeper.n_trials=2") == 0
    for trial in trials():
        config = yaml.safe_load(Path(f"out/{trial.number}/config.yaml").read_text())
        assert (config["algo"]["learning_rate"], config["algo"]["gamma"]) == (trial.params["++algo.learning_rate"], 0.8)
        assert trial.value == json.loads(Path(f"out/{trial.number}/run.json").read_text())["last_eval"]["success_rate"]
    assert f"Best of the study: final {max(trial.value for trial in trials()):g}" in capfd.readouterr().out

    study = optuna.load_study("her", "sqlite:///out/study.db")
    unfinished = study.ask(trials()[0].distributions).params  # as an interrupted search leaves it
    assert search(*preset, "hydra.sweeper.n_trials=1") == 0
    assert [trial.state.name for trial in trials()] == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]
    assert trials()[-1].params == unfinished
    assert sorted(path.parent.name for path in Path("out").glob("*/run.json")) == ["0", "1", "2"]

    assert search(*preset, "objective.metric=area") == 2
    assert "scored by objective.metric=final" in capfd.readouterr().err
    for changed in ("choice(64,128)", "choice(512,256,128)", "range(64,512)"):
        assert search(*preset, f"algo.batch_size={changed}") == 2
        assert "This study searches algo.batch_size over" in capfd.readouterr().err
    assert len(trials()) == 4


@pytest.mark.parametrize(("metric", "worst"), [("area", -math.inf), ("steps_to_threshold", math.inf)])
@pytest.mark.slow
def test_a_diverged_trial_scores_worst_and_the_search_goes_on(metric, worst):
    sweeper = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1")
    storage = ("hydra.sweeper.storage=sqlite:///out/study.db", "hydra.sweeper.study_name=her")
    assert search(*sweeper, *storage, "algo.learning_rate=1e30,0.001", f"objective.metric={metric}") == 0
    values = {float(trial.params["++algo.learning_rate"]): trial.value for trial in trials()}
    assert values[1e30] == worst and math.isfinite(values[0.001])
    assert yaml.safe_load(Path("out/optimization_results.yaml").read_text())["best_value"] == values[0.001]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.episodes=0", "Set eval.episodes above 0"),
        ("hydra.sweeper.direction=minimize", "needs hydra.sweeper.direction=maximize"),
        ("objective.metric=best", "objective.metric='best'"),
        ("hydra.sweeper.storage=study.db", "sqlite:///"),
        ("hydra.sweeper.n_trials=0", "1 or more"),
        ("hydra.sweeper.n_trials=10000000", "at most"),
        ("seed=shuffle(range(10000000))", "too many values"),
        ("hydra/sweeper/sampler=grid seed=range(10000000)", "10,000,000 of seed"),
    ],
)
def test_a_search_that_cannot_work_is_refused(override, message, capfd):
    assert search("hydra/sweeper=optuna_her", *override.split()) == 2
    assert message in capfd.readouterr().err
    assert not Path("out").exists()
