"""Joins the inputs, the encoder and the classifier."""

import json

import numpy as np
import torch
from onnx import helper

from dpvger.errors import InputError
from dpvger.export.graph import OUTPUT, Graph, Value, side_by_side
from dpvger.export.images import IMAGE_ENCODERS, image_vectors
from dpvger.export.tables import raw_columns, table_vectors
from dpvger.learning.model import Model
from dpvger.learning.network import Network
from dpvger.learning.regression import Regression
from dpvger.learning.subspaces import LEAST_DISTANCE, Subspaces

EXPORTED = ("curves", "table", "vectors", *IMAGE_ENCODERS)
MAX_WEIGHTS = 25_000_000  # Of one draw. An ONNX file holds 2 GiB.


def as_onnx(model: Model, source: str) -> bytes:
    """Raises InputError, which names `source`, for a model that cannot be exported."""
    study, graph = model.study, Graph()
    _check(model, source)
    columns = raw_columns(graph, study.data)
    vectors = table_vectors(columns, study) if columns else image_vectors(graph, study)
    counts = np.array(list(model.counts.values()))
    draws = (_logits(model.network, vectors) + np.log(counts)).op("Softmax")
    chances = draws.op("ReduceMean", [0], keepdims=0)
    if columns:
        blank = side_by_side(*columns).op("IsNaN").cast(np.float32).op("ReduceMin", [1]).op("Equal", 1)
        chances = blank.op("Where", counts / counts.sum(), chances)
    places = np.array([[arrived == label for label in study.labels] for arrived in model.counts])
    file = graph.model(chances @ places, len(study.labels))
    file.producer_name = "dpvger"
    facts = {"study": study.name, "labels": study.labels, "private": model.private}
    facts["threshold"] = study.cutoff
    helper.set_model_props(file, {key: json.dumps(value) for key, value in facts.items()})
    return bytes(file.SerializeToString())


def _check(model: Model, source: str) -> None:
    if (kind := model.study.encoder.kind) not in EXPORTED:
        raise InputError(
            f"{source}: the encoder {kind} cannot be exported; {', '.join(EXPORTED)} can. "
            "Use `dpvger predict`, or export that encoder yourself and train on its `vectors`."
        )
    if OUTPUT in model.study.data.columns:
        raise InputError(f"{source}: a column has the output's name, {OUTPUT}. Use `dpvger predict`.")
    if (
        isinstance(model.network, Network)
        and sum(it.mean.numel() for it in model.network.layers) > MAX_WEIGHTS
    ):
        raise InputError(
            f"{source}: has over {MAX_WEIGHTS:,} weights, the limit. Narrow `classifier.hidden`."
        )


@torch.no_grad()
def _logits(network: Network | Regression | Subspaces, vectors: Value) -> Value:
    """By draw of the weights, row and label."""
    hidden = vectors - network.centre
    if isinstance(network, Subspaces):
        near = _nearness(network, hidden @ network.metric)
        return _logits(network.head, near) + near * network.sharpness
    if isinstance(network, Regression):
        if network.pairs:
            first, second = (hidden.op("Gather", list(it), axis=1) for it in zip(*network.pairs, strict=True))
            hidden = side_by_side(hidden, first * second)
        layers = [network.weights]
    else:
        hidden, layers = hidden / network.scale, list(map(torch.stack, zip(*network.draws(), strict=True)))
    for depth, weights in enumerate(layers):
        hidden = (hidden.op("Relu") if depth else hidden) @ weights[:, :-1] + weights[:, -1:]
    return hidden


def _nearness(network: Subspaces, points: Value) -> Value:
    apart = points.op("Unsqueeze", [0]) - network.means[:, None]
    whole, along = (each.op("ReduceSumSquare", [2], keepdims=0) for each in (apart, apart @ network.axes.mT))
    found = (whole - along).op("Transpose") / len(network.centre) + network.offsets
    logs = found.op("Max", LEAST_DISTANCE).op("Log")
    return logs.op("ReduceMean", [1]) - logs
