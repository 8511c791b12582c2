"""A number at the server: its moments, and what given weights would make of replayed rows' residuals."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from dpvger.base.files import Array
from dpvger.models.families import LEAST_CUT, SQUARES, Numbers, Seen, Terms
from dpvger.models.marginals import USUAL_SPREAD, Tally
from dpvger.models.replayed import MISFIT, Part, Replayed, Response
from dpvger.models.steps import Step

AFFORDED = 0.013  # A wider cut may cost the predictions about three times this share of the errors' variance.
LEAST_DEVIATIONS = 2.0  # At which a residual is cut.
TAIL, SKEWED_TAIL = 0.03, 0.07  # The parts of `_Moments.tail`: for any outcome, and by its squared skewness.


class _Moments(NamedTuple):
    """The positions' likely mean and variance; two `unbiased` moments about that mean, and their `noises`.

    A cut at c deviations may take `tail` / c^2 deviations from the errors' mean, as from lognormal ones.
    """

    mean: float
    variance: float
    unbiased: Array
    noises: Array
    tail: float


def _moments(family: Numbers, tally: Tally, count: float) -> _Moments:
    histogram = tally.outcome(family.grid)
    middles, [shares] = histogram.grid.middles, histogram.shares()[:, :-1] + 1e-12
    positions = (middles - middles[0]) / family.range
    [doubt] = histogram.totals(np.append(positions - 0.5, 0)[:, None])[1][0] / count**2
    doubt, likely = 1 / (1 / doubt + 1 / USUAL_SPREAD**2), np.average(positions, weights=shares)
    mean = float(likely + (0.5 - likely) * doubt / USUAL_SPREAD**2)
    powers = np.pad((positions - mean)[:, None] ** [1, 2, 3], [(0, 1), (0, 0)])
    [totals], [noises] = histogram.totals(powers)
    variance = float(np.average(powers[:-1, 1], weights=shares) + doubt) + (0.5 / len(middles)) ** 2
    # Noise erases a histogram's tail. The unbiased moment keeps it, and a mean near one bound betrays it.
    variance += np.clip(totals[1] / count - variance, 0, 0.25) / (1 + noises[1] / (count * variance) ** 2)
    variation = math.sqrt(variance) / max(min(mean, 1 - mean), 1e-3)
    skewness = (abs(totals[2]) - 3 * math.sqrt(noises[2])) / count / variance**1.5
    skewness = max(skewness, abs(1 - 2 * mean) * (3 * variation + variation**3))
    tail = TAIL + SKEWED_TAIL * min(skewness, 3) ** 2
    return _Moments(mean, variance, totals[:2] / count, noises[:2] / count**2, tail)


class ReplayedNumbers(Replayed):
    """Draws are kept as each row's mean position, the variance of that, and the variance of its error."""

    family: Numbers

    @cached_property
    def moments(self) -> _Moments:
        return _moments(self.family, self.population.tally, self.counts.sum())

    @property
    def units(self) -> Array:
        return np.array([0.7 * math.sqrt(self.moments.variance), 0.4])

    def prior(self) -> tuple[Array, Array, Array]:
        """The deviation's weights have kinds of their own, and stay shrunk."""
        kinds, quoted, usual = super().prior()
        quoted[len(self.centre) :] = False
        return kinds + len(usual) * (kinds > 0) * ~quoted, quoted, np.kron(self.units**2, usual)

    def start(self) -> Array:
        return self.constants([self.moments.mean, math.log(self.moments.variance) / 2])

    def drawn(self, weights: Array) -> Array:
        means, logs = self.terms @ weights[:, 0].T, self.terms @ weights[:, 1].mean(0)
        return np.array([means.mean(1), means.var(1), np.exp(2 * logs.clip(math.log(LEAST_CUT) - 2, 0))])

    def says(self, mean: Array) -> Array:
        return np.ones(len(self.terms))

    def null(self, step: Step) -> tuple[Array, Array, Array]:
        mean = self.moments.mean
        return np.array([[-mean, 1 - mean]]), np.array([[mean, np.inf]]), np.ones((1, 1))

    def _hidden(self, drawn: Array) -> float:
        """How many times the errors' variance exceeds what cut residuals show, by the histogram's."""
        (means, doubts, errors), moments = drawn, self.moments
        explained = self.shares @ ((means - self.shares @ means) ** 2 + doubts)
        left = moments.variance - math.sqrt(moments.noises[1]) - (1 + 2 * MISFIT) * explained
        return max(float(left / (self.shares @ errors)), 1)

    def respond(self, drawn: Array, fitted: Array, shift: Array) -> Response:
        """The errors are taken as normal. Skewed ones lose an unknown part of their mean to the cut.

        That counts twice, as the cut follows their width only in part.
        """
        (means, doubts, errors), (centres, cuts) = drawn, fitted.T
        if np.isinf(cuts).all():  # Moments, which cut nothing.
            return Response((means - centres)[:, None], np.ones((len(means), 1, 1)), errors[:, None, None])
        gap, deviation = ((means - centres) / cuts).clip(-30, 30), np.sqrt(doubts + errors) / cuts
        ends = (np.array([[-1], [1]]) - gap) / deviation
        densities = np.exp(-(ends.clip(-30, 30) ** 2) / 2) / math.sqrt(2 * math.pi)
        (below, above), first = ndtr(ends), -deviation * np.diff(densities, axis=0)[0]
        inside = (above - below).clip(1e-6)
        second = deviation**2 * (inside - np.diff(ends * densities, axis=0)[0])
        mean = gap * inside + first + 1 - above - below
        square = (gap**2 * inside + 2 * gap * first + second + 1 - inside).clip(0, 1)
        slopes = inside / cuts, 2 * SQUARES * (gap * first + second).clip(0) * errors / (doubts + errors)
        hidden = self._hidden(drawn)
        variances = (square - mean**2) * hidden, SQUARES**2 * square * np.minimum(4 * square, 1 - square)
        slope, variance = (np.column_stack(it).clip(0)[:, None] * np.eye(2) for it in (slopes, variances))
        reach = (np.abs(ends).min(0) / math.sqrt(hidden)).clip(1)
        biting = cuts < np.maximum(centres, 1 - centres)
        lost = 2 * self.moments.tail * deviation * math.sqrt(hidden) / reach**2 * biting
        return Response(np.c_[mean, SQUARES * square], slope, variance, np.c_[lost, 0 * lost])

    def margins(self, drawn: Array) -> list[Part]:
        """The histogram gives the mean and the variance. A wide prior has most of the latter unexplained."""
        (means, doubts, errors), (mean, variance, moments, noises, _) = drawn, self.moments
        replayed = np.array([means - mean, (means - mean) ** 2 + doubts + errors]) @ self.shares
        slopes = np.array([np.ones(len(means)), 2 * errors]) * self.shares @ self.terms
        misfit = (MISFIT * np.array([math.sqrt(variance) / 2, variance])) ** 2
        sampling = np.array([variance, 8 * variance**2]) / self.counts.sum()
        slope, centres = ((np.eye(2)[:, :, None] * it).reshape(2, -1) for it in (slopes, self.centre))
        prior = np.array([-replayed[0], math.log(0.8 * variance / (self.shares @ errors)) / 2])
        counted = moments - replayed, slope, np.diag(noises + misfit + sampling)
        return [counted, (prior, centres, np.diag([4 * variance, 0.5]))]

    def outcomes(self, terms: Terms, mean: Array, random: np.random.Generator) -> Array:
        """A draw with a normal error is moved to the number of the same rank in the histogram."""
        own, usual = (
            it[:, 0] + np.exp(it[:, 1].clip(max=0)) * random.normal(size=len(it))
            for it in (terms @ mean.T, np.tile(self.design @ mean.T, (8, 1)))
        )
        [shares] = self.population.tally.outcome(self.family.grid).shares()[:, :-1] + 1e-12
        shares, ranks = shares * self.family.grid.possible, np.sort(usual).searchsorted(own) + 0.5
        cells = (shares.cumsum() / shares.sum()).searchsorted(ranks / (len(usual) + 1))
        numbers: Array = self.family.grid.numbers[cells, None]
        return numbers

    def probed(self, mean: Array, spread: Array, noise: float) -> Array:
        """The cut balances its noise against the bias of a tail, or is wider where that is free."""
        drawn = self.drawn(mean[None])
        size, errors, count = len(self.centre), self.shares @ drawn[2], self.counts.sum()
        doubt = self.shares @ (self.terms @ spread[:size, :size] * self.terms).sum(1)
        cut = (2 * self.moments.tail * count / math.sqrt(size * noise)) ** (1 / 3)
        cut = max(min(cut, count / size * math.sqrt(AFFORDED / noise)), LEAST_DEVIATIONS)
        squared = max(cut**2, count / size / noise / 30) * (self._hidden(drawn) + min(doubt / errors, 8))
        weights: Array = mean + self.constants([0, math.log(squared) / 2])
        return weights

    def said(self, seen: Seen, mean: Array) -> Array:
        said: Array = np.minimum(self.drawn(mean[None])[2] / seen.fitted[:, 1] ** 2, 1)
        return said


def rough_weights(family: Numbers, tally: Tally, size: int) -> Array:
    """So many for each output: a centre and a cut that suit the outcome's histogram.

    They are rounded coarsely, so that sites often choose alike and their steps can be added.
    """
    [(count, *_)] = tally.labels.values()
    mean, variance, *_ = _moments(family, tally, count)
    cut = 2.0 ** round(math.log2(LEAST_DEVIATIONS * math.sqrt(variance)))
    return np.outer([round(2 * mean / cut) * cut / 2, math.log(cut)], np.arange(size) == 0)
