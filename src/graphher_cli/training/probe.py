"""A few real episodes with random actions, to check an env before anything is trained on it."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.config.constructors import Constructor
from graphher_cli.envs.adapter import random_action
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.envs.seeding import PROBING
from graphher_cli.envs.vector import RecordVecEnv
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.errors import UsageError, brief, refusing
from graphher_cli.goals.contract import GoalContract
from graphher_cli.spaces.codec import Arrays
from graphher_cli.training.building import wrap_for_training

ENOUGH_STEPS = 100
ENOUGH_EPISODES = 2
MAX_STEPS_WITH_LIMIT = 1000  # An env with a time limit need not be run to that limit.
REPEATED_STEPS = 4  # The first step is played again, to see whether the env and its wrappers follow the seed.
SHARING_TEST_STEPS = 8  # The evaluator plays these, to see whether its env is apart from the training envs.
GYM_API = "reset must take seed and options and give (observation, info), and step must give five values."
WRONG_API = re.compile(r"cannot unpack|values to unpack|unexpected keyword argument '(seed|options)'")


class Step(NamedTuple):
    """One step of a vector env that holds a single env."""

    observation: Arrays
    action: np.ndarray
    following: Arrays


@dataclass
class Probe:
    """What the random episodes showed."""

    steps: int = 0
    episodes: int = 0
    longest: int = 0  # The env's time limit, or else the longest episode seen.
    rewards: list[float] = field(default_factory=list)
    info_keys: set[str] = field(default_factory=set)
    last_info: dict[str, Any] = field(default_factory=dict)  # That of the last episode's last step.
    step_bytes: float = 0.0  # What a buffer needs for one step.
    contract: GoalContract | None = None  # Only with hindsight.
    first_step: Step = field(init=False)
    moves: bool = False  # Whether any step changed the observation.
    repeatable: bool = True  # Whether the same seed and action gave that step again.


def trial_envs(env: gymnasium.Env, interface: EnvInterface, rule: SuccessRule) -> EpisodeTracker:
    """`env` in all the wrappers of training. Its seeds are the same in every run, and so is a config's verdict."""
    return EpisodeTracker(RecordVecEnv([lambda: wrap_for_training(env, interface, rule, 0, 0, PROBING)]))


def repeats(env: gymnasium.Env, interface: EnvInterface, step: Step) -> bool:
    """Whether the probe's first seed and action give the same observations again."""
    envs = trial_envs(env, interface, SuccessRule(threshold=0))  # This rule reads no key of the info.
    return _close(envs.reset(), step.observation) and _close(envs.step(step.action)[0], step.following)


def _close(first: Any, second: Arrays) -> bool:
    return all(np.allclose(first[key], values, rtol=1e-6, atol=1e-6) for key, values in second.items())


def most_probe_steps(env: gymnasium.Env, max_steps: int) -> int:
    """The most env steps that `probe_env` takes. It stops at the first episode's end after `ENOUGH_STEPS`."""
    if time_limit := env.spec and env.spec.max_episode_steps:
        max_steps = min(max_steps, MAX_STEPS_WITH_LIMIT, ENOUGH_STEPS - 1 + time_limit)
    return max_steps + REPEATED_STEPS


@contextlib.contextmanager
def env_errors_explained(when: Callable[[], str]) -> Iterator[None]:
    """Refuses an env that raises. Gymnasium's API is named only for an error that arises where the env is called."""
    with refusing(lambda cause: f"The env failed {when()} ({cause})."):
        try:
            yield
        except (TypeError, ValueError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            caller = frame.f_globals.get("__name__", "").partition(".")[0]
            if caller not in ("gymnasium", "graphher_cli") or not WRONG_API.search(str(error)):
                raise
            raise UsageError(
                f"The env does not follow Gymnasium's API ({brief(error)}): {GYM_API} "
                "Set GRAPHHER_TRACEBACK=1 to see where."
            ) from error


def probe_env(
    env: gymnasium.Env, interface: EnvInterface, rule: SuccessRule, run_buffer: Constructor, max_steps: int
) -> tuple[Probe, EpisodeReplayBuffer]:
    """Plays random episodes into a buffer, and returns that too. With hindsight, it checks the goal contract."""
    envs = trial_envs(env, interface, rule)
    buffer_class, arguments = run_buffer
    if buffer_class is None or not issubclass(buffer_class, EpisodeReplayBuffer):  # A rollout buffer needs a policy.
        buffer_class, arguments = EpisodeReplayBuffer, {}
    elif issubclass(buffer_class, HindsightReplayBuffer):
        arguments = arguments | {"env": env}
    buffer = buffer_class(2 * max_steps, envs.observation_space, envs.action_space, device="cpu", **arguments)
    probe = Probe(contract=getattr(buffer, "contract", None))
    time_limit = env.spec.max_episode_steps if env.spec else None
    with env_errors_explained(lambda: f"at step {probe.steps} of a trial with random actions"):
        _play(envs, buffer, probe, most_probe_steps(env, max_steps) - REPEATED_STEPS)
        probe.repeatable = repeats(env, interface, probe.first_step)
    probe.longest = time_limit or probe.longest
    probe.step_bytes = buffer.store.table.used_bytes / len(buffer.store)
    if probe.contract is not None and not probe.longest:
        raise UsageError(
            f"No episode ended in {probe.steps} steps, and hindsight works on whole episodes. "
            "Set env.max_episode_steps."
        )
    if isinstance(buffer, HindsightReplayBuffer):
        buffer.check_env(env)
    return probe, buffer


def _play(envs: VecEnv, buffer: EpisodeReplayBuffer, probe: Probe, max_steps: int) -> None:
    """Steps until an episode ends with enough seen, or for `max_steps`, and notes in `probe` what happens."""
    envs.action_space.seed(0)
    observation: Any = envs.reset()
    episode_start = 0
    while probe.steps < max_steps:
        action = np.array([random_action(envs.action_space, envs.observation_space, first_env(observation))])
        following, reward, done, infos = envs.step(action)
        if not probe.steps:
            probe.first_step = Step(observation, action, following)  # type: ignore[arg-type]
        probe.steps += 1
        probe.rewards.append(reward.item())
        # At an episode's end, `following` already belongs to the next episode.
        last = {key: np.array([value]) for key, value in infos[0].pop("terminal_observation", {}).items()}
        probe.info_keys |= set(infos[0]) - {"TimeLimit.truncated", "episode"}  # The vector env adds these.
        reached: Any = last or following
        probe.moves |= not all(np.array_equal(observation[key], values) for key, values in reached.items())
        buffer.add(observation, reached, action, reward, done, infos)
        observation = following
        if done:
            probe.episodes += 1
            probe.last_info = {key: value for key, value in infos[0].items() if key in probe.info_keys}
            probe.longest = max(probe.longest, probe.steps - episode_start)
            episode_start = probe.steps
            if probe.steps >= ENOUGH_STEPS and (probe.episodes >= ENOUGH_EPISODES or probe.longest >= ENOUGH_STEPS):
                break
    buffer.truncate_last_trajectory()


def first_env(observation: Any) -> Arrays:
    """The first env's part of a vector env's observation."""
    return {key: values[0] for key, values in observation.items()}
