"""A four-row table, and what it must read as however it is saved."""

import numpy as np

from dpvger.data.reading import read_records
from dpvger.studies.schema import Schema

KEYS = {
    "label": "outcome",
    "labels": ["home", "readmitted"],
    "patient": "patient",
    "columns": {
        "age": {"min": 18, "max": 100},
        "birth_weight": {"min": 0, "max": 6000},
        "town": {"values": ["Zürich", "None"]},
        "ward": {"values": [1, 2, 3]},
    },
}
CLEAN = """patient,age,birth_weight,town,ward,outcome,note
7,64,3080.5,Zürich,1,home,a
8,71,965.25,None,2,readmitted,b
9,55,2700,Zürich,1,home,c
10,80,3600,None,3,home,d
"""
VALUES = [[64, 3080.5, 0, 0], [71, 965.25, 1, 1], [55, 2700, 0, 0], [80, 3600, 1, 2]]


def schema(**changes):
    return Schema(**{**KEYS, **changes})


def read(folder, content, **changes):
    path = folder / "export.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(path, schema(**changes))


def assert_clean(reading):
    np.testing.assert_array_equal(reading.records.values, VALUES)
    assert reading.records.labels.tolist() == [0, 1, 0, 0]
    assert reading.records.ids.tolist() == ["7", "8", "9", "10"]
    assert not reading.tally
