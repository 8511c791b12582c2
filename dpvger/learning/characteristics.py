"""Who the records were: each column's mean and quartiles, or shares; overall, by label and by site.

An interval holds the values that a test does not reject, given the known noise and the sampling of records.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.grid import grids_of
from dpvger.estimate.table import TablePool
from dpvger.models.families import Numbers, Times, family_of
from dpvger.models.life_table import LifeTable
from dpvger.models.marginals import Histogram, histograms_in
from dpvger.models.scores import Interval, Json, Z

QUANTILES = {"lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75}
ROWS = 8192


def characteristics(whole: TablePool, sites: Mapping[str, TablePool]) -> Json:
    """Releases of clipped moments give shares without `low` and `high`, and no figures of a number."""
    labels, schema = whole.population.labels, whole.study.data
    found: Json = {"overall": {}, "labels": {label: {} for label in labels}, "sites": {}}
    groups = [(found["overall"], whole, labels), *((found["labels"][it], whole, [it]) for it in labels)]
    for site, pool in sorted(sites.items()):
        if own := [label for label in labels if label in pool.tally.labels]:
            found["sites"][site] = {"labels": {label: _records(pool.tally.labels[label]) for label in own}}
            groups.append((found["sites"][site], pool, own))
    rows = np.array([sum(pool.tally.labels[label] for label in own) for _, pool, own in groups])
    sound = [not pool.clipped.sums.keys() & own for _, pool, own in groups]
    columns = []
    for histogram, by_label in zip(histograms_in(rows, grids_of(schema)), _by_label(whole), strict=True):
        shares = histogram.shares()
        shares[1 : 1 + len(labels)] = by_label
        columns.append(_figures(histogram, shares, sound))
    for (group, _, _), row, *own in zip(groups, rows, *columns, strict=True):
        group.update(records=_records(row), columns=dict(zip(schema.columns, own, strict=True)))
    for group, pool, _ in groups if schema.outcome else ():
        group["outcome"] = _outcome(pool)
    return found


def _outcome(pool: TablePool) -> Json:
    """A number's figures, as a column has them; or the survival to the horizon."""
    if isinstance(family := family_of(pool.study), Times):
        return {"survival": Interval(*LifeTable.all_of(family, pool.tally)[0].curve()[-1].tolist()).json()}
    assert isinstance(family, Numbers)
    histogram = pool.tally.outcome(family.grid)
    figures = next(_figures(histogram, histogram.shares(), [True]))
    return {name: figure for name, figure in figures.items() if name != "missing"}


def _by_label(pool: TablePool) -> Iterator[Array]:
    """A rare label's histogram is mostly noise, so it is shrunk towards what the regression implies."""
    population = pool.population
    values = population.rows(ROWS, np.random.default_rng(0))[0]
    chances, grids = pool.chances(values), [each.grid for each in population.columns]
    histograms = pool.tally.histograms(grids, population.labels)
    for column, histogram, numbers in zip(population.columns, histograms, values.T, strict=True):
        like = None if chances is None else column.implied(population.prevalence, numbers, chances)
        yield column.shares if like is None else histogram.shares(like)


def incomplete(cohort: Json) -> list[str]:
    """The columns in which more values are missing than noise explains."""
    return [name for name, figures in cohort["overall"]["columns"].items() if figures["missing"]["value"]]


def _records(row: Array) -> Json:
    return Interval.normal(*row[:2]).within(0, math.inf).json()


def _figures(histogram: Histogram, shares: Array, sound: list[bool]) -> Iterator[Json]:
    """For each group. A number's figures are of the values that are present, and None if none seem to be."""
    grid, counts = histogram.grid, np.maximum(histogram.counts, 1)
    cells = np.eye(grid.size + 1)[:, 0 if grid.column.values else -1 :]
    ends = _ratios(histogram, cells, np.ones(len(cells)), lambda ratio: counts * ratio * (1 - ratio))
    parts = np.stack([shares @ cells, *ends], 2).clip(0, 1)
    numbers = {} if grid.column.values else _numbers(histogram, shares)
    for at, with_ends in enumerate(sound):
        *categories, missing = (_figure(each, with_ends) for each in parts[at].tolist())
        found: Json = {
            name: _figure(each[at].tolist(), with_ends) if with_ends and shares[at, -1] < 1 else None
            for name, each in numbers.items()
        }
        if categories:
            found["shares"] = dict(zip(grid.column.categories, categories, strict=True))
        yield found | {"missing": missing}


def _figure(figures: list[float], with_ends: bool) -> Json:
    value, low, high = figures
    if with_ends:
        return Interval(value, min(value, low), max(value, high)).json()
    return {"value": value, "low": None, "high": None}


def _numbers(histogram: Histogram, shares: Array) -> dict[str, Array]:
    """The mean and the quartiles, each with a value and two ends for each group."""
    grid, cells = histogram.grid, np.arange(histogram.grid.size + 1)
    present, sizes = cells < grid.size, np.maximum(histogram.counts * (1 - shares[:, -1:]), 1)
    own = shares[:, :-1] / shares[:, :-1].sum(1, keepdims=True).clip(min=1e-300)
    least, width, (offsets, noise) = grid.middles[0], np.ptp(grid.middles), histogram.offsets()
    positions, offsets = (grid.middles[:, None] - least) / width, offsets / width
    variance = sizes * (own @ positions**2 - (own @ positions) ** 2) + noise / width**2
    ends = _ratios(histogram, np.r_[positions, [[0]]], present, lambda _: variance, offsets)
    shift = offsets * sizes / (sizes**2 + noise / grid.reach**2)  # Shrunk, as it is within a cell's reach.
    mean = least + width * np.hstack([own @ positions + shift, *ends]).clip(0, 1)
    found = {"geometric_mean": np.exp(mean)} if grid.column.scale else {"mean": mean}
    for name, level in QUANTILES.items():
        excess, noises = histogram.totals((cells[:, None] <= cells[:-2]) - level * present[:, None])
        half = Z * np.sqrt(noises + sizes * level * (1 - level))
        # Noise makes the running total dip, so the cells that it rules out are counted, not looked for.
        low, high = grid.lows[(excess < -half).sum(1)], grid.highs[(excess <= half).sum(1)]
        low, high = np.sort([np.ceil(low), np.floor(high)], 0) if grid.column.integer else (low, high)
        found[name] = np.c_[grid.numbers[(own.cumsum(1) < level).sum(1)], low, high]
    return found


def _ratios(
    histogram: Histogram,
    above: Array,
    below: Array,
    sampling: Callable[[int], Array],
    offset: Array | int = 0,
) -> Array:
    """Fieller's ends for the total of each column of `above` over that of `below`: a quadratic's roots."""
    totals = {ratio: histogram.totals(above - ratio * below[:, None]) for ratio in (-1, 0, 1)}
    before, c, after = (
        (gap + offset) ** 2 - Z**2 * (noise + sampling(it)) for it, (gap, noise) in totals.items()
    )
    a, b, sides = (before + after) / 2 - c, (after - before) / 2, np.array([-1, 1])[:, None, None]
    roots = (sides * np.sqrt((b**2 - 4 * a * c).clip(min=0)) - b) / (2 * a.clip(min=1e-9))
    ends: Array = np.where((a > 0) & (totals[-1][0] > totals[1][0]), roots, sides * np.inf)
    return ends
