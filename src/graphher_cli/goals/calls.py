"""Calls an env's goal functions on many steps, and finds out how they may be called."""

import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.goals.functions import GoalFunction, GoalFunctions, Goals

Info = dict[str, Any]


@dataclass
class Facts:
    """What real steps have shown so far. Checkpoints store these fields by name.

    A step's gap is the reward that it would get if the goal were just what it achieved, less the reward that it got.
    """

    steps: int = 0
    episodes: int = 0
    # The goal functions
    reward_follows_goal: bool = False  # compute_reward was seen to depend on the goal.
    reward_batched: bool = True  # It gives a batch what it gives each step alone.
    terminated_batched: bool = True  # So does compute_terminated.
    terminated_follows_goal: bool = False  # compute_terminated was seen to depend on the goal.
    terminated_at_best: bool = True  # It was true exactly where the gap was 0.
    terminated_wrong: bool = False  # It was true on a step that did not terminate, or it reads live state.
    row_rewards: str | None = None  # "sum" or "mean", if compute_reward gives a reward for each node.
    info_keys: list[str] = field(default_factory=list)  # The keys of info that the two functions need.
    # Rewards
    reward_range: list[float] = field(default_factory=lambda: [np.inf, -np.inf])
    worst_extra: float = 0.0  # The lowest mean, over an episode, of the rewards that no goal changes.
    rewards_outdated: bool = False  # A curriculum may have changed compute_reward since the rows were stored.
    noisy_episodes: list[int] = field(default_factory=lambda: [0, 0])  # Noise made the env pay [less, more] in them.
    own_task: bool = False  # The env paid for something else than compute_reward, so hindsight is a helper task.
    # Endings
    success_key: str | None = None
    ended_at_goal: bool = False  # An episode terminated on a success.
    went_on_after_success: bool = False  # An episode went on after one.
    went_on_at_goal: bool = False  # An episode went on after a success, or after a gap of 0.
    success_gap: float = 0.0  # The largest gap of a success.
    miss_gap: float = np.inf  # The smallest gap of a step that was no success and went on.
    success_distance: float = 0.0  # The same two, for the distance between the goals.
    miss_distance: float = np.inf
    near_endings: int = 0  # Without a success flag: the endings that were nearer to their goal than every miss.
    longest_episode: int = 0
    shortest_failure: float = np.inf  # The length of the shortest episode that terminated without success.
    # The observation's copies of the goal, as `copies.GoalCopy` describes them
    goal_copies: list[Any] = field(default_factory=list)


class Query(NamedTuple):
    """The arguments of a goal function, for many steps. `infos` is an array of dicts."""

    achieved: Goals
    desired: Goals
    infos: np.ndarray

    def take(self, indices: np.ndarray) -> "Query":
        """The steps at `indices`."""
        return Query(self.achieved.take(indices), self.desired.take(indices), self.infos[indices])

    def under(self, *goals: Goals) -> "Query":
        """These steps once for each batch of `goals`, end to end."""
        return Query(Goals.join([self.achieved] * len(goals)), Goals.join(goals), np.tile(self.infos, len(goals)))


class GoalCalls(NamedTuple):
    """Calls `functions` in the way that `facts` allows. They get copies of the goals, as some work in place."""

    functions: GoalFunctions
    facts: Facts

    def rewards(self, query: Query) -> np.ndarray:
        """The reward of each step."""
        return self._batched_rewards(query) if self.facts.reward_batched else self._looped_rewards(query)

    def endings(self, query: Query) -> np.ndarray:
        """Whether `compute_terminated` holds for each step."""
        return self._batched_endings(query) if self.facts.terminated_batched else self.looped_endings(query)

    def raw_rewards(self, query: Query) -> list[np.ndarray]:
        """What `compute_reward` returns for each step alone: one number, or one for each node."""
        try:
            return _call_each(self.functions.reward, query)
        except NotImplementedError as error:
            raise UsageError("The env's compute_reward is not implemented. Write it, or use buffer=replay.") from error

    def _looped_rewards(self, query: Query) -> np.ndarray:
        results = self.raw_rewards(query)
        if not self.facts.row_rewards and (wide := [result.shape for result in results if result.size != 1]):
            raise UsageError(f"compute_reward gave shape {wide[0]} for one step. Return one number.")
        return _reduced(results, self.facts.row_rewards)

    def _batched_rewards(self, query: Query) -> np.ndarray:
        """The nodes of all graphs go in as one batch."""
        achieved, desired, infos = query
        result = self.functions.reward(achieved.values.copy(), desired.values.copy(), achieved.per_row(infos))
        rewards = np.array(result, float).reshape(len(achieved.values))
        if achieved.counts is None:
            return rewards
        totals = achieved.sum_rows(rewards)
        return totals / achieved.counts.clip(1) if self.facts.row_rewards == "mean" else totals

    def looped_endings(self, query: Query) -> np.ndarray:
        """The endings from one call for each step. All are false if the env has no `compute_terminated`."""
        if self.functions.terminated is not None:
            with suppress(NotImplementedError):  # A base class may declare it and leave it abstract.
                return np.array([result.all() for result in _call_each(self.functions.terminated, query)])
        return np.zeros(len(query.infos), bool)

    def _batched_endings(self, query: Query) -> np.ndarray:
        assert self.functions.terminated is not None
        result = self.functions.terminated(query.achieved.values.copy(), query.desired.values.copy(), query.infos)
        return np.array(result, bool).reshape(len(query.infos))

    def inspect(self, real: Query, real_rewards: np.ndarray) -> None:
        """Learns from an episode whether the functions follow the goal, take batches and need `info`."""
        facts, counts = self.facts, real.achieved.counts
        own = np.arange(len(real.infos))
        others = own[::-1]
        if counts is not None:
            self._inspect_node_rewards(real, real_rewards)
            others = np.where(counts[others] == counts, others, own)
        # Hits and misses go into one batch, because a function that mixes up its rows gets a uniform batch right.
        query = real.under(real.desired, real.achieved, real.achieved.take(others))
        self.find_info_keys(query)
        if self.functions.remote and facts.info_keys:
            facts.reward_batched = False  # Trying a batch of infos may raise, and an error ends the worker.

        rewards = self._looped_rewards(query)
        by_goal = rewards.reshape(3, -1)
        facts.reward_follows_goal |= bool(np.ptp(by_goal, axis=0).any())
        facts.reward_batched = facts.reward_batched and _agrees(self._batched_rewards, query, rewards)
        if self.functions.terminated is not None:
            endings = self.looped_endings(query)
            under_real, under_achieved, _ = endings.reshape(3, -1)
            facts.terminated_follows_goal |= bool((under_real != under_achieved).any())
            facts.terminated_at_best &= np.array_equal(endings.reshape(3, -1), by_goal >= by_goal[1])
            facts.terminated_batched &= counts is None and _agrees(self._batched_endings, query, endings)

    def _inspect_node_rewards(self, real: Query, real_rewards: np.ndarray) -> None:
        """Finds whether `compute_reward` gives a reward for each node, and if the env sums or averages those."""
        facts, results = self.facts, self.raw_rewards(real)

        def misses(how: str) -> int:
            return int((~close(_reduced(results, how), real_rewards)).sum())

        if any(result.size != 1 for result in results):
            facts.row_rewards = min(facts.row_rewards or "sum", "sum", "mean", key=misses)  # A tie changes nothing.
        if not facts.row_rewards:  # It needs a whole graph, so the nodes of several cannot go in as one batch.
            facts.reward_batched = facts.terminated_batched = False

    def find_info_keys(self, query: Query) -> None:
        """Adds to `facts.info_keys` those that the functions need for `query`."""

        def results(infos: Iterable[Info]) -> np.ndarray:
            trial = query._replace(infos=np.array(list(infos)))
            return np.concatenate([*self.raw_rewards(trial), self.looped_endings(trial)], axis=None)

        def suffice(keys: Collection[str]) -> bool:
            return _agrees(results, (only(keys, info) for info in query.infos), expected)

        needed, all_keys = set(self.facts.info_keys), set().union(*query.infos)
        expected = results(_ReadLog(info, needed) for info in query.infos)
        if self.functions.remote:
            # Reads go unseen in a worker, and a missing key may end it. So the values are changed instead.
            changed = ({key: _changed(value) for key, value in info.items()} for info in query.infos)
            needed |= set() if _agrees(results, changed, expected) else all_keys
        elif (unread := all_keys - needed) and not suffice(needed):  # A loop over the whole info reads no key by name.
            needed |= unread
            for key in sorted(unread):
                if suffice(needed - {key}):
                    needed.remove(key)
        self.facts.info_keys = sorted(needed)


def close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether rewards are equal but for rounding. It costs a fraction of `np.isclose`."""
    return np.abs(first - second) <= 1e-5 + 1e-4 * np.abs(second)


def only(keys: Collection[str], info: Info) -> Info:
    """The part of `info` under `keys`."""
    return {key: info[key] for key in keys if key in info}


def _reduced(results: list[np.ndarray], how: str | None) -> np.ndarray:
    """One reward for each step, from those of its nodes. A graph without nodes gets 0."""
    return np.array([result.sum() / (max(result.size, 1) if how == "mean" else 1) for result in results])


def _call_each(function: GoalFunction, query: Query) -> list[np.ndarray]:
    try:
        steps = zip(query.achieved.copy().each(), query.desired.copy().each(), query.infos, strict=True)
        return [np.asarray(function(*arguments), float) for arguments in steps]
    except (UsageError, NotImplementedError):
        raise
    except Exception as error:
        raise UsageError(
            f"The env's {getattr(function, '__name__', 'goal function')} raised {type(error).__name__}: "
            f"{error}. It must take one step's achieved goal, desired goal and info, in that order."
        ) from error


class _ReadLog(dict[str, Any]):
    """An info that adds each key that is looked up to the set `read`."""

    def __init__(self, info: Info, read: set[str]) -> None:
        super().__init__(info)
        self.read = read

    def __contains__(self, key: Any) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _changed(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return not value
    return value + 1 if isinstance(value, int | float | np.number | np.ndarray) else value


def _agrees(call: Callable[[Any], np.ndarray], argument: Any, expected: np.ndarray) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(close(call(argument).astype(float), expected.astype(float)).all())
    except Exception:  # The env's function may fail in any way on what it was not written for.
        return False
