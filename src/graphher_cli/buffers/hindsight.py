"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections import Counter
from typing import Any, Literal, Self

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.buffers.replay import EpisodeReplayBuffer
from graphher_cli.buffers.unnormalising import raw_last_observation
from graphher_cli.envs.outcomes import find_success_key, read_flag
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError
from graphher_cli.goals.calls import Steps
from graphher_cli.goals.contract import GoalContract
from graphher_cli.goals.functions import Goals, goal_functions, require_goal_keys
from graphher_cli.goals.leaks import GoalLeaks
from graphher_cli.goals.objects import Objects
from graphher_cli.goals.relabelling import Relabeller
from graphher_cli.goals.relay import Relay, Share
from graphher_cli.goals.returns import ENDS_AT_GOAL, GOES_ON, Transitions
from graphher_cli.goals.selection import GoalSelection, Strategy
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import Batch, NodeRows
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    CLINGING,
    COUNTS,
    DISTURBANCE,
    EXTRA_REWARD,
    FIXED,
    FOCUS_MOVED,
    GOAL_KEYS,
    STEP_ENDING,
    STEP_REWARD,
)

STILL_DISTANCE = 1e-3


class HindsightReplayBuffer(EpisodeReplayBuffer, HerReplayBuffer):
    """Takes the place of SB3's `HerReplayBuffer`, with the same arguments and these:

    :param goal_selection_strategy: future, final, episode, random or actual; or a mapping to weights.
    :param horizon: how many steps ahead a future goal may lie.
    :param n_steps: the length of n-step returns; above 1 it needs `gamma`.
    :param relabel: "sample" draws new goals for every batch; "episode_end" fixes them once.
    :param priority_share: the share of each batch that is drawn by how far the episode's goal moved.
    :param priority_cap: the distance beyond which an episode gains no more priority.
    :param ends_on_success: overrules what the env's real steps show.
    :param keep_extra_reward: adds `reward - compute_reward(...)` of the real step to relabelled rewards.
    :param success_key: the info key that marks success, if it is neither `is_success` nor `success`.
    :param still_distance: an achieved goal that stays this close to its start has not moved.
    :param relay: a helper task that takes a share of each batch and guides exploration.
    :param goal_parts: lists of indices along the goal's first axis. Each relabelled row replaces one, at random.
    :param objects: relabels the goals of several objects apart, or gives credit for each.
    """

    part_length = None  # Goals come from the whole episode, so it cannot be stored in parts.
    # Pickles of format 1 may lack these.
    still_distance = STILL_DISTANCE
    relay: Relay | None = None
    goal_parts: list[list[int]] | None = None
    objects = Objects()

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | gymnasium.Env | None = None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: NonNegativeInt = 4,
        goal_selection_strategy: Strategy = "future",
        copy_info_dict: bool = False,
        *,
        horizon: PositiveInt | None = None,
        n_steps: PositiveInt = 1,
        gamma: float | None = None,
        relabel: Literal["sample", "episode_end"] = "sample",
        priority_share: Share = 0.0,
        priority_cap: PositiveFloat | None = None,
        ends_on_success: bool | None = None,
        keep_extra_reward: bool = False,
        success_key: str | None = None,
        still_distance: NonNegativeFloat = STILL_DISTANCE,
        relay: Relay | None = None,
        goal_parts: list[list[int]] | None = None,
        objects: Objects | None = None,
    ) -> None:
        require_goal_keys(observation_space)
        if relabel not in ("sample", "episode_end"):
            raise UsageError(f"relabel must be 'sample' or 'episode_end', not {relabel!r}.")
        if n_sampled_goal < 0 or not 0 <= priority_share <= 1:
            raise UsageError("n_sampled_goal must be 0 or more, and priority_share between 0 and 1.")
        if relay is not None:
            relay.require_fit(observation_space)
        if goal_parts is not None:
            _require_valid_parts(goal_parts, observation_space[ACHIEVED_GOAL], relabel)
        if objects is not None:
            objects.require_fit(observation_space[ACHIEVED_GOAL])
            if objects.relabel_apart and relabel != "sample":
                raise UsageError("objects.relabel_apart needs relabel=sample, since episode_end stores whole goals.")
            self.objects = objects
        if self.objects.credit_within:  # What is left of the learner's reward is the cost of a disturbance.
            ends_on_success, keep_extra_reward = False, True
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = n_sampled_goal / (n_sampled_goal + 1)
        self.relay = relay
        self.goal_parts = goal_parts
        self.selection = GoalSelection(goal_selection_strategy, horizon)
        self.copy_info_dict = copy_info_dict
        self.still_distance = still_distance
        self.priority_share, self.priority_cap = priority_share, priority_cap
        self.contract = GoalContract(None, ends_on_success, keep_extra_reward, success_key)
        self._fixed = relabel == "episode_end" and n_sampled_goal > 0
        self._per_node = isinstance(observation_space[ACHIEVED_GOAL], NodeRows)
        self._tally: Counter[str] = Counter()
        self._leaks = GoalLeaks(observation_space)
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, n_steps, gamma,
        )  # fmt: skip
        self.env = None
        if env is not None:
            self.set_env(env)

    def set_env(self, env: Any) -> None:
        """Sets the env whose `compute_reward` relabels; it need not be one that is training."""
        self.env = env
        self._refresh_functions()
        self.contract.witness = None

    def check_env(self, env: gymnasium.Env) -> None:
        """Ends the check of `env` that its first episodes began. It resets the env, but takes no step."""
        if not self.contract.facts.reward_follows_goal:
            raise UsageError(
                "compute_reward gives the same reward whether or not the goal is reached, so hindsight has "
                "nothing to learn from. Compute it from its two goal arguments, not from the env's state or info."
            )

    def with_store(self, store: EpisodeStore) -> Self:
        """As the base class's. The view shares the goal contract, and its episodes stay out of the diagnostics."""
        view = super().with_store(store)
        view._tally = Counter()
        return view

    def _step_leaves(self) -> dict[str, spaces.Space]:
        leaves = super()._step_leaves() | {EXTRA_REWARD: spaces.Box(0, 1, ())}
        if self._fixed:
            for key, dtype in zip(FIXED, (np.int64, np.float32, np.bool_, np.int32), strict=True):
                leaves[key] = spaces.Box(0, 1, (self.n_sampled_goal,), dtype)
        return leaves

    def _next_state(self, next_obs: Arrays, env: int, info: dict[str, Any]) -> Arrays:
        if isinstance(self.env, VecEnv) and (raw := raw_last_observation(self.env, env, info)) is not None:
            next_obs, env = {key: np.array([raw[key]], values.dtype) for key, values in next_obs.items()}, 0
        return super()._next_state(next_obs, env, info)

    def _kept_info(self, reached: Arrays, info: dict[str, Any]) -> dict[str, Any]:
        info = {key: value for key, value in info.items() if key != "terminal_observation"}
        if self.contract.watching:
            self._refresh_functions()
        counts = reached[COUNTS][:, 0] if self._per_node else None
        achieved, desired = (Goals(reached[key], counts) for key in GOAL_KEYS)
        kept = self.contract.observe_step(achieved, desired, info)
        return snapshot(info if self.copy_info_dict else kept)  # The env may update its info in place.

    def _refresh_functions(self) -> None:
        """The goal functions run on a copy of the env, which falls behind as the env moves on."""
        if self.objects.credit_within:
            self.contract.functions = self.objects.goal_functions(self._observations[ACHIEVED_GOAL])
        elif self.env is not None:
            self.contract.functions = goal_functions(self.env)

    def _leaves_task(self, next_obs: Arrays, env: int) -> bool:
        return FOCUS_MOVED in next_obs and bool(next_obs[FOCUS_MOVED][env, 0])

    @property
    def _costs_clinging(self) -> bool:
        return bool(self.objects.credit_within) and CLINGING in self._observations.spaces

    def _give_credit(self, columns: Arrays, infos: list[dict[str, Any]]) -> None:
        """Puts the learner's rewards in the place of an episode's own.

        The env's success is a looser test than the learner's, so it counts as a time-out. Any other ending keeps its
        penalty.
        """
        steps, last_info = episode_steps(columns, infos, self._per_node), infos[-1]
        rewards = self.objects.rewards(steps.achieved, steps.desired)
        rewards -= columns[DISTURBANCE][1:, 0] if DISTURBANCE in columns else 0
        key = self.contract.facts.success_key or find_success_key(last_info)
        if key and read_flag(last_info, key):
            columns[STEP_ENDING][-1] = GOES_ON
        ended = columns[STEP_ENDING] != GOES_ON
        columns[STEP_REWARD] = np.where(ended, np.minimum(rewards, columns[STEP_REWARD]), rewards)

    def _store_episode(self, columns: Arrays, infos: list[dict[str, Any]]) -> None:
        self._refresh_functions()
        self._leaks.observe(columns)
        if self.objects.credit_within:
            self._give_credit(columns, infos)
            infos = [{} for _ in infos]  # The env's success flag says nothing of the learner's reward.
        columns[EXTRA_REWARD], ended_at_goal = self.contract.observe(episode_steps(columns, infos, self._per_node))
        columns[STEP_ENDING][ended_at_goal] = ENDS_AT_GOAL
        if self._costs_clinging:
            at_goal = self.objects.rewards(*episode_steps(columns, infos, self._per_node)[:2]) == 0
            columns[STEP_REWARD] -= at_goal * columns[CLINGING][1:, 0]

        distance = _distance_moved(Goals(columns[ACHIEVED_GOAL], columns[COUNTS][:, 0] if self._per_node else None))
        self._tally.update(episodes=1, still=distance <= self.still_distance)
        priority = min(distance, self.priority_cap or np.inf) if distance > self.still_distance else 0.0
        kept = infos if self.copy_info_dict else None
        if kept is None and self.contract.facts.info_keys:
            kept = [self.contract.needed(info) for info in infos]
        episode = self.store.append(columns, len(infos), priority, kept)
        if self._fixed:
            for key, values in self._relabeller().fix(episode, self.n_sampled_goal).items():
                self.store.table.put(episode.rows, key, values)

    def _relabeller(self) -> Relabeller:
        return Relabeller(
            self.store, self.selection, self.contract, self._rng, self.n_steps, self.gamma, self._per_node,
            self.goal_parts, self.objects, self._costs_clinging,
        )  # fmt: skip

    def _draw_transitions(self, count: int) -> Transitions:
        relabeller = self._relabeller()
        draw = self.store.draw(count, self._rng, self.priority_share)
        chosen = (self._rng.random(count) < self.her_ratio).nonzero()[0]
        batch, chosen = relabeller.relabel(draw, chosen, fixed=self._fixed)

        # A relabelled row counts as rewarded if it beats as many steps of the worst reward.
        worst = self.contract.facts.reward_range[0]
        if self.n_steps > 1:
            worst = worst * np.cumsum(self.gamma ** np.arange(self.n_steps))[batch.returns.steps[chosen] - 1]
        self._tally["rows"] += count
        self._tally["relabelled"] += len(chosen)
        self._tally["rewarded"] += int(np.count_nonzero(batch.returns.rewards[chosen] > worst + 1e-5))

        if self.relay is not None:
            self.relay.relabel(relabeller, draw, batch, self.her_ratio)
        return batch

    def exploration_task(self, batch: Batch) -> Batch:
        """The observations to choose exploring actions for. A relay sets its helper task in some of them."""
        return batch if self.relay is None else self.relay.guide(batch, self._rng)

    def diagnostics(self) -> dict[str, float]:
        """The shares of relabelled rows, of rewarded ones among them, and of still episodes, since the last call."""
        tally, self._tally = self._tally, Counter()
        shares = {
            "her/relabelled_share": ("relabelled", "rows"),
            "her/rewarded_share": ("rewarded", "relabelled"),
            "her/unmoved_episode_share": ("still", "episodes"),
        }
        return {name: tally[part] / tally[whole] for name, (part, whole) in shares.items() if tally[whole]}

    def get_state(self) -> dict[str, Any]:
        """Everything that the buffer holds and that its contract has learnt."""
        return super().get_state() | {"contract": self.contract.get_state(), "tally": dict(self._tally)}

    def set_state(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Restores what `get_state` gave. With `consume`, the rows are moved out of `state`."""
        super().set_state(state, consume=consume)
        self.contract.set_state(state["contract"])
        self._tally = Counter(state["tally"])


def episode_steps(columns: Arrays, infos: list[dict[str, Any]], per_node: bool) -> Steps:
    """The steps of an episode's columns, as the goal functions judge them."""
    counts = columns[COUNTS][:, 0] if per_node else None
    achieved, desired = (Goals(columns[key], counts) for key in GOAL_KEYS)
    before, after = np.arange(len(infos)), np.arange(1, len(infos) + 1)
    if counts is not None:  # A step that changes the node count is judged by the goal after it.
        before = np.where(counts[before] == counts[after], before, after)
    terminated = columns[STEP_ENDING] != GOES_ON
    # With handle_timeout_termination off, a time-out is stored as an ending, but the env did not terminate.
    terminated[-1] &= not infos[-1].get("TimeLimit.truncated", False)
    goals = achieved.take(after), desired.take(before), desired.take(after)
    return Steps(*goals, columns[STEP_REWARD], terminated, infos)


def _require_valid_parts(parts: list[list[int]], goal: spaces.Space, relabel: str) -> None:
    size = goal.shape[0] if goal.shape else 0
    if not parts or not all(part and set(part) <= set(range(size)) for part in parts):
        raise UsageError(f"goal_parts must be lists of indices into the goal's first axis, whose size is {size}.")
    if relabel != "sample":
        raise UsageError("goal_parts needs relabel=sample, since episode_end stores whole goals.")


def _distance_moved(achieved: Goals) -> float:
    """The furthest that the achieved goal got from where it started."""
    if achieved.counts is not None:
        achieved = achieved.take(np.flatnonzero(achieved.counts == achieved.counts[0]))
    count = len(achieved.values if achieved.counts is None else achieved.counts)
    path = achieved.values.reshape(count, -1).astype(float)
    return float(np.linalg.norm(path - path[0], axis=1).max())
