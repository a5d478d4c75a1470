"""What follows from a scene's time scale: the discount, the length of training episodes, and guided play."""

from typing import Any

from graphher_cli.scenes.scene import Scene, rounded

USUAL_GAMMA, HIGHEST_GAMMA = 0.95, 0.98
SPARE_DECISIONS = 20  # in an episode, for the fingers, for a second try and for staying at the goal
# Hindsight cannot teach where the env's own success ends. Only episodes that stay long enough to drift away show that.
HOLDING_DECISIONS = 15
TURNING = 2.5  # An object that must also be turned takes this many times as long.
# The controller cannot turn an object to its goal, so its part is to bring about many different pushes.
TURNING_PLAY = {"episodes": 60, "share": 0.1, "noise": 0.3}


def learning_config(scene: Scene | None, env: dict[str, Any]) -> dict[str, Any]:
    """The `env`, `algo` and `buffer` keys for an env's config. Unmeasured or with many objects, a scene has none."""
    if scene is None or scene.objects or not ((effector := scene.effector).stride and scene.way):
        return {"env": {}, "algo": {}, "buffer": {}}
    repeat = max(repeat, 1) if isinstance(repeat := env.get("action_repeat"), int) else 1
    turns, buffer = bool((env.get("goal") or {}).get("angles")), {}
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
            **(TURNING_PLAY if turns else {}),
        } | (scene.play if isinstance(scene.play, dict) else {})
        if not turns:  # The controller's successes are worth copying, and it leads to the object better than a relay.
            algo["imitation"] = 1.0
            buffer = {"success_priority": 3.0, "relay": {"guide_share": 0.0, "grip_share": 0.0}}
    spare = SPARE_DECISIONS + HOLDING_DECISIONS * ((env.get("goal") or {}).get("reward") == "flag")
    length = round((spare + 1.7 * decisions) * (TURNING if turns else 1))
    return {"env": {"training_episode_steps": repeat * length}, "algo": algo, "buffer": buffer}
