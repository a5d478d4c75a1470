"""Finds goal functions that read the env's live state, which has moved on by the time that hindsight calls them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from graphher_cli.errors import UsageError
from graphher_cli.goals.calls import GoalCalls, Query

BISECTIONS = 12


class Reference:
    """An earlier step under several goals, with what the goal functions gave for it then.

    Two of the goals lie just on either side of the tolerance, so that even a small change of that shows.
    """

    def __init__(self, calls: GoalCalls, step: Query) -> None:
        shares = {0.0, 1.0}
        with suppress(UsageError):  # The functions need not take goals that lie between two real ones.
            for function in (calls.raw_rewards, calls.looped_endings):
                shares.update(_steepest(function, step))
        self._query = step.under(*(step.achieved.toward(step.desired, share) for share in sorted(shares)))
        self._rewards, self._endings = self._rewards_now(calls), calls.looped_endings(self._query)
        self._state = _state_read_by(calls.functions.reward)
        self.spans_tolerance = len(shares) > 2  # It does not if the step was at its goal.

    def _rewards_now(self, calls: GoalCalls) -> np.ndarray:
        return np.concatenate(calls.raw_rewards(self._query), axis=None)

    def check(self, calls: GoalCalls) -> None:
        """Refuses a `compute_reward` whose answer has changed, and sets aside a `compute_terminated` whose has."""
        now = self._rewards_now(calls)
        if (changed := ~np.isclose(now, self._rewards, rtol=1e-4, atol=1e-5, equal_nan=True)).any():
            evidence = f"for one step it gave {self._rewards[changed][0] + 0:.6g}, and later {now[changed][0] + 0:.6g}"
            raise live_state_error(self.changed_state(calls) or list(self._state), evidence)
        if not calls.facts.terminated_wrong:
            calls.facts.terminated_wrong = not np.array_equal(calls.looped_endings(self._query), self._endings)

    def changed_state(self, calls: GoalCalls) -> list[str]:
        """The names of the variables that `compute_reward` reads, and that were seen to change."""
        now = _state_read_by(calls.functions.reward)
        return [name for name in now if now[name] != self._state.get(name)]


def live_state_error(names: list[str], evidence: str) -> UsageError:
    """The refusal of a `compute_reward` that reads these variables."""
    state = f" ({', '.join(sorted(names))})" if names else ""
    return UsageError(
        f"compute_reward reads the env's live state{state}: {evidence}. Hindsight calls it long after the step. Have "
        "step() put what it needs into info, and read it from there. To change the task on purpose, use a curriculum."
    )


def _steepest(function: Callable[[Query], Any], step: Query) -> tuple[float, ...]:
    """Two close shares of the way from the achieved goal to the desired one, between which `function` changes."""

    def value(share: float) -> float:
        return float(np.sum(function(step.under(step.achieved.toward(step.desired, share)))))

    low, high, at_low, at_high = 0.0, 1.0, value(0), value(1)
    for _ in range(BISECTIONS if at_low != at_high else 0):
        at_middle = value(middle := (low + high) / 2)
        if abs(at_middle - at_low) > abs(at_high - at_middle):
            high, at_high = middle, at_middle
        else:
            low, at_low = middle, at_middle
    return low, high


def _state_read_by(function: Any) -> dict[str, str]:
    """The attributes, globals and enclosed variables that a function's code names, each with its value as text.

    It follows calls of the object's other methods, and of functions in the same module.
    """
    owner = getattr(function, "__self__", None)
    owners = [one for one in (owner, getattr(owner, "unwrapped", None)) if hasattr(one, "__dict__")]
    state: dict[str, str] = {}
    functions = [getattr(function, "__func__", function)]
    for current in filter(inspect.isfunction, functions):  # The list grows as calls are found.
        outer = inspect.getclosurevars(current)
        found = [*outer.globals.items(), *outer.nonlocals.items()]
        for name in current.__code__.co_names:
            for one in owners:
                holders = [vars(one), *map(vars, type(one).__mro__)]
                found += [(f"self.{name}", getattr(at[name], "fget", at[name])) for at in holders if name in at]
        for name, value in found:
            if not (callable(value) or inspect.ismodule(value)):
                state.setdefault(name, repr(value))
            elif (name.startswith("self.") or inspect.getmodule(value) is inspect.getmodule(current)) and all(
                value is not seen for seen in functions
            ):
                functions.append(value)
    return state
