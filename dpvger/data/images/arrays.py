"""Arrays of images: .npz in MedMNIST's layout, and IDX. Both are streamed, and neither is ever unpickled."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import Cells
from dpvger.data.chunks import CHUNK_ROWS, Chunk, Request, other_parts, row_from
from dpvger.data.images import pixels
from dpvger.errors import InputError
from dpvger.studies.schema import Schema
from dpvger.studies.spelling import as_text

KIND = "an .npz or IDX file"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_IMAGES = re.compile(r"(.*)images[-.]idx[34].*", re.IGNORECASE)


@dataclass(repr=False)
class ArrayStream:
    """An array that is read from its first row on."""

    path: Path
    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    by_columns: bool = False
    rest: Array | None = None

    def take(self, rows: int) -> Array:
        if not self.by_columns:
            return self._read((rows, *self.shape[1:]))
        whole = self._read(self.shape[::-1]).T if self.rest is None else self.rest
        self.rest = whole[rows:]
        return whole[:rows]

    def _read(self, shape: tuple[int, ...]) -> Array:
        with limits.decoding(self.path, KIND):
            data = self.file.read(math.prod(shape) * self.dtype.itemsize)
            return np.frombuffer(data, self.dtype).reshape(shape).astype(self.dtype.newbyteorder("="))


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return bool(_idx_parts(path))
    return limits.first_bytes(path).startswith((limits.ZIP, limits.GZIP, b"\0\0\x08")) or bool(
        _IDX_IMAGES.fullmatch(path.name) or path.suffix.lower() == ".npz"
    )


def parts_of(path: Path) -> set[str]:
    """The splits that `path` holds; "" stands for images that belong to none."""
    if path.is_dir():
        return set(_idx_parts(path))
    if not limits.first_bytes(path).startswith(limits.ZIP):
        return {""}
    with limits.decoding(path, KIND), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"(\w+_)?images\.npy", name)]
    return {name.removesuffix("images.npy").removesuffix("_") for name in names}


@contextmanager
def streams_of(path: Path, part: str, names: tuple[str, ...]) -> Iterator[dict[str, ArrayStream]]:
    """The images of `part`, and those of the arrays `names` that are there."""
    parts = parts_of(path)
    if part not in parts and "" not in parts:
        if path.is_dir():
            raise InputError(f"{path}: has no IDX file of {part} images. Give the images' file itself.")
        raise InputError(
            f"{path}: holds neither `{part}_images` nor `images`. Save them under either name; "
            "or, if it is a zipped folder of images, unzip it."
        )
    part = part if part in parts else ""
    with ExitStack() as stack:
        with limits.decoding(path, KIND):
            if path.is_file() and limits.first_bytes(path).startswith(limits.ZIP):
                streams = _npz(path, part and f"{part}_", names, stack)
            else:
                streams = _idx(_idx_parts(path)[part] if path.is_dir() else path, names, stack)
        for name, stream in streams.items():
            _check(name, stream, streams["images"].shape[:1])
        yield streams


def _check(name: str, stream: ArrayStream, rows: tuple[int, ...]) -> None:
    if stream.dtype.hasobject:
        raise InputError(
            f"{stream.path}: `{name}` holds Python objects, and loading those could run code. "
            "Save it as numbers or text, with .astype('uint8') or .astype(str)."
        )
    if stream.dtype.kind not in ("biuf" if name == "images" else "biufUSM") or not stream.shape:
        raise InputError(f"{stream.path}: `{name}` is not an array of numbers. Save it as one.")
    limits.check_rows(stream.path, stream.shape[0])
    limits.check_size(stream.path, math.prod(stream.shape) * stream.dtype.itemsize)
    if name != "images" and (stream.shape[:1] != rows or math.prod(stream.shape[1:]) != 1):
        raise InputError(f"{stream.path}: `{name}` does not hold one value per image. Give it shape (N,).")


def _npz(path: Path, prefix: str, names: tuple[str, ...], stack: ExitStack) -> dict[str, ArrayStream]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    streams = {}
    for name in ("images", *names):
        if (member := f"{prefix}{name}.npy") in archive.namelist():
            limits.check_size(path, archive.getinfo(member).file_size)
            file = stack.enter_context(archive.open(member))
            old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, by_columns, dtype = read(file)
            if min(shape, default=0) < 0:
                raise ValueError
            streams[name] = ArrayStream(path, file, shape, dtype, by_columns)
    return streams


def _idx_parts(folder: Path) -> dict[str, Path]:
    found = {}
    for file in sorted(folder.glob("[!.]*[iI][dD][xX][34]*"), reverse=True):
        if (match := _IDX_IMAGES.fullmatch(file.name)) and file.is_file():
            words = set(re.split(r"[-_.]", match[1].lower()))
            found["train" if "train" in words else "test" if words & {"t10k", "test"} else ""] = file
    return found


def _idx(path: Path, names: tuple[str, ...], stack: ExitStack) -> dict[str, ArrayStream]:
    files = {"images": path}
    if match := _IDX_IMAGES.fullmatch(path.name):
        for name in names:
            sibling = re.compile(re.escape(match[1] + name) + r"[-.]idx1.*", re.IGNORECASE)
            if found := sorted(file for file in path.parent.iterdir() if sibling.fullmatch(file.name)):
                files[name] = found[0]
    streams = {}
    for name, source in files.items():
        file = stack.enter_context(limits.open_unpacked(source))
        first, second, kind, axes = file.read(4)
        if first or second:
            raise ValueError
        shape = tuple(np.frombuffer(file.read(4 * axes), ">u4").tolist())
        streams[name] = ArrayStream(source, file, shape, np.dtype(_IDX_TYPES[kind]))
    return streams


def read_arrays(path: Path, request: Request) -> Iterator[Chunk]:
    schema, shape = request.schema, pixels.shape_of(request.schema)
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
        pixels.layout(images.shape, shape, str(path))
        depth = min(images.dtype.itemsize, 2)
        limits.check_rows(path, images.shape[0], shape.height * shape.width * shape.channels * depth)
        step = rows_per_chunk(images.shape)
        for start in range(0, images.shape[0], step):
            size = min(step, images.shape[0] - start)
            chunk = image_chunk(images.take(size), schema, str(path), start)
            chunk.cells = {
                name: as_cells(stream.take(size).reshape(size)) for name, stream in streams.items()
            }
            if request.labelled:
                chunk.labels, chunk.ids = chunk.cells["labels"], chunk.cells[id_name] if ids else None
            yield chunk
        with limits.decoding(path, KIND):
            images.file.read(1)  # Reaching the end verifies the checksum.


def rows_per_chunk(shape: tuple[int, ...]) -> int:
    return max(1, min(CHUNK_ROWS, pixels.CHUNK_VALUES // math.prod(shape[1:])))


def image_chunk(images: Array, schema: Schema, source: str, start: int) -> Chunk:
    height, width, channels, channels_first = pixels.layout(images.shape, schema.image, source)
    images = images.transpose(0, 2, 3, 1) if channels_first else images.reshape(-1, height, width, channels)
    values, clamped = pixels.conformed(images, schema)
    return Chunk(len(values), row_from(start, "image"), images=values, remarks={pixels.CLAMPED: clamped})


def as_cells(column: Array, decimal: str | None = None) -> Cells:
    return column if column.dtype.kind in "iuf" else [as_text(cell, decimal) for cell in column]
