"""How an episode ended, recorded before vector envs merge the flags."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

SUCCESS_KEYS = ("is_success", "success")
OUTCOME = "graphher.outcome"  # the info key of an episode's last step
Outcome = dict[str, Any]


@dataclass(frozen=True)
class SuccessRule:
    """`key` or `threshold` is the user's choice; `registered_threshold` serves where info has no signal."""

    key: str | None = None
    threshold: float | None = None
    registered_threshold: float | None = None

    def judge(self, info: dict[str, Any], total_return: float) -> bool | None:
        if self.threshold is not None:
            return total_return >= self.threshold
        flag = self.flag(info)
        if flag is None and self.registered_threshold is not None:
            return total_return >= self.registered_threshold
        return flag

    def flag(self, info: dict[str, Any]) -> bool | None:
        for key in (self.key,) if self.key else SUCCESS_KEYS:
            if key in info:
                return bool(info[key]) if np.isscalar(info[key]) else bool(np.all(info[key]))
        return False if self.key else None

    def __str__(self) -> str:
        if self.threshold is None and self.key:
            return f"info['{self.key}'] on the last step"
        threshold = self.registered_threshold if self.threshold is None else self.threshold
        if threshold is None:
            return "no signal, so success and failed stay empty (set env.success_key or env.success_threshold)"
        return f"a return of {threshold:g} or more"


class OutcomeRecorder(gymnasium.Wrapper):
    """Puts an episode's outcome into the info of its last step."""

    def __init__(self, env: gymnasium.Env, rule: SuccessRule) -> None:
        super().__init__(env)
        self.rule = rule
        self._length, self._return, self._ever = 0, 0.0, False

    def reset(self, **kwargs: Any) -> Any:
        self._length, self._return, self._ever = 0, 0.0, False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._length += 1
        self._return += np.asarray(reward, float).item()
        self._ever = self._ever or (self.rule.threshold is None and bool(self.rule.flag(info)))
        if terminated or truncated:
            success = self.rule.judge(info, self._return)
            failed = bool(info["failed"]) if "failed" in info else None if success is None else not success
            ever = None if success is None else self._ever or success
            info = {**info, OUTCOME: outcome(self._length, self._return, bool(terminated), success, failed, ever)}
        return observation, reward, terminated, truncated, info


def outcome(
    length: int,
    total_return: float,
    terminated: bool = False,
    success: bool | None = None,
    failed: bool | None = None,
    success_any_step: bool | None = None,
) -> Outcome:
    flags = {"success": success, "failed": failed, "truncated": not terminated, "terminated": terminated}
    flags["success_any_step"] = success_any_step
    return {"length": length, "return": total_return} | {k: None if v is None else int(v) for k, v in flags.items()}
