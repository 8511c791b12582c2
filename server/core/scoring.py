"""Scores models on real test records, which never reach training. The scores are not private."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.models.model import Model, Prediction
from dpvger.models.scores import scores, with_intervals
from dpvger.studies.records import Records
from dpvger.studies.study import Study


class Scorer:
    """Encodes the records once. `prediction` is that of the model that was scored last."""

    def __init__(self, study: Study, test: Records) -> None:
        self.study, self.values, self._labels = study, test.values, study.labels
        self.vectors = encoder_of(study).encode(test.values, CPU)
        self.truth = test.labels
        self._model: Model | None = None
        self.prediction = Prediction(study.labels, np.zeros((0, len(study.labels))))

    def score(self, model: Model | None, labels: Sequence[str], among: Array | None = None) -> dict[str, Any]:
        """On the records of `labels`, and of those only the ones that the mask `among` keeps."""
        if model is None:
            return _scores(Prediction(self._labels, np.zeros((0, len(self._labels)))), self.truth[:0])
        if model is not self._model:
            self._model, self.prediction = model, model.predict_vectors(self.vectors)
        rows = np.isin(self.truth, [self._labels.index(label) for label in labels])
        if among is not None:
            rows &= among
        return _scores(self.prediction.take(rows), self.truth[rows])


def _scores(prediction: Prediction, truth: Array) -> dict[str, Any]:
    return with_intervals(prediction, truth, scores(prediction, truth))
