"""The graph, its routes and its exploring, with a controller that heads straight for each waypoint."""

from itertools import pairwise

import numpy as np
import pytest
from toy_maze_envs import HOOK, THREE_DOORS, WINDING, Maze

from graphher_cli.errors import UsageError
from graphher_cli.planner.exploring import FrontierExplorer
from graphher_cli.planner.graph import MAX_FAILURES, GoalGraph
from graphher_cli.planner.layout import layout_changes
from graphher_cli.planner.navigator import Navigator
from graphher_cli.planner.planner import goal_tolerance

RING = ["G.S", ".#.", "..."]


def play(env, guide, steps, seed=0, noise=0.0):
    """The achieved goals and the actions of an episode, and its success."""
    rng, (observation, _) = np.random.default_rng(seed), env.reset(seed=seed)
    path, actions = [observation["achieved_goal"]], []
    for step in range(steps):
        waypoint = guide({key: value[None] for key, value in observation.items()}, [step == 0])["desired_goal"][0]
        actions.append((np.clip(5 * (waypoint - path[-1]), -1, 1) + rng.normal(0, noise, 2)).clip(-1, 1))
        observation, *_, info = env.step(actions[-1])
        path.append(observation["achieved_goal"])
    return np.array(path), np.array(actions), info["is_success"]


def explored(env, episodes, steps=120):
    explorer = FrontierExplorer(Navigator(GoalGraph(2, 0.4, 1000), lookahead=2, patience=10), 1, seed=0)
    return explorer.navigator, [play(env, explorer.guide, steps, seed, noise=0.3)[:2] for seed in range(episodes)]


def arrives(navigator, env, steps=120):
    state = {}
    return play(env, lambda batch, starts: navigator.guide(batch, state, starts), steps, seed=1000)[2]


def graph_of(*paths, max_nodes=1000):
    graph = GoalGraph(2, 0.4, max_nodes)
    for corners in paths:
        graph.add_episode(np.concatenate([np.linspace(*pair, 30) for pair in pairwise(corners)]))
    return graph


def test_the_frontier_leads_through_a_winding_corridor():
    env = Maze([WINDING])
    assert not arrives(explored(env, 1)[0], env)
    assert arrives(explored(env, 25)[0], env)


def test_the_way_back_is_a_guess_that_one_failure_drops_and_a_step_restores():
    graph = graph_of([(0, 0), (0.6, 0)])
    assert graph.costs_from(1)[0] > graph.costs_from(0)[1]
    graph.fail(1, 0)
    assert graph.live_edges.tolist() == [[0, 1]]
    assert graph.costs_from(1)[0] == np.inf
    graph.add_episode(np.array([(0.6, 0), (0, 0)]))
    assert graph.costs_from(1)[0] == graph.costs_from(0)[1]
    for _ in range(MAX_FAILURES):
        assert graph.costs_from(0)[1] < np.inf
        graph.fail(0, 1)
    assert graph.costs_from(0)[1] == np.inf


def test_exploring_learns_to_go_round_a_one_way_door():
    navigator = explored(Maze([["G>S", *RING[1:]]]), 20)[0]
    navigator.patience = 1000  # So it cannot find that out on its way.
    assert arrives(navigator, Maze([["G>S", *RING[1:]]]))
    assert arrives(navigator, Maze([["S>G", *RING[1:]]]), steps=15)


def test_a_blocked_route_goes_round_and_leaves_the_graph_as_it_was():
    graph = graph_of([(2.5, 0.5), (0.5, 0.5)], [(2.5, 0.5), (2.5, 2.5), (0.5, 2.5), (0.5, 0.5), (0.9, 0.5)])
    before, blocked = graph.failures.copy(), Maze([["G#S", *RING[1:]]])
    assert arrives(Navigator(graph, 2, patience=10), Maze([RING]), steps=15)
    assert not arrives(Navigator(graph, 2, patience=1000), blocked)
    assert arrives(Navigator(graph, 2, patience=10), blocked)
    assert np.array_equal(graph.failures, before)


def test_a_full_graph_widens_its_spacing_and_stays_connected():
    graph = graph_of(*([(x, 0), (x + 6, 0)] for x in range(0, 36, 2)), max_nodes=20)
    assert 10 <= len(graph.points) <= 20
    assert graph.spacing > 1
    assert graph.points[:, 0].max() > 36
    assert np.isfinite(graph.costs_from(0)).all()


def test_a_waypoint_also_replaces_the_copies_of_the_goal():
    copies = [("observation", 0, 0, 2.0, 0.0)]
    batch = {"observation": np.array([[8.0]]), "achieved_goal": np.zeros((1, 2)), "desired_goal": np.array([[4.0, 0]])}
    guided = Navigator(graph_of([(0, 0), (4, 0)]), 2, 10, copies).guide(batch, {}, [True])
    assert guided["observation"][0, 0] == 2 * guided["desired_goal"][0, 0] < 2
    assert batch["observation"][0, 0] == 8


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (Maze(THREE_DOORS), True),
        (Maze(THREE_DOORS[2:]), False),
        (Maze([HOOK], noise=0.3), False),
        (Maze([["S.>.G", "..>..", "....."]]), False),
    ],
    ids=["doors", "fixed", "noisy", "one-way"],
)
def test_only_walls_that_move_count_as_a_changing_layout(env, changes):
    assert layout_changes(explored(env, 40, steps=100)[1], 0.4) == changes


def test_the_spacing_is_the_tolerance_if_the_reward_shows_one():
    assert goal_tolerance(Maze(), np.ones(2, np.float32), {}) == 0.4
    assert goal_tolerance(Maze(), np.ones(2, int), {}) == 0.5
    with pytest.raises(UsageError, match=r"planning\.spacing"):
        goal_tolerance(Maze(dense=True), np.ones(2, np.float32), {})
