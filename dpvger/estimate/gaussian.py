"""The default generator at the server: running sums of noisy moments, and the estimate that they give."""

import math
from collections import defaultdict
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import check_arrays
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.moments import Gaussian, Noisy, Totals, denoised, sharpened, weight_of
from dpvger.measure.gaussian import COUNT_SHARE, FURTHER, SMALLEST_CLIP, Ball, fit, recipe_of, unpacked
from dpvger.measure.kinds import Sampler
from dpvger.release import MAX_COUNT, Generator
from dpvger.studies.study import Study

__all__ = ["Estimate", "GaussianPool", "check", "fit", "pool"]

LARGEST_VALUE = 1e15
TYPICAL_VARIANCE = 0.4  # A stratum's total variance over the squared bound, where no release says better.
USUALLY_LEFT, MOST_LEFT = 0.9, 1.2  # Of the residuals' length by a clip at their mean; and of that.


def check(generator: Generator, study: Study) -> None:
    size = encoder_of(study).dimension
    optional = {"centre": (size,)} | {it.name: (it(Ball(torch.zeros(size), 1)).size,) for it in FURTHER}
    shapes = {"sum": (size,)} | {name: shape for name, shape in optional.items() if name in generator.arrays}
    check_arrays(generator.arrays, shapes, LARGEST_VALUE)
    pilot = generator.form.get("pilot")
    if not isinstance(pilot, int) or abs(pilot) > MAX_COUNT:
        raise ValueError("its pilot count is missing, or absurd")
    sigmas = {each.name: each.sigma for each in generator.mechanisms}
    noised = {"pilot count", "count", *shapes} - {"centre"}  # A sum's centre is given, not measured.
    noised |= sigmas.keys() & {"centre", "radius"}
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in noised):
        raise ValueError("its receipt does not give a usable noise level for every statistic")


class GaussianPool:
    """Its size does not grow with the number of releases, and their order does not matter."""

    def __init__(self, study: Study) -> None:
        self.study, self.encoder, self.recipe = study, encoder_of(study), recipe_of(study)
        self.variance = TYPICAL_VARIANCE * self.encoder.bound**2 / self.encoder.dimension
        # In units of a count's noise. A plain release of fewer records has no moment, as it does more harm.
        least = min((size for size, shares in self.recipe.tiers.items() if shares.moment), default=0)
        self._least_for_moment = least * math.sqrt(COUNT_SHARE * self.encoder.dimension)
        self.sums, self.moments = defaultdict[str, Totals](Totals), defaultdict[str, Totals](Totals)
        self._estimate: Estimate | None = None

    def add(self, label: str, generator: Generator, weight: float = 1.0) -> None:
        """Each of its records counts as `weight` of one."""
        self._estimate, measured = None, generator.measurements
        count, pilot, sigma = measured["count"], measured["pilot count"], measured["sum"].sigma
        arrays = {name: torch.tensor(array, dtype=torch.float64) for name, array in generator.arrays.items()}
        residuals, centre = arrays["sum"], arrays.get("centre", torch.zeros_like(arrays["sum"]))
        if self.study.data.image and "moment" in arrays and "centre" not in arrays:  # A sum without hints.
            residuals = sharpened(residuals, unpacked(arrays["moment"]), generator.count, sigma)
            if generator.count < self._least_for_moment * count.sigma:
                del arrays["moment"]
        left = _left_by_clip(generator) if self.study.data.image else 1.0
        residuals, sigma = residuals / left, sigma / left
        total = residuals + generator.count * centre
        # Counts that the pilot cannot tell from zero get much the same small weight.
        size = math.hypot(max(int(pilot.value), 0), 2 * pilot.sigma)
        self.sums[label].add(weight * weight_of(size, sigma, self.variance), weight, count, total, sigma)
        if "moment" in arrays:
            totals, sigma = self.moments[label], measured["moment"].sigma / math.sqrt(2) / left**2
            precision = weight * weight_of(size, sigma, self.variance**2)
            totals.add(precision, weight, count, total, sigma)
            moment = unpacked(arrays["moment"] / left**2).addr_(centre, total).addr_(residuals, centre)
            totals.moment = totals.moment + precision * moment

    @property
    def estimate(self) -> "Estimate":
        self._estimate = self._estimate or Estimate(self)
        return self._estimate

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        spread = self.recipe.spread
        return {
            stratum: partial(_draw, each.mean.float().to(device), (each.root * spread).float().to(device))
            for stratum, each in self.estimate.gaussians.items()
        }


pool = GaussianPool


def _left_by_clip(generator: Generator) -> float:
    """How long a plain release's clip left its residuals, over the usual. Noise can make it far too tight.

    Their sum cancels the noise in the centre, whose length is known, by just that factor. That estimate is
    trusted as far as the noise in the radius could have caused it.
    """
    by_name = {each.name: each for each in generator.mechanisms}
    centre, total = generator.arrays.get("centre", np.zeros(1)).astype(float), generator.arrays["sum"]
    count, size = max((generator.count + int(generator.form["pilot"])) / 2, 1), len(centre) - 1
    if not ({"centre", "radius"} <= by_name.keys() and size and (square := float(centre @ centre))):
        return 1.0
    noise = size * by_name["centre"].sigma ** 2
    expected = 2 * noise / (1 + math.sqrt(1 + 4 * noise / square / count**2))  # The centre was shrunk.
    across = np.square(total - total @ centre / square * centre).sum() - size * by_name["sum"].sigma ** 2
    trust = 1 / (1 + (by_name["sum"].sensitivity * count / by_name["radius"].sigma) ** 2 / (2 * size))
    found = math.sqrt(max(across, 0) / expected) / USUALLY_LEFT
    return min(max(1 + trust * (found - 1), SMALLEST_CLIP), MOST_LEFT)


def _draw(mean: Tensor, root: Tensor, size: int, random: torch.Generator) -> Tensor:
    return torch.addmm(mean, torch.randn(size, len(root), generator=random, device=mean.device), root)


class Estimate:
    """What a pool says of each stratum's records, until its next release. A part is worked out on first use.

    `strata` are those that have a generator, in the study's order.
    `counts` has each one's noisy count, and the variance of its noise.
    """

    def __init__(self, pool: GaussianPool) -> None:
        self._pool, self.encoder = pool, pool.encoder
        self.strata = [each for each in pool.study.labels if each in pool.sums]
        self.counts = {it: (pool.sums[it].records, pool.sums[it].records_variance) for it in self.strata}

    def noisy(self) -> tuple[list[Noisy], list[Noisy | None]]:
        """The means and, where they have one, the covariances, before any denoising."""
        sums, moments = self._pool.sums, map(self._pool.moments.get, self.strata)
        return [sums[it].mean() for it in self.strata], [it.covariance() if it else None for it in moments]

    @cached_property
    def gaussians(self) -> dict[str, Gaussian]:
        pool = self._pool
        means = {stratum: each.mean() for stratum, each in sorted(pool.sums.items())}
        covariances = {stratum: each.covariance() for stratum, each in sorted(pool.moments.items())}
        found = denoised(means, covariances, pool.variance, pool.recipe)
        return {stratum: found[stratum] for stratum in self.strata}
