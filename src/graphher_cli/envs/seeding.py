"""Gives every episode a seed from which it can be played again, and refuses the wrappers that would prevent that."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from graphher_cli.errors import GraphTooLarge, UsageError

TRAINING, EVALUATION, PROBING, RECORDING = range(4)  # Independent streams of seeds.
NO_STATE = (gymnasium.Env, gymnasium.Space, np.random.Generator, np.random.RandomState, random.Random)


def episode_seed(seed: int, stream: int, env: int, episode: int) -> int:
    """The seed of one episode of one env, in a run with this `seed`."""
    return int(np.random.SeedSequence([seed, stream, env, episode]).generate_state(1)[0])


class SeededEpisodes(gymnasium.Wrapper):
    """Seeds each episode by its number, whatever seed `reset` is given.

    A vector env resets its envs by itself, so its owner steers those resets through two attributes.
    """

    next_options: dict[str, Any] | None = None  # for the next reset alone
    holds_reset = False  # While it is set, `reset` leaves the env alone, and `replay` starts the next episode.

    def __init__(self, env: gymnasium.Env, seed: int, index: int, stream: int = TRAINING) -> None:
        super().__init__(env)
        self._stream, self._episode = (seed, stream, index), 0

    def reset(self, **_: Any) -> Any:
        """Starts the next episode. A reset that is held repeats the last one's result as a placeholder."""
        if not self.holds_reset:
            extra = {"options": self.next_options} if self.next_options else {}  # Some envs' reset takes no options.
            self._start = self.env.reset(seed=episode_seed(*self._stream, self._episode), **extra)
            self._episode, self.next_options = self._episode + 1, None
        return self._start

    def replay(self, episode: int, options: dict[str, Any] | None, actions: list[np.ndarray]) -> Any:
        """Plays `actions` in that episode. Gives the last observation, or None if the env ends or raises first."""
        self._episode, self.next_options, self.holds_reset = episode, options, False
        observation, _ = self.reset()
        for action in actions:
            try:
                observation, _, terminated, truncated, _ = self.env.step(action)
            except GraphTooLarge:
                raise
            except Exception:  # The env may be in another state now, in which this action is not valid.
                return None
            if terminated or truncated:
                return None
        return observation


def require_stateless_wrappers(env: gymnasium.Env, play: Callable[[], object]) -> None:
    """Refuses a wrapper whose observations or rewards depend on earlier episodes, as with running statistics.

    No run could save that state, and evaluation would have a state of its own. `play` must reset `env` with one fixed
    seed and take one fixed step. It is called three times, unless all wrappers are ours or those of `gymnasium.make`.
    """
    wrappers = []
    while isinstance(env, gymnasium.Wrapper):
        if not type(env).__module__.startswith(("graphher_cli.", "gymnasium.wrappers.common")):
            wrappers.append(env)
        env = env.env
    # Gymnasium's own are known by their switch, also around an env that does not repeat itself.
    found = [wrapper for wrapper in wrappers if getattr(wrapper, "update_running_mean", False)]
    if wrappers and not found:
        before = [_state(wrapper) for wrapper in wrappers]
        first, second = _trace(wrappers, play), _trace(wrappers, play)
        with contextlib.ExitStack() as stack:
            for wrapper, state in zip(wrappers, before, strict=True):
                stack.enter_context(_rewound(wrapper, state))
            rewound = _trace(wrappers, play)
        # Noise also differs from play to play, but putting the attributes back does not repeat it.
        traces = zip(wrappers, first, second, rewound, strict=True)
        found = [wrapper for wrapper, one, two, again in traces if one == again and one[0] == two[0] and one != two]
    if found:
        raise UsageError(
            f"The wrapper {type(found[0]).__name__} changes observations or rewards by what it has seen in earlier "
            "episodes. A run cannot save that, so evaluating, loading and resuming would go wrong. Remove it: the "
            "normalise piece scales observations by statistics that are saved, and reward_scale scales rewards."
        )


def _state(wrapper: Any) -> dict[str, bytes]:
    """A wrapper's attributes, apart from its env and its sources of random numbers."""
    return {name: _pickled(value) for name, value in vars(wrapper).items() if not isinstance(value, NO_STATE)}


@contextlib.contextmanager
def _rewound(wrapper: Any, state: dict[str, bytes]) -> Iterator[None]:
    """Gives a wrapper copies of the attributes that it had at `state`, for the block."""
    own, now = dict(vars(wrapper)), _state(wrapper)
    for name in now.keys() - state.keys():
        delattr(wrapper, name)
    vars(wrapper).update({name: pickle.loads(old) for name, old in state.items() if old and old != now.get(name)})
    try:
        yield
    finally:
        vars(wrapper).update(own)


def _trace(wrappers: list[Any], play: Callable[[], object]) -> list[list[list[bytes]]]:
    """What each wrapper was given during `play`, and what it gave."""
    random.seed(0)  # A wrapper may draw noise from the global generators.
    np.random.seed(0)
    with contextlib.ExitStack() as stack:
        calls = [[stack.enter_context(_recorded(layer)) for layer in (one.env, one)] for one in wrappers]
        play()
    return calls


@contextlib.contextmanager
def _recorded(env: Any) -> Iterator[list[bytes]]:
    """Lists the observations and rewards that `env` gives within the block."""
    results: list[bytes] = []

    def record(method: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        results.append(_pickled(result[:count]))
        return result

    own = dict(vars(env))  # It may be recorded twice, as one wrapper and as the env of another.
    env.reset, env.step = partial(record, env.reset, 1), partial(record, env.step, 2)
    try:
        yield results
    finally:
        del env.reset, env.step
        vars(env).update({name: own[name] for name in ("reset", "step") if name in own})


def _pickled(value: Any) -> bytes:
    """A value in a form that can be compared. It is empty for what cannot be pickled, such as a connection."""
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return b""
