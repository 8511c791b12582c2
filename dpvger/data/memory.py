"""Reads what a program passes in: arrays, tensors, data frames and lists of dicts."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.data import cells
from dpvger.data.cells import CHUNK_ROWS, Chunk, Request, row_from
from dpvger.data.images import arrays
from dpvger.data.tables.formats import typed_cells
from dpvger.data.tables.header import TableHeader
from dpvger.errors import InputError
from dpvger.studies.schema import EVERYONE, Schema
from dpvger.studies.spelling import name_key

SOURCE = "records"


def read_memory(schema: Schema, values: Any, labels: Any, ids: Any) -> Iterator[Chunk]:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        kinds = "an array or a list of images" if schema.image else "a DataFrame, a list of dicts or an array"
        raise InputError(f"{SOURCE}: is a {type(values).__name__}. Give {kinds}.")
    size, chunks = _images(schema, values) if schema.image else _table(schema, values, labels is not None)
    outcomes = _outcome_columns(schema, labels, size)
    labels = np.full(size, EVERYONE) if outcomes else _one_each("label", labels, size)
    ids = _one_each("id", ids, size)
    start = 0
    for chunk in chunks:
        rows = slice(start, start := start + chunk.size)
        chunk.labels = None if labels is None else arrays.as_cells(labels[rows])
        chunk.ids = None if ids is None else arrays.as_cells(ids[rows])
        chunk.labels_by_name = True
        chunk.cells |= {name: typed_cells(it[rows], name, Request(schema)) for name, it in outcomes.items()}
        yield chunk


def _outcome_columns(schema: Schema, given: Any, size: int) -> dict[str, Array]:
    """From a table that names them, a tuple of columns, or an array with a row for each record."""
    if schema.outcome is None or given is None:
        return {}
    names = schema.outcome.columns
    request = Request(schema.model_copy(update={"columns": {}}), labelled=False, extra=names)
    first = given[0] if isinstance(given, list | tuple) and given else given
    if (
        isinstance(first, Mapping)
        or hasattr(given, "columns")
        or getattr(_column(first).dtype, "names", None)
    ):
        titles, columns = _named_columns(given, request)
        columns = [columns[TableHeader(0, titles).positions("labels", request)[name]] for name in names]
    else:
        columns = (
            list(given)
            if isinstance(given, tuple) and np.ndim(first)
            else list(np.atleast_2d(_column(given).T))
        )
    if len(columns) != len(names) or any(_column(column).shape != (size,) for column in columns):
        raise InputError(
            f"labels: needs {' and '.join(names)} for each of the {size} records. Give a DataFrame with "
            "those columns, or a tuple with an array for each."
        )
    return dict(zip(names, map(_column, columns), strict=True))


def _array(given: Any) -> Array:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)


def _column(given: Any) -> Array:
    """Lists, and pandas' own types, keep their cells as they are: one NaN must not round every long id."""
    typed = isinstance(getattr(given, "dtype", None), np.dtype) or hasattr(given, "detach")
    if typed or hasattr(given, "columns"):
        return _array(given)
    return np.array(given.astype(object) if hasattr(given, "astype") else given, object)


def _one_each(word: str, given: Any, size: int) -> Array | None:
    if given is None:
        return None
    column = _column(given).reshape(-1)
    if len(column) != size:
        raise InputError(f"There are {size} records but {len(column)} {word}s. Give one {word} per record.")
    return column


def _images(schema: Schema, values: Any) -> tuple[int, Iterator[Chunk]]:
    try:
        apart = isinstance(values, list | tuple)
        stacks = [_array(image)[None] for image in values] if apart else [_array(values)]
    except ValueError:
        stacks = [np.array(None)]
    for stack in stacks:
        if stack.dtype.kind not in "biuf":
            raise InputError(f"{SOURCE}: the images are not arrays of numbers. Convert them with np.asarray.")
        if len(stack):
            arrays.layout(stack.shape, schema.image, SOURCE)

    def chunks() -> Iterator[Chunk]:
        for index, stack in enumerate(stacks):
            for start in range(0, len(stack), step := arrays.rows_per_chunk(stack.shape)):
                yield arrays.image_chunk(stack[start : start + step], schema, SOURCE, index + start)

    return sum(map(len, stacks)), chunks()


def _table(schema: Schema, values: Any, labelled: bool) -> tuple[int, Iterator[Chunk]]:
    request = Request(schema, labelled=False, extra=cells.choosing(schema) if labelled else ())
    names, columns = _named_columns(values, request)
    found = {
        name: _column(columns[at]) for name, at in TableHeader(0, names).positions(SOURCE, request).items()
    }
    shapes = {column.shape for column in found.values()}
    if len(shapes) > 1 or len(min(shapes)) != 1:
        raise InputError(f"{SOURCE}: each column needs one value per row. For one row, give [{{...}}].")
    size = min(shapes)[0]

    def chunks() -> Iterator[Chunk]:
        for start in range(0, size, CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            cells = {name: typed_cells(column[rows], name, request) for name, column in found.items()}
            yield Chunk(min(CHUNK_ROWS, size - start), row_from(start), cells)

    return size, chunks()


def _named_columns(values: Any, request: Request) -> tuple[list[str], list[Any]]:
    if hasattr(values, "items"):
        pairs = list(values.items())
        return [str(name) for name, _ in pairs], [column for _, column in pairs]
    if titles := getattr(values, "column_names", None) or getattr(values, "columns", None):
        found = [values[title] for title in titles]  # Arrow and Polars, whose long ids must not be floats.
        lists = [each.to_pylist() if hasattr(each, "to_pylist") else list(each) for each in found]
        return [str(title) for title in titles], lists
    if fields := getattr(getattr(values, "dtype", None), "names", None):
        return list(fields), [values[name] for name in fields]
    if not len(values):
        return list(request.columns), [[] for _ in request.columns]
    if isinstance(values, list | tuple) and all(isinstance(row, Mapping) for row in values):
        keys = _keys_of(values, request)
        return [str(key) for key in keys], [[row.get(key) for row in values] for key in keys]
    rows, names = _column(values), list(request.schema.columns)
    if rows.ndim != 2 or rows.shape[1] != len(names):
        raise InputError(
            f"{SOURCE}: each row needs {len(names)} values, in this order: {', '.join(names)}. "
            "Or give a DataFrame or a list of dicts, whose columns are found by name."
        )
    return names, list(rows.T)


def _keys_of(rows: Sequence[Mapping[Any, Any]], request: Request) -> list[Any]:
    """A row may leave a key out, but not spell it otherwise than the rest do."""
    first_with = {tuple(row): number for number, row in reversed(list(enumerate(rows, start=1)))}
    kinds = sorted(first_with, key=first_with.__getitem__)
    keys = list(dict.fromkeys(key for kind in kinds for key in kind))
    found = TableHeader(0, [str(key) for key in keys]).positions(SOURCE, request)
    wanted = [keys[at] for at in found.values()]
    for key in wanted:
        beside = {other for kind in kinds if key in kind for other in kind}.union(wanted)
        strangers = {name_key(str(other)): other for other in keys if other not in beside}
        for close in get_close_matches(name_key(str(key)), strangers, n=1):
            number = next(first_with[kind] for kind in kinds if strangers[close] in kind)
            raise InputError(
                f"{SOURCE}, row {number}: has the key {strangers[close]!r}. Did you mean {key!r}? "
                f"Correct it; or, if that value is missing, add {key!r}: None."
            )
    return keys
