"""The classifier for images: how far a vector lies from each label's flat of likely variation.

docs/explanation/classifier.md gives the reasons for each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dpvger.generators.gaussian.denoising import Estimate, average, cleaned_spectrum

RANK = 20
WHITENING = 0.25  # Full whitening would be 0.5.
RIDGE = 0.2  # In units of the noise in the shared covariance's spectrum.
INDIVIDUALITY = 0.17  # How far a label's covariance is expected to stray from the shared one.
SHARPNESS, ROUND_SHARPNESS = 21.0, 12.0  # The second is for labels of which only the means are known.
SAMPLES = 128
FLOOR = 0.3  # Added to each distance, so that a record near a flat is not judged by noise alone.
LEAST_DISTANCE = 0.01


class Subspaces(nn.Module):
    """A label's probability falls as a power of the distance from its mean, less the part along its `axes`.

    Distances are squared, and taken after `metric`, in which a label's variance averages 1 a direction.
    """

    centre: Tensor
    metric: Tensor
    means: Tensor
    axes: Tensor
    offsets: Tensor
    sharpness: Tensor

    def __init__(self, sizes: Sequence[int], rank: int) -> None:
        super().__init__()
        self.sizes, self.rank = tuple(sizes), rank
        size, labels = sizes
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("metric", torch.zeros(size, size))
        self.register_buffer("means", torch.zeros(labels, size))
        self.register_buffer("axes", torch.zeros(labels, rank, size))
        self.register_buffer("offsets", torch.zeros(labels))
        self.register_buffer("sharpness", torch.zeros(1))

    def probabilities(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        found = _distances((vectors - self.centre) @ self.metric, self.means, self.axes) + self.offsets
        return (log_prior - self.sharpness * found.clamp(min=LEAST_DISTANCE).log()).softmax(1)


def _distances(points: Tensor, means: Tensor, axes: Tensor) -> Tensor:
    """A row for each point, and a column for each label."""
    along = (points @ axes.flatten(0, 1).T).view(-1, *axes.shape[:2]) - (axes @ means[..., None])[..., 0]
    whole = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
    return (whole - along.square().sum(2)) / points.shape[1]


@dataclass(frozen=True)
class _Space:
    """Coordinates in which the shared covariance is the diagonal `variances`, with a mean of 1.

    An entry's noise is multiplied there by the `gains` of its row and its column.
    """

    variances: Tensor
    gains: Tensor
    rank: int

    def spikes(self, departure: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        """The largest variances, and their directions, of a label with this noisy departure from the rest."""
        signal = torch.outer(*[INDIVIDUALITY * self.variances / self.gains**2] * 2)
        values, directions = torch.linalg.eigh(
            departure * (signal / (signal + noise)) + self.variances.diag()
        )
        return values[-self.rank :], directions[:, -self.rank :].T

    def shrunk(self, means: Tensor, noise: Tensor) -> Tensor:
        """Labels are taken to differ most where records do, and by as much as their means show."""
        weights = 1 / (noise + self.gains.square().mean() ** -1)
        centre, noise = weights @ means / weights.sum(), noise[:, None] * self.gains**2
        excess = ((means - centre).square() * len(means) / max(len(means) - 1, 1) - noise).mean(1)
        prior = (weights @ excess / weights.sum()).clamp(min=0.02) * self.variances
        return torch.lerp(centre, means, prior / (prior + noise))


def _axes(values: Tensor, directions: Tensor) -> Tensor:
    """Distance along a direction of variance v counts 1 / v."""
    return directions * (1 - 1 / values.clamp(min=1)).sqrt()[:, None]


def subspaces_of(
    means: dict[str, Estimate], covariances: dict[str, Estimate], variance: float, seed: int
) -> Subspaces:
    """Labels come in the order of `means`. With no covariance at all, each entry has `variance`."""
    centre = average(list(means.values())).value
    size, random = len(centre), torch.Generator().manual_seed(seed)
    model = Subspaces((size, len(means)), min(RANK, size // 4 + 1))
    values, basis = torch.full((size,), variance), torch.eye(size)
    if covariances:
        shared = average(list(covariances.values()))
        values, basis = (each.float() for each in cleaned_spectrum(shared))
        values += RIDGE * (shared.noise * size) ** 0.5 + 1e-4 * variance
    gains = values**-WHITENING / (values ** (1 - 2 * WHITENING)).mean().sqrt()
    space = _Space(values * gains**2, gains, model.rank)
    model.centre, model.metric = centre.float(), basis * gains
    noise = torch.tensor([each.noise for each in means.values()])
    model.means = space.shrunk(
        torch.stack([each.value - centre for each in means.values()]).float() @ model.metric, noise
    )
    again = space.shrunk(
        model.means + _normal(random, len(means), size) * noise.sqrt()[:, None] * gains, noise
    )
    for index, label in enumerate(means):
        spread, axes = torch.zeros(model.rank, size), model.axes[index]
        if covariances:
            own = covariances.get(label, Estimate(shared.value, torch.inf, 0))
            departure = model.metric.T @ (own.value - shared.value).float() @ model.metric
            tops, directions = space.spikes(departure, own.noise)
            model.axes[index] = _axes(tops, directions)
            excess = tops - directions.square() @ space.variances
            spread = directions * (excess - excess.median()).relu().sqrt()[:, None]
            if label in covariances:
                error = _normal(random, size, size) * (own.noise / 2) ** 0.5 * torch.outer(gains, gains)
                axes = _axes(*space.spikes(spread.T @ spread + error + error.T, own.noise))
        samples = model.means[index] + _normal(random, SAMPLES, size) * space.variances.sqrt()
        samples += _normal(random, SAMPLES, model.rank) @ spread
        both = torch.stack([model.means[index], again[index]]), torch.stack([model.axes[index], axes])
        model.offsets[index] = -_distances(samples, *both).mean(0).diff()[0]
    model.offsets += FLOOR - model.offsets.median()
    model.sharpness += SHARPNESS if covariances else ROUND_SHARPNESS
    return model


def _normal(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random)
