import gzip
import io
import zipfile

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from pydicom import uid

from dpvger import InputError
from dpvger.data import limits
from dpvger.data.images.folders import LOOSE, NOT_AN_IMAGE
from dpvger.data.reading import as_records, read_records, read_unlabelled
from dpvger.studies.schema import Schema
from tests.support.scans import save

PICTURES = np.random.default_rng(0).integers(0, 256, (4, 8, 6), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0], np.uint8)


def schema(channels=1, **changes):
    image = {"height": 8, "width": 6, "channels": channels}
    return Schema(**{"labels": {"normal": 0, "ill": 1}, "image": image, **changes})


def assert_pictures(records, expected=PICTURES, within=0.01):
    levels = records.values / np.iinfo(records.values.dtype).max * 255
    np.testing.assert_allclose(levels[..., 0], expected, atol=within)


def save_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


FORMS = {
    "8 bits": PICTURES,
    "16 bits": PICTURES * np.uint16(257),
    "big-endian": (PICTURES * np.uint16(257)).astype(">u2"),
    "fractions": PICTURES / 255,
    "floats to 255": PICTURES.astype(np.float32),
    "wide integers": PICTURES.astype(np.int64),
    "colour": PICTURES[..., None].repeat(3, 3),
    "channels first": PICTURES[:, None],
    "flat": PICTURES.reshape(4, -1),
    "column-major": np.asfortranarray(PICTURES),
}


@pytest.mark.parametrize("form", FORMS)
def test_npz_and_memory(tmp_path, form):
    np.savez_compressed(tmp_path / "a.npz", train_images=FORMS[form], train_labels=LABELS[:, None])
    for reading in (read_records(tmp_path / "a.npz", schema()), as_records(schema(), FORMS[form], LABELS)):
        assert_pictures(reading.records)
        assert reading.records.labels.tolist() == LABELS.tolist()
        assert not reading.tally


def test_tensors_and_lists_of_mixed_sizes():
    assert_pictures(as_records(schema(), torch.from_numpy(PICTURES)).records)
    mixed = [PICTURES[0], Image.new("RGB", (50, 31), (90, 90, 90))]
    assert_pictures(as_records(schema(), mixed).records, [PICTURES[0], np.full((8, 6), 90)])
    assert as_records(schema(3), PICTURES).records.values.shape == (4, 8, 6, 3)
    assert as_records(schema(), [], []).records.values.shape == (0, 8, 6, 1)


def test_resizing_agrees_with_pillow():
    large = np.random.default_rng(1).integers(0, 256, (50, 31), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(large).resize((6, 8), Image.Resampling.BILINEAR))
    assert_pictures(as_records(schema(), large[None]).records, expected[None], within=1.01)


def test_one_wild_image_changes_no_other():
    images = np.concatenate([PICTURES / 255, np.full((1, 8, 6), np.nan), np.full((1, 8, 6), 1e300)])
    reading = as_records(schema(), images)
    assert_pictures(reading.records.take(slice(4)))
    assert list(reading.tally.values()) == [2]


def test_npz_ids(tmp_path):
    np.savez(tmp_path / "a.npz", images=PICTURES, labels=LABELS, ids=[7.0, 8, np.nan, 7])
    reading = read_records(tmp_path / "a.npz", schema(patient="patient"))
    assert reading.records.ids.tolist() == ["7", "8", "7"]
    assert reading.dropped == 1
    np.savez(
        tmp_path / "a.npz", images=PICTURES, labels=LABELS, ids=range(4), patient=[1, 1, 2, 2], val_images=[]
    )
    reading = read_records(tmp_path / "a.npz", schema(patient="patient"))
    assert reading.records.ids.tolist() == ["1", "1", "2", "2"]
    assert list(reading.tally) == ["skipped: a val part, which is never learned from"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    for part, rows in (("train", slice(3)), ("t10k", slice(3, 4))):
        save_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", PICTURES[rows])
        save_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", LABELS[rows])
    save_idx(tmp_path / "train-ids-idx1-ubyte", np.uint8([5, 6, 7]))
    for source in (tmp_path, tmp_path / f"train-images-idx3-ubyte{suffix}"):
        records = read_records(source, schema(id="id")).records
        assert_pictures(records, PICTURES[:3])
        assert (records.labels.tolist(), records.ids.tolist()) == ([0, 1, 1], ["5", "6", "7"])
    assert_pictures(read_unlabelled(tmp_path, schema()).records, PICTURES[3:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PICTURES.astype(object), "labels": LABELS}, "`images` holds Python objects"),
        ({"images": PICTURES, "labels": LABELS.astype(object)}, "`labels` holds Python objects"),
        ({"images": PICTURES, "labels": LABELS[:3]}, "one value per image"),
        ({"images": PICTURES}, "has no `labels`"),
        ({"images": PICTURES[0], "labels": PICTURES[0, :, 0]}, "the images have shape"),
        ({"x": PICTURES}, "neither `train_images` nor `images`"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=rf"a\.npz: .*{message}"):
        read_records(tmp_path / "a.npz", schema())


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**6, 99, 99), "limit of 4,096 MiB"), ((1, 9000, 9000), "8,192 pixels"), ((4, 8, 6), "cut short")],
)
def test_a_declared_size_is_checked_before_anything_is_read(tmp_path, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(InputError, match=message):
        read_unlabelled(tmp_path / "a.npz", schema())


def test_a_folder_of_mixed_formats(tmp_path):
    wide = PICTURES * np.uint16(257)
    save(tmp_path / "Normal/a.png", PICTURES[0])
    save(tmp_path / "ill/b.png", wide[1])
    save(tmp_path / "1/c", 65535 - wide[2], PhotometricInterpretation="MONOCHROME1")
    save(tmp_path / "Normal/d.dcm", PICTURES[3][..., None].repeat(3, 2))
    save(tmp_path / "ill/e.jpg", np.full((40, 30, 3), 90, np.uint8))
    (tmp_path / "ill/.DS_Store").write_text("")
    (tmp_path / "ill/loop").symlink_to(tmp_path)
    reading = read_records(tmp_path, schema(id="file"))
    assert_pictures(reading.records, [*PICTURES, np.full((8, 6), 90)])
    assert reading.records.labels.tolist() == [0, 1, 1, 0, 1]
    assert reading.records.ids.tolist() == list("abcde")
    assert not reading.tally


def test_dicom_with_empty_tags_or_no_preamble_or_deflated(tmp_path):
    save(tmp_path / "a.dcm", PICTURES[0], RescaleSlope=None, RescaleIntercept=None)
    (tmp_path / "b.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[132:])
    file = pydicom.dcmread(tmp_path / "a.dcm")
    file.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    file.save_as(tmp_path / "c.dcm")
    (tmp_path / "d.tif").write_text("")
    reading = read_unlabelled(tmp_path, schema())
    assert_pictures(reading.records.take(reading.rows), PICTURES[[0, 0, 0]])
    assert reading.places == {"dropped: corrupt image": [str(tmp_path / "d.tif")]}


def test_an_image_whose_tags_contradict_each_other_spoils_no_other(tmp_path):
    save(tmp_path / "a.dcm", PICTURES[0])
    file = pydicom.dcmread(tmp_path / "a.dcm")
    file.PhotometricInterpretation, file.SamplesPerPixel, file.PlanarConfiguration = "PALETTE COLOR", 3, 0
    file.PixelData *= 3
    for colour in ("Red", "Green", "Blue"):
        file.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        file.add_new(f"{colour}PaletteColorLookupTableData", "OW", bytes(512))
    file.save_as(tmp_path / "b.dcm")
    reading = read_unlabelled(tmp_path, schema())
    assert (reading.rows.tolist(), reading.tally) == ([0], {"dropped: corrupt image": 1})


def test_a_deeper_tree_is_counted(tmp_path):
    save(tmp_path / "ill/2021/p1/a.png", PICTURES[0])
    assert "first sub-folder" in next(iter(read_records(tmp_path, schema(patient="patient")).tally))


def test_dicom_values_are_rescaled_and_windowed(tmp_path):
    stored = PICTURES[0].astype(np.int16) + 1000
    save(
        tmp_path / "a.dcm",
        stored,
        RescaleSlope=2,
        RescaleIntercept=-2000,
        WindowCenter=255.5,
        WindowWidth=511,
    )
    assert_pictures(read_unlabelled(tmp_path / "a.dcm", schema()).records, PICTURES[:1])
    assert_pictures(
        read_unlabelled(tmp_path / "a.dcm", schema(pixel_range=[0, 1020])).records, PICTURES[:1] / 2
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"patient": "PatientID"}, ["7"]),
        ({"patient": "folder"}, ["p1", "p1"]),
        ({"patient": "patient_nbr"}, ["p1", "p1"]),
        ({"patient": "file", "id_pattern": r"person(\d+)_"}, ["3", "3", "4"]),
        ({"id": "record"}, ["p1/person3_a", "p1/person3_b", "person4_a"]),
    ],
)
def test_ids_in_folders(tmp_path, keys, expected):
    save(tmp_path / "ill/p1/person3_a.dcm", PICTURES[0], PatientID="007")
    save(tmp_path / "normal/p1/person3_b.png", PICTURES[1])
    save(tmp_path / "normal/person4_a.png", PICTURES[2])
    reading = read_records(tmp_path, schema(**keys))
    assert reading.records.ids.tolist() == expected
    assert reading.dropped == 3 - len(expected)


def test_bad_images_are_dropped_alone_and_named_outside_the_tally(tmp_path):
    save(tmp_path / "ill/good.png", PICTURES[0])
    (tmp_path / "ill/SECRET.png").write_bytes((tmp_path / "ill/good.png").read_bytes()[:60])
    (tmp_path / "ill/notes.txt").write_text("SECRET")
    Image.new("1", (9000, 2)).save(tmp_path / "ill/wide.png")
    save(tmp_path / "ill/film.dcm", PICTURES)
    save(tmp_path / "SECRET/a.png", PICTURES[0])
    reading = read_records(tmp_path, schema())
    assert_pictures(reading.records, PICTURES[:1])
    assert (reading.dropped, len(reading.tally)) == (4, 5)
    assert reading.places["dropped: corrupt image"] == [str(tmp_path / "ill/SECRET.png")]
    assert "SECRET" not in repr(reading)


@pytest.mark.parametrize("kind", [np.int16, np.int32, np.uint32, np.float32])
def test_a_value_has_one_grey_level_whatever_the_brightest_pixel(kind):
    images = np.full((2, 8, 6), 200, kind)
    images[:, 0, 0] = 500, 520
    reading = as_records(schema(), images)
    assert (reading.records.values[:, 1, 1, 0] // 257).tolist() == [200, 200]
    assert "data.pixel_range" in next(iter(reading.tally))


def test_one_hot_labels_are_read_row_by_row(tmp_path):
    np.savez(tmp_path / "a.npz", images=PICTURES, labels=[[1, 0], [0, 1], [1, 1], [0.5, 0.5]])
    reading = read_records(tmp_path / "a.npz", schema())
    assert (reading.records.labels.tolist(), reading.tally) == ([0, 1], {"dropped: no label": 2})


@pytest.mark.parametrize(
    ("train", "other", "part"),
    [("train", "valid", "val"), ("Training", "validation", "val"), ("train_set", "Testing", "test")],
)
def test_other_names_of_parts(tmp_path, train, other, part):
    save(tmp_path / "a" / train / "ill/a.png", PICTURES[0])
    save(tmp_path / "a" / other / "ill/b.png", PICTURES[1])
    arrays = {f"{train}_images": PICTURES[:1], f"{train}_labels": [1], f"{other}_images": PICTURES}
    np.savez(tmp_path / "a.npz", **arrays, train_aug_images=PICTURES)
    for source in ("a", "a.npz"):
        reading = read_records(tmp_path / source, schema())
        assert_pictures(reading.records, PICTURES[:1])
        assert reading.tally == {f"skipped: a {part} part, which is never learned from": 1}


def test_a_label_may_be_named_like_a_part(tmp_path):
    for at, name in enumerate(["bus/a.png", "train/b.png", "train/p1/c.png", "train/bus/d.png"]):
        save(tmp_path / name, PICTURES[at])
    records = read_records(tmp_path, schema(labels=["bus", "train"], id="file")).records
    assert (records.ids.tolist(), records.labels.tolist()) == (["a", "b", "d", "p1/c"], [0, 1, 0, 1])


def test_loose_images_take_their_labels_from_a_list_whose_lines_stand_alone(tmp_path):
    for at, name in enumerate("abcd"):
        save(tmp_path / f"{name}.png", PICTURES[at])
    (tmp_path / "labels.csv").write_text(
        '\ufeffLabel;File name\r\nnormal;a.png\r\n"ill;b.png\r\nill;c.png\r\n'
    )
    (tmp_path / "README.txt").write_text("About")
    reading = read_records(tmp_path, schema())
    assert_pictures(reading.records, PICTURES[[0, 2]])
    assert reading.records.labels.tolist() == [0, 1]
    assert reading.tally == {f"dropped: {LOOSE}": 2, f"skipped: {NOT_AN_IMAGE}": 1}


def test_streamed_images_may_exceed_the_size_limit_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.SIZES, "binary", (100, 100))
    np.savez(tmp_path / "a.npz", images=PICTURES, labels=LABELS)
    assert_pictures(read_records(tmp_path / "a.npz", schema()).records)
