"""Formats beyond plain CSV, and what each can hide."""

import bz2
import gzip
import io
import lzma
import struct
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
import xlwt
from pyarrow import ipc, parquet

from dpvger import InputError
from dpvger.base import console
from dpvger.data import cells
from dpvger.data.notes import DROPPED, SKIPPED
from dpvger.data.reading import read_records
from dpvger.data.tables import formats, header
from dpvger.studies.numbers import AMBIGUOUS, PERCENT
from tests.support.clinic import CLEAN, VALUES, assert_clean, read, schema
from tests.support.commands import run_here

FRAME = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)
AGE = {"columns": {"age": {"min": 18, "max": 100}}, "patient": None}


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def arrow(file, writer, **options):
    table = pyarrow.table(FRAME)
    with writer(file, table.schema, options=ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, max_chunksize=3)


def delta(file):
    encodings = {
        "age": "DELTA_BINARY_PACKED",
        "town": "DELTA_BYTE_ARRAY",
        "outcome": "DELTA_LENGTH_BYTE_ARRAY",
    }
    FRAME.to_parquet(file, use_dictionary=False, column_encoding=encodings)


def workbook(rows, merged=(), forms=None, old=False):
    """`merged` holds (top, bottom, left, right), from 0; `forms` a number format per column."""
    book = xlwt.Workbook() if old else openpyxl.Workbook()
    sheet = book.add_sheet("a") if old else book.active
    for row, values in enumerate(rows):
        for column, value in ((at, it) for at, it in enumerate(values) if it is not None):
            form = (forms or {}).get(column, "General")
            if old:
                sheet.write(row, column, value, xlwt.easyxf(num_format_str=form))
            else:
                sheet.cell(row + 1, column + 1, value).number_format = form
    for top, bottom, left, right in merged:
        if old:
            sheet.merge(top, bottom, left, right)
        else:
            sheet.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    return saved(book.save)


def transport(rows):
    """A SAS transport file of a whole number AGE and two texts, OUTCOME and NOTE."""

    def card(kind, tail="0" * 30):
        return f"HEADER RECORD*******{kind:8}HEADER RECORD!!!!!!!{tail}  "

    def padded(data):
        return data + b" " * (-len(data) % 80)

    day = "01JAN20:00:00:00"
    head = card("LIBRARY") + f"SAS     SAS     SASLIB  {'':40}{day}{day:80}"
    head += card("MEMBER", "000000000000000001600000000140") + card("DSCRPTR")
    head += f"SAS     STAYS   SASDATA {'':40}{day}{day:80}" + card("NAMESTR", f"{3:010}{0:020}")
    fields = b"".join(
        struct.pack(">4h8s", 2 - (at == 0), 0, 8, at + 1, name.ljust(8)).ljust(140, b"\0")
        for at, name in enumerate([b"AGE", b"OUTCOME", b"NOTE"])
    )
    body = b"".join(
        bytes([0x41 * bool(age), age << 4]) + bytes(6) + f"{label:16}".encode() for age, label in rows
    )
    return head.encode() + padded(fields) + card("OBS").encode() + padded(body)


WRITERS = {
    "bzip2": lambda: bz2.compress(CLEAN.encode()),
    "xz": lambda: lzma.compress(CLEAN.encode()),
    "zstandard": lambda: pyarrow.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": lambda: zipped({"a/export.csv": CLEAN, "__MACOSX/a/._export.csv": "x"}),
    "feather": lambda: saved(lambda file: arrow(file, ipc.new_file, compression="lz4")),
    "arrow stream": lambda: saved(lambda file: arrow(file, ipc.new_stream)),
    "delta parquet": lambda: saved(delta),
    "stata 114": lambda: saved(lambda file: FRAME.to_stata(file, version=114)),
    "stata 118": lambda: saved(lambda file: FRAME.to_stata(file, version=118)),
    "stata value labels": lambda: saved(FRAME.astype({"outcome": "category", "town": "category"}).to_stata),
    # CLEAN, as ReadStat's command converts it from Stata: no Python library writes this format.
    "sas7bdat": lambda: gzip.decompress(Path(__file__).with_name("stays.sas7bdat.gz").read_bytes()),
    "xls": lambda: workbook([list(FRAME), *FRAME.values.tolist()], old=True),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_reads_the_same_and_can_be_drafted(tmp_path, capsys, kind):
    assert_clean(read(tmp_path, WRITERS[kind]()))
    assert run_here("dpvger.data", "draft", tmp_path / "export.csv", "--label", "outcome") == 0
    assert "birth_weight: {}" in capsys.readouterr().out


@pytest.mark.parametrize("size", range(1, 6))
def test_sas_keeps_its_zeros_and_its_last_rows(tmp_path, size):
    rows = [(age, "home") for age in range(size)]
    reading = read(tmp_path, transport(rows), columns={"age": {"values": range(5)}}, patient=None)
    assert (reading.records.values[:, 0].tolist(), reading.tally) == (list(range(size)), {})


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"$FL2@(#) SPSS DATA FILE", "an SPSS file.* as CSV"),
        (gzip.compress(b"X\n\0\0\0\3"), "an R data file"),
        (b'[\n {"age": 1}]', "a JSON file"),
        (b"<html><table>", "an HTML or XML"),
        (b"SQLite format 3\0", "a database"),
        (gzip.compress(b"PAR1"), "holds a Parquet file. Unpack"),
        (zipped({"mimetype": "x", "content.xml": "x"}), "OpenDocument"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "2 files. Unzip"),
        (bytes(12) + b"\xc2\xea\x81\x60" + bytes(300), "not a SAS file"),
    ],
    ids=range(9),
)
def test_what_is_not_read_is_named(tmp_path, content, named):
    with pytest.raises(InputError, match=named):
        read(tmp_path, content)


def test_an_absent_library_is_named(tmp_path, monkeypatch):
    content = WRITERS["xls"]()
    monkeypatch.setitem(sys.modules, "xlrd", None)
    with pytest.raises(InputError, match="pip install xlrd"):
        read(tmp_path, content)


def test_decimal_ids_are_exact_unless_a_ledger_may_hold_another_spelling(tmp_path):
    ids = [Decimal(900000000000000001), Decimal(900000000000000010), Decimal("12.5"), Decimal(2**53 + 1)]
    table = pyarrow.table(FRAME).set_column(0, "patient", pyarrow.array(ids, pyarrow.decimal128(38, 10)))
    found = read(tmp_path, saved(lambda file: parquet.write_table(table, file))).records.ids.tolist()
    assert found == ["900000000000000001", "900000000000000010", "12.5", str(2**53)]


def test_partition_folders_give_their_columns(tmp_path):
    FRAME.assign(town=["Zürich", "None", "Zürich", None]).to_parquet(
        tmp_path, partition_cols=["outcome", "town"]
    )
    records = read_records(tmp_path, schema()).records
    order = np.argsort(records.ids.astype(int))
    np.testing.assert_array_equal(records.values[order], [*VALUES[:3], [80, 3600, np.nan, 2]])
    assert records.labels[order].tolist() == [0, 1, 0, 0]


def test_what_describes_a_folder_of_tables_is_skipped(tmp_path):
    files = {"README.txt": "Stays.", "notes.txt": "None.", "dictionary.csv": "name\nage", "a.csv": CLEAN}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    reading = read_records(tmp_path, schema())
    assert (len(reading.records), reading.tally) == (4, {SKIPPED + formats.NOT_A_TABLE: 3})
    (tmp_path / "b.txt").write_text(CLEAN.replace("ward", "x"), "utf-8")
    with pytest.raises(InputError, match="no column 'ward'"):
        read_records(tmp_path, schema())


@pytest.mark.parametrize("old", [False, True])
def test_percent_formats_and_text_numbers(tmp_path, old):
    columns = {"a": {"min": 0, "max": 100}, "b": {"min": 0, "max": 1}, "c": {"min": 0, "max": 9000}}
    rows = [["a", "b", "c", "outcome"], [0.55, 0.55, 2.125, "home"], [0.3, 0.3, "2.125", "home"]]
    content = workbook(rows, forms={0: "0%", 1: "0.0%", 2: '0.0"%"'}, old=old)
    reading = read(tmp_path, content, columns=columns, patient=None)
    np.testing.assert_allclose(reading.records.values, [[55, 0.55, 2.125], [30, 0.3, 2.125]])
    assert reading.tally == {
        f"column a: {PERCENT}": 2,
        f"column b: {PERCENT}": 2,
        f"column c: {AMBIGUOUS}": 1,
    }


@pytest.mark.parametrize("old", [False, True])
def test_a_merged_cell_counts_for_each_record_but_makes_none(tmp_path, old):
    rows = [["outcome", "age", "drug"], ["readmitted", 50, "a"], [None, None, "b"], [None, 61], [None, 72]]
    reading = read(tmp_path, workbook(rows, [(1, 3, 0, 0), (1, 2, 1, 1)], old=old), **AGE)
    assert (reading.records.values[:, 0].tolist(), reading.records.labels.tolist()) == ([50, 61], [1, 1])


@pytest.mark.parametrize("names", [("systolic", "diastolic"), ("bp_systolic", "bp_diastolic")])
def test_a_header_of_two_rows(tmp_path, names):
    rows = [["age", "BP", None, "outcome"], [None, "systolic", "diastolic"], [50, 120, 80, "home"]]
    keys = {"columns": {name: {"min": 0, "max": 260} for name in ("age", *names)}, "patient": None}
    merged = workbook(rows, [(0, 1, 0, 0), (0, 0, 1, 2), (0, 1, 3, 3)])
    for content in (merged, "age,BP,,outcome\n,systolic,diastolic,\n50,120,80,home"):
        reading = read(tmp_path, content, **keys)
        assert (reading.records.values.tolist(), reading.tally) == ([[50, 120, 80]], {})


def test_formulas_without_a_value_are_named(tmp_path):
    reading = read(tmp_path, workbook([["age", "outcome"], ["=1+49", "home"], [50, '="home"']]), **AGE)
    assert reading.places[f"column age: {cells.UNSAVED}"] == ["row 2"]
    assert reading.places[f"column outcome: {cells.UNSAVED}"] == ["row 3"]


def test_row_names_from_r_never_shift_the_columns(tmp_path):
    keys = {**AGE, "labels": [0, 1]}
    text = '"age"\t"smoker"\t"outcome"\t"note"\n"1"\t64\t1\t0\t\n"b"\t71\t0\t1\t"x\ny"\n'
    records = read(tmp_path, text, **keys).records
    assert (records.values[:, 0].tolist(), records.labels.tolist()) == ([64, 71], [0, 1])
    assert read(tmp_path, text, **{**keys, "patient": "note"}).tally == {DROPPED + header.ROW_NAMES: 2}
    unquoted = "age,smoker,outcome,note\n1,64,1,0,\n2,71,0,1,x\n"
    assert read(tmp_path, unquoted, **keys).tally == {DROPPED + header.ROW_NAMES: 2}


def test_reading_shows_its_progress_only_inside_a_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LOG_LINES", 0)
    text = "age,outcome\n" + "50,home\n" * 20_000
    with console.working("Reading"):
        read(tmp_path, text, **AGE)
    read(tmp_path, text, **AGE)
    lines = ["Reading", "Reading: 16,384 rows so far", "Reading: 20,000 rows so far"]
    assert capsys.readouterr().err.splitlines() == lines
