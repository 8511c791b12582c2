import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest

import dpvger
from dpvger.data.reading import read_records
from tests.support import toy
from tests.support.commands import ROOT, run_here

ENCODER = {"kind": "vectors", "length": 3, "bound": 5}
STUDY = dpvger.Study(name="own", data={"labels": ["a", "b"], "label": "label"}, encoder=ENCODER)
ROWS = np.array([[1.234, -2, 0.5], [30, 0, 40], [np.nan, 1, 1]])


def test_a_vector_stays_as_it_is_unless_it_is_too_long():
    np.testing.assert_allclose(dpvger.encode(STUDY, ROWS), [ROWS[0], [3, 0, 4], [0, 1, 1]], rtol=1e-6)


def test_encode_gives_the_space_that_replay_draws_from():
    pictures, labels = toy.images(2000)
    vectors = dpvger.encode(toy.STUDY, pictures)
    replayed, names = dpvger.replay([dpvger.fit_release(toy.STUDY, pictures, labels, toy.BUDGET)], 500)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(replayed[names == "2"].mean(0), vectors[labels == 2].mean(0), atol=0.15)


@pytest.mark.parametrize("name", ["rows.npz", "rows.csv", "rows.parquet"])
def test_every_kind_of_file_gives_the_same_records(tmp_path, name):
    frame = pd.DataFrame(ROWS).add_prefix("x").assign(label=list("aba"))
    np.savez(tmp_path / "rows.npz", x=ROWS, label=np.array([["a"], ["b"], ["a"]]))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    reading = read_records(tmp_path / name, STUDY.data)
    np.testing.assert_array_equal(reading.records.values, ROWS.astype(np.float32))
    assert reading.records.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        ({"x": ROWS, "label": ["a"]}, "a row per record"),
        ({"x": ROWS[:, :2], "label": list("aba")}, "x2"),
        ({"x": ROWS, "label": np.array(list("aba"), object)}, "Python objects"),
        ({"images": np.zeros((3, 8, 8))}, "holds images"),
    ],
)
def test_an_unusable_npz_file_is_refused_with_its_cause(tmp_path, arrays, says):
    np.savez(tmp_path / "rows.npz", **arrays)
    with pytest.raises(dpvger.InputError, match=says):
        read_records(tmp_path / "rows.npz", STUDY.data)


def test_the_declared_length_and_bound_are_held_to():
    with pytest.raises(dpvger.InputError, match="each row needs 3 values"):
        dpvger.encode(STUDY, np.zeros((2, 4)))
    with pytest.raises(ValueError, match="length 3"):
        dpvger.Study(
            name="own", data={"labels": [0, 1], "columns": {"a": {"min": 0, "max": 1}}}, encoder=ENCODER
        )
    assert dpvger.Study(name="own", data=STUDY.data, encoder={**ENCODER, "bound": 4}).digest != STUDY.digest
    assert dpvger.Study.model_validate(STUDY.model_dump(mode="json")) == STUDY


@pytest.mark.slow
def test_the_example_learns_in_python_and_in_a_scenario(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/vectors", tmp_path / "example"))
    runpy.run_path("features.py")
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
    assert run_here("dpvger", "simulate", "scenario.yaml", "--backend=local", "--out", tmp_path / "run") == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["final"]["accuracy"] > 0.9
