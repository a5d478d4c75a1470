"""Tells whether an env's walls stand elsewhere in each episode, so that no one graph can describe it."""

from collections.abc import Sequence

import numpy as np
import scipy

SURPRISE, LEAST_BUMP = 4.0, 0.3  # A bump falls short by so many usual errors, and by this share of the mean move.
DEPTH, NEAR = 1.0, 0.4  # In spacings: how far behind a bump its wall is sought, and how near counts as there.
ALIGNED = 0.5  # the least cosine between two moves that go the same way
ONE_SIDED = 0.9  # Offsets lie on one side if their sum is this share of their summed lengths.
FITS, BUMPS_EACH = 4, 30
LEAST_EPISODES = 5  # So many must have bumped into one wall,
CONTRADICTED = 0.5  # and others must have passed through this share of their bumps.
MOST_OWN = 0.1  # If episodes pass through more of their own bumps, those are noise or stumbles and not walls.

Episode = tuple[np.ndarray, np.ndarray]  # its (steps + 1, size) achieved goals and its (steps, values) actions


def layout_changes(episodes: Sequence[Episode], spacing: float) -> bool:
    """Whether several episodes have bumped into a wall where others have passed."""
    episodes = [(path.astype(float), actions) for path, actions in episodes if len(actions) > 1]
    if len(episodes) <= LEAST_EPISODES:
        return False
    owners, at, lost = _bumps(episodes, NEAR * spacing / 2)
    ways = lost / (sizes := np.linalg.norm(lost, axis=1, keepdims=True))
    behind = at + ways * np.maximum(DEPTH * spacing, sizes)
    own, passed, offsets = np.zeros(len(at), bool), np.zeros(len(at), bool), []
    for number, (path, _) in enumerate(episodes):
        gaps, nearest = scipy.spatial.cKDTree(path[1:]).query(behind)
        moves, offset = np.diff(path, axis=0)[nearest], path[1:][nearest] - behind
        own |= (gaps < NEAR * spacing) & (owners == number)
        # A door may open one way only, so just the episodes that came the same way count.
        passes = (gaps < NEAR * spacing) & ((moves * ways).sum(1) > ALIGNED * np.linalg.norm(moves, axis=1))
        passed |= passes
        offsets.append(passes[:, None] * (offset - ways * (offset * ways).sum(1, keepdims=True)))
    # Beside a corner, all that pass keep to one side.
    one_side = (
        np.linalg.norm(sum(offsets), axis=1) > ONE_SIDED * np.linalg.norm(offsets, axis=2).sum(0) + 1e-3 * spacing
    )
    contradicted = passed & ~one_side & ~own
    walls = scipy.spatial.cKDTree(behind).query_ball_point(behind[contradicted], spacing)
    return own.sum() <= MOST_OWN * len(own) and any(
        len(set(owners[wall])) >= LEAST_EPISODES and contradicted[wall].mean() >= CONTRADICTED for wall in walls
    )


def _bumps(episodes: Sequence[Episode], longest: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bump's episode, its place, and the part of its move that the wall took away.

    A bump is a move that falls short of what a linear model of the action and the last move foresees. One that
    still slides further than `longest` is left out, since its place is uncertain.
    """
    ends = np.concatenate([path[2:] for path, _ in episodes])
    moves = np.concatenate([np.diff(path[1:], axis=0) for path, _ in episodes])
    causes = np.concatenate([np.hstack([np.diff(path[:-1], axis=0), actions[1:]]) for path, actions in episodes])
    owners = np.repeat(np.arange(len(episodes)), [len(actions) - 1 for _, actions in episodes])
    lengths = np.linalg.norm(moves, axis=1)
    free = is_long = lengths >= max(np.median(lengths), min(lengths.mean(), lengths.max()))
    for _ in range(FITS):  # Bumps must not bend the model, so it is fitted to the long moves that it foresees best.
        foreseen = causes @ np.linalg.lstsq(causes[free], moves[free])[0]
        errors = np.linalg.norm(foreseen - moves, axis=1)
        free = is_long & (errors <= (usual := np.median(errors[is_long])))
    is_bump = errors > max(SURPRISE * usual, LEAST_BUMP * lengths.mean())
    is_bump &= lengths < np.minimum(np.linalg.norm(foreseen, axis=1), longest)
    each = (np.flatnonzero(is_bump & (owners == one)) for one in range(len(episodes)))
    bumps = np.concatenate([rows[:: len(rows) // BUMPS_EACH + 1] for rows in each])
    return owners[bumps], ends[bumps], (foreseen - moves)[bumps]
