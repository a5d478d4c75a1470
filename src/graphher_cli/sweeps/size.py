"""Counts a sweep's jobs from its overrides, so that one that is too large is refused before Hydra expands it."""

import math

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig

from graphher_cli.config.composer import Composer
from graphher_cli.config.limits import MAX_JOBS
from graphher_cli.errors import UsageError
from graphher_cli.sweeps.search import is_optuna, swept_overrides


def require_within_limit(composer: Composer, config: DictConfig) -> None:
    """Raises `UsageError` if the sweeper would list more than `MAX_JOBS` jobs or values."""
    sweeper = config.hydra.sweeper
    with composer.errors_explained():
        parsed = OverridesParser.create(config_loader=composer.loader).parse_overrides(swept_overrides(config))
        latest = {override.get_key_element(): override for override in parsed}  # A key's last override counts.
        swept = [override for override in latest.values() if override.is_discrete_sweep()]
        sizes = {override.key_or_group: _size(override) for override in swept}
    if is_optuna(config):
        if not 1 <= sweeper.n_trials <= MAX_JOBS:
            raise UsageError(f"hydra.sweeper.n_trials must be 1 or more, and at most {MAX_JOBS:,}.")
        if not sweeper.sampler._target_.endswith(".GridSampler"):
            # Other samplers draw from a range without listing it, unless it is shuffled.
            for override in swept:
                if getattr(override.value(), "shuffle", False) and sizes[override.key_or_group] > MAX_JOBS:
                    raise UsageError(f"{override.key_or_group} has too many values to shuffle. Leave out shuffle().")
            return
    elif not sweeper._target_.endswith(".BasicSweeper"):
        return
    if math.prod(sizes.values()) > MAX_JOBS or max(sizes.values(), default=0) > MAX_JOBS:
        listed = " × ".join(f"{size:,} of {key}" for key, size in sizes.items())
        raise UsageError(f"A sweep may have {MAX_JOBS:,} jobs, and these values make more: {listed}. Sweep fewer.")


def _size(override: Override) -> int:
    """How many values a list, range or glob has. A range is counted without being listed."""
    values = override.value()
    if not isinstance(values, RangeSweep):
        return sum(1 for _ in override.sweep_iterator())
    assert values.start is not None and values.stop is not None
    try:
        return max(0, math.ceil((values.stop - values.start) / values.step))
    except (ArithmeticError, ValueError):
        raise UsageError(
            f"'{override.input_line}' never ends. Give it finite bounds and a step other than 0."
        ) from None
