"""Settles what a config's `env.goal` leaves open, by the first step of a few episodes."""

import gymnasium
import numpy as np

from graphher_cli.config.settings import EnvSettings, GoalSettings
from graphher_cli.envs.adapter import AdaptedEnv, random_action
from graphher_cli.envs.outcomes import find_success_key
from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL
from graphher_cli.training.probe import env_errors_explained

STARTS = 7
TOLERANCE_SHARE = 0.2  # of the distance between the goals at an episode's start


def goal_steps(settings: EnvSettings) -> int:
    """The env steps that `settled_goal` takes."""
    if (goal := settings.goal) is None:
        return 0
    return STARTS if goal.tolerance is None else int(goal.reward == "auto")


def settled_goal(settings: EnvSettings, env: gymnasium.Env) -> GoalSettings | None:
    """`env.goal` with its reward and its tolerance. The seeds are fixed, so all runs on an env agree."""
    if (goal := settings.goal) is None or not goal_steps(settings):
        return goal
    has_flag, distances = settings.success_key is not None or goal.reward == "flag", []
    with env_errors_explained(lambda: "at the first step of a trial with random actions"):
        adapted = AdaptedEnv(env, mask_actions=settings.mask_actions)
        adapted.action_space.seed(0)
        for seed in range(goal_steps(settings)):
            start, _ = adapted.reset(seed=seed)
            # Some envs' first observation is stale, so the distance is taken a step later.
            observation, *_, info = adapted.step(random_action(adapted.action_space, adapted.observation_space, start))
            has_flag |= find_success_key(info) is not None
            distances.append(np.linalg.norm(observation[ACHIEVED_GOAL] - observation[DESIRED_GOAL]))
    reward = goal.reward if goal.reward != "auto" else "flag" if has_flag else "tolerance"
    if (tolerance := goal.tolerance) is None:
        if not has_flag and reward != "env":
            raise UsageError(
                "The env's info has no success flag, so nothing says when its goal is met. "
                "Set env.goal.tolerance, or name the flag with env.success_key, or set env.goal.reward=env."
            )
        if not (tolerance := float(f"{TOLERANCE_SHARE * np.median(distances):.3g}")) > 0:
            raise UsageError("The two goals of env.goal start out equal. Check its columns, or set env.goal.tolerance.")
    return goal.model_copy(update={"reward": reward, "tolerance": tolerance})
