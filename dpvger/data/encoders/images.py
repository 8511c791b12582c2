"""Encoders for images of any size, grey or colour."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.data.encoders.base import Encoder
from dpvger.data.schema import ImageShape
from dpvger.files import Array


def _as_pictures(images: Tensor) -> Array:
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


class Pixels(Encoder):
    """The raw image in [0, 1], as in the paper."""

    def __init__(self, shape: ImageShape) -> None:
        self._shape = (shape.channels, shape.height, shape.width)
        self.dimension = math.prod(self._shape)

    def _encode(self, chunk: Tensor) -> Tensor:
        return chunk.flatten(1)

    def decode(self, vectors: Tensor) -> Array:
        return _as_pictures(vectors.reshape(-1, *self._shape))


class Dct(Encoder):
    """The lowest frequencies of the two-dimensional cosine transform."""

    def __init__(self, shape: ImageShape) -> None:
        self._rows, self._columns = _cosines(shape.height), _cosines(shape.width)
        self._shape = (shape.channels, len(self._rows), len(self._columns))
        self._scale = 28 / math.sqrt(shape.height * shape.width * shape.channels)
        self.dimension = math.prod(self._shape)

    def _encode(self, chunk: Tensor) -> Tensor:
        return (self._rows.to(chunk) @ chunk @ self._columns.to(chunk).T).flatten(1) * self._scale

    def decode(self, vectors: Tensor) -> Array:
        spectrum = vectors.reshape(-1, *self._shape) / self._scale
        return _as_pictures(self._rows.to(vectors).T @ spectrum @ self._columns.to(vectors))


def _cosines(size: int) -> Tensor:
    angles = torch.outer(torch.arange(min(size, 13.0)), torch.arange(size) + 0.5) * math.pi / size
    return functional.normalize(angles.cos(), dim=1)


class Gradients(Encoder):
    """Edge strength in 8 directions, and intensity, pooled on a coarse grid."""

    def __init__(self, shape: ImageShape) -> None:
        self._rows, self._columns = _windows(shape.height), _windows(shape.width)
        sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1])) / 4
        angles = (torch.arange(8) * math.pi / 4).view(8, 1, 1, 1)
        self._filters = angles.cos() * sobel + angles.sin() * sobel.T
        self.dimension = (8 + shape.channels) * len(self._rows) * len(self._columns)

    def _encode(self, chunk: Tensor) -> Tensor:
        grey = functional.pad(chunk.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
        edges = functional.conv2d(grey, self._filters.to(chunk))
        edges = (edges - 0.7 * edges.amax(1, keepdim=True)).relu()
        maps = torch.cat([edges, 0.2 * chunk], 1)
        pooled = (self._rows.to(chunk) @ maps @ self._columns.to(chunk).T).flatten(1).sqrt()
        return functional.normalize(pooled - 0.8 * pooled.mean(1, keepdim=True), dim=1)


def _windows(size: int, cells: int = 6) -> Tensor:
    centres = (torch.arange(cells) + 0.5) * size / cells
    return torch.softmax(-2 * ((torch.arange(size) + 0.5 - centres[:, None]) * cells / size) ** 2, dim=1)
