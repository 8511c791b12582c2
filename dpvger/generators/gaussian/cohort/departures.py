"""Where a label's covariance is seen to differ from the shared one: along its score, and in a few pairs."""

import numpy as np
from scipy.special import chdtri

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.moments import Moments

SCORE_DOUBT = 0.4  # How far a label's variance of its score may be expected to stray, as a share of it.
PAIR_DOUBT = 0.3  # How far an interaction may be expected to move a label's correlation.
MOST_PAIRS = 16
FALSE_PAIRS = 0.02  # The chance that noise alone gives a pair.
MISFIT = 0.02  # A difference in correlation that is put down to the model of the columns.

Pair = tuple[int, int]


def with_interactions(
    covariances: Array, moments: Moments, between: Array
) -> tuple[Array, dict[Pair, float]]:
    """Finds, greedily, pairs of terms whose covariance differs between labels by more than noise explains.

    Returns the covariances with those differences, and each pair's chi-squared statistic.
    """
    pairs: dict[Pair, float] = {}
    if len(covariances) < 2 or not between.any():
        return covariances, pairs
    covariances, blocks = covariances.copy(), covariances * ~between
    variances = np.einsum("kii->ki", blocks)
    products = variances[:, None] * variances[..., None]
    noise = (
        moments.covariance_noise[:, None, None] + products * (2 / moments.count + MISFIT**2)[:, None, None]
    )
    precision, signal = between / noise, products * PAIR_DOUBT**2
    believed = signal / (signal + noise)
    threshold = chdtri(len(covariances) - 1, 2 * FALSE_PAIRS / between.sum())
    for _ in range(MOST_PAIRS):
        gaps = moments.covariance - covariances
        common = (gaps * precision).sum(0) / (precision.sum(0) + ~between)
        evidence = ((gaps - common) ** 2 * precision * believed).sum(0)
        first, second = sorted(map(int, np.unravel_index(evidence.argmax(), evidence.shape)))
        if (found := float(evidence[first, second])) < threshold:
            break
        pairs.setdefault((first, second), found)
        # The other terms of the two columns follow, by their regressions on these two.
        left, right = (blocks[:, each] / variances[:, each, None] for each in (first, second))
        change = left[..., None] * right[:, None] * (gaps * believed)[:, first, second, None, None]
        covariances += change + change.mT
    return covariances, pairs


def with_score_variances(covariances: Array, moments: Moments, scores: Array, optimism: Array) -> Array:
    """Moves each label's variance along its row of `scores` towards the observed one, plus `optimism`.

    The sick vary more than the well, and risk factors go together. Both set the scale of probabilities.
    """
    pulls = (covariances @ scores[..., None])[..., 0]
    assumed = (pulls * scores).sum(1) + 1e-12
    observed = np.einsum("ki,kij,kj->k", scores, moments.covariance, scores) + optimism
    doubt, noise = (SCORE_DOUBT * assumed) ** 2, 2 * moments.covariance_noise * (scores**2).sum(1) ** 2
    change = ((observed / assumed - 1) * doubt / (doubt + noise)).clip(-0.5, 4) / assumed
    widened: Array = covariances + change[:, None, None] * pulls[:, None] * pulls[..., None]
    return widened
