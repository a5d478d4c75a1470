"""Prepares Hydra's sweepers: counts their jobs before they list them, and sets up or continues an Optuna study."""

import math
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from graphher_cli.config.composer import Composer
from graphher_cli.config.limits import MAX_JOBS
from graphher_cli.config.settings import ObjectiveSettings
from graphher_cli.errors import UsageError
from graphher_cli.sweeps.results import minimised

SWEEP_ATTRIBUTE = "graphher_sweep"  # The study's attribute that names the sweep folder that it belongs to.


def is_optuna(config: DictConfig) -> bool:
    """Whether the config's sweeper is Optuna's."""
    return str(config.hydra.sweeper._target_).endswith(".OptunaSweeper")


def swept_overrides(config: DictConfig) -> list[str]:
    """What a sweeper expands: its `params`, and then the command line's overrides."""
    params = config.hydra.sweeper.get("params") or {}
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task)  # Interpolations stay as they were written.
    return [*(f"{key}={value}" for key, value in params.items()), *typed]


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


def prepare_search(config: DictConfig, overrides: list[str]) -> None:
    """Checks the sweeper's settings, and sets its direction from the metric. Optuna's default is to minimise."""
    sweeper = config.hydra.sweeper
    metric = ObjectiveSettings.checked(dict(config.objective), "objective.").metric
    direction = "minimize" if minimised(metric) else "maximize"
    named = any(override.lstrip("+").startswith("hydra.sweeper.direction=") for override in overrides)
    if named and sweeper.direction != direction:
        raise UsageError(f"objective.metric={metric} needs hydra.sweeper.direction={direction}. Leave it out.")
    sweeper.direction = direction
    if sweeper.n_jobs < 1:
        raise UsageError("hydra.sweeper.n_jobs must be 1 or more.")
    if sweeper.storage is not None and sweeper.study_name is None:
        sweeper.study_name = "graphher"  # Otherwise Optuna starts a study with a new random name each time.


def reopen_study(config: DictConfig, sweep: str) -> None:
    """Queues the trials that the sweep in the folder `sweep` left unfinished, so that their runs are continued."""
    import optuna
    from sqlalchemy.exc import SQLAlchemyError

    sweeper = config.hydra.sweeper
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if sweeper.storage is None:
        return
    try:
        study: Any = optuna.create_study(
            sweeper.storage, study_name=sweeper.study_name, direction=sweeper.direction, load_if_exists=True
        )
    except (SQLAlchemyError, ImportError) as error:
        raise UsageError(
            f"Cannot open hydra.sweeper.storage ({str(error).splitlines()[0]}). "
            "Write it as sqlite:///FOLDER/study.db, in a folder that exists."
        ) from error
    metric = config.objective.metric
    if study.trials and (stored := study.user_attrs.get("metric", metric)) != metric:
        raise UsageError(
            f"This study's trials were scored by objective.metric={stored}. Keep that, or choose another "
            "hydra.sweep.dir and storage."
        )
    _require_same_space(study, config)
    study.set_user_attr("metric", metric)
    # Once two sweeps share a study, a running trial may belong to the other one, so none is touched.
    if study.user_attrs.get(SWEEP_ATTRIBUTE, sweep) != sweep:
        study.set_user_attr(SWEEP_ATTRIBUTE, "several")
        return
    study.set_user_attr(SWEEP_ATTRIBUTE, sweep)
    for trial in study.get_trials(states=(optuna.trial.TrialState.RUNNING,)):
        study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
        study.enqueue_trial(trial.params)


def _require_same_space(study: Any, config: DictConfig) -> None:
    """Optuna stores a choice by its index, so a key cannot get other choices, or another kind of range."""
    from hydra_plugins.hydra_optuna_sweeper._impl import create_params_from_overrides
    from optuna.distributions import check_distribution_compatibility

    searched, fixed = create_params_from_overrides(swept_overrides(config))
    stored = {key: values for trial in study.trials for key, values in trial.distributions.items()}
    for key in sorted(searched.keys() & stored.keys() - fixed.keys()):
        try:
            check_distribution_compatibility(stored[key], searched[key])
        except ValueError:
            raise UsageError(
                f"This study searches {key.lstrip('+')} over {stored[key]}, and Optuna cannot change that. Keep it, or "
                "start a new study with another hydra.sweeper.study_name."
            ) from None
