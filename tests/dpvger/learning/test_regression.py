from functools import cache

import numpy as np
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import dpvger
from dpvger.base import files
from dpvger.models.classifiers import Network
from dpvger.models.model import parse_model
from tests.support.patients import patients, releases, study

TEST = patients(20000, seed=1)


@cache
def model(encoder="curves", number=1, epsilon=1):
    return dpvger.train(releases(study(encoder), patients(20000), number, epsilon))


def risks(model, values=TEST.values):
    return model.predict_values(np.float32(values)).probabilities[:, 1]


@pytest.mark.slow
def test_curves_learn_both_ends_and_a_missing_test():
    auc = {each: roc_auc_score(TEST.labels, risks(model(each))) for each in ("curves", "table")}
    assert auc["curves"] > auc["table"] + 0.08
    cold, usual, hot = risks(model(), [[each, np.nan, 1, 0, 0] for each in (35, 37, 39)])
    assert min(cold, hot) > 4 * usual
    assert risks(model(), [[37, 2, 1, 0, 0]]) > 1.8 * usual


@pytest.mark.parametrize("number", [1, 30])
def test_risks_are_calibrated_even_for_the_rare_and_sick(number):
    found = risks(model(number=number))
    assert 0.8 < LogisticRegression(C=1e6).fit(logit(found)[:, None], TEST.labels).coef_.item() < 1.25
    rare = TEST.values[:, 3] == 2
    assert found[rare].mean() == pytest.approx(TEST.labels[rare].mean(), abs=0.08 if number == 1 else 0.2)


def test_noise_widens_the_posterior_and_the_uncertainty():
    clear, noisy = model(), model(epsilon=0.02)
    trends = [each.network.weights[:, 0].diff().std() for each in (clear, noisy)]
    assert trends[1] > 3 * trends[0]
    doubts = [each.predict_values(TEST.values).uncertainty.mean() for each in (clear, noisy)]
    assert doubts[1] > doubts[0] + 0.03


@pytest.mark.parametrize(("count", "epsilon"), [(0, 1), (3, 0.01), (40, 100)])
def test_any_batch_gives_a_model_that_can_be_stored(count, epsilon):
    made = dpvger.train(releases(study(), patients(count), epsilon=epsilon))
    found = risks(parse_model(made.to_bytes(), "a model"))
    assert ((found >= 0) & (found <= 1)).all()
    np.testing.assert_array_equal(found, risks(made))


def test_a_network_can_be_asked_for():
    made = dpvger.train(releases(study(), patients(20000)), classifier={"hidden": [16], "steps": 150})
    assert isinstance(made.network, Network)
    assert roc_auc_score(TEST.labels, risks(made)) > 0.75


def test_a_model_with_a_term_that_the_study_lacks_is_refused():
    contents = files.unpack(model().to_bytes(), "model", files.MODEL_FORMAT, "a model")
    header = {**contents.header, "pairs": [[0, 999]]}
    with pytest.raises(dpvger.InputError, match="terms that the study does not"):
        parse_model(
            files.pack("model", files.MODEL_FORMAT, contents.digest, header, contents.arrays), "a model"
        )
