import numpy as np
import pytest
import torch
import transformers

import dpvger
from dpvger.base.devices import CPU
from dpvger.encoders import pretrained
from dpvger.encoders.choice import encoder_of
from tests.support import toy


def study(model):
    encoder = {"kind": "pretrained", "model": str(model), "side": 16, "dimension": 12}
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
    pretrained._load.cache_clear()
    alone = encoder_of(study(folder / name)).encode(values[7:8], CPU)
    assert together.shape == (40, 12)
    torch.testing.assert_close(alone[0], together[7], atol=1e-3, rtol=0)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(40))
    assert (together[0] - together).norm(dim=1).max() > 0.01


def test_release_train_and_predict_with_a_model_in_the_data_folder(folder, monkeypatch):
    monkeypatch.setenv("DPVGER_DATA_DIR", str(folder))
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


def test_without_the_hub_the_error_says_where_to_put_the_model(monkeypatch):
    def unreachable(*_, **__):
        raise OSError

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(dpvger.InputError, match=r"model.safetensors in \$DPVGER_DATA_DIR/absent"):
        encoder_of(study("somebody/absent")).encode(toy.records(1).values, CPU)
