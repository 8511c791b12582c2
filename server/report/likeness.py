"""How well the rows of `dpvger synthesize` match the releases, and real test records if there are any."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.learning.appraisal import Z
from dpvger.learning.replay import Replay
from dpvger.learning.synthesis import synthetic_records
from dpvger.studies.records import Records
from dpvger.studies.schema import Schema
from server.core.scoring import Scorer
from server.report.groups import grouping

ROWS = 10_000
MOST_PAIRED = 30  # Columns.


@dataclass(frozen=True)
class Likeness:
    """`agreeing` is the share of the released means that the rows have, within noise and sampling.

    A distance is a total variation from the test records, beside that which sampling alone would give.
    """

    agreeing: float | None
    columns: dict[str, Array] = field(default_factory=dict)
    overall: dict[str, Array] = field(default_factory=dict)


def likeness(replay: Replay, scorer: Scorer | None) -> Likeness | None:
    rows, pool = synthetic_records(replay, ROWS), replay.cohort_pool
    agreeing = _agreeing(replay, pool, rows) if pool else None
    if not scorer or not len(scorer.truth):
        return Likeness(agreeing) if pool else None
    return Likeness(agreeing, *distances(replay.study.data, Records(scorer.values, scorer.truth), rows))


def _agreeing(replay: Replay, pool: CohortPool, rows: Records) -> float:
    moments, vectors, near = pool.cohort().moments, pool.encoder.encode(rows.values, CPU).numpy(), []
    for label, mean, noise in zip(pool.labels, moments.mean, moments.mean_noise, strict=True):
        if len(own := vectors[rows.labels == replay.study.labels.index(label)]):
            near.append(np.abs(own.mean(0) - mean) <= Z * np.sqrt(noise + own.var(0) / len(own)))
    return float(np.mean(near))


def distances(schema: Schema, real: Records, rows: Records) -> tuple[dict[str, Array], dict[str, Array]]:
    """For each column, and on average over columns, over each with the label, and over pairs."""
    places = {
        name: grouping(column, real.values[:, at]).of(np.r_[real.values[:, at], rows.values[:, at]])
        for at, (name, column) in enumerate(schema.columns.items())
    }
    labels, mixed = (
        np.r_[real.labels, rows.labels],
        np.random.default_rng(0).permutation(len(real) + len(rows)),
    )

    def distance(first: Array, second: Array | int = 0) -> Array:
        cells = first * (np.max(second) + 1) + second
        sign = np.where(np.arange(len(cells)) < len(real), 1 / len(real), -1 / len(rows))
        return np.array([np.abs(np.bincount(cells, each)).sum() / 2 for each in (sign, sign[mixed])])

    columns = {name: distance(each) for name, each in places.items()}
    groups = {
        "Single columns": list(columns.values()),
        "Each column with the label": [distance(each, labels) for each in places.values()],
        "Pairs of columns": [
            distance(*pair) for pair in combinations(list(places.values())[:MOST_PAIRED], 2)
        ],
    }
    return columns, {name: np.mean(own, 0) for name, own in groups.items() if own}
