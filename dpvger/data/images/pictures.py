"""One PNG, JPEG or DICOM file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dpvger.base.files import Array
from dpvger.data import limits

SUFFIXES = {".png", ".jpg", ".jpeg", ".dcm", ".dicom"}
CORRUPT = "corrupt image"
TOO_LARGE = f"image over the limit of {limits.MAX_SIDE:,} pixels a side or {limits.MAX_IMAGE_BYTES >> 20} MiB"
SEVERAL_FRAMES = "DICOM file with several frames; export one frame per file"
COMPRESSED = "DICOM compression that cannot be decoded; export it uncompressed, or install pylibjpeg[all]"


class Unusable(Exception):
    """Its text is one of the causes above."""


@dataclass(frozen=True, repr=False)
class Picture:
    """`pixels` is (height, width, channels). `span` holds the values of black and white, if the file says."""

    pixels: Array
    span: tuple[float, float] | None = None
    tags: Any = None

    def tag(self, keyword: str) -> str:
        try:
            with _quietly():
                return str(self.tags.get(keyword) or "")
        except Exception:
            return ""


def is_picture(path: Path) -> bool:
    """DICOM files often have no suffix."""
    try:
        return path.suffix.lower() in SUFFIXES or _is_dicom(path)
    except OSError:
        return False


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"


def open_picture(path: Path, pixel_range: tuple[float, float] | None = None) -> Picture:
    try:
        if path.stat().st_size > limits.MAX_IMAGE_BYTES:
            raise Unusable(TOO_LARGE)
        with _quietly():
            dicom = _is_dicom(path) or path.suffix.lower() in (".dcm", ".dicom")
            return _dicom(path, pixel_range) if dicom else _png_or_jpeg(path)
    except Unusable:
        raise
    except Image.DecompressionBombError:
        raise Unusable(TOO_LARGE) from None
    except Exception:
        raise Unusable(CORRUPT) from None


@contextmanager
def _quietly() -> Iterator[None]:
    """pydicom's warnings and log lines quote the tags that it finds invalid."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _png_or_jpeg(path: Path) -> Picture:
    with Image.open(path, formats=("PNG", "JPEG")) as file:
        if max(file.size) > limits.MAX_SIDE:
            raise Unusable(TOO_LARGE)
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):
        return Picture(np.atleast_3d(np.asarray(image).astype(np.uint16)))
    return Picture(np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))))


def _tags(path: Path) -> Any:
    import pydicom
    from pydicom import pixels, uid

    # A deflated file states no unpacked size, and pydicom would inflate all of it.
    if uid.DeflatedExplicitVRLittleEndian.encode() in path.read_bytes():
        raise Unusable(COMPRESSED)
    tags = pydicom.dcmread(path, force=True)
    tags.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    if not pixels.get_decoder(tags.file_meta.TransferSyntaxUID).is_available:
        raise Unusable(COMPRESSED)
    for name, neutral in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if tags.get(name) is None:
            setattr(tags, name, neutral)
    return tags


def _dicom(path: Path, pixel_range: tuple[float, float] | None) -> Picture:
    from pydicom import pixels

    tags = _tags(path)
    if max(tags.Rows, tags.Columns) > limits.MAX_SIDE:
        raise Unusable(TOO_LARGE)
    if int(tags.get("NumberOfFrames") or 1) > 1:
        raise Unusable(SEVERAL_FRAMES)
    stored = pixels.pixel_array(tags, index=0)
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, tags)
        return Picture(colours, (0, np.iinfo(colours.dtype).max), tags)
    low = -(1 << tags.BitsStored - 1) if tags.PixelRepresentation else 0
    ends = np.array([low, low + (1 << tags.BitsStored) - 1])
    if stored.ndim == 3:
        return Picture(stored, (ends[0], ends[1]), tags)
    span = (pixel_range if tags.BitsStored > 8 else None) or _window(tags)
    black, white = span or sorted(pixels.apply_modality_lut(ends, tags))
    # A window is meant to cut off what lies outside it, so that is not counted as clamping.
    values = pixels.apply_modality_lut(stored, tags)
    values = values.clip(black, white) if span else values
    inverted = tags.PhotometricInterpretation == "MONOCHROME1"
    return Picture(np.atleast_3d(values), (white, black) if inverted else (black, white), tags)


def _window(tags: Any) -> tuple[float, float] | None:
    if tags.get("WindowCenter") is None or tags.get("WindowWidth") is None:
        return None
    centre, width = (float(np.ravel(tags.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None
