"""A config's scene as plain keys: which were declared, and which were found."""

from typing import Any


def claims_of(scene: dict[str, Any]) -> dict[str, Any]:
    """A config's scene as one would declare it, which leaves out how it was found."""
    return {key: value for key, value in scene.items() if key not in ("found_in", "found", "in_demonstrations")}


def split_found(scene: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config's scene in two parts: what was declared, and what the trials added."""
    if scene.get("found_in") and not scene.get("found"):
        return {}, scene
    declared, names = flat_keys(claims_of(scene), "mirrors"), set(scene.get("found", ()))
    found = {key: declared.pop(key) for key in list(declared) if names & {key, key.partition(".")[0]}}
    return nested_keys(declared), nested_keys(found)


def nested_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """The config's scene that has these dotted keys."""
    scene: dict[str, Any] = {}
    for key, value in flat.items():
        *owner, name = key.split(".")
        (scene.setdefault(owner[0], {}) if owner else scene)[name] = value
    return scene


def flat_keys(scene: dict[str, Any], *more: str) -> dict[str, Any]:
    """A config's scene by dotted keys, such as `effector.tip`. The keys `more` are divided as well."""
    sections = [key for key in ("effector", "object", "gripper", "joints", *more) if isinstance(scene.get(key), dict)]
    inner = {f"{key}.{name}": value for key in sections for name, value in scene[key].items()}
    return {key: value for key, value in scene.items() if key not in sections} | inner
