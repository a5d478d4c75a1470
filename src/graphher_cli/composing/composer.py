"""The composer with a step that settles a draft on its env."""

import contextlib

from graphher_cli.config import composer
from graphher_cli.config.draft import Draft
from graphher_cli.config.settings import Settings


class Composer(composer.Composer):
    """Also gives a run's final settings."""

    def settings(self, overrides: list[str]) -> Settings:
        """The settings after the env has been inspected."""
        from graphher_cli.training.inspection import OpenEnv, read_spaces, settle

        draft = Draft(self, overrides)
        with contextlib.closing(OpenEnv()) as open_env:
            settings, search = settle(draft, read_spaces(draft, open_env), open_env)
        object.__setattr__(settings, "scene_search", search)
        return settings
