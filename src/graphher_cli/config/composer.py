"""Composes overrides and YAML files with Hydra. It needs no env, and imports no torch."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra.version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from graphher_cli.config.capabilities import AUTO, COMPONENT, GROUPS, TABLES
from graphher_cli.config.config_source import UserConfigSource, require_unshadowed
from graphher_cli.config.instantiating import RUN_DIR
from graphher_cli.config.limits import require_within_limits
from graphher_cli.config.settings import Settings
from graphher_cli.config.yaml_files import map_text
from graphher_cli.errors import UsageError, suggest

Config = dict[str, Any]

# The extra that installs a Hydra plugin, by the first word of its options' names.
PLUGIN_EXTRAS = {"submitit": "slurm", "slurm": "slurm", "ray": "ray", "optuna": "optuna"}


def updates_per_step(ratio: float, *, _parent_: DictConfig) -> int:
    """The `gradient_steps` that give `ratio` updates for each env step at the `train_freq` beside them.

    Presets write `gradient_steps: ${updates_per_step:1}`, so that setting `train_freq` alone changes only how the
    updates are grouped. The result is a whole number, and at least 1.
    """
    frequency = _parent_.get("train_freq")
    if isinstance(frequency, ListConfig) and len(frequency) == 2:
        if frequency[1] == "episode":
            return -1  # The episodes' lengths are unknown here. To SB3, -1 means one update for each step.
        frequency = frequency[0]
    try:
        return max(1, round(ratio * float(frequency)))
    except (TypeError, ValueError, OverflowError):
        return 1  # The typed settings will say what is wrong with train_freq.


def _drop_component(group: str, section: Config) -> None:
    """Takes out what says which class an option is. One that its `name` does not select would silently not run."""
    target, named = (section.pop(COMPONENT, None) or {}).get("target"), TABLES[group].get(str(section.get("name")))
    if target and named and target != named.target and "_target_" not in section:
        raise UsageError(
            f"{group}.component names {target}, but {group}.name={section['name']} selects another class. Give a "
            "bundled option its file's name as `name`. For an algorithm outside the package, use algo._target_."
        )


class _Repository(ConfigRepository):
    """Hydra copies its repository for each question, only to give the copy other sources. A shallow one will do."""

    def __deepcopy__(self, memo: object) -> ConfigRepository:
        return copy.copy(self)


class Composer:
    """Composes configs with a Hydra loader of its own, so it needs no `initialize` and works inside jobs."""

    def __init__(self, config_dir: str | None = None, config_name: str = "train") -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("updates_per_step", updates_per_step, replace=True)
        ConfigStore.instance().store("settings", Settings.defaults())
        Plugins.instance().register(UserConfigSource)
        self.config_dir = config_dir
        self.config_name = config_name
        self.search_path = create_config_search_path("pkg://graphher_cli.conf")
        if config_dir is not None:
            self.search_path.prepend("command-line", f"user://{config_dir}", anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(self.search_path)
        self.loader.repository = _Repository(self.search_path)

    def options(self, group: str) -> list[str]:
        """The names of a group's options, the user's included."""
        return [name for name in self.loader.get_group_options(group) if name != AUTO]

    @contextlib.contextmanager
    def errors_explained(self) -> Iterator[None]:
        """Turns Hydra's and OmegaConf's errors into short ones."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not group:
                raise UsageError(f"There is no config '{name}'. Check --config-name and --config-dir.") from error
            extra = group.startswith("hydra") and PLUGIN_EXTRAS.get(name.partition("_")[0])
            fix = f"Install it with: pip install '.[{extra}]'" if extra else suggest(name, self.options(group))
            raise UsageError(f"Unknown {group} '{name}'. {fix}") from error
        except RecursionError:
            raise UsageError(
                f"The config '{self.config_name}' includes itself, or a value is nested too deeply. Check that no "
                "file's defaults list leads back to that file."
            ) from None
        except OverrideParseException as error:
            raise UsageError(
                f"Cannot read the override '{error.override}'. Quote its value, as in key=\"'a b'\"."
            ) from error
        except (HydraException, OmegaConfBaseException) as error:
            if isinstance(error.__cause__, UsageError):
                raise error.__cause__ from None
            text = str(error).strip()
            if unknown := re.match(r"Could not override '(\w+)'\.\s+To append", text):
                text = f"Unknown key '{unknown[1]}'. {suggest(unknown[1], [*Settings.model_fields, *GROUPS])}"
            elif several := re.match(r"Ambiguous value for argument '\+*(.*)'", text):
                text = f"'{several[1]}' has several values. Add -m to sweep over them, or write a list as [a,b]."
            raise UsageError("\n".join(text.splitlines()[:3])) from error

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Hydra's config, with its `hydra` section, its interpolations and any `auto` still in it."""
        with self.errors_explained():
            config = self.loader.load_configuration(self.config_name, overrides, mode)
        if self.config_dir is not None:
            chosen = [f"{group}/{name}" for group, name in config.hydra.runtime.choices.items()]
            require_unshadowed(Path(self.config_dir), [self.config_name, *chosen])
        return config

    def plain(self, config: DictConfig) -> Config:
        """The run's own part of `config` as plain data, with keys and sizes checked and interpolations resolved.

        A callback's `${run_dir}` is escaped, and so stays as it is written.
        """
        with self.errors_explained():
            job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            require_within_limits(job)
            if isinstance(callbacks := job.get("callbacks"), ListConfig):
                written = OmegaConf.to_container(callbacks)
                job.callbacks = map_text(written, lambda text: re.sub(rf"(?<!\\)(?={re.escape(RUN_DIR)})", r"\\", text))
            values: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
        for group in ("env", "pipeline", *TABLES):
            if not isinstance(values.get(group), dict):
                raise UsageError(f"'{group}' must hold keys and values. To pick an option, pass {group}=NAME.")
        for group in TABLES:
            _drop_component(group, values[group])
        Settings.checked_keys(values)
        return dict(values)
