"""At the server: adds a label's releases up, then removes what is plainly noise."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dpvger.data.encoders.choice import encoder_of
from dpvger.generators.kinds import Sampler
from dpvger.release import Generator
from dpvger.study import Study


@dataclass
class _Totals:
    sum: Tensor
    moment: Tensor
    count: float = 0
    variance: float = 0


class GaussianPool:
    def __init__(self, study: Study) -> None:
        self._size = encoder_of(study).dimension
        self._shared, self._spread = (1.0, 1.0) if study.encoder.kind == "table" else (0.4, 1.5)
        self._totals: dict[str, _Totals] = {}

    def add(self, label: str, generator: Generator) -> None:
        empty = _Totals(torch.zeros(self._size).double(), torch.zeros(self._size, self._size).double())
        totals = self._totals.setdefault(label, empty)
        totals.sum += torch.from_numpy(generator.arrays["sum"])
        totals.moment += torch.from_numpy(generator.arrays["moment"])
        totals.count += generator.count
        totals.variance += generator.mechanisms[-1].sigma ** 2

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        every = self._totals.values()
        shared = _denoised(
            torch.stack([t.moment for t in every]).sum(0),
            sum(t.variance for t in every),
            sum(t.count for t in every),
        )
        samplers: dict[str, Sampler] = {}
        for label, totals in self._totals.items():
            own = _denoised(totals.moment, totals.variance, totals.count)
            values, vectors = torch.linalg.eigh(torch.lerp(own, shared, self._shared))
            root = (vectors * values.clamp(min=0).sqrt() * self._spread).T
            mean = totals.sum / max(totals.count, 1)
            samplers[label] = partial(_draw, mean.float().to(device), root.float().to(device))
        return samplers


def _denoised(moment: Tensor, variance: float, count: float) -> Tensor:
    edge = math.sqrt(variance * len(moment) / 2)
    values, vectors = torch.linalg.eigh(moment)
    kept = torch.where(values > 2 * edge, (values + (values**2 - 4 * edge**2).clamp(min=0).sqrt()) / 2, 0)
    covariance: Tensor = (vectors * (kept + 0.3 * edge)) @ vectors.T / max(count, 1)
    return covariance


def _draw(mean: Tensor, root: Tensor, size: int, random: torch.Generator) -> Tensor:
    return mean + torch.randn(size, len(root), generator=random, device=mean.device) @ root
