"""N-step returns, under the real goal or any other."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphher_cli.goals.episodes import Draw, Episodes, StoredRows
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import ENDS_AT_GOAL, ENDS_OTHERWISE, GOES_ON, STEP_ENDING, STEP_REWARD  # noqa: F401

Selection = np.ndarray | slice  # A mask over a batch, or `slice(None)` for all of it.
Outcome = tuple[np.ndarray, np.ndarray]  # The reward of each step, and whether it is terminal.
Judge = Callable[[StoredRows, StoredRows, Selection], Outcome]


class Returns(NamedTuple):
    """For each transition: its discounted sum of rewards, whether it is terminal, and the steps that it spans."""

    rewards: np.ndarray
    dones: np.ndarray
    steps: np.ndarray


class Transitions(NamedTuple):
    """A batch: the rows that it starts from, the rows that lie `returns.steps` later, and the returns between."""

    start: StoredRows
    end: StoredRows
    returns: Returns
    added: Arrays  # Columns that are not stored, which the observations at both ends get.


def real_outcome(step: StoredRows, following: StoredRows, selection: Selection) -> Outcome:
    """The rewards and endings that the env gave."""
    return step[STEP_REWARD].copy(), step[STEP_ENDING] != GOES_ON


def sum_returns(
    episodes: Episodes, draw: Draw, n_steps: int, gamma: float, outcome: Judge = real_outcome
) -> Transitions:
    """Sums up to `n_steps` rewards for each drawn transition, and stops at a terminal step or at `draw.last`.

    `outcome` is called once a step, with the rows before and after it, for the transitions that still go on.
    """
    start, end = episodes.read(draw.rows), episodes.read(draw.rows + 1)
    rewards, dones = outcome(start, end, slice(None))
    steps = np.ones(len(rewards), np.int64)
    for ahead in range(1, n_steps):
        going_on = ~dones & (draw.rows + ahead < draw.last)
        rows = draw.rows[going_on] + ahead
        if not len(rows):
            break
        later_rewards, dones[going_on] = outcome(episodes.read(rows), episodes.read(rows + 1), going_on)
        rewards[going_on] += gamma**ahead * later_rewards
        steps += going_on
        end = episodes.read(draw.rows + steps)
    return Transitions(start, end, Returns(rewards, dones, steps), {})
