"""Leaves of an observation as rows of floats."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.spaces.graphs import Rows, require_modest_leaf, row_shape
from graphher_cli.spaces.keys import OBSERVATION


def as_dict_space(space: spaces.Space) -> spaces.Dict:
    """Returns a Dict space as it is, and puts any other space under the key `observation`."""
    return space if isinstance(space, spaces.Dict) else spaces.Dict({OBSERVATION: space})


def dict_space(leaves: Mapping[str, spaces.Space]) -> spaces.Dict:
    """Makes a Dict space with sorted keys, so that a network's input order never depends on how it was built."""
    return spaces.Dict(sorted(leaves.items()))


def width(leaf: spaces.Space) -> int:
    """The number of floats in a row of `features`."""
    return math.prod(row_shape(leaf)) if isinstance(leaf, spaces.Box) else spaces.flatdim(leaf)


def features(leaf: spaces.Space, value: torch.Tensor) -> torch.Tensor:
    """Turns a batch of a leaf's values into (rows, width) floats, with discrete values one-hot."""
    if isinstance(leaf, spaces.Discrete):
        choices = torch.arange(int(leaf.start), int(leaf.start + leaf.n), device=value.device)
        return (value.reshape(-1, 1) == choices).float()
    if isinstance(leaf, spaces.MultiDiscrete):
        sizes, starts = leaf.nvec.ravel(), leaf.start.ravel()
        # Each output compares one column of the value with one of that column's choices.
        column = np.repeat(np.arange(len(sizes)), sizes).tolist()
        choice = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, sizes, strict=True)])
        return (value.reshape(-1, len(sizes))[:, column] == value.new_tensor(choice.tolist())).float()
    return (value if value.dim() == 2 else value.reshape(value.shape[0], width(leaf))).float()


def float_leaf(like: spaces.Space, shape: tuple[int, ...]) -> spaces.Box:
    """Makes a space of unbounded floats with rows of `shape`: per node, edge or observation, as `like` is."""
    if isinstance(like, Rows):
        return type(like).of(like.shape[0], shape)
    require_modest_leaf(shape, "Make the observation smaller.")
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
