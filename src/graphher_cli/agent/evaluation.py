"""Judging a policy in the unmodified env, on seeded episodes that training never sees."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from graphher_cli.agent.agent import Agent
from graphher_cli.agent.behaviour import Behaviour
from graphher_cli.agent.workers import EnvGroup, EnvWorker, Request
from graphher_cli.envs.outcomes import Outcome, OutcomeRecorder, SuccessRule, judged_together, with_time_limit
from graphher_cli.envs.seeding import EVALUATION, episode_seed
from graphher_cli.runs.logs import BEHAVIOURS, COUNTED, OUTCOMES
from graphher_cli.spaces.keys import TASK

OWN_TURNS = 6  # The steps that this process takes while a worker takes one in each of its envs.
Place = tuple[Any, int]  # a group of envs, and the index of one of them
Episode = tuple[str | None, int]  # the task, if there are several, and the episode's number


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
    workers: Sequence[EnvWorker] = (),
    behaviour: Behaviour | None = None,
    tasks: Sequence[str] = (),
) -> list[Outcome]:
    """Plays episodes in order, and gives their outcomes. Sampled actions are seeded by their episode.

    `max_steps` ends the episodes of an env that has no time limit. `on_step` gets the info of each reset and step.
    Once `stop()` is true, no further step is taken. A NaN or infinite action or return raises `FloatingPointError`.
    With `behaviour`, the outcomes gain its flags. Each of the `tasks` of a `TaskSet` gets all of the `episodes`.

    `workers` play beside `env`, if the actions are deterministic. They are served in turn, so which one plays an
    episode never depends on their speed. The policy acts for all of a worker's envs in one pass.
    """
    own = EnvGroup([OutcomeRecorder(with_time_limit(env, max_steps), rule, info_keys)], on_step)
    workers = workers if deterministic else ()
    own_turns = max([1, *(len(worker.tasks) or OWN_TURNS for worker in workers)])
    groups: list[Any] = [*workers, *[own] * own_turns]
    outcomes: dict[Episode, Outcome] = {}
    everything: list[Episode] = [(task, number) for task in [*tasks] or (None,) for number in range(episodes)]
    # A worker's env that holds one task plays that task's episodes. All other envs take theirs from one queue.
    holders = {task: (worker, index) for worker in workers for index, task in enumerate(worker.tasks)}
    queues = {place: iter([one for one in everything if one[0] == task]) for task, place in holders.items()}
    unplayed = (one for one in everything if one[0] not in holders)
    playing: dict[Place, tuple[Episode, Any]] = {}  # each busy env's episode, and the agent's state in it
    notes: dict[Place, list[Any]] = {}  # what `behaviour` keeps of each busy env's observations

    def actions_for(observations: dict[Place, Any]) -> dict[Place, Any]:
        if len(observations) > 1 and _can_batch(agent, next(iter(observations.values()))):
            actions, _ = agent.predict(list(observations.values()), deterministic=True)
            return dict(zip(observations, actions, strict=True))
        chosen = {}
        for place, observation in observations.items():
            number, state = playing[place]
            chosen[place], state = agent.predict(observation, state, deterministic=deterministic)
            playing[place] = number, state
        return chosen

    def next_requests(group: Any, results: dict[int, Any]) -> dict[int, Request]:
        requests, going_on = {}, {}
        for index, (observation, outcome) in results.items():
            if behaviour is not None and (group, index) in playing:
                notes.setdefault((group, index), []).append(behaviour.note(observation))
            if outcome is not None:
                require_finite(outcome)
                task, _ = episode = playing.pop((group, index))[0]
                flags = {} if behaviour is None else behaviour.judge(notes.pop((group, index)), task)
                outcomes[episode] = flags | outcome | ({} if task is None else {TASK: task})
            if (group, index) in playing:
                going_on[group, index] = observation
            elif (following := next(queues.get((group, index), unplayed), None)) is not None:
                playing[group, index], own_seed = (following, None), episode_seed(seed, EVALUATION, 0, following[1])
                if not deterministic:
                    torch.manual_seed(own_seed)
                requests[index] = Request(seed=own_seed, task=following[0])
        for (_, index), action in actions_for(going_on).items():
            if isinstance(action, np.ndarray) and action.dtype.kind == "f" and not np.isfinite(action).all():
                raise FloatingPointError("the policy gave a NaN action in an evaluation; check the env's observations")
            requests[index] = Request(action=action)
        return requests

    waiting = deque(groups)
    while waiting and not stop():
        group = waiting.popleft()
        is_new = not any((group, index) in playing for index in range(group.size))
        results = dict.fromkeys(range(group.size), (None, None)) if is_new else group.receive()
        if requests := next_requests(group, results):
            group.send(requests)
            waiting.append(group)
    return judged_together([outcomes[episode] for episode in everything if episode in outcomes])


def _can_batch(agent: Agent, observation: Any) -> bool:
    """A state is each env's own, and `predict` could not tell a list of tuples from one observation."""
    return not (agent.has_state or isinstance(observation, tuple))


def require_finite(outcome: Outcome) -> None:
    """Refuses an evaluation episode whose return is no number, as no later score could be compared with it."""
    if not math.isfinite(outcome["return"]):
        raise FloatingPointError("the env gave a NaN or infinite reward in an evaluation")


def summarise(outcomes: list[Outcome], info_keys: Sequence[str] = ()) -> dict[str, Any]:
    """The rates of success, the outcome counts, and the means of return, length and `info_keys`. Unknown is None.

    It also has the share of each of the `BEHAVIOURS` that the episodes tell, and each task's own summary under `tasks`.
    """
    names = dict.fromkeys(one[TASK] for one in outcomes if isinstance(one.get(TASK), str))
    tasks = {name: _summary([one for one in outcomes if one[TASK] == name], info_keys) for name in names}
    return _summary(outcomes, info_keys) | ({"tasks": tasks} if tasks else {})


def _summary(outcomes: list[Outcome], info_keys: Sequence[str]) -> dict[str, Any]:
    more = [*(name for name in BEHAVIOURS if any(name in one for one in outcomes)), *info_keys]
    known = {name: [one[name] for one in outcomes if one.get(name) is not None] for name in (*COUNTED, *more)}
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
        **{key: means[key] for key in more},
    }


def describe(result: dict[str, Any], info_keys: Sequence[str] = ()) -> str:
    """A result of `summarise` as one line."""
    rate, on_any_step = result["success_rate"], result["success_any_step"]
    also = "" if on_any_step in (None, rate) else f" ({on_any_step:.0%} on any step)"
    success = "" if rate is None else f"success {rate:.0%}{also}, "
    more = "".join(f", {key} {result[key]:.5g}" for key in info_keys if result.get(key) is not None)
    did = ", ".join(f"{name} {result[name]:.0%}" for name in BEHAVIOURS[:3] if name in result.keys() - set(info_keys))
    line = (
        f"{success}return {result['return']:.2f} ± {result['return_std']:.2f}{more} over {result['episodes']} episodes"
    )
    return f"{line} ({did})" if did and rate != 1 else line


def describe_parts(results: dict[str, Any], info_keys: Sequence[str] = ()) -> str:
    """An indented line for each of the named results, to follow the line of the whole."""
    return "".join(f"\n  {name}: {describe(result, info_keys)}" for name, result in results.items())
