"""What readers are asked for, the chunks of cells that they yield, and what each cell means.

A cell's reading depends on it and the schema alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import count
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.data.dates import day_at, without_time
from dpvger.studies.numbers import MISSING, Meaning, NumberReader
from dpvger.studies.schema import Column, Condition, Number, Schema, Survival
from dpvger.studies.spelling import Lookup, as_text, captured, id_key, is_no_id, number_readings, tidy


@dataclass(frozen=True, repr=False)
class Coded:
    """A column as its distinct texts, and each cell's place among them."""

    texts: list[str]
    positions: Array

    def __len__(self) -> int:
        return len(self.positions)


Cells = Sequence[str] | Coded | Array
"""Texts, or an array of numbers with NaN for missing."""

CLAMPED = "clamped to its bounds"
UNKNOWN = "unknown value, read as missing"
OTHER = "unlisted value, read as other"
ZEROS = "differs from a listed code only in zeros, and was taken for it; if it is another code, list it too"
UNSAVED = "a formula saved without a value; open the workbook in a spreadsheet program and save it"

ROUNDED_ID = "\n"  # No id has a line break.
UNSAVED_CELL = "\u2063"  # Invisible, so it reads as an empty cell.


def numbering() -> defaultdict[str, int]:
    """Gives each new text the next place."""
    return defaultdict(count().__next__)


def _distinct(cells: Cells) -> tuple[list[str], Array]:
    if isinstance(cells, Coded):
        return cells.texts, cells.positions
    if isinstance(cells, np.ndarray):
        found, positions = np.unique(cells, return_inverse=True)
        return [as_text(cell) for cell in (found if cells.dtype == np.float32 else found.tolist())], positions
    index = numbering()
    positions = np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))
    return list(index), positions


def each(cells: Cells, read: Callable[[str], Any], dtype: Any) -> Array:
    """`read` of every cell, called once per distinct text."""
    texts, positions = _distinct(cells)
    return np.array([read(text) for text in texts], dtype)[positions]


def each_day(cells: Cells, read: Callable[[str], Any], dtype: Any) -> Array:
    """`each`, with no time of day."""
    texts, positions = _distinct(cells)
    days: Array = each(list(map(without_time, texts)), read, dtype)[positions]
    return days


def _number_reader(column: Column, schema: Schema, decimal: str) -> NumberReader:
    return NumberReader(column, schema.missing, schema.decimal or decimal, schema.decimal is not None)


def cell_reader(column: Column, schema: Schema, decimal: str) -> Callable[[str], Meaning]:
    """`decimal` is the file's usual mark."""
    if column.values is None:
        return _number_reader(column, schema, decimal).read
    listed, missing = Lookup(column.values.values()), Lookup([("", *schema.missing, *column.missing)])
    unlisted = (len(column.values), (OTHER,)) if column.other else (math.nan, (UNKNOWN,))

    def read(text: str) -> Meaning:
        if (found := listed.find(text)) is not None:
            return found, (ZEROS,) * listed.only_by_zeros(text)
        return (math.nan, (MISSING,)) if text in missing else unlisted

    return read


def _unclamped(cells: Cells, column: Column, schema: Schema, decimal: str) -> tuple[Array, dict[str, Array]]:
    numbers = _number_reader(column, schema, decimal) if column.values is None else None
    if numbers and isinstance(cells, np.ndarray):
        values = cells.astype(np.float64)
        for code, meaning in numbers.numeric_codes.items():
            values[cells == code] = meaning
        return values, {MISSING: np.isnan(values)}
    texts, positions = _distinct(cells)
    values = numbers.usual(texts) if numbers else np.full(len(texts), np.nan)
    read, marked = cell_reader(column, schema, decimal), defaultdict[str, list[int]](list)
    for at in np.flatnonzero(np.isnan(values)).tolist():
        values[at], remarks = read(texts[at])
        for remark in remarks:
            marked[remark].append(at)
    return values[positions], {remark: np.isin(positions, marked[remark]) for remark in sorted(marked)}


def read_column(cells: Cells, column: Column, schema: Schema, decimal: str) -> tuple[Array, dict[str, Array]]:
    """The column of `Records.values`, and the cells of each remark."""
    values, remarks = _unclamped(cells, column, schema, decimal)
    if column.values is not None:
        return values, remarks
    clamped = np.clip(values, column.min, column.max)
    return clamped, {**remarks, CLAMPED: (clamped != values) & ~np.isnan(values)}


def read_times(cells: Cells, schema: Schema, decimal: str) -> tuple[Array, dict[str, Array]]:
    """Not clamped, as a negative time is a fault. Any other may lie far beyond the horizon."""
    return _unclamped(cells, Column(min=0, max=1e30), schema, decimal)


def read_events(cells: Cells, outcome: Survival) -> Array:
    """0 or 1, and NaN for anything else."""
    return each(cells, Lookup(outcome.events.values()).find, np.float64)


def outcome_test(schema: Schema, decimal: str) -> Callable[[str], bool]:
    """Whether a cell holds a label, an event or a number, as the study's outcome needs."""
    outcome = schema.outcome
    if isinstance(outcome, Number):
        read = cell_reader(outcome.measure, schema, decimal)
        return lambda text: not math.isnan(read(text)[0])
    return Lookup((outcome.events if outcome else schema.labels).values()).__contains__


def meets(cells: Cells, condition: Condition, column: Column | None, schema: Schema, decimal: str) -> Array:
    """Which cells meet `condition`. `column` lends its codes, if the study also learns from this column."""
    if condition.values is not None:
        return each(cells, Lookup([condition.values]).__contains__, bool)
    if column is None or column.values is not None:
        column = Column(min=-1e300, max=1e300)
    values = _unclamped(cells, column, schema, decimal)[0]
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
        text = text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
        key = id_key(captured(schema.id_pattern, tidy(text)) if schema.id_pattern else text)
        return ROUNDED_ID if key is None else "" if key in missing or is_no_id(key) else key

    return each(cells, read, str)


CHUNK_ROWS = 16384
OTHER_PART = "a {} part, which is never learned from"


@dataclass(frozen=True)
class Request:
    """Without `labelled`, rows are read for prediction: no label, id or filter is needed.

    `extra` columns must be there and `optional` ones may be. Both come back as text. `known` ones are
    given by a partition's folder, so the file may lack them. Follow-up is judged as of `today`.
    """

    schema: Schema
    part: str = "train"
    labelled: bool = True
    extra: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    today: date = field(default_factory=day_at)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a table must have."""
        schema = self.schema
        roles = (*schema.targets, schema.identifier, *choosing(schema)) if self.labelled else ()
        names = (*schema.columns, *roles, *self.extra)
        return tuple(dict.fromkeys(name for name in names if name and name not in self.known))

    def is_measure(self, name: str) -> bool:
        """Whether the study reads this column as numbers."""
        uses = (self.schema.columns.get(name), self.schema.keep.get(name), self.schema.drop.get(name))
        outcome = (getattr(self.schema.outcome, key, None) for key in ("time", "column"))
        return name in outcome or next((use.values is None for use in uses if use), False)


def choosing(schema: Schema) -> tuple[str, ...]:
    """The columns that decide which rows are used."""
    index = schema.follow_up.index if schema.follow_up else None
    return tuple(filter(None, (*schema.keep, *schema.drop, index, schema.ordered_by)))


@dataclass(repr=False)
class Chunk:
    """Consecutive rows as they were found.

    `place` says where a row is, for a person at the site. `faults` marks, by cause, the rows that cannot be
    used, and `remarks` those that were changed. `skipped` lists, by cause, the places of what gave no row,
    and `noted` those of what may touch any number of rows.
    """

    size: int
    place: Callable[[int], str]
    cells: dict[str, Cells] = field(default_factory=dict)
    images: Array | None = None
    labels: Cells | None = None
    ids: Cells | None = None
    faults: dict[str, Array] = field(default_factory=dict)
    remarks: dict[str, Array] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    noted: dict[str, list[str]] = field(default_factory=dict)
    usual_decimal: str = "."
    labels_by_name: bool = False


def nothing_but(skipped: dict[str, list[str]]) -> Chunk:
    return Chunk(0, str, skipped=skipped)


def other_parts(request: Request, parts: Container[str]) -> Chunk:
    """A site deletes what it has read, so it must hear of the parts that it did not."""
    unread = [part for part in ("val", "test") if part in parts and request.part == "train"]
    return nothing_but({OTHER_PART.format(part): [part] for part in unread})


def row_from(start: int, word: str = "row") -> Callable[[int], str]:
    """The `place` of a chunk that follows `start` rows."""
    return lambda row: f"{word} {start + row + 1}"
