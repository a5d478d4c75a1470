"""What an env tells about its task: first by its spaces alone, and then by steps in it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces

from graphher_cli.buffers import EpisodeReplayBuffer
from graphher_cli.config import constructors
from graphher_cli.config.capabilities import POLICIES, ActionKind
from graphher_cli.config.choices import SpaceFacts
from graphher_cli.config.draft import Draft, seen_through
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import EnvSettings, PipelineSettings, Settings
from graphher_cli.envs.checks import ObservationCheck
from graphher_cli.envs.goal_wrapper import PositionGoals
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import detect_mask, refuse_late_mask
from graphher_cli.envs.outcomes import SUCCESS_KEYS, SuccessRule
from graphher_cli.envs.seeding import require_stateless_wrappers
from graphher_cli.errors import UsageError, refusing
from graphher_cli.pipelines import build_pipeline
from graphher_cli.scenes.claims import split_found
from graphher_cli.scenes.scene import Scene
from graphher_cli.spaces.codec import ObservationCodec, contains_graph, walk
from graphher_cli.spaces.features import is_picture
from graphher_cli.spaces.graphs import has_graph
from graphher_cli.spaces.keys import GOAL_KEYS
from graphher_cli.spaces.poses import LEVEL_RATIO
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.training.absolute_targets import step_action
from graphher_cli.training.probe import Probe, env_errors_explained, probe_env, repeats
from graphher_cli.training.scene_search import (
    ScenePlan,
    SceneSearch,
    check_declared,
    check_hand_written,
    plan_scene,
    search_scene,
)
from graphher_cli.training.trial_episodes import Recorder

ONE_ANGLE = "the goal of a scene is a position, or a position and then one angle"


class Plan(NamedTuple):
    """What is known of a task before any step."""

    facts: SpaceFacts
    scene: ScenePlan


@dataclass(frozen=True)
class Task:
    """An env, with all that inspecting it has shown."""

    env: gymnasium.Env  # As the config builds it. It is closed after the checks, unless training has a use for it.
    interface: EnvInterface
    rule: SuccessRule
    probe: Probe
    scene_search: SceneSearch


class OpenEnv:
    """Holds the one env of a run's checks, and builds it again only if the settings come to ask for another."""

    def __init__(self) -> None:
        self._env: gymnasium.Env | None = None
        self._built_from: Any = None

    def __call__(self, settings: EnvSettings, seed: int) -> gymnasium.Env:
        """The env of these settings."""
        unused = {"per_env_kwargs", "entity_graph", "action_repeat", "training_episode_steps", "train_past_success"}
        wanted = seed, settings.model_dump(exclude=unused)
        if self._env is None or wanted != self._built_from:
            self.close()
            self._env, self._built_from = build_env(settings, seed), wanted
        return self._env

    def close(self) -> None:
        """Closes the env, if one is open."""
        env, self._env = self._env, None
        if env is not None:
            env.close()


def read_spaces(draft: Draft, open_env: OpenEnv) -> Plan:
    """What the env's spaces, as the config's pipelines leave them, say about the choices and the scene."""
    env = open_env(draft.env, draft.seed)
    facts = _space_facts(env, has_layout=bool(draft.env.entity_graph or draft.env.scene))
    facts = _behind_pipelines(facts, env, draft.config)
    # A piece that makes a graph may only fit once the pieces of the chosen buffer are there.
    facts = _behind_pipelines(facts, env, draft.chosen(facts))
    if (view := _scene_view(env, draft.env)) is not None:
        return Plan(facts, plan_scene(draft.chosen(facts), view, facts.goals))
    if isinstance(draft.config.get("scene"), dict):
        raise UsageError(f"The declared scene cannot be used: {ONE_ANGLE}. Set scene=null.")
    return Plan(facts, ScenePlan(note=f"none: {ONE_ANGLE}"))


def _scene_view(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env | None:
    """The env with goals that are positions alone, or None if their rotations allow no scene."""
    if not (goal := settings.goal) or not goal.pose.columns:
        return env
    axes = spaces.flatdim(env.observation_space[GOAL_KEYS[0]]) - 1  # type: ignore[index]
    if goal.pose.columns != [axes] or axes not in (2, 3):
        return None
    tolerance = goal.tolerance[0] if isinstance(goal.tolerance, list) else goal.tolerance or 0
    return PositionGoals(env, axes, tolerance * LEVEL_RATIO ** max(goal.n_levels - 2, 0))


def _behind_pipelines(facts: SpaceFacts, env: gymnasium.Env, config: dict[str, Any]) -> SpaceFacts:
    """`facts`, with whether a graph and whether a picture reaches the policy through the env and input pipelines."""
    if facts.graph:
        return facts
    pipelines, space = (
        PipelineSettings.checked(config["pipeline"], "pipeline."),
        ObservationCodec(env.observation_space).space,
    )
    for place, spec in (("env", pipelines.env), ("input", pipelines.input)):
        try:
            with refusing(lambda cause: f"The config's pipelines cannot be built on this env ({cause})."):
                pipeline = build_pipeline(spec, place)
                pipeline.prepare_for_cnn()
                pipeline.bind(env)
                space = pipeline.output_space(space)
        except UsageError:
            if place == "env" and not {"focus", "scene_columns"} & set(spec or ()):
                raise
            # It may need the pieces of a buffer or a scene. If not, building will name the cause.
            policy = POLICIES.get(config["policy"]["name"])
            return facts._replace(has_layout=facts.has_layout or bool(policy and policy.reads_graphs))
    return facts._replace(graph=has_graph(space), images=any(map(is_picture, space.values())))


def settle(draft: Draft, plan: Plan, open_env: Callable[..., gymnasium.Env]) -> tuple[Settings, SceneSearch]:
    """Finds or tests the scene and looks for an action mask, which are all that a draft leaves open."""
    declared, written = plan.scene.declared, draft.chosen(plan.facts)
    planned = draft.settings(plan.facts, declared)
    env = open_env(planned.env, planned.seed)
    search, view = SceneSearch(note=plan.scene.note), _scene_view(recorder := Recorder(env), planned.env)
    if view is not None and (declared is not None or plan.scene.search):
        # Demonstrations may leap further than a step, and a pipeline of the user's says how to act already.
        targets, steps = (None, 0) if written["pipeline"]["action"] or planned.demos.source else step_action(env)
        draft = draft.with_step_action(targets)
        written = draft.chosen(plan.facts)
        if declared is None:  # A dataset that was fitted to the view would lack its angles.
            search = search_scene(written if view is recorder else written | {"demos": None}, view)
        else:
            search = check_declared(declared, written, view, plan.scene.is_final)
        search = search._replace(steps=search.steps + steps, trials=recorder.trials(search.actions))
        if isinstance(view, PositionGoals) and search.scene:
            _ignore_angle(search.scene, view)
    masked = False
    if planned.env.mask_actions is None:
        with env_errors_explained(lambda: "at its reset"):
            _, info = env.reset(seed=0)
        masked = bool(detect_mask(env, info))
    settings = draft.settings(plan.facts, search.scene, masked)
    check_hand_written(draft.chosen(seen_through(plan.facts, search.scene), search.scene), settings.as_config(), env)
    return settings, search


def _ignore_angle(scene: Scene, view: PositionGoals) -> None:
    """Hides the columns that repeat the goal's angle, which would undo the object's frame. A declared list stands."""
    copies = [column for column in view.angle_columns(scene.keys) if column in scene.unexplained]
    declared, _ = split_found(scene.as_config())
    if copies and "ignore" not in declared:
        scene.ignore += copies
        scene.found = list(dict.fromkeys([*scene.found, "ignore"])) if declared else []


def inspect_task(
    settings: Settings, env: gymnasium.Env, interface: EnvInterface, search: SceneSearch, resuming: bool
) -> tuple[Task, EpisodeReplayBuffer]:
    """Probes the env with random actions. It also gives the buffer that holds those steps."""
    watched = ObservationCheck(env, interface)
    buffer = constructors.buffer_constructor(settings.buffer, settings.env.success_key)
    probe, probed = probe_env(watched, interface, success_rule(settings, env), buffer, settings.eval.max_steps)
    if not resuming:
        watched.require_resolution()
        require_stateless_wrappers(env, lambda: repeats(env, interface, probe.first_step))
        if settings.env.mask_actions is None:
            refuse_late_mask(env, probe.info_keys)
    return Task(env, interface, success_rule(settings, env, probe.info_keys), probe, search), probed


def success_rule(settings: Settings, env: gymnasium.Env, info_keys: Collection[str] = ()) -> SuccessRule:
    """How episodes are judged, given the keys that the env's infos have shown."""
    # `env.goal` adds `is_success` to an env that lacks it, so there a `success` is the env's own flag and wins.
    usual = SUCCESS_KEYS[::-1] if settings.env.goal and not settings.env.task_names else SUCCESS_KEYS
    key = settings.env.success_key or next((name for name in usual if name in info_keys), None)
    return SuccessRule(key, settings.env.success_threshold, env.spec.reward_threshold if env.spec else None)


def _space_facts(env: gymnasium.Env, *, has_layout: bool) -> SpaceFacts:
    """What the env's own spaces say about the buffers, algorithms and policies that fit it."""
    space = env.observation_space.nested if isinstance(env.observation_space, RecordSpace) else env.observation_space
    goals = isinstance(space, spaces.Dict) and all(key in space.spaces for key in GOAL_KEYS)
    return SpaceFacts(
        _action_kind(env.action_space),
        goals,
        contains_graph(space),
        has_layout,
        any(is_picture(leaf) for _, leaf in walk(space)),
    )


def _action_kind(space: gymnasium.Space) -> ActionKind:
    if isinstance(space.feature_space if isinstance(space, spaces.Sequence) else space, spaces.Box):
        return "continuous"
    return "discrete" if isinstance(space, spaces.Discrete) else "other"
