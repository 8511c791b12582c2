"""What the estimator for tables takes from a pool, and what it gives back."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.encoders.choice import blocks_of
from dpvger.estimate.cohort.inference import Cohort
from dpvger.estimate.cohort.marginals import NEGLIGIBLE_VARIANCE, Population
from dpvger.estimate.cohort.moments import Clipping, Moments, power
from dpvger.estimate.moments import Gaussian, Totals, weight_of
from dpvger.measure.gaussian import SMALLEST_CLIP
from dpvger.measure.kinds import Sampler
from dpvger.release import Generator
from dpvger.studies.encoder_settings import CURVES_LIMITS
from dpvger.studies.study import Study

LARGEST_ENTRY = 50.0  # No term or product of two comes near it, so only noise or a false release does.
NOISE_RANGE = (1e-12, 1e4)


def has_cohort(study: Study) -> bool:
    return 0 < sum(block.column.terms for block in blocks_of(study).values()) <= CURVES_LIMITS["terms"]


def replays_rows(study: Study) -> bool:
    """Whether replay gives the cohort's rows. Vectors that mark missing values are far from Gaussian."""
    return any(block.flagged for block in blocks_of(study).values())


class Clips:
    """How the sites clipped. Releases much alike are kept as one: weighted sums of 1, clip and centre."""

    def __init__(self, encoder: Encoder, variance: float) -> None:
        self._bound, self._size, self._variance = encoder.bound, encoder.dimension, variance
        self._clips: defaultdict[str, dict[tuple[bool, int], Array]] = defaultdict(dict)

    def add(self, stratum: str, generator: Generator, weight: float) -> None:
        measured, bound = generator.measurements, self._bound
        stated = {each.name: each.sensitivity for each in generator.mechanisms}["sum"]
        clip = min(max(stated, SMALLEST_CLIP * bound), LARGEST_ENTRY * bound)
        centre = generator.arrays.get("centre", np.zeros(self._size))
        size = math.hypot(max(generator.count, 0), measured["count"].sigma)
        precision = weight * size * weight_of(size, measured["sum"].sigma, self._variance)
        own, kind = self._clips[stratum], (bool(centre.any()), round(2 * math.log2(clip / bound)))
        own[kind] = own.get(kind, 0) + precision * np.r_[1, clip, centre.clip(-LARGEST_ENTRY, LARGEST_ENTRY)]

    def moments(
        self, strata: list[str], sums: Mapping[str, Totals], squares: Mapping[str, Totals]
    ) -> Moments:
        *arrays, clippings = zip(*(self._of(it, sums[it], squares.get(it)) for it in strata), strict=True)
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

    def _of(self, stratum: str, sums: Totals, squares: Totals | None) -> tuple[object, ...]:
        groups = [each for _, each in sorted(self._clips[stratum].items())]
        mean, whole = sums.mean(), sum(each[0] for each in groups)
        clippings = tuple(Clipping(each[0] / whole, each[2:] / each[0], each[1] / each[0]) for each in groups)
        covariance, noise = np.eye(self._size) * mean.noise, math.inf
        if squares:
            # The square of the mean was taken from the second moment, and the mean's noise with it.
            offset = mean.value.numpy() - sum(each.share * each.centre for each in clippings)
            covariance += (own := squares.covariance()).value.numpy()
            noise = own.noise + 2 * mean.noise * np.mean(offset**2)
        count_noise = sums.count_variance / sums.divisor**2
        return mean.records, count_noise, mean.value.numpy(), mean.noise, covariance, noise, clippings


def gaussians(strata: list[str], cohort: Cohort) -> dict[str, Gaussian]:
    ridge = NEGLIGIBLE_VARIANCE * np.eye(len(cohort.effects.prior))
    return {
        stratum: Gaussian(torch.tensor(each.mean), torch.tensor(power(each.covariance + ridge, 0.5)))
        for stratum, each in zip(strata, cohort.populations, strict=True)
    }


def samplers(strata: list[str], cohort: Cohort, variance: float) -> dict[str, Sampler]:
    """Rows are blurred by the noise in the means, lest a network learn differences that noise made."""
    blur = math.sqrt(min(cohort.moments.mean_noise.max(), variance) + NEGLIGIBLE_VARIANCE)
    return {it: partial(_draw, each, blur) for it, each in zip(strata, cohort.populations, strict=True)}


def _draw(population: Population, blur: float, size: int, random: torch.Generator) -> Tensor:
    seeded = np.random.default_rng(int(torch.randint(1 << 62, (), generator=random, device=random.device)))
    vectors = seeded.normal(population.vectors(size, seeded)[:size], blur)
    return torch.tensor(vectors, dtype=torch.float32, device=random.device)
