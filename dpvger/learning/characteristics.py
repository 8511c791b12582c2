"""Who the records were: each column's mean or shares, by label and by site."""

import math
from dataclasses import replace

import numpy as np

from dpvger.base.files import Array
from dpvger.estimate.cohort.marginals import Support, after_clipping, likeliest_shares
from dpvger.estimate.cohort.moments import Moments
from dpvger.estimate.gaussian import Estimate
from dpvger.models.scores import Interval, Json

MISFIT = 0.1  # The error allowed for what the terms do not measure, as a share of its deviation.
UNCLIPPING = 0.015, 0.035  # That for undoing the clipping, under `curves` and under `table`, in deviations.


def by_label(names: list[str], estimate: Estimate) -> dict[str, Json]:
    cohort = estimate.cohort
    return {
        label: {"records": _count(*count), "columns": _columns(names, each.supports, each.shares, noise)}
        for (label, count), each, noise in zip(
            estimate.counts.items(), cohort.populations, _noises(cohort.moments), strict=True
        )
    }


def by_site(names: list[str], whole: Estimate, sites: dict[str, Estimate]) -> dict[str, Json]:
    """A site's clipping is undone by what it would do to rows of the whole cohort."""
    populations, found = dict(zip(whole.strata, whole.cohort.populations, strict=True)), {}
    rows = {label: each.vectors(0, np.random.default_rng(0)) for label, each in populations.items() if sites}
    for site, estimate in sorted(sites.items()):
        own, people = estimate.clipped, [populations[label] for label in estimate.strata]
        clipped = map(after_clipping, (rows[label] for label in estimate.strata), own.clippings)
        expected, _, factors, _ = map(np.array, zip(*clipped, strict=True))
        weights, supports, shares = own.prevalence / factors, people[0].supports, []
        mean = (own.prevalence @ [each.mean for each in people] + weights @ (own.mean - expected))[None]
        noise = np.tensordot(weights**2, _noises(own), 1)
        variance = noise.diagonal().mean()
        for index, support in enumerate(supports):
            prior = own.prevalence @ [each.shares[index] for each in people]
            near = replace(support, prior=0.99 * prior + 0.01 * support.prior)
            shares.append(likeliest_shares(near, mean, variance[None], 0 * mean, np.full(1, 1e9))[0])
        found[site] = {
            "records": _count(*np.sum(list(estimate.counts.values()), 0)),
            "labels": {label: _count(*each) for label, each in estimate.counts.items()},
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


def _count(value: float, variance: float) -> Json:
    return Interval.normal(value, variance).within(0, math.inf).json()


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
        misfit = MISFIT**2 * (values - terms @ slopes) ** 2
        misfit += UNCLIPPING[not support.block.flagged] ** 2 * (values - value) ** 2
        variance = slopes[:-1] @ noise @ slopes[:-1] + shares @ misfit
        return Interval.normal(value, variance).within(least, most).json()

    states, found = np.eye(len(cells)), Json()
    if column.categories:
        found["shares"] = {name: mean(states[index]) for index, name in enumerate(column.categories)}
    else:
        numbers = np.log(cells.numpy()[:-1]) if column.scale else cells.numpy()[:-1]
        present = shares[:-1].sum() + 1e-9
        middle = shares[:-1] @ numbers / present
        figure = mean(middle + np.append(numbers - middle, 0) / present, numbers[0], numbers[-1])
        if column.scale:
            found["geometric_mean"] = {key: math.exp(each) for key, each in figure.items()}
        else:
            found["mean"] = figure
    return found | ({"missing": mean(states[-1])} if support.block.flagged else {})
