"""Each image label's flat of likely variation, from noisy moments, and samples that show what noise did.

docs/explanation/classifier.md gives the reasons for each step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dpvger.generators.gaussian.denoising import Estimate, average, cleaned_spectrum

WHITENING = 0.25  # Full whitening would be 0.5.
RIDGE, CLEAR = 0.2, 0.06  # In units of the noise in the shared covariance's spectrum.
INDIVIDUALITY = 0.17  # How far a label's covariance is expected to stray from the shared one.
SAMPLES, FEWEST_SAMPLES = 1280, 128  # In all, and of each label.


def rank_of(dimension: int) -> int:
    return min(20, dimension // 4 + 1)


def distances(points: Tensor, means: Tensor, axes: Tensor) -> Tensor:
    """Squared, less the part along a label's axes: a row for each point, and a column for each label."""
    along = (points @ axes.flatten(0, 1).T).view(-1, *axes.shape[:2]) - (axes @ means[..., None])[..., 0]
    whole = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
    return (whole - along.square().sum(2)) / points.shape[1]


@dataclass(frozen=True)
class Flats:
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
        """How much further each label's samples lie from its flat because of noise."""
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
        signal, rank = (
            torch.outer(*[INDIVIDUALITY * self.variances / self.gains**2] * 2),
            rank_of(len(departure)),
        )
        values, directions = torch.linalg.eigh(
            departure * (signal / (signal + noise)) + self.variances.diag()
        )
        values, directions = values[-rank:, None], directions[:, -rank:].T
        excess = values - directions.square() @ self.variances[:, None]
        return directions * (1 - 1 / values.clamp(min=1)).sqrt(), directions * (
            excess - excess.median()
        ).relu().sqrt()

    def flat(self, departure: Tensor, noise: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """A label's axes, its samples, and the axes that those would give after noise."""
        size, (axes, root) = len(departure), self.axes(departure, noise)
        samples = self.normal(count, size) * self.variances.sqrt() + self.normal(count, len(root)) @ root
        if math.isinf(noise):
            return axes, samples, axes
        error = self.normal(size, size) * math.sqrt(noise / 2) * torch.outer(self.gains, self.gains)
        return axes, samples, self.axes(root.T @ root + error + error.T, noise)[0]


def flats_of(
    means: list[Estimate], covariances: list[Estimate | None], random: torch.Generator
) -> Flats | None:
    """A label with no covariance takes the shared one. None if there is none, or it is all but noise."""
    if not (known := [each for each in covariances if each]):
        return None
    centre, shared = average(means).value, average(known)
    (values, basis), doubt = cleaned_spectrum(shared), math.sqrt(shared.noise * len(centre))
    if values.mean() < CLEAR * doubt:
        return None
    values = (values + RIDGE * doubt + 1e-4 * values.mean()).float()
    gains = values**-WHITENING / (values ** (1 - 2 * WHITENING)).mean().sqrt()
    space, metric = _Space(values * gains**2, gains, random), basis.float() * gains
    noise = torch.tensor([each.noise for each in means])
    found = space.shrunk(torch.stack([each.value - centre for each in means]).float() @ metric, noise)
    again = space.shrunk(found + space.normal(*found.shape) * noise.sqrt()[:, None] * gains, noise)
    count = max(SAMPLES // len(means), FEWEST_SAMPLES)
    owns = (each or Estimate(shared.value, math.inf, 0) for each in covariances)
    flats = [
        space.flat(metric.T @ (own.value - shared.value).float() @ metric, own.noise, count) for own in owns
    ]
    axes, residuals, noisier = map(torch.stack, zip(*flats, strict=True))
    return Flats(centre.float(), metric, found, axes, residuals, (again, noisier))
