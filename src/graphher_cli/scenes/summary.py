"""A scene in words, for the table that a run prints."""

from collections.abc import Mapping
from typing import Any

from graphher_cli.scenes.scene import Scene


def _listed(columns: list[int]) -> str:
    in_a_row = len(columns) > 2 and columns == list(range(columns[0], columns[-1] + 1))
    return f"{columns[0]}-{columns[-1]}" if in_a_row else ", ".join(map(str, columns))


def describe(scene: Scene, config: Mapping[str, Any]) -> dict[str, str]:
    """The summary's lines, by their labels. What follows from the scene is read from the run's final `config`."""
    steps = "demonstrated steps" if scene.in_demonstrations else "steps"
    how = f"found in {scene.found_in:,} {steps}" if scene.found_in else "declared"
    moved = "each of several objects" if scene.objects else "an object"
    within = f"within {scene.tolerance:g} of " if scene.tolerance else ""
    lines = {"scene": f"{how}: an effector moves {moved} to {within}its goal"}
    if scene.objects:
        columns = scene.objects.columns
        where = "; ".join(_listed(own) or "only in achieved_goal" for own in columns) if columns else "a node each"
        lines["  objects"] = f"{where}. Below, one object's columns follow those that belong to none."
    for role in ("effector", "object", "gripper", "joints"):
        parts = [f"{name.partition('.')[2]} {_listed(c)}" for name, c in scene.roles() if name.startswith(role)]
        if role == "effector":
            actions = scene.effector.actions
            parts.append(f"moved by actions {_listed(actions)}" if actions else "no action moves it along one axis")
            parts[-1] += f", which mix the env's {len(scene.mixing[0])}" if scene.mixing else ""
            if scene.effector.stride:
                parts.append(f"{scene.effector.stride:g} a step, after a lag of {scene.effector.lag:g}")
        if role == "object" and scene.object.position is None:
            parts.insert(0, "position in achieved_goal only")
        if role == "gripper" and scene.gripper.action is not None:
            parts.append(f"closes when action {scene.gripper.action} is {scene.gripper.closes:+}")
        if parts:
            lines[f"  {role}"] = "; ".join(parts)
    others = {
        "other points": [column for point in scene.points for column in point],
        "a previous frame": list(scene.previous),
        "kept as they are": scene.unexplained,
        "dropped as noise, copies or the object's tumbling": scene.ignore,
        "converted": sorted(scene.scale | scene.shift),
    }
    if text := "; ".join(f"{_listed(columns)} {fate}" for fate, columns in others.items() if columns):
        lines["  others"] = text
    pieces = {
        name for place in ("env", "input", "learner") for name, on in (config["pipeline"][place] or {}).items() if on
    }
    uses = {
        "one object at a time": "focus" in pieces,
        "a graph of all objects": "object_graph" in pieces,
        "credit for each object": (config["buffer"].get("objects") or {}).get("credit_within"),
        "inputs relative to the effector": "near_object" in pieces,
        "the object's own frame" if "at_goal" in pieces else "a frame that faces the object": "frame" in pieces,
        "the same policy everywhere on the table": scene.anywhere and not pieces & {"entity_graph", "object_graph"},
        "a mirror in x": "mirror_x" in pieces,
        "a mirror in y": "mirror_y" in pieces,
        "goals that must be held": config["buffer"].get("ends_on_success") is False,
        "a relay": (relay := config["buffer"].get("relay") or {}),
        "exploring that grips the object": relay.get("grip_action") is not None and relay.get("grip_share") != 0,
        "priority where the object moved": config["buffer"].get("priority_share"),
        "an entity graph": "entity_graph" in pieces,
    }
    lines["  so it uses"] = ", ".join(use for use, used in uses.items() if used) or "none of this"
    if pieces & {"mirror_x", "mirror_y", "withheld_place", "withheld_heading"}:
        lines["  symmetries"] = "are tested on training's own steps, and dropped if they fail"
    return lines
