"""A generator from outside: for each label, a spherical Gaussian about a private mean."""

from collections import Counter
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from dpvger import Study
from dpvger.plugin import (
    Curator,
    Generator,
    GeneratorKind,
    Query,
    Sampler,
    Task,
    check_arrays,
    clip_rows,
    encoder_of,
    share_of,
)


class SpheresKind(GeneratorKind):
    """What a site may write, as in `generator: {kind: spheres, count_share: 0.2}`."""

    code = "dpvger_spheres"

    count_share: float = Field(default=0.1, ge=0.01, le=0.9)


class Sum(Query):
    """A statistic, with the furthest that one vector can move it."""

    name = "sum"

    def __init__(self, size: int, bound: float) -> None:
        self.size, self.sensitivity = size, bound

    def exact(self, vectors: Tensor) -> Tensor:
        return clip_rows(vectors, self.sensitivity).sum(0)


def fit(vectors: Tensor, task: Task, curator: Curator) -> Generator:
    """At a site. Only what the curator returns may reach the result; it adds the noise and charges for it."""
    assert isinstance(task.settings, SpheresKind)
    share, query = task.settings.count_share, Sum(vectors.shape[1], encoder_of(task.study).bound)
    count = curator.count(share_of(task.budget, share, "count", 1), len(vectors))
    total = curator.measure(query, vectors, query.priced(task.budget, 1 - share))
    return Generator(count, {"sum": total.value.astype("float32")})


def check(generator: Generator, study: Study) -> None:
    """At the server, which does not trust what sites send."""
    check_arrays(generator.arrays, {"sum": (encoder_of(study).dimension,)}, 1e12)


class Spheres:
    """At the server: the sums and counts of all releases, added up."""

    def __init__(self, study: Study) -> None:
        encoder = encoder_of(study)
        self.spread = 0.5 * encoder.bound / encoder.dimension**0.5
        self.sums: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    def add(self, label: str, generator: Generator) -> None:
        self.sums[label] = self.sums.get(label, 0) + torch.tensor(generator.arrays["sum"]).float()
        self.counts[label] += generator.count

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        means = {label: total / max(self.counts[label], 1) for label, total in self.sums.items()}
        return {label: partial(self._sample, mean.to(device)) for label, mean in means.items()}

    def _sample(self, mean: Tensor, size: int, random: torch.Generator) -> Tensor:
        return mean + self.spread * torch.randn(size, len(mean), generator=random, device=mean.device)


pool = Spheres
