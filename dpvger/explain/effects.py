"""Each column's odds ratios, with the other columns at their average."""

import math

import numpy as np
import torch

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import column_encoder
from dpvger.encoders.curves import Block
from dpvger.explain.characteristics import Json
from dpvger.explain.intervals import Intervals
from dpvger.generators.gaussian.cohort.inference import Cohort
from dpvger.learning.model import Model

POINTS = 11
TAIL = 0.005  # A curve leaves out this share of the records at each end.
LARGEST = 30.0  # Of a log odds ratio.


def effects(model: Model, cohort: Cohort, labels: list[str], incomplete: list[str]) -> Json:
    """For each label but the one that they are set against: by column, the odds ratio at each point.

    The value is the model's. The interval is that of a logistic regression on the same terms, given the
    cohort's noise, and is stretched to reach the value. `incomplete` columns have a point for missing.
    """
    base = int(model.outcome == labels[0])
    intervals = Intervals(cohort, base)
    prevalence, places = cohort.moments.prevalence, [model.study.labels.index(label) for label in labels]
    average = torch.tensor(prevalence @ cohort.effects.means).float()
    found: Json = {label: {} for label in labels if label != labels[base]}
    for index, name in enumerate(model.study.data.columns):
        block = cohort.populations[0].supports[index].block
        cells, reference = _points(block, prevalence @ [each.shares[index] for each in cohort.populations])
        terms = column_encoder(model.study, name).encode(
            np.c_[cells + [math.nan] * (name in incomplete)], CPU
        )
        vectors = average.repeat(len(terms), 1)
        vectors[:, block.span] = terms
        logs = np.log(model.predict_vectors(vectors).probabilities[:, places].clip(min=1e-38))
        logs -= logs[:, [base]]
        values = logs - logs[reference]
        lows, highs = intervals.ends(block.span, (terms - terms[reference]).numpy())
        figures = np.stack([values, np.minimum(lows, values), np.maximum(highs, values)], 2)
        ats = [*(block.column.categories or cells), None]
        for label, columns in found.items():
            own = np.exp(figures[:, labels.index(label)].clip(-LARGEST, LARGEST)).tolist()
            columns[name] = {
                "kind": "category" if block.column.categories else "number",
                "reference": ats[reference],
                "points": [
                    {"at": at, "value": value, "low": low, "high": high}
                    for at, (value, low, high) in zip(ats, own, strict=False)
                ],
            }
    return {"against": labels[base], "odds_ratios": found}


def _points(block: Block, shares: Array) -> tuple[list[float], int]:
    """Cells, and which is the reference: the first category, or `typical`, or else the cohort's median."""
    column = block.column
    if column.categories:
        return list(range(len(column.categories))), 0
    assert column.min is not None
    assert column.max is not None
    places = np.searchsorted(shares[:-1].cumsum(), np.array([TAIL, 0.5, 1 - TAIL]) * shares[:-1].sum())
    low, median, high = block.cells().numpy()[places]
    low, high = (low, high) if low < high else (column.min, column.max)
    spaced = [*(np.geomspace if column.scale else np.linspace)(low, high, POINTS), median]
    steps = (
        each * (1 - (low / high) ** (1 / POINTS)) if column.scale else (high - low) / POINTS
        for each in spaced
    )
    *cells, middle = (
        min(
            max(round(float(each), 0 if column.integer else -math.floor(math.log10(step / 1.5))), column.min),
            column.max,
        )
        for each, step in zip(spaced, steps, strict=True)
    )
    reference = middle if column.typical is None else column.typical
    cells = sorted({*cells, reference})
    return cells, cells.index(reference)
