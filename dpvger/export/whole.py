"""Joins the inputs, the encoder and the classifier. Images go step for step as in `dpvger.encoders`."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from onnx import helper

from dpvger.base.devices import CPU
from dpvger.encoders import backbone, colour, gradients, images
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.columns import Block, ColumnEncoder
from dpvger.encoders.reference import Reference
from dpvger.errors import InputError
from dpvger.export.categories import category
from dpvger.export.graph import Graph, Value, side_by_side
from dpvger.models.families import Classes, Numbers, Times, family_of
from dpvger.models.model import Model
from dpvger.studies.encoder_settings import BackboneSettings, FrozenSettings, ReferenceSettings
from dpvger.studies.numbers import NumberReader
from dpvger.studies.schema import Column, ImageShape, Schema
from dpvger.studies.study import Study

STEPS_PER_BIN = 512  # Straight lines over so many steps are within about 1e-6 of a curve.


def _cells(graph: Graph, name: str, column: Column, schema: Schema) -> Value:
    """A column of `Records.values`."""
    if column.categories:
        return category(graph, name, column, schema)
    cells = given = graph.input(name, np.float32, 1)
    for code, meaning in NumberReader(column, schema.missing, ".", True).numeric_codes.items():
        cells = given.op("Equal", code).op("Where", meaning, cells)
    return cells.op("IsNaN").op("Where", cells, cells.op("Clip", column.min, column.max))


def _table_vectors(columns: list[Value], study: Study) -> Value:
    encoder = encoder_of(study)
    if isinstance(encoder, ColumnEncoder):
        return side_by_side(*(_terms(*pair) for pair in zip(encoder.blocks.values(), columns, strict=True)))
    rows = side_by_side(*columns)
    return rows.op("IsNaN").op("Where", 0, rows).unit(encoder.bound) * encoder.bound


def _terms(block: Block, cells: Value) -> Value:
    """Looked up in a table of the block's own entries, whose last rows are those of a missing value."""
    column, missing = block.column, cells.op("IsNaN")
    if column.categories:
        knots, place = np.arange(len(column.categories), dtype=float), cells
    else:
        steps, place = STEPS_PER_BIN * (column.bins or 4), cells.cast(np.float64)
        knots = (np.geomspace if column.scale else np.linspace)(*column.bounds, steps + 1)
        low, high = np.log(knots[[0, -1]]) if column.scale else knots[[0, -1]]
        place = ((place.op("Log") if column.scale else place) - low) * (steps / (high - low))
        place = place.op("Clip", 0, steps).cast(np.float32)
    table = cells.constant(block.encode(torch.from_numpy(np.r_[knots, np.nan, np.nan]).float()))
    place = missing.op("Where", len(knots), place)
    whole = place.op("Floor")
    row = whole.op("Squeeze", [1]).cast(np.int64)
    below, above = table.op("Gather", row), table.op("Gather", row + 1)
    return below + (above - below) * (place - whole)


def _image_vectors(graph: Graph, study: Study) -> Value:
    shape, span = study.data.image_shape, study.data.pixel_range
    given = graph.input("pixels", np.float32 if span else np.uint8, shape.height, shape.width, shape.channels)
    if span:
        given = given.op("IsNaN").op("Where", span[0], given)
        scaled = (((given - span[0]) / (span[1] - span[0])).op("Clip", 0, 1) * 65535).op("Round") / 65535
    else:
        scaled = given.cast(np.float32) / 255
    return IMAGE_ENCODERS[study.encoder.kind](scaled.op("Transpose", perm=[0, 3, 1, 2]), study)


def _resized(pictures: Value, shape: ImageShape, height: int, width: int) -> Value:
    """Resizing is linear, and works on each side apart."""
    if (shape.height, shape.width) == (height, width):
        return pictures
    down, across = (
        images.resized(torch.eye(old)[None, None], new, old)[0, 0]
        for old, new in ((shape.height, height), (shape.width, width))
    )
    return pictures.constant(down) @ pictures @ across.T


def _grey(pictures: Value) -> Value:
    return pictures.op("ReduceMean", [1])


def _deskewed(pictures: Value, height: int, width: int) -> Value:
    powers, places = images.moment_frame(height, width)
    total, *sums = (_grey(pictures).op("Flatten").cast(np.float64) @ powers.T + 1e-6 * powers.sum(1)).split(6)
    x, y, xx, yy, xy = (each / total for each in sums)
    xx, yy, xy = xx - x * x, yy - y * y + 1e-3, xy - x * y
    slant = (xy / (yy + (xx - yy).op("Max", 0) * 2)).op("Clip", -1, 1)
    xx = (xx - slant * xy * 2 + slant * slant * yy).op("Max", 1e-3)
    wide, tall = (
        (variance.op("Sqrt") / usual).op("Clip", 0.3, 1) ** images.ENLARGEMENT
        for variance, usual in ((xx, images.WIDTH), (yy, images.HEIGHT))
    )
    grid = side_by_side(wide, slant * tall, x, tall, y).cast(np.float32) @ places
    return pictures.op("GridSample", grid.op("Reshape", [0, height, width, 2]), padding_mode="border")


def _dct(pictures: Value, study: Study) -> Value:
    shape = study.data.image_shape
    sides = min(shape.height, images.DCT_SIDE), min(shape.width, images.DCT_SIDE)
    basis, gains = images.spectrum(*sides)
    roots = _deskewed(_resized(pictures, shape, *sides).op("Max", 0).op("Sqrt"), *sides)
    spectra = roots.op("Reshape", [0, 0, math.prod(sides)]) @ (basis.T * gains)
    return spectra.op("Flatten") / math.sqrt(shape.channels)


def _filtered(grey: Value, *kernels: object) -> Value:
    return grey.op("Pad", [0, 0, 1, 1] * 2, mode="edge").op("Conv", np.array(kernels)[:, None])


def _pooled(maps: Value, cells: int) -> Value:
    windows = gradients.cell_windows(cells)
    return maps.constant(windows) @ maps @ windows.T


def _gradients(pictures: Value, study: Study) -> Value:
    shape = study.data.image_shape
    pictures = _resized(pictures, shape, gradients.SIDE, gradients.SIDE)
    grey = _grey(pictures).op("Max", 0) ** gradients.GAMMA
    sobel, bend = np.outer([1, 2, 1], [-1, 0, 1]), np.outer([0, 1, 0], [1, -2, 1])
    slopes = _filtered(_deskewed(grey, gradients.SIDE, gradients.SIDE), sobel, sobel.T)
    strength = (slopes.op("ReduceSumSquare", [1]) + 16e-4).op("Sqrt")
    edges = side_by_side(slopes, strength).op("Conv", gradients.mixing()[..., None, None]).op("Relu")
    texture = _filtered(grey, bend, bend.T).op("Abs") * gradients.TEXTURE
    maps = _pooled(side_by_side(edges, texture, grey * gradients.BRIGHTNESS), gradients.CELLS)
    centre, whitening = gradients.centre_and_whitening()
    vectors = (maps.op("Flatten").op("Sqrt").unit() - centre) @ whitening
    if shape.channels == 3:
        red, green, blue = _pooled(pictures, gradients.COLOUR_CELLS).split(3)
        colours = side_by_side(red - green, (red + green) / 2 - blue).op("Flatten")
        vectors = side_by_side(vectors, colours / gradients.COLOUR_CELLS)
    return vectors.unit()


def _traced(function: backbone.Map, pictures: Value, shape: ImageShape, side: int) -> Value:
    return _resized(pictures, shape, side, side).through(function, shape.channels, side, side)


def _colour_views(pictures: Value, shape: ImageShape) -> Iterator[tuple[Value, int, float]]:
    for side, bands, weight in colour.views_of(shape):
        yield _traced(partial(colour.features_of, bands=bands), pictures, shape, side), bands, weight


def _colour(pictures: Value, study: Study) -> Value:
    parts, shape = [], study.data.image_shape
    for features, bands, weight in _colour_views(pictures, shape):
        centre, whitening = colour.constants_of(shape.channels, bands)
        parts.append((features - centre) @ whitening * weight)
    return side_by_side(*parts).unit()


def _read_out(pictures: Value, study: Study) -> Value:
    settings, shape = study.encoder, study.data.image_shape
    assert isinstance(settings, BackboneSettings)
    return _traced(backbone.read_out(settings, shape, CPU), pictures, shape, settings.side)


def _frozen(pictures: Value, study: Study) -> Value:
    assert isinstance(study.encoder, FrozenSettings)
    own = _read_out(pictures, study).unit()
    return side_by_side(_colour(pictures, study), own) * 0.5**0.5 if study.encoder.features == "both" else own


def _reference(pictures: Value, study: Study) -> Value:
    assert isinstance(study.encoder, ReferenceSettings)
    constants, kind = Reference(study).constants, study.encoder.features
    parts = [] if kind == "backbone" else [it for it, *_ in _colour_views(pictures, study.data.image_shape)]
    parts += [] if kind == "colour" else [_read_out(pictures, study)]
    return ((side_by_side(*parts) - constants["centre"]) @ constants["whitening"]).unit()


IMAGE_ENCODERS: dict[str, Callable[[Value, Study], Value]] = {
    "pixels": lambda pictures, _: pictures.op("Flatten"),
    "dct": _dct,
    "gradients": _gradients,
    "colour": _colour,
    "frozen": _frozen,
    "pretrained": lambda pictures, study: _read_out(pictures, study).unit(),
    "reference": _reference,
}


EXPORTED = ("curves", "table", "vectors", *IMAGE_ENCODERS)
MAX_WEIGHTS = 25_000_000  # Of one draw. An ONNX file holds 2 GiB.


def as_onnx(model: Model, source: str) -> bytes:
    """Raises InputError, which names `source`, for a model that cannot be exported."""
    study, graph = model.study, Graph()
    _check(model, source)
    columns = [_cells(graph, name, column, study.data) for name, column in study.data.columns.items()]
    vectors = _table_vectors(columns, study) if columns else _image_vectors(graph, study)
    blank = None
    if columns:
        blank = side_by_side(*columns).op("IsNaN").cast(np.float32).op("ReduceMin", [1]).op("Equal", 1)
    family, (name, titles) = family_of(study), _output(study)
    if blank is None or isinstance(family, Classes):
        output = _probabilities(model, vectors, blank)
    else:
        output = _forecast(model.network.onnx(blank.op("Where", model.network.centre, vectors)), family)
    file = graph.model(output, len(titles), name)
    file.producer_name = "dpvger"
    facts = {"study": study.name, "labels": study.labels, "private": model.private}
    facts |= {"threshold": study.cutoff} | ({"times": titles} if isinstance(family, Times) else {})
    helper.set_model_props(file, {key: json.dumps(value) for key, value in facts.items()})
    return bytes(file.SerializeToString())


def _probabilities(model: Model, vectors: Value, blank: Value | None) -> Value:
    counts = np.array(list(model.counts.values()))
    draws = (model.network.onnx(vectors) + np.log(counts)).op("Softmax")
    probabilities: Value = draws.op("ReduceMean", [0], keepdims=0)
    if blank:
        probabilities = blank.op("Where", counts / counts.sum(), probabilities)
    return probabilities @ np.array([[it == label for label in model.study.labels] for it in model.counts])


def _forecast(draws: Value, family: Times | Numbers) -> Value:
    """As `Model.forecast_vectors`, from each draw's outputs."""
    if isinstance(family, Times):
        return (draws.op("Min", 30).op("Exp").op("Neg").op("Exp").op("Neg") + 1).op(
            "ReduceMean", [0], keepdims=0
        )
    column = family.grid.column
    position = draws.op("ReduceMean", [0], keepdims=0).split(1)[0].op("Clip", 0, 1) * family.range
    return position.op("Exp") * column.min if column.scale else position + column.min


def _output(study: Study) -> tuple[str, Sequence[str | float]]:
    """Its name, and what each of its columns is for."""
    if isinstance(family := family_of(study), Times):
        return "risk", family.ends.tolist()
    return ("prediction", study.data.targets) if study.data.outcome else ("probabilities", study.labels)


def described(study: Study) -> str:
    name, titles = _output(study)
    return (
        f"Its output `{name}` is {'by the times' if name == 'risk' else 'of'}: {', '.join(map(str, titles))}"
    )


def _check(model: Model, source: str) -> None:
    if (kind := model.study.encoder.kind) not in EXPORTED:
        raise InputError(
            f"{source}: the encoder {kind} cannot be exported; {', '.join(EXPORTED)} can. "
            "Use `dpvger predict`, or export that encoder yourself and train on its `vectors`."
        )
    if (output := _output(model.study)[0]) in model.study.data.columns:
        raise InputError(f"{source}: a column has the output's name, {output}. Use `dpvger predict`.")
    if sum((a + 1) * b for a, b in pairwise(model.network.sizes)) > MAX_WEIGHTS:
        raise InputError(
            f"{source}: has over {MAX_WEIGHTS:,} weights, the limit. Narrow `classifier.hidden`."
        )
