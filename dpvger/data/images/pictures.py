"""One image file, as a viewer shows it."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from dpvger.base.files import Array
from dpvger.data.limits import MAX_IMAGE_BYTES, MAX_SIDE

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".dcm", ".dicom")
CORRUPT = "corrupt image"
TOO_LARGE = f"image over the limit of {MAX_SIDE:,} pixels a side or {MAX_IMAGE_BYTES >> 20} MiB"
SEVERAL_FRAMES = "DICOM or TIFF file with several frames; export one frame per file"
NO_PIXELS = "DICOM file without an image, such as a report, or one cut short"
NO_DECODER = "12-bit JPEG or other DICOM compression that needs a decoder; install pylibjpeg[all]"
UNREAD = "NIfTI, NRRD, MetaImage, HEIC, JP2, PGM or SVS file; convert it, or one slice, to PNG or DICOM"
_UNREAD = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".heic", ".jp2", ".pgm", ".svs")
Span = tuple[float, float]


class Unusable(Exception):
    """Its text is a cause, and quotes nothing."""


@dataclass(frozen=True, repr=False)
class Picture:
    """`pixels` is (height, width, channels). `span` holds the values of black and white, if the file says."""

    pixels: Array
    span: Span | None = None
    tags: Any = None


def is_picture(path: Path) -> bool:
    """DICOM files often have no suffix. What cannot be opened may be one, and is counted as dropped."""
    try:
        return path.name.lower().endswith(SUFFIXES + _UNREAD) or _is_dicom(path)
    except OSError:
        return True


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom")


def open_picture(path: Path, pixel_range: Span | None = None) -> Picture:
    from dpvger.data.images.dicom import read_dicom  # pydicom is slow to import.

    with guarded():
        if (unread := path.name.lower().endswith(_UNREAD)) or path.stat().st_size > MAX_IMAGE_BYTES:
            raise Unusable(UNREAD if unread else TOO_LARGE)
        return read_dicom(path, pixel_range) if _is_dicom(path) else Picture(np.atleast_3d(_decoded(path)))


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
