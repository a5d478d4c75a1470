"""Makes a dataset into one of the run's env, or refuses it.

A dataset may have been recorded below any of the env's wrappers. Its episodes then pass through a copy of those.
"""

import copy
import os
import pathlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos import agreement
from graphher_cli.demos.dataset import SAME_ENV, Dataset, Misfit, RawEpisode, naming
from graphher_cli.demos.episodes import given_action_space, read_episodes, row_bounds
from graphher_cli.demos.frames import Frames, Keys, as_dataset, require_known
from graphher_cli.demos.layout import (
    LENGTH,
    ROWS,
    bounds,
    key_name,
    leaf_spaces,
    plain_space,
    stored_space,
    unpack,
    unpack_infos,
)
from graphher_cli.demos.lerobot_reader import open_lerobot
from graphher_cli.demos.minari_files import open_minari
from graphher_cli.demos.ogbench_reader import open_ogbench
from graphher_cli.demos.writing import STOP, play
from graphher_cli.envs.goal_wrapper import goal_wrapper, has_goals
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import CHOICES, MASKS, ObservedMask
from graphher_cli.envs.outcomes import read_flag
from graphher_cli.errors import UsageError, brief
from graphher_cli.goals.calls import Facts, GoalCalls, Query
from graphher_cli.goals.functions import Goals, goal_functions
from graphher_cli.spaces.codec import Path, contains_graph, row_features
from graphher_cli.spaces.graphs import Rows, row_shape
from graphher_cli.spaces.keys import GOAL_KEYS, MASK, OBSERVATION
from graphher_cli.spaces.records import RecordSpace
from graphher_cli.spaces.values import LEAF_TYPES

SAMPLED_EPISODES = 32  # These are compared with the env. They are spread over it, or are its first.
# What `gymnasium.make` adds changes no value, so a dataset is the same on either side of it.
TRANSPARENT = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)


def open_dataset(source: str) -> Dataset | Frames:
    """Opens a dataset by its format's reader. A fault in its files is a `UsageError`."""
    path = pathlib.Path(source).expanduser()
    with naming(source):
        if os.path.isfile(path / "meta/info.json"):  # noqa: PTH113, as Path raises for a name that is too long
            return open_lerobot(source, path)
        return open_ogbench(source, path) if path.suffix == ".npz" else open_minari(source)


def has_flags(source: str, env: gymnasium.Env, keys: Keys) -> bool:
    """Whether a dataset says which of its steps were successes, for an env under `env.goal`."""
    with naming(source):
        return _flag_key(_as_datasets(open_dataset(source), env, keys)[0], env) is not None


def _flag_key(dataset: Dataset, env: gymnasium.Env) -> str | None:
    infos = {key: None for episode in dataset.read([0]) for key in episode.infos}
    return wrapper.flag_key(infos) if (wrapper := goal_wrapper(env)) else None


def steps_to_fit(source: str, env: gymnasium.Env) -> int:
    """The most steps that `env` takes for this dataset before training."""
    dataset = open_dataset(source)
    # Only a reset would tell whether the env has masks.
    may_need_masks = isinstance(env.action_space, CHOICES) and isinstance(dataset, Dataset) and _lacks_masks(dataset)
    return agreement.MAX_STEPS + dataset.n_steps * may_need_masks


def fit_dataset(
    source: str, env: gymnasium.Env, interface: EnvInterface, clip_actions: bool = False, keys: Keys | None = None
) -> Dataset:
    """The dataset as `env` would have given it. Raises `UsageError` if it disagrees with the env's own steps."""
    with naming(source):
        stored = _as_datasets(open_dataset(source), env, keys or {})
        readings = [
            _rewarded(one, each, env) for each in stored for one in _readings(each, env, interface, clip_actions)
        ]
    count = min(stored[0].n_episodes, SAMPLED_EPISODES) if stored[0].sequential else stored[0].n_episodes
    numbers = np.unique(np.linspace(0, count - 1, SAMPLED_EPISODES).astype(int)).tolist()
    # All readings have the same actions, so the same replays serve for each.
    replays, refusals = agreement.Replays(env, interface), []
    for dataset in readings:
        try:
            sample = list(dataset.map(dataset.with_seed).read(numbers))
            # No action reaches the env before it is known to be one that the policy could take.
            list(read_episodes(dataset.of(sample), interface))
            with naming(source):
                agreement.require_agreement(sample, replays, dataset.jpeg)
            return replace(dataset, env_episodes=[one for one in replays.played if len(one.rewards)])
        except UsageError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _as_datasets(opened: Dataset | Frames, env: gymnasium.Env, keys: Keys) -> list[Dataset]:
    """A table of frames as a dataset of each layer of `env` whose spaces its columns can fill, outermost first."""
    if isinstance(opened, Dataset):
        if keys:
            raise Misfit("Minari's datasets have the env's own keys. Leave demos.keys out.")
        return [opened]
    require_known(keys, opened, layers := list(_layers(env)))
    datasets: list[Dataset] = []
    misfits = []
    for layer in layers:
        try:
            dataset = as_dataset(opened, layer, layer.action_space, keys)
        except Misfit as misfit:
            misfits.append(misfit)
            continue
        if all(_spaces(dataset) != _spaces(other) for other in datasets):
            is_replaced = (wrapper := goal_wrapper(env)) and not has_goals(layer) and wrapper.pays != "env"
            datasets.append(replace(dataset, has_rewards=False) if is_replaced else dataset)
    if not datasets:
        raise misfits[-1]
    return datasets


def _spaces(dataset: Dataset) -> tuple[spaces.Space, spaces.Space]:
    return dataset.observation_space, dataset.action_space


def _rewarded(dataset: Dataset, stored: Dataset, env: gymnasium.Env) -> Dataset:
    """A reading of `stored`. Without rewards, it gets those of `compute_reward`, or of the flag if that is the task."""
    if dataset.has_rewards:
        return dataset
    pays = wrapper.pays if (wrapper := goal_wrapper(env)) else None
    if pays == "env":
        raise Misfit("it has no rewards, which env.goal.reward=env needs. Name their column in demos.keys.")
    if not (has_goals(env) and env.has_wrapper_attr("compute_reward")):
        raise Misfit(
            "it has no rewards, and only a goal env can compute them. Set env.goal, or name their column, as in "
            "demos.keys='{reward:a}'."
        )
    calls, flag = GoalCalls(goal_functions(env), Facts()), _flag_key(stored, env) if pays == "flag" else None

    def rewarded(episode: RawEpisode) -> RawEpisode:
        achieved, desired = (episode.observations[key,] for key in GOAL_KEYS)
        length = len(achieved) - 1
        infos = np.array(unpack_infos(episode.infos, length)) if episode.infos else np.full(length, {})
        query = Query(Goals(achieved[1:]), Goals(desired[:-1]), infos)
        try:
            if calls.facts.episodes < SAMPLED_EPISODES:  # Some steps show whether the function takes batches.
                calls.facts.episodes += 1
                calls.inspect(query.take(np.linspace(0, length - 1, 4).astype(int)), np.zeros(4))
            rewards = calls.rewards(query)
        except Exception as error:
            raise Misfit(f"it has no rewards, and the env cannot compute them ({brief(error)}). Add them.") from error
        return episode._replace(rewards=np.array([read_flag(info, flag) - 1.0 for info in infos]) if flag else rewards)

    return dataset.map(rewarded)


def _readings(stored: Dataset, env: gymnasium.Env, interface: EnvInterface, clip_actions: bool) -> list[Dataset]:
    """The dataset as it would be if it was recorded in each layer of `env` that has its spaces, outermost first."""
    if isinstance(env, ObservedMask) and _lacks_masks(stored):
        add_masks = partial(_with_masks, env, interface, {})
        return [
            dataset.map(stored.with_seed).map(add_masks)
            for dataset in _readings(stored, env.env, interface, clip_actions)
        ]
    misfits, readings = [], []
    # Actions that are to be clipped may also be declared with wider bounds.
    for same_bounds in (True, False) if clip_actions else (True,):
        for layer in _layers(env):
            observed = layer.observation_space
            if layer is env and contains_graph(observed):  # The interface knows the kinds of a `HeteroData`.
                observed = interface.env_observation_space
            acted = given_action_space(interface, layer.action_space)
            try:
                _require_same_space("observations", stored.observation_space, observed, False)
                _require_same_space("actions", stored.action_space, acted, same_bounds)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            dataset = stored.map(partial(_clipped, acted)) if clip_actions else stored
            readings.append(dataset if layer is env else dataset.map(partial(through_wrappers, env, layer, interface)))
        if readings:
            return readings
    raise misfits[0]


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    yield env
    while isinstance(env, gymnasium.Wrapper):
        if not isinstance(env, TRANSPARENT):
            yield env.env
        env = env.env


def _require_same_space(root: str, found: spaces.Space, space: spaces.Space, same_bounds: bool) -> None:
    """Compares the space that a dataset declares with the env's. Padding and float precision may differ."""
    theirs, ours = dict(leaf_spaces(found)), dict(leaf_spaces(stored_space(plain_space(space), {})))
    for path, leaf in ours.items():
        key, other = key_name(root, path), theirs.get(path)
        if other is None:
            listed = ", ".join(key_name(root, path) for path in theirs)
            raise Misfit(f"it has no {key}, which the env has. It has {listed}. {SAME_ENV}")
        if not isinstance(leaf, LEAF_TYPES):
            continue
        padded = isinstance(leaf, Rows)
        if not isinstance(other, spaces.Box if padded else type(leaf)):
            raise Misfit(f"{key} is a {type(other).__name__}, and in the env a {type(leaf).__name__}. {SAME_ENV}")
        if (shape := (other.shape or ())[padded:]) != row_shape(leaf) or (padded and not other.shape):
            raise Misfit(f"{key} has shape {shape}, and in the env {row_shape(leaf)}. {SAME_ENV}")
        bounded = (same_bounds or not isinstance(leaf, spaces.Box)) and not _is_length(path, ours)
        if bounded and not all(map(np.allclose, bounds(other), bounds(leaf))):
            raise Misfit(f"{key} has the range {_range(other)}, and in the env {_range(leaf)}. {SAME_ENV}")
    if extra := [path for path in theirs if path not in ours]:
        raise Misfit(f"it has {key_name(root, extra[0])}, which the env has not. {SAME_ENV}")


def _is_length(path: Path, leaves: dict[Path, Any]) -> bool:
    rows = (*path[:-1], ROWS)
    return path[-1:] == (LENGTH,) and any(other[: len(rows)] == rows for other in leaves)


def _range(leaf: spaces.Space) -> str:
    low, high = (np.unique(end) if np.ptp(end, axis=None) == 0 else end.ravel() for end in bounds(leaf))
    return " to ".join(np.array2string(end.squeeze(), threshold=8, precision=4) for end in (low, high))


def _clipped(acted: spaces.Space, episode: RawEpisode) -> RawEpisode:
    row = acted.feature_space if isinstance(acted, spaces.Sequence) else acted
    path = () if row is acted else (ROWS,)
    return episode._replace(actions=episode.actions | {path: episode.actions[path].clip(*row_bounds(row))})


def through_wrappers(
    env: gymnasium.Env, layer: gymnasium.Env, interface: EnvInterface, episode: RawEpisode
) -> RawEpisode:
    """An episode of `layer`, as it comes out of the wrappers between that and `env`."""
    inner, outer = (given_action_space(interface, one.action_space) for one in (layer, env))
    playback = _Playback(layer, episode, inner)
    actions = (_rescaled(action, inner, outer) for action in playback.actions)
    try:
        # Only the wrappers above the layer are copied, so that their state in the run stays as it is.
        below = {id(one): one for one in (*_layers(layer), layer.unwrapped)}
        wrapped = copy.deepcopy(env, below | {id(layer): playback})
        passed = play(wrapped, lambda _: next(actions, STOP), outer, seed=None)
    except Exception as error:
        raise Misfit(
            f"it was recorded without the run's wrappers, and cannot pass through them ({brief(error)}). "
            "Record it inside the wrappers, or with the infos that they read."
        ) from error
    return passed._replace(number=episode.number)


class _Playback(gymnasium.Wrapper):
    """Stands in for a layer of an env, and gives a recorded episode in place of that layer's own steps."""

    def __init__(self, layer: gymnasium.Env, episode: RawEpisode, action_space: spaces.Space) -> None:
        super().__init__(layer)
        length, space = len(episode.rewards), layer.observation_space
        observations = unpack(plain_space(space), episode.observations, range(length + 1))
        if isinstance(space, RecordSpace):
            observations = list(map(space.from_dict, observations))
        infos = unpack_infos(episode.infos, length + 1)
        self.actions = unpack(action_space, episode.actions, range(length))
        self._start = observations[0], infos[0]
        steps = observations[1:], episode.rewards, episode.terminated, episode.truncated, infos[1:]
        self._steps = zip(self.actions, *steps, strict=True)

    def reset(self, **kwargs: Any) -> Any:
        return self._start

    def step(self, action: Any) -> Any:
        recorded, *result = next(self._steps, [np.nan])
        if not np.allclose(action, recorded, 1e-4, 1e-5):
            raise ValueError("they change or repeat actions in a way that cannot be undone")
        return tuple(result)


def _rescaled(action: Any, inner: Any, outer: Any) -> Any:
    """The action that a wrapper such as `RescaleAction` turns into this one."""
    if inner == outer or not all(isinstance(box, spaces.Box) and box.is_bounded() for box in (inner, outer)):
        return action
    share = (action - inner.low) / np.where(inner.high > inner.low, inner.high - inner.low, 1)
    return (outer.low + share * (outer.high - outer.low)).astype(outer.dtype)


def _lacks_masks(dataset: Dataset) -> bool:
    return (MASK,) not in dict(leaf_spaces(dataset.observation_space))


def _with_masks(env: ObservedMask, interface: EnvInterface, known: dict[int, Any], episode: RawEpisode) -> RawEpisode:
    """Adds the masks of the episode's infos, or else those that the env gives when it plays the episode again.

    From where the env takes another course, only the demonstrated action is known to be allowed.
    """
    observations, actions = episode.observations, episode.actions[()]
    if not isinstance(plain_space(env.env.observation_space), spaces.Dict):
        observations = {(OBSERVATION, *path): values for path, values in observations.items()}
    masks = row_features(env.action_space, np.concatenate([actions, actions[-1:]]), np.int8)
    if np.shape(recorded := episode.infos.get(MASK, episode.infos.get(MASKS, ()))) == masks.shape:
        masks[:] = recorded != 0
    elif episode.number not in known and episode.seed is not None:
        again = agreement.replay(env, interface, episode, len(actions)).observations
        for step, mask in enumerate(again[MASK,]):
            pairs = ((values[step], again[path][step]) for path, values in observations.items())
            if not all(np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs) for ours, theirs in pairs):
                break
            masks[step] = mask
    return episode._replace(observations=observations | {(MASK,): known.setdefault(episode.number, masks)})
