"""Encoders whose vectors decode to pictures, for images of any size, grey or colour."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder, image_of
from dpvger.encoders.posture import resized, upright
from dpvger.studies.study import Study

DCT_SIDE = 32
HIGHEST_FREQUENCY = 14


def _as_pictures(images: Tensor) -> Array:
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


class Pixels(Encoder):
    """The raw image in [0, 1], as in the paper."""

    def __init__(self, study: Study) -> None:
        shape = image_of(study)
        self._shape = (shape.channels, shape.height, shape.width)
        self.dimension = math.prod(self._shape)
        self.bound = 0.6 * math.sqrt(self.dimension)

    def _encode(self, chunk: Tensor) -> Tensor:
        return chunk.flatten(1)

    def decode(self, vectors: Tensor) -> Array:
        return _as_pictures(vectors.reshape(-1, *self._shape))


class Dct(Encoder):
    """The lowest frequencies of the cosine transform of the upright image's square root.

    Higher frequencies are amplified, so that privacy noise harms all of them about equally.
    """

    def __init__(self, study: Study) -> None:
        shape = image_of(study)
        self._shape = shape
        self._sides = (min(shape.height, DCT_SIDE), min(shape.width, DCT_SIDE))
        self.dimension = shape.channels * len(_spectrum(*self._sides)[1])

    def _encode(self, chunk: Tensor) -> Tensor:
        basis, gains = _spectrum(*self._sides)
        images = upright(resized(chunk, *self._sides).clamp(min=0).sqrt())
        return (images.flatten(2) @ (basis.T * gains).to(chunk)).flatten(1) / math.sqrt(self._shape.channels)

    def decode(self, vectors: Tensor) -> Array:
        basis, gains = _spectrum(*self._sides)
        spectra = vectors.reshape(-1, len(gains)) * math.sqrt(self._shape.channels)
        roots = (spectra @ (basis / gains[:, None]).to(vectors)).view(-1, self._shape.channels, *self._sides)
        return _as_pictures(resized(roots.clamp(min=0).square(), self._shape.height, self._shape.width))


def cosines(size: int, frequencies: int) -> Tensor:
    """The first rows of the orthonormal cosine transform."""
    angles = torch.outer(torch.arange(float(frequencies)), torch.arange(size) + 0.5) * math.pi / size
    return functional.normalize(angles.cos(), dim=1)


@cache
def _spectrum(height: int, width: int) -> tuple[Tensor, Tensor]:
    """An orthonormal row for each frequency that is kept, and its gain."""
    squares = (torch.arange(height)[:, None] ** 2 + torch.arange(width) ** 2).flatten()
    kept = squares <= HIGHEST_FREQUENCY**2
    basis = torch.kron(cosines(height, height), cosines(width, width))[kept]
    return basis, (2 + squares[kept].sqrt()).sqrt() / (1.1 * math.sqrt(height * width))
