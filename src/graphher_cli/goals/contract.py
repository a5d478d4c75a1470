"""The goal contract: what an env's rewards and endings are under other goals, as learnt from its real steps."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from graphher_cli.envs.outcomes import find_success_key, read_flag
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError
from graphher_cli.goals import doubts
from graphher_cli.goals.calls import SLACK, Facts, GoalCalls, Query, Steps, close
from graphher_cli.goals.functions import GoalFunctions, Goals
from graphher_cli.goals.study import needed_info_keys, only, study

STUDIED_STEPS = 200  # Until then every episode is studied call by call, and a mismatch is an error.
SMALL_BYTES = 1024  # An open episode keeps arrays up to this size from info without asking if they are needed.
NO_ENV = "The buffer has no env to compute rewards with. Call its set_env first."


class GoalContract:
    """Owns an env's goal functions. It checks them against real steps, and never steps the env.

    `HindsightReplayBuffer` describes the arguments, and `Facts` what a gap is.
    """

    witness: doubts.Witness | None = None
    in_transition = False  # A curriculum sets it while episodes of an earlier stage, with another reward, may end.
    _watched_steps = 0  # Unlike `facts.steps`, it counts the steps of open episodes too.
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        functions: GoalFunctions | None,
        ends_on_success: bool | None = None,
        keep_extra_reward: bool = False,
        success_key: str | None = None,
    ) -> None:
        self.functions = functions
        self.facts = Facts(success_key=success_key)
        self._ends_on_success = ends_on_success
        self._keep_extra_reward = keep_extra_reward

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"functions": None, "witness": None}

    @property
    def _calls(self) -> GoalCalls:
        if self.functions is None:
            raise UsageError(NO_ENV)
        return GoalCalls(self.functions, self.facts)

    @property
    def watching(self) -> bool:
        """Whether `observe_step` looks for live state, for which `functions` must see the env as it is now."""
        return self.witness is None or max(self.facts.steps, self._watched_steps) < STUDIED_STEPS

    @property
    def uses_compute_terminated(self) -> bool:
        """Whether the env's `compute_terminated` decides which relabelled steps are terminal."""
        facts = self.facts
        return self._ends_on_success is not False and facts.terminated_follows_goal and not facts.terminated_wrong

    @property
    def ends_on_success(self) -> bool:
        """Whether reaching the goal ends an episode, by the user's word or else by what has been seen."""
        if self._ends_on_success is not None:
            return self._ends_on_success
        return self.uses_compute_terminated or (self.facts.ended_at_goal and not self.facts.went_on_at_goal)

    @property
    def _reward_tells_endings(self) -> bool:
        """Whether one batched call of `compute_reward` can stand in for a loop over `compute_terminated`."""
        facts = self.facts
        agree = facts.terminated_at_best and not (facts.went_on_at_goal or facts.success_gap or facts.info_keys)
        return agree and facts.reward_batched and not facts.terminated_batched

    def judge(self, achieved: Goals, goals: Goals, infos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward of each step under its goal, and whether that goal ends the episode there."""
        calls, query = self._calls, Query(achieved, goals, infos)
        rewards = calls.rewards(query)
        if self.uses_compute_terminated and not self._reward_tells_endings:
            return rewards, calls.endings(query)
        if not self.ends_on_success:
            return rewards, np.zeros(len(rewards), bool)
        gaps = calls.rewards(Query(achieved, achieved, infos)) - rewards
        return rewards, (gaps <= self.facts.success_gap + SLACK) & (gaps < self.facts.miss_gap - SLACK)

    def needed(self, info: dict[str, Any]) -> dict[str, Any]:
        """The part of `info` that the goal functions need."""
        return only(self.facts.info_keys, info)

    def observe_step(self, achieved: Goals, desired: Goals, info: dict[str, Any]) -> dict[str, Any]:
        """Learns from a step that the env has just taken. Returns what to keep of `info` until the episode ends.

        That is what the functions need, the success flag, and small values, which `observe` may find a need for.
        """
        if self.functions is None:
            return info
        kept = {key: value for key, value in info.items() if key in self.facts.info_keys or _is_small(value)}
        if self.functions.remote:  # Withholding a key may end the worker.
            kept = info
        if len(kept) < len(info):
            self.facts.info_keys = sorted(needed_info_keys(self._calls, _real_and_perfect(achieved, desired, info)))
            if (key := self.facts.success_key or find_success_key(info)) in info.keys() - kept.keys():
                kept[key] = read_flag(info, key)
            kept |= self.needed(info)
        if self.witness is None or self.in_transition:
            self.witness = doubts.Witness.of(self._calls, _real_and_perfect(achieved, desired, snapshot(kept)))
        elif self.watching:
            self._watched_steps += 1
            self._warn(self.witness.ask_again(self._calls, refuse=True))
        return kept

    def observe(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """Learns from an episode.

        Returns the part of each step's reward that no goal changes, and whether the step ended at its goal.
        """
        facts, calls = self.facts, self._calls
        real = Query(steps.achieved, steps.desired, np.array(steps.infos))
        early = facts.steps < STUDIED_STEPS
        if self.in_transition:
            self.witness = None
            if not self._still_holds(steps):  # Its stage had another reward, so it says nothing about this one.
                return np.zeros(len(steps.infos)), np.zeros(len(steps.infos), bool)
        if self.witness is not None:
            self._warn(self.witness.ask_again(calls, refuse=early))
        if early or not self._still_holds(steps):
            study(calls, steps)
        facts.steps += len(steps.infos)
        goal_rewards = self._real_goal_rewards(steps, real.infos)
        perfect = calls.rewards(real._replace(desired=steps.achieved))
        seen, (worst, best) = np.concatenate([goal_rewards, perfect]), facts.reward_range
        facts.reward_range = [float(seen.min(initial=worst)), float(seen.max(initial=best))]

        differs = ~close(steps.rewards, goal_rewards)
        gaps = perfect - goal_rewards
        succeeded = self._learn_successes(steps, gaps, differs)
        if early and self.uses_compute_terminated:
            facts.terminated_wrong |= bool((calls.endings(real) & ~steps.terminated).any())
        if self._ends_on_success is not False and not self.uses_compute_terminated:
            self._warn(doubts.unknown_endings(facts, gaps[steps.terminated & ~succeeded]))
        _, ends_at_goal = self.judge(*real)
        ended_at_goal = steps.terminated & (ends_at_goal | (succeeded & self.ends_on_success))

        # A penalty for a crash belongs to the step under every goal, as does any difference if the user says so.
        extra = differs & (self._keep_extra_reward | (steps.terminated & ~succeeded))
        self._warn(doubts.mismatch(differs & ~extra, steps.rewards, goal_rewards, refuse=early))
        return np.where(extra, steps.rewards - goal_rewards, 0), ended_at_goal

    def unexplained_rewards(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """Which real rewards `compute_reward` does not explain, and what it gives for each step."""
        computed = self._real_goal_rewards(steps, np.array(steps.infos))
        return ~close(steps.rewards, computed) & ~steps.terminated, computed

    def describe(self) -> dict[str, str]:
        """The lines of a run's summary."""
        facts = self.facts
        unseen = not (facts.went_on_at_goal or facts.ended_at_goal)
        return {
            "reward": f"{facts.reward_range[0] + 0:.3g} to {facts.reward_range[1] + 0:.3g}; compute_reward "
            f"{'is batched' if facts.reward_batched else 'is called step by step'} and needs "
            f"{'info: ' + ', '.join(facts.info_keys) if facts.info_keys else 'no info'}",
            "ends at goal": "yes" if self.ends_on_success else "not seen yet" if unseen else "no",
        }

    def _warn(self, message: str | None) -> None:
        """Warns once of each doubt. Python would repeat it, since `catch_warnings` makes it forget what it showed."""
        if message is not None and message not in self._warned:
            warnings.warn(message, stacklevel=1)
            self._warned |= {message}

    def _still_holds(self, steps: Steps) -> bool:
        """Whether what is known of the functions explains this episode's rewards, so that it needs no study."""
        try:
            rewards = self._real_goal_rewards(steps, np.array([self.needed(info) for info in steps.infos]))
        except Exception:  # The study finds the key that is missing, or names the fault.
            return False
        return self._keep_extra_reward or bool(close(rewards, steps.rewards).all())

    def _real_goal_rewards(self, steps: Steps, infos: np.ndarray) -> np.ndarray:
        """`compute_reward` of each real step, under the goal before it or after it, whichever the env used."""
        rewards = self._calls.rewards(Query(steps.achieved, steps.desired, infos))
        if np.array_equal(steps.desired.values, steps.next_desired.values):
            return rewards
        under_next_goal = self._calls.rewards(Query(steps.achieved, steps.next_desired, infos))
        used_next_goal = close(under_next_goal, steps.rewards)
        if (used_next_goal & ~close(rewards, steps.rewards)).any():
            self._warn(doubts.MOVED_GOAL)
        return np.where(used_next_goal, under_next_goal, rewards)

    def _learn_successes(self, steps: Steps, gaps: np.ndarray, differs: np.ndarray) -> np.ndarray:
        """Learns whether successes end episodes, and which gaps they have. Returns which steps succeeded."""
        facts = self.facts
        facts.success_key = facts.success_key or next(filter(None, map(find_success_key, steps.infos)), None)
        succeeded = gaps <= 0
        # The best reward counts as being at the goal too, since some envs set their flag on the last step only.
        at_goal = succeeded & (self._keep_extra_reward | ~differs) & facts.reward_follows_goal
        if facts.success_key:
            succeeded = np.array([read_flag(info, facts.success_key) for info in steps.infos])
            at_goal |= succeeded
        missed = ~succeeded & ~steps.terminated & (gaps > 2 * SLACK)
        facts.went_on_at_goal |= bool((at_goal & ~steps.terminated).any())
        facts.went_on_after_success |= bool((at_goal & succeeded & ~steps.terminated).any())
        facts.ended_at_goal |= bool((succeeded & steps.terminated).any())
        facts.success_gap = float(gaps[succeeded].max(initial=facts.success_gap))
        facts.miss_gap = float(gaps[missed].min(initial=facts.miss_gap))
        return succeeded

    def get_state(self) -> dict[str, Any]:
        """The facts, as plain data."""
        return dataclasses.asdict(self.facts)

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` gave."""
        self.facts = Facts(**state)


def _is_small(value: Any) -> bool:
    """Whether a value costs next to nothing to keep, and can be saved."""
    if isinstance(value, np.generic) or type(value) is np.ndarray:
        return value.nbytes <= SMALL_BYTES and not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float) or (type(value) is str and len(value) <= SMALL_BYTES)


def _real_and_perfect(achieved: Goals, desired: Goals, info: dict[str, Any]) -> Query:
    """One step twice: under its real goal, and under the goal that it achieved."""
    return Query(Goals.join([achieved, achieved]), Goals.join([desired, achieved]), np.array([info, info]))
