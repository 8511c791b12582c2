"""Scores of predictions on real records, and 95% intervals for the sampling of those records.

They are exact, and so not private.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from dpvger.base.files import Array
from dpvger.models.model import Prediction

Json = dict[str, Any]
BINS = 15
Z = 1.96
LEAST_PROBABILITY = 1e-7  # A probability is kept so far from 0 and 1, so that it has a logit.
NEWTON_STEPS = 30


def scores(prediction: Prediction, truth: Array) -> Json:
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
            prediction.labels[at]: {"records": int((truth == at).sum()), "accuracy": rate, "auc": areas[at]}
            for at, rate in rates.items()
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


def flagged(risk: Array, happened: Array) -> tuple[Array, Array]:
    """The false and true positives at each threshold, from the highest. A site has no scikit-learn."""
    places = np.unique(-risk, return_inverse=True)[1]
    return np.bincount(places, ~happened).cumsum(), np.bincount(places, happened).cumsum()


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


class Interval(NamedTuple):
    """A value and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def normal(cls, value: float, variance: float) -> "Interval":
        half = Z * math.sqrt(variance)
        return cls(float(value), float(value - half), float(value + half))

    def within(self, least: float, most: float) -> "Interval":
        return Interval(*np.clip(self, least, most).tolist())

    def json(self) -> dict[str, float]:
        return self._asdict()


def with_intervals(prediction: Prediction, truth: Array, found: Json) -> Json:
    """`found`, which holds the `scores` of the same records, with more figures and their `intervals`.

    Those of a label set it against the rest. Those at the top are the outcome's, where there is one.
    """
    probabilities, choices, labels = prediction.probabilities, prediction.choices, {}
    influences, variance = np.zeros(len(truth)), 0.0
    for name, own in found["labels"].items():
        index = prediction.labels.index(name)
        labels[name], influence = _against_the_rest(probabilities[:, index], choices == index, truth == index)
        influences += influence / len(found["labels"])
        rate = (own["accuracy"] * own["records"] + 1) / (own["records"] + 2)
        variance += rate * (1 - rate) / own["records"] / len(found["labels"]) ** 2
    fewest = min((own["records"] for own in found["labels"].values()), default=0)
    figures = {
        "accuracy": share(found["accuracy"], len(truth)),
        "balanced_accuracy": bounded(found["balanced_accuracy"], variance, fewest),
        "auc": bounded(found["auc"], float(influences @ influences), fewest),
    }
    if (at := prediction.position) is None:
        figures |= calibration(*forecasts(probabilities, truth))
    else:
        own = labels.get(prediction.labels[at])
        figures = (own or _against_the_rest(probabilities[:, at], choices == at, truth == at)[0]) | figures
    return {
        **found,
        "outcome": prediction.outcome,
        "threshold": prediction.threshold,
        **as_json(figures),
        "labels": {name: {**found["labels"][name], **as_json(own)} for name, own in labels.items()},
    }


def as_json(figures: dict[str, Interval | None]) -> Json:
    intervals = {name: [figure.low, figure.high] for name, figure in figures.items() if figure}
    return {**{name: figure and figure.value for name, figure in figures.items()}, "intervals": intervals}


def _against_the_rest(risk: Array, chosen: Array, own: Array) -> tuple[dict[str, Interval | None], Array]:
    """The figures, and each record's influence on the AUC (DeLong, DeLong and Clarke-Pearson, 1988)."""
    rates = {
        "prevalence": own,
        "sensitivity": chosen[own],
        "specificity": ~chosen[~own],
        "ppv": own[chosen],
        "npv": ~own[~chosen],
    }
    figures = {name: share(hits.sum() / max(len(hits), 1), len(hits)) for name, hits in rates.items()}
    figures |= {"auc": None, "auprc": None, **calibration(risk, own)}
    influence, sizes = np.zeros(len(own)), (int(own.sum()), int((~own).sum()))
    if min(sizes):
        beats = placements(risk[own], risk[~own]) / sizes[1]
        beaten = 1 - placements(risk[~own], risk[own]) / sizes[0]
        area = float(beats.mean())
        influence[own], influence[~own] = (beats - area) / sizes[0], (beaten - area) / sizes[1]
        figures["auc"] = bounded(area, float(influence @ influence), min(sizes))
        false, true = flagged(risk, own)
        figures["auprc"] = share(np.diff(true, prepend=0) @ (true / (true + false)) / sizes[0], sizes[0])
    return figures, influence


def share(value: float | None, count: float) -> Interval | None:
    """Wilson's interval, which has a width even at 0 and 1."""
    if value is None or not count:
        return None
    value, pull = min(float(value), 1.0), Z**2 / count
    middle, half = value + pull / 2, math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    low, high = (middle - half) / (1 + pull), (middle + half) / (1 + pull)
    return Interval(value, min(low, value), max(high, value)).within(0, 1)


def bounded(value: float | None, variance: float, fewest: int) -> Interval | None:
    """As the share that has this variance. Where the records show none, as a share of the `fewest`."""
    spread = value and value * (1 - value)
    return share(value, float(spread / variance) if spread and variance > 1e-18 else fewest)


def calibration(risk: Array, happened: Array) -> dict[str, Interval | None]:
    """Cox's regressions of the outcome on the logit. The intercept is that at a slope of 1."""
    logits = logit(risk.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
    ones = np.ones((len(logits), 1))
    return {
        "calibration_slope": _last_weight(np.c_[ones, logits], 0 * logits, happened),
        "calibration_intercept": _last_weight(ones, logits, happened),
    }


def _last_weight(terms: Array, offset: Array, happened: Array) -> Interval | None:
    """Of a logistic regression, by Newton's method. None if it has no finite solution."""
    weights = np.zeros(terms.shape[1])
    for _ in range(NEWTON_STEPS if 0 < happened.sum() < len(happened) else 0):
        risk = expit(offset + terms @ weights)
        information = (terms.T * (risk * (1 - risk))) @ terms
        if np.linalg.eigvalsh(information)[0] < 1e-6:
            break
        covariance = np.linalg.inv(information)
        step = covariance @ ((happened - risk) @ terms)
        weights += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-5:
            # The sandwich holds where the line does not, and the usual variance where records are few.
            sandwich = np.square((happened - risk) * (terms @ covariance[-1])).sum()
            return Interval.normal(weights[-1], max(covariance[-1, -1], sandwich))
    return None
