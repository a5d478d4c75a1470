"""Makes a dataset into one of the run's env, or refuses it.

A dataset may have been recorded below any of the env's wrappers. Its episodes then pass through a copy of those.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos import agreement
from graphher_cli.demos.dataset import SAME_ENV, Dataset, Misfit, RawEpisode, naming, open_dataset
from graphher_cli.demos.episodes import given_action_space, read_episodes, row_bounds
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
from graphher_cli.demos.writing import STOP, play
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import MASKS, ObservedMask
from graphher_cli.errors import UsageError, brief
from graphher_cli.spaces.codec import Path, contains_graph, row_features
from graphher_cli.spaces.graphs import Rows, row_shape
from graphher_cli.spaces.keys import MASK, OBSERVATION
from graphher_cli.spaces.record_layout import LEAF_TYPES
from graphher_cli.spaces.records import RecordSpace

SAMPLED_EPISODES = 32  # These are compared with the env. They are spread evenly over the dataset.
# What `gymnasium.make` adds changes no value, so a dataset is the same on either side of it.
TRANSPARENT = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)


def steps_to_fit(source: str, env: gymnasium.Env) -> int:
    """The most steps that `env` takes for this dataset before training."""
    dataset = open_dataset(source)
    return agreement.MAX_STEPS + dataset.n_steps * _lacks_masks(dataset, env)


def fit_dataset(source: str, env: gymnasium.Env, interface: EnvInterface, clip_actions: bool = False) -> Dataset:
    """The dataset as `env` would have given it. Raises `UsageError` if it disagrees with the env's own steps."""
    stored = open_dataset(source)
    with naming(source):
        readings = _readings(stored, env, interface, clip_actions)
    numbers = np.unique(np.linspace(0, stored.n_episodes - 1, SAMPLED_EPISODES).astype(int)).tolist()
    replayer, refusals = agreement.Replayer(env, interface), []
    for dataset in readings:
        try:
            sample = list(dataset.read(numbers))
            # No action reaches the env before it is known to be one that the policy could take.
            list(read_episodes(dataset.of(sample), interface))
            with naming(source):
                agreement.require_agreement(sample, replayer, dataset.jpeg)
            return replace(dataset, env_episodes=replayer.episodes)
        except UsageError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _readings(stored: Dataset, env: gymnasium.Env, interface: EnvInterface, clip_actions: bool) -> list[Dataset]:
    """The dataset as it would be if it was recorded in each layer of `env` that has its spaces, outermost first."""
    if _lacks_masks(stored, env):
        assert isinstance(env, ObservedMask)
        add_masks = partial(_with_masks, env, agreement.Replayer(env, interface), {})
        return [dataset.map(add_masks) for dataset in _readings(stored, env.env, interface, clip_actions)]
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
            readings.append(dataset if layer is env else dataset.map(partial(Playback(layer, interface).through, env)))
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


class Playback(gymnasium.Wrapper):
    """Stands in for a layer of an env, and gives a recorded episode in place of that layer's own steps."""

    def __init__(self, layer: gymnasium.Env, interface: EnvInterface) -> None:
        super().__init__(layer)
        self._interface = interface
        self._acted = given_action_space(interface, layer.action_space)

    def through(self, env: gymnasium.Env, episode: RawEpisode) -> RawEpisode:
        """The episode as it comes out of the wrappers between the layer and `env`."""
        length, observed = len(episode.rewards), self.observation_space
        observations = unpack(plain_space(observed), episode.observations, range(length + 1))
        if isinstance(observed, RecordSpace):
            observations = list(map(observed.from_dict, observations))
        self._episode, self._actions = episode, unpack(self._acted, episode.actions, range(length))
        self._results = list(zip(observations, unpack_infos(episode.infos, length + 1), strict=True))
        acted = given_action_space(self._interface, env.action_space)
        actions = (_rescaled(action, self._acted, acted) for action in self._actions)
        try:
            # Only the wrappers above the layer are copied, so that their state in the run stays as it is.
            kept = {id(inner): inner for inner in _layers(self.env)} | {id(self.unwrapped): self.unwrapped}
            wrapped = copy.deepcopy(env, kept | {id(self.env): self})
            passed = play(wrapped, lambda _: next(actions, STOP), acted, episode.seed, episode.options)
        except Exception as error:
            raise Misfit(
                f"it was recorded without the run's wrappers, and cannot pass through them ({brief(error)}). "
                "Record it inside the wrappers, or with the infos that they read."
            ) from error
        return passed._replace(number=episode.number)

    def reset(self, **kwargs: Any) -> Any:
        """Gives the episode's first observation."""
        self._step = 0
        return self._results[0]

    def step(self, action: Any) -> Any:
        """Gives the next recorded step, if the wrappers have passed on the action that was recorded for it."""
        step, episode = self._step, self._episode
        if step >= len(self._actions) or not np.allclose(action, self._actions[step], 1e-4, 1e-5):
            raise ValueError("they change or repeat actions in a way that cannot be undone")
        self._step += 1
        observation, info = self._results[step + 1]
        ends = self._step == len(self._actions)
        terminated = episode.terminated[step]
        return observation, episode.rewards[step], terminated, ends and not terminated, info


def _rescaled(action: Any, inner: Any, outer: Any) -> Any:
    """The action that a wrapper such as `RescaleAction` turns into this one."""
    if inner == outer or not all(isinstance(box, spaces.Box) and box.is_bounded() for box in (inner, outer)):
        return action
    share = (action - inner.low) / np.where(inner.high > inner.low, inner.high - inner.low, 1)
    return (outer.low + share * (outer.high - outer.low)).astype(outer.dtype)


def _lacks_masks(dataset: Dataset, env: gymnasium.Env) -> bool:
    return isinstance(env, ObservedMask) and (MASK,) not in dict(leaf_spaces(dataset.observation_space))


def _with_masks(
    env: ObservedMask, replayer: agreement.Replayer, replayed: dict[int, np.ndarray], episode: RawEpisode
) -> RawEpisode:
    """Adds the masks of the episode's infos, or else those that the env gives when it plays the episode again."""
    observations = episode.observations
    if not isinstance(plain_space(env.env.observation_space), spaces.Dict):
        observations = {(OBSERVATION, *path): values for path, values in observations.items()}
    episode = episode._replace(observations=observations)
    masks = episode.infos.get(MASK, episode.infos.get(MASKS))
    if np.shape(masks) != (len(episode.rewards) + 1, spaces.flatdim(env.action_space)):
        if episode.number not in replayed:
            replayed[episode.number] = _replayed_masks(env.action_space, replayer, episode)
        masks = replayed[episode.number]
    return episode._replace(observations=observations | {(MASK,): (np.asarray(masks) != 0).astype(np.int8)})


def _replayed_masks(space: Any, replayer: agreement.Replayer, episode: RawEpisode) -> np.ndarray:
    """From where the env takes another course, only the demonstrated action is known to be allowed."""
    actions = episode.actions[()]
    masks = row_features(space, np.concatenate([actions, actions[-1:]]), np.int8)
    if episode.seed is not None:
        again = replayer.play(episode, episode.seed, len(actions)).observations
        for step, mask in enumerate(again[MASK,]):
            pairs = ((values[step], again[path][step]) for path, values in episode.observations.items())
            if not all(np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs) for ours, theirs in pairs):
                break
            masks[step] = mask
    return masks
