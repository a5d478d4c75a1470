"""Pipelines to and from plain data: the YAML that users write and the JSON that models hold.

A spec maps each piece's name to its arguments, in order; `null` leaves a piece out. Reserved keys:
`piece` (a built-in piece, if not the name itself), `_target_` (a class of the user's), `pieces` (a nested
spec), and `before` or `after` (the name of a neighbour).
"""

import copy
import warnings
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from graphher_cli.errors import UsageError, suggest
from graphher_cli.importing import import_target
from graphher_cli.pipelines.piece import Piece
from graphher_cli.pipelines.pipeline import Pipeline

Spec = Mapping[str, Any]

# Each built-in piece's name in YAML, and its `module.Class` in this package. A new piece is listed only here.
BUILT_IN = {
    "normalise": "normalise.Normalise",
    "normalise_by_kind": "kinds.NormaliseByKind",
    "recentre": "observations.Recentre",
    "clip": "observations.Clip",
    "flatten": "observations.Flatten",
    "select": "observations.Select",
    "one_hot": "observations.OneHot",
    "task_code": "task_code.TaskCode",
    "one_task": "task_code.OneTask",
    "relative_goal": "goals.RelativeGoal",
    "relay_slots": "goals.RelaySlots",
    "hindsight_flag": "goals.HindsightFlag",
    "frame": "geometry.Frame",
    "periodic": "geometry.Periodic",
    "withheld": "geometry.Withheld",
    "close_up": "geometry.CloseUp",
    "edge_offsets": "geometry.EdgeOffsets",
    "frame_stack": "history.FrameStack",
    "change": "history.Change",
    "time_feature": "history.TimeFeature",
    "reward_scale": "learner.RewardScale",
    "mirror": "learner.Mirror",
    "shift": "learner.Shift",
    "random_shift": "learner.RandomShift",
    "clip_action": "actions.ClipAction",
    "rescale_action": "actions.RescaleAction",
    "step_action": "actions.StepAction",
    "entity_graph": "graphs.EntityGraph",
    "array_graph": "array_graph.ArrayGraph",
    "scene_columns": "scene_columns.SceneColumns",
    "mix_action": "scene_columns.MixAction",
    "scale_action": "scene_columns.ScaleAction",
    "first_object": "focus.FirstObject",
    "focus": "focus.Focus",
    "object_graph": "objects.ObjectGraph",
    "body_graph": "graphs.BodyGraph",
}
_KIND_OF_TARGET = {f"{__package__}.{path}": kind for kind, path in BUILT_IN.items()}


class UntrainedPiece(UsageError, UserWarning):
    """A piece has weights that would stay random. A saved model still opens, and a new run makes this an error."""


def built_in_class(kind: str) -> type[Piece]:
    """Imports the class of the piece that `BUILT_IN` lists as `kind`."""
    return resolve_name(f"{__package__}.{BUILT_IN[kind].replace('.', ':')}")


def build_pipeline(spec: Spec | Pipeline | None, place: str, trust_code: bool = True) -> Pipeline:
    """Builds a pipeline for `place`, which is env, input, learner or action.

    A ready pipeline is copied with its state. A `_target_` is imported only with `trust_code`.
    """
    if isinstance(spec, Pipeline):
        pipeline = copy.deepcopy(spec)
    else:
        pipeline = _from_spec(spec or {}, f"pipeline.{place}", trust_code)
    for piece in pipeline.leaves():
        places = ("env",) if piece.has_history else piece.places
        if place not in places:
            raise UsageError(f"Piece '{piece.name}' cannot run in pipeline.{place}. Move it to pipeline.{places[0]}.")
        if any(parameter.requires_grad for parameter in piece.parameters()):
            message = (
                f"Piece '{piece.name}' has trainable parameters, but no optimiser ever trains a piece. An encoder "
                "belongs in the policy: features_extractor_class in policy_kwargs (see docs/extending.md), or "
                "policy.layer for graphs. If the weights are to stay fixed, call self.requires_grad_(False)."
            )
            warnings.warn(UntrainedPiece(message), stacklevel=2)
    return pipeline


def _from_spec(spec: Spec, where: str, trust_code: bool) -> Pipeline:
    pipeline = Pipeline()
    moves = []  # made last, since a piece may name a neighbour that is listed after it
    for name, entry in spec.items():
        if entry is None:
            continue
        if not isinstance(entry, Mapping):
            raise UsageError(f"{where}.{name} must hold the piece's arguments ({{}} for none), or be null.")
        arguments = dict(entry)
        before, after = arguments.pop("before", None), arguments.pop("after", None)
        if before is not None and after is not None:
            raise UsageError(f"{where}.{name} has both before and after. Set one of them to null.")
        pipeline.append(_piece(name, arguments, f"{where}.{name}", trust_code), name)
        moves.append((name, before, after))
    for name, before, after in moves:
        if before is not None:
            pipeline.insert_before(before, pipeline.remove(name))
        elif after is not None:
            pipeline.insert_after(after, pipeline.remove(name))
    return pipeline


def _piece(name: str, arguments: dict[str, Any], where: str, trust_code: bool) -> Piece:
    if "pieces" in arguments:
        return _from_spec(arguments["pieces"], f"{where}.pieces", trust_code)
    if "_target_" in arguments:
        piece_class: Any = import_target(arguments.pop("_target_"), Piece, trust_code)
    else:
        kind = arguments.pop("piece", name)
        if kind not in BUILT_IN:
            raise UsageError(f"Unknown piece '{kind}' in {where}. {suggest(kind, BUILT_IN)} Your own need a _target_.")
        piece_class = built_in_class(kind)
    return piece_class.from_arguments(arguments, where)


def pipeline_spec(pipeline: Pipeline) -> dict[str, Any]:
    """The spec that rebuilds `pipeline`, with the constants that its pieces read from the env."""
    spec: dict[str, Any] = {}
    for piece in pipeline:
        target = f"{type(piece).__module__}.{type(piece).__qualname__}"
        if isinstance(piece, Pipeline):
            spec[piece.name] = {"pieces": pipeline_spec(piece)}
        elif target in _KIND_OF_TARGET:
            spec[piece.name] = {"piece": _KIND_OF_TARGET[target], **piece.arguments}
        else:
            spec[piece.name] = {"_target_": target, **piece.arguments}
    return spec
