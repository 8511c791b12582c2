"""Records in memory, after reading and before encoding."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.studies.schema import Schema, Survival

NO_LABEL = -1


@dataclass(frozen=True)
class Records:
    """Rows in the order in which they were read.

    `values` is, for images, (rows, height, width, channels) over the full range of uint8 or uint16. For a
    table it is float32 (rows, columns): a number, a category's position in the schema, or NaN for missing.
    `labels` holds positions in the study's labels, or NO_LABEL. `ids` holds, per row, the patient's id where
    the study names a patient column, else the record's: text as read, or a keyed hash inside a site.

    With `data.outcome`, every usable row has the label 0, and `outcomes` is float32: (rows, 1) for a number,
    in its own units and within its bounds; or (rows, 2) for a time, at most the horizon, and an event, 0
    or 1. `order` is float64, and says which of an id's rows is the first, if the study has a column for that.
    """

    values: Array
    labels: Array
    ids: Array | None = None
    outcomes: Array | None = None
    order: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return "Records(...)"  # Tracebacks and logs outlive retention.

    @property
    def arrays(self) -> dict[str, Array]:
        """The fields that it has, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def take(self, rows: Array | slice) -> Self:
        return type(self)(**{name: array[rows] for name, array in self.arrays.items()})

    def content(self, row: int) -> bytes:
        """What a release could learn from a row."""
        parts = (self.values, self.labels, self.outcomes)
        return b"".join(array[row].tobytes() for array in parts if array is not None)

    def ranked(self) -> Array:
        """Positions, such that each id's rows come by `order`. A hash of the rows breaks ties.

        So neither their places in a file nor their outcomes favour one of them.
        """
        if self.order is None or self.ids is None:
            return np.arange(len(self))
        _, groups, sizes = np.unique(self.ids, return_inverse=True, return_counts=True)
        lots, shared = np.zeros(len(self), "S8"), np.flatnonzero(sizes[groups] > 1)
        lots[shared] = [hashlib.blake2b(self.content(row), digest_size=8).digest() for row in shared.tolist()]
        return np.lexsort((lots, self.order))

    def first_per_id(self) -> Self:
        """Each id's first row. The choice depends on that id's own rows alone."""
        if self.ids is None:
            return self
        ranked = self.ranked()
        first = ranked[np.unique(self.ids[ranked], return_index=True)[1]]
        return self if len(first) == len(self) else self.take(np.sort(first))


def no_records(schema: Schema) -> Records:
    if image := schema.image:
        values = np.zeros((0, image.height, image.width, image.channels), np.uint8)
        return Records(values, np.zeros(0, np.int64))
    records = Records(np.zeros((0, len(schema.columns)), np.float32), np.zeros(0, np.int64))
    width = 1 + isinstance(schema.outcome, Survival)
    return replace(records, outcomes=np.zeros((0, width), np.float32)) if schema.outcome else records


def joined(schema: Schema, parts: Sequence[Records]) -> Records:
    """The parts in order. Those with rows must all have ids, or all lack them."""
    parts = [part for part in parts if len(part)]
    if len(parts) < 2:
        return parts[0] if parts else no_records(schema)
    values = [part.values for part in parts]
    if any(each.dtype == np.uint16 for each in values):
        values = [each * np.uint16(257) if each.dtype == np.uint8 else each for each in values]
    if any(part.order is not None for part in parts):  # What a site stored before it had one comes first.
        parts = [replace(it, order=np.full(len(it), -np.inf)) if it.order is None else it for it in parts]
    if len({tuple(part.arrays) for part in parts}) > 1:
        raise ValueError("Records with ids or outcomes cannot be joined to records without.")
    others = {name: [part.arrays[name] for part in parts] for name in parts[0].arrays} | {"values": values}
    return Records(**{name: np.concatenate(arrays) for name, arrays in others.items()})
