"""Hindsight experience replay (Andrychowicz et al., 2017)."""

import copy
import itertools
from collections import Counter
from typing import Any, Literal, Self

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from graphher_cli.buffers.episodes import Draw, EpisodeStore
from graphher_cli.buffers.replay import EpisodeReplayBuffer, require_in_bounds
from graphher_cli.buffers.samplers import GoalSelection, HindsightSampler, Strategy, Transitions
from graphher_cli.buffers.table import cut
from graphher_cli.buffers.vec_normalize import LAST, raw_last_observation
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError
from graphher_cli.goals import copies
from graphher_cli.goals.contract import GoalContract
from graphher_cli.goals.functions import Goals, require_goal_keys
from graphher_cli.goals.relay import Relay, Share
from graphher_cli.goals.rewards import Objects, Rewards
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import NodeRows
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    COUNTS,
    DESIRED_GOAL,
    EXEMPLARY,
    FIXED,
    GOAL_KEYS,
    HELPER,
    HINDSIGHT,
    STEP_REWARD,
    TASK_CHANGED,
    TASK_INDEX,
)

SEARCHED_ROWS = 256  # The stored rows in which copies of the goal are looked for.


class HindsightReplayBuffer(EpisodeReplayBuffer, HerReplayBuffer):
    """Takes the place of SB3's `HerReplayBuffer`. It has the same arguments, and more.

    :param n_sampled_goal: the number of relabelled transitions for each real one.
    :param goal_selection_strategy: `future`, `final`, `episode`, `random` or `actual`; or these with weights.
    :param copy_info_dict: stores each step's whole info, and not just the keys that the goal functions need.
    :param handle_timeout_termination: bootstraps the value of a step that timed out.
    :param horizon: how many steps ahead a future goal may lie.
    :param n_steps: the length of n-step returns; above 1 it needs `gamma`.
    :param gamma: the algorithm's discount, which also sets the cost of ending early. It defaults to SB3's 0.99.
    :param relabel: `sample` draws new goals for every batch; `episode_end` fixes them when the episode ends.
    :param priority_share: the share of each batch that favours episodes whose achieved goal moved far.
    :param priority_cap: the distance beyond which an episode gains no more priority.
    :param success_priority: an episode that ends in success gains this many times its priority.
    :param ends_on_success: whether reaching the goal ends an episode. Unset, it is inferred from real steps.
    :param keep_extra_reward: accepts a reward term that `compute_reward` lacks, and adds it under every goal.
    :param success_key: the info key that marks success, if it is neither `is_success` nor `success`.
    :param still_distance: an achieved goal that stays this close to its start has not moved, and gets no priority.
    :param relay: a helper task that takes a share of each batch and guides exploration.
    :param goal_parts: lists of indices along the goal's first axis. Each relabelled row replaces one, at random.
    :param objects: relabels the goals of several objects apart, or gives credit for each.
    :param jitter_share: the share of hindsight goals that are moved a little, so that near misses are learnt from.
    """

    success_priority = jitter_share = 0.0
    marks_successes = False  # Whether batches have the key `exemplary`. An algorithm that imitates sets it.
    part_length = None  # Goals come from the whole episode, so it cannot be stored in parts.
    _built = (*EpisodeReplayBuffer._built, "env", "reward_model", "selection", "_tally")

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
        success_priority: NonNegativeFloat = 0.0,
        ends_on_success: bool | None = None,
        keep_extra_reward: bool = False,
        success_key: str | None = None,
        still_distance: NonNegativeFloat = 1e-3,
        relay: Relay | None = None,
        goal_parts: list[list[int]] | None = None,
        objects: Objects | None = None,
        jitter_share: Share = 0.0,
    ) -> None:
        require_goal_keys(observation_space)
        require_in_bounds(
            HindsightReplayBuffer, n_sampled_goal=n_sampled_goal, horizon=horizon, relabel=relabel,
            priority_share=priority_share, priority_cap=priority_cap, still_distance=still_distance,
        )  # fmt: skip
        if relay is not None:
            relay.require_fit(observation_space, action_space)
        if goal_parts is not None:
            _require_valid_parts(goal_parts, observation_space[ACHIEVED_GOAL], relabel)
        if objects is not None:
            objects.require_fit(observation_space[ACHIEVED_GOAL])
            if objects.relabel_apart and relabel != "sample":
                raise UsageError("objects.relabel_apart needs relabel=sample, since episode_end stores whole goals.")
        goal = observation_space[ACHIEVED_GOAL]
        if jitter_share and (type(goal) is not spaces.Box or goal.dtype.kind != "f" or len(goal.shape) != 1):
            raise UsageError("buffer.jitter_share needs goals that are one vector of floats. Set it to 0.")
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, n_sampled_goal / (n_sampled_goal + 1)
        self.goal_selection_strategy: Any = goal_selection_strategy
        self.horizon, self.relabel, self.goal_parts = horizon, relabel, goal_parts
        self.priority_share, self.priority_cap, self.still_distance = priority_share, priority_cap, still_distance
        self.success_priority, self.jitter_share = success_priority, jitter_share
        self.ends_on_success, self.keep_extra_reward, self.success_key = ends_on_success, keep_extra_reward, success_key
        self.relay, self.objects, self.copy_info_dict = relay, objects or Objects(), copy_info_dict
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, n_steps, gamma,
        )  # fmt: skip
        if env is not None:
            self.set_env(env)

    def _build(self, seed: int) -> None:
        contract = GoalContract(None, self.ends_on_success, self.keep_extra_reward, self.success_key)
        if self.objects.credit_within:  # Objects must stay at their goals, and shaping costs count under any goal.
            contract = GoalContract(None, ends_on_success=False, keep_extra_reward=True, success_key=self.success_key)
        helpers = () if self.relay is None else (self.relay,)
        self.reward_model = Rewards(contract, self.observation_space[ACHIEVED_GOAL], self.objects, helpers, self.gamma)
        self.selection = GoalSelection(self.goal_selection_strategy, self.horizon)
        self.env = None
        self._tally: Counter[str] = Counter()
        super()._build(seed)

    @property
    def contract(self) -> GoalContract:
        """What real steps have shown of the env's goal functions."""
        return self.reward_model.contract

    @contract.setter
    def contract(self, contract: GoalContract) -> None:
        self.reward_model.contract = contract

    @property
    def _fixes_goals(self) -> bool:
        return self.relabel == "episode_end" and self.n_sampled_goal > 0

    @property
    def sampler(self) -> HindsightSampler:
        """What `sample` draws with. `dataclasses.replace` makes one with other goals."""
        return HindsightSampler(
            self.store, self.rng, self.n_steps, self.gamma, self.reward_model, self.selection, self.her_ratio,
            self.priority_share, self.goal_parts, self._fixes_goals, self.marks_successes, self._tally,
            self.jitter_share,
        )  # fmt: skip

    def set_env(self, env: Any) -> None:
        """Sets the env whose `compute_reward` relabels; it need not be one that is training."""
        self.env = env
        self.reward_model.follow(env)
        self.contract.reference = None

    def check_env(self, env: gymnasium.Env) -> None:
        """Refuses goal functions that hindsight cannot use, once some episodes are stored. It only resets `env`."""
        if not self.contract.facts.reward_follows_goal:
            raise UsageError(
                "compute_reward gives the same reward whether or not the goal is reached, so hindsight has "
                "nothing to learn from. Compute it from its two goal arguments, not from the env's state or info."
            )
        if not self.objects.credit_within:
            self.contract.check_resets(env)

    def with_store(self, store: EpisodeStore) -> Self:
        """As the base class's. The view shares the goal contract, and its episodes stay out of the diagnostics."""
        view = super().with_store(store)
        view.env, view.reward_model, view._tally = None, copy.copy(self.reward_model), Counter()
        return view

    def _step_leaves(self) -> dict[str, spaces.Space]:
        leaves = super()._step_leaves() | self.reward_model.step_leaves()
        if self._fixes_goals:
            for key, dtype in zip(FIXED, (np.int64, np.float32, np.bool_, np.int32), strict=True):
                leaves[key] = spaces.Box(0, 1, (self.n_sampled_goal,), dtype)
        return leaves

    def _own_keys(self) -> list[str]:
        return [*super()._own_keys(), *[HELPER] * bool(self.reward_model.helpers)]

    def _next_state(self, next_obs: Arrays, env: int, info: dict[str, Any]) -> Arrays | None:
        if info.get(TASK_CHANGED):
            return None
        if LAST in info and isinstance(self.env, VecEnv):
            if (raw := raw_last_observation(self.env, env, info, next_obs)) is None:
                return None
            next_obs, env = raw, 0
        return super()._next_state(next_obs, env, info)

    def _goals(self, columns: Arrays, key: str) -> Goals:
        per_node = isinstance(self.reward_model.goal_space, NodeRows)
        return Goals(columns[key], columns[COUNTS][:, 0] if per_node else None)

    def _kept_info(self, reached: Arrays, info: dict[str, Any]) -> dict[str, Any]:
        info = {key: value for key, value in info.items() if key != LAST}
        if self.contract.watching:
            self.reward_model.follow(self.env)
        achieved, desired = (self._goals(reached, key) for key in GOAL_KEYS)
        kept = self.contract.observe_step(achieved, desired, info)
        return snapshot(info if self.copy_info_dict else kept)  # The env may update its info in place.

    def add_episode(self, columns: Arrays, infos: list[dict[str, Any]]) -> None:
        """Stores a whole episode, as one part for each task. The steps from one task to the next are left out."""
        self.reward_model.follow(self.env)
        changes = [step for step, info in enumerate(infos) if info.get(TASK_CHANGED)]
        for change, stop in itertools.pairwise([-1, *changes, len(infos)]):
            if (start := change + 1) < stop:
                self._add_part(self._cut(columns, start, stop), infos[start:stop])
        self.pos = len(self.store)

    def _cut(self, columns: Arrays, start: int, stop: int) -> Arrays:
        return cut(self.store.table.space, self._observations.spaces, columns, start, stop)

    def _add_part(self, columns: Arrays, infos: list[dict[str, Any]]) -> None:
        facts, rules = self.contract.facts, self._rules()
        is_ending_known = self.reward_model.label(columns, infos)
        if not is_ending_known:
            columns, infos = self._cut(columns, 0, len(infos) - 1), infos[:-1]
        if facts.rewards_outdated and not self.contract.in_transition:
            facts.rewards_outdated = False
            self._update_rewards()
        elif self._fixes_goals and rules != self._rules():
            for steps in self.store.all_steps():
                self._fix_goals(steps)
        if not infos:
            return
        distance = _distance_moved(self._goals(columns, ACHIEVED_GOAL))
        self._tally.update(episodes=1, still=distance <= self.still_distance)
        priority = min(distance, self.priority_cap or np.inf) if distance > self.still_distance else 0.0
        priority *= 1 + self.success_priority * self.reward_model.has_succeeded(*columns[STEP_REWARD][[0, -1]])
        kept = infos if self.copy_info_dict else None
        if kept is None and set(facts.info_keys) - {TASK_INDEX}:
            kept = [self.contract.needed(info) for info in infos]
        self._fix_goals(self.store.append(columns, len(infos), priority, kept))
        self._find_copies(columns)

    def _rules(self) -> tuple[Any, ...]:
        """What has been learnt about endings, on which the relabellings that `fix` has stored depend."""
        return self.contract.ends_on_success, self.contract.facts.success_gap > 0, self.reward_model.failure_reward

    def _fix_goals(self, steps: Draw) -> None:
        if self._fixes_goals:
            for key, values in self.sampler.fix(steps, self.n_sampled_goal).items():
                self.store.table.put(steps.rows, key, values)

    def _update_rewards(self) -> None:
        """Gives the steps of a curriculum's earlier stages the rewards and endings of the present one."""
        for steps in () if self.objects.credit_within or self.contract.facts.own_task else self.store.all_steps():
            rows, columns = self.sampler.outdated(steps.rows)
            for key, values in columns.items():
                self.store.table.put(rows, key, values)
            self._fix_goals(steps)

    def _find_copies(self, episode: Arrays) -> None:
        """Tests the known copies of the goal on one more episode, and searches the first episodes for others."""
        facts = self.contract.facts
        known = copies.copies_that_hold(facts.goal_copies, episode.__getitem__) if facts.goal_copies else []
        searches = facts.episodes <= copies.SEARCHED_EPISODES or len(known) < len(facts.goal_copies)
        if searches and (keys := copies.searched_keys(self._observations)):
            rows = self.store.read(self.store.draw(SEARCHED_ROWS, np.random.default_rng(0)).rows + 1)
            found = copies.find_copies(keys, rows.__getitem__, self.store.n_episodes)
            found = copies.copies_that_hold(found, episode.__getitem__)
            known += [one for one in found if one[:2] not in [other[:2] for other in known]]
        facts.goal_copies = known

    def _observation_arrays(self, batch: Transitions) -> list[Arrays]:
        assert batch.hindsight is not None
        ends = super()._observation_arrays(batch)
        relabelled, helping = np.zeros((2, len(batch.returns.steps), 1), np.float32)
        relabelled[batch.hindsight.positions] = 1
        for number, (chosen, _) in enumerate(batch.helpers, 1):
            helping[chosen], relabelled[chosen] = number, 0
        marks = {HELPER: helping} if batch.helpers else {}
        if self.contract.facts.own_task:
            marks[HINDSIGHT] = relabelled
        if batch.succeeded is not None:
            marks[EXEMPLARY] = (batch.succeeded[:, None] & (marks.get(HINDSIGHT, 0) + helping == 0)).astype(np.float32)
        for arrays in ends:
            self._goals(arrays, DESIRED_GOAL).put(*batch.hindsight)
            if self.contract.facts.goal_copies:
                copies.rewrite_copies(self.contract.facts.goal_copies, arrays.__getitem__)
            for task, (chosen, goals) in zip(self.reward_model.helpers, batch.helpers, strict=True):
                arrays[ACHIEVED_GOAL][chosen] = task.achieved(arrays).take(chosen, 0)
                arrays[DESIRED_GOAL][chosen] = goals.values
            arrays |= marks
        return ends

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
    path = achieved.values.reshape(count, achieved.values.size // count).astype(float)
    return float(np.linalg.norm(path - path[0], axis=1).max())
