from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import dpvger
from dpvger.base import files
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.export.whole import as_onnx
from dpvger.learning.training import train_model
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.models.classifiers import Subspaces
from dpvger.models.model import parse_model
from dpvger.models.scores import scores
from dpvger.release import parse_release
from dpvger.studies.records import Records
from server.compare.rivals import discriminant
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import load_stream
from server.simulate.trial import replay_of
from tests.support import toy


def faint(count, seed=0):
    """The lit quarter is hard to see, and some pictures are far grainier than others."""
    random, (pictures, labels) = np.random.default_rng(seed), toy.images(count, seed)
    grain = random.normal(0, 25, pictures.shape) * random.lognormal(0, 0.4, (count, 1, 1))
    return Records((100 + (pictures > 100) * 12 + grain).clip(0, 255).astype(np.uint8)[..., None], labels)


def release(records, study=toy.STUDY, labels=toy.LABELS, epsilon=4, seed=0):
    budget = dpvger.Budget(epsilon=epsilon, delta=1e-6)
    keys = {"labels": labels, "budget": budget, "generator": "gaussian", "reproducible": True, "seed": seed}
    return parse_release(fit_batch(FitJob(Plan(study=study, site="a", round=1, **keys), records), CPU), "a")


@pytest.mark.slow
def test_digits_get_far_more_honest_probabilities_than_from_a_discriminant():
    path = find_scenario("three_hospitals")
    scenario = load_scenario(path, ["rounds=1", "sites=1", "encoder=dct"])
    stream = load_stream(scenario, path)
    replay, vectors = replay_of(scenario, stream), encoder_of(stream.study).encode(stream.test.values, CPU)
    model = train_model(replay, scenario.classifier, 0, CPU)
    ours = scores(model.predict_vectors(vectors), stream.test.labels)
    theirs = scores(discriminant(replay, vectors, True), stream.test.labels)
    assert ours["accuracy"] > max(theirs["accuracy"] - 0.003, 0.96)
    assert ours["ece"] < theirs["ece"] / 2


@pytest.mark.parametrize("encoder", ["pixels", "dct", "gradients"])
def test_a_saved_and_an_exported_model_predict_the_same(encoder):
    study = dpvger.Study(name="toy", data=toy.STUDY.data, encoder=encoder)
    model, values = dpvger.train([release(faint(3000), study, epsilon=20)]), faint(200, 1).values
    expected = model.predict_values(values).probabilities
    assert isinstance(model.network, Subspaces)
    assert (parse_model(model.to_bytes(), "m").predict_values(values).probabilities == expected).all()
    [exported] = onnxruntime.InferenceSession(as_onnx(model, "m")).run(None, {"pixels": values})
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def _scaled(made, factor):
    first = made.generators["0"]
    arrays = {name: (each * factor).astype(np.float32) for name, each in first.arrays.items()}
    return replace(made, generators={**made.generators, "0": replace(first, arrays=arrays)})


ODD = {
    "one label": lambda: release(toy.records(2000), labels=["2"]),
    "a label with no records": lambda: release(toy.records(2000, labels=(0, 1, 2))),
    "equal images": lambda: release(
        Records(np.zeros((900, 8, 8, 1), np.uint8), np.arange(900) % 4), epsilon=900
    ),
    "a dishonest site": lambda: _scaled(release(toy.records(2000)), 1e12),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_releases_give_a_model_that_opens(name):
    model = parse_model(dpvger.train([ODD[name]()]).to_bytes(), "m")
    np.testing.assert_allclose(model.predict_values(toy.records(9).values).probabilities.sum(1), 1)


def test_a_model_that_overstates_its_rank_is_refused():
    made = files.unpack(
        dpvger.train([release(toy.records(2000))]).to_bytes(), "model", files.MODEL_FORMAT, "m"
    )
    with pytest.raises(dpvger.InputError, match="cannot be used"):
        parse_model(
            files.pack("model", files.MODEL_FORMAT, made.digest, {**made.header, "rank": 30}, made.arrays),
            "m",
        )
