"""Scores from noisy histograms, for many draws of the counts at once. The first axis runs over draws."""

import numpy as np

from dpvger.base.files import Array
from server.core.findings.smoothing import Smoother

Measures = dict[str, Array]
FALSE_RATES = np.array([0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])


def ratio(part: Array, whole: Array) -> Array:
    """Noise can take a count below 1, where it would turn a share's sign."""
    share: Array = part / whole.clip(min=1)
    return share


def ranking(smoother: Smoother, masses: Array) -> Measures:
    """The AUC of all models' predictions together, and the rate of true positives at each of FALSE_RATES."""
    order = np.argsort(-smoother.chances, axis=None)
    flat = masses.reshape(len(masses), 2, -1)[..., order]
    shares = ratio(flat, flat.sum(2, keepdims=True))
    false, true = shares.cumsum(2).swapaxes(0, 1)
    roc = [np.interp(FALSE_RATES, np.maximum.accumulate(x), y) for x, y in zip(false, true, strict=True)]
    return {"auc": (shares[:, 0] * (true - shares[:, 1] / 2)).sum(1), "roc": np.array(roc)}


def of_two_labels(smoother: Smoother, masses: Array, cuts: Array, thresholds: Array) -> Measures:
    """`cuts` holds, for each model, the probability over which it predicts the second label."""
    chances, negatives, positives = smoother.chances, masses[:, 0], masses[:, 1]
    both, called = negatives + positives, chances > cuts[:, None, None]
    records, cases = both.sum((1, 2, 3)), positives.sum((1, 2, 3))
    right = np.tensordot(positives, called, 3) + np.tensordot(negatives, ~called, 3)
    squares = np.tensordot(positives, (1 - chances) ** 2, 3) + np.tensordot(negatives, chances**2, 3)
    treated = chances[..., None] >= thresholds
    harm = np.tensordot(negatives, treated, 3) * thresholds / (1 - thresholds)
    binned = smoother.bin_of[..., None] == np.arange(smoother.bin_of.max() + 1)
    sizes, expected, observed = (
        np.tensordot(it.sum(3), binned, 2) for it in (both, both * chances, positives)
    )
    return {
        "accuracy": ratio(right, records),
        "brier": ratio(squares, records),
        "prevalence": ratio(cases, records),
        "net_benefit": ratio(np.tensordot(positives, treated, 3) - harm, records[:, None]),
        **_calibration(sizes, expected, observed),
    }


def of_many_labels(wrong: Array, right: Array, middles: Array) -> Measures:
    """The counts run over draws, models and bins of confidence; `middles` over the last two."""
    both = wrong + right
    return {
        "accuracy": ratio(right.sum((1, 2)), both.sum((1, 2))),
        **_calibration(both.sum(1), (both * middles).sum(1), right.sum(1)),
    }


def _calibration(sizes: Array, expected: Array, observed: Array) -> Measures:
    return {
        "sizes": sizes,
        "forecast": ratio(expected, sizes),
        "observed": ratio(observed, sizes),
        "gaps": ratio(observed - expected, sizes.sum(1, keepdims=True)),
    }
