"""Records in memory, after reading and before encoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.studies.schema import Schema

NO_LABEL = -1


@dataclass(frozen=True)
class Records:
    """Rows in the order in which they were read.

    `values` is, for images, (rows, height, width, channels) over the full range of uint8 or uint16. For a
    table it is float32 (rows, columns): a number, a category's position in the schema, or NaN for missing.
    `labels` holds positions in the study's labels, or NO_LABEL. `ids` holds, per row, the patient's id where
    the study names a patient column, else the record's: text as read, or a keyed hash inside a site.
    """

    values: Array
    labels: Array
    ids: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return "Records(...)"  # Tracebacks and logs outlive retention.

    def take(self, rows: Array | slice) -> Self:
        return type(self)(self.values[rows], self.labels[rows], None if self.ids is None else self.ids[rows])

    def first_per_id(self) -> Self:
        """Each id's first row. The choice depends on that id's own rows alone."""
        if self.ids is None:
            return self
        first = np.unique(self.ids, return_index=True)[1]
        return self if len(first) == len(self) else self.take(np.sort(first))


def no_records(schema: Schema) -> Records:
    if image := schema.image:
        values = np.zeros((0, image.height, image.width, image.channels), np.uint8)
        return Records(values, np.zeros(0, np.int64))
    return Records(np.zeros((0, len(schema.columns)), np.float32), np.zeros(0, np.int64))


def joined(schema: Schema, parts: Sequence[Records]) -> Records:
    """The parts in order. Those with rows must all have ids, or all lack them."""
    parts = [part for part in parts if len(part)]
    if len(parts) < 2:
        return parts[0] if parts else no_records(schema)
    values = [part.values for part in parts]
    if any(each.dtype == np.uint16 for each in values):
        values = [each * np.uint16(257) if each.dtype == np.uint8 else each for each in values]
    ids = [part.ids for part in parts if part.ids is not None]
    if 0 < len(ids) < len(parts):
        raise ValueError("Records with ids cannot be joined to records without.")
    labels = np.concatenate([part.labels for part in parts])
    return Records(np.concatenate(values), labels, np.concatenate(ids) if ids else None)
