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
PLAY_IN_TURNS = {"turns": True, "noise": 0.03}  # A tower leans and falls if each cube is a little off.
IMITATION, IMITATION_IN_TURNS = 1.0, 32.0  # The controller puts a cube down more exactly than the critic can judge.


def learning_config(scene: Scene | None, env: dict[str, Any]) -> dict[str, Any]:
    """The `env`, `algo` and `buffer` keys for an env's config. A scene that is not measured has none."""
    config: dict[str, Any] = {"env": {}, "algo": {}, "buffer": {}}
    if scene is None or not scene.effector.stride:
        return config
    repeat = max(repeat, 1) if isinstance(repeat := env.get("action_repeat"), int) else 1
    goal, stride = env.get("goal") or {}, scene.effector.stride * scene.action_scale * repeat
    if scene.way and not scene.objects:
        decisions = scene.way / stride  # at full speed, from the start to the object and on to the goal
        spare = SPARE_DECISIONS + HOLDING_DECISIONS * (goal.get("reward") == "flag")
        length = round((spare + 1.7 * decisions) * (TURNING if goal.get("angles") else 1))
        config["algo"]["gamma"] = min(max(round(1 - 0.5 / decisions, 2), USUAL_GAMMA), HIGHEST_GAMMA)
        config["env"]["training_episode_steps"] = repeat * length
    # Among other objects, the controller can only lift: it would push through those that lie in its way.
    can_play = scene.objects.focus and scene.gripper.action is not None if scene.objects else scene.way
    if can_play and scene.play is not False and scene.effector.actions is not None:
        own = scene.play if isinstance(scene.play, dict) else {}
        config["algo"]["play"] = _play(scene, stride, repeat) | (TURNING_PLAY if goal.get("angles") else {}) | own
        if not goal.get("angles"):  # Its successes are worth copying, and it leads to the object better than a relay.
            config["algo"]["imitation"] = IMITATION_IN_TURNS if scene.objects else IMITATION
            config["buffer"] = {"success_priority": 3.0, "relay": {"guide_share": 0.0, "grip_share": 0.0}}
    return config


def _play(scene: Scene, stride: float, repeat: int) -> dict[str, Any]:
    return {
        **scene.effector.model_dump(include={"actions", "reversed_actions"}),
        "effector": scene.effector.position,
        "stride": rounded(stride, 2),
        "lag": rounded(scene.effector.lag / repeat, 2),
        "tolerance": scene.precision,
        "vertical": scene.vertical,
        "grip_action": scene.gripper.action,
        "grip_closes": scene.gripper.closes,
        **(PLAY_IN_TURNS if scene.objects else {}),
    }
