"""Calibrates the subspaces by replay, and trains their variational layer."""

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.learning.flats import TUNING, Components
from dpvger.learning.network import Subspaces, distances
from dpvger.learning.variational import minimise

__all__ = ["Subspaces", "subspaces_of"]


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
