"""Adding one record to an export changes no other: in the reader, and through a real site's inbox."""

import os
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from dpvger.data import limits
from dpvger.data.reading import read_records
from dpvger.studies.schema import Schema
from tests.support.rig import STUDY
from tests.support.scans import save

DATA = {"labels": ["normal", "ill", "train"], "image": {"height": 4, "width": 4, "channels": 1}}
NOT_UTF8 = os.fsdecode(b"M\xfcller")
FOLDERS = [
    "normal",
    "ill",
    "train",
    "Training",
    "test",
    "valid",
    "other",
    "P51~",
    "x.tmp",
    "x.part",
    ".x",
    "~$x",
]
FOLDERS += ["NA", "1.2E+17", "labels.csv", " ", "x" * 255, NOT_UTF8, NOT_UTF8 * 20]
NAMES = [
    "x.png",
    "x.dcm",
    "x.tif",
    "x.nii.gz",
    "x",
    "x.dcm~",
    "x.png.part",
    "x-images-idx3.png",
    f"{NOT_UTF8}.png",
]
KINDS = [np.uint8, np.uint16, "colour", "large", "cut short", "scrambled", "empty"]


def export(folder, rng):
    """Six patients, in any mixture of the layouts."""
    top = rng.choice([[""], ["train"], ["", "train"]])
    for at in range(6):
        path = folder / rng.choice(top) / DATA["labels"][at % 2] / f"p{at}" / f"{at}.dcm"
        save(path, np.random.default_rng(at).integers(0, 256, (5, 7), np.uint8), PatientID=f"p{at}")


def add_record(path, kind, rng):
    shape = {"colour": (4, 4, 3), "large": (2, 9000)}.get(kind, (9, 5))
    picture = (
        np.random.default_rng(9).integers(0, 1 << 16, shape).astype(kind if kind is np.uint16 else np.uint8)
    )
    save(path, picture, PatientID=rng.choice(["", "NA", "new"]))
    data = path.read_bytes()
    middle = len(data) // 2
    spoilt = {"cut short": data[:middle], "scrambled": data[:middle] + rng.randbytes(middle), "empty": b""}
    path.write_bytes(spoilt.get(kind, data))


def as_set(values, labels, ids):
    wide = values.astype(np.uint16) * np.uint16(257 if values.dtype == np.uint8 else 1)
    return {(str(id), label, image.tobytes()) for id, label, image in zip(ids, labels, wide, strict=True)}


def read(folder, schema):
    records = read_records(folder, schema).records.first_per_id()
    return as_set(records.values, records.labels, records.ids)


@pytest.mark.parametrize("key", [{"patient": "folder"}, {"patient": "PatientID"}, {"id": "file"}])
def test_in_the_reader(tmp_path, key):
    schema, rng, added = Schema(**DATA, **key), random.Random(str(key)), 0
    for trial in range(4):
        export(base := tmp_path / str(trial), rng)
        before = read(base, schema)
        assert len(before) == 6
        for _ in range(12):
            parts = [rng.choice(FOLDERS[: rng.choice([3, 6, None])]) for _ in range(rng.randrange(4))]
            add_record(extra := base.joinpath(*parts, rng.choice(NAMES)), rng.choice(KINDS), rng)
            after = read(base, schema)
            assert before <= after, parts
            assert len(after - before) <= 1
            added += len(after - before)
            extra.unlink()
    assert added


def test_the_limit_on_records_takes_no_account_of_their_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 7 * 16)
    export(tmp_path, rng := random.Random(0))
    add_record(tmp_path / "ill/new/x.png", np.uint16, rng)
    assert len(read(tmp_path, Schema(**DATA, patient="folder"))) == 7


def test_a_folder_that_cannot_be_listed_is_dropped_alone(tmp_path, monkeypatch):
    export(tmp_path, rng := random.Random(0))
    add_record(tmp_path / "ill/locked/x.png", np.uint8, rng)
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listdir(path / "no" if path.name == "locked" else path))
    reading = read_records(tmp_path, Schema(**DATA, patient="folder"))
    assert (len(reading.records), reading.dropped) == (6, 1)


def bury(folder):
    """Deeper than Python's stack, and than the longest path."""
    descriptor = os.open(folder, os.O_RDONLY)
    for _ in range(1100):
        os.mkdir("abcd", dir_fd=descriptor)
        descriptor, above = os.open("abcd", os.O_RDONLY, dir_fd=descriptor), descriptor
        os.close(above)
    os.close(descriptor)


@pytest.mark.slow
def test_through_the_inbox(tmp_path, ward_with, monkeypatch):
    study = {**STUDY, "encoder": "pixels", "data": {**DATA, "patient": "folder"}}
    monkeypatch.setattr("tests.support.ward.STUDY", study)
    ward, rng, seen = ward_with(), random.Random(1), set()
    export(base := tmp_path / "base", random.Random(1))

    def stored(extra=None, kind=np.uint8, deep=False):
        shutil.copytree(base, folder := tmp_path / "export")
        if extra:
            add_record(folder / extra, kind, rng)
        if deep:
            bury((folder / extra).parent)
        arrived = folder.rename(ward.folder / "inbox" / "export")
        ward.until(lambda: not arrived.exists())
        [file] = set(ward.files()) - seen
        seen.add(file)
        arrays = load_file(file)
        return as_set(arrays["values"], arrays["labels"], arrays["ids"])

    before = stored()
    assert len(before) == 6
    for extra in ("ill/P51~/x.png", "train/new/x.png", f"ill/{NOT_UTF8}/x.dcm"):
        assert before < stored(extra, np.uint16)
    assert before < stored("ill/new/x.png", deep=True)
    for name in NAMES[2::2]:
        assert before <= stored(f"{rng.choice(FOLDERS[:6])}/{rng.choice(FOLDERS)}/{name}", rng.choice(KINDS))
