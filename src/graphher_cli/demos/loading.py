"""Loads a dataset into a store of the kind that a run's replay buffer has."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.buffers.demonstrations import Demonstrations, lasting_store
from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.demos.dataset import SAME_ENV, Dataset, Misfit, naming
from graphher_cli.demos.episodes import Episode, read_episodes
from graphher_cli.demos.layout import unpack_infos
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import find_success_key
from graphher_cli.errors import UsageError
from graphher_cli.goals.contract import GoalContract
from graphher_cli.goals.functions import goal_functions, require_goal_keys
from graphher_cli.goals.rewards import episode_steps
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.graphs import NodeRows, Rows
from graphher_cli.spaces.keys import (
    ACHIEVED_GOAL,
    ENDS_OTHERWISE,
    EPISODE_RETURN,
    GOAL_KEYS,
    GOAL_REWARD,
    GOES_ON,
    STEP_ACTION,
    STEP_ENDING,
    STEP_REWARD,
)

ECHO_EXPLAINED = 0.8  # the share of a column's variance that the last action must explain
ECHO_DRAWS = 1000
Check = Callable[[Episode], None]


def load_demonstrations(
    dataset: Dataset,
    interface: EnvInterface,
    buffer: EpisodeReplayBuffer,
    contract: GoalContract | None = None,
    check_rewards: Check | None = None,
) -> Demonstrations:
    """Stores every episode as `buffer` would, but apart from it. Raises `UsageError` if one does not fit.

    With hindsight, `contract` is what a buffer of the same kind has learnt from real steps.
    """
    with naming(dataset.source):
        try:
            view: Any = buffer.with_store(lasting_store(buffer, dataset.n_steps + dataset.n_episodes))
        except (MemoryError, ValueError):
            raise Misfit(f"its {dataset.n_steps:,} steps do not fit in memory. Use fewer episodes.") from None
    if contract is not None:  # The view's contract goes on from the real one.
        view.contract = copy.copy(contract)
        view.contract.functions, view.contract.facts = contract.functions, copy.deepcopy(contract.facts)
    env_keys = {key for episode in dataset.env_episodes for key in episode.infos}
    returns, steps = [], 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # An env piece may draw random numbers, and a seed must give one run.
        for episode in read_episodes(dataset, interface):
            with naming(dataset.source, episode.number):
                if check_rewards is not None:
                    check_rewards(episode)
                if contract is None:
                    view.add_episode(episode.observations | _step_columns(episode), _infos(episode, []))
                else:
                    _store_with_hindsight(view, episode, contract, env_keys, dataset.has_endings)
            returns.append(episode.rewards.sum())
            steps += len(episode.rewards)
    # With no steps counted, the run's own first episodes are studied as closely as without demonstrations.
    facts = (
        None if contract is None else (view.contract if dataset.has_endings else contract).get_state() | {"steps": 0}
    )
    return Demonstrations(view.store, steps, np.array(returns, np.float32), facts)


def _store_with_hindsight(
    buffer: HindsightReplayBuffer, episode: Episode, real: GoalContract, env_keys: set[str], has_endings: bool
) -> None:
    needed, flag = real.facts.info_keys, real.facts.success_key
    if missing := [key for key in needed if key in env_keys and key not in episode.infos]:
        raise Misfit(
            f"it has no 'infos/{missing[0]}', which the env's compute_reward needs. Record the infos too: Minari's "
            "collector takes record_infos=True."
        )
    # Without the flag, the contract must go by the rewards and not take every step for a failure.
    buffer.contract.facts.success_key = flag if flag in episode.infos else None
    infos = _infos(episode, needed, flag or find_success_key(episode.infos))
    if GOAL_REWARD in env_keys:  # The key says that the rewards are those of the env's own task.
        infos[-1][GOAL_REWARD] = None
    try:
        buffer.add_episode(episode.observations | _step_columns(episode), infos)
    except UsageError as error:
        raise Misfit(str(error)) from error
    buffer.contract.facts.success_key = flag
    if has_endings and real.ends_on_success and not buffer.contract.ends_on_success:
        raise Misfit(f"'terminations' is false at the goal, where the env ends its episodes. {SAME_ENV}")


def _step_columns(episode: Episode) -> Arrays:
    return {
        STEP_ACTION: episode.actions,
        STEP_REWARD: episode.rewards,
        STEP_ENDING: np.where(episode.terminated, ENDS_OTHERWISE, GOES_ON).astype(np.uint8),
        EPISODE_RETURN: np.full(len(episode.rewards), episode.rewards.sum()),
    }


def _infos(episode: Episode, needed: Iterable[str], flag: str | None = None) -> list[dict[str, Any]]:
    """Each step's info, with the `needed` keys, the success flag and what the env pipeline adds."""
    length = len(episode.rewards)
    columns = {key: episode.infos[key] for key in episode.infos.keys() & {*needed, flag}}
    for key, column in columns.items():
        if not isinstance(column, dict) and np.shape(column)[:1] not in ((length,), (length + 1,)):
            raise Misfit(f"'infos/{key}' has shape {np.shape(column)} in an episode of {length} steps. {SAME_ENV}")
        if key not in needed and np.ndim(column) == 1 and ((column == 0) | (column == 1)).all():
            columns[key] = column.astype(bool)  # A flag is read many times faster in this form.
    return unpack_infos(columns | episode.piece_infos, length)


def reward_check(dataset: Dataset, interface: EnvInterface, env: gymnasium.Env) -> Check | None:
    """Holds episodes to the env's `compute_reward`, if it has one that explains the env's own steps."""
    if not dataset.has_rewards:  # The env has given them.
        return None
    # Replayed from another start, an absolute target may be beyond the policy's step.
    real = list(read_episodes(dataset.of(dataset.env_episodes), interface, with_actions=False))
    # An env piece may change the goals, or be what names them.
    for piped, space in ((False, interface.codec.space), (True, interface.observation_space)):
        with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):
            require_goal_keys(space)
            contract, per_node = GoalContract(goal_functions(env)), isinstance(space[ACHIEVED_GOAL], NodeRows)
            for episode in real:
                contract.observe(_goal_steps(episode, episode.infos, piped, per_node))
            if contract.facts.reward_follows_goal:
                needed = [key for key in contract.facts.info_keys if key in real[0].infos]
                return partial(_require_computed_rewards, contract, needed, piped, per_node)
    return None


def _goal_steps(episode: Episode, info_keys: Iterable[str], piped: bool, per_node: bool) -> Any:
    observations = episode.observations if piped else episode.encoded
    return episode_steps(observations | _step_columns(episode), _infos(episode, info_keys), per_node)


def _require_computed_rewards(
    contract: GoalContract, needed: list[str], piped: bool, per_node: bool, episode: Episode
) -> None:
    if not episode.infos.keys() >= set(needed):  # Only hindsight must have them.
        return
    wrong, computed = contract.unexplained_rewards(_goal_steps(episode, needed, piped, per_node))
    if wrong.any():
        step = int(wrong.argmax())
        raise Misfit(
            f"'rewards' holds {episode.rewards[step] + 0:.6g} at step {step}, where the env's compute_reward gives "
            f"{computed[step] + 0:.6g}. They differ on {wrong.sum()} of {len(wrong)} steps. {SAME_ENV}"
        )


def echo_columns(space: spaces.Dict, random: EpisodeStore, demonstrated: EpisodeStore) -> dict[str, list[int]]:
    """By key, the columns that only repeat the last action, such as a position-controlled arm's velocity.

    A demonstrator's actions change slowly, so a clone learns to copy such a column and to disregard the task. Wen et
    al. (2020) call this the copycat problem. Only `random` steps can tell an action's effects from its reasons.
    """
    keys = [
        key
        for key, leaf in space.items()
        if key not in GOAL_KEYS and type(leaf) is spaces.Box and leaf.dtype.kind == "f" and len(leaf.shape) == 1
    ]
    if not keys or isinstance(random.table.space[STEP_ACTION], Rows):
        return {}
    rng = np.random.default_rng(0)
    rows, demo_rows = (np.unique(store.draw(ECHO_DRAWS, rng).rows) for store in (random, demonstrated))
    causes = np.column_stack([random.table.take(rows, [STEP_ACTION])[STEP_ACTION], np.ones(len(rows))])
    if len(rows) < 2 * causes.shape[1]:  # So few steps would fit any column.
        return {}
    after, demo = random.table.take(rows + 1, keys), demonstrated.table.take(demo_rows + 1, keys)
    echoes = {}
    for key in keys:
        values = after[key].astype(float)
        errors = values - causes @ np.linalg.lstsq(causes, values)[0]
        follows = errors.var(0, ddof=causes.shape[1]) < (1 - ECHO_EXPLAINED) * values.var(0, ddof=1)
        # A resting object may tremble with the actions. Its columns mean more than that once it is moved.
        if columns := np.flatnonzero(follows & (values.std(0) > demo[key].std(0) / 2)).tolist():
            echoes[key] = columns
    return echoes
