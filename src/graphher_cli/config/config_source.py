"""A Hydra config source for users' own YAML, which Hydra's file source reads too strictly."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from graphher_cli.config.capabilities import CONF, GROUPS, descriptions
from graphher_cli.config.yaml_files import read_unresolved
from graphher_cli.errors import UsageError
from graphher_cli.runs.migrations import upgrade

WHOLE_CONFIG = ("env", "buffer", "algo", "policy", "pipeline", "eval")  # A file with these may be of an older run.


class UserConfigSource(FileConfigSource):
    """Reads `user://` folders. It takes any file ending, and names the file and line of what it cannot read."""

    @staticmethod
    def scheme() -> str:
        """The prefix by which Hydra's search path asks for this source."""
        return "user"

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        names = (f"{filename}.yaml", f"{filename}.yml", filename)
        return next((name for name in names if Path(self.path, name).is_file()), names[0])

    def load_config(self, config_path: str) -> ConfigResult:
        """Reads one file. A main file is laid over the bundled config, unless it is complete by itself."""
        path = Path(self.path, self._normalize_file_name(config_path))
        values = read_unresolved(path)
        # A file with a defaults list composes itself, and one with `tuning` is a run's whole config.
        overlay = "/" not in config_path and "defaults" not in values and "tuning" not in values
        if overlay and not values:
            raise UsageError(f"'{path}' sets nothing. Write keys into it, or leave out --config-name.")
        # Hydra's directives, such as `# @package`, are comments, so they come from the text as PyYAML decodes it.
        text = yaml.reader.Reader(path.read_bytes()).buffer.lstrip("\ufeff")
        if "tuning" in values and all(isinstance(values.get(key), dict) for key in WHOLE_CONFIG):
            named = re.match(r"# format (\d+)\b", text)
            values = upgrade("config", values | {"format_version": int(named[1]) if named else 1})
        try:
            config = _laid_over_bundled(values) if overlay else OmegaConf.create(values)
            return ConfigResult(self.provider, f"user://{self.path}", config, self._get_header_dict(text))
        except (OmegaConfBaseException, ValueError) as error:
            raise UsageError(f"Cannot read '{path}': {' '.join(str(error).split())}") from None


def _laid_over_bundled(values: dict[str, Any]) -> DictConfig:
    """Reads the file as a command line is read: `env: cartpole` picks an option, and keys may be dotted."""
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str | list)}
    config = OmegaConf.create()
    for key, value in values.items():
        OmegaConf.update(config, str(key), value)
    env = config.get("env")
    if "env" not in choices and isinstance(env, DictConfig) and ("name" in env or "id" in env):
        choices["env"] = env.name if str(env.get("name")) in descriptions("env") else "gym"
    # Hydra wants `override` entries last in the list. They only pick options, so the file's own values still win.
    config.defaults = ["train", "_self_", *({f"override {group}": name} for group, name in choices.items())]
    return config


def require_unshadowed(folder: Path, names: list[str]) -> None:
    """Refuses a user's file that has the name of a bundled one, since Hydra would silently take the bundled one."""
    for name in (f"{name.removesuffix('.yaml')}.yaml" for name in names):
        path, bundled = folder / name, CONF / name
        if path.is_file() and bundled.is_file() and path.read_bytes() != bundled.read_bytes():
            raise UsageError(f"'{path}' has the name of a bundled config, which would be used instead. Rename it.")
