"""The features extractor that `policy=cnn` has by default."""

import math

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.keys import OBSERVATION

SMALL_SIDE = 8  # Layers halve a picture until no side is longer than this.
PATCH, PATCHED_SIDE = 4, 32  # From this side on, the first layer reads whole patches, which saves most arithmetic.
MIN_VARIANCE, MIN_SAMPLE = 1e-8, 4
MAX_CHANNELS, MAX_FEATURES = 1_024, 4_096


class ChannelScaler(nn.Module):
    """Standardises each channel by the mean and the variance of the pictures that have been trained on.

    Unlike a BatchNorm, it treats a picture alike in acting and in learning. Its buffers are named as a BatchNorm's,
    since that is how DQN finds what to copy to its target network.
    """

    batches: torch.Tensor
    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        """Standardises (batch, channels, height, width) pictures, and first takes them in if a loss will follow."""
        if self.training and torch.is_grad_enabled():
            self._observe(pictures.detach())
        # Spread over one picture, the statistics have its layout in memory, which makes the arithmetic much faster.
        blank, scale = torch.zeros_like(pictures[0]), (self.running_var + MIN_VARIANCE).rsqrt()
        return (pictures - (blank + self.running_mean[:, None, None])).mul_(blank + scale[:, None, None])

    def _observe(self, pictures: torch.Tensor) -> None:
        self.batches += 1
        # Each batch counts for less than the one before, so ever fewer of its pictures need to be read.
        sample = pictures[: max(len(pictures) // int(self.batches), MIN_SAMPLE)]
        variance, mean = torch.var_mean(sample, (0, 2, 3), correction=0)
        share = 1 / self.batches
        self.running_var.lerp_(variance + (1 - share) * (mean - self.running_mean).square(), share)
        self.running_mean.lerp_(mean, share)


def _tower(shape: tuple[int, int, int], channels: int, features: int, standardise: bool, pad: bool) -> nn.Sequential:
    """Convolutions, and then a normalised linear layer as in DrQ (Kostrikov et al., 2021)."""
    depth, *sides = shape
    # Pictures that are not standardised have an unknown scale, which a norm with no bias before it takes out.
    norm = nn.Identity() if standardise else nn.GroupNorm(1, channels, eps=MIN_VARIANCE)
    if min(sides) >= PATCHED_SIDE:
        above, beside = (math.ceil(-side % PATCH / 2) if pad else 0 for side in sides)
        first = nn.Conv2d(depth, channels, PATCH, PATCH, (above, beside), bias=standardise)
        sides = [(sides[0] + 2 * above) // PATCH, (sides[1] + 2 * beside) // PATCH]
    else:
        first = nn.Conv2d(depth, channels, 3, padding=1, bias=standardise)
    layers = nn.Sequential(first, norm, nn.ReLU())
    while len(layers) < 5 or max(sides) > SMALL_SIDE:
        stride = 2 if max(sides) > SMALL_SIDE else 1
        layers.extend([nn.Conv2d(channels, channels, 3, stride, padding=1), nn.ReLU()])
        sides = [math.ceil(side / stride) for side in sides]
    layers.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), features), nn.LayerNorm(features), nn.Tanh()])
    return layers


class ImageEncoder(BaseFeaturesExtractor):
    """Encodes (channels, height, width) pictures, and passes vectors on beside the result.

    Pictures of one size share their layers as further channels, so that a view and its goal meet in the first layer.

    :param channels: of each convolution.
    :param features_dim: the number of features for each size of picture.
    :param standardise: scale each channel by running statistics, so that its units do not matter. Without it, each
        picture is scaled as a whole, and its overall brightness is not seen.
    :param pad: without it, the last rows and columns are left out if they do not fill a patch.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        channels: int = 16,
        features_dim: int = 64,
        standardise: bool = True,
        pad: bool = True,
    ) -> None:
        if not (0 < channels <= MAX_CHANNELS and 0 < features_dim <= MAX_FEATURES):
            raise ValueError(f"channels must be 1 to {MAX_CHANNELS:,}, and features_dim 1 to {MAX_FEATURES:,}")
        shapes = {key: leaf.shape or () for key, leaf in as_dict_space(observation_space).items()}
        by_size: dict[tuple[int, ...], list[str]] = {}
        for key, shape in shapes.items():
            if len(shape) == 3:
                by_size.setdefault(shape[1:], []).append(key)
        vectors = [key for key, shape in shapes.items() if len(shape) != 3]
        super().__init__(observation_space, len(by_size) * features_dim + sum(shapes[key][0] for key in vectors))
        self._groups, self._vectors = list(by_size.values()), vectors
        joined = [(sum(shapes[key][0] for key in keys), height, width) for (height, width), keys in by_size.items()]
        self.scalers = nn.ModuleList(ChannelScaler(shape[0]) if standardise else nn.Identity() for shape in joined)
        self.towers = nn.ModuleList(_tower(shape, channels, features_dim, standardise, pad) for shape in joined)

    def forward(self, inputs: torch.Tensor | dict[str, torch.Tensor]) -> torch.Tensor:
        """The (batch, features) matrix."""
        leaves = inputs if isinstance(inputs, dict) else {OBSERVATION: inputs}
        encoded = [
            tower(scaler(torch.cat([leaves[key] for key in keys], dim=1) if len(keys) > 1 else leaves[keys[0]]))
            for scaler, tower, keys in zip(self.scalers, self.towers, self._groups, strict=True)
        ]
        return torch.cat([*encoded, *(leaves[key] for key in self._vectors)], dim=1)
