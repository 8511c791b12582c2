"""Draws one label's vectors: like real rows, with a given mean and covariance."""

from dataclasses import dataclass

import numpy as np
import torch

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.dependence import power
from dpvger.generators.gaussian.cohort.marginals import LEAST_VARIANCE, Support
from dpvger.generators.gaussian.cohort.moments import Clipping

LEAST_ROWS = 1024
CHUNK_ROWS = 16384
NEGLIGIBLE_VARIANCE = 1e-4


@dataclass(frozen=True)
class Population:
    """One label's records. `shares` holds, for each column, the share of each state of its support."""

    supports: list[Support]
    shares: list[Array]
    mean: Array
    covariance: Array

    def states(self, size: int, random: np.random.Generator) -> Array:
        """A row for each record and an index into each block's `cells`.

        Each column's chances are linear in the columns before it (Qaqish, 2003), which gives the right
        second moments except where a chance would be negative.
        """
        lower = np.linalg.cholesky(self.covariance)
        surprises, columns = np.zeros((size, len(lower))), []
        for support, shares in zip(self.supports, self.shares, strict=True):
            span, offsets = support.span, support.states - shares @ support.states
            shifts = surprises[:, : span.start] @ lower[span, : span.start].T
            own = (offsets.T * shares) @ offsets + LEAST_VARIANCE * np.eye(offsets.shape[1])
            totals = np.maximum(shares * (1 + shifts @ np.linalg.solve(own, offsets.T)), 0).cumsum(1)
            strata = (random.permutation(size) + random.random(size)) / size
            columns.append((totals < strata[:, None] * totals[:, -1:]).sum(1))
            surprises[:, span] = (offsets[columns[-1]] - shifts) @ np.linalg.inv(lower[span, span]).T
        return np.stack(columns, 1)

    def values(self, size: int, random: np.random.Generator) -> Array:
        """So many rows of `Records.values`. A number is spread about its cell, unless that is a bound."""
        values = np.empty((size, len(self.supports)), np.float32)
        for start in range(0, size, CHUNK_ROWS):
            rows = values[start : start + CHUNK_ROWS]
            states = self.states(max(len(rows), LEAST_ROWS), random)[: len(rows)]
            for support, own, cells in zip(self.supports, states.T, rows.T, strict=True):
                block, last = support.block, len(support.states) - 2
                spread = (own + random.uniform(-0.5, 0.5, len(own)) * (own % max(last, 1) > 0)) / max(last, 1)
                cells[:] = own if block.column.categories else block.number(torch.from_numpy(spread))
                cells[own > last] = np.nan
        return values

    def vectors(self, size: int, random: np.random.Generator) -> Array:
        """At least so many encoded rows, moved as little as will give them just the mean and covariance."""
        states = self.states(max(size, LEAST_ROWS, 4 * len(self.mean)), random)
        rows = np.hstack([each.states[own] for each, own in zip(self.supports, states.T, strict=True)])
        rows -= rows.mean(0)
        ridge = NEGLIGIBLE_VARIANCE * np.eye(len(self.mean))
        root = power(rows.T @ rows / len(rows) + ridge, 0.5)
        inverse = np.linalg.inv(root)
        transport = inverse @ power(root @ (self.covariance + ridge) @ root, 0.5, 0) @ inverse
        vectors: Array = self.mean + rows @ transport
        return vectors


def after_clipping(vectors: Array, clippings: tuple[Clipping, ...]) -> tuple[Array, Array, float, float]:
    """The mean and covariance that sites would find, and the mean and mean square of the rows' factors."""
    mean, moment, factor, square = np.zeros(vectors.shape[1]), np.zeros((vectors.shape[1],) * 2), 0.0, 0.0
    for each in clippings:
        offsets = vectors - each.centre
        factors = each.radius / np.maximum(np.linalg.norm(offsets, axis=1), each.radius)
        clipped = each.centre + offsets * factors[:, None]
        mean += each.share * clipped.mean(0)
        moment += each.share * clipped.T @ clipped / len(clipped)
        factor += each.share * factors.mean()
        square += each.share * (factors**2).mean()
    return mean, moment - np.outer(mean, mean), factor, square
