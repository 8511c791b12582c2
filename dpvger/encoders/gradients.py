"""The default encoder for images: edges, texture and brightness on a coarse grid."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpvger.encoders.base import Encoder
from dpvger.encoders.images import cosines, deskewed, in_grey, resized, whitening_of
from dpvger.studies.study import Study

SIDE = 28
CELLS = 5
DIRECTIONS = 8
GREY_MAPS = DIRECTIONS + 3
COLOUR_CELLS = 4
GAMMA = 0.6
TEXTURE = 0.2
BRIGHTNESS = 0.2
SHAPES, SCENES = 1024, 2048
WHITENING, FLOOR = 0.35, 0.1


class Gradients(Encoder):
    """Unit vectors, centred and partly whitened by constants that come from synthetic images."""

    def __init__(self, study: Study) -> None:
        self.dimension = GREY_MAPS * CELLS**2 + (study.data.image_shape.channels - 1) * COLOUR_CELLS**2

    def _encode(self, chunk: Tensor) -> Tensor:
        images = resized(chunk, SIDE, SIDE)
        centre, whitening = (constant.to(chunk) for constant in centre_and_whitening())
        vectors = (_features(in_grey(images)) - centre) @ whitening
        if images.shape[1] == 3:
            vectors = torch.cat([vectors, _colours(images)], 1)
        return functional.normalize(vectors, dim=1)


def _features(grey: Tensor) -> Tensor:
    grey = grey.clamp(min=0).pow_(GAMMA)
    edges = _pooled(_edges(_framed(deskewed(grey))), CELLS)
    # Texture is taken from the image as it came, since resampling blurs it.
    pooled = torch.cat([edges, _pooled(_tones(_framed(grey)), CELLS)])
    return functional.normalize(pooled.sqrt_(), dim=0).T


def _framed(grey: Tensor) -> Tensor:
    """With a border of one pixel, as (rows, columns, images). Short rows of pixels would vectorise badly."""
    padded = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    return padded.flatten(1).T.contiguous().view(SIDE + 2, SIDE + 2, -1)


def _edges(framed: Tensor) -> Tensor:
    """Sobel responses, each shared between the two or three directions nearest to it."""
    smooth = torch.add(framed[:-2], framed[1:-1], alpha=2).add_(framed[2:])
    change = framed[2:] - framed[:-2]
    responses = framed.new_empty(3, SIDE, SIDE, framed.shape[2])
    across, down, strength = responses
    torch.sub(smooth[:, 2:], smooth[:, :-2], out=across)
    torch.add(change[:, :-2], change[:, 1:-1], alpha=2, out=down).add_(change[:, 2:])
    torch.addcmul(framed.new_tensor(16e-4), across, across, out=strength).addcmul_(down, down).sqrt_()
    return (mixing().to(framed) @ responses.flatten(1)).relu_().view(DIRECTIONS, SIDE, SIDE, -1)


@cache
def mixing() -> Tensor:
    angles = torch.arange(DIRECTIONS) * (2 * math.pi / DIRECTIONS)
    return torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -0.7)], 1) / 4


def _tones(framed: Tensor) -> Tensor:
    """Texture, as the size of the second differences across and down, and brightness."""
    grey, maps = framed[1:-1, 1:-1], framed.new_empty(3, SIDE, SIDE, framed.shape[2])
    torch.add(framed[1:-1, 2:], framed[1:-1, :-2], out=maps[0])
    torch.add(framed[2:, 1:-1], framed[:-2, 1:-1], out=maps[1])
    maps[:2].sub_(grey, alpha=2).abs_().mul_(TEXTURE)
    torch.mul(grey, BRIGHTNESS, out=maps[2])
    return maps


def _colours(images: Tensor) -> Tensor:
    """Red against green and yellow against blue. Both are zero for a grey image."""
    red, green, blue = _pooled(images.permute(1, 2, 3, 0), COLOUR_CELLS).T.chunk(3, dim=1)
    return torch.cat([red - green, (red + green) / 2 - blue], 1) / COLOUR_CELLS


def _pooled(maps: Tensor, cells: int) -> Tensor:
    """From (maps, rows, columns, images) to a row for each cell of each map, and a column for each image."""
    windows = cell_windows(cells).to(maps)
    return (windows @ (windows @ maps.flatten(2)).view(-1, SIDE, maps.shape[3])).flatten(0, 1)


@cache
def cell_windows(cells: int) -> Tensor:
    """A row of Gaussian weights over the pixels of one side for each cell."""
    offsets = (torch.arange(SIDE) + 0.5) * cells / SIDE - (torch.arange(cells) + 0.5)[:, None]
    return torch.softmax(-((offsets / 0.45) ** 2) / 2, dim=1)


@cache
def centre_and_whitening() -> tuple[Tensor, Tensor]:
    return whitening_of(torch.cat([_features(it) for it in _synthetic_images().split(256)]), WHITENING, FLOOR)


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
