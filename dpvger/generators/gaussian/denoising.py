"""From noisy means and covariances to Gaussians, by shrinking each as far as its noise calls for."""

import math
from dataclasses import dataclass

import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

from dpvger.measure.gaussian import Recipe

LEAST_VARIANCE = 0.3  # In any direction, a label has at least this share of the shared variance.
LARGEST_RIDGE = 2.0  # In units of the variance that is assumed when no release gives one.


@dataclass(frozen=True)
class Estimate:
    """`noise` is the variance of the error in each entry of `value`, which rests on so many `records`."""

    value: Tensor
    noise: float
    records: float


@dataclass(frozen=True)
class Gaussian:
    """In float64 on the CPU. `mean + z @ root` is a sample if z is standard normal."""

    mean: Tensor
    root: Tensor

    @property
    def covariance(self) -> Tensor:
        """Positive definite."""
        return self.root.T @ self.root


def denoised(
    means: dict[str, Estimate], covariances: dict[str, Estimate], variance: float, recipe: Recipe
) -> dict[str, Gaussian]:
    """A label with no covariance takes the shared one. If none has one, each entry has `variance`."""
    overall = average(list(means.values()))
    size = len(overall.value)
    values, axes = torch.full((size,), variance).double(), torch.eye(size).double()
    if covariances:
        shared = average(list(covariances.values()))
        values, axes = cleaned_spectrum(shared)
        ridge = recipe.ridge * math.sqrt(shared.noise * size) + 1e-4 * variance
        # Heavy noise should make the covariance round, not vast.
        values = (values + ridge) / max(ridge / (LARGEST_RIDGE * variance), 1)
    gaussians = {}
    for label, mean in means.items():
        root = (axes * values.sqrt()).T
        if label in covariances and recipe.individuality:
            own = covariances[label]
            root = _departure(own, shared, values, axes, recipe.individuality) @ root
        gaussians[label] = Gaussian(_shrunk(mean, overall, variance), root)
    return gaussians


def sharpened(total: Tensor, moment: Tensor, count: int, sigma: float) -> Tensor:
    """A noisy sum about the origin, corrected by the second moment about the origin.

    Where the mean is long, the moment is mostly its square, and so measures its direction a second time.
    The sum turns that way by as much of their disagreement as its own noise, `sigma`, explains.
    """
    length, noise = float(total.norm()), len(total) * sigma**2
    signal = length**2 - noise
    if signal <= 0 or count <= 0:
        return total
    direction = total / length
    pull = moment @ direction * count
    pull = (pull - (pull @ direction) * direction) * (length / signal)
    expected = noise * signal / length**2
    return total + pull * (expected / max(float(pull @ pull), expected))


def average(estimates: list[Estimate]) -> Estimate:
    records = sum(each.records for each in estimates)
    value = torch.stack([each.value * (each.records / records) for each in estimates]).sum(0)
    return Estimate(value, sum(each.noise * (each.records / records) ** 2 for each in estimates), records)


def _shrunk(mean: Estimate, overall: Estimate, variance: float) -> Tensor:
    """Labels are expected to lie about as far apart as the records of one label do."""
    centre = overall.value * (variance / (variance + overall.noise))
    return torch.lerp(centre, mean.value, variance / (variance + mean.noise))


def cleaned_spectrum(covariance: Estimate) -> tuple[Tensor, Tensor]:
    """The rotation-invariant estimator for additive noise.

    Noise pushes eigenvalues apart. Each is moved back by the push that it gets from all the others.
    """
    values, axes = torch.linalg.eigh(covariance.value)
    gaps = values[:, None] - values
    push = 2 * covariance.noise * (gaps / (gaps.square() + 4 * covariance.noise)).sum(1)
    return torch.from_numpy(isotonic_regression((values - push).numpy()).x).clamp(min=0), axes


def _departure(own: Estimate, shared: Estimate, values: Tensor, axes: Tensor, individuality: float) -> Tensor:
    """A root of a label's covariance where the shared one is the identity, after a Wiener filter."""
    products = torch.outer(values, values)
    signal = individuality**2 * products
    difference = axes.T @ (own.value - shared.value) @ axes
    relative = difference * signal / (signal + own.noise) / products.sqrt()
    changes, directions = torch.linalg.eigh(relative)
    root: Tensor = (directions * (1 + changes).clamp(min=LEAST_VARIANCE).sqrt()) @ directions.T
    return root
