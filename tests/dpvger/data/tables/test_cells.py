"""What one cell means."""

import csv
import io
import math
from itertools import product

import pandas as pd
import pytest

from dpvger import InputError
from dpvger.data import cells
from dpvger.data.reading import as_records
from dpvger.studies.numbers import AMBIGUOUS, BEYOND, MISSING, NOT_A_NUMBER, PERCENT, UNIT, NumberReader
from dpvger.studies.schema import Column
from tests.support.clinic import read, schema


def one(folder, cell, column, **keys):
    """The cell's value, and the remarks on it."""
    text = io.StringIO()
    csv.writer(text).writerows([["x", "outcome"], [cell, "home"]])
    reading = read(folder, text.getvalue(), columns={"x": column}, patient=None, **keys)
    remarks = {cause.removeprefix("column x: ") for cause in reading.tally if cause.startswith("column")}
    return pytest.approx(reading.records.values.item(), nan_ok=True), remarks


@pytest.mark.parametrize(
    ("spellings", "value", "remarks"),
    [
        ("<0.1|< 0.1|<=0.1|≤0.1|≤ 0,1|<.1|&lt;0.1|less than 0.1|\uff1c0.1", 0.1, {BEYOND}),
        (">1000|>=1000|≥1 000|1000+|Greater than 1000", 1000, {BEYOND}),
        ("<0.1 ng/mL|<0.1 L", 0.1, {BEYOND, UNIT}),
        ("5.2 mg/dL|5,2mmol/l|5.2 H|5.2L|5.2 (H)|5.2*|H 5.2|5.2 ↑|5.2 µg/L HH|5.2 °C|$5.2", 5.2, {UNIT}),
        (
            "5.2 x10^9/L|5.2 10*9/L|5.2\u00d710⁹/L|5.2 kg/m²|5.2 mL/min/1.73m2|5.2 g/24h|5.2 cmH2O",
            5.2,
            {UNIT},
        ),
        ("12%|12 %|12,0%", 12, {PERCENT}),
        ("1 234|1'234|1\u2019234|1\u202f234,0|1,234.0", 1234, set()),
        ("(2.5)|2.5-|\u22122.5", -2.5, set()),
        (
            "120/80|1-2|1:160|2021-03-14|12-Mar|14MAR2021|5 ft 10|3 of 5|1.2k|1 2|<|H",
            math.nan,
            {NOT_A_NUMBER},
        ),
        ("999|999 mg|999.0", math.nan, None),
        (">999", 999, {BEYOND}),
    ],
)
def test_laboratory_results(tmp_path, spellings, value, remarks):
    for cell in spellings.split("|"):
        found = one(tmp_path, cell, {"min": -10, "max": 2000, "missing": 999})
        assert found[0] == value, cell
        assert found[1] == remarks if remarks is not None else MISSING in found[1], cell


def test_a_percentage_in_a_column_of_fractions(tmp_path):
    assert one(tmp_path, "55%", {"min": 0, "max": 1}) == (0.55, {PERCENT})


@pytest.mark.parametrize(
    ("cell", "low", "high", "value", "remarks"),
    [
        ("2,450", 0, 2000, 2000, {AMBIGUOUS, cells.CLAMPED}),
        ("250,125", 0, 2000, 250.125, {AMBIGUOUS}),
        ("150.000", 10_000, 900_000, 150_000, {AMBIGUOUS}),
        ("1.900", 2, 2000, 2, {AMBIGUOUS, cells.CLAMPED}),
        ("17.125", 18, 100, 18, {cells.CLAMPED}),
    ],
)
def test_bounds_do_not_settle_a_mark_in_silence(tmp_path, cell, low, high, value, remarks):
    assert one(tmp_path, cell, {"min": low, "max": high}) == (value, remarks)


@pytest.mark.parametrize(
    ("decimal", "certain", "quick"),
    [(".", False, "1.234"), (",", False, "1,234"), (",", True, "1,234"), ("", False, "7")],
)
def test_the_quick_reading_of_bare_numbers_is_the_full_one(decimal, certain, quick):
    column = Column(min=-2000, max=2000, missing=["999", "9.999"], codes={"0.5": 1})
    reader = NumberReader(column, (), decimal, certain)
    parts = (
        ["", "-"],
        ["0", "1", "9", "999", "2500"],
        ["", ".", ","],
        ["", "5", "234", "999", "2345"],
        ["", "E-1"],
    )
    texts = [quick, *map("".join, product(*parts))]
    found = {text: it for text, it in zip(texts, reader.usual(texts), strict=True) if not math.isnan(it)}
    assert quick in found
    assert {text: reader.read(text) for text in found} == {text: (it, ()) for text, it in found.items()}


@pytest.mark.parametrize("last", [None, "?"])
def test_numbers_with_gaps_read_alike_beside_a_text(last):
    study = schema(columns={"x": {"min": 0, "max": 5000, "missing": [999]}}, patient=None)
    rows = [{"x": it} for it in (1.234, 7, 999, pd.NA, math.nan, 10**400, last)]
    expected = [1.234, 7, math.nan, math.nan, math.nan, 5000, math.nan]
    for size in 5, 7:
        found = as_records(study, rows[: size - 1] + rows[-1:]).records.values[:, 0]
        assert found == pytest.approx(expected[:size], nan_ok=True)


def test_a_typed_number_is_never_ambiguous():
    keys = {"columns": {"x": {"min": 1000, "max": 900_000}}, "patient": None}
    reading = as_records(schema(**keys), pd.DataFrame({"x": [150.125, "150.125"]}))
    assert reading.records.values[:, 0].tolist() == [1000, 150_125]


@pytest.mark.parametrize("cell", ["> 89", ">89", " >  89 ", "≥ 90", ">=90", "90 \u2013 99"])
def test_codes_match_however_their_signs_are_written(tmp_path, cell):
    column = {"min": 18, "max": 100, "codes": {">89": 92, ">=90": 92, "90-99": 92}}
    assert one(tmp_path, cell, column) == (92, set())


@pytest.mark.parametrize(
    ("cell", "position", "noted"),
    [
        *[("01882", 0, True), ("389", 1, True), ("250.1", 2, True), ("1882.0", 0, False), ("0389", 1, False)],
        *[("01", 3, False), ("1.0", 3, False), ("TRUE", 3, False), ("st. john\u2019s.", 4, False)],
    ],
)
def test_codes_that_differ_only_in_zeros_are_counted(tmp_path, cell, position, noted):
    column = {"values": ["1882", "0389", "250.10", "1", "St. John's"], "other": True}
    assert one(tmp_path, cell, column) == (position, {cells.ZEROS} if noted else set())


def test_no_spelling_of_nothing_is_a_patient():
    absent = r"NA|n/a|N.A.|NULL|(null)|.|.A|\N|#N/A|#REF!|NaN|<NA>|None|-|--|?|Unknown|NA_character_"
    assert set(cells.read_ids(absent.split("|"), schema())) == {""}
    present = ["0", "n", "na1", "nana", "-1", ".5", "null7"]
    assert cells.read_ids(present, schema()).tolist() == ["0", "n", "na1", "nana", "-1", "0.5", "null7"]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [("sym___1", "sym____1"), ("q1_12", "q11_2"), ("day 1", "day -1"), ("sym____1", "sym_1")],
)
def test_columns_that_differ_in_their_numbers_are_not_confused(tmp_path, wanted, found):
    with pytest.raises(InputError, match=f"has no column '{wanted}'"):
        read(tmp_path, f"{found},outcome\n1,home", columns={wanted: {"values": [0, 1]}}, patient=None)


def test_a_dash_within_a_name_is_no_minus(tmp_path):
    reading = read(tmp_path, "IL-6,outcome\n1,home", columns={"il6": {"values": [0, 1]}}, patient=None)
    assert reading.records.values.item() == 1
