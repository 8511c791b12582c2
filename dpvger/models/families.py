"""For each kind of outcome, what one record adds to a regression's score and information, and how far.

A class has a logistic regression, a time to an event a Poisson one over periods, and a number a linear one.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.sparse import csr_array

from dpvger.base.files import Array
from dpvger.encoders.grid import Grid
from dpvger.studies.schema import Number, Schema, Survival
from dpvger.studies.study import Study

LARGEST_GAP = 30.0  # Between logits. No product then comes near a subnormal number.
# Stored releases rest on these.
PERIODS = 12
LARGEST_RATE, LEAST_ROOM = 3.0, 1e-3  # A period's log hazard; and a divisor, lest rounding be blown up.
FULL_LENGTH = 0.7  # A record with terms of this length is followed up to a cumulative hazard of 1.
LEAST_CUT, SQUARES = 2.0**-12, 0.5  # Of a residual, as a position; and the weight of its square.
GROUPS_SHARE = 0.5  # Of the squared length of a life table that has groups.


class Factors(NamedTuple):
    """Rows as their `dense` and their sparse `hot` entries, side by side, times a sparse `mix`."""

    dense: Array
    hot: Any
    mix: Any

    def squares(self, weights: Array) -> Array:
        dense, hot, mix = self
        across, among = hot.T @ (dense * weights[:, None]), (hot.T * weights @ hot).toarray()
        squares: Array = mix.T @ (mix.T @ np.block([[_squares(dense, weights), across.T], [across, among]])).T
        return squares


def _squares(rows: Array, weights: Array) -> Array:
    """A matrix times its own transpose takes half the work of another product."""
    squares = np.zeros((rows.shape[1],) * 2)
    for sign, chosen in (1, ~(weights <= 0)), (-1, weights < 0):
        if len(rooted := rows[chosen]):
            rooted *= np.sqrt(sign * weights[chosen, None])
            squares += sign * (rooted.T @ rooted)
    return squares


@dataclass(frozen=True)
class Terms:
    """A matrix with a row for each record and period: the record's `own` terms, plus the period's.

    The two fill different columns. Only a time to an event has more than one period. Replayed rows with many
    categories have `factors`, whose product is `own`. A site's records never do: factors round less evenly.
    """

    own: Array
    periods: Array
    factors: Factors | None = None

    def __matmul__(self, weights: Array) -> Array:
        rows: Array = (self.own @ weights)[:, None] + self.periods @ weights
        return rows.reshape(-1, weights.shape[1])

    def sums(self, weights: Array) -> Array:
        """Of the rows, by each column of `weights`."""
        each = weights.reshape(len(self.own), len(self.periods), weights.shape[1])
        sums: Array = each.sum(1).T @ self.own + each.sum(0).T @ self.periods
        return sums

    def gram(self, weights: Array) -> Array:
        """The sum over rows of the Kronecker product of a row's symmetric `weights` and its terms' square."""
        places = range(weights.shape[1])
        blocks = {(a, b): self._squares(weights[:, a, b]) for a in places for b in places[a:]}
        return np.block([[blocks[min(a, b), max(a, b)] for b in places] for a in places])

    def _squares(self, weights: Array) -> Array:
        periods, each = self.periods, weights.reshape(len(self.own), len(self.periods))
        squares = self.factors.squares(each.sum(1)) if self.factors else _squares(self.own, each.sum(1))
        if len(periods) > 1:
            across = self.own.T @ each @ periods
            squares += across + across.T + (periods.T * each.sum(0)) @ periods
        return squares


class Seen(NamedTuple):
    """Records under a probe. `fitted`, `curvature` and `followed` have a row for each of the terms'.

    `score` and `information` are a record's squared lengths at most, whatever its outcome is.
    """

    terms: Terms
    fitted: Array
    curvature: Array
    score: Array
    information: Array
    followed: Array | float = 1.0

    def kept(self, balance: float) -> Array:
        """Mallows weights, which bound a record's statistics by 1. They ignore its outcome: no bias."""
        kept: Array = np.maximum(self.score + balance**2 * self.information, 1) ** -0.5
        return kept.repeat(len(self.terms.periods)) * self.followed


class Family(ABC):
    """Weights have a row for each of `outputs`, and the information `blocks` rows of blocks.

    With no weights, a record adds to `moments` sums, from which the score at any level follows. `periods`
    holds the terms of time. `outcomes` are the columns of a query's rows that follow the study's.
    """

    outputs: int
    blocks = 1
    moments = 2
    periods = np.zeros((1, 0))

    @abstractmethod
    def see(self, white: Terms, logits: Array) -> Seen:
        """`logits` has a row for each of `white`, and a column for each output."""

    def see_moments(self, white: Terms) -> Seen:
        squares = (white.own**2).sum(1)
        return Seen(white, np.zeros((len(squares), 1)), np.ones((len(squares), 1, 1)), squares, squares**2)

    @abstractmethod
    def residuals(self, outcomes: Array, fitted: Array | None) -> Array:
        """What multiplies each row's terms in the score, or without `fitted` in the moments."""

    def exposure(self, outcomes: Array) -> Array:
        """How much of each row's period its record spent at risk, from 0 to 1."""
        return np.ones(len(outcomes))


def chances_of(logits: Array) -> Array:
    """Each label's probability, from each row's contrasts."""
    logs = csr_array(helmert(logits.shape[1] + 1).T) @ logits.T
    odds = np.exp((logs - logs.max(0)).clip(-LARGEST_GAP))
    chances: Array = (odds / sum(odds)).T
    return chances


def curvature_of(chances: Array) -> Array:
    """For each row, the covariance of its label's contrasts."""
    basis = helmert(chances.shape[-1])
    means = chances @ basis.T
    curvature: Array = np.tensordot(chances, basis.T[:, :, None] * basis.T[:, None], 1)
    curvature -= means[..., None] * means[..., None, :]
    return curvature


class Classes(Family):
    """Its outputs are Helmert's contrasts of the labels, which stay as they are when a label is appended."""

    def __init__(self, labels: int) -> None:
        self.outputs = self.blocks = labels - 1
        self.moments = labels

    def see(self, white: Terms, logits: Array) -> Seen:
        chances, squares = chances_of(logits), (white.own**2).sum(1)
        curvature, longest = curvature_of(chances), 1 - 2 * chances.min(1) + sum(chances.T**2)
        return Seen(white, chances, curvature, longest * squares, (curvature**2).sum((1, 2)) * squares**2)

    def residuals(self, outcomes: Array, fitted: Array | None) -> Array:
        hot: Array = (outcomes == np.arange(self.moments)) * 1.0
        return hot if fitted is None else (hot - fitted) @ helmert(self.moments).T


def _ends(horizon: float) -> Array:
    """Times are often whole numbers. So the ends are, or under a short horizon each one is an end."""
    steps, whole = np.arange(1, PERIODS), np.arange(1, math.ceil(min(horizon, PERIODS)))
    ends = horizon * (steps / PERIODS) ** 2
    if horizon >= PERIODS:
        return np.append(np.maximum(np.round(ends), steps), horizon)
    ends = np.array([float(f"{each:.2g}") for each in ends])
    apart = np.abs(ends[:, None] - whole).min(1, initial=1).argsort(kind="stable")[len(whole) :]
    return np.sort(np.r_[ends[apart], whole, horizon])


class Times(Family):
    """Proportional hazards, constant within each period. Its output is the log hazard of a whole period.

    Periods close at `ends`, and are shorter at the start. Their terms are waves, so a prior smooths them.
    The life table has a row for all records and, with a group, one for each category and one for none.
    """

    outputs = 1
    MOMENTS = np.array([[1, 0], [-0.5, math.sqrt(0.75)]])  # Of an event and a whole follow-up: a simplex.

    def __init__(self, outcome: Survival, schema: Schema) -> None:
        self.ends, steps = _ends(outcome.horizon), np.arange(1, PERIODS + 1)
        self.widths = np.diff(self.ends, prepend=0)
        waves = np.cos(np.outer(steps - 0.5, steps[:-1]) * math.pi / PERIODS) / steps[:-1]
        self.periods = waves / np.linalg.norm(waves, axis=1).max()
        self.column = list(schema.columns).index(outcome.group) if outcome.group else 0
        self.groups = schema.columns[outcome.group].categories if outcome.group else ()
        shares = [1 - GROUPS_SHARE, *[GROUPS_SHARE] * (len(self.groups) + 1)] if self.groups else [1]
        self.scales = np.sqrt(shares)

    def see(self, white: Terms, logits: Array) -> Seen:
        """A record is followed until its cumulative hazard uses up its room. Its outcome has no say."""
        rates = np.exp(logits.clip(-LARGEST_GAP, LARGEST_RATE)).reshape(-1, PERIODS)
        own, time = (white.own**2).sum(1), (white.periods**2).sum(1).max()
        room = np.maximum(FULL_LENGTH / np.sqrt(own + time)[:, None], 1) - (rates.cumsum(1) - rates)
        followed = (room / rates.clip(LEAST_ROOM)).clip(0, 1)
        total, rates = (followed * rates).sum(1), rates.reshape(-1, 1)
        score = np.maximum(total, 1) ** 2 * own + (1 + total) ** 2 * time
        return Seen(white, rates, rates[:, None], score, (total * (own + time)) ** 2, followed.ravel())

    def see_moments(self, white: Terms) -> Seen:
        own, time = (white.own**2).sum(1), (white.periods**2).sum(1).max()
        rates = np.full((len(own) * PERIODS, 1), 1 / PERIODS)
        return Seen(white, rates, rates[:, None], own + 3 * time, (own + time) ** 2)

    def _lives(self, outcomes: Array) -> tuple[Array, Array]:
        """For each record and period, whether it had its event there, and its exposure.

        An event at a whole time came at some point of the last unit before it, so it is put in the middle.
        """
        times, ends = np.nan_to_num(outcomes[:, :1].astype(float)), self.ends.astype(np.float32).astype(float)
        events = (outcomes[:, 1:] == 1) & (ends.searchsorted(times) == np.arange(PERIODS))
        widths, times = np.diff(ends, prepend=0), times.clip(0, ends[-1])
        spent = (times - ends + widths).clip(0, widths)
        return events * 1.0, (spent - events * (times % 1 == 0) * spent.clip(max=1) / 2) / widths

    def residuals(self, outcomes: Array, fitted: Array | None) -> Array:
        events, exposure = (each.reshape(-1, 1) for each in self._lives(outcomes))
        residuals: Array = (
            np.c_[events, exposure / PERIODS] @ self.MOMENTS if fitted is None else events - exposure * fitted
        )
        return residuals

    def exposure(self, outcomes: Array) -> Array:
        return self._lives(outcomes)[1].ravel()

    def table(self, values: Array, outcomes: Array) -> Array:
        """Each period's events, and then those censored at the start and at each end, times `scales`.

        One who is censored within a period is divided between its two ends, which keeps the time at risk.
        """
        events, exposure = self._lives(outcomes)
        left = -np.diff(exposure, prepend=1, append=0) * (1 - events.sum(1, keepdims=True))
        groups = values[:, self.column, None] == np.arange(len(self.groups))
        rows = np.c_[np.ones(len(values)), groups, ~groups.any(1)][:, : len(self.scales)]
        table: Array = (rows * self.scales).T @ np.c_[events, left]
        return table


class Numbers(Family):
    """Its outputs are a number's position between its bounds, and the log of that position's deviation.

    A probe has, in place of the deviation, the cut of a residual. The residuals' squares measure the former.
    """

    outputs = 2

    def __init__(self, outcome: Number) -> None:
        self.grid = Grid(outcome.measure)
        self._low, self._high = self.grid.scaled(np.array([outcome.min, outcome.max]))
        self.range = float(self._high - self._low)

    def position(self, numbers: Array) -> Array:
        """From 0 to 1, on the outcome's scale."""
        positions: Array = self.grid.scaled(numbers.astype(float).clip(*self.grid.column.bounds)) - self._low
        return (positions / self.range).clip(0, 1)

    def number(self, positions: Array) -> Array:
        """Undoes `position`."""
        numbers: Array = self._low + positions.clip(0, 1) * self.range
        return (np.exp(numbers) if self.grid.column.scale else numbers).clip(*self.grid.column.bounds)

    def see(self, white: Terms, logits: Array) -> Seen:
        seen, cuts = self.see_moments(white), np.exp(logits[:, 1].clip(math.log(LEAST_CUT), 0))
        return seen._replace(
            fitted=np.c_[logits[:, 0].clip(-1, 2), cuts], score=seen.score * (1 + SQUARES**2)
        )

    def residuals(self, outcomes: Array, fitted: Array | None) -> Array:
        positions = np.nan_to_num(self.position(outcomes[:, 0]))
        if fitted is None:
            return np.column_stack([1 - positions, positions])
        cut = ((positions - fitted[:, 0]) / fitted[:, 1]).clip(-1, 1)
        return np.column_stack([cut, SQUARES * cut**2])

    def table(self, values: Array, outcomes: Array) -> Array:
        """The outcome's histogram."""
        return self.grid.histogram(outcomes[:, 0])


def family_of(study: Study, labels: int = 0) -> Classes | Times | Numbers:
    """A class has its first `labels`, or all."""
    if isinstance(outcome := study.data.outcome, Survival):
        return Times(outcome, study.data)
    return Numbers(outcome) if outcome else Classes(labels or len(study.labels))
