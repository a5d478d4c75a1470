"""How far an episode got with its object, which tells why a policy fails."""

from typing import Any

import numpy as np
import torch

from graphher_cli.agent.agent import Agent
from graphher_cli.config.tasks import task_scene
from graphher_cli.pipelines import Call
from graphher_cli.pipelines.objects import ObjectsPiece
from graphher_cli.scenes.scene import Scene
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import to_tensor
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, GOAL_KEYS, OBSERVATION

# These lengths are in reaches: the distance at which the effector touches the object.
TOUCHED, RAISED, MOVED, AT_REST = 1.25, 0.5, 0.25, 0.02
MOVED_OF_WAY = 0.1  # Without a scene, the only length is the way from the start to the goal.


class Behaviour:
    """Judges episodes by their observations. Without a scene it tells only whether the achieved goal moved."""

    def __init__(self, agent: Agent, scene: dict[str, Any] | None) -> None:
        self._interface, self._scene = agent.interface, scene or None
        pieces = (*agent.interface.env_pipeline.leaves(), *agent.policy.pipeline.leaves())
        self._objects = next((piece for piece in pieces if isinstance(piece, ObjectsPiece)), None)

    def note(self, observation: Any) -> Arrays:
        """What to keep of an observation until its episode ends."""
        if self._scene is None and ACHIEVED_GOAL not in self._interface.codec.space.spaces:
            return {}
        arrays = self._interface.encode([observation])
        return arrays if self._scene else {key: arrays[key] for key in GOAL_KEYS if key in arrays}

    def judge(self, notes: list[Arrays], task: str | None = None) -> dict[str, int]:
        """An episode's flags, of those in `BEHAVIOURS` that can be told."""
        if len({tuple(values.shape for values in one.values()) for one in notes}) > 1 or len(notes[0]) < 2:
            return {}  # There is no goal, or objects came and went.
        if self._scene is None:
            path = np.array([one[ACHIEVED_GOAL].ravel() for one in notes], float)
            goal = notes[0][DESIRED_GOAL].ravel()
            way = np.linalg.norm(goal - path[0]) if goal.shape == path[0].shape else 0.0
            start = min(1, len(path) - 2)  # Some simulators put an object into place only with their first step.
            return {"moved": int(np.linalg.norm(path[start:] - path[start], axis=1).max() > MOVED_OF_WAY * way)}
        arrays = {key: np.concatenate([one[key] for one in notes]) for key in notes[0]}
        scene = Scene.checked(task_scene(self._scene, task) or {})
        return _flags(scene, *self._paths(scene, arrays, len(notes)))

    def _paths(self, scene: Scene, arrays: Arrays, steps: int) -> list[np.ndarray]:
        """The positions of the effector, the objects and their goals, each as (steps, count, axes)."""
        if self._objects is not None:
            rows = self._objects.rows({key: to_tensor(values) for key, values in arrays.items()})
            return [part.numpy() for part in (self._objects.effector_of(rows), rows.positions, rows.goals)]
        seen = self._interface.transform(arrays, Call(episode_start=torch.ones(steps, dtype=torch.bool)))
        parts = seen[OBSERVATION][:, scene.effector.position], seen[ACHIEVED_GOAL], seen[DESIRED_GOAL]
        return [part[:, None, : scene.dimensions] for part in parts]


def _flags(scene: Scene, effector: np.ndarray, objects: np.ndarray, goals: np.ndarray) -> dict[str, int]:
    def reaches(vectors: np.ndarray) -> np.ndarray:
        return np.linalg.norm(vectors, axis=-1) / scene.reach

    touched = reaches(objects - effector) <= TOUCHED
    # An object may jump or fall into place. So its start is where it first rests or is touched, after the first step.
    settled = touched | (reaches(np.diff(objects, axis=0, append=objects[-1:])) <= AT_REST)
    first = settled[1:].argmax(0) + 1
    start = objects[first, np.arange(len(first))]
    shifts = np.where((np.arange(len(objects))[:, None] >= first)[:, :, None], objects - start, 0)
    moved = reaches(shifts).max() > MOVED
    # A door or a tool can be touched far from the point that is observed.
    flags = {"reached": moved or touched[1:].any(), "moved": moved}
    flags["at_goal"] = (np.linalg.norm(goals[-1] - objects[-1], axis=1) <= scene.precision).all()
    if scene.dimensions == 3:
        flags["lifted"] = shifts[:, :, scene.vertical].max() > RAISED * scene.reach
        flags["goal_in_air"] = (goals[-1] - start)[:, scene.vertical].max() > max(RAISED * scene.reach, scene.precision)
    return {name: int(flag) for name, flag in flags.items()}
