"""Samplers draw transitions from an `EpisodeStore`, give them goals, and sum their n-step returns."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from graphher_cli.buffers.episodes import Draw, EpisodeStore
from graphher_cli.buffers.table import TableRows
from graphher_cli.errors import UsageError, suggest
from graphher_cli.goals.calls import Query
from graphher_cli.goals.functions import Goals
from graphher_cli.goals.rewards import HelperTask, Outcome, Rewards
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import NodeRows
from graphher_cli.spaces.keys import ACHIEVED_GOAL, COUNTS, DESIRED_GOAL, FIXED, GOES_ON, STEP_ENDING, STEP_REWARD

STRATEGIES = ("future", "final", "episode", "random", "actual")
LEAST_JITTER, MOST_JITTER = 1 / 300, 1 / 4  # how far a goal is moved, as a part of the spread of goals
NO_GOAL = -1  # Stands in a stored reference's place where no goal fitted. No row has a negative number.

Strategy = str | Enum | Mapping[str, float]
# Takes the rows before and after a step, and which of a batch's transitions they are: a mask, or `slice(None)` for all.
Judge = Callable[[TableRows, TableRows, np.ndarray | slice], Outcome]


class Returns(NamedTuple):
    """For each transition: its discounted sum of rewards, whether it is terminal, and the steps that it spans."""

    rewards: np.ndarray
    dones: np.ndarray
    steps: np.ndarray


class NewGoals(NamedTuple):
    """The goals that the transitions at some `positions` of a batch have in the place of their real ones."""

    positions: np.ndarray
    goals: Goals


class Transitions(NamedTuple):
    """A batch: the rows that it starts from, the rows that lie `returns.steps` later, and the returns between.

    The rows are as they were stored. Their new goals stay apart until the buffer makes the networks' input.
    """

    start: TableRows
    end: TableRows
    returns: Returns
    hindsight: NewGoals | None = None
    helpers: tuple[NewGoals, ...] = ()  # One for each helper task. They overrule `hindsight`.
    succeeded: np.ndarray | None = None  # Whether each one's episode did, if the sampler `marks_successes`.


@dataclass
class Sampler:
    """Draws transitions evenly, with the rewards that were stored. It never writes to the store."""

    store: EpisodeStore
    rng: np.random.Generator
    n_steps: int
    gamma: float

    def draw(self, count: int) -> Draw:
        """Chooses `count` steps."""
        return self.store.draw(count, self.rng)

    def transitions(self, draw: Draw) -> Transitions:
        """The transitions that start at the drawn steps."""
        return self._sum(draw, lambda step, *_: Outcome(step[STEP_REWARD].copy(), step[STEP_ENDING] != GOES_ON))

    def _sum(self, draw: Draw, judge: Judge) -> Transitions:
        """Sums up to `n_steps` rewards for each drawn step, and stops at a terminal step or at `draw.last`."""
        read = self.store.read
        start, end = read(draw.rows), read(draw.rows + 1)
        rewards, dones = judge(start, end, slice(None))
        steps = np.ones(len(rewards), np.int64)
        for ahead in range(1, self.n_steps):
            going_on = ~dones & (draw.rows + ahead < draw.last)
            rows = draw.rows[going_on] + ahead
            if not len(rows):
                break
            later_rewards, dones[going_on] = judge(read(rows), read(rows + 1), going_on)
            rewards[going_on] += self.gamma**ahead * later_rewards
            steps += going_on
            end = read(draw.rows + steps)
        return Transitions(start, end, Returns(rewards, dones, steps))


class GoalSelection:
    """Chooses stored goals by one strategy, or by a mix of strategies with weights.

    A reference to a goal is twice the number of its row, plus 1 if it is the row's desired goal and not its achieved.
    """

    def __init__(self, strategy: Strategy, horizon: int | None = None) -> None:
        if isinstance(strategy, Enum):
            strategy = strategy.name
        weights = {strategy.lower(): 1.0} if isinstance(strategy, str) else dict(strategy)
        for name in weights:
            if name not in STRATEGIES:
                raise UsageError(f"Unknown goal_selection_strategy '{name}'. {suggest(name, STRATEGIES)}")
        if sum(weights.values()) <= 0 or min(weights.values()) < 0:
            raise UsageError("The weights of goal_selection_strategy must be 0 or more, and not all 0.")
        self.names = [name for name in STRATEGIES if weights.get(name)]
        self.shares = np.array([weights[name] for name in self.names]) / sum(weights.values())
        self.horizon = horizon

    def choose(self, store: EpisodeStore, draw: Draw, rng: np.random.Generator) -> np.ndarray:
        """A reference to a goal for each drawn step."""
        if len(self.names) == 1:
            return self._references(self.names[0], store, draw, rng)
        references = np.empty_like(draw.rows)
        picks = rng.choice(len(self.names), len(references), p=self.shares)
        for index, name in enumerate(self.names):
            references[picks == index] = self._references(name, store, draw.where(picks == index), rng)
        return references

    def _references(self, strategy: str, store: EpisodeStore, draw: Draw, rng: np.random.Generator) -> np.ndarray:
        # What a step achieved is in the row after its own.
        if strategy == "final":
            return 2 * draw.last
        if strategy == "random":
            return 2 * (store.draw(len(draw.rows), rng).rows + 1)
        if strategy == "actual":
            return 2 * store.draw_elsewhere(draw, rng) + 1
        earliest = draw.first if strategy == "episode" else draw.rows
        span = draw.last - earliest
        if strategy == "future" and self.horizon:
            span = np.minimum(span, self.horizon)
        return 2 * (earliest + 1 + (rng.random(len(span)) * span).astype(np.int64))


@dataclass
class HindsightSampler(Sampler):
    """Gives a `share` of the transitions new goals, and turns others into helper tasks.

    To give one draw two sets of goals, as IQL does for its values and its actor, pass it to two samplers. In the
    methods, `chosen` holds the positions in the batch that get a new goal.
    """

    rewards: Rewards
    selection: GoalSelection
    share: float
    priority_share: float = 0.0
    parts: list[list[int]] | None = None  # If given, each new goal replaces just one of these parts of the real goal.
    fixed: bool = False  # Whether goals and returns are recalled from what `fix` gave when each episode ended.
    marks_successes: bool = False
    tally: Counter[str] = field(default_factory=Counter)  # of the rows that were drawn, relabelled and rewarded
    jitter_share: float = 0.0

    def draw(self, count: int) -> Draw:
        """Chooses `count` steps, `priority_share` of them by their episode's priority."""
        return self.store.draw(count, self.rng, self.priority_share)

    def transitions(self, draw: Draw) -> Transitions:
        """The transitions that start at the drawn steps, each with the returns of its goal."""
        chosen = (self.rng.random(len(draw.rows)) < self.share).nonzero()[0]
        if self.fixed:
            batch = self._recall(draw, chosen)
        else:
            chosen, references = self._choose(draw, chosen)
            goals = self._goals(draw.rows[chosen], references)
            if self.rewards.objects.relabel_apart:
                goals = self._redraw_apart(draw.where(chosen), goals)
            batch = self._relabel(draw, NewGoals(chosen, self._jittered(goals) if self.jitter_share else goals))
        self._count(batch)
        if self.marks_successes:
            first, last = (self.store.read(rows)[STEP_REWARD] for rows in (draw.first, draw.last - 1))
            batch = batch._replace(succeeded=self.rewards.has_succeeded(first, last))
        if not (tasks := self.rewards.helpers):
            return batch
        picks = np.searchsorted([*accumulate(task.share for task in tasks)], self.rng.random(len(draw.rows)), "right")
        helpers = [self._help(task, (picks == index).nonzero()[0], draw, batch) for index, task in enumerate(tasks)]
        return batch._replace(helpers=tuple(helpers))

    def _count(self, batch: Transitions) -> None:
        """A relabelled row counts as rewarded if it beats as many steps of the worst reward."""
        assert batch.hindsight is not None
        chosen, worst = batch.hindsight.positions, self.rewards.contract.facts.reward_range[0]
        if self.n_steps > 1:
            worst = worst * np.cumsum(self.gamma ** np.arange(self.n_steps))[batch.returns.steps[chosen] - 1]
        self.tally["rows"] += len(batch.returns.steps)
        self.tally["relabelled"] += len(chosen)
        self.tally["rewarded"] += int(np.count_nonzero(batch.returns.rewards[chosen] > worst + 1e-5))

    def _choose(self, draw: Draw, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Chooses references to stored goals, and leaves out the positions whose goal does not fit."""
        draw = draw.where(chosen)
        references = self.selection.choose(self.store, draw, self.rng)
        if not isinstance(self.rewards.goal_space, NodeRows):
            return chosen, references
        # A goal fits if it has as many nodes as every state that the return spans.
        spanned = [np.minimum(draw.rows + ahead, draw.last) for ahead in range(self.n_steps + 1)]
        goal_nodes, *state_nodes = (self.store.read(rows)[COUNTS][:, 0] for rows in (references // 2, *spanned))
        fits = np.equal(state_nodes, goal_nodes).all(0)
        return chosen[fits], references[fits]

    def _goals(self, rows: np.ndarray, references: np.ndarray) -> Goals:
        """The new goals of `rows`: the referenced goals whole, or the real goals with one part taken from them."""
        sources = self.store.read(references >> 1)
        goals = sources.goals(ACHIEVED_GOAL).copy()
        if "actual" in self.selection.names:
            desired = (references & 1).nonzero()[0]
            goals.put(desired, sources.goals(DESIRED_GOAL).take(desired))
        if self.parts:
            kept = ~goals.mask_of(self.parts, self.rng.integers(len(self.parts), size=len(rows)))
            goals.values[kept] = self.store.read(rows)[DESIRED_GOAL][kept]
        return goals

    def _jittered(self, goals: Goals) -> Goals:
        """Moves some goals by a part of the difference between two stored ones, which needs no unit of length."""
        rows = (self.rng.random(len(goals.values)) < self.jitter_share).nonzero()[0]
        stored = self.store.read(self.store.draw(2 * len(rows), self.rng).rows)[ACHIEVED_GOAL]
        parts = LEAST_JITTER * (MOST_JITTER / LEAST_JITTER) ** self.rng.random((len(rows), 1))
        goals.values[rows] += parts * (stored[: len(rows)] - self.rng.permutation(stored[len(rows) :]))
        return goals

    def _redraw_apart(self, draw: Draw, goals: Goals) -> Goals:
        """`goals`, with each object's part chosen anew and on its own. A choice that does not fit changes nothing."""
        positions, owners = self.rewards.objects.rows(goals)
        slots = np.arange(len(owners)) - owners.searchsorted(owners)  # each object's index within its goal
        each = draw.where(owners)
        fitting, references = self._choose(each, np.arange(len(owners)))
        sources, source_owners = self.rewards.objects.rows(self._goals(each.rows[fitting], references))
        positions[fitting] = sources[source_owners.searchsorted(np.arange(len(fitting))) + slots[fitting]]
        return Goals(positions.reshape(goals.values.shape), goals.counts)

    def _relabel(self, draw: Draw, new: NewGoals) -> Transitions:
        """The batch under its `new` goals. A transition keeps its real goal if its ending under the new is unknown."""
        lost = []  # indices into `new`

        def judge(step: TableRows, following: TableRows, going_on: np.ndarray | slice) -> Outcome:
            outcome = self.rewards.real(step)
            chosen, goals = new
            remaining = None
            if isinstance(going_on, np.ndarray):  # Some transitions have ended, so the others move up.
                remaining = going_on[chosen].nonzero()[0]
                chosen, goals = going_on.cumsum()[chosen[remaining]] - 1, goals.take(remaining)
            if len(chosen):
                infos = self.store.read_infos(step.numbers[chosen])
                query = Query(following.goals(ACHIEVED_GOAL).take(chosen), goals, infos)
                (outcome.rewards[chosen], outcome.dones[chosen]), unknown = self.rewards.relabelled(step, chosen, query)
                if unknown is not None and unknown.any():
                    lost.append(unknown.nonzero()[0] if remaining is None else remaining[unknown])
            return outcome

        start, end, returns, *_ = batch = self._sum(draw, judge)
        if not lost:
            return Transitions(start, end, returns, new)
        is_known = np.ones(len(new.positions), bool)
        is_known[np.concatenate(lost)] = False
        real, kept = new.positions[~is_known], is_known.nonzero()[0]
        batch = self._with_returns(batch, real, self._real(draw.where(real)).returns)
        return batch._replace(hindsight=NewGoals(new.positions[kept], new.goals.take(kept)))

    def _real(self, draw: Draw) -> Transitions:
        return self._sum(draw, lambda step, *_: self.rewards.real(step))

    def _with_returns(self, batch: Transitions, positions: np.ndarray, returns: Returns) -> Transitions:
        for column, values in zip(batch.returns, returns, strict=True):
            column[positions] = values
        if self.n_steps == 1:
            return batch
        return batch._replace(end=self.store.read(batch.start.numbers + batch.returns.steps))

    def fix(self, draw: Draw, copies: int) -> Arrays:
        """Relabels each drawn step `copies` times, and gives the (steps, copies) columns to store."""
        draw = draw.where(np.arange(len(draw.rows)).repeat(copies))
        chosen, references = self._choose(draw, np.arange(len(draw.rows)))
        batch = self._relabel(draw, NewGoals(chosen, self._goals(draw.rows[chosen], references)))
        assert batch.hindsight is not None
        stored = np.full(len(draw.rows), NO_GOAL)
        stored[batch.hindsight.positions] = references[chosen.searchsorted(batch.hindsight.positions)]
        return {key: values.reshape(-1, copies) for key, values in zip(FIXED, (stored, *batch.returns), strict=True)}

    def outdated(self, rows: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Those of `rows` whose real reward the goal functions no longer give, and their new columns."""
        if isinstance(self.rewards.goal_space, NodeRows):  # A goal does not fit a state with other nodes.
            rows = rows[self.store.read(rows)[COUNTS][:, 0] == self.store.read(rows + 1)[COUNTS][:, 0]]
        step, following = self.store.read(rows), self.store.read(rows + 1)
        query = Query(following.goals(ACHIEVED_GOAL), step.goals(DESIRED_GOAL), self.store.read_infos(rows))
        changed, columns = self.rewards.updated(step, query)
        return rows[changed], {key: values[changed] for key, values in columns.items()}

    def _recall(self, draw: Draw, chosen: np.ndarray) -> Transitions:
        """Picks one of the copies that `fix` made of each chosen step."""
        batch = self._real(draw)
        copies = self.rng.integers(batch.start[FIXED[0]].shape[1], size=len(chosen))
        references, *returns = (batch.start[key][chosen, copies] for key in FIXED)
        held = self.store.holds(references // 2)  # Another episode's goal may have left.
        chosen = chosen[held]
        batch = self._with_returns(batch, chosen, Returns(*(values[held] for values in returns)))
        return batch._replace(hindsight=NewGoals(chosen, self._goals(draw.rows[chosen], references[held])))

    def _help(self, task: HelperTask, chosen: np.ndarray, draw: Draw, batch: Transitions) -> NewGoals:
        """Gives the chosen transitions goals in a helper task, and overwrites their returns."""
        draw = draw.where(chosen)
        achieved_later = task.achieved(self.store.read(self.rng.integers(draw.rows, draw.last) + 1))
        in_hindsight = self.rng.random((len(chosen), 1)) < self.share
        goals = np.where(in_hindsight, achieved_later, task.desired(batch.start)[chosen])

        def judge(step: TableRows, following: TableRows, going_on: np.ndarray | slice) -> Outcome:
            return self.rewards.in_helper_task(step, task.is_met(task.achieved(following), goals[going_on]))

        # The returns must stop at the rows that the batch already ends in.
        returns = self._sum(draw._replace(last=batch.end.numbers[chosen]), judge).returns
        batch.returns.rewards[chosen], batch.returns.dones[chosen] = returns.rewards, returns.dones
        return NewGoals(chosen, Goals(goals))
