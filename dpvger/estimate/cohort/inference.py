"""From pooled noisy moments to the cohort that they most likely came from.

Its effects are a linear discriminant's weights. Label k's observed mean is `base + covariance @ weights[k]`
plus Gaussian noise. The base has a flat prior, and each weight a centred normal one, whose variance is
estimated with those of its kind of term.
"""

from dataclasses import dataclass, replace

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.columns import Term
from dpvger.estimate.cohort.covariance import (
    Pair,
    between_columns,
    denoised_covariance,
    rescaled,
    with_interactions,
    with_score_variances,
)
from dpvger.estimate.cohort.marginals import (
    Population,
    Support,
    after_clipping,
    independent_moments,
    likeliest_shares,
)
from dpvger.estimate.cohort.moments import TUNING, Moments, power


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
    eye, precisions, rest = np.eye(len(prior)), 1 / moments.mean_noise, moments.mean - weights @ covariance
    offset = moments.offset - TUNING.fitted_share * (rest - precisions @ rest / precisions.sum())
    variance = (
        TUNING.noise_inflation * moments.mean_noise[:, None]
        + (weights - moments.prevalence @ weights) ** 2 @ errors
    )
    noise = variance[:, None] * eye + covariance / moments.count[:, None, None]
    noise += moments.count_noise[:, None, None] * offset[:, None] * offset[..., None]
    precision = np.linalg.inv((covariance * prior) @ covariance + noise)
    base, residuals = _residuals(moments.mean, precision)
    return Effects(covariance, prior, noise, precision, base, residuals @ covariance * prior)


def _residuals(means: Array, precision: Array) -> tuple[Array, Array]:
    """The base, and each label's distance from it times its precision."""
    base = (precision @ means[..., None]).sum(-3)[..., 0] @ np.linalg.inv(precision.sum(0))
    return base, (precision @ (means - base[..., None, :])[..., None])[..., 0]


def first_prior(terms: Array, covariance: Array) -> Array:
    prior: Array = (
        np.where(terms == Term.BEND, TUNING.bend_variance, 1) * TUNING.separation / (2 * np.trace(covariance))
    )
    return prior


def revised_prior(effects: Effects, terms: Array, first: Array) -> Array:
    """One of MacKay's updates of the evidence, for all terms, for each kind and for each term."""
    precision, covariance = effects.precision, effects.covariance
    contrast = (precision - precision @ np.linalg.inv(precision.sum(0)) @ precision).sum(0)
    measured = effects.prior * (covariance @ contrast * covariance).sum(1)
    squares = (effects.weights**2).sum(0) / first
    overall = (squares.sum() + TUNING.strengths[0]) / (measured.sum() + TUNING.strengths[0])
    kinds = (np.bincount(terms, squares) + TUNING.strengths[1] * overall) / (
        np.bincount(terms, measured) + TUNING.strengths[1]
    )
    prior: Array = first * (squares + TUNING.strengths[2] * kinds[terms]) / (measured + TUNING.strengths[2])
    return prior


@dataclass(frozen=True)
class Cohort:
    """`moments` are corrected for clipping. `pairs` has the chi-squared of each interaction of two terms."""

    moments: Moments
    populations: list[Population]
    effects: Effects
    pairs: dict[Pair, float]


def participants_of(supports: list[Support], observed: Moments) -> Cohort:
    """A plain function of its arguments, whose time does not depend on the number of records or releases."""
    moments = observed
    for turn in range(1, TUNING.most_unclippings + 1):
        before, moments = moments, _unclipped(supports, observed, moments)
        step = ((moments.mean - before.mean) ** 2).mean(1)
        if turn > 1 and (step < TUNING.settled * moments.mean_noise).all():
            break
    else:  # What has not settled counts as noise.
        change = ((moments.covariance - before.covariance) ** 2).mean((1, 2))
        moments = replace(
            moments, mean_noise=moments.mean_noise + step, covariance_noise=moments.covariance_noise + change
        )
    terms = np.concatenate([each.block.terms for each in supports])
    effects, errors = _effects(_Shared(supports, moments), terms)
    # The posterior has tied each label's mean to that of the label that is measured best.
    tied = replace(
        moments, mean=effects.means, mean_noise=np.full_like(moments.count, moments.mean_noise.min())
    )
    shares = _shares(supports, tied)
    covariances = rescaled(supports, effects.covariance, independent_moments(supports, shares)[1])
    covariances, pairs = with_interactions(covariances, moments, between_columns(supports))
    scores = effects.weights - moments.prevalence @ effects.weights
    optimism = _optimism(effects, errors, moments, scores)
    covariances = with_score_variances(covariances, moments, scores, optimism)
    return Cohort(moments, _populations(supports, shares, effects.means, covariances), effects, pairs)


def _shares(supports: list[Support], moments: Moments) -> list[Array]:
    variances, noise = np.einsum("kii->ki", moments.covariance), 2 * moments.covariance_noise
    return [likeliest_shares(each, moments.mean, moments.mean_noise, variances, noise) for each in supports]


def _populations(
    supports: list[Support], shares: list[Array], means: Array, covariances: Array
) -> list[Population]:
    return [
        Population(supports, [each[label] for each in shares], mean, power(covariance, 1, 1e-7))
        for label, (mean, covariance) in enumerate(zip(means, covariances, strict=True))
    ]


def _label_weights(moments: Moments, variance: float) -> Array:
    """Each label's weight in the shared covariance: its prevalence, unless noise makes it count for less."""
    weights: Array = 1 / (
        moments.covariance_noise + (TUNING.label_deviation * variance) ** 2 / moments.prevalence
    )
    return weights / float(weights.sum())


class _Shared:
    """Each label's columns one by one, and the covariance within labels."""

    def __init__(self, supports: list[Support], moments: Moments) -> None:
        self.supports, self.moments, self.shares = supports, moments, _shares(supports, moments)
        self.means, self.blocks = independent_moments(supports, self.shares)
        self._pooled = np.tensordot(moments.prevalence, self.blocks, 1)
        weights = _label_weights(moments, self._pooled.diagonal().mean())
        self._observed = np.tensordot(weights, moments.covariance, 1)
        self._noise = float(weights**2 @ moments.covariance_noise)

    def covariance(self, effects: Effects | None = None) -> tuple[Array, Array]:
        """With `effects`, columns are expected to go together as the labels' means do."""
        expected = np.zeros_like(self._observed)
        if effects:
            prevalence = self.moments.prevalence
            scores = effects.weights - prevalence @ effects.weights
            gaps = scores @ effects.covariance
            pattern = (gaps.T * prevalence) @ gaps * between_columns(self.supports)
            pattern /= prevalence @ (gaps * scores).sum(1) + 1e-9
            strength = 2 * self._noise / TUNING.severity**2
            expected = pattern * (strength * TUNING.severity + (pattern * self._observed).sum())
            expected /= strength + (pattern**2).sum()
        return denoised_covariance(self.supports, self._pooled, self._observed, self._noise, expected)


def _unclipped(supports: list[Support], observed: Moments, guess: Moments) -> Moments:
    """Clips rows drawn from a guess as the sites did, and moves the guess by what the result misses."""
    shared = _Shared(supports, guess)
    covariances = rescaled(supports, shared.covariance()[0], shared.blocks)
    populations = _populations(supports, shared.shares, shared.means, covariances)
    rows = [each.vectors(0, np.random.default_rng(0)) for each in populations]
    found = map(after_clipping, rows, observed.clippings)
    mean, covariance, factor, square = map(np.array, zip(*found, strict=True))
    return replace(
        observed,
        mean=shared.means + (observed.mean - mean) / factor[:, None],
        mean_noise=observed.mean_noise / factor**2,
        covariance=np.array([np.atleast_2d(np.cov(each.T, bias=True)) for each in rows])
        + (observed.covariance - covariance) / square[:, None, None],
        covariance_noise=observed.covariance_noise / square**2,
    )


def _effects(shared: _Shared, terms: Array) -> tuple[Effects, Array]:
    covariance, errors = shared.covariance()
    first = first_prior(terms, covariance)
    effects = effects_of(shared.moments, covariance, errors, first, np.zeros_like(shared.means))
    for revision in range(TUNING.revisions):
        if revision % 3 == 1:
            covariance, errors = shared.covariance(effects)
        prior = revised_prior(effects, terms, first)
        effects = effects_of(shared.moments, covariance, errors, prior, effects.weights)
    return effects, errors


def _optimism(effects: Effects, errors: Array, moments: Moments, scores: Array) -> Array:
    """Stein's estimate of how far scores understate their variance on the moments that they were fit to."""
    covariance, prior = effects.covariance, effects.prior
    response = prior * (covariance * np.linalg.inv(covariance * prior @ covariance + effects.noise.mean(0)))
    weights, noise = _label_weights(moments, covariance.diagonal().mean()), moments.covariance_noise
    optimism: Array = 2 * scores**2 @ errors @ response.sum(0) * weights * noise / (weights**2 @ noise)
    return optimism
