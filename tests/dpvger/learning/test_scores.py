import numpy as np
import pytest
from sklearn import metrics

from dpvger import Prediction
from dpvger.models.scores import calibration_error, forgetting, scores


def drawn(labels, size=20_000):
    """Outcomes that follow their forecasts exactly."""
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.ones(labels), size)
    return probabilities, (random.random((size, 1)) > probabilities.cumsum(1)).sum(1)


@pytest.mark.parametrize("labels", [2, 4])
def test_scores_agree_with_scikit_learn(labels):
    probabilities, truth = drawn(labels, 500)
    ours = scores(Prediction(tuple("abcd"[:labels]), probabilities), truth)
    given = probabilities[:, 1] if labels == 2 else probabilities
    assert ours["auc"] == pytest.approx(metrics.roc_auc_score(truth, given, multi_class="ovr"))
    assert ours["brier"] == pytest.approx(metrics.brier_score_loss(truth, given))
    assert ours["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, probabilities.argmax(1))
    )


@pytest.mark.parametrize("labels", [2, 4])
def test_calibration_error_tells_honest_forecasts_from_overconfident_ones(labels):
    probabilities, truth = drawn(labels)
    sharpened = probabilities**4 / (probabilities**4).sum(1, keepdims=True)
    assert calibration_error(probabilities, truth) < 0.02
    assert calibration_error(sharpened, truth) > 0.1


def test_scores_that_the_records_do_not_define_are_none():
    assert scores(Prediction(("a", "b"), np.array([[0.6, 0.4]])), np.array([0]))["auc"] is None
    assert scores(Prediction(("a", "b"), np.zeros((0, 2))), np.zeros(0, int))["accuracy"] is None


def test_forgetting_is_the_fall_from_each_labels_best():
    assert forgetting([{"a": 0.9}, {"a": 1.0, "b": 0.5}, {"a": 0.6, "b": 0.7, "c": 0.1}]) == pytest.approx(
        0.2
    )
    assert forgetting([]) == 0
