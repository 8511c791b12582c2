"""What readers are asked for, and what they yield."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dpvger.data.cells import Cells
from dpvger.data.schema import Schema
from dpvger.files import Array

CHUNK_ROWS = 16384


@dataclass(frozen=True)
class Request:
    """Without `labelled`, rows are read for prediction: no label, id or filter is needed.

    `extra` columns must be there and `optional` ones may be. Both come back as text.
    """

    schema: Schema
    part: str = "train"
    labelled: bool = True
    extra: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a table must have."""
        schema = self.schema
        roles = (schema.label, schema.identifier, *schema.keep, *schema.drop) if self.labelled else ()
        return tuple(dict.fromkeys(name for name in (*schema.columns, *roles, *self.extra) if name))


@dataclass(repr=False)
class Chunk:
    """Consecutive rows as they were found.

    `place` says where a row is, for a person at the site. `faults` marks, by cause, the rows that cannot be
    used, and `remarks` those that were changed.
    """

    size: int
    place: Callable[[int], str]
    cells: dict[str, Cells] = field(default_factory=dict)
    images: Array | None = None
    labels: Cells | None = None
    ids: Cells | None = None
    faults: dict[str, Array] = field(default_factory=dict)
    remarks: dict[str, Array] = field(default_factory=dict)
    usual_decimal: str = "."
    labels_by_name: bool = False


def row_from(start: int, word: str = "row") -> Callable[[int], str]:
    """The `place` of a chunk that follows `start` rows."""
    return lambda row: f"{word} {start + row + 1}"
