import json

import numpy as np
import pytest
import torch
from tiny_runs import info, resume, trained
from toy_graph_envs import Shop

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.errors import UsageError
from graphher_cli.spaces.codec import ObservationCodec
from graphher_cli.spaces.hetero import HeteroGraph
from graphher_cli.spaces.serialise import space_from_json, space_to_json


def shop(seed=0):
    return Shop().reset(seed=seed)[0]


def test_each_kind_has_columns_of_its_own_and_nodes_are_numbered_as_by_pyg():
    graph = shop()
    space = space_from_json(json.loads(json.dumps(space_to_json(HeteroGraph.of([graph])))))
    nodes, edges, links = space.homogeneous(graph)
    assert nodes.tolist() == [[0, 0, 0, 0, 1], [0, 0, 1, 0, 1], [1, 0, 0, 1, 0], [0, 1, 0, 1, 0]]
    assert edges.tolist() == [[0, 0, 0, 1], [0, 0, 0, 1], [7, 8, 1, 0]]
    assert links.tolist() == graph.to_homogeneous().edge_index.t().tolist()


def test_a_kind_may_be_empty_or_absent_but_not_new():
    graph = shop()
    codec = ObservationCodec(HeteroGraph.of([graph]))
    del graph["tool", "serves", "job"]
    graph["tool"].x = torch.zeros(0, 1)
    assert codec.encode(graph)["graph.links"].tolist() == [[0, 1]]
    graph["crane"].x = torch.ones(1, 1)
    with pytest.raises(UsageError, match="'crane'"):
        codec.encode(graph)


@pytest.mark.slow
def test_a_run_learns_from_relations_and_resumes_loads_and_exports():
    overrides = ["env.id=toy_graph_envs:Shop-v0", "algo=ppo", "algo.gamma=0", "algo.learning_rate=0.01", "n_envs=4"]
    overrides += ["algo.n_steps=16", "algo.batch_size=32", "algo.n_epochs=4", "policy.width=16", "policy.depth=1"]
    run = trained("run", overrides, "total_steps=320", "eval.every=null", "eval.episodes=5", "seed=0", "workers=false")
    assert resume(run, "total_steps=384") == 0
    assert info(run)["last_eval"]["return"] == 4
    agent, env = graphher_cli.load(run, "latest"), Shop()
    assert np.all([agent.predict(env.reset(seed=seed)[0], deterministic=True)[0] == env.sharp for seed in range(6)])
    assert exit_status(["export", str(run)]) == 0
