"""Joins the inputs, the encoder and the classifier."""

import json
from itertools import pairwise

import numpy as np
from onnx import helper

from dpvger.errors import InputError
from dpvger.export.graph import OUTPUT, Graph, side_by_side
from dpvger.export.images import IMAGE_ENCODERS, image_vectors
from dpvger.export.tables import raw_columns, table_vectors
from dpvger.models.model import Model

EXPORTED = ("curves", "table", "vectors", *IMAGE_ENCODERS)
MAX_WEIGHTS = 25_000_000  # Of one draw. An ONNX file holds 2 GiB.


def as_onnx(model: Model, source: str) -> bytes:
    """Raises InputError, which names `source`, for a model that cannot be exported."""
    study, graph = model.study, Graph()
    _check(model, source)
    columns = raw_columns(graph, study.data)
    vectors = table_vectors(columns, study) if columns else image_vectors(graph, study)
    counts = np.array(list(model.counts.values()))
    draws = (model.network.onnx(vectors) + np.log(counts)).op("Softmax")
    probabilities = draws.op("ReduceMean", [0], keepdims=0)
    if columns:
        blank = side_by_side(*columns).op("IsNaN").cast(np.float32).op("ReduceMin", [1]).op("Equal", 1)
        probabilities = blank.op("Where", counts / counts.sum(), probabilities)
    places = np.array([[arrived == label for label in study.labels] for arrived in model.counts])
    file = graph.model(probabilities @ places, len(study.labels))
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
    if sum((a + 1) * b for a, b in pairwise(model.network.sizes)) > MAX_WEIGHTS:
        raise InputError(
            f"{source}: has over {MAX_WEIGHTS:,} weights, the limit. Narrow `classifier.hidden`."
        )
