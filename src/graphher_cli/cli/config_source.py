"""A Hydra config source for users' own YAML, which Hydra's file source reads too strictly."""

from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from graphher_cli.cli.list import GROUPS
from graphher_cli.yaml_files import parse_yaml, read_text


class UserConfigSource(FileConfigSource):
    """Takes byte order marks and UTF-16, and names the file and line of what it cannot read."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path if "://" in path else f"user://{path}")

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        config = parse_yaml(text, path)
        # A main file without a defaults list is laid over ours, unless it is a run's whole config.
        if "/" not in config_path and "defaults" not in config and "tuning" not in config:
            named = [group for group in GROUPS if isinstance(config.get(group), str | list)]
            choices = [{f"override {group}": config.pop(group)} for group in named]
            config["defaults"] = ["train", "_self_", *choices]
        return ConfigResult(self.provider, f"user://{self.path}", OmegaConf.create(config), self._get_header_dict(text))
