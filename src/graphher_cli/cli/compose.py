"""From command-line arguments, through Hydra, to typed settings."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import hydra.version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from graphher_cli.cli.config_source import UserConfigSource, require_unshadowed
from graphher_cli.cli.list import GROUPS
from graphher_cli.errors import UsageError, suggest
from graphher_cli.training.settings import EnvSettings, Settings

if TYPE_CHECKING:
    from graphher_cli.training.choices import Choices

PATH_KEYS = ("run_dir", "init_from", "hydra.sweep.dir")
OPTIONS = {"--config-dir": "config_dir", "-cd": "config_dir", "--config-name": "config_name", "-cn": "config_name"}
OPTIONS |= {"--cfg": "show", "-c": "show"}
GRAPH_PIECES = ("body_graph", "entity_graph")


def normalised(override: str) -> str:
    """Lets any nested key be set without a plus: the typed settings catch misspelt ones."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or key.startswith("~"):
        return override
    if name in PATH_KEYS and value != "null" and not value.startswith(("'", '"', "${")):
        value = "'" + value.replace("'", "\\'") + "'"  # a plain path, commas and spaces included
    elif not value.isascii() and not re.search(r"""['"\[\]{},]""", value):
        value = f"'{value}'"
    if name in GROUPS:
        return f"{name}={value}"
    return f"++{name}={value}" if "." in name and not name.startswith("hydra") else f"{key}={value}"


@dataclass
class Request:
    """The arguments of `train` and `check`."""

    overrides: list[str] = field(default_factory=list)
    config_dir: str | None = None
    config_name: str = "train"
    multirun: bool = False
    show: str | None = None

    @classmethod
    def parse(cls, arguments: list[str]) -> Self:
        request, words = cls(), iter(arguments)
        for word in words:
            option, _, value = word.partition("=")
            if word in ("-m", "--multirun"):
                request.multirun = True
            elif option in OPTIONS:
                if not (value := value or next(words, "")):
                    raise UsageError(f"{option} needs a value.")
                setattr(request, OPTIONS[option], value)
            elif word.startswith("-") and word != "--resolve":  # --cfg always resolves
                as_override = (
                    f" Settings are written {option.lstrip('-')}=VALUE."
                    if option.lstrip("-") in Settings.model_fields
                    else ""
                )
                raise UsageError(
                    f"Unknown option '{option}'.{as_override or ' ' + suggest(option, [*OPTIONS, '--multirun'])}"
                )
            elif "=" in word or word.startswith("~"):
                request.overrides.append(normalised(word))
            elif word != "--resolve":
                raise UsageError(f"'{word}' is not an override. Write key=value, as in env=fetch_reach.")
        request._locate_config()
        keys = {override.partition("=")[0].lstrip("+") for override in request.overrides}
        if "env.id" in keys and not keys & {"env", "experiment"} and request.config_name == "train":
            request.overrides.insert(0, "env=gym")  # not the default env's tuning and layout
        return request

    def _locate_config(self) -> None:
        """Without --config-dir, --config-name is a file's path."""
        if self.config_dir is None and self.config_name != "train":
            path = Path(self.config_name).expanduser()
            self.config_dir, self.config_name = str(path.parent), path.name
        if self.config_dir is not None:
            folder = Path(self.config_dir).expanduser()
            if not folder.is_dir():
                raise UsageError(f"'{folder}' is not a folder. Check --config-dir and --config-name.")
            self.config_dir = str(folder.resolve())


class Composer:
    """Composes configs with a Hydra loader of its own, so it needs no `initialize` and works inside jobs."""

    def __init__(self, config_dir: str | None = None, config_name: str = "train") -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        Plugins.instance().register(UserConfigSource)
        self.config_dir, self.config_name = config_dir, config_name
        self.search_path: ConfigSearchPath = create_config_search_path("pkg://graphher_cli.conf")
        if config_dir is not None:
            self.search_path.prepend("command-line", f"user://{config_dir}", anchor=SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(self.search_path)

    def options(self, group: str) -> list[str]:
        return [name for name in self.loader.get_group_options(group) if name != "auto"]

    @contextlib.contextmanager
    def errors_explained(self) -> Iterator[None]:
        """Turns Hydra's and OmegaConf's errors into short ones."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if not group:
                raise UsageError(f"There is no config '{name}'. Check --config-name and --config-dir.") from error
            extra = {"submitit": "slurm", "slurm": "slurm", "ray": "ray", "optuna": "optuna"}.get(
                name.partition("_")[0]
            )
            fix = (
                f"Install it with: pip install '.[{extra}]'"
                if extra and group.startswith("hydra")
                else suggest(name, self.options(group))
            )
            raise UsageError(f"Unknown {group} '{name}'. {fix}") from error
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
        with self.errors_explained():
            config = self.loader.load_configuration(self.config_name, overrides, mode)
        if self.config_dir is not None:
            chosen = [f"{group}/{name}" for group, name in config.hydra.runtime.choices.items()]
            require_unshadowed(Path(self.config_dir), [self.config_name, *chosen])
        return config

    def plain(self, config: DictConfig) -> dict[str, Any]:
        with self.errors_explained():
            job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            return OmegaConf.to_container(job, resolve=True, throw_on_missing=True)  # type: ignore[return-value]

    def settings(self, overrides: list[str]) -> Settings:
        """Builds the env to choose what is left to `auto`, and composes again with those choices."""
        config = self.compose(overrides)
        choices = self._choose(self.plain(config))
        groups = config.hydra.runtime.choices
        chosen = [f"{group}={name}" for group, name in choices._asdict().items() if groups.get(group) == "auto"]
        if chosen:
            kept = [override for override in overrides if not re.fullmatch(r"(buffer|algo|policy)=auto", override)]
            config = self.compose([*chosen, *kept])
        return Settings.checked(self.plain(config))

    def _choose(self, config: dict[str, Any]) -> "Choices":
        sections = {group: config.get(group) for group in ("env", "buffer", "algo", "policy", "pipeline")}
        for group, section in sections.items():
            if not isinstance(section, dict):
                raise UsageError(f"'{group}' must hold keys and values. To pick an option, pass {group}=NAME.")
        # Checked before the ML stack is imported, so that a slip of the keyboard is answered at once.
        Settings.checked_keys(config)
        env_settings = EnvSettings.checked(config["env"], "env.")
        from graphher_cli.training.choices import Choices, choose
        from graphher_cli.training.plan import build_env

        named = Choices(*(str(config[group].get("name")) for group in Choices._fields))
        prefix = f"{env_settings.name}_"
        endings = [name.removeprefix(prefix).split("_") for name in self.options("tuned") if name.startswith(prefix)]
        graph_piece = any(
            isinstance(entry, dict) and entry.get("piece", name) in GRAPH_PIECES
            for spec in config["pipeline"].values()
            if isinstance(spec, dict)
            for name, entry in spec.items()
        )
        with contextlib.closing(build_env(env_settings, 0)) as env:
            tuned = [Choices(*ending) for ending in endings if len(ending) == 3]
            return choose(named, env, graph_piece, env_settings.entity_graph is not None, tuned)
