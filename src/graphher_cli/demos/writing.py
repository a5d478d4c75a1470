"""Plays episodes, and writes them as a Minari dataset."""

import contextlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from graphher_cli.demos.dataset import RawEpisode, import_minari, minari_store
from graphher_cli.demos.layout import Leaves, info_columns, leaf_spaces, nest, pack, plain_space, stored_space
from graphher_cli.envs.seeding import RECORDING, episode_seed
from graphher_cli.envs.vector.slot import snapshot
from graphher_cli.errors import UsageError
from graphher_cli.spaces.codec import contains_graph, with_kinds
from graphher_cli.spaces.graphs import Rows
from graphher_cli.spaces.records import RecordSpace

Controller = Callable[[Any], Any]  # From the env's own observation to its own action.
STOP = object()


def write_dataset(
    out: str | os.PathLike[str],
    env: gymnasium.Env,
    controller: Controller,
    episodes: int,
    seed: int = 0,
    *,
    action_space: spaces.Space | None = None,
    description: str | None = None,
) -> None:
    """Plays `controller` in `env`, and writes the episodes to the folder `out`, whole or not at all.

    Unlike Minari's own collector, it loses nothing to JPEG or to arrays that the env reuses, and it takes `Graph` and
    `Sequence` spaces. If the controller has a `reset` method, that is called before each episode. `action_space` takes
    the place of the env's. In Minari's store, the path of `out` becomes the dataset's id.
    """
    minari, out = import_minari(), Path(out).expanduser()
    dataset_id = _dataset_id(out)
    observed, acted = plain_space(env.observation_space), env.action_space if action_space is None else action_space
    observed = _with_kinds(observed, lambda: env.reset(seed=0)[0])
    stored = [stored_space(space, {}) for space in (observed, acted)]
    leaves = [leaf for space in stored for leaf in leaf_spaces(space)]
    if slashed := [name for path, _ in leaves for name in path if "/" in str(name)]:
        raise UsageError(f"Minari cannot store the key '{slashed[0]}', because it has a slash. Rename it in the env.")
    left_out: set[str] = set()

    def episode(number: int) -> RawEpisode:
        getattr(controller, "reset", lambda: None)()
        return play(env, controller, acted, episode_seed(seed, RECORDING, 0, number), left_out=left_out)

    played: Iterable[RawEpisode] = (episode(number) for number in range(episodes))
    with _new_data_folder(out) as folder:
        if any(isinstance(leaf, Rows) for _, leaf in leaves):  # The padding is known only after the last episode.
            played = list(played)
            stored = [
                stored_space(observed, _limits(one.observations for one in played)),
                stored_space(acted, _limits(one.actions for one in played)),
            ]
        storage = minari.dataset.minari_storage.MinariStorage.new(folder, *stored, jpeg_encoding=False)
        storage.update_episodes(
            minari.data_collector.EpisodeBuffer(
                seed=one.seed,
                observations=nest(stored[0], one.observations),
                actions=nest(stored[1], one.actions),
                rewards=one.rewards,
                terminations=one.terminated,
                truncations=one.truncated,
                infos=one.infos,
            )
            for one in played
        )
        storage.update_episode_metadata(storage.apply(minari.EpisodeMetadataCallback()))
        metadata = {"dataset_id": dataset_id, "minari_version": minari.__version__}
        storage.update_metadata(metadata | _env_spec(env) | ({"description": description} if description else {}))
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)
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


def _limits(episodes: Iterable[Leaves]) -> dict[Any, int]:
    """The most rows that each array has in any episode."""
    limits: dict[Any, int] = {}
    for leaves in episodes:
        limits |= {path: max(array.shape[1], limits.get(path, 1)) for path, array in leaves.items() if array.ndim > 1}
    return limits


def _dataset_id(out: Path) -> str:
    """Minari lists a dataset only if its id is its path in the store, and an id needs a version."""
    folder, store = out.resolve(), minari_store().resolve()
    if not folder.is_relative_to(store):
        name = re.sub(r"[^-\w]", "_", folder.name) or "dataset"
        return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
    dataset_id = folder.relative_to(store).as_posix()
    try:
        import_minari().dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # Minari raises the latter for an id without a version.
        raise UsageError(
            f"'{out}' is in Minari's store, which could not list it. Name it like {store / 'namespace' / 'name-v0'}."
        ) from None
    return dataset_id


def _env_spec(env: gymnasium.Env) -> dict[str, str]:
    with contextlib.suppress(TypeError, ValueError):  # The spec holds a class or another object that JSON cannot.
        return {} if env.spec is None else {"env_spec": env.spec.to_json()}
    return {}


@contextlib.contextmanager
def _new_data_folder(out: Path) -> Iterator[Path]:
    """Gives a hidden folder that becomes `out/data` if all goes well. A bad `out` is refused before any work."""
    if os.path.lexists(out / "data"):
        raise UsageError(f"'{out}' already has a 'data' in it, which is never overwritten. Choose another folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".partial", ".", out))
    except OSError as error:
        raise UsageError(f"Cannot write to '{out}': {error.strerror}. Choose another folder.") from None
    try:
        yield scratch.absolute() / "data"  # Minari finds a dataset's size only from an absolute path.
        (scratch / "data").rename(out / "data")
    finally:
        shutil.rmtree(scratch)
