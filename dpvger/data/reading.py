"""Turns a user's file, or arrays in memory, into records."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.data.records import NO_LABEL, Records
from dpvger.data.schema import Schema
from dpvger.errors import InputError


@dataclass(frozen=True)
class Reading:
    """`tally` counts the rows that were dropped or changed, by cause. It is exact, so it stays local.

    Its keys never quote a value from the file.
    """

    records: Records
    tally: Counter[str] = field(default_factory=Counter)


def read_records(path: Path, schema: Schema, part: str = "train") -> Reading:
    """Labelled records. `part` picks among the splits of a file that has several."""
    with np.load(path) as file:
        prefix = f"{part}_" if f"{part}_images" in file else ""
        return as_records(schema, file[f"{prefix}images"], file[f"{prefix}labels"], file.get(f"{prefix}ids"))


def as_records(schema: Schema, values: Any, labels: Any = None, ids: Any = None) -> Reading:
    """Records from memory. Rows keep their places; an unknown label becomes NO_LABEL."""
    values = np.asarray(values)
    if image := schema.image:
        if values.dtype.kind == "f":
            values = (np.nan_to_num(values).clip(0, 1) * 65535).round().astype(np.uint16)
        values = values.reshape(len(values), image.height, image.width, image.channels)
    else:
        values = values.astype(np.float32)
    positions = {raw: index for index, group in enumerate(schema.labels.values()) for raw in group}
    given = [None] * len(values) if labels is None else np.asarray(labels).reshape(-1).tolist()
    if len(given) != len(values):
        raise InputError(
            f"There are {len(values)} records but {len(given)} labels. Give one label per record."
        )
    found = np.array([positions.get(str(label), NO_LABEL) for label in given], np.int64)
    return Reading(Records(values, found, None if ids is None else np.asarray(ids).astype(str)))
