"""How an episode ended. It is recorded here because vector envs merge `terminated` and `truncated`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.spaces.keys import ENV_REWARD

SUCCESS_KEYS = ("is_success", "success", "succeed")
OUTCOME = "graphher.outcome"  # the info key under which an episode's last step carries its outcome
SEEN_KEY = "success_key"  # the entry of an outcome that names its flag, if the rule had no signal to start with
Outcome = dict[str, Any]


def find_success_key(info: Mapping[str, Any]) -> str | None:
    """The first of the usual success keys that `info` has."""
    return next((key for key in SUCCESS_KEYS if key in info), None)


def read_flag(info: Mapping[str, Any], key: str) -> bool:
    """Whether `info[key]` says yes. An array or a tensor says yes if all of its entries do.

    An absent key, None and NaN say no. A value that says neither, such as text or 0.3, raises `UsageError`.
    """
    value = info.get(key)
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    flags = np.asarray(value.tolist() if hasattr(value, "tolist") else value)  # tolist works on any tensor's device
    if flags.dtype.kind not in "biuf" or ((flags < 1) & (flags != 0)).any():
        raise UsageError(
            f"info['{key}'] is {value!r:.60}, which says neither yes nor no. Make the env give True or False there, "
            "or name another key with env.success_key."
        )
    return bool(flags.size and (flags >= 1).all())


def read_success(info: Mapping[str, Any], key: str | None = None) -> bool | None:
    """The success flag under `key`, or else under one of the usual keys. None says that there is no such key."""
    return read_flag(info, key) if (key := key or find_success_key(info)) else None


def read_number(info: Mapping[str, Any], key: str) -> float | None:
    """`info[key]` as one number. An absent key, None, NaN and infinity give None, which is an empty cell."""
    value = info.get(key)
    if value is None:
        return None
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value, object)
    if array.size != 1 or not isinstance(array.item(), int | float | np.number | np.bool_):
        raise UsageError(f"info['{key}'] is {value!r:.60}, which is not one number. Drop it from log.info_keys.")
    return number if math.isfinite(number := float(array.item())) else None


@dataclass(frozen=True)
class SuccessRule:
    """What makes an episode a success. The first of these that applies decides, from that episode alone.

    :param threshold: the return that the user asks for.
    :param key: the info key of the success flag. Without it, any of `SUCCESS_KEYS` serves in the episodes that give it.
    :param registered_threshold: the env's registered `reward_threshold`.
    """

    key: str | None = None
    threshold: float | None = None
    registered_threshold: float | None = None

    @property
    def has_signal(self) -> bool:
        """Whether it can judge every episode."""
        return self != SuccessRule()

    def judge(self, info: dict[str, Any], total_return: float) -> bool | None:
        """Whether an episode that ends with `info` is a success, or None if nothing tells."""
        if self.threshold is not None:
            return total_return >= self.threshold
        if (success := read_success(info, self.key)) is not None:
            return success
        return None if self.registered_threshold is None else total_return >= self.registered_threshold

    def __str__(self) -> str:
        if self.threshold is None and self.key:
            return f"info['{self.key}'] on the last step"
        threshold = self.registered_threshold if self.threshold is None else self.threshold
        if threshold is None:
            return "no signal yet, so success and failed stay empty (set env.success_key or env.success_threshold)"
        return f"a return of {threshold:g} or more"


class OutcomeRecorder(gymnasium.Wrapper):
    """Puts an episode's outcome into the info of its last step.

    It judges each episode alone, so that no outcome depends on which env or process played the ones before.

    :param info_keys: the numbers in the last step's info that the outcome also holds, under the same names.
    """

    def __init__(self, env: gymnasium.Env, rule: SuccessRule, info_keys: Sequence[str] = ()) -> None:
        super().__init__(env)
        self.rule, self.info_keys = rule, info_keys
        self._start_episode()

    def _start_episode(self) -> None:
        self._length = 0
        self._return = 0.0
        self._ever = False  # whether the flag has been up on any step
        self._seen_key: str | None = None

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode."""
        self._start_episode()
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        """Steps the env. The info of an episode's last step gains `OUTCOME`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._length += 1
        self._return += np.asarray(info.get(ENV_REWARD, reward), float).item()
        key = self.rule.key or self._seen_key or find_success_key(info)
        if self.rule.threshold is None and key is not None and key in info:
            self._seen_key = key
            self._ever = read_flag(info, key) or self._ever
        if terminated or truncated:
            info = {**info, OUTCOME: self._outcome(info, bool(terminated))}
        return observation, reward, terminated, truncated, info

    def _outcome(self, info: dict[str, Any], terminated: bool) -> Outcome:
        success = replace(self.rule, key=self.rule.key or self._seen_key).judge(info, self._return)
        failed, ever = (None, None) if success is None else (not success, self._ever or success)
        if "failed" in info:
            failed = read_flag(info, "failed")
        result = outcome(self._length, self._return, terminated, success, failed, ever)
        result |= {key: read_number(info, key) for key in self.info_keys}
        return result | ({SEEN_KEY: self._seen_key} if self._seen_key and not self.rule.has_signal else {})


def with_time_limit(env: gymnasium.Env, max_steps: int) -> gymnasium.Env:
    """`env` with a limit of `max_steps`, unless it has one of its own."""
    has_limit = env.spec is not None and env.spec.max_episode_steps is not None
    return env if has_limit else gymnasium.wrappers.TimeLimit(env, max_steps)


def outcome(
    length: int,
    total_return: float,
    terminated: bool = False,
    success: bool | None = None,
    failed: bool | None = None,
    success_any_step: bool | None = None,
) -> Outcome:
    """An episode's row of episodes.csv, less its step and env. Flags become 0 or 1, and None is unknown."""
    flags = {"success": success, "failed": failed, "truncated": not terminated, "terminated": terminated}
    flags["success_any_step"] = success_any_step
    return {"length": length, "return": total_return} | {k: None if v is None else int(v) for k, v in flags.items()}


def judged_together(outcomes: list[Outcome], has_flag: bool = False) -> list[Outcome]:
    """Some envs give their flag only when they succeed. If this one has a flag, the episodes without it have failed."""
    if has_flag or any(SEEN_KEY in one for one in outcomes):
        return [_as_failure(one) if one["success"] is None else one for one in outcomes]
    return outcomes


def _as_failure(result: Outcome) -> Outcome:
    """The env's own `info["failed"]` stands."""
    return result | {"success": 0, "failed": int(result["failed"] != 0), "success_any_step": 0}
