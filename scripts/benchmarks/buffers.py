"""Sampling cost and memory of the buffers, beside SB3's and PyG's."""

from functools import partial
from typing import Any

import numpy as np
import torch
from harness import per_call, run_parts, table
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from torch_geometric.data import Batch, Data

from graphher_cli.algorithms import DDPG, PPO
from graphher_cli.algorithms.sampling import GATHER_ROWS
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.spaces.keys import EDGES, LINKS, NODES

FILLED_AT_ONCE = 100  # envs, so that a million transitions are added in seconds


def filled(buffer_class: Any, size: int) -> Any:
    """A buffer full of copies of real FetchPush episodes."""
    envs = DummyVecEnv([partial(make_env, "FetchPush-v4")])
    envs.seed(0)
    observation, steps = envs.reset(), []
    for _ in range(100):
        action = envs.action_space.sample()[None]
        following, reward, done, infos = envs.step(action)
        last = {key: value[None] for key, value in infos[0]["terminal_observation"].items()} if done[0] else following
        before, after = ({k: v.repeat(FILLED_AT_ONCE, 0) for k, v in o.items()} for o in (observation, last))
        steps.append(
            (before, after, *(v.repeat(FILLED_AT_ONCE, 0) for v in (action, reward, done)), infos * FILLED_AT_ONCE)
        )
        observation = following
    buffer = buffer_class(size, envs.observation_space, envs.action_space, envs, "cpu", FILLED_AT_ONCE)
    for step in range(size // FILLED_AT_ONCE):
        buffer.add(*steps[step % len(steps)])
    return buffer


def array_bytes(value: Any) -> int:
    return sum(map(array_bytes, value.values())) if isinstance(value, dict) else getattr(value, "nbytes", 0)


def hindsight() -> None:
    peer, ours, small = (
        filled(HerReplayBuffer, 10**6),
        filled(HindsightReplayBuffer, 10**6),
        filled(HindsightReplayBuffer, 10**4),
    )
    theirs, large, little = per_call(*(partial(buffer.sample, 256) for buffer in (peer, ours, small)), repeats=200)
    gathered = per_call(partial(ours.sample, GATHER_ROWS), repeats=10)[0] * 256 / GATHER_ROWS
    table(
        ["FetchPush", "SB3", "graphher", "Ratio"],
        [
            ["Sample 256 of 1M", f"{theirs * 1e3:.2f} ms", f"{large * 1e3:.3f} ms", f"{theirs / large:.1f}× faster"],
            ["The same, as training gathers them", "", f"{gathered * 1e3:.3f} ms", f"{theirs / gathered:.1f}× faster"],
            ["Sample 256 of 10k", "", f"{little * 1e3:.3f} ms", f"1M costs {large / little:.2f}× this"],
            [
                "Bytes a transition",
                f"{array_bytes(vars(peer)) / 1e6:.0f} in arrays",
                f"{ours.store.nbytes / 1e6:.1f}",
                "",
            ],
        ],
    )


def springs(n_nodes: Any, **limits: int) -> AdaptedEnv:
    return AdaptedEnv(make_env("graphher/SpringNetwork-v0", {"n_nodes": n_nodes}), **limits)


def graph_batches() -> None:
    buffer = PPO("GnnPolicy", springs([3, 6]), n_steps=2048, n_epochs=1, seed=0).learn(2048).rollout_buffer
    indices = np.random.default_rng(0).permutation(2048)[:256]
    singles = [buffer.take(np.array([index])).observations for index in indices]
    graphs = [Data(x=one[NODES], edge_index=one[LINKS].long().t(), edge_attr=one[EDGES]) for one in singles]
    calls = (partial(Batch.from_data_list, graphs), lambda: buffer.take(indices).observations.pyg())
    expected, found = (call() for call in calls)
    same = all(torch.equal(expected[key], found[key]) for key in ("x", "edge_index", "edge_attr", "batch", "ptr"))
    theirs, ours = per_call(*calls, repeats=30)
    table(
        ["256 graphs", "Batch.from_data_list", "graphher", "Ratio", "Identical"],
        [["One minibatch", f"{theirs * 1e3:.2f} ms", f"{ours * 1e3:.3f} ms", f"{theirs / ours:.1f}×", same]],
    )


def graph_scaling() -> None:
    cases, models = ((20, 20), (20, 2000), (200, 200)), []
    for n_nodes, limit in cases:
        env = springs(n_nodes, max_nodes=limit, max_edges=2 * limit)
        arguments = {"replay_buffer_class": HindsightReplayBuffer, "buffer_size": 600, "learning_starts": 900}
        models.append(DDPG("GnnPolicy", env, seed=0, **arguments).learn(900))
    times = per_call(*(partial(model.train, 2, 64) for model in models), repeats=1, rounds=5)
    sizes = [model.replay_buffer.store.nbytes for model in models]
    table(
        ["Nodes", "Padding limit", "Buffer memory", "Update time"],
        [
            [*case, f"{size / sizes[0]:.2f}×", f"{t / times[0]:.2f}×"]
            for case, size, t in zip(cases, sizes, times, strict=True)
        ],
    )


if __name__ == "__main__":
    run_parts(__doc__, hindsight, graph_batches, graph_scaling)
