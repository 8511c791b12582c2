"""How columns vary together, freed of noise, and where one label's covariance departs from the shared one."""

import math

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtri

from dpvger.base.files import Array
from dpvger.estimate.cohort.marginals import Support
from dpvger.estimate.cohort.moments import TUNING, Moments, power

Pair = tuple[int, int]


def between_columns(supports: list[Support]) -> Array:
    """A mask of a covariance's entries."""
    mask: Array = block_diag(*(np.ones((each.states.shape[1],) * 2) for each in supports)) == 0
    return mask


def denoised_covariance(
    supports: list[Support], blocks: Array, observed: Array, noise: float, expected: Array
) -> tuple[Array, Array]:
    """A covariance with these `blocks` on its diagonal, and the variance of the error in each entry.

    Between columns it is `expected`, plus the patterns in the rest that stand out of the noise's spectrum,
    plus each entry of what is then left, shrunk by empirical Bayes.
    """
    between = between_columns(supports)
    spectra = [np.linalg.eigh(blocks[each.span, each.span]) for each in supports]
    variances = np.concatenate([values for values, _ in spectra])
    axes = block_diag(*(vectors for _, vectors in spectra))
    products = np.outer(variances, variances)
    rest = axes.T @ (observed - expected) @ axes * between
    entries, errors = _patterns(rest, variances, noise) * between, np.zeros_like(rest)
    rest = (rest - entries)[between]
    kept = _kept(rest, products[between], noise)
    entries[between] += kept * rest
    errors[between] = kept * noise
    correlations = (entries + axes.T @ expected @ axes) / np.sqrt(products) + np.eye(len(axes))
    root = axes * np.sqrt(variances)
    return root @ power(correlations, 1, TUNING.least_eigenvalue) @ root.T, axes**2 @ errors @ (axes**2).T


def _patterns(matrix: Array, variances: Array, noise: float) -> Array:
    """Optimal shrinkage of eigenvalues (Donoho and Feldman, 2022), over the axes that vary enough to show."""
    weights = np.sqrt(variances / (variances + 0.3 * math.sqrt(noise * len(variances))))
    edge = 2 * math.sqrt(noise * (weights**4).sum())
    values, axes = np.linalg.eigh(matrix * np.outer(weights, weights))
    clear = values > 1.05 * edge
    patterns: Array = (axes[:, clear] * np.sqrt(values[clear] ** 2 - edge**2)) @ axes[:, clear].T
    return patterns


def _kept(entries: Array, products: Array, noise: float) -> Array:
    """The posterior mean of each entry, over the entry. The prior's weights are fitted by EM."""
    signal, counts = products[:, None] * np.square(TUNING.correlations), np.array(TUNING.pseudo_counts)
    logs = -(entries[:, None] ** 2 / (signal + noise) + np.log(signal + noise)) / 2
    likelihood, weights = np.exp(logs - logs.max(1, keepdims=True)), counts
    for _ in range(15):
        # Every entry is here twice.
        weights = weights * (likelihood.T @ (1 / (likelihood @ weights))) / 2 + counts
    kept: Array = (likelihood * signal / (signal + noise)) @ weights / (likelihood @ weights)
    return kept


def rescaled(supports: list[Support], shared: Array, blocks: Array) -> Array:
    """For each label, a covariance with that label's `blocks` and the correlations of `shared`."""
    spans = [each.span for each in supports]
    whiten = block_diag(*(power(shared[span, span], -0.5) for span in spans))
    maps = np.array([block_diag(*(power(own[span, span], 0.5) for span in spans)) @ whiten for own in blocks])
    covariances: Array = maps @ shared @ maps.mT
    return covariances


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
        moments.covariance_noise[:, None, None]
        + products * (2 / moments.count + TUNING.misfit**2)[:, None, None]
    )
    precision, signal = between / noise, products * TUNING.pair_deviation**2
    shrinkage = signal / (signal + noise)
    threshold = chdtri(len(covariances) - 1, 2 * TUNING.false_pairs / between.sum())
    for _ in range(TUNING.most_pairs):
        gaps = moments.covariance - covariances
        common = (gaps * precision).sum(0) / (precision.sum(0) + ~between)
        evidence = ((gaps - common) ** 2 * precision * shrinkage).sum(0)
        first, second = sorted(map(int, np.unravel_index(evidence.argmax(), evidence.shape)))
        if (found := float(evidence[first, second])) < threshold:
            break
        pairs.setdefault((first, second), found)
        # The other terms of the two columns follow, by their regressions on these two.
        left, right = (blocks[:, each] / variances[:, each, None] for each in (first, second))
        change = left[..., None] * right[:, None] * (gaps * shrinkage)[:, first, second, None, None]
        covariances += change + change.mT
    return covariances, pairs


def with_score_variances(covariances: Array, moments: Moments, scores: Array, optimism: Array) -> Array:
    """Moves each label's variance along its row of `scores` towards the observed one, plus `optimism`.

    The sick vary more than the well, and risk factors go together. Both set the scale of probabilities.
    """
    pulls = (covariances @ scores[..., None])[..., 0]
    assumed = (pulls * scores).sum(1) + 1e-12
    observed = np.einsum("ki,kij,kj->k", scores, moments.covariance, scores) + optimism
    prior, noise = (
        (TUNING.score_deviation * assumed) ** 2,
        2 * moments.covariance_noise * (scores**2).sum(1) ** 2,
    )
    change = ((observed / assumed - 1) * prior / (prior + noise)).clip(-0.5, 4) / assumed
    widened: Array = covariances + change[:, None, None] * pulls[:, None] * pulls[..., None]
    return widened
