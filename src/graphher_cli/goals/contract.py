"""The goal contract: what an env's rewards and endings are under other goals, as learnt from its real steps."""

import dataclasses
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from graphher_cli.envs.outcomes import find_success_key, read_flag
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError
from graphher_cli.goals import endings
from graphher_cli.goals.calls import Facts, GoalCalls, Info, Query, close, only
from graphher_cli.goals.functions import GoalFunctions, Goals, goal_functions
from graphher_cli.goals.live_state import Reference, live_state_error

INSPECTED_STEPS = 200  # Until then, the functions are tested after every step and called step by step on every episode.
CHECKED_RESETS = 16
ROUNDING = 1e-3  # of the distance between two goals: how far storing them as float32 may be taken to move them
NOISE = 0.2  # The same for a sensor's noise, where the env pays for the true state.
ONE_SIDED = 12  # Noise errs both ways. An error that goes one way only in this many episodes is a fault.
FAR = 1000  # times the way to a goal
SMALL_BYTES = 1024  # An open episode keeps arrays up to this size from info without asking if they are needed.


class Steps(NamedTuple):
    """The real steps of one episode."""

    achieved: Goals  # The goal that each step reached.
    desired: Goals  # The desired goal in the observation before each step.
    next_desired: Goals  # The one after it. Some envs move their goal before they reward a step.
    rewards: np.ndarray
    terminated: np.ndarray
    infos: list[Info]


class Labels(NamedTuple):
    """What to store for the real steps of an episode."""

    rewards: np.ndarray  # under the goal that each step was shown
    extra: np.ndarray  # the part of those that no goal changes
    ended_at_goal: bool | None  # None if the episode terminated, and it is not known yet whether at its goal


class GoalContract:
    """Owns an env's goal functions. It checks them against real steps, and never steps the env.

    `HindsightReplayBuffer` describes the arguments, and `Facts` what a gap is.
    """

    def __init__(
        self,
        functions: GoalFunctions | None,
        ends_on_success: bool | None = None,
        keep_extra_reward: bool = False,
        success_key: str | None = None,
    ) -> None:
        self.functions = functions
        self.facts = Facts(success_key=success_key)
        self.reference: Reference | None = None
        self.in_transition = False  # A curriculum sets it while episodes of an earlier stage may still end.
        self._ends_on_success, self._keep_extra_reward = ends_on_success, keep_extra_reward
        self._watched_steps = 0  # Unlike `facts.steps`, it counts the steps of open episodes too.

    @property
    def _calls(self) -> GoalCalls:
        if self.functions is None:
            raise UsageError("The buffer has no env to compute rewards with. Call its set_env first.")
        return GoalCalls(self.functions, self.facts)

    @property
    def watching(self) -> bool:
        """Whether `observe_step` looks for live state, for which `functions` must see the env as it is now."""
        return self.reference is None or max(self.facts.steps, self._watched_steps) < INSPECTED_STEPS

    @property
    def _uses_compute_terminated(self) -> bool:
        facts = self.facts
        return self._ends_on_success is not False and facts.terminated_follows_goal and not facts.terminated_wrong

    @property
    def ends_on_success(self) -> bool:
        """Whether reaching the goal ends an episode, by the user's word or else by what has been seen."""
        if self._ends_on_success is not None:
            return self._ends_on_success
        if self.facts.own_task:  # The env's endings belong to its own task.
            return False
        return self._uses_compute_terminated or endings.seems_to_end_at_goal(self.facts)

    def judge(self, query: Query) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """For each step under its goal: the reward, whether it ends at that goal, and whether that is unknown.

        None stands for "no" at every step.
        """
        calls, facts = self._calls, self.facts
        rewards = calls.rewards(query)
        if not self.ends_on_success:
            return rewards, None, None
        if self._uses_compute_terminated:
            # Where the two functions agree, one batched call of compute_reward is faster than a loop over the other.
            agree = facts.terminated_at_best and not (facts.went_on_at_goal or facts.success_gap or facts.info_keys)
            if facts.terminated_batched or not (agree and facts.reward_batched):
                return rewards, calls.endings(query), None
            return rewards, self._gaps(query, rewards) <= endings.SLACK, None
        threshold = endings.threshold(facts)
        values = query.achieved.distances(query.desired) if threshold.by_distance else self._gaps(query, rewards)
        return rewards, *threshold.judge(values)

    def _gaps(self, query: Query, rewards: np.ndarray) -> np.ndarray:
        return self._calls.rewards(Query(query.achieved, query.achieved, query.infos)) - rewards

    def needed(self, info: Info) -> Info:
        """The part of `info` that the goal functions need."""
        return only(self.facts.info_keys, info)

    def observe_step(self, achieved: Goals, desired: Goals, info: Info) -> Info:
        """Learns from a step that the env has just taken. Returns what to keep of `info` until the episode ends.

        That is what the functions need, the success flag, and small values, which `observe` may find a need for.
        """
        if self.functions is None:
            return info
        kept = {key: value for key, value in info.items() if key in self.facts.info_keys or _is_small(value)}
        if self.functions.remote:  # Withholding a key may end the worker.
            kept = info
        if len(kept) < len(info):
            self._calls.find_info_keys(Query(achieved, desired, np.array([info])).under(desired, achieved))
            if (key := self.facts.success_key or find_success_key(info)) in info.keys() - kept.keys():
                kept[key] = read_flag(info, key)
            kept |= self.needed(info)
        if self.in_transition:
            self.reference = None
        elif self.watching:
            self._watched_steps += 1
            if self.reference is not None:
                self.reference.check(self._calls)
            if self.reference is None or not self.reference.spans_tolerance:
                self.reference = Reference(self._calls, Query(achieved, desired, np.array([snapshot(kept)])))
        return kept

    def check_resets(self, env: gymnasium.Env) -> None:
        """Refuses a `compute_reward` that reads what `env` draws at a reset."""
        for seed in range(CHECKED_RESETS if self.reference is not None else 0):
            env.reset(seed=seed)
            self.functions = goal_functions(env)
            self._check_reference()

    def _check_reference(self) -> None:
        if self.reference is not None and not self.in_transition:
            self.reference.check(self._calls)

    def observe(self, steps: Steps) -> Labels:
        """Learns from an episode, and labels its steps. Raises `UsageError` if it contradicts the goal functions."""
        facts, calls = self.facts, self._calls
        self._check_reference()
        observed = Query(steps.achieved, steps.desired, np.array(steps.infos))
        is_explained = facts.steps >= INSPECTED_STEPS or self.in_transition
        is_explained = is_explained and self._explains(steps)
        if self.in_transition:
            facts.rewards_outdated = True
            if not is_explained:  # Its stage had another reward, so it says nothing about this one.
                failed = facts.success_key and not read_flag(steps.infos[-1], facts.success_key)
                return Labels(steps.rewards, np.zeros(len(steps.infos)), bool(steps.terminated[-1] and not failed))
        if not is_explained or facts.steps < INSPECTED_STEPS:
            calls.inspect(observed, steps.rewards)
            if self._uses_compute_terminated:
                paid = self._as_paid(steps, observed.infos)[0]
                facts.terminated_wrong |= bool((calls.endings(paid) & ~steps.terminated).any())
        paid, computed = self._as_paid(steps, observed.infos)
        gaps = self._gaps(paid, computed)
        differs = ~close(steps.rewards, computed)
        rounded = self._tipped(paid, steps.rewards, differs, ROUNDING)
        noisy = self._tipped(paid, steps.rewards, differs & ~rounded & (not self._keep_extra_reward), NOISE)
        penalised = steps.terminated & differs & (steps.rewards < computed)
        ended_at_goal = self._learn_endings(steps, paid, gaps, ~(rounded | noisy), bool(penalised[-1]))

        # What a crash adds belongs to the step under every goal, as does any difference if the user says so.
        is_extra = differs & (self._keep_extra_reward | penalised | (steps.terminated & (ended_at_goal is False)))
        wrong = differs & ~is_extra & ~rounded
        errors = np.where(wrong, steps.rewards - computed, 0)
        if wrong.any() and not (noisy[wrong].all() and self._may_be_noise(errors)):
            raise self._mismatch_error(wrong, steps.rewards, computed)
        extra = np.where(is_extra, steps.rewards - computed, 0)
        self._learn_ranges(steps, np.concatenate([computed, computed + gaps]), extra, ended_at_goal)
        if paid.desired is steps.desired:
            return Labels(steps.rewards, extra, ended_at_goal)
        return Labels(steps.rewards + (calls.rewards(observed) - computed), extra, ended_at_goal)

    def _explains(self, steps: Steps) -> bool:
        """Whether what is known of the functions explains this episode's rewards."""
        try:
            _, computed = self._as_paid(steps, np.array([self.needed(info) for info in steps.infos]))
        except Exception:  # An inspection finds the key that is missing, or names the fault.
            return False
        return self._keep_extra_reward or bool(close(computed, steps.rewards).all())

    def _as_paid(self, steps: Steps, infos: np.ndarray) -> tuple[Query, np.ndarray]:
        """Each step under the goal that the env paid for, before it or after it, and `compute_reward` of that."""
        query = Query(steps.achieved, steps.desired, infos)
        rewards = self._calls.rewards(query)
        if np.array_equal(steps.desired.values, steps.next_desired.values):
            return query, rewards
        under_next = self._calls.rewards(query._replace(desired=steps.next_desired))
        moved = np.flatnonzero(close(under_next, steps.rewards) & ~close(rewards, steps.rewards))
        goals, rewards[moved] = steps.desired.copy(), under_next[moved]
        goals.put(moved, steps.next_desired.take(moved))
        return query._replace(desired=goals), rewards

    def _may_be_noise(self, errors: np.ndarray) -> bool:
        """Counts an episode's small errors of reward, and says whether those so far can be put down to noise."""
        sides = [bool((errors < 0).any()), bool((errors > 0).any())]
        counts = self.facts.noisy_episodes = np.add(self.facts.noisy_episodes, sides).tolist()
        is_constant = not all(sides) and np.count_nonzero(errors) > max(0.75 * len(errors), 4)
        is_live = self.reference is not None and self.reference.changed_state(self._calls)
        return not (is_constant or is_live or (max(counts) >= ONE_SIDED and not min(counts)))

    def _tipped(self, query: Query, rewards: np.ndarray, differs: np.ndarray, share: float) -> np.ndarray:
        """Which of the rewards that differ would be right if their goal were this `share` nearer or further."""
        rounded = np.zeros(len(rewards), bool)
        if differs.any() and query.desired.values.dtype.kind == "f":
            odd = query.take(np.flatnonzero(differs))
            goals = (odd.achieved.toward(odd.desired, 1 + change) for change in (-share, share))
            bounds = self._calls.rewards(odd.under(*goals)).reshape(2, -1)
            rounded[differs] = close(rewards[differs].clip(bounds.min(0), bounds.max(0)), rewards[differs])
        return rounded

    def unexplained_rewards(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """Which rewards `compute_reward` does not explain, endings apart, and what it gives for each step."""
        paid, computed = self._as_paid(steps, np.array(steps.infos))
        differs = ~close(steps.rewards, computed) & ~steps.terminated
        return differs & ~self._tipped(paid, steps.rewards, differs, ROUNDING), computed

    def _mismatch_error(self, wrong: np.ndarray, real: np.ndarray, computed: np.ndarray) -> UsageError:
        step = int(wrong.argmax())
        evidence = f"on step {step + 1} it gives {computed[step] + 0:.6g}, but the env gave {real[step] + 0:.6g}"
        if self.reference is not None and (names := self.reference.changed_state(self._calls)):
            return live_state_error(names, evidence)
        return UsageError(
            f"compute_reward disagrees with step() on {wrong.sum()} of {len(wrong)} steps: {evidence}. It must give "
            "the whole reward from its three arguments, alike in every training env. A wrapper that changes goals or "
            "rewards must override it too. If the difference does not depend on the goal, set "
            "buffer.keep_extra_reward=true."
        )

    def _learn_endings(
        self, steps: Steps, paid: Query, gaps: np.ndarray, trusted: np.ndarray, penalised: bool
    ) -> bool | None:
        """Learns from the `trusted` steps whether successes end episodes. Returns `Labels.ended_at_goal`."""
        facts, went_on = self.facts, ~steps.terminated
        facts.success_key = facts.success_key or next(filter(None, map(find_success_key, steps.infos)), None)
        succeeded = best = gaps <= 0
        if facts.success_key:
            succeeded = np.array([read_flag(info, facts.success_key) for info in steps.infos])
        # The best reward counts as being at the goal too, since some envs set their flag on the last step only.
        at_goal = (best & facts.reward_follows_goal) | (succeeded & bool(facts.success_key))
        facts.went_on_at_goal |= bool((at_goal & went_on & trusted).any())
        facts.went_on_after_success |= bool((at_goal & succeeded & went_on & trusted).any())
        distances = paid.achieved.distances(paid.desired)
        endings.learn_endings(facts, *(values[trusted] for values in (gaps, distances, succeeded, went_on)))

        ended_at_goal: bool | None = bool(succeeded[-1] and not went_on[-1])
        if not (went_on[-1] or ended_at_goal or facts.success_key):
            if self._uses_compute_terminated:
                ended_at_goal = self._terminated_by_goal(paid.take(np.array([len(gaps) - 1])))
            elif not penalised:
                ended_at_goal = endings.judge_unflagged_ending(facts, float(gaps[-1]), float(distances[-1]))
        if self.in_transition:  # The next stage may have another tolerance.
            endings.forget_successes(facts)
            facts.miss_gap = facts.miss_distance = np.inf
        elif self.ends_on_success and not self._uses_compute_terminated:
            endings.threshold(facts)
        return ended_at_goal

    def _terminated_by_goal(self, step: Query) -> bool:
        """Whether `compute_terminated` holds because of the step's goal. For a crash it holds under a far one too."""
        with suppress(UsageError):  # It need not take a goal that is out of range.
            if self._calls.looped_endings(step.under(step.achieved.toward(step.desired, FAR)))[0]:
                return False
        return bool(self._calls.looped_endings(step)[0])

    def _learn_ranges(self, steps: Steps, rewards: np.ndarray, extra: np.ndarray, ended_at_goal: bool | None) -> None:
        facts, length = self.facts, len(steps.infos)
        facts.steps += length
        facts.episodes += 1
        worst, best = facts.reward_range
        facts.reward_range = [float(rewards.min(initial=worst)), float(rewards.max(initial=best))]
        facts.worst_extra = min(facts.worst_extra, float(extra[~steps.terminated].sum()) / length)
        facts.longest_episode = max(facts.longest_episode, length)
        if steps.terminated[-1] and ended_at_goal is False:
            facts.shortest_failure = min(facts.shortest_failure, length)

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
