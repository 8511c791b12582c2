"""What the estimator for tables starts from: each label's noisy moments, and its own constants."""

from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array


@dataclass(frozen=True)
class Tuning:
    """Chosen on the stroke, sepsis, census and diabetes tables."""

    # Each column by itself.
    usually_missing: float = 0.03
    prior_weight: float = 2.0  # Of the divergence from the prior, beside half the squared errors over noise.

    # Covariances between columns.
    correlations: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3, 0.6)  # The scales of a mixture of normal priors,
    pseudo_counts: tuple[float, ...] = (8, 6, 4, 1.5, 0.5)  # and the Dirichlet prior of its weights.
    least_eigenvalue: float = 0.03  # Of the correlation matrix.
    severity: float = 0.8  # The prior mean and deviation of a score's added variance, as risks go together.

    # How labels' covariances differ. The first three are prior deviations.
    label_deviation: float = 0.05  # Of an entry, as a share of a term's variance.
    score_deviation: float = 0.4  # Of a label's variance of its score, as a share of it.
    pair_deviation: float = 0.3  # Of the change that an interaction makes in a label's correlation.
    most_pairs: int = 16
    false_pairs: float = 0.02  # The chance that noise alone gives a pair.
    misfit: float = 0.02  # A difference in correlation that is put down to the model of the columns.

    # Undoing the clipping.
    most_unclippings: int = 20
    settled: float = 0.1  # It stops when its squared step is this share of the noise.

    # The linear discriminant.
    separation: float = 0.5  # The squared Mahalanobis distance between two labels that the prior expects.
    bend_variance: float = 0.7  # That of a curve's later terms, over that of the others.
    # In well-measured weights, the trust in `separation`, in all terms for a kind, and in a kind for a term.
    strengths: tuple[float, float, float] = (1.0, 4.0, 3.0)
    noise_inflation: float = 1.2  # The prior is fitted to the same noisy means.
    fitted_share: float = 0.75  # By the observed means alone, any difference would pass for a count's error.
    revisions: int = 7

    # The regression.
    regression_rows: int = 2048
    noise_penalty: float = 200.0  # How far noise in the means holds it to a multiple of the discriminant.


TUNING = Tuning()


def power(matrix: Array, exponent: float, floor: float = 1e-9) -> Array:
    """Of a symmetric matrix, with its eigenvalues raised to `floor`."""
    values, axes = np.linalg.eigh(matrix)
    result: Array = (axes * np.maximum(values, floor) ** exponent) @ axes.T
    return result


@dataclass(frozen=True)
class Clipping:
    """This `share` of a label's records was pulled to within `radius` of `centre` before it was summed."""

    share: float
    centre: Array
    radius: float


@dataclass(frozen=True)
class Moments:
    """The first axis of each array runs over labels. Each `noise` is the variance of the error in an entry.

    `count_noise` is relative to the count. `mean` and `covariance` are of vectors after `clippings`.
    """

    count: Array
    count_noise: Array
    mean: Array
    mean_noise: Array
    covariance: Array
    covariance_noise: Array
    clippings: tuple[tuple[Clipping, ...], ...]

    @property
    def prevalence(self) -> Array:
        shares: Array = self.count / self.count.sum()
        return shares

    @property
    def offset(self) -> Array:
        """An error in a count moves that label's mean along this: its offset from where it was summed."""
        centres = [sum(each.share * each.centre for each in own) for own in self.clippings]
        offsets: Array = self.mean - np.array(centres)
        return offsets
