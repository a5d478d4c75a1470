"""The planner as a part of a run."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.errors import UsageError
from graphher_cli.goals.functions import goal_functions
from graphher_cli.planner.exploring import FrontierExplorer
from graphher_cli.planner.graph import GoalGraph
from graphher_cli.planner.layout import LEAST_EPISODES, layout_changes
from graphher_cli.planner.navigator import Navigator
from graphher_cli.spaces.graphs import NodeRows
from graphher_cli.spaces.keys import ACHIEVED_GOAL, STEP_ACTION

TESTED_EPISODES = 128  # Whenever the stored episodes have doubled, the layout is tested on this many of the latest.
CHANGING_LAYOUT = (
    "The env's layout changes between episodes: some pass where others meet a wall. One graph cannot describe that, "
    "so the run goes on without the planner. If the walls do stay where they are, set planning.check_layout=false."
)


def require_plannable(space: spaces.Dict, hindsight: bool, tasks: Sequence[str]) -> None:
    """Raises `UsageError` unless the policy will learn to reach any near goal, and goals have a distance."""
    if not hindsight:
        raise UsageError("planner=graph needs a policy that hindsight trains. Use buffer=her, or planner=null.")
    if tasks:
        raise UsageError("planner=graph keeps one graph, which cannot serve all of env.tasks. Train each on its own.")
    goal = space[ACHIEVED_GOAL]
    if isinstance(goal, NodeRows) or len(goal.shape or ()) != 1:
        raise UsageError(f"planner=graph needs each goal to be one vector, and here it is {goal}. Use planner=null.")


def goal_tolerance(env: Any, achieved: np.ndarray, info: dict[str, Any]) -> float:
    """How far a goal can lie from `achieved` and still pay in full. Whole numbers get at least half a unit."""
    reward, axis = goal_functions(env).reward, np.eye(len(achieved))[0]
    best, least = reward(achieved, achieved, info), 1e-4
    low, high = least, 1 / least
    for _ in range(20):
        middle = (low * high) ** 0.5
        pays = reward(achieved, (achieved + middle * axis).astype(achieved.dtype), info) == best
        low, high = (middle, high) if pays else (low, middle)
    if achieved.dtype.kind != "f":
        return max(float(int(low)), 0.5)
    if low < 10 * least or high == 1 / least:
        raise UsageError(
            "planner=graph spaces its nodes by the goal's tolerance, which this env's compute_reward does not show. "
            "Set planning.spacing to under half the thickness of a wall."
        )
    return float(f"{low:.3g}")


def stored_episodes(store: EpisodeStore) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each episode's achieved goals and actions, oldest first."""
    spans = {
        pair for steps in store.all_steps() for pair in zip(steps.first.tolist(), steps.last.tolist(), strict=True)
    }
    for first, last in sorted(spans):
        rows = store.read(np.arange(first, last + 1))
        yield rows[ACHIEVED_GOAL], rows[STEP_ACTION][:-1]


class Planner(FrontierExplorer):
    """Guides `model`, whose graph starts with the episodes of its dataset. `PlanningSettings` describes the rest."""

    def __init__(
        self, model: Any, spacing: float, max_nodes: int, lookahead: int, patience: int, check_layout: bool
    ) -> None:
        graph = GoalGraph(model.observation_space[ACHIEVED_GOAL].shape[0], spacing, max_nodes)
        super().__init__(Navigator(graph, lookahead, patience), model.n_envs, model.seed)
        self._model, self._check_layout, model.planner = model, check_layout, self
        self._next_test: int | None = LEAST_EPISODES  # It is None once the layout has been found to change.
        for achieved, _ in stored_episodes(model.demonstrations.store) if model.demonstrations else ():
            graph.add_episode(achieved)

    def _valid_goal(self, point: np.ndarray) -> np.ndarray:
        space = self._model.observation_space[ACHIEVED_GOAL]
        if space.dtype.kind == "f":
            return point
        if isinstance(space, spaces.MultiDiscrete):
            return point.round().clip(space.start, space.start + space.nvec - 1)
        return point.round().clip(getattr(space, "low", 0), getattr(space, "high", 1))

    def update(self, warn: Callable[[str], None]) -> None:
        """Takes in what the buffer has learnt from the last rollout, and stops planning if the layout changes."""
        buffer, graph = self._model.replay_buffer, self.navigator.graph
        self.navigator.trails.clear()  # Reports are to show the next evaluation's.
        self.navigator.copies = buffer.contract.facts.goal_copies
        if self._check_layout and self._next_test and self._next_test <= buffer.store.n_episodes:
            self._next_test = 2 * buffer.store.n_episodes
            episodes = list(deque(stored_episodes(buffer.store), TESTED_EPISODES))
            if isinstance(choices := self._model.action_space, spaces.Discrete):
                episodes = [(path, np.eye(choices.n)[actions[:, 0]]) for path, actions in episodes]
            if layout_changes(episodes, graph.spacing):
                warn(CHANGING_LAYOUT)
                self._stop()

    def _stop(self) -> None:
        """Leaves the policy to find its own way, for which hindsight must teach it far goals too."""
        graph = self.navigator.graph
        self.navigator.graph = GoalGraph(graph.points.shape[1], graph.spacing, graph.max_nodes)
        self._next_test = self._model.planner = self._model.replay_buffer.selection.horizon = None

    def logged(self) -> dict[str, float]:
        """The graph's size, for metrics.csv."""
        graph = self.navigator.graph
        return {
            "planner/nodes": len(graph.points),
            "planner/edges": len(graph.live_edges),
            "planner/spacing": graph.spacing,
        }

    def get_state(self) -> dict[str, Any]:
        """Its entry of a checkpoint."""
        return super().get_state() | {"next_test": self._next_test}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` gave."""
        super().set_state(state)
        self._next_test = state["next_test"]
        if not self._next_test:
            self._stop()
