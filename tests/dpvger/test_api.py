"""The public Python API, and the files that it reads."""

import inspect
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import dpvger
from dpvger import InputError, Study
from dpvger.base import files
from dpvger.models.model import parse_model
from dpvger.release import parse_release
from tests.support import toy
from tests.support.commands import ROOT


@pytest.fixture(scope="module")
def release():
    return dpvger.fit_release(toy.STUDY, *toy.images(2000, labels=[0, 1, 2]), toy.BUDGET, declared=[0, 1, 2])


@pytest.fixture(scope="module")
def model(release):
    return dpvger.train([release], classifier=toy.QUICK)


def test_a_saved_model_predicts_as_before_and_each_row_by_itself(model, tmp_path):
    images, labels = toy.images(100, seed=1, labels=[0, 1, 2])
    model.save(tmp_path / "model.safetensors")
    result = dpvger.load_model(tmp_path).predict(images)
    np.testing.assert_array_equal(result.probabilities, model.predict(images).probabilities)
    np.testing.assert_allclose(result.probabilities[7:8], model.predict(images[7:8]).probabilities, atol=1e-4)
    np.testing.assert_allclose(result.probabilities.sum(1), 1)
    assert (result.predictions == labels.astype(str)).mean() > 0.9
    assert not result.probabilities[:, 3].any()
    assert model.predict(images[:0]).probabilities.shape == (0, 4)


def test_replay_is_balanced_and_counts_a_release_once(release):
    vectors, labels = dpvger.replay([release], 50)
    assert vectors.shape == (150, 64)
    assert dict(zip(*np.unique(labels, return_counts=True), strict=True)) == {"0": 50, "1": 50, "2": 50}
    np.testing.assert_array_equal(dpvger.replay([release, release], 50)[0], vectors)


def test_probabilities_reflect_prevalence():
    alike = np.random.default_rng(0).integers(0, 255, (10_000, 4, 4), dtype=np.uint8)
    study = Study(name="rare", data={"labels": [0, 1], "image": {"height": 4, "width": 4}}, encoder="pixels")
    release = dpvger.fit_release(
        study, alike, (np.arange(10_000) % 10 == 0) * 1, dpvger.Budget(epsilon=10, delta=1e-6)
    )
    model = dpvger.train([release], classifier={"hidden": [], "steps": 200})
    assert 0.04 < model.predict(alike).probabilities[:, 1].mean() < 0.2


def test_misuse_is_named(release):
    other = Study(name="toy", data=toy.STUDY.data, encoder="dct")
    with pytest.raises(InputError, match=r"another study.*encoder"):
        dpvger.train([release, dpvger.fit_release(other, *toy.images(5), toy.BUDGET, round=2)])
    with pytest.raises(InputError, match="no generator"):
        dpvger.train([])
    for wrong in (release, ["north.safetensors"]):
        with pytest.raises(InputError, match="list of releases"):
            dpvger.train(wrong)
    with pytest.raises(InputError, match="round"):
        dpvger.fit_release(toy.STUDY, *toy.images(5), toy.BUDGET, round=0)
    with pytest.raises(InputError, match="declared"):
        dpvger.fit_release(toy.STUDY, *toy.images(5), toy.BUDGET, declared=["9"])
    with pytest.raises(InputError, match="patients"):
        dpvger.fit_release(toy.STUDY, *toy.images(5), toy.BUDGET, patients=range(5))
    with pytest.raises(InputError, match="no such GPU"):
        dpvger.train([release], device="cuda:63")


def test_files_are_plain_safetensors_with_a_format_and_a_digest(release, model, tmp_path):
    for each, version in (release, 2), (model, files.MODEL_FORMAT):
        each.save(tmp_path / "file")
        with safe_open(tmp_path / "file", "np") as file:
            assert (file.metadata()["format"], file.metadata()["digest"]) == (str(version), toy.STUDY.digest)


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_any_damage_is_refused_by_name(release, model, where, truncate):
    for data, parse in ((release.data, parse_release), (model.to_bytes(), parse_model)):
        at = int(where**4 * len(data))
        damaged = data[:at] if truncate else data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        with pytest.raises(InputError, match=r"^the\.file: "):
            parse(damaged, "the.file")


def test_a_later_format_the_wrong_kind_and_values_that_are_not_finite_are_refused(release, model):
    with pytest.raises(InputError, match="Upgrade"):
        parse_release(files.pack("release", 99, "", {}, {}), "new")
    with pytest.raises(InputError, match="not a model"):
        parse_model(release.data, "mixed up")
    for kind, data in {"release": release.data, "model": model.to_bytes()}.items():
        old = files.unpack(data, kind, 99, "")
        poisoned = {name: np.full(array.shape, np.nan, np.float32) for name, array in old.arrays.items()}
        data = files.pack(kind, old.format, old.digest, old.header, poisoned)
        with pytest.raises(InputError, match="cannot be used"):
            parse_model(data, "nan") if kind == "model" else dpvger.train([parse_release(data, "nan")])


def test_the_manual_declares_every_public_name_and_its_example_runs(tmp_path, monkeypatch):
    page = (ROOT / "docs/reference/api.md").read_text()
    for name in dpvger.__all__:
        assert f"`{name}" in page
        assert re.search(rf"^::: \S+\.{name}$", page, re.MULTILINE)
        assert inspect.getdoc(getattr(dpvger, name))
    monkeypatch.chdir(tmp_path)
    names = {}
    tutorial = (ROOT / "docs/tutorials/python.md").read_text()
    exec(re.search(r"```python\n(.*?)```", tutorial, re.DOTALL)[1], names)
    assert list(names["result"].predictions) == ["home", "readmitted"]


def test_no_source_file_uses_pickle():
    sources = [path for package in ("dpvger", "sites", "server") for path in (ROOT / package).rglob("*.py")]
    unsafe = re.compile(r"import pickle|from pickle|torch\.(load|save)\(|allow_pickle=True|read_pickle")
    assert len(sources) > 30
    assert not [path for path in sources if unsafe.search(path.read_text())]
