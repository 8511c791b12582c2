"""A site's durable table of its releases and of the ids that they used. It never holds a record.

Its SQL keeps to SQLite 3.34, which RHEL 9 ships.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dpvger.errors import Failure, InputError
from dpvger.release import Release

FORMAT = 1
FILE = "ledger.sqlite"

_TABLES = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE releases (round INTEGER PRIMARY KEY, sha256 TEXT NOT NULL, epsilon REAL NOT NULL,
        delta REAL NOT NULL, data BLOB NOT NULL)""",
    "CREATE TABLE used (hash BLOB PRIMARY KEY, round INTEGER NOT NULL) WITHOUT ROWID",
    """CREATE TABLE deliveries (id TEXT PRIMARY KEY, round INTEGER NOT NULL, records INTEGER NOT NULL,
        held INTEGER NOT NULL)""",
    "CREATE INDEX held_deliveries ON deliveries (held)",
    """CREATE TABLE events (number INTEGER PRIMARY KEY, time TEXT NOT NULL, kind TEXT NOT NULL,
        round INTEGER NOT NULL, records INTEGER NOT NULL, note TEXT NOT NULL)""",
    *(
        f"CREATE TRIGGER no_{verb}_{table} BEFORE {verb} ON {table} "
        f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for table in ("releases", "events")
        for verb in ("update", "delete")
    ),
    f"PRAGMA user_version = {FORMAT}",
)


class DamagedLedger(InputError):
    """A running site goes on deleting without its ledger."""


@dataclass(frozen=True)
class Receipt:
    round: int
    sha256: str
    epsilon: float
    delta: float


@dataclass(frozen=True)
class Event:
    """A line of the site's log. Its count is exact, so it stays at the site."""

    time: str
    kind: str
    round: int
    records: int
    note: str


class Ledger:
    """Facts are JSON values by name: `site`, `study`, `ids` (how they are read), `key` and `first round`.

    Later ones are `halted` (the reason), `resumed` (the rounds), `erased` (hashes), `closed` (the time),
    `confirmed` (the rounds of the releases that the server last said it has) and `lacks` (the round of the
    newest release that the site is known to have made, and that is not here).
    """

    def __init__(self, folder: Path, facts: dict[str, Any] | None = None) -> None:
        """Opens the folder's ledger. Only with `facts` may it be created, and then holds them."""
        self.path = folder / FILE
        if facts is None and not self.path.exists():
            raise InputError(f"{self.path}: does not exist. Check the folder, or start the site first.")
        if not self.path.exists():
            self.path.touch(0o600)
        self._db = sqlite3.connect(self.path, timeout=10, isolation_level=None)
        try:
            self._prepare(facts)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, facts: dict[str, Any] | None) -> None:
        try:
            self._db.execute("PRAGMA synchronous = EXTRA")
            self._db.execute("PRAGMA secure_delete = ON")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            raise DamagedLedger(
                f"{self.path}: is damaged, or no ledger. Restore the newest backup."
            ) from None
        if version == 0 and facts is not None:
            with self.transaction():
                for statement in _TABLES:
                    self._db.execute(statement)
                for name, value in {**facts, "key": os.urandom(32).hex()}.items():
                    self.set_fact(name, value)
        elif version != FORMAT:
            remedy = "Upgrade dpvger." if version else "Restore the newest backup."
            raise DamagedLedger(f"{self.path}: has format {version}; this dpvger reads {FORMAT}. {remedy}")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def fact(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def set_fact(self, name: str, value: Any) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def halt(self, reason: str) -> None:
        """Stops all releasing until the operator acts. Expiry goes on."""
        if not self.fact("halted"):
            with self.transaction():
                self.set_fact("halted", reason)
                self.log("halted", self.closed_round(), 0, reason)

    def note_lack(self, round: int) -> None:
        """The site released in `round`, and this ledger does not hold that release."""
        if round > (self.fact("lacks") or 0):
            self.set_fact("lacks", round)

    def resume(self, round: int) -> None:
        """Starts afresh after `round`. Earlier releases never leave, as they may repeat lost ones."""
        with self.transaction():
            round = max(round, self.closed_round())
            stranded = set(self.unconfirmed())
            for event in self.events():
                if event.kind == "released" and event.round in stranded and event.records:
                    note = "in a release that the server had not confirmed when the site resumed"
                    self.log("lost", event.round, event.records, note)
            self.set_fact("resumed", [*(self.fact("resumed") or []), round])
            self.set_fact("first round", round + 1)
            self.set_fact("halted", None)
            self.log("resumed", round, 0, "the ids that lost releases used are unknown")

    def shut(self, time: str, round: int) -> None:
        """Forgets every id and the key. Without them no repeat could be told, so this is final."""
        with self.transaction():
            self._db.execute("DELETE FROM used")
            self._db.execute("DELETE FROM facts WHERE name IN ('key', 'erased')")
            if not self.fact("closed"):
                self.set_fact("halted", "the site is closed")
                self.set_fact("closed", time)
                self.log("closed", round, 0, "the id hashes and their key are removed")
        self._db.execute("VACUUM")

    def back_up(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def extends(self, path: Path) -> bool:
        """Whether that file is a ledger with the same key, and with no release that this one lacks."""
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as other:
                theirs = {row[0] for row in other.execute("SELECT sha256 FROM releases")}
                key = other.execute("SELECT value FROM facts WHERE name = 'key'").fetchone()
        except sqlite3.Error:
            return False
        return key == (json.dumps(self.fact("key")),) and theirs <= {each.sha256 for each in self.receipts()}

    @property
    def key_mark(self) -> str:
        """Tells this ledger's hashes from those of another."""
        return hashlib.sha256(bytes.fromhex(self.fact("key"))).hexdigest()[:16]

    def hashed(self, ids: Iterable[str]) -> list[bytes]:
        """Keyed 16-byte hashes: without the ledger, they say nothing about an id."""
        key = bytes.fromhex(self.fact("key"))
        return [hashlib.blake2b(each.encode(), key=key, digest_size=16).digest() for each in ids]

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
        return {bytes.fromhex(each) for each in self.fact("erased") or ()}

    def bar(self, hashes: Iterable[bytes]) -> None:
        self.set_fact("erased", sorted(each.hex() for each in {*self.erased(), *hashes}))

    def commit(self, release: Release, used: Iterable[bytes], records: int) -> None:
        """One transaction: a crash before its end leaks nothing, and one after it loses nothing."""
        header = release.header
        with self.transaction():
            if header.round <= self.closed_round() or self.fact("halted"):
                raise Failure(f"{self.path}: round {header.round} is closed. Its new fit was destroyed.")
            row = (header.round, release.sha256, header.epsilon, header.delta, release.data)
            self._db.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?)", row)
            self._db.executemany(
                "INSERT INTO used VALUES (?, ?)", ((each, header.round) for each in sorted(used))
            )
            self.log("released", header.round, records, release.sha256)

    def released_round(self) -> int:
        """That of the newest release, or 0."""
        return int(self._db.execute("SELECT MAX(round) FROM releases").fetchone()[0] or 0)

    def closed_round(self) -> int:
        """No record can join this round or an earlier one, whatever the clock says."""
        return max(self.released_round(), int(self.fact("first round")) - 1)

    def receipts(self) -> list[Receipt]:
        rows = self._db.execute("SELECT round, sha256, epsilon, delta FROM releases ORDER BY round")
        return [Receipt(*row) for row in rows]

    def unconfirmed(self) -> list[int]:
        """The rounds of the releases that may still leave, and that the server has not said it has."""
        resumed, confirmed = max(self.fact("resumed") or [0]), set(self.fact("confirmed") or ())
        return [
            each.round for each in self.receipts() if each.round > resumed and each.round not in confirmed
        ]

    def release(self, round: int) -> bytes:
        return bytes(self._db.execute("SELECT data FROM releases WHERE round = ?", (round,)).fetchone()[0])

    def knows_delivery(self, delivery: str) -> bool:
        return self._db.execute("SELECT 1 FROM deliveries WHERE id = ?", (delivery,)).fetchone() is not None

    def held_deliveries(self) -> dict[str, int]:
        """How many records each holds."""
        return dict(self._db.execute("SELECT id, records FROM deliveries WHERE held = 1"))

    def note_arrival(self, delivery: str, round: int, records: int, note: str = "") -> None:
        with self.transaction():
            self._db.execute("REPLACE INTO deliveries VALUES (?, ?, ?, 1)", (delivery, round, records))
            self.log("arrived", round, records, note)

    def note_erasure(self, delivery: str, round: int, records: int) -> None:
        with self.transaction():
            self._db.execute("UPDATE deliveries SET records = records - ? WHERE id = ?", (records, delivery))
            self.log("erased", round, records, "on request")

    def note_deletions(self, present: Iterable[str], round: int) -> int:
        """Logs each held delivery that is not `present` as deleted. Returns how many records were lost."""
        lost = 0
        for delivery in sorted(self.held_deliveries().keys() - set(present)):
            with self.transaction():
                arrival, records = self._let_go(delivery)
                if self.is_released(arrival):
                    self.log("deleted", round, records, f"arrived in round {arrival}")
                elif arrival <= (self.fact("lacks") or 0):
                    note = f"arrived in round {arrival}, before a release that this ledger lacks"
                    self.log("deleted", round, records, note)
                else:
                    self.log("deleted", round, records, f"arrived in round {arrival}, unreleased")
                    if records:
                        self.log("lost", arrival, records, "deleted before any release used them")
                    lost += records
        return lost

    def note_taking_back(self, delivery: str, round: int, note: str) -> int:
        """Returns how many records the delivery held."""
        with self.transaction():
            records = self._let_go(delivery)[1]
            self.log("taken back", round, records, note)
        return records

    def _let_go(self, delivery: str) -> tuple[int, int]:
        self._db.execute("UPDATE deliveries SET held = 0 WHERE id = ?", (delivery,))
        row = self._db.execute("SELECT round, records FROM deliveries WHERE id = ?", (delivery,)).fetchone()
        return row or (0, 0)

    def is_released(self, arrival: int) -> bool:
        """Whether a release here covers the round of `arrival`. None covers what a resumption skipped."""
        [first] = self._db.execute("SELECT MIN(round) FROM releases WHERE round >= ?", (arrival,)).fetchone()
        return bool(first) and not any(arrival <= round < first for round in self.fact("resumed") or ())

    def log(self, kind: str, round: int, records: int, note: str = "") -> None:
        """`note` must never quote a patient's value or a file's name."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._db.execute(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", (time, kind, round, records, note)
        )

    def events(self) -> list[Event]:
        rows = self._db.execute("SELECT time, kind, round, records, note FROM events ORDER BY number")
        return [Event(*row) for row in rows]
