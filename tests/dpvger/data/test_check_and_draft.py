import io
import re

import numpy as np
import pandas as pd
import pytest
import yaml

from dpvger import InputError
from server.scenarios.scenario import load_scenario
from sites.service import worker
from tests.support import toy
from tests.support.clinic import CLEAN, KEYS, read, schema
from tests.support.commands import run_here


def test_check_counts_per_column_and_writes_nothing(tmp_path, capsys):
    rows = ["11,140,6000,SECRET,,home,x", "7,60,3000,None,1,home,x", "12,60,1,None,1,SECRET,x"]
    (tmp_path / "a.csv").write_text(CLEAN + "\n".join(rows), "utf-8")
    study = {"name": "s", "data": KEYS, "encoder": "table", "start": "2027-01-01"}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    assert run_here("dpvger.data", "check", tmp_path / "study.yaml", tmp_path / "a.csv") == 2
    shown = re.sub(" +", " ", capsys.readouterr().out)
    for expected in (
        "7 rows read, 1 dropped",
        "dropped 1 row: a label that is not in data.labels (line 8)",
        "first row of each patient leaves 5",
        "age 0 1 (16.7%) 0 0",
        "town 0 0 1 (16.7%) 0",
        "ward 1 (16.7%) 0 0 0",
        "home 4",
    ):
        assert expected in shown
    assert "SECRET" not in shown
    assert len(list(tmp_path.iterdir())) == 2


def test_check_counts_the_vectors_that_are_too_long(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", x=np.float32([[3, 4], [1, 1], [0, 2], [1, 0]]), y=[0, 1, 0, 1])
    encoder = {"kind": "vectors", "length": 2, "bound": 2}
    study = {"name": "s", "data": {"labels": [0, 1], "label": "y"}, "encoder": encoder, "start": "2027-01-01"}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    assert run_here("dpvger.data", "check", tmp_path / "study.yaml", tmp_path / "a.npz") == 0
    assert "Rows clipped: 25.0% (longer than 2 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bad", "count", "keys", "cause"),
    [
        ("50,1,None,1,lost,x", 96, {}, "96 x dropped: a label that is not in data.labels"),
        ("50,1,None,1,lost,x", 4, {}, None),
        ("50,1,None,1,lost,x", 96, {"drop": {"outcome": ["lost"]}}, None),
        ("500,1,None,1,home,x", 5, {}, "5 x column age: clamped"),
        ('50,1,None,1,home,"x', 1, {}, "1 x a quote that does not close"),
        ('50,1,None,1,home,"x', 1, {"multiline": False}, None),
    ],
)
def test_check_names_what_a_site_would_and_fails_if_many_rows_are_lost(
    tmp_path, capsys, bad, count, keys, cause
):
    rows = [f"{n},{bad if n < count else '50,1,None,1,home,x'}\n" for n in range(100)]
    reading = read(tmp_path, CLEAN.splitlines(True)[0] + "".join(rows), **keys)
    study = tmp_path / "s.yaml"
    study.write_text(yaml.safe_dump({"data": KEYS | keys, "encoder": "table"}))
    at_a_site = worker.read_result(
        worker.perform(worker.read_request(tmp_path / "export.csv", schema(**keys)))
    )
    assert (len(at_a_site[0]), len(at_a_site[2])) == (len(reading.records), bool(cause))
    assert run_here("dpvger.data", "check", study, tmp_path / "export.csv") == (
        2 if "dropped" in str(cause) else 0
    )
    assert not cause or cause in " ".join(capsys.readouterr().out.split())


def test_check_takes_a_scenario_of_images_and_fails_if_nothing_is_usable(tmp_path, capsys):
    assert run_here("dpvger.data", "check", toy.scenario(tmp_path)) == 0
    assert "toy.npz (test): 400 rows read, 0 dropped" in capsys.readouterr().out
    path = toy.scenario(tmp_path, data={"source": "toy.npz", "labels": ["a", "b"]})
    assert run_here("dpvger.data", "check", path) == 2
    assert "no usable record" in capsys.readouterr().err


@pytest.mark.parametrize("writer", ["title", "to_excel", "to_parquet"])
def test_a_draft_holds_the_header_and_nothing_of_the_records(tmp_path, writer):
    text, source, out = CLEAN.replace("note", "a: #b"), tmp_path / "my export.xlsx", tmp_path / "s.yaml"
    if writer == "title":
        source.write_text("Export;today\n\n" + text.replace(",", ";"), "cp1252")
    else:
        getattr(pd.read_csv(io.StringIO(text)), writer)(source, index=False)
    arguments = ["draft", source, "--label", "Outcome", "--patient", "patient", "--out", out]
    assert run_here("dpvger.data", *arguments) == 0
    data = yaml.safe_load(draft := out.read_text("utf-8"))["data"]
    assert data["columns"] == {name: {} for name in ("age", "birth_weight", "town", "ward", "a: #b")}
    assert (data["source"], data["label"], data["labels"]) == ("my export.xlsx", "outcome", [])
    with pytest.raises(InputError, match="public knowledge"):
        load_scenario(out, ["data.labels=[a, b]"])
    filled = draft.replace("{}", "{values: [a]}").replace("[] ", "[a, b] ").replace(" # such as", "")
    out.write_text(filled, "utf-8")
    assert load_scenario(out).data.patient == "patient"
    assert run_here("dpvger.data", *arguments) == 2
    assert out.read_text("utf-8") == filled


def test_a_record_that_spells_the_label_like_its_column_is_not_taken_for_the_header(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(",name,born,ill\n0,SECRET,1950-02-03,well\n1,SECRET,1961-04-05,ill\n")
    assert run_here("dpvger.data", "draft", tmp_path / "a.csv", "--label", "ill") == 0
    screen = capsys.readouterr().out
    assert "born: {}" in screen
    assert "SECRET" not in screen


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (",,age,sex,ill\nSECRET,0,71,F,no\nSECRET,1,58,M,yes", "ill"),
        (",,,,age,sex,ill\nSECRET,a,b,0,71,F,no", None),
        ("age,,,sex,,ill,,\n71,SECRET,a,F,b,ill,c,d\n58,e,f,M,g,no,h,i", "ill"),
        ("age,,,sex,ill\nold,SECRET,a,F,ill", "ill"),
        ("ill,all wards\n\nage,sex,,,,ill\n71,F,SECRET,a,b,no", "ill"),
        ("ill,all wards\n,age,sex,ill\n0,71,SECRET,no", "ill"),
    ],
)
def test_columns_without_names_do_not_hide_the_header(tmp_path, capsys, text, label):
    (tmp_path / "a.csv").write_text(text)
    assert run_here("dpvger.data", "draft", tmp_path / "a.csv", *["--label", label] * bool(label)) == 0
    assert list(yaml.safe_load(capsys.readouterr().out)["data"]["columns"])[:2] == ["age", "sex"]


def test_a_simulation_can_stop_after_its_check(tmp_path, capsys):
    path = toy.scenario(tmp_path)
    assert (
        run_here("server.simulate", path, "--check", "--set=sites.north.share=0", "--out", tmp_path / "run")
        == 0
    )
    shown = capsys.readouterr()
    assert "Rows clipped" in shown.out
    assert "no site's share" in shown.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text",
    ["SECRET,63\nx,67\n", "SECRET,1957-03-02\n", "SECRET,M\nx,M\n", "a,,,,b\nP1,SECRET,M,2 May 1957,x\n"],
)
def test_a_record_is_not_taken_for_the_header(tmp_path, capsys, text):
    (tmp_path / "a.csv").write_text(text)
    assert run_here("dpvger.data", "draft", tmp_path / "a.csv") == 2
    assert "SECRET" not in "".join(capsys.readouterr())
