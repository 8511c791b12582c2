"""From two noisy histograms of scores, of negatives and of positives, to two smooth distributions.

Each cell keeps its noisy count, below zero too, so that the noise cancels. A binormal curve, fitted to all
cells, only says how a count is spread within its cell. Without it, few bins would make the AUC too low.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit, ndtri, softmax

from dpvger.base.files import Array
from dpvger.studies.evaluation import Binning

POINTS = 10  # To a cell.
REACH = 3.0  # In spreads from the centre. A cell beyond it is expected to hold only noise.
TAIL = 4.0  # How far the points of a cell with no end go.
STEPS = 8


class Smoother:
    """`chances` holds the probability at each point, by model, cell and point.

    `bin_of` says, by model and cell, which of the `bins` of about equal use a cell is a part of.
    """

    def __init__(self, binnings: Sequence[Binning], bins: int) -> None:
        centre, spread = (
            np.array([[getattr(each, key)] for each in binnings]) for key in ("centre", "spread")
        )
        edges = (logit([each.edges(bins).clip(1e-15, 1 - 1e-15) for each in binnings]) - centre) / spread
        low, high = (
            np.pad(edges, ((0, 0), ends), constant_values=(-np.inf, np.inf)) for ends in ((1, 0), (0, 1))
        )
        self.within_reach = (low < REACH) & (high > -REACH)
        low, high = np.maximum(low, high.clip(max=0) - TAIL), np.minimum(high, low.clip(min=0) + TAIL)
        self._points = low[..., None] + (high - low)[..., None] * (np.arange(POINTS) + 0.5) / POINTS
        self.chances = expit(centre[..., None] + spread[..., None] * self._points)
        self.bin_of = np.searchsorted(ndtri(np.arange(1, bins) / bins), (low + high) / 2)

    def masses(self, counts: Array, steepness: Array) -> Array:
        """`counts` runs over draws, negatives and positives, models and cells; the result over points too.

        The curve is fitted by expectation and maximisation. Each draw's `steepness` then scales the distance
        between its two means.
        """
        weights = counts * self.within_reach
        sizes = weights.sum((2, 3)).clip(min=1)
        means, variance = np.zeros(sizes.shape), np.ones(len(sizes))
        for _ in range(STEPS):
            spread = weights[..., None] * self._within(means, variance)
            first, second = (np.tensordot(spread, self._points**power, 3) for power in (1, 2))
            means = (first / sizes).clip(-REACH, REACH)
            variance = ((second - sizes * means**2).sum(1) / sizes.sum(1)).clip(0.1, 4)
        middle = means.mean(1, keepdims=True)
        return counts[..., None] * self._within(middle + steepness[:, None] * (means - middle), variance)

    def _within(self, means: Array, variance: Array) -> Array:
        offsets = self._points - means[..., None, None, None]
        shares: Array = softmax(offsets**2 / (-2 * variance[:, None, None, None, None]), -1)
        return shares
