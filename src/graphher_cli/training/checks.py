"""Finds whatever would stop a run, before anything is written.

All that can be judged without moving the env is judged first. Only then is the env inspected and training tried.
"""

import contextlib
import difflib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from graphher_cli.agent.agent import torch_threads
from graphher_cli.algorithms.common import PipelineAlgorithm
from graphher_cli.buffers.demonstrations import Demonstrations
from graphher_cli.config import constructors
from graphher_cli.config.capabilities import BUFFERS
from graphher_cli.config.choices import require_fitting
from graphher_cli.config.draft import Draft, seen_through
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.demos.fitting import steps_to_fit
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.checks import require_bounded_actions
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import SUCCESS_KEYS, SuccessRule, read_number
from graphher_cli.errors import UsageError, refusing, suggest
from graphher_cli.loggers.wandb import check_options
from graphher_cli.pipelines import Call, Pipeline, build_pipeline
from graphher_cli.pipelines.spec import UntrainedPiece
from graphher_cli.planner.planner import goal_tolerance, require_plannable
from graphher_cli.runs.folder import RunFolder
from graphher_cli.scenes.scene import Scene
from graphher_cli.spaces.keys import ACHIEVED_GOAL, KeyClash
from graphher_cli.training import dry_run, memory, task_inspection
from graphher_cli.training.absolute_targets import TARGET_STEPS
from graphher_cli.training.building import build_input_pipeline, build_interface, build_model
from graphher_cli.training.callbacks import check_callbacks
from graphher_cli.training.console import say, warn
from graphher_cli.training.curriculum import stage_env
from graphher_cli.training.demonstrations import (
    check_demo_options,
    checked_demonstrations,
    give_demonstrations,
    has_own_copy,
)
from graphher_cli.training.device import choose_device, require_device
from graphher_cli.training.inspection import OpenEnv, Plan, Task, inspect_task, read_spaces, settle, success_rule
from graphher_cli.training.open_goal import goal_steps, settled_goal, with_goal_of_source
from graphher_cli.training.probe import SHARING_TEST_STEPS, Probe, most_probe_steps, trial_envs
from graphher_cli.training.scene_search import SceneSearch, most_scene_steps
from graphher_cli.training.symmetry import widened

TYPO_SIMILARITY = 0.92  # A name this like a usual success key differs from it by about one letter.
# It has every part that a search can find, so keys that adjust a scene's pieces can be checked before the search.
ANY_SCENE = {
    "columns": 6,
    "tolerance": 1,
    "effector": {"position": [0, 1], "actions": [0, 1]},
    "object": {"yaw": 2},
    "objects": {},
    "mirrors": {"x": 0, "y": 0},
}


class Parts(NamedTuple):
    """What the settings build on the env without a step in it. The model serves only the dry run."""

    settings: Settings
    interface: EnvInterface
    input_pipeline: Pipeline
    model: Any
    initial_weights: dict[str, Any] | None


@dataclass(frozen=True)
class CheckedRun:
    """What the checks found, which is all that building and training need."""

    settings: Settings
    task: Task
    input_pipeline: Pipeline
    buffer: memory.BufferSize
    updates: str  # How often the algorithm updates, in words.
    device: str
    initial_weights: dict[str, Any] | None
    demonstrations: Demonstrations | None
    task_probes: list[Probe]  # Those of `env.tasks`, unless the run is resuming.
    planning: dict[str, Any] | None  # The planner's arguments, if the run has one.


@contextlib.contextmanager
def check(run: Draft | Settings, open_env: OpenEnv | None = None, resuming: bool = False) -> Iterator[CheckedRun]:
    """Raises `UsageError` for whatever would stop the run. `check`, `train` and sweeps all start here.

    `run` is a new run's draft, or a stored run's settings. Within the block, torch has the run's number of threads.
    A run that is `resuming` is spared the checks whose fix would change its settings.
    """
    with contextlib.closing(open_env or OpenEnv()) as open_env:
        if isinstance(run, Draft):
            plan = read_spaces(run := with_goal_of_source(run), open_env)
            planned, parts = accept(run, plan, open_env)
            _announce(planned, open_env, most_scene_steps(plan.scene, run.chosen(plan.facts)))
            if planned.env.task_names:
                run, settings, search = task_inspection.settle_tasks(run, plan, open_env)
            else:
                run = run.with_goal(settled_goal(planned.env, open_env(planned.env, planned.seed), planned.demos))
                settings, search = settle(run, plan, open_env)
            if parts is None or settings != planned:
                _check_arguments(run, plan, search.scene)
                parts = _build(settings, open_env, resuming)
            task_inspection.check_scene_in_other_envs(settings, run.chosen(plan.facts))
        else:
            parts, search = _build(run, open_env, resuming), SceneSearch()
            _announce(run, open_env, 0)
        with torch_threads(parts.settings.threads):
            with _building(resuming):
                checked = _try_training(parts, open_env, search, resuming)
            if not _keeps_env(checked.settings):
                open_env.close()
            yield checked


def accept(draft: Draft, plan: Plan, open_env: OpenEnv) -> tuple[Settings, Parts | None]:
    """Judges a draft without a step in the env, and gives its settings as they stand before the inspection.

    There are no parts if the config works only with the scene that is still to be found.
    """
    settings = draft.settings(plan.facts, plan.scene.declared)
    try:
        _check_arguments(draft, plan, plan.scene.declared)
    except UsageError:
        if not plan.scene.search:
            raise
        _check_arguments(draft, plan, Scene.checked(ANY_SCENE))
        _check_options(settings, resuming=False)
        return settings, None
    return settings, _build(settings, open_env, resuming=False)


def _announce(settings: Settings, open_env: OpenEnv, scene_steps: int) -> None:
    env = open_env(settings.env, settings.seed)
    tasks = [settings.env.of_task(name) for name in settings.env.task_names]
    scene_steps *= 2 * len(tasks) or 1 + len(task_inspection.other_kwargs(settings))  # A task may be tried twice.
    steps = scene_steps + (1 + len(tasks)) * most_probe_steps(env, settings.eval.max_steps)
    steps += dry_run.MOST_STEPS + SHARING_TEST_STEPS + sum(map(goal_steps, tasks or [settings.env]))
    steps += TARGET_STEPS * (len(tasks) or 1) * bool(scene_steps)
    if settings.demos.source is not None and not has_own_copy(settings):
        steps += steps_to_fit(settings.demos.source, env)
    for_scene = f", {scene_steps:,} of them for the scene (scene=null takes none)" * bool(scene_steps)
    say(f"The checks move the env: at most {steps:,} steps{for_scene}.")


def _keeps_env(settings: Settings) -> bool:
    """Whether the env goes on to serve for evaluation, or for hindsight's rewards if the training envs cannot."""
    return bool(settings.eval.episodes) or settings.relabels_in_own_env


@contextlib.contextmanager
def _building(resuming: bool) -> Iterator[None]:
    with refusing(lambda cause: f"This config cannot be built on this env ({cause})."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # SB3 sees the trial's single env.
        if not resuming:
            warnings.simplefilter("error", KeyClash)
            warnings.simplefilter("error", UntrainedPiece)
        yield


def _check_arguments(draft: Draft, plan: Plan, scene: Scene | None) -> None:
    """Checks that the choices fit, and each component's arguments against its constructor."""
    settings, facts = draft.settings(plan.facts, scene), seen_through(plan.facts, scene)
    require_fitting(draft.choices(facts), facts._replace(has_layout=facts.has_layout or scene is not None))
    with _building(resuming=False):
        constructors.algorithm_constructor(settings.algo, settings.n_envs, None)
        constructors.policy_recipe(settings.policy, settings.algo)
        constructors.buffer_constructor(settings.buffer, None)
        for place, spec in settings.pipeline:
            build_pipeline(spec, place)


def _check_options(settings: Settings, resuming: bool) -> None:
    """The checks that need no env."""
    if settings.logger.wandb is not None and not resuming:
        check_options(settings.logger.wandb)
    check_callbacks(settings)
    algorithm = constructors.algorithm_class(settings.algo.name, settings.algo.target)
    if algorithm.learn is not PipelineAlgorithm.learn:
        raise UsageError(
            f"{algorithm.__name__} overrides learn, which a run never calls. "
            "Move that code into start_learning, collect or update."
        )
    task_inspection.check_task_options(settings)
    check_demo_options(settings)
    if settings.eval.video and not (settings.eval.episodes or resuming):
        raise UsageError("eval.video records evaluations, and eval.episodes=0 leaves none. Change one of them.")
    if settings.eval.stop_at is not None and not settings.eval.episodes:
        raise UsageError("eval.stop_at needs evaluation episodes. Raise eval.episodes, or set eval.stop_at=null.")
    require_device(settings.device)
    more_envs = settings.workers or settings.eval.video or settings.env.per_env_kwargs or settings.eval.variants
    if settings.eval.in_training_env and (more_envs or settings.curriculum):
        raise UsageError(
            "eval.in_training_env trains and evaluates in one env, in this process. "
            "It needs workers=false, eval.video=false, and no env.per_env_kwargs, eval.variants or curriculum."
        )


def _build(settings: Settings, open_env: OpenEnv, resuming: bool) -> Parts:
    _check_options(settings, resuming)
    source = None if resuming or settings.init_from is None else RunFolder(settings.init_from).load_model()
    env = open_env(settings.env, settings.seed)
    with torch_threads(settings.threads), _building(resuming):
        memory.require_room_for_observations(settings, env.observation_space)
        interface = build_interface(
            settings, env, rescale=_rescales_actions(settings, resuming, source), resuming=resuming
        )
        if not resuming:
            require_bounded_actions(interface.action_space)
        if settings.planner:
            require_plannable(
                interface.observation_space, BUFFERS[settings.buffer.name].hindsight, settings.env.task_names
            )
        _require_room_for_episode(settings, env.spec.max_episode_steps if env.spec else None)
        space = interface.observation_space
        memory.require_room_for_training(settings, space, memory.buffer_size(settings, memory.least_step_bytes(space)))
        _check_other_envs(settings, interface, None if _keeps_env(settings) else open_env.close)
        env = open_env(settings.env, settings.seed)
        pipeline = build_input_pipeline(settings, interface, env)
        model = build_model(settings, trial_envs(env, interface, success_rule(settings, env)), pipeline, "cpu")
        if source is not None:
            source["weights"] = widened(source["weights"], model.policy)
            _require_fit(source["weights"], model.policy, str(settings.init_from))
    return Parts(settings, interface, pipeline, model, source and source["weights"])


def _try_training(parts: Parts, open_env: OpenEnv, search: SceneSearch, resuming: bool) -> CheckedRun:
    settings, interface, pipeline, model, weights = parts
    probes = [] if resuming else task_inspection.probe_tasks(settings, open_env(settings.env, settings.seed), interface)
    task, probed = inspect_task(settings, open_env(settings.env, settings.seed), interface, search, resuming)
    env, probe, rule = task.env, task.probe, task.rule
    size = memory.buffer_size(settings, probe.step_bytes)
    _check_against_probe(settings, probe, rule)
    memory.require_room_for_training(settings, interface.observation_space, size)
    planning = settings.planning.model_dump() if settings.planner else None
    if planning and not planning["spacing"]:
        planning["spacing"] = goal_tolerance(env, probe.first_step.following[ACHIEVED_GOAL][0], probe.last_info)
    demonstrations = checked_demonstrations(settings, model, env, interface, probe, probed, search.dataset)
    updates, batch_size = dry_run.describe_updates(model, settings.n_envs), dry_run.batch_size(model, settings.n_envs)

    def try_out(model: Any) -> None:
        give_demonstrations(model, demonstrations, settings, pretrain=False)
        with refusing(lambda cause: f"A trial of this config's training on this env failed ({cause})."):
            dry_run.train_once(model, constructors.policy_recipe(settings.policy, settings.algo), task, probed)

    try_out(model)
    device = choose_device(settings.device, lambda: dry_run.multiply_adds_per_sample(model) * batch_size)
    if device != "cpu":
        try_out(build_model(settings, trial_envs(env, interface, rule), pipeline, device))
    return CheckedRun(settings, task, pipeline, size, updates, device, weights, demonstrations, probes, planning)


def _rescales_actions(settings: Settings, resuming: bool, source: dict[str, Any] | None) -> bool:
    """Whether a wide box of actions is rescaled. Weights keep the scale that they were trained with."""
    if not settings.on_policy:  # The off-policy algorithms rescale actions themselves.
        return False
    if resuming:
        return "rescale_action" in RunFolder(str(settings.run_dir)).read_info()["action_pipeline"]
    return source is None or "rescale_action" in source["interface"]["action_pipeline"]


def _require_room_for_episode(settings: Settings, length: int | None) -> None:
    size = settings.algo.buffer_size
    if BUFFERS[settings.buffer.name].hindsight and size and length and size < length:
        raise UsageError(f"An episode of {length} steps does not fit algo.buffer_size={size}. Raise that.")


def _check_against_probe(settings: Settings, probe: Probe, rule: SuccessRule) -> None:
    _require_room_for_episode(settings, probe.longest)
    if settings.eval.stop_at is not None and not rule.has_signal:
        raise UsageError(
            "eval.stop_at needs a success signal. Set env.success_key or env.success_threshold, or eval.stop_at=null."
        )
    for index, stage in enumerate(settings.curriculum):
        if stage.steps is None and stage.success_rate is not None and not rule.has_signal:
            raise UsageError(
                f"curriculum.{index}: The env has shown no success signal. Set env.success_key, or give the stage "
                "steps."
            )
    for key in settings.log.info_keys:
        read_number(probe.last_info, key)  # It refuses what is no number.
        if probe.episodes and key not in probe.last_info:
            others = suggest(key, probe.last_info) if probe.last_info else ""
            warn(f"log.info_keys names '{key}', which the check's last episode did not end with. {others}".strip())
    if rule.key is not None and rule.key not in probe.info_keys:
        unseen = f"env.success_key '{rule.key}' was never in the env's info during the check"
        others = f" {suggest(rule.key, probe.info_keys)}" if probe.info_keys else ""
        if difflib.get_close_matches(rule.key, probe.info_keys & set(SUCCESS_KEYS), cutoff=TYPO_SIMILARITY):
            raise UsageError(f"{unseen}.{others}")
        # Some envs give the key only when they succeed.
        warn(f"{unseen}, so episodes fail until it appears.{others}")


def _check_other_envs(settings: Settings, interface: EnvInterface, make_way: Callable[[], None] | None) -> None:
    """Builds and resets, one at a time, the envs of `env.per_env_kwargs`, the curriculum and `eval.variants`.

    `make_way` closes the first env before that, for a run that will never have two open.
    """
    others: dict[str, Callable[[], gymnasium.Env]] = {}
    for index, kwargs in enumerate(settings.env.per_env_kwargs[: settings.n_envs]):
        if kwargs:
            others[f"env.per_env_kwargs.{index}"] = partial(build_env, settings.env, settings.seed, **kwargs)
    for index, stage in enumerate(settings.curriculum):
        if stage.steps is None and stage.success_rate is None and index < len(settings.curriculum) - 1:
            raise UsageError(
                f"curriculum.{index}: It never ends, so the next stage is never reached. Give it steps or a "
                "success_rate."
            )
        others[f"curriculum.{index}"] = partial(stage_env, settings, {}, index)
    for name, kwargs in settings.eval.variants.items():
        others[f"eval.variants.{name}"] = partial(build_env, settings.env, settings.seed, **kwargs)
    if others and make_way:
        make_way()
    for key, build in others.items():
        try:
            with contextlib.closing(build()) as env, refusing(lambda cause: f"Its env does not fit ({cause})."):
                if not key.startswith("env."):  # Those need only give arrays of the right shapes.
                    interface.require_fit(env, "change its kwargs")
                if key.startswith("eval."):  # Evaluation pads nothing, so its graphs may be of any size.
                    interface.observe([env.reset(seed=0)[0]], Call())
                else:
                    AdaptedEnv(env, interface).reset(seed=0)
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from error


def _require_fit(weights: dict[str, Any], policy: Any, run: str) -> None:
    try:
        policy.load_state_dict(weights)
    except RuntimeError:
        raise UsageError(
            f"The weights of init_from='{run}' do not fit. Use that run's algo, policy "
            "and input pipeline, on an env with the same features."
        ) from None
