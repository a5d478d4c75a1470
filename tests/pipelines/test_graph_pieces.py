import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.spec import build_pipeline, pipeline_spec
from graphher_cli.scenes.body_layout import read_body
from graphher_cli.scenes.graph_layout import entity_layout
from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.graphs import graph_spaces
from graphher_cli.spaces.keys import COUNTS, EDGES, LINKS, NODES

ENTITIES = {"hand": {"position": [0, 1], "features": [4]}, "puck": {"position": [2, 3], "features": [5, 6]}}
GOAL = spaces.Box(-9, 9, (2,))
SPACE = spaces.Dict(observation=spaces.Box(-9, 9, (7,)), achieved_goal=GOAL, desired_goal=GOAL)


def entity_pipeline(**arguments):
    pipeline = build_pipeline({"entity_graph": {"entities": ENTITIES, "goal": "puck", **arguments}}, "input")
    pipeline.output_space(SPACE)
    return pipeline, SPACE


def body_pipeline(body="Hopper-v5"):
    """Rebuilt from its JSON, as a loaded policy's is."""
    env, bound = gym.make(body), build_pipeline({"body_graph": {}}, "env")
    bound.bind(env)
    pipeline = build_pipeline(json.loads(json.dumps(pipeline_spec(bound))), "env")
    space = as_dict_space(env.observation_space)
    pipeline.output_space(space)
    return pipeline, space


def random_batch(space, size):
    generator = torch.Generator().manual_seed(size)
    return {key: torch.randn(size, *leaf.shape, generator=generator) for key, leaf in space.items()}


def test_entities_become_nodes_and_only_the_carrier_gets_the_goal():
    batch = {
        "observation": torch.tensor([[1.0, 2, 4, 7, 5, 6, 8]]),
        "achieved_goal": torch.tensor([[4.0, 7]]),
        "desired_goal": torch.tensor([[9.0, 3]]),
    }
    output = entity_pipeline()[0](batch)
    assert output[NODES].tolist() == [[1, 2, 5, 0, 0, 1, 0, 0, 0, 0, 0], [4, 7, 0, 6, 8, 0, 1, 9, 3, 5, -4]]
    assert output[LINKS].tolist() == [[0, 1], [1, 0]]
    assert output[EDGES].tolist() == [[-3, -5], [3, 5]]
    assert "observation" not in output and output["desired_goal"] is batch["desired_goal"]


@pytest.mark.parametrize("body", [None, "Hopper-v5", "Ant-v5"])
def test_pieces_build_the_same_graphs_as_the_bundled_envs(body):
    pipeline, space = body_pipeline(body) if body else entity_pipeline(goal=None)
    layout = read_body(gym.make(body)) if body else entity_layout(ENTITIES, 7)
    batch = random_batch(space, 3)
    output, rows = pipeline(batch), batch["observation"].numpy()
    graphs = [layout.graph(row) for row in rows]
    for key, parts in zip((NODES, EDGES, LINKS), zip(*graphs, strict=True), strict=True):
        np.testing.assert_allclose(output[key], np.concatenate(parts), atol=1e-6)
    assert output[COUNTS].tolist() == [[len(graph.nodes), len(graph.edges)] for graph in graphs]
    if body:
        np.testing.assert_allclose(output["root"], [layout.root(row) for row in rows], atol=1e-6)


def test_body_links_follow_the_tree_and_join_the_limbs():
    layout = read_body(gym.make("Walker2d-v5"))
    down, up, across = (layout.links[layout.edge_shift[:, kind] == 1].tolist() for kind in range(3))
    assert down == [[0, 1], [1, 2], [3, 4], [4, 5]] == [link[::-1] for link in up]
    assert across == [[0, 3], [3, 0]]


def test_body_nodes_follow_the_actuators_even_where_the_joints_do_not():
    env = gym.make("Ant-v5")
    nodes = read_body(env).graph(env.reset(seed=0)[0]).nodes
    np.testing.assert_allclose(nodes[:, 0], env.unwrapped.data.actuator_length / 150, atol=1e-6)
    assert nodes.shape[1] == read_body(gym.make("Hopper-v5")).node_index.shape[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": "puk"}, "Did you mean 'puck'"),
        ({"entities": {"puck": {"position": [7]}}}, "indices from 0 to 6"),
        ({"entities": {"puck": {"positon": [0]}}}, "Did you mean 'position'"),
        ({"entities": {**ENTITIES, "wall": {"position": [0]}}}, "'wall' needs a position"),
        ({"entities": {**ENTITIES, "other": {"position": [0, 1], "type": "puck"}}}, "differ"),
        ({"key": "state"}, "needs the key 'state'"),
    ],
)
def test_bad_layouts_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        entity_pipeline(**arguments)


def test_body_graph_refuses_envs_without_a_body():
    with pytest.raises(UsageError, match="CartPole-v1 does not say where its joints are"):
        body_pipeline("CartPole-v1")


def test_edge_offsets_run_from_target_to_source_within_each_graph():
    pipeline = build_pipeline({"edge_offsets": {"indices": [1]}}, "input")
    assert pipeline.output_space(spaces.Dict(graph_spaces(4, 9, 2)))["edge_offsets"].shape == (9, 1)
    batch = {
        NODES: torch.tensor([[0.0, 1], [0, 3], [0, 10], [0, 20], [0, 50]]),
        LINKS: torch.tensor([[0, 1], [2, 0], [0, 1]]),
        COUNTS: torch.tensor([[2, 1], [3, 2]]),
    }
    assert pipeline(batch)["edge_offsets"].tolist() == [[-2], [40], [-10]]
    with pytest.raises(UsageError, match="a row per node"):
        build_pipeline({"edge_offsets": {"key": "observation"}}, "input").output_space(SPACE)
