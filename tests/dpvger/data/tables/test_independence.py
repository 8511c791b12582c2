"""Adding one record to a whole export changes no other, and adds at most itself."""

import csv
import random

import numpy as np
import openpyxl
import pandas as pd
import pytest

from dpvger.data.reading import read_records
from tests.support.clinic import schema

NAMES = ["note", "patient", "age", "birth_weight", "town", "ward", "outcome"]
NUMBERS = [64, 1.234, 2**60, None, "1,234", "2.450", "3080,5", "<0.1", "5 mg", "12%", "NA", "1e999", "=1+1"]
NOTES = [
    *["", '"', '5 ft 11"', "ü\xa0", "mustar " * 60, "a\nb", "x\n" + "a,9,50,1,None,1,ward 3\n" * 3],
    "x\n" + ",".join(NAMES) + "\n",
    *[mark.join(["", *NAMES, ""]) for mark in (",", ";", "\t", "|", "\n")],
]
CHOICES = {
    "note": NOTES,
    "age": NUMBERS,
    "birth_weight": NUMBERS,
    "town": ["Zürich", "None", "town", "a/b=c", None],
    "ward": [1, "01", 2.0, "TRUE", None],
    "outcome": ["home", "readmitted", "home", "readmitted", "outcome", None],
}


def text(path, rows, delimiter=",", header=True):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([NAMES] * header + rows)


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in [NAMES, *rows]:
        book.active.append(row)
    book.save(path)


def frame(rows):
    """A file's writer fixes the types: here, whole numbers with gaps for `ward`, and text for the rest."""
    table = pd.DataFrame(rows, columns=NAMES, dtype=object).astype("string")
    return table.assign(ward=pd.array([row[5] if type(row[5]) is int else None for row in rows], "Int64"))


def file_per_record(path, rows):
    path.mkdir()
    for row in rows:
        write = [text, lambda *it: text(*it, ";"), lambda file, its: frame(its).to_parquet(file)][row[1] % 3]
        write(path / f"{row[1]}.{'txt' if row[1] % 2 else 'csv'}", [row])


EXPORTS = {
    "csv": text,
    "semicolons": lambda path, rows: text(path, rows, ";"),
    "no header": lambda path, rows: text(path, rows, ";", header=False),
    "workbook": workbook,
    "parquet": lambda path, rows: frame(rows).to_parquet(path),
    "partitions": lambda path, rows: frame(rows).to_parquet(path, partition_cols=["outcome", "town"]),
    "folder": file_per_record,
}


def records_of(kind, path, rows):
    EXPORTS[kind](path, rows)
    keys = {"header": NAMES, "delimiter": ";"} if kind == "no header" else {}
    records = read_records(path, schema(**keys)).records
    found = zip(
        records.ids.tolist(), np.nan_to_num(records.values, nan=-1).tolist(), records.labels, strict=True
    )
    return sorted(found)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPORTS)
def test_adding_one_record_changes_no_other(tmp_path, kind):
    draw, seen = random.Random(kind), 0

    def record(patient, **fixed):
        cells = {name: draw.choice(options) for name, options in CHOICES.items()} | fixed
        return [cells.get(name, patient) for name in NAMES]

    for trial, note in enumerate(NOTES):
        rows = [record(patient) for patient in range(1, 5)]
        before = records_of(kind, tmp_path / f"{trial}", rows)
        rows.insert(draw.randrange(5), record(99 + trial, note=note))
        after = records_of(kind, tmp_path / f"{trial}+", rows)
        assert [it for it in after if it[0] != str(99 + trial)] == before
        assert len(after) <= len(before) + 1
        seen += len(before)
    assert seen > len(NOTES)
