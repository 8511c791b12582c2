"""From a column's cells to the values of records. A cell's reading depends on it and the schema alone."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.studies.schema import Column, Condition, Schema
from dpvger.studies.spelling import Lookup, as_text, captured, id_key, number_readings, tidy

Cells = Sequence[str] | Array
"""Texts, or an array of numbers with NaN for missing."""

MISSING = "missing"
CLAMPED = "clamped to its bounds"
UNKNOWN = "unknown value, read as missing"
NOT_A_NUMBER = "not a number, read as missing"
OTHER = "unlisted value, read as other"
AMBIGUOUS = "ambiguous mark before three digits, as in 1,234; set data.decimal to point or comma"
REMARKS = ("", MISSING, CLAMPED, UNKNOWN, NOT_A_NUMBER, OTHER, AMBIGUOUS)
_CODE = {remark: code for code, remark in enumerate(REMARKS)}

ROUNDED_ID = "\n"  # No id has a line break.
_SIMPLE = re.compile(r"-?\d+(\.(\d\d?|\d{4,}))?", re.ASCII).fullmatch


def each(cells: Cells, read: Callable[[str], Any], dtype: Any) -> Array:
    """`read` of every cell, called once per distinct text."""
    if isinstance(cells, np.ndarray):
        distinct, positions = np.unique(cells, return_inverse=True)
        texts = [as_text(cell) for cell in (distinct if cells.dtype == np.float32 else distinct.tolist())]
    else:
        index = {text: position for position, text in enumerate(dict.fromkeys(cells))}
        texts, positions = list(index), np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))
    return np.array([read(text) for text in texts], dtype)[positions]


@dataclass(frozen=True)
class Numbers:
    """Reads numbers. `decimal` is the mark that the study sets, or else the one that suits the delimiter."""

    decimal: str
    certain: bool
    missing: tuple[str, ...]

    def read(self, cells: Cells, column: Column) -> tuple[Array, Array]:
        """Unclamped values, and each one's position in REMARKS."""
        assert column.min is not None
        assert column.max is not None
        codes = {**dict.fromkeys(("", *self.missing, *column.missing), math.nan), **column.codes}
        if isinstance(cells, np.ndarray):
            values = cells.astype(np.float64)
            for code, meaning in _numeric(codes).items():
                values[cells == code] = meaning
            return values, np.isnan(values) * _CODE[MISSING]
        pairs = each(cells, self._reader(codes, column.min, column.max), np.float64).reshape(-1, 2)
        return pairs[:, 0], pairs[:, 1].astype(np.int64)

    def _reader(self, codes: dict[str, float], low: float, high: float) -> Callable[[str], tuple[float, int]]:
        lookup, meanings, numeric = Lookup([code] for code in codes), list(codes.values()), _numeric(codes)

        def read(text: str) -> tuple[float, int]:
            if _SIMPLE(text) and (number := float(text)) not in numeric:
                return number, 0
            readings = number_readings(text, self.decimal, self.certain)
            coded = [numeric[number] for number in readings if number in numeric]
            if not readings and (found := lookup.find(text)) is not None:
                coded = [meanings[found]]
            if coded:
                return coded[0], _CODE[MISSING] if math.isnan(coded[0]) else 0
            if not readings:
                return math.nan, _CODE[NOT_A_NUMBER]
            possible = [number for number in readings if low <= number <= high] or readings
            if len(possible) == 1:
                return possible[0], 0
            return possible[self.decimal == "."], _CODE[AMBIGUOUS]

        return read


def _numeric(codes: dict[str, float]) -> dict[float, float]:
    return {number: meaning for code, meaning in codes.items() for number in number_readings(code, ".", True)}


def read_column(cells: Cells, column: Column, numbers: Numbers) -> tuple[Array, Array]:
    """The column of `Records.values`, and each cell's position in REMARKS."""
    if column.values is None:
        assert column.min is not None
        values, remarks = numbers.read(cells, column)
        clamped = values.clip(column.min, column.max)
        return clamped, np.where((clamped != values) & ~np.isnan(values), _CODE[CLAMPED], remarks)
    listed, missing = Lookup(column.values.values()), Lookup([("", *numbers.missing, *column.missing)])
    unlisted = (len(column.values), _CODE[OTHER]) if column.other else (math.nan, _CODE[UNKNOWN])

    def read(text: str) -> tuple[float, int]:
        if (found := listed.find(text)) is not None:
            return found, 0
        return (math.nan, _CODE[MISSING]) if text in missing else unlisted

    pairs = each(cells, read, np.float64).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1].astype(np.int64)


def meets(cells: Cells, condition: Condition, column: Column | None, numbers: Numbers) -> Array:
    """Which cells meet `condition`. `column` lends its codes, if the study also learns from this column."""
    if condition.values is not None:
        return each(cells, Lookup([condition.values]).__contains__, bool)
    if column is None or column.values is not None:
        column = Column(min=-1e300, max=1e300)
    values = numbers.read(cells, column)[0]
    low = -math.inf if condition.min is None else condition.min
    high = math.inf if condition.max is None else condition.max
    return (values >= low) & (values <= high)


def read_labels(cells: Cells, schema: Schema, by_name: bool) -> Array:
    """Positions in the study's labels; -1 for an unknown label and -2 for a missing one.

    With `by_name`, a merged label's own name stands for it too, unless that name is a number.
    """
    values, missing = Lookup(schema.labels.values()), Lookup([("", *schema.missing)])
    names = Lookup([name] if by_name and not name.isdigit() else [] for name in schema.labels)

    def read(text: str) -> int:
        found = next((index for index in (values.find(text), names.find(text)) if index is not None), None)
        return found if found is not None else -2 if text in missing else -1

    return each(cells, read, np.int64)


def read_ids(cells: Cells, schema: Schema) -> Array:
    """One spelling per id; empty where there is none, and ROUNDED_ID where digits are lost."""
    # A code such as 999 is also somebody's id.
    missing = {id_key(code) for code in schema.missing if not number_readings(code, ".", True)}

    def read(text: str) -> str:
        key = id_key(captured(schema.id_pattern, tidy(text)) if schema.id_pattern else text)
        return ROUNDED_ID if key is None else "" if key in missing else key

    return each(cells, read, str)
