"""Excel workbooks (.xlsx). Formulas are never run: a cell gives the value that was saved with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from dpvger.data import limits
from dpvger.data.chunks import Chunk, Request
from dpvger.data.tables.header import Row, TableHeader, best_header, chunks_below
from dpvger.errors import InputError
from dpvger.studies.spelling import as_text, name_key

KIND = "an Excel workbook (a zipped table must be unzipped first)"
MAX_SHEET_ROWS = 1 << 20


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
        rows = sheet_rows(path, sheet, schema.decimal)
        yield from chunks_below(header, rows, str(path), request, ragged=True)


@contextmanager
def sheets_of(path: Path) -> Iterator[list[Any]]:
    """The visible sheets."""
    import openpyxl

    with path.open("rb") as file:
        with limits.decoding(path, KIND):
            limits.check_archive(path, "workbook")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if not sheets:
            raise InputError(f"{path}: has no visible sheet. Unhide the one with the data.")
        yield sheets


def sheet_rows(path: Path, sheet: Any, decimal: str | None = None) -> Iterator[Row]:
    sheet.reset_dimensions()  # Many writers declare a wrong size.
    rows = enumerate(sheet.iter_rows(values_only=True), start=1)
    while True:
        with limits.decoding(path, KIND):
            block = list(islice(rows, 128))
        if not block:
            return
        if block[-1][0] > MAX_SHEET_ROWS:
            raise InputError(f"{path}: has more than Excel's limit of {MAX_SHEET_ROWS:,} rows. Use CSV.")
        for number, cells in block:
            yield number, [as_text(cell, decimal) for cell in cells]
