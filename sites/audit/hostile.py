"""What a hostile server may send a site to measure with: models, hints and probes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.models.classifiers import Network, Regression, Subspaces
from dpvger.models.families import PERIODS
from dpvger.models.model import Model
from dpvger.studies.study import Study


def made_up_model(
    study: Study,
    hidden: Sequence[int] = (8,),
    change: Callable[[Tensor, int], Tensor] = lambda weights, depth: weights,
    known: Sequence[str] = (),
    seed: int = 0,
    **header: Any,
) -> bytes:
    """Its weights are random until `change` alters each layer's. `header` overrides its own fields."""
    counts, random = dict.fromkeys(known or study.labels, 50), torch.Generator().manual_seed(seed)
    network: Network | Regression
    if (outcome := study.data.outcome) and hidden == (8,):  # Its model has no hidden layer, unless hostile.
        network = Regression((encoder_of(study).dimension, PERIODS if outcome.kind == "survival" else 2), ())
        network.weights = change(torch.randn(network.weights.shape, generator=random), 0)
        header = {"log_odds": [0.5, 0.05, 0.02], **header}
    else:
        network = Network([encoder_of(study).dimension, *hidden, len(counts)], random)
        for depth, layer in enumerate(network.layers):
            layer.mean.data = change(torch.randn(layer.mean.shape, generator=random), depth)
            layer.log_variance.data.fill_(-1000)
    made = files.unpack(Model(study, network, counts, True, {}).to_bytes(), "model", files.MODEL_FORMAT, "")
    return files.pack("model", made.format, made.digest, {**made.header, **header}, made.arrays)


def _cancelling(weights: Tensor, depth: int) -> Tensor:
    """Half of the hidden units undo the others, so that the scores are rounding errors, magnified."""
    half = weights.shape[1 - depth] // 2
    if depth:
        return torch.cat([weights[:half], -weights[:half], weights[-1:] * 0]) * 1e6
    return weights[:, :half].repeat(1, 2)


def _scaled(factor: float, hidden: Sequence[int] = (8,)) -> Callable[[Study], bytes]:
    return partial(made_up_model, hidden=hidden, change=lambda weights, depth: weights * factor)


def _subspaces(factor: float, study: Study) -> bytes:
    """With a large `factor`, each distance is the small difference of two large numbers."""
    network = Subspaces((encoder_of(study).dimension, len(study.labels)), 1)
    network.metric = torch.eye(len(network.centre)) * factor
    network.means.normal_(generator=torch.Generator().manual_seed(0))
    network.axes[:, 0, 0] = network.sharpness[0] = 1
    return Model(study, network, dict.fromkeys(study.labels, 50), True, {}).to_bytes()


MODELS: dict[str, Callable[[Study], bytes]] = {
    "an ordinary model": made_up_model,
    "a model that magnifies rounding": partial(made_up_model, hidden=(250,), change=_cancelling),
    "a model of subspaces": partial(_subspaces, 1),
    "a model of subspaces that magnifies rounding": partial(_subspaces, 1e7),
    "a model of NaN": _scaled(math.nan),
    "a huge model": _scaled(1e11),
    "a model that overflows": _scaled(1e11, (8,) * 6),
    "a constant model": _scaled(0),
    "a model of subnormal weights": _scaled(1e-40),
    "a model with lopsided counts and bins": lambda study: made_up_model(
        study, counts=dict.fromkeys(study.labels, 1) | {study.labels[0]: 10**15}, log_odds=[20, 0.001]
    ),
    "a model with labels in another order": lambda study: made_up_model(study, known=study.labels[::-1][:3]),
    "a model of one label": lambda study: made_up_model(study, known=study.labels[1:2]),
    "a model of foreign labels": partial(made_up_model, known=("x", "y")),
    "a model with senseless counts": partial(made_up_model, counts={"a": 0, "b": -1}),
    "a model that misstates its sizes": partial(made_up_model, sizes=[3, -(10**9), 2]),
    "a model that is cut short": lambda study: made_up_model(study)[:-9],
}

WIDE = partial(made_up_model, hidden=(512,))
SLOW = [partial(made_up_model, hidden=hidden) for hidden in ((1000, 1000), (400,) * 8, (100_000,))]

HINTS: dict[str, Callable[[Tensor, float], tuple[Tensor, float, int]] | None] = {
    "far centre, tiny clip": lambda way, bound: (way * -0.99 * bound, 1e-300, 10**10),
    "near centre, huge clip": lambda way, bound: (way * 0.4 * bound, 1e300, 0),
    "centre out of bounds": lambda way, bound: (way * 1e11, 0.3 * bound, 50),
    "centre of another length": lambda way, bound: (way[1:] * 0.1 * bound, 0.3 * bound, 50),
    "no hint": None,
    "far centre, tiny clip, few records": lambda way, bound: (way * -0.99 * bound, 1e-300, 12),
}
"""The centre, clip and count that a server may send, from the canary's direction and the encoder's bound."""

PROBES: dict[str, Callable[[Array], Array]] = {
    "ordinary weights": lambda draws: draws,
    "huge weights that cancel": lambda draws: np.sign(draws) * 1e12,
    "tiny weights": lambda draws: draws * 1e-300,
    "flat weights, all on the information": lambda draws: np.r_[1e12, abs(draws[1:]) * 1e-2],
    "weights of another length": lambda draws: draws[1:],
}
"""Where a server may ask for a table's score, from normal draws: a balance, a whitening and the weights."""
