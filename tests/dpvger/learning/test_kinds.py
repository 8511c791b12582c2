import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import dpvger
from dpvger.base import files
from dpvger.models.model import parse_model
from tests.support import toy
from tests.support.commands import environment
from tests.support.patients import patients, releases, study

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@cache
def made(encoder, count=2000):
    if encoder == "pixels":
        return releases(toy.STUDY, toy.records(count), epsilon=4), toy.records(20).values
    return releases(study(encoder), patients(count)), patients(20).values


@pytest.mark.parametrize(
    ("encoder", "keys", "kind"),
    [
        ("pixels", {}, "subspaces"),
        ("pixels", {"hidden": [], "steps": 5}, "network"),
        ("pixels", {"kind": "network", "steps": 5}, "network"),
        ("curves", {"hidden": []}, "regression"),
        ("curves", {"hidden": [4], "steps": 5}, "network"),
        ("curves", {"kind": "network", "steps": 5}, "network"),
        ("table", {"kind": "network", "steps": 5}, "network"),
        ("table", {}, "regression"),
    ],
)
def test_each_kind_is_named_in_its_file_and_comes_back_whole(encoder, keys, kind):
    given, values = made(encoder)
    model = dpvger.train(given, classifier=keys)
    contents = files.unpack(model.to_bytes(), "model", files.MODEL_FORMAT, "m")
    assert (contents.format, contents.header["kind"]) == (files.MODEL_FORMAT, kind)
    found = (
        each.predict_values(values).probabilities for each in (model, parse_model(model.to_bytes(), "m"))
    )
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("encoder", ["pixels", "curves"])
@pytest.mark.parametrize(("key", "value"), [("steps", 401), ("batch_size", 64), ("learning_rate", 0.02)])
def test_a_networks_key_changes_no_other_kind_and_says_so(encoder, key, value):
    with pytest.warns(UserWarning, match=f"{key} has no effect.*`kind: network`"):
        changed = dpvger.train(made(encoder)[0], classifier={key: value})
    assert changed.to_bytes() == dpvger.train(made(encoder)[0]).to_bytes()


def test_a_network_stands_in_for_a_generator_without_moments():
    gan = {"kind": "dp-gan", "steps": 1}
    few = [dpvger.fit_release(toy.STUDY, *toy.images(8), toy.BUDGET, generator=gan)]
    assert dpvger.train(few, classifier={"steps": 5}).network.kind == "network"
    with pytest.warns(UserWarning, match="a network stands in"):
        dpvger.train(few, classifier={"kind": "subspaces"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "subspaces", "steps": 5}, "steps: is for a network"),
        ({"kind": "regression"}, "needs the encoder curves or table"),
        ({"kind": "forest"}, "kind"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(keys, message):
    with pytest.raises(dpvger.InputError, match=message):
        dpvger.train(made("pixels")[0], classifier=keys)


def test_a_learner_has_only_a_network():
    with pytest.raises(dpvger.InputError, match="must be network"):
        dpvger.Learner(toy.STUDY, toy.BUDGET, classifier={"kind": "subspaces"})


@pytest.mark.parametrize("kind", ["forest", "network", "regression"])
def test_a_model_that_misstates_its_kind_is_refused(kind):
    own = files.unpack(dpvger.train(made("pixels")[0]).to_bytes(), "model", files.MODEL_FORMAT, "m")
    with pytest.raises(dpvger.InputError, match="cannot be used"):
        parse_model(files.pack("model", own.format, own.digest, own.header | {"kind": kind}, own.arrays), "m")


@pytest.mark.slow
def test_inference_loads_no_training_no_generator_and_no_reader():
    code = f"import sys, {parse_model.__module__}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True).split()
    assert "torch" in loaded
    unwanted = ("dpvger.data", "dpvger.estimate", "dpvger.learning", "scipy.optimize")
    assert not [name for name in loaded if name.startswith(unwanted)]
