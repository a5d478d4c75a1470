"""The one scene that serves several tasks: the claims that hold in all of them, with their median lengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.scenes.claims import claims_of, flat_keys, nested_keys
from graphher_cli.scenes.scene import Scene, rounded

# Without these in common, one column or action would mean two things to the networks.
ESSENTIAL = ("keys", "vertical", "objects", "effector.position", "effector.actions", "effector.reversed_actions")
UNITS = ("scale", "shift")
LENGTHS = ("tolerance", "way", "mixing", "effector.tip", "effector.stride", "effector.lag", "object.reach")
OWN_LENGTHS = ("tolerance", "effector.tip", "object.reach")  # Each task keeps these under `tasks`.
SEEN_IN_ANY = ("hold", "gripper.action", "gripper.closes")  # A task may give no occasion to show these.
SYMMETRIES = ("mirrors", "anywhere", "frame")


def shared_scene(scenes: Mapping[str, Scene]) -> dict[str, Any]:
    """What the tasks' scenes agree on, as config. Raises `UsageError` if they differ in an essential."""
    claims = {name: flat_keys(claims_of(scene.as_config())) for name, scene in scenes.items()}
    (first_name, first), *_ = claims.items()
    shared, is_whole = {}, True
    for key in dict.fromkeys(key for one in claims.values() for key in one):
        given = [one[key] for one in claims.values() if key in one]
        odd = [name for name, one in claims.items() if not _agree(one.get(key), first.get(key))]
        if odd and key in ESSENTIAL + UNITS:
            raise UsageError(f"tasks '{first_name}' and '{odd[0]}' differ in scene.{key}")
        if key in LENGTHS:
            shared[key] = np.vectorize(rounded)(np.median(given, axis=0), 3).tolist()
        elif not odd or (key in SEEN_IN_ANY and all(value == given[0] for value in given)):
            shared[key] = given[0]
        elif key not in SYMMETRIES:
            is_whole = False
            if key in ("ignore", "points", "previous") and len(given) == len(claims):
                shared[key] = _common(given)
    for key in () if is_whole else SYMMETRIES:  # A symmetry must know what to do with every column.
        shared.pop(key, None)
    own = {name: nested_keys({key: one[key] for key in OWN_LENGTHS if key in one}) for name, one in claims.items()}
    return nested_keys(shared) | {"tasks": own}


def _agree(first: Any, second: Any) -> bool:
    """Whether two claims are the same, but for the errors of measuring."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_agree(value, second[key]) for key, value in first.items())
    if isinstance(first, float) and isinstance(second, float):
        return bool(np.isclose(first, second, rtol=0.02))
    return bool(first == second)


def _common(given: list[Any]) -> Any:
    """The entries that every one of the lists or dicts has."""
    if isinstance(given[0], dict):
        return dict(_common([list(one.items()) for one in given]))
    return [entry for entry in given[0] if all(entry in one for one in given)]
