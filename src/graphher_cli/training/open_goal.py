"""Settles what a config's `env.goal` leaves open, by the first step of a few episodes."""

import gymnasium
import numpy as np

from graphher_cli.config.draft import Draft
from graphher_cli.config.settings import DemoSettings, EnvSettings, GoalSettings
from graphher_cli.demos.fitting import has_flags
from graphher_cli.envs.adapter import AdaptedEnv, random_action
from graphher_cli.envs.outcomes import find_success_key
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import source_config
from graphher_cli.scenes.scene import rounded
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL
from graphher_cli.spaces.poses import LEVEL_RATIO
from graphher_cli.training.probe import env_errors_explained

STARTS = 7
TOLERANCE_SHARE = 0.2  # of the distance between the goals at an episode's start
USUAL_TURN = 2.0  # By default, so many radians count as much as the distance between the positions at a start.


def goal_steps(settings: EnvSettings) -> int:
    """The env steps that `settled_goal` takes."""
    if (goal := settings.goal) is None:
        return 0
    return STARTS if goal.tolerance is None or _lacks_radius(goal) else int(goal.reward == "auto")


def _lacks_radius(goal: GoalSettings) -> bool:
    """A tolerance for each column needs none, since it gives the angles' in radians."""
    return bool(goal.pose.columns) and goal.radius is None and not isinstance(goal.tolerance, list)


def _shows_flag(demos: DemoSettings | None, env: gymnasium.Env) -> bool:
    """Episodes without the flag cannot teach the task that it sets, since all would seem to fail."""
    return not (demos and demos.source) or has_flags(demos.source, env, demos.keys)


def with_goal_of_source(draft: Draft) -> Draft:
    """A draft with the reward and the radius of the run of `init_from`, whose weights fit no other inputs."""
    if not ((source := source_config(draft.config)) and (goal := source["env"].get("goal"))):
        return draft
    # The env itself must show a flag, so only a reward that needs none is taken over.
    reward = "auto" if goal["reward"] == "flag" else goal["reward"]
    return draft.with_goal(GoalSettings.checked(goal | {"tolerance": None, "reward": reward}, "env.goal."))


def settled_goal(settings: EnvSettings, env: gymnasium.Env, demos: DemoSettings | None = None) -> GoalSettings | None:
    """`env.goal` with its reward, radius and tolerance. The seeds are fixed, so all runs on an env agree."""
    if (goal := settings.goal) is None or not goal_steps(settings):
        return goal
    has_flag, goals = settings.success_key is not None or goal.reward == "flag", []
    with env_errors_explained(lambda: "at the first step of a trial with random actions"):
        adapted = AdaptedEnv(env, mask_actions=settings.mask_actions)
        adapted.action_space.seed(0)
        for seed in range(goal_steps(settings)):
            start, _ = adapted.reset(seed=seed)
            # Some envs' first observation is stale, so the distance is taken a step later.
            observation, *_, info = adapted.step(random_action(adapted.action_space, adapted.observation_space, start))
            has_flag |= find_success_key(info) is not None
            goals.append([observation[ACHIEVED_GOAL], observation[DESIRED_GOAL]])
    achieved, desired = np.swapaxes(goals, 0, 1)
    if _lacks_radius(goal):
        offset = np.linalg.norm(np.delete(desired - achieved, goal.pose.columns, axis=1), axis=1).mean()
        goal = goal.model_copy(update={"radius": rounded(offset / USUAL_TURN, 2) or 1.0})
    if (reward := goal.reward) == "auto":
        # A goal that needs looser tests to be learnt would be too seldom met for its flag alone to teach it.
        reward = "flag" if has_flag and goal.n_levels == 1 and _shows_flag(demos, env) else "tolerance"
    if (tolerance := goal.tolerance) is None:
        if not has_flag and reward != "env":
            raise UsageError(
                "The env's info has no success flag, so nothing says when its goal is met. "
                "Set env.goal.tolerance, or name the flag with env.success_key, or set env.goal.reward=env."
            )
        share = min(TOLERANCE_SHARE, LEVEL_RATIO**-goal.n_levels)
        if not (tolerance := rounded(share * np.median(np.linalg.norm(goal.pose.gap(achieved, desired), axis=1)), 3)):
            raise UsageError("The two goals of env.goal start out equal. Check its columns, or set env.goal.tolerance.")
    return goal.model_copy(update={"reward": reward, "tolerance": tolerance})
