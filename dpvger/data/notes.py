"""What a reading dropped or changed, in words. The counts are exact, so they stay at the site."""

import warnings

from dpvger.data.chunks import OTHER_PART
from dpvger.data.reading import DROPPED, SKIPPED, Reading
from dpvger.studies.numbers import MISSING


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
        if cause in (SKIPPED + OTHER_PART.format(part) for part in ("val", "test")):
            continue
        if cause.startswith(SKIPPED):
            notes.append(
                f"{source}: skipped {count:,}: {cause.removeprefix(SKIPPED)} ({where(reading, cause)})"
            )
        elif not cause.endswith(f": {MISSING}"):
            verb = f"{dropped} " if cause.startswith(DROPPED) else ""
            text = cause.removeprefix(DROPPED)
            notes.append(f"{source}: {verb}{rows_in_words(count)}: {text} ({where(reading, cause)})")
    return notes
