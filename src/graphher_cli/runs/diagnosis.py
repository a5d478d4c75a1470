"""Why a run did not learn, from what its policy did in the last evaluation, with the next thing to try.

The finding is the first link that fails, of reaching the object, moving it, lifting it, and ending at the goal.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphher_cli.config.tasks import task_entries
from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.logs import Row

LEARNT = 0.5  # the share of episodes from which a policy can do something
GAP = 0.25  # between two shares of episodes
FEW_EPISODES = 10  # fewer training episodes give no success rate
ALL_REWARDED, NONE_REWARDED = 0.98, 0.01  # of relabelled rows
UNMOVED = 0.95  # of training episodes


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
    """The findings for a run with this config and these rows of metrics.csv.

    A share that was never logged is NaN here, so that every comparison with it is false.
    """
    if not rows:
        return []
    if finding := _no_updates(config.get("algo") or {}, rows):
        return [finding]  # whatever else the logs show is the untrained policy's doing
    late = [row for row in rows if row["step"] > rows[-1]["step"] / 2]
    scores = _evaluation(rows, "eval/")
    success = scores.get("success_rate", _training_success(late))
    mark = config.get("pass_mark") or {}
    wanted_return = math.nan if mark.get("mean_return") is None else mark["mean_return"]
    if of_tasks := _of_tasks(config, rows):
        return of_tasks
    if success >= min(LEARNT, mark.get("success_rate") or LEARNT) or scores.get("return", math.nan) >= wanted_return:
        return []
    found = [_exploring(config.get("algo") or {}, scores, late), _behaviour(scores)]
    if not any(found) and not config.get("scene"):
        found = [_without_scene(config.get("buffer") or {}, scores, late, _return_rose(rows))]
    if not any(found) and success < LEARNT:
        found = [_without_cause(success, rows)]
    return [finding for finding in found if finding]


def _of_tasks(config: dict[str, Any], rows: Sequence[Row]) -> list[Finding]:
    """One finding for each way in which some of `env.tasks` fail, with the figures of the first such task."""
    failing: dict[str, dict[str, Finding]] = {}
    for name in task_entries(config.get("env") or {}):
        scores = _evaluation(rows, f"eval/{name}/")
        if scores.get("success_rate", math.nan) < LEARNT:
            own = [{key.replace(f"/{name}/", "/"): row[key] for key in row if f"/{name}/" in key} for row in rows]
            finding = _behaviour(scores) or _without_cause(scores["success_rate"], own)
            failing.setdefault(finding.kind, {})[name] = finding
    merged = []
    for found in failing.values():
        first, *others = found
        likewise = f" (and likewise {', '.join(others)})" if others else ""
        merged.append(found[first]._replace(seen=f"Task {first}{likewise}: {found[first].seen}"))
    return merged


def _no_updates(algo: dict[str, Any], rows: Sequence[Row]) -> Finding | None:
    steps = int(rows[-1]["step"])
    warm_up = algo.get("learning_starts") or 0
    updates = _values(rows, "train/n_updates")  # Not every algorithm logs this.
    if any(updates) or (not updates and warm_up < steps):
        return None
    if warm_up >= steps:
        advice = f"Set algo.learning_starts, now {warm_up:,}, well below total_steps."
    else:
        advice = "Lower algo.train_freq, and set algo.gradient_steps above 0."
    return Finding("no_updates", f"No update was made in {steps:,} steps.", advice)


def _exploring(algo: dict[str, Any], scores: Row, late: Sequence[Row]) -> Finding | None:
    """Whether guided play, or the policy's noise, succeeds where the evaluation does not."""
    evaluated, played = scores.get("success_rate", math.nan), _mean(late, "play/success_rate")
    if played >= evaluated + GAP:
        return Finding(
            "only_play_succeeds",
            f"Guided play succeeds in {played:.0%} of its late episodes, but the policy in {evaluated:.0%}.",
            "The task can be done and the buffer holds examples, so raise total_steps or algo.gradient_steps.",
        )
    trained = _training_success(late)
    if (share := _mean(late, "play/share")) > 0:  # Only the policy's own episodes count.
        trained = (trained - share * played) / (1 - share) if share < 1 else math.nan
    if not (trained >= LEARNT and trained >= 2 * evaluated):
        return None
    noise = next((key for key in ("exploration_noise", "exploration_final_eps") if key in algo), "ent_coef")
    return Finding(
        "evaluation_gap",
        f"{min(trained, 1):.0%} of late training episodes succeed, but {evaluated:.0%} of the last evaluation's, whose "
        "actions are deterministic.",
        f"If the policy relies on its noise, lower algo.{noise}, or raise total_steps.",
    )


def _behaviour(scores: Row) -> Finding | None:
    """The first link that fails in an evaluation. Only the first of them needs no scene."""
    names = ("success_rate", "success_any_step", "at_goal", "reached", "moved", "lifted", "goal_in_air")
    success, ever, at_goal, reached, moved, lifted, in_air = (scores.get(name, math.nan) for name in names)
    if ever >= success + GAP:
        return Finding(
            "leaves_goal",
            f"{ever:.0%} of episodes succeed on some step, but {success:.0%} on their last.",
            "If touching the goal is enough, end the episode there. If it must be held, raise total_steps.",
        )
    if at_goal >= success + GAP:
        return Finding(
            "flag_stays_down",
            f"{at_goal:.0%} of episodes end with the object at its goal, but {success:.0%} succeed.",
            "The env asks for more, such as a smaller distance, a lift or a release. See what sets its success flag, "
            "and that the goals and the tolerance describe that.",
        )
    if reached < LEARNT:
        return Finding(
            "never_reaches",
            f"The effector reaches the object in {reached:.0%} of episodes.",
            "Watch it with graphher video. If the episode ends on the way, raise env.max_episode_steps. If it stops "
            "beside the object, correct scene.effector or scene.object.reach. Otherwise raise total_steps.",
        )
    if reached >= LEARNT and moved < LEARNT:
        return Finding(
            "never_moves",
            f"The effector reaches the object in {reached:.0%} of episodes, but moves it in {moved:.0%}.",
            "Check that the achieved goal is the part that moves. If it needs a grasp, check scene.gripper. Otherwise "
            "raise total_steps, or give demonstrations with demos.source.",
        )
    if in_air >= GAP and lifted < LEARNT * in_air:
        return Finding(
            "never_lifts",
            f"{in_air:.0%} of the goals lie above the object, which is moved in {moved:.0%} of episodes but lifted in "
            f"{lifted:.0%}.",
            "Check scene.gripper.action and scene.gripper.closes. If they are right, raise total_steps, or give "
            "demonstrations with demos.source.",
        )
    if reached >= LEARNT and success < LEARNT:
        return Finding(
            "misses_goal",
            f"The object is moved in {moved:.0%} of episodes, but {at_goal:.0%} end with it at its goal.",
            "Raise total_steps. If graphher video shows an obstacle in its way, give demonstrations with demos.source.",
        )
    return None


def _without_scene(buffer: dict[str, Any], scores: Row, late: Sequence[Row], improves: bool) -> Finding | None:
    """What the goals alone show."""
    moved, rewarded = scores.get("moved", math.nan), _mean(late, "her/rewarded_share")
    still = _mean(late, "her/unmoved_episode_share")
    if still >= UNMOVED or (moved < LEARNT and not still < LEARNT):
        share = f"{still:.0%} of late training" if still >= UNMOVED else f"{1 - moved:.0%} of the evaluation's"
        return Finding(
            "goal_unmoved",
            f"The achieved goal never moved in {share} episodes, and the run has no scene to lead it to an object.",
            "Check that achieved_goal follows the task. If an effector must move an object, graphher check says why "
            "there is no scene, and you can declare one.",
        )
    if rewarded >= ALL_REWARDED and _has_whole_rewards(late) and not improves:
        farther = "buffer.horizon=null" if buffer.get("horizon") else "buffer.goal_selection_strategy=final"
        return Finding(
            "all_rewarded",
            f"Hindsight rewards {rewarded:.0%} of relabelled rows, so they hardly tell actions apart.",
            f"Choose farther goals with {farther}, or tighten the tolerance.",
        )
    if rewarded <= NONE_REWARDED and not improves:
        return Finding(
            "none_rewarded",
            f"Hindsight rewards {rewarded:.1%} of relabelled rows, so it adds almost no signal.",
            "Choose nearer goals with buffer.goal_selection_strategy=future and a small buffer.horizon, such as 5.",
        )
    return None


def _without_cause(success: float, rows: Sequence[Row]) -> Finding:
    """What can still be said of a run that fails for none of the known reasons."""
    successes = int(sum(_values(rows, "result/success")))
    seen = f"{success:.0%} of episodes succeed at the end, and {successes:,} did in all of training."
    if _return_rose(rows):
        return Finding("still_learning", f"{seen} The return has risen.", "Raise total_steps.")
    if successes:
        return Finding("rare_success", seen, "Raise total_steps, or tune algo.learning_rate and algo.gamma.")
    advice = "Raise total_steps, start easier with a curriculum, or give demonstrations with demos.source."
    return Finding("no_success", seen, advice)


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


def _training_success(rows: Sequence[Row]) -> float:
    episodes = sum(_values(rows, "result/episodes"))
    successes = _values(rows, "result/success")
    return sum(successes) / episodes if successes and episodes >= FEW_EPISODES else math.nan


def _evaluation(rows: Sequence[Row], prefix: str) -> Row:
    """The latest value of each column under `prefix`."""
    cells = (cell for row in rows for cell in row.items())
    return {
        name.removeprefix(prefix): value for name, value in cells if name.startswith(prefix) and math.isfinite(value)
    }


def _values(rows: Sequence[Row], column: str) -> list[float]:
    return [row[column] for row in rows if math.isfinite(row.get(column, math.nan))]


def _mean(rows: Sequence[Row], column: str) -> float:
    return statistics.fmean(_values(rows, column) or [math.nan])
