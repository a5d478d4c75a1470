"""Migrations of the state of a run's symmetries."""

from graphher_cli.runs.migrations import Stored, upgrades


@upgrades("checkpoint", to=2)
def _add_symmetries(checkpoint: Stored) -> None:
    checkpoint["symmetries"] = {"step": checkpoint["envs"]["steps"], "removed": []}
