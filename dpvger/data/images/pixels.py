"""Brings images of any size, depth and colour to the study's. Each image is treated by itself."""

import numpy as np
from PIL import Image

from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.errors import InputError
from dpvger.studies.schema import ImageShape, Schema

CHUNK_VALUES = 1 << 22
CLAMPED = "pixels outside the range, or not numbers, were clamped; see data.pixel_range"
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def shape_of(schema: Schema) -> ImageShape:
    assert schema.image is not None
    return schema.image


def layout(shape: tuple[int, ...], study: ImageShape | None, source: str) -> tuple[int, int, int, bool]:
    """Height, width and channels of the images in an array of `shape`, and whether channels come first."""
    each = shape[1:]
    if study and each == (study.height * study.width * study.channels,):
        return study.height, study.width, study.channels, False
    if len(each) == 2 and each[1] not in (1, 3):  # Else it is one image, whose last axis is its channels.
        found = (each[0], each[1], 1, False)
    elif len(each) == 3 and (each[2] in (1, 3) or (each[2] in (2, 4) and each[0] not in (1, 3))):
        found = (each[0], each[1], each[2], False)
    elif len(each) == 3 and each[0] in (1, 3):
        found = (each[1], each[2], each[0], True)
    else:
        raise InputError(
            f"{source}: the images have shape {('N', *each)}. Give (N, height, width), "
            "or (N, height, width, 3) for colour; a single image needs the first axis too."
        )
    if not 1 <= min(found[:2]) <= max(found[:2]) <= limits.MAX_SIDE:
        raise InputError(
            f"{source}: images must be 1 to {limits.MAX_SIDE:,} pixels a side, the limit. Resize them."
        )
    return found


def conformed(images: Array, schema: Schema, span: tuple[float, float] | None = None) -> tuple[Array, Array]:
    """`Records.values` for (rows, height, width, channels), and which rows had pixels clamped.

    `span` gives the values of black and white, where the file states them.
    """
    shape = shape_of(schema)
    images = images[..., : 3 if images.shape[3] >= 3 else 1]
    depth = np.uint8 if images.dtype.itemsize == 1 else np.uint16
    span = span or (None if images.dtype == np.uint8 else schema.pixel_range)
    if images.shape[1:] == (shape.height, shape.width, shape.channels) and images.dtype == depth and not span:
        return images, np.zeros(len(images), bool)
    black, white = span or (0, _white(images))
    with np.errstate(all="ignore"):
        scaled = (images.astype(np.float32) - np.float32(black)) / np.asarray(white - black, np.float32)
    clamped = np.asarray(~((scaled >= 0) & (scaled <= 1)).all((1, 2, 3)))
    scaled = np.nan_to_num(scaled, copy=False).clip(0, 1, out=scaled)
    if scaled.shape[3] > shape.channels:
        scaled = (scaled * _LUMA).sum(3, keepdims=True)
    planes = np.ascontiguousarray(scaled.transpose(0, 3, 1, 2))
    if planes.shape[2:] != (shape.height, shape.width):
        size, each = (shape.width, shape.height), map(Image.fromarray, planes.reshape(-1, *planes.shape[2:]))
        small = np.array([plane.resize(size, Image.Resampling.BILINEAR) for plane in each])
        planes = small.reshape(len(planes), -1, shape.height, shape.width)
    levels = (planes.clip(0, 1) * np.iinfo(depth).max).round().astype(depth).transpose(0, 2, 3, 1)
    return np.repeat(levels, shape.channels // levels.shape[3], axis=3), clamped


def _white(images: Array) -> Array | int:
    """Where the type does not say, white is 255, but for an image of fractions."""
    if images.dtype.kind == "f":
        return np.where(((images >= 2) & np.isfinite(images)).any((1, 2, 3), keepdims=True), 255, 1)
    return {"b1": 1, "u2": 65535}.get(images.dtype.str[1:], 255)
