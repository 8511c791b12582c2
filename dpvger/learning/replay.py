"""Samples from every generator of a library, with equal weights or favouring recent rounds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.generators.gaussian import Gaussian, GaussianPool
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.measure.kinds import Pool, kind_of
from dpvger.release import Generator, Header, Release
from dpvger.studies.study import Study, disagreement

Draw = Callable[[int, torch.Generator], tuple[Tensor, Tensor]]
"""So many vectors of each label, and their positions in `Replay.labels`."""
CLEAR = 4.0  # Deviations of its noise, over which a count shows that records came.
LEAST_WEIGHT = 1e-6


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


def recent_replay(
    study: Study, headers: Sequence[Header], releases: Iterable[Release], half_life: float
) -> Replay:
    """A round's weight halves every `half_life` rounds, counted back from when each label last arrived.

    `headers` are those of `releases`, which need not all be in memory at once.
    """
    counts: defaultdict[str, defaultdict[int, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for header in headers:
        for label, entry in header.labels.items():
            sigma = next((each.sigma for each in entry.mechanisms if each.name == "count"), 0.0)
            counts[label][header.round] += entry.count, min(sigma, 1e12) ** 2
    weights = {label: _weights(dict(sorted(own.items())), half_life) for label, own in counts.items()}
    # Each label's weights add up to the same, so that weighted counts still give the prevalence.
    totals = {label: sum(own.values()) for label, own in weights.items()}
    scales = {label: min(totals.values()) / total for label, total in totals.items()}
    replay = Replay(study)
    for release in releases:
        replay.add(release, {it: weights[it][release.header.round] * scales[it] for it in release.generators})
    return replay


def _weights(by_round: dict[int, Array], half_life: float) -> dict[int, float]:
    """`by_round` holds a label's noisy count and the variance of its noise.

    Ageing stops before the label's weighted count falls under half of its peak. Later rounds have full weight
    if they hold records, and none if they hold only noise. A label too rare to tell from noise never ages.
    """
    rounds, (counts, noises) = np.array(list(by_round)), np.array(list(by_round.values())).T
    ages = rounds[:, None] - rounds
    decays = np.where(ages >= 0, 0.5 ** (ages.clip(min=0) / half_life), 0)
    kept = decays @ counts
    if not (kept > CLEAR * np.sqrt(decays**2 @ noises)).any():
        return dict.fromkeys(by_round, 1.0)
    last = np.flatnonzero(kept >= kept.max() / 2)[-1]
    later = rounds > rounds[last]
    weights = decays[last] + later * (counts[later].sum() > CLEAR * np.sqrt(noises[later].sum()))
    return dict(zip(by_round, weights.clip(min=LEAST_WEIGHT).tolist(), strict=True))
