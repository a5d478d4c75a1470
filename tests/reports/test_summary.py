import math

import numpy as np
import pytest

from graphher_cli.reports.curves import aggregate, outcome_counts, training_series
from graphher_cli.reports.grouping import group_runs
from graphher_cli.reports.reading import read_runs
from graphher_cli.reports.summary import compare, summarise

LINES = [(np.array([1.0, 2]), np.array([0.0, 1])), (np.array([1.0, 3]), np.array([0.0, 0.5]))]


@pytest.fixture
def summaries(root):
    return lambda: [summarise(group, 0.9) for group in group_runs(read_runs([root]))["bit_flip"]]


def test_a_finished_run_holds_its_last_value():
    curve = aggregate(LINES, hold=[True, True])
    assert curve.value.tolist() == [0, 0.625, 0.75]
    assert curve.complete.all()


def test_an_unfinished_run_counts_as_far_as_it_got():
    curve = aggregate(LINES, hold=[False, True])
    assert curve.value.tolist() == [0, 0.625, 0.5]
    assert curve.complete.tolist() == [True, True, False]


def test_outcome_counts_are_rebinned_to_a_common_width(make_run, root):
    make_run("a", [0.1, 0.2, 0.3, 0.4])
    (run,) = read_runs([root])
    assert outcome_counts(run, "success", 200)[1].tolist() == [3, 7]
    assert outcome_counts(run, "truncated", 150)[1] == pytest.approx([10.5] * 3)


def test_training_scores_pool_a_window_of_episodes(make_run, root):
    make_run("a", [1] + [0] * 9 + [0.5], evaluated=False)
    series = training_series(read_runs([root])[0], "success")
    assert (series.steps.tolist(), series.values.tolist()) == ([1000, 1100], [0.1, 0.05])


def test_unfinished_runs_count_to_the_threshold_but_give_no_final_score(make_run, summaries):
    make_run("a", [0, 0.9, 0.6])
    make_run("b", [1])
    make_run("c", [0, 0], status="failed")
    make_run("d", [], status="running")
    (summary,) = summaries()
    assert summary.scores["success"] == [0.6, 1]
    assert summary.arrivals["steps"][:2] == ([200, 100, 200, 0], [True, True, False, False])
    assert summary.arrivals["seconds"].median.value == 20
    assert summary.notes == [
        "1 running",
        "1 failed",
        "final scores from 2 of 4 runs",
        "1 stopped early",
        "uneven lengths: 100 to 300 steps",
    ]


def test_a_group_with_no_finished_run_is_provisional(make_run, summaries):
    make_run("a", [0.2], status="interrupted")
    (summary,) = summaries()
    assert summary.final["success"].value == 0.2
    assert "provisional: no run has finished" in summary.notes


def test_repeated_seeds_and_mixed_commits_are_noted(make_run, summaries):
    make_run("a", seed=7, record={"git_commit": "abc"})
    make_run("b", seed=7, record={"git_commit": "def"})
    assert summaries()[0].notes == ["not independent: seed 7 repeated", "from 2 git commits"]


def test_no_success_signal_is_not_zero_success(make_run, summaries):
    make_run("a", signal=False)
    (summary,) = summaries()
    assert math.isnan(summary.final["success"].value)
    assert (summary.final["return"].value, summary.arrivals) == (0, {})


def test_training_scores_are_not_compared_with_evaluations(make_run, summaries):
    make_run("a", [0.5], n_envs=1)
    make_run("b", [1], n_envs=2)
    make_run("c", [1], n_envs=3, evaluated=False)
    (pair,) = compare(summaries())
    assert (pair.first.label, pair.second.label) == ("n_envs=2", "n_envs=1")
    assert pair.probability["success"].value == 1
