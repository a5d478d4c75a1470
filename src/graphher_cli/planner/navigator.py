"""Leads a policy to a far goal, by showing it waypoints in the place of that goal."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.goals.copies import GoalCopy, rewrite_copies
from graphher_cli.planner.graph import MAX_FAILURES, GoalGraph, Place, Point
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL

ROUTES = "planner/routes"  # The key in the state that `predict` passes on.
KEPT_TRAILS, TRAIL_LENGTH = 10, 2000


@dataclass
class Route:
    """One episode's way to a goal. It holds only plain data and arrays, so that a checkpoint can store it."""

    place: Place | None = None
    goal: Point = ()  # It is empty until the route is planned.
    target: int = -1  # the node nearest to the goal, of those that can be reached
    costs: np.ndarray = field(default_factory=lambda: np.empty(0))
    following: np.ndarray = field(default_factory=lambda: np.empty(0))
    furthest: int = -1  # the node nearest to the target, of those that it has been at
    waited: int = 0  # the steps since it got there
    avoided: list[tuple[int, int]] = field(default_factory=list)  # the edges that have failed in this episode
    trail: list[Point] = field(default_factory=list)

    def failed_edge(self, patience: int) -> tuple[int, int] | None:
        """The edge that the policy has not got along in so many steps, if there is one."""
        if self.waited < patience or self.furthest == self.target:
            return None
        return self.furthest, int(self.following[self.furthest])


@dataclass
class Navigator:
    """A graph, and how to follow it. `PlanningSettings` describes `lookahead` and `patience`."""

    graph: GoalGraph
    lookahead: int
    patience: int
    copies: list[GoalCopy] = field(default_factory=list)  # the other columns of an observation that hold its goal
    trails: list[list[Point]] = field(default_factory=list)  # the first episodes that `guide` has led, for reports

    def guide(self, observations: Arrays, state: dict[str, Any], starts: np.ndarray) -> Arrays:
        """A batch with waypoints as its goals. It keeps each row's route in `state`, and never changes the graph."""
        if not len(self.graph.points):
            return observations
        routes = state[ROUTES] = dict(state.get(ROUTES, {}))
        waypoints = []
        for row, (position, goal) in enumerate(positions_and_goals(observations)):
            if starts[row] or row not in routes:
                routes[row] = Route()
                if len(self.trails) < KEPT_TRAILS:
                    self.trails.append(routes[row].trail)
            route = routes[row]
            last, route.place = route.place, self.graph.locate(position, route.place)
            if route.place is not last and len(route.trail) < TRAIL_LENGTH:
                route.trail.append(position)
            waypoints.append(self.waypoint(route, goal))
        return self.with_goals(observations, waypoints)

    def with_goals(self, observations: Arrays, goals: list[Point]) -> Arrays:
        """A copy of a batch that has other desired goals."""
        changed = {key: observations[key].copy() for key, *_ in self.copies}
        observations = observations | changed | {DESIRED_GOAL: np.array(goals, observations[DESIRED_GOAL].dtype)}
        if self.copies:
            rewrite_copies(self.copies, observations.__getitem__)
        return observations

    def waypoint(self, route: Route, goal: Point) -> Point:
        """The point to aim at in this step."""
        assert route.place is not None
        here = route.place[1]
        if math.dist(route.place[0], goal) < self.graph.spacing:
            route.waited = 0
        if failed := route.failed_edge(self.patience):
            route.avoided.append(failed)
        if failed or not route.goal or math.dist(goal, route.goal) > self.graph.spacing / 2:
            self.plan(route, goal)
        if here >= len(route.costs):  # The node is newer than the route.
            here = route.furthest
        elif route.costs[here] == math.inf:
            self.plan(route, goal)
        route.waited += 1
        if route.costs[here] < route.costs[route.furthest]:
            route.furthest, route.waited = here, 0
        if route.following[here] == route.target:
            return goal
        # A waypoint may lie round a corner, so a policy that is held up gets a nearer one.
        for _ in range(self.lookahead if 2 * route.waited < self.patience else 1):
            here = route.following[here]
        return self.graph.points[here]

    def plan(self, route: Route, goal: Point) -> None:
        """Finds the way to the node that is nearest to `goal`, of those that the route's place leads to."""
        assert route.place is not None
        graph, here = self.graph, route.place[1]
        target = int(graph.tree.query(goal)[1])
        if (paths := graph.paths_to(target, route.avoided)).costs[here] == math.inf:
            gaps = np.linalg.norm(graph.points - goal, axis=1)
            target = int(np.where(np.isfinite(graph.costs_from(here)), gaps, math.inf).argmin())
            paths = graph.paths_to(target, route.avoided)
        route.costs, route.following = paths
        route.goal, route.target, route.furthest, route.waited = goal, target, here, 0

    def exported(self, env_pieces: list[str]) -> str:
        """The graph as JSON, for a program that finds the waypoints itself."""
        if env_pieces or self.copies:
            cause = "pipeline.env may change the goals" if env_pieces else "the observation holds copies of the goal"
            raise UsageError(
                f"Cannot export this policy with its graph: {cause}, so a node cannot simply be given as desired_goal. "
                "Act through graphher_cli.load(run).controller()."
            )
        graph = self.graph
        costs = graph.edge_costs()[graph.failures < MAX_FAILURES]
        arrays = {"points": graph.points, "edges": graph.live_edges, "costs": costs}
        return json.dumps({name: values.tolist() for name, values in arrays.items()} | {"lookahead": self.lookahead})

    def get_state(self) -> dict[str, Any]:
        """A copy of all that it holds, as plain data and arrays."""
        trails = [np.array(trail) for trail in self.trails]
        return vars(self) | {"graph": self.graph.get_state(), "copies": list(self.copies), "trails": trails}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The navigator that `get_state` described, without its trails."""
        return cls(GoalGraph.from_state(state["graph"]), state["lookahead"], state["patience"], state["copies"])


def positions_and_goals(observations: Arrays) -> Any:
    """Each row's two goals as lists, on which single steps are much faster than on arrays."""
    return zip(observations[ACHIEVED_GOAL].tolist(), observations[DESIRED_GOAL].tolist(), strict=True)
