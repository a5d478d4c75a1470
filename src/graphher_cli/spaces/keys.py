"""The names of the keys that graphher itself reads or adds, in observations, batches and stored steps."""

import warnings
from collections.abc import Container, Iterable

from graphher_cli.errors import UsageError

# Gymnasium's goal envs use these three. A lone array also goes under `observation`.
OBSERVATION = "observation"
ACHIEVED_GOAL = "achieved_goal"
DESIRED_GOAL = "desired_goal"
GOAL_KEYS = (ACHIEVED_GOAL, DESIRED_GOAL)
TASK = "task"  # with `env.tasks`: the index of the task that an episode plays, as an integer

# A graph in an observation becomes these arrays.
NODES = "graph.nodes"  # (nodes, features)
EDGES = "graph.edges"  # (edges, features); absent when edges have no features
LINKS = "graph.links"  # (edges, 2): source and target, numbered within their own graph
COUNTS = "graph.counts"  # (graphs, 2): real nodes and real edges
MASK = "action_mask"  # (nodes,) or (batch, choices): the nodes or the Discrete actions that may be chosen
STRUCTURE_KEYS = (LINKS, COUNTS, MASK)

# A learner piece sees the observation's keys, the next observation's with the prefix NEXT, the action and the reward.
NEXT = "next."
ACTION = "action"
REWARD = "reward"

# A buffer stores these beside the observation from which the step was taken.
STEP_ACTION = "step.action"
STEP_REWARD = "step.reward"
STEP_ENDING = "step.ending"
EXTRA_REWARD = "step.extra_reward"  # the part of a reward that no goal changes
STEP_GOAL_COST = "step.goal_cost"  # see GOAL_COST
EPISODE_RETURN = "step.episode_return"  # of demonstrations only
FIXED = ("fixed.goal", "fixed.rewards", "fixed.dones", "fixed.steps")  # relabellings made at an episode's end
FIRST_ROWS = "graph.first_rows"  # where a stored graph's nodes and edges start

# The values of STEP_ENDING. A time-out counts as going on, so that its value is bootstrapped.
GOES_ON, ENDS_AT_GOAL, ENDS_OTHERWISE = 0, 1, 2

# `env.goal` adds these to a step's info.
ENV_REWARD = "graphher.env_reward"  # the env's own reward, which logs show
GOAL_REWARD = "graphher.goal_reward"  # what `compute_reward` gives, if the step's reward is something else

# With an action repeat, a step of training is one decision, and its info has this and the sum of ENV_REWARD.
ENV_STEPS = "graphher.env_steps"  # the env's own steps that the decision took

# `env.tasks` adds this to a step's info, where `compute_reward` can see it.
TASK_INDEX = "graphher.task"

# An env piece, such as `focus`, may add these to a step's info. Hindsight reads them, and no policy sees them.
TASK_CHANGED = "graphher.task_changed"  # true if the observation after the step shows another task
STEP_COST = "graphher.step_cost"  # what the step costs under every goal
GOAL_COST = "graphher.goal_cost"  # what it costs besides under any goal that it meets

# Built-in pieces and the relay add these.
HEADING = "heading"  # the angle by which `frame` turned the plane
TIME_LEFT = "time_left"
ROOT = "root"  # the state of a body's unactuated joints
RELATIVE_GOAL = "relative_goal"
HELPER = "helper"  # the number of a row's helper task, from 1; 0 or absent means the env's own task
HINDSIGHT = "hindsight"  # 1 if a row is to bring the object to a hindsight goal, and that is not the env's own task
EXEMPLARY = "exemplary"  # 1 if a row's episode succeeded, unless the row is for another task than the env's
HELPER_GOAL = "helper_goal"
NEIGHBOURS = "neighbours"  # the objects nearest to the one in focus


class KeyClash(UsageError, UserWarning):
    """Two things have one key, so one hides the other.

    It is issued as a warning, so that saved models still open. The check before a new run makes it an error.
    """


def report_clashes(
    taken: Container[str], added: Iterable[str], owner: str, fix: str = "Rename the key in the env."
) -> None:
    """Issues a `KeyClash` for each key that `owner` adds to an observation that already has it."""
    for key in added:
        if key in taken:
            message = f"{owner} uses the key '{key}', which the observation already has, so one hides the other. {fix}"
            warnings.warn(KeyClash(message), stacklevel=2)
