"""Puts `env.goal` into an exported file, so that the file takes the bare env's observation."""

from typing import Any

import numpy as np
import torch

from graphher_cli.agent.agent import Agent
from graphher_cli.config.environment import goal_mapping
from graphher_cli.config.settings import EnvSettings, GoalSettings
from graphher_cli.export.policy import OnnxPolicy
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL

START = "start"  # the input that holds the achieved goal at the episode's reset


class BarePolicy(OnnxPolicy):
    """`OnnxPolicy` behind `GoalMapping`, redone in torch.

    A goal stays an input if it comes from the info, or from columns of a dropped key, whose width no model stores.
    """

    def __init__(self, agent: Agent, goal: GoalSettings, env: EnvSettings) -> None:
        super().__init__(agent)
        mapping, self._entries = goal_mapping(goal), {entry.name: entry for entry in self.inputs}
        self._places = {ACHIEVED_GOAL: mapping.achieved, DESIRED_GOAL: mapping.desired}
        self._value, self._offset = mapping.desired.value, mapping.desired.offset
        self._widths: dict[str, int] = {}  # of each bare array that holds a goal
        self._columns: dict[str, tuple[str, np.ndarray]] = {}  # where in those the policy's own inputs are
        size = self._width(ACHIEVED_GOAL)
        for name, place in reversed(self._places.items()):
            if not place.is_observed or (place.columns and place.key in env.drop_keys):
                continue
            rest = self._width(place.key)
            own = len(set(place.columns or range(size))) if name == DESIRED_GOAL or not rest else 0
            every = np.arange(self._widths.setdefault(place.key, rest + own))
            self._columns[name] = place.key, every[place.columns or slice(None)]
            if name == DESIRED_GOAL and rest:
                self._columns[place.key] = place.key, np.delete(every, place.columns or [])

    def _width(self, name: str) -> int:
        return int(np.prod(self._entries[name].space.shape or ())) if name in self._entries else 0

    def instructions(self) -> list[str]:
        """Adds where the goals come from that are still inputs."""
        lines = [f"Give {START} the achieved goal of the episode's first observation."] * bool(self._offset)
        for name, place in self._places.items():
            if name not in self._columns and not (place.value or place.offset):
                source = f"the latest info['{place.info}']" if place.info else f"the observation's '{place.key}'"
                lines.append(f"Give {name} {f'columns {place.columns} of ' * bool(place.columns)}{source}.")
        return super().instructions() + lines

    def feed(self, observation: Any) -> dict[str, np.ndarray]:
        """An observation with goals as the file's inputs: its goals go back to where the bare env had them."""
        arrays = super().feed(observation)
        dtype = np.result_type(np.float32, *(arrays[name] for name in (ACHIEVED_GOAL, DESIRED_GOAL, *self._columns)))
        bare = {key: np.zeros((*arrays[ACHIEVED_GOAL].shape[:-1], n), dtype) for key, n in self._widths.items()}
        bare |= {key: arrays[key].astype(dtype) for key in bare if key in arrays and key not in self._columns}
        for name, (key, columns) in sorted(self._columns.items(), key=lambda item: item[0] != ACHIEVED_GOAL):
            bare[key][..., columns] = arrays.pop(name)
        if self._value or self._offset:
            desired = arrays.pop(DESIRED_GOAL)
            bare |= {START: (desired - self._offset).astype(dtype)} if self._offset else {}
        return arrays | bare

    def consistent(self, observation: Any) -> Any:
        """A made-up observation whose goals agree with its other columns, as real ones do."""
        values = self._mapped({name: torch.from_numpy(array) for name, array in self.feed(observation).items()})
        names = (ACHIEVED_GOAL, DESIRED_GOAL, *self._widths.keys() & observation.keys())
        return observation | {name: values[name].numpy().ravel() for name in names}

    def encode(self, values: Tensors) -> Tensors:
        """Reads the goals first."""
        return super().encode(self._mapped(values))

    def _mapped(self, values: Tensors) -> Tensors:
        read = {
            name: values[key].index_select(-1, torch.tensor(columns.tolist()))
            for name, (key, columns) in self._columns.items()
        }
        if shift := self._offset or self._value:
            origin = values[START] if self._offset else torch.zeros_like((values | read)[ACHIEVED_GOAL])
            read[DESIRED_GOAL] = origin + torch.tensor(shift, dtype=origin.dtype)
        values = values | read
        return values | {name: values[name].to(getattr(torch, e.dtype.__name__)) for name, e in self._entries.items()}
