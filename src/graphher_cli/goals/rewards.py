"""The learner's rewards and endings: of real steps, under other goals, and in helper tasks."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from pydantic import PositiveFloat, PositiveInt

from graphher_cli.envs.goal_wrapper import worst_return
from graphher_cli.envs.outcomes import read_success
from graphher_cli.errors import UsageError
from graphher_cli.goals.calls import Info, Query, close
from graphher_cli.goals.contract import GoalContract, Steps
from graphher_cli.goals.endings import SLACK
from graphher_cli.goals.functions import GoalFunctions, Goals, goal_functions
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import NodeRows, row_shape
from graphher_cli.spaces.keys import (
    COUNTS,
    ENDS_AT_GOAL,
    ENDS_OTHERWISE,
    EXTRA_REWARD,
    GOAL_COST,
    GOAL_KEYS,
    GOAL_REWARD,
    GOES_ON,
    STEP_COST,
    STEP_ENDING,
    STEP_GOAL_COST,
    STEP_REWARD,
)


class Outcome(NamedTuple):
    """The reward of each step, and whether it is terminal."""

    rewards: np.ndarray
    dones: np.ndarray


class HelperTask(Protocol):
    """A task that the networks learn beside the env's own, from a `share` of each batch.

    Its methods take columns by key: stored rows while sampling, and a batch of tensors while exploring.
    """

    @property
    def share(self) -> float:
        """The share of each batch."""

    def achieved(self, rows: Any) -> Any:
        """What each row has achieved in this task. It has the shape of the env's goal."""

    def desired(self, rows: Any) -> Any:
        """The goal that this task sets in each row, without hindsight."""

    def is_met(self, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """Whether each goal is met."""


@dataclass(frozen=True)
class Objects:
    """Reads a goal as the positions of objects, end to end or a row each.

    :param size: the number of values for one object. By default it is the length of the goal's last axis.
    :param relabel_apart: each object gets a hindsight goal from a step of its own, as in multi-criteria HER
        (Lanier et al., arXiv 1906.03710). Otherwise all come from one step.
    :param credit_within: the learner's reward becomes −1 for each object that is further than this from its goal, and
        goals must be held. Logs and evaluations keep the env's own reward and verdict.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    size: PositiveInt | None = None
    relabel_apart: bool = False
    credit_within: PositiveFloat | None = None

    def require_fit(self, goal: spaces.Space) -> None:
        """Raises a `UsageError` unless a goal of this space divides into objects."""
        shape = row_shape(goal)
        if not shape or not isinstance(goal, spaces.Box) or shape[-1] % (self.size or 1):
            raise UsageError(f"buffer.objects cannot divide goals of shape {shape} into objects. Correct its size.")
        if isinstance(goal, NodeRows) and (len(shape) > 1 or shape[-1] != (self.size or shape[-1])):
            raise UsageError("With a goal for each node, each node is an object. Leave buffer.objects.size unset.")

    def rows(self, goals: Goals) -> tuple[np.ndarray, np.ndarray]:
        """The (objects, size) positions in all of `goals`, and the index of each one's goal."""
        rows = goals.values.reshape(-1, self.size or goals.values.shape[-1])
        if goals.counts is not None:
            return rows, np.arange(len(goals.counts)).repeat(goals.counts)
        return rows, np.arange(len(goals.values)).repeat(len(rows) // max(len(goals.values), 1))

    def rewards(self, achieved: Goals, desired: Goals) -> np.ndarray:
        """The learner's reward for each pair of goals."""
        (positions, owners), (targets, _) = self.rows(achieved), self.rows(desired)
        missed = np.linalg.norm(positions - targets, axis=1) > self.credit_within
        return 0.0 - np.bincount(owners, missed, len(achieved.values if achieved.counts is None else achieved.counts))

    def goal_functions(self, goal: spaces.Space) -> GoalFunctions:
        """`rewards` in the place of an env's `compute_reward`: one for each goal, or for each node's row."""

        def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
            shape = row_shape(goal)
            rewards = self.rewards(*(Goals(values.reshape(-1, *shape)) for values in (achieved, desired)))
            return rewards.reshape(achieved.shape[: -len(shape)])

        return GoalFunctions(compute_reward, None)


@dataclass
class Rewards:
    """Decides every reward and ending that hindsight learns from.

    `label` fills in an episode's columns once. The other methods take stored rows, and give their outcomes.
    """

    contract: GoalContract
    goal_space: spaces.Space
    objects: Objects
    helpers: tuple[HelperTask, ...]
    gamma: float

    def step_leaves(self) -> dict[str, spaces.Space]:
        """The columns that it needs beside the reward and the ending."""
        keys = [EXTRA_REWARD, STEP_GOAL_COST] if self.objects.credit_within else [EXTRA_REWARD]
        return {key: spaces.Box(0, 1, ()) for key in keys}

    def follow(self, env: Any) -> None:
        """Takes the goal functions from `env` as it is now. They run on a copy, which falls behind as it moves on."""
        if self.objects.credit_within:
            self.contract.functions = self.objects.goal_functions(self.goal_space)
        elif env is not None:
            self.contract.functions = goal_functions(env)

    def label(self, columns: Arrays, infos: list[Info]) -> bool:
        """Checks an episode, and sets its rewards and endings in place. Returns whether its ending is known."""
        steps = episode_steps(columns, infos, isinstance(self.goal_space, NodeRows))
        paid, has_own_reward = steps.rewards, GOAL_REWARD in infos[-1] and not self.objects.credit_within
        if self.objects.credit_within:
            steps = self._credited(steps, columns)
        elif has_own_reward:
            differs, computed = self.contract.unexplained_rewards(steps)
            self.contract.facts.own_task |= bool(differs.any() or (steps.terminated[-1] and paid[-1] != computed[-1]))
            steps = steps._replace(rewards=computed)
        rewards, columns[EXTRA_REWARD], ended_at_goal = self.contract.observe(steps)
        columns[STEP_REWARD] = paid if has_own_reward else rewards
        if ended_at_goal:
            columns[STEP_ENDING][-1] = ENDS_AT_GOAL
        if self.objects.credit_within:
            columns[STEP_GOAL_COST] = np.array([info.get(GOAL_COST, 0.0) for info in infos])
            columns[STEP_REWARD] -= (self.objects.rewards(steps.achieved, steps.desired) == 0) * columns[STEP_GOAL_COST]
        return ended_at_goal is not None

    def _credited(self, steps: Steps, columns: Arrays) -> Steps:
        """The steps with the learner's rewards in the place of the env's.

        The env's success is a looser test than the learner's, so it becomes a time-out in `columns`. Any other ending
        keeps its penalty.
        """
        success = read_success(steps.infos[-1], self.contract.facts.success_key)
        if steps.rewards[-1] > steps.rewards.min() if success is None else success:
            columns[STEP_ENDING][-1], steps.terminated[-1] = GOES_ON, False
        rewards = self.objects.rewards(steps.achieved, steps.desired) - [info.get(STEP_COST, 0) for info in steps.infos]
        rewards = np.where(columns[STEP_ENDING] != GOES_ON, np.minimum(rewards, steps.rewards), rewards)
        return steps._replace(rewards=rewards, infos=[{} for _ in steps.infos])

    def has_succeeded(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Whether episodes with these first and last rewards have come to the best one, and did not start there."""
        if self.objects.credit_within:  # The costs of a step at the goal are less than that of missing it.
            return (first <= -1) & (last > -1)
        return (last > first) & (last >= self.contract.facts.reward_range[1] - SLACK)

    def real(self, step: Any) -> Outcome:
        """The outcomes under the real goals."""
        rewards, endings = step[STEP_REWARD].copy(), step[STEP_ENDING]
        if self.failure_reward is not None:
            self._charge(rewards, endings == ENDS_OTHERWISE)
        return Outcome(rewards, endings != GOES_ON)

    def relabelled(self, step: Any, chosen: np.ndarray, query: Query) -> tuple[Outcome, np.ndarray | None]:
        """The outcomes of the `chosen` rows under the goals of `query`, and which of their endings are unknown."""
        goal_rewards, ends_at_goal, unknown = self.contract.judge(query)
        rewards = goal_rewards + step[EXTRA_REWARD][chosen]
        if self.objects.credit_within:
            rewards -= (goal_rewards == 0) * step[STEP_GOAL_COST][chosen]
        failed = step[STEP_ENDING][chosen] == ENDS_OTHERWISE
        if self.failure_reward is not None:
            # A crash that meets the new goal is a success. The ending alone cannot tell: compute_terminated may hold
            # for crashes too.
            facts = self.contract.facts
            is_met = goal_rewards >= facts.reward_range[1] - facts.success_gap - SLACK
            self._charge(rewards, failed if ends_at_goal is None else failed & ~(ends_at_goal & is_met))
        return Outcome(rewards, failed if ends_at_goal is None else failed | ends_at_goal), unknown

    def updated(self, step: Any, query: Query) -> tuple[np.ndarray, Arrays]:
        """Which real steps the goal functions now judge otherwise, and the columns that `label` would now give."""
        goal_rewards, ends_at_goal, _ = self.contract.judge(query)
        rewards = goal_rewards + step[EXTRA_REWARD]
        endings = np.where(step[STEP_ENDING] == ENDS_OTHERWISE, ENDS_OTHERWISE, GOES_ON)
        if ends_at_goal is not None:
            endings[ends_at_goal] = ENDS_AT_GOAL
        return ~close(rewards, step[STEP_REWARD]), {STEP_REWARD: rewards, STEP_ENDING: endings}

    def in_helper_task(self, step: Any, is_met: np.ndarray) -> Outcome:
        """The outcomes in a helper task, which has the env's best and worst rewards, and never ends at its goal."""
        worst, best = self.contract.facts.reward_range
        rewards, failed = np.where(is_met, best, worst) + step[EXTRA_REWARD], step[STEP_ENDING] == ENDS_OTHERWISE
        if self.failure_reward is not None:
            self._charge(rewards, failed)
        return Outcome(rewards, failed)

    def _charge(self, rewards: np.ndarray, failed: np.ndarray) -> None:
        rewards[failed] = np.minimum(rewards[failed], self.failure_reward or 0)

    @property
    def failure_reward(self) -> float | None:
        """The most that a step pays which ends an episode away from the goal, or None if it needs no limit.

        It is what the worst way to go on is worth. With more, a crash would be a way to stop the costs.
        """
        facts = self.contract.facts
        worst = facts.reward_range[0] + facts.worst_extra
        fails_early = facts.shortest_failure < facts.longest_episode  # Otherwise the env only has a deadline.
        return worst_return(worst, self.gamma) if worst < 0 and fails_early else None


def episode_steps(columns: Arrays, infos: list[Info], per_node: bool) -> Steps:
    """The steps of an episode's columns, as the goal functions judge them."""
    counts = columns[COUNTS][:, 0] if per_node else None
    achieved, desired = (Goals(columns[key], counts) for key in GOAL_KEYS)
    before, after = np.arange(len(infos)), np.arange(1, len(infos) + 1)
    if counts is not None:  # A step that changes the node count is judged by the goal after it.
        before = np.where(counts[before] == counts[after], before, after)
    terminated = columns[STEP_ENDING] != GOES_ON
    # With handle_timeout_termination off, a time-out is stored as an ending, but the env did not terminate.
    terminated[-1] &= not infos[-1].get("TimeLimit.truncated", False)
    goals = achieved.take(after), desired.take(before), desired.take(after)
    return Steps(*goals, columns[STEP_REWARD], terminated, infos)
