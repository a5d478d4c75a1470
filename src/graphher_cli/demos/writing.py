"""Plays episodes, and writes them as a dataset."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos.dataset import RawEpisode
from graphher_cli.demos.layout import info_columns, pack, plain_space
from graphher_cli.demos.lerobot_writer import write_lerobot
from graphher_cli.demos.minari_files import write_minari
from graphher_cli.envs.seeding import RECORDING, episode_seed
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError, suggest
from graphher_cli.spaces.codec import contains_graph, with_kinds
from graphher_cli.spaces.records import RecordSpace

Controller = Callable[[Any], Any]  # From the env's own observation to its own action.
STOP = object()
WRITERS = {"minari": write_minari, "lerobot": write_lerobot}


def write_dataset(
    out: str | os.PathLike[str],
    env: gymnasium.Env,
    controller: Controller,
    episodes: int,
    seed: int = 0,
    *,
    action_space: spaces.Space | None = None,
    description: str | None = None,
    format: str = "minari",
) -> None:
    """Plays `controller` in `env`, and writes the episodes to the folder `out`, whole or not at all.

    Unlike Minari's own collector, it loses nothing to JPEG or to arrays that the env reuses, and it takes `Graph` and
    `Sequence` spaces. If the controller has a `reset` method, that is called before each episode. `action_space` takes
    the place of the env's. `format` is `minari` or `lerobot`.
    """
    if format not in WRITERS:
        raise UsageError(f"Unknown format '{format}'. {suggest(format, WRITERS)}")
    observed, acted = plain_space(env.observation_space), env.action_space if action_space is None else action_space
    observed = _with_kinds(observed, lambda: env.reset(seed=0)[0])
    left_out: set[str] = set()

    def episode(number: int) -> RawEpisode:
        getattr(controller, "reset", lambda: None)()
        return play(env, controller, acted, episode_seed(seed, RECORDING, 0, number), left_out=left_out)

    played = (episode(number) for number in range(episodes))  # `map` would take a StopIteration for the end.
    WRITERS[format](Path(out).expanduser(), env, observed, acted, played, description)
    if left_out:
        warnings.warn(
            f"The dataset leaves out these keys of info, which are neither text nor numbers of one shape: "
            f"{', '.join(sorted(left_out))}.",
            stacklevel=2,
        )


def play(
    env: gymnasium.Env,
    controller: Controller,
    acted: spaces.Space,
    seed: int | None,
    options: dict[str, Any] | None = None,
    left_out: set[str] | None = None,
) -> RawEpisode:
    """Plays until the episode ends or the controller gives `STOP`. `left_out` gains the unstored info keys."""
    space = env.observation_space
    keep = space.to_dict if isinstance(space, RecordSpace) else snapshot  # The env may reuse its arrays.
    observation, info = env.reset(seed=seed, options=options) if options else env.reset(seed=seed)
    observations, infos, actions, rewards = [keep(observation)], [snapshot(info)], [], []
    terminated = truncated = False
    while not (terminated or truncated) and (action := controller(observation)) is not STOP:
        actions.append(snapshot(action))
        observation, reward, terminated, truncated, info = env.step(action)
        observations.append(keep(observation))
        infos.append(snapshot(info))
        rewards.append(np.asarray(reward, float).item())
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    return RawEpisode(
        pack(_with_kinds(plain_space(space), lambda: observations[0]), observations),
        pack(acted, actions),
        np.array(rewards),
        is_last & bool(terminated),
        is_last & (bool(truncated) or not terminated),
        info_columns(infos, set() if left_out is None else left_out),
        seed,
        options,
    )


def _with_kinds(space: spaces.Space, first_observation: Callable[[], Any]) -> spaces.Space:
    """Only an observation shows the kinds of a `HeteroData`."""
    return with_kinds(space, [first_observation()]) if contains_graph(space) else space
