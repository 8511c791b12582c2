"""At the server: running sums of each label's releases, weighted by their precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.denoising import Estimate, Gaussian, denoised, sharpened
from dpvger.measure.gaussian import COUNT_SHARE, recipe_of, unpacked
from dpvger.measure.kinds import Sampler
from dpvger.release import Generator
from dpvger.studies.study import Study

TYPICAL_VARIANCE = 0.4  # A label's total variance over the squared bound, where no release says better.


@dataclass
class _Totals:
    """Weighted sums about the origin. `variance` is that of the noise on an entry of the highest moment."""

    records: float = 0
    count: float = 0
    count_variance: float = 0
    variance: float = 0
    sum: Tensor | float = 0
    moment: Tensor | float = 0

    def add(
        self, precision: float, weight: float, count: int, total: Tensor, count_sigma: float, sigma: float
    ) -> None:
        self.records += weight * count
        self.count += precision * count
        self.count_variance += (precision * count_sigma) ** 2
        self.variance += (precision * sigma) ** 2
        self.sum = self.sum + precision * total

    @property
    def divisor(self) -> float:
        """The count, but never less than its own noise."""
        return max(self.count, math.sqrt(self.count_variance))

    def estimate(self, value: Tensor) -> Estimate:
        return Estimate(value, self.variance / self.divisor**2, max(self.records, 1))

    def mean(self) -> Tensor:
        return torch.as_tensor(self.sum) / self.divisor

    def covariance(self) -> Tensor:
        return self.moment / self.divisor - torch.outer(self.mean(), self.mean())


class GaussianPool:
    """Its size does not grow with the number of releases, and their order does not matter."""

    def __init__(self, study: Study) -> None:
        encoder = encoder_of(study)
        self._recipe, self._images = recipe_of(study), study.data.image is not None
        self._variance = TYPICAL_VARIANCE * encoder.bound**2 / encoder.dimension
        # In units of a count's noise. A plain release of fewer records has no moment, as it does more harm.
        least = min((size for size, shares in self._recipe.tiers.items() if shares.moment), default=0)
        self._least_for_moment = least * math.sqrt(COUNT_SHARE * encoder.dimension)
        self._sums: dict[str, _Totals] = {}
        self._moments: dict[str, _Totals] = {}

    def add(self, label: str, generator: Generator) -> None:
        self.add_weighted(label, generator, 1.0)

    def add_weighted(self, label: str, generator: Generator, weight: float) -> None:
        """Each of its records counts as `weight` of one."""
        sigmas = {each.name: each.sigma for each in generator.mechanisms}
        arrays = {name: torch.tensor(array, dtype=torch.float64) for name, array in generator.arrays.items()}
        count, residuals = generator.count, arrays["sum"]
        centre = arrays.get("centre", torch.zeros_like(residuals))
        if self._images and "moment" in arrays and "centre" not in arrays:  # A secure sum without hints.
            residuals = sharpened(residuals, unpacked(arrays["moment"]), count, sigmas["sum"])
            if count < self._least_for_moment * sigmas["count"]:
                del arrays["moment"]
        total = residuals + count * centre
        # Counts that the pilot cannot tell from zero get much the same small weight.
        size = math.hypot(max(int(generator.form["pilot"]), 0), 2 * sigmas["pilot count"])
        precision = weight * weight_of(size, sigmas["sum"], self._variance)
        self._sums.setdefault(label, _Totals()).add(
            precision, weight, count, total, sigmas["count"], sigmas["sum"]
        )
        if "moment" in arrays:
            sigma = sigmas["moment"] / math.sqrt(2)
            precision = weight * weight_of(size, sigma, self._variance**2)
            moment = unpacked(arrays["moment"]).addr_(centre, total).addr_(residuals, centre)
            totals = self._moments.setdefault(label, _Totals())
            totals.add(precision, weight, count, total, sigmas["count"], sigma)
            totals.moment = totals.moment + precision * moment

    def estimates(self, labels: Sequence[str]) -> tuple[list[Estimate], list[Estimate | None]]:
        """These labels' noisy means and covariances, where they have one."""
        sums, moments = (self._sums[label] for label in labels), map(self._moments.get, labels)
        covariances = [each.estimate(each.covariance()) if each else None for each in moments]
        return [each.estimate(each.mean()) for each in sums], covariances

    def gaussians(self) -> dict[str, Gaussian]:
        means = {label: each.estimate(each.mean()) for label, each in sorted(self._sums.items())}
        covariances = {
            label: each.estimate(each.covariance()) for label, each in sorted(self._moments.items())
        }
        return denoised(means, covariances, self._variance, self._recipe)

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        return {
            label: partial(
                _draw, each.mean.float().to(device), (each.root * self._recipe.spread).float().to(device)
            )
            for label, each in self.gaussians().items()
        }


def weight_of(size: float, sigma: float, variance: float) -> float:
    """Makes a release's weight in an average the inverse of its variance, from noise and from sampling."""
    return 1 / (variance + sigma**2 / size)


def _draw(mean: Tensor, root: Tensor, size: int, random: torch.Generator) -> Tensor:
    return torch.addmm(mean, torch.randn(size, len(root), generator=random, device=mean.device), root)
