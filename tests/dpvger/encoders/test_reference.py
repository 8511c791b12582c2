import pickle
import shutil

import numpy as np
import onnxruntime
import pytest
import yaml

import dpvger
from dpvger.base.devices import CPU
from dpvger.data.reference import write_reference
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.images import synthetic_scans
from dpvger.export.whole import as_onnx
from dpvger.models.model import parse_model
from dpvger.studies import encoder_settings
from dpvger.studies.records import Records
from sites.service.config import load_config
from sites.service.worker import perform, probe_request
from tests.dpvger.encoders.test_frozen import folder, keys_of  # noqa: F401
from tests.dpvger.learning.test_discriminant import digits
from tests.dpvger.learning.test_subspaces import release
from tests.support import toy
from tests.support.commands import run_here
from tests.support.scans import save


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch):
    """Calling it is like moving to another process."""
    monkeypatch.setattr(encoder_settings, "_attached", held := {})
    return held.clear


def pinned(where, capsys, public, records=1000, source=None, **keys):
    """The study, with the line that the command prints."""
    np.savez(where / "public.npz", images=public)
    data = {
        "labels": [0, 1],
        "image": dict(zip(("height", "width", "channels"), public.shape[1:], strict=True)),
    }
    encoder = {"kind": "reference", "images": "public.npz", "features": "colour", **keys}
    (where / "s.yaml").write_text(yaml.safe_dump({"data": data | {"source": source}, "encoder": encoder}))
    write_reference(where / "s.yaml", records, 1, 1.0)
    return dpvger.Study(name="x", data=data, **yaml.safe_load(capsys.readouterr().out.splitlines()[-1]))


def scans(count, side, channels):
    return (255 * synthetic_scans(count, side, channels).permute(0, 2, 3, 1)).byte().numpy()


def test_public_images_whiten_others_of_their_kind_and_beat_random_shapes(tmp_path, capsys):
    (images, labels), accuracy = digits(), {}
    study = pinned(tmp_path, capsys, images[1200:1500], records=600)
    variances = np.linalg.eigvalsh(np.cov(dpvger.encode(study, images[-500:]).T))
    assert (len(variances), variances.sum()) == (18, pytest.approx(1, abs=0.05))
    assert variances.max() < 5 * variances.min()
    for each in (study, dpvger.Study(name="x", data=study.data, encoder="colour")):
        model = dpvger.train([release(Records(images[:600], labels[:600]), each, each.labels, epsilon=1)])
        accuracy[each.encoder.kind] = (model.predict_values(images[-500:]).choices == labels[-500:]).mean()
    assert accuracy["reference"] > accuracy["colour"] + 0.02


def test_the_file_travels_in_models_and_to_workers_but_not_in_releases(tmp_path, capsys, elsewhere):
    images = scans(60, 8, 1)
    study = pinned(tmp_path, capsys, images)
    made = release(Records(images, np.arange(60) % 2), study, study.labels, epsilon=50)
    model, vectors = dpvger.train([made]), dpvger.encode(study, images)
    stored, sent, expected = model.to_bytes(), pickle.dumps(study), model.predict(images).probabilities
    assert "public.npz" not in made.header.model_dump_json()
    elsewhere()
    with pytest.raises(dpvger.InputError, match=r"reference-\w{12}.safetensors: is missing"):
        dpvger.encode(study, images[:0])
    np.testing.assert_array_equal(dpvger.encode(pickle.loads(sent), images), vectors)
    elsewhere()
    np.testing.assert_array_equal(parse_model(stored, "m").predict(images).probabilities, expected)


@pytest.mark.slow
def test_the_file_goes_from_a_simulation_to_a_real_sites_fits(tmp_path, capsys, elsewhere):
    def run(*words):
        elsewhere()
        assert run_here("dpvger", *words) == 0

    np.savez(tmp_path / "public.npz", images=toy.images(60, seed=2)[0])
    encoder, others = {"kind": "reference", "images": "public.npz", "features": "colour"}, {"classifier": {}}
    run("data", "reference", toy.scenario(tmp_path, encoder=encoder), "--records", 4000)
    pins = yaml.safe_load(capsys.readouterr().out.splitlines()[-1])
    path = toy.scenario(tmp_path, **pins, **others, rounds=1, sites=1)
    run("simulate", path, "--out", tmp_path / "run", "--backend", "local")
    assert "reference images must be public" in (tmp_path / "run/report.html").read_text("utf-8")
    (study := tmp_path / "new/study.yaml").parent.mkdir()
    calendar = "--start", "2030-01-01", "--period", "1 hour"
    run("server", "study", study, "--like", tmp_path / "run", "--id", "file", *calendar)
    run("server", "init", tmp_path / "hub", "--study", study, "--host", "127.0.0.1")
    budget = "--epsilon", 1, "--delta", 1e-6
    run(
        "site",
        "init",
        tmp_path / "a",
        "--name",
        "a",
        "--invitation",
        tmp_path / "hub/invitation.json",
        *budget,
    )
    elsewhere()
    request = probe_request(load_config(tmp_path / "a/site.yaml").study.study)
    elsewhere()
    assert perform(request) == b""


def test_another_file_or_other_keys_are_refused(tmp_path, capsys, elsewhere):
    study, other = (pinned(tmp_path, capsys, scans(count, 8, 1)) for count in (60, 61))
    data = {"labels": [0, 1], "image": {"height": 9, "width": 9}}
    with pytest.raises(dpvger.InputError, match=r"made for another `data\.image`"):
        dpvger.encode(dpvger.Study(name="x", data=data, encoder=study.encoder), scans(1, 9, 1))
    with pytest.raises(ValueError, match="Run `dpvger data reference`"):
        dpvger.Study(name="x", data=data, encoder="reference")
    shutil.copy(*(tmp_path / each.encoder.file_name for each in (other, study)))
    elsewhere()
    with pytest.raises(dpvger.InputError, match="is not the file that"):
        study.encoder.located(tmp_path)


def test_images_that_cannot_serve_are_refused(tmp_path, capsys):
    images = scans(70, 8, 1)
    with pytest.raises(dpvger.InputError, match="vary in only 1 of the 10"):
        pinned(tmp_path, capsys, images[np.arange(60) % 2])
    np.savez(tmp_path / "own.npz", images=images[:9], labels=np.arange(9) % 2)
    with pytest.raises(dpvger.InputError, match="9 of its images are the sites' records"):
        pinned(tmp_path, capsys, images, source="own.npz")
    for number in range(59):
        save(tmp_path / "loose" / f"{number}.png", images[number, ..., 0])
    (tmp_path / "loose" / "damaged.png").write_bytes(b"x")
    with pytest.raises(dpvger.InputError, match="gives 59 images"):
        pinned(tmp_path, capsys, images, images="loose")


@pytest.mark.parametrize(
    ("kind", "model", "side", "channels"),
    [
        ("colour", None, 12, 1),
        ("reference", "resnet", 60, 3),
        ("frozen", "vit", 8, 1),
        ("frozen", "resnet", 8, 3),
        ("pretrained", "vit", 8, 3),
    ],
)
def test_an_export_predicts_the_same(tmp_path, capsys, folder, kind, model, side, channels):  # noqa: F811
    images, keys = scans(60, side, channels), {"kind": kind}
    if model:
        keys |= keys_of(folder / model) | {"dimension": 8} | ({} if kind == "pretrained" else {"blocks": 2})
    data = {"labels": [0, 1], "image": {"height": side, "width": side, "channels": channels}}
    if kind == "reference":
        study = pinned(tmp_path, capsys, images, **keys, features="both")
    else:
        study = dpvger.Study(name="x", data=data, encoder=keys)
    vectors = encoder_of(study).encode(images, CPU).numpy()
    np.testing.assert_allclose(dpvger.encode(study, images[40:41])[0], vectors[40], atol=1e-4)
    widest = vectors[:, vectors.std(0).argmax()]
    labels = (widest > np.median(widest)).astype(int)
    trained = dpvger.train([release(Records(images, labels), study, study.labels, epsilon=500)])
    expected = trained.predict_values(images[:37]).probabilities
    [found] = onnxruntime.InferenceSession(as_onnx(trained, "m")).run(None, {"pixels": images[:37]})
    assert expected[:, 0].std() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-3)
