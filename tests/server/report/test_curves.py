import numpy as np
from sklearn import metrics

from dpvger.models.model import Prediction
from server.report import scores


def test_curves_and_confusion_are_scikit_learn_s_even_with_ties():
    random = np.random.default_rng(0)
    risk = random.integers(0, 20, 300) / 20
    truth = (random.random(300) < risk).astype(np.int64)
    prediction = Prediction(("well", "ill"), np.c_[1 - risk, risk], "ill")
    [roc], [precise] = scores._roc(prediction, truth).lines, scores._precision(risk, truth == 1).lines
    false, true, _ = metrics.roc_curve(truth, risk, drop_intermediate=False)
    precision, recall, _ = metrics.precision_recall_curve(truth, risk)
    assert set(zip(roc.xs, roc.ys, strict=True)) == set(zip(false, true, strict=True))
    assert set(zip(precise.xs, precise.ys, strict=True)) == set(
        dict(zip(recall[:-1], precision[:-1], strict=True)).items()
    ) - {(0, 0)}
    assert (
        scores.confusion(prediction, truth).counts
        == metrics.confusion_matrix(truth, prediction.choices).tolist()
    )
