import hashlib
import shutil

import numpy as np
import pytest
import torch
import transformers

import dpvger
from dpvger.base.devices import CPU
from dpvger.encoders import backbone
from dpvger.encoders.choice import encoder_of
from tests.support import toy


def study(model, **keys):
    encoder = {"kind": "pretrained", "model": str(model), "side": 16, "dimension": 12, **keys}
    return dpvger.Study(name="toy", data=toy.STUDY.data, encoder=encoder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two tiny models with random weights, of the two kinds that pool differently."""
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vit = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
        resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    vit.save_pretrained(folder / "vit")
    resnet.save_pretrained(folder / "resnet")
    return folder


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_a_vector_depends_on_its_own_image_alone(folder, name):
    values = toy.records(40).values
    together = encoder_of(study(folder / name)).encode(values, CPU)
    backbone.read_out.cache_clear()
    alone = encoder_of(study(folder / name)).encode(values[7:8], CPU)
    assert together.shape == (40, 12)
    torch.testing.assert_close(alone[0], together[7], atol=1e-3, rtol=0)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(40))
    assert (together[0] - together).norm(dim=1).max() > 0.01


def test_release_train_and_predict_with_a_model_in_the_data_folder(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "resnet", tmp_path / "somebody/resnet")
    monkeypatch.setenv("DPVGER_DATA_DIR", str(tmp_path))
    release = dpvger.fit_release(study("somebody/resnet"), *toy.images(200), toy.BUDGET)
    probabilities = dpvger.train([release], classifier=toy.QUICK).predict(toy.images(5)[0]).probabilities
    np.testing.assert_allclose(probabilities.sum(1), np.ones(5))


def test_pickled_weights_are_refused_even_for_an_empty_batch(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "resnet/config.json").read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(dpvger.InputError, match="safetensors"):
        encoder_of(study(tmp_path)).encode(toy.records(0).values, CPU)


def test_a_model_that_masks_at_random_is_refused(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.ViTMAEConfig(image_size=16, patch_size=4, **sizes)
        transformers.ViTMAEModel(config).save_pretrained(tmp_path)
        with pytest.raises(dpvger.InputError, match="features are random"):
            encoder_of(study(tmp_path)).encode(toy.records(1).values, CPU)


@pytest.fixture
def hub(monkeypatch):
    """The folders that the hub has, by name and revision."""
    held = {}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: held[name, revision])
    return held


def vectors(model, **keys):
    backbone.read_out.cache_clear()
    return encoder_of(study(model, **keys)).encode(toy.records(3).values, CPU).tolist()


@pytest.mark.parametrize(
    ("revision", "stranger", "place"),
    [
        (None, "data/net", "ours/net"),
        *(
            ("abc", it, "ours/net/abc")
            for it in ("data/net", "data/ours/net", "data/ours/net/def", "ours/net")
        ),
    ],
)
def test_a_folder_of_another_publisher_or_revision_is_not_taken(
    folder, hub, tmp_path, monkeypatch, revision, stranger, place
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPVGER_DATA_DIR", "data")
    shutil.copytree(folder / "vit", stranger)
    assert study("ours/net", revision=revision).encoder.located(tmp_path).model == "ours/net"
    with pytest.raises(dpvger.InputError, match=rf"model.safetensors in \$DPVGER_DATA_DIR/{place}\.$"):
        vectors("ours/net", revision=revision)
    hub["ours/net", revision] = folder / "resnet"
    assert vectors("ours/net", revision=revision) == vectors(folder / "resnet") != vectors(folder / "vit")
    shutil.copytree(hub.pop(("ours/net", revision)), f"data/{place}")
    assert vectors("ours/net", revision=revision) == vectors(folder / "resnet")


def test_a_checksum_vouches_for_any_folder_and_refuses_any_other_files(folder, hub, monkeypatch):
    monkeypatch.setenv("DPVGER_DATA_DIR", str(folder))
    files = b"".join(path.read_bytes() for path in sorted((folder / "resnet").iterdir()))
    pins = {"revision": "abc", "sha256": hashlib.sha256(files).hexdigest()}
    assert vectors("ours/resnet", **pins) == vectors(folder / "resnet")
    hub["ours/net", "abc"] = folder / "vit"
    for name in ("ours/vit", "ours/net"):
        with pytest.raises(dpvger.InputError, match=f"the study pins {pins['sha256']}"):
            vectors(name, **pins)
