"""Absurd sizes are refused before memory is taken for them."""

import tracemalloc

import pytest
from gymnasium import spaces

from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import build_pipeline
from graphher_cli.spaces.graphs import NodeRows, graph_spaces


def vectors(size):
    return spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-1, 1, (size,))))


def piece(place, name, arguments, space):
    return lambda: build_pipeline({name: arguments}, place).output_space(space)


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (piece("env", "frame_stack", {"frames": 10**9}, vectors(1)), "frames"),
        (piece("env", "frame_stack", {"frames": 1000}, vectors(10**5)), "Lower the frames"),
        (piece("input", "one_hot", {}, spaces.Dict(x=spaces.Discrete(10**9))), "smaller"),
        (
            piece("input", "entity_graph", {"entities": {f"e{n}": {"position": [0]} for n in range(9000)}}, vectors(1)),
            "links all",
        ),
        (
            piece("input", "object_graph", {"effector": [0], "scale": 1, "columns": [[0]] * 9000}, vectors(9000)),
            "links all",
        ),
        (lambda: graph_spaces(10**6, 10**12, 1), "max_edges"),
        (lambda: make_env("graphher/SpringNetwork-v0", {"n_nodes": 10**6}), "n_nodes"),
    ],
)
def test_they_are_refused(build, message, little_memory):
    with pytest.raises(UsageError, match=message):
        build()


def test_objects_that_come_as_a_graph_need_no_room_for_all_pairs(little_memory):
    goals = dict.fromkeys(("achieved_goal", "desired_goal"), NodeRows.of(50_000, (1,)))
    space = spaces.Dict(graph_spaces(50_000, 10, 1) | goals | {"observation": spaces.Box(-1, 1, (1,))})
    assert piece("input", "object_graph", {"effector": [0], "scale": 1}, space)()["graph.edges"].shape == (10, 1)
