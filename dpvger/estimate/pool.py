"""The one pool of a study's releases, with equal weights or favouring recent rounds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.grid import grids_of
from dpvger.errors import InputError
from dpvger.estimate import table
from dpvger.estimate.dp_gan import GanPool
from dpvger.estimate.gaussian import Estimate, GaussianPool, check_joint
from dpvger.estimate.moments import Gaussian
from dpvger.estimate.summaries import Summary, count_of, directions, summary_of
from dpvger.estimate.table import TablePool
from dpvger.measure.kinds import Pool, kind_of
from dpvger.measure.table import has_cohort
from dpvger.release import Header, Release
from dpvger.studies.study import Study, disagreement

Draw = Callable[[int, torch.Generator], tuple[Tensor, Tensor]]
"""So many vectors of each label, and their positions in `Replay.labels`."""
CLEAR = 4.0  # Deviations of its noise, over which a count shows that records came.
LEAST_WEIGHT = 1e-6
CHUNK_ROWS = 4096


class Replay:
    """Pools releases as they come, and keeps of each only its summary.

    `half_life` is the one that `recent_replay` weighted them by. Where there is a cohort, `sites` has the
    pool of each site's own plain releases, without what relates columns.
    """

    def __init__(self, study: Study, half_life: float | None = None) -> None:
        self.study, self.half_life, self.private = study, half_life, True
        self.releases: dict[tuple[str, int], str] = {}
        self.summaries: list[Summary] = []
        self.sites = defaultdict[str, TablePool](lambda: TablePool(study, with_pairs=False))
        self._pools: dict[str, Pool | TablePool] = {}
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
            if table.is_tallied(release) or self.study.data.outcome:
                table.check(release, self.study)
            else:
                for generator in release.generators.values():
                    kind.check(generator, self.study)
                if release.joint:
                    check_joint(release.joint, self.study)
        except ValueError as error:
            raise InputError(f"{source}: cannot be used: {error}. Get a fresh copy.") from None

    def add(self, release: Release, weights: Mapping[str, float] | None = None) -> None:
        """Takes a release that passed `check`. `weights` scale a stratum's count and its part in a pool."""
        header, summary = release.header, summary_of(release, self.directions)
        self.summaries.append(summary)
        if header.held_out:
            return
        if header.generator not in self._pools:
            tabular = header.generator == "gaussian" and has_cohort(self.study)
            pool_of = TablePool if tabular else kind_of(header.generator).pool
            self._pools[header.generator] = pool_of(self.study)
        pool = self._pools[header.generator]
        if isinstance(pool, TablePool):
            pool.add(release, weights)
            if summary.plain:
                self.sites[header.site].add(release, weights)
        elif isinstance(pool, GaussianPool):
            pool.add_joint(release, weights)
        for stratum, generator in release.generators.items():
            weight = weights[stratum] if weights else 1.0
            self._counts[stratum][header.generator] += generator.count * weight
            if isinstance(pool, GaussianPool | GanPool):
                pool.add(stratum, generator, weight)
            elif not isinstance(pool, TablePool):
                pool.add(stratum, generator)  # A weight scales only a plug-in's share of the samples.
        self.releases[header.site, header.round] = release.sha256
        self.private &= header.private

    @cached_property
    def directions(self) -> list[Array]:
        """Of each column, for a table that has a cohort."""
        return [*map(directions, grids_of(self.study.data))] if has_cohort(self.study) else []

    @property
    def labels(self) -> tuple[str, ...]:
        """The strata that have a generator, in the study's order."""
        return tuple(each for each in self.study.labels if each in self._counts)

    @property
    def counts(self) -> dict[str, int]:
        """Each stratum's total noisy count, at least 1."""
        return {label: max(round(sum(self._counts[label].values())), 1) for label in self.labels}

    @property
    def estimate(self) -> Estimate | None:
        """None unless there are releases, and all of them hold moments."""
        pool = self._pools.get("gaussian")
        return pool.estimate if isinstance(pool, GaussianPool) and len(self._pools) == 1 else None

    @property
    def cohort(self) -> TablePool | None:
        """None unless there are generators, and all of them are `gaussian` ones of a table."""
        return self.tables if len(self._pools) == 1 and self.labels else None

    @property
    def tables(self) -> TablePool | None:
        """The pool of a table's `gaussian` releases, whatever the others are."""
        return pool if isinstance(pool := self._pools.get("gaussian"), TablePool) else None

    def gaussians(self) -> dict[str, Gaussian]:
        """From those releases that hold moments, whatever the others are."""
        pool = self._pools.get("gaussian")
        if isinstance(pool, TablePool):
            return pool.gaussians()
        return pool.estimate.gaussians if isinstance(pool, GaussianPool) else {}

    def sampler(self, device: torch.device) -> Draw:
        """Kinds of generator share a label's samples by noisy count."""
        samplers = {kind: pool.samplers(device) for kind, pool in self._pools.items()}
        counts = {
            label: {kind: round(count) for kind, count in sorted(self._counts[label].items())}
            for label in self.labels
        }

        def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
            targets = torch.arange(len(counts), device=device).repeat_interleave(per_label)
            if self.cohort:  # All labels at once, as a draw's cost is mostly in its number of columns.
                return self.cohort.vectors(targets, random), targets
            vectors = [
                samplers[kind][label](size, random)
                for label, by_kind in counts.items()
                for kind, size in _apportion(per_label, by_kind).items()
                if size
            ]
            return torch.cat(vectors), targets

        return draw

    def values(self, strata: Array, random: np.random.Generator, seed: int) -> Array:
        """A synthetic record for each position in `labels`. The encoder must be one that can be undone."""
        if self.cohort:
            return self.cohort.population.draw(strata, random)
        encoder, step = encoder_of(self.study), min(CHUNK_ROWS // len(self.labels), len(strata))
        sample = encoder.decode(torch.zeros(1, encoder.dimension))
        assert sample is not None
        values = np.empty((len(strata), *sample.shape[1:]), sample.dtype)
        places = [np.flatnonzero(strata == index) for index in range(len(self.labels))]
        draw, seeded = self.sampler(CPU), torch.Generator().manual_seed(seed)
        for start in range(0, max(map(len, places)), step):
            for own, vectors in zip(places, draw(step, seeded)[0].split(step), strict=True):
                if len(chosen := own[start : start + step]):
                    values[chosen] = encoder.decode(vectors[: len(chosen)])
        return values


def _apportion(size: int, counts: dict[str, int]) -> dict[str, int]:
    total = sum(max(count, 1) for count in counts.values())
    shares = {kind: size * max(count, 1) // total for kind, count in counts.items()}
    shares[max(counts, key=counts.__getitem__)] += size - sum(shares.values())
    return shares


def recent_replay(
    study: Study, headers: Iterable[Header], releases: Iterable[Release], half_life: float | None
) -> Replay:
    """A round's weight halves every `half_life` rounds, counted back from when each stratum last arrived.

    Without one, all rounds count alike. `headers` are those of `releases`, which need not all be in memory.
    """
    counts: defaultdict[str, defaultdict[int, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for header in (each for each in headers if not each.held_out):
        for stratum, entry in header.labels.items():
            counts[stratum][header.round] += count_of(entry)
    weights = {it: _weights(dict(sorted(own.items())), half_life) for it, own in counts.items() if half_life}
    # Each stratum's weights add up to the same, so that weighted counts still give the prevalence.
    totals = {stratum: sum(own.values()) for stratum, own in weights.items()}
    scales = {stratum: min(totals.values()) / total for stratum, total in totals.items()}
    replay = Replay(study, half_life)
    for release in releases:
        strata = release.generators if weights and not release.header.held_out else ()
        own = {it: weights[it][release.header.round] * scales[it] for it in strata}
        replay.add(release, own)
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
