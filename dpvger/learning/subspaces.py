"""The classifier for images: nearness to each label's flat, and a variational layer that replay trains."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpvger.learning.flats import Flats, distances
from dpvger.learning.network import Network, minimise

LEAN = 0.3  # The deviation of how far a doubtful sample lies on the way to another label.
FLOOR = 0.3  # Added to each distance, so that a record near a flat is not judged by noise alone.
LEAST_DISTANCE = 0.01
TAILS = 0.4  # The deviation of the log of a replayed sample's length: real images have heavy tails.
EVIDENCE = 100  # Replay stands for so many records of each label. With more, it teaches its own faults.
STEPS, LEARNING_RATE, HEAD_SCALE = 20, 0.2, 4.0
MOST_LABELS, MOST_DIMENSIONS = 100, 1024


class Subspaces(nn.Module):
    """`sizes` holds the dimension and the number of labels, and `rank` is the number of a label's axes."""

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
        shapes = {"centre": [size], "metric": [size, size], "means": [labels, size]}
        for name, shape in (
            shapes | {"axes": [labels, rank, size], "offsets": [labels], "sharpness": [1]}
        ).items():
            self.register_buffer(name, torch.zeros(shape))
        self.head = Network((labels, labels), torch.Generator(), prior=1.0 * labels, start=0.01 * labels)
        self.head.scale.fill_(HEAD_SCALE)

    def nearness(self, found: Tensor) -> Tensor:
        logs = (found + self.offsets).clamp(min=LEAST_DISTANCE).log()
        return logs.mean(1, keepdim=True) - logs

    def probabilities(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        near = self.nearness(distances((vectors - self.centre) @ self.metric, self.means, self.axes))
        return self.head.probabilities(near, self.sharpness * near + log_prior)


def subspaces_of(flats: Flats, random: torch.Generator) -> Subspaces:
    """Replayed samples are judged by the noisier flats, as real records will be by the released ones."""
    labels, rank, size = flats.axes.shape
    model, inflation = Subspaces((size, labels), rank), flats.inflation()
    model.centre, model.metric, model.means, model.axes = flats.centre, flats.metric, flats.means, flats.axes
    model.offsets = FLOOR + inflation.median() - inflation
    lengths = (TAILS * torch.randn(*flats.residuals.shape[:2], 1, generator=random)).exp()
    samples = (flats.means[:, None] + lengths * flats.residuals).flatten(0, 1)
    near = model.nearness(distances(samples, *flats.noisier))
    targets = torch.arange(labels).repeat_interleave(lengths.shape[1])
    others = (targets + 1 + torch.randint(max(labels - 1, 1), targets.shape, generator=random)) % labels
    leans = LEAN * torch.randn(len(targets), 1, generator=random).abs()
    doubtful = samples + leans * (flats.means[others] - flats.means[targets])
    model.sharpness = _sharpness(model.nearness(distances(doubtful, *flats.noisier)), targets)
    energies = (
        functional.cross_entropy(model.head(near, random) + model.sharpness * near, targets)
        + model.head.divergence() / (EVIDENCE * labels)
        for _ in range(STEPS)
    )
    minimise(model.head, energies, STEPS, LEARNING_RATE)
    return model


def _sharpness(near: Tensor, targets: Tensor) -> Tensor:
    """The power of the distance. 19 suits most real images, unless replay calls for much more."""
    powers = torch.logspace(0.5, 2.5, 41)
    losses = torch.stack([functional.cross_entropy(power * near, targets) for power in powers])
    return 19 * (powers[losses.argmin(0, keepdim=True)] / 26).clamp(min=1) ** 0.8
