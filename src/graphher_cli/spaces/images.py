"""Which leaves are pictures, and which of their axes are channels."""

import math

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.spaces.graphs import Rows

MIN_SIDE = 5  # A smaller array of bytes is taken for a table.
MIN_GREY_SIDE = 16  # The same, where no axis of channels or no type of bytes suggests a picture.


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
