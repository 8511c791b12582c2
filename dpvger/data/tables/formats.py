"""Picks a table's reader by its first bytes, whatever the file is called, and reads the typed formats.

Those are Parquet and Arrow through pyarrow, Stata and SAS through pandas, and .npz.
"""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import CHUNK_ROWS, Cells, Chunk, Coded, Request, choosing, nothing_but, row_from
from dpvger.data.images.folders import files_under
from dpvger.data.tables import workbook
from dpvger.data.tables.delimited import read_delimited
from dpvger.data.tables.header import TableHeader
from dpvger.errors import InputError, NoColumn, NoHeader
from dpvger.studies.encoder_settings import MAX_VALUES
from dpvger.studies.schema import EVERYONE, Schema
from dpvger.studies.spelling import Lookup, as_measure, as_text, id_key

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
    """TEXT, workbook.KIND, or a key of READERS."""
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
            return NPZ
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


def read_table(path: Path, request: Request) -> Iterator[Chunk]:
    """A folder's tables are read as one, in the order of their names."""
    schema = request.schema
    if request.labelled and not schema.targets:
        raise InputError(f"{path}: the study does not say which column is the label. Set `data.label`.")
    for chunk in _read_folder(path, request) if path.is_dir() else _read_file(path, request):
        if request.labelled and chunk.size:
            chunk.labels = chunk.cells[schema.label] if schema.label else [EVERYONE] * chunk.size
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


Choose = Callable[[list[str]], dict[str, str]]
"""From all of a file's column names to the wanted ones, each under the study's name for it."""
Batches = Iterator[dict[str, Cells]]


def _read_file(path: Path, request: Request) -> Iterator[Chunk]:
    if (kind := format_of(path)) not in READERS:
        yield from (read_delimited if kind == TEXT else workbook.read_workbook)(path, request)
        return

    def wanted(names: list[str]) -> dict[str, str]:
        return {name: names[at] for name, at in TableHeader(0, names).positions(str(path), request).items()}

    batches, start = READERS[kind](path, wanted, request), 0
    while True:
        with limits.decoding(path, kind):
            if not (cells := next(batches, None)):
                return
        yield Chunk(size := max(map(len, cells.values())), row_from(start), cells)
        start += size


def column_names(path: Path, kind: str) -> list[str]:
    names: list[str] = []
    nothing = Request(Schema.model_construct(), labelled=False)
    with limits.decoding(path, kind):
        next(READERS[kind](path, lambda found: names.extend(found) or {}, nothing), None)  # type: ignore[func-returns-value]
    return names


def typed_cells(column: Array, name: str, request: Request) -> Cells:
    if column.dtype.kind in "iuf":
        return column
    spell = as_measure if request.is_measure(name) else as_text
    # Numbers with gaps, as in a list of dicts, mean the same without passing through text.
    if spell is as_measure and name not in choosing(request.schema):
        numbers = [it if type(it) in (int, float) and abs(it) < 2**53 else as_text(it) for it in column]
        if not any(it for it in numbers if isinstance(it, str)):
            return np.array([np.nan if it == "" else it for it in numbers], float)
    return [spell(cell, request.schema.decimal) for cell in column]


def _parquet(path: Path, choose: Choose, request: Request) -> Batches:
    from pyarrow import parquet

    with path.open("rb") as handle:
        wanted, about = choose(parquet.read_schema(handle).names), parquet.read_metadata(handle)
        groups = [about.row_group(index) for index in range(about.num_row_groups)]
        limits.check_rows(path, sum(group.num_rows for group in groups))
        limits.check_size(path, sum(group.total_byte_size for group in groups))
        # As dictionaries, long texts that repeat are unpacked once. Delta encodings cannot be read so.
        parts = (group.column(index) for group in groups for index in range(group.num_columns))
        delta = {part.path_in_schema for part in parts if "DELTA" in "".join(part.encodings)}
        columns = set(wanted.values())
        file = parquet.ParquetFile(handle, read_dictionary=list(columns - delta))
        for batch in file.iter_batches(CHUNK_ROWS, columns=list(columns), use_threads=False):
            yield {name: _arrow_cells(batch[it], name, path, request) for name, it in wanted.items()}


def _arrow(path: Path, choose: Choose, request: Request) -> Batches:
    from pyarrow import ipc

    with path.open("rb") as handle:
        whole = limits.first_bytes(path).startswith(b"ARROW1")
        file = (ipc.open_file if whole else ipc.open_stream)(handle)
        wanted, size = choose(file.schema.names), 0
        for batch in map(file.get_batch, range(file.num_record_batches)) if whole else file:
            limits.check_size(path, size := size + batch.nbytes)
            for part in (batch.slice(start, CHUNK_ROWS) for start in range(0, len(batch), CHUNK_ROWS)):
                yield {name: _arrow_cells(part[it], name, path, request) for name, it in wanted.items()}


def _arrow_cells(column: Any, name: str, path: Path, request: Request) -> Cells:
    import pyarrow as arrow

    kind = column.type
    if kind.num_fields:
        raise InputError(f"{path}: column {name!r} holds lists or structures. Give one value per cell.")
    if arrow.types.is_floating(kind) or (arrow.types.is_integer(kind) and not column.null_count):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if arrow.types.is_decimal(kind) and kind.scale > 0:
        if name == request.schema.identifier:
            return list(map(_decimal_id, column.to_pylist()))
        return _arrow_cells(column.cast(arrow.string()).cast(arrow.float64()), name, path, request)
    if isinstance(kind, arrow.BaseExtensionType) or arrow.types.is_fixed_size_binary(kind):
        return [cell.hex() if isinstance(cell, bytes) else as_text(cell) for cell in column.to_pylist()]
    if not arrow.types.is_dictionary(kind):
        column = column.cast(arrow.large_string()).dictionary_encode()
    words = column.dictionary
    if not arrow.types.is_binary(words.type):
        words = words.cast(arrow.large_string()).cast(arrow.large_binary())
    indices: Array = column.indices.cast(arrow.int64()).fill_null(len(words)).to_numpy()
    used, places = np.unique(indices, return_inverse=True)
    texts = [*words.to_pylist(), None]
    return Coded([as_text(texts[at]) for at in used.tolist()], places)


def _decimal_id(number: Any) -> str:
    """Ledgers hold the id that the nearest float gives, so exact digits serve only where that gives none."""
    text = as_text(number if number is None else float(number))
    return text if id_key(text) is not None else f"{number:f}".rstrip("0").rstrip(".")


def _stata(path: Path, choose: Choose, request: Request) -> Batches:
    """A value stands for its value label where the study lists the label, and not the value."""
    from pandas.io.stata import StataReader

    with StataReader(path, compression=None) as about:
        names, labels = list(about.variable_labels()), about.value_labels()
        labels_of = {name: labels.get(key, {}) for name, key in zip(names, about._lbllist, strict=True)}  # type: ignore[attr-defined]
    wanted = choose(names)
    columns = list(set(wanted.values()))
    with StataReader(
        path, convert_categoricals=False, columns=columns, chunksize=CHUNK_ROWS, compression=None
    ) as frames:
        for frame in frames:
            cells: dict[str, Any] = {
                name: typed_cells(frame[it].to_numpy(), name, request) for name, it in wanted.items()
            }
            for name, column in wanted.items():
                listed = Lookup([_listed(name, request.schema)])
                named = labels_of[column].items()
                words: dict[Any, str] = {n: it for n, it in named if it in listed and str(n) not in listed}
                if words:
                    texts = np.array([words.get(n, n) for n in cells[name]], object)
                    cells[name] = typed_cells(texts, name, request)
            yield cells


def _listed(name: str, schema: Schema) -> Iterator[str]:
    yield from chain(schema.missing, *(schema.labels.values() if name == schema.label else ()))
    if schema.outcome and name == schema.outcome.columns[-1]:
        yield from schema.outcome.codes
    if column := schema.columns.get(name):
        yield from chain(column.missing, column.codes, *(column.values or {}).values())
    yield from chain(*(it[name].values or () for it in (schema.keep, schema.drop) if name in it))


def _sas(path: Path, choose: Choose, request: Request) -> Batches:
    import pandas

    transport = limits.first_bytes(path).startswith(b"HEADER")
    options: Any = {"format": "xport" if transport else "sas7bdat", "encoding": None, "compression": None}
    with pandas.read_sas(path, chunksize=CHUNK_ROWS, **options) as frames:
        if transport:
            # pandas takes blank text near the file's end for padding, and so loses short rows.
            end = np.fromfile(path, np.uint8, offset=path.stat().st_size - 80).tobytes()
            padding = 80 - len(end.rstrip(b" "))
            frames.nobs = -((frames.record_start + padding - path.stat().st_size) // frames.record_length)
        for frame in frames:
            # pandas reads a transport file's 0 as the least number of that format.
            frame = frame.rename(columns=as_text).replace(16.0**-65, 0.0)
            wanted = choose(list(frame.columns))
            yield {name: typed_cells(frame[it].to_numpy(), name, request) for name, it in wanted.items()}


def _npz(path: Path, choose: Choose, request: Request) -> Batches:
    """Each array is a column. One of two dimensions, such as `x`, gives the columns x0, x1 and so on."""
    limits.check_archive(path)
    with np.load(path, allow_pickle=False) as file:
        try:
            arrays = dict(file)
        except ValueError:
            raise InputError(f"{path}: is damaged, or holds Python objects. Save numbers or text.") from None
    shapes = [array.shape for array in arrays.values()]
    if any(len(shape) not in (1, 2) or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(f"{path}: its arrays are not the columns of a table. Give each a row per record.")
    columns: list[tuple[str, Array]] = []
    for name, array in arrays.items():
        limits.check_rows(path, size := len(array))
        if array.ndim == 1 or array.shape[1] == 1:
            columns.append((name, array.reshape(-1)))
        if array.ndim == 2:
            columns += [(f"{name}{at}", column) for at, column in enumerate(array.T[:MAX_VALUES])]
    wanted, named = choose([name for name, _ in columns]), dict(columns)
    for rows in (slice(start, start + CHUNK_ROWS) for start in range(0, size, CHUNK_ROWS)):
        yield {name: typed_cells(named[it][rows], name, request) for name, it in wanted.items()}


NPZ = "an .npz file"
READERS = {
    NPZ: _npz,
    "a Parquet file": _parquet,
    "an Arrow file": _arrow,
    "a Stata file": _stata,
    "a SAS file": _sas,
}
