"""Whose turn it is among many objects, and what handling them roughly costs."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from graphher_cli.pipelines import Call
from graphher_cli.pipelines.focus import Focus
from graphher_cli.spaces.keys import GOAL_COST, STEP_COST, TASK_CHANGED

FAR_AWAY = [1, 1, 1]


def focus_on(count, **arguments):
    columns = np.arange(3, 3 + 3 * count).reshape(count, 3).tolist()
    piece = Focus([0, 1, 2], tolerance=0.05, precision=0.03, reach=0.05, columns=columns, **arguments)
    sizes = {"observation": 3 + 3 * count, "achieved_goal": 3 * count, "desired_goal": 3 * count}
    piece.output_space(spaces.Dict({key: spaces.Box(-9, 9, (size,)) for key, size in sizes.items()}))
    return piece


def viewed(piece, effector, positions, goals, call):
    parts = {"observation": [effector, *positions], "achieved_goal": positions, "desired_goal": goals}
    return piece.forward({key: torch.tensor(rows).float().reshape(1, -1) for key, rows in parts.items()}, call)


def turn(effector, positions, goals, **arguments):
    view = viewed(focus_on(len(goals), **arguments), effector, positions, goals, Call())
    return int((torch.tensor(positions) - view["achieved_goal"]).norm(dim=1).argmin())


def explored(states, goals, **arguments):
    """The observations and infos of an exploring episode through (effector, positions) `states`."""
    piece, history = focus_on(len(goals), **arguments), {}
    calls = (Call(exploring=True, history=history, episode_start=torch.tensor([not t])) for t in range(len(states)))
    return [viewed(piece, *state, goals, call) | call.info for state, call in zip(states, calls, strict=True)]


def test_a_tower_is_built_from_below_and_a_turn_lasts_until_the_fingers_are_clear():
    goals, loose = [[0, 0, 0.05], [0, 0, 0]], [0.2, 0, 0]
    assert turn(loose, [loose, [0, 0.2, 0]], goals, release=True) == 1
    heights = [0, 0.07, 0.08]
    assert [turn([0, 0, height], [loose, goals[1]], goals, release=True) for height in heights] == [1, 1, 0]


def test_the_object_at_the_effector_must_be_placed_more_precisely_than_the_others():
    goals, positions = [[0, 0, 0], [0, 0, 0.05]], [[0.04, 0, 0], [0.2, 0, 0]]
    assert [turn(effector, positions, goals, release=True) for effector in (positions[0], FAR_AWAY)] == [0, 1]


def test_a_goal_that_lies_in_another_objects_way_is_left_for_later():
    goals = [[0.3, 0, 0], [0, 0, 0], [0.05, 0.1, 0]]
    blocked, clear = ([[0.3, 0.2, 0], start, goals[2]] for start in ([0.5, 0, 0], [0, -0.2, 0]))
    assert [turn(FAR_AWAY, positions, goals) for positions in (clear, blocked)] == [0, 1]


def test_by_the_order_of_objects_a_near_or_outer_one_goes_before_the_one_with_the_outermost_goal():
    goals = [[0.4, 0, 0], [0, 0.1, 0], [0, -0.1, 0]]
    positions = [[0.25, 0, 0], [-0.15, 0.1, 0], [-0.15, -0.1, 0]]
    over_middle, over_first, at_side = [0.05, 0.01, 0.1], [0.3, 0, 0.02], [-0.15, -0.2, 0.1]
    assert [turn(at, positions, goals, order="objects") for at in (over_middle, over_first, at_side)] == [1, 0, 2]
    assert [turn(at, positions, goals) for at in (over_middle, at_side)] == [0, 0]


def test_a_push_that_is_under_way_is_finished_first():
    goals = [[0.3, 0, 0], [0, 0, 0], [0.05, 0.1, 0]]
    positions = [[0.3, 0.2, 0], [0, -0.2, 0], goals[2]]
    behind, in_front = [0, -0.25, 0], [0, -0.15, 0]
    assert [turn(effector, positions, goals) for effector in (behind, in_front)] == [1, 0]


@pytest.mark.parametrize(("start", "cost"), [(0.0, 0.5 + 7), (0.1, 0.5)], ids=["placed", "loose"])
def test_knocking_a_placed_object_off_its_goal_costs_more_than_moving_a_loose_one(start, cost):
    goals = [[0.5, 0, 0], [0, 0, 0.05]]
    states = [(FAR_AWAY, [[0.3, 0, 0], [x, 0, 0.05]]) for x in (start, start + 0.06, start + 0.06)]
    views = explored(states, goals, care=0.5, setback=7)
    assert [view[STEP_COST].item() for view in views] == pytest.approx([0, cost, 0], abs=1e-5)


@pytest.mark.parametrize(("release", "cost"), [(False, 2), (True, 0)])
def test_an_object_may_rise_only_if_the_effector_can_hold_it(release, cost):
    views = explored([(FAR_AWAY, [[0, 0, z]]) for z in (0, 0.01, 0)], [[0.5, 0, 0]], release=release)
    assert [view[STEP_COST].item() for view in views] == pytest.approx([0, cost, 0], abs=1e-5)


def test_leaving_an_object_upward_costs_less_than_leaving_it_sideways():
    states = [(effector, [[0, 0, 0]]) for effector in ([0, 0, 0], [0.05, 0, 0], [0, 0, 0.05], [0, 0, 0.2])]
    at_it, sideways, upward, clear = (view[GOAL_COST].item() for view in explored(states, [[0, 0, 0]], release=True))
    assert at_it > sideways > upward > clear == 0


def test_an_exploring_turn_passes_two_steps_late():
    goals = [[0, 0, 0], [0, 0, 0.05]]
    states = [(FAR_AWAY, [[x, 0, 0], [0.5, 0, 0]]) for x in (0.2, 0, 0, 0, 0)]
    views = explored(states, goals, release=True)
    assert [view["achieved_goal"][0, 0].item() for view in views] == pytest.approx([0.2, 0, 0, 0.5, 0.5])
    assert [view[TASK_CHANGED].item() for view in views] == [0, 0, 0, 1, 0]


def test_the_observation_holds_none_of_the_learners_costs():
    view = viewed(focus_on(1, release=True), FAR_AWAY, [[0, 0, 0]], [[0, 0, 0]], Call(exploring=True))
    assert set(view) == {"observation", "achieved_goal", "desired_goal", "neighbours"}
