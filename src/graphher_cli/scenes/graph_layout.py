"""A fixed graph whose features are picked out of a flat observation.

Its arithmetic serves the NumPy arrays of the bundled envs and the torch tensors of the pipeline pieces alike.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from graphher_cli.errors import UsageError, suggest

MAX_FULLY_LINKED = 1_000  # nodes, which already have a million edges in each observation


def complete_links(count: int) -> np.ndarray:
    """The (edges, 2) links from each of `count` nodes to every other."""
    if count > MAX_FULLY_LINKED:
        raise UsageError(
            f"A graph that links all of {count:,} nodes is too large; the limit is {MAX_FULLY_LINKED:,}. "
            "Use fewer objects, or let the env give a graph with links of its own."
        )
    return np.argwhere(~np.eye(count, dtype=bool))


@dataclass
class GraphLayout:
    """Each feature is `observation[index] * scale + shift`; a scale of 0 makes it a constant.

    An edge's features are its row of `edge_shift`. If `relative` is n, the first n node columns are a position,
    and an edge's features are instead its source's position less its target's.
    """

    node_index: np.ndarray  # (nodes, node width), as are the next two
    node_scale: np.ndarray
    node_shift: np.ndarray
    links: Any  # (edges, 2): source, target
    edge_shift: np.ndarray  # (edges, edge width)
    root_index: np.ndarray = field(default_factory=lambda: np.zeros(0))  # graph-level features
    root_scale: np.ndarray = field(default_factory=lambda: np.zeros(0))
    root_shift: np.ndarray = field(default_factory=lambda: np.zeros(0))
    relative: int = 0

    def __post_init__(self) -> None:
        for name in ("node_index", "links", "root_index"):
            setattr(self, name, np.array(getattr(self, name), np.int64))
        for name in ("node_scale", "node_shift", "edge_shift", "root_scale", "root_shift"):
            setattr(self, name, np.array(getattr(self, name), np.float32))
        if not len(self.links):
            # A lone node gets a loop, because arrays without rows lose their width in JSON and upset ONNX.
            self.links = np.zeros((1, 2), np.int64)
            self.edge_shift = np.zeros((1, self.edge_shift.shape[1]), np.float32)

    def to_json(self) -> dict[str, Any]:
        """Returns the layout as plain data."""
        return {item.name: np.asarray(getattr(self, item.name)).tolist() for item in fields(self)}

    @classmethod
    def from_json(cls, constants: Mapping[str, Any]) -> Self:
        """Rebuilds a layout from `to_json`."""
        return cls(**constants)

    @property
    def space(self) -> spaces.Graph:
        """The space of the graphs that `graph` returns."""
        widths = (self.node_index.shape[1], self.edge_shift.shape[1])
        node_space, edge_space = (spaces.Box(-np.inf, np.inf, (width,)) for width in widths)
        return spaces.Graph(node_space, edge_space)

    def converted(self, convert: Callable[[np.ndarray], Any]) -> Self:
        """A copy whose arrays have gone through `convert`, such as `torch.as_tensor`."""
        twin = copy.copy(self)
        vars(twin).update({name: convert(array) for name, array in vars(self).items() if name != "relative"})
        return twin

    def features(self, observations: Any) -> tuple[Any, Any]:
        """The node and edge features of float32 observations. Edges that never change get no leading axes."""
        nodes = observations[..., self.node_index] * self.node_scale + self.node_shift
        if not self.relative:
            return nodes, self.edge_shift
        positions = nodes[..., : self.relative]
        return nodes, positions[..., self.links[:, 0], :] - positions[..., self.links[:, 1], :]

    def root(self, observations: Any) -> Any:
        """The graph-level features of float32 observations."""
        return observations[..., self.root_index] * self.root_scale + self.root_shift

    def graph(self, observation: np.ndarray) -> spaces.GraphInstance:
        """The graph of one flat observation, as an env gives it."""
        nodes, edges = self.features(observation.astype(np.float32))
        return spaces.GraphInstance(nodes, edges.copy(), self.links.copy())


def _indices(name: str, entity: Mapping[str, Any], key: str, size: int) -> list[int]:
    indices = entity.get(key, ())
    if not isinstance(indices, Sequence) or not all(isinstance(i, int) and 0 <= i < size for i in indices):
        raise UsageError(
            f"Entity '{name}' has {key}={indices!r}, but the observation has {size} values. "
            f"Give a list of indices from 0 to {size - 1}."
        )
    return list(indices)


def entity_layout(entities: Mapping[str, Mapping[str, Any]], size: int) -> GraphLayout:
    """A fully connected graph of the named entities in an observation of `size` values.

    An entity has index lists `position` and `features`, and a `type` that defaults to its name. Node columns
    are the position, a block of features per type (zero for other types), and the one-hot type. Edges carry
    the source's position relative to the target.
    """
    if not isinstance(entities, Mapping) or not entities:
        raise UsageError("There are no entities. Name some, as in {gripper: {position: [0, 1, 2]}}.")
    keys = ("position", "features", "type")
    rows = []
    widths: dict[str, int] = {}  # the number of features of each type
    for name, entity in entities.items():
        if not isinstance(entity, Mapping):
            raise UsageError(f"Entity '{name}' is {entity!r}. Give a mapping with {', '.join(keys)}.")
        if unknown := [str(key) for key in entity if key not in keys]:
            raise UsageError(f"Entity '{name}' has the unknown key '{unknown[0]}'. {suggest(unknown[0], keys)}")
        kind = str(entity.get("type", name))
        position, features = (_indices(name, entity, key, size) for key in ("position", "features"))
        rows.append((kind, position, features))
        if not 0 < len(position) == len(rows[0][1]):
            raise UsageError(f"Entity '{name}' needs a position, of the same length as every other entity's.")
        if widths.setdefault(kind, len(features)) != len(features):
            raise UsageError(f"Entities of type '{kind}' differ in their features. Give '{name}' another type.")

    dimensions, links = len(position), complete_links(len(rows))
    kinds = list(widths)
    starts = dimensions + np.cumsum([0, *widths.values()])
    index, scale, shift = np.zeros((3, len(rows), starts[-1] + len(kinds)))
    for node, (kind, position, features) in enumerate(rows):
        number = kinds.index(kind)
        columns = [*range(dimensions), *range(starts[number], starts[number + 1])]
        index[node, columns] = position + features
        scale[node, columns] = shift[node, starts[-1] + number] = 1
    return GraphLayout(index, scale, shift, links, np.zeros((len(links), dimensions)), relative=dimensions)
