"""Migrations of the config's own keys and of run.json."""

from graphher_cli.runs.migrations import Stored, upgrades


@upgrades("info", to=2)
def _note_unscaled_actions(info: Stored) -> None:
    """A run that does not list its action pieces began before wide actions were rescaled."""
    info.setdefault("action_pipeline", [])


@upgrades("config", to=2)
def _drop_idle_cores(config: Stored) -> None:
    config.get("eval", {}).pop("idle_cores", None)
