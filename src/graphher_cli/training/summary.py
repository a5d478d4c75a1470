"""The table that `check` prints, and that a run prints before its first step."""

from gymnasium import spaces

from graphher_cli.scenes.scene import Scene
from graphher_cli.scenes.summary import describe
from graphher_cli.spaces.graphs import NodeChoice, Rows, has_action_mask, has_graph, is_feature, row_shape
from graphher_cli.spaces.keys import LINKS, NODES
from graphher_cli.training.checks import CheckedRun
from graphher_cli.training.curriculum import describe_stage
from graphher_cli.training.demonstrations import describe_demonstrations

IGNORES_SEED = "the env ignores its seed, so each eval gives another score and resuming closes an episode early"


def _shape(leaf: spaces.Space) -> str:
    if isinstance(leaf, NodeChoice):
        return "one node"
    if isinstance(leaf, spaces.Discrete):
        return f"one of {leaf.n}"
    size = "×".join(map(str, row_shape(leaf))) or "1"
    return f"{size} per {('node', 'edge')[leaf.column]}" if isinstance(leaf, Rows) else size


def summary(checked: CheckedRun, /, **more: object) -> str:
    """What the checks found and what will be trained, followed by the lines in `more`."""
    settings, interface, contract = checked.settings, checked.task.interface, checked.task.probe.contract
    leaves = interface.observation_space.items()
    lines: dict[str, object] = {
        "env": f"{settings.env.id or 'several'} × {settings.n_envs}{' in workers' if settings.workers else ''}",
        "observation": ", ".join(f"{key} ({_shape(leaf)})" for key, leaf in leaves if is_feature(key, leaf)),
        "action": _shape(interface.action_space) + ", masked" * has_action_mask(interface.observation_space),
        "success": checked.task.rule,
    }
    if interface.action_repeat > 1:
        lines["repeat"] = f"each action is held for {interface.action_repeat} env steps, and updates count decisions"
    if names := settings.env.task_names:
        lines["tasks"] = ", ".join(names)
    if has_graph(interface.codec.space):
        nodes, edges = (interface.codec.space[key].shape[0] for key in (NODES, LINKS))  # type: ignore[index]
        lines["padding"] = f"up to {nodes} nodes and {edges} edges"
    if contract is None:
        lines["reward"] = (
            f"{min(checked.task.probe.rewards):.3g} to {max(checked.task.probe.rewards):.3g} under random actions"
        )
    else:
        lines |= contract.describe()
    if not checked.task.probe.repeatable:
        lines["seeding"] = IGNORES_SEED
    buffer = checked.buffer
    when = "when full" if buffer.steps == buffer.capacity else f"for the run's {buffer.steps:,} steps"
    if settings.scene:
        lines |= describe(Scene.checked(settings.scene), settings.as_config())
    elif checked.task.scene_search.note:
        lines["scene"] = checked.task.scene_search.note
    if play := settings.as_config()["algo"].get("play"):
        lines["play"] = "a searched controller explores" + ", within your bounds" * bool({"low", "high"} & set(play))
    if checked.planning:
        lines["planner"] = f"waypoints from a graph of visited places, {checked.planning['spacing']:g} apart"
    algorithm = f"{settings.algo.name.upper()}, policy={settings.policy.name}"
    lines |= {
        "algorithm": f"{algorithm}, on {checked.device}, seed {settings.seed}",
        "input": " > ".join(checked.input_pipeline.names) or "as it is",
        "updates": checked.updates,
        "tuning": settings.tuning or "none",
        "buffer": f"{settings.buffer.name}, {buffer.size / 1e6:,.1f} MB {when}",
    }
    for index, stage in enumerate(settings.curriculum):
        lines[f"stage {index + 1}"] = describe_stage(stage)
    if checked.demonstrations is not None:
        lines["demos"] = describe_demonstrations(checked.demonstrations, settings)
    return "\n".join(f"{name:<13}{text}" for name, text in (lines | more).items())
