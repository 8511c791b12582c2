"""Formats whose columns have types: Parquet and Arrow through pyarrow, Stata and SAS through pandas, .npz."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import Cells
from dpvger.data.chunks import CHUNK_ROWS, Chunk, Request, row_from
from dpvger.data.tables.header import TableHeader
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import MAX_VALUES
from dpvger.studies.schema import Schema
from dpvger.studies.spelling import Lookup, as_measure, as_text, id_key

Choose = Callable[[list[str]], dict[str, str]]
"""From all of a file's column names to the wanted ones, each under the study's name for it."""
Batches = Iterator[dict[str, Cells]]


def read_typed(path: Path, kind: str, request: Request) -> Iterator[Chunk]:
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
    spell = as_measure if request.is_measure(name) else as_text
    return column if column.dtype.kind in "iuf" else [spell(cell, request.schema.decimal) for cell in column]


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
    texts = [*map(as_text, words.to_pylist()), ""]
    return [texts[index] for index in column.indices.cast(arrow.int64()).fill_null(-1).to_pylist()]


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
            cells = {name: typed_cells(frame[it].to_numpy(), name, request) for name, it in wanted.items()}
            for name, column in wanted.items():
                listed = Lookup([_listed(name, request.schema)])
                words: dict[Any, str] = {
                    n: it for n, it in labels_of[column].items() if it in listed and str(n) not in listed
                }
                if words:
                    cells[name] = typed_cells(
                        np.array([words.get(n, n) for n in cells[name]], object), name, request
                    )
            yield cells


def _listed(name: str, schema: Schema) -> Iterator[str]:
    yield from chain(schema.missing, *(schema.labels.values() if name == schema.label else ()))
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
            padding = 80 - len(
                np.fromfile(path, np.uint8, offset=path.stat().st_size - 80).tobytes().rstrip(b" ")
            )
            frames.nobs = -((frames.record_start + padding - path.stat().st_size) // frames.record_length)
        for frame in frames:
            frame = frame.rename(columns=as_text).replace(
                16.0**-65, 0.0
            )  # How pandas reads a transport file's 0.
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
