"""The vector env that steps its envs in this process, and what the one with workers shares with it."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from graphher_cli.envs.vector.slot import EnvSlot, ObservationRows, StepResult, build_env, snapshot
from graphher_cli.errors import UsageError
from graphher_cli.spaces.records import record_dtype

EnvFns = Sequence[Callable[[], gym.Env]]


def common_space(observation_spaces: Sequence[gym.Space]) -> gym.Space:
    """Returns the first env's observation space, after checking that all of them have one layout."""
    if not observation_spaces:
        raise UsageError("A vector env needs at least one env function.")
    first = observation_spaces[0]
    for index, space in enumerate(observation_spaces):
        if record_dtype(space) != record_dtype(first):
            raise UsageError(f"Env {index} observes {space}, but env 0 observes {first}. Make them match.")
    return first


class SlotVecEnv(VecEnv):
    """The part of SB3's interface that does not depend on where the envs live."""

    _rows: ObservationRows

    @abstractmethod
    def _call(self, indices: VecEnvIndices, command: str, *args: Any) -> list[Any]:
        """Runs the `EnvSlot` method `command` on the chosen envs."""

    def _finish_step(self, results: Sequence[StepResult]) -> VecEnvStepReturn:
        rewards, dones, infos, reset_infos = zip(*results, strict=True)
        for index, reset_info in enumerate(reset_infos):
            if reset_info is not None:
                self.reset_infos[index] = reset_info
        return self._rows.read(), np.array(rewards), np.array(dones), list(infos)

    def _finish_reset(self, infos: list[dict[str, Any]]) -> VecEnvObs:
        self.reset_infos = infos
        self._reset_seeds()
        self._reset_options()
        return self._rows.read()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Renders a frame of each env."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env, or one of its wrappers, has the attribute."""
        return all(self.env_method("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Reads an attribute of the chosen envs, looking through their wrappers."""
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets an attribute on the wrapper or env that already has it."""
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method of the chosen envs, looking through their wrappers."""
        return self._call(indices, "env_method", method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Whether each chosen env has a wrapper of this class."""
        return self._call(indices, "is_wrapped", wrapper_class)


class RecordVecEnv(SlotVecEnv):
    """Steps its envs one after another in this process, as `DummyVecEnv` does, with float64 rewards."""

    def __init__(self, env_fns: EnvFns) -> None:
        self.envs: list[gym.Env] = []
        try:
            for env_fn in env_fns:
                self.envs.append(build_env(env_fn))
            if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
                raise UsageError("Two env functions returned the same env. Build a new env in each call.")
            space = common_space([env.observation_space for env in self.envs])
        except BaseException:
            self.close()
            raise
        self._rows = ObservationRows(space, len(self.envs))
        self._slots = [EnvSlot(env, self._rows, index) for index, env in enumerate(self.envs)]
        super().__init__(len(self.envs), space, self.envs[0].action_space)
        self.metadata = self.envs[0].metadata

    def reset(self) -> VecEnvObs:
        """Resets every env, with the seeds and options that were set for this reset."""
        requests = zip(self._slots, self._seeds, self._options, strict=True)
        return self._finish_reset([slot.reset(seed, options) for slot, seed, options in requests])

    def step_async(self, actions: np.ndarray) -> None:
        """Keeps the actions for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Steps every env, and resets those whose episode ended."""
        results = []
        for slot in self._slots:
            reward, done, info, reset_info = slot.step(self._actions[slot.index])
            # An env may change its info later. The slot has already copied an episode's last one.
            results.append((reward, done, info if done else snapshot(info), reset_info))
        return self._finish_step(results)

    def close(self) -> None:
        """Closes every env."""
        for env in self.envs:
            env.close()

    def _call(self, indices: VecEnvIndices, command: str, *args: Any) -> list[Any]:
        return [getattr(self._slots[index], command)(*args) for index in self._get_indices(indices)]
