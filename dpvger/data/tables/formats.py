"""Picks a table's reader by its first bytes, whatever the file is called."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from dpvger.data import limits
from dpvger.data.chunks import Chunk, Request, nothing_but
from dpvger.data.images.folders import files_under
from dpvger.data.tables.delimited import read_delimited
from dpvger.data.tables.parquet import read_parquet
from dpvger.data.tables.workbook import read_workbook
from dpvger.errors import InputError

NOT_A_TABLE = "a file whose name does not end in .csv, .tsv, .gz, .xlsx or .parquet"
_READERS = {"parquet": read_parquet, "workbook": read_workbook, "text": read_delimited}
_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".gz", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq"}


def format_of(path: Path) -> Literal["parquet", "workbook", "text"]:
    start = limits.first_bytes(path)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: is an old or password-protected workbook. Save it as plain .xlsx or CSV.")
    if path.suffix.lower() == ".npz" or start.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        raise InputError(f"{path}: holds images, not a table. Give a CSV, Excel or Parquet file.")
    return "parquet" if start.startswith(b"PAR1") else "workbook" if start.startswith(limits.ZIP) else "text"


def read_table(path: Path, request: Request) -> Iterator[Chunk]:
    """A folder's tables are read as one, in the order of their names."""
    schema = request.schema
    if request.labelled and schema.label is None:
        raise InputError(f"{path}: the study does not say which column is the label. Set `data.label`.")
    for chunk in _read_folder(path, request) if path.is_dir() else _READERS[format_of(path)](path, request):
        if request.labelled and chunk.size:
            chunk.labels = chunk.cells[schema.label or ""]
            chunk.ids = chunk.cells[schema.identifier] if schema.identifier else None
        yield chunk


def _read_folder(folder: Path, request: Request) -> Iterator[Chunk]:
    every = files_under(folder)
    files = [file for file in every if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{folder}: holds no CSV, Excel or Parquet file. Check the path.")
    yield nothing_but({NOT_A_TABLE: [str(file) for file in every if file.suffix.lower() not in _SUFFIXES]})
    for number, file in enumerate(files, start=1):
        if not (folder / file).stat().st_size:
            yield nothing_but({"an empty file": [str(file)]})
            continue
        try:
            for chunk in _READERS[format_of(folder / file)](folder / file, request):
                chunk.place = _within(file, chunk.place)
                yield chunk
        except InputError as error:
            # A file inside may be named after a patient.
            where = f"{folder}, table {number} of {len(files)} in order of name"
            raise InputError(str(error).replace(str(folder / file), where)) from None


def _within(file: Path, place: Callable[[int], str]) -> Callable[[int], str]:
    return lambda row: f"{file}, {place(row)}"
