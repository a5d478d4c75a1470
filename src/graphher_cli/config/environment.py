"""Builds the env that a config describes. Evaluation's workers import this, so it must not import torch."""

import contextlib
import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.config.instantiating import instance_of
from graphher_cli.config.settings import EnvSettings, GoalSettings
from graphher_cli.config.tasks import naming_task
from graphher_cli.envs.factory import make_env
from graphher_cli.envs.goal_wrapper import GoalMapping, GoalWrapper, Place
from graphher_cli.envs.masks import with_observed_mask
from graphher_cli.envs.task_set import TaskSet
from graphher_cli.errors import UsageError, suggest


def build_env(env: EnvSettings, seed: int, **more_kwargs: Any) -> gymnasium.Env:
    """The env in the config's wrappers. Global RNGs are seeded first, for constructors that draw from them."""
    if env.task_names:
        return build_tasks(env, env.task_names, seed, **more_kwargs)
    if env.id is None:
        raise UsageError("env=gym needs the env's id, as in env.id=my_module:MyEnv-v0.")
    random.seed(seed)
    np.random.seed(seed)
    built = make_env(env.id, env.kwargs | more_kwargs, env.max_episode_steps)
    try:
        return _wrapped(built, env)
    except BaseException:
        built.close()
        raise


def build_tasks(env: EnvSettings, held: list[str], seed: int, /, **more_kwargs: Any) -> TaskSet:
    """One env for the tasks `held`, which may be only some of `env.tasks`."""
    with contextlib.ExitStack() as built:
        envs = {}
        for name, own in zip(held, [env.of_task(name) for name in held], strict=True):
            with naming_task(name):
                envs[name] = built.enter_context(build_env(own, seed, **more_kwargs))
        tasks = TaskSet(envs, env.task_names)
        built.pop_all()
    return tasks


def _wrapped(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    for index, spec in enumerate(settings.wrappers):
        env = instance_of(gymnasium.Env, spec, f"env.wrappers[{index}]", env)
    if goal := settings.goal:
        places = goal_mapping(goal)
        test = goal.tolerance, goal.reward, settings.success_key, goal.pose, goal.n_levels
        env = GoalWrapper(env, places.achieved, places.desired, *test)
    if settings.drop_keys:
        env = _without_keys(env, settings.drop_keys)
    return with_observed_mask(env) if settings.mask_actions else env


def goal_mapping(goal: GoalSettings) -> GoalMapping:
    """What reads the goals that `env.goal` describes."""
    return GoalMapping(*(Place(**place.model_dump(exclude_none=True)) for place in (goal.achieved, goal.desired)))


def _without_keys(env: gymnasium.Env, dropped: list[str]) -> gymnasium.Env:
    keys = list(env.observation_space) if isinstance(env.observation_space, spaces.Dict) else []
    for key in dropped:
        if key not in keys:
            raise UsageError(f"env.drop_keys names '{key}', which is no key of the observation. {suggest(key, keys)}")
    if not (kept := [key for key in keys if key not in dropped]):
        raise UsageError("env.drop_keys leaves nothing to observe. Keep at least one key.")
    return gymnasium.wrappers.FilterObservation(env, kept)
