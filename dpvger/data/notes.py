"""What a reading dropped or changed, in words. The counts are exact, so they stay at the site."""

import warnings

from dpvger.data.cells import OTHER_PART
from dpvger.data.reading import DROPPED, FILTERED, SKIPPED, UNLISTED_LABEL, Reading
from dpvger.data.tables.header import OPEN_QUOTE
from dpvger.studies.numbers import MISSING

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
    if notes := notes_on(reading, "records"):
        warnings.warn("\n".join(notes), stacklevel=3)


def notes_on(reading: Reading, source: str, dropped: str = "dropped") -> list[str]:
    """For the screen, a line per cause. Missing cells and a source's other parts are no news there."""
    notes = []
    for cause, count in sorted(reading.tally.items(), key=lambda item: not item[0].startswith(DROPPED)):
        if cause in _OTHER_PARTS:
            continue
        if cause.startswith(SKIPPED):
            notes.append(
                f"{source}: skipped {count:,}: {cause.removeprefix(SKIPPED)} ({where(reading, cause)})"
            )
        elif not cause.endswith(f": {MISSING}"):
            verb = f"{dropped} " if cause.startswith(DROPPED) else ""
            text = cause.removeprefix(DROPPED)
            notes.append(f"{source}: {verb}{rows_in_words(count)}: {text} ({where(reading, cause)})")
    if reading.tally[DROPPED + UNLISTED_LABEL] and not len(reading.rows):
        notes.append("To name labels that a file holds as numbers, write labels: {normal: [0], ill: [1]}.")
    return notes


def _faults(reading: Reading) -> dict[str, int]:
    intended = (DROPPED + FILTERED, *_OTHER_PARTS)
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
