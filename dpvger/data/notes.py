"""What reading a file gave, and the words for what it dropped or changed."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from dpvger.base.files import Array
from dpvger.data.cells import OTHER_PART
from dpvger.data.dates import WAITING
from dpvger.data.memory import SOURCE
from dpvger.data.tables.header import OPEN_QUOTE
from dpvger.studies.numbers import MISSING
from dpvger.studies.records import Records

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
SUSPECT_SHARE = 0.05  # Of an export's rows, dropped or changed for one cause.
EMPTY_ROWS = 20  # In a smaller export, a column may well be empty by chance.
_OTHER_PARTS = tuple(SKIPPED + OTHER_PART.format(part) for part in ("val", "test"))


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


def column_cause(name: str, remark: str) -> str:
    """The tally's key for a remark on a column's cells."""
    return f"column {name}: {remark}"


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
