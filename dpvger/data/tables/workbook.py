"""Excel workbooks. Formulas are never run: a cell gives the value that was saved with it."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from dpvger.data import limits
from dpvger.data.cells import UNSAVED_CELL, Chunk, Request
from dpvger.data.tables.header import Layout, Row, TableHeader, best_header
from dpvger.errors import InputError
from dpvger.studies.spelling import as_measure, as_text, name_key

KIND = "an Excel workbook without a password"
MAX_SHEET_ROWS = 1 << 20
_PERCENT = re.compile(r'(?:[^"\\%]|"[^"]*"|\\.)*%').match

Cell = tuple[Any, str | None]
"""A value and its number format."""
Marks = tuple[dict[tuple[int, int], int], set[tuple[int, int]]]
"""By row from 1 and column from 0: the last row of each merged cell, and the formulas that have no value."""


@dataclass(frozen=True)
class Sheet:
    title: str
    cells: Callable[[], Iterable[Sequence[Cell]]]
    marks: Callable[[], Marks]


def read_workbook(path: Path, request: Request) -> Iterator[Chunk]:
    schema = request.schema
    with sheets_of(path) as sheets:
        named = [sheet for sheet in sheets if name_key(sheet.title) == name_key(schema.sheet or "")]
        if schema.sheet and not named and request.labelled:
            raise InputError(f"{path}: has no sheet {schema.sheet!r}. Correct `data.sheet`, or remove it.")
        found = [(sheet, best_header(sheet_rows(path, sheet), request)) for sheet in named or sheets]
        whole = [pair for pair in found if pair[1].score(request) == len(request.columns)]
        if len(whole) > 1:
            raise InputError(f"{path}: {len(whole)} sheets have the columns. Name one with `data.sheet`.")
        sheet, header = max(found, key=lambda pair: pair[1].score(request))
        if schema.header and not whole:
            sheet, header = found[0][0], TableHeader(0, schema.header)
        layout = Layout(header, str(path), request, "", "row")
        yield from layout.chunks(_records(path, sheet, layout, request))


def sheet_rows(path: Path, sheet: Sheet) -> Iterator[Row]:
    return ((number, [as_text(value) for value, _ in cells]) for number, cells in _numbered(path, sheet))


def _records(path: Path, sheet: Sheet, layout: Layout, request: Request) -> Iterator[Row]:
    """A merged cell counts for each of its rows that has a wanted value of its own: one record stays one."""
    header, positions, decimal = layout.header, layout.positions, request.schema.decimal
    measures = {at for name, at in positions.items() if request.is_measure(name)}
    with limits.decoding(path, KIND):
        merged, unsaved = sheet.marks()
    above: dict[int, tuple[int, str]] = {}
    for number, cells in _numbered(path, sheet):
        texts = [
            _measure(*it, decimal) if at in measures else as_text(it[0], decimal)
            for at, it in enumerate(cells)
        ]
        texts += [""] * (len(header.names) - len(texts))
        has_its_own = any(texts[at].strip() for at in positions.values())
        for at in positions.values():
            if (number, at) in unsaved:
                texts[at] = UNSAVED_CELL
            if (number, at) in merged and number > header.line:
                above[at] = merged[number, at], texts[at]
            elif has_its_own and at in above and number <= above[at][0]:
                texts[at] = above[at][1]
        yield number, texts


def _measure(value: Any, form: str | None, decimal: str | None) -> str:
    if type(value) in (int, float) and _PERCENT(form or ""):
        return as_measure(round(value * 100, 10), decimal) + "%"
    return as_measure(value, decimal)


def _numbered(path: Path, sheet: Sheet) -> Iterator[tuple[int, Sequence[Cell]]]:
    rows = enumerate(sheet.cells(), start=1)
    while True:
        with limits.decoding(path, KIND):
            if not (block := list(islice(rows, 128))):
                return
        if block[-1][0] > MAX_SHEET_ROWS:
            raise InputError(f"{path}: has more than Excel's limit of {MAX_SHEET_ROWS:,} rows. Use CSV.")
        yield from block


@contextmanager
def sheets_of(path: Path) -> Iterator[list[Sheet]]:
    """The visible sheets."""
    with path.open("rb") as file:
        with limits.decoding(path, KIND):
            sheets = list(
                _xlsx(path, file) if limits.first_bytes(path).startswith(limits.ZIP) else _xls(path)
            )
        if not sheets:
            raise InputError(f"{path}: has no visible sheet. Unhide the one with the data.")
        yield sheets


def _xlsx(path: Path, file: Any) -> Iterator[Sheet]:
    import openpyxl

    limits.check_archive(path, "workbook")
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)

    def cells(sheet: Any) -> Iterator[list[Cell]]:
        sheet.reset_dimensions()  # Many writers declare a wrong size.
        for row in sheet.iter_rows():
            yield [(it.value, it.number_format if it.data_type == "n" else None) for it in row]

    def marks(sheet: Any) -> Marks:
        """openpyxl's streaming reader keeps neither."""
        merged, unsaved = {}, set()
        # XlsxWriter saves 0 for every formula, and asks for them to be calculated on opening.
        settings = b"".join(
            book._archive.read(it) for it in book._archive.namelist() if it == "xl/workbook.xml"
        )
        blank = ("", "0") if b'calcId="124519" fullCalcOnLoad="1"' in settings else ("",)
        for _, it in iterparse(sheet._get_source()):
            if it.tag.endswith("}mergeCell"):
                left, top, _, bottom = openpyxl.utils.range_boundaries(it.get("ref"))
                merged[top, left - 1] = bottom
            elif it.tag.endswith("}c") and len(it) and it[0].tag.endswith("}f") and it.get("t", "n") == "n":
                if it.findtext("{*}v", "") in blank and it.get("r"):
                    row, column = openpyxl.utils.coordinate_to_tuple(it.get("r"))
                    unsaved.add((row, column - 1))
            elif it.tag.endswith("}row"):
                it.clear()
        return merged, unsaved

    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        yield Sheet(sheet.title, partial(cells, sheet), partial(marks, sheet))


def _xls(path: Path) -> Iterator[Sheet]:
    import xlrd  # type: ignore[import-untyped]

    limits.check_size(path, path.stat().st_size, "workbook")
    book = xlrd.open_workbook(path, logfile=io.StringIO(), formatting_info=True, ragged_rows=True)

    def cell(it: Any) -> Cell:
        if it.ctype == xlrd.XL_CELL_DATE and it.value < 2958466:  # The year 10000.
            return xlrd.xldate_as_datetime(abs(it.value), book.datemode), None
        value = xlrd.error_text_from_code.get(it.value) if it.ctype == xlrd.XL_CELL_ERROR else it.value
        return value, book.format_map[book.xf_list[it.xf_index].format_key].format_str

    def visible(sheet: Any) -> Sheet:
        merged = {(top + 1, left): bottom for top, bottom, left, _ in sheet.merged_cells}
        return Sheet(sheet.name, lambda: (list(map(cell, row)) for row in sheet), lambda: (merged, set()))

    return (visible(sheet) for sheet in book.sheets() if not sheet.visibility)
