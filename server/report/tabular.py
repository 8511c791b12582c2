"""The parts of the report that only a table has. Its imports are slow, so it is loaded on demand."""

from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from dpvger.base.devices import CPU
from dpvger.base.files import MODEL_FILE, Array
from dpvger.explain.characteristics import SitePools
from dpvger.explain.explanation import explanation
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.learning.replay import Replay
from dpvger.learning.scores import Z
from dpvger.learning.synthesis import synthetic_records
from dpvger.models.model import Model, load_model
from dpvger.studies.records import Records
from dpvger.studies.schema import Column, Schema
from server.core.index import Index
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.report.charts import Axis, Chart, Line
from server.report.cohort import MOST_SITES, cohort_tables
from server.report.scores import grouping

MOST_CONTRASTS = 3
WIDEST = 100.0  # An axis of odds ratios ends here, and at its inverse.
SYNTHETIC_ROWS = 10_000
MOST_PAIRED = 30  # Columns.

# A replay only grows, so a server reads each release once.
_POOLED = WeakKeyDictionary[Replay, tuple[SitePools, set[str]]]()


def explained(releases: Path, replay: Replay, model: Model) -> Json | None:
    """None unless `replay` has a cohort, and `model` is of the same releases."""
    if not replay.cohort_pool or model.releases != replay.releases:
        return None
    pools, read = _POOLED.setdefault(replay, (SitePools(replay.study), set()))
    for entry in (index := Index(releases)).releases:
        if (entry.name, entry.round) in replay.releases and entry.file not in read:
            pools.add(index.shelf.release(entry.file))
            read.add(entry.file)
    return explanation(model, replay.cohort_pool, pools)


def parts_of(library: Library, scorer: Scorer | None) -> Json:
    """For the templates."""
    file, parts = library.folder.parent / MODEL_FILE, {"fidelity": fidelity(library.replay, scorer)}
    if not (file.exists() and (found := explained(library.folder, library.replay, load_model(file)))):
        return parts
    return {
        **parts,
        "explained": found,
        "contrasts": contrasts(found, library.study.data.columns),
        "cohort_tables": list(cohort_tables(found, MOST_SITES)),
        "most_sites": MOST_SITES,
    }


@dataclass(frozen=True)
class Contrast:
    """One label's odds ratios. All its columns share `axis`, and `curves` has a chart for each number."""

    label: str
    columns: dict[str, Json]
    axis: Axis
    curves: dict[str, Chart]
    clipped: bool


def contrasts(found: Json, columns: dict[str, Column]) -> list[Contrast]:
    shown = []
    for label, own in list(found["odds_ratios"].items())[:MOST_CONTRASTS]:
        points = [point for each in own.values() for point in each["points"]]
        low, high = min(point["low"] for point in points), max(point["high"] for point in points)
        ends = min(max(low, 1 / WIDEST), 0.5), max(min(high, WIDEST), 2)
        axis = Axis.ratios("Odds ratio (log scale)", *ends)
        curves = {
            name: _curve(name, columns[name], own[name], axis) for name in own if columns[name].values is None
        }
        shown.append(Contrast(label, own, axis, curves, clipped=low < axis.low or high > axis.high))
    return shown


def _curve(name: str, column: Column, effect: Json, axis: Axis) -> Chart:
    points = [point for point in effect["points"] if point["at"] is not None]
    xs, ys, lows, highs = ([point[key] for point in points] for key in ("at", "value", "low", "high"))
    across = (Axis.ratios if column.scale else Axis.over)("", xs[0], xs[-1])
    return Chart(name, across, axis, [Line("", xs, ys, band=(lows, highs))], level=1)


@dataclass(frozen=True)
class Fidelity:
    """How well synthetic rows match the releases, and real test records if there are any.

    `agreeing` is the share of the released means that the rows have, within noise and sampling.
    A distance is a total variation from the test records, beside that which sampling alone would give.
    """

    agreeing: float | None
    columns: dict[str, Array] = field(default_factory=dict)
    overall: dict[str, Array] = field(default_factory=dict)


def fidelity(replay: Replay, scorer: Scorer | None) -> Fidelity | None:
    rows, pool = synthetic_records(replay, SYNTHETIC_ROWS), replay.cohort_pool
    agreeing = _agreeing(replay, pool, rows) if pool else None
    if not scorer or not len(scorer.truth):
        return Fidelity(agreeing) if pool else None
    return Fidelity(agreeing, *distances(replay.study.data, Records(scorer.values, scorer.truth), rows))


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
