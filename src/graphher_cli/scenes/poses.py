"""What changes in a scene's config if the goal also holds the object's angle: all is seen in the object's own frame."""

import math
from typing import Any

from graphher_cli.scenes.scene import Scene, rounded
from graphher_cli.spaces.keys import ACHIEVED_GOAL, GOAL_KEYS, RELATIVE_GOAL
from graphher_cli.spaces.poses import LEVEL_RATIO

MOTION = "motion"  # the piece, and the key, of the effector's last move
WAVES = (3, 1.5)  # in radii: the lengths of the waves by which the networks can resolve the object's outline


def turn_to_object(config: dict[str, Any], scene: Scene, goal: dict[str, Any]) -> None:
    """Changes the derived `config` of a completed `scene` in place, for an `env.goal` that ends in an angle."""
    angle, pipeline, inputs = scene.dimensions, config["pipeline"], config["pipeline"]["input"]
    radius = goal["radius"] or scene.reach
    config["buffer"].pop("relay")  # It leads the effector to a point, and a turn is made from the object's rim.
    config["buffer"]["ends_on_success"] = False
    for name in ("relay_slots", "gripper_yaw", "object_yaw", "object_turn"):
        if "frame" in inputs or name == "relay_slots":
            inputs.pop(name, None)
    pipeline["env"].setdefault("scene_columns", {})["axes"] = scene.dimensions
    moves = not (scene.effector.velocity or scene.previous)  # A last move stands in for a velocity.
    if moves:
        pipeline["env"][MOTION] = {"piece": "change", "indices": scene.effector.position}
    for mirror in pipeline["learner"].values():
        mirror["negate"] |= {key: [angle] for key in GOAL_KEYS}
        mirror["negate"] |= {MOTION: mirror["positions"][ACHIEVED_GOAL]} if moves else {}
    if frame := inputs.get("frame"):
        frame |= {"key": ACHIEVED_GOAL, "heading": angle}
        frame["vectors"] |= {MOTION: [scene.plane]} if moves else {}
    close_up = {"piece": "close_up", "key": RELATIVE_GOAL}
    added: dict[str, Any] = {
        "near_goal": close_up | {"scale": scene.precision},
        "at_goal": close_up | {"scale": rounded(scene.precision / LEVEL_RATIO**2, 3)},
    }
    for number, length in enumerate(WAVES):
        folds = rounded(2 * math.pi / (length * radius), 3)
        added[f"outline_{number}"] = {"piece": "periodic", "indices": scene.object.offset, "folds": folds}
    select = inputs.pop("select")
    inputs |= {name: piece | {"before": "normalise"} for name, piece in added.items()} | {"select": select}
