"""Keeps the episodes that were played to find or test a scene, so that the run learns from them too."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from graphher_cli.config.settings import Settings
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.scenes.scene import Scene
from graphher_cli.training.building import wrap_for_training


class Trial(NamedTuple):
    """One episode of a search."""

    actions: np.ndarray  # in [-1, 1], before any action pipeline
    start: Any  # what `reset` gave
    steps: list[tuple[Any, ...]]  # the env's own action, and what `step` gave


class Recorder(gymnasium.Wrapper):
    """Keeps a copy of all that the env gives."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._episodes: list[tuple[Any, list[tuple[Any, ...]]]] = []

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode."""
        start = self.env.reset(**kwargs)
        self._episodes.append((copy.deepcopy(start), []))
        return start

    def step(self, action: Any) -> Any:
        """Adds a step to it."""
        given, result = np.array(action), self.env.step(action)
        self._episodes[-1][1].append((given, *copy.deepcopy(result)))
        return result

    def trials(self, actions: Sequence[np.ndarray]) -> list[Trial]:
        """The last episodes that took a step, given the actions that a search chose in each."""
        played = [episode for episode in self._episodes if episode[1]]
        return [Trial(own, *one) for own, one in zip(actions, played[len(played) - len(actions) :], strict=True)]


class Playback(gymnasium.Wrapper):
    """Gives a trial in place of the env's own steps. It raises `StopIteration` once it is asked for any other step."""

    trial: Trial

    def reset(self, **_: Any) -> Any:
        """Starts the trial."""
        self._steps = iter(self.trial.steps)
        return self.trial.start

    def step(self, action: Any) -> Any:
        """Its next step."""
        recorded, *result = next(self._steps)
        if not np.allclose(action, recorded, 1e-3, 1e-5):
            raise StopIteration
        return tuple(result)


def store_trials(
    trials: Sequence[Trial],
    model: Any,
    settings: Settings,
    bare: gymnasium.Env,
    interface: EnvInterface,
    rule: SuccessRule,
) -> None:
    """Adds each trial to the model's buffer, as far as the policy could have played it with its repeat and scale."""
    # A curriculum starts with another task, and among several objects the trials aim at the first, not the one in turn.
    if not (trials and settings.scene) or settings.curriculum or settings.scene.get("objects") is not None:
        return
    scene, playback = Scene.checked(settings.scene), Playback(bare)
    env = wrap_for_training(playback, interface, rule, settings.seed, 0, gamma=settings.charged_gamma)
    for playback.trial in trials:
        is_spared = np.arange(playback.trial.actions.shape[1]) == scene.gripper.action
        actions = playback.trial.actions[:: int(settings.env.action_repeat)] / np.where(
            is_spared, 1, scene.action_scale
        )
        seen = _batched(env.reset()[0])
        with contextlib.suppress(StopIteration):
            for action in actions.clip(-1, 1).astype(np.float32).reshape(-1, *env.action_space.shape or ()):
                observation, reward, terminated, truncated, info = env.step(model.policy.unscale_action(action))
                info = info | {"TimeLimit.truncated": truncated and not terminated}
                done = np.array([terminated or truncated])
                model.replay_buffer.add(
                    seen, seen := _batched(observation), action[None], np.array([reward]), done, [info]
                )
                if done:
                    break
        model.replay_buffer.truncate_last_trajectory()


def _batched(observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: values[None] for key, values in observation.items()}
