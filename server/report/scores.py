"""Charts and tables of scores: exact ones from test records, and the sites' private ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from dpvger.base.files import Array
from dpvger.models.model import Prediction
from dpvger.models.outcome_scores import c_index, risk_by
from dpvger.models.scores import BINS, Interval, auc, flagged, forecasts, share
from dpvger.studies.schema import Column, Number, Schema, Survival
from server.core.results import Json
from server.core.scoring import Scorer
from server.report.charts import MOST_LINES, Axis, Chart, Line
from server.report.figures import decimal, private_headline, titled

MOST_COLUMNS = 24  # As many as fit across a printed page.
MOST_MISTAKES = 5
BANDS = 5
FEWEST = 10  # Of each outcome, for an AUC.
FEWEST_IN_BIN = 10
REFERRED = 0.1
ROC_POINTS = 400


@dataclass(frozen=True)
class Memory:
    """One label's accuracy in each round shown, and its drop from its best round to the last."""

    accuracies: list[float | None]
    drop: float


@dataclass(frozen=True)
class ForgettingMap:
    rounds: list[int]
    labels: dict[str, Memory]


def forgetting_map(rounds: Sequence[Json], labels: Sequence[str]) -> ForgettingMap | None:
    """A long run shows evenly spaced rounds that end with the last. Drops count every round."""
    step = max(1, math.ceil(len(rounds) / MOST_COLUMNS))
    shown = slice((len(rounds) - 1) % step, None, step)
    memories = {}
    for label in labels:
        history = [each.get("labels", {}).get(label, {}).get("accuracy") for each in rounds]
        if known := [accuracy for accuracy in history if accuracy is not None]:
            memories[label] = Memory(history[shown], max(known) - known[-1])
    return ForgettingMap([each["round"] for each in rounds[shown]], memories) if memories else None


@dataclass(frozen=True)
class Confusion:
    """`counts[i][j]` records of `labels[i]` were called `labels[j]`, out of `totals[i]`.

    `omitted` labels had fewer mistakes than those shown. `mistakes` holds (true, predicted, records).
    """

    labels: list[str]
    counts: list[list[int]]
    totals: list[int]
    omitted: int
    mistakes: list[tuple[str, str, int]]


def confusion(prediction: Prediction, truth: Array) -> Confusion:
    names, size = prediction.labels, len(prediction.labels)
    counts = np.bincount(truth * size + prediction.choices, minlength=size**2).reshape(size, size)
    wrong = counts - np.diag(counts.diagonal())
    present = np.flatnonzero(counts.sum(0) + counts.sum(1))
    worst = np.argsort(-(wrong.sum(0) + wrong.sum(1))[present], kind="stable")
    shown = np.sort(present[worst[:MOST_COLUMNS]])
    commonest = (divmod(cell, size) for cell in np.argsort(-wrong, None, kind="stable")[:MOST_MISTAKES])
    return Confusion(
        labels=[names[index] for index in shown],
        counts=counts[np.ix_(shown, shown)].tolist(),
        totals=counts.sum(1)[shown].tolist(),
        omitted=len(present) - len(shown),
        mistakes=[(names[i], names[j], int(wrong[i, j])) for i, j in commonest if wrong[i, j]],
    )


@dataclass(frozen=True)
class Grouping:
    """The last of `names` is for a missing value. `edges` are a number's, each the top of its band."""

    names: list[str]
    edges: Array | None = None

    def of(self, cells: Array) -> Array:
        places = cells if self.edges is None else np.searchsorted(self.edges, cells)
        return np.where(np.isnan(cells), len(self.names) - 1, places).astype(int)


def grouping(column: Column, cells: Array) -> Grouping:
    """Bands hold about equal numbers of `cells`. The values after a heap of equal ones get bands too."""
    if column.categories:
        return Grouping([*column.categories, "missing"])
    rest, edges = np.sort(cells[~np.isnan(cells)]), []
    for left in range(BANDS, 1, -1):
        if len(rest) and (edge := np.float32(f"{rest[len(rest) // left]:.4g}")) < rest[-1]:
            edges.append(edge)
            rest = rest[rest > edge]
    ends = np.unique(np.array(edges, np.float32))
    if not len(ends):
        return Grouping(["any", "missing"], ends)
    middle = (f"over {low:g} to {high:g}" for low, high in pairwise(ends))
    return Grouping([f"up to {ends[0]:g}", *middle, f"over {ends[-1]:g}", "missing"], ends)


@dataclass(frozen=True)
class Observed:
    """`observed` is a group's risk or mean with its interval, and `score` its AUC, C-index or error."""

    column: str
    name: str
    records: int
    observed: Interval
    predicted: float
    score: float | None

    @property
    def miss(self) -> float:
        """How far the prediction lies outside the interval."""
        return max(self.observed.low - self.predicted, self.predicted - self.observed.high, 0)


def observed(schema: Schema, values: Array, given: Array, happened: Array) -> list[Observed]:
    """`given` are risks or predicted numbers. `happened` is a mask, or else the records' `outcomes`."""
    found = []
    for (name, column), cells in zip(schema.columns.items(), values.T, strict=True):
        groups = grouping(column, cells)
        places = groups.of(cells)
        for place in np.unique(places):
            rows = places == place
            figures = _judged(schema.outcome, given[rows], happened[rows])
            found.append(Observed(name, groups.names[place], int(rows.sum()), *figures))
    return found


def _judged(
    outcome: Survival | Number | None, given: Array, own: Array
) -> tuple[Interval, float, float | None]:
    if isinstance(outcome, Survival):
        ranked = c_index(given, own) if own[:, 1].sum() >= FEWEST else None
        return risk_by(own, outcome.horizon), float(given.mean()), ranked and ranked.value
    if outcome:
        scaled, back = (np.log, np.exp) if outcome.scale else (np.array, np.array)
        truth, given = scaled(own[:, 0].astype(float)), scaled(given)
        mean = Interval.normal(truth.mean(), truth.var(ddof=1) / len(own) if len(own) > 1 else math.inf)
        mean = Interval(*back(mean).tolist()).within(outcome.min, outcome.max)
        return mean, float(back(given.mean())), math.sqrt(np.mean((truth - given) ** 2))
    rate = share(own.mean(), len(own))
    assert rate is not None
    return rate, float(given.mean()), auc(given, own) if FEWEST <= own.sum() <= len(own) - FEWEST else None


@dataclass(frozen=True)
class Tested:
    """`after_referral` is the accuracy once the most uncertain tenth has gone to a person.

    `precision` and `groups` are of `label`: the outcome, or else the rarest.
    """

    confusion: Confusion
    roc: Chart
    calibration: Chart
    referral: Chart
    after_referral: float
    label: str
    precision: Chart
    groups: list[Observed]


def accuracy_by_round(rounds: Sequence[Json]) -> Chart | None:
    """A step for each new model, or new label. A class leads with its AUC where there is an outcome."""
    last = rounds[-1] if rounds else {}
    keys = ["auc"] if last.get("outcome") and last["auc"] is not None else ["accuracy", "balanced_accuracy"]
    keys = [key for key in ("c_index", "r2") if key in last] or keys
    if not (scored := [each for each in rounds if each.get(keys[0]) is not None]):
        return None
    new = [next(own) for _, own in groupby(scored, lambda each: (each.get("releases"), each[keys[0]]))]
    lines = [
        Line(name, [it["round"] for it in new], [it[key] for it in new], dots=len(new) <= 40, steps=True)
        for name, key in zip(("All records", "Labels weighted equally"), keys, strict=False)
    ]
    title, values = titled(keys[0]), [value for line in lines for value in line.ys]
    least = min(0.0 if keys == ["r2"] else 0.5, *values)
    y = Axis.shares(title, values) if keys[1:] else Axis.over(title, least, min(max(values) + 0.1, 1))
    return Chart(
        f"{title} by round", Axis.over("Round", new[0]["round"], last["round"], whole=True), y, lines
    )


def tested(scorer: Scorer, labels: Sequence[str]) -> Tested | None:
    """Over the test records of `labels`; None if there are none, or no model was scored."""
    every = scorer.prediction.labels
    rows = np.isin(scorer.truth, [every.index(label) for label in labels])
    if not rows.any() or len(scorer.prediction.probabilities) != len(rows):
        return None
    prediction, truth = scorer.prediction.take(rows), scorer.truth[rows]
    shares = np.linspace(0, 0.5, 51)
    kept = accuracy_after_referral(prediction, truth, shares).tolist()
    x, y = Axis.over("Cases referred to a person", 0, 0.5, "%"), Axis.shares("Accuracy on the rest", kept)
    present, sizes = np.unique(truth, return_counts=True)
    index = present[sizes.argmin()] if prediction.position is None else prediction.position
    risk, happened, study = prediction.probabilities[:, index], truth == index, scorer.study
    by_column = study.data.columns and study.encoder.kind != "vectors"
    return Tested(
        confusion(prediction, truth),
        _roc(prediction, truth),
        _calibration(prediction, truth),
        Chart("Referring uncertain cases", x, y, [Line("", shares.tolist(), kept)]),
        float(accuracy_after_referral(prediction, truth, np.array([REFERRED]))[0]),
        every[index],
        _precision(risk, happened),
        observed(study.data, scorer.records.values[rows], risk, happened) if by_column else [],
    )


@dataclass(frozen=True)
class Forecasts:
    """What `Tested` is for a time to an event or a number."""

    calibration: Chart
    groups: list[Observed]


def forecasts_tested(scorer: Scorer, final: Json) -> Forecasts | None:
    schema, records = scorer.study.data, scorer.records
    if not final.get("calibration") or records.outcomes is None or len(scorer.forecast) != len(records):
        return None
    xs, ys, lows, highs = (
        [it[key] for it in final["calibration"]] for key in ("predicted", *Interval._fields)
    )
    ends, titles = (min(*xs, *lows), max(*xs, *highs)), ("Predicted", "Observed")
    if isinstance(schema.outcome, Number):
        x, y = ((Axis.ratios if schema.outcome.scale else Axis.over)(title, *ends) for title in titles)
    else:
        x, y = (Axis.over(f"{title} risk", 0, min(1.1 * max(*xs, *ys, 0.05), 1), "%") for title in titles)
    chart = Chart("Calibration", x, y, [Line("", xs, ys, dots=True, band=(lows, highs))], diagonal=True)
    return Forecasts(chart, observed(schema, records.values, scorer.forecast, records.outcomes))


def accuracy_after_referral(prediction: Prediction, truth: Array, shares: Array) -> Array:
    """On the cases that are left when each of `shares` is taken away, the most uncertain first."""
    right = (prediction.choices == truth)[np.argsort(prediction.uncertainty, kind="stable")]
    kept = len(truth) - (shares * len(truth) + 1e-9).astype(int)
    accuracy: Array = right.cumsum()[kept - 1] / kept
    return accuracy


def _roc(prediction: Prediction, truth: Array) -> Chart:
    """Each label against the rest, the weakest first. Of two labels, the outcome stands for both."""
    scores, at = prediction.probabilities, prediction.position
    indices = [at] if at is not None and len(prediction.labels) == 2 else np.unique(truth).tolist()
    areas = {i: area for i in indices if (area := auc(scores[:, i], truth == i)) is not None}
    lines = []
    for index in sorted(areas, key=areas.__getitem__)[:MOST_LINES]:
        false, true = (np.r_[0, each / each[-1]] for each in flagged(scores[:, index], truth == index))
        even = np.searchsorted(false + true, np.linspace(0, 2 - 1e-9, ROC_POINTS))
        name = f"{prediction.labels[index]} ({decimal(areas[index])})"
        lines.append(Line(name, false[even].tolist(), true[even].tolist(), label=prediction.labels[index]))
    return Chart("ROC", Axis.shares("False positives"), Axis.shares("True positives"), lines, diagonal=True)


def _precision(risk: Array, happened: Array) -> Chart:
    lines = []
    if happened.any():
        false, true = flagged(risk, happened)
        precision, recall = true / (true + false), true / true[-1]
        even = np.searchsorted(recall, np.linspace(1e-9, 1, ROC_POINTS))
        lines.append(Line("", recall[even].tolist(), precision[even].tolist()))
    x, y = Axis.shares("Sensitivity"), Axis.shares("Positive predictive value")
    return Chart("Precision and recall", x, y, lines, level=float(happened.mean()))


def _calibration(prediction: Prediction, truth: Array) -> Chart:
    """The axes end above the highest bin, as a rare outcome's would all lie in one corner."""
    forecast, outcome = forecasts(prediction.probabilities, truth)
    if (index := prediction.position) is not None:
        forecast, outcome = prediction.probabilities[:, index], truth == index
    top = max(np.sort(forecast)[-FEWEST_IN_BIN:][0], 1e-3)
    bins = np.minimum((forecast / top * BINS).astype(int), BINS - 1)
    sizes = np.bincount(bins)
    full = sizes >= min(FEWEST_IN_BIN, sizes.max())
    xs, ys = ((np.bincount(bins, values)[full] / sizes[full]).tolist() for values in (forecast, outcome))
    _, lows, highs = zip(*filter(None, map(share, ys, sizes[full])), strict=True)
    end = min(1.1 * max(*xs, *ys, 0.05), 1)
    x, y = (Axis.over(title, 0, end, "%") for title in ("Probability given", "Share that came true"))
    return Chart("Calibration", x, y, [Line("", xs, ys, dots=True, band=(lows, highs))], diagonal=True)


def private_charts(scores: Json | None) -> list[tuple[Chart, str]]:
    """With their captions. A point that is too noisy is left out, and so is a chart with under two others."""
    if not scores:
        return []
    found = []
    if line := _line(scores.get("roc", ()), "false", "true", ends=True):
        x, y = Axis.shares("False positives"), Axis.shares("True positives")
        caption = "A smooth curve through the bins. The dashed line is chance."
        found.append((Chart("ROC", x, y, [replace(line, dots=False)], diagonal=True), caption))
    if line := _line(scores.get("calibration", ()), "forecast", "observed"):
        top = min(1.2 * max(*line.xs, *line.ys, 0.02), 1)
        x, y = (Axis.over(it, 0, top, "%") for it in ("Probability given", "Share that came true"))
        caption = "On the dashed line, a probability can be taken at face value."
        found.append((Chart("Calibration", x, y, [line], diagonal=True), caption))
    if line := _line(scores.get("net_benefit", ()), "threshold", "model"):
        found.append(_benefit(replace(line, dots=False), scores["net_benefit"]))
    for key in private_headline(scores):
        if line := _line(scores["rounds"], "round", key):
            x, name = Axis.over("Round", line.xs[0], line.xs[-1], whole=True), titled(key)
            least = min(0, *line.ys) if key == "r2" else max(min(0.6, *line.ys) - 0.1, 0)
            y = Axis.over(name, least, 1, "%" * (key == "accuracy"))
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
    x = Axis.over("Threshold", 0, points[-1]["threshold"], "%")
    chart = Chart("Net benefit", x, Axis.over("Net benefit", -top / 4, top), [line, everyone], level=0)
    caption = "True positives per record, less false ones at the threshold's odds. Acting on none gives 0."
    return chart, caption
