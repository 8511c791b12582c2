"""Who the records were: each column's mean and quartiles, or shares; overall, by label and by site.

An interval holds the values that a test does not reject, given the known noise and the sampling of records.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.grid import Grid, grids_of
from dpvger.estimate.table import TablePool
from dpvger.models.marginals import Histogram
from dpvger.models.scores import Interval, Json, Z

QUANTILES = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}


def characteristics(whole: TablePool, sites: Mapping[str, TablePool]) -> Json:
    """A figure that rests on releases of clipped moments has None for `low` and `high`."""
    grids, labels = grids_of(whole.study.data), whole.population.labels
    return {
        "overall": _group(whole, labels, grids),
        "labels": {label: _group(whole, [label], grids) for label in labels},
        "sites": {
            site: _group(pool, own, grids) | {"labels": {label: _records(pool, [label]) for label in own}}
            for site, pool in sorted(sites.items())
            if (own := [label for label in labels if label in pool.tally.labels])
        },
    }


def incomplete(cohort: Json) -> list[str]:
    """The columns in which more values are missing than noise explains."""
    groups = [cohort["overall"]["columns"], *(each["columns"] for each in cohort["labels"].values())]
    return [name for name in groups[0] if any(each[name]["missing"]["value"] for each in groups)]


def _records(pool: TablePool, labels: list[str]) -> Json:
    return Interval.normal(*sum(pool.tally.labels[label][:2] for label in labels)).within(0, math.inf).json()


def _group(pool: TablePool, labels: list[str], grids: list[Grid]) -> Json:
    sound, histograms = not pool.clipped.sums.keys() & labels, pool.tally.histograms(grids, labels)
    pairs = zip(pool.study.data.columns, histograms, strict=True)
    return {
        "records": _records(pool, labels),
        "columns": {it: _column(own.merged(), sound) for it, own in pairs},
    }


def _column(histogram: Histogram, sound: bool) -> Json:
    """A number's figures are of the values that are present, and None if none seem to be."""
    grid, [shares], count = histogram.grid, histogram.shares(), max(histogram.counts.item(), 1)
    cells = np.arange(grid.size + 1)

    def figure(value: float, ends: Array, least: float = 0, most: float = 1) -> Json:
        low, high = ends.clip(least, most).tolist()
        value = float(np.clip(value, low, high) if sound else np.clip(value, least, most))
        return {"value": value, "low": low if sound else None, "high": high if sound else None}

    def share(cell: int) -> Json:
        return figure(
            shares[cell], _ratio(histogram, cells == cell, cells >= 0, lambda it: count * it * (1 - it))
        )

    found = {"missing": share(grid.size)}
    if grid.column.values:
        return {"shares": {name: share(cell) for cell, name in enumerate(grid.column.categories)}, **found}
    key, present = "geometric_mean" if grid.column.scale else "mean", cells < grid.size
    if shares[-1] == 1:
        return dict.fromkeys([key, *QUANTILES]) | found
    own, size, bounds = shares[:-1] / shares[:-1].sum(), max(count * (1 - shares[-1]), 1), grid.lows[[0, -1]]
    (offset, noise), middle = (each.item() for each in histogram.offsets()), own @ grid.middles
    gaps = np.append(grid.middles - middle, 0)
    ends = _ratio(histogram, gaps, present, lambda _: size * own @ gaps[:-1] ** 2 + noise, offset)
    mean = (middle + np.r_[offset / size, ends]).clip(*grid.middles[[0, -1]])
    mean = np.exp(mean) if grid.column.scale else mean
    figures, below = {key: figure(mean[0], mean[1:], *bounds)}, cells[:, None] <= cells[:-2]
    for name, level in QUANTILES.items():
        [excess], [noises] = histogram.totals(below - level * present[:, None])
        half = Z * np.sqrt(noises + size * level * (1 - level))
        # Noise makes the running total dip, so the cells that it rules out are counted, not looked for.
        ends = np.array([grid.lows[(excess < -half).sum()], grid.highs[(excess <= half).sum()]])
        ends = np.sort([np.ceil(ends[0]), np.floor(ends[1])]) if grid.column.integer else ends
        figures[name] = figure(grid.numbers[own.cumsum().searchsorted(level)], ends, *bounds)
    return figures | found


def _ratio(
    histogram: Histogram, above: Array, below: Array, sampling: Callable[[Array], Array], offset: float = 0
) -> Array:
    """Fieller's interval for the ratio of two totals. Three ratios fix the quadratic whose roots end it."""
    unit = max(np.ptp(above * 1.0), 1e-300)
    ratios = np.array([-unit, 0, unit])
    [gaps], [noises] = histogram.totals(above[:, None] - below[:, None] * ratios)
    before, c, after = (gaps + offset) ** 2 - Z**2 * (noises + sampling(ratios))
    a, b = (before + after) / 2 - c, (after - before) / 2
    if a <= 0 or gaps[0] <= gaps[2]:
        return np.array([-math.inf, math.inf])
    ends: Array = unit * (np.array([-1, 1]) * math.sqrt(max(b * b - 4 * a * c, 0)) - b) / (2 * a)
    return ends
