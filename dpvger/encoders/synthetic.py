"""Made-up scans, from which an encoder learns its centre and whitening at no cost to anyone's privacy."""

import numpy as np
import torch
from torch import Tensor

from dpvger.encoders.images import cosines, in_grey

LAYERS = 4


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
    return features.double().mean(0).float(), (
        (axes * (values / values.mean() + floor) ** -power) @ axes.T
    ).float()
