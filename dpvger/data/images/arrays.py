"""Arrays of images: each is brought to the study's size, depth and colour by itself.

Files are .npz in MedMNIST's layout, or IDX. Both are streamed, and neither is ever unpickled.
"""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from os.path import isfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import CHUNK_ROWS, Cells, Chunk, Request, other_parts, row_from
from dpvger.errors import InputError
from dpvger.studies.schema import ImageShape, Schema
from dpvger.studies.spelling import as_text

CHUNK_VALUES = 1 << 22
CLAMPED = "pixels outside the range, or not numbers, were clamped; see data.pixel_range"
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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
    shape = schema.image_shape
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


KIND = "an .npz or IDX file"
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".dcm", ".dicom")
UNREAD_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".heic", ".jp2", ".pgm", ".svs")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IMAGES = re.compile(r"(?!\.)(.*)images(\.npy|[-.]idx[34].*)", re.IGNORECASE)
_PARTS = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev|eval", "test": "test(ing)?|t10k|hold.?out"}


@dataclass(repr=False)
class ArrayStream:
    """An array that is read from its first row on."""

    path: Path
    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def take(self, rows: int) -> Array:
        with limits.decoding(self.path, KIND):
            data = self.file.read(math.prod(shape := (rows, *self.shape[1:])) * self.dtype.itemsize)
            return np.frombuffer(data, self.dtype).reshape(shape).astype(self.dtype.newbyteorder("="))


def is_picture(path: Path) -> bool:
    """DICOM files often have no suffix. What cannot be opened may be one, and is counted as dropped."""
    try:
        return path.name.lower().endswith(SUFFIXES + UNREAD_SUFFIXES) or is_dicom(path)
    except OSError:
        return True


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom")


def part_named(name: str) -> str:
    """The part that a folder or array of this name holds; else empty."""
    name = re.sub(r"[-_ ]?(set|data|images|split)$", "", name.lower())
    return next((part for part, names in _PARTS.items() if re.fullmatch(names, name)), "")


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return bool(parts_of(path))
    packed = limits.first_bytes(path).startswith((limits.ZIP, limits.GZIP, b"\0\0\x08"))
    return not is_picture(path) and bool(packed or _IMAGES.match(path.name) or path.suffix.lower() == ".npz")


def parts_of(path: Path) -> dict[str, Any]:
    """The file, or the member of an .npz, that has each part's images; "" stands for those of no part."""
    if path.is_dir():
        files: Any = (it for it in path.glob("*[iI][dD][xX][34]*") if isfile(it) and not is_picture(it))
    elif limits.first_bytes(path).startswith(limits.ZIP):
        with limits.decoding(path, KIND):
            files = zipfile.Path(path).iterdir()
    else:
        return {"": path}
    found = ((_IMAGES.fullmatch(file.name), file) for file in sorted(files, key=str, reverse=True))
    named = ((re.split("[-_.]" if path.is_dir() else "_$", it[1]), file) for it, file in found if it)
    return {max(map(part_named, words)) or ("" if path.is_dir() else words[0]): file for words, file in named}


@contextmanager
def streams_of(path: Path, part: str, names: tuple[str, ...]) -> Iterator[dict[str, ArrayStream]]:
    """The images of `part`, and those of the arrays `names` that are there."""
    parts, streams = parts_of(path), {}
    if (images := parts.get(part, parts.get(""))) is None:
        raise InputError(
            f"{path}: holds neither `{part}_images` nor `images`. Save them under either name, or give an "
            "IDX file of images itself; or, if it is a zipped folder of images, unzip it."
        )
    files, prefix = {"images": images}, _IMAGES.sub(r"\1", images.name)
    for name, file in product(names, sorted(images.parent.iterdir(), key=str)):
        if re.match(r"{0}\.npy$|(?i:{0}[-.]idx1)".format(re.escape(prefix + name)), file.name):
            files.setdefault(name, file)
    with ExitStack() as stack:
        for name, file in files.items():
            with limits.decoding(source := file if isinstance(file, Path) else path, KIND):
                opened = limits.open_unpacked(file) if source is file else file.open("rb")
                streams[name] = _stream(source, stack.enter_context(opened), name)
            _check(name, streams[name], streams["images"].shape[:1])
        yield streams


def _stream(path: Path, file: IO[bytes], name: str) -> ArrayStream:
    if (start := file.read(4)).startswith(b"\0\0"):
        shape, by_columns = tuple(np.frombuffer(file.read(4 * start[3]), ">u4").tolist()), False
        dtype = np.dtype(_IDX_TYPES[start[2]])
    else:
        old = npy.read_magic(io.BytesIO(start + file.read(4))) == (1, 0)
        shape, by_columns, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    size = math.prod(shape) * dtype.itemsize
    if name != "images" or by_columns or size > limits.MAX_RATIO * path.stat().st_size:
        limits.check_size(path, size)  # Images are reduced as they stream, so their own size needs no limit.
    if by_columns and size > 0 and not dtype.hasobject:
        file = io.BytesIO(np.ndarray(shape, dtype, file.read(size), order="F").tobytes())
    return ArrayStream(path, file, shape, dtype)


def _check(name: str, stream: ArrayStream, rows: tuple[int, ...]) -> None:
    if stream.dtype.kind not in ("biuf" if name == "images" else "biufUSM") or min(stream.shape or [-1]) < 0:
        fault = "holds Python objects, which could run code" if stream.dtype.hasobject else "is not numbers"
        raise InputError(f"{stream.path}: `{name}` {fault}. Save it with .astype('uint8') or .astype(str).")
    one_hot = name == "labels" and len(stream.shape) == 2 and stream.dtype.kind in "biuf"
    if name != "images" and (stream.shape[:1] != rows or not (one_hot or math.prod(stream.shape[1:]) == 1)):
        raise InputError(f"{stream.path}: `{name}` does not hold one value per image. Give it shape (N,).")


def read_arrays(path: Path, request: Request) -> Iterator[Chunk]:
    schema, shape = request.schema, request.schema.image_shape
    needed = [*request.extra, *["labels"] * request.labelled]
    ids = (schema.identifier, "ids") if request.labelled and schema.identifier else ()
    with streams_of(path, request.part, (*needed, *ids, *request.optional)) as streams:
        id_name = next((name for name in ids if name in streams), "ids")
        needed += [id_name] if ids else []
        if absent := [name for name in needed if name not in streams]:
            raise InputError(
                f"{path}: has no `{absent[0]}`. Give one per image: as `{absent[0]}` beside `images` or "
                f"`{request.part}_{absent[0]}` beside `{request.part}_images` in an .npz, or as a file "
                f"NAME-{absent[0]}-idx1-ubyte beside NAME-images-idx3-ubyte."
            )
        yield other_parts(request, parts_of(path))
        images = streams.pop("images")
        layout(images.shape, shape, str(path))
        limits.check_rows(path, images.shape[0], shape.height * shape.width * shape.channels)
        for start in range(0, images.shape[0], step := rows_per_chunk(images.shape)):
            chunk = image_chunk(images.take(min(step, images.shape[0] - start)), schema, str(path), start)
            chunk.cells = {name: _one_each(stream.take(chunk.size)) for name, stream in streams.items()}
            if request.labelled:
                chunk.labels, chunk.ids = chunk.cells["labels"], chunk.cells[id_name] if ids else None
            yield chunk
        with limits.decoding(path, KIND):
            images.file.read(1)  # Reaching the end verifies the checksum.


def _one_each(rows: Array) -> Cells:
    """A one-hot row gives the position of its 1. Any other wide row gives no label."""
    if rows.size == len(rows):
        return as_cells(rows.reshape(-1))
    return [str(row.argmax()) if np.count_nonzero(row) == 1 == row.sum() else "" for row in rows]


def rows_per_chunk(shape: tuple[int, ...]) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_VALUES // math.prod(shape[1:])))


def image_chunk(images: Array, schema: Schema, source: str, start: int) -> Chunk:
    height, width, channels, channels_first = layout(images.shape, schema.image, source)
    images = images.transpose(0, 2, 3, 1) if channels_first else images.reshape(-1, height, width, channels)
    values, clamped = conformed(images, schema)
    return Chunk(len(values), row_from(start, "image"), images=values, remarks={CLAMPED: clamped})


def as_cells(column: Array) -> Cells:
    return column if column.dtype.kind in "iuf" else [as_text(cell) for cell in column]
