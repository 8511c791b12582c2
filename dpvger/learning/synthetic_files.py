"""Writes synthetic records as files that their study reads."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from dpvger.base.disk import write_atomically
from dpvger.data.images import folders
from dpvger.errors import InputError
from dpvger.learning.predictions import inert
from dpvger.learning.synthesis import as_frame
from dpvger.studies.records import Records
from dpvger.studies.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame


def check_target(study: Study, out: Path, force: bool) -> None:
    """Synthetic records look like real ones, so no file is taken to be an earlier output."""
    suffix, image = out.suffix.lower(), study.data.image
    if suffix not in (("", ".npz") if image else (".csv", ".txt")):
        wanted = "images. Name an .npz file or a new folder" if image else "a table. Name a .csv file"
        raise InputError(f"{out}: cannot hold {wanted} with --out.")
    if suffix and out.is_file():
        if out.stat().st_size and not force:
            raise InputError(f"{out}: exists. Choose another --out, or replace it with --force.")
    elif out.exists() and (suffix or not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: is in the way. Choose another --out.")


def write_records(study: Study, records: Records, out: Path) -> None:
    """A folder gets PNG files, and a table of their labels."""
    frame = as_frame(study, records)
    try:
        (out.parent if out.suffix else out).mkdir(parents=True, exist_ok=True)
        if not study.data.image:
            write_atomically(out.resolve(), _as_csv(frame))
        elif out.suffix:
            file, labels = io.BytesIO(), np.array(frame["label"], str)
            np.savez_compressed(file, images=np.stack(list(frame["image"])), labels=labels)
            write_atomically(out.resolve(), file.getvalue())
        else:
            frame.insert(0, folders.FILE, [f"{index:07d}.png" for index in range(len(frame))])
            for name, image in zip(frame[folders.FILE], frame.pop("image"), strict=True):
                Image.fromarray(image).save(out / name)
            write_atomically(out / folders.LABELS, _as_csv(frame))
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None


def _as_csv(frame: "DataFrame") -> bytes:
    for name in frame.select_dtypes("category"):
        frame[name] = frame[name].map(inert, na_action="ignore")
    return frame.to_csv(index=False, header=list(map(inert, frame.columns))).encode(errors="replace")
