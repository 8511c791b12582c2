"""A site's durable table of its releases and of the ids that they used. It never holds a record.

Its SQL keeps to SQLite 3.34, which RHEL 9 ships.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dpvger.errors import Failure, InputError
from dpvger.privacy.budget import Budget
from dpvger.release import Release
from dpvger.summing.roster import Roster, ShareHeader

FORMAT = 2  # That of a study with a secure sum. Any other ledger stays at format 1.
FILE = "ledger.sqlite"
SHARES_FILE = "shares.sqlite"
SHARE_PAGE = 65536  # Bytes. Megabytes are written twice as fast as with SQLite's own page size.


def _append_only(table: str) -> list[str]:
    return [
        f"CREATE TRIGGER no_{verb}_{table} BEFORE {verb} ON {table} "
        f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for verb in ("update", "delete")
    ]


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
    *_append_only("releases"),
    *_append_only("events"),
    "PRAGMA user_version = 1",
)
# A fold is a row of `releases` with no data, and its share's id for a hash. What leaves is in `masked`.
_TABLES_OF_SUMS = (
    """CREATE TABLE masked (round INTEGER PRIMARY KEY, first INTEGER NOT NULL, share TEXT NOT NULL UNIQUE,
        sha256 TEXT NOT NULL, data BLOB NOT NULL)""",
    *_append_only("masked"),
    "PRAGMA main.user_version = 2",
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
class Outgoing:
    """A release, or a masked share of the rounds from `first`."""

    first: int
    round: int
    sha256: str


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
    newest release that the site is known to have made, and that is not here). A secure sum adds `sum` (the
    latest round for which one was due), `hints` (the server's) and `lost shares` (their ids).
    """

    def __init__(self, folder: Path, facts: dict[str, Any] | None = None, for_shares: bool = False) -> None:
        """Opens the folder's ledger. Only with `facts` may it be created, and then holds them."""
        self.path = folder / FILE
        if facts is None and not self.path.exists():
            raise InputError(f"{self.path}: does not exist. Check the folder, or start the site first.")
        if not self.path.exists():
            self.path.touch(0o600)
        self._db = sqlite3.connect(self.path, timeout=10, isolation_level=None)
        try:
            self._prepare(facts, for_shares)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, facts: dict[str, Any] | None, for_shares: bool) -> None:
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
            if for_shares:
                self._db.execute(f"PRAGMA page_size = {SHARE_PAGE}")
            with self.transaction():
                for statement in _TABLES:
                    self._db.execute(statement)
                for name, value in {**facts, "key": os.urandom(32).hex()}.items():
                    self.set_fact(name, value)
        elif not 1 <= version <= FORMAT:
            remedy = "Upgrade dpvger." if version else "Restore the newest backup."
            raise DamagedLedger(
                f"{self.path}: has format {version}; this dpvger reads up to {FORMAT}. {remedy}"
            )

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def execute(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._db.execute(query, values)

    @property
    def summing(self) -> bool:
        return bool(self._db.execute("PRAGMA main.user_version").fetchone()[0] >= 2)

    def attach_shares(self) -> None:
        """Brings the ledger to format 2, and attaches the site's shares as `sum`."""
        with self.transaction():
            for statement in () if self.summing else _TABLES_OF_SUMS:
                self._db.execute(statement)
        path = self.path.with_name(SHARES_FILE)
        if not path.exists():
            path.touch(0o600)
        try:
            self._db.execute("ATTACH ? AS sum", (os.fsencode(path),))
            self._db.execute(f"PRAGMA sum.page_size = {SHARE_PAGE}")
            self._db.execute("PRAGMA sum.synchronous = EXTRA")
            self._db.execute("PRAGMA sum.secure_delete = ON")
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            raise DamagedLedger(
                f"{path}: is damaged. Delete it; the rounds of its shares are lost. Never restore a copy."
            ) from None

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

    def shut(self, round: int) -> None:
        """Forgets every id and the key. Without them no repeat could be told, so this is final."""
        with self.transaction():
            self._db.execute("DELETE FROM used")
            self._db.execute("DELETE FROM facts WHERE name IN ('key', 'erased')")
            if not self.fact("closed"):
                self.set_fact("halted", "the site is closed")
                self.set_fact("closed", datetime.now(UTC).isoformat(timespec="seconds"))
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
            self._enter(
                Receipt(header.round, release.sha256, header.epsilon, header.delta), release.data, used
            )
            self.log("released", header.round, records, release.sha256)

    def enter_fold(self, round: int, share: str, budget: Budget, used: Iterable[bytes], records: int) -> None:
        """Inside the transaction that changes the share."""
        self._enter(Receipt(round, share, budget.epsilon, budget.delta), b"", used)
        self.log("released", round, records, "into the site's share of the secure sum")

    def _enter(self, receipt: Receipt, data: bytes, used: Iterable[bytes]) -> None:
        if receipt.round <= self.closed_round() or self.fact("halted"):
            raise Failure(f"{self.path}: round {receipt.round} is closed. Its new fit was destroyed.")
        self._db.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?)", (*astuple(receipt), data))
        self._db.executemany(
            "INSERT INTO used VALUES (?, ?)", ((each, receipt.round) for each in sorted(used))
        )

    def enter_masked(self, share: str, header: ShareHeader, roster: Roster, data: bytes) -> None:
        """Inside the transaction that destroys the share. No share can have a second row."""
        row = (header.last, header.first, share, hashlib.sha256(data).hexdigest(), data)
        self._db.execute("INSERT INTO masked VALUES (?, ?, ?, ?, ?)", row)
        self.log("masked", header.last, 0, f"for {roster.name}, with {', '.join(sorted(roster.members))}")

    def open_shares(self) -> dict[str, int]:
        """The last round of each share that is not masked, lost, or from before a resumption."""
        query = """SELECT sha256, MAX(round) FROM releases WHERE length(data) = 0 AND round > ?
            AND sha256 NOT IN (SELECT share FROM masked) GROUP BY sha256"""
        rows = self._db.execute(query, (max(self.fact("resumed") or [0]),))
        lost = self.fact("lost shares") or ()
        return {share: round for share, round in rows if share not in lost}

    def note_lost_share(self, share: str) -> None:
        self.set_fact("lost shares", [*(self.fact("lost shares") or ()), share])
        rounds = {each.round for each in self.receipts() if each.sha256 == share}
        for event in self.events():
            if event.kind == "released" and event.round in rounds and event.records:
                self.log("lost", event.round, event.records, "in a share that was gone before it was masked")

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
        lost = self.fact("lost shares") or ()
        rounds = [each.round for each in self.receipts() if each.sha256 not in lost]
        return [round for round in rounds if round > resumed and round not in confirmed]

    def outgoing(self) -> list[Outgoing]:
        """All that has left the site, or may."""
        query = "SELECT round, round, sha256 FROM releases WHERE length(data) > 0"
        query += " UNION ALL SELECT first, round, sha256 FROM masked" if self.summing else ""
        return [Outgoing(*row) for row in self._db.execute(f"{query} ORDER BY 2")]

    def release(self, round: int) -> bytes:
        """The bytes of the release of that round, or of the masked share that ends with it."""
        query = "SELECT data FROM {} WHERE round = ?"
        [data] = self._db.execute(query.format("releases"), (round,)).fetchone()
        return bytes(data or self._db.execute(query.format("masked"), (round,)).fetchone()[0])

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
