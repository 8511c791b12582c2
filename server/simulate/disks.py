"""Where a simulated site's files lie, if not on a real site's disk: unflushed, in memory, or on their way.

A Ray node has no folder of the run. It gets a copy of a site's files, works on them in memory, and hands back
those that changed. Only what the run's own process then writes counts.
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from dpvger.base import files
from dpvger.base.disk import write_atomically
from dpvger.secagg.keys import KEY_FILE
from dpvger.secagg.share import Participants
from server.core.index import Shelf
from sites.core.store import DISK, Disk, RecordFile, Store

Keys = tuple[Participants, str]
Changes = dict[str, bytes | None]
"""By a file's name in its site's folder: its new bytes, or None if it is gone."""

CHANGES_FILE = "changes.safetensors"


class Unflushed(Disk):
    """Safe against a kill, but not a power cut. A site flushes some 70 times in a round with a sum."""

    synchronous = "OFF"

    def write(self, path: Path, data: bytes, mode: int = 0o666) -> None:
        write_atomically(path, data, mode, durable=False)

    def flush(self, folder: Path) -> None:
        """The system does it, in its own time."""


class ShelfOn(Shelf):
    """The server's files, flushed no more than the sites': it must not know more than they do."""

    def __init__(self, folder: Path, disk: Disk) -> None:
        super().__init__(folder)
        self._disk = disk

    def write(self, name: str, data: bytes) -> None:
        if not (path := self.folder / name).parent.is_dir():
            path.parent.mkdir(parents=True)
            self._disk.flush(path.parent.parent)
        self._disk.write(path, data)


class _LastingConnection(sqlite3.Connection):
    def close(self) -> None:
        """A site opens its ledger for each message, and a database in memory would end here."""


class Memory(Unflushed):
    """`held_keys` are by the site's name."""

    def __init__(self) -> None:
        self.held_keys: dict[str, Keys] = {}
        self._folders: dict[Path, dict[str, bytes]] = {}
        self._databases: dict[Path, sqlite3.Connection] = {}

    def folder(self, path: Path) -> dict[str, bytes]:
        return self._folders.setdefault(path, {})

    def open(self, folder: Path) -> Store:
        return _MemoryStore(folder, self)

    def connect(self, path: Path) -> sqlite3.Connection:
        if path not in self._databases:
            self._databases[path] = database = _LastingConnection(":memory:", isolation_level=None)
            if stored := self.folder(path.parent).get(path.name):
                database.deserialize(stored)
            else:
                database.execute("PRAGMA auto_vacuum = FULL")  # Else deleted shares keep their room.
        return self._databases[path]

    def keys(self, folder: Path, study: str, site: str, seed: int | None) -> Keys:
        return self.held_keys[site]

    def key(self, folder: Path, study: str, site: str, seed: int | None) -> str:
        return self.held_keys[site][1]

    def has(self, path: Path) -> bool:
        return path.name in self.folder(path.parent) or path in self._databases

    def read(self, path: Path, most: int = -1) -> bytes:
        if path.name not in self.folder(path.parent):
            raise FileNotFoundError(path)
        return self.folder(path.parent)[path.name]

    def write(self, path: Path, data: bytes, mode: int = 0o666) -> None:
        self.folder(path.parent)[path.name] = data

    def remove(self, path: Path) -> None:
        self.folder(path.parent).pop(path.name, None)

    def contents(self) -> dict[Path, bytes]:
        plain = {folder / name: data for folder, own in self._folders.items() for name, data in own.items()}
        return plain | {path: database.serialize() for path, database in self._databases.items()}

    def close(self) -> None:
        for database in self._databases.values():
            sqlite3.Connection.close(database)


class _MemoryStore(Store):
    """A simulated site gets one delivery in a round, so no time is needed to order them."""

    def __init__(self, folder: Path, memory: Memory) -> None:
        self.folder, self._disk = folder / "records", memory
        self._files = memory.folder(self.folder)

    def record_files(self) -> list[RecordFile]:
        parts = {self.folder / name: Path(name).stem.split("-") for name in self._files}
        return sorted(RecordFile(int(round), 0, name, 0, path) for path, (round, name) in parts.items())

    def expire(self, through: int, alone: bool = True) -> None:
        super().expire(through, alone=False)


@dataclass(frozen=True)
class Copy:
    """Of a site's folder, for a machine that cannot see it."""

    folder: Path
    contents: dict[str, bytes]
    keys: Keys | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        store = DISK.open(folder)
        store.expire(0)
        paths = [*filter(Path.is_file, folder.iterdir()), *(each.path for each in store.record_files())]
        keys = DISK.keys(folder, "", folder.name, None) if folder / KEY_FILE in paths else None
        return cls(folder, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, keys)

    def opened(self) -> Memory:
        memory = Memory()
        memory.held_keys = {self.folder.name: self.keys} if self.keys else {}
        for name, data in self.contents.items():
            memory.write(self.folder / name, data)
        return memory

    def changes(self, memory: Memory) -> Changes:
        now = {path.relative_to(self.folder).as_posix(): data for path, data in memory.contents().items()}
        return {
            name: now.get(name) for name in now | self.contents if now.get(name) != self.contents.get(name)
        }


def commit(folder: Path, changes: Changes, disk: Disk) -> None:
    """All or nothing: several files go into one first, from which `recover` finishes after a kill."""
    if several := len(changes) > 1:
        arrays = {name: np.frombuffer(data, np.uint8) for name, data in changes.items() if data is not None}
        disk.write(folder / CHANGES_FILE, files.pack("changes", 1, "", list(changes), arrays), 0o600)
    _apply(folder, changes, disk)
    if several:
        disk.remove(folder / CHANGES_FILE)
        disk.flush(folder)


def recover(folder: Path) -> None:
    """Leaves a site's files as of one commit, wherever the run that was killed made them."""
    if (path := folder / CHANGES_FILE).exists():
        found = files.unpack(path.read_bytes(), "changes", 1, str(path))
        written = {name: array.tobytes() for name, array in found.arrays.items()}
        _apply(folder, dict.fromkeys(found.header) | written, DISK)
        DISK.remove(path)
        DISK.flush(folder)
    for journal in folder.glob("*-journal"):
        with closing(DISK.connect(journal.with_name(journal.name.removesuffix("-journal")))) as database:
            database.execute("PRAGMA user_version")  # To read is to roll back.
        journal.unlink(missing_ok=True)


def _apply(folder: Path, changes: Changes, disk: Disk) -> None:
    for name, data in changes.items():
        if data is None:
            disk.remove(path := folder / name)
            disk.flush(path.parent)
        else:
            disk.write(folder / name, data, 0o600)
