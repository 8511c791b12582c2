"""One label's population: each column's distribution, and rows with a given mean and covariance."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.columns import Block
from dpvger.estimate.cohort.moments import TUNING, Clipping, power
from dpvger.studies.study import Study

LEAST_VARIANCE = 1e-6
NEGLIGIBLE_VARIANCE = 1e-4
NEWTON_STEPS = 30
LEAST_ROWS, CHUNK_ROWS = 1024, 16384


@dataclass(frozen=True)
class Support:
    """`states` has a column's terms for each of its block's `cells`, and `prior` a share for each."""

    block: Block
    states: Array
    prior: Array

    @property
    def span(self) -> slice:
        return self.block.span


def supports_of(study: Study) -> list[Support]:
    """Under `table` a missing number looks like a typical one, so none is taken to be missing."""
    supports = []
    for block in blocks_of(study).values():
        cells, categories = block.cells(), block.column.categories
        present = np.full(len(cells) - 1, 1 / (len(cells) - 1))
        if not categories:
            present = 0.9 * block.usual(0.2).numpy() + 0.1 * present
        missing = TUNING.usually_missing if block.flagged or categories else 1e-12
        prior = np.append(present * (1 - missing), missing)
        supports.append(Support(block, block.encode(cells.float()).double().numpy(), prior))
    return supports


def likeliest_shares(
    support: Support, means: Array, mean_noise: Array, variances: Array, variance_noise: Array
) -> Array:
    """For each label, the shares nearest the prior that fit the terms' means and variances to their noise.

    This is maximum entropy with soft constraints, solved by Newton's method on its dual.
    """
    offsets = support.states - means[:, None, support.span]
    misfits = np.concatenate([offsets, offsets**2 - variances[:, None, support.span]], 2)
    slack = TUNING.prior_weight * np.repeat(np.c_[mean_noise, variance_noise], offsets.shape[2], 1) + 1e-7
    tilt, ridge = np.zeros(slack.shape), slack[:, :, None] * np.eye(slack.shape[1])
    for _ in range(NEWTON_STEPS):
        shares: Array = softmax(np.log(support.prior) + (misfits @ tilt[..., None])[..., 0], 1)
        expected = shares[:, None] @ misfits
        centred, gradient = misfits - expected, expected[:, 0] + slack * tilt
        step = np.linalg.solve((centred * shares[..., None]).mT @ centred + ridge, gradient[..., None])
        if (step[..., 0] * gradient).sum() < 1e-5:
            break
        # A step is cut short where it would make a rare state the common one at a stroke.
        rise = (np.log(shares + 1e-300) / 2 - (centred @ step)[..., 0]).max(1)
        tilt -= step[..., 0] / np.maximum(rise, 1)[:, None]
    return shares


def independent_moments(supports: list[Support], shares: list[Array]) -> tuple[Array, Array]:
    """Each label's mean, and the covariance that it would have if its columns were independent."""
    labels, size = len(shares[0]), supports[-1].span.stop
    means, covariances = np.zeros((labels, size)), np.zeros((labels, size, size))
    for support, own in zip(supports, shares, strict=True):
        span = support.span
        means[:, span] = own @ support.states
        offsets = support.states - means[:, None, span]
        covariances[:, span, span] = (offsets * own[..., None]).mT @ offsets
    return means, covariances + LEAST_VARIANCE * np.eye(size)


@dataclass(frozen=True)
class Population:
    """One label's records. `shares` holds, for each column, the share of each state of its support."""

    supports: list[Support]
    shares: list[Array]
    mean: Array
    covariance: Array

    def states(self, size: int, random: np.random.Generator) -> Array:
        """A row for each record and an index into each block's `cells`.

        Each column's probabilities are linear in the columns before it (Qaqish, 2003), which gives the right
        second moments except where a probability would be negative.
        """
        lower = np.linalg.cholesky(self.covariance)
        innovations, columns = np.zeros((size, len(lower))), []
        for support, shares in zip(self.supports, self.shares, strict=True):
            span, offsets = support.span, support.states - shares @ support.states
            shifts = innovations[:, : span.start] @ lower[span, : span.start].T
            own = (offsets.T * shares) @ offsets + LEAST_VARIANCE * np.eye(offsets.shape[1])
            totals = np.maximum(shares * (1 + shifts @ np.linalg.solve(own, offsets.T)), 0).cumsum(1)
            strata = (random.permutation(size) + random.random(size)) / size
            columns.append((totals < strata[:, None] * totals[:, -1:]).sum(1))
            innovations[:, span] = (offsets[columns[-1]] - shifts) @ np.linalg.inv(lower[span, span]).T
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
