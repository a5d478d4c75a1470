"""A stored run's policy as an ONNX file, which is written only once it agrees with `predict`."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from gymnasium import spaces

from graphher_cli.agent.agent import Agent, torch_threads
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.config.settings import EnvSettings
from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.errors import UsageError
from graphher_cli.export.bare import BarePolicy
from graphher_cli.export.convert import convert, session
from graphher_cli.export.policy import BATCH, EPISODE_START, HISTORY, NEXT_HISTORY, OnnxPolicy
from graphher_cli.pipelines import Call, Piece
from graphher_cli.pipelines.objects import ObjectsPiece
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.pipelines.pipeline import is_built_in
from graphher_cli.runs.files import output_file
from graphher_cli.spaces.codec import ObservationCodec
from graphher_cli.spaces.features import is_image
from graphher_cli.spaces.graphs import Batch, NodeRows, has_action_mask
from graphher_cli.spaces.keys import ACTION, MASK, NODES
from graphher_cli.training.console import warn

NOTES = "instructions"  # the entry of the file's metadata that says what a caller must still do
WAYPOINTS = "Give desired_goal a waypoint from the graph in the metadata's 'planner', as docs/planning.md shows."
TOLERANCE = 1e-4  # Rounding differs by about 1e-6. For actions above 1, this is relative to the largest.
TIE_SHARE = 0.01  # This share of discrete choices may differ, because rounding can tip a tie between two scores.
TRACED_GRAPH = (7, 13)  # Its nodes and edges. The tracer would take sizes of 0 and 1 for constants.
EPISODES, STEPS = 4, 25  # of the policy's own play, in the check
SMALL_GRAPHS = ((1, 0), (2, 1), (5, 0), (12, 40))  # the nodes and edges of the random graphs in the check
LARGE_GRAPH = 200  # the least number of nodes in the check's largest graph


class Mismatch(Exception):
    """The file and the policy disagree."""


class Export(NamedTuple):
    """An ONNX model, and how it compared with `predict`. As a string, it lists the inputs and the output."""

    model: onnx.ModelProto
    observations: int
    largest_graph: int | None
    difference: float  # the largest; for discrete actions, the share that differ

    def __str__(self) -> str:
        lines = []
        for role, values in (("input", self.model.graph.input), ("output", self.model.graph.output)):
            for value in values:
                kind = value.type.tensor_type
                shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in kind.shape.dim)
                dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
                lines.append(f"{role:<8}{value.name:<24} {dtype!s:<9}({shape})")
        graphs = "" if self.largest_graph is None else f", with graphs of up to {self.largest_graph} nodes"
        found = f"the largest difference is {self.difference:.1e}"
        lines += [line for one in self.model.metadata_props if one.key == NOTES for line in one.value.splitlines()]
        if self.model.graph.output[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            found = f"{1 - self.difference:.1%} of the choices are the same"
        return "\n".join([*lines, f"Compared with predict on {self.observations} observations{graphs}: {found}."])


def played(saved: SavedRun) -> list[Any]:
    """Observations from the policy's own episodes. Random ones alone would mostly be clipped by the normaliser."""
    seen = []
    with contextlib.closing(saved.build_env()) as env:
        for episode in range(EPISODES):
            observation, _ = env.reset(seed=episode_seed(saved.settings.evaluation_seed, EVALUATION, 0, episode))
            state = None
            for _ in range(STEPS):
                seen.append(copy.deepcopy(observation))
                action, state = saved.agent.predict(observation, state, deterministic=True)
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    break
    return seen


def made_up(codec: ObservationCodec, nodes: int, edges: int, random: np.random.Generator) -> Any:
    """A random observation whose graph, if it has one, is of the given size."""
    masks_nodes = isinstance(codec.space.spaces.get(MASK), NodeRows)

    def draw(space: Any, rows: tuple[int, ...] = (), name: object = None) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: draw(child, rows, key) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(draw(child, rows) for child in space)
        if isinstance(space, spaces.Graph):
            features = None if space.edge_space is None else draw(space.edge_space, (edges,))
            links = random.integers(max(nodes, 1), size=(edges, 2))
            return spaces.GraphInstance(draw(space.node_space, (nodes,)), features, links)
        if isinstance(space, spaces.Sequence):
            row = space.feature_space
            return draw(row, (nodes,)) if space.stack else tuple(draw(row) for _ in range(nodes))
        shape = (*rows, *space.shape)
        if name == MASK and masks_nodes:
            return random.integers(2, size=nodes)
        if name == MASK and (has_action_mask(codec.space) or MASK in codec.free_keys):
            return random.integers(2, size=shape)
        if is_image(space):
            return random.integers(256, size=shape, dtype=np.uint8)
        if isinstance(space, spaces.Box):
            return np.clip(random.normal(size=shape), space.low, space.high).astype(space.dtype)
        count = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        return random.integers(space.n if count is None else count, size=shape) + getattr(space, "start", 0)

    return draw(codec.source)


def _difference(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference, or for discrete actions the share that differ. Raises `Mismatch` if it is too much."""
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            raise Mismatch(f"the file gives shape {ours.shape} in place of {theirs.shape}")
    ours, theirs = (np.concatenate([array.ravel() for array in arrays]) for arrays in (found, expected))
    if ours.dtype.kind != "f":
        if (share := float(np.mean(ours != theirs))) > TIE_SHARE:
            raise Mismatch(f"{share:.0%} of the file's choices differ")
        return share
    largest = float(np.abs(ours - theirs).max())
    if not largest <= TOLERANCE * max(1.0, np.abs(theirs).max()):
        raise Mismatch(f"the file's values differ by up to {largest:.1e}")
    return largest


def _compare(model: onnx.ModelProto, module: OnnxPolicy, agent: Agent, observations: list[Any]) -> float:
    """Runs the ONNX model and `predict` on the observations, and gives their `_difference`."""
    runtime, found, expected = session(model), [], []
    feeds = [module.feed(observation) for observation in observations]
    for index, (observation, feed) in enumerate(zip(observations, feeds, strict=True)):
        if index % STEPS == 0:
            state, history = None, module.first_history(feed)
        (wanted,), state = agent.decide([observation], np.array([state is None]), state, deterministic=True)
        action, *following = runtime.run(None, feed | history)
        if history:
            history = dict(zip(history, [np.zeros(1, np.int64), *following], strict=True))
        found.append(action)
        expected.append(np.asarray(wanted))
    if not module.batched:
        return _difference(found, expected)
    if module.free_batch:  # All the observations are also run as one batch, in which each starts an episode.
        found += runtime.run([ACTION], _stacked(feeds) | module.first_history(_stacked(feeds)))
        expected += [np.asarray(agent.predict(one, deterministic=True)[0]) for one in observations]
    return _difference([row for rows in found for row in rows], expected)


def _stacked(feeds: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


class _Alone(torch.nn.Module):
    """One piece, to be exported by itself."""

    def __init__(self, piece: Piece, shared: dict[str, Any]) -> None:
        super().__init__()
        self.piece, self.shared = piece, shared

    def forward(self, batch: Tensors) -> list[torch.Tensor]:
        """Copies of the piece's outputs, so that none is also an input."""
        return [value.clone() for value in self.piece.forward(batch, Call(shared=dict(self.shared))).values()]


def _piece_inputs(module: OnnxPolicy, example: Tensors) -> Iterator[tuple[str, _Alone, Tensors]]:
    """Yields each piece's place, the piece as a module of its own, and the batch that it is given."""
    batch = observed = module.encode(example)
    pipelines = {"env": module.env_pipeline, "input": module.policy.pipeline, "action": module.action_pipeline}
    for place, pipeline in pipelines.items():
        if place == "input":
            observed = batch
        elif place == "action":
            batch = {ACTION: module.policy.act(Batch(observed))}
        call = Call(episode_start=example[EPISODE_START] != 0, history={}) if module.has_history else Call()
        call.observed = module.encode(example)
        for piece in pipeline.leaves():
            yield place, _Alone(piece, dict(call.shared)), batch
            batch = piece.forward(batch, call)


def _cause(error: BaseException) -> str:
    """The first line of the error that began a chain of errors."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = next(iter(str(error).strip().splitlines()), "")[:160]
    return line if isinstance(error, Mismatch) else f"{type(error).__name__}: {line}"


@torch.no_grad()
def _refusal(module: OnnxPolicy, example: Tensors, error: Exception) -> UsageError:
    """Finds the part at fault by exporting the user's own pieces one by one. The built-in ones all export."""
    for place, alone, batch in _piece_inputs(module, example):
        if is_built_in(alone.piece) or alone.piece.has_history:
            continue
        try:
            given = {key: value.clone() for key, value in batch.items()}
            expected = alone(batch)
            free = {key: f"rows of {key}" for key, value in given.items() if len(value) > 1}
            model = convert(alone, given, free, [f"output {index}" for index in range(len(expected))])
            found = session(model).run(None, {key: value.numpy() for key, value in given.items()})
            _difference([array.astype(float) for array in found], [value.numpy() for value in expected])
        except Exception as piece_error:
            return UsageError(
                f"Cannot export '{alone.piece.name}' in pipeline.{place} ({_cause(piece_error)}). Write its forward "
                "in torch operations that ONNX has, with no NumPy, randomness, len() or branches on values."
            )
    if graphs := module.policy.graphs:
        return UsageError(
            f"Cannot export the graph network with policy.layer={graphs.architecture.layer} ({_cause(error)}). "
            "Train with another layer, or act through graphher_cli.load."
        )
    return UsageError(f"Cannot export this policy ({_cause(error)}). Act through graphher_cli.load.")


def export_agent(agent: Agent, observations: list[Any], env: EnvSettings | None = None, bare: bool = True) -> Export:
    """Converts the agent, and compares the result with it on `observations` and on made-up ones.

    `env` is what the run put around its env. With `bare`, the file holds its goal's mapping.
    """
    planning = {}
    if agent.navigator:  # The file holds the policy alone, and its caller looks up the waypoints.
        planning = {"planner": agent.navigator.exported(agent.interface.env_pipeline.names)}
        agent, bare = Agent(agent.policy, agent.interface), False
    module = (BarePolicy(agent, env.goal, env) if env and env.goal and bare else OnnxPolicy(agent)).eval()
    if module.has_history and not module.batched:
        names = " and ".join(f"'{piece.name}'" for piece in module.env_pipeline.leaves() if piece.has_history)
        raise UsageError(
            f"Cannot export {names} in pipeline.env, since its history would change size with the graph. "
            "Train without it, or act through graphher_cli.load."
        )
    codec = agent.interface.codec
    random = np.random.default_rng(0)
    sizes = list(SMALL_GRAPHS)
    largest = None
    if not module.batched:
        if not any(isinstance(piece, ObjectsPiece) for piece in module.modules()):  # Those need an object.
            sizes.append((0, 0))
        seen = [len(codec.encode(observation)[NODES]) for observation in observations]
        largest = max([LARGE_GRAPH, *(2 * nodes for nodes in seen)])
        sizes.append((largest, 4 * largest))
    observations = [*observations, *(module.consistent(made_up(codec, *size, random)) for size in sizes)]

    feeds = [module.feed(made_up(codec, *TRACED_GRAPH, random)) for _ in range(3)]
    arrays = _stacked(feeds) if module.free_batch else feeds[0]
    arrays |= module.first_history(arrays)
    example = {name: torch.from_numpy(array) for name, array in arrays.items()}
    free = {entry.name: entry.axis for entry in module.inputs if entry.axis and entry.name in arrays}
    free = dict.fromkeys(arrays, BATCH) if module.free_batch else {} if module.batched else free
    outputs = [ACTION, *(name.replace(HISTORY, NEXT_HISTORY, 1) for name in arrays if module.is_history(name))]
    wrappers = [f"Apply the wrapper {spec['_target_']}." for spec in env.wrappers] if env else []
    instructions = wrappers + module.instructions() + [WAYPOINTS] * len(planning)
    notes = {"action_repeat": str(agent.interface.action_repeat), NOTES: "\n".join(instructions), **planning}
    try:
        model = convert(module, example, free, outputs)
        onnx.helper.set_model_props(model, notes)
        return Export(model, len(observations), largest, _compare(model, module, agent, observations))
    except Exception as error:
        raise _refusal(module, example, error) from error


def write_onnx(saved: SavedRun, out: Path, bare: bool = True) -> Export:
    """Exports a stored run's policy to `out`. One that fails the check raises `UsageError`, and leaves no file."""
    with output_file(out, ".onnx") as partial, torch_threads(saved.settings.threads):
        try:
            observations = played(saved)
        except Exception as error:  # The file does not depend on the env, so that need not be installed.
            warn(f"The env did not run, so the file is checked on made-up observations only. {error}")
            observations = []
        export = export_agent(saved.agent, observations, saved.settings.env, bare)
        partial.write_bytes(export.model.SerializeToString())
    return export
