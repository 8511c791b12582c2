"""Scores models on real test records, which never reach training. The scores are not private."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.models.model import Model, Prediction
from dpvger.models.outcome_scores import outcome_scores
from dpvger.models.scores import scores, with_intervals
from dpvger.studies.records import Records
from dpvger.studies.study import Study


class Scorer:
    """Encodes the records once. The model that was scored last gave `prediction`, or else `forecast`."""

    def __init__(self, study: Study, test: Records) -> None:
        self.study, self.records, self._labels = study, test, study.labels
        self.vectors = encoder_of(study).encode(test.values[:0] if study.data.outcome else test.values, CPU)
        self.truth = test.labels
        self._model: Model | None = None
        self.prediction = Prediction(study.labels, np.zeros((0, len(study.labels))))
        self.forecast = np.zeros(0)

    def score(self, model: Model | None, labels: Sequence[str], among: Array | None = None) -> dict[str, Any]:
        """On the records of `labels`, and of those only the ones that the mask `among` keeps."""
        outcome = self.study.data.outcome
        if model and model is not self._model:
            self._model = model
            if outcome:
                self.forecast = model.forecast(self.records.values).value
            else:
                self.prediction = model.predict_vectors(self.vectors)
        known = np.isin(self.truth, [self._labels.index(label) for label in labels if model])
        rows = np.flatnonzero(known if among is None else known & among)
        if outcome and self.records.outcomes is not None:
            return outcome_scores(outcome, self.forecast[rows], self.records.outcomes[rows], among is None)
        prediction, truth = self.prediction.take(rows), self.truth[rows]
        return with_intervals(prediction, truth, scores(prediction, truth))
