"""Makes a `Dataset` of a table of frames, which is what LeRobot's and OGBench's files hold.

Such a table declares no spaces, so its columns are matched to the env's by name. It may lack goals, rewards and each
episode's last observation. The first two come from the env. Without the third, the last frame's action is left out.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos.dataset import NUMBER, Dataset, Misfit, RawEpisode, checked_leaves, naming, reading
from graphher_cli.demos.layout import Leaves, leaf_spaces, plain_space
from graphher_cli.envs.goal_wrapper import GoalMapping, goal_wrapper
from graphher_cli.envs.outcomes import SUCCESS_KEYS
from graphher_cli.errors import suggest
from graphher_cli.spaces.codec import Arrays, Path
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, GOAL_KEYS, OBSERVATION
from graphher_cli.spaces.values import LEAF_TYPES

Keys = Mapping[str, str | list[str]]  # `demos.keys`
STATE, ENVIRONMENT_STATE = "observation.state", "observation.environment_state"
IMAGES, INFO = "observation.images.", "next.info."  # Each of these begins the names of several columns.
# The columns of a step by our names for them: LeRobot's, and then OGBench's.
STEP_COLUMNS = {
    "action": ("action", "actions"),
    "reward": ("next.reward",),
    "success": ("next.success",),
    "done": ("next.done",),
    "truncated": ("next.truncated",),
}
GOAL_RESETS = 4


class Table(NamedTuple):
    """One episode's columns. Those of the observation have a row more than the others, if the last one is known."""

    number: int
    columns: Arrays
    seed: int | None = None


class Frames(NamedTuple):
    """An opened table. `read` gives these columns of each episode in turn, and decodes no others."""

    source: str
    shapes: dict[str, tuple[int, ...]]  # of one frame's value in each column
    n_episodes: int
    n_steps: int  # at most
    read: Callable[[Collection[str]], Iterator[Table]]
    has_last: bool = False  # whether each episode has its last observation
    videos: Collection[str] = ()


def own_column(path: Path, leaf: spaces.Space) -> str:
    """LeRobot's usual name for a part of the observation."""
    name = ".".join(map(str, path))
    if is_image(leaf):
        return IMAGES + (name.removeprefix("pixels.") or "image")
    return STATE if name in ("", OBSERVATION, "agent_pos") else f"observation.{name}"


def is_image(leaf: spaces.Space) -> bool:
    """Whether a leaf holds RGB pictures."""
    return leaf.dtype == np.uint8 and (leaf.shape or ())[2:] == (3,)


def as_dataset(frames: Frames, env: gymnasium.Env, acted: spaces.Space, keys: Keys) -> Dataset:
    """The frames as episodes of `env`. Raises `Misfit` if its spaces need what no column holds."""
    observed = plain_space(env.observation_space)
    leaves = dict(leaf_spaces(observed))
    if not all(isinstance(leaf, LEAF_TYPES) for leaf in (*leaves.values(), acted)):
        raise Misfit("its format cannot hold this env's graphs or text. Use a Minari dataset.")
    names = {path: "/".join(map(str, path)) or OBSERVATION for path in leaves}
    parts = {
        path: _listed(keys.get(names[path])) or _usual(frames, path, leaf, leaves) for path, leaf in leaves.items()
    }
    step = {
        ours: _listed(keys.get(ours)) or [name for name in usual if name in frames.shapes][:1]
        for ours, usual in STEP_COLUMNS.items()
    }
    mapping = wrapper.mapping if (wrapper := goal_wrapper(env)) else None
    # A goal that `env.goal` takes from the observation is in the columns that the env below it reads.
    may_lack = () if mapping and mapping.desired.is_observed else [(key,) for key in GOAL_KEYS]
    lacking = [path for path in may_lack if path in leaves and not parts[path]]
    parts = {path: columns for path, columns in parts.items() if path not in lacking}
    for path, columns in parts.items():
        _require_columns(frames, names[path], columns, leaves[path])
    for ours, columns in step.items():
        if columns or ours == "action":
            _require_columns(frames, ours, columns, acted if ours == "action" else NUMBER)
    infos = {name.removeprefix(INFO): name for name in frames.shapes if name.startswith(INFO)}
    # Unless the goal is given or fixed, the table's rewards and flags were for another one.
    knows_goal = (DESIRED_GOAL,) not in lacking or bool(mapping and mapping.desired.info is None)
    infos = {key: name for key, name in infos.items() if knows_goal or key not in SUCCESS_KEYS}
    needed = {name for columns in (*parts.values(), *step.values(), infos.values()) for name in columns}
    starts = cache(lambda: _starts(env))
    has_endings = frames.has_last and bool(step["done"] and step["truncated"]) and not lacking

    def episode(table: Table) -> RawEpisode:
        observations = {path: _joined(table, columns, leaves[path]) for path, columns in parts.items()}
        length = min(map(len, observations.values())) - 1
        for path, values in observations.items():
            observations[path] = checked_leaves(parts[path][0], leaves[path], values[: length + 1], length + 1)[()]
        if (ACHIEVED_GOAL,) in lacking:
            observations[ACHIEVED_GOAL,] = _achieved(observations, mapping, starts)
        if (DESIRED_GOAL,) in lacking:
            observations[DESIRED_GOAL,] = _desired(observations[ACHIEVED_GOAL,], starts())

        def of_steps(ours: str, leaf: spaces.Space = NUMBER) -> np.ndarray:
            if not (columns := step[ours]):
                return np.zeros(length)
            return checked_leaves(columns[0], leaf, _joined(table, columns, leaf)[:length], length)[()]

        is_last = np.arange(length) == length - 1
        terminated = is_last & (of_steps("done") > of_steps("truncated")) & has_endings
        found = {key: table.columns[name][:length] for key, name in infos.items()}
        if step["success"] and knows_goal and not found.keys() & set(SUCCESS_KEYS):
            found |= dict.fromkeys(SUCCESS_KEYS, of_steps("success") != 0)
        actions: Leaves = {(): of_steps("action", acted)}
        rewards = of_steps("reward").astype(float)
        return RawEpisode(
            observations, actions, rewards, terminated, is_last & ~terminated, found, table.seed, None, table.number
        )

    def read(numbers: Sequence[int]) -> Iterator[RawEpisode]:
        tables = frames.read(needed)
        for position in range(max(numbers, default=-1) + 1):
            with naming(frames.source), reading(f"episode {position}"):
                table = next(tables)
            if position in numbers and (frames.has_last or len(table.columns[step["action"][0]]) > 1):
                with naming(frames.source, table.number):
                    one = episode(table)
                yield one

    has_rewards = bool(step["reward"]) and (DESIRED_GOAL,) not in lacking
    return Dataset(
        frames.source, observed, acted, frames.n_episodes, frames.n_steps, read, sequential=True,
        jpeg=not needed.isdisjoint(frames.videos), has_rewards=has_rewards, has_endings=has_endings,
    )  # fmt: skip


def require_known(keys: Keys, frames: Frames, envs: Collection[gymnasium.Env]) -> None:
    """Refuses a name in `demos.keys` that none of an env's layers has, or that the dataset lacks."""
    paths = (path for env in envs for path, _ in leaf_spaces(plain_space(env.observation_space)))
    known = {*("/".join(map(str, path)) or OBSERVATION for path in paths), *STEP_COLUMNS}
    for ours, theirs in keys.items():
        if ours not in known:
            raise Misfit(f"demos.keys names '{ours}', which the env has not. {suggest(ours, known)}")
        for name in set(_listed(theirs)) - frames.shapes.keys():
            raise Misfit(f"demos.keys names '{name}', which the dataset has not. {suggest(name, frames.shapes)}")


def _listed(columns: str | list[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else columns or []


def _usual(frames: Frames, path: Path, leaf: spaces.Space, leaves: Collection[Path]) -> list[str]:
    """The columns whose names say that they hold this leaf, end to end."""
    own, name = own_column(path, leaf), ".".join(map(str, path))
    options = [own, f"observation.{name}", name, *["observations"] * (name in ("", OBSERVATION))]
    if is_image(leaf) and len(cameras := [key for key, shape in frames.shapes.items() if shape == leaf.shape]) == 1:
        options += cameras if name in ("", OBSERVATION, "pixels") else []
    if own == STATE and ("environment_state",) not in leaves and ENVIRONMENT_STATE in frames.shapes:
        both = [column for column in (STATE, ENVIRONMENT_STATE) if column in frames.shapes]
        if frames.shapes.get(STATE) != leaf.shape:
            return both
    return [column for column in options if column in frames.shapes][:1]


def _require_columns(frames: Frames, ours: str, columns: list[str], leaf: spaces.Space) -> None:
    shapes, wanted = [frames.shapes[name] for name in columns], leaf.shape or ()
    is_flat = all(len(shape) <= 1 for shape in (*shapes, wanted))
    if shapes != [wanted] and not (is_flat and sum(map(math.prod, shapes)) == math.prod(wanted)):
        found = " and ".join(f"'{name}' has shape {frames.shapes[name]}" for name in columns)
        listed = ", ".join(f"{name} {shape}" for name, shape in islice(frames.shapes.items(), 12))
        raise Misfit(
            f"the env's '{ours}' has shape {wanted}, but {found or 'no column has its name'}. Name its columns, as in "
            f"demos.keys='{{{ours}:[a,b]}}'. The dataset has: {listed}."
        )


def _joined(table: Table, columns: list[str], leaf: spaces.Space) -> np.ndarray:
    first, *others = (table.columns[name] for name in columns)
    length = min(map(len, (first, *others)))
    values = np.column_stack([one[:length] for one in (first, *others)]) if others else first
    return values.reshape(length, *leaf.shape or ())


def _starts(env: gymnasium.Env) -> Arrays:
    observations = [
        {key: np.array(value) for key, value in env.reset(seed=seed)[0].items()} for seed in range(GOAL_RESETS)
    ]
    return {key: np.array([one[key] for one in observations]) for key in observations[0]}


def _achieved(observations: Leaves, mapping: GoalMapping | None, starts: Callable[[], Arrays]) -> np.ndarray:
    """The columns that `env.goal` names, or else the only ones in a row that equal the goal at each of some resets."""
    if mapping and mapping.achieved.is_observed and (mapping.achieved.key,) in observations:
        return observations[mapping.achieved.key,][:, mapping.achieved.columns or slice(None)]
    goals = starts()[ACHIEVED_GOAL]
    copies = [
        observations[key,][:, first : first + goals.shape[1]]
        for key, values in starts().items()
        if (key,) in observations and key != DESIRED_GOAL and values.ndim == goals.ndim == 2
        for first in range(values.shape[1] - goals.shape[1] + 1)
        if (np.abs(values[:, first : first + goals.shape[1]] - goals) <= 1e-6 * np.abs(goals)).all()
    ]
    if len(copies) != 1:
        raise Misfit(
            f"it has no '{ACHIEVED_GOAL}', and {len(copies)} parts of the observation equal the env's. "
            f"Name its column, as in demos.keys='{{{ACHIEVED_GOAL}:a}}'."
        )
    return copies[0]


def _desired(achieved: np.ndarray, starts: Arrays) -> np.ndarray:
    """The env's goal, if that follows from the start. One that it draws anew says nothing about these actions."""
    goals, offsets = starts[DESIRED_GOAL], starts[DESIRED_GOAL].astype(float) - starts[ACHIEVED_GOAL]
    goal = achieved[-1]
    if (goals == goals[0]).all():
        goal = goals[0]
    elif np.allclose(offsets, offsets[0]):
        goal = achieved[0] + offsets[0]
    return np.tile(goal, (len(achieved), *[1] * goal.ndim))
