"""A site's SQLite files: how one is opened, and the ledger's facts, log and tables in each format.

The SQL keeps to SQLite 3.34, which RHEL 9 ships. No transaction spans two files: SQLite would then need
the folder's full path to recover from a kill, and a moved folder would be corrupted.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from dpvger.errors import InputError
from sites.core.store import Disk

FORMAT = 4
FACT = "SELECT value FROM facts WHERE name = ?"


class DamagedLedger(InputError):
    """A running site goes on deleting without its ledger."""


class Database:
    """One SQLite file, whose commits are durable and whose deleted rows are overwritten."""

    def __init__(self, path: Path, disk: Disk, if_damaged: str, page_size: int) -> None:
        self.path, self.disk = path, disk
        self._db = disk.connect(path)
        try:
            for pragma in (
                f"page_size = {page_size}",
                f"synchronous = {disk.synchronous}",
                "secure_delete = ON",
            ):
                self.execute(f"PRAGMA {pragma}")
        except sqlite3.DatabaseError as error:
            self.close()
            if isinstance(error, sqlite3.OperationalError):
                raise
            raise DamagedLedger(f"{path}: is damaged. {if_damaged}") from None

    @property
    def version(self) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])

    def execute(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._db.execute(query, values)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Logbook(Database):
    """A database with facts, which are JSON values by name, and a log."""

    def fact(self, name: str) -> Any:
        row = self.execute(FACT, name).fetchone()
        return row and json.loads(row[0])

    def set_fact(self, name: str, value: Any) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def log(self, kind: str, round: int, records: int, note: str = "", subject: str = "") -> None:
        """`note` must never quote a patient's value or a file's name."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self.execute(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)", time, kind, round, records, note, subject
        )


def _append_only(table: str) -> list[str]:
    return [
        f"CREATE TRIGGER no_{verb}_{table} BEFORE {verb} ON {table} "
        f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for verb in ("update", "delete")
    ]


_ANSWERS = (
    """CREATE TABLE answers (roster TEXT PRIMARY KEY, round INTEGER NOT NULL, header TEXT NOT NULL,
        sha256 TEXT NOT NULL, data BLOB NOT NULL)""",
    f"PRAGMA user_version = {FORMAT}",
)
_BATCHES = (
    """CREATE TABLE batches (round INTEGER PRIMARY KEY, id TEXT NOT NULL, epsilon REAL NOT NULL,
        delta REAL NOT NULL, begun INTEGER NOT NULL)""",
    """CREATE TABLE outbox (first INTEGER NOT NULL UNIQUE, round INTEGER PRIMARY KEY, sha256 TEXT NOT NULL,
        masked INTEGER NOT NULL)""",
    "CREATE TABLE payloads (round INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    *_append_only("batches"),
    *_append_only("outbox"),
    *_ANSWERS,
)
_FROM_FORMAT_1 = (
    """INSERT INTO batches SELECT round, sha256, epsilon, delta, MIN(round) OVER (PARTITION BY sha256)
        FROM releases""",
    "INSERT INTO outbox SELECT round, round, sha256, 0 FROM releases WHERE length(data) > 0",
    "INSERT INTO payloads SELECT round, data FROM releases WHERE length(data) > 0",
    "DROP TABLE releases",
    "ALTER TABLE events ADD COLUMN subject TEXT NOT NULL DEFAULT ''",
    "DROP TRIGGER no_update_events",
    "UPDATE events SET subject = substr(note, 8, 8) WHERE kind IN ('suspect', 'taken back')",
    _append_only("events")[0],
)
# What brings a ledger of each format to the current one. Format 0 is an empty file.
MIGRATIONS = {
    0: (
        "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "CREATE TABLE used (hash BLOB PRIMARY KEY, round INTEGER NOT NULL) WITHOUT ROWID",
        """CREATE TABLE deliveries (id TEXT PRIMARY KEY, round INTEGER NOT NULL, records INTEGER NOT NULL,
            held INTEGER NOT NULL)""",
        "CREATE INDEX held_deliveries ON deliveries (held)",
        """CREATE TABLE events (number INTEGER PRIMARY KEY, time TEXT NOT NULL, kind TEXT NOT NULL,
            round INTEGER NOT NULL, records INTEGER NOT NULL, note TEXT NOT NULL, subject TEXT NOT NULL)""",
        *_append_only("events"),
        *_BATCHES,
    ),
    1: (*_BATCHES, *_FROM_FORMAT_1),
    2: (
        *_BATCHES,
        *_FROM_FORMAT_1,
        "INSERT INTO outbox SELECT first, round, sha256, 1 FROM masked",
        "INSERT INTO payloads SELECT round, data FROM masked",
        "DROP TABLE masked",
    ),
    3: _ANSWERS,
}
