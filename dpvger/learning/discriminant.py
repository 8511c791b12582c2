"""A Bayesian linear discriminant, which falls back to the prevalence as noise hides how labels differ.

docs/explanation/classifier.md derives it, and says when subspaces take its place.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpvger.encoders.reference import Reference
from dpvger.estimate.gaussian import Estimate
from dpvger.estimate.moments import Noisy, average, by_precision, cleaned_spectrum
from dpvger.learning.subspaces import TUNING, components_of, subspaces_of
from dpvger.models.classifiers import Subspaces

SEPARATIONS = (1e-3, 10.0, 41)  # The log-uniform prior of the variance between labels, over that of records.
NO_SIGNAL = 3  # The prior odds that it is 0.
RELIABLE = 0.75  # Subspaces take their means for true, so they need this share of their differences known.
DIRECTIONS = 18  # Real images vary about as if in so many directions, which are those where labels differ.
WHITENING = 0.175  # Of the differences between labels. Full whitening would be 0.5.
FLAT = 4  # Noise of over 1 / FLAT of the total variance in its spectrum hides a covariance's every axis.
SHARP, SHARPER = 20, 0.6  # At 1 / SHARP, a covariance gains half of up to SHARPER times more DIRECTIONS.
PUBLIC_DIRECTIONS = 50  # As DIRECTIONS, where public images tell how records vary.
EM_STEPS, EVENED = 3, 0.2  # The latter is how far their covariance moves towards a sphere.
SLACK = 1.15  # Public labels may lie so much further apart than released ones, by the chance of a sample.
NO_VARIANCE = -40.0  # As a logarithm.


@dataclass(frozen=True)
class Spread:
    """A label's records have `variances` along the columns of `axes`. Labels differ as `between` does.

    What these miss of real records is as if those varied in only so many `directions`.
    """

    axes: Tensor
    variances: Tensor
    between: Tensor
    directions: float = math.inf


@dataclass(frozen=True)
class Posterior:
    """Of the labels' means, with `doubt` the variance of a mean and `kept` its shrinkage along each axis.

    `separation` is the variance between the records' true means, in units of the spread's `between`, and
    `reliability` the share of it that these explain.
    """

    means: Tensor
    doubt: Tensor
    kept: Tensor
    separation: float
    reliability: float


def classifier_of(estimate: Estimate, random: torch.Generator) -> Subspaces:
    """Subspaces where the releases determine them, and else the discriminant."""
    means, covariances = estimate.noisy()
    known = [each for each in covariances if each]
    if isinstance(encoder := estimate.encoder, Reference):
        spread, power = replace(_public_spread(means, encoder.examples), directions=PUBLIC_DIRECTIONS), 0.0
    else:
        spread, power = _released_spread(means, estimate.shared, encoder.bound), WHITENING
    posterior = posterior_of(means, spread)
    covered = sum(each.records for each in known) >= sum(each.records for each in means) / 2
    if covered and posterior.reliability >= RELIABLE and (found := components_of(means, covariances, random)):
        return subspaces_of(found, random)
    return _discriminant(posterior, spread, power)


def _public_spread(means: list[Noisy], examples: Tensor) -> Spread:
    """Of public vectors, within the labels that the discriminant gives them: a few steps of EM.

    They may differ from the records, so they are moved onto those, and each label has its own mean among
    them. Labels that a classifier gives can lie further apart than real ones, which the releases then tell.
    """
    centred, records = examples - examples.mean(0), torch.tensor([each.records for each in means])
    total, moved = centred.T @ centred / len(centred), (centred + average(means).value).float()
    even = total.diagonal().mean().expand(len(total))
    spread = Spread(torch.eye(len(total)).double(), even, even)
    for _ in range(EM_STEPS):
        posterior = posterior_of(means, spread)
        shares = _discriminant(posterior, spread).probabilities(moved, records.log()).double()
        sums = shares.T @ centred
        between = sums.T @ (sums / (shares.sum(0)[:, None] + 1e-9)) / len(centred)
        allowed = SLACK * posterior.separation * total.trace() / between.trace().clamp(min=1e-12)
        values, axes = torch.linalg.eigh(total - allowed.clamp(max=1) * between)
        spread = Spread(axes, values.lerp(values.mean(), EVENED) + 1e-6 * even, even)
    return spread


def _released_spread(means: list[Noisy], shared: Noisy | None, bound: float) -> Spread:
    """Vectors are at most `bound` long, so what a mean leaves of that bounds the total variance."""
    size, error = len(means[0].value), math.sqrt(by_precision(means).noise)
    left = [replace(it, value=bound**2 - it.value @ it.value + size * it.noise) for it in means]
    total = min(max(float(by_precision(left).value), 0) + 2 * bound * error, bound**2)
    values, axes, sharp = torch.ones(size).double(), torch.eye(size).double(), 0.0
    if shared and (noise := math.sqrt(shared.noise * size)) < total / FLAT:
        values, axes = cleaned_spectrum(shared)
        sharp = 1 / (1 + (SHARP * noise / total) ** 2)
        total = min(total, float(values.sum()) + 2 * noise)
        values = values + 2 * TUNING.ridge * noise + 1e-4 * values.mean()
    variances = values * (total / values.sum())
    return Spread(axes, variances, variances, DIRECTIONS * (1 + SHARPER * sharp))


def posterior_of(means: list[Noisy], spread: Spread) -> Posterior:
    """A normal hierarchy: means scatter about an unknown centre, by an unknown multiple of `between`.

    An error in a count stretches a mean, so their common direction is an axis of its own, with more noise.
    """
    centre = by_precision(means).value
    radial = torch.nn.functional.normalize(centre, dim=0)
    apart = torch.stack([each.value for each in means]) - centre
    axes = torch.column_stack([spread.axes - torch.outer(radial, radial @ spread.axes), radial])
    along = (radial @ spread.axes).square()
    within, between = (torch.cat([it, (along @ it)[None]]) for it in (spread.variances, spread.between))
    privacy, records, stretch = centre.new_tensor([(it.noise, it.records, it.stretch) for it in means]).T
    seen, noise = apart @ axes, privacy[:, None] + within / records[:, None]
    noise[:, -1] += stretch * (centre @ centre)

    least, most, steps = SEPARATIONS
    multiples = torch.logspace(math.log10(least), math.log10(most), steps, dtype=torch.float64)
    prior = torch.cat([multiples.new_zeros(1), multiples])[:, None, None] * between
    precision = 1 / (prior + noise)
    pooled = precision.sum(1, keepdim=True)
    middle = (precision * seen).sum(1, keepdim=True) / pooled
    evidence = ((precision.log() - precision * (seen - middle) ** 2).sum(1) - pooled[:, 0].log()).sum(1) / 2
    evidence[0] += math.log(NO_SIGNAL * steps)
    weights, kept, shares = evidence.softmax(0), prior * precision, records / records.sum()

    def expected(values: Tensor) -> Tensor:
        return torch.einsum("t,tkj->kj", weights, values)

    found = expected(torch.lerp(middle, seen, kept))
    doubt = shares @ expected(kept * noise + (1 - kept) ** 2 / pooled)
    explained = float((shares @ (found - shares @ found).square() / between).mean())
    whole = explained + float(((shares * (1 - shares)) @ expected(kept * noise) / between).mean())
    parts = centre + found @ axes.T, doubt[:-1], expected(kept).mean(0)[:-1]
    return Posterior(*parts, whole, explained / whole if whole else 1.0)


def _discriminant(posterior: Posterior, spread: Spread, power: float = 0) -> Subspaces:
    """As subspaces that are points. A Student's t has the Gaussian's slope at a typical distance.

    Each axis on which means are told apart adds 1 / `spread.directions` to the variance of a score.
    The means hint at a covariance that noise hid, so their own is whitened to this `power`.
    """
    labels, size = posterior.means.shape
    model, variances = Subspaces((size, labels), 1), spread.variances + posterior.doubt
    centre, metric = posterior.means.mean(0), spread.axes / variances.sqrt()
    _, lengths, axes = torch.linalg.svd((posterior.means - centre) @ metric, full_matrices=False)
    relative = lengths[: labels - 1].square() / lengths[: labels - 1].square().mean().clamp(min=1e-30)
    gains, axes = relative.lerp(torch.ones_like(relative), 0.1) ** -power, axes[: labels - 1]
    metric = metric + metric @ axes.T @ ((gains[:, None] - 1) * axes)
    model.centre, model.metric = centre.float(), metric.float().contiguous()
    model.means = ((posterior.means - centre) @ metric).float()
    slope = 1 / (1 + float(posterior.kept @ (spread.variances / variances)) / spread.directions)
    model.offsets.fill_(TUNING.floor)
    model.sharpness.fill_(slope * size * (1 + TUNING.floor) / 2)
    torch.nn.init.constant_(model.head.layers[0].log_variance, NO_VARIANCE)
    return model
