"""A folder per label of PNG, JPEG or DICOM files."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dpvger.base import stopping
from dpvger.data import limits
from dpvger.data.cells import read_labels
from dpvger.data.chunks import Chunk, Request, nothing_but, other_parts
from dpvger.data.images import pixels
from dpvger.data.images.pictures import CORRUPT, SUFFIXES, Picture, Unusable, is_picture, open_picture
from dpvger.errors import InputError
from dpvger.studies.schema import Schema

FILE = "file"
NOT_AN_IMAGE = "not a PNG, JPEG or DICOM file"
DEEP = "lies deeper than LABEL/PATIENT/; the first sub-folder was taken as the id"
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "dicomdir"}


def files_under(folder: Path) -> list[Path]:
    """Relative paths in order, without hidden files and what systems and editors leave behind."""

    def unreadable(error: OSError) -> None:
        raise InputError(f"{folder}: part of it cannot be read ({error.strerror}). Check its permissions.")

    def wanted(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real, here = Path(parent).resolve(), Path(parent).relative_to(folder)
        above = {real, *real.parents, *((folder / step).resolve() for step in here.parents)}
        folders[:] = [name for name in folders if wanted(name) and (real / name).resolve() not in above]
        found += [here / name for name in names if wanted(name) and (real / name).is_file()]
        limits.check_rows(folder, len(found))
    return sorted(found, key=lambda file: file.parts)


def parts_of(folder: Path) -> dict[str, Path]:
    """The sub-folders named train, val and test."""
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    return {
        it.name.lower(): it for it in children if it.name.lower() in ("train", "val", "test") and it.is_dir()
    }


def listing(path: Path, part: str) -> tuple[Path, list[Path]]:
    """The folder that holds the images of `part`, and its files."""
    if not path.is_dir():
        return path.parent, [Path(path.name)]
    root = parts_of(path).get(part, path)
    return root, files_under(root)


def read_folder(path: Path, request: Request) -> Iterator[Chunk]:
    shape = pixels.shape_of(request.schema)
    if not path.is_dir() and (request.labelled or not is_picture(path)):
        raise InputError(
            f"{path}: the study is of images. Give an .npz, IDX files, or a folder that has a sub-folder "
            "of PNG, JPEG or DICOM files for each label."
        )
    if request.extra:
        raise InputError(f"{path}: a folder of images has no column {request.extra[0]!r}. Use an .npz.")
    root, files = listing(path, request.part)
    if request.labelled:
        # A patient's first image should not depend on how the labels are spelt.
        files.sort(key=lambda file: file.parts[1:])
        yield other_parts(request, parts_of(path) if root != path else ())
    else:
        others = {file for file in files if not is_picture(root / file)}
        yield nothing_but({NOT_AN_IMAGE: [str(root / file) for file in sorted(others)]})
        files = [file for file in files if file not in others]
    size = shape.height * shape.width * shape.channels
    limits.check_rows(path, len(files), size)
    for start in range(0, len(files), step := pixels.CHUNK_VALUES // size):
        yield _chunk(root, files[start : start + step], request)


def _chunk(root: Path, files: list[Path], request: Request) -> Chunk:
    schema, shape = request.schema, pixels.shape_of(request.schema)
    images = np.zeros((len(files), shape.height, shape.width, shape.channels), np.uint16)
    faults, clamped, ids = np.full(len(files), "", object), np.zeros(len(files), bool), [""] * len(files)
    for row, file in enumerate(files):
        stopping.check()
        try:
            if not is_picture(root / file):
                raise Unusable(NOT_AN_IMAGE)
            picture = open_picture(root / file, schema.pixel_range)
            values, outside = pixels.conformed(picture.pixels[None], schema, picture.span)
            images[row] = values[0] * np.uint16(257 if values.dtype == np.uint8 else 1)
            clamped[row], ids[row] = outside[0], _id(file, picture, schema)
        except Exception as error:  # Tags can contradict each other in any way, and spoil one image only.
            faults[row] = str(error) if isinstance(error, Unusable) else CORRUPT
    labels = [file.parts[0] if len(file.parts) > 1 else root.name for file in files]
    return Chunk(
        len(files),
        lambda row: str(root / files[row]),
        {FILE: [file.as_posix() for file in files]},
        images=images if (images % 257).any() else (images // 257).astype(np.uint8),
        labels=labels if request.labelled else None,
        ids=ids if request.labelled and schema.identifier else None,
        faults={cause: faults == cause for cause in set(faults) - {""}},
        remarks={
            pixels.CLAMPED: clamped,
            DEEP: np.array([_by_folder(schema) and len(it.parts) > 3 for it in files]),
        },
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
    return _id(file if labelled.any() else "label" / file, Picture(np.zeros(0)), schema)


def _id(file: Path, picture: Picture, schema: Schema) -> str:
    """No id holds the label's folder, or an image that is moved to another label would count twice.

    A patient's id falls back on the file's name only through a pattern, or each image would be a patient.
    """
    name = schema.identifier
    if name is None:
        return ""
    if _is_dicom_keyword(name):
        return picture.tag(name)
    below = Path(*file.parts[1:] or file.parts)
    below = below.with_suffix("") if below.suffix[1:].isalpha() else below
    if _by_folder(schema):
        return below.parts[0] if len(below.parts) > 1 or schema.id_pattern else ""
    return below.name if schema.patient else below.as_posix()


def _by_folder(schema: Schema) -> bool:
    name = schema.identifier
    if name in (None, FILE) or _is_dicom_keyword(name or ""):
        return False
    return name == "folder" or bool(schema.patient)


def _is_dicom_keyword(name: str) -> bool:
    if not name[:1].isupper():
        return False
    from pydicom.datadict import tag_for_keyword

    return tag_for_keyword(name) is not None
