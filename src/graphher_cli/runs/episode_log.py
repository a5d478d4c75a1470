"""Counts a run's episodes, and writes them to `episodes.csv` and `metrics.csv` so that the two agree."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from graphher_cli.envs.outcomes import SEEN_KEY, SuccessRule, judged_together
from graphher_cli.runs.logs import (
    COUNTED,
    EPISODE_COLUMNS,
    EPISODES,
    METRIC_COLUMNS,
    METRICS,
    OUTCOMES,
    TASK,
    CsvFile,
    Row,
)

_SUMMED = (*COUNTED, "return", "length")  # over the episodes of a logging interval
_JUDGED = ("success", "failed", "success_any_step")  # unknown without a success signal


class EpisodeLog:
    """Both logs of a run that is training. `totals` holds the outcome counts of the whole run.

    With `env.tasks`, the counts also hold those of each task, under `tasks`.

    A row is never changed once it is written, so every copy of it, in whichever logger, stays true.

    :param state: a checkpoint's `get_state()`. The rows that were written after it are dropped.
    :param info_keys: further numbers that episodes may have. Each interval logs their means.
    :param warn: is told of a log that is missing, or that another program has changed.
    """

    def __init__(
        self,
        folder: Path,
        rule: SuccessRule,
        state: Row | None = None,
        info_keys: Sequence[str] = (),
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._rule, self._info_keys = rule, info_keys
        self.success_key = rule.key
        self.totals, self._interval = self._zero(OUTCOMES), self._zero(_SUMMED)
        self._info_sums: dict[str, tuple[float, int]] = {}  # each key's sum and count
        counts, checksums = (0, 0), (None, None)
        if state is not None:
            self.success_key, self._info_sums = state["success_key"] or rule.key, state["info_sums"]
            self.totals, self._interval = state["totals"], state["interval"]
            counts, checksums = (state["episodes"], state["metrics"]), state["checksums"]
        self.episodes = CsvFile(folder / EPISODES, EPISODE_COLUMNS, counts[0], checksums[0], warn)
        self.metrics = CsvFile(folder / METRICS, METRIC_COLUMNS, counts[1], checksums[1], warn)

    def judge(self, outcomes: list[Row]) -> list[Row]:
        """The outcomes as the run counts them: once any episode has shown a flag, one without it has failed."""
        self.success_key = self.success_key or next((one[SEEN_KEY] for one in outcomes if SEEN_KEY in one), None)
        outcomes = judged_together(outcomes, has_flag=self.success_key is not None)
        return [{name: value for name, value in one.items() if name != SEEN_KEY} for one in outcomes]

    def add_episodes(self, episodes: list[Row]) -> None:
        """Logs and counts training episodes that have ended."""
        episodes = self.judge(episodes)
        self.episodes.append(episodes)
        for episode in episodes:
            _add(self.totals, episode, OUTCOMES)
            _add(self._interval, episode, _SUMMED)
            if isinstance(episode.get(TASK), str):
                for sums, names in ((self.totals, OUTCOMES), (self._interval, _SUMMED)):
                    _add(sums.setdefault("tasks", {}).setdefault(episode[TASK], self._zero(names)), episode, names)
            for key in self._info_keys:
                if episode.get(key) is not None:
                    total, count = self._info_sums.get(key, (0.0, 0))
                    self._info_sums[key] = total + episode[key], count + 1

    def close_interval(self, step: int, values: Row) -> Row:
        """Writes and returns the metrics row of the interval that ends at `step`, with `values` added to it."""
        sums, self._interval = self._interval, self._zero(_SUMMED)
        tasks = sums.pop("tasks", {})
        for one in (sums, *tasks.values()):
            for name in ("return", "length"):
                one[name] = one[name] / one["episodes"] if one["episodes"] else None
        sums |= {f"{task}/{name}": value for task, one in tasks.items() for name, value in one.items()}
        sums |= {key: total / count for key, (total, count) in self._info_sums.items()}
        self._info_sums = {}
        row = {"step": step, **{f"result/{name}": value for name, value in sums.items()}, **values}
        row = {key: value for key, value in row.items() if value is not None}
        self.metrics.append([row])
        return row

    def get_state(self) -> Row:
        """The state for a checkpoint. Both files are flushed to disk first, because the checkpoint relies on them."""
        self.episodes.sync()
        self.metrics.sync()
        return {
            "episodes": self.episodes.count,
            "metrics": self.metrics.count,
            "checksums": [self.episodes.checksum, self.metrics.checksum],
            "totals": copy.deepcopy(self.totals),
            "interval": copy.deepcopy(self._interval),
            "info_sums": dict(self._info_sums),
            "success_key": self.success_key,
        }

    def _zero(self, names: tuple[str, ...]) -> Row:
        known = self._rule.has_signal or self.success_key
        return {name: 0 if known or name not in _JUDGED else None for name in ("episodes", *names)}


def _add(sums: Row, episode: Row, names: tuple[str, ...]) -> None:
    sums["episodes"] += 1
    for name in names:
        if episode[name] is not None:
            sums[name] = (sums[name] or 0) + episode[name]
