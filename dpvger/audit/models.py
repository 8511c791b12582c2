"""Models for a site to score, as an honest server and a hostile one might send them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpvger.base import files
from dpvger.encoders.choice import encoder_of
from dpvger.learning.model import Model
from dpvger.learning.network import Network
from dpvger.learning.subspaces import Subspaces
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


def _lopsided(study: Study) -> bytes:
    counts = dict.fromkeys(study.labels, 1) | {study.labels[0]: 10**15}
    return made_up_model(study, counts=counts, log_odds=[20, 0.001])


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
    "a model with lopsided counts and bins": _lopsided,
    "a model with labels in another order": lambda study: made_up_model(study, known=study.labels[::-1][:3]),
    "a model of one label": lambda study: made_up_model(study, known=study.labels[1:2]),
    "a model of foreign labels": partial(made_up_model, known=("x", "y")),
    "a model with senseless counts": partial(made_up_model, counts={"a": 0, "b": -1}),
    "a model that misstates its sizes": partial(made_up_model, sizes=[3, -(10**9), 2]),
    "a model that is cut short": lambda study: made_up_model(study)[:-9],
}

WIDE = partial(made_up_model, hidden=(512,))
SLOW = [partial(made_up_model, hidden=hidden) for hidden in ((1000, 1000), (400,) * 8, (100_000,))]
