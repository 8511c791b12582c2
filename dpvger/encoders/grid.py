"""The public cells in which a column's values are counted. Stored releases rest on them."""

import math
from functools import cache, cached_property

import numpy as np

from dpvger.base.files import Array
from dpvger.base.settings import kept_for_latest
from dpvger.studies.schema import Column, Schema
from dpvger.studies.spelling import number_readings

CELLS = 256
OFFSET = 0.25  # The weight of a number's place within its cell, beside 1 for each level of the tree.
WAVES = {1.5: 0.5, 3.0: 0.3, 6.0: 0.2}  # Half turns from bound to bound, and their shares of the square.


class Grid:
    """A column's `size` cells, from `lows` to `highs`, and after them one for a missing value.

    Each category has a cell, and so has each bound of a number. The others widen from the lower bound, where
    a skewed column has most of its values. They depend on the study's agreed terms alone.
    """

    def __init__(self, column: Column, missing: tuple[str, ...] = ()) -> None:
        self.column, self._missing = column, missing
        if column.min is None or column.max is None:
            self.lows = self.highs = np.arange(len(column.categories), dtype=float)
        else:
            low, high, steps = column.min, column.max, np.linspace(0, 1, CELLS - 1)[1:-1]
            edges = low * (high / low) ** steps if column.scale else low + (high - low) * steps**2
            self.lows, self.highs = np.r_[low, low, edges, high], np.r_[low, edges, high, high]
        self.size = len(self.lows)
        self.depth = (self.size - 1).bit_length()
        self.entries = (1 << self.depth) + 1
        self.middles = (self.scaled(self.lows) + self.scaled(self.highs)) / 2
        self.reach = float((self.middles - self.scaled(self.lows)).max())
        self.length = math.sqrt(max(self.depth, 1) + bool(self.reach) * OFFSET**2)

    def scaled(self, numbers: Array) -> Array:
        return np.log(numbers) if self.column.scale else numbers

    def cells(self, numbers: Array) -> Array:
        """Of float32 numbers. One beyond a bound counts as that bound."""
        lows = self.lows.astype(np.float32)
        cells = lows[1:].searchsorted(numbers, "right") * (numbers > lows[0])
        return np.where(np.isnan(numbers), self.size, cells)

    def histogram(self, numbers: Array) -> Array:
        """How many are missing, the tree's differences, and the sum of the offsets from the cells' middles.

        One number moves these `entries` by a length of at most 1.
        """
        numbers = numbers.round() if self.column.integer else numbers
        cells, offset = self.cells(numbers), 0.0
        if self.reach:
            exact = self.scaled(numbers.astype(float).clip(self.lows[0], self.lows[-1]))
            offset = np.nansum(((exact - np.append(self.middles, 0)[cells]) / self.reach).clip(-1, 1))
        found: Array = self.entries_of(np.bincount(cells, minlength=self.size + 1)[None], offset)[0]
        return found

    def entries_of(self, counts: Array, offset: float = 0) -> Array:
        """The histogram of each row of counts in the cells."""
        present = np.c_[counts[:, :-1] @ signs(self.size), np.full(len(counts), offset * OFFSET)]
        return np.hstack([counts[:, -1:], present / self.length])

    @cached_property
    def features(self) -> Array:
        """A row of length at most 1 for each cell: a simplex's corner, waves, or the mark of no value."""
        if self.column.values:
            mean = 1 / max(self.size, 2)
            own = (np.eye(self.size) - mean) / math.sqrt(1 - mean)
        else:
            angles = np.outer(np.linspace(0, np.pi, self.size), list(WAVES))
            own = np.c_[np.cos(angles), np.sin(angles)] * np.sqrt(2 * list(WAVES.values()))
        return np.block([[own, np.zeros((self.size, 1))], [np.zeros(own.shape[1]), 1]])

    def is_code(self, numbers: Array) -> Array:
        """Which of them the study would read as missing, or as another number."""
        codes = dict.fromkeys((*self._missing, *self.column.missing), math.nan) | self.column.codes
        coded = [it for code in codes for it in number_readings(code, ".", True) if it != codes[code]]
        return np.isin(numbers, np.array(coded, numbers.dtype))

    @cached_property
    def numbers(self) -> Array:
        """What stands for each cell: its roundest number, since spikes lie at those.

        It is NaN where the cell holds none that the study would read as itself, and for the missing.
        """
        if self.column.values:
            return np.append(self.lows, np.nan)
        middles, widths = (self.lows + self.highs) / 2, self.highs - self.lows
        digits = np.floor(np.log10(np.where(widths > 0, widths, 1))) + np.c_[[-1, 0, 1]]
        places = -(digits.clip(min=0) if self.column.integer else digits).astype(int)
        rounded = np.vectorize(round, [float])(middles.astype(object), places.astype(object))
        least = [np.ceil(self.lows), np.floor(self.highs)] if self.column.integer else [self.lows]
        found = np.full(self.size + 1, np.nan)
        for tried in (*least, *np.where(widths > 0, rounded, middles)):
            stored = tried.astype(np.float32)
            fits = (self.cells(stored) == np.arange(self.size)) & ~self.is_code(stored)
            found[:-1][fits] = tried[fits]
        if np.isnan(found).all():
            found[0] = self.lows[0]
        return found

    @cached_property
    def possible(self) -> Array:
        """Which cells, short of the missing one, can hold a value."""
        found: Array = np.isfinite(self.numbers[:-1])
        return found


@kept_for_latest
def grids_of(schema: Schema) -> list[Grid]:
    return [Grid(column, schema.missing) for column in schema.columns.values()]


def cuts(size: int, level: int) -> Array:
    """Where the nodes at this level of a tree of cells start and end. Node i has children 2i and 2i + 1."""
    return np.arange((1 << level) + 1) * size >> level


@cache
def signs(size: int) -> Array:
    """Haar's wavelets: for each cell and node, level by level, -1 in its left child and 1 in its right."""
    cells, found = np.arange(size)[:, None], [np.zeros((size, 0))]
    for level in range((size - 1).bit_length()):
        ends = cuts(size, level + 1)
        inside = (ends[:-1] <= cells) & (cells < ends[1:])
        found.append((inside[:, 1::2] * 1.0 - inside[:, ::2]) * (np.diff(ends[::2]) > 1))
    return np.hstack(found)


def between(widths: list[int]) -> Array:
    """For columns with so many terms each, which products are of a column with an earlier one."""
    owners = np.repeat(np.arange(len(widths)), widths)
    return owners[:, None] > owners
