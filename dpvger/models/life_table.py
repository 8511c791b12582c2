"""A time to an event at the server: from a noisy life table to a survival curve, and to who was at risk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.models.families import LARGEST_GAP, LARGEST_RATE, PERIODS, Terms, Times
from dpvger.models.marginals import Tally
from dpvger.models.replayed import MISFIT, Part, Replayed, Response
from dpvger.models.steps import Step

DRAWS, STEPS = 4000, 60
ROUGHNESS, ROUGH_COUNT = 0.1, 3.0  # The usual variance of a step in the log hazard, and its weight.
TILT = 0.5  # The deviation, before any evidence, of how censoring follows the log hazard.
UNEVEN = 0.4  # The deviation of a period's log hazard, per share of its records that leave at its start.
LEAST_SAMPLING = 0.5  # The variance of an empty cell.
# Of the cells: those at risk in each period. One who has an event there counts in full.
AT_RISK = np.hstack([np.tri(PERIODS).T, np.tri(PERIODS + 1, PERIODS, -1).T])


@dataclass(frozen=True)
class LifeTable:
    """Unbiased `cells`, as a row of `Times.table` has them, and the covariance of their `noise`."""

    cells: Array
    noise: Array
    widths: Array

    @classmethod
    def all_of(cls, family: Times, tally: Tally) -> list[Self]:
        """That of all records, and each group's. Least squares makes them agree, and with the count."""
        [(count, count_noise, *_)], size = tally.labels.values(), 2 * PERIODS + 1
        rows, scales = np.reshape(tally.outcomes, (-1, size)), family.scales
        cells = (rows / scales[:, None]).ravel()
        noise = np.diag(tally.outcome_noise / scales.repeat(size) ** 2)
        sums = np.kron(np.r_[1, -np.ones(len(rows) - 1)], np.eye(size))[: size * (len(rows) > 1)]
        known = np.vstack([np.arange(len(cells)) < size, sums])
        first = np.arange(len(known)) == 0
        gain = np.linalg.solve(known @ noise @ known.T + np.diag(first * count_noise), known @ noise).T
        cells, noise = cells + gain @ (first * count - known @ cells), noise - gain @ known @ noise
        spans = (slice(at * size, (at + 1) * size) for at in range(1 + len(family.groups)))
        return [cls(cells[it], noise[it, it], family.widths) for it in spans]

    @cached_property
    def at_risk(self) -> Array:
        """Within its noise of 0, a period is given a few."""
        found: Array = np.maximum(AT_RISK @ self.cells, np.sqrt((AT_RISK @ self.noise * AT_RISK).sum(1)) / 2)
        return found.clip(1e-3)

    @property
    def followed(self) -> int:
        """How many periods, from the first, have records at risk that stand out from the noise."""
        noise = np.sqrt((AT_RISK @ self.noise * AT_RISK).sum(1) + 1)
        return int(np.cumprod(AT_RISK @ self.cells > 2 * noise).sum())

    def miss(self, chances: Array) -> tuple[Array, Array]:
        """The events beyond those that each period's `chances` give; and the covariance, with sampling."""
        weights = np.eye(*AT_RISK.shape) - chances[:, None] * AT_RISK
        noise = weights @ self.noise @ weights.T + np.diag(self.at_risk * chances * (1 - chances) + 1e-3)
        return self.cells[:PERIODS] - chances * self.at_risk, noise

    @cached_property
    def hazards(self) -> Array:
        """Of each whole period. The log hazard is taken for a random walk with heavy-tailed steps."""
        events = np.maximum(self.cells[:PERIODS].sum(), np.sqrt(self.noise[:PERIODS, :PERIODS].sum()) / 2)
        level = np.log(np.clip(events / (self.at_risk @ self.widths), 1e-9 / self.widths.sum(), None))
        logs, variances = np.full(PERIODS, level), np.ones(PERIODS - 1)
        steps = np.diff(np.eye(PERIODS), axis=0)
        for _ in range(STEPS):
            hazards = np.minimum(np.exp(logs) * self.widths, 5)
            (miss, noise), slope = self.miss(-np.expm1(-hazards)), self.at_risk * hazards * np.exp(-hazards)
            weighted, prior = np.linalg.inv(noise) * slope[:, None], steps.T / variances @ steps
            pull = 0.25 / PERIODS**2  # Towards the level, which keeps the walk in place when noise is all.
            spread = np.linalg.inv(weighted * slope + prior + pull)
            logs += (spread @ (weighted @ miss - prior @ logs - pull * (logs - level).sum()) / 2).clip(-1, 1)
            squares = (steps @ logs) ** 2 + (steps @ spread * steps).sum(1)
            variances = (ROUGH_COUNT * ROUGHNESS + squares) / (ROUGH_COUNT + 1)
        found: Array = np.minimum(np.exp(logs) * self.widths, 5)
        return found

    @cached_property
    def censoring(self) -> Array:
        """The hazard of being censored in each whole period, which gives it its time at risk on average."""
        reached = self.at_risk / np.exp(self.hazards - self.hazards.cumsum()) / max(self.cells.sum(), 1)
        edges = np.r_[1, (reached[:-1] + reached[1:]) / 2, 1.5 * reached[-1] - reached[-2:-1] / 2]
        found: Array = -np.diff(np.log(np.minimum.accumulate(edges).clip(1e-3))).clip(max=-1e-12)
        return found

    def curve(self) -> Array:
        """For each period's end: the share without an event, and the ends of its 95% interval.

        The ends rest on no smoothing. They are quantiles of the actuarial estimate, under draws of the noise
        and of the sampling, for which the draws give Greenwood's variance. Within a period, events may come
        before or after those who are censored, so the draws vary that too.
        """
        covariance = self.noise + np.diag(self.cells.clip(LEAST_SAMPLING))
        random, leaving = np.random.default_rng(0), (self.cells[PERIODS:-1] / self.at_risk).clip(0, 1)
        cells = random.multivariate_normal(self.cells, covariance, DRAWS, "ignore", method="eigh")
        uneven = np.exp(UNEVEN * leaving * random.normal(size=(DRAWS, PERIODS)))
        at_risk = cells @ AT_RISK.T
        left = 1 - (cells[:, :PERIODS] * uneven / at_risk.clip(1e-3)).clip(-1, 1)
        maybe_none = at_risk < np.sqrt((AT_RISK @ covariance * AT_RISK).sum(1))
        hopeful = np.where(maybe_none, 1, left)
        low, high = (
            np.quantile(it.cumprod(1), at, axis=0).clip(0, 1) for it, at in ((left, 0.025), (hopeful, 0.975))
        )
        value = np.exp(-self.hazards.cumsum())
        return np.column_stack(
            [value, np.minimum(low, value), np.maximum(np.minimum.accumulate(high), value)]
        )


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
