"""A site's folder on disk, and the records in it: one file per delivery, named by its round of arrival.

Expiry reads names only, so it works with a full disk, a damaged file or a lost ledger.
"""

import os
import re
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpvger.base import files
from dpvger.base.disk import remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.secagg.keys import own_key, participants_of
from dpvger.secagg.share import Participants
from dpvger.studies.records import Records

FORMAT = 1
_NAME = re.compile(r"(\d+)-([0-9a-f]+)\.safetensors")


@dataclass(frozen=True, order=True)
class RecordFile:
    """Sorts by arrival. Two are equal only if the file was not rewritten in between."""

    round: int
    written: int
    delivery: str
    size: int
    path: Path

    @property
    def name(self) -> str:
        return export_name(self.delivery)


def export_name(delivery: str) -> str:
    """What an operator calls an export by. Its file's name may be a patient's."""
    return delivery[:8]


class Store:
    def __init__(self, folder: Path, disk: "Disk | None" = None) -> None:
        self.folder, self._disk = folder / "records", disk or DISK
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def record_files(self) -> list[RecordFile]:
        found = []
        for path in self.folder.iterdir():
            if name := _NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found.append(RecordFile(int(name[1]), status.st_mtime_ns, name[2], status.st_size, path))
        return sorted(found)

    def write(self, round: int, delivery: str, records: Records, digest: str, key_mark: str) -> None:
        """`records.ids` holds hashes under the key that `key_mark` names: no id is stored as it was given."""
        arrays = records.arrays
        if records.ids is not None:
            arrays["ids"] = np.ascontiguousarray(records.ids).view(np.uint8).reshape(-1, 16)
        data = files.pack("records", FORMAT, digest, {"key": key_mark}, arrays)
        self._disk.write(self.folder / f"{round:06d}-{delivery}.safetensors", data, 0o600)

    def rewrite(self, record_file: RecordFile, records: Records, digest: str, key_mark: str) -> None:
        """Keeps the file's place in the order of arrival, which decides each patient's first record."""
        self.write(record_file.round, record_file.delivery, records, digest, key_mark)
        os.utime(record_file.path, ns=(record_file.written, record_file.written))

    def digest_of(self, record_file: RecordFile) -> str:
        """That of the study which the file was written for."""
        return files.unpack(record_file.path.read_bytes(), "records", FORMAT, str(record_file.path)).digest

    def read(self, record_file: RecordFile, digest: str, key_mark: str) -> Records:
        """Refuses ids that another ledger hashed: they would pass for new ones."""
        contents = files.unpack(self._disk.read(record_file.path), "records", FORMAT, str(record_file.path))
        if (contents.digest, contents.header) != (digest, {"key": key_mark}):
            raise InputError(f"{record_file.path}: is of another study or ledger. Deliver its records again.")
        arrays = contents.arrays
        ids = arrays["ids"].reshape(-1).view("V16") if "ids" in arrays else None
        return Records(arrays["values"], arrays["labels"], ids, arrays.get("outcomes"), arrays.get("order"))

    def expire(self, through: int, alone: bool = True) -> None:
        """Deletes what arrived in round `through` or before, and if `alone`, any half-written copy."""
        if alone:
            remove_partial_files(self.folder)
        if overdue := [record_file for record_file in self.record_files() if record_file.round <= through]:
            for record_file in overdue:
                self._disk.remove(record_file.path)
            self._disk.flush(self.folder)


class Disk:
    """All that a running site does to its folder. A trial runs the same site with memory in its place."""

    synchronous = "EXTRA"  # SQLite's word for how far a commit is flushed.

    def open(self, folder: Path) -> Store:
        """Clears what a kill left half written, so the caller holds the folder."""
        remove_partial_files(folder)
        return Store(folder, self)

    def connect(self, path: Path) -> sqlite3.Connection:
        if not path.exists():
            path.touch(0o600)
        return sqlite3.connect(path, timeout=10, isolation_level=None)

    def key(self, folder: Path, study: str, site: str, seed: int | None) -> str:
        """The site's own private key for its shares, which is made on first use."""
        return own_key(folder, study, site, seed)

    def keys(self, folder: Path, study: str, site: str, seed: int | None) -> tuple[Participants, str]:
        """The public keys of all who take part in the secure sum, and that key."""
        key = self.key(folder, study, site, seed)
        return participants_of(folder, site, key), key

    def has(self, path: Path) -> bool:
        return path.exists()

    def read(self, path: Path, most: int = -1) -> bytes:
        with path.open("rb") as file:
            return file.read(most)

    def write(self, path: Path, data: bytes, mode: int = 0o666) -> None:
        write_atomically(path, data, mode)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def flush(self, folder: Path) -> None:
        sync_folder(folder)


DISK = Disk()


def as_ids(hashes: list[bytes]) -> Array:
    """Hashes as `Records.ids`; `tolist` gives them back."""
    return np.frombuffer(b"".join(hashes), "V16")


def without(records: Records, hashes: set[bytes]) -> Records:
    if records.ids is None or not hashes:
        return records
    return records.take(np.array([each not in hashes for each in records.ids.tolist()], bool))
