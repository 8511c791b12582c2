"""Turns a user's file, or arrays in memory, into records, and says what it dropped or changed.

A bad row is dropped or mended by itself, and counted. The counts are exact, so they stay at the site. Only a
fault of the whole file raises an error.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base import console, stopping
from dpvger.base.files import Array
from dpvger.data import cells, dates, limits
from dpvger.data.cells import CHUNK_ROWS, OTHER_PART, Chunk, Request, row_from
from dpvger.data.dates import WAITING
from dpvger.data.images import arrays, folders
from dpvger.data.tables.formats import read_table, typed_cells
from dpvger.data.tables.header import OPEN_QUOTE, TableHeader
from dpvger.errors import InputError
from dpvger.studies.numbers import MISSING
from dpvger.studies.records import NO_LABEL, Records, joined
from dpvger.studies.schema import EVERYONE, Number, Schema, Survival
from dpvger.studies.spelling import Lookup, name_key

DROPPED = "dropped: "
SKIPPED = "skipped: "
SHARED_ID = "the id of an earlier row that differs, so only that one is used; give each record its own id"
UNLISTED_LABEL = "a label that is not in data.labels"
FILTERED = "filtered out by data."
NO_LABEL_GIVEN = "no label"
UNORDERED = "neither a number nor a date, so it comes last among its patient's rows; see data.date_order"
UNRANKED = (
    "a patient's later row with another outcome, so the result depends on how the file is sorted; "
    "name the column that orders a patient's rows in data.order"
)
CENSORED = (
    "Warning: if rows have no label because their patients were lost to follow-up, or are still followed, "
    "then leaving them out overstates every risk. Use `data.outcome: {kind: survival, ...}` for the lost, "
    "and `data.follow_up` for the others."
)
MAX_PLACES = 3


@dataclass(frozen=True)
class Reading:
    """`tally` counts the rows that were dropped or changed, by cause. It is exact, so it stays local.

    Its keys never quote a value from the file. Those of dropped rows start with DROPPED, and those of files
    or lines that gave no row with SKIPPED. `places` gives the first few lines or files of each cause. A
    file's name may be a patient's: show `places`, never log it. `extras` holds the text of further columns,
    and `rows` the positions in the input of the usable records.
    """

    records: Records
    tally: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict, repr=False)
    extras: dict[str, Array] = field(default_factory=dict, repr=False)
    rows: Array = field(default_factory=lambda: np.zeros(0, np.int64), repr=False)

    @property
    def dropped(self) -> int:
        return sum(count for cause, count in self.tally.items() if cause.startswith(DROPPED))


def read_records(
    path: Path,
    schema: Schema,
    part: str = "train",
    extra: Sequence[str] = (),
    optional: Sequence[str] = (),
    today: date | None = None,
) -> Reading:
    """Labelled records, with ids if the schema names any. `part` picks among a source's splits."""
    return _read(
        path, Request(schema, part, True, tuple(extra), tuple(optional), today=today or dates.day_at())
    )


def read_unlabelled(
    path: Path, schema: Schema, extra: Sequence[str] = (), optional: Sequence[str] = ()
) -> Reading:
    """Every row, in its place, for prediction. A source that has splits gives its test split."""
    return _read(path, Request(schema, "test", False, tuple(extra), tuple(optional)))


def as_records(schema: Schema, values: Any, labels: Any = None, ids: Any = None) -> Reading:
    """Records from memory. Rows keep their places; one that a file would lose gets NO_LABEL."""
    chunks = _read_memory(schema, values, labels, ids)
    return _collected(chunks, Request(schema, labelled=False), SOURCE, ids is not None)


def _read(path: Path, request: Request) -> Reading:
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path.")
    chunks: Iterator[Chunk]
    if request.schema.image is None:
        chunks = read_table(path, request)
    else:
        chunks = (arrays.read_arrays if arrays.holds_arrays(path) else folders.read_folder)(path, request)
    return _collected(chunks, request, str(path), request.labelled and bool(request.schema.identifier))


def _collected(chunks: Iterable[Chunk], request: Request, source: str, has_ids: bool) -> Reading:
    tally, places = Counter[str](), dict[str, list[str]]()
    parts, usable, size, weight = [], [np.zeros(0, bool)], 0, 0
    extras: dict[str, list[Array]] = {name: [np.zeros(0, object)] for name in request.extra}
    for chunk in chunks:
        stopping.check()
        skipped = {SKIPPED + cause: found for cause, found in chunk.skipped.items()}
        for cause, found in (skipped | chunk.noted).items():
            if found:
                tally[cause] += len(found)
                places[cause] = [*places.get(cause, []), *found][:MAX_PLACES]
        if not chunk.size:
            continue
        rows = _Rows(chunk, request, tally, places)
        chosen = rows.kept if request.labelled and not rows.kept.all() else slice(None)
        parts.append(rows.records.take(chosen))
        usable.append(rows.kept)
        for name in dict.fromkeys((*request.extra, *request.optional)):
            if name in chunk.cells or name in extras:
                texts = cells.each(chunk.cells.get(name, [""] * chunk.size), str, object)[chosen]
                extras.setdefault(name, [np.full(size, "", object)]).append(texts)
        # An image counts as 8 bits a value, or one of 16 would raise the weight of its whole chunk.
        weight += parts[-1].values.size * (4 if chunk.images is None else 1)
        size += len(parts[-1])
        limits.check_rows(source, size, weight // max(size, 1))
        console.progress(f"{size:,} {'images' if request.schema.image else 'rows'} so far")
    records = joined(request.schema, parts)
    if has_ids and records.ids is None:
        records = replace(records, ids=np.zeros(0, str))
    schema = request.schema
    cause = SHARED_ID if not schema.patient else "" if schema.ordered_by or schema.image else UNRANKED
    if has_ids and cause and (clashes := _sharing_an_id(records, whole=cause == SHARED_ID)):
        tally[cause] = len(clashes)
        places[cause] = [f"usable row {row + 1}" for row in clashes[:MAX_PLACES]]
    columns = {name: np.concatenate(texts) for name, texts in extras.items()}
    return Reading(records, tally, places, columns, np.flatnonzero(np.concatenate(usable)))


def _sharing_an_id(records: Records, whole: bool) -> list[int]:
    """The rows that have an earlier row's id, but not its outcome; or, if `whole`, not all its values."""
    assert records.ids is not None
    _, first, groups = np.unique(records.ids, return_index=True, return_inverse=True)
    earlier = first[groups]
    if not whole:
        outcomes = records.labels[:, None] if records.outcomes is None else records.outcomes
        return np.flatnonzero((outcomes != outcomes[earlier]).any(1)).tolist()
    return [
        row
        for row in np.flatnonzero(earlier != np.arange(len(records))).tolist()
        if records.content(row) != records.content(earlier[row])
    ]


class _Rows:
    """Reads one chunk. A dropped row counts under its first cause only."""

    def __init__(
        self, chunk: Chunk, request: Request, tally: Counter[str], places: dict[str, list[str]]
    ) -> None:
        self._chunk, self._schema, self._tally, self._places = chunk, request.schema, tally, places
        self._today = request.today
        self.kept = np.ones(chunk.size, bool)
        for cause, rows in chunk.faults.items():
            self._drop(cause, rows)
        for name, column in chunk.cells.items():
            if isinstance(column, list) and cells.UNSAVED_CELL in column:
                unsaved = cells.each(column, cells.UNSAVED_CELL.__eq__, bool)
                self._count(column_cause(name, cells.UNSAVED), unsaved)
        labels, ids = self._labels(), self._ids()
        outcomes, order = (None, None) if chunk.labels is None else (self._outcomes(), self._order())
        for cause, rows in chunk.remarks.items():
            self._count(cause, rows)
        values = self._table() if chunk.images is None else chunk.images
        self.records = Records(values, np.where(self.kept, labels, NO_LABEL), ids, outcomes, order)

    def _labels(self) -> Array:
        chunk, schema = self._chunk, self._schema
        if chunk.labels is None:
            return np.full(chunk.size, NO_LABEL, np.int64)
        for key, conditions in (("keep", schema.keep), ("drop", schema.drop)):
            for name, condition in conditions.items():
                column = schema.columns.get(name)
                met = cells.meets(chunk.cells[name], condition, column, schema, chunk.usual_decimal)
                self._drop(f"{FILTERED}{key}.{name}", met if key == "drop" else ~met)
        if follow_up := schema.follow_up:  # Before the outcome is looked at, which must have no say in it.
            starts, positions = np.unique(self._days(follow_up.index)[1], return_inverse=True)
            ends = np.array([dates.follow_up_end(day, follow_up.period) for day in starts.tolist()])
            self._drop(WAITING, ends[positions] >= self._today.toordinal())
        labels = cells.read_labels(chunk.labels, schema, chunk.labels_by_name)
        self._drop(NO_LABEL_GIVEN, labels == -2)
        self._drop(UNLISTED_LABEL, labels == -1)
        zeros = cells.each(chunk.labels, Lookup(schema.labels.values()).only_by_zeros, bool)
        self._count(f"a label that {cells.ZEROS}", zeros)
        return labels

    def _days(self, *names: str) -> tuple[Array, Array, Array]:
        """For each row's first date in these columns: the earliest and the latest day that it may be, and
        whether it is the first column's. Drops the rows that have none.
        """
        schema, missing = self._schema, Lookup([self._schema.missing])

        def read(text: str) -> tuple[int, int]:
            day = dates.NO_DATE if text in missing else dates.day_of(text, schema.date_order, self._today)
            return day, day + dates.slack_of(text) * (day > dates.NO_DATE)

        found = np.array([cells.each_day(self._chunk.cells[name], read, np.int64) for name in names])
        chosen, place = (found[..., 0] != dates.NO_DATE).argmax(0), " or ".join(names)
        first, last = found[chosen, np.arange(len(chosen))].T
        self._drop(f"no date in {place}", first == dates.NO_DATE)
        self._drop(f"{place} is not a date; list codes for none in data.missing", first == dates.UNREADABLE)
        text = f"{place} may have the day or the month first; set data.date_order to dmy, mdy or ymd"
        self._drop(text, first == dates.AMBIGUOUS)
        return first, last, chosen == 0

    def _outcomes(self) -> Array | None:
        chunk, outcome = self._chunk, self._schema.outcome
        if outcome is None:
            return None
        if isinstance(outcome, Number):
            column = chunk.cells[outcome.column]
            found, remarks = cells.read_column(column, outcome.measure, self._schema, chunk.usual_decimal)
            self._drop(f"no number in {outcome.column}", np.isnan(found))
            self._remark(outcome.column, remarks)
        else:
            found = self._survival(outcome)
        return np.where(self.kept[:, None], found.reshape(chunk.size, -1), np.nan).astype(np.float32)

    def _survival(self, outcome: Survival) -> Array:
        chunk = self._chunk
        events = cells.read_events(chunk.cells[outcome.event], outcome)
        if outcome.time:
            times, remarks = cells.read_times(chunk.cells[outcome.time], self._schema, chunk.usual_decimal)
            self._drop("a negative time", times < 0)
            self._drop(f"no time in {outcome.time}", ~np.isfinite(times))
            remarks = {column_cause(outcome.time, remark): rows for remark, rows in remarks.items()}
        else:
            (starts, latest, _), (ends, last, usual) = (
                self._days(outcome.start or ""),
                self._days(*outcome.end),
            )
            self._drop("an end before its start", last < starts)
            times = (ends - starts).clip(0)
            remarks = {
                "a date that lacks its day, read as the first": (latest > starts) | (last > ends),
                "an end that lies in the future": ends > self._today.toordinal() + 1,
                f"an event with no date in {outcome.end[0]}, so the next end was used": (events == 1)
                & ~usual,
            }
        self._drop(
            "an event that is not 0 or 1; to name other codes, set data.outcome.codes", np.isnan(events)
        )
        for cause, rows in remarks.items():
            self._count(cause, rows)
        return np.stack([times.clip(max=outcome.horizon) + 0.0, events * (times <= outcome.horizon)], 1)

    def _order(self) -> Array | None:
        schema, decimal = self._schema, self._schema.decimal or self._chunk.usual_decimal or "."
        if not (name := schema.ordered_by):
            return None
        missing = Lookup([schema.missing])

        def read(text: str) -> float:
            return np.inf if text in missing else dates.rank_of(text, schema.date_order, decimal, self._today)

        column = self._chunk.cells[name]
        ranks = cells.each_day(column, read, float) + cells.each(column, dates.time_of, float)
        self._remark(name, {UNORDERED: ranks == np.inf})
        return np.where(self.kept, ranks, np.nan)

    def _ids(self) -> Array | None:
        if self._chunk.ids is None:
            return None
        ids = cells.read_ids(self._chunk.ids, self._schema)
        self._drop(f"no id; see data.{'patient' if self._schema.patient else 'id'}", ids == "")
        self._drop("an id that a spreadsheet rounded; export ids as text", ids == cells.ROUNDED_ID)
        return ids

    def _table(self) -> Array:
        chunk, schema, decimal = self._chunk, self._schema, self._chunk.usual_decimal
        values = np.empty((chunk.size, len(schema.columns)), np.float32)
        for index, (name, column) in enumerate(schema.columns.items()):
            values[:, index], remarks = cells.read_column(chunk.cells[name], column, schema, decimal)
            self._remark(name, remarks)
        self._count("no usable value in any column", np.asarray(np.isnan(values).all(1)))
        return values

    def _remark(self, name: str, remarks: dict[str, Array]) -> None:
        for remark, rows in remarks.items():
            self._count(column_cause(name, remark), rows)

    def _drop(self, cause: str, rows: Array) -> None:
        self._count(DROPPED + cause, rows)
        self.kept &= ~rows

    def _count(self, cause: str, rows: Array) -> None:
        found = np.flatnonzero(rows & self.kept)
        if len(found):
            self._tally[cause] += len(found)
            places = self._places.setdefault(cause, [])
            places += [self._chunk.place(row) for row in found[: MAX_PLACES - len(places)]]


def column_cause(name: str, remark: str) -> str:
    """The tally's key for a remark on a column's cells."""
    return f"column {name}: {remark}"


SUSPECT_SHARE = 0.05  # Of an export's rows, dropped or changed for one cause.
EMPTY_ROWS = 20  # In a smaller export, a column may well be empty by chance.
_OTHER_PARTS = tuple(SKIPPED + OTHER_PART.format(part) for part in ("val", "test"))


def rows_in_words(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def where(reading: Reading, cause: str) -> str:
    places = reading.places.get(cause, [])
    return ", ".join(places) + (", ..." if reading.tally[cause] > len(places) else "")


def warn_of_changes(reading: Reading) -> None:
    """For the Python API. The warning points at the program's own call."""
    if notes := notes_on(reading, SOURCE):
        warnings.warn("\n".join(notes), stacklevel=3)


def notes_on(reading: Reading, source: str, dropped: str = "dropped") -> list[str]:
    """For the screen, a line per cause. Missing cells and a source's other parts are no news there."""
    notes = []
    for cause, count in sorted(reading.tally.items(), key=lambda item: not item[0].startswith(DROPPED)):
        start = f"{source}: {dropped} " if cause.startswith(DROPPED) else f"{source}: "
        if not cause.startswith(SKIPPED) and not cause.endswith(f": {MISSING}"):
            text = cause.removeprefix(DROPPED)
            notes.append(f"{start}{rows_in_words(count)}: {text} ({where(reading, cause)})")
        elif cause.startswith(SKIPPED) and cause not in _OTHER_PARTS:
            text = cause.removeprefix(SKIPPED)
            notes.append(f"{source}: skipped {count:,}: {text} ({where(reading, cause)})")
    if reading.tally[DROPPED + UNLISTED_LABEL] and not len(reading.rows):
        notes.append("To name labels that a file holds as numbers, write labels: {normal: [0], ill: [1]}.")
    if reading.tally[DROPPED + NO_LABEL_GIVEN] >= SUSPECT_SHARE * (len(reading.rows) + reading.dropped) > 0:
        notes.append(CENSORED)
    return notes


def _faults(reading: Reading) -> dict[str, int]:
    intended = (DROPPED + FILTERED, DROPPED + WAITING, UNRANKED, *_OTHER_PARTS)
    return {cause: count for cause, count in reading.tally.items() if not cause.startswith(intended)}


def _lost(reading: Reading) -> int:
    return sum(count for cause, count in _faults(reading).items() if cause.startswith((DROPPED, SKIPPED)))


def lost_share(reading: Reading) -> float:
    """Of the rows that were meant to be used, those that give no record."""
    return _lost(reading) / max(len(reading.records) + _lost(reading), 1)


def suspect_causes(reading: Reading) -> list[str]:
    """What tells a faulty export from one with a few bad rows: each such cause, with its count and no value.

    A site raises an alert for these. No release ever waits on them.
    """
    faults, usable = _faults(reading), len(reading.records)
    rows = usable + _lost(reading)

    def least(cause: str) -> float:
        if cause.endswith(f": {MISSING}"):
            return max(usable, EMPTY_ROWS)
        return 1 if cause == OPEN_QUOTE else SUSPECT_SHARE * rows

    return [f"{count} x {cause}" for cause, count in sorted(faults.items()) if count >= least(cause)]


SOURCE = "records"


def _read_memory(schema: Schema, values: Any, labels: Any, ids: Any) -> Iterator[Chunk]:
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
