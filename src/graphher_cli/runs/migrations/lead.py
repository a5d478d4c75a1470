"""Migrations of the config's own keys and of run.json."""

from graphher_cli.runs.migrations import Stored, upgrades


@upgrades("info", to=2)
def _complete_info(info: Stored) -> None:
    """A run that does not list its action pieces began before wide actions were rescaled."""
    info.setdefault("action_pipeline", [])
    chose_scene = ("scene=", "scene.", "experiment=plain_her")
    words = [word.lstrip("+") for word in info.get("command", ())]
    info["scene_auto"] = "scene=auto" in words or not any(word.startswith(chose_scene) for word in words)


@upgrades("config", to=2)
def _drop_idle_cores(config: Stored) -> None:
    config.get("eval", {}).pop("idle_cores", None)
