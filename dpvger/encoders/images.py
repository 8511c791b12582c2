"""What encoders of images share, and the two whose vectors decode to pictures: `pixels` and `dct`."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.studies.study import Study

DCT_SIDE = 32
HIGHEST_FREQUENCY = 14
# The standard deviations of brightness across and down that a small figure is enlarged towards, in an image
# that runs from -1 to 1. An image that fills its frame has 0.58, and is not enlarged.
WIDTH, HEIGHT = 0.48, 0.52
ENLARGEMENT = 0.7
LAYERS = 4  # Of blobs in a synthetic scan.


def resized(images: Tensor, height: int, width: int) -> Tensor:
    if images.shape[2:] == (height, width):
        return images
    return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)


def in_grey(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else images.mean(1, keepdim=True)


def deskewed(images: Tensor) -> Tensor:
    """Moment normalisation: centres the brightness, deskews a tall figure, and enlarges a small one."""
    powers, places = (constant.to(images.device) for constant in moment_frame(*images.shape[2:]))
    # In float32 a small figure's spread would be left to rounding, which differs with its place in a chunk.
    sums = torch.addmm(1e-6 * powers.sum(1), in_grey(images).flatten(1).double(), powers.T)
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    xx, yy, xy = xx - x * x, yy - y * y + 1e-3, xy - x * y
    # A wide figure's slant is its shape, and not a tilt.
    slant = (xy / (yy + 2 * (xx - yy).relu())).clamp(-1, 1)
    xx = (xx - 2 * slant * xy + slant * slant * yy).clamp(min=1e-3)
    width = (xx.sqrt() / WIDTH).clamp(0.3, 1) ** ENLARGEMENT
    height = (yy.sqrt() / HEIGHT).clamp(0.3, 1) ** ENLARGEMENT
    grid = torch.stack([width, slant * height, x, height, y], 1).float() @ places
    return functional.grid_sample(
        images, grid.view(-1, *images.shape[2:], 2), padding_mode="border", align_corners=False
    )


@cache
def moment_frame(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Over the pixels: 1, x, y, xx, yy and xy; and how each term of the map moves the (x, y) to sample."""
    positions = ((2 * torch.arange(size) + 1) / size - 1 for size in (height, width))
    y, x = (each.flatten() for each in torch.meshgrid(*positions, indexing="ij"))
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    moves = [(x, zero), (y, zero), (one, zero), (zero, y), (zero, one)]
    powers = torch.stack([one, x, y, x * x, y * y, x * y])
    return powers.double(), torch.stack([torch.stack(move, 1).flatten() for move in moves])


def _as_pictures(images: Tensor) -> Array:
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


class Pixels(Encoder):
    """The raw image in [0, 1], as in the paper."""

    def __init__(self, study: Study) -> None:
        shape = study.data.image_shape
        self._shape = (shape.channels, shape.height, shape.width)
        self.dimension = math.prod(self._shape)
        self.bound = 0.6 * math.sqrt(self.dimension)

    def _encode(self, chunk: Tensor) -> Tensor:
        return chunk.flatten(1)

    def decode(self, vectors: Tensor) -> Array:
        return _as_pictures(vectors.reshape(-1, *self._shape))


class Dct(Encoder):
    """The lowest frequencies of the cosine transform of the deskewed image's square root.

    Higher frequencies are amplified, so that privacy noise harms all of them about equally.
    """

    def __init__(self, study: Study) -> None:
        self._shape = shape = study.data.image_shape
        self._sides = (min(shape.height, DCT_SIDE), min(shape.width, DCT_SIDE))
        self.dimension = shape.channels * len(spectrum(*self._sides)[1])

    def _encode(self, chunk: Tensor) -> Tensor:
        basis, gains = spectrum(*self._sides)
        images = deskewed(resized(chunk, *self._sides).clamp(min=0).sqrt())
        return (images.flatten(2) @ (basis.T * gains).to(chunk)).flatten(1) / math.sqrt(self._shape.channels)

    def decode(self, vectors: Tensor) -> Array:
        basis, gains = spectrum(*self._sides)
        spectra = vectors.reshape(-1, len(gains)) * math.sqrt(self._shape.channels)
        roots = (spectra @ (basis / gains[:, None]).to(vectors)).view(-1, self._shape.channels, *self._sides)
        return _as_pictures(resized(roots.clamp(min=0).square(), self._shape.height, self._shape.width))


def cosines(size: int, frequencies: int) -> Tensor:
    """The first rows of the orthonormal cosine transform."""
    angles = torch.outer(torch.arange(float(frequencies)), torch.arange(size) + 0.5) * math.pi / size
    return functional.normalize(angles.cos(), dim=1)


@cache
def spectrum(height: int, width: int) -> tuple[Tensor, Tensor]:
    """An orthonormal row for each frequency that is kept, and its gain."""
    squares = (torch.arange(height)[:, None] ** 2 + torch.arange(width) ** 2).flatten()
    kept = squares <= HIGHEST_FREQUENCY**2
    basis = torch.kron(cosines(height, height), cosines(width, width))[kept]
    return basis, (2 + squares[kept].sqrt()).sqrt() / (1.1 * math.sqrt(height * width))


def synthetic_scans(count: int, side: int, channels: int) -> Tensor:
    """Blobs of any size, tint and grain, laid over one another: (count, channels, side, side) in [0, 1].

    Stored releases rest on these images. NumPy promises never to change RandomState's stream.
    """
    random = np.random.RandomState(0)
    steps, basis = torch.arange(float(side)), cosines(side, side)
    frequency = torch.hypot(steps[:, None], steps)

    def normal(*shape: int) -> Tensor:
        return torch.from_numpy(random.standard_normal((count, *shape))).float()

    def between(low: float, high: float) -> Tensor:
        return torch.from_numpy(low * (high / low) ** random.random_sample((count, 1, 1, 1))).float()

    def field(cutoff: Tensor) -> Tensor:
        amplitudes = (frequency > 0) / (1 + (frequency / cutoff) ** 3)
        values = basis.T @ (normal(1, side, side) * amplitudes) @ basis
        return values / values.std((2, 3), keepdim=True)

    tint = 0.08 * normal(3, 1, 1)
    images = between(0.3, 0.95) + tint + between(0.005, 0.1) * field(between(1, 4))
    for _ in range(LAYERS):
        outline = torch.sigmoid(between(2, 12) * (field(between(1.5, 7)) - 0.8 - 0.6 * normal(1, 1, 1)))
        grain = between(0.005, 0.1) * field(between(3, side)) * (1 + 0.25 * normal(3, 1, 1))
        colour = 0.55 + 0.22 * normal(1, 1, 1) + tint + 0.08 * normal(3, 1, 1)
        images = torch.lerp(images, colour + grain, outline)
    return (images if channels == 3 else in_grey(images)).clamp(0, 1)


def whitening_of(features: Tensor, power: float, floor: float) -> tuple[Tensor, Tensor]:
    """The mean of these rows, and a negative power of their covariance plus `floor` times its mean.

    Unlike eigenvectors, a power of a matrix is unique, so all machines agree on it up to rounding.
    """
    values, axes = torch.linalg.eigh(features.double().T.cov())
    whitening = (axes * (values / values.mean() + floor) ** -power) @ axes.T
    return features.double().mean(0).float(), whitening.float()
