"""What readers are asked for, and what they yield."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from dpvger.base.files import Array
from dpvger.data.cells import Cells
from dpvger.studies.schema import Schema

CHUNK_ROWS = 16384
OTHER_PART = "a {} part, which is never learned from"


@dataclass(frozen=True)
class Request:
    """Without `labelled`, rows are read for prediction: no label, id or filter is needed.

    `extra` columns must be there and `optional` ones may be. Both come back as text. `known` ones are
    given by a partition's folder, so the file may lack them.
    """

    schema: Schema
    part: str = "train"
    labelled: bool = True
    extra: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    known: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a table must have."""
        schema = self.schema
        roles = (schema.label, schema.identifier, *schema.keep, *schema.drop) if self.labelled else ()
        names = (*schema.columns, *roles, *self.extra)
        return tuple(dict.fromkeys(name for name in names if name and name not in self.known))

    def is_measure(self, name: str) -> bool:
        """Whether the study reads this column as numbers."""
        uses = (self.schema.columns.get(name), self.schema.keep.get(name), self.schema.drop.get(name))
        return next((use.values is None for use in uses if use), False)


@dataclass(repr=False)
class Chunk:
    """Consecutive rows as they were found.

    `place` says where a row is, for a person at the site. `faults` marks, by cause, the rows that cannot be
    used, and `remarks` those that were changed. `skipped` lists, by cause, the places of what gave no row,
    and `noted` those of what may touch any number of rows.
    """

    size: int
    place: Callable[[int], str]
    cells: dict[str, Cells] = field(default_factory=dict)
    images: Array | None = None
    labels: Cells | None = None
    ids: Cells | None = None
    faults: dict[str, Array] = field(default_factory=dict)
    remarks: dict[str, Array] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    noted: dict[str, list[str]] = field(default_factory=dict)
    usual_decimal: str = "."
    labels_by_name: bool = False


def nothing_but(skipped: dict[str, list[str]]) -> Chunk:
    return Chunk(0, str, skipped=skipped)


def other_parts(request: Request, parts: Container[str]) -> Chunk:
    """A site deletes what it has read, so it must hear of the parts that it did not."""
    unread = [part for part in ("val", "test") if part in parts and request.part == "train"]
    return nothing_but({OTHER_PART.format(part): [part] for part in unread})


def row_from(start: int, word: str = "row") -> Callable[[int], str]:
    """The `place` of a chunk that follows `start` rows."""
    return lambda row: f"{word} {start + row + 1}"
