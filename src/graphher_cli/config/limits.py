"""Upper limits on a config, which are checked before anything is built.

They lie far above real use, and turn a slip such as one zero too many into an error instead of a hang. Whether a
config fits this machine's memory depends on the env, and is checked later, when the run is built.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from graphher_cli.errors import UsageError

MAX_JOBS = 10_000  # In one sweep.
MAX_FILE_BYTES = 10_000_000
MAX_VALUES = 50_000  # Keys and values, counting each alias and interpolation as a copy.
MAX_DEPTH = 32
MAX_WORKERS = 1_024
MAX_RETURN_STEPS = 10_000  # `algo.n_steps` of an off-policy algorithm, which reads that many rows for each sample.
MAX_WEIGHTS = 250_000_000  # In the hidden layers of all critics together.

# The largest value of each key that sets a size. A policy's and a piece's own arguments carry theirs.
MAX_SIZES = {
    "n_envs": 16_384,
    "threads": 1_024,
    "eval.workers": MAX_WORKERS,
    "eval.episodes": 1_000_000,
    "eval.max_steps": 10_000_000,
    "env.max_nodes": 1_000_000,
    "env.max_edges": 100_000_000,
    "algo.buffer_size": 10_000_000_000,
    "algo.batch_size": 1_000_000,
    "algo.n_steps": 10_000_000,
    "algo.n_epochs": 10_000,
    "algo.gradient_steps": 10_000_000,
    "buffer.n_sampled_goal": 10_000,
}


def _leaves(config: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value with its dotted key. It stops with a `UsageError` once `config` proves too large or too deep.

    OmegaConf's containers resolve their interpolations one at a time here, so none is expanded beyond the limits.
    """
    pending: list[tuple[tuple[str, ...], Any]] = [((), config)]
    # Resolving is slow, and many interpolations can lead to one container, so each is resolved once.
    resolved: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}
    count = 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, str | bytes) or not isinstance(value, Mapping | Sequence):
            yield ".".join(path), value
            continue
        count += 2 * len(value) if isinstance(value, Mapping) else len(value)
        require_modest(count + 1, len(path) + 1, f"The config, at '{'.'.join(path[:3])}'")
        if id(value) not in resolved:  # The container is kept too, or its id could be used again.
            resolved[id(value)] = value, list(value.items() if isinstance(value, Mapping) else enumerate(value))
        _, children = resolved[id(value)]
        pending.extend(((*path, str(name)), child) for name, child in children)


def require_modest(count: int, depth: int, place: str) -> None:
    """Refuses a config that has reached `count` keys and values, or `depth` levels, at `place`."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{place}: this is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if count > MAX_VALUES:
        raise UsageError(
            f"{place}: with aliases and interpolations expanded, there are more than {MAX_VALUES:,} keys and values. "
            "Keep large data in a file of its own, and pass its path."
        )


def require_within_limits(config: Any) -> None:
    """Refuses a config, plain or OmegaConf's, that is too large or sets a size above its limit."""
    for key, value in _leaves(config):
        if key in MAX_SIZES:
            require_at_most(MAX_SIZES[key], key, value)


def require_at_most(limit: int, key: str, value: Any, condition: str = "") -> None:
    """Refuses `key=value` above `limit`. `condition` says when that limit applies, such as " with workers"."""
    if _exceeds(value, limit):
        raise UsageError(f"{key}={value} is above the limit of {limit:,}{condition}. Lower {key}.")


def require_modest_network(widths: Sequence[int], copies: int) -> None:
    """Refuses `copies` networks with hidden layers of these widths, if they are too large together."""
    weights = copies * sum(inputs * outputs for inputs, outputs in pairwise(widths))
    if weights > MAX_WEIGHTS:
        raise UsageError(
            f"The policy would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Lower policy.net_arch, width, depth or n_critics."
        )


def _exceeds(value: Any, limit: int) -> bool:
    """Quoted numbers count too, since the typed settings accept them. Whatever is no number is theirs to refuse."""
    try:
        return (float(value) if isinstance(value, str) else value) > limit
    except (TypeError, ValueError):
        return False
