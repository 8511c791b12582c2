"""The charts of the private scores, which come from releases alone."""

from collections.abc import Sequence
from dataclasses import replace

from server.core.results import Json
from server.report.charts import Axis, Chart, Line


def charts(scores: Json | None) -> list[tuple[Chart, str]]:
    """With their captions. A point that is too noisy is left out, and so is a chart with under two others."""
    if not scores:
        return []
    found = []
    if line := _line(scores["roc"], "false", "true", ends=True):
        x, y = Axis.shares("False positives"), Axis.shares("True positives")
        caption = "A smooth curve through the bins. The dashed line is chance."
        found.append((Chart("ROC", x, y, [replace(line, dots=False)], diagonal=True), caption))
    if line := _line(scores["calibration"], "forecast", "observed"):
        top = min(1.2 * max(*line.xs, *line.ys, 0.02), 1)
        x, y = (Axis.over(it, 0, top, ".0%", 0.01) for it in ("Probability given", "Share that came true"))
        caption = "On the dashed line, a probability can be taken at face value."
        found.append((Chart("Calibration", x, y, [line], diagonal=True), caption))
    if line := _line(scores["net_benefit"], "threshold", "model"):
        found.append(_benefit(replace(line, dots=False), scores["net_benefit"]))
    for key, name, form in (("auc", "AUC", ".1f"), ("accuracy", "Accuracy", ".0%")):
        if line := _line(scores["rounds"], "round", key):
            x = Axis.over("Round", line.xs[0], line.xs[-1], ",.0f", least_step=1)
            y = Axis.over(name, max(min(0.6, *line.ys) - 0.1, 0), 1, form)
            found.append((Chart(f"{name} by round", x, y, [line]), "Of the model that the sites then held."))
    return found


def _line(points: Sequence[Json], x: str, y: str, ends: bool = False) -> Line | None:
    rows = [(it[x], it[y]["value"], it[y]["low"], it[y]["high"]) for it in points if it[y]["conclusive"]]
    if len(rows) < 2:
        return None
    xs, ys, low, high = zip(*([(0,) * 4, *rows, (1,) * 4] if ends else rows), strict=True)
    return Line("The model", xs, ys, dots=len(xs) <= 40, band=(low, high))


def _benefit(line: Line, points: Sequence[Json]) -> tuple[Chart, str]:
    top = 1.2 * max(0.001, *line.ys, points[0]["all"])
    shown = [each for each in points if each["all"] >= -top / 4]
    everyone = Line("Acting on all", [it["threshold"] for it in shown], [it["all"] for it in shown])
    x = Axis.over("Threshold", 0, points[-1]["threshold"], ".0%", 0.01)
    chart = Chart("Net benefit", x, Axis.over("Net benefit", -top / 4, top), [line, everyone], level=0)
    return (
        chart,
        "True positives per record, less false ones at the threshold's odds. Acting on none gives 0.",
    )
