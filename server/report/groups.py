"""Real test records in groups: one for each category of a column, or band of its numbers."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.appraisal import share
from dpvger.learning.metrics import auc
from dpvger.studies.schema import Column, Schema

BANDS = 5
FEWEST = 10  # Of each outcome, for an AUC.


@dataclass(frozen=True)
class Grouping:
    """The last of `names` is for a missing value. `edges` are a number's, each the top of its band."""

    names: list[str]
    edges: Array | None = None

    def of(self, cells: Array) -> Array:
        places = cells if self.edges is None else np.searchsorted(self.edges, cells)
        return np.where(np.isnan(cells), len(self.names) - 1, places).astype(int)


def grouping(column: Column, cells: Array) -> Grouping:
    """Bands hold about equal numbers of `cells`. The values after a heap of equal ones get bands too."""
    if column.categories:
        return Grouping([*column.categories, "missing"])
    rest, edges = np.sort(cells[~np.isnan(cells)]), []
    for left in range(BANDS, 1, -1):
        if len(rest) and (edge := np.float32(f"{rest[len(rest) // left]:.4g}")) < rest[-1]:
            edges.append(edge)
            rest = rest[rest > edge]
    ends = np.unique(np.array(edges, np.float32))
    if not len(ends):
        return Grouping(["any", "missing"], ends)
    middle = (f"over {low:g} to {high:g}" for low, high in pairwise(ends))
    return Grouping([f"up to {ends[0]:g}", *middle, f"over {ends[-1]:g}", "missing"], ends)


@dataclass(frozen=True)
class Observed:
    """`observed` is a share of the group's records with its interval, and `predicted` their mean chance."""

    column: str
    name: str
    records: int
    observed: tuple[float, float, float]
    predicted: float
    auc: float | None

    @property
    def miss(self) -> float:
        """How far the prediction lies outside the interval."""
        return max(self.observed[1] - self.predicted, self.predicted - self.observed[2], 0)


def observed(schema: Schema, values: Array, chance: Array, happened: Array) -> list[Observed]:
    found = []
    for (name, column), cells in zip(schema.columns.items(), values.T, strict=True):
        groups = grouping(column, cells)
        places = groups.of(cells)
        for place in np.unique(places):
            given, own = chance[places == place], happened[places == place]
            area = auc(given, own) if FEWEST <= own.sum() <= len(own) - FEWEST else None
            rate = share(own.mean(), len(own))
            assert rate is not None
            found.append(Observed(name, groups.names[place], len(own), rate, float(given.mean()), area))
    return found
