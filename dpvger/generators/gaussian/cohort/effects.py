"""The posterior of a linear discriminant's weights, given noisy means.

Label k's observed mean is `base + covariance @ weights[k]` plus Gaussian noise. The base has a flat prior,
and each weight a centred normal one, whose variance is estimated with those of its kind of term.
"""

from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.marginals import BEND
from dpvger.generators.gaussian.cohort.moments import Moments

SEPARATION = 0.5  # The squared Mahalanobis distance between two labels that the prior expects.
BEND_VARIANCE = 0.7  # That of a curve's later terms, over that of the others.
# So many well-measured weights' worth of trust: in SEPARATION, in all terms for a kind, in a kind for a term.
TRUST = (1.0, 4.0, 3.0)
WARINESS = 1.2  # Noise counts for this much more, since the prior is fitted to the same noisy means.


@dataclass(frozen=True)
class Effects:
    """`prior` has a variance for each term; `noise` and `precision` have a matrix for each label."""

    covariance: Array
    prior: Array
    noise: Array
    precision: Array
    base: Array
    weights: Array

    @property
    def means(self) -> Array:
        means: Array = self.base + self.weights @ self.covariance
        return means

    def errors(self, size: int, random: np.random.Generator) -> Array:
        """Draws from the posterior less its mean: what estimation would miss in a world from the prior."""
        shape = (size, *self.weights.shape)
        weights = random.normal(size=shape) * np.sqrt(self.prior)
        noise = (np.linalg.cholesky(self.noise) @ random.normal(size=(*shape, 1)))[..., 0]
        residuals = _residuals(weights @ self.covariance + noise, self.precision)[1]
        errors: Array = weights - residuals @ self.covariance * self.prior
        return errors


def effects_of(moments: Moments, covariance: Array, errors: Array, prior: Array, weights: Array) -> Effects:
    """`errors` has the variance of each entry of `covariance`; `weights` is an earlier estimate."""
    eye, trust, rest = np.eye(len(prior)), 1 / moments.mean_noise, moments.mean - weights @ covariance
    # Mostly from the fitted means: by the observed ones, any difference would pass for a count's error.
    lever = moments.lever - 0.75 * (rest - trust @ rest / trust.sum())
    doubt = WARINESS * moments.mean_noise[:, None] + (weights - moments.prevalence @ weights) ** 2 @ errors
    noise = doubt[:, None] * eye + covariance / moments.count[:, None, None]
    noise += moments.count_noise[:, None, None] * lever[:, None] * lever[..., None]
    precision = np.linalg.inv((covariance * prior) @ covariance + noise)
    base, residuals = _residuals(moments.mean, precision)
    return Effects(covariance, prior, noise, precision, base, residuals @ covariance * prior)


def _residuals(means: Array, precision: Array) -> tuple[Array, Array]:
    """The base, and each label's distance from it times its precision."""
    base = (precision @ means[..., None]).sum(-3)[..., 0] @ np.linalg.inv(precision.sum(0))
    return base, (precision @ (means - base[..., None, :])[..., None])[..., 0]


def first_prior(terms: Array, covariance: Array) -> Array:
    prior: Array = np.where(terms == BEND, BEND_VARIANCE, 1) * SEPARATION / (2 * np.trace(covariance))
    return prior


def revised_prior(effects: Effects, terms: Array, first: Array) -> Array:
    """One of MacKay's updates of the evidence, for all terms, for each kind and for each term."""
    precision, covariance = effects.precision, effects.covariance
    contrast = (precision - precision @ np.linalg.inv(precision.sum(0)) @ precision).sum(0)
    measured = effects.prior * (covariance @ contrast * covariance).sum(1)
    squares = (effects.weights**2).sum(0) / first
    overall = (squares.sum() + TRUST[0]) / (measured.sum() + TRUST[0])
    kinds = (np.bincount(terms, squares) + TRUST[1] * overall) / (np.bincount(terms, measured) + TRUST[1])
    prior: Array = first * (squares + TRUST[2] * kinds[terms]) / (measured + TRUST[2])
    return prior
