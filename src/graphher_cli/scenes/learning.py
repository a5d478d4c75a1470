"""What follows from a scene's time scale: the discount, the length of training episodes, and guided play."""

from typing import Any

from graphher_cli.scenes.scene import Scene, rounded

USUAL_GAMMA, HIGHEST_GAMMA = 0.95, 0.98
SPARE_DECISIONS = 20  # in an episode, for the fingers, for a second try and for staying at the goal


def learning_config(scene: Scene, repeat: int) -> dict[str, Any]:
    """The `env` and `algo` keys for decisions of `repeat` env steps. Unmeasured or with several objects, it has none."""
    effector = scene.effector
    if scene.objects or not (effector.stride and scene.way):
        return {"env": {}, "algo": {}}
    stride = effector.stride * scene.action_scale * repeat
    decisions = scene.way / stride  # at full speed, from the start to the object and on to the goal
    algo: dict[str, Any] = {"gamma": min(max(round(1 - 0.5 / decisions, 2), USUAL_GAMMA), HIGHEST_GAMMA)}
    if scene.play is not False and effector.actions is not None:
        algo["play"] = {
            "effector": effector.position,
            "actions": effector.actions,
            "reversed_actions": effector.reversed_actions,
            "stride": rounded(stride, 2),
            "lag": rounded(effector.lag / repeat, 2),
            "tolerance": scene.precision,
            "vertical": scene.vertical,
            "grip_action": scene.gripper.action,
            "grip_closes": scene.gripper.closes,
        } | (scene.play if isinstance(scene.play, dict) else {})
    return {"env": {"training_episode_steps": repeat * round(SPARE_DECISIONS + 1.7 * decisions)}, "algo": algo}
