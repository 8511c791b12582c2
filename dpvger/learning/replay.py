"""Samples from every generator of a library."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from dpvger.errors import InputError
from dpvger.generators.gaussian import Gaussian, GaussianPool
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.generators.kinds import Pool, kind_of
from dpvger.release import Generator, Release
from dpvger.studies.study import Study, disagreement

Draw = Callable[[int, torch.Generator], tuple[Tensor, Tensor]]
"""So many vectors of each label, and their positions in `Replay.labels`."""


@runtime_checkable
class WeightedPool(Protocol):
    def add_weighted(self, label: str, generator: Generator, weight: float) -> None: ...


class Replay:
    """Pools releases as they come, and keeps no release itself."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.private = True
        self.releases: dict[tuple[str, int], str] = {}
        self._pools: dict[str, Pool] = {}
        self._counts: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def check(self, release: Release, source: str) -> None:
        """Raises InputError for a release of another study, or one whose generators are malformed."""
        header = release.header
        field = disagreement(self.study.terms(), header.study.terms())
        if field or not set(header.labels) <= set(self.study.labels):
            raise InputError(
                f"{source}: belongs to another study: its {field or 'labels'} differs. "
                "All parties must use the same study."
            )
        try:
            kind = kind_of(header.generator)
        except ValueError as error:
            raise InputError(f"{source}: generator: {error}") from None
        try:
            for generator in release.generators.values():
                kind.check(generator, self.study)
        except ValueError as error:
            raise InputError(f"{source}: cannot be used: {error}. Get a fresh copy.") from None

    def add(self, release: Release, weights: Mapping[str, float] | None = None) -> None:
        """Takes a release that passed `check`. Each label's `weights` scale its count and its part in a pool.

        The pools of plug-ins take no weight, so there it scales only the kind's share of the samples.
        """
        header = release.header
        if header.generator not in self._pools:
            self._pools[header.generator] = kind_of(header.generator).pool(self.study)
        pool = self._pools[header.generator]
        for label, generator in release.generators.items():
            if weights and isinstance(pool, WeightedPool):
                pool.add_weighted(label, generator, weights[label])
            else:
                pool.add(label, generator)
            self._counts[label][header.generator] += generator.count * (weights[label] if weights else 1)
        self.releases[header.site, header.round] = release.sha256
        self.private &= header.private

    @property
    def labels(self) -> tuple[str, ...]:
        """Those that have a generator, in the study's order."""
        return tuple(label for label in self.study.labels if label in self._counts)

    @property
    def counts(self) -> dict[str, int]:
        """Each label's total noisy count, at least 1."""
        return {label: max(round(sum(self._counts[label].values())), 1) for label in self.labels}

    def gaussians(self) -> dict[str, Gaussian]:
        """The pooled and denoised Gaussian of each label that has a release of that kind."""
        pool = next((each for each in self._pools.values() if isinstance(each, GaussianPool)), None)
        found = pool.gaussians() if pool else {}
        return {label: found[label] for label in self.labels if label in found}

    @property
    def gaussian_pool(self) -> GaussianPool | None:
        """The pool of all releases, if all of them are `gaussian`."""
        pool = self._pools.get("gaussian")
        return pool if isinstance(pool, GaussianPool) and len(self._pools) == 1 else None

    @property
    def cohort_pool(self) -> CohortPool | None:
        """The same, if they are of a table."""
        return pool if isinstance(pool := self.gaussian_pool, CohortPool) else None

    def sampler(self, device: torch.device) -> Draw:
        """Kinds of generator share a label's samples by noisy count."""
        samplers = {kind: pool.samplers(device) for kind, pool in self._pools.items()}
        counts = {
            label: {kind: round(count) for kind, count in sorted(self._counts[label].items())}
            for label in self.labels
        }

        def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
            vectors = [
                samplers[kind][label](size, random)
                for label, by_kind in counts.items()
                for kind, size in _apportion(per_label, by_kind).items()
                if size
            ]
            return torch.cat(vectors), torch.arange(len(counts), device=device).repeat_interleave(per_label)

        return draw


def _apportion(size: int, counts: dict[str, int]) -> dict[str, int]:
    total = sum(max(count, 1) for count in counts.values())
    shares = {kind: size * max(count, 1) // total for kind, count in counts.items()}
    shares[max(counts, key=counts.__getitem__)] += size - sum(shares.values())
    return shares
