"""Parquet files, a batch of the wanted columns at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpvger.data import limits
from dpvger.data.cells import Cells
from dpvger.data.chunks import CHUNK_ROWS, Chunk, Request, row_from
from dpvger.data.tables.header import TableHeader
from dpvger.errors import InputError
from dpvger.studies.spelling import as_text

KIND = "a Parquet file"


def column_names(path: Path) -> list[str]:
    from pyarrow import parquet

    with limits.decoding(path, KIND):
        return list(parquet.read_schema(path).names)


def read_parquet(path: Path, request: Request) -> Iterator[Chunk]:
    from pyarrow import parquet

    names = column_names(path)
    wanted = {
        name: names[index] for name, index in TableHeader(0, names).positions(str(path), request).items()
    }
    columns = list(set(wanted.values()))
    with path.open("rb") as handle:
        with limits.decoding(path, KIND):
            _check(path, parquet.ParquetFile(handle), columns)
            # As dictionaries, long texts that repeat are unpacked once.
            file = parquet.ParquetFile(handle, read_dictionary=columns)
            batches = file.iter_batches(CHUNK_ROWS, columns=columns, use_threads=False)
        start = 0
        while True:
            with limits.decoding(path, KIND):
                if (batch := next(batches, None)) is None:
                    return
                cells = {name: _cells(batch.column(column)) for name, column in wanted.items()}
            yield Chunk(len(batch), row_from(start), cells)
            start += len(batch)


def _check(path: Path, file: Any, columns: list[str]) -> None:
    groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    limits.check_rows(path, sum(group.num_rows for group in groups))
    limits.check_size(path, sum(group.total_byte_size for group in groups))
    for name in columns:
        if file.schema_arrow.field(name).type.num_fields:
            raise InputError(f"{path}: column {name!r} holds lists or structures. Give one value per cell.")


def _cells(column: Any) -> Cells:
    import pyarrow as arrow

    kind = column.type
    if arrow.types.is_floating(kind) or (arrow.types.is_integer(kind) and not column.null_count):
        numbers: Cells = column.to_numpy(zero_copy_only=False)
        return numbers
    if arrow.types.is_decimal(kind) and kind.scale > 0:
        return _cells(column.cast(arrow.string()).cast(arrow.float64()))
    if isinstance(kind, arrow.BaseExtensionType) or arrow.types.is_fixed_size_binary(kind):
        return [cell.hex() if isinstance(cell, bytes) else as_text(cell) for cell in column.to_pylist()]
    if not arrow.types.is_dictionary(kind):
        column = column.cast(arrow.large_string()).dictionary_encode()
    words = column.dictionary
    if not arrow.types.is_binary(words.type):
        words = words.cast(arrow.large_string()).cast(arrow.large_binary())
    texts = [*map(as_text, words.to_pylist()), ""]
    return [texts[index] for index in column.indices.cast(arrow.int64()).fill_null(-1).to_pylist()]
