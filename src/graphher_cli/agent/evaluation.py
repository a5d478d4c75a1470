"""Judging a policy in the unmodified env, on seeded episodes that training never sees."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from graphher_cli.agent.agent import Agent
from graphher_cli.agent.workers import EnvWorker
from graphher_cli.envs.outcomes import OUTCOME, Outcome, OutcomeRecorder, SuccessRule, judged_together, with_time_limit
from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.runs.logs import COUNTED, OUTCOMES


def play(
    agent: Agent,
    env: gymnasium.Env,
    rule: SuccessRule,
    episodes: int,
    seed: int,
    max_steps: int,
    on_step: Callable[[dict[str, Any]], None] = lambda info: None,
    *,
    info_keys: Sequence[str] = (),
    deterministic: bool = True,
    stop: Callable[[], bool] = lambda: False,
) -> list[Outcome]:
    """Plays episodes in order, and gives their outcomes. Sampled actions are seeded by their episode.

    `max_steps` ends the episodes of an env that has no time limit. `on_step` gets the info of each reset and step.
    Once `stop()` is true, no further step is taken. A NaN or infinite action or return raises `FloatingPointError`.
    """
    env = OutcomeRecorder(with_time_limit(env, max_steps), rule, info_keys)
    outcomes: list[Outcome] = []
    while len(outcomes) < episodes and not stop():
        own_seed = episode_seed(seed, EVALUATION, 0, len(outcomes))
        observation, info = env.reset(seed=own_seed)
        if not deterministic:
            torch.manual_seed(own_seed)
        state = None
        on_step(info)
        while OUTCOME not in info and not stop():
            action, state = _act(agent, observation, state, deterministic)
            observation, _, _, _, info = env.step(action)
            on_step(info)
        if OUTCOME in info:
            require_finite(info[OUTCOME])
            outcomes.append(info[OUTCOME])
    return judged_together(outcomes)


def play_in_workers(
    agent: Agent, workers: list[EnvWorker], episodes: int, seed: int, stop: Callable[[], bool] = lambda: False
) -> list[Outcome]:
    """The outcomes of `play` with deterministic actions, if each episode follows from its seed alone.

    The workers are served in a fixed order, so which one plays an episode never depends on their speed. The policy
    sees one observation at a time, because its rounding would differ with the size of a batch.
    """
    outcomes: dict[int, Outcome] = {}
    unplayed = iter(range(episodes))
    playing: dict[EnvWorker, tuple[int, Any]] = {}  # each busy worker's episode, and the agent's state in it

    def start_episode(worker: EnvWorker) -> None:
        if (number := next(unplayed, None)) is not None:
            worker.reset(episode_seed(seed, EVALUATION, 0, number))
            playing[worker] = number, None

    for worker in workers:
        start_episode(worker)
    while playing and not stop():
        worker = next(iter(playing))
        number, state = playing.pop(worker)  # It goes to the back of the queue.
        observation, outcome = worker.result()
        if outcome is None:
            action, state = _act(agent, observation, state, deterministic=True)
            worker.step(action)
            playing[worker] = number, state
        else:
            require_finite(outcome)
            outcomes[number] = outcome
            start_episode(worker)
    return judged_together([outcomes[number] for number in sorted(outcomes)])


def _act(agent: Agent, observation: Any, state: Any, deterministic: bool) -> tuple[Any, Any]:
    action, state = agent.predict(observation, state, deterministic=deterministic)
    if isinstance(action, np.ndarray) and action.dtype.kind == "f" and not np.isfinite(action).all():
        raise FloatingPointError("the policy gave a NaN action in an evaluation; check the env's observations")
    return action, state


def require_finite(outcome: Outcome) -> None:
    """Refuses an evaluation episode whose return is no number, as no later score could be compared with it."""
    if not math.isfinite(outcome["return"]):
        raise FloatingPointError("the env gave a NaN or infinite reward in an evaluation")


def summarise(outcomes: list[Outcome], info_keys: Sequence[str] = ()) -> dict[str, Any]:
    """The rates of success, the outcome counts, and the means of return, length and `info_keys`. Unknown is None."""
    known = {name: [one[name] for one in outcomes if one[name] is not None] for name in (*COUNTED, *info_keys)}
    counts = {name: sum(known[name]) if known[name] else None for name in OUTCOMES}
    means = {name: float(np.mean(values)) if values else None for name, values in known.items()}
    returns = [outcome["return"] for outcome in outcomes]
    return {
        "episodes": len(outcomes),
        "success_rate": means["success"],
        "success_any_step": means["success_any_step"],
        "return": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "length": float(np.mean([outcome["length"] for outcome in outcomes])),
        **counts,
        **{key: means[key] for key in info_keys},
    }


def describe(result: dict[str, Any], info_keys: Sequence[str] = ()) -> str:
    """A result of `summarise` as one line."""
    rate, on_any_step = result["success_rate"], result["success_any_step"]
    also = "" if on_any_step in (None, rate) else f" ({on_any_step:.0%} on any step)"
    success = "" if rate is None else f"success {rate:.0%}{also}, "
    more = "".join(f", {key} {result[key]:.5g}" for key in info_keys if result.get(key) is not None)
    return (
        f"{success}return {result['return']:.2f} ± {result['return_std']:.2f}{more} over {result['episodes']} episodes"
    )
