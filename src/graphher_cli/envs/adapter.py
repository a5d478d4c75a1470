"""The wrapper that lets stock SB3 loops and vector envs carry any observation."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import with_observed_mask
from graphher_cli.errors import GraphTooLarge
from graphher_cli.pipelines import Call
from graphher_cli.spaces.codec import Arrays, ObservationCodec, contains_graph, has_kinds, with_kinds
from graphher_cli.spaces.graphs import NodeChoice, Rows, has_action_mask
from graphher_cli.spaces.keys import COUNTS, MASK

PROBE_STARTS = 20  # resets that are sampled for what the env does not state: padding limits, or a graph's kinds
PROBE_MARGIN = 4  # how many times the largest sampled graph the limits allow


def interface_for(
    env: gymnasium.Env,
    max_nodes: int | None = None,
    max_edges: int | None = None,
    read_kinds: bool = True,
    **options: Any,
) -> EnvInterface:
    """The interface of `env`, with the other `options` of `EnvInterface`. A graph env is reset, but takes no step.

    A padding limit that is not given is the env's attribute of that name, or else lies well above its first graphs.
    Without `read_kinds`, an env whose limits are known is not reset, and so cannot give `HeteroData`.
    """
    space = env.observation_space
    if not contains_graph(space):
        return EnvInterface(space, env.action_space, env=env, **options)
    nodes, edges = (
        given or (env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None)
        for name, given in (("max_nodes", max_nodes), ("max_edges", max_edges))
    )
    if nodes is None or edges is None or (read_kinds and has_kinds(with_kinds(space, _starts(env, 1)))):
        starts = _starts(env, PROBE_STARTS)
        space = with_kinds(space, starts)
        codec = ObservationCodec(space, node_mask=options.get("action") == "node")
        most_nodes, most_edges = np.max([codec.encode(start)[COUNTS] for start in starts], axis=0)
        nodes = nodes or max(PROBE_MARGIN * most_nodes, 32)
        edges = edges or max(2 * PROBE_MARGIN * most_edges, 8 * nodes)
    return EnvInterface(space, env.action_space, max_nodes=int(nodes), max_edges=int(edges), env=env, **options)


def _starts(env: gymnasium.Env, count: int) -> list[Any]:
    """Copies of the first observations of seeded episodes."""
    rng = env.np_random  # It is put back, or envs that are never seeded would all repeat each other.
    starts = [copy.deepcopy(env.reset(seed=seed)[0]) for seed in range(count)]
    env.np_random = rng
    return starts


def random_action(actions: Any, observations: spaces.Space, observation: Mapping[str, np.ndarray]) -> Any:
    """A sample of `actions` for one adapted observation. It obeys the mask, and chooses a node only if that is real."""
    if isinstance(actions, NodeChoice) and MASK not in observation:
        allowed = np.arange(actions.n) < observation[COUNTS][0]
    elif isinstance(actions, NodeChoice) or has_action_mask(observations):
        allowed = observation[MASK] != 0
    else:
        return actions.sample()
    mask = allowed.astype(np.int8)
    if isinstance(actions, spaces.MultiDiscrete):
        return actions.sample(mask=tuple(np.split(mask, actions.nvec.cumsum()[:-1])))
    return actions.sample(mask=mask)


class AdaptedEnv(gymnasium.Wrapper):
    """Gives a one-level Dict of fixed-size arrays: nested leaves get dotted keys, and graphs are padded.

    Takes a ready `interface`, or the keyword arguments of `interface_for`. Given both limits, it leaves the env alone
    unless `read_kinds` is true.
    """

    def __init__(self, env: gymnasium.Env, interface: EnvInterface | None = None, **options: Any) -> None:
        if options.get("mask_actions"):
            env = with_observed_mask(env)
        super().__init__(env)
        has_limits = options.get("max_nodes") and options.get("max_edges")
        self.interface = interface or interface_for(env, **{"read_kinds": not has_limits} | options)
        self.observation_space = self.interface.observation_space
        self.action_space = self.interface.action_space
        self._history: dict[str, torch.Tensor] = {}
        self._n_nodes, self._last_call = 0, Call(exploring=True)

    def reset(self, **kwargs: Any) -> tuple[Arrays, dict[str, Any]]:
        """Resets the env and the env pipeline's history."""
        observation, info = self.env.reset(**kwargs)
        return self._padded(observation, self._call(episode_start=True)), info

    def step(self, action: Any) -> Any:
        """Steps with a policy's action. Of a per-node action, the rows of padding are dropped."""
        action = np.asarray(action)
        if self.interface.action == "per_node":
            action = action[: self._n_nodes]
        observation, reward, terminated, truncated, info = self.env.step(self.interface.to_env(action, self._last_call))
        call = self._call(episode_start=False)
        padded = self._padded(observation, call)
        if call.info:
            info = info | {key: value.item() for key, value in call.info.items()}
        return padded, reward, terminated, truncated, info

    def _call(self, episode_start: bool) -> Call:
        return Call(exploring=True, episode_start=torch.tensor([episode_start]), history=self._history)

    def _padded(self, observation: Any, call: Call) -> Arrays:
        packed, self._last_call = self.interface.observe([observation], call), call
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
