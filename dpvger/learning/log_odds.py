"""Where a model's scores are expected to lie, so that sites can bin them well."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.special import logit

from dpvger.base.files import Array
from dpvger.learning.model import Model

if TYPE_CHECKING:
    from dpvger.learning.replay import Replay

ROWS = 2000
SPREADS = (0.01, 2.5)  # Replayed labels lie further apart than real ones, most of all where they hardly meet.


def evened(model: Model, probabilities: Array) -> Array:
    """The probabilities that the model would give if the labels that it has met were equally common."""
    ratios = probabilities / [model.counts.get(label, 1) for label in model.study.labels]
    even: Array = ratios / ratios.sum(1, keepdims=True)
    return even


def usual_log_odds(model: Model, replay: "Replay") -> tuple[float, float] | None:
    """The mean and deviation, on replayed samples, of what the histograms of private scores hold."""
    if (size := len(replay.labels)) < 2:
        return None
    device = model.network.centre.device
    vectors, targets = replay.sampler(device)(ROWS // size, torch.Generator(device).manual_seed(0))
    probabilities, own = model.predict_vectors(vectors).probabilities, targets.cpu().numpy()
    if len(model.study.labels) == 2:
        scores = probabilities[:, 1]
    else:
        known, rows = (
            np.array([model.study.labels.index(label) for label in replay.labels]),
            np.arange(len(own)),
        )
        scores = evened(model, probabilities)[
            rows, known[np.stack([own, (own + 1 + rows % (size - 1)) % size])]
        ]
    odds = logit(scores.clip(1e-6, 1 - 1e-6))
    return round(float(odds.mean()), 4), round(float(odds.std().clip(*SPREADS)), 4)
