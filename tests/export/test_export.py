import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch_geometric.data import Data

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.export.policy import OnnxPolicy

OFF_POLICY = ["total_steps=60", "algo.learning_starts=50", "algo.batch_size=8", "algo.gradient_steps=3"]
OFF_POLICY += ["algo.buffer_size=1000", "algo.train_freq=5"]
ON_POLICY = ["total_steps=16", "algo.n_steps=16"]

BOX = spaces.Box(-1, 1, (2,))
LEVELS = spaces.Discrete(3, start=-1)
NESTED = spaces.Dict(
    arm=spaces.Dict(angles=spaces.Box(-3, 3, (2, 2), np.float64), gear=LEVELS),
    flags=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
)
GRAPH = spaces.Graph(BOX, spaces.Box(0, 1, (1,)))
FAR = 1e9
SPACES = {
    "nested": (NESTED, spaces.MultiDiscrete([3, 2], start=[5, -1])),
    "switches": (BOX, spaces.MultiBinary(3)),
    "levels": (spaces.Discrete(4), LEVELS),
    "matrix": (BOX, spaces.Box(0, 10, (2, 2))),
    "far_counts": (spaces.Box(FAR - 1, FAR + 1, (2,), np.float64), spaces.Box(-40, 40, (3,), np.int32)),
    "wide": (BOX, spaces.Box(0, 512, (2,), np.float64)),
    "graph_rows": (spaces.Dict(graph=GRAPH, parts=spaces.Sequence(spaces.Tuple([BOX, LEVELS]))), BOX),
    "graph_box": (spaces.Dict(graph=GRAPH, wind=BOX), spaces.Box(-2, 3, (3,))),
    "graph_levels": (spaces.Graph(spaces.Discrete(4), None), LEVELS),
    "node_boxes": (GRAPH, spaces.Sequence(BOX, stack=True)),
    "node_levels": (GRAPH, spaces.Sequence(LEVELS, stack=True)),
    "node_choice": (spaces.Dict(graph=GRAPH, action_mask=spaces.MultiBinary(6)), spaces.Discrete(6)),
}


class Noise(gymnasium.Env):
    """Random observations of any space, with graphs of five nodes."""

    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]

    def observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(child) for key, child in space.items()}
        space.seed(int(self.np_random.integers(2**31)))
        if isinstance(space, spaces.Sequence):
            return tuple(space.feature_space.sample() for _ in range(5))
        if not isinstance(space, spaces.Graph):
            return space.sample()
        nodes = np.array([space.node_space.sample() for _ in range(5)])
        edges = None if space.edge_space is None else np.array([space.edge_space.sample() for _ in range(7)])
        return spaces.GraphInstance(nodes, edges, self.np_random.integers(5, size=(7, 2)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(self.observation_space), {}

    def step(self, action):
        return self.observe(self.observation_space), self.np_random.normal(), False, False, {}


gymnasium.register("ExportNoise-v0", Noise, max_episode_steps=5)


def train(algo, *overrides):
    brief = ON_POLICY if algo in ("ppo", "a2c") else OFF_POLICY
    batches = ["algo.batch_size=16", "algo.n_epochs=2"] if algo == "ppo" else []
    return graphher_cli.train([f"algo={algo}", *brief, *batches, "n_envs=1", "eval.episodes=0", *overrides])


def noise(kind):
    return "env=gym", "env.id=ExportNoise-v0", f"env.kwargs.kind={kind}"


def export(run):
    assert exit_status(["export", str(run)]) == 0
    return onnxruntime.InferenceSession(run / "policy.onnx")


def assert_same(found, agent, observation):
    expected = np.asarray(agent.predict(observation, deterministic=True)[0])
    assert found.shape == expected.shape
    assert found.dtype == (np.float32 if expected.dtype.kind == "f" else np.int64)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5)


def graph_feed(graph):
    return {"graph.nodes": graph.nodes, "graph.edges": graph.edges, "graph.links": graph.edge_links.astype(np.int64)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "kind", "more"),
    [
        ("ppo", "nested", "pipeline.env.one_hot={} pipeline.env.flatten={} pipeline.env.clip={low:-1,high:1}"),
        ("a2c", "switches", ""),
        ("a2c", "wide", ""),
        ("ppo", "matrix", "algo.use_sde=true pipeline.action.clip_action={low:0,high:0.01}"),
        ("dqn", "levels", ""),
        ("sac", "matrix", "pipeline.action.rescale_action={}"),
        ("tqc", "matrix", "algo.use_sde=true"),
        ("td3", "far_counts", "pipeline.env.recentre.origin={observation:1e9}"),
        ("ppo", "graph_box", "policy.layer=gatv2 policy.pooling=max"),
        ("a2c", "node_levels", "policy.layer=gine"),
        ("dqn", "graph_levels", "policy.layer=sage policy.pooling=sum"),
        ("dqn", "node_choice", "policy.action=node"),
        ("sac", "node_boxes", "policy.layer=deep_set"),
        ("td3", "node_boxes", "policy.layer=keyed policy.changing=[0]"),
        ("tqc", "graph_rows", ""),
    ],
)
def test_each_algorithm_head_and_layer_acts_as_predict_does(algo, kind, more):
    graph = kind.startswith(("graph", "node"))
    run = train(algo, *noise(kind), *more.split(), *(["policy.depth=1"] if graph else []))
    session, agent = export(run), graphher_cli.load(run)
    feed = OnnxPolicy(agent).feed
    for seed in range(10):
        observation, _ = Noise(kind).reset(seed=seed)
        (action,) = session.run(["action"], feed(observation))
        assert_same(action if graph else action[0], agent, observation)
    if kind == "far_counts":
        assert [value.type for value in session.get_inputs()] == ["tensor(double)"]
    if kind == "nested":
        assert {value.name: value.shape for value in session.get_inputs()} == {
            "arm.angles": ["batch", 2, 2],
            "arm.gear": ["batch"],
            "flags.0": ["batch", 2],
            "flags.1": ["batch", 2],
        }


@pytest.mark.slow
def test_the_push_preset_takes_a_batch_of_raw_observations_also_on_the_axes():
    run = train("ddpg", "env=fetch_push", "buffer=her")
    session, agent = export(run), graphher_cli.load(run)
    kinds = {type(piece).__name__ for piece in agent.policy.pipeline}
    assert kinds >= {"Frame", "Periodic", "CloseUp", "Select", "RelaySlots", "Normalise"}
    env = gymnasium.make("FetchPush-v4")
    starts = [env.reset(seed=seed)[0] for seed in range(8)]
    batch = {key: np.array([start[key] for start in starts], np.float32) for key in starts[0]}
    batch["observation"][:6, 6:8] = [[0, 0], [-0.1, 0], [-0.1, -0.0], [0, 0.1], [-0.0, -0.1], [-0.0, 0]]
    assert_same(session.run(None, batch)[0], agent, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env_id", "overrides"),
    [
        ("td3", "FetchPush-v4", "env=fetch_push buffer=her policy=gnn"),
        ("ppo", "Hopper-v5", "env=gym env.id=Hopper-v5 pipeline.env.body_graph={} policy.action=per_node"),
    ],
)
def test_a_graph_that_a_piece_builds_is_built_inside_the_file(algo, env_id, overrides):
    run = train(algo, *overrides.split(), "policy.depth=1")
    session, (observation, _) = export(run), gymnasium.make(env_id).reset(seed=1)
    leaves = observation if isinstance(observation, dict) else {"observation": observation}
    (action,) = session.run(None, {key: value[None].astype(np.float32) for key, value in leaves.items()})
    assert_same(action[0], graphher_cli.load(run), observation)


@pytest.mark.slow
def test_node_and_edge_counts_are_free(capsys):
    run = train("ddpg", "env=spring_network", "buffer=her")
    session, agent = export(run), graphher_cli.load(run)
    assert "float32  (nodes, 2)" in capsys.readouterr().out
    assert str(Path(graphher_cli.__file__).parent).encode() not in (run / "policy.onnx").read_bytes()
    for n_nodes in (2, 5, 300):
        observation, _ = gymnasium.make("graphher/SpringNetwork-v0", n_nodes=n_nodes).reset(seed=0)
        feed = graph_feed(observation["observation"]) | {k: observation[k] for k in ("achieved_goal", "desired_goal")}
        assert_same(session.run(None, feed)[0], agent, observation)

    nodes, edges, links = observation["observation"]
    data = Data(torch.tensor(nodes), torch.tensor(links.T), torch.tensor(edges))
    np.testing.assert_equal(OnnxPolicy(agent).feed(observation | {"observation": data}), feed)


@pytest.mark.slow
def test_statistics_by_kind_are_exported_for_known_and_new_bodies():
    run = train("ppo", "env=walkers", "env.per_env_kwargs=[{bodies:Hopper-v5}]", "policy.depth=1")
    session, agent = export(run), graphher_cli.load(run)
    for body in ("Hopper-v5", "HalfCheetah-v5"):
        observation, _ = gymnasium.make("graphher/Walkers-v0", bodies=body).reset(seed=0)
        feed = graph_feed(observation["graph"]) | {"root": observation["root"]}
        assert_same(session.run(None, feed)[0], agent, observation)


PIECES = """
import torch
from graphher_cli.pipelines import Piece

class Double(Piece):
    def forward(self, batch, call):
        return {key: 2 * value for key, value in batch.items()}

class ThroughNumpy(Piece):
    def forward(self, batch, call):
        return {key: torch.from_numpy(value.numpy().cumsum(1)) for key, value in batch.items()}

class Counting(Piece):
    calls = [0]

    def forward(self, batch, call):
        self.calls[0] += 1
        return {key: value + self.calls[0] % 7 for key, value in batch.items()}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("env.kwargs.kind=graph_box pipeline.env.time_feature={}", "'time_feature' in pipeline.env"),
        ("pipeline.input.sums._target_=odd_pieces.ThroughNumpy", "'sums' in pipeline.input"),
        (  # it converts, and only the comparison finds it out
            "pipeline.env.fine._target_=odd_pieces.Double pipeline.input.drift._target_=odd_pieces.Counting",
            "'drift' in pipeline.input (the file's values differ",
        ),
    ],
)
def test_a_piece_that_cannot_be_exported_is_named_and_nothing_is_written(overrides, named, capsys):
    Path("odd_pieces.py").write_text(PIECES)
    run = train("td3", *noise("matrix"), *overrides.split())
    Path("out").mkdir()
    Path("out/policy.onnx").write_text("the last export")
    assert exit_status(["export", str(run), "out=out/policy.onnx"]) == 2
    assert f"Cannot export {named}" in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["the last export"]


@pytest.mark.slow
def test_a_layer_that_cannot_be_exported_is_named(capsys):
    Path("odd_layers.py").write_text(
        "from torch_geometric.nn import SAGEConv\n"
        "class Branching(SAGEConv):\n"
        "    def forward(self, x, edge_index):\n"
        "        return x if x.sum() > 0 else -x\n"
    )
    run = train("a2c", *noise("graph_box"), "policy.layer={_target_:odd_layers.Branching}")
    assert exit_status(["export", str(run)]) == 2
    assert "policy.layer=odd_layers.Branching" in capsys.readouterr().err


@pytest.mark.slow
def test_export_needs_no_env(capsys, monkeypatch):
    run = train("dqn", *noise("levels"))
    monkeypatch.delitem(gymnasium.registry, "ExportNoise-v0")
    assert [value.name for value in export(run).get_inputs()] == ["observation"]
    assert "made-up observations only" in capsys.readouterr().err


def test_bad_input_names_the_fix(capsys, monkeypatch):
    run = str(train("dqn", *noise("levels")))
    Path("file").touch()
    for arguments, message in [
        (["nowhere"], "not a run folder"),
        ([run, "out=policy.pt"], "ends in .onnx"),
        ([run, "out=file/policy.onnx"], "Cannot write"),
        ([run, "modl=best"], "Did you mean 'model'"),
    ]:
        assert exit_status(["export", *arguments]) == 2
        assert message in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "graphher_cli.export.export")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert exit_status(["export", run]) == 2
    assert "pip install '.[export]'" in capsys.readouterr().err
