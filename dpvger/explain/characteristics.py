"""Who the records were: each column's mean or shares, by label and by site."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.marginals import Support, after_clipping, likeliest_shares
from dpvger.generators.gaussian.cohort.moments import Moments
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.learning.scores import Interval
from dpvger.release import Release
from dpvger.studies.study import Study

Json = dict[str, Any]
MISFIT = 0.1  # The error allowed for what the terms do not measure, as a share of its deviation.
UNCLIPPING = 0.015, 0.035  # That for undoing the clipping, under `curves` and under `table`, in deviations.

Counts = defaultdict[str, Array]
"""Each label's noisy count, and the variance of its noise."""


def by_label(names: list[str], pool: CohortPool, counts: Counts) -> dict[str, Json]:
    cohort = pool.cohort()
    noises = _noises(cohort.moments)
    return {
        label: {
            "records": _count(counts[label]),
            "columns": _columns(names, each.supports, each.shares, noise),
        }
        for label, each, noise in zip(pool.labels, cohort.populations, noises, strict=True)
    }


def by_site(
    names: list[str], whole: CohortPool, sites: dict[str, tuple[CohortPool, Counts]]
) -> dict[str, Json]:
    """A site's clipping is undone by what it would do to rows of the whole cohort."""
    populations, found = dict(zip(whole.labels, whole.cohort().populations, strict=True)), {}
    rows = {label: each.vectors(0, np.random.default_rng(0)) for label, each in populations.items() if sites}
    for site, (pool, counts) in sorted(sites.items()):
        own, people = pool.moments(), [populations[label] for label in pool.labels]
        clipped = map(after_clipping, (rows[label] for label in pool.labels), own.clippings)
        expected, _, factors, _ = map(np.array, zip(*clipped, strict=True))
        weights, supports, shares = own.prevalence / factors, people[0].supports, []
        mean = (own.prevalence @ [each.mean for each in people] + weights @ (own.mean - expected))[None]
        noise = np.tensordot(weights**2, _noises(own), 1)
        for index, support in enumerate(supports):
            prior = own.prevalence @ [each.shares[index] for each in people]
            near, variance = (
                replace(support, prior=0.99 * prior + 0.01 * support.prior),
                noise.diagonal().mean(),
            )
            shares.append(likeliest_shares(near, mean, variance[None], 0 * mean, np.full(1, 1e9))[0])
        found[site] = {
            "records": _count(np.sum(list(counts.values()), 0)),
            "labels": {label: _count(counts[label]) for label in pool.labels},
            "columns": _columns(names, supports, shares, noise),
        }
    return found


def _noises(moments: Moments) -> Array:
    """For each label, the covariance of the error in its mean."""
    offset = moments.offset * np.sqrt(moments.count_noise)[:, None]
    noises: Array = (
        moments.mean_noise[:, None, None] * np.eye(offset.shape[1]) + offset[:, None] * offset[..., None]
    )
    return noises


def _count(noisy: Array) -> Json:
    return Interval.normal(*noisy).within(0, math.inf).json()


def _columns(names: list[str], supports: list[Support], shares: list[Array], noise: Array) -> Json:
    return {
        name: _column(support, own, noise[support.span, support.span])
        for name, support, own in zip(names, supports, shares, strict=True)
    }


def _column(support: Support, shares: Array, noise: Array) -> Json:
    cells, column = support.block.cells(), support.block.column
    weights, terms = np.sqrt(shares + 0.05 * support.prior), np.c_[support.states, np.ones(len(cells))]
    inverse = np.linalg.pinv(terms * weights[:, None], 1e-6) * weights

    def mean(values: Array, least: float = 0, most: float = 1) -> Json:
        """The noise reaches a mean through the combination of terms that is nearest to `values`."""
        slopes, value = inverse @ values, float(shares @ values)
        misfit = (
            MISFIT**2 * (values - terms @ slopes) ** 2
            + UNCLIPPING[not support.block.flagged] ** 2 * (values - value) ** 2
        )
        return (
            Interval.normal(value, slopes[:-1] @ noise @ slopes[:-1] + shares @ misfit)
            .within(least, most)
            .json()
        )

    states, found = np.eye(len(cells)), Json()
    if column.categories:
        found["shares"] = {name: mean(states[index]) for index, name in enumerate(column.categories)}
    else:
        numbers, present = (
            np.log(cells.numpy()[:-1]) if column.scale else cells.numpy()[:-1],
            shares[:-1].sum() + 1e-9,
        )
        middle = shares[:-1] @ numbers / present
        figure = mean(middle + np.append(numbers - middle, 0) / present, numbers[0], numbers[-1])
        if column.scale:
            found["geometric_mean"] = {key: math.exp(each) for key, each in figure.items()}
        else:
            found["mean"] = figure
    return found | ({"missing": mean(states[-1])} if support.block.flagged else {})


def _no_counts() -> Counts:
    return defaultdict(lambda: np.zeros(2))


class SitePools:
    """Takes `gaussian` releases. `summed` says that some came from a secure sum, and so are no site's."""

    def __init__(self, study: Study) -> None:
        self.counts, self.summed = _no_counts(), False
        self.sites = defaultdict[str, tuple[CohortPool, Counts]](lambda: (CohortPool(study), _no_counts()))

    def add(self, release: Release) -> None:
        self.summed |= bool(release.header.sum)
        for label, generator in release.generators.items():
            count = generator.count, next(it.sigma for it in generator.mechanisms if it.name == "count") ** 2
            self.counts[label] += count
            if not release.header.sum:
                pool, counts = self.sites[release.header.site]
                means = {name: array for name, array in generator.arrays.items() if name != "moment"}
                pool.add(label, replace(generator, arrays=means))
                counts[label] += count
