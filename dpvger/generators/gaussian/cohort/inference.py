"""From pooled noisy moments to the cohort that they most likely came from."""

from dataclasses import dataclass, replace

import numpy as np

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort import departures
from dpvger.generators.gaussian.cohort.dependence import between_columns, denoised_covariance, power, rescaled
from dpvger.generators.gaussian.cohort.effects import Effects, effects_of, first_prior, revised_prior
from dpvger.generators.gaussian.cohort.marginals import Support, independent_moments, likeliest_shares
from dpvger.generators.gaussian.cohort.moments import Moments
from dpvger.generators.gaussian.cohort.rows import Population, after_clipping

MOST_UNCLIPPINGS = 20
SETTLED = 0.1  # Undoing the clipping stops when its squared step is this share of the noise.
REVISIONS = 7
LIKENESS = 0.05  # Labels' covariances are expected to differ by this share of a term's variance.
SEVERITY = 0.8  # The prior mean and deviation of how much more a score varies, as risk factors go together.


@dataclass(frozen=True)
class Cohort:
    """`moments` are corrected for clipping. `pairs` has the chi-squared of each interaction of two terms."""

    moments: Moments
    populations: list[Population]
    effects: Effects
    pairs: dict[departures.Pair, float]


def cohort_of(supports: list[Support], observed: Moments) -> Cohort:
    """A plain function of its arguments, whose time does not depend on the number of records or releases."""
    moments = observed
    for turn in range(1, MOST_UNCLIPPINGS + 1):
        before, moments = moments, _unclipped(supports, observed, moments)
        step = ((moments.mean - before.mean) ** 2).mean(1)
        if turn > 1 and (step < SETTLED * moments.mean_noise).all():
            break
    else:  # What has not settled counts as noise.
        change = ((moments.covariance - before.covariance) ** 2).mean((1, 2))
        moments = replace(
            moments, mean_noise=moments.mean_noise + step, covariance_noise=moments.covariance_noise + change
        )
    terms = np.concatenate([each.kinds for each in supports])
    effects, errors = _effects(_Shared(supports, moments), terms)
    # The posterior has tied each label's mean to that of the label that is measured best.
    tied = replace(
        moments, mean=effects.means, mean_noise=np.full_like(moments.count, moments.mean_noise.min())
    )
    shares = _shares(supports, tied)
    covariances = rescaled(supports, effects.covariance, independent_moments(supports, shares)[1])
    covariances, pairs = departures.with_interactions(covariances, moments, between_columns(supports))
    scores = effects.weights - moments.prevalence @ effects.weights
    optimism = _optimism(effects, errors, moments, scores)
    covariances = departures.with_score_variances(covariances, moments, scores, optimism)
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


def _say(moments: Moments, variance: float) -> Array:
    """Each label's weight in the shared covariance: its prevalence, unless noise makes it count for less."""
    say: Array = 1 / (moments.covariance_noise + (LIKENESS * variance) ** 2 / moments.prevalence)
    return say / float(say.sum())


class _Shared:
    """Each label's columns one by one, and the covariance within labels."""

    def __init__(self, supports: list[Support], moments: Moments) -> None:
        self.supports, self.moments, self.shares = supports, moments, _shares(supports, moments)
        self.means, self.blocks = independent_moments(supports, self.shares)
        self._pooled = np.tensordot(moments.prevalence, self.blocks, 1)
        say = _say(moments, self._pooled.diagonal().mean())
        self._observed = np.tensordot(say, moments.covariance, 1)
        self._noise = float(say**2 @ moments.covariance_noise)

    def covariance(self, effects: Effects | None = None) -> tuple[Array, Array]:
        """With `effects`, columns are expected to go together as the labels' means do."""
        expected = np.zeros_like(self._observed)
        if effects:
            prevalence = self.moments.prevalence
            scores = effects.weights - prevalence @ effects.weights
            gaps = scores @ effects.covariance
            pattern = (gaps.T * prevalence) @ gaps * between_columns(self.supports)
            pattern /= prevalence @ (gaps * scores).sum(1) + 1e-9
            trust = 2 * self._noise / SEVERITY**2
            expected = pattern * (trust * SEVERITY + (pattern * self._observed).sum())
            expected /= trust + (pattern**2).sum()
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
    for revision in range(REVISIONS):
        if revision % 3 == 1:
            covariance, errors = shared.covariance(effects)
        prior = revised_prior(effects, terms, first)
        effects = effects_of(shared.moments, covariance, errors, prior, effects.weights)
    return effects, errors


def _optimism(effects: Effects, errors: Array, moments: Moments, scores: Array) -> Array:
    """Stein's estimate of how far scores understate their variance on the moments that they were fit to."""
    covariance, prior = effects.covariance, effects.prior
    response = prior * (covariance * np.linalg.inv(covariance * prior @ covariance + effects.noise.mean(0)))
    say, noise = _say(moments, covariance.diagonal().mean()), moments.covariance_noise
    optimism: Array = 2 * scores**2 @ errors @ response.sum(0) * say * noise / (say**2 @ noise)
    return optimism
