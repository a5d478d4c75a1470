"""Whole episodes in a table, and drawing transitions from them at a cost that hardly depends on its size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from graphher_cli.buffers.table import Ring, Table, TableRows
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import TASK, TASK_INDEX
from graphher_cli.spaces.tasks import task_names

_NO_INFO = np.array([{}], object)


class Draw(NamedTuple):
    """Drawn steps: the row of each, and the first and last row of its episode."""

    rows: np.ndarray
    first: np.ndarray
    last: np.ndarray

    def where(self, chosen: np.ndarray) -> "Draw":
        """The steps that a mask or an array of positions selects."""
        return Draw(self.rows[chosen], self.first[chosen], self.last[chosen])


class EpisodeStore:
    """Holds an episode of T steps as T + 1 consecutive rows, so that each observation is stored once.

    A row holds an observation and the step that was taken from it. Episodes leave whole and oldest first, so a
    transition never meets a neighbouring episode.
    """

    def __init__(self, space: spaces.Dict, capacity: int) -> None:
        self.table = Table(space, share_frames=True)
        self.capacity = capacity
        self.infos: Ring | None = None  # A dict for each row, from when an episode first brings infos.
        self._task_infos = np.array([{TASK_INDEX: index} for index in range(len(task_names(space)))])
        # Running totals of steps, and of steps times priority. The entries from `_head` to `_tail` - 1 are the totals
        # before each held episode, and entry `_tail` is the total after the newest.
        self._steps = np.zeros(16, np.int64)
        self._weights = np.zeros(16)
        self._head = self._tail = 0
        self._dropped = 0  # The number of episodes before entry 0.
        self._longest = 0  # No held episode is longer than this.

    def __len__(self) -> int:
        return self._steps.item(self._tail) - self._steps.item(self._head)

    @property
    def n_episodes(self) -> int:
        """The number of episodes that it holds."""
        return self._tail - self._head

    @property
    def nbytes(self) -> int:
        """The memory that is allocated, apart from infos."""
        return self.table.nbytes + self._steps.nbytes + self._weights.nbytes

    def append(
        self, columns: Arrays, length: int, priority: float = 0.0, infos: list[dict[str, Any]] | None = None
    ) -> Draw:
        """Adds an episode of `length` steps, drops old ones to make room, and returns its transitions."""
        rows = self.table.rows
        while len(self) + length > self.capacity:
            self._head += 1
            self.table.drop_before(int(self._row(self._steps[self._head], self._head)))
        # Rings double, but not beyond what a full buffer is going to need.
        headroom = min(2.0, 1.005 * self.capacity / (len(self) + length))
        first = rows.end
        if infos is not None and self.infos is None:
            self._start_infos([{}] * len(rows))
        if self.infos is not None:
            self.infos.start = rows.start
            self.infos.append(np.array([*(infos or [{}] * length), {}], object), headroom)
        self.table.append(columns, length + 1, headroom)
        if self._tail + 1 == len(self._steps):
            self._compact()
        self._steps[self._tail + 1] = self._steps[self._tail] + length
        self._weights[self._tail + 1] = self._weights[self._tail] + length * priority
        self._tail += 1
        self._longest = max(self._longest, length)
        return Draw(first + np.arange(length), np.full(length, first), np.full(length, first + length))

    def _start_infos(self, infos: list[dict[str, Any]]) -> None:
        self.infos = Ring(object, self.table.rows.start)
        self.infos.append(np.array(infos, object))

    def _compact(self) -> None:
        """Drops the totals of episodes that have left, and makes room for new ones."""
        held, spare = slice(self._head, self._tail + 1), (0, self.n_episodes // 2 + 16)
        self._steps, self._weights = np.pad(self._steps[held], spare), np.pad(self._weights[held], spare)
        self._dropped += self._head
        self._head, self._tail = 0, self.n_episodes

    def _row(self, steps: Any, entries: Any) -> Any:
        """The row of a step in the episode at `entries`. Each earlier episode has one row more than it has steps."""
        return steps + (entries + self._dropped)

    def _entries(self, totals: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The entry of the episode in which each point on the running `totals` falls."""
        return totals[self._head + 1 : self._tail].searchsorted(points, "right") + self._head

    def draw(self, count: int, rng: np.random.Generator, priority_share: float = 0.0) -> Draw:
        """Draws transitions evenly, but `priority_share` of them in proportion to their episode's priority."""
        oldest, end = self._steps.item(self._head), self._steps.item(self._tail)
        steps = rng.integers(oldest, end, count)
        if end - oldest == self.n_episodes * self._longest:  # Episodes of one length need no search.
            entries = (steps - (oldest - self._head * self._longest)) // self._longest
        else:
            entries = self._entries(self._steps, steps)
        if priority_share and (low := self._weights[self._head]) < (high := self._weights[self._tail]):
            chosen = np.flatnonzero(rng.random(count) < priority_share)
            entries[chosen] = weighted = self._entries(self._weights, rng.uniform(low, high, len(chosen)))
            steps[chosen] = rng.integers(self._steps[weighted], self._steps[weighted + 1])
        return self._located(steps, entries)

    def all_steps(self, at_once: int = 8192) -> Iterator[Draw]:
        """Every step that it holds, oldest first."""
        end = self._steps.item(self._tail)
        for first in range(self._steps.item(self._head), end, at_once):
            steps = np.arange(first, min(first + at_once, end))
            yield self._located(steps, self._entries(self._steps, steps))

    def _located(self, steps: np.ndarray, entries: np.ndarray) -> Draw:
        shift = entries + self._dropped  # As in `_row`.
        return Draw(steps + shift, self._steps[entries] + shift, self._steps[entries + 1] + shift)

    def draw_elsewhere(self, draw: Draw, rng: np.random.Generator) -> np.ndarray:
        """Draws, for each given transition, the row of one from another episode if there is another."""
        if self.n_episodes == 1:
            return self.draw(len(draw.rows), rng).rows
        # The draw is among the steps of the other episodes, so those from the own episode onward move past it.
        lengths = draw.last - draw.first
        steps = self._steps[self._head] + rng.integers(0, len(self) - lengths)
        steps += lengths * (self._row(steps, self._entries(self._steps, steps)) >= draw.first)
        return self._row(steps, self._entries(self._steps, steps))

    def read(self, rows: np.ndarray) -> TableRows:
        """Copies the given rows."""
        return TableRows(self.table, rows)

    def read_infos(self, rows: np.ndarray) -> np.ndarray:
        """What was kept of the info of each row's step, as an array of dicts."""
        if self.infos is None and len(self._task_infos):  # A row's task is a column, so it needs no stored dict.
            return self._task_infos[self.read(rows)[TASK].ravel()]
        return _NO_INFO.repeat(len(rows)) if self.infos is None else self.infos.take(rows)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row is still stored."""
        return rows >= self.table.rows.start

    def get_state(self) -> dict[str, Any]:
        """Everything that it holds, as plain data and views of its arrays."""
        held = slice(self._head, self._tail + 1)
        return {
            "table": self.table.get_state(),
            "infos": None if self.infos is None else [info for part in self.infos.held() for info in part],
            "steps": self._steps[held],
            "weights": self._weights[held],
            "dropped": self._dropped + self._head,
        }

    def set_state(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Restores what `get_state` gave."""
        self.table.set_state(state["table"], consume=consume)
        self.infos = None
        if state["infos"] is not None:
            self._start_infos(state["infos"])
        self._steps, self._weights, self._dropped = state["steps"], state["weights"], state["dropped"]
        self._head, self._tail = 0, len(self._steps) - 1
        self._longest = int(np.diff(self._steps).max(initial=0))
        self._compact()
