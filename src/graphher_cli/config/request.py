"""The command line of `train` and `check`, as Hydra overrides."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from graphher_cli.config.capabilities import GROUPS
from graphher_cli.config.composer import Composer
from graphher_cli.config.draft import Draft
from graphher_cli.config.settings import Settings
from graphher_cli.errors import UsageError, suggest

PATH_KEYS = ("run_dir", "init_from", "hydra.sweep.dir")
# The options that take a value: the field of `Request` that each sets, and its spellings.
OPTIONS = {"config_dir": ("--config-dir", "-cd"), "config_name": ("--config-name", "-cn"), "show": ("--cfg", "-c")}


def normalised(override: str) -> str:
    """An override as Hydra needs it, with paths and non-ASCII text quoted.

    Any nested key may be set without a plus, since the typed settings catch those that are misspelt.
    """
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or key.startswith("~"):
        return override
    if name in PATH_KEYS and value != "null" and not value.startswith(("'", '"', "${")):
        value = "'" + value.replace("'", "\\'") + "'"  # A path may hold commas and spaces.
    elif not value.isascii() and not re.search(r"""['"\[\]{},]""", value):
        value = f"'{value}'"
    if name in GROUPS:
        return f"{name}={value}"
    return f"++{name}={value}" if "." in name and not name.startswith("hydra") else f"{key}={value}"


def _override(word: str) -> str:
    option = word.partition("=")[0]
    if word.startswith("-") and option.lstrip("-") in Settings.model_fields:
        raise UsageError(f"Unknown option '{option}'. Settings are written {option.lstrip('-')}=VALUE.")
    if word.startswith("-"):
        known = ["--multirun", *(long for long, _ in OPTIONS.values())]
        raise UsageError(f"Unknown option '{option}'. {suggest(option, known)}")
    if "=" not in word and not word.startswith("~"):
        raise UsageError(f"'{word}' is not an override. Write key=value, as in env=fetch_reach.")
    return normalised(word)


@dataclass
class Request:
    """The arguments of `train` and `check`. `show` is the value of `--cfg`."""

    overrides: list[str] = field(default_factory=list)
    config_dir: str | None = None
    config_name: str = "train"
    multirun: bool = False
    show: str | None = None

    @classmethod
    def parse(cls, arguments: list[str]) -> Self:
        """Reads the words that follow the command."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("-m", "--multirun", action="store_true")
        for name, spellings in OPTIONS.items():
            parser.add_argument(*spellings, dest=name)
        try:
            request, words = parser.parse_known_args(arguments, cls())
        except argparse.ArgumentError as error:
            raise UsageError(f"Cannot read {error.argument_name}: {error.message}. See --help.") from None
        # Hydra's --resolve is accepted and has no effect, since --cfg always resolves.
        request.overrides = [_override(word) for word in words if word != "--resolve"]
        if any(override.startswith("++policy.net_arch={") for override in request.overrides):
            request.overrides.insert(0, "++policy.net_arch=null")  # Hydra cannot lay keys over a preset's list.
        request._locate_config()
        keys = {override.partition("=")[0].lstrip("+") for override in request.overrides}
        if "env.id" in keys and not keys & {"env", "experiment"} and request.config_name == "train":
            request.overrides.insert(0, "env=gym")  # Else it would inherit the default env's tuning and layout.
        return request

    def draft(self) -> Draft:
        """Composes the config of a single run."""
        return Draft(Composer(self.config_dir, self.config_name), self.overrides)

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
