"""The figures that come from real test records, and so are not private."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.appraisal import share
from dpvger.learning.metrics import BINS, auc, forecasts
from dpvger.learning.model import Prediction
from server.core.results import Json
from server.core.scoring import Scorer
from server.report.charts import MOST_LINES, Axis, Chart, Line
from server.report.grids import Confusion, confusion
from server.report.groups import Observed, observed

FEWEST_IN_BIN = 10
REFERRED = 0.1
ROC_POINTS = 400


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
    scored = [each for each in rounds if each.get("accuracy") is not None]
    if not scored:
        return None
    if scored[-1].get("outcome") and (ranked := [each for each in scored if each["auc"] is not None]):
        numbers, areas = ([each[key] for each in ranked] for key in ("round", "auc"))
        x = Axis.over("Round", numbers[0], numbers[-1], ",.0f", least_step=1)
        y = Axis.over("AUC", min(0.5, *areas), 1)
        return Chart("AUC by round", x, y, [Line("All records", numbers, areas, dots=len(ranked) <= 40)])
    numbers = [each["round"] for each in scored]
    lines = [
        Line(name, numbers, [each[key] for each in scored], dots=len(scored) <= 40)
        for name, key in (("All records", "accuracy"), ("Labels weighted equally", "balanced_accuracy"))
    ]
    x = Axis.over("Round", numbers[0], numbers[-1], ",.0f", least_step=1)
    return Chart("Accuracy by round", x, Axis.shares("Accuracy", [*lines[0].ys, *lines[1].ys]), lines)


def tested(scorer: Scorer, labels: Sequence[str]) -> Tested | None:
    """Over the test records of `labels`; None if there are none, or no model was scored."""
    every = scorer.prediction.labels
    rows = np.isin(scorer.truth, [every.index(label) for label in labels])
    if not rows.any() or len(scorer.prediction.probabilities) != len(rows):
        return None
    prediction, truth = scorer.prediction.take(rows), scorer.truth[rows]
    shares = np.linspace(0, 0.5, 51)
    kept = accuracy_after_referral(prediction, truth, shares).tolist()
    x, y = Axis.over("Cases referred to a person", 0, 0.5, ".0%"), Axis.shares("Accuracy on the rest", kept)
    present, sizes = np.unique(truth, return_counts=True)
    index = every.index(prediction.outcome) if prediction.outcome else present[sizes.argmin()]
    chance, happened, study = prediction.probabilities[:, index], truth == index, scorer.study
    by_column = study.data.columns and study.encoder.kind != "vectors"
    return Tested(
        confusion(prediction, truth),
        _roc(prediction, truth),
        _calibration(prediction, truth),
        Chart("Referring uncertain cases", x, y, [Line("", shares.tolist(), kept)]),
        float(accuracy_after_referral(prediction, truth, np.array([REFERRED]))[0]),
        every[index],
        _precision(chance, happened),
        observed(study.data, scorer.values[rows], chance, happened) if by_column else [],
    )


def accuracy_after_referral(prediction: Prediction, truth: Array, shares: Array) -> Array:
    """On the cases that are left when each of `shares` is taken away, the most uncertain first."""
    right = (prediction.choices == truth)[np.argsort(prediction.uncertainty, kind="stable")]
    kept = len(truth) - (shares * len(truth) + 1e-9).astype(int)
    accuracy: Array = right.cumsum()[kept - 1] / kept
    return accuracy


def roc_points(score: Array, positive: Array) -> tuple[Array, Array]:
    """The rates of false and of true positives at each distinct threshold, from (0, 0) to (1, 1)."""
    groups = np.unique(-score, return_inverse=True)[1]
    false, true = (np.r_[0, np.bincount(groups, own).cumsum() / own.sum()] for own in (~positive, positive))
    return false, true


def _roc(prediction: Prediction, truth: Array) -> Chart:
    """Each label against the rest, the weakest first. Of two labels, the outcome stands for both."""
    scores = prediction.probabilities
    indices = (
        [prediction.labels.index(prediction.outcome)]
        if prediction.outcome and len(prediction.labels) == 2
        else np.unique(truth).tolist()
    )
    areas = {i: area for i in indices if (area := auc(scores[:, i], truth == i)) is not None}
    lines = []
    for index in sorted(areas, key=areas.__getitem__)[:MOST_LINES]:
        false, true = roc_points(scores[:, index], truth == index)
        even = np.searchsorted(false + true, np.linspace(0, 2 - 1e-9, ROC_POINTS))
        name = f"{prediction.labels[index]} ({areas[index]:.3f})"
        lines.append(Line(name, false[even].tolist(), true[even].tolist(), label=prediction.labels[index]))
    return Chart("ROC", Axis.shares("False positives"), Axis.shares("True positives"), lines, diagonal=True)


def _precision(chance: Array, happened: Array) -> Chart:
    groups = np.unique(-chance, return_inverse=True)[1]
    hits, called = np.bincount(groups, happened).cumsum(), np.bincount(groups).cumsum()
    even = np.searchsorted(hits, np.linspace(min(1, hits[-1]), hits[-1], ROC_POINTS))
    line = Line("", (hits / max(hits[-1], 1))[even].tolist(), (hits / called)[even].tolist())
    x, y = Axis.shares("Sensitivity"), Axis.shares("Positive predictive value")
    return Chart("Precision and recall", x, y, [line], level=float(happened.mean()))


def _calibration(prediction: Prediction, truth: Array) -> Chart:
    """The axes end above the highest bin, as a rare outcome's would all lie in one corner."""
    forecast, outcome = forecasts(prediction.probabilities, truth)
    if prediction.outcome:
        index = prediction.labels.index(prediction.outcome)
        forecast, outcome = prediction.probabilities[:, index], truth == index
    top = max(np.sort(forecast)[-FEWEST_IN_BIN:][0], 1e-3)
    bins = np.minimum((forecast / top * BINS).astype(int), BINS - 1)
    sizes = np.bincount(bins)
    full = sizes >= min(FEWEST_IN_BIN, sizes.max())
    xs, ys = ((np.bincount(bins, values)[full] / sizes[full]).tolist() for values in (forecast, outcome))
    _, lows, highs = zip(*filter(None, map(share, ys, sizes[full])), strict=True)
    end = min(1.1 * max(*xs, *ys, 0.05), 1)
    x, y = (Axis.over(title, 0, end, ".0%") for title in ("Probability given", "Share that came true"))
    return Chart("Calibration", x, y, [Line("", xs, ys, dots=True, band=(lows, highs))], diagonal=True)
