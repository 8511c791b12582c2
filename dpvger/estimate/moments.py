"""A stratum's running moments, and the Gaussian that they give, shrunk as far as their noise calls for."""

import math
from dataclasses import dataclass, replace

import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

from dpvger.measure.gaussian import Recipe
from dpvger.privacy.budget import Measurement

LEAST_VARIANCE = 0.3  # In any direction, a stratum has at least this share of the shared variance.
LARGEST_RIDGE = 2.0  # In units of the variance that is assumed when no release gives one.


@dataclass(frozen=True)
class Noisy:
    """`noise` is the variance of the error in each entry of `value`, which rests on so many `records`.

    `stretch` is the relative variance of the count that it was divided by.
    """

    value: Tensor
    noise: float
    records: float
    stretch: float = 0


@dataclass
class Totals:
    """Sums about the origin, weighted by precision. `records` is weighted by age alone.

    `variance` is that of the noise on an entry of the highest moment.
    """

    records: float = 0
    records_variance: float = 0
    count: float = 0
    count_variance: float = 0
    variance: float = 0
    sum: Tensor | float = 0
    moment: Tensor | float = 0

    def add(self, precision: float, weight: float, count: Measurement, total: Tensor, sigma: float) -> None:
        self.records += weight * float(count.value)
        self.records_variance += (weight * count.sigma) ** 2
        self.count += precision * float(count.value)
        self.count_variance += (precision * count.sigma) ** 2
        self.variance += (precision * sigma) ** 2
        self.sum = self.sum + precision * total

    @property
    def divisor(self) -> float:
        """The count, but never less than its own noise."""
        return max(self.count, math.sqrt(self.count_variance))

    def mean(self) -> Noisy:
        value, square = torch.as_tensor(self.sum) / self.divisor, self.divisor**2
        return Noisy(value, self.variance / square, max(self.records, 1), self.count_variance / square)

    def covariance(self) -> Noisy:
        mean = self.mean()
        return replace(mean, value=self.moment / self.divisor - torch.outer(mean.value, mean.value))


def weight_of(size: float, sigma: float, variance: float) -> float:
    """Makes a release's weight in an average the inverse of its variance, from noise and from sampling."""
    return 1 / (variance + sigma**2 / size)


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
    means: dict[str, Noisy],
    covariances: dict[str, Noisy],
    shared: Noisy | None,
    variance: float,
    recipe: Recipe,
) -> dict[str, Gaussian]:
    """A stratum with no covariance takes the `shared` one. Without that, each entry has `variance`."""
    overall = average(list(means.values()))
    size = len(overall.value)
    values, axes = torch.full((size,), variance).double(), torch.eye(size).double()
    if shared:
        values, axes = cleaned_spectrum(shared)
        ridge = recipe.ridge * math.sqrt(shared.noise * size) + 1e-4 * variance
        # Heavy noise should make the covariance round, not vast.
        values = (values + ridge) / max(ridge / (LARGEST_RIDGE * variance), 1)
    gaussians = {}
    for stratum, mean in means.items():
        root = (axes * values.sqrt()).T
        if shared and stratum in covariances and recipe.individuality:
            own = covariances[stratum]
            root = _departure(own, shared, values, axes, recipe.individuality) @ root
        gaussians[stratum] = Gaussian(_shrunk(mean, overall, variance), root)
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


def average(estimates: list[Noisy]) -> Noisy:
    records = sum(each.records for each in estimates)
    value = torch.stack([each.value * (each.records / records) for each in estimates]).sum(0)
    return Noisy(value, sum(each.noise * (each.records / records) ** 2 for each in estimates), records)


def by_precision(estimates: list[Noisy]) -> Noisy:
    return average([replace(each, records=1 / each.noise) for each in estimates])


def _shrunk(mean: Noisy, overall: Noisy, variance: float) -> Tensor:
    """Strata are expected to lie about as far apart as the records of one stratum do."""
    centre = overall.value * (variance / (variance + overall.noise))
    return torch.lerp(centre, mean.value, variance / (variance + mean.noise))


def cleaned_spectrum(covariance: Noisy) -> tuple[Tensor, Tensor]:
    """The rotation-invariant estimator for additive noise.

    Noise pushes eigenvalues apart. Each is moved back by the push that it gets from all the others.
    """
    values, axes = torch.linalg.eigh(covariance.value)
    gaps = values[:, None] - values
    push = 2 * covariance.noise * (gaps / (gaps.square() + 4 * covariance.noise)).sum(1)
    return torch.from_numpy(isotonic_regression((values - push).numpy()).x).clamp(min=0), axes


def _departure(own: Noisy, shared: Noisy, values: Tensor, axes: Tensor, individuality: float) -> Tensor:
    """A root of a stratum's covariance where the shared one is the identity, after a Wiener filter."""
    products = torch.outer(values, values)
    signal = individuality**2 * products
    difference = axes.T @ (own.value - shared.value) @ axes
    relative = difference * signal / (signal + own.noise) / products.sqrt()
    changes, directions = torch.linalg.eigh(relative)
    root: Tensor = (directions * (1 + changes).clamp(min=LEAST_VARIANCE).sqrt()) @ directions.T
    return root
