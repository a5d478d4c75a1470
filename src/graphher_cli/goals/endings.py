"""Learns from real episodes which steps end at their goal, for envs whose `compute_terminated` does not say."""

from typing import NamedTuple

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.goals.calls import Facts

SLACK = 1e-6  # Gaps or distances this close are equal.
NEAR_ENDINGS = 5  # Without a success flag, it takes this many endings near the goal to rule out crashes.


class Threshold(NamedTuple):
    """Bounds on the tolerance within which an episode ends, as a gap in reward or as a distance between the goals."""

    success: float  # the furthest that a real success was from its goal
    miss: float  # the nearest that a real step came without being one
    by_distance: bool

    @property
    def holds(self) -> bool:
        """Whether it tells every real success from every miss."""
        return self.success < self.miss - SLACK

    @property
    def is_exact(self) -> bool:
        """Whether every success was right at its goal, as under a sparse reward."""
        return self.success <= SLACK

    def judge(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Which gaps or distances are at the goal, and which lie between the bounds, where nobody can tell."""
        at_goal = values <= self.success + SLACK
        return at_goal, None if self.is_exact else ~at_goal & (values < self.miss - SLACK)


def thresholds(facts: Facts) -> list[Threshold]:
    """The thresholds that real steps have not contradicted, the more trustworthy first."""
    gap = Threshold(facts.success_gap, facts.miss_gap, by_distance=False)
    distance = Threshold(facts.success_distance, facts.miss_distance, by_distance=True)
    # A reward that reads info may pay for progress, and then says little about how near the goal is.
    order = (distance, gap) if facts.info_keys and not gap.is_exact else (gap, distance)
    return [threshold for threshold in order if threshold.holds]


def threshold(facts: Facts) -> Threshold:
    """The threshold that decides which relabelled steps are terminal. Raises `UsageError` if none can."""
    if not (usable := thresholds(facts)):
        raise UsageError(
            "Episodes end on success, but neither the reward nor the distance to the goal tells a success from a step "
            "that went on, so hindsight cannot know which relabelled steps are terminal. Give the env "
            "compute_terminated(achieved_goal, desired_goal, info), or set buffer.ends_on_success=false if reaching "
            "the goal is not what ends an episode."
        )
    return usable[0]


def seems_to_end_at_goal(facts: Facts) -> bool:
    """Whether real episodes have ended at their goals, and none has gone on from there."""
    went_on = facts.went_on_after_success or (facts.went_on_at_goal and not thresholds(facts))
    return facts.ended_at_goal and not went_on


def forget_successes(facts: Facts) -> None:
    """Starts to learn anew how far from its goal a success may be."""
    facts.success_gap = facts.success_distance = 0.0
    facts.near_endings = 0


def learn_endings(
    facts: Facts, gaps: np.ndarray, distances: np.ndarray, succeeded: np.ndarray, went_on: np.ndarray
) -> None:
    """Narrows the thresholds by some real steps."""
    missed = went_on & ~succeeded
    facts.ended_at_goal |= bool((succeeded & ~went_on).any())
    facts.success_gap = float(gaps[succeeded].max(initial=facts.success_gap))
    facts.success_distance = float(distances[succeeded].max(initial=facts.success_distance))
    facts.miss_gap = float(gaps[missed].min(initial=facts.miss_gap))
    facts.miss_distance = float(distances[missed].min(initial=facts.miss_distance))
    if facts.near_endings and (facts.success_key or not _unflagged_threshold(facts).holds):
        forget_successes(facts)  # Those endings were crashes, or else the env's flag now says what a success is.
        facts.ended_at_goal = bool(facts.success_key and (succeeded & ~went_on).any())


def judge_unflagged_ending(facts: Facts, gap: float, distance: float) -> bool | None:
    """Whether an ending without a success flag, and short of the best reward, was a success. None means unknown.

    A success is nearer to its goal than every step that went on. A crash may be so by chance, but not time after time.
    """
    bounds = _unflagged_threshold(facts)
    sparse = (facts.ended_at_goal and bounds.is_exact) or abs(gap - facts.miss_gap) <= SLACK
    if sparse or not (distance if bounds.by_distance else gap) < bounds.miss - SLACK < np.inf:
        return False
    facts.near_endings += 1
    facts.success_gap, facts.success_distance = max(facts.success_gap, gap), max(facts.success_distance, distance)
    facts.ended_at_goal |= facts.near_endings >= NEAR_ENDINGS
    return True if facts.near_endings >= NEAR_ENDINGS else None


def _unflagged_threshold(facts: Facts) -> Threshold:
    if facts.info_keys:
        return Threshold(facts.success_distance, facts.miss_distance, by_distance=True)
    return Threshold(facts.success_gap, facts.miss_gap, by_distance=False)
