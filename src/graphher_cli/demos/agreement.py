"""Tests whether demonstrated steps are ones that the env takes.

The env plays the first actions of a few episodes, from their seeds. If it gives the recorded columns, that settles it.
Otherwise the dataset may still be honest, since it may have no seeds, other starts or noise. It is then refused only on
evidence: a column that is a scaled or misplaced copy of the env's, other steps from the very same start, or first steps
that a linear model of the env predicts far worse than it predicts the env's own held-out steps.
"""

import io
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from graphher_cli.demos.dataset import SAME_ENV, Misfit, RawEpisode
from graphher_cli.demos.dynamics import (
    EXACT,
    FAR,
    FEW,
    MARGIN,
    REPLAY_STEPS,
    REPLAYS,
    TOLERANCE,
    TREMBLING,
    Columns,
    distinct,
    is_picture,
    model_faults,
)
from graphher_cli.demos.episodes import given_action_space
from graphher_cli.demos.layout import key_name, unpack
from graphher_cli.demos.writing import STOP, play
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.seeding import PROBING, episode_seed
from graphher_cli.errors import brief
from graphher_cli.spaces.codec import row_features
from graphher_cli.spaces.graphs import has_action_mask
from graphher_cli.spaces.keys import COUNTS, MASK

MAX_STEPS = 2 * REPLAYS * REPLAY_STEPS  # Each replay is made at most twice.
FEW_BYTES = 64  # A picture with fewer distinct bytes is a drawing or a grid of codes, and no photograph.
JPEG_LOSS = 0.25  # the share of a picture's variance that JPEG may change


def replay(
    env: gymnasium.Env, interface: EnvInterface, episode: RawEpisode, steps: int, other_noise: bool = False
) -> RawEpisode:
    """Plays the episode's first actions from its seed, for as long as the env allows them."""
    space: Any = given_action_space(interface)
    actions = iter(unpack(space, episode.actions, range(min(steps, len(episode.rewards)))))

    def controller(observation: Any) -> Any:
        if other_noise:
            env.np_random.random(3)
        action: Any = next(actions, STOP)
        if action is STOP:
            return STOP
        # From another start, a graph may have another size, and a mask may rule the action out.
        seen = interface.encode([observation])
        if isinstance(space, spaces.Sequence) and COUNTS in seen:
            rows = np.resize(action, (seen[COUNTS][0, 0], *np.shape(action)[1:]))
            return rows if space.stack else tuple(rows)
        if interface.action == "node" and COUNTS in seen:
            node = action - space.start
            if node >= seen[COUNTS][0, 0] or (MASK in seen and not seen[MASK].ravel()[node]):
                return STOP
        elif has_action_mask(interface.codec.space) and (row_features(space, [action]) > seen[MASK]).any():
            return STOP
        return int(action) if isinstance(space, spaces.Discrete) else np.array(action, space.dtype)

    try:
        return play(env, controller, space, episode.seed, episode.options)
    except Exception as error:
        raise Misfit(f"episode {episode.number} could not be played again in the env ({brief(error)}).") from error


class Replays:
    """Two rounds of replays in an env. Each is played when it is first asked for."""

    def __init__(self, env: gymnasium.Env, interface: EnvInterface) -> None:
        self._env, self._interface = env, interface
        self.action_space = given_action_space(interface)
        self.played: list[RawEpisode] = []

    def round(self, number: int, episodes: Sequence[RawEpisode], other_starts: bool = False) -> list[RawEpisode]:
        """Round 0 or 1, which differ in the noise of their steps. An episode without a seed is given one."""
        for index, episode in list(enumerate(episodes))[len(self.played) - number * REPLAYS :]:
            if other_starts or episode.seed is None:
                episode = episode._replace(seed=episode_seed(0, PROBING, 1 + other_starts, index))
            self.played.append(replay(self._env, self._interface, episode, REPLAY_STEPS, other_noise=number > 0))
        return self.played[number * REPLAYS :][:REPLAYS]


def require_agreement(sample: Sequence[RawEpisode], replays: Replays, jpeg: bool) -> None:
    """Raises `Misfit`, which names the columns, if these episodes disagree with the env's own steps."""
    picked = [sample[index * len(sample) // REPLAYS] for index in range(REPLAYS)]
    # An episode that is picked again is played from another start.
    unique = [index for index in range(REPLAYS) if not index or picked[index] is not picked[index - 1]]
    picked = [episode if index in unique else episode._replace(seed=None) for index, episode in enumerate(picked)]
    first = replays.round(0, picked)
    if jpeg:
        _require_unspoilt_pictures(first)
    _require_changing(sample, first)

    table = Columns(first[0].observations, without_pictures=jpeg)
    replayed = [table.values(episode) for episode in first]
    pairs = [_aligned(table.values(picked[index]), replayed[index]) for index in unique]
    ranges, gaps = table.ranges(np.vstack(replayed)), np.array([_gap(*pair) for pair in pairs])
    rounding = EXACT * np.abs(np.vstack(replayed)).max(0)
    if not (differs := _mostly(gaps > TREMBLING * ranges + rounding)).any():
        return
    _refuse(_copied_columns(pairs, differs, ranges, table.names), table)

    same_start = np.array([np.allclose(recorded[0], real[0], EXACT, EXACT * ranges) for recorded, real in pairs])
    second = replays.round(1, picked, other_starts=sample[0].seed is None or not _mostly(same_start))
    noise = np.max([_gap(*_aligned(*pair)) for pair in zip(replayed, map(table.values, second), strict=True)], axis=0)
    slack = TOLERANCE * ranges + rounding
    if (repeats := (noise <= slack).all()) or same_start.sum() >= FEW:
        strays = _mostly(same_start[:, None] & (gaps > slack + MARGIN * noise))
        strays[-1] &= repeats  # Under noise, a sparse reward may differ although the replays never showed that.
        _refuse(dict.fromkeys(np.flatnonzero(strays), "takes other values from the same start and actions"), table)

    played = [(index, one) for index, one in (*enumerate(first), *enumerate(second)) if len(one.rewards)]
    _refuse(model_faults(played, sample, table, replays.action_space), table)


def _refuse(faults: dict[int, str], table: Columns) -> None:
    if faults:
        listed = "; ".join(f"{table.names[column]} {fault}" for column, fault in list(faults.items())[:FEW])
        others = f"; and {len(faults) - FEW} more" if len(faults) > FEW else ""
        raise Misfit(
            f"it disagrees with the env's own steps: {listed}{others}. Look for other units, another order or another "
            f"sign, in the observations and in the actions. {SAME_ENV}"
        )


def _aligned(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return first[: len(second)], second[: len(first)]


def _gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second).max(0)


def _mostly(flags: Any) -> np.ndarray:
    return np.mean(flags, axis=0) >= 0.5


def _copied_columns(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], differs: np.ndarray, ranges: np.ndarray, names: Sequence[str]
) -> dict[int, str]:
    """The differing columns that are an exact multiple of one of the env's."""
    recorded, real = (np.vstack(side)[:, :-1] for side in zip(*pairs, strict=True))
    moves = np.any([np.ptp(side, axis=0) > TOLERANCE * ranges for _, side in pairs], axis=0)
    # A column that is nearly constant is a multiple of any other such.
    telling = np.flatnonzero(distinct(real) & (np.ptp(real, axis=0) >= ranges[:-1] / FAR))
    faults = {}
    for column in np.flatnonzero(differs[:-1]).tolist():
        values, sources = recorded[:, [column]], real[:, telling]
        factors = (values * sources).sum(0) / (sources**2).sum(0)
        exact = np.abs(values - factors * sources).max(0) < EXACT * np.ptp(values)
        matches = dict(zip(telling[exact].tolist(), factors[exact], strict=True))
        if column in matches and 1 / FAR < matches[column] < FAR and not moves[column]:
            continue  # The starts were drawn from another range.
        if matches:
            source = column if column in matches else next(iter(matches))
            times = "" if abs(matches[source] - 1) < EXACT else f"{matches[source]:.4g} times "
            faults[column] = f"is {times}the env's{'' if source == column else ' ' + names[source]}"
    return faults


def _require_changing(sample: Sequence[RawEpisode], replays: Sequence[RawEpisode]) -> None:
    """Refuses an array that stands still in every episode, where the same actions change it in the env."""

    def changes(episodes: Sequence[RawEpisode], path: tuple[Any, ...]) -> list[bool]:
        stepped = (episode.observations[path][1:] for episode in episodes if len(episode.rewards) > 1)
        return [bool((values != values[0]).any()) for values in stepped]

    leaves = sample[0].observations
    still = [path for path in leaves if changes(sample, path) and not any(changes(sample, path))]
    for path in still:
        # A flag or a count may well stand still for a good demonstrator alone.
        suspect = len(still) == len(leaves) or (leaves[path].dtype.kind == "f" and leaves[path][0].size > 1)
        if (suspect or is_picture(leaves, path)) and _mostly(changes(replays, path) or [False]):
            raise Misfit(
                f"{key_name('observations', path)} never changes within an episode, although it does in the env. "
                "Minari's collector stores only the last value of an array that the env reuses, and a wrapper that "
                "reads the simulator cannot be applied afterwards. Record it with graphher_cli.demos.write_dataset."
            )


def _require_unspoilt_pictures(replays: Sequence[RawEpisode]) -> None:
    """Refuses JPEG if it would spoil the env's own frames."""
    leaves = replays[0].observations
    for path, values in leaves.items():
        if values.dtype != np.uint8 or not is_picture(leaves, path) or values.shape[3:] not in ((), (3,)):
            continue
        frames = np.concatenate([episode.observations[path][:4] for episode in replays])
        errors = np.array([_through_jpeg(frame) for frame in frames]) - frames.astype(float)
        # What tells drawings apart is what changes between them. In a photograph, much of that is noise.
        axes = (0,) if len(np.unique(frames)) < FEW_BYTES else (1, 2)
        lost, signal = errors.var(axes).mean(), frames.var(axes).mean()
        if lost > JPEG_LOSS * signal:
            raise Misfit(
                f"{key_name('observations', path)} was stored as JPEG or video, which changes "
                f"{min(lost / signal, 1):.0%} of the variance of this env's frames. Record it with "
                "graphher_cli.demos.write_dataset, or give Minari's collector jpeg_encoding=False."
            )


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(file))
