"""Pictures come back as they went in, and each frame of an episode is held once."""

from types import SimpleNamespace

import numpy as np
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from graphher_cli.buffers import EpisodeReplayBuffer, table
from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.buffers.table import Table

FRAME = (16, 16, 3)
SPACE = spaces.Dict(stack=spaces.Box(0, 255, (3, *FRAME), np.uint8), goal=spaces.Box(0, 255, FRAME, np.uint8))


def episode(length, random):
    film = random.integers(256, size=(length + 1, *FRAME), dtype=np.uint8)
    return {"stack": film[np.maximum(np.arange(length + 1)[:, None] + [-2, -1, 0], 0)], "goal": film[[-1] * len(film)]}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=12))
def test_held_rows_survive_eviction_and_restoring(lengths):
    random, added = np.random.default_rng(0), []
    store = EpisodeStore(SPACE, 12)
    store.table._frame_stores[0]._per_block = 4
    for length in lengths:
        added.append(episode(length, random))
        store.append(added[-1], length)
        state, store = store.get_state(), EpisodeStore(SPACE, 12)
        store.set_state(state)
    rows = store.table.rows
    read = store.read(np.arange(rows.start, rows.end))
    for key in SPACE:
        assert np.array_equal(read[key], np.concatenate([one[key] for one in added])[rows.start :])
    assert len(store.table._frame_stores[0]) == len(rows)
    assert store.table._frame_stores[0].nbytes < (len(rows) + 8) * np.prod(FRAME)


def test_a_stack_and_a_goal_cost_about_one_frame_a_step(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 4096)
    store, random = EpisodeStore(SPACE, 500), np.random.default_rng(0)
    for _ in range(25):
        store.append(episode(50, random), 50)
    assert 1 < store.nbytes / (len(store) * np.prod(FRAME)) < 1.1


def test_a_pickle_of_the_first_release_with_pixels_in_its_rows_is_migrated():
    buffer, columns = EpisodeReplayBuffer(9, SPACE, spaces.Box(0, 1, ())), episode(4, np.random.default_rng(0))
    buffer.store.table = Table(buffer.store.table.space)
    buffer.add_episode(columns, [{}] * 4)
    buffer.store.table.rings = [SimpleNamespace(start=0, parts=ring.held()) for ring in buffer.store.table.rings]
    opened = object.__new__(EpisodeReplayBuffer)
    opened.__setstate__(vars(buffer) | {"_rng": buffer.rng})
    opened.add_episode(columns, [{}] * 4)
    for key, values in opened.store.table.take(np.arange(10), list(SPACE)).items():
        assert np.array_equal(values, np.concatenate([columns[key]] * 2))
