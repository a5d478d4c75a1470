"""Finds a config's scene on its env, or tests the one that it declares."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.config.capabilities import BUFFERS, POLICIES
from graphher_cli.config.settings import DemoSettings
from graphher_cli.demos.episodes import read_episodes
from graphher_cli.demos.fitting import Dataset, fit_dataset
from graphher_cli.demos.layout import unpack_infos
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.errors import UsageError, brief
from graphher_cli.finder.checking import checked_scene, completed_by, hand_written_faults
from graphher_cli.finder.finding import find_scene, scene_in
from graphher_cli.finder.limits import DEMONSTRATIONS, MAX_COLUMNS, MAX_OBJECTS, MAX_STEPS
from graphher_cli.finder.objects import may_hold_objects, object_columns
from graphher_cli.finder.steps import NoScene, Reward, State, Steps, Trials, vector_keys
from graphher_cli.goals.functions import goal_functions
from graphher_cli.importing import import_target
from graphher_cli.pipelines import Piece
from graphher_cli.pipelines.spec import BUILT_IN, built_in_class
from graphher_cli.runs.folder import source_config
from graphher_cli.scenes.claims import claims_of, flat_keys
from graphher_cli.scenes.derived import Config, merged, object_layout
from graphher_cli.scenes.scene import Objects, Scene
from graphher_cli.spaces.graphs import NodeRows, Rows, has_graph, row_shape
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, OBSERVATION

NEEDS_GOALS = "a scene needs an achieved_goal and a desired_goal that are positions in two or three dimensions"
NEEDS_ACTIONS = "a scene needs one vector of bounded continuous actions"
# Keys under these names only adjust a scene's own pieces.
DERIVED_NAMES = ["gripper_yaw", "object_yaw", "object_turn", "near_object", "near_goal"]
DERIVED_NAMES += ["withheld_heading", "withheld_place", "at_goal", "outline_0", "outline_1"]


class ScenePlan(NamedTuple):
    """What a config says of its scene, before any step: it declares one, leaves it to a search, or has none."""

    declared: Scene | None = None
    search: bool = False
    note: str = ""  # Why there will be none.
    is_final: bool = False  # Nothing may be added to the declared scene.


class SceneSearch(NamedTuple):
    """A run's scene or why there is none, and the env steps that looking for it took."""

    scene: Scene | None = None
    steps: int = 0
    note: str = "none, as when the run began"
    dataset: Dataset | None = None  # The demonstrations, if the search has had to fit them to the env.
    actions: Sequence[np.ndarray] = ()  # of each trial
    trials: Sequence[Any] = ()  # The same trials as the bare env gave them, from which the run learns.


def plan_scene(config: Config, env: gymnasium.Env, goals: bool) -> ScenePlan:
    """Reads `scene`, the preset's scene and that of `init_from`. `goals` says whether the env has goal keys."""
    given, known = config.get("scene"), config["env"].get("scene")
    if isinstance(given, dict):
        if "effector.position" in flat_keys(values := merged(known or {}, given)):
            return ScenePlan(_declared(values, config, env))
        Scene.checked(merged(values, {"effector": {"position": [0, 1]}}))  # The search adds to these keys.
    elif given not in (None, "auto"):
        raise UsageError(f"scene must be auto, null or a description of the columns, not {given!r}.")
    if given is None:
        return ScenePlan(note="none, as the config has scene=null")
    if BUFFERS[config["buffer"]["name"]].on_policy:
        return ScenePlan(note="none: PPO and A2C cannot use one")
    if source := source_config(config):
        stored = source.get("scene")
        # Its weights fit no other inputs.
        scene = stored and _declared(claims_of(stored), config, env)
        return ScenePlan(scene, note="none, as in the run of init_from", is_final=True)
    if own := next(_own_settings(config), None):
        return ScenePlan(note=f"not looked for, as the config has its own {own}")
    if known:
        return ScenePlan(_declared(known, config, env))
    if not (goals or config["pipeline"]["env"]):  # An env piece may be what names the goals.
        return ScenePlan(note=f"none: {NEEDS_GOALS}")
    return ScenePlan(search=_has_flat_actions(env), note=f"none: {NEEDS_ACTIONS}")


def most_scene_steps(plan: ScenePlan, config: Config) -> int:
    """The most env steps that searching for a scene, or testing what the config claims, can take."""
    return MAX_STEPS * ((plan.search or plan.declared is not None) + any(_hand_written(config, config)))


def search_scene(config: Config, env: gymnasium.Env) -> SceneSearch:
    """Looks for a scene in the demonstrations, and else by trials in the env."""
    taken: list[Trials] = []
    dataset, given = None, config["scene"] if isinstance(config.get("scene"), dict) else {}

    def none(reason: object) -> SceneSearch:
        steps = sum(trials.n_steps for trials in taken[-1:])
        return SceneSearch(None, steps, f"none in {steps:,} steps: {reason}" if steps else f"none: {reason}", dataset)

    try:
        layout = _find_objects(config, env, taken)
        taken.append(trials := open_trials(config, env, given.get("keys"), layout, sum(one.n_steps for one in taken)))
        require_object_task(trials)
        reward = reward_of(config, env, trials, many=layout is not None)
    except Exception as error:  # The run's own checks explain an env's faults better.
        return none(error if isinstance(error, NoScene) else f"the trials ended in {brief(error)}")
    demos, box = DemoSettings.checked(config.get("demos") or {}, "demos."), _box(given, trials)
    if demos.source is not None:
        dataset = fit_dataset(
            demos.source, env, trials.env.get_wrapper_attr("interface"), demos.clip_actions, demos.keys
        )
    try:
        scene = dataset and _demonstrated_scene(dataset, trials, reward)
        if scene is None and not given and config["offline"]["updates"]:
            raise NoScene("the dataset shows none, and an offline run makes no trials. You may declare one")
        # Demonstrations use every joint freely, so their actions cannot be narrowed to a few mixtures.
        scene = scene or find_scene(trials, reward, box, dataset is None and "mixing" not in given)
    except Exception as error:
        return none(error if isinstance(error, NoScene) else f"the trials ended in {brief(error)}")
    if layout is not None:
        scene.keys, scene.objects = layout["keys"], Objects(columns=layout["columns"])
        scene.way = None  # One object's way says nothing of the task's time scale.
    if given:
        scene = _declared(completed_by(given, scene).as_config(), config, env)
    return SceneSearch(scene, trials.n_steps, dataset=dataset, actions=[actions for _, actions in trials.played])


def _box(scene: Config, trials: Trials) -> np.ndarray | None:
    """The effector's lowest and highest position, if `scene.play` sets bounds on its fingertips."""
    play, size = scene.get("play"), spaces.flatdim(trials.env.observation_space[ACHIEVED_GOAL])  # type: ignore[index]
    if not isinstance(play, dict) or not (play.get("low") or play.get("high")):
        return None
    try:
        box = np.array([play.get("low") or [-np.inf] * size, play.get("high") or [np.inf] * size], float)
        return box.reshape(2, size) - (flat_keys(scene).get("effector.tip") or 0)
    except (TypeError, ValueError):
        raise UsageError(f"scene.play.low and high need {size} values each, the lower ones in low.") from None


@contextlib.contextmanager
def _refusing_declaration() -> Iterator[None]:
    try:
        yield
    except NoScene as reason:
        raise UsageError(f"The declared scene cannot be used: {reason}. Or set scene=null.") from None
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The scene could not be tested ({brief(error)}). Try the env with scene=null.") from error


def _trials_of(scene: Scene, config: Config, env: gymnasium.Env) -> Trials:
    trials = open_trials(config, env, scene.keys, object_layout(scene) if scene.objects else None)
    if scene.mixing:
        trials.mix(scene.mixing)
    return trials


def _declared(values: Config, config: Config, env: gymnasium.Env) -> Scene:
    """The scene that `values` describe, if it fits the env's spaces."""
    scene = Scene.checked(values)
    with _refusing_declaration():
        trials = _trials_of(scene, config, env)
        require_object_task(trials)
        space: Any = trials.env.observation_space
        width = sum(space[key].shape[0] for key in trials.keys)
        scene.columns = scene.columns or width
        scene.require_fit(width, space[ACHIEVED_GOAL].shape[0], trials.n_actions)
        if BUFFERS[config["buffer"]["name"]].on_policy:
            raise NoScene("PPO and A2C cannot use one, so choose buffer=her")
    return scene


def check_declared(scene: Scene, config: Config, env: gymnasium.Env, is_final: bool = False) -> SceneSearch:
    """Completes a declared scene, or refuses it if the env's steps contradict a claim."""
    with _refusing_declaration():
        trials = _trials_of(scene, config, env)
        reward = reward_of(config, env, trials, many=scene.objects is not None)
        scene = checked_scene(scene, trials, reward, _box(scene.as_config(), trials), not is_final)
    return SceneSearch(scene, trials.n_steps, actions=[actions for _, actions in trials.played])


def _pieces(config: Config, place: str) -> Iterator[tuple[str, str, Config]]:
    """The config key, the kind and the arguments of each piece in one pipeline."""
    spec = config["pipeline"].get(place)
    for name, entry in spec.items() if isinstance(spec, dict) else ():
        if isinstance(entry, dict):
            yield f"pipeline.{place}.{name}", str(entry.get("_target_") or entry.get("piece", name)), entry


def _own_settings(config: Config) -> Iterator[str]:
    """The keys with which a config says for itself what a scene would say."""
    if isinstance(relay := config["buffer"].get("relay"), dict) and "effector" in relay:
        yield "buffer.relay"
    yield from (key for key, kind, _ in _pieces(config, "learner") if kind in ("mirror", "shift"))
    yield from (key for key, kind, _ in _pieces(config, "input") if not _keeps_columns(kind))
    if config["env"].get("entity_graph") and POLICIES[config["policy"]["name"]].reads_graphs:
        yield "env.entity_graph"


def _keeps_columns(kind: str) -> bool:
    if kind in BUILT_IN:
        return built_in_class(kind).keeps_columns
    return getattr(import_target(kind, Piece), "keeps_columns", False) if "." in kind else kind in DERIVED_NAMES


def _hand_written(written: Config, config: Config) -> tuple[Config | None, Config, Config]:
    """The relay, mirrors and frames that the user has `written`, in their final form in `config`."""
    if written.get("scene") is None:  # With scene=null, nothing is probed.
        return None, {}, {}
    keys = {key for place in ("learner", "input") for key, _, _ in _pieces(written, place)}
    mirrors, frames = (
        {key: entry for key, kind, entry in _pieces(config, place) if kind == wanted and key in keys}
        for place, wanted in (("learner", "mirror"), ("input", "frame"))
    )
    return config["buffer"].get("relay") if "buffer.relay" in _own_settings(written) else None, mirrors, frames


def check_hand_written(written: Config, config: Config, env: gymnasium.Env) -> None:
    """Refuses a relay, mirror or frame that the user has `written`, if real steps contradict its form in `config`."""
    relay, mirrors, frames = _hand_written(written, config)
    if not (relay or mirrors or frames):
        return
    try:
        trials = open_trials(config, env)
        space: Any = trials.env.observation_space
        pushes = False
        with contextlib.suppress(NoScene):  # Only mirrors can be tested where nothing is pushed.
            require_object_task(trials)
            pushes = True
        widths = {key: space[key].shape[0] for key in trials.keys}
        faults = list(hand_written_faults(relay, mirrors, frames, trials, pushes, widths))
    except Exception:  # Settings that cannot even be tried are refused by the run's own checks, with the cause.
        return
    if faults:
        raise UsageError(
            f"{' '.join(faults)} Correct it, or remove it and let scene=auto find it. scene=null skips this test."
        )


def _demonstrated_scene(dataset: Dataset, trials: Trials, reward: Reward | None) -> Scene | None:
    """The scene that the demonstrations show, if any. They are seen as `trials` would see real steps."""
    episodes = list(islice(read_episodes(dataset, trials.env.get_wrapper_attr("interface")), DEMONSTRATIONS))
    try:
        trials.last_info = unpack_infos(episodes[0].infos, 1)[0]  # compute_reward may need an `info`.
        steps = Steps.of([(State.of(one.observations, trials.keys), one.actions) for one in episodes])
        return scene_in(steps, reward, trials.keys)
    except Exception:  # Real trials can show more, and they say why if they fail too.
        return None


def _adapted(config: Config, env: gymnasium.Env, layout: Config | None = None) -> AdaptedEnv:
    """The env as the buffer sees it, which is behind the env and action pipelines."""
    pipelines = config["pipeline"]
    # Keys under `focus` adjust the scene's own piece, which is not there yet.
    pieces = {name: entry for name, entry in (pipelines["env"] or {}).items() if name != "focus"}
    pieces |= {} if layout is None else {"first_object": layout}
    return AdaptedEnv(env, env_pipeline=pieces, action_pipeline=pipelines["action"])


def _has_flat_actions(env: gymnasium.Env) -> bool:
    actions = env.action_space
    return isinstance(actions, spaces.Box) and not isinstance(actions, Rows) and actions.is_bounded()


def _find_objects(config: Config, env: gymnasium.Env, taken: list[Trials]) -> Config | None:
    """Where several objects are, as the arguments of `first_object`, or None for one. Its trials go into `taken`."""
    adapted = _adapted(config, env)
    space: Any = adapted.observation_space
    goal, keys = space.spaces.get(ACHIEVED_GOAL), vector_keys(space)
    if not isinstance(goal, spaces.Box) or goal.dtype.kind != "f":
        raise NoScene(NEEDS_GOALS)
    if not keys:
        raise NoScene(f"a scene needs a vector of at most {MAX_COLUMNS} floats beside the goals")
    if row_shape(goal) in ((2,), (3,)):
        return {"keys": keys, "columns": None} if isinstance(goal, NodeRows) else None
    if has_graph(space) or not may_hold_objects(goal.shape):
        size = "×".join(map(str, row_shape(goal))) + " a node" * isinstance(goal, NodeRows)
        raise NoScene(
            f"a goal of size {size} is not the positions of 1 to {MAX_OBJECTS} objects. Declare more in scene.objects"
        )
    taken.append(trials := Trials(adapted, keys))
    if (columns := object_columns(trials, goal.shape)) is None:
        raise NoScene("the goal's values are not the positions of objects that rest until they are touched")
    return {"keys": keys, "columns": columns}


def open_trials(
    config: Config, env: gymnasium.Env, keys: list[str] | None = None, layout: Config | None = None, spent: int = 0
) -> Trials:
    """Trials over the vectors `keys`, by default all. With a `layout` of several objects, they show the first alone."""
    adapted = _adapted(config, env, layout)
    observations: Any = adapted.observation_space
    if not _has_flat_actions(adapted):
        raise NoScene(NEEDS_ACTIONS)
    if has_graph(observations):
        raise NoScene("a scene needs flat observations, or a graph whose nodes are the objects (scene.objects)")
    vectors = vector_keys(observations)
    keys = keys if layout is None else [OBSERVATION]
    if missing := [key for key in keys or () if key not in vectors]:
        raise NoScene(f"scene.keys names '{missing[0]}', and the env's vectors are {vectors}")
    return Trials(adapted, keys or vectors, spent=spent)


def require_object_task(trials: Trials) -> None:
    """Raises `NoScene` unless the trials show one position as the goal, beside some vectors."""
    space: Any = trials.env.observation_space
    goals = [space.spaces.get(key) for key in (ACHIEVED_GOAL, DESIRED_GOAL)]
    if not all(type(goal) is spaces.Box and goal.dtype.kind == "f" and goal.shape in ((2,), (3,)) for goal in goals):
        raise NoScene(NEEDS_GOALS)
    if not trials.keys or (OBSERVATION in space.spaces and OBSERVATION not in trials.keys):
        raise NoScene(f"a scene needs '{OBSERVATION}' among its vectors, if the env has that key")


def reward_of(config: Config, env: gymnasium.Env, trials: Trials, many: bool = False) -> Reward | None:
    """The goal's reward for one object, or None if the env's own flag or reward sets the task.

    Among `many` objects that one is the first, with the others at their goals.
    """
    if (config["env"].get("goal") or {}).get("reward") in ("flag", "env"):
        return None
    function = goal_functions(env).reward
    whole = np.array(env.reset(seed=0)[0][DESIRED_GOAL], float) if many else None

    def completed(position: np.ndarray) -> np.ndarray:
        if whole is None:
            return position.copy()
        return np.append(position, whole.flat[len(position) :]).reshape(whole.shape)

    return lambda achieved, desired: float(np.sum(function(completed(achieved), completed(desired), trials.last_info)))
