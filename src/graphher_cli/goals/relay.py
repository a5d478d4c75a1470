"""The helper task of relay hindsight replay (Luo et al., arXiv 2208.00843)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.errors import UsageError
from graphher_cli.goals.episodes import Draw, StoredRows
from graphher_cli.goals.relabelling import Relabeller
from graphher_cli.goals.returns import ENDS_OTHERWISE, Outcome, Selection, Transitions, sum_returns
from graphher_cli.spaces.graphs import Batch
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    CLINGING,
    DESIRED_GOAL,
    EXTRA_REWARD,
    HELPER,
    OBSERVATION,
    STEP_ENDING,
    report_clashes,
)

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Relay:
    """The helper task: bring the effector to the object, whose position is the achieved goal.

    The same networks learn it, and it guides exploration. In its rows the effector is the achieved goal and `helper`
    is 1. The policy's input pipeline needs the pieces `relative_goal` and `relay_slots`.

    :param effector: the columns of `key` that hold the effector's position, one for each value of the goal.
    :param key: the observation's key that holds those columns.
    :param share: the share of each batch that becomes the helper task.
    :param radius: the helper task's tolerance, in the goal's units.
    :param guide_share: the share of exploring actions that follow the helper task while the effector is far away.
    :param guide_distance: the distance from the object beyond which the effector is far away.
    :param grip_action: the action that works the fingers, if the effector can pick the object up.
    :param grip_closes: the value of that action that closes them.
    :param grip_share: the share of exploring actions that close the fingers at the object and open them elsewhere.
    :param grip_half_life: the env steps in which that share halves, or `None` to keep it. While the fingers are worked
        for it, the policy never meets the results of its own mistakes with them.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    effector: list[int]
    key: str = OBSERVATION
    share: Share = 0.25
    radius: PositiveFloat = 0.03
    guide_share: Share = 0.5
    guide_distance: PositiveFloat = 0.05
    grip_action: NonNegativeInt | None = None
    grip_closes: Literal[-1, 1] = -1
    grip_share: Share = 0.8
    grip_half_life: PositiveInt | None = 3000

    def require_fit(self, space: spaces.Dict) -> None:
        """Raises `UsageError` unless the effector's position has the shape of the goal of `space`."""
        report_clashes(space.spaces, [HELPER], "The relay")
        holder, goal = space.spaces.get(self.key), space[ACHIEVED_GOAL]
        size = holder.shape[0] if holder is not None and holder.shape and len(holder.shape) == 1 else 0
        if goal.shape != (len(self.effector),) or not all(0 <= index < size for index in self.effector):
            raise UsageError(
                f"relay.effector must list one index into the vector '{self.key}' for each value of the "
                f"goal, whose shape is {goal.shape}."
            )

    def position(self, observations: Any) -> Any:
        """The effector's (batch, goal size) position, from a batch of arrays or of tensors."""
        return observations[self.key][:, self.effector]

    def relabel(self, relabeller: Relabeller, draw: Draw, batch: Transitions, hindsight_share: float) -> None:
        """Turns a share of a relabelled batch into the helper task, in place."""
        episodes, rng = relabeller.episodes, relabeller.rng
        is_helper = rng.random(len(draw.rows)) < self.share
        helper = is_helper.nonzero()[0]
        draw = draw.where(helper)
        # The helper task has its own hindsight: a place that the effector reached later stands in for the object.
        reached_later = self.position(episodes.read(rng.integers(draw.rows, draw.last) + 1))
        in_hindsight = rng.random((len(draw.rows), 1)) < hindsight_share
        goals = np.where(in_hindsight, reached_later, batch.start[ACHIEVED_GOAL][helper])
        worst, best = relabeller.contract.facts.reward_range

        def outcome(step: StoredRows, following: StoredRows, selection: Selection) -> Outcome:
            reached = np.linalg.norm(self.position(following) - goals[selection], axis=1) <= self.radius
            return np.where(reached, best, worst) + step[EXTRA_REWARD], step[STEP_ENDING] == ENDS_OTHERWISE

        # The returns must stop at the rows that the batch already ends in.
        draw = draw._replace(last=batch.end.numbers[helper])
        returns = sum_returns(episodes, draw, relabeller.n_steps, relabeller.gamma, outcome).returns
        batch.returns.rewards[helper] = returns.rewards
        batch.returns.dones[helper] = returns.dones
        for rows in (batch.start, batch.end):
            rows[ACHIEVED_GOAL][helper] = rows[self.key][helper[:, None], self.effector]
            rows[DESIRED_GOAL][helper] = goals
        batch.added[HELPER] = is_helper[:, None].astype(float)  # Each end's tensor is then a copy of its own.

    def guide(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Sets the helper task in a share of the observations whose effector is far from the object."""
        effector, target = self.position(batch), batch[ACHIEVED_GOAL]
        drawn = torch.from_numpy((rng.random(len(target)) < self.guide_share) & ~self._letting_go(batch))[:, None]
        helper = drawn.to(target.device) & ((effector - target).norm(dim=1, keepdim=True) > self.guide_distance)
        guided = Batch(batch | {HELPER: helper.float()})
        guided[ACHIEVED_GOAL] = torch.where(helper, effector, target)
        guided[DESIRED_GOAL] = torch.where(helper, target, batch[DESIRED_GOAL])
        return guided

    def grip(self, batch: Batch, actions: np.ndarray, step: int) -> np.ndarray:
        """Works the fingers in a share of (envs, actions) exploring `actions` at a run's `step`, in place.

        A lift needs them shut for several steps on end, which independent noise hardly ever brings about.
        """
        if self.grip_action is None:
            return actions
        if self.grip_action >= actions.shape[1]:
            raise UsageError(f"relay.grip_action is {self.grip_action}. Use 0 to {actions.shape[1] - 1}.")
        distance = (self.position(batch) - batch[ACHIEVED_GOAL]).norm(dim=1).cpu().numpy()
        reflex = np.where(distance < self.guide_distance / 2, self.grip_closes, -self.grip_closes)
        share = self.grip_share * 0.5 ** (step / (self.grip_half_life or math.inf))
        drawn = (np.random.random(len(actions)) < share) & ~self._letting_go(batch)
        actions[drawn, self.grip_action] = reflex[drawn]
        return actions

    def _letting_go(self, batch: Batch) -> np.ndarray:
        """Whether each gripper's object is placed and is to be left, so that the relay must not interfere.

        A hand that is steered back would topple its work, and n-step returns would blame that on its leaving.
        """
        if self.grip_action is None or CLINGING not in batch:
            return np.zeros(len(batch[ACHIEVED_GOAL]), bool)
        return (batch[DESIRED_GOAL] - batch[ACHIEVED_GOAL]).norm(dim=1).cpu().numpy() <= self.guide_distance / 2
