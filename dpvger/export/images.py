"""From pixels to vectors, step for step as in `dpvger.encoders`."""

import math
from collections.abc import Callable

import numpy as np
import torch

from dpvger.encoders import gradients, images
from dpvger.encoders.base import image_of
from dpvger.export.graph import Graph, Value, side_by_side
from dpvger.studies.schema import ImageShape
from dpvger.studies.study import Study

INPUT = "pixels"


def image_vectors(graph: Graph, study: Study) -> Value:
    shape, span = image_of(study), study.data.pixel_range
    given = graph.input(INPUT, np.float32 if span else np.uint8, shape.height, shape.width, shape.channels)
    if span:
        given = given.op("IsNaN").op("Where", span[0], given)
        scaled = (((given - span[0]) / (span[1] - span[0])).op("Clip", 0, 1) * 65535).op("Round") / 65535
    else:
        scaled = given.cast(np.float32) / 255
    return IMAGE_ENCODERS[study.encoder.kind](scaled.op("Transpose", perm=[0, 3, 1, 2]), shape)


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
    powers, places = images._frame(height, width)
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


def _dct(pictures: Value, shape: ImageShape) -> Value:
    sides = min(shape.height, images.DCT_SIDE), min(shape.width, images.DCT_SIDE)
    basis, gains = images._spectrum(*sides)
    roots = _deskewed(_resized(pictures, shape, *sides).op("Max", 0).op("Sqrt"), *sides)
    spectra = roots.op("Reshape", [0, 0, math.prod(sides)]) @ (basis.T * gains)
    return spectra.op("Flatten") / math.sqrt(shape.channels)


def _filtered(grey: Value, *kernels: object) -> Value:
    return grey.op("Pad", [0, 0, 1, 1] * 2, mode="edge").op("Conv", np.array(kernels)[:, None])


def _pooled(maps: Value, cells: int) -> Value:
    windows = gradients._windows(cells)
    return maps.constant(windows) @ maps @ windows.T


def _gradients(pictures: Value, shape: ImageShape) -> Value:
    pictures = _resized(pictures, shape, gradients.SIDE, gradients.SIDE)
    grey = _grey(pictures).op("Max", 0) ** gradients.GAMMA
    sobel, bend = np.outer([1, 2, 1], [-1, 0, 1]), np.outer([0, 1, 0], [1, -2, 1])
    slopes = _filtered(_deskewed(grey, gradients.SIDE, gradients.SIDE), sobel, sobel.T)
    strength = (slopes.op("ReduceSumSquare", [1]) + 16e-4).op("Sqrt")
    edges = side_by_side(slopes, strength).op("Conv", gradients._mixing()[..., None, None]).op("Relu")
    texture = _filtered(grey, bend, bend.T).op("Abs") * gradients.TEXTURE
    maps = _pooled(side_by_side(edges, texture, grey * gradients.BRIGHTNESS), gradients.CELLS)
    centre, whitening = gradients._constants()
    vectors = (maps.op("Flatten").op("Sqrt").unit() - centre) @ whitening
    if shape.channels == 3:
        red, green, blue = _pooled(pictures, gradients.COLOUR_CELLS).split(3)
        colours = side_by_side(red - green, (red + green) / 2 - blue).op("Flatten")
        vectors = side_by_side(vectors, colours / gradients.COLOUR_CELLS)
    return vectors.unit()


IMAGE_ENCODERS: dict[str, Callable[[Value, ImageShape], Value]] = {
    "pixels": lambda pictures, _: pictures.op("Flatten"),
    "dct": _dct,
    "gradients": _gradients,
}
