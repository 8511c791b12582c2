import hashlib
import io
import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from rich.console import Console

import dpvger
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders import backbone
from dpvger.encoders.choice import encoder_of
from dpvger.federation.study_file import load_study
from server.operate.new_server import create_study
from tests.support import toy
from tests.support.commands import run_here
from tests.support.rig import STUDY

transformers = pytest.importorskip("transformers")


def keys_of(model):
    files = (model / "config.json").read_bytes() + (model / "model.safetensors").read_bytes()
    return {"model": str(model), "sha256": hashlib.sha256(files).hexdigest(), "side": 16}


def encoder(model, side=8, **keys):
    given = {**keys_of(model), "blocks": 2, "grid": 2}
    data = {"labels": [0, 1], "image": {"height": side, "width": side}}
    return encoder_of(
        dpvger.Study(name="x", data=data, encoder={"kind": "frozen", **given, "dimension": 12, **keys})
    )


def images(count, side=8):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 1), np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tiny models of three blocks, whose weights are the same with any version of the library."""
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    vit = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 2]))
    for name, model in (("vit", vit), ("resnet", resnet)):
        for weights in model.parameters():
            weights.data = torch.tensor(
                np.random.RandomState(weights.numel()).normal(0, 0.3, weights.shape)
            ).float()
        model.save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize(
    ("name", "expected"), [("vit", [0.005, -0.513, 0.082]), ("resnet", [0.619, -0.547, 0.2])]
)
def test_a_vector_depends_on_its_own_image_alone_and_keeps_its_meaning(folder, name, expected):
    together = encoder(folder / name).encode(images(40), CPU)
    backbone.read_out.cache_clear()
    alone = encoder(folder / name).encode(images(40)[35:36], CPU)
    torch.testing.assert_close(alone[0], together[35], atol=1e-4, rtol=0)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(40))
    assert together[0, :3].tolist() == pytest.approx(expected, abs=0.005)
    assert (encoder(folder / name, blocks=3).encode(images(1), CPU) - together[0]).norm() > 0.01


def test_by_default_colour_comes_first_and_is_as_long_as_the_backbone(folder):
    both = encoder(folder / "resnet", features="both").encode(images(40), CPU)
    data = {"labels": [0, 1], "image": {"height": 8, "width": 8}}
    colour = encoder_of(dpvger.Study(name="x", data=data, encoder="colour")).encode(images(40), CPU)
    torch.testing.assert_close(both[:, :-12] * 2**0.5, colour)
    torch.testing.assert_close(both.norm(dim=1), torch.ones(40))
    assert both[0, -3:].tolist() == pytest.approx([-0.259, -0.016, 0.110], abs=0.005)


def test_a_new_study_has_both_kinds_of_feature_and_an_earlier_one_keeps_its_grid(tmp_path):
    keys = STUDY | {
        "encoder": "frozen",
        "data": {"labels": [0, 1], "id": "file", "image": {"height": 8, "width": 8}},
    }
    (earlier := tmp_path / "earlier.yaml").write_text(yaml.safe_dump(keys))
    create_study(new := tmp_path / "new.yaml", keys)
    assert [load_study(it).encoder.features for it in (earlier, new)] == ["grid", "both"]
    assert load_study(earlier).digest[:16] == "bfca15ea21e9a9e6"  # As before there was `features`.
    for study in load_study(earlier).study, load_study(new).study:
        assert dpvger.Study.model_validate_json(study.model_dump_json()) == study


def test_a_run_that_began_before_there_were_features_keeps_its_grid(folder, tmp_path, capsys):
    def simulate(**keys):
        settings = {"kind": "frozen", **keys_of(folder / "resnet"), "blocks": 2, "dimension": 12, **keys}
        path = toy.scenario(tmp_path, encoder=settings, rounds=1, sites=1)
        return run_here("dpvger", "simulate", path, "--backend=local", "--out", tmp_path / "run")

    assert (simulate(features="grid"), simulate()) == (0, 2)
    assert "differs in `encoder.features`" in capsys.readouterr().err
    stored = json.loads((file := tmp_path / "run/run.json").read_text())
    file.write_text(json.dumps({**stored, "format": 2}))
    assert simulate() == 0
    assert [path.suffix for path in (tmp_path / "run/releases").iterdir()] == [".safetensors"]
    assert dpvger.load_model(tmp_path / "run").study.encoder.features == "grid"


def test_the_reduction_does_not_depend_on_the_signs_of_eigenvectors(monkeypatch):
    rows = torch.randn(60, 30, generator=torch.Generator().manual_seed(0)).double()
    usual, eigh = backbone._reduction(rows, 10), torch.linalg.eigh
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda it: (eigh(it)[0], eigh(it)[1] * (-1) ** torch.arange(60))
    )
    torch.testing.assert_close(backbone._reduction(rows, 10), usual)


def test_large_scans_go_in_batches_with_a_bar_on_a_terminal(folder, monkeypatch, capsys):
    coder, said, batches = encoder(folder / "resnet", side=600), io.StringIO(), []
    capsys.readouterr()
    coder.encode(images(1, 600), CPU)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(
        console, "err", Console(file=said, force_terminal=True, force_interactive=True, _environ={})
    )
    monkeypatch.setattr(coder, "_encode", lambda chunk: batches.append(chunk.shape) or torch.ones(1, 12))
    with console.working("Predicting"):
        coder.encode(images(40, 600), CPU)
    assert batches == [(32, 1, 16, 16), (8, 1, 16, 16)]
    assert "Encoding images" in said.getvalue()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sha256": None}, "add `sha256: [0-9a-f]{64}`"),
        ({"sha256": "0" * 64}, "the study pins 0000"),
        ({"blocks": 4}, "blocks: is 4, but .* has 3"),
        ({"grid": 1, "dimension": 17}, "more than the 16 features"),
    ],
)
def test_a_model_that_does_not_fit_the_study_is_refused_even_for_an_empty_batch(folder, keys, message):
    with pytest.raises(dpvger.InputError, match=message):
        encoder(folder / "resnet", **keys).encode(images(0), CPU)


def test_the_default_model_is_pinned_and_read_from_the_data_folder(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "resnet", tmp_path / "resnet-50")
    monkeypatch.setenv("DPVGER_DATA_DIR", str(tmp_path))
    study = dpvger.Study(name="x", data=toy.STUDY.data, encoder="frozen")
    assert len(study.encoder.revision) == 40
    with pytest.raises(dpvger.InputError, match=r"resnet-50 have the checksum .* the study pins fca75"):
        dpvger.fit_release(study, *toy.images(5), toy.BUDGET)
