"""The pools for tables, which also keep how the sites clipped."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.cohort.inference import Cohort, participants_of
from dpvger.generators.gaussian.cohort.marginals import NEGLIGIBLE_VARIANCE, Population, supports_of
from dpvger.generators.gaussian.cohort.moments import Clipping, Moments, power
from dpvger.generators.gaussian.denoising import Gaussian
from dpvger.generators.gaussian.pooling import GaussianPool, weight_of
from dpvger.measure.gaussian import SMALLEST_CLIP
from dpvger.measure.kinds import Sampler
from dpvger.release import Generator
from dpvger.studies.study import Study

LARGEST_ENTRY = 50.0  # No term or product of two comes near it, so only noise or a false release does.
NOISE_RANGE = (1e-12, 1e4)


class CohortPool(GaussianPool):
    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.encoder, self._study = encoder_of(study), study
        self._clips: defaultdict[str, dict[tuple[bool, int], Array]] = defaultdict(dict)
        self._cohort: Cohort | None = None

    @property
    def labels(self) -> list[str]:
        """Those that were added, in the study's order, which is that of the first axis of `moments`."""
        return [label for label in self._study.labels if label in self._sums]

    def add_weighted(self, label: str, generator: Generator, weight: float) -> None:
        """Releases that clipped much alike are kept as one: weighted sums of 1, the clip and the centre."""
        super().add_weighted(label, generator, weight)
        self._cohort = None
        mechanisms, bound = {each.name: each for each in generator.mechanisms}, self.encoder.bound
        clip = min(max(mechanisms["sum"].sensitivity, SMALLEST_CLIP * bound), LARGEST_ENTRY * bound)
        centre = generator.arrays.get("centre", np.zeros(self.encoder.dimension))
        size = math.hypot(max(generator.count, 0), mechanisms["count"].sigma)
        precision = weight * size * weight_of(size, mechanisms["sum"].sigma, self._variance)
        own, kind = self._clips[label], (bool(centre.any()), round(2 * math.log2(clip / bound)))
        own[kind] = own.get(kind, 0) + precision * np.r_[1, clip, centre.clip(-LARGEST_ENTRY, LARGEST_ENTRY)]

    def moments(self) -> Moments:
        """All that the releases weight, before any denoising."""
        *arrays, clippings = zip(*map(self._moments_of, self.labels), strict=True)
        count, count_noise, mean, mean_noise, covariance, covariance_noise = map(np.array, arrays)
        return Moments(
            count=count,
            count_noise=count_noise,
            mean=mean.clip(-LARGEST_ENTRY, LARGEST_ENTRY),
            mean_noise=mean_noise.clip(*NOISE_RANGE),
            covariance=covariance.clip(-LARGEST_ENTRY, LARGEST_ENTRY),
            covariance_noise=covariance_noise.clip(*NOISE_RANGE),
            clippings=clippings,
        )

    def _moments_of(self, label: str) -> tuple[object, ...]:
        sums, groups = self._sums[label], [each for _, each in sorted(self._clips[label].items())]
        mean, whole = sums.estimate(sums.mean()), sum(each[0] for each in groups)
        clippings = tuple(Clipping(each[0] / whole, each[2:] / each[0], each[1] / each[0]) for each in groups)
        covariance, noise = np.eye(self.encoder.dimension) * mean.noise, math.inf
        if totals := self._moments.get(label):
            # The square of the mean was taken from the second moment, and the mean's noise with it.
            offset = mean.value.numpy() - sum(each.share * each.centre for each in clippings)
            covariance += totals.covariance().numpy()
            noise = totals.variance / totals.divisor**2 + 2 * mean.noise * np.mean(offset**2)
        count_noise = sums.count_variance / sums.divisor**2
        return mean.records, count_noise, mean.value.numpy(), mean.noise, covariance, noise, clippings

    def cohort(self) -> Cohort:
        self._cohort = self._cohort or participants_of(supports_of(self._study), self.moments())
        return self._cohort


class CurvesPool(CohortPool):
    """Replays the cohort's rows, and not Gaussian vectors."""

    def gaussians(self) -> dict[str, Gaussian]:
        ridge = NEGLIGIBLE_VARIANCE * np.eye(self.encoder.dimension)
        return {
            label: Gaussian(torch.tensor(each.mean), torch.tensor(power(each.covariance + ridge, 0.5)))
            for label, each in zip(self.labels, self.cohort().populations, strict=True)
        }

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        """Rows are blurred by the noise in the means, lest a network learn differences that noise made."""
        cohort = self.cohort()
        blur = min(cohort.moments.mean_noise.max(), self._variance) + NEGLIGIBLE_VARIANCE
        return {
            label: partial(_draw, each, math.sqrt(blur))
            for label, each in zip(self.labels, cohort.populations, strict=True)
        }


def _draw(population: Population, blur: float, size: int, random: torch.Generator) -> Tensor:
    seeded = np.random.default_rng(int(torch.randint(1 << 62, (), generator=random, device=random.device)))
    vectors = seeded.normal(population.vectors(size, seeded)[:size], blur)
    return torch.tensor(vectors, dtype=torch.float32, device=random.device)
