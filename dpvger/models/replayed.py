"""Rows replayed from a table's cohort, and for each kind of outcome what given weights would make of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.sparse import csr_array
from scipy.special import ndtr

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.columns import Term
from dpvger.models.families import (
    LARGEST_GAP,
    LARGEST_RATE,
    LEAST_CUT,
    PERIODS,
    SQUARES,
    Classes,
    Numbers,
    Seen,
    Terms,
    Times,
    chances_of,
    curvature_of,
    family_of,
)
from dpvger.models.life_table import LifeTable
from dpvger.models.marginals import USUAL_SPREAD, Tally
from dpvger.models.population import Population
from dpvger.models.steps import Step, design_of, mixed_in, terms_of
from dpvger.studies.study import Study

ROWS = 4096
SIGNAL = 1.0  # The variance of the logits that the prior expects, before any evidence, in `units`.
TIME_SIGNAL = 2.0  # That of a weight of time.
TRIM = 2.5  # Deviations of noise, within which a tail could be invented.
MISFIT = 0.1  # How far, relatively, replay may miss a mean.
TILT = 0.5  # The deviation, before any evidence, of how censoring follows the log hazard.
AFFORDED = 0.013  # A wider cut may cost the predictions about three times this share of the errors' variance.
LEAST_DEVIATIONS = 2.0  # At which a residual is cut.
TAIL, SKEWED_TAIL = 0.03, 0.07  # The parts of `_Moments.tail`: for any outcome, and by its squared skewness.

Part = tuple[Array, Array, Array]
"""An equation near given weights: its residual, its slope, and the covariance of its errors."""


class Response(NamedTuple):
    """For each row, the mean of its residuals at a probe, their slope in its logits, and their variance.

    Any multiple of `unknown`, with a variance of 1, may have been added to the mean, and a little of it
    along each term.
    """

    moved: Array
    slope: Array
    variance: Array
    unknown: Array | None = None


class Replayed(ABC):
    """Rows of a population, as many of each label: their `terms`, `labels` and `shares` of the records.

    Noise can erase a column's tail, or invent one. `blurred` rows have tails wherever noise could hide them,
    which keeps predictions cautious. The others have none that noise could make, lest intervals rest on one.
    `design` has a row for each of them and each period. With `moving`, their exposure follows the weights.
    """

    moving = False

    def __init__(self, study: Study, population: Population, blurred: bool = True) -> None:
        random, blocks = np.random.default_rng(0), blocks_of(study).values()
        noise = np.sqrt(population.count_noise)
        self.study, self.population, self.blurred = study, population, blurred
        self.family = family_of(study, len(population.labels))
        self.counts = np.maximum(population.counts, noise)
        self.places = [study.labels.index(label) for label in population.labels]
        self.prevalence, self.noise = self.counts / self.counts.sum(), (noise / self.counts.sum()) ** 2
        self.labels = np.arange(len(noise)).repeat(ROWS // max(len(noise), 2))
        self.shares = (self.prevalence / np.bincount(self.labels))[self.labels]
        values = population.draw(self.labels, random)
        hidden = np.minimum(noise * np.sqrt(len(blocks) / 5) / self.counts, 0.5)
        for cells, block in zip(values.T, blocks, strict=True):
            if blurred:
                chosen = random.random(len(cells)) < hidden[self.labels]
                cells[chosen] = random.choice(block.cells().numpy()[:-1], chosen.sum())
            elif not block.column.values and (present := np.isfinite(cells)).any():
                tail, weights = min(TRIM * self.prevalence @ hidden, 0.1), self.shares[present]
                ends = np.quantile(cells[present], [tail, 1 - tail], method="inverted_cdf", weights=weights)
                cells.clip(*ends, out=cells)
        self.design = design_of(self.family, terms_of(study, values))
        self.terms, self.periods = self.design.own, len(self.design.periods)
        self.centre = self.shares @ self.terms

    @cached_property
    def trimmed(self) -> "Replayed":
        return type(self)(self.study, self.population, blurred=False)

    def whitening(self, weights: Array, ridge: float) -> Array:
        """Centres the records' terms, and whitens them within groups. Those of time stay as they are."""
        mask = mixed_in(self.study)
        centring, weights = np.eye(len(mask)), weights / weights.sum()
        centring[0, 1:] = -weights @ self.terms[:, 1:]
        centred, ridges = self.terms @ csr_array(centring), np.where(self.design.periods.any(0), 1, ridge)
        centred *= np.sqrt(weights)[:, None]
        second = centred.T @ centred * (mask | mask.T) + np.diag(ridges)
        whitening: Array = centring @ np.linalg.inv(np.linalg.cholesky(second)).T * mask
        return whitening

    @property
    def units(self) -> Array:
        """Of each output: a change that is large, but not rare."""
        return np.ones(self.family.outputs)

    def prior(self) -> tuple[Array, Array, Array]:
        """Each weight's kind, which is 0 for a constant, and if it is quoted; and each kind's variance."""
        own = [1 + term for block in blocks_of(self.study).values() for term in block.terms]
        kinds = np.tile([0, *own, *[1 + len(Term)] * self.family.periods.shape[1]], self.family.outputs)
        usual = SIGNAL / max(self.shares @ ((self.terms - self.centre) ** 2).sum(1), 0.01)
        return kinds, kinds >= 0, np.r_[np.full(1 + len(Term), usual), TIME_SIGNAL]

    def constants(self, values: Array | list[float]) -> Array:
        """Weights that give every row these outputs."""
        return np.outer(values, np.arange(len(self.centre)) == 0)

    @abstractmethod
    def start(self) -> Array:
        """The weights that fit the outcome's own counts, with no effect of any column."""

    @abstractmethod
    def drawn(self, weights: Array) -> Any:
        """What the methods that take `drawn` need to know of these draws of the weights."""

    def exposure(self, drawn: Any) -> Array:
        """How much of each row's period is spent at risk."""
        return np.ones(len(self.terms))

    def learn(self, drawn: Any, gap_at: Callable[[Array], Array], noise: float) -> None:
        """Fits what a `moving` exposure rests on. `gap_at` gives the information that an exposure misses."""
        raise NotImplementedError

    @abstractmethod
    def says(self, mean: Array) -> Array:
        """How much each row of `design` tells of the weights."""

    @abstractmethod
    def null(self, step: Step) -> tuple[Array, Array, Array]:
        """For moments: the mix of them that is a score, what that takes as fitted, and its curvature."""

    @abstractmethod
    def respond(self, drawn: Any, fitted: Array, shift: Array) -> Response:
        """`shift` multiplies the odds of each label."""

    @abstractmethod
    def margins(self, drawn: Any) -> list[Part]:
        """What the outcome's own counts say of the weights."""

    def outcomes(self, terms: Terms, mean: Array, random: np.random.Generator) -> Array:
        """Draws `Records.outcomes`. A class has none: its rows are drawn by label."""
        raise NotImplementedError

    def probed(self, mean: Array, spread: Array, noise: float) -> Array:
        """The weights at which to measure next."""
        return mean

    def said(self, seen: Seen, mean: Array) -> Array:
        """For each record, the variance of its residual under a probe."""
        said: Array = (self.says(mean) * seen.followed).reshape(-1, self.periods).sum(1)
        return said

    def stored(self, draws: Array, counts: Array) -> Array:
        """From draws of the weights to those of a `Regression`, whose last row is their value at `centre`."""
        return np.concatenate([draws.mT[:, 1:], (draws @ self.centre)[:, None]], 1)


class _Draws:
    """Each row's chances under `each` draw of the weights, with their mean and their mean curvature."""

    def __init__(self, each: Array) -> None:
        self.each, self.chances = each, each.mean(1)
        apart = (each - self.chances[:, None]) @ helmert(each.shape[2]).T
        self.curvature = curvature_of(self.chances) - apart.mT @ apart / each.shape[1]


class ReplayedClasses(Replayed):
    family: Classes

    def start(self) -> Array:
        return self.constants(helmert(len(self.counts)) @ np.log(self.prevalence))

    def drawn(self, weights: Array) -> _Draws:
        return _Draws(chances_of(np.tensordot(self.terms, weights, (1, 2))))

    def says(self, mean: Array) -> Array:
        traces: Array = np.einsum("naa->n", curvature_of(chances_of(self.terms @ mean.T)))
        return traces / len(mean)

    def null(self, step: Step) -> tuple[Array, Array, Array]:
        own = np.maximum(step.counts, np.sqrt(step.count_noise))[self.places]
        chances = own[None] / own.sum()
        mix = helmert(len(own)) @ (np.eye(len(own)) - chances).T
        return mix @ np.eye(len(step.score))[self.places], chances, curvature_of(chances)[0]

    def respond(self, drawn: _Draws, fitted: Array, shift: Array) -> Response:
        labels = fitted.shape[1]
        if (shift != 1).any() or labels < len(shift):
            odds = (drawn.each * shift)[..., :labels]
            drawn = _Draws(odds / odds.sum(2, keepdims=True))
        return Response((drawn.chances - fitted) @ helmert(labels).T, drawn.curvature, drawn.curvature)

    def margins(self, drawn: _Draws) -> list[Part]:
        """The counts give the prevalence, which has a flat prior: one made-up record of each label."""
        slope = np.einsum("n,nab,nj->abj", self.shares, drawn.curvature, self.terms, optimize=True)
        shares, slope = self.shares @ drawn.chances, slope.reshape(len(slope), -1)
        basis, flat = helmert(len(shares)), curvature_of(shares)
        doubt = basis * (self.noise + (MISFIT * self.prevalence) ** 2) @ basis.T
        level = np.linalg.solve(slope[:, :: len(self.centre)], slope)
        counted = basis @ (self.prevalence - shares), slope, doubt
        return [counted, (-basis @ shares, flat @ level, flat / len(shares))]

    def stored(self, draws: Array, counts: Array) -> Array:
        """A model adds the logarithms of its labels' `counts` to the logits, so the biases lack them."""
        weights: Array = super().stored(draws, counts) @ helmert(len(counts))
        weights[:, -1] -= np.log(counts)
        return weights


class ReplayedTimes(Replayed):
    """Draws are kept as each row's mean hazard in each period.

    The life table says how many are at risk, and the hazards who they are. Censoring may favour those at
    high or low risk, by a log hazard of `tilt` times theirs. The measured information corrects the rest.
    """

    family: Times
    moving, tilt = True, 0.0

    @cached_property
    def table(self) -> LifeTable:
        return LifeTable.all_of(self.family, self.population.tally)[0]

    def start(self) -> Array:
        level, *waves = np.linalg.solve(
            np.c_[np.ones(PERIODS), self.family.periods], np.log(self.table.hazards)
        )
        return np.array([[level, *[0] * (len(self.centre) - PERIODS), *waves]])

    def drawn(self, weights: Array) -> Array:
        logs = (each @ weights[:, 0].T for each in (self.terms, self.design.periods))
        own, time = (np.exp(each.clip(-LARGEST_GAP, LARGEST_GAP)) for each in logs)
        rates: Array = (own @ time.T / len(weights)).clip(1e-13, math.exp(LARGEST_RATE))
        return rates

    def _left(self, rates: Array) -> Array:
        """Each row's chance of being at risk as each period starts, over the cohort's."""
        logs, leaving = np.log(rates.sum(1, keepdims=True)), self.table.censoring
        leaving = np.exp(self.tilt * (logs - self.shares @ logs)) * (leaving.cumsum() - leaving / 2)
        left: Array = np.exp((rates - rates.cumsum(1) - leaving).clip(-300))
        left /= self.shares @ left
        return left

    def exposure(self, drawn: Array) -> Array:
        at_risk = np.minimum(self.table.at_risk / self.counts.sum(), 1)
        exposure: Array = self._left(drawn) * at_risk * -np.expm1(-drawn) / drawn
        return exposure.ravel()

    def learn(self, drawn: Array, gap_at: Callable[[Array], Array], noise: float) -> None:
        """A Gauss-Newton step for `tilt`, on how the records' terms drift with time in the information."""
        time, gaps, start = self.design.periods.any(0), [], self.tilt
        for self.tilt in start, start + TILT / 10:
            gaps.append(gap_at(self.exposure(drawn))[time][:, ~time].ravel() / math.sqrt(noise / 2))
        slope = (gaps[0] - gaps[1]) * 10
        self.tilt = float(np.clip(start + (TILT * slope @ gaps[0] - start) / (slope @ slope + 1), -2, 2))

    def says(self, mean: Array) -> Array:
        rates = self.drawn(mean[None])
        says: Array = self.exposure(rates) * rates.ravel()
        return says

    def null(self, step: Step) -> tuple[Array, Array, Array]:
        level = np.average(self.table.hazards, weights=self.table.at_risk) * PERIODS
        mix = np.linalg.solve(Times.MOMENTS, [1, -level])
        return mix[None], np.full((1, 1), level / PERIODS), np.full((1, 1), level)

    def respond(self, drawn: Array, fitted: Array, shift: Array) -> Response:
        rates = drawn.reshape(-1, 1)
        return Response(rates - fitted, rates[:, None], rates[:, None])

    def margins(self, drawn: Array) -> list[Part]:
        """Replay may miss each period's events, the level and the trend. The table is a wide prior too."""
        at_risk, periods = self.shares[:, None] * self._left(drawn), self.design.periods
        chances, slopes = (at_risk * -np.expm1(-drawn)).sum(0), at_risk * drawn * np.exp(-drawn)
        level = slopes.T @ self.terms / slopes.sum(0)[:, None] + periods
        (miss, noise), events = self.table.miss(chances), self.table.at_risk * chances
        misfit = MISFIT**2 * np.outer(events, events) * (np.eye(PERIODS) + 1 + 4 * periods @ periods.T)
        prior = np.log(-np.expm1(-self.table.hazards) / chances), level, np.eye(PERIODS) + 1
        return [(miss, level * (self.table.at_risk * slopes.sum(0))[:, None], noise + misfit), prior]

    def outcomes(self, terms: Terms, mean: Array, random: np.random.Generator) -> Array:
        """Censoring is drawn apart from the columns."""
        rates = np.exp((terms @ mean.T).clip(-LARGEST_GAP, LARGEST_RATE)).reshape(-1, PERIODS)
        times, ends = [], self.family.ends
        for own in rates, self.table.censoring:
            parts = (random.exponential(size=(len(rates), 1)) - own.cumsum(-1) + own) / own
            times.append(parts.clip(0, 1) @ self.family.widths)
        return np.column_stack([np.minimum(*times).clip(0, ends[-1]), times[0] < times[1] * (1 - 1e-9)])

    def stored(self, draws: Array, counts: Array) -> Array:
        """Its outputs are the log cumulative hazards at the periods' ends."""
        weights = np.delete(super().stored(draws, counts), np.s_[-PERIODS:-1], 1).repeat(PERIODS, 2)
        weights[:, -1] += np.logaddexp.accumulate(draws[:, 0] @ self.design.periods.T, 1)
        return weights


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
    return _Moments(
        mean, variance, totals[:2] / count, noises[:2] / count**2, TAIL + SKEWED_TAIL * min(skewness, 3) ** 2
    )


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
        lost = (
            2
            * self.moments.tail
            * deviation
            * math.sqrt(hidden)
            / reach**2
            * (cuts < np.maximum(centres, 1 - centres))
        )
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


def replayed(study: Study, population: Population, blurred: bool = True) -> Replayed:
    kinds: dict[type, type[Replayed]] = {
        Classes: ReplayedClasses,
        Times: ReplayedTimes,
        Numbers: ReplayedNumbers,
    }
    return kinds[type(family_of(study))](study, population, blurred)
