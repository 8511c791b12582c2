"""Scores of predictions on real records. They are exact, and so not private."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.model import Prediction

BINS = 15


def scores(prediction: Prediction, truth: Array) -> dict[str, Any]:
    """Fractions, or None where the records do not define one. `truth` holds positions in the labels."""
    rates, areas = _recalls(prediction, truth), _areas(prediction, truth)
    return {
        "records": len(truth),
        "accuracy": score("accuracy", prediction, truth),
        "balanced_accuracy": _average_known(rates.values()),
        "auc": _average_known(areas.values()),
        "ece": calibration_error(prediction.probabilities, truth),
        "brier": brier(prediction.probabilities, truth),
        "labels": {
            prediction.labels[at]: {
                "records": int((truth == at).sum()),
                "accuracy": rates[at],
                "auc": areas[at],
            }
            for at in rates
        },
    }


def score(metric: str, prediction: Prediction, truth: Array) -> float | None:
    """Only `accuracy`, `balanced_accuracy` or `auc`, of `scores`."""
    if metric == "accuracy":
        return _average(prediction.choices == truth)
    return _average_known((_areas if metric == "auc" else _recalls)(prediction, truth).values())


def _recalls(prediction: Prediction, truth: Array) -> dict[int, float | None]:
    choices = prediction.choices
    return {at: _average(choices[truth == at] == at) for at in _present(prediction, truth)}


def _areas(prediction: Prediction, truth: Array) -> dict[int, float | None]:
    return {at: auc(prediction.probabilities[:, at], truth == at) for at in _present(prediction, truth)}


def _present(prediction: Prediction, truth: Array) -> list[int]:
    return [at for at in range(len(prediction.labels)) if at in truth]


def auc(score: Array, positive: Array) -> float | None:
    """The chance that a positive record outscores a negative one, ties counting half."""
    own, others = score[positive], score[~positive]
    return float(placements(own, others).mean() / len(others)) if len(own) and len(others) else None


def placements(own: Array, others: Array) -> Array:
    """How many of `others` each of `own` is above, ties counting half."""
    others = np.sort(others)
    counts: Array = (others.searchsorted(own) + others.searchsorted(own, "right")) / 2
    return counts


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
    return _average(errors / 2 if probabilities.shape[1] == 2 else errors)


def forgetting(history: Sequence[dict[str, float]]) -> float:
    """Each label's best accuracy in an earlier round less its last, at least 0, averaged over labels."""
    *earlier, last = history or [{}]
    drops = [
        max(0.0, max(past) - now)
        for label, now in last.items()
        if (past := [each[label] for each in earlier if label in each])
    ]
    return _average_known(drops) or 0.0


def _average_known(values: Iterable[float | None]) -> float | None:
    return _average(np.array([each for each in values if each is not None]))


def _average(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
