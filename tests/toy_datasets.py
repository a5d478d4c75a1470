"""Small datasets that Minari itself writes, from episodes that a test may spoil first."""

from pathlib import Path

import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from graphher_cli.demos.episodes import read_episodes
from graphher_cli.demos.fitting import fit_dataset
from graphher_cli.envs.adapter import AdaptedEnv


def read(source, env, clip_actions=False, keys=None, **options):
    """The episodes as a run in `env` would see them."""
    interface = AdaptedEnv(env, **options).interface
    return list(read_episodes(fit_dataset(source, env, interface, clip_actions, keys), interface))


def to_goal(observation):
    """The best action in the Puck envs."""
    return np.clip(10 * (observation["desired_goal"] - observation["achieved_goal"]), -2, 2).astype(np.float32)


def episodes_of(env, controller=None, count=3):
    """Episodes of an env with a one-level Dict observation, as arguments of `EpisodeBuffer`."""
    env.action_space.seed(0)
    episodes = []
    for seed in range(count):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:4]):
            action = controller(observations[-1]) if controller else env.action_space.sample()
            observation, *result = env.step(action)
            observations.append(observation)
            steps.append((action, *result))
        *arrays, infos = zip(*steps, strict=True)
        episode = dict(zip(("actions", "rewards", "terminations", "truncations"), map(np.array, arrays), strict=True))
        episodes.append(episode | {"observations": _stacked(observations), "infos": _stacked([infos[0], *infos])})
    return episodes


def _stacked(dicts):
    return {key: np.array([one[key] for one in dicts]) for key in dicts[0]}


def stored(folder, env, episodes, **spaces):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space} | spaces
    storage = MinariStorage.new(folder / "data", **spaces)
    storage.update_episodes([EpisodeBuffer(**episode) for episode in episodes])
    storage.update_metadata({"dataset_id": "toy-v0", "minari_version": minari.__version__})
    return folder


def rewrite(folder, key, change, seeds=True):
    """Changes one array of each episode in place, and may erase the seeds."""
    with h5py.File(Path(folder, "data", "main_data.hdf5"), "a") as file:
        for episode in file.values():
            episode[key][...] = change(episode[key][...])
            if not seeds:
                episode.attrs.pop("seed", None)
