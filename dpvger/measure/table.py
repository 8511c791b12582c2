"""At the site: the queries of a table. Each record's terms have a bounded length.

A query takes rows of float32 values, each followed by its label's position or by its outcomes. A label's
generator is its count, its histogram and any outcome's table. The joint statistics are of all labels' rows,
and each label's receipt lists them.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of, encoder_of
from dpvger.encoders.grid import between, grids_of
from dpvger.measure.gaussian import Count, portable
from dpvger.measure.kinds import Task
from dpvger.models.families import PERIODS, Classes, Family, Numbers, Times, family_of
from dpvger.models.marginals import Tally
from dpvger.models.population import Population
from dpvger.models.posterior import Posterior, replayed
from dpvger.models.replayed_numbers import rough_weights
from dpvger.models.steps import NAMES, ROUGH, Probe, Steps, design_of, is_stepped, packed, terms_of
from dpvger.privacy.accounting import SCORES, gaussian_mu
from dpvger.privacy.budget import Budget, Measurement
from dpvger.privacy.curator import Curator, Query
from dpvger.release import Generator, agreed
from dpvger.secagg.messages import LabelLayout, Statistic
from dpvger.studies.encoder_settings import CURVES_LIMITS
from dpvger.studies.study import Study

COUNT_SHARE, HISTOGRAM_SHARE, PAIRS_SHARE, STEP_SHARE = 0.02, 0.10, 0.06, 0.82  # Of mu^2.
NUMBER_SHARE, LIFE_SHARE, GROUPED_SHARE = 0.06, 0.18, 0.25  # An outcome's table takes it from STEP_SHARE.
OWN_STEPS = (0.2, 0.3, 0.5)  # Of STEP_SHARE, where a site takes several steps on one batch.
OWN_WEIGHTS = 300  # With more, placing a step would take a site long.
LARGE_BATCH = 12  # Its telling records, in units of sqrt(weights) / mu.
ROUGH_BATCH = 15  # The same, in units of 1 / mu, from which a number's histogram stands out from its noise.
CHUNK_VALUES = 1 << 21

Priced = list[tuple[Query, float]]


def has_cohort(study: Study) -> bool:
    return 0 < sum(block.column.terms for block in blocks_of(study).values()) <= CURVES_LIMITS["terms"]


def tallied(study: Study) -> bool:
    """Whether `gaussian` measures these queries. Beyond the limits, histograms would be too large."""
    cells = len(study.labels) * len(study.data.columns)
    return has_cohort(study) and cells <= CURVES_LIMITS["labels"] * CURVES_LIMITS["columns"]


class Histogram(Query):
    """Each column's, side by side: see `Grid.histogram`."""

    name = "histogram"

    def __init__(self, study: Study) -> None:
        self.grids = grids_of(study.data)
        self.size, self.sensitivity = sum(grid.entries for grid in self.grids), math.sqrt(len(self.grids))

    def exact(self, vectors: Tensor) -> Tensor:
        columns = zip(self.grids, vectors.numpy().T, strict=False)
        return torch.from_numpy(np.concatenate([grid.histogram(own) for grid, own in columns]))


class Pairs(Query):
    """The sums of the products of two columns' features. Each pair of columns adds a length of at most 1."""

    name = "pairs"

    def __init__(self, study: Study) -> None:
        self.grids = grids_of(study.data)
        self.mask = between([grid.features.shape[1] for grid in self.grids])
        self.size, self.sensitivity = int(self.mask.sum()), math.sqrt(math.comb(len(self.grids), 2))

    def exact(self, vectors: Tensor) -> Tensor:
        total = np.zeros(self.mask.shape)
        for chunk in vectors.split(max(CHUNK_VALUES // len(total), 256)):
            columns = zip(self.grids, chunk.numpy().T, strict=False)
            rows = np.hstack([grid.features[grid.cells(own)] for grid, own in columns])
            total += rows.T @ rows
        return torch.from_numpy(total[self.mask])


class Outcomes(Query):
    """A life table, or a number's histogram. A record adds a length of at most 1."""

    name, sensitivity = "outcome", 1.0

    def __init__(self, study: Study, family: Times | Numbers) -> None:
        self.family, self.columns = family, len(study.data.columns)
        self.size = self.exact(torch.zeros(0, self.columns + 1 + isinstance(family, Times))).numel()

    def exact(self, vectors: Tensor) -> Tensor:
        return torch.from_numpy(self.family.table(*np.hsplit(vectors.numpy(), [self.columns])).ravel())


class Score(Query):
    """The score and then the information at a probe, whose Mallows weights bound the two together."""

    sensitivity = 1.0

    def __init__(
        self, study: Study, labels: int, vector: Sequence[float] | Array, name: str = "score"
    ) -> None:
        self.study, self.probe = study, Probe.of(study, labels, vector)
        self.name, self.size = "moments" if self.probe.weights is None else name, self.probe.size

    def exact(self, vectors: Tensor) -> Tensor:
        probe, family, (length, side) = self.probe, self.probe.family, self.probe.shape
        score, information = np.zeros(length), np.zeros((side, side))
        for chunk in vectors.split(max(CHUNK_VALUES // 4 // side, 1024)):
            values, outcomes = np.hsplit(chunk.numpy(), [len(self.study.data.columns)])
            seen = probe.see(design_of(family, terms_of(self.study, values)))
            kept = seen.kept(probe.balance)
            residuals = family.residuals(outcomes, None if probe.weights is None else seen.fitted)
            score += seen.terms.sums(residuals * kept[:, None]).ravel()
            information += seen.terms.gram(seen.curvature * (kept * family.exposure(outcomes))[:, None, None])
        return torch.from_numpy(np.r_[score, probe.balance * packed(information)])


def _outcome_share(study: Study) -> float:
    if isinstance(family := family_of(study), Times):
        return GROUPED_SHARE if family.groups else LIFE_SHARE
    return NUMBER_SHARE * isinstance(family, Numbers)


def step_share(study: Study) -> float:
    """Of mu^2, for the regression."""
    return STEP_SHARE - _outcome_share(study)


def _share(study: Study, share: float) -> float:
    """What a study does not measure is divided among the rest."""
    return share if is_stepped(study) else share / (1 - STEP_SHARE)


def label_queries(study: Study) -> Priced:
    spare = 0 if len(study.data.columns) > 1 else PAIRS_SHARE
    shares = _share(study, COUNT_SHARE), _share(study, HISTOGRAM_SHARE + spare)
    queries: Priced = list(zip((Count("count"), Histogram(study)), shares, strict=True))
    if isinstance(family := family_of(study), Classes):
        return queries
    return [*queries, (Outcomes(study, family), _outcome_share(study))]


def joint_queries(study: Study, labels: int, probe: Sequence[float] | Array) -> Priced:
    pairs: Priced = [(Pairs(study), _share(study, PAIRS_SHARE))] if len(study.data.columns) > 1 else []
    return [*pairs, (Score(study, labels, probe), step_share(study))] if is_stepped(study, labels) else pairs


def fit(rows: Tensor, task: Task, curator: Curator) -> Generator:
    """One label's generator."""
    (count, share), *others = label_queries(task.study)
    noisy = curator.count(count.priced(task.budget, share), len(rows))
    return Generator(noisy, _measured(others, rows, task.budget, curator))


def fit_joint(
    rows: Tensor, generators: dict[str, Generator], probe: Sequence[float], task: Task, curator: Curator
) -> Generator:
    """The joint statistics of a plain release, which may follow its noisy `generators`.

    A large batch with no `probe` takes several steps, each placed by the noisy statistics before it. Unless
    the batch is small, a number's histogram places the first, or the only one.
    A step that cannot be placed stays where the last was. Redoing the fit would pick among draws of noise.
    """
    study, budget, labels = agreed(task.study), task.budget, len(task.study.labels)  # Its probes leave.
    probe = held_probe(study, probe if len(generators) == labels else ())
    queries = joint_queries(study, labels, probe)
    mu, family = gaussian_mu(budget.epsilon, budget.delta), family_of(study)
    weights = family.blocks * (encoder_of(study).dimension + 1)
    telling = _telling(family, generators) if len(generators) == labels else 0
    large = is_stepped(study) and telling * mu > LARGE_BATCH * weights**0.5
    places, first = {"centre": np.array(probe, "<f4")} if probe else {}, Probe.first(study)
    if not probe and isinstance(family, Numbers) and telling * mu > ROUGH_BATCH:
        with suppress(ArithmeticError, LookupError, ValueError):
            rough = replace(first, weights=rough_weights(family, Tally.of(generators), len(first.whitening)))
            query = Score(study, labels, rough.vector(study), ROUGH)
            queries[-1], places = (query, queries[-1][1]), {NAMES[ROUGH]: query.probe.vector(study)}
    if probe or not large or weights > OWN_WEIGHTS:
        return Generator(0, _measured(queries, rows, budget, curator) | places)
    queries[-1] = queries[-1][0], step_share(study) * OWN_STEPS[0]
    arrays = _measured(queries, rows, budget, curator) | places
    tally = Tally.of(generators, Generator(0, arrays, {}, curator.mechanisms))
    rows_replayed = None
    placed = replace(first, weights=np.zeros((family.outputs, len(first.whitening))))
    for (name, place), part in zip(list(NAMES.items())[-2:], OWN_STEPS[1:], strict=True):
        steps, share = Steps(study), step_share(study) * part
        steps.add(generators, Generator(0, arrays, {}, curator.mechanisms))
        with suppress(ArithmeticError, LookupError, ValueError):
            rows_replayed = rows_replayed or replayed(study, Population(study, tally))
            placed = Posterior(steps, rows_replayed).probe(1 / share / mu**2)
        query = Score(study, labels, placed.vector(study), name)
        arrays |= _measured([(query, share)], rows, budget, curator) | {place: query.probe.vector(study)}
    return Generator(0, arrays)


def _telling(family: Family, generators: dict[str, Generator]) -> float:
    """The noisy count outside the commonest label; or a third of the events, or of those with a number."""
    counts = sorted(each.count for each in generators.values())
    if isinstance(family, Times):
        counts = [it.arrays["outcome"][:PERIODS].sum() / family.scales[0] for it in generators.values()]
    return sum(counts[:-1]) if isinstance(family, Classes) else counts[0] / 3


def held_probe(study: Study, probe: Sequence[float]) -> tuple[float, ...]:
    """A server's probe within its bounds, or nothing for one that does not suit the study."""
    return tuple(
        Probe.of(study, len(study.labels), probe).vector(study).tolist() if is_stepped(study) else ()
    )


def _measured(queries: Priced, rows: Tensor, budget: Budget, curator: Curator) -> dict[str, Array]:
    return {
        query.name: curator.measure(query, rows, query.priced(budget, share)).value.astype("<f4")
        for query, share in queries
    }


def lay_out(queries: Priced, budget: Budget, centre: tuple[float, ...] = ()) -> LabelLayout:
    listed = (Statistic(mechanism=portable(it.priced(budget, share)), size=it.size) for it, share in queries)
    return LabelLayout(centre=centre, statistics=tuple(listed))


def contribute(rows: Tensor, queries: Priced, layout: LabelLayout, curator: Curator) -> list[Measurement]:
    """Measures what a share's layout lists, in its order, but for the scores at its end."""
    known = {query.name: query for query, _ in queries}
    listed = (each.mechanism for each in layout.statistics if each.mechanism.name != SCORES)
    return [curator.measure(known[each.name], rows, each) for each in listed]
