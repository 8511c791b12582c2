"""Turns a user's file, or arrays in memory, into records.

A bad row is dropped or mended by itself, and counted. The counts are exact, so they stay at the site. Only a
fault of the whole file raises an error.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base import console, stopping
from dpvger.base.files import Array
from dpvger.data import cells, dates, limits, notes
from dpvger.data.cells import Chunk, Request
from dpvger.data.dates import WAITING
from dpvger.data.images import arrays, folders
from dpvger.data.memory import SOURCE, read_memory
from dpvger.data.notes import DROPPED, SKIPPED, Reading, column_cause
from dpvger.data.tables.formats import read_table
from dpvger.errors import InputError
from dpvger.studies.records import NO_LABEL, Records, joined
from dpvger.studies.schema import Number, Schema, Survival
from dpvger.studies.spelling import Lookup

MAX_PLACES = 3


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
    chunks = read_memory(schema, values, labels, ids)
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
    cause = (
        notes.SHARED_ID if not schema.patient else "" if schema.ordered_by or schema.image else notes.UNRANKED
    )
    if has_ids and cause and (clashes := _sharing_an_id(records, whole=cause == notes.SHARED_ID)):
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
            if isinstance(column, cells.Coded) and cells.UNSAVED_CELL in column.texts:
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
                self._drop(f"{notes.FILTERED}{key}.{name}", met if key == "drop" else ~met)
        if follow_up := schema.follow_up:  # Before the outcome is looked at, which must have no say in it.
            starts, positions = np.unique(self._days(follow_up.index)[1], return_inverse=True)
            ends = np.array([dates.follow_up_end(day, follow_up.period) for day in starts.tolist()])
            self._drop(WAITING, ends[positions] >= self._today.toordinal())
        labels = cells.read_labels(chunk.labels, schema, chunk.labels_by_name)
        self._drop(notes.NO_LABEL_GIVEN, labels == -2)
        self._drop(notes.UNLISTED_LABEL, labels == -1)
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
        self._remark(name, {notes.UNORDERED: ranks == np.inf})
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
