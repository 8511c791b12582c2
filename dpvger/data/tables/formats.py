"""Picks a table's reader by its first bytes, whatever the file is called."""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from dpvger.data import limits
from dpvger.data.chunks import Chunk, Request, nothing_but
from dpvger.data.images.folders import files_under
from dpvger.data.tables import typed, workbook
from dpvger.data.tables.delimited import read_delimited
from dpvger.data.tables.header import NoColumn, NoHeader, TableHeader
from dpvger.errors import InputError

NOT_A_TABLE = "a file that is no table, such as a README"
TEXT = "a text file"
_READ = {
    rb"PAR1": "a Parquet file",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01": "a Stata file",
    rb"HEADER RECORD\*{7}LIBRARY|\0{12}\xc2\xea\x81\x60": "a SAS file",
    rb"\xd0\xcf\x11\xe0|PK\x03\x04": workbook.KIND,
}
_NAMED = {
    rb"\$FL[23]@": "an SPSS file",
    rb"HEADER RECORD\*{7}LIBV8|\*\*COMPRESSED\*\*": "a SAS transport file that is not of version 5",
    rb"RD[XA]\d\n|X\n\0\0\0": "an R data file",
    rb"FEA1": "a Feather file of version 1",
    rb"ORC[\0-\x08\n-\x1f]|Obj\x01|\x89HDF|\x80[\x02-\x05]": "an ORC, Avro, HDF5 or pickle file",
    rb"SQLite format 3|\0\x01\0\0Standard (Jet|ACE) DB": "a database",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar(\x0000|  \0)": "a 7z, RAR or tar archive",
    rb"%PDF-": "a PDF document",
    rb"(\xef\xbb\xbf)?\s*(?i:<\?xml|<!doctype|<html|<table)": "an HTML or XML document",
    rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"': "a JSON file",
}
_SUFFIX = re.compile(
    r"\.([ct]sv|psv|tab|txt|data|gz|bz2|xz|zst|zip|npz|xls[xmb]?|ods|parquet|pq|feather|arrow|dta|xpt|sas7bdat|z?sav)"
)
_ABOUT = re.compile(r"read.?me|licen[cs]e|change.?log|manifest|sums\b|dictionary|code.?book", re.IGNORECASE)


def format_of(path: Path) -> str:
    """TEXT, workbook.KIND, or a key of typed.READERS."""
    start = limits.first_bytes(path, 300)
    if start.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        raise _holds_images(path)
    kind = _kind(start, _READ)
    if start.startswith(limits.ZIP):
        with limits.decoding(path, workbook.KIND), zipfile.ZipFile(path) as archive:
            members = limits.members_of(archive)
        if members and all(name.endswith(".npy") for name in members):
            if any(name.endswith("images.npy") for name in members):
                raise _holds_images(path)
            return typed.NPZ
        if {"mimetype", "xl/workbook.bin"} & set(members):
            raise InputError(f"{path}: is an OpenDocument or .xlsb workbook. Save it as .xlsx or CSV.")
        if not any(name.startswith(("xl/", "[Content_Types]")) for name in members):
            if len(members) != 1:
                raise InputError(f"{path}: is a zip archive of {len(members)} files. Unzip it to a folder.")
            kind = None
    if kind:
        return kind
    with limits.decoding(path, TEXT), limits.open_unpacked(path) as file:
        start = file.read(300)
    if kind := _kind(start, _READ):
        raise InputError(f"{path}: is compressed, and holds {kind}. Unpack it first.")
    if kind := _kind(start, _NAMED):
        raise InputError(f"{path}: is {kind}, which is not read. Export its table as CSV.")
    return TEXT


def _holds_images(path: Path) -> InputError:
    return InputError(f"{path}: holds images, not a table. Give a CSV, Excel or Parquet file.")


def _kind(start: bytes, kinds: dict[bytes, str]) -> str | None:
    return next((kind for mark, kind in kinds.items() if re.match(mark, start, re.DOTALL)), None)


def _read_file(path: Path, request: Request) -> Iterator[Chunk]:
    if (kind := format_of(path)) in typed.READERS:
        return typed.read_typed(path, kind, request)
    return (read_delimited if kind == TEXT else workbook.read_workbook)(path, request)


def read_table(path: Path, request: Request) -> Iterator[Chunk]:
    """A folder's tables are read as one, in the order of their names."""
    schema = request.schema
    if request.labelled and schema.label is None:
        raise InputError(f"{path}: the study does not say which column is the label. Set `data.label`.")
    for chunk in _read_folder(path, request) if path.is_dir() else _read_file(path, request):
        if request.labelled and chunk.size:
            chunk.labels = chunk.cells[schema.label or ""]
            chunk.ids = chunk.cells[schema.identifier] if schema.identifier else None
        yield chunk


def _read_folder(folder: Path, request: Request) -> Iterator[Chunk]:
    every = files_under(folder)
    files = [file for file in every if _SUFFIX.fullmatch(file.suffix.lower())]
    if not files:
        raise InputError(f"{folder}: holds no CSV, Excel or Parquet file. Check the path.")
    yield nothing_but({NOT_A_TABLE: [str(file) for file in sorted(set(every) - set(files))]})
    for number, file in enumerate(files, start=1):
        try:
            yield from _read_part(folder, file, request)
        except InputError as error:
            prose = isinstance(error, NoHeader) and file.suffix.lower() == ".txt"
            if len(files) > 1 and (prose or (isinstance(error, NoColumn) and _ABOUT.search(file.name))):
                yield nothing_but({NOT_A_TABLE: [str(file)]})
                continue
            # A file inside may be named after a patient.
            where = f"{folder}, table {number} of {len(files)} in order of name"
            raise type(error)(str(error).replace(str(folder / file), where)) from None


def _read_part(folder: Path, file: Path, request: Request) -> Iterator[Chunk]:
    """Folders named COLUMN=VALUE, as Hive and Spark write them, give the columns that the file lacks."""
    if not limits.first_bytes(folder / file, 64).strip() and (folder / file).stat().st_size < 64:
        yield nothing_but({"an empty file": [str(file)]})
        return
    pairs = [part.split("=", 1) for part in file.parent.parts if "=" in part]
    keys = TableHeader(0, [unquote(key) for key, _ in pairs])
    values = [unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for _, value in pairs]
    known = {name: values[at] for name in (*request.columns, *request.optional) for at in keys.matches(name)}
    for chunk in _read_file(folder / file, replace(request, known=tuple(known))):
        chunk.cells = {name: [value] * chunk.size for name, value in known.items()} | chunk.cells
        chunk.place = _within(file, chunk.place)
        yield chunk


def _within(file: Path, place: Callable[[int], str]) -> Callable[[int], str]:
    return lambda row: f"{file}, {place(row)}"
