"""Guided play: the episodes in which a searched controller explores in the policy's place."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from graphher_cli.algorithms.play_search import Hand, Result, Search
from graphher_cli.envs.outcomes import read_success
from graphher_cli.errors import UsageError
from graphher_cli.goals.relay import Share
from graphher_cli.scenes.controller import THERE, Controller, Parameters
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL, OBSERVATION, TASK, TASK_CHANGED

RECENT = 10  # episodes, over which the controller's and the policy's success are compared
HELD = (3, 12)  # A trial ends after a random number of decisions of success on end, in this range.
LONGEST_TURN = 60  # decisions. The episode then ends, since a stuck or fallen object would use up the rest of it.


@dataclass(frozen=True)
class Play:
    """The settings of guided play. A scene fills in all but the last five, and `scene.play` may give those.

    :param effector: the columns of `observation` that hold the fingertips' position, one for each axis of the goal.
    :param actions: the action that moves it along each axis.
    :param stride: how far a full action moves it in one decision, in the goal's units.
    :param tolerance: the distance from the goal that counts as success, in an env without a success flag.
    :param reversed_actions: those of `actions` that move it toward lower values.
    :param lag: the decisions by which it follows an action.
    :param vertical: which of three axes points up.
    :param grip_action: the action that works the fingers.
    :param grip_closes: the value of that action that closes them.
    :param turns: the observations show one of several objects at a time. Each object's turn is a trial.
    :param episodes: the first so many episodes of each task are all play.
    :param share: the share of later episodes that are play while the policy does no better. It falls to a third
        once the policy does, and with the policy's failures to zero.
    :param noise: the standard deviation of Gaussian noise on the controller's moves.
    :param low: the lowest position along each axis to which training may move the fingertips.
    :param high: the highest.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    effector: list[NonNegativeInt]
    actions: list[NonNegativeInt]
    stride: PositiveFloat
    tolerance: PositiveFloat
    reversed_actions: tuple[NonNegativeInt, ...] = ()
    lag: NonNegativeFloat = 0.0
    vertical: Literal[0, 1, 2] = 2
    grip_action: NonNegativeInt | None = None
    grip_closes: Literal[-1, 1] = -1
    turns: bool = False
    episodes: NonNegativeInt = 15
    share: Share = 0.75
    noise: NonNegativeFloat = 0.1
    low: list[float] | None = None
    high: list[float] | None = None

    def require_fit(self, observations: Any, actions: spaces.Space) -> None:
        """Raises `UsageError` unless the env has these columns and actions, and the bounds make a box."""
        leaves = observations.spaces if isinstance(observations, spaces.Dict) else {}
        sizes = {key: spaces.flatdim(leaves[key]) if key in leaves else 0 for key in (OBSERVATION, ACHIEVED_GOAL)}
        fits = sizes[ACHIEVED_GOAL] >= len(self.effector) == len(self.actions) in (2, 3)
        fits = fits and max(self.effector) < sizes[OBSERVATION]
        if not fits or max(*self.actions, self.grip_action or 0) >= spaces.flatdim(actions):
            raise UsageError("algo.play needs a column and an action for each axis of the goal. Let a scene set them.")
        if any(len(bound) != len(self.effector) for bound in self._box) or np.greater(*self._box).any():
            raise UsageError(f"scene.play.low and high need {len(self.effector)} values each, the lower ones in low.")

    @property
    def hand(self) -> Hand:
        """The kind of effector, which decides what the search tries."""
        return "flat" if len(self.effector) == 2 else "fist" if self.grip_action is None else "fingers"

    @property
    def _box(self) -> tuple[list[float], list[float]]:
        return self.low or [-np.inf] * len(self.effector), self.high or [np.inf] * len(self.effector)

    @property
    def _axes(self) -> list[int]:
        """The goal's axes, with the vertical one last."""
        return sorted(range(len(self.effector)), key=lambda axis: axis == self.vertical and len(self.effector) == 3)

    @property
    def _senses(self) -> np.ndarray:
        return np.where(np.isin(self.actions, self.reversed_actions), -1, 1)

    def positions(self, observation: Arrays, env: int) -> np.ndarray:
        """The (3, 3) positions of the fingertips, the object and the goal, as the controller takes them."""
        goals = [observation[key][env, : len(self.effector)] for key in (ACHIEVED_GOAL, DESIRED_GOAL)]
        positions = np.zeros((3, 3))
        positions[:, : len(self.effector)] = np.array([observation[OBSERVATION][env, self.effector], *goals])[
            :, self._axes
        ]
        return positions / self.stride

    def write(self, action: np.ndarray, move: np.ndarray, fingers: float) -> None:
        """Makes `action` that of a controller's move and fingers."""
        action[:] = 0
        action[self.actions] = move[np.argsort(self._axes)] * self._senses
        if self.grip_action is not None:
            action[self.grip_action] = np.clip(fingers, -1, 1) * self.grip_closes

    def confine(self, action: np.ndarray, position: np.ndarray, before: np.ndarray) -> None:
        """Limits `action`, so that fingertips that have just come from `before` stop within the bounds."""
        room = (np.array(self._box) - position - self.lag * (position - before)) / self.stride
        action[self.actions] = np.clip(action[self.actions] * self._senses, *room.clip(-1, 1)) * self._senses


@dataclass
class Episode:
    """One env's open episode, or the turn that it is in. Without a controller, the policy acts."""

    task: int
    controller: Controller | None
    fingertips: np.ndarray  # at the last decision, in the goal's units
    held: int
    distances: list[float] = field(default_factory=list)  # of the object from the controller's aim, at each decision
    way: float = 0.0  # the object's first distance from the goal
    successes: list[bool] = field(default_factory=list)

    def is_over(self, turns: bool) -> bool:
        """Whether it should end with this decision, since the rest would show nothing new."""
        if (controller := self.controller) is None:
            return turns and len(self.successes) >= LONGEST_TURN
        if controller.done and not any(self.successes[-1:]):
            return True
        if turns:  # A turn ends by itself once the hand has left, unless it is the last.
            return controller.done and controller.decisions > max(HELD)
        return sum(self.successes[-self.held :]) == self.held


@dataclass
class Record:
    """One task's search, and the last outcomes of the controller and of the policy."""

    search: Search = field(default_factory=Search)
    episodes: int = 0
    played: list[bool] = field(default_factory=list)
    own: list[bool] = field(default_factory=list)

    def share(self, play: Play) -> float:
        """The chance that the next episode is play."""
        if self.episodes < play.episodes or play.share == 1:
            return 1.0
        played, own = (sum(outcomes) / RECENT for outcomes in (self.played, self.own))
        return play.share * (1 - own) / (3 if own > played else 1)


class Player:
    """Decides who plays each episode, steers the controller's, and tells the searches how those went."""

    def __init__(self, play: Play) -> None:
        self.play = play
        self.records: dict[int, Record] = {}  # by task
        self.episodes: dict[int, Episode] = {}  # by env
        self.tally = [0, 0, 0]  # the episodes since the last log: all, the controller's, and its successes

    @property
    def steering(self) -> int:
        """The number of envs that are in the middle of an episode of play."""
        return sum(episode.controller is not None for episode in self.episodes.values())

    def steer(self, observation: Arrays, actions: np.ndarray) -> list[int]:
        """Overwrites the actions of the envs that are in play. Returns those whose episode ends with this action."""
        play, ending = self.play, []
        for env, action in enumerate(actions):
            fingertips = observation[OBSERVATION][env, play.effector]
            episode = self.episodes.get(env) or self._start(observation, env, fingertips)
            if controller := episode.controller:
                effector, item, goal = play.positions(observation, env)
                move, fingers = controller(effector, item, goal)
                play.write(action, move + np.random.normal(0, play.noise, 3), fingers)
                if len(episode.successes) == 1:  # Objects may settle in the first step.
                    episode.way, episode.distances = float(np.linalg.norm(goal - item)), []
                episode.distances.append(float(np.linalg.norm(controller.parameters.aim(goal) - item)))
            if episode.is_over(play.turns):
                ending.append(env)
            if play.low or play.high:
                play.confine(action, fingertips, episode.fingertips)
            episode.fingertips = fingertips
        return ending

    def _start(self, observation: Arrays, env: int, fingertips: np.ndarray) -> Episode:
        task = int(observation[TASK][env].item()) if TASK in observation else 0
        record = self.records.setdefault(task, Record())
        self.episodes[env] = self._trial(task, np.random.random() < record.share(self.play), fingertips)
        record.episodes += 1
        return self.episodes[env]

    def _trial(self, task: int, is_play: bool, fingertips: np.ndarray) -> Episode:
        play, controller = self.play, None
        if is_play:
            parameters = self.records[task].search.ask(play.hand)
            controller = Controller(parameters, 0.85 * play.lag, play.hand == "flat", play.turns)
        return Episode(task, controller, fingertips, np.random.randint(*HELD))

    def observe(self, observation: Arrays, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Takes in the result of a vector env's step."""
        for env, info in enumerate(infos):
            episode = self.episodes[env]
            success = None if self.play.turns else read_success(info)  # The env's flag is for all objects.
            if success is None:
                last = info.get("terminal_observation") or {key: values[env] for key, values in observation.items()}
                success = bool(np.linalg.norm(last[ACHIEVED_GOAL] - last[DESIRED_GOAL]) <= self.play.tolerance)
            if self.play.turns and info.get(TASK_CHANGED) and not (success or dones[env]):
                self._tell(episode)
                self.episodes[env] = self._trial(episode.task, episode.controller is not None, episode.fingertips)
                continue
            episode.successes.append(success)
            if dones[env]:
                self._tell(episode, None if self.play.turns else float(rewards[env]))
                self._count(self.episodes.pop(env))

    def _tell(self, episode: Episode, reward: float | None = None) -> None:
        """Tells the search of a trial. A turn has no `reward`, since the env's also counts the other objects."""
        if episode.controller is None or not episode.successes:
            return
        distances, success = episode.distances, episode.successes[-1]
        first = distances[0]
        progress = (first - (min(distances) + distances[-1]) / 2) / max(first, episode.way, THERE)
        progress = max(progress, 0) + 0.1 * (np.ptp(distances) > THERE)  # Any motion is a start.
        reward = success if reward is None else reward
        result = Result(progress, episode.controller.has_lifted, any(episode.successes), success, reward)
        self.records[episode.task].search.tell(episode.controller.parameters, result)

    def _count(self, episode: Episode) -> None:
        record, success = self.records[episode.task], episode.successes[-1]
        self.tally[0] += 1
        if episode.controller is None:
            record.own = [*record.own, success][-RECENT:]
        else:
            record.played = [*record.played, success][-RECENT:]
            self.tally[1:] = self.tally[1] + 1, self.tally[2] + success

    def diagnostics(self) -> dict[str, float]:
        """The share of the episodes since the last call that were play, and the share of those that succeeded."""
        (episodes, played, succeeded), self.tally = self.tally, [0, 0, 0]
        shares = {"play/share": (played, episodes), "play/success_rate": (succeeded, played)}
        return {name: part / whole for name, (part, whole) in shares.items() if whole}

    def get_state(self) -> dict[str, Any]:
        """All that it has learnt, and its open episodes, as plain data."""
        records = [[task, dataclasses.asdict(record)] for task, record in self.records.items()]
        episodes: list[Any] = [[env, dataclasses.asdict(episode)] for env, episode in self.episodes.items()]
        for _, episode in episodes:
            if controller := episode["controller"]:
                controller["parameters"] = list(map(float, controller["parameters"]))
        return {"records": records, "episodes": episodes, "tally": list(self.tally)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` gave."""
        self.records = {task: Record(**one | {"search": Search(**one["search"])}) for task, one in state["records"]}
        self.episodes, self.tally = {}, list(state["tally"])
        for env, episode in state["episodes"]:
            if controller := episode["controller"]:
                controller = Controller(**controller | {"parameters": Parameters(*controller["parameters"])})
            self.episodes[env] = Episode(**episode | {"controller": controller})
