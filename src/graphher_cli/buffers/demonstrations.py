"""Demonstrated episodes, which stay for a whole run, and batches that hold a share of them."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.buffers.replay import EpisodeReplayBuffer
from graphher_cli.spaces.features import dict_space
from graphher_cli.spaces.graphs import Batch, split
from graphher_cli.spaces.keys import EPISODE_RETURN, STEP_ACTION


class Demonstrations(NamedTuple):
    """The episodes, stored as the run's buffer stores its own but with the column `EPISODE_RETURN`."""

    store: EpisodeStore
    steps: int  # in the dataset, of which the store lacks those that lead from one object to the next
    returns: np.ndarray  # of each of the dataset's episodes, as float32
    facts: dict[str, Any] | None  # With hindsight, what they and the check's real steps have shown of the env.
    echoes: dict[str, list[int]] | None = None  # By key, the columns that only repeat the last action.

    def get_state(self) -> dict[str, Any]:
        """All of it, as plain data and views of its arrays."""
        return self._asdict() | {"store": self.store.get_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], buffer: EpisodeReplayBuffer) -> "Demonstrations":
        """Restores what `get_state` gave. The rows are moved out of `state`, so that memory never holds them twice."""
        store = lasting_store(buffer, 1)
        store.set_state(state["store"], consume=True)
        return cls(**state)._replace(store=store)

    def mixed_sample(
        self, buffer: EpisodeReplayBuffer, count: int, size: int, n_demo: int, shuffle_echoes: bool = False
    ) -> tuple[Any, Tensor]:
        """`count` batches of `size` transitions end to end, each of which ends in `n_demo` demonstrated ones.

        It also gives the (count, n_demo, 1) returns of those transitions' episodes. Both kinds of transition are drawn
        and relabelled by `buffer`'s own methods and random generator. With `shuffle_echoes`, each demonstrated step
        starts and ends with another one's echoes, so that they say nothing about its action or its advantage.
        """
        demonstrated = buffer.with_store(self.store).sample(count * n_demo)
        returns = demonstrated.observations.pop(EPISODE_RETURN).reshape(count, n_demo, 1)
        del demonstrated.next_observations[EPISODE_RETURN]
        for key, columns in (self.echoes or {}).items() if shuffle_echoes else ():
            values = demonstrated.observations[key]
            values[:, columns] = demonstrated.next_observations[key][:, columns] = values[:, columns].roll(1, 0)
        if n_demo == size:
            return demonstrated, returns
        own = buffer.sample(count * (size - n_demo))

        def interleaved(first: dict[str, Tensor], second: dict[str, Tensor]) -> Batch:
            space = self.store.table.space
            pairs = zip(split(space, first, size - n_demo), split(space, second, n_demo), strict=True)
            parts = [part for pair in pairs for part in pair]
            return Batch({key: torch.cat([part[key] for part in parts]) for key in first})

        start = interleaved(*(s.observations | {STEP_ACTION: s.actions} for s in (own, demonstrated)))
        end = interleaved(own.next_observations, demonstrated.next_observations)
        outcomes = {
            name: torch.hstack([getattr(s, name).reshape(count, -1) for s in (own, demonstrated)]).reshape(-1, 1)
            for name in ("rewards", "dones", "discounts")
            if getattr(own, name) is not None
        }
        actions = start.pop(STEP_ACTION)
        return own._replace(observations=start, actions=actions, next_observations=end, **outcomes), returns


def lasting_store(buffer: EpisodeReplayBuffer, rows: int) -> EpisodeStore:
    """An empty store for demonstrations, which never drops one. It takes `rows` rows before it has to copy itself."""
    leaves = buffer.store.table.space.spaces | {EPISODE_RETURN: spaces.Box(-np.inf, np.inf, ())}
    store = EpisodeStore(dict_space(leaves), sys.maxsize)
    store.table.rows.set_state({"start": 0, "parts": [], "size": rows})
    return store
