"""A replay buffer of whole episodes, for flat and graph observations, with n-step returns."""

import math
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from pydantic import PositiveInt
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from graphher_cli.buffers.episodes import EpisodeStore
from graphher_cli.buffers.samplers import Sampler, Transitions
from graphher_cli.buffers.table import join, unpad
from graphher_cli.errors import UsageError
from graphher_cli.importing import checked_arguments, constructor_arguments
from graphher_cli.runs.migrations import stamped, upgrade
from graphher_cli.spaces.codec import Arrays
from graphher_cli.spaces.features import as_dict_space, dict_space
from graphher_cli.spaces.graphs import Batch, NodeRows, to_tensor
from graphher_cli.spaces.keys import (
    COUNTS,
    ENDS_OTHERWISE,
    FIRST_ROWS,
    GOES_ON,
    OBSERVATION,
    STEP_ACTION,
    STEP_ENDING,
    STEP_REWARD,
)

USUAL_GAMMA = 0.99  # SB3's default. Its algorithms do not tell a buffer theirs.


class EpisodeReplayBuffer(ReplayBuffer):
    """SB3's `ReplayBuffer`, storing each observation once. Steps can be sampled once their episode ends.

    :param optimize_memory_usage: has no effect, since an observation is always stored once.
    :param handle_timeout_termination: bootstraps the value of a step that timed out.
    :param n_steps: the length of n-step returns; above 1 it needs `gamma`.
    """

    # A longer episode is stored in parts of this many steps, so that learning need not wait for its end.
    part_length: int | None = 250
    # The attributes that `_build` makes. A pickle holds `get_state` in their place.
    _built: tuple[str, ...] = ("_observations", "_keys", "_space", "store", "_open", "rng")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: PositiveInt = 1,
        gamma: float | None = None,
    ) -> None:
        # SB3's own constructor would allocate its arrays.
        BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        require_in_bounds(EpisodeReplayBuffer, n_steps=n_steps)
        if n_steps > 1 and gamma is None:
            raise UsageError("n_steps must be 1, or come with the algorithm's gamma in replay_buffer_kwargs.")
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = USUAL_GAMMA if gamma is None else gamma
        self._build(seed=np.random.randint(2**31))  # SB3 has seeded the global generator.

    def _build(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._observations = as_dict_space(self.observation_space)
        self._keys = list(self._observations)
        if taken := [key for key in self._keys if key in self._own_keys()]:
            raise UsageError(f"The replay buffer uses the key '{taken[0]}' itself. Rename that key in the env.")
        self._space = dict_space(self._observations.spaces | self._step_leaves())
        self.reset()

    def _own_keys(self) -> list[str]:
        return [*self._step_leaves(), FIRST_ROWS]

    def _step_leaves(self) -> dict[str, spaces.Space]:
        """The columns that are stored beside the observation. Only their shapes and dtypes matter."""
        action = self.action_space
        if not isinstance(action, NodeRows):
            dtype = np.float32 if isinstance(action, spaces.Box) else np.int64
            action = spaces.Box(0, 1, (math.prod(action.shape or ()),), dtype)
        return {STEP_ACTION: action, STEP_REWARD: spaces.Box(0, 1, ()), STEP_ENDING: spaces.Box(0, 2, (), np.uint8)}

    def reset(self) -> None:
        """Empties the buffer."""
        super().reset()
        self.store = EpisodeStore(self._space, self.buffer_size)
        # For each env, the rows of its open episode and the infos of its steps. The last row has no step yet.
        self._open: dict[int, tuple[list[Arrays], list[dict[str, Any]]]] = {}

    def with_store(self, store: EpisodeStore) -> Self:
        """A view that adds to and samples from another store, with this buffer's options and random generator.

        Any further columns of that store are sampled with the observations.
        """
        view = object.__new__(type(self))  # `copy.copy` would go through `__setstate__`, and copy the store.
        vars(view).update(vars(self))
        view.store, view._open = store, {}
        view._keys = [*self._keys, *(key for key in store.table.space if key not in self._space.spaces)]
        return view

    def size(self) -> int:
        """The number of transitions that can be sampled."""
        return len(self.store)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Adds one step of every env to that env's open episode, and stores the episodes that end."""
        if not isinstance(obs, dict):
            obs, next_obs = {OBSERVATION: obs}, {OBSERVATION: next_obs}
        for env, info in enumerate(infos):
            state = unpad(self._observations, obs, env)
            if env in self._open and not _same(state, self._open[env][0][-1]):
                self._close(env)  # The env was reset, or a step went unreported.
            if (reached := self._next_state(next_obs, env, info)) is None:
                if env in self._open:
                    self._close(env)
                continue
            rows, step_infos = self._open.setdefault(env, ([state], []))
            timed_out = self.handle_timeout_termination and info.get("TimeLimit.truncated", False)
            taken = np.array(action[env])
            per_node = isinstance(self.action_space, NodeRows)
            rows[-1] |= {
                STEP_ACTION: taken[: state[COUNTS][0, 0]] if per_node else taken.reshape(1, -1),
                STEP_REWARD: np.array([reward[env]], np.float64),
                STEP_ENDING: np.array([ENDS_OTHERWISE if done[env] and not timed_out else GOES_ON], np.uint8),
            }
            rows.append(reached)
            step_infos.append(self._kept_info(reached, info))
            if self.part_length is None and len(step_infos) > self.buffer_size:
                raise UsageError(
                    f"An episode is longer than the whole buffer (buffer_size={self.buffer_size}). "
                    "Raise algo.buffer_size, or limit episodes with env.max_episode_steps."
                )
            if done[env] or (self.part_length and len(step_infos) >= min(self.part_length, self.buffer_size)):
                self._close(env)

    def _next_state(self, next_obs: Arrays, env: int, info: dict[str, Any]) -> Arrays | None:
        """The observation after a step. None leaves the step out, and stores its episode as two."""
        return unpad(self._observations, next_obs, env)

    def _kept_info(self, reached: Arrays, info: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _close(self, env: int) -> None:
        rows, infos = self._open.pop(env)
        self.add_episode(join(rows), infos)

    def add_episode(self, columns: Arrays, infos: list[dict[str, Any]]) -> None:
        """Stores a whole episode, given as packed columns and an info for each step."""
        self.store.append(columns, len(infos))
        self.pos = len(self.store)

    def truncate_last_trajectory(self) -> None:
        """Stores every unfinished episode as if it had timed out."""
        for env in list(self._open):
            self._close(env)

    @property
    def sampler(self) -> Sampler:
        """What `sample` draws with."""
        return Sampler(self.store, self.rng, self.n_steps, self.gamma)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws a batch in SB3's form. Graphs come packed, and with n-step returns `discounts` is set."""
        if not len(self.store):  # Our algorithms wait for an episode's end, but SB3's own cannot.
            self.truncate_last_trajectory()
        if not len(self.store):
            raise UsageError("The buffer is empty. Add a step before sampling.")
        sampler = self.sampler
        return self.to_samples(sampler.transitions(sampler.draw(batch_size)), env)

    def to_samples(self, batch: Transitions, env: VecNormalize | None = None) -> Any:
        """A sampler's batch in SB3's form."""
        rewards, dones, steps = batch.returns
        start, end = (self._observation_tensors(arrays, env) for arrays in self._observation_arrays(batch))
        samples = DictReplayBufferSamples if isinstance(self.observation_space, spaces.Dict) else ReplayBufferSamples
        return samples(
            observations=start,
            actions=to_tensor(batch.start[STEP_ACTION], self.device),
            next_observations=end,
            dones=to_tensor(dones[:, None].astype(np.float32), self.device),
            rewards=to_tensor(self._normalize_reward(rewards[:, None], env), self.device),
            discounts=to_tensor(self.gamma ** steps[:, None], self.device) if self.n_steps > 1 else None,
        )

    def _observation_arrays(self, batch: Transitions) -> list[Arrays]:
        """The observations at both ends of a batch."""
        return [{key: rows[key] for key in self._keys} for rows in (batch.start, batch.end)]

    def _observation_tensors(self, arrays: Arrays, env: VecNormalize | None) -> Any:
        if not isinstance(self.observation_space, spaces.Dict):
            return to_tensor(np.asarray(self._normalize_obs(arrays[OBSERVATION], env)), self.device)
        normalised: Any = self._normalize_obs(arrays, env)
        return Batch({key: to_tensor(values, self.device) for key, values in normalised.items()})

    def diagnostics(self) -> dict[str, float]:
        """Figures to log, about what has happened since the last call."""
        return {}

    def get_state(self) -> dict[str, Any]:
        """Everything that the buffer holds, as plain data and views of its arrays."""
        unfinished = [[env, rows, infos] for env, (rows, infos) in self._open.items()]
        return {"store": self.store.get_state(), "open": unfinished, "rng": self.rng.bit_generator.state}

    def set_state(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Restores what `get_state` gave.

        With `consume`, the rows are moved out of `state`, so that memory never holds them twice.
        """
        self.store.set_state(state["store"], consume=consume)
        self._open = {env: (rows, infos) for env, rows, infos in state["open"]}
        self.rng.bit_generator.state = state["rng"]
        self.pos = len(self.store)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if name not in self._built}
        return stamped({"options": options, "state": self.get_state()})

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = upgrade("buffer", pickled)
        vars(self).update(pickled["options"])
        self._build(seed=0)
        self.set_state(pickled["state"])


def require_in_bounds(cls: type, **arguments: Any) -> None:
    """Raises `UsageError` for an argument that its annotation in the constructor of `cls` rules out."""
    accepted = constructor_arguments(cls)
    checked_arguments({name: accepted[name] for name in arguments}, arguments, "buffer")


def _same(state: Arrays, other: Arrays) -> bool:
    return all(values.tobytes() == other[key].tobytes() for key, values in state.items())
