"""Charts of each column's odds ratios."""

from dataclasses import dataclass

from dpvger.studies.schema import Column
from server.core.results import Json
from server.report.charts import Axis, Chart, Line

MOST_CONTRASTS = 3
WIDEST = 100.0  # An axis of odds ratios ends here, and at its inverse.


@dataclass(frozen=True)
class Contrast:
    """One label's odds ratios. All its columns share `axis`, and `curves` has a chart for each number."""

    label: str
    columns: dict[str, Json]
    axis: Axis
    curves: dict[str, Chart]


def contrasts(found: Json, columns: dict[str, Column]) -> list[Contrast]:
    shown = []
    for label, own in list(found["odds_ratios"].items())[:MOST_CONTRASTS]:
        points = [point for each in own.values() for point in each["points"]]
        low, high = min(point["low"] for point in points), max(point["high"] for point in points)
        axis = Axis.ratios("Odds ratio", min(max(low, 1 / WIDEST), 0.5), max(min(high, WIDEST), 2))
        curves = {
            name: _curve(name, columns[name], own[name], axis) for name in own if columns[name].values is None
        }
        shown.append(Contrast(label, own, axis, curves))
    return shown


def _curve(name: str, column: Column, effect: Json, axis: Axis) -> Chart:
    points = [point for point in effect["points"] if point["at"] is not None]
    xs, ys, lows, highs = ([point[key] for point in points] for key in ("at", "value", "low", "high"))
    across = (Axis.ratios if column.scale else Axis.over)("", xs[0], xs[-1])
    return Chart(name, across, axis, [Line("", xs, ys, band=(lows, highs))], level=1)
