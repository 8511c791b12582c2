"""Of a study, only the agreed terms leave. Whoever reads releases spells things by their own."""

import numpy as np
import pandas as pd
import pytest

import dpvger
from dpvger.release import agreed
from tests.support import toy
from tests.support.commands import run_here
from tests.support.tallies import release_of, study_of

TERMS = {
    "age": {"min": 0, "max": 100, "typical": 40, "bins": 4},
    "lab": {"min": 1, "max": 50, "scale": "log"},
    "ward": {"values": ["east", "west"], "other": True},
    "patient": {"values": ["other"]},
}
OWN = {
    "labels": {"well": ["0"], "ill": ["2", "1"]},
    "label": "secret_outcome",
    "patient": "secret_number",
    "id": "secret_stay",
    "missing": ["", "secret_blank"],
    "columns": {
        **TERMS,
        "age": {**TERMS["age"], "missing": [99], "codes": {"secret_old": 90}, "integer": True},
        "ward": {"values": {"east": ["east", "secret_wing"], "west": ["west"]}, "other": True},
    },
    "keep": {"secret_consent": ["yes"]},
    "drop": {"secret_room": [4711]},
    "sheet": "secret_sheet",
    "id_pattern": "secret_(.*)",
    "delimiter": ";",
    "encoding": "cp1250",
}
KEPT = {"secret_consent": "yes", "secret_room": 1}
STUDY = dpvger.Study(name="own", data=OWN, encoder="curves", threshold=0.2)


def row(age=50, ward="west"):
    return {"age": age, "lab": 5, "ward": ward, "patient": "other", **KEPT}


@pytest.fixture(scope="module")
def release():
    ages = np.random.default_rng(0).integers(0, 95, 600)
    rows = [row(age, "east" if age > 60 else "west") for age in ages]
    patients = [f"secret_{number}" for number in range(600)]
    return dpvger.fit_release(STUDY, rows, (ages > 60) * 1, toy.BUDGET, patients=patients)


def test_a_release_names_the_same_study_whatever_a_site_adds_to_the_terms(release):
    bare = {"labels": {"well": [0], "ill": [1, 2]}, "patient": "who", "columns": TERMS}
    assert b"secret" not in release.data
    assert release.header.study == agreed(dpvger.Study(name="own", data=bare, encoder="curves"))
    assert release.header.study.terms() == STUDY.terms()


def test_the_steps_that_a_site_places_itself_do_not_show_its_codes():
    random = np.random.default_rng(0)
    ages = random.integers(0, 95, 4000)
    labels = random.random(4000) < ages / 100
    first, second = (
        release_of(study_of({"age": {"min": 0, "max": 100, **own}}), [ages], labels)
        for own in ({}, {"missing": [100], "integer": True})
    )
    assert "centre 2" in first.joint.arrays
    assert first.data == second.data


@pytest.mark.parametrize(
    ("encoder", "data"),
    [
        ("dct", {"image": {"height": 5, "width": 6, "channels": 3}, "pixel_range": [0, 9]}),
        ("frozen", {"image": {"height": 28, "width": 28}, "patient": "who"}),
        ({"kind": "vectors", "length": 3, "bound": 1}, {"id": "who"}),
    ],
)
def test_the_terms_survive(encoder, data):
    study = dpvger.Study(name="own", data={"labels": [0, 1], **data}, encoder=encoder)
    assert agreed(study).terms() == study.terms()


@pytest.mark.parametrize("loaded", [False, True])
def test_a_model_reads_records_by_its_trainers_study(release, tmp_path, loaded):
    release.save(tmp_path / "release")
    given = [dpvger.load_release(tmp_path / "release") if loaded else release]
    own = {"study": STUDY} if loaded else {}
    dpvger.train(given, **own).save(tmp_path / "model")
    model = dpvger.load_model(tmp_path / "model")
    spelt = model.predict([row(99), row("secret_old"), row(ward="secret_wing")])
    meant = model.predict([row(None), row(90), row(ward="east")])
    np.testing.assert_array_equal(spelt.probabilities, meant.probabilities)
    assert spelt.threshold == 0.2
    assert "secret_outcome" in dpvger.synthesize(given, 5, **own)


def test_a_study_with_other_terms_is_refused(release):
    with pytest.raises(dpvger.InputError, match="its name differs"):
        dpvger.train([release], study=STUDY.model_copy(update={"name": "another"}))


def test_a_run_is_synthesized_by_the_servers_study(release, tmp_path):
    (tmp_path / "releases").mkdir()
    release.save(tmp_path / "releases/site-0001.safetensors")
    dpvger.train([release]).save(tmp_path / "model.safetensors")
    assert run_here("dpvger", "synthesize", tmp_path, "--out", tmp_path / "rows.csv") == 0
    rows = pd.read_csv(tmp_path / "rows.csv", sep=None, engine="python", encoding="utf-8-sig")
    assert "secret_outcome" in rows
    assert (rows["age"].dropna() % 1 == 0).all()
    assert run_here("dpvger", "explain", tmp_path) == 0
