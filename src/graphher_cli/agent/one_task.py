"""Lets the policy of a run with `env.tasks` take one task's own observations."""

from typing import Any

from gymnasium import spaces

from graphher_cli.config.tasks import require_task
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.spaces.keys import OBSERVATION, TASK
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.serialise import space_to_json
from graphher_cli.spaces.tasks import task_names


def task_interface(interface: EnvInterface, name: str) -> EnvInterface:
    """A copy in which the env pipeline, and not the observation, gives the task."""
    require_task(names := task_names(interface.env_observation_space), name)
    leaves: dict[str, Any] = dict(interface.env_observation_space.spaces)  # type: ignore[attr-defined]
    own: spaces.Space
    match leaves.pop(TASK).nesting:
        case "Dict":
            own = spaces.Dict(leaves)
        case "RecordSpace":
            own = RecordSpace(spaces.Dict(leaves))
        case "Tuple":
            own = spaces.Tuple(leaves[str(index)] for index in range(len(leaves)))
        case _:
            own = leaves[OBSERVATION]
    described = interface.to_json() | {"observation_space": space_to_json(own)}
    described["env_pipeline"] = {"one_task": {"tasks": names, "index": names.index(name)}} | described["env_pipeline"]
    return EnvInterface.from_json(described, trust_code=True)  # Its pieces have been imported already.
