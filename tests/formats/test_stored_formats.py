"""What users stored with a release opens whole in every later one."""

import json
import shutil

import numpy as np
import pytest

import dpvger
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.drift import findings_of
from dpvger.models.scores import auc
from server.core.library import Library
from tests.formats.make import tallied
from tests.server.simulate.test_simulation import committed, releases, results, simulate
from tests.support import scored
from tests.support.commands import ROOT
from tests.support.consortium import Ring

FORMATS = ROOT / "tests/formats"


@pytest.mark.parametrize("name", ["pixels", "dct", "gradients", "table", "dp-gan", "curves", "colour"])
def test_a_stored_model_predicts_and_a_stored_release_replays_as_it_did(name):
    folder = next(FORMATS.glob(f"*/generators/{name}"))
    expected = np.load(folder / "expected.npz")
    probabilities = dpvger.load_model(folder).predict(expected["records"]).probabilities
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=0.01)
    vectors, labels = dpvger.replay([dpvger.load_release(folder / "release.safetensors")], 4000)
    gap = np.linalg.norm(vectors[labels == "0"].mean(0) - expected["mean"])
    assert gap < 0.25 * np.linalg.norm(expected["deviation"])


@pytest.mark.parametrize(
    ("name", "rounding"),
    [
        *(("table", 0), ("vectors", 0)),
        ("curves", 3e-7),  # Processors differ in the last bit of a cosine.
        *((f"{kind}-{model}", 1e-4) for kind in ("frozen", "pretrained") for model in ("vit", "resnet")),
    ],
)
def test_a_stored_study_keeps_its_digest_and_its_vectors(name, rounding, monkeypatch):
    monkeypatch.chdir(FORMATS / "2/vectors")
    stored = np.load(f"{name}.npz")
    study = dpvger.Study.model_validate_json(stored["study"].item())
    encoder = encoder_of(study)
    assert study.digest == stored["digest"]
    assert encoder.bound == pytest.approx(stored["bound"], rel=1e-12)
    np.testing.assert_allclose(encoder.encode(stored["values"], CPU), stored["vectors"], 0, rounding)


def test_a_stored_release_gives_the_private_scores_of_its_stored_model(tmp_path):
    model, batch = dpvger.load_model(FORMATS / "2/scores"), scored.records(20_000, 1)
    library = Library(tmp_path, scored.STUDY, print)
    library.add("north", (FORMATS / "2/scores/release.safetensors").read_bytes())
    found = findings_of(library.replay, scored.GROUPED)["private_scores"]
    exact = auc(model.predict_values(batch.values).probabilities[:, 1], batch.labels == 1)
    assert model.log_odds == (-0.8, 1.1)
    assert found["auc"]["value"] == pytest.approx(exact, abs=0.015)
    assert [each["records"] for each in found["subgroups"][-2:]] == pytest.approx([10_000] * 2, abs=300)


def test_stored_tallies_keep_their_cells_and_give_their_records_figures():
    stored = [dpvger.load_release(path) for path in sorted(FORMATS.glob("3/tallies/site-*"))]
    again = tallied(0)
    for label, own in stored[0].generators.items():
        np.testing.assert_allclose(
            own.arrays["histogram"], again.generators[label].arrays["histogram"], atol=0.1
        )
    np.testing.assert_allclose(stored[0].joint.arrays["pairs"], again.joint.arrays["pairs"], atol=0.1)
    batch = scored.records(4000, 2)
    for model in dpvger.train(stored), dpvger.load_model(FORMATS / "3/tallies"):
        assert auc(model.predict_values(batch.values).probabilities[:, 1], batch.labels == 1) > 0.73
    rows = dpvger.synthesize(stored, 10_000)
    assert (rows.age.mean(), rows.lab.mean(), rows.lab.isna().mean()) == pytest.approx(
        (50, 4.3, 0.2), rel=0.04
    )


@pytest.mark.parametrize(("name", "truth"), [("survival", 1 - np.exp([-1, -2])), ("number", [4, 6])])
def test_a_stored_outcome_gives_the_truth_that_it_was_made_from(name, truth):
    folder = FORMATS / "4/outcomes" / name
    for model in (
        dpvger.load_model(folder),
        dpvger.train([dpvger.load_release(folder / "release.safetensors")]),
    ):
        assert model.predict({"age": [50, 50], "sex": ["M", "F"]}).value == pytest.approx(truth, rel=0.04)


def test_a_stored_reference_keeps_its_vectors_and_its_predictions():
    model, expected = (
        dpvger.load_model(FORMATS / "4/reference"),
        np.load(FORMATS / "4/reference/expected.npz"),
    )
    np.testing.assert_allclose(
        dpvger.encode(model.study, expected["records"]), expected["vectors"], atol=1e-3
    )
    for each in model, dpvger.train([dpvger.load_release(FORMATS / "4/reference/release.safetensors")]):
        np.testing.assert_allclose(
            each.predict(expected["records"]).probabilities, expected["probabilities"], atol=0.05
        )


def test_a_plain_sites_stored_share_grows_and_leaves(tmp_path):
    folder = shutil.copytree(FORMATS / "4/folded", tmp_path / "folded")
    (folder / "a/sum.key").chmod(0o600)
    ring = Ring(folder, "a", colluders=None)
    for round in 6, 7, 8:
        ring.fold(round, 100)
    ring.turn()
    ring.close()
    assert [(own.first, own.last) for own, _ in ring.library.contributions["a"].values()][2:] == [
        (3, 4),
        (5, 8),
    ]
    assert (sum(ring.library.replay.counts.values()), ring.warnings) == (pytest.approx(800, abs=80), [])


@pytest.mark.parametrize("version", [1, 3, 4])
def test_a_stored_run_resumes_with_its_ledgers_records_and_releases(tmp_path, version):
    folder = shutil.copytree(FORMATS / f"{version}/simulation", tmp_path / "simulation")
    out = folder / "run"
    before, first_round = committed(out), json.loads((out / "run.json").read_text())["rounds"][0]
    assert len(before) == 2
    assert list((out / "sites/harbour/records").iterdir())
    assert simulate(folder / "toy.yaml", out) == 0
    assert before.items() < releases(out).items()
    assert results(out)["rounds"][0] == first_round
    assert sum(site["used"] for site in results(out)["sites"].values()) == 400
