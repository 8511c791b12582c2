"""The parts of the report that only a table has: effects, survival, the cohort, and fidelity."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.estimate.pool import Replay
from dpvger.estimate.table import TablePool
from dpvger.learning.characteristics import QUANTILES
from dpvger.learning.explanation import explanation
from dpvger.learning.synthesis import synthetic_records
from dpvger.models.model import Model
from dpvger.models.scores import Interval, Z
from dpvger.studies.records import Records
from dpvger.studies.schema import Column, Number, Schema
from server.core.results import Json
from server.core.scoring import Scorer
from server.report.charts import Axis, Chart, Line
from server.report.figures import estimate, plainly
from server.report.scores import grouping

MOST_CONTRASTS = 3
WIDEST = 100.0  # An axis of ratios ends here, and at its inverse.
SYNTHETIC_ROWS = 10_000
MOST_PAIRED = 30  # Columns.
ACROSS = 4  # As many groups as fit across a printed page.
MOST_SITES = 12


def parts_of(replay: Replay, model: Model | None, scorer: Scorer | None) -> Json:
    """For the templates. `replay` is the pool that the model was trained on."""
    if not (blocks_of(replay.study) and replay.labels):
        return {"explained": None, "fidelity": None, "survival": []}
    found = explanation(model, replay) if model else None
    return {
        "fidelity": fidelity(replay, scorer),
        "explained": found,
        "contrasts": found and contrasts(found, replay.study.data.columns),
        "survival": survival_charts(found) if found and "survival" in found else [],
        "survival_rows": survival_rows,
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
    labels, sites = {} if "outcome" in found else found["cohort"]["labels"], found["cohort"]["sites"]
    largest = sorted(sites.items(), key=lambda pair: -pair[1]["records"]["value"])[:most_sites]
    for title, groups in (
        ("By label" if labels else "All records", [("Overall", found["cohort"]["overall"]), *labels.items()]),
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
    for label, count in group["labels"].items() if len(group.get("labels", ())) > 1 else ():
        yield ("count", "Records", label), estimate(count, ",.0f")
    if survival := group.get("outcome", {}).get("survival"):
        yield ("outcome", "No event by the horizon", ""), estimate(survival, ".1%")
    for kind, figure in group.get("outcome", {}).items() if not survival else ():
        if figure:
            yield ("outcome", "Outcome", kind.replace("_", " ")), estimate(figure)
    for name, column in group["columns"].items():
        for kind in ("mean", "geometric_mean", *QUANTILES):
            if column.get(kind):
                yield (kind, name, kind.replace("_", " ")), estimate(column[kind])
        for category, share in column.get("shares", {}).items():
            yield ("share", name, category), estimate(share, ".1%")
        if name in incomplete:
            yield ("missing", name, "missing"), estimate(column["missing"], ".1%")


class Effects(NamedTuple):
    """By column. `null` is the value of no effect, and `label` the one whose odds they are, if any."""

    noun: str
    null: int
    label: str | None
    columns: dict[str, Json]


def effects_in(found: Json) -> list[Effects]:
    if "hazard_ratios" in found:
        return [Effects("Hazard ratio", 1, None, found["hazard_ratios"])]
    if "effects" in found:
        ratios = found["effects_are"] == "ratios"
        return [Effects("Ratio" if ratios else "Difference", int(ratios), None, found["effects"])]
    return [Effects("Odds ratio", 1, *each) for each in found["odds_ratios"].items()]


@dataclass(frozen=True)
class Contrast:
    """One set of effects. All its columns share `axis`, and `curves` has a chart for each number."""

    effects: Effects
    axis: Axis
    curves: dict[str, Chart]
    clipped: bool


def contrasts(found: Json, columns: dict[str, Column]) -> list[Contrast]:
    shown = []
    for effects in effects_in(found)[:MOST_CONTRASTS]:
        points = [point for each in effects.columns.values() for point in each["points"]]
        low, high = min(min(_ends(it)) for it in points), max(max(_ends(it)) for it in points)
        if effects.null:
            ends = min(max(low, 1 / WIDEST), 0.5), max(min(high, WIDEST), 2)
            axis = Axis.ratios(f"{effects.noun} (log scale)", *ends)
        else:
            axis = Axis.over(effects.noun, low, high)
        numbers = ((name, own) for name, own in effects.columns.items() if own["kind"] == "number")
        curves = {name: _curve(name, columns[name], own, axis, effects.null) for name, own in numbers}
        shown.append(Contrast(effects, axis, curves, clipped=low < axis.low or high > axis.high))
    return shown


def _ends(point: Json) -> tuple[float, float]:
    return (point["value"],) * 2 if point["low"] is None else (point["low"], point["high"])


def _curve(name: str, column: Column, effect: Json, axis: Axis, null: int) -> Chart:
    points = [point for point in effect["points"] if point["at"] is not None]
    xs, ys, lows, highs = map(list, zip(*((it["at"], it["value"], *_ends(it)) for it in points), strict=True))
    across = (Axis.ratios if column.scale else Axis.over)("", xs[0], xs[-1])
    return Chart(name, across, axis, [Line("", xs, ys, band=(lows, highs))], level=null)


def _curves_of(found: Json) -> dict[str, list[Json]]:
    """That of all records, whose name is empty, and then each group's."""
    return {"": found["survival"], **next(iter(found["survival_by"].values()), {})}


def survival_charts(found: Json) -> list[Chart]:
    lines = []
    for name, points in _curves_of(found).items():
        xs, ys, *band = (
            [float(key != "at"), *(it[key] for it in points)] for key in ("at", *Interval._fields)
        )
        lines.append(Line(name, xs, ys, label=name or None, band=(band[0], band[1])))
    x = Axis.over("Time", 0, found["survival"][-1]["at"])
    y = Axis.shares("Without the event", [line.band[0][-1] for line in lines if line.band])
    return [
        Chart("All records", x, y, lines[:1]),
        *(Chart(f"By {it}", x, y, lines[1:]) for it in found["survival_by"]),
    ]


def survival_rows(found: Json) -> list[list[str]]:
    """The first is the header."""
    curves = _curves_of(found)
    rows = (
        [plainly(own[0]["at"]), *(estimate(it, ".1%") for it in own)]
        for own in zip(*curves.values(), strict=True)
    )
    return [["Time", *(name or "All records" for name in curves)], *rows]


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
    return Fidelity(agreeing, *distances(replay.study.data, scorer.records, rows))


def _agreeing(pool: TablePool, rows: Records) -> float:
    near, population = list[bool](), pool.population
    histograms = pool.tally.histograms([each.grid for each in population.columns], population.labels)
    for at, target in enumerate(pool.study.positions(population.labels)):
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
    if real.outcomes is not None and rows.outcomes is not None:  # An event, or a number's band.
        last = np.r_[real.outcomes, rows.outcomes][:, -1]
        labels = (
            grouping(schema.outcome.measure, last).of(last)
            if isinstance(schema.outcome, Number)
            else last > 0
        )
    mixed = np.random.default_rng(0).permutation(len(labels))

    def distance(first: Array, second: Array | int = 0) -> Array:
        cells = first * (np.max(second) + 1) + second
        sign = np.where(np.arange(len(cells)) < len(real), 1 / len(real), -1 / len(rows))
        return np.array([np.abs(np.bincount(cells, each)).sum() / 2 for each in (sign, sign[mixed])])

    columns = {name: distance(each) for name, each in places.items()}
    groups = {
        "Single columns": list(columns.values()),
        f"Each column with the {'outcome' if schema.outcome else 'label'}": [
            distance(each, labels) for each in places.values()
        ],
        "Pairs of columns": [
            distance(*pair) for pair in combinations(list(places.values())[:MOST_PAIRED], 2)
        ],
    }
    return columns, {name: np.mean(own, 0) for name, own in groups.items() if own}
