"""Why a run did not learn, as far as its config and metrics.csv show.

Saturated actions and clamped values are also normal in runs that learn. So a run is first judged by its scores,
and only one that did not learn is searched for causes.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.logs import Row

LEARNT = 0.5  # the success rate from which a run has learnt
FEW_EPISODES = 10  # fewer training episodes give no success rate
UNMOVED = 0.95  # of episodes
ALL_REWARDED, NONE_REWARDED = 0.98, 0.01  # of relabelled rows
AT_BOUND = 0.9  # of action values
AT_CLAMP = 0.5  # of Q-targets


class Finding(NamedTuple):
    """One thing that the logs show, and what to try. As text, it is both in a row."""

    kind: str
    seen: str
    advice: str

    def __str__(self) -> str:
        return f"{self.seen} {self.advice}"


def diagnose(folder: RunFolder) -> list[Finding]:
    """The findings for a finished run. A run that learnt has none."""
    return findings(folder.read_config(), folder.read_metrics(on_damage=lambda note: None))


def findings(config: dict[str, Any], rows: Sequence[Row]) -> list[Finding]:
    """The findings for a run with this config and these rows of metrics.csv."""
    if not rows:
        return []
    algo = config.get("algo") or {}
    if finding := _no_updates(algo, rows):
        return [finding]  # whatever else the logs show is the untrained policy's doing
    late = [row for row in rows if row["step"] > rows[-1]["step"] / 2]
    trained = _training_success(late)
    evaluated = _last(rows, "eval/success_rate")
    mark = config.get("pass_mark") or {}
    success = trained if evaluated is None else evaluated
    if success is not None and success >= min(LEARNT, mark.get("success_rate") or LEARNT):
        return []
    final_return, wanted_return = _last(rows, "eval/return"), mark.get("mean_return")
    if final_return is not None and wanted_return is not None and final_return >= wanted_return:
        return []
    if trained is not None and evaluated is not None and trained >= max(LEARNT, 2 * evaluated):
        return [_only_with_noise(algo, trained, evaluated)]
    if _return_rose(rows):
        return []
    return [*_hindsight(config.get("buffer") or {}, late), *_saturation(algo, late)]


def _no_updates(algo: dict[str, Any], rows: Sequence[Row]) -> Finding | None:
    steps = int(rows[-1]["step"])
    warm_up = algo.get("learning_starts") or 0
    updates = _last(rows, "train/n_updates")  # Not every algorithm logs this.
    if updates or (updates is None and warm_up < steps):
        return None
    if warm_up >= steps:
        advice = f"Set algo.learning_starts, now {warm_up:,}, well below total_steps."
    else:
        advice = "Lower algo.train_freq, and set algo.gradient_steps above 0."
    return Finding("no_updates", f"No update was made in {steps:,} steps.", advice)


def _only_with_noise(algo: dict[str, Any], trained: float, evaluated: float) -> Finding:
    noise = next((key for key in ("exploration_noise", "exploration_final_eps") if key in algo), "ent_coef")
    return Finding(
        "evaluation_gap",
        f"{trained:.0%} of late training episodes succeed, but {evaluated:.0%} of the last evaluation's, whose "
        "actions are deterministic.",
        f"If the policy relies on its noise, lower algo.{noise}, or raise total_steps.",
    )


def _hindsight(buffer: dict[str, Any], rows: Sequence[Row]) -> Iterator[Finding]:
    unmoved = _mean(rows, "her/unmoved_episode_share")
    rewarded = _mean(rows, "her/rewarded_share")
    if unmoved >= UNMOVED:  # this alone makes hindsight reward every row
        if unmoved < 1 and not buffer.get("priority_share"):
            advice = "Replay the others more often with buffer.priority_share=0.5."
        elif buffer.get("relay"):
            advice = "Check that buffer.relay names the effector's columns, or raise total_steps."
        else:
            advice = "Check that achieved_goal follows the task. If an object must be reached first, set buffer.relay."
        yield Finding("goal_unmoved", f"The achieved goal never moved in {unmoved:.0%} of late episodes.", advice)
    elif rewarded >= ALL_REWARDED and _has_whole_rewards(rows):
        farther = "buffer.horizon=null" if buffer.get("horizon") else "buffer.goal_selection_strategy=final"
        yield Finding(
            "all_rewarded",
            f"Hindsight rewards {rewarded:.0%} of relabelled rows, so they hardly tell actions apart.",
            f"Choose farther goals with {farther}, or tighten the tolerance in compute_reward.",
        )
    elif rewarded <= NONE_REWARDED:
        yield Finding(
            "none_rewarded",
            f"Hindsight rewards {rewarded:.1%} of relabelled rows, so it adds almost no signal.",
            "Choose nearer goals with buffer.goal_selection_strategy=future and a small buffer.horizon, such as 5.",
        )


def _saturation(algo: dict[str, Any], rows: Sequence[Row]) -> Iterator[Finding]:
    if (at_bound := _mean(rows, "train/actions_at_bound_share")) >= AT_BOUND:
        penalty = "Raise algo.action_penalty, or lower" if "action_penalty" in algo else "Lower"
        seen = f"{at_bound:.0%} of the policy's action values sit at a bound of the action space."
        yield Finding("actions_at_bound", seen, f"{penalty} algo.learning_rate.")
    if (at_clamp := _mean(rows, "train/targets_at_clamp_share")) >= AT_CLAMP:
        yield Finding(
            "values_at_clamp",
            f"{at_clamp:.0%} of the Q-targets sit at their clamp.",
            "Raise total_steps, or lower algo.learning_rate. If returns can lie beyond the clamp, "
            "set algo.bound_targets=false.",
        )


def _return_rose(rows: Sequence[Row]) -> bool:
    """Whether the last third of the training returns lies over three standard errors above the first third."""
    returns = _values(rows, "result/return")
    count = len(returns) // 3
    if count < 2:
        return False
    first, last = returns[:count], returns[-count:]
    error = math.sqrt((statistics.variance(first) + statistics.variance(last)) / count)
    return statistics.fmean(last) - statistics.fmean(first) > 3 * error


def _has_whole_rewards(rows: Sequence[Row]) -> bool:
    """Whether the rewards look sparse. Under a dense reward it is normal that every row beats the worst reward."""
    totals = [row["result/return"] * row.get("result/episodes", 1) for row in rows if "result/return" in row]
    return all(math.isfinite(total) and abs(total - round(total)) < 1e-6 for total in totals)


def _training_success(rows: Sequence[Row]) -> float | None:
    episodes = sum(_values(rows, "result/episodes"))
    successes = _values(rows, "result/success")
    return sum(successes) / episodes if successes and episodes >= FEW_EPISODES else None


def _values(rows: Sequence[Row], column: str) -> list[float]:
    return [row[column] for row in rows if math.isfinite(row.get(column, math.nan))]


def _last(rows: Sequence[Row], column: str) -> float | None:
    return next(reversed(_values(rows, column)), None)


def _mean(rows: Sequence[Row], column: str) -> float:
    """NaN if the column was never logged, so that every comparison with it is false."""
    return statistics.fmean(_values(rows, column) or [math.nan])
