"""The default encoder for images: edges, texture and brightness on a coarse grid."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpvger.data.encoders.base import Encoder
from dpvger.data.encoders.images import cosines
from dpvger.data.encoders.posture import resized, upright
from dpvger.data.schema import ImageShape

SIDE = 28
CELLS = 6
DIRECTIONS = 8
GREY_MAPS = DIRECTIONS + 3
COLOUR_CELLS = 4
GAMMA = 0.6
TEXTURE = 0.2
BRIGHTNESS = 0.2
SHAPES, SCENES = 2048, 1024
WHITENING = 0.35


class Gradients(Encoder):
    """Unit vectors, centred and partly whitened by constants that come from synthetic images."""

    def __init__(self, shape: ImageShape) -> None:
        self.dimension = GREY_MAPS * CELLS**2 + (shape.channels - 1) * COLOUR_CELLS**2

    def _encode(self, chunk: Tensor) -> Tensor:
        images = resized(chunk, SIDE, SIDE)
        centre, whitening = (constant.to(chunk) for constant in _constants())
        vectors = (_features(images.mean(1, keepdim=True)) - centre) @ whitening
        if images.shape[1] == 3:
            vectors = torch.cat([vectors, _colours(images)], 1)
        return functional.normalize(vectors, dim=1)


def _features(grey: Tensor) -> Tensor:
    grey = grey.clamp(min=0) ** GAMMA
    # Texture is taken from the image as it came, since resampling blurs it.
    maps = [_edges(upright(grey)), TEXTURE * _texture(grey), BRIGHTNESS * grey]
    pooled = torch.cat([each.flatten(2) @ _windows(CELLS).to(grey) for each in maps], 1)
    return functional.normalize(pooled.flatten(1).sqrt(), dim=1)


def _edges(grey: Tensor) -> Tensor:
    """Sobel responses, each shared between the two or three directions nearest to it."""
    padded = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    smooth = padded[:, :, :-2] + 2 * padded[:, :, 1:-1] + padded[:, :, 2:]
    change = padded[:, :, 2:] - padded[:, :, :-2]
    across = smooth[..., 2:] - smooth[..., :-2]
    down = change[..., :-2] + 2 * change[..., 1:-1] + change[..., 2:]
    strength = (across.square() + down.square() + 16e-4).sqrt()
    angles = torch.arange(DIRECTIONS).to(grey) * (2 * math.pi / DIRECTIONS)
    mixing = torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -0.7)], 1) / 4
    return (mixing @ torch.cat([across, down, strength], 1).flatten(2)).relu_()


def _texture(grey: Tensor) -> Tensor:
    """The size of the second differences, across and down."""
    padded = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    across = padded[:, :, 1:-1, 2:] + padded[:, :, 1:-1, :-2]
    down = padded[:, :, 2:, 1:-1] + padded[:, :, :-2, 1:-1]
    return torch.cat([across, down], 1).sub_(grey, alpha=2).abs_()


def _colours(images: Tensor) -> Tensor:
    """Red against green and yellow against blue. Both are zero for a grey image."""
    red, green, blue = (images.flatten(2) @ _windows(COLOUR_CELLS).to(images)).unbind(1)
    return torch.cat([red - green, (red + green) / 2 - blue], 1) / COLOUR_CELLS


@cache
def _windows(cells: int) -> Tensor:
    """A column of Gaussian weights over the pixels for each cell."""
    offsets = (torch.arange(SIDE) + 0.5)[:, None] * cells / SIDE - (torch.arange(cells) + 0.5)
    weights = torch.softmax(-((offsets / 0.45) ** 2) / 2, dim=0)
    return torch.kron(weights, weights)


@cache
def _constants() -> tuple[Tensor, Tensor]:
    """The mean of the features of synthetic images, and a negative power of their covariance.

    Unlike eigenvectors, a power of a matrix is unique, so all machines agree on it up to rounding.
    """
    features = torch.cat([_features(part) for part in _synthetic_images().split(256)]).double()
    values, axes = torch.linalg.eigh(features.T.cov())
    whitening = (axes * (values / values.mean() + 0.1) ** -WHITENING) @ axes.T
    return features.mean(0).float(), whitening.float()


def _synthetic_images() -> Tensor:
    """Random shaded shapes on black, and random scenes that fill the frame.

    NumPy promises never to change RandomState's stream.
    """
    random = np.random.RandomState(0)
    steps, basis = torch.arange(float(SIDE)), cosines(SIDE, SIDE)
    frequency = torch.hypot(steps[:, None], steps)

    def fields(count: int, amplitudes: Tensor) -> Tensor:
        spectra = torch.from_numpy(random.standard_normal((count, 1, SIDE, SIDE))).float() * amplitudes
        values = basis.T @ spectra @ basis
        return values / values.std((2, 3), keepdim=True)

    position = torch.linspace(-1, 1, SIDE)
    margin = ((position[:, None] / 0.7) ** 4 + (position / 0.6) ** 4).sqrt()
    outlines = (3 * (fields(SHAPES, (-((frequency / 4.5) ** 2)).exp()) + 2 - 1.5 * margin)).clamp(0, 1)
    shades = (0.6 + 0.2 * fields(SHAPES, 1 / (1 + frequency))).clamp(0, 1)
    scenes = (0.5 + 0.18 * fields(SCENES, (frequency > 0) * (1 + frequency) ** -1.7)).clamp(0, 1)
    return torch.cat([outlines * shades, scenes])
