"""What pushed a prediction up and down."""

import numpy as np
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.cohort.marginals import supports_of
from dpvger.learning.model import CHUNK_ROWS, Model, Prediction

LEAST_PUSH = 0.05  # In log odds.
TITLES = ("pushed_up", "pushed_down")


def reasons_for(model: Model, values: Array, prediction: Prediction, most: int) -> list[list[str]]:
    """For each row, the columns that raise the odds most, and those that lower them most, as text.

    The odds are the outcome's, or else the predicted label's. A column's factor is how they differ from
    those with that column at its average.
    """
    labels, outcome, names = prediction.labels, prediction.outcome, list(model.study.data.columns)
    targets = prediction.choices if outcome is None else np.full(len(values), labels.index(outcome))
    found = []
    for rows in (slice(start, start + CHUNK_ROWS) for start in range(0, len(values), CHUNK_ROWS)):
        for pushes, missing in zip(
            _pushes(model, values[rows], targets[rows]), np.isnan(values[rows]), strict=True
        ):
            order = [] if missing.all() else np.argsort(-np.abs(pushes), kind="stable").tolist()
            sides = ([at for at in order if sign * pushes[at] >= LEAST_PUSH][:most] for sign in (1, -1))
            found.append(
                [
                    "; ".join(
                        f"{names[at]}{' missing' * int(missing[at])} x{np.exp(pushes[at]):.3g}" for at in side
                    )
                    for side in sides
                ]
            )
    return found


def _pushes(model: Model, values: Array, targets: Array) -> Array:
    encoder, centre = encoder_of(model.study), model.network.centre
    vectors, own = (
        encoder.encode(values, centre.device),
        targets[:, None] == np.arange(len(model.study.labels)),
    )

    def log_odds(given: Tensor) -> Array:
        chances = model.predict_vectors(given).probabilities.clip(min=1e-30)
        odds: Array = np.log(chances[own] / chances.sum(1, where=~own))
        return odds

    without = []
    for support in supports_of(model.study):
        changed = vectors.clone()
        changed[:, support.span] = centre[support.span]
        without.append(log_odds(changed))
    pushes: Array = (log_odds(vectors) - np.array(without)).T
    return pushes
