from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import dpvger
from dpvger.data.reading import read_records
from dpvger.models.posterior import Posterior
from dpvger.studies.records import Records
from server.core.index import Withdrawn
from tests.support import toy
from tests.support.commands import run_here
from tests.support.patients import patients, releases, study


def folder_of(run, made):
    (run / "releases").mkdir(parents=True)
    for each in made:
        each.save(run / "releases" / f"{each.header.site}-{each.header.round:04d}.safetensors")
    return run


def synthesize(run, out, *more):
    return run_here("dpvger", "synthesize", run, "--out", out, *more)


@pytest.mark.parametrize("encoder", ["curves", "table"])
def test_rows_are_valid_and_like_the_real_ones(tmp_path, encoder):
    real, out = patients(20000), tmp_path / "rows.csv"
    made = releases(study(encoder), real)
    dpvger.train(made, study=study(encoder)).save(folder_of(tmp_path, made) / "model.safetensors")
    assert synthesize(tmp_path, out, "--rows", 5000) == 0
    reading, frame = read_records(out, study().data), pd.read_csv(out, dtype={"stays": str})
    assert list(frame) == [*study().data.columns, "outcome"]
    assert (len(reading.records), frame.stays.dropna().str.isdigit().all()) == (5000, True)
    assert all("missing" in str(remark) for remark in reading.tally)
    made = reading.records
    assert made.labels.mean() == pytest.approx(real.labels.mean(), abs=0.01)
    for label in (0, 1):
        ours, theirs = (each.values[each.labels == label] for each in (made, real))
        assert np.nanmean(ours, 0)[[0, 2, 3, 4]] == pytest.approx(theirs.mean(0)[[0, 2, 3, 4]], abs=0.15)
        assert np.nanstd(ours[:, 0]) == pytest.approx(
            theirs[:, 0].std(), rel=0.15 if encoder == "curves" else 0.35
        )
        untested = [np.isnan(each[each[:, 3] == 1, 1]).mean() for each in (ours, theirs)]
        assert untested[0] == pytest.approx(untested[1], abs=0.1)


@pytest.mark.filterwarnings("ignore:.*read as other")
@pytest.mark.parametrize("generator", ["gaussian", {"kind": "dp-gan", "steps": 5}])
def test_a_frame_is_spelt_as_the_study_reads_it(generator):
    columns = {
        "label": {"min": 0.12345678, "max": 0.12345999},
        "unit": {"values": {"medical": ["=1", "2"], "surgical": ["3"]}, "other": True},
    }
    own = dpvger.Study(
        name="x", encoder="curves", data={"labels": {"a": [7, 8], "b": [9]}, "columns": columns}
    )
    rows = [{"label": 0.123457, "unit": unit} for unit in ("2", "3", "4")] * 200
    made = [dpvger.fit_release(own, rows, [8, 9] * 300, toy.BUDGET, generator=generator)]
    frame = dpvger.synthesize(made, 500)
    assert list(frame.unit.cat.categories) == ["=1", "3", "other"]
    assert set(frame.label_) == {"7", "9"}
    assert frame.label.dropna().between(0.12345678, 0.12345999).all()
    assert frame.equals(dpvger.synthesize(made, 500))
    assert not frame.equals(dpvger.synthesize(made, 500, seed=1))


@pytest.mark.parametrize("generator", ["gaussian", {"kind": "dp-gan", "steps": 5}])
def test_no_number_is_a_missing_code(generator):
    columns = {"score": {"min": 0, "max": 4, "integer": True, "missing": [2]}}
    own = dpvger.Study(name="x", encoder="curves", data={"labels": ["a", "b"], "columns": columns})
    rows = [{"score": score} for score in (1, 3, 3)] * 200
    made = [dpvger.fit_release(own, rows, ["a", "b"] * 300, toy.BUDGET, generator=generator)]
    assert set(dpvger.synthesize(made, 500).score.dropna()) <= {0, 1, 3, 4}


@pytest.mark.parametrize("size", [1, 1e-2])
def test_numbers_keep_their_digits_within_far_wider_bounds(tmp_path, size):
    random, encoder = np.random.default_rng(0), {"kind": "vectors", "length": 4, "bound": 5 * size}
    own = dpvger.Study(name="x", encoder=encoder, data={"labels": ["a", "b"]})
    real = Records(random.normal(0, size, (4000, 4)).astype(np.float32), random.integers(2, size=4000))
    assert synthesize(folder_of(tmp_path, releases(own, real, epsilon=20)), tmp_path / "rows.csv") == 0
    made = pd.read_csv(tmp_path / "rows.csv").drop(columns="label")
    assert made.std().to_numpy() == pytest.approx(size, rel=0.25)
    assert made.nunique().min() > 800


def written_and_read(tmp_path, labels=("a", "b"), values=("u", "v"), name="x", **keys):
    columns = {name: {"values": list(values)}, "dose": {"min": -9, "max": 9}}
    own = dpvger.Study(
        name="x", encoder="curves", data={"labels": labels, "label": "y", "columns": columns, **keys}
    )
    random, out = np.random.default_rng(0), tmp_path / "rows.csv"
    rows = np.c_[random.integers(len(values), size=4000), random.normal(size=4000)].astype(np.float32)
    made = releases(own, Records(rows, random.integers(2, size=4000)), epsilon=20)
    dpvger.train(made, study=own).save(folder_of(tmp_path, made) / "model.safetensors")
    assert synthesize(tmp_path, out) == 0
    back = read_records(out, own.data).records
    assert np.bincount(back.labels) == pytest.approx([500, 500], abs=60)
    assert np.isnan(back.values).mean() < 0.02
    assert np.nanstd(back.values, 0) == pytest.approx(rows.std(0), rel=0.3)
    return out


@pytest.mark.parametrize(
    "keys",
    [
        {"decimal": "comma"},
        {"encoding": "cp1250", "values": ["Łódź", "Plzeň"]},
        {"header": ["dose", "y", "x"], "delimiter": "tab"},
        {"keep": {"land": "UK", "age": {"min": 18}}, "drop": {"consent": ["no", ""], "stays": {"max": 0}}},
    ],
)
def test_the_study_reads_its_own_file_however_it_spells_exports(tmp_path, keys):
    written_and_read(tmp_path, **keys)


@pytest.mark.parametrize("values", [["-", "+", "++"], ["=1", "@home", "a;-b", "-1", "-1 to 0"]])
def test_signs_read_back_and_no_cell_is_a_formula(tmp_path, values):
    cells = pd.read_csv(written_and_read(tmp_path, ["-ve", "+ve"], values, "+x"), dtype=str)
    texts = {*cells.columns, *cells.drop(columns="dose").melt().value.dropna()} - {"-1"}
    assert not [text for text in texts for part in text.split(";") if part[0] in "=+-@"]


@pytest.mark.parametrize("name", ["images.npz", "images"])
def test_images_are_written_as_the_study_reads_them(tmp_path, name):
    run = folder_of(tmp_path / "run", [dpvger.fit_release(toy.STUDY, *toy.images(2000), toy.BUDGET)])
    assert synthesize(run, tmp_path / "images.csv") == 2
    assert synthesize(run, tmp_path / name, "--rows", 40) == 0
    made = read_records(tmp_path / name, toy.STUDY.data).records
    lit = made.values.reshape(40, 2, 4, 2, 4).mean((2, 4)).reshape(40, 4).argmax(1)
    assert lit.tolist() == made.labels.tolist()
    assert synthesize(run, tmp_path / name) == 2


def test_nothing_is_lost_and_nothing_withdrawn_is_used(tmp_path, capsys):
    run, out = folder_of(tmp_path / "run", releases(study(), patients(50))), tmp_path / "real.csv"
    out.write_text("real")
    assert (synthesize(run, out), synthesize(run, out, "--force", "--rows", 10**9)) == (2, 2)
    assert out.read_text() == "real"
    assert synthesize(run, out, "--force", "--rows", 1) == 0
    assert "NOT PRIVATE" in capsys.readouterr().err
    Withdrawn(sites=("north",)).save(run / "releases")
    assert (synthesize(run, out, "--force"), synthesize(out, out, "--force")) == (2, 2)
    assert "holds no release" in capsys.readouterr().err


def test_a_stored_model_saves_a_fit_only_if_it_has_all_the_releases(tmp_path, monkeypatch):
    made, outs = releases(study(), patients(3000), 2), []
    for model, fits in (dpvger.train(made[:1], study=study()), 1), (dpvger.train(made, study=study()), 0):
        model.save((run := folder_of(tmp_path / str(fits), made)) / "model.safetensors")
        with monkeypatch.context() as patch:
            patch.setattr("dpvger.estimate.table.Posterior", fit := Mock(wraps=Posterior))
            assert (synthesize(run, run / "rows.csv"), fit.call_count) == (0, fits)
        outs.append((run / "rows.csv").read_text())
    assert outs[0] == outs[1]
