"""A curriculum: stages of env arguments that a run's training envs go through, with one buffer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings, Stage
from graphher_cli.envs.outcomes import Outcome, find_success_key, read_flag
from graphher_cli.errors import UsageError
from graphher_cli.goals.functions import goal_functions, require_goal_keys
from graphher_cli.runs.logs import STAGE
from graphher_cli.spaces.keys import ACHIEVED_GOAL, DESIRED_GOAL
from graphher_cli.training.console import say
from graphher_cli.training.snapshot import rng_kept


class StagedEnv(gymnasium.Wrapper):
    """Stands for the env that `build(stage)` gives. A change of `stage` takes effect at the next reset."""

    def __init__(self, build: Callable[[int], gymnasium.Env]) -> None:
        super().__init__(build(0))
        self._build = build
        self.stage = self._built_stage = 0

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode of the current stage."""
        if self.stage != self._built_stage:
            self.env.close()
            self.env, self._built_stage = self._build(self.stage), self.stage
        return self.env.reset(**kwargs)


class PracticeGoals(gymnasium.Wrapper):
    """In a `share` of episodes, moves the goal by a random part of `offset`, and judges the steps by that goal.

    The offset is repeated along a longer goal, so it moves every object's position alike. A practice episode is a
    success if its last step has the reward of a goal that is met. Only a crash or a time limit ends it.
    """

    def __init__(self, env: gymnasium.Env, share: float, offset: Sequence[float], success_key: str | None) -> None:
        super().__init__(env)
        require_goal_keys(env.observation_space)
        space: Any = env.observation_space
        goal = space[DESIRED_GOAL]
        goal = goal.feature_space if isinstance(goal, spaces.Sequence) else goal
        if not (isinstance(goal, spaces.Box) and goal.dtype.kind == "f" and goal.shape) or goal.shape[-1] % len(offset):
            raise UsageError(
                f"practice.offset has {len(offset)} values, which do not fit a goal of {goal}. Practice needs goals "
                "of floats, and a value for each axis."
            )
        self.share, self._success_key = share, success_key
        self._offset = np.resize(offset, goal.shape[-1]).astype(goal.dtype)
        self._rng = np.random.default_rng()
        self._shift: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        """Starts an episode. Its seed also decides on the practice goal, so that it can be played again."""
        observation, info = self.env.reset(seed=seed, **kwargs)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # The env's own generator starts from `seed` alone.
        self._shift = self._rng.random() * self._offset if self._rng.random() < self.share else None
        self._reward = goal_functions(self.env).reward
        return self._shifted(observation), info

    def step(self, action: Any) -> Any:
        """Steps the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._shift is None:
            return observation, reward, terminated, truncated, info
        achieved, own_goal = observation[ACHIEVED_GOAL], observation[DESIRED_GOAL]
        own, practice, best = (
            float(np.sum(self._reward(achieved, goal, info))) for goal in (own_goal, own_goal + self._shift, achieved)
        )
        key = self._success_key or find_success_key(info)
        if terminated and (own >= best or (key and read_flag(info, key))):  # That goal is not the learner's.
            terminated, truncated = False, True
        if key:
            info = info | {key: practice >= best}
        return self._shifted(observation), float(reward) - own + practice, terminated, truncated, info

    def _shifted(self, observation: dict[str, Any]) -> dict[str, Any]:
        if self._shift is None:
            return observation
        return observation | {DESIRED_GOAL: observation[DESIRED_GOAL] + self._shift}


def stages_of(settings: Settings) -> list[Stage]:
    """The config's stages, and after them the task itself, which never ends."""
    return [*settings.curriculum, Stage()]


def describe_stage(stage: Stage) -> str:
    """A stage's line in the start-up summary."""
    task = ", ".join(f"{name}={value}" for name, value in stage.kwargs.items()) or "the task"
    practice = f", with {stage.practice.share:.0%} practice goals" if stage.practice else ""
    ends = [f"{stage.steps:,} steps"] if stage.steps else []
    ends += [f"{stage.success_rate:.0%} of {stage.episodes} episodes succeed"] if stage.success_rate is not None else []
    return f"{task}{practice}, until {' or '.join(ends) or 'the end'}"


def stage_env(settings: Settings, kwargs: dict[str, Any], index: int) -> gymnasium.Env:
    """The training env of one stage, with these further `kwargs`."""
    stage = stages_of(settings)[index]
    with rng_kept():  # Building seeds the global generators, from which exploration draws.
        env = build_env(settings.env, settings.seed, **kwargs | stage.kwargs)
    if stage.practice is None:
        return env
    try:
        return PracticeGoals(env, stage.practice.share, stage.practice.offset, settings.env.success_key)
    except BaseException:
        env.close()
        raise


@dataclass
class Progress:
    """How far a curriculum has got."""

    playing: list[int]  # the stage of each env's current episode
    stage: int = 0
    since: int = 0  # the step at which the stage began
    successes: list[bool] = field(default_factory=list)  # of the stage's latest episodes


class Curriculum:
    """Moves the training envs from stage to stage. Each env changes over when its episode ends."""

    def __init__(self, settings: Settings, envs: VecEnv, buffer: Any) -> None:
        self._stages, self._envs = stages_of(settings), envs
        self.progress = Progress([0] * envs.num_envs)
        self._contract = getattr(buffer, "contract", None)
        # Hindsight may have an env of its own to compute rewards, which must keep up with those that train.
        self._reward_env: StagedEnv | None = None
        if settings.curriculum and settings.relabels_in_own_env:
            self._reward_env = StagedEnv(lambda index: stage_env(settings, {}, index))
            self._switch_envs()
            buffer.set_env(self._reward_env)

    def update(self, step: int, episodes: list[Outcome]) -> bool:
        """Counts the episodes that have ended, and goes on to the next stage if it is time. Says whether it did."""
        progress, stage = self.progress, self._stages[self.progress.stage]
        for episode in episodes:
            if progress.playing[episode["env"]] == progress.stage:
                progress.successes = [*progress.successes, bool(episode["success"])][-stage.episodes :]
            progress.playing[episode["env"]] = progress.stage
        rate = sum(progress.successes) / stage.episodes if len(progress.successes) == stage.episodes else -1
        mastered = stage.success_rate is not None and rate >= stage.success_rate
        if advances := mastered or (stage.steps is not None and step - progress.since >= stage.steps):
            self.progress = Progress(progress.playing, progress.stage + 1, step)
            self._switch_envs()
            say(f"step {step:,}: stage {self.progress.stage + 1} of the curriculum begins")
        self._inform_contract()
        return advances

    def _switch_envs(self) -> None:
        self._envs.set_attr("stage", self.progress.stage)
        if self._reward_env is not None:
            self._reward_env.stage = self.progress.stage
            with rng_kept():
                self._reward_env.reset(seed=0)

    def _inform_contract(self) -> None:
        """Tells hindsight when episodes of an earlier stage, which may have had another reward, are under way."""
        if self._contract is not None:
            self._contract.in_transition = set(self.progress.playing) != {self.progress.stage}
            if self._stages[self.progress.stage].practice:  # Its episodes go on at their goals.
                self._contract.facts.went_on_after_success = True

    def logged(self) -> dict[str, int]:
        """The stage for metrics.csv, counted from 1. A run without a curriculum logs none."""
        return {STAGE: self.progress.stage + 1} if len(self._stages) > 1 else {}

    def get_state(self) -> dict[str, Any] | None:
        """The progress as plain data."""
        return asdict(self.progress) if len(self._stages) > 1 else None

    @contextlib.contextmanager
    def restoring(self, state: dict[str, Any] | None) -> Iterator[None]:
        """Restores what `get_state` gave. Within the block, each env is at the stage of its unfinished episode."""
        if state is not None:
            self.progress = Progress(**state)
            for index, stage in enumerate(self.progress.playing):
                self._envs.set_attr("stage", stage, index)
        yield
        if state is not None:
            self._switch_envs()
            self._inform_contract()

    def close(self) -> None:
        """Closes the env that it built for hindsight, if any."""
        if self._reward_env is not None:
            self._reward_env.close()
