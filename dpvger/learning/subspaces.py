"""Fits each label's affine subspace to noisy moments, and calibrates the classifier by replay.

It is class-wise probabilistic PCA. docs/explanation/classifier.md gives the reasons for each step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.estimate.moments import Noisy, average, cleaned_spectrum
from dpvger.learning.variational import minimise
from dpvger.models.classifiers import Subspaces, distances


@dataclass(frozen=True)
class Tuning:
    """Chosen on validation splits of digits, clothes, blood cells and X-rays."""

    whitening: float = 0.25  # Full whitening would be 0.5.
    # In units of the noise in the shared covariance's spectrum:
    ridge: float = 0.2
    least_signal: float = 0.06
    individuality: float = 0.17  # How far a label's covariance is expected to stray from the shared one.
    most_axes: int = 20
    samples: int = 1280  # In all.
    fewest_samples: int = 128  # Of each label.
    tails: float = 0.4  # The deviation of the log of a sample's length: real images have heavy tails.
    shift: float = 0.3  # The deviation of how far a hard sample lies on the way to another label.
    floor: float = 0.3  # Added to each distance, lest a record near a subspace be judged by noise alone.
    # The inverse temperature is `usual`. Where replay's best is over `replayed`, it rises by this `exponent`.
    usual: float = 19
    replayed: float = 26
    exponent: float = 0.8
    evidence: int = 100  # Replay stands for so many records a label. With more, it teaches its own faults.
    steps: int = 20
    learning_rate: float = 0.2


TUNING = Tuning()


@dataclass(frozen=True)
class Components:
    """In the coordinates `(vector - centre) @ metric`, where a label's variance averages 1 a direction.

    `residuals` are each label's replayed samples, less its mean. `noisier` holds the means and axes that
    would be found if those samples were the records, and were released with the same noise.
    """

    centre: Tensor
    metric: Tensor
    means: Tensor
    axes: Tensor
    residuals: Tensor
    noisier: tuple[Tensor, Tensor]

    def inflation(self) -> Tensor:
        """How much further each label's samples lie from its subspace because of noise."""
        both = (torch.stack(pair, 1) for pair in zip((self.means, self.axes), self.noisier, strict=True))
        found = map(distances, self.residuals + self.means[:, None], *both)
        return torch.cat([each.mean(0).diff() for each in found])


@dataclass(frozen=True)
class _Space:
    """Here the shared covariance is the diagonal `variances`, and noise is multiplied by `gains`."""

    variances: Tensor
    gains: Tensor
    random: torch.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random)

    def shrunk(self, means: Tensor, noise: Tensor) -> Tensor:
        """Labels are taken to differ most where records do, and by as much as their means show."""
        weights = 1 / (noise + self.gains.square().mean() ** -1)
        centre, noise = weights @ means / weights.sum(), noise[:, None] * self.gains**2
        excess = ((means - centre).square() * len(means) / max(len(means) - 1, 1) - noise).mean(1)
        prior = (weights @ excess / weights.sum()).clamp(min=0.02) * self.variances
        return torch.lerp(centre, means, prior / (prior + noise))

    def axes(self, departure: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        """Of a label with this noisy departure from the shared covariance, and a root of its excess.

        Distance along an axis of variance v counts 1 / v.
        """
        signal = torch.outer(*[TUNING.individuality * self.variances / self.gains**2] * 2)
        rank = min(TUNING.most_axes, len(departure) // 4 + 1)
        values, directions = torch.linalg.eigh(
            departure * (signal / (signal + noise)) + self.variances.diag()
        )
        values, directions = values[-rank:, None], directions[:, -rank:].T
        excess = values - directions.square() @ self.variances[:, None]
        axes = directions * (1 - 1 / values.clamp(min=1)).sqrt()
        return axes, directions * (excess - excess.median()).relu().sqrt()

    def replayed(self, departure: Tensor, noise: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """A label's axes, its samples, and the axes that those would give after noise."""
        size, (axes, root) = len(departure), self.axes(departure, noise)
        samples = self.normal(count, size) * self.variances.sqrt() + self.normal(count, len(root)) @ root
        if math.isinf(noise):
            return axes, samples, axes
        error = self.normal(size, size) * math.sqrt(noise / 2) * torch.outer(self.gains, self.gains)
        return axes, samples, self.axes(root.T @ root + error + error.T, noise)[0]


def components_of(
    means: list[Noisy], covariances: list[Noisy | None], random: torch.Generator
) -> Components | None:
    """A label with no covariance takes the shared one. None if there is none, or it is all but noise."""
    if not (known := [each for each in covariances if each]):
        return None
    centre, shared = average(means).value, average(known)
    (values, basis), spectral_noise = cleaned_spectrum(shared), math.sqrt(shared.noise * len(centre))
    if values.mean() < TUNING.least_signal * spectral_noise:
        return None
    values = (values + TUNING.ridge * spectral_noise + 1e-4 * values.mean()).float()
    gains = values**-TUNING.whitening / (values ** (1 - 2 * TUNING.whitening)).mean().sqrt()
    space, metric = _Space(values * gains**2, gains, random), basis.float() * gains
    noise = torch.tensor([each.noise for each in means])
    found = space.shrunk(torch.stack([each.value - centre for each in means]).float() @ metric, noise)
    again = space.shrunk(found + space.normal(*found.shape) * noise.sqrt()[:, None] * gains, noise)
    count = max(TUNING.samples // len(means), TUNING.fewest_samples)
    owns = (each or Noisy(shared.value, math.inf, 0) for each in covariances)
    parts = [
        space.replayed(metric.T @ (own.value - shared.value).float() @ metric, own.noise, count)
        for own in owns
    ]
    axes, residuals, noisier = map(torch.stack, zip(*parts, strict=True))
    return Components(centre.float(), metric, found, axes, residuals, (again, noisier))


def subspaces_of(found: Components, random: torch.Generator) -> Subspaces:
    """Replayed samples are judged by the noisier subspaces, as real records will be by the released ones."""
    labels, rank, size = found.axes.shape
    model, inflation = Subspaces((size, labels), rank), found.inflation()
    model.centre, model.metric, model.means, model.axes = found.centre, found.metric, found.means, found.axes
    model.offsets = TUNING.floor + inflation.median() - inflation
    lengths = (TUNING.tails * torch.randn(*found.residuals.shape[:2], 1, generator=random)).exp()
    samples = (found.means[:, None] + lengths * found.residuals).flatten(0, 1)
    features = model.features(distances(samples, *found.noisier))
    targets = torch.arange(labels).repeat_interleave(lengths.shape[1])
    others = (targets + 1 + torch.randint(max(labels - 1, 1), targets.shape, generator=random)) % labels
    shifts = TUNING.shift * torch.randn(len(targets), 1, generator=random).abs()
    hard = samples + shifts * (found.means[others] - found.means[targets])
    model.sharpness = _inverse_temperature(model.features(distances(hard, *found.noisier)), targets)
    energies = (
        functional.cross_entropy(model.head(features, random) + model.sharpness * features, targets)
        + model.head.divergence() / (TUNING.evidence * labels)
        for _ in range(TUNING.steps)
    )
    minimise(model.head, energies, TUNING.steps, TUNING.learning_rate)
    return model


def _inverse_temperature(features: Tensor, targets: Tensor) -> Tensor:
    tried = torch.logspace(0.5, 2.5, 41)
    losses = torch.stack([functional.cross_entropy(each * features, targets) for each in tried])
    best = tried[losses.argmin(0, keepdim=True)]
    return TUNING.usual * (best / TUNING.replayed).clamp(min=1) ** TUNING.exponent
