"""Scores on one site's own test records. They are few, so their sampling error is part of every interval."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.scores import Z, score
from dpvger.models.model import Prediction
from server.core.results import Json
from server.trials.seeds import interval

RESAMPLES = 300
FEWEST = 5  # Of each of two labels. With fewer, resampling understates the error.


def resampled(metric: str, probabilities: Array, truth: Array) -> Array:
    """The score, then that of each bootstrap resample; NaN where there is none. All methods share them."""
    counts = np.bincount(truth)
    enough = (counts >= FEWEST).sum() >= 2 or (metric == "accuracy" and len(truth) >= 2 * FEWEST)
    rows: list[Array] = [np.arange(len(truth))]
    if enough:
        rows += list(np.random.default_rng(0).integers(len(truth), size=(RESAMPLES, len(truth))))
    whole = Prediction(tuple(map(str, range(probabilities.shape[1]))), probabilities)
    return np.array([score(metric, whole.take(each), truth[each]) for each in rows], float)


def with_sampling_error(seeds: Sequence[Array]) -> Json:
    """An interval over seeds, widened in quadrature by the records' own. Each seed is from `resampled`.

    Seeds may share their test records, so more of them do not narrow that part.
    """
    found = interval([None if math.isnan(each[0]) else float(each[0]) for each in seeds])
    if found["margin"] is None or min(map(len, seeds)) == 1:
        return {**found, "margin": None}
    error = math.sqrt(fmean(np.nanvar(each[1:]) for each in seeds))
    return {**found, "margin": math.hypot(found["margin"], Z * error)}
