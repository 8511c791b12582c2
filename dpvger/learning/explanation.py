"""All that `dpvger explain` says, as JSON values: odds ratios with their intervals, and the cohort."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.columns import Block
from dpvger.estimate.cohort.covariance import between_columns
from dpvger.estimate.cohort.inference import Cohort, effects_of
from dpvger.estimate.pool import Replay
from dpvger.learning.characteristics import by_label, by_site
from dpvger.learning.regression import regression_of
from dpvger.models.model import Model, outcome_of
from dpvger.models.scores import Interval, Json, Z

FORMAT = 1
SELDOM = 0.005  # A column that is not surely missing more often than this is treated as complete.
POINTS = 11
TAIL = 0.005  # A curve leaves out this share of the records at each end.
LARGEST = 30.0  # Of a log odds ratio.


def explanation(model: Model, replay: Replay) -> Json | None:
    """None unless `replay` has a cohort, and is the pool that the model was trained on."""
    if not replay.table or (model.releases, model.half_life) != (replay.releases, replay.half_life):
        return None
    estimate, names = replay.table, list(model.study.data.columns)
    labels, sites = by_label(names, estimate), {site: each.estimate for site, each in replay.sites.items()}
    incomplete = [
        name
        for name in names
        if any(own["columns"][name].get("missing", {"low": 0})["low"] > SELDOM for own in labels.values())
    ]
    owners = [name for name, block in blocks_of(model.study).items() for _ in block.terms]
    pairs = dict.fromkeys((owners[a], owners[b]) for a, b in model.network.pairs)
    return {
        "format": FORMAT,
        "name": model.study.name,
        "private": model.private,
        "level": 0.95,
        "half_life": replay.half_life,
        **odds_ratios(model, estimate.cohort, estimate.strata, incomplete),
        "interactions": list(map(list, pairs)),
        "incomplete": incomplete,
        "summed": not all(each.plain for each in replay.summaries),
        "cohort": {"labels": labels, "sites": by_site(names, estimate, sites)},
    }


@dataclass(frozen=True)
class Tuning:
    """Chosen on the stroke, sepsis, census and diabetes tables. docs/explanation/intervals.md says why."""

    draws: int = 400
    prior_inflation: float = 8.0  # Of its variance. What suits prediction would pull an interval to 1.
    # Moments do not fix a logistic regression. These are the errors that are allowed for that, as shares of:
    size: float = 0.12  # the log odds ratio,
    shape: float = 0.5  # its distance from the linear discriminant's,
    overlap: float = 0.06  # and how far other columns can stand in for this one,
    least_overlap: float = 0.25  # which is taken to be at least this share of its own variance.
    ridge: float = 1e-3


TUNING = Tuning()


class _Posterior:
    """Where a logistic regression on the records would put each label's log odds against that at `base`."""

    def __init__(self, cohort: Cohort, base: int) -> None:
        moments, tight, supports = cohort.moments, cohort.effects, cohort.populations[0].supports
        covariance, ridge = tight.covariance, TUNING.ridge * np.eye(len(tight.prior))
        errors = np.full_like(covariance, 0.5 / (1 / moments.covariance_noise).sum())
        loose = effects_of(moments, covariance, errors, TUNING.prior_inflation * tight.prior, tight.weights)
        people = [
            replace(each, mean=mean) for each, mean in zip(cohort.populations, loose.means, strict=True)
        ]
        additive = regression_of(
            replace(cohort, populations=people, effects=loose, pairs={}), 0, TUNING.draws
        )
        self._draws = (additive.weights - additive.weights[..., [base]]).double().numpy()
        self._discriminant = (loose.weights - loose.weights[base]).T
        alone = covariance * ~between_columns(supports)
        self._inflation = np.linalg.inv(covariance + ridge) - (1 - TUNING.least_overlap) * np.linalg.inv(
            alone + ridge
        )
        scores = tight.weights - tight.weights[base]
        self._separation = (scores @ covariance * scores).sum(1)

    def ends(self, span: slice, changes: Array) -> tuple[Array, Array]:
        """The low and high ends, by label, for each row of `changes` to the terms in `span`."""
        ratios = changes @ self._draws[:, span]
        middle, overlap = ratios.mean(0), (changes @ self._inflation[span, span] * changes).sum(1).clip(min=0)
        misfit = (TUNING.size * middle) ** 2 + (
            TUNING.shape * (middle - changes @ self._discriminant[span])
        ) ** 2
        half = Z * np.sqrt(ratios.var(0) + misfit + TUNING.overlap**2 * np.outer(overlap, self._separation))
        return middle - half, middle + half


def odds_ratios(model: Model, cohort: Cohort, labels: list[str], incomplete: list[str]) -> Json:
    """For each label but the one that they are set against: by column, the odds ratio at each point.

    The value is the model's. The interval is that of a logistic regression on the same terms, given the
    cohort's noise, and is stretched to reach the value. `incomplete` columns have a point for missing.
    """
    base = int(model.outcome == labels[0])
    posterior = _Posterior(cohort, base)
    prevalence, places = cohort.moments.prevalence, outcome_of(model.study).targets(labels)
    average = torch.tensor(prevalence @ cohort.effects.means).float()
    found: Json = {label: {} for label in labels if label != labels[base]}
    for index, name in enumerate(model.study.data.columns):
        block = cohort.populations[0].supports[index].block
        cells, reference = _points(block, prevalence @ [each.shares[index] for each in cohort.populations])
        terms = block.encode(torch.tensor(cells + [math.nan] * (name in incomplete), dtype=torch.float32))
        vectors = average.repeat(len(terms), 1)
        vectors[:, block.span] = terms
        logs = np.log(model.predict_vectors(vectors).probabilities[:, places].clip(min=1e-38))
        logs -= logs[:, [base]]
        values = logs - logs[reference]
        lows, highs = posterior.ends(block.span, (terms - terms[reference]).numpy())
        figures = np.stack([values, np.minimum(lows, values), np.maximum(highs, values)], 2)
        ats = [*(block.column.categories or cells), None]
        for label, columns in found.items():
            own = np.exp(figures[:, labels.index(label)].clip(-LARGEST, LARGEST)).tolist()
            columns[name] = {
                "kind": "category" if block.column.categories else "number",
                "reference": ats[reference],
                "points": [{"at": at, **Interval(*ends).json()} for at, ends in zip(ats, own, strict=False)],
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
