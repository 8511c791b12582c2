import gzip
import io
import re
import unicodedata
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from dpvger import InputError
from dpvger.data import limits
from dpvger.data.notes import SHARED_ID
from dpvger.data.reading import as_records, read_records, read_unlabelled
from dpvger.data.tables import header
from dpvger.studies.spelling import id_key
from tests.support.clinic import CLEAN, VALUES, assert_clean, read, schema

HEADER, BODY = CLEAN.split("\n", 1)
NAMES = HEADER.split(",")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace("3080,5", "3.080,5").replace("2700", "2\xa0700"),
    "thousands commas": CLEAN.replace("3080.5", '"3,080.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "two encodings in one file": CLEAN.encode().replace("ü".encode(), b"\xfc", 1),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzipped": gzip.compress(CLEAN.encode(), mtime=0),
    "title": 'sep=,\nWard "B, by age\nage,all\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n9", "\n\n,,,,,,\n  \n9") + "\n\n\x1a",
    "letter case": CLEAN.upper(),
    "stray spaces": CLEAN.replace(",", " ,  "),
    "header in words": CLEAN.replace("birth_weight", '"Birth\nWeight"'),
    "whole numbers with a point": re.sub(r"\b(\d+),(?!Z|N)", r"\1.0,", CLEAN),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "line breaks in a note": CLEAN.replace(",a\n", ',"a\n11,30,""x""\n"\n'),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, way):
    assert_clean(read(tmp_path, SAVED[way]))


def frame():
    return pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)


@pytest.mark.parametrize("types", [{}, {"patient": float, "ward": "category"}, str])
def test_parquet(tmp_path, types):
    frame().astype(types).iloc[:, ::-1].to_parquet(tmp_path / "a.parquet")
    assert_clean(read_records(tmp_path / "a.parquet", schema()))


def test_one_missing_id_does_not_round_the_long_ids_of_other_rows(tmp_path):
    table = frame().assign(patient=pd.array([2**60, 2**60 + 1, None, 5], "Int64"))
    table.to_parquet(tmp_path / "a.parquet")
    expected = [str(2**60), str(2**60 + 1), "5"]
    assert read_records(tmp_path / "a.parquet", schema()).records.ids.tolist() == expected
    assert (
        as_records(schema(), table, table.outcome, table.patient).records.ids[[0, 1, 3]].tolist() == expected
    )


def test_a_workbook_with_a_notes_sheet_and_a_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Stays")
    for row in [["Export"], [], [None, *NAMES], *([None, *row] for row in frame().values.tolist())]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert_clean(read_records(tmp_path / "a.xlsx", schema(decimal="comma")))
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"2 sheets .* `data.sheet`"):
        read_records(tmp_path / "a.xlsx", schema())
    assert_clean(read_records(tmp_path / "a.xlsx", schema(sheet="stays")))


@pytest.mark.parametrize("text", [BODY, GERMAN.split("\n", 1)[1], CLEAN])
def test_a_file_with_no_header(tmp_path, text):
    assert_clean(read(tmp_path, text, header=NAMES))


def test_rows_to_predict_need_no_label_even_without_a_header(tmp_path):
    (tmp_path / "a.csv").write_text(re.sub(",home|,readmitted", "", BODY), "utf-8")
    reading = read_unlabelled(tmp_path / "a.csv", schema(header=NAMES), optional=["note"])
    np.testing.assert_array_equal(reading.records.values, VALUES)
    assert reading.extras["note"].tolist() == list("abcd")


def test_a_folder_of_tables_reads_as_one(tmp_path):
    lines = CLEAN.splitlines()
    (tmp_path / "1.csv").write_text("\n".join(lines[:3]), "utf-8")
    frame()[2:].to_parquet(tmp_path / "2.parquet")
    assert_clean(read_records(tmp_path, schema()))
    (tmp_path / "SECRET.csv").write_text("a,b\n")
    with pytest.raises(header.NoHeader, match="table 3 of 3") as error:
        read_records(tmp_path, schema())
    assert "SECRET" not in str(error.value)


def test_every_dropped_or_changed_row_is_counted_and_no_value_is_quoted(tmp_path):
    rows = [
        "11,140,SECRET,SECRET,?,home,x",
        "12,-inf,,None,1,home",
        "13,50,1,None,1,SECRET,x",
        "14,50,1,None,1,?,x",
        "?,50,1,None,1,home,x",
        "1.23457E+11,50,1,None,1,home,x",
        "15,50,1,None,1,home,SECRET,SECRET",
        "16,50,1,None,1,home," + "x" * limits.MAX_LINE,
    ]
    reading = read(tmp_path, CLEAN + "\n".join(rows), missing=["?"])
    np.testing.assert_array_equal(reading.records.values[4:], [[100, *[np.nan] * 3], [18, np.nan, 1, 0]])
    assert {cause.partition(";")[0]: count for cause, count in reading.tally.items()} == {
        "column age: clamped to its bounds": 2,
        "column birth_weight: missing": 1,
        "column birth_weight: not a number, read as missing": 1,
        "column town: unknown value, read as missing": 1,
        "column ward: missing": 1,
        "fewer cells than the header": 1,
        "dropped: a label that is not in data.labels": 1,
        "dropped: no label": 1,
        "dropped: no id": 1,
        "dropped: an id that a spreadsheet rounded": 1,
        "dropped: more cells than the header": 1,
        "dropped: the line is too long": 1,
    }
    assert reading.places["dropped: no label"] == ["line 9"]
    assert "SECRET" not in repr(reading)


def test_a_row_of_another_length_never_gives_a_wrong_id(tmp_path):
    text = "outcome,name,patient,x,note\nhome,Smith, John,17,64,\nhome,17,64,\nhome,Smith J,17,64,\n"
    columns = {"x": {"min": 0, "max": 99}}
    reading = read(tmp_path, text, columns=columns)
    assert (reading.records.ids.tolist(), reading.dropped) == (["17"], 2)
    reading = read(tmp_path, text, columns=columns, patient=None)
    assert (len(reading.records), reading.tally[header.EXTRA_CELL]) == (3, 1)


def test_an_empty_file_does_not_spoil_its_folder(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "b.csv").touch()
    reading = read_records(tmp_path, schema())
    assert (len(reading.records), list(reading.places.values())) == (4, [["b.csv"]])


def test_different_records_under_one_id_are_counted(tmp_path):
    text = CLEAN + BODY + BODY.replace("\n9,", "\n07,")
    assert read(tmp_path, text, patient=None, id="patient").places == {SHARED_ID: ["usable row 11"]}
    assert not read(tmp_path, text).tally


def test_one_text_cell_does_not_change_how_the_numbers_beside_it_read():
    keys = {"columns": {"x": {"min": 0, "max": 10}}, "decimal": "comma", "patient": None}
    values = as_records(schema(**keys), pd.DataFrame({"x": [1.234, "2,5", Decimal("1.250")]})).records.values
    np.testing.assert_allclose(values[:, 0], [1.234, 2.5, 1.25])


def test_signs_tell_columns_apart(tmp_path):
    keys = {"columns": {"NEUT%": {"min": 0, "max": 99}}, "patient": None}
    assert read(tmp_path, "outcome,neut #,neut %\nhome,1,2", **keys).records.values.item() == 2
    with pytest.raises(InputError, match="no column 'NEUT%'"):
        read(tmp_path, "outcome,NEUT#\nhome,1", **keys)


def test_grouped_digits_and_powers_are_not_misread(tmp_path):
    columns = {"x": {"min": 0, "max": 200, "missing": 9999}, "dose": {"values": [1, 1000, 2000]}}
    text = "outcome\tx\tdose\nhome\t9 999\t2,000\nhome\t10³\t1,000\n"
    reading = read(tmp_path, text, columns=columns, patient=None, delimiter="comma")
    np.testing.assert_array_equal(reading.records.values, [[np.nan, 2], [np.nan, np.nan]])


def test_what_gives_no_row_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("\n9", "\n,,,,,,\n9") + "Total", "utf-8")
    (tmp_path / "b.dat").write_text(CLEAN, "utf-8")
    places = read_unlabelled(tmp_path, schema()).places
    assert places[f"skipped: {header.EMPTY}"] == ["line 4"]
    assert places["no usable value in any column"] == ["a.csv, line 7"]
    assert ["b.dat"] in places.values()


def test_parquet_with_binary_ids(tmp_path):
    ids = pyarrow.array([bytes([n] * 16) for n in range(4)], pyarrow.binary(16))
    parquet.write_table(pyarrow.table(frame()).set_column(0, "patient", ids), tmp_path / "a.parquet")
    assert len(set(read_records(tmp_path / "a.parquet", schema()).records.ids)) == 4


def test_merging_other_codes_and_filters(tmp_path):
    columns = {
        "age": {"min": 0, "max": 100, "missing": 0, "codes": {">89": 92}},
        "ward": {"values": {"surgery": [1, 2], "a": "a", "A": "A"}, "other": True, "missing": [9]},
    }
    text = "age,ward,outcome,land\n>89,2.0,2,UK\n0.0,A,1,uk\n30,7,3,UK\n30,9,3,UK\n30,1,3,IT\n10,1,3,UK\n"
    keys = {"labels": {"dead": 1, "alive": [2, 3]}, "keep": {"land": "UK"}, "drop": {"age": {"max": 17}}}
    reading = read(tmp_path, text, columns=columns, patient=None, **keys)
    np.testing.assert_array_equal(reading.records.values, [[92, 0], [np.nan, 2], [30, 3], [30, np.nan]])
    assert reading.records.labels.tolist() == [1, 0, 1, 1]
    assert reading.tally["dropped: filtered out by data.keep.land"] == 1
    assert reading.tally["dropped: filtered out by data.drop.age"] == 1


@pytest.mark.parametrize(
    ("cell", "high", "decimal", "expected", "warned"),
    [
        ("1,250", 10, None, 1.25, False),
        ("1,250", 6000, None, 1250, True),
        ("1,250", 6000, "comma", 1.25, False),
        ("1,250", 6000, "point", 1250, False),
        ("1.250", 6000, None, 1.25, False),
        ("1.250", 6000, "comma", 1250, False),
    ],
)
def test_an_ambiguous_number_is_settled_by_bounds_or_a_key(tmp_path, cell, high, decimal, expected, warned):
    columns = {"x": {"min": 0, "max": high}}
    reading = read(tmp_path, f'x,outcome\n"{cell}",home', columns=columns, patient=None, decimal=decimal)
    assert reading.records.values.item() == expected
    assert any("data.decimal" in cause for cause in reading.tally) == warned


def test_ids_keep_the_spelling_that_ledgers_have_hashed():
    for spelling in ["7", "007", "7.0", "7,00", " 7\xa0", "'7", '="007"', "\uff17", "7e0"]:
        assert id_key(spelling) == "7"
    assert [id_key(text) for text in ("AB-12 ", "1,234,567", "1.2.840.10", "12e45678", "1" * 20 + ".0")] == [
        "ab-12",
        "1234567",
        "1.2.840.10",
        "12e45678",
        "1" * 20,
    ]
    assert [id_key(text) for text in ("#####", "1.23457E+09", "1e+05")] == [None, None, "100000"]
    assert id_key("x" * 1000) == "44f8354494a5ba03ba1792a8d3e9c534"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("birth_weight", "birth_wieght"), "no column 'birth_weight'. Is it 'birth_wieght'"),
        (BODY.replace("None", "SECRET"), "no column 'age'.*`data.header`"),
        (CLEAN.replace("note", "age"), "two columns named 'age'"),
        (b"", "is empty"),
        (SAVED["gzipped"][:-20], "cut short"),
        (b"PK\x03\x04SECRET", "not an Excel workbook"),
        (b"PAR1SECRET", "not a Parquet file"),
        (b"\xd0\xcf\x11\xe0SECRET", "without a password"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"export\.csv: .*{message}") as error:
        read(tmp_path, content)
    assert "SECRET" not in str(error.value)


def test_decompression_bombs_are_refused(tmp_path):
    with pytest.raises(InputError, match="limit of 10,000,000 rows"):
        read(tmp_path, SAVED["gzipped"] + gzip.compress(b"\n" * 2**22) * 4000)
    with pytest.raises(InputError, match="decompression bomb"):
        read(tmp_path, gzip.compress(b"0" * 2**22) * 4000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b"0" * 2**25)
    with pytest.raises(InputError, match="decompression bomb"):
        read_records(tmp_path / "a.xlsx", schema())


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table.iloc[:, ::-1],
        lambda table: table.convert_dtypes(),
        lambda table: table.to_dict("records"),
        lambda table: table.to_dict("list"),
        lambda table: table.to_records(),
        lambda table: table.iloc[:, 1:5].to_numpy(),
        lambda table: table.iloc[:, 1:5].to_numpy().tolist(),
    ],
)
def test_tables_in_memory(form):
    assert_clean(as_records(schema(), form(frame()), frame().outcome, [7.0, "8", 9, " 10"]))


@pytest.mark.parametrize("key", ["aeg", "Age"])
def test_a_misspelt_key_in_one_dict_is_named(key):
    rows = frame().assign(age_group="old").to_dict("records")
    del rows[0]["age"]
    assert np.isnan(as_records(schema(), rows).records.values[:, 0]).tolist() == [True, False, False, False]
    rows[2][key] = rows[2].pop("age")
    with pytest.raises(InputError, match=f"row 3: has the key '{key}'. Did you mean 'age'"):
        as_records(schema(), rows)


def test_classes_may_be_named_min_and_max():
    for labels in (["min", "max"], {"min": 1, "moderate": 2, "max": 3}):
        stored = schema(labels=labels).model_dump(mode="json")
        assert list(schema(**stored).labels) == list(labels)


def test_rows_in_memory_keep_their_places():
    rows = [{"age": None, "birth_weight": 1, "town": pd.NA, "ward": 2.0}] * 3
    records = as_records(schema(), rows, ["home", "lost", "home"], [1, 2, None]).records
    np.testing.assert_array_equal(records.values, [[np.nan, 1, np.nan, 1]] * 3)
    assert records.labels.tolist() == [0, -1, -1]
    assert as_records(schema(), []).records.values.shape == (0, 4)


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        (np.zeros((2, 3)), None, "4 values, in this order: age, birth_weight"),
        ([{"age": 1}], None, "no column 'birth_weight'"),
        ({"age": 1, "birth_weight": 1, "town": 1, "ward": 1}, None, "one value per row"),
        ("export.csv", None, "is a str"),
        (np.zeros((2, 4)), ["home"], "2 records but 1 labels"),
    ],
)
def test_bad_values_in_memory(values, labels, message):
    with pytest.raises(InputError, match=message):
        as_records(schema(), values, labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drop": {"Patient": [7]}}, "would publish ids"),
        ({"labels": {"min": 3, "max": 365}}, "holds bounds, but takes classes"),
        ({"labels": {"short": {"max": "3"}, "long": {"min": "4"}}}, "holds bounds"),
        ({"columns": {"grade": {"values": {"min": 1, "max": 5}}}}, "holds bounds"),
        ({"label": "Ward"}, "is the label or an id"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"id_pattern": "("}, "not a regular expression"),
        ({"header": "false"}, "List all their columns"),
        ({"keep": {"age": {}}}, "should be values"),
    ],
)
def test_senseless_keys(changes, message):
    with pytest.raises(ValueError, match=message):
        schema(**changes)
