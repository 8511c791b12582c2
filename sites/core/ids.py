"""The ledger's keyed hashes of used and erased ids, and the backups that keep them."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from dpvger.secagg.messages import Hex
from sites.core.database import FACT, Logbook

ERASED_FILE = "erased.json"
_ERASURES = TypeAdapter(dict[Hex, set[str]])


class IdBook(Logbook):
    """Its facts are `key`, `erased` (hashes), `erased before` (those under earlier ledgers' keys) and
    `backed up` (the number of erased hashes in the last backup).
    """

    def back_up(self, path: Path) -> None:
        self.bar(())
        with closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def note_backup(self) -> None:
        self.set_fact("backed up", len(self.erased()))

    @property
    def backup_lacks_erasures(self) -> bool:
        return self.fact("backed up") not in (None, len(self.erased()))

    def extends(self, path: Path) -> bool:
        """Whether that file is a ledger, of any format, with the same key and nothing that this one lacks."""
        releases = "SELECT time, round, note FROM events WHERE kind = 'released'"
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as other:
                theirs = set(other.execute(releases))
                key, erased = (other.execute(FACT, (name,)).fetchone() for name in ("key", "erased"))
        except sqlite3.Error:
            return False
        return (
            key == self.execute(FACT, "key").fetchone()
            and theirs <= set(self.execute(releases))
            and set(map(bytes.fromhex, json.loads(erased[0]) if erased else ())) <= self.erased()
        )

    def inherit(self, other: Self) -> None:
        """Takes over the ids that a ledger with the same key has used, as of round 0, and its erasures."""
        with self.transaction():
            self._db.executemany(
                "INSERT OR IGNORE INTO used VALUES (?, 0)", other.execute("SELECT hash FROM used")
            )
            self.log("inherited", 0, self.used_count(), "ids that an earlier study has used")
        self._keep_erasures(other._erasures())

    @property
    def key_mark(self) -> str:
        """Tells this ledger's hashes from those of another."""
        return hashlib.sha256(bytes.fromhex(self.fact("key"))).hexdigest()[:16]

    def hashed(self, ids: Iterable[str]) -> list[bytes]:
        """Keyed 16-byte hashes: without the ledger, they say nothing about an id."""
        return _hashed(self.fact("key"), ids)

    def used_among(self, hashes: Sequence[bytes]) -> dict[bytes, int]:
        """With the round of the release that used each."""
        found: dict[bytes, int] = {}
        for start in range(0, len(hashes), 500):
            some = hashes[start : start + 500]
            query = f"SELECT hash, round FROM used WHERE hash IN ({','.join('?' * len(some))})"
            found.update(self._db.execute(query, some))
        return found

    def used_count(self) -> int:
        return int(self._db.execute("SELECT COUNT(*) FROM used").fetchone()[0])

    def erased(self) -> set[bytes]:
        """The hashes of ids whose records the site no longer takes."""
        return set(map(bytes.fromhex, self._erasures().get(self.fact("key"), ())))

    def erased_among(self, ids: Sequence[str]) -> set[str]:
        """Under this ledger's key, or under that of a ledger which it has replaced."""
        return {
            each
            for key, erased in self._erasures().items()
            for each, hashed in zip(ids, _hashed(key, ids), strict=True)
            if hashed.hex() in erased
        }

    def bar(self, hashes: Iterable[bytes]) -> None:
        """Erasures are kept in the ledger and in a file beside it, so that either can restore the other."""
        erasures, key = self._erasures(), self.fact("key")
        if key and (own := erasures.get(key, set()) | {each.hex() for each in hashes}):
            erasures[key] = own
        self._keep_erasures(erasures)

    def _erasures(self) -> dict[str, set[str]]:
        erasures = self._erasures_beside()
        for key, hashes in {
            **(self.fact("erased before") or {}),
            self.fact("key"): self.fact("erased"),
        }.items():
            if hashes:
                erasures.setdefault(key, set()).update(hashes)
        return erasures

    def _erasures_beside(self) -> dict[str, set[str]]:
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            return _ERASURES.validate_python(
                json.loads(self.disk.read(self.path.with_name(ERASED_FILE)))["keys"]
            )
        return {}

    def _keep_erasures(self, erasures: dict[str, set[str]]) -> None:
        if erasures != self._erasures_beside():
            text = json.dumps({"format": 1, "keys": {key: sorted(each) for key, each in erasures.items()}})
            self.disk.write(self.path.with_name(ERASED_FILE), text.encode(), 0o600)
        others = {key: sorted(each) for key, each in erasures.items()}
        for name, value in (("erased", others.pop(self.fact("key"), None)), ("erased before", others)):
            if value and value != self.fact(name):
                self.set_fact(name, value)


def _hashed(key: str, ids: Iterable[str]) -> list[bytes]:
    secret = bytes.fromhex(key)
    return [hashlib.blake2b(each.encode(), key=secret, digest_size=16).digest() for each in ids]
