"""The wrapper that lets stock SB3 loops and vector envs carry any observation."""

from typing import Any

import gymnasium
import numpy as np
import torch

from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import with_observed_mask
from graphher_cli.errors import GraphTooLarge
from graphher_cli.pipelines import Call
from graphher_cli.spaces.codec import Arrays, ObservationCodec, contains_graph
from graphher_cli.spaces.graphs import Rows
from graphher_cli.spaces.keys import COUNTS

PROBE_STARTS = 20  # resets that are sampled when nothing states the padding limits
PROBE_MARGIN = 4  # how many times the largest sampled graph the limits allow


def padding_limits(env: gymnasium.Env, max_nodes: int | None = None, max_edges: int | None = None) -> tuple[int, int]:
    """Returns the numbers of nodes and edges that graphs are padded to.

    A limit that is not given is the env's attribute of that name, or else lies well above the env's first graphs.
    """
    if not contains_graph(env.observation_space):
        return 1, 1
    nodes, edges = (
        given or (env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None)
        for name, given in (("max_nodes", max_nodes), ("max_edges", max_edges))
    )
    if nodes is None or edges is None:
        codec = ObservationCodec(env.observation_space)
        # The generator is put back afterwards, or envs that are never seeded would all repeat each other.
        rng = env.np_random
        counts = [codec.encode(env.reset(seed=seed)[0])[COUNTS] for seed in range(PROBE_STARTS)]
        env.np_random = rng
        most_nodes, most_edges = np.max(counts, axis=0)
        nodes = nodes or max(PROBE_MARGIN * most_nodes, 32)
        edges = edges or max(2 * PROBE_MARGIN * most_edges, 8 * nodes)
    return int(nodes), int(edges)


class AdaptedEnv(gymnasium.Wrapper):
    """Gives a one-level Dict of fixed-size arrays: nested leaves get dotted keys, and graphs are padded.

    Takes a ready `interface`, or the keyword arguments of `EnvInterface`.
    """

    def __init__(self, env: gymnasium.Env, interface: EnvInterface | None = None, **options: Any) -> None:
        if options.get("mask_actions"):
            env = with_observed_mask(env)
        super().__init__(env)
        if interface is None:
            nodes, edges = padding_limits(env, options.pop("max_nodes", None), options.pop("max_edges", None))
            interface = EnvInterface(
                env.observation_space, env.action_space, max_nodes=nodes, max_edges=edges, env=env, **options
            )
        self.interface = interface
        self.observation_space = interface.observation_space
        self.action_space = interface.action_space
        self._history: dict[str, torch.Tensor] = {}
        self._n_nodes = 0

    def reset(self, **kwargs: Any) -> tuple[Arrays, dict[str, Any]]:
        """Resets the env and the env pipeline's history."""
        observation, info = self.env.reset(**kwargs)
        return self._padded(observation, self._call(episode_start=True)), info

    def step(self, action: Any) -> Any:
        """Steps with a policy's action. Of a per-node action, the rows of padding are dropped."""
        action = np.asarray(action)
        if self.interface.action == "per_node":
            action = action[: self._n_nodes]
        observation, reward, terminated, truncated, info = self.env.step(self.interface.to_env(action, exploring=True))
        call = self._call(episode_start=False)
        padded = self._padded(observation, call)
        if call.info:
            info = info | {key: value.item() for key, value in call.info.items()}
        return padded, reward, terminated, truncated, info

    def _call(self, episode_start: bool) -> Call:
        return Call(exploring=True, episode_start=torch.tensor([episode_start]), history=self._history)

    def _padded(self, observation: Any, call: Call) -> Arrays:
        packed = self.interface.observe([observation], call)
        padded = {}
        for key, leaf in self.interface.observation_space.items():
            values = packed[key]
            if not isinstance(leaf, Rows):
                padded[key] = values[0]
                continue
            if len(values) > leaf.shape[0]:
                what = ("nodes", "edges")[leaf.column]
                raise GraphTooLarge(
                    f"A graph has {len(values)} {what}, over the padding limit of {leaf.shape[0]}. "
                    f"Raise it with env.max_{what}={2 * len(values)}."
                )
            padded[key] = np.zeros(leaf.shape, leaf.dtype)
            padded[key][: len(values)] = values
        if COUNTS in padded:
            self._n_nodes = int(padded[COUNTS][0])
        return padded
