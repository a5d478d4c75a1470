"""Leaves of an observation as the networks take them: as rows of floats, or as pictures."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.spaces.graphs import Rows, ranges, require_modest_leaf, row_shape
from graphher_cli.spaces.keys import OBSERVATION

MIN_SIDE = 5  # A smaller array of bytes is taken for a table.
MIN_GREY_SIDE = 16  # The same, where no axis of channels or no type of bytes suggests a picture.


class Scaled(spaces.Box):
    """Values that are at the networks' scale already, which `normalise` leaves alone and `select` keeps unasked."""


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
        choice = value.new_tensor(ranges(starts, sizes).tolist())
        return (value.reshape(value.shape[0], len(sizes))[:, column] == choice).float()
    return (value if value.dim() == 2 else value.reshape(value.shape[0], width(leaf))).float()


def float_leaf(like: spaces.Space, shape: tuple[int, ...]) -> spaces.Box:
    """Makes a space of unbounded floats with rows of `shape`: per node, edge or observation, as `like` is."""
    if isinstance(like, Rows):
        return type(like).of(like.shape[0], shape)
    require_modest_leaf(shape, "Make the observation smaller.")
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are height and width. Otherwise the channels are at the shorter end, as in SB3."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last < first)


def conv_shape(leaf: spaces.Space) -> tuple[int, int, int]:
    """The (channels, height, width) of a picture. Stacked frames count as more channels."""
    shape = leaf.shape or ()
    height, width = shape[-3:-1] if _has_channels_last(shape) else shape[-2:]
    return math.prod(shape) // (height * width), height, width


def is_image(leaf: spaces.Space) -> bool:
    """Whether a leaf holds pixels: bytes from 0 to 255, grey or with channels, and perhaps a stack of frames."""
    if not isinstance(leaf, spaces.Box) or isinstance(leaf, Rows) or leaf.dtype != np.uint8:
        return False
    if not 2 <= len(leaf.shape) <= 4 or not leaf.low.size or leaf.low.any() or leaf.high.min() != 255:
        return False
    return min(conv_shape(leaf)[1:]) >= (MIN_GREY_SIDE if len(leaf.shape) == 2 else MIN_SIDE)


def is_grid(leaf: spaces.Space) -> bool:
    """Whether a CNN reads a leaf by convolutions: an image, or any other Box of three or four axes."""
    is_box = isinstance(leaf, spaces.Box) and not isinstance(leaf, Rows)
    return is_image(leaf) or (is_box and len(leaf.shape or ()) in (3, 4) and all(leaf.shape or ()))


def is_picture(leaf: spaces.Space) -> bool:
    """Whether a leaf calls for a CNN: an image, or a grid of any type that is too large to be a table or a board."""
    return is_image(leaf) or (is_grid(leaf) and min(conv_shape(leaf)[1:]) >= MIN_GREY_SIDE)


def channels_first(leaf: spaces.Space, batch: torch.Tensor) -> torch.Tensor:
    """A batch of a leaf's values as (batch, channels, height, width)."""
    if _has_channels_last(leaf.shape or ()):
        batch = batch.movedim(-1, -3)
    return batch.reshape(batch.shape[0], *conv_shape(leaf))


def side_axes(leaf: spaces.Space) -> tuple[int, int]:
    """The axes of height and width, counted from the end."""
    return (-3, -2) if _has_channels_last(leaf.shape or ()) else (-2, -1)


def frame_shape(leaf: spaces.Space) -> tuple[int, ...]:
    """The shape of the parts that an image may share with the one before it: a stack's frames, or else the whole."""
    shape = leaf.shape or ()
    return shape[1:] if len(shape) == 4 or (len(shape) == 3 and not _has_channels_last(shape)) else shape
