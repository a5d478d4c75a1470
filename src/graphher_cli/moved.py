"""Keeps the names of earlier releases importable, for users' programs and for the pickles inside SB3 zips.

When a module or a public name moves, add a line to `MOVED`. There are no stub files.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# From the old place to today's, both under graphher_cli. A `module:name` line overrules its module's line.
MOVED = {
    "algorithms.off_policy:NO_VALUES_SEEN": "algorithms.bounds:NO_VALUES_SEEN",
    "algorithms.on_policy:A2C": "algorithms.a2c:A2C",
    "algorithms.on_policy:PPO": "algorithms.ppo:PPO",
    "algorithms.optimising": "algorithms.fast.optimising",
    "algorithms.optimising:Follower": "algorithms.fast.optimising:PolyakUpdater",
    "algorithms.optimising:Stepper": "algorithms.fast.optimising:FusedOptimizer",
    "algorithms.optimising:widened_bounds": "algorithms.bounds:widened_bounds",
    "algorithms.sac:TQC": "algorithms.tqc:TQC",
    "algorithms.td3:DDPG": "algorithms.ddpg:DDPG",
    "buffers.episodes:Draw": "goals.episodes:Draw",
    "buffers.goal_selection": "goals.selection",
    "buffers.relay:Relay": "goals.relay:Relay",
    "buffers.relay:Share": "goals.relay:Share",
    "buffers.replay:ACTION": "spaces.keys:STEP_ACTION",
    "buffers.replay:ENDING": "spaces.keys:STEP_ENDING",
    "buffers.replay:ENDS_AT_GOAL": "goals.returns:ENDS_AT_GOAL",
    "buffers.replay:REWARD": "spaces.keys:STEP_REWARD",
    "buffers.replay:Returns": "goals.returns:Returns",
    "cli.compose": "composing.composer",
    "cli.compose:OPTIONS": "composing.request:OPTIONS",
    "cli.compose:PATH_KEYS": "composing.request:PATH_KEYS",
    "cli.compose:Request": "composing.request:Request",
    "cli.compose:normalised": "composing.request:normalised",
    "cli.config_source": "composing.config_source",
    "cli.list:GROUPS": "config.groups:GROUPS",
    "cli.list:descriptions": "config.groups:descriptions",
    "cli.sweep": "sweeps.supervisor",
    "cli.sweep_folder": "sweeps.folder",
    "cli.sweep_jobs": "sweeps.jobs",
    "cli.sweep_launchers": "sweeps.launchers",
    "cli.sweep_search": "sweeps.search",
    "cli.sweep_table": "sweeps.table",
    "cli.sweep_task": "sweeps.task",
    "envs.body_layout": "scenes.body_layout",
    "envs.contract": "goals.contract",
    "envs.goal_functions": "goals.functions",
    "envs.goal_leaks": "goals.leaks",
    "envs.graph_layout": "scenes.graph_layout",
    "envs.tape": "envs.vector.tracker",
    "envs.tape:EVALUATION": "envs.seeding:EVALUATION",
    "envs.tape:PROBING": "envs.seeding:PROBING",
    "envs.tape:SeededEpisodes": "envs.seeding:SeededEpisodes",
    "envs.tape:TRAINING": "envs.seeding:TRAINING",
    "envs.tape:Tape": "envs.vector.tracker:EpisodeTracker",
    "envs.tape:episode_seed": "envs.seeding:episode_seed",
    "envs.vector_slot": "envs.vector.slot",
    "envs.vector_worker": "envs.vector.worker",
    "pipelines.goals:HELPER": "spaces.keys:HELPER",
    "pipelines.goals:HELPER_GOAL": "spaces.keys:HELPER_GOAL",
    "pipelines.goals:RELATIVE_GOAL": "spaces.keys:RELATIVE_GOAL",
    "pipelines.piece:ACTION": "spaces.keys:ACTION",
    "pipelines.piece:NEXT": "spaces.keys:NEXT",
    "pipelines.piece:REWARD": "spaces.keys:REWARD",
    "reports.export": "export.export",
    "reports.onnx_convert": "export.convert",
    "reports.onnx_operations": "export.operations",
    "reports.onnx_policy": "export.policy",
    "reports.onnx_trials": "export.trials",
    "reports.output": "runs.output",
    "reports.video": "video.video",
    "spaces.features:ACHIEVED_GOAL": "spaces.keys:ACHIEVED_GOAL",
    "spaces.features:DESIRED_GOAL": "spaces.keys:DESIRED_GOAL",
    "spaces.features:GOAL_KEYS": "spaces.keys:GOAL_KEYS",
    "spaces.features:OBSERVATION": "spaces.keys:OBSERVATION",
    "spaces.graphs:COUNTS": "spaces.keys:COUNTS",
    "spaces.graphs:EDGES": "spaces.keys:EDGES",
    "spaces.graphs:LINKS": "spaces.keys:LINKS",
    "spaces.graphs:MASK": "spaces.keys:MASK",
    "spaces.graphs:NODES": "spaces.keys:NODES",
    "spaces.graphs:STRUCTURE_KEYS": "spaces.keys:STRUCTURE_KEYS",
    "training.agent": "agent.agent",
    "training.choices": "config.choices",
    "training.console:summary": "training.summary:summary",
    "training.evaluation": "agent.evaluation",
    "training.isolation": "sweeps.isolation",
    "training.launch:torch_threads": "agent.threads:torch_threads",
    "training.models": "config.constructors",
    "training.objective": "sweeps.objective",
    "training.plan:build_env": "config.environment:build_env",
    "training.recording": "video.camera",
    "training.recording:EvaluationVideos": "training.videos:EvaluationVideos",
    "training.saved_run": "agent.saved_run",
    "training.settings": "config.settings",
    "video_files": "video.files",
    "video_files:evaluation_video": "runs.folder:evaluation_video",
    "yaml_files": "config.yaml_files",
}
_PREFIX = f"{__package__}."
_OLD_MODULES = {_PREFIX + old.partition(":")[0] for old in MOVED}


def _moved_attribute(module: str, name: str) -> Any:
    """Looks up, in its new place, a name that `module` once had."""
    old = module.removeprefix(_PREFIX)
    target = MOVED.get(f"{old}:{name}") or MOVED.get(old)
    if target is None or name.startswith("__"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    new_module, _, new_name = target.partition(":")
    return getattr(importlib.import_module(_PREFIX + new_module), new_name or name)


class _ForwardingLoader(SourceFileLoader):
    """Runs a module's source, if it still has any, and forwards the names that it no longer defines."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_moved_attribute, self.name)


class _MovedFinder:
    """An import hook for the modules that `MOVED` names."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _ForwardingLoader(name, spec.origin or "")
        return spec


def install() -> None:
    """Makes the old names importable. The package does this when it is first imported."""
    sys.meta_path.insert(0, _MovedFinder)
