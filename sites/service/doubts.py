"""Tells a faulty export from one with a few bad rows. It only ever warns: no release waits on a count."""

from dpvger.data.chunks import OTHER_PART
from dpvger.data.reading import DROPPED, SKIPPED, Reading
from dpvger.studies.numbers import MISSING

SHARE = 0.05  # Of an export's rows, dropped or changed for one cause.
EMPTY_ROWS = 20  # In a smaller export, a column may well be empty by chance.
_INTENDED = (f"{DROPPED}filtered out", *(SKIPPED + OTHER_PART.format(part) for part in ("val", "test")))


def doubts_on(reading: Reading) -> list[str]:
    """Each cause that touched too many rows, with its count. They quote no value."""
    faults = {cause: count for cause, count in reading.tally.items() if not cause.startswith(_INTENDED)}
    usable = len(reading.records)
    rows = usable + sum(count for cause, count in faults.items() if cause.startswith((DROPPED, SKIPPED)))
    return [
        f"{count} x {cause}"
        for cause, count in sorted(faults.items())
        if count >= (max(usable, EMPTY_ROWS) if cause.endswith(f": {MISSING}") else SHARE * rows)
    ]
