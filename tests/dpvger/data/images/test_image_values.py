"""Each kind of image file gives the grey levels that a viewer shows."""

import struct
import zlib

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from dpvger.data.images import folders
from dpvger.data.reading import read_unlabelled
from dpvger.studies.schema import Schema
from tests.support.scans import item, save

RAMP = [0, 85, 170, 255]
TWELVE_BITS = [0, 1365, 2730, 4095]
CT, SOFT_TISSUE = [864, 1024, 1144, 1264], [0, 102, 179, 255]
RESCALE = {"PixelValueTransformationSequence": item(RescaleSlope=1, RescaleIntercept=-1024)}
WINDOW = {"FrameVOILUTSequence": item(WindowCenter=40, WindowWidth=400)}


def rows(row, kind=np.uint16):
    return np.array([row] * 4, kind)


def table(first, bits, entries):
    [found] = item()
    found.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    found.add_new("LUTData", "US", entries)
    return [found]


def read(path, channels=1, **keys):
    image = {"height": 4, "width": 4, "channels": channels}
    return read_unlabelled(path, Schema(labels=["normal", "ill"], image=image, **keys))


def assert_shown(path, expected, **keys):
    reading = read(path, **keys)
    values = reading.records.values
    assert not reading.tally
    np.testing.assert_allclose(values[0, 0].squeeze() / np.iinfo(values.dtype).max * 255, expected, atol=1)


DICOM = {
    "shared groups": (rows(CT), {"SharedFunctionalGroupsSequence": item(**RESCALE, **WINDOW)}, SOFT_TISSUE),
    "per-frame groups": (
        rows(CT),
        {
            "SharedFunctionalGroupsSequence": item(**WINDOW),
            "PerFrameFunctionalGroupsSequence": item(**RESCALE),
        },
        SOFT_TISSUE,
    ),
    "several windows, signed": (
        rows([-160, 0, 120, 240], np.int16),
        {"WindowCenter": [40, 900], "WindowWidth": [400, 10]},
        SOFT_TISSUE,
    ),
    "sigmoid": (
        rows([0, 50, 150, 200]),
        {"WindowCenter": 100, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"},
        [30, 69, 186, 225],
    ),
    "exact": (
        rows([0, 200, 600, 1000]),
        {"RescaleSlope": 0.001, "WindowCenter": 0.5, "WindowWidth": 1, "VOILUTFunction": "LINEAR_EXACT"},
        [0, 51, 153, 255],
    ),
    "window of no width": (rows(RAMP, np.uint8), {"WindowCenter": 0, "WindowWidth": 0}, RAMP),
    "VOI table": (
        rows([5, 1001, 1002, 4000]),
        {"VOILUTSequence": table(1000, 16, [0, 39321, 52428, 65535]), "WindowCenter": 9, "WindowWidth": 9},
        [0, 153, 204, 255],
    ),
    "long VOI table of 8 bits, after a rescale": (
        rows([0, 340, 680, 3000]),
        {"RescaleIntercept": -500, "VOILUTSequence": table(-500, 8, [at // 4 for at in range(1024)])},
        RAMP,
    ),
    "modality table, then a window": (
        rows([0, 1, 2, 3], np.uint8),
        {"ModalityLUTSequence": table(0, 16, CT), "WindowCenter": 1064, "WindowWidth": 400},
        SOFT_TISSUE,
    ),
    "inverse": (rows([0, 10, 20, 30], np.uint8), {"PresentationLUTShape": "INVERSE"}, [255, 245, 235, 225]),
    "inverted once": (
        rows(RAMP, np.uint8),
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
        RAMP[::-1],
    ),
    "inverted window": (
        rows(CT),
        {"PhotometricInterpretation": "MONOCHROME1", "WindowCenter": 1064, "WindowWidth": 400},
        [255 - level for level in SOFT_TISSUE],
    ),
    "presentation table": (
        rows([10, 20, 30, 40], np.uint8),
        {"PresentationLUTSequence": table(0, 12, [min(4095, 32 * at) for at in range(256)])},
        [20, 40, 60, 80],
    ),
    "YBR": (
        rows([[level, 128, 128] for level in RAMP], np.uint8),
        {"PhotometricInterpretation": "YBR_FULL"},
        RAMP,
    ),
    "deflated": (rows(RAMP, np.uint8), {"syntax": uid.DeflatedExplicitVRLittleEndian}, RAMP),
}


@pytest.mark.parametrize("kind", DICOM)
def test_dicom(tmp_path, kind):
    stored, tags, expected = DICOM[kind]
    save(tmp_path / "a.dcm", stored, **tags)
    assert_shown(tmp_path, expected)


def test_the_study_s_range_follows_the_rescale_and_replaces_the_window(tmp_path):
    groups = item(**RESCALE, FrameVOILUTSequence=item(WindowCenter=0, WindowWidth=9))
    save(tmp_path / "a.dcm", rows(CT), SharedFunctionalGroupsSequence=groups)
    assert_shown(tmp_path, SOFT_TISSUE, pixel_range=[-160, 240])


@pytest.mark.parametrize(("name", "kind"), [("FloatPixelData", "<f4"), ("DoubleFloatPixelData", "<f8")])
def test_floating_point_dicom(tmp_path, name, kind):
    data = rows([0, 1, 2, 3], kind)
    save(tmp_path / "a.dcm", rows(RAMP), BitsAllocated=8 * data.itemsize, **{name: data.tobytes()})
    file = pydicom.dcmread(tmp_path / "a.dcm")
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.save_as(tmp_path / "a.dcm")
    assert_shown(tmp_path, RAMP, pixel_range=[0, 3])
    file.WindowCenter, file.WindowWidth = 2, 4
    file.save_as(tmp_path / "a.dcm")
    assert_shown(tmp_path, RAMP)


@pytest.mark.parametrize(("order", "bits"), [("<", 16), (">", 16), ("<", 8)])
def test_palette(tmp_path, order, bits):
    colours = np.array([RAMP, RAMP[::-1], [0] * 4])
    tags = {"syntax": uid.ExplicitVRBigEndian} if order == ">" else {}
    for name, entries in zip(("Red", "Green", "Blue"), colours << bits - 8, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [4, 0, bits]
        tags[f"{name}PaletteColorLookupTableData"] = entries.astype(f"{order}u2").tobytes()
    save(tmp_path / "a.dcm", rows(range(4), np.uint8), PhotometricInterpretation="PALETTE COLOR", **tags)
    assert_shown(tmp_path, colours.T, channels=3)


@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_png_of_16_bits(tmp_path, channels, colour_type):
    line = b"\0" + np.repeat(TWELVE_BITS, channels).astype(">u2").tobytes()
    blocks = [
        b"IHDR" + struct.pack(">IIBB3x", 4, 4, 16, colour_type),
        b"IDAT" + zlib.compress(line * 4),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in blocks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert_shown(tmp_path, RAMP, pixel_range=[0, 4095])


@pytest.mark.parametrize("suffix", [".tif", ".tiff", ".bmp", ".webp", ".gif"])
def test_other_formats(tmp_path, suffix):
    save(tmp_path / f"a{suffix}", rows(RAMP, np.uint8))
    assert_shown(tmp_path, RAMP)


@pytest.mark.parametrize("saving", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
@pytest.mark.parametrize("kind", ["u2", "i2", "f4", "colour"])
def test_deep_tiff(tmp_path, kind, saving):
    picture = rows(TWELVE_BITS)[..., None].repeat(3, 2) if kind == "colour" else rows(TWELVE_BITS, kind)
    tifffile.imwrite(
        tmp_path / "a.tif", picture, photometric="rgb" if kind == "colour" else "minisblack", **saving
    )
    assert_shown(tmp_path, RAMP, pixel_range=[0, 4095])


@pytest.mark.parametrize("picture", [rows(RAMP, np.uint8), rows(RAMP) * np.uint16(257)])
def test_a_tiff_whose_zero_is_white(tmp_path, picture):
    tifffile.imwrite(tmp_path / "a.tif", picture, photometric="miniswhite")
    assert_shown(tmp_path, RAMP[::-1])


def test_what_is_not_read_is_dropped_with_its_true_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_IMAGE_BYTES", 5000)
    page = Image.fromarray(rows(RAMP, np.uint8))
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    (tmp_path / "head.nii.gz").write_bytes(b"")
    save(tmp_path / "bomb.dcm", np.zeros((99, 99), np.uint8), uid.DeflatedExplicitVRLittleEndian)
    save(tmp_path / "jpeg.dcm", rows(RAMP), uid.JPEGExtended12Bit, PixelData=encapsulate([b"\xff\xd8"]))
    report = pydicom.dcmread(tmp_path / "bomb.dcm")
    del report.PixelData
    report.save_as(tmp_path / "report.dcm")
    causes = {
        folders.SEVERAL_FRAMES: "pages.tif",
        folders.UNREAD: "head.nii.gz",
        folders.TOO_LARGE: "bomb.dcm",
        folders.NO_DECODER: "jpeg.dcm",
        folders.NO_PIXELS: "report.dcm",
    }
    assert read(tmp_path).places == {f"dropped: {it}": [str(tmp_path / name)] for it, name in causes.items()}
