"""Stages of env arguments, and practice goals."""

from pathlib import Path

import numpy as np
import pytest
from tiny_runs import FAULTY, assert_same_run, resume, rows, tiny, train, trained
from toy_goal_envs import make

from graphher_cli.reports.curves import stage_starts
from graphher_cli.reports.reading import read_runs
from graphher_cli.training.curriculum import PracticeGoals

# A radius of 1.9 is met in these episodes, and a tiny one never is.
PUCK = tiny("Point", "her", "ddpg", "env.id=toy_goal_envs:Puck-v0", "env.kwargs.radius=0.001", "total_steps=200")
PUCK.append("scene=null")
PRACTICE = "practice:{share:0.5,offset:[0.3]}"


def stages(run):
    return {int(row["step"]): int(row["curriculum/stage"]) for row in rows(run, "metrics")}


@pytest.mark.parametrize("workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stages_end_on_steps_or_on_success_and_may_change_the_reward(workers):
    curriculum = "[{kwargs:{radius:0.01},steps:50,success_rate:0.9},{kwargs:{radius:1.9},success_rate:1,episodes:2}]"
    run = trained("run", PUCK, f"curriculum={curriculum}", f"workers={workers}")
    # Two envs end their episodes every 40 steps, and take up a new stage only then.
    successes = {int(row["step"]): int(row["success"]) for row in rows(run, "episodes")}
    assert successes == {40: 0, 80: 0, 120: 1, 160: 1, 200: 0}
    assert {step: stages(run)[step] for step in (40, 50, 90, 120)} == {40: 1, 50: 2, 90: 2, 120: 3}
    assert {row["eval/success_rate"] for row in rows(run, "metrics")} == {"", "0.0"}
    assert stage_starts(read_runs([run]), "steps") == {2: 50, 3: 120}


@pytest.mark.slow
@pytest.mark.parametrize("buffer, algo", [("her", "ddpg"), ("rollout", "ppo")])
def test_a_run_that_stops_between_two_stages_resumes_exactly(buffer, algo, monkeypatch):
    curriculum = (
        f"curriculum=[{{steps:40,{PRACTICE}}},{{success_rate:0.3,episodes:4,practice:{{share:1,offset:[-1]}}}}]"
    )
    overrides = tiny("Point", buffer, algo, FAULTY, curriculum)
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "raise:21")  # The last checkpoint is that of step 40, in the middle of an episode.
        assert train("run", overrides) == 1
    assert resume("run") == 0
    assert_same_run("run", trained("alone", overrides))
    assert stages("run")[40] == 2


def test_practice_moves_a_share_of_goals_and_judges_by_them():
    plain, env = make("Terminating", radius=0.5), PracticeGoals(make("Terminating", radius=0.5), 0.5, [0, 0.8], None)
    shifts, verdicts = [], set()
    for seed in range(60):
        goal = env.reset(seed=seed)[0]["desired_goal"]
        shifts.append(goal - plain.reset(seed=seed)[0]["desired_goal"])
        observation, reward, terminated, _, info = env.step(np.zeros(2))
        reached = np.linalg.norm(observation["achieved_goal"] - goal) <= 0.5
        assert (reward, info["is_success"]) == (reached - 1, reached)
        assert not (terminated and shifts[-1].any())
        assert (observation["desired_goal"] == goal).all()
        verdicts.add(reached)
    sideways, up = np.transpose(shifts)
    assert not sideways.any() and 0.6 < up.max() <= 0.8 and 20 < np.count_nonzero(up) < 40 and len(verdicts) == 2


@pytest.mark.parametrize(
    "curriculum, words",
    [
        ("[{step:5}]", "Unknown key 'curriculum.0.step'"),
        ("[{},{steps:5}]", "curriculum.0: It never ends"),
        ("[{steps:5},{kwargs:{radios:1}}]", "curriculum.1: Cannot build"),
        ("[{kwargs:{shape:[3]}}]", "curriculum.0:"),
        ("[{practice:{share:1,offset:[0,0,1]}}]", "curriculum.0: practice.offset has 3 values"),
    ],
)
def test_a_bad_stage_is_refused_by_its_index(curriculum, words, capfd):
    assert train("run", PUCK, f"curriculum={curriculum}") == 2
    assert words in capfd.readouterr().err
    assert not Path("run").exists()
