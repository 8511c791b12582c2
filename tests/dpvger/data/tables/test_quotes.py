"""No quote hides a whole row, and a line break in a note does not split one."""

import csv
import io
import random

import numpy as np
import pytest

from dpvger.data.notes import suspect_causes
from dpvger.data.reading import read_records, read_unlabelled
from dpvger.data.tables import header
from dpvger.data.tables.header import OPEN_QUOTE
from tests.support.clinic import CLEAN, VALUES, assert_clean, read, schema

AGE = {"columns": {"age": {"min": 0, "max": 100}}}
PIECES = [*'"""",;|\t \n\r\0\\ü\x85\u2028\ufeff\x1a', "\r\n", '""', '","', "5ft", "7", "\udcfc", "\udce2"]
STRAYS = ["fine", "", '"dizzy', 'cut of 2"', '"', '""', ' "x', 'a"b', '"a"', '"a" b', '"a" "b']


def found(reading):
    records = reading.records
    return list(
        zip(records.ids.tolist(), records.values[:, 0].tolist(), records.labels.tolist(), strict=True)
    )


def test_the_rows_between_two_stray_quotes_are_all_read_and_raise_an_alert(tmp_path):
    notes = {50: '"feels dizzy, sick', 950: 'lesion of 2"'}
    rows = [f"p{n},{n % 90},{('home', 'readmitted')[n % 2]},{notes.get(n, 'fine')}" for n in range(2000)]
    text = "\n".join(["patient,age,outcome,note", *rows])
    reading = read(tmp_path, text, **AGE)
    assert found(reading) == [(f"p{n}", n % 90, n % 2) for n in range(2000)]
    assert (reading.places, suspect_causes(reading)) == ({OPEN_QUOTE: ["line 52"]}, [f"1 x {OPEN_QUOTE}"])
    predicted = read_unlabelled(tmp_path / "export.csv", schema(**AGE))
    assert predicted.records.values[:, 0].tolist() == [n % 90 for n in range(2000)]
    for multiline, count in ((True, 1100), (False, 2000)):
        reading = read(tmp_path, text, **AGE, multiline=multiline)
        assert (len(reading.records), reading.tally) == (count, {})


@pytest.mark.parametrize("opens", [",note\n", ",a\n", ",d\n"])
@pytest.mark.parametrize("closes", ["c", 'c"', '"c"'])
def test_a_stray_quote_in_any_line_costs_no_row(tmp_path, opens, closes):
    reading = read(tmp_path, CLEAN.replace(opens, f',"{opens[1:]}').replace(",c\n", f",{closes}\n"))
    np.testing.assert_array_equal(reading.records.values, VALUES)
    assert reading.tally == {OPEN_QUOTE: 1}


def test_a_note_that_spells_whole_rows_is_one_record_only_with_multiline(tmp_path):
    pasted = "".join(f"\n{patient},30,1,None,1,home,x" for patient in range(100, 103))
    text = CLEAN.replace(",a\n", f',"a{pasted}"\n')
    assert_clean(read(tmp_path, text, multiline=True))
    reading = read(tmp_path, text)
    assert (len(reading.records), reading.tally) == (7, {OPEN_QUOTE: 1})


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    "note", ["a\nb", "a\nb, c", "a, b\nc", "a\r\n\r\n", 'a\nfever, cough, rash, pain\n"b"']
)
def test_a_real_line_break_reads_as_one_row_wherever_the_note_is(tmp_path, place, note):
    rows = [["patient", "age", "outcome"], [1, 20, "home"], [2, 30, "readmitted"]]
    text = io.StringIO()
    csv.writer(text).writerows(
        [*row[:place], cell, *row[place:]] for row, cell in zip(rows, ["note", note, note], strict=True)
    )
    reading = read(tmp_path, text.getvalue(), **AGE)
    assert (found(reading), reading.tally) == ([("1", 20, 0), ("2", 30, 1)], {})
    predicted = read_unlabelled(tmp_path / "export.csv", schema(**AGE))
    assert (predicted.records.values[:, 0].tolist(), predicted.tally) == ([20, 30], {})


@pytest.mark.parametrize(
    ("names", "lines"),
    [
        ("outcome,age,patient,note", 'home,1,p,"a\nhome,2,q,b, c",'),
        ("patient,note,age,outcome", 'p,"fell,1,home\nq,5ft",2,lost'),
        ("patient,note,age,outcome", 'p,"fell,1,home\nq,tall\n5ft",2,home'),
        ("age,patient,note,outcome", '2,q,a\nb,",home\n1,p,", c",home'),
    ],
)
def test_a_broken_row_does_not_take_its_neighbours_cells(tmp_path, names, lines):
    assert found(read(tmp_path, f"{names}\n{lines}", **AGE)) == [("p", 1, 0)]


def test_a_row_that_spells_the_header_hides_none_above_it(tmp_path):
    names, *rows = CLEAN.splitlines(True)
    reading = read(tmp_path, "".join([*rows[:3], names, rows[3]]), header=names.strip().split(","))
    np.testing.assert_array_equal(reading.records.values, VALUES)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("quoting", [False, True])
def test_adding_one_row_of_any_bytes_changes_no_other(tmp_path, monkeypatch, seed, quoting):
    """The other rows have stray quotes too. Without `quoting`, the new row is written as it is."""
    draw, path = random.Random(seed), tmp_path / "export.csv"
    monkeypatch.setattr(header, "CHUNK_ROWS", 3)

    def reads(lines, keys, reader=read_records):
        path.write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        return reader(path, schema(**AGE, **keys))

    for _ in range(30):
        names, mark = draw.sample(["patient", "age", "outcome", "note", "bed"], 5), draw.choice(",;|\t")
        ages, has_header = range(1, draw.randrange(2, 8)), draw.random() < 0.7
        rows = [{"patient": f"p{n}", "age": n, "outcome": "home", "note": draw.choice(STRAYS)} for n in ages]
        lines = [mark.join(names)] * has_header
        lines += [mark.join(str(row.get(name, "b")) for name in names) for row in rows]
        keys = {} if has_header else {"header": names, "delimiter": mark}
        new = {"patient": "new", "age": "99", "outcome": draw.choice(["home", "lost"]), "bed": "b"}
        new["note"] = "".join(draw.choices(PIECES, k=draw.randrange(7)))
        written = io.StringIO()
        csv.writer(written, delimiter=mark).writerow(cells := [new[name] for name in names])
        added = written.getvalue()[:-2] if quoting else mark.join(cells)
        lines.insert(draw.randint(has_header, len(lines)), added)

        after = found(reads(lines, keys))
        others = [record for record in after if record[1] in ages]
        assert others == [(f"p{n}", n, 0) for n in ages], lines
        assert len(after) <= len(ages) + 1, lines
        predicted = reads(lines, keys, read_unlabelled).records.values[:, 0].tolist()
        assert set(ages) <= set(predicted), lines
