"""Pipelines of named pieces, between the env, the buffer and the networks."""

from graphher_cli.pipelines.actions import ClipAction, RescaleAction
from graphher_cli.pipelines.body_graph import BodyGraph
from graphher_cli.pipelines.entity_graph import EntityGraph
from graphher_cli.pipelines.geometry import CloseUp, EdgeOffsets, Frame, Periodic
from graphher_cli.pipelines.goals import RelativeGoal, RelaySlots
from graphher_cli.pipelines.history import FrameStack, TimeFeature
from graphher_cli.pipelines.kinds import NormaliseByKind
from graphher_cli.pipelines.learner import Mirror, RewardScale, Shift
from graphher_cli.pipelines.normalise import Normalise
from graphher_cli.pipelines.observations import Clip, Flatten, OneHot, Select
from graphher_cli.pipelines.piece import Call, Piece
from graphher_cli.pipelines.pipeline import Pipeline
from graphher_cli.pipelines.spec import build_pipeline, pipeline_spec

__all__ = [
    "BodyGraph",
    "Call",
    "Clip",
    "ClipAction",
    "CloseUp",
    "EdgeOffsets",
    "EntityGraph",
    "Flatten",
    "Frame",
    "FrameStack",
    "Mirror",
    "Normalise",
    "NormaliseByKind",
    "OneHot",
    "Periodic",
    "Piece",
    "Pipeline",
    "RelativeGoal",
    "RelaySlots",
    "RescaleAction",
    "RewardScale",
    "Select",
    "Shift",
    "TimeFeature",
    "build_pipeline",
    "pipeline_spec",
]
