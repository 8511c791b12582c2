"""Rows replayed from a table's cohort, and what given weights would make of their labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.linalg.lapack import dtrtri
from scipy.sparse import csr_array, hstack

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.columns import Term
from dpvger.models.families import (
    LARGEST_GAP,
    Classes,
    Factors,
    Seen,
    Terms,
    chances_of,
    curvature_of,
    family_of,
)
from dpvger.models.population import Population
from dpvger.models.steps import GROUP, Step, design_of, mixed_in, terms_of
from dpvger.studies.study import Study

WIDE = 40  # Terms of one column, over which sparse products are the quicker.
SIGNAL = 1.0  # The variance of the logits that the prior expects, before any evidence, in `units`.
TIME_SIGNAL = 2.0  # That of a weight of time.
TRIM = 2.5  # Deviations of noise, within which a tail could be invented.
COMMON_RIDGE = 0.01
MISFIT = 0.1  # How far, relatively, replay may miss a mean.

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


def _factored(study: Study, terms: Terms) -> Terms:
    """A column of many categories is sparse once each row's least term there is set apart."""
    wide, size = [it for it in blocks_of(study).values() if len(it.terms) > WIDE], terms.own.shape[1]
    if not wide:
        return terms
    spans = [np.arange(1 + it.span.start, 1 + it.span.stop - it.flagged) for it in wide]
    parts = [terms.own[:, it[0] : it[-1] + 1] for it in spans]
    hot = hstack([csr_array(it - it.min(1, keepdims=True)) for it in parts], "csr")
    places, units = np.concatenate(spans), np.eye(size)
    dense = np.column_stack([np.delete(terms.own, places, 1), *(it.min(1) for it in parts)])
    mix = np.vstack([np.delete(units, places, 0), *(units[it].sum(0) for it in spans), units[places]])
    return replace(terms, factors=Factors(dense, hot, csr_array(mix)))


class Replayed(ABC):
    """Rows of a population, as many of each label: their `terms`, `labels` and `shares` of the records.

    Noise can erase a column's tail, or invent one. `blurred` rows have tails wherever noise could hide them,
    which keeps predictions cautious. The others have none that noise could make, lest intervals rest on one.
    `design` has a row for each of them and each period. With `moving`, their exposure follows the weights.
    """

    moving = False

    def __init__(self, study: Study, population: Population, blurred: bool = True) -> None:
        random, blocks = population.random(), blocks_of(study).values()
        noise = np.sqrt(population.count_noise)
        self.study, self.population, self.blurred = study, population, blurred
        self.family = family_of(study, len(population.labels))
        self.counts = np.maximum(population.counts, noise)
        self.places = [study.labels.index(label) for label in population.labels]
        self.prevalence, self.noise = self.counts / self.counts.sum(), (noise / self.counts.sum()) ** 2
        self.labels = np.arange(len(noise)).repeat(population.size // max(len(noise), 2))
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
        self.design = _factored(study, design_of(self.family, terms_of(study, values)))
        self.terms, self.periods = self.design.own, len(self.design.periods)
        self.centre = self.shares @ self.terms

    @cached_property
    def trimmed(self) -> "Replayed":
        return type(self)(self.study, self.population, blurred=False)

    def whitening(self, weights: Array, ridge: float) -> Array:
        """Centres the records' terms, and whitens them within groups. Those of time stay as they are."""
        mask = mixed_in(self.study)
        weights, ridges = weights / weights.sum(), np.where(self.design.periods.any(0), 1, ridge)
        means = np.r_[0, weights @ self.terms[:, 1:]]
        centred, second = (self.terms - means) * np.sqrt(weights)[:, None], np.diag(ridges)
        for apart in range(GROUP):
            at = np.flatnonzero(mask.diagonal(apart))
            products = np.einsum("na,na->a", centred[:, apart:], centred[:, : len(mask) - apart])
            second[at + apart, at] += products[at]
        whitening: Array = dtrtri(np.linalg.cholesky(second), lower=1)[0].T
        whitening[0] -= means @ whitening
        return whitening

    @cached_property
    def common(self) -> Array:
        """The whitening in which steps are compared."""
        return self.whitening(self.shares, COMMON_RIDGE)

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
    """`each` has the chances by label, draw and row. Each row gets their mean, and their mean curvature.

    That is a sum over pairs of labels, in which nothing cancels, so float32 is enough.
    """

    def __init__(self, odds: Array) -> None:
        self.each, basis = np.divide(odds, odds.sum(0), out=odds), helmert(len(odds)).T
        self.chances, (a, b) = odds.mean(1).T.astype(float), np.tril_indices(len(odds), -1)
        both = np.vstack([np.einsum("dn,bdn->bn", own, odds[:at]) for at, own in enumerate(odds)])
        apart = basis[a] - basis[b]
        self.curvature = np.tensordot(both, apart[:, :, None] * apart[:, None] / odds.shape[1], (0, 0))


class ReplayedClasses(Replayed):
    family: Classes

    def start(self) -> Array:
        return self.constants(helmert(len(self.counts)) @ np.log(self.prevalence))

    def drawn(self, weights: Array) -> _Draws:
        each = np.tensordot(helmert(len(self.counts)), weights, (0, 1)).astype(np.float32)
        logs = np.tensordot(each, self.terms.astype(np.float32), (2, 1))
        logs -= logs.max(0)
        return _Draws(np.exp(logs.clip(-LARGEST_GAP, out=logs), out=logs))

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
            drawn = _Draws((drawn.each * shift[:, None, None])[:labels])
        return Response((drawn.chances - fitted) @ helmert(labels).T, drawn.curvature, drawn.curvature)

    def margins(self, drawn: _Draws) -> list[Part]:
        """The counts give the prevalence, which has a flat prior: one made-up record of each label."""
        slope = np.tensordot(drawn.curvature * self.shares[:, None, None], self.terms, (0, 0))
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
