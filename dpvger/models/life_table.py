"""From a noisy life table to who was at risk, and to a survival curve with its band."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.models.families import PERIODS, Times
from dpvger.models.marginals import Tally

DRAWS, STEPS = 4000, 60
ROUGHNESS, ROUGH_COUNT = (
    0.1,
    3.0,
)  # The usual variance of a step in the log hazard, and how many it counts for.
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
        cells, noise = (
            (rows / scales[:, None]).ravel(),
            np.diag(tally.outcome_noise / scales.repeat(size) ** 2),
        )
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
        logs, steps, variances = (
            np.full(PERIODS, level),
            np.diff(np.eye(PERIODS), axis=0),
            np.ones(PERIODS - 1),
        )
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
        hopeful = np.where(
            at_risk < np.sqrt((AT_RISK @ covariance * AT_RISK).sum(1)), 1, left
        )  # Maybe no one.
        low, high = (
            np.quantile(it.cumprod(1), at, axis=0).clip(0, 1) for it, at in ((left, 0.025), (hopeful, 0.975))
        )
        value = np.exp(-self.hazards.cumsum())
        return np.column_stack(
            [value, np.minimum(low, value), np.maximum(np.minimum.accumulate(high), value)]
        )
