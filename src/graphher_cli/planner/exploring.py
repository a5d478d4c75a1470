"""The goals that a policy is given while it trains: waypoints to the env's goal, or to the graph's frontier."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphher_cli.planner.graph import Point, kd_tree
from graphher_cli.planner.navigator import Navigator, Route, positions_and_goals
from graphher_cli.spaces.codec import Arrays

GOAL_SHARE = 0.5  # The other episodes explore even if their goal is on the graph, and so find shorter ways.
REACH = 2.0  # In spacings: how far beyond a node a probe gets, and so how near a goal counts as on the graph.
CANDIDATES = 64  # Each probe is the best of so many random ones.
PROBE_COST = 6.0  # A probe takes about as long as a trip of so many spacings.
GREED = 4  # A probe is worth its distance from all that is known, to this power.


@dataclass
class Trip(Route):
    """A part of a training episode: a route to a node, and then a probe, which heads straight for a point beyond it."""

    seeks_goal: bool = False
    start: Point = ()  # of the probe
    end: Point = ()
    gap: float | None = None  # the least distance from `end` so far, once the probe has begun


class FrontierExplorer:
    """Grows a navigator's graph from the training envs' steps, and chooses their waypoints.

    A wall looks as empty as an open passage does, so it also remembers where it has probed.
    """

    def __init__(self, navigator: Navigator, n_envs: int, seed: int) -> None:
        self.navigator = navigator
        self.rng = np.random.default_rng(seed)
        self.trips = [Trip() for _ in range(n_envs)]
        self.probed = np.empty((0, navigator.graph.points.shape[1]))

    def guide(self, observations: Arrays, starts: np.ndarray) -> Arrays:
        """The envs' observations, with waypoints as their goals. `starts` marks the first steps of episodes."""
        navigator, graph = self.navigator, self.navigator.graph
        if graph.keep_bounded():  # The nodes have new numbers.
            self.trips = [Trip(seeks_goal=trip.seeks_goal) for trip in self.trips]
        waypoints = []
        for env, (position, goal) in enumerate(positions_and_goals(observations)):
            trip = Trip(seeks_goal=self.rng.random() < GOAL_SHARE) if starts[env] else self.trips[env]
            trip.place = graph.locate(position, trip.place, grow=True)
            if failed := trip.failed_edge(navigator.patience):
                graph.fail(*failed)
            if failed or not trip.end or self._probe_is_over(trip, position):
                trip = self._next_trip(trip, goal)
            if trip.gap is None:
                waypoint = navigator.waypoint(trip, trip.start)
                if trip.following[trip.furthest] == trip.target:
                    trip.gap = math.inf
            waypoints.append(waypoint if trip.gap is None else trip.end)
            self.trips[env] = trip
        return navigator.with_goals(observations, waypoints)

    def _probe_is_over(self, trip: Trip, position: Point) -> bool:
        """Whether it has arrived or has stalled. At the env's goal it stays until it stalls, to learn to stop."""
        if trip.gap is None:
            return False
        spacing, gap = self.navigator.graph.spacing, math.dist(position, trip.end)
        trip.gap, trip.waited = (gap, 0) if gap < trip.gap - spacing / 4 else (trip.gap, trip.waited + 1)
        return 2 * trip.waited >= self.navigator.patience or (gap < spacing and trip.start != trip.end)

    def _next_trip(self, last: Trip, goal: Point) -> Trip:
        """A trip to the goal, or to the probe that promises the most for its time."""
        assert last.place is not None
        graph = self.navigator.graph
        costs = graph.costs_from(last.place[1]) / graph.spacing + PROBE_COST
        seeks_goal = last.seeks_goal and not (last.gap is not None and last.start == last.end)
        gap, nearest = graph.tree.query(goal)
        if seeks_goal and gap <= REACH * graph.spacing and costs[nearest] < math.inf:
            return Trip(last.place, seeks_goal=True, start=goal, end=goal)
        reached = np.flatnonzero(costs < math.inf)
        odds = 1 / costs[reached] + 1 / (len(costs) - reached + PROBE_COST)  # Near nodes and new ones are favoured.
        nodes = self.rng.choice(reached, CANDIDATES, p=odds / odds.sum())
        starts, ways = graph.points[nodes], self.rng.normal(size=(CANDIDATES, len(goal)))
        ways *= graph.spacing / np.linalg.norm(ways, axis=1, keepdims=True)
        known = kd_tree(np.vstack([graph.points[reached], self.probed]))
        best = (known.query(starts + REACH * ways)[0] ** GREED / costs[nodes]).argmax()
        start, way = starts[best], ways[best]
        self.probed = np.vstack([self.probed, start + REACH * way])[-graph.max_nodes :]
        end = self._valid_goal(start + (REACH + 1) * way)  # It aims further, since a policy stops short of its goal.
        return Trip(last.place, seeks_goal=seeks_goal, start=start.tolist(), end=end.tolist())

    def _valid_goal(self, point: np.ndarray) -> np.ndarray:
        """The nearest point that the policy can be given as a goal."""
        return point

    def get_state(self) -> dict[str, Any]:
        """Its own state and the navigator's, as plain data and arrays."""
        own = {"rng": self.rng.bit_generator.state, "probed": self.probed}
        return own | {"navigator": self.navigator.get_state(), "trips": [dict(vars(trip)) for trip in self.trips]}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` gave."""
        vars(self.navigator).update(vars(Navigator.from_state(state["navigator"])))
        self.rng.bit_generator.state, self.probed = state["rng"], state["probed"]
        self.trips = [Trip(**trip) for trip in state["trips"]]
