import csv
import io

import numpy as np
import pandas as pd
import pyarrow
import pytest
from PIL import Image

import dpvger
from dpvger.studies.spelling import inert
from tests.support import toy
from tests.support.commands import run_here

ROWS = "id,who,y,ward,x\n=1+1,007,lost,A,9\n2,8,,b,1\n3,9,well,a,9,too,long\n4,,ill,elsewhere,?\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    columns = {"x": {"min": 0, "max": 10}, "ward": {"values": ["a", "b"]}}
    data = {"label": "y", "labels": ["well", "@ill"], "patient": "who", "columns": columns}
    study = dpvger.Study(name="t", data={**data, "keep": {"land": "UK"}}, encoder="table")
    ill = np.arange(4000) % 5 == 0
    table = {
        "x": np.random.default_rng(0).normal(2 + 6 * ill),
        "ward": ["a", "b"] * 2000,
        "land": ["UK"] * 4000,
    }
    labels = np.where(ill, "@ill", "well")
    releases = {
        "table": dpvger.fit_release(study, table, labels, toy.BUDGET, patients=np.arange(4000)),
        "images": dpvger.fit_release(toy.STUDY, *toy.images(4000), toy.BUDGET),
    }
    for name, release in releases.items():
        dpvger.train([release], classifier={**toy.QUICK, "steps": 200}).save(folder / f"{name}.safetensors")
    return folder


def predict(model, source, *more):
    out = source.parent / "new" / "out.csv"
    assert run_here("server.predict", model, source, "--out", out, *more) == 0
    return list(csv.DictReader(out.read_text("utf-8").splitlines()))


def test_a_row_per_input_row_with_its_ids(models, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(ROWS)
    rows = predict(models / "table.safetensors", tmp_path / "a.csv")
    assert list(rows[0]) == ["who", "id", "prediction", "p_well", "p_@ill", "uncertainty"]
    assert [(row["id"], row["who"]) for row in rows] == [("'=1+1", "007"), ("2", "8"), ("3", "9"), ("4", "")]
    assert [row["prediction"] for row in rows[:3]] == ["'@ill", "well", ""]
    assert (float(rows[3]["p_well"]), float(rows[3]["p_@ill"])) == pytest.approx((0.8, 0.2), abs=0.02)
    assert predict(models / "table.safetensors", tmp_path / "a.csv") == rows
    assert "no prediction for 1 row: more cells than the header" in capsys.readouterr().err


@pytest.mark.parametrize("writer", ["to_csv", "to_excel", "to_parquet"])
def test_any_format_and_order_without_the_label(models, tmp_path, writer):
    table = pd.read_csv(io.StringIO("Visit,X,ward\nv1,9,a\nv2,1,b\n"))
    getattr(table, writer)(tmp_path / "a.xlsx")
    rows = predict(models / "table.safetensors", tmp_path / "a.xlsx", "--id", "visit")
    expected = dpvger.load_model(models / "table.safetensors").predict(table).probabilities[:, 0]
    assert [row["visit"] for row in rows] == ["v1", "v2"]
    np.testing.assert_allclose([float(row["p_well"]) for row in rows], expected, atol=1e-6)


def test_a_program_hears_of_unknown_values_and_an_arrow_table_is_read_by_name(models):
    model, table = dpvger.load_model(models / "table.safetensors"), {"ward": ["a", "b"], "x": [9, 1]}
    assert model.predict(pyarrow.table(table)).predictions.tolist() == ["@ill", "well"]
    with pytest.warns(UserWarning, match="column ward: unknown value"):
        model.predict([[9, "c"]])


def test_one_colour_image_is_not_taken_for_many_grey_ones(models):
    with pytest.raises(dpvger.InputError, match="a single image needs the first axis"):
        dpvger.load_model(models / "images.safetensors").predict(np.zeros((8, 8, 3), np.uint8))


def test_images(models, tmp_path, capsys):
    pictures, labels = toy.images(3, seed=5)
    np.savez(tmp_path / "a.npz", images=pictures[:1], test_images=pictures, test_ids=["a", "b", "c"])
    rows = predict(models / "images.safetensors", tmp_path / "a.npz")
    assert [(row["ids"], int(row["prediction"])) for row in rows] == list(zip("abc", labels, strict=True))
    (tmp_path / "scans").mkdir()
    for name, picture in zip("abc", pictures, strict=True):
        Image.fromarray(picture).resize((40, 40)).save(tmp_path / f"scans/{name}.png")
    (tmp_path / "scans/b.png").write_text("broken")
    rows = predict(models / "images.safetensors", tmp_path / "scans")
    assert [row["file"] for row in rows] == ["a.png", "b.png", "c.png"]
    assert [row["prediction"] for row in rows] == [str(labels[0]), "", str(labels[2])]
    assert "b.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "source", "out", "message"),
    [
        ("table", "a.csv", "a.csv", "is the input"),
        ("table", ".", "a.csv", "is the input"),
        ("table", "thin.csv", "a.csv", "holds no predictions"),
        ("table", "a.csv", ".", "may replace"),
        ("table", "a.csv", "results.json", "may replace"),
        ("table", "a.csv", "a.csv/out.csv", "cannot be written"),
        ("table", "absent.csv", "out.csv", "does not exist"),
        ("table", "thin.csv", "out.csv", "no column 'ward'"),
        ("images", "a.csv", "out.csv", "the study is of images"),
        ("images", "broken.png", "out.csv", "corrupt image"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(models, tmp_path, capsys, model, source, out, message):
    files = {"a.csv": ROWS, "thin.csv": "x\n1\n", "broken.png": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    model = models / f"{model}.safetensors"
    assert run_here("server.predict", model, tmp_path / source, "--out", tmp_path / out) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_text_cannot_become_a_formula():
    texts = ["=A1", " +1+1", "-2+3", "@x", "a;=b", "\t=1", "-1.5", "a-b", "<30"]
    assert list(map(inert, texts)) == ["'=A1", "' +1+1", "'-2+3", "'@x", "a;'=b", "'\t'=1", *texts[6:]]
