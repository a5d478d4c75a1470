"""Refuses a run that cannot fit in memory. The estimates are lower bounds, so no run that fits is refused."""

import math
from typing import Any, NamedTuple

from gymnasium import spaces

from graphher_cli.config.capabilities import POLICIES
from graphher_cli.config.constructors import policy_recipe
from graphher_cli.config.settings import Settings
from graphher_cli.errors import UsageError
from graphher_cli.resources import memory_limit
from graphher_cli.spaces.codec import ObservationCodec
from graphher_cli.spaces.features import is_image
from graphher_cli.spaces.graphs import Rows, has_graph

FLOAT_BYTES = 4
COPIES_PER_ENV = 3  # The vector env's row, the last observation and the next one.
COPIES_IN_SPACES = 2  # A Box holds its lower and upper bounds as whole arrays.
COPIES_PER_WEIGHT = 6  # At least two networks read the input, each with weights, gradients and optimiser state.


class Need(NamedTuple):
    """The bytes that one part of a run takes, and the keys that make it smaller."""

    size: float
    what: str
    keys: str


class BufferSize(NamedTuple):
    """The steps that a run's buffer has room for, those that the run will store, and the bytes that these take."""

    capacity: int
    steps: int
    size: int


def least_step_bytes(space: spaces.Dict) -> int:
    """What a stored step takes before any is seen: a graph may be empty, and a picture may repeat."""
    vectors = (leaf for leaf in space.values() if not isinstance(leaf, Rows) and not is_image(leaf))
    return sum(min(_bytes(leaf), _values(leaf) * FLOAT_BYTES) for leaf in vectors)


def buffer_size(settings: Settings, step_bytes: float) -> BufferSize:
    """The buffer at its largest. Where the config leaves a size open, SB3's default is taken."""
    if settings.on_policy:
        capacity = steps = (settings.algo.n_steps or 2048) * settings.n_envs
    else:
        capacity = settings.algo.buffer_size or 1_000_000
        steps = min(capacity, settings.total_steps)
    return BufferSize(capacity, steps, int(steps * step_bytes))


def require_room_for_observations(settings: Settings, env_space: spaces.Space) -> None:
    """Judges the envs' padded observations by one row of each leaf, before any array of their size is made."""
    rows = (settings.env.max_nodes or 1, settings.env.max_edges or 1)
    space = ObservationCodec(env_space).space
    size = sum(_bytes(leaf) * (rows[leaf.column] if isinstance(leaf, Rows) else 1) for leaf in space.values())
    keys = "n_envs, env.max_nodes or env.max_edges" if has_graph(space) else "n_envs"
    _require_room(Need(size * (COPIES_PER_ENV * settings.n_envs + COPIES_IN_SPACES), "The envs' observations", keys))


def require_room_for_training(settings: Settings, space: spaces.Dict, buffer: BufferSize) -> None:
    """Judges the buffer, a batch and the first layers together. `space` is the observation after the env pipeline."""
    policy = policy_recipe(settings.policy, settings.algo)["options"]
    net_arch = policy.get("net_arch") or [policy.get("width", 0)]
    widths = max(net_arch.values(), key=sum) if isinstance(net_arch, dict) else net_arch
    # A graph's real rows are stored as floats already. Flat observations become floats on their way into a batch.
    features = buffer.size / buffer.steps / FLOAT_BYTES if has_graph(space) else sum(map(_values, space.values()))
    batch = min(settings.algo.batch_size or math.inf, buffer.steps) if settings.on_policy else settings.algo.batch_size
    # An input piece may drop most of the features, so the first layer is judged only without one that could.
    flattens = not (has_graph(space) or POLICIES[settings.policy.name].reads_images)
    keeps_features = flattens and set(settings.pipeline.input or ()) <= {"normalise", "clip", "flatten"}
    first_layer = features * sum(widths[:1]) if keeps_features else 0
    _require_room(
        Need(
            buffer.size,
            f"A buffer of {buffer.steps:,} steps",
            "algo.n_steps or n_envs" if settings.on_policy else "algo.buffer_size",
        ),
        Need((batch or 1) * (features + sum(widths)) * FLOAT_BYTES, "A batch", "algo.batch_size"),
        Need(first_layer * FLOAT_BYTES * COPIES_PER_WEIGHT, "The networks' first layers", "policy.net_arch"),
        Need(sum(map(_bytes, space.values())) * COPIES_PER_ENV * settings.n_envs, "The envs' observations", "n_envs"),
    )


def _values(leaf: spaces.Space) -> int:
    return math.prod(leaf.shape or ())


def _bytes(leaf: Any) -> int:
    return int(_values(leaf) * leaf.dtype.itemsize)


def _require_room(*needs: Need) -> None:
    total, limit = sum(need.size for need in needs), memory_limit()
    if total > limit:
        largest = max(needs)
        raise UsageError(
            f"{largest.what} would take {largest.size / 1e9:,.1f} GB. The run needs at least {total / 1e9:,.1f} GB, "
            f"and this job has {limit / 1e9:,.1f} GB for it. Lower {largest.keys}."
        )
