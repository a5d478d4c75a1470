"""Merges what follows from a scene into a config, so that nothing that trains or loads needs to know of scenes."""

from graphher_cli.config.capabilities import AUTO, BUFFERS, POLICIES
from graphher_cli.config.settings import OWN_REWARDS, GoalSettings
from graphher_cli.errors import UsageError
from graphher_cli.scenes.derived import Config, derived_config, entity_graph, merged, with_withheld_heading
from graphher_cli.scenes.learning import USUAL_GAMMA, learning_config
from graphher_cli.scenes.scene import Scene

JITTER_SHARE = 0.5  # A tight tolerance is learnt from goals that were just missed.


def with_scene(config: Config, scene: Scene | None) -> Config:
    """`config` with what follows from the scene underneath it, so that the user's own keys win."""
    config = _with_goal(config)
    env = dict(config["env"])
    known = env.pop("scene", None)
    # A preset's columns give any algorithm a graph, also with scene=null.
    if known and Scene.checked(known).object.position and known.get("objects") is None:
        env["entity_graph"] = merged(entity_graph(Scene.checked(known)), env.get("entity_graph") or {})
    derived = derived_config(scene, POLICIES[config["policy"]["name"]].reads_graphs, env.get("goal")) if scene else None
    if derived and env.get("action_repeat") == AUTO:
        env |= {"action_repeat": 1} if (config.get("demos") or {}).get("source") else derived["env"]
    buffer = _buffer(derived["buffer"] if derived else {}, config["buffer"], bool(known or derived))
    config = _with_learning(config | {"env": env, "buffer": buffer, "scene": scene and scene.as_config()}, scene)
    if derived is None:
        inputs = config["pipeline"]["input"]
        inputs = with_withheld_heading(inputs) if isinstance(inputs, dict) else inputs
        return config | {"pipeline": config["pipeline"] | {"input": inputs}}
    own = {place: spec or {} for place, spec in config["pipeline"].items()}
    return config | {"pipeline": own | _pipelines(derived["pipeline"], own)}


def _with_goal(config: Config) -> Config:
    """`config` with what follows from the rotations and the levels of `env.goal`, also without a scene."""
    if not config["env"].get("goal"):
        return config
    goal, inputs = GoalSettings.checked(config["env"]["goal"], "env.goal."), config["pipeline"]["input"]
    if goal.n_levels > 1 and BUFFERS[config["buffer"]["name"]].hindsight:
        config = config | {"buffer": {"jitter_share": JITTER_SHARE} | config["buffer"]}
    if goal.pose.columns and isinstance(inputs, dict) and isinstance(own := inputs.get("relative_goal"), dict):
        pose = goal.model_dump(include=set(goal.pose._fields), exclude_defaults=True)
        config = merged(config, {"pipeline": {"input": {"relative_goal": pose | own}}})
    return config


def _with_learning(config: Config, scene: Scene | None) -> Config:
    """`config` with what follows from the scene's time scale, and with the input that the env's own task needs."""
    env, algo, buffer, pipeline = (config[key] for key in ("env", "algo", "buffer", "pipeline"))
    derived, kind = learning_config(scene, env), BUFFERS[buffer["name"]]
    gamma = derived["algo"].pop("gamma", USUAL_GAMMA)
    if algo.get("gamma") == AUTO:
        algo = algo | {"gamma": gamma}
    if not kind.on_policy:
        env = env | {key: value for key, value in derived["env"].items() if env.get(key) is None}
        algo = merged(derived["algo"], algo)
    if kind.hindsight:
        buffer = merged(derived["buffer"], {"relay": None} | buffer) if derived["buffer"] else buffer
        if (env.get("goal") or {}).get("reward") in OWN_REWARDS and isinstance(inputs := pipeline["input"], dict):
            pipeline = pipeline | {"input": inputs | {"hindsight_flag": inputs.get("hindsight_flag", {})}}
    return config | {"env": env, "algo": algo, "buffer": buffer, "pipeline": pipeline}


def _buffer(derived: Config, own: Config, knows_columns: bool) -> Config:
    """The buffer's own keys, with the scene's values where those are open."""
    buffer = dict(own)
    if own.get("priority_cap") == AUTO:
        buffer["priority_cap"] = derived.get("priority_cap")
    if isinstance(relay := own.get("relay"), dict):
        if "relay" in derived:
            buffer["relay"] = derived["relay"] | relay
        elif knows_columns and "effector" not in relay:
            buffer["relay"] = None
    if BUFFERS[own["name"]].hindsight:
        open_keys = [key for key in ("still_distance", "ends_on_success") if own.get(key) is None]
        buffer |= {key: derived[key] for key in open_keys if key in derived}
        if "objects" in derived:
            buffer["objects"] = derived["objects"] | (own.get("objects") or {})
    return buffer


def _pipelines(derived: Config, own: Config) -> Config:
    """The scene's pieces with the user's laid over them. Its env piece comes after the user's, as in the trials."""
    inputs = merged(derived["input"], own["input"])
    if "object_graph" in derived["input"]:  # The graph's nodes hold the relative goals.
        inputs["relative_goal"] = None
    elif inputs["relative_goal"] is None:
        raise UsageError("A scene needs pipeline.input.relative_goal. Keep that piece, or set scene=null.")
    if not inputs.get("frame"):  # The heading comes from that piece.
        inputs.pop("withheld_heading", None)
    if inputs.get("normalise") is None:
        inputs = {
            name: {**entry, "before": None} if entry and entry.get("before") == "normalise" else entry
            for name, entry in inputs.items()
        }
    return {
        "env": own["env"] | merged(derived["env"], own["env"]),
        "learner": merged(derived["learner"], own["learner"]),
        "input": inputs,
        "action": merged(derived.get("action", {}), own["action"]),
    }
