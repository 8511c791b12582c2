"""How columns vary together: the entries of a covariance that lie between columns, freed of noise."""

import math

import numpy as np
from scipy.linalg import block_diag

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.marginals import Support

CORRELATIONS = np.array([0.01, 0.03, 0.1, 0.3, 0.6])  # The scales of a mixture of centred normal priors,
PSEUDO_COUNTS = np.array([8, 6, 4, 1.5, 0.5])  # and the Dirichlet prior of its weights.
LEAST_EIGENVALUE = 0.03  # Of the correlation matrix.


def power(matrix: Array, exponent: float, floor: float = 1e-9) -> Array:
    """Of a symmetric matrix, with its eigenvalues raised to `floor`."""
    values, axes = np.linalg.eigh(matrix)
    result: Array = (axes * np.maximum(values, floor) ** exponent) @ axes.T
    return result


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
    return root @ power(correlations, 1, LEAST_EIGENVALUE) @ root.T, axes**2 @ errors @ (axes**2).T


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
    signal = products[:, None] * CORRELATIONS**2
    logs = -(entries[:, None] ** 2 / (signal + noise) + np.log(signal + noise)) / 2
    likelihood, weights = np.exp(logs - logs.max(1, keepdims=True)), PSEUDO_COUNTS
    for _ in range(15):
        # Every entry is here twice.
        weights = weights * (likelihood.T @ (1 / (likelihood @ weights))) / 2 + PSEUDO_COUNTS
    kept: Array = (likelihood * signal / (signal + noise)) @ weights / (likelihood @ weights)
    return kept


def rescaled(supports: list[Support], shared: Array, blocks: Array) -> Array:
    """For each label, a covariance with that label's `blocks` and the correlations of `shared`."""
    spans = [each.span for each in supports]
    whiten = block_diag(*(power(shared[span, span], -0.5) for span in spans))
    maps = np.array([block_diag(*(power(own[span, span], 0.5) for span in spans)) @ whiten for own in blocks])
    covariances: Array = maps @ shared @ maps.mT
    return covariances
