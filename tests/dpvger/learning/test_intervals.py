import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from dpvger import Prediction
from dpvger.models.scores import scores, share, with_intervals


def appraised(chance, truth, threshold=None):
    prediction = Prediction(("well", "ill"), np.c_[1 - chance, chance], "ill", threshold)
    return with_intervals(prediction, truth, scores(prediction, truth))


def patients(count, seed):
    """The model is too sure of itself by a quarter, and too gloomy."""
    random = np.random.default_rng(seed)
    risk = random.normal(-2, 1.2, count).round(1)
    return expit(1.25 * risk + 1), (random.random(count) < expit(risk)).astype(int)


def test_the_figures_agree_with_scikit_learn():
    chance, truth = patients(3000, 0)
    found, called = appraised(chance, truth, 0.2), chance >= 0.2
    slope = LogisticRegression(C=1e9, tol=1e-9).fit(logit(chance)[:, None], truth).coef_[0, 0]
    expected = {
        "auc": metrics.roc_auc_score(truth, chance),
        "auprc": metrics.average_precision_score(truth, chance),
        "sensitivity": metrics.recall_score(truth, called),
        "specificity": metrics.recall_score(truth, called, pos_label=0),
        "ppv": metrics.precision_score(truth, called),
        "npv": metrics.precision_score(truth, called, pos_label=0),
        "accuracy": metrics.accuracy_score(truth, called),
        "calibration_slope": slope,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expit(logit(chance) + found["calibration_intercept"]).mean() == pytest.approx(truth.mean())
    assert found["labels"]["well"]["sensitivity"] == found["specificity"]


def test_the_intervals_cover_about_as_often_as_they_say():
    whole, runs = (
        appraised(*patients(200_000, 0), 0.2),
        [appraised(*patients(500, n), 0.2) for n in range(200)],
    )
    for name in whole["intervals"]:
        ends = np.array([each["intervals"][name] for each in runs])
        assert 0.9 <= np.mean((ends[:, 0] <= whole[name]) & (whole[name] <= ends[:, 1])) <= 0.99, name


def test_a_perfect_score_on_a_few_patients_has_a_wide_interval():
    found = appraised(np.array([0.1, 0.2, 0.9]), np.array([0, 0, 1]))
    assert (found["accuracy"], found["auc"], found["calibration_slope"]) == (1, 1, None)
    assert max(found["intervals"][name][0] for name in ("accuracy", "auc", "balanced_accuracy")) < 0.6
    assert share(0.3, 10)[1:] == pytest.approx(binomtest(3, 10).proportion_ci(method="wilson"), abs=1e-4)


@pytest.mark.parametrize("truth", [[], [0, 0], [1, 1]])
def test_records_that_define_no_figure_give_none(truth):
    found = appraised(np.full(len(truth), 0.3), np.array(truth, int))
    assert [found[name] for name in ("auc", "auprc", "calibration_slope", "ppv")] == [None] * 4


def test_a_threshold_picks_its_label_first_and_else_the_likeliest_other():
    chances = np.array([[0.5, 0.3, 0.2], [0.3, 0.6, 0.1], [0.1, 0.2, 0.7]])
    assert Prediction(tuple("abc"), chances, "c", 0.2).predictions.tolist() == list("cbc")
    assert Prediction(tuple("abc"), chances, "c", 0.8).predictions.tolist() == list("abb")
