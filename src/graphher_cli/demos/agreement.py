"""Tests whether demonstrated steps are ones that the env takes.

The env plays the first actions of a few episodes, from their seeds. If it gives the recorded columns, that settles it.
Otherwise the dataset may still be honest, since it may have no seeds, other starts or noise. It is then refused only on
evidence: a column that is a scaled or misplaced copy of the env's, other steps from the very same start, or first steps
that a linear model of the env predicts far worse than it predicts the env's own held-out steps.
"""

import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from graphher_cli.demos.dataset import SAME_ENV, Misfit, RawEpisode
from graphher_cli.demos.episodes import given_action_space
from graphher_cli.demos.layout import LENGTH, ROWS, Leaves, key_name, unpack
from graphher_cli.demos.writing import STOP, play
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.seeding import PROBING, episode_seed
from graphher_cli.errors import UsageError, brief
from graphher_cli.spaces.codec import row_features
from graphher_cli.spaces.graphs import has_action_mask
from graphher_cli.spaces.keys import COUNTS, MASK

REPLAYS, REPLAY_STEPS = 8, 12
MAX_STEPS = 2 * REPLAYS * REPLAY_STEPS  # Each replay is made at most twice.

EXACT = 1e-4  # Values this close, relative to their size, are equal.
TREMBLING = 1e-3  # A column is ignored if its range is this share of the widest in its array.
TOLERANCE = 0.1  # This share of a column's range or step is put down to the simulator's version.
MARGIN = 3  # A dataset must be this many times further from the env than the env is from itself.
FAR = 5  # Honest starts may come from a range that is this many times narrower or wider.
FEW = 4  # Fewer episodes, or fewer distinct values in a column, prove nothing.
RIDGE = 0.1
PICTURE_SIZE = 32 * 32  # Arrays of this size are compared by channel.
FEW_BYTES = 64  # A picture with fewer distinct bytes is a drawing or a grid of codes, and no photograph.
JPEG_LOSS = 0.25  # the share of a picture's variance that JPEG may change


class Replayer:
    """Plays demonstrated actions in an env. It keeps what the env gave, so that no replay is made twice."""

    def __init__(self, env: gymnasium.Env, interface: EnvInterface) -> None:
        self._env, self._interface = env, interface
        self.action_space = given_action_space(interface)
        self._rounds: dict[bool, list[RawEpisode]] = {}

    @property
    def episodes(self) -> list[RawEpisode]:
        """The replays so far that have a step."""
        return [episode for played in self._rounds.values() for episode in played if len(episode.rewards)]

    def round(self, episodes: Sequence[RawEpisode], seeded: bool, again: bool = False) -> list[RawEpisode]:
        """Replays each episode, from its own seed if `seeded`. The round that is played `again` has other noise."""
        if again not in self._rounds:
            fresh = [episode_seed(0, PROBING, 1 + (again and not seeded), index) for index in range(len(episodes))]
            seeds = [
                one.seed if seeded and one.seed is not None else seed for one, seed in zip(episodes, fresh, strict=True)
            ]
            self._rounds[again] = [self.play(*pair, REPLAY_STEPS, again) for pair in zip(episodes, seeds, strict=True)]
        return self._rounds[again]

    def play(self, episode: RawEpisode, seed: int, steps: int, other_noise: bool = False) -> RawEpisode:
        """Plays the episode's first actions, for as long as the env allows them."""
        actions = iter(unpack(self.action_space, episode.actions, range(min(steps, len(episode.rewards)))))

        def controller(observation: Any) -> Any:
            if other_noise:
                self._env.np_random.random(3)
            action = next(actions, STOP)
            return STOP if action is STOP else self._allowed(action, observation)

        try:
            return play(self._env, controller, self.action_space, seed, episode.options)
        except UsageError:
            raise
        except Exception as error:
            raise Misfit(f"the env failed on the actions of episode {episode.number} ({brief(error)}).") from error

    def _allowed(self, action: Any, observation: Any) -> Any:
        """From another start, a graph may have another size, and a mask may rule the action out."""
        space: Any = self.action_space
        seen = self._interface.encode([observation])
        if isinstance(space, spaces.Sequence) and COUNTS in seen and len(action):
            rows = np.resize(action, (seen[COUNTS][0, 0], *np.shape(action)[1:]))
            return rows if space.stack else tuple(rows)
        if self._interface.action == "node" and COUNTS in seen:
            node = action - space.start
            if node >= seen[COUNTS][0, 0] or (MASK in seen and not seen[MASK].ravel()[node]):
                return STOP
        elif has_action_mask(self._interface.codec.space) and (row_features(space, [action]) > seen[MASK]).any():
            return STOP
        return int(action) if isinstance(space, spaces.Discrete) else np.array(action, space.dtype)


def require_agreement(sample: Sequence[RawEpisode], replayer: Replayer, jpeg: bool) -> None:
    """Raises `Misfit`, which names the columns, if these episodes disagree with the env's own steps."""
    picked = [sample[index * len(sample) // REPLAYS] for index in range(REPLAYS)]
    # An episode that is picked again is played from another start.
    unique = [index for index in range(REPLAYS) if not index or picked[index] is not picked[index - 1]]
    picked = [episode if index in unique else episode._replace(seed=None) for index, episode in enumerate(picked)]
    first = replayer.round(picked, seeded=True)
    if jpeg:
        _require_unspoilt_pictures(first)
    _require_changing(sample, first)

    table = _Columns(first[0].observations, without_pictures=jpeg)
    replayed = [table.values(episode) for episode in first]
    pairs = [_aligned(table.values(picked[index]), replayed[index]) for index in unique]
    ranges, gaps = table.ranges(np.vstack(replayed)), np.array([_gap(*pair) for pair in pairs])
    rounding = EXACT * np.abs(np.vstack(replayed)).max(0)
    if not (differs := _mostly(gaps > TREMBLING * ranges + rounding)).any():
        return
    _refuse(_copied_columns(pairs, differs, ranges, table.names), table)

    same_start = np.array([np.allclose(recorded[0], real[0], EXACT, EXACT * ranges) for recorded, real in pairs])
    second = replayer.round(picked, seeded=sample[0].seed is not None and bool(_mostly(same_start)), again=True)
    noise = np.max([_gap(*_aligned(*pair)) for pair in zip(replayed, map(table.values, second), strict=True)], axis=0)
    slack = TOLERANCE * ranges + rounding
    if (repeats := (noise <= slack).all()) or same_start.sum() >= FEW:
        strays = _mostly(same_start[:, None] & (gaps > slack + MARGIN * noise))
        strays[-1] &= repeats  # Under noise, a sparse reward may differ although the replays never showed that.
        _refuse(dict.fromkeys(np.flatnonzero(strays), "takes other values from the same start and actions"), table)

    played = [(index, one) for index, one in (*enumerate(first), *enumerate(second)) if len(one.rewards)]
    if len(dict(played)) >= FEW:
        real, recorded = (_steps(some, table, replayer.action_space) for some in (played, enumerate(sample)))
        _refuse(_unpredicted_columns(real, recorded, table) | _odd_starts(real, recorded, table), table)


def _refuse(faults: dict[int, str], table: "_Columns") -> None:
    if faults:
        listed = "; ".join(f"{table.names[column]} {fault}" for column, fault in list(faults.items())[:FEW])
        others = f"; and {len(faults) - FEW} more" if len(faults) > FEW else ""
        raise Misfit(
            f"it disagrees with the env's own steps: {listed}{others}. Look for other units, another order or another "
            f"sign, in the observations and in the actions. {SAME_ENV}"
        )


class _Columns:
    """Turns an episode into a matrix with a row for each observation. The last column is the step's reward."""

    def __init__(self, example: Leaves, without_pictures: bool) -> None:
        self._paths = [
            path
            for path in example
            if path[-1:] not in ((LENGTH,), (MASK,))
            and "edge_links" not in path
            and not (without_pictures and _is_picture(example, path))
        ]
        widths = [_flattened(example, path).shape[1] for path in self._paths]
        self.names = [
            key_name("observations", path) + f"[{index}]" * (width > 1)
            for path, width in zip(self._paths, widths, strict=True)
            for index in range(width)
        ] + ["'rewards'"]
        self._arrays = np.repeat(np.arange(len(widths) + 1), [*widths, 1])  # the array that each column is from
        self.in_vector = np.repeat([*(not _is_picture(example, path) for path in self._paths), False], [*widths, 1])

    def values(self, episode: RawEpisode) -> np.ndarray:
        """(T + 1, columns)"""
        parts = [_flattened(episode.observations, path) for path in self._paths]
        return np.nan_to_num(np.column_stack([*parts, np.append(0, episode.rewards)]), posinf=0, neginf=0)

    def ranges(self, values: np.ndarray) -> np.ndarray:
        """Each column's range. One that only trembles gets a range that hides this."""
        return np.maximum(np.ptp(values, axis=0), self.trembling(values) / TOLERANCE)

    def trembling(self, values: np.ndarray) -> np.ndarray:
        """For each column, the largest change that is too small to mean anything."""
        ranges = np.ptp(values, axis=0)
        return TREMBLING * np.array([ranges[self._arrays == array].max() for array in self._arrays])


def _is_picture(leaves: Leaves, path: tuple[Any, ...]) -> bool:
    return ROWS not in path and leaves[path].ndim > 2 and leaves[path][0].size >= PICTURE_SIZE


def _flattened(leaves: Leaves, path: tuple[Any, ...]) -> np.ndarray:
    """(steps, columns). Rows and pixels are averaged with fixed uneven weights, so that their order counts too."""
    values = leaves[path].astype(float)
    if _is_picture(leaves, path):
        channels = values.shape[-1] if values.shape[-1] <= 4 else 1
        values = values.reshape(len(values), -1, channels)
        lengths = np.full(len(values), values.shape[1])
    elif ROWS in path and (length := (*path[: path.index(ROWS)], LENGTH)) in leaves:
        values, lengths = values.reshape(*values.shape[:2], np.prod(values.shape[2:], dtype=int)), leaves[length]
    else:
        return values.reshape(len(values), np.prod(values.shape[1:], dtype=int))
    weights = np.random.default_rng(0).uniform(0.5, 2, values.shape[1]) * (
        np.arange(values.shape[1]) < lengths[:, None]
    )
    return np.einsum("sr,src->sc", weights / weights.sum(1, keepdims=True).clip(0.5), values)


def _aligned(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return first[: len(second)], second[: len(first)]


def _gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second).max(0)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Whether each column has too many distinct values to match another by chance."""
    return np.count_nonzero(np.diff(np.sort(values, axis=0), axis=0), axis=0) >= FEW


def _mostly(flags: Sequence[Any]) -> np.ndarray:
    return np.mean(flags, axis=0) >= 0.5


def _copied_columns(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], differs: np.ndarray, ranges: np.ndarray, names: Sequence[str]
) -> dict[int, str]:
    """The differing columns that are an exact multiple of one of the env's."""
    recorded, real = (np.vstack(side)[:, :-1] for side in zip(*pairs, strict=True))
    moves = np.any([np.ptp(side, axis=0) > TOLERANCE * ranges for _, side in pairs], axis=0)
    # A column that is nearly constant is a multiple of any other such.
    telling = np.flatnonzero(_distinct(real) & (np.ptp(real, axis=0) >= ranges[:-1] / FAR))
    faults = {}
    for column in np.flatnonzero(differs[:-1]):
        values, sources = recorded[:, [column]], real[:, telling]
        factors = (values * sources).sum(0) / (sources**2).sum(0)
        exact = np.abs(values - factors * sources).max(0) < EXACT * np.ptp(values)
        matches = dict(zip(telling[exact], factors[exact], strict=True))
        if column in matches and 1 / FAR < matches[column] < FAR and not moves[column]:
            continue  # The starts were drawn from another range.
        if matches:
            source = column if column in matches else next(iter(matches))
            times = "" if abs(matches[source] - 1) < EXACT else f"{matches[source]:.4g} times "
            faults[column] = f"is {times}the env's{'' if source == column else ' ' + names[source]}"
    return faults


class _Steps(NamedTuple):
    """Steps of several episodes, a row for each."""

    before: np.ndarray
    actions: np.ndarray
    after: np.ndarray
    episode: np.ndarray  # Replays of the same actions count as one episode.
    rank: np.ndarray  # 1 for an episode's first step that is no pause, 2 for the second, and 0 for a pause

    def where(self, rows: np.ndarray) -> "_Steps":
        return _Steps(*(values[rows] for values in self))


def _steps(episodes: Iterable[tuple[int, RawEpisode]], table: _Columns, action_space: spaces.Space) -> _Steps:
    parts = []
    for index, episode in episodes:
        values = table.values(episode)
        per_node = isinstance(action_space, spaces.Sequence)
        actions = _flattened(episode.actions, (ROWS,)) if per_node else row_features(action_space, episode.actions[()])
        moving = np.abs(actions).max(1) >= TOLERANCE * np.abs(actions).max()  # People pause before they begin.
        steps = _Steps(values[:-1], actions, values[1:], np.full(len(actions), index), moving * moving.cumsum())
        parts.append(steps.where(np.arange(len(actions))[moving.argmax() :][:REPLAY_STEPS]))
    return _Steps(*map(np.concatenate, zip(*parts, strict=True)))


def _unpredicted_columns(real: _Steps, recorded: _Steps, table: _Columns) -> dict[int, str]:
    """The columns in which both of the dataset's first two steps contradict a linear model of the env.

    A demonstrator soon gets to states in which the model does not hold, and moves what rests in most of the env's
    steps. So later steps and resting columns are not judged.
    """
    stride = np.median(np.abs(real.after - real.before), axis=0)
    wrong = moving = table.in_vector & (stride > table.trembling(real.before))
    if any(np.count_nonzero(steps.rank == 2) < FEW for steps in (real, recorded)):
        return {}
    held_out, own = _held_out_errors(real, moving), _held_out_errors(recorded, moving)
    for rank in (1, 2):
        tested, alike = recorded.where(recorded.rank == rank), held_out[real.rank == rank]
        usual = np.maximum(np.quantile(held_out, 0.9, axis=0), np.quantile(alike, 0.9, axis=0))
        predicted = _predicted(real, tested, moving)
        errors = (tested.after - predicted) * np.where(predicted < tested.before, -1, 1)
        # Noise cancels out over episodes, so steps that are always too long or too short show even within it.
        biased = np.abs(np.median(errors, axis=0)) > max(1, MARGIN / len(errors) ** 0.5) * usual + TOLERANCE * stride
        size = np.median(np.abs(errors), axis=0)
        # A model of the dataset's own steps must do better, or these steps are merely hard to predict.
        wrong = wrong & (biased | (size > MARGIN * usual + TOLERANCE * stride)) & (size > 2 * np.median(own, 0))
    return dict.fromkeys(np.flatnonzero(wrong), "does not follow from the step before")


def _held_out_errors(steps: _Steps, moving: np.ndarray) -> np.ndarray:
    errors = np.empty_like(steps.after)
    for fold in np.unique(steps.episode % REPLAYS):
        held = steps.episode % REPLAYS == fold
        errors[held] = np.abs(_predicted(steps.where(~held), steps.where(held), moving) - steps.after[held])
    return errors


def _predicted(fitted: _Steps, tested: _Steps, moving: np.ndarray) -> np.ndarray:
    """Where the tested steps end, by a ridge regression of the fitted ones' changes on their states and actions."""
    # What a resting column does beyond the values that it was seen with is unknown.
    before = np.where(moving, tested.before, tested.before.clip(fitted.before.min(0), fitted.before.max(0)))
    known, asked = np.hstack([fitted.before, fitted.actions]), np.hstack([before, tested.actions])
    centre, scale = known.mean(0), np.where(known.std(0) > EXACT * np.abs(known).max(0), known.std(0), np.inf)
    known, asked = (known - centre) / scale, (asked - centre) / scale
    changes = fitted.after - fitted.before
    weights = np.linalg.solve(known @ known.T + RIDGE * np.eye(len(known)), changes - changes.mean(0))
    return tested.before + changes.mean(0) + asked @ known.T @ weights


def _odd_starts(real: _Steps, recorded: _Steps, table: _Columns) -> dict[int, str]:
    """The columns that start far from the env's, or apart from one that they always equal in the env."""
    starts, real_starts = recorded.before[recorded.rank == 1], real.before[real.rank == 1]
    spread, faults = real.before.std(0), {}
    drawn = _distinct(real_starts) & (np.ptp(real_starts, axis=0) > table.trembling(real.before)) & table.in_vector
    for column in np.flatnonzero(drawn):
        start, usual = np.median(np.abs(starts[:, column])), np.abs(real.before[:, column]).max()
        copies = drawn & (np.abs(real.before - real.before[:, [column]]).max(0) <= EXACT * spread)
        apart = np.median(np.abs(starts - starts[:, [column]]), axis=0) > TOLERANCE * spread
        if start > MARGIN * FAR * usual:
            faults[column] = f"starts at a size of {start:.3g}, where the env's stays within {usual:.3g}"
        elif (others := np.flatnonzero(copies & apart)).size:
            faults[column] = f"differs from {table.names[others[0]]}, which it equals in the env"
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
        if (suspect or _is_picture(leaves, path)) and _mostly(changes(replays, path) or [False]):
            raise Misfit(
                f"{key_name('observations', path)} never changes within an episode, although it does in the env. "
                "Minari's collector stores only the last value of an array that the env reuses, and a wrapper that "
                "reads the simulator cannot be applied afterwards. Record it with graphher_cli.demos.write_dataset."
            )


def _require_unspoilt_pictures(replays: Sequence[RawEpisode]) -> None:
    """Refuses JPEG if it would spoil the env's own frames."""
    leaves = replays[0].observations
    for path, values in leaves.items():
        if values.dtype != np.uint8 or not _is_picture(leaves, path) or values.shape[3:] not in ((), (3,)):
            continue
        frames = np.concatenate([episode.observations[path][:4] for episode in replays])
        errors = np.array([_through_jpeg(frame) for frame in frames]) - frames.astype(float)
        # What tells drawings apart is what changes between them. In a photograph, much of that is noise.
        axes = (0,) if len(np.unique(frames)) < FEW_BYTES else (1, 2)
        lost, signal = errors.var(axes).mean(), frames.var(axes).mean()
        if lost > JPEG_LOSS * signal:
            raise Misfit(
                f"{key_name('observations', path)} was stored as JPEG, which changes {min(lost / signal, 1):.0%} of "
                "the variance of this env's frames. Record it with graphher_cli.demos.write_dataset, or give Minari's "
                "collector jpeg_encoding=False."
            )


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(file))
