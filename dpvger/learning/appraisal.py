"""The scores by which a clinical model is judged, with 95% intervals for the sampling of the test records.

Like all scores on real records, they are exact and so not private.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from dpvger.base.files import Array
from dpvger.learning.metrics import forecasts, placements
from dpvger.learning.model import Prediction

Z = 1.96
LEAST_PROBABILITY = 1e-7  # A probability is kept so far from 0 and 1, so that it has a logit.
NEWTON_STEPS = 30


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


def appraisal(prediction: Prediction, truth: Array, found: dict[str, Any]) -> dict[str, Any]:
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
        "balanced_accuracy": _bounded(found["balanced_accuracy"], variance, fewest),
        "auc": _bounded(found["auc"], float(influences @ influences), fewest),
    }
    if prediction.outcome is None:
        figures |= calibration(*forecasts(probabilities, truth))
    else:
        index = prediction.labels.index(prediction.outcome)
        own = (
            labels.get(prediction.outcome)
            or _against_the_rest(probabilities[:, index], choices == index, truth == index)[0]
        )
        figures = own | figures
    return {
        **found,
        "outcome": prediction.outcome,
        "threshold": prediction.threshold,
        **_as_json(figures),
        "labels": {name: {**found["labels"][name], **_as_json(own)} for name, own in labels.items()},
    }


def _as_json(figures: dict[str, Interval | None]) -> dict[str, Any]:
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
        figures["auc"] = _bounded(area, float(influence @ influence), min(sizes))
        groups = np.unique(-risk, return_inverse=True)[1]
        hits = np.bincount(groups, own)
        figures["auprc"] = share(hits @ (hits.cumsum() / np.bincount(groups).cumsum()) / sizes[0], sizes[0])
    return figures, influence


def share(value: float | None, count: float) -> Interval | None:
    """Wilson's interval, which has a width even at 0 and 1."""
    if value is None or not count:
        return None
    value, pull = min(float(value), 1.0), Z**2 / count
    middle, half = value + pull / 2, math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return Interval(
        value,
        min(max((middle - half) / (1 + pull), 0.0), value),
        max(min((middle + half) / (1 + pull), 1.0), value),
    )


def _bounded(value: float | None, variance: float, fewest: int) -> Interval | None:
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
