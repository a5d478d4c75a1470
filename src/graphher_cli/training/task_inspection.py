"""Inspects each of `env.tasks` alone, and joins what they show."""

from typing import Any

from graphher_cli.config.draft import Draft
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.config.tasks import naming_task
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.errors import UsageError
from graphher_cli.scenes.claims import claims_of, flat_keys
from graphher_cli.scenes.derived import merged
from graphher_cli.scenes.scene import Scene
from graphher_cli.scenes.shared import shared_scene
from graphher_cli.spaces.keys import TASK
from graphher_cli.training.inspection import OpenEnv, Plan, inspect_task, settle
from graphher_cli.training.open_goal import settled_goal
from graphher_cli.training.probe import Probe
from graphher_cli.training.scene_search import SceneSearch, check_declared


def check_task_options(settings: Settings) -> None:
    """Refuses what cannot go with `env.tasks`."""
    if not (names := settings.env.task_names):
        return
    if settings.demos.source is not None:
        raise UsageError("A dataset does not say which of env.tasks its episodes play. Drop one of the two.")
    for name in names:
        if turns := {"angles", "quaternion", "symmetry"} & set((settings.env.tasks[name] or {}).get("goal") or ()):
            raise UsageError(f"env.tasks.{name}: all tasks share their inputs, so set {turns.pop()} in env.goal.")
    if TASK in settings.log.info_keys:
        raise UsageError(f"env.tasks fills the column '{TASK}' of episodes.csv. Drop it from log.info_keys.")
    if taken := set(names) & set(settings.eval.variants):
        raise UsageError(
            f"'{taken.pop()}' names both a task and one of eval.variants, whose logs would mix. Rename one."
        )


def settle_tasks(draft: Draft, plan: Plan, open_env: OpenEnv) -> tuple[Draft, Settings, SceneSearch]:
    """Settles each task's goal and scene as if it were the only one. The run gets the scene that they share."""
    declared, goals, searches, masked = plan.scene.declared, {}, {}, False
    planned = draft.settings(plan.facts, declared).env
    for name, env in open_env(planned, draft.seed).get_wrapper_attr("task_envs").items():
        with naming_task(name):
            goals[name] = settled_goal(planned.of_task(name), env)
    draft = draft.with_task_goals(goals)
    envs = open_env(draft.settings(plan.facts, declared).env, draft.seed).get_wrapper_attr("task_envs")
    if declared is not None:  # The tolerance is each task's own.
        plan = plan._replace(scene=plan.scene._replace(declared=_without_tolerance(declared.as_config())))
    for name, env in envs.items():
        with naming_task(name):
            settings, searches[name] = settle(draft.of_task(name), plan, lambda *_, env=env: env)
            masked |= bool(settings.env.mask_actions)
    draft = draft.with_step_action((settings.pipeline.action or {}).get("step_action"))
    search = _joined(draft, plan, envs, declared, searches)
    return draft, draft.settings(plan.facts, search.scene, masked), search


def _without_tolerance(scene: dict[str, Any]) -> Scene:
    return Scene.checked(claims_of(scene) | {"tolerance": None, "tasks": {}})


def _joined(
    draft: Draft, plan: Plan, envs: dict[str, Any], declared: Scene | None, searches: dict[str, SceneSearch]
) -> SceneSearch:
    steps = sum(search.steps for search in searches.values())
    scenes = {name: search.scene for name, search in searches.items() if search.scene}
    if not scenes:
        return SceneSearch(None, steps, next(iter(searches.values())).note)
    try:
        shared = shared_scene(scenes)
        for name in [name for name in searches if name not in scenes]:  # The trials may just have missed its object.
            with naming_task(name):
                config = draft.of_task(name).chosen(plan.facts)
                steps += check_declared(_without_tolerance(shared), config, envs[name]).steps
    except UsageError as reason:
        if declared is not None:
            raise UsageError(
                f"The tasks cannot share the scene: {reason}. Declare that key, or set scene=null."
            ) from None
        return SceneSearch(None, steps, f"none that all tasks share: {reason}")
    if declared is None:
        return SceneSearch(Scene.checked(shared | {"found_in": steps}), steps)
    given = declared.as_config() | {"tasks": shared["tasks"]}
    if plan.scene.is_final:  # It is the scene of init_from, whose weights fit no other inputs.
        return SceneSearch(Scene.checked(given | {"found": ["tasks"]}), steps)
    found = sorted(flat_keys(shared).keys() - flat_keys(declared.as_config()).keys())
    return SceneSearch(Scene.checked(merged(shared, given) | {"found": found}), steps)


def probe_tasks(settings: Settings, env: Any, interface: EnvInterface) -> list[Probe]:
    """Checks each task of a `TaskSet` with random actions, since a probe of the whole set meets only a few."""
    probes = []
    for name in settings.env.task_names:
        with naming_task(name):
            probes.append(inspect_task(settings, env.only(name), interface, SceneSearch(), resuming=False)[0].probe)
    return probes


def share_goal_facts(model: Any, probes: list[Probe]) -> None:
    """Tells hindsight how every task's goal functions may be called. It would itself try only the first tasks'."""
    for facts in (probe.contract.facts for probe in probes if probe.contract):
        shared = model.replay_buffer.contract.facts
        shared.reward_batched &= facts.reward_batched
        shared.terminated_batched &= facts.terminated_batched
        shared.terminated_at_best &= facts.terminated_at_best
        shared.terminated_follows_goal |= facts.terminated_follows_goal
        shared.terminated_wrong |= facts.terminated_wrong
        shared.info_keys = sorted({*shared.info_keys, *facts.info_keys})


def check_scene_in_other_envs(settings: Settings, written: dict[str, Any]) -> None:
    """Refuses an entry of `env.per_env_kwargs` whose env contradicts the scene, which only `env.kwargs` has shown."""
    for index, kwargs in other_kwargs(settings).items() if settings.scene else ():
        try:
            with build_env(settings.env, settings.seed, **kwargs) as env:
                check_declared(Scene.checked(claims_of(settings.scene or {})), written, env)
        except UsageError as error:
            raise UsageError(
                f"env.per_env_kwargs.{index} does not share the run's scene. "
                f"If it is another task, use env.tasks. {error}"
            ) from error


def other_kwargs(settings: Settings) -> dict[int, dict[str, Any]]:
    """The entries of `env.per_env_kwargs` that are in use and give a new env, by their index."""
    used = [] if settings.env.task_names else settings.env.per_env_kwargs[: settings.n_envs]
    return {index: kwargs for index, kwargs in enumerate(used) if kwargs and kwargs not in used[:index]}
