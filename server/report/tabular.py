"""The parts of the report that only a table has: odds ratios, the cohort, and synthetic rows' fidelity."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.estimate.pool import Replay
from dpvger.estimate.table import TablePool
from dpvger.learning.characteristics import QUANTILES
from dpvger.learning.explanation import explanation
from dpvger.learning.synthesis import synthetic_records
from dpvger.models.model import Model, outcome_of
from dpvger.models.scores import Z
from dpvger.studies.records import Records
from dpvger.studies.schema import Column, Schema
from server.core.results import Json
from server.core.scoring import Scorer
from server.report.charts import Axis, Chart, Line
from server.report.figures import estimate, plainly
from server.report.scores import grouping

MOST_CONTRASTS = 3
WIDEST = 100.0  # An axis of odds ratios ends here, and at its inverse.
SYNTHETIC_ROWS = 10_000
MOST_PAIRED = 30  # Columns.
ACROSS = 4  # As many groups as fit across a printed page.
MOST_SITES = 12


def parts_of(replay: Replay, model: Model | None, scorer: Scorer | None) -> Json:
    """For the templates. `replay` is the pool that the model was trained on."""
    if not (blocks_of(replay.study) and replay.labels):
        return {"explained": None, "fidelity": None}
    found = explanation(model, replay) if model else None
    return {
        "fidelity": fidelity(replay, scorer),
        "explained": found,
        "contrasts": found and contrasts(found, replay.study.data.columns),
        "cohort_tables": found and list(cohort_tables(found, MOST_SITES)),
        "most_sites": MOST_SITES,
        "step_rows": step_rows,
        "equation_rows": equation_rows,
    }


def step_rows(columns: Json) -> list[list[str]]:
    steps = {name: each["per"] for name, each in columns.items() if "per" in each}
    return [
        [name, f"x{plainly(it['times'])}" if "times" in it else f"+{plainly(it['step'])}", estimate(it)]
        for name, it in steps.items()
    ]


def equation_rows(equation: Json, incomplete: list[str]) -> list[list[str]]:
    rows = [["", f"{equation['intercept']:.4f}"]]
    for name, part in equation["columns"].items():
        if "points" in part:
            text = "; ".join(f"{plainly(it['at'])}: {it['value']:.4f}" for it in part["points"])
        else:
            low, high = plainly(part["min"]), plainly(part["max"])
            place = (
                f"ln(x / {low}) / ln({high} / {low})" if part["log"] else f"(x - {low}) / ({high} - {low})"
            )
            waves = "".join(f" {it:+.4f} cos({order} pi u)" for order, it in enumerate(part["waves"], 1))
            text = f"{part['line']:.4f} u{waves}, for u = {place} within 0 to 1"
        rows.append([name, text + f"; missing: {part['missing']:.4f}" * (name in incomplete)])
    return rows


def cohort_tables(found: Json, most_sites: int | None = None) -> Iterator[tuple[str, list[list[str]]]]:
    """Titles, and rows of which the first is the header. The largest sites come first."""
    labels, sites = found["cohort"]["labels"], found["cohort"]["sites"]
    largest = sorted(sites.items(), key=lambda pair: -pair[1]["records"]["value"])[:most_sites]
    for title, groups in (
        ("By label", [("Overall", found["cohort"]["overall"]), *labels.items()]),
        ("By site", largest if len(sites) > 1 or found["summed"] else []),
    ):
        for start in range(0, len(groups), ACROSS):
            own, parts = zip(*groups[start : start + ACROSS], strict=True)
            cells = [dict(_cells(group, found["incomplete"])) for group in parts]
            rows = dict.fromkeys(row for each in cells for row in each)
            body = [
                [": ".join(filter(None, row[1:])), *(each.get(row, "-") for each in cells)] for row in rows
            ]
            yield title + ", continued" * bool(start), [["", *own], *body]


def _cells(group: Json, incomplete: list[str]) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Under (kind, name, detail), as a category may itself be called missing."""
    yield ("count", "Records", ""), estimate(group["records"], ",.0f")
    for label, count in group.get("labels", {}).items():
        yield ("count", "Records", label), estimate(count, ",.0f")
    for name, column in group["columns"].items():
        for kind in ("mean", "geometric_mean", *QUANTILES):
            if column.get(kind):
                yield (kind, name, kind.replace("_", " ")), estimate(column[kind])
        for category, share in column.get("shares", {}).items():
            yield ("share", name, category), estimate(share, ".1%")
        if name in incomplete:
            yield ("missing", name, "missing"), estimate(column["missing"], ".1%")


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
        low, high = min(min(_ends(it)) for it in points), max(max(_ends(it)) for it in points)
        ends = min(max(low, 1 / WIDEST), 0.5), max(min(high, WIDEST), 2)
        axis = Axis.ratios("Odds ratio (log scale)", *ends)
        curves = {
            name: _curve(name, columns[name], own[name], axis) for name in own if columns[name].values is None
        }
        shown.append(Contrast(label, own, axis, curves, clipped=low < axis.low or high > axis.high))
    return shown


def _ends(point: Json) -> tuple[float, float]:
    return point["low"] or point["value"], point["high"] or point["value"]


def _curve(name: str, column: Column, effect: Json, axis: Axis) -> Chart:
    points = [point for point in effect["points"] if point["at"] is not None]
    xs, ys, lows, highs = map(list, zip(*((it["at"], it["value"], *_ends(it)) for it in points), strict=True))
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
    rows = synthetic_records(replay, SYNTHETIC_ROWS)
    agreeing = _agreeing(replay.cohort, rows) if replay.cohort else None
    if not scorer or not len(scorer.truth):
        return Fidelity(agreeing) if replay.cohort else None
    return Fidelity(agreeing, *distances(replay.study.data, Records(scorer.values, scorer.truth), rows))


def _agreeing(pool: TablePool, rows: Records) -> float:
    near, population = list[bool](), pool.population
    histograms = pool.tally.histograms([each.grid for each in population.columns], population.labels)
    for at, target in enumerate(outcome_of(pool.study).targets(population.labels)):
        own, count = rows.values[rows.labels == target], population.counts[at]
        for histogram, values in zip(histograms, own.T, strict=True) if len(own) else ():
            grid = histogram.grid
            found = grid.features[grid.cells(values)]
            gaps, noises = histogram.totals(grid.features - found.mean(0))
            near += list(np.abs(gaps[at]) <= Z * np.sqrt(noises[at] + count**2 * found.var(0) / len(own)))
    return float(np.mean(near))


def distances(schema: Schema, real: Records, rows: Records) -> tuple[dict[str, Array], dict[str, Array]]:
    """For each column, and on average over columns, over each with the label, and over pairs."""
    places = {
        name: grouping(column, real.values[:, at]).of(np.r_[real.values[:, at], rows.values[:, at]])
        for at, (name, column) in enumerate(schema.columns.items())
    }
    labels = np.r_[real.labels, rows.labels]
    mixed = np.random.default_rng(0).permutation(len(labels))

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
