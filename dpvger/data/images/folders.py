"""A folder per label of image files. A file's part, label, id and pixels follow from that file alone."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base import stopping
from dpvger.base.disk import UNFINISHED
from dpvger.data import limits
from dpvger.data.cells import Chunk, Request, nothing_but, other_parts, read_labels
from dpvger.data.images import arrays
from dpvger.data.images.pictures import SUFFIXES, Unusable, guarded, is_picture, open_picture
from dpvger.errors import InputError
from dpvger.studies.schema import Schema
from dpvger.studies.spelling import name_key

FILE, LABELS = "file", "labels.csv"
NOT_AN_IMAGE = "not an image file, or named as an unfinished one"
LOOSE = "in no label's sub-folder; give each label one, or add a labels.csv with the columns file and label"
DEEP = "lies deeper than LABEL/PATIENT/; the first sub-folder was taken as the id"
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir"}


def files_under(folder: Path) -> list[Path]:
    """Relative paths in order, without hidden files and clutter. What cannot be listed counts as a file."""
    found, ahead = list[Path](), [(Path(), {it.stat()[1:3] for it in folder.resolve().parents})]
    while ahead:
        here, above = ahead.pop()  # The inodes and devices of the folders above it: a link may lead back.
        try:
            if (folder / here).is_file():
                found.append(here)
            elif (folder / here).is_dir() and (real := (folder / here).stat()[1:3]) not in above:
                names = (name for name in os.listdir(folder / here) if not name.startswith((".", "~$")))
                ahead += [(here / name, above | {real}) for name in names if name.lower() not in _CLUTTER]
        except OSError as error:
            if not here.parts:
                raise InputError(f"{folder}: cannot be read ({error.strerror}). Check its owner.") from None
            found.append(here)
        limits.check_rows(folder, len(found))
    return sorted(found, key=lambda file: file.parts)


def parts_of(folder: Path, schema: Schema) -> dict[str, list[tuple[Path, Path]]]:
    """Each file, and its path within its part; "" stands for the files that belong to none.

    A folder that is named like both a part and a label is a part only for the files in a label inside it.
    """
    found, files = dict[str, list[tuple[Path, Path]]](), files_under(folder)
    names = list({name for file in files for name in file.parts[:-1][:2]})
    labels = {name for name, at in zip(names, read_labels(names, schema, True), strict=True) if at >= 0}
    for file in files:
        first, second, *_ = *file.parts[:-1], "", ""
        part = arrays.part_named(first) if first not in labels or second in labels else ""
        found.setdefault(part, []).append((folder / file, Path(*file.parts[bool(part) :] or [folder.name])))
    return found


def read_folder(path: Path, request: Request) -> Iterator[Chunk]:
    shape = arrays.shape_of(request.schema)
    if not path.is_dir() and (request.labelled or not is_picture(path)):
        raise InputError(
            f"{path}: the study is of images. Give an .npz, IDX files, or a folder that has a sub-folder of "
            "PNG, JPEG, TIFF or DICOM files for each label. Of a NIfTI or other volume, export one slice."
        )
    if request.extra:
        raise InputError(f"{path}: a folder of images has no column {request.extra[0]!r}. Use an .npz.")
    parts = parts_of(path, request.schema)
    files = parts.get(request.part, [])
    if request.part == "train" or (request.labelled and not files):
        files = files + parts.get("", [])
    elif not files:
        files = [(file, file.relative_to(path) if name else it) for name in parts for file, it in parts[name]]
    # A patient's first image should not depend on how the labels are spelt.
    files.sort(key=lambda it: (it[1].parts[request.labelled :], it[0].parts))
    others = {file for file, _ in files if file.name.lower().endswith(UNFINISHED) or not is_picture(file)}
    yield other_parts(request, parts)
    yield nothing_but({NOT_AN_IMAGE: sorted(map(str, others - {path / LABELS}))})
    files, size = [it for it in files if it[0] not in others], shape.height * shape.width * shape.channels
    limits.check_rows(path, len(files), size)
    listed, step = _listed_labels(path / LABELS), arrays.CHUNK_VALUES // size
    yield from (_chunk(files[at : at + step], listed, request) for at in range(0, len(files), step))


def _listed_labels(path: Path) -> dict[str, str]:
    """By file name. Each line is split by itself, so that a stray quote spoils no other."""
    with limits.decoding(path, "a CSV file"):
        lines = path.read_text("utf-8-sig", "surrogateescape").split("\n") if path.is_file() else [""]
    head, *rows = (next(csv.reader([it[:4096]], delimiter=max(",;\t", key=lines[0].count))) for it in lines)
    named = (dict(zip((name_key(it).removesuffix("name") for it in head), row, strict=False)) for row in rows)
    return {row[FILE].strip(): row["label"] for row in named if FILE in row and "label" in row}


def _chunk(files: list[tuple[Path, Path]], listed: dict[str, str], request: Request) -> Chunk:
    schema, shape = request.schema, arrays.shape_of(request.schema)
    images = np.zeros((len(files), shape.height, shape.width, shape.channels), np.uint16)
    faults, clamped, ids = np.full(len(files), "", object), np.zeros(len(files), bool), [""] * len(files)
    labels = [it.parts[0] if it.parent.name else listed.get(it.name, file.parent.name) for file, it in files]
    unknown = request.labelled & (read_labels(labels, schema, by_name=True) < 0)
    for row, (file, within) in enumerate(files):
        stopping.check()
        try:
            with guarded():
                picture = open_picture(file, schema.pixel_range)
                if unknown[row] and not within.parent.name and within.name not in listed:
                    raise Unusable(LOOSE)
                values, outside = arrays.conformed(picture.pixels[None], schema, picture.span)
                images[row] = values[0] * np.uint16(257 if values.dtype == np.uint8 else 1)
                clamped[row], ids[row] = outside[0], _id(within, picture.tags, schema)
        except Unusable as cause:
            faults[row] = str(cause)
    deep = np.array([_by_folder(schema) and len(within.parts) > 3 for _, within in files])
    return Chunk(
        len(files),
        lambda row: str(files[row][0]),
        {FILE: [within.as_posix() for _, within in files]},
        images=images if (images % 257).any() else (images // 257).astype(np.uint8),
        labels=labels if request.labelled else None,
        ids=ids if request.labelled and schema.identifier else None,
        faults={cause: faults == cause for cause in set(faults) - {""}},
        remarks={arrays.CLAMPED: clamped, DEEP: deep},
        labels_by_name=True,
    )


def id_of_file(text: str, schema: Schema) -> str:
    """The id of the image at this path, with or without its label's folder; else empty."""
    file = Path(text.replace("\\", "/"))
    if schema.image is None or file.suffix.lower() not in SUFFIXES:
        return ""
    labelled = read_labels(file.parts[:-1], schema, by_name=True) >= 0
    if file.is_absolute() or (labelled.any() and not labelled[0]):
        raise InputError("The id is a path that starts too high. Give it from the label's folder down.")
    return _id(file if labelled.any() else "label" / file, None, schema)


def _id(file: Path, tags: Any, schema: Schema) -> str:
    """No id holds the label's folder, or an image that is moved to another label would count twice.

    A patient's id falls back on the file's name only through a pattern, or each image would be a patient.
    """
    if _is_tag(name := schema.identifier or FILE):
        return str((tags or {}).get(name) or "")
    below = Path(*file.parts[1:] or file.parts)
    below = below.with_suffix("") if below.suffix[1:].isalpha() else below
    if _by_folder(schema):
        return below.parts[0] if len(below.parts) > 1 or schema.id_pattern else ""
    return below.name if schema.patient else below.as_posix()


def _is_tag(name: str) -> bool:
    from pydicom.datadict import keyword_dict  # Slow to import.

    return name in keyword_dict


def _by_folder(schema: Schema) -> bool:
    name = schema.identifier or FILE
    return name != FILE and not _is_tag(name) and (name == "folder" or bool(schema.patient))
