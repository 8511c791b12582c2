"""Compares each export with the cohort that the server has published, and with the model that the site holds.

It runs in a child process. A finding is an alert for the site's own operator, and never leaves the site or
holds back an export. The server picks what is compared against, so each threshold is wide, and drawn in
secret for each export.
"""

import json
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base.devices import bounded_time
from dpvger.base.disk import read_limited
from dpvger.base.files import MODEL_FILE, Array
from dpvger.federation.protocol import REFERENCE_BYTES, REFERENCE_FILE
from dpvger.measure.job import MAX_MODEL_BYTES, held_model
from dpvger.models.families import Times, family_of
from dpvger.models.model import Model, parse_model
from dpvger.models.outcome_scores import c_index
from dpvger.models.scores import auc
from dpvger.studies.records import Records
from dpvger.studies.schema import EVERYONE, Column, Number
from dpvger.studies.study import Study

# The ranges that thresholds are drawn from: a shift of the median in the export's own standard deviations, a
# ratio of medians, and the model's AUC. Each applies beyond the published interval and three standard errors.
SHIFT, RATIO, AUC = (1.5, 2.0), (2.5, 3.5), (0.40, 0.47)
EVENTS = (4.0, 6.0)  # Likewise, a ratio of events to those that the model expects in the time at risk.
LEAST_ROWS, LEAST_VALUES = 20, 5


def differences(folder: Path, study: Study, records: Records) -> list[str]:
    """They quote column names and rounded medians, and no text of the server's."""
    found: list[str] = []
    for check in (_unlike_cohort, _unlike_model) if len(records) >= LEAST_ROWS else ():
        with suppress(Exception), bounded_time():  # The server's files may be missing, or hostile.
            found += check(folder, study, records)
    return found


def _unlike_cohort(folder: Path, study: Study, records: Records) -> Iterator[str]:
    """By medians, whose intervals wide bounds do not widen, and by label, as a rare one's is wide anyway."""
    published = json.loads(read_limited(folder / REFERENCE_FILE, REFERENCE_BYTES))
    columns, rows = dict(study.data.columns), records.values
    if isinstance(outcome := study.data.outcome, Number) and records.outcomes is not None:
        columns[outcome.column], rows = outcome.measure, np.c_[rows, records.outcomes]
        published[EVERYONE]["columns"][outcome.column] = published[EVERYONE]["outcome"]
    for (name, column), cells in zip(columns.items(), rows.T, strict=True):
        for index, label in enumerate(study.labels):
            values = cells[(records.labels == index) & ~np.isnan(cells)].astype(float)
            usual = published[label]["columns"][name].get("median") if label in published else None
            enough = len(values) >= LEAST_ROWS and len(np.unique(values)) >= LEAST_VALUES
            if enough and usual and usual["low"] is not None and _is_far(values, usual, column):
                here, there = _rounded(np.median(values)), _rounded(usual["value"])
                yield f"{name} is about {here} here, and {there} in the published cohort, for {label}"
                break


def _is_far(values: Array, usual: dict[str, float], column: Column) -> bool:
    draw, scale = random.SystemRandom().uniform, np.log if column.scale else np.asarray
    values, (low, high) = scale(values.clip(*column.bounds)), scale([usual["low"], usual["high"]])
    least, most = np.quantile(values, 0.5 + np.array([-1.5, 1.5]) / math.sqrt(len(values)))
    gap, spread = max(low - most, least - high), values.std()
    multiplied = not column.scale and column.bounds[0] >= 0 and least > draw(*RATIO) * high > 0
    # A ratio alone says little where half of the values are 0.
    return bool(gap > (1 if multiplied else draw(*SHIFT)) * spread)


def _rounded(value: Any) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _unlike_model(folder: Path, study: Study, records: Records) -> Iterator[str]:
    """Labels that were swapped, or a column that was reversed, make a model rank worse than chance."""

    if held := held_model(read_limited(folder / MODEL_FILE, MAX_MODEL_BYTES), study):
        model = parse_model(held.data, "the model")
        if records.outcomes is not None:
            yield from _unlike_forecast(model, records.values, records.outcomes)
            return
        probabilities, areas = model.predict_values(records.values).probabilities, {}
        for label in held.binning.known:
            own = records.labels == study.labels.index(label)
            if (area := auc(probabilities[:, study.labels.index(label)], own)) is not None:
                error = math.sqrt((len(own) + 1) / (12 * own.sum() * (~own).sum()))
                areas[area + 3 * error] = area
        if areas and min(areas) < random.SystemRandom().uniform(*AUC):
            yield f"the model ranks its records worse than chance (AUC {areas[min(areas)]:.2f})"


def _unlike_forecast(model: Model, values: Array, outcomes: Array) -> Iterator[str]:
    """Times in another unit, or events that were swapped for censorings, give far too many or too few."""

    draw, family, risks = random.SystemRandom().uniform, family_of(model.study), model.forecast(values).value
    if isinstance(family, Times):
        shape = -np.log1p([-model.forecast(values[:1] * np.nan, at).value[0] for at in family.ends])
        parts = np.interp(outcomes[:, 0], np.r_[0, family.ends], np.r_[0, shape / shape[-1]])
        events, expected = float(outcomes[:, 1].sum()), float(-np.log1p(-risks.clip(max=0.999)) @ parts)
        fewer, more = sorted(map(math.sqrt, (events, expected)))  # A count's root has a deviation of 1/2.
        if more - 1.5 > math.sqrt(draw(*EVENTS)) * (fewer + 0.5):
            yield f"it has about {_rounded(events)} events, and the model expects {_rounded(expected)}"
    else:  # A number ranks as the time to an event that all have.
        risks, outcomes = -risks, np.c_[outcomes, np.ones(len(outcomes))]
    if (found := c_index(risks, outcomes)) and found.value + 1 / math.sqrt(outcomes[:, 1].sum()) < draw(*AUC):
        yield f"the model ranks its records worse than chance (C-index {found.value:.2f})"
