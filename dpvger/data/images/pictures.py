"""One image file, as a viewer shows it. pydicom is slow to import, so it is loaded where it is used."""

import logging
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
    with guarded():
        if (unread := path.name.lower().endswith(_UNREAD)) or path.stat().st_size > MAX_IMAGE_BYTES:
            raise Unusable(UNREAD if unread else TOO_LARGE)
        return _dicom(path, pixel_range) if _is_dicom(path) else Picture(np.atleast_3d(_decoded(path)))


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
