"""Scores of predictions on real records. They are exact, and so not private."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.model import Prediction

BINS = 15


def scores(prediction: Prediction, truth: Array) -> dict[str, Any]:
    """Fractions, or None where the records do not define one. `truth` holds positions in the labels."""
    probabilities = prediction.probabilities
    right = prediction.choices == truth
    labels = {
        name: {
            "records": int(own.sum()),
            "accuracy": _mean(right[own]),
            "auc": auc(probabilities[:, index], own),
        }
        for index, name in enumerate(prediction.labels)
        if (own := truth == index).any()
    }
    return {
        "records": len(truth),
        "accuracy": _mean(right),
        "balanced_accuracy": _mean([each["accuracy"] for each in labels.values()]),
        "auc": _mean([each["auc"] for each in labels.values() if each["auc"] is not None]),
        "ece": calibration_error(probabilities, truth),
        "brier": brier(probabilities, truth),
        "labels": labels,
    }


def auc(score: Array, positive: Array) -> float | None:
    """The chance that a positive record outscores a negative one, ties counting half."""
    own, others = score[positive], np.sort(score[~positive])
    if not len(own) or not len(others):
        return None
    return float((others.searchsorted(own) + others.searchsorted(own, "right")).mean() / (2 * len(others)))


def forecasts(probabilities: Array, truth: Array) -> tuple[Array, Array]:
    """What calibration judges: with two labels the second one's probability, else the top label's."""
    if probabilities.shape[1] == 2:
        return probabilities[:, 1], truth == 1
    return probabilities.max(1), probabilities.argmax(1) == truth


def calibration_error(probabilities: Array, truth: Array) -> float | None:
    """The expected gap between forecast and outcome, over equal bins."""
    if not len(truth):
        return None
    forecast, outcome = forecasts(probabilities, truth)
    bins = np.minimum((forecast * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, forecast - outcome)).sum() / len(truth))


def brier(probabilities: Array, truth: Array) -> float | None:
    """Squared error summed over labels; halved for two labels, as is usual."""
    errors = np.square(probabilities - (truth[:, None] == np.arange(probabilities.shape[1]))).sum(1)
    return _mean(errors / 2 if probabilities.shape[1] == 2 else errors)


def forgetting(history: Sequence[dict[str, float]]) -> float:
    """Each label's best accuracy in an earlier round less its last, at least 0, averaged over labels."""
    *earlier, last = history or [{}]
    drops = [
        max(0.0, max(past) - now)
        for label, now in last.items()
        if (past := [each[label] for each in earlier if label in each])
    ]
    return _mean(drops) or 0.0


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None
