"""All that `dpvger explain` says, as JSON values: effects, an equation or a curve, and the cohort."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from scipy.linalg import block_diag, helmert

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.columns import Block
from dpvger.errors import InputError, suggest
from dpvger.estimate.pool import Replay
from dpvger.estimate.table import TablePool
from dpvger.learning.characteristics import characteristics, incomplete
from dpvger.models.classifiers import Regression
from dpvger.models.families import Classes, Numbers, Times, family_of
from dpvger.models.life_table import LifeTable
from dpvger.models.model import Model
from dpvger.models.scores import Interval, Json, Z
from dpvger.studies.schema import Column

FORMAT = 1
POINTS = 11
TAIL = 0.005  # A curve leaves out this share of the records at each end.
LARGEST = 30.0  # Of the logarithm of a ratio.

Figures = Callable[[slice, Array, Array], list[Json]]
"""Takes a column's span, rows of its terms, and mixes that weigh those rows. Gives each mix's effect."""


def explanation(model: Model, replay: Replay, steps: Mapping[str, float] | None = None) -> Json | None:
    """None unless `replay` has a cohort, and is the pool that the model was trained on.

    `steps` replace those of the study's columns.
    """
    if not (pool := replay.cohort) or (model.releases, model.half_life) != (
        replay.releases,
        replay.half_life,
    ):
        return None
    columns, labels = model.study.data.columns, pool.population.labels
    numbers = [name for name, column in columns.items() if not column.values]
    for name in (steps or {}).keys() - numbers:
        raise InputError(f"--per {name}: is not one of the study's numbers. {suggest(name, numbers)}")
    cohort, base = characteristics(pool, replay.sites), int(model.outcome == labels[0] and len(labels) > 1)
    owners = [name for name, block in blocks_of(model.study).items() for _ in block.terms]
    blanks, family = incomplete(cohort), family_of(model.study)
    by_column = partial(_by_column, pool, blanks, steps or {})
    if isinstance(family, Classes):
        own = np.eye(len(labels)) - np.eye(len(labels))[base]
        others = {label: own[at] for at, label in enumerate(labels) if at != base}
        ratios = {label: by_column(partial(_odds_ratios, model, pool, it)) for label, it in others.items()}
        found = {"against": labels[base], "odds_ratios": ratios, "equation": _equations(model, base)}
    else:
        found = _of_an_outcome(pool, family, by_column)
    return {
        "format": FORMAT,
        "name": model.study.name,
        "private": model.private,
        "level": 0.95,
        "half_life": replay.half_life,
        **found,
        "interactions": [*map(list, dict.fromkeys((owners[a], owners[b]) for a, b in model.network.pairs))],
        "incomplete": blanks,
        "summed": not all(each.plain for each in replay.summaries),
        "rough": bool(pool.clipped.sums) or (len(labels) > 1 and not pool.posterior),
        "cohort": cohort,
    }


def _terms(block: Block, cells: Array | list[float]) -> Array:
    return block.encode(torch.tensor(cells, dtype=torch.float64)).numpy()


def _of_an_outcome(pool: TablePool, family: Times | Numbers, by_column: Callable[[Figures], Json]) -> Json:
    outcome = pool.study.data.outcome
    assert outcome is not None
    found: Json = {"outcome": outcome.meaning(), "equation": None}
    if isinstance(family, Numbers):
        ratios, outputs = bool(family.grid.column.scale), np.array([family.range, 0])
        effects = by_column(partial(_effects, pool, outputs, ratios))
        return found | {"effects_are": "ratios" if ratios else "differences", "effects": effects}
    whole, *groups = (
        [
            {"at": at, **Interval(*own).json()}
            for at, own in zip(family.ends.tolist(), it.curve().tolist(), strict=True)
        ]
        for it in LifeTable.all_of(family, pool.tally)
    )
    by_group = {found["outcome"]["group"]: dict(zip(family.groups, groups, strict=True))} if groups else {}
    ratios_by_column = by_column(partial(_effects, pool, np.ones(1), True))
    return found | {"hazard_ratios": ratios_by_column, "survival": whole, "survival_by": by_group}


def _by_column(pool: TablePool, blanks: list[str], steps: Mapping[str, float], figures_of: Figures) -> Json:
    """The effect at each point, and for a step. Columns in `blanks` may have a point for missing."""
    population, found = pool.population, Json()
    for (name, block), known in zip(blocks_of(pool.study).items(), population.columns, strict=True):
        column, present = block.column, np.isfinite(known.grid.numbers)
        numbers, shares = known.grid.numbers[present], (population.prevalence @ known.shares)[present] + 1e-9
        cells, reference = _points(column, numbers, shares / shares.sum())
        terms = _terms(block, cells + [math.nan] * (name in blanks and block.flagged))
        ats, mixes, step = [*(column.categories or cells), None][: len(terms)], np.eye(len(terms)), None
        mixes[:, reference] -= 1
        if not column.values:
            step, slope = _slope(column, numbers.astype(float), shares, steps.get(name, column.step))
            terms, mixes = np.r_[terms, _terms(block, numbers)], block_diag(mixes, slope)
        figures = figures_of(block.span, terms, mixes)
        found[name] = {
            "kind": "category" if column.categories else "number",
            "reference": ats[reference],
            "points": [{"at": at, **own} for at, own in zip(ats, figures, strict=False)],
        } | ({"per": {"times" if column.scale else "step": step, **figures[-1]}} if step else {})
    return found


def _effects(
    pool: TablePool, outputs: Array, ratios: bool, span: slice, terms: Array, mixes: Array
) -> list[Json]:
    """Differences in a mix of the regression's `outputs`, or with `ratios` their exponentials."""
    effects = pool.posterior.effects if pool.posterior else None
    assert effects is not None
    changes = np.zeros((len(mixes), effects.mean.shape[1]))
    changes[:, 1:][:, span] = mixes @ terms
    values, variances = effects.of(outputs, changes)
    ends = values + np.outer([0, -Z, Z], np.sqrt(variances))
    return [
        Interval(*own).json() for own in (np.exp(ends.clip(-LARGEST, LARGEST)) if ratios else ends).T.tolist()
    ]


def _odds_ratios(
    model: Model, pool: TablePool, contrast: Array, span: slice, terms: Array, mixes: Array
) -> list[Json]:
    """Without sound steps they are the model's, at the other columns' average, and have no interval."""
    if pool.posterior and pool.posterior.effects:
        return _effects(pool, helmert(len(contrast)) @ contrast, True, span, terms, mixes)
    vectors = model.network.centre.cpu().repeat(len(terms), 1)
    vectors[:, span] = torch.tensor(terms)
    chances = model.predict_vectors(vectors).probabilities[:, model.study.positions(model.counts)]
    values = np.exp((mixes @ np.log(chances.clip(1e-38)) @ contrast).clip(-LARGEST, LARGEST))
    return [{"value": value, "low": None, "high": None} for value in values.tolist()]


def _slope(column: Column, numbers: Array, shares: Array, step: float | None) -> tuple[float, Array]:
    """The step, and weights that give a curve's mean rise over it: its least-squares line in the cohort.

    On a log scale the step is a factor, by default 2. Else it is by default a round number near the spread.
    """
    places, totals = np.log(numbers) if column.scale else numbers, shares.cumsum() / shares.sum()
    middle = (totals > TAIL) & (totals - shares / shares.sum() < 1 - TAIL)
    shares = shares * middle if middle.sum() > 1 else shares
    gaps = places - np.average(places, weights=shares)
    variance = max(np.average(gaps**2, weights=shares), 1e-300)
    rounded = max(10.0 ** round(math.log10(variance) / 2), column.integer)
    step = step or (2.0 if column.scale else rounded)
    return step, (math.log(step) if column.scale else step) * gaps * shares / shares.sum() / variance


def _equations(model: Model, base: int) -> Json | None:
    """By label, the log odds under the model's mean weights: an `intercept`, and a part for each column.

    A number's `line` and `waves` multiply its position u and cos(k pi u). Other parts are listed by cell.
    """
    if not isinstance(network := model.network, Regression) or network.pairs:
        return None
    weights, found = network.weights.double().mean(0).cpu().numpy(), Json()
    weights[-1] += np.log(list(model.counts.values())) - network.centre.cpu().numpy() @ weights[:-1]
    for label, own in zip(model.counts, (weights - weights[:, [base]]).T, strict=True):
        intercept, columns = own[-1], Json()
        for name, block in blocks_of(model.study).items():
            column, (low, high) = block.column, (0, 1) if block.column.values else block.column.bounds
            places = (
                np.linspace(0, 1, 129)
                if block.rising
                else (np.arange(column.bins or 0) + 0.5) / (column.bins or 1)
            )
            cells = low * (high / low) ** places if column.scale else low + (high - low) * places
            cells = np.arange(len(column.categories)) if column.values else cells
            *parts, blank = _terms(block, np.r_[cells, math.nan]) @ own[block.span]
            if block.rising:
                orders = np.arange(len(block.terms) * block.flagged or 1)
                basis = np.c_[np.cos(math.pi * np.outer(places, orders)), places]
                origin, *waves, line = np.linalg.lstsq(basis, parts)[0].tolist()
                part = {"min": low, "max": high, "log": bool(column.scale), "line": line, "waves": waves}
            else:
                origin, ats = parts[0], column.categories or cells.tolist()
                part = {
                    "points": [{"at": at, "value": it - origin} for at, it in zip(ats, parts, strict=True)]
                }
            intercept, columns[name] = intercept + origin, part | {"missing": blank - origin}
        found[label] = {"intercept": intercept, "columns": columns}
    return {label: own for at, (label, own) in enumerate(found.items()) if at != base}


def _points(column: Column, numbers: Array, shares: Array) -> tuple[list[float], int]:
    """Cells, and which is the reference: the first category, or `typical`, or else the cohort's median."""
    if column.categories:
        return list(range(len(column.categories))), 0
    assert column.min is not None
    assert column.max is not None
    low, median, high = numbers[shares.cumsum().searchsorted([TAIL, 0.5, 1 - TAIL])].tolist()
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
