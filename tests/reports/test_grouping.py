import pytest

from graphher_cli.reports.grouping import group_runs
from graphher_cli.reports.reading import read_runs


@pytest.fixture
def labels(root):
    return lambda: {env: [one.label for one in groups] for env, groups in group_runs(read_runs([root])).items()}


def test_seeds_paths_and_logging_do_not_split_a_group(make_run, labels):
    make_run("a", total_steps=300.0, logger={"wandb": {"project": "x"}}, log={"every": 1}, tuning=["a"])
    make_run("b", checkpoint={"every": 5}, pass_mark={"success": 1}, objective={"metric": "return"})
    assert labels() == {"bit_flip": ["buffer=her algo=dqn"]}


def test_a_label_names_the_choice_and_not_what_came_with_it(make_run, labels):
    make_run("a", buffer={"name": "her", "goals": 4}, algo={"name": "dqn", "gamma": 0.9}, n_envs=1)
    make_run("b", buffer={"name": "her", "goals": 16}, algo={"name": "dqn", "gamma": 0.9}, n_envs=1)
    make_run("c", buffer={"name": "rollout"}, algo={"name": "ppo", "gamma": 0.99}, n_envs=8)
    assert labels() == {"bit_flip": ["buffer=her buffer.goals=4", "buffer=her buffer.goals=16", "buffer=rollout"]}


def test_null_and_unset_differ(make_run, labels):
    make_run("a", algo={"name": "dqn", "clip": None})
    make_run("b")
    assert labels() == {"bit_flip": ["algo.clip=(unset)", "algo.clip=null"]}


def test_other_ids_and_kwargs_are_other_envs(make_run, labels):
    make_run("a", env={"name": "bit_flip", "kwargs": {"bits": 8}})
    make_run("b", env={"name": "bit_flip", "kwargs": {"bits": 16}})
    make_run("c", env={"name": "gym", "id": "Acrobot-v1"})
    make_run("d", env={"name": "cartpole", "id": "CartPole-v1"})
    assert list(labels()) == ["bit_flip bits=8", "bit_flip bits=16", "cartpole", "gym id=Acrobot-v1"]


@pytest.fixture
def unlabelled(root):
    return lambda: group_runs(read_runs([root]))["bit_flip"][0].unlabelled


def test_differences_that_no_label_names_are_listed(make_run, labels, unlabelled):
    her = {"buffer": {"name": "her", "goals": 4}, "pipeline": {"input": {"relative_goal": {}}}}
    make_run("a", algo={"name": "ddpg", "gamma": 0.9}, **her)
    make_run("b", algo={"name": "ddpg", "gamma": 0.98}, buffer={"name": "replay"})
    assert labels() == {"bit_flip": ["buffer=her", "buffer=replay"]}
    assert unlabelled() == ["algo.gamma", "pipeline.input.relative_goal"]


def test_a_full_grid_differs_only_in_what_its_labels_say(make_run, unlabelled):
    for index, buffer in enumerate(({"name": "her", "goals": 4}, {"name": "replay"})):
        for rate in (0.1, 0.01):
            make_run(f"{index}_{rate}", buffer=buffer, algo={"name": "dqn", "learning_rate": rate})
    assert unlabelled() == []


def test_a_piece_without_options_sets_a_group_apart(make_run, labels):
    make_run("a", pipeline={"input": {"normalise": {}}})
    make_run("b", pipeline={"input": {"normalise": None}})
    assert labels() == {"bit_flip": ["pipeline.input.normalise=null", "pipeline.input.normalise=on"]}


def test_a_key_that_is_left_out_counts_as_its_default(make_run, labels):
    make_run("old")
    make_run("new", scene=None, eval={"in_training_env": False}, demos={"share": 0.25})
    make_run("on", scene=None, eval={"in_training_env": True})
    assert labels() == {"bit_flip": ["eval.in_training_env=false", "eval.in_training_env=true"]}
