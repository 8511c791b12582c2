"""A folder per label of image files, each read as a viewer shows it.

A file's part, label, id and pixels follow from that file alone. pydicom is slow to import, so it is
loaded where it is used.
"""

import csv
import logging
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from dpvger.base import stopping
from dpvger.base.disk import UNFINISHED
from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import Chunk, Request, nothing_but, other_parts, read_labels
from dpvger.data.images import arrays
from dpvger.data.images.arrays import SUFFIXES, UNREAD_SUFFIXES, is_dicom, is_picture
from dpvger.data.limits import MAX_IMAGE_BYTES, MAX_SIDE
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
    shape = request.schema.image_shape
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
    schema, shape = request.schema, request.schema.image_shape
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
    from pydicom.datadict import keyword_dict

    return name in keyword_dict


def _by_folder(schema: Schema) -> bool:
    name = schema.identifier or FILE
    return name != FILE and not _is_tag(name) and (name == "folder" or bool(schema.patient))


CORRUPT = "corrupt image"
TOO_LARGE = f"image over the limit of {MAX_SIDE:,} pixels a side or {MAX_IMAGE_BYTES >> 20} MiB"
SEVERAL_FRAMES = "DICOM or TIFF file with several frames; export one frame per file"
NO_PIXELS = "DICOM file without an image, such as a report, or one cut short"
NO_DECODER = "12-bit JPEG or other DICOM compression that needs a decoder; install pylibjpeg[all]"
UNREAD = "NIfTI, NRRD, MetaImage, HEIC, JP2, PGM or SVS file; convert it, or one slice, to PNG or DICOM"
Span = tuple[float, float]


class Unusable(Exception):
    """Its text is a cause, and quotes nothing."""


@dataclass(frozen=True, repr=False)
class Picture:
    """`pixels` is (height, width, channels). `span` holds the values of black and white, if the file says."""

    pixels: Array
    span: Span | None = None
    tags: Any = None


def open_picture(path: Path, pixel_range: Span | None = None) -> Picture:
    with guarded():
        if (unread := path.name.lower().endswith(UNREAD_SUFFIXES)) or path.stat().st_size > MAX_IMAGE_BYTES:
            raise Unusable(UNREAD if unread else TOO_LARGE)
        return _dicom(path, pixel_range) if is_dicom(path) else Picture(np.atleast_3d(_decoded(path)))


@contextmanager
def guarded() -> Iterator[None]:
    """Any failure becomes Unusable. Libraries' errors, warnings and log lines may quote a file's tags."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        causes = {Image.DecompressionBombError: TOO_LARGE, PermissionError: "no permission to read it"}
        raise Unusable(error if isinstance(error, Unusable) else causes.get(type(error), CORRUPT)) from None
    finally:
        logging.disable(before)


def _decoded(path: Path, unpacking: str = "") -> Array:
    """Pillow keeps one byte of 16-bit colour. Unpacked in the opposite order, it gives the other."""
    with cast(Any, Image.open(path, formats=("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"))) as file:
        if max(file.size) > MAX_SIDE:
            raise Unusable(TOO_LARGE)
        if file.format == "TIFF" and file.is_animated:
            raise Unusable(SEVERAL_FRAMES)
        wide = re.search(r"(LA|RGB[AX]?);16([BLN])", str([tile.args for tile in file.tile[:1]]))
        for at, tile in enumerate(file.tile if unpacking else ()):
            arguments = unpacking if file.format == "PNG" else (unpacking, *tile.args[1:])
            file.tile[at] = tile._replace(args=arguments)
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Nor does it invert a 16-bit TIFF whose zero is white.
        return np.asarray(image, np.uint16) ^ np.uint16(65535 * (getattr(file, "tag_v2", {}).get(262) == 0))
    mode = image.mode if image.mode in ("I", "F") else "L" if image.mode in ("1", "L", "LA") else "RGB"
    values = np.asarray(image.convert(mode))
    if not wide or unpacking:
        return values
    low = _decoded(path, "RGBA" if wide[1] == "LA" else f"{wide[1]};16{'L' if wide[2] == 'B' else 'B'}")
    return np.asarray(values * np.uint16(256) + (low[..., 1:2] if wide[1] == "LA" else low))


def _dicom(path: Path, pixel_range: Span | None) -> Picture:
    from pydicom import pixels, uid

    tags = _tags(path)
    if not any(f"{kind}PixelData" in tags for kind in ("", "Float", "DoubleFloat")):
        raise Unusable(NO_PIXELS)
    if max(tags.Rows, tags.Columns) > MAX_SIDE:
        raise Unusable(TOO_LARGE)
    if int(tags.get("NumberOfFrames") or 1) > 1:
        raise Unusable(SEVERAL_FRAMES)
    syntax, bits = tags.file_meta.TransferSyntaxUID, tags.get("BitsStored") or tags.BitsAllocated
    unable = {"pillow"} if syntax == uid.JPEGExtended12Bit and bits > 8 else set()
    if syntax.is_compressed and not set(pixels.get_decoder(syntax).available_plugins) - unable:
        raise Unusable(NO_DECODER)
    stored = pixels.pixel_array(tags, index=0)
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        for colour in () if syntax.is_little_endian else ("Red", "Green", "Blue"):
            if (name := f"{colour}PaletteColorLookupTableData") in tags:  # pydicom would not swap these.
                tags[name].value = np.frombuffer(tags[name].value, ">u2").astype("<u2").tobytes()
        colours = pixels.apply_color_lut(stored, tags)
        padded = tags.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() < 256
        return Picture(colours, (0, 255 if padded else np.iinfo(colours.dtype).max), tags)
    low = -(1 << bits - 1) if stored.dtype.kind == "i" else 0
    ends = (low, 1 if stored.dtype.kind == "f" else low + (1 << bits) - 1)
    span = pixel_range if bits > 8 else None
    return Picture(stored, span or ends, tags) if stored.ndim == 3 else _grey(stored, ends, span, tags)


def _tags(path: Path) -> Any:
    from pydicom import dcmread, filereader, uid

    with path.open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        # A deflated file states no unpacked size, and pydicom would inflate all of it.
        packed = file.read() if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian else b""
        if len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, MAX_IMAGE_BYTES)) == MAX_IMAGE_BYTES:
            raise Unusable(TOO_LARGE)
    tags = dcmread(path, force=True)
    tags.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    for groups in (tags.get(f"{kind}FunctionalGroupsSequence") for kind in ("Shared", "PerFrame")):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence") if groups else ():
            tags.update((groups[0].get(name) or [{}])[0])
    tags.RescaleSlope = tags.get("RescaleSlope") or 1
    tags.RescaleIntercept = tags.get("RescaleIntercept") or 0
    return tags


def _grey(stored: Array, ends: Span, span: Span | None, tags: Any) -> Picture:
    """A range or a window is meant to cut off what lies outside it, so that is not counted as clamping."""
    from pydicom import pixels

    few = stored.itemsize <= 2  # Then each level is mapped once, and the pixels look theirs up.
    levels = np.arange(int(stored.min()), int(stored.max()) + 1) if few else stored.ravel()
    values = pixels.apply_modality_lut(levels, tags)
    if span:
        values = values.clip(*map(float, span))
    elif (shown := _of_interest(values, tags)) is not None:
        values, span = shown, (0, 1)
    black, white = span or sorted(map(float, pixels.apply_modality_lut(np.array(ends), tags)))
    if tags.get("PresentationLUTSequence"):
        # pydicom takes the array's own extremes for black and white, so it is given the true ones.
        values = pixels.apply_presentation_lut(np.append(values.clip(black, white), [black, white]), tags)
        values, black, white = values[:-2], 0, 2 ** tags.PresentationLUTSequence[0].LUTDescriptor[2] - 1
    elif tags.PhotometricInterpretation == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE":
        black, white = white, black
    values = values.astype(np.float32)[stored - levels[0]] if few else values.reshape(stored.shape)
    return Picture(values[..., None], (black, white), tags)


def _of_interest(values: Array, tags: Any) -> Array | None:
    """From 0 to 1, through the file's first VOI table, or else its first window."""
    from pydicom import Dataset, pixels

    if tags.get("VOILUTSequence") and (table := tags.VOILUTSequence[0]).get("LUTData"):
        size, first, bits = table.LUTDescriptor
        table.LUTDescriptor[2] = 16  # pydicom indexes a table in the type of its entries, which can overflow.
        within = values.astype(float).round().clip(first, first + (size or 1 << 16) - 1).astype(np.int32)
        return np.asarray(pixels.apply_voi_lut(within, tags) / (2**bits - 1))
    centre, width = (np.ravel(tags.get(name))[0] for name in ("WindowCenter", "WindowWidth"))
    function = tags.get("VOILUTFunction") or "LINEAR"
    if centre is None or width is None or width <= (1 if function == "LINEAR" else 0):
        return None
    window = Dataset()  # pydicom's windows span the stored range, which for one bit is 0 to 1.
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
    window.WindowCenter, window.WindowWidth, window.VOILUTFunction = float(centre), float(width), function
    return np.asarray(pixels.apply_voi_lut(values, window))
