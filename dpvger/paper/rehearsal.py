"""Trains a classifier on real vectors and replay together. Such a classifier is not private."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.generators.kinds import Sampler
from dpvger.learning.model import Model
from dpvger.learning.replay import Draw
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import hidden_of
from dpvger.learning.variational import train_network
from dpvger.studies.records import Records
from dpvger.studies.study import Study


@dataclass(frozen=True)
class Rehearsal:
    """`jitter` is Gaussian noise on the inputs, as a multiple of the vectors' own spread."""

    study: Study
    classifier: ClassifierSettings
    jitter: float = 0.0
    seed: int = 0
    device: torch.device = CPU

    def by_label(self, records: Records, labels: Sequence[str]) -> dict[str, Tensor]:
        """The vectors of each of `labels` that has any."""
        encoder = encoder_of(self.study)
        rows = {label: records.labels == self.study.labels.index(label) for label in labels}
        return {
            label: encoder.encode(records.values[own], self.device)
            for label, own in rows.items()
            if own.any()
        }

    def train(self, draw: Draw, counts: Mapping[str, int], examples: int | None = None) -> Model:
        """`draw` gives the labels of `counts`, in their order. It stands for `examples`, or their total."""
        sizes = (encoder_of(self.study).dimension, *hidden_of(self.study, self.classifier), len(counts))
        draw = _jittered(draw, self.jitter) if self.jitter else draw
        examples = examples or sum(counts.values())
        network = train_network(draw, sizes, examples, self.classifier, self.seed, self.device)
        return Model(self.study, network, dict(counts), private=False, releases={})


def resampler(vectors: Tensor) -> Sampler:
    return lambda size, random: vectors[
        torch.randint(len(vectors), (size,), generator=random, device=random.device)
    ]


def balanced(samplers: Sequence[Sampler]) -> Draw:
    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        targets = torch.arange(len(samplers), device=random.device).repeat_interleave(per_label)
        return torch.cat([sampler(per_label, random) for sampler in samplers]), targets

    return draw


def with_real(replay: Draw, real: Mapping[int, tuple[Tensor, float]]) -> Draw:
    """`real` maps a label's position to its real vectors, and the share of its samples that they replace."""

    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = replay(per_label, random)
        for position, (own, share) in real.items():
            rows = (targets == position).nonzero()[: round(per_label * share), 0]
            vectors[rows] = resampler(own)(len(rows), random)
        return vectors, targets

    return draw


def _jittered(plain: Draw, jitter: float) -> Draw:
    """Besides smoothing the classifier, noise hides the texture by which it could tell real from replayed."""

    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = plain(per_label, random)
        spread = float(vectors[:: len(vectors) // 2000 + 1].var(0, correction=0).mean().sqrt())
        noise = torch.randn(vectors.shape, generator=random, device=vectors.device)
        return vectors.add_(noise, alpha=jitter * spread), targets

    return draw
