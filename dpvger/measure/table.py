"""At the site: the queries of a table. Each record's terms have a bounded length, so nothing is clipped.

A query takes rows of float32 values, with the position of the row's label last. A label's generator is its
count and its histogram. The joint statistics are of all labels' rows, and each label's receipt lists them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.grid import between, grids_of
from dpvger.measure.gaussian import Count, portable
from dpvger.measure.kinds import Task
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import Budget, Measurement
from dpvger.privacy.curator import Curator, Query
from dpvger.release import Generator
from dpvger.secagg.messages import LabelLayout, Statistic
from dpvger.studies.encoder_settings import CURVES_LIMITS
from dpvger.studies.study import Study

COUNT_SHARE, HISTOGRAM_SHARE, PAIRS_SHARE = 0.02, 0.10, 0.06  # Of mu^2.
CHUNK_VALUES = 1 << 20
SWITCHED = False

Priced = list[tuple[Query, float]]


def has_cohort(study: Study) -> bool:
    return 0 < sum(block.column.terms for block in blocks_of(study).values()) <= CURVES_LIMITS["terms"]


def tallied(study: Study) -> bool:
    """Whether `gaussian` measures these queries. Beyond the limits, histograms would be too large."""
    cells = len(study.labels) * len(study.data.columns)
    return SWITCHED and has_cohort(study) and cells <= CURVES_LIMITS["labels"] * CURVES_LIMITS["columns"]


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


def label_queries(study: Study) -> Priced:
    spare = 0 if len(study.data.columns) > 1 else PAIRS_SHARE
    return [(Count("count"), COUNT_SHARE), (Histogram(study), HISTOGRAM_SHARE + spare)]


def joint_queries(study: Study) -> Priced:
    return [(Pairs(study), PAIRS_SHARE)] if len(study.data.columns) > 1 else []


def fit(rows: Tensor, task: Task, curator: Curator) -> Generator:
    """One label's generator."""
    (count, share), *others = label_queries(task.study)
    noisy = curator.count(count.priced(task.budget, share), len(rows))
    return Generator(noisy, _measured(others, rows, task.budget, curator))


def fit_joint(rows: Tensor, generators: dict[str, Generator], task: Task, curator: Curator) -> Generator:
    """The joint statistics of a plain release, which may follow its noisy `generators`."""
    return Generator(0, _measured(joint_queries(task.study), rows, task.budget, curator))


def _measured(queries: Priced, rows: Tensor, budget: Budget, curator: Curator) -> dict[str, Array]:
    return {
        query.name: curator.measure(query, rows, query.priced(budget, share)).value.astype("<f4")
        for query, share in queries
    }


def lay_out(queries: Priced, budget: Budget) -> LabelLayout:
    listed = (Statistic(mechanism=portable(it.priced(budget, share)), size=it.size) for it, share in queries)
    return LabelLayout(centre=(), statistics=tuple(listed))


def contribute(rows: Tensor, queries: Priced, layout: LabelLayout, curator: Curator) -> list[Measurement]:
    """Measures what a share's layout lists, in its order, but for the scores at its end."""
    known = {query.name: query for query, _ in queries}
    listed = (each.mechanism for each in layout.statistics if each.mechanism.name != SCORES)
    return [curator.measure(known[each.name], rows, each) for each in listed]
