"""Spaces as JSON, so that a saved model needs no pickle."""

from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.hetero import HeteroGraph
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.tasks import TaskIndex


def _bound(values: np.ndarray) -> Any:
    """Writes a bound as one number if all its values are equal, which keeps image spaces small."""
    distinct = np.unique(values).tolist() or [0]
    return distinct[0] if len(distinct) == 1 else values.tolist()


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Describes a space as plain data."""
    match space:
        case RecordSpace():
            return {"type": "Record", "nested": space_to_json(space.nested)}
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
        case TaskIndex():
            return {"type": "TaskIndex", "names": space.names, "nesting": space.nesting}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            choices = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **choices, "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"type": "Dict", "items": [[key, space_to_json(child)] for key, child in space.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "items": [space_to_json(child) for child in space]}
        case spaces.Sequence():
            return {"type": "Sequence", "row": space_to_json(space.feature_space), "stack": space.stack}
        case HeteroGraph():
            relations = [[*kind, width] for kind, width in space.edge_kinds.items()]
            return {"type": "HeteroGraph", "nodes": list(map(list, space.node_kinds.items())), "edges": relations}
        case spaces.Graph():
            edges = None if space.edge_space is None else space_to_json(space.edge_space)
            return {"type": "Graph", "nodes": space_to_json(space.node_space), "edges": edges}
    raise UsageError(f"{type(space).__name__} spaces are not supported. Use Gymnasium's array spaces.")


def space_from_json(data: dict[str, Any]) -> Any:
    """Rebuilds the space that `space_to_json` described."""
    match data["type"]:
        case "Record":
            return RecordSpace(space_from_json(data["nested"]))
        case "Box":
            low, high = (np.full(data["shape"], data[end], data["dtype"]) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=np.dtype(data["dtype"]).type)
        case "TaskIndex":
            return TaskIndex(data["names"], data["nesting"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"], dtype=data["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":
            return spaces.Dict([(key, space_from_json(child)) for key, child in data["items"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(child) for child in data["items"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["row"]), stack=data["stack"])
        case "HeteroGraph":
            return HeteroGraph(dict(data["nodes"]), {tuple(kind): width for *kind, width in data["edges"]})
        case "Graph":
            edges = data["edges"] and space_from_json(data["edges"])
            return spaces.Graph(space_from_json(data["nodes"]), edges)
    raise UsageError(f"The saved model has a space of unknown type '{data['type']}'. Upgrade graphher.")
