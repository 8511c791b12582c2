"""A site's durable record of its batches, of the ids that they used and of all that may leave.

It never holds a record.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from dpvger.base import files
from dpvger.errors import Failure, InputError
from dpvger.federation.protocol import Held
from dpvger.release import Release
from dpvger.secagg.messages import Answer, AnswerHeader, MaskedHeader
from sites.core.database import FORMAT, MIGRATIONS, DamagedLedger
from sites.core.ids import IdBook
from sites.core.store import DISK, Disk

FILE = "ledger.sqlite"
SHARES_FILE = "shares.sqlite"
RECEIPTS_FILE = "receipts.json"
SHARE_PAGE = 32768  # Bytes. Megabytes are written twice as fast as with SQLite's own page size.
KEPT_SHARES = 2  # Of opened sums, for a server that is restored from a recent backup.


@dataclass(frozen=True)
class Receipt:
    """What a batch cost. `sha256` is its release's, or the random id of the share that it was added to.

    `begun` is the round of that share's first batch.
    """

    round: int
    sha256: str
    epsilon: float
    delta: float
    begun: int


@dataclass(frozen=True)
class Outgoing:
    """A release or a share, of the rounds from `first`. One that is `masked` is for a sum."""

    first: int
    round: int
    sha256: str
    masked: bool

    @property
    def rounds(self) -> range:
        return range(self.first, self.round + 1)


class Fate(StrEnum):
    """Of a batch. Its patients stay used, whichever it is."""

    WAITING = "waiting"
    CONFIRMED = "confirmed"
    WITHDRAWN = "withdrawn"
    LOST = "lost"


@dataclass(frozen=True)
class Event:
    """A line of the site's log. Its count is exact, so it stays at the site.

    `subject` names the export or the rejected file that it is about, if any.
    """

    time: str
    kind: str
    round: int
    records: int
    note: str
    subject: str


class Ledger(IdBook):
    """Its facts are `site`, `study`, `ids` (how they are read), `first round`, and `growing` in a ledger
    whose site may keep to the default schedule.

    Later ones are `halted` (the reason), `resumed` (the rounds), `closed` (the time), `confirmed`, `opened`
    and `withdrawn` (rounds, as the server last said), `lacks` (the round of the newest release that the site
    is known to have made, and that is not here), `compared` (deliveries) and `heir` (the folder that took
    over the used ids). Shares add `sum` (the latest round for which one was due), `hints`, `seal`,
    `lost shares` (their ids) and `alone` (the site relies on no other).
    """

    def __init__(
        self, folder: Path, facts: dict[str, Any] | None = None, for_shares: bool = False, disk: Disk = DISK
    ) -> None:
        """Opens the folder's ledger. Only with `facts` may it be created, and then holds them."""
        if facts is None and not disk.has(folder / FILE):
            raise InputError(f"{folder / FILE}: does not exist. Check the folder, or start the site first.")
        super().__init__(
            folder / FILE, disk, "Restore the newest backup.", SHARE_PAGE if for_shares else 4096
        )
        try:
            if self.version != FORMAT:
                self._migrate(facts)
        except BaseException:
            self.close()
            raise

    def _migrate(self, facts: dict[str, Any] | None) -> None:
        with self.transaction():
            version = self.version
            if not (0 < version <= FORMAT or (facts and not version)):
                remedy = "Upgrade dpvger." if version else "Restore the newest backup."
                raise DamagedLedger(
                    f"{self.path}: has format {version}; this dpvger reads up to {FORMAT}. {remedy}"
                )
            for statement in MIGRATIONS.get(version, ()):
                self.execute(statement)
            if facts and not version:
                for name, value in {"key": os.urandom(32).hex(), **facts}.items():
                    self.set_fact(name, value)

    @property
    def summing(self) -> bool:
        """Whether the site has kept a share."""
        stored = self.disk.has(self.path.with_name(SHARES_FILE))
        return stored or bool(self.fact("sum") or self.open_shares())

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
            self._give_up(
                self.unconfirmed(), "in a release that the server had not confirmed when the site resumed"
            )
            self.set_fact("resumed", [*(self.fact("resumed") or []), round])
            self.set_fact("first round", round + 1)
            self.set_fact("halted", None)
            self.log("resumed", round, 0, "the ids that lost releases used are unknown")

    def shut(self, round: int) -> None:
        """Forgets every id and the key. Without them no repeat could be told, so this is final."""
        with self.transaction():
            self._db.execute("DELETE FROM used")
            self._db.execute("DELETE FROM facts WHERE name IN ('key', 'erased', 'erased before')")
            if not self.fact("closed"):
                self.set_fact("halted", "the site is closed")
                self.set_fact("closed", datetime.now(UTC).isoformat(timespec="seconds"))
                self.log("closed", round, 0, "the id hashes and their key are removed")
        self.drop_payloads(self.fact("opened") or ())
        self._db.execute("VACUUM")

    def commit(self, release: Release, used: Iterable[bytes], records: int) -> None:
        """One transaction: a crash before its end leaks nothing, and one after it loses nothing."""
        header, round = release.header, release.header.round
        with self.transaction():
            self.enter(Receipt(round, release.sha256, header.epsilon, header.delta, round), used)
            self._post(Outgoing(round, round, release.sha256, False), release.data)
            self.log("released", round, records, release.sha256)

    def enter(self, receipt: Receipt, used: Iterable[bytes]) -> None:
        """Closes a batch's round, inside the transaction that keeps what was made of it."""
        if receipt.round <= self.closed_round() or self.fact("halted"):
            raise Failure(f"{self.path}: round {receipt.round} is closed. Its new fit was destroyed.")
        self.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", *astuple(receipt))
        self._db.executemany(
            "INSERT INTO used VALUES (?, ?)", ((each, receipt.round) for each in sorted(used))
        )

    def enter_masked(self, header: MaskedHeader, data: bytes) -> None:
        """From this transaction on, the share is no longer open. No share can have a second row."""
        roster, summed, sha256 = header.roster, bool(header.terms.colluders), files.sha256_of(data)
        self._post(Outgoing(header.first, header.last, sha256, summed), data)
        if summed:
            self.log("masked", header.last, 0, f"for {roster.name}, with {', '.join(sorted(roster.members))}")
        else:
            self.log(
                "sent", header.last, 0, f"the share of rounds {header.first} to {header.last}, as {sha256}"
            )

    def enter_answer(self, round: int, answer: Answer) -> None:
        """In place of any earlier one for the masked share that ends with `round`."""
        header, data = answer.header, answer.to_bytes()
        if header != (before := self.answers().get(header.roster)):
            row = (header.roster, round, header.model_dump_json(), files.sha256_of(data), data)
            self.execute("REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", *row)
        if header.lost != (before.lost if before else ()):
            self.log(
                "unmasked", round, 0, f"against those whom the server calls lost: {', '.join(header.lost)}"
            )

    def answers(self) -> dict[str, AnswerHeader]:
        """By their roster's digest."""
        rows = self.execute("SELECT roster, header FROM answers")
        return {roster: AnswerHeader.model_validate_json(header) for roster, header in rows}

    def answer_to(self, roster: str) -> bytes | None:
        """None too if its bytes are damaged, as they could then be any page of the disk."""
        query = "SELECT sha256, data FROM answers WHERE roster = ? AND round > ?"
        row = self.execute(query, roster, self.resumed_round()).fetchone()
        return bytes(row[1]) if row and files.sha256_of(row[1]) == row[0] else None

    def _post(self, outgoing: Outgoing, data: bytes) -> None:
        self.execute("INSERT INTO outbox VALUES (?, ?, ?, ?)", *astuple(outgoing))
        self.execute("INSERT INTO payloads VALUES (?, ?)", outgoing.round, data)

    def open_shares(self) -> dict[str, int]:
        """The last round of each share that is not masked, lost, or from before a resumption."""
        query = """SELECT id, MAX(round) AS last FROM batches WHERE round > ? GROUP BY begun
            HAVING last NOT IN (SELECT round FROM outbox)"""
        lost = self.fact("lost shares") or ()
        return {share: last for share, last in self.execute(query, self.resumed_round()) if share not in lost}

    def note_lost_share(self, share: str) -> None:
        waiting = self.unconfirmed()
        self.set_fact("lost shares", [*(self.fact("lost shares") or ()), share])
        self._give_up(set(waiting) - set(self.unconfirmed()), "in a share that was gone before it was masked")

    def _give_up(self, rounds: Collection[int], note: str) -> None:
        for round, records in self.batch_sizes().items():
            if round in rounds and records:
                self.log("lost", round, records, note)

    def batch_sizes(self) -> dict[int, int]:
        return dict(self.execute("SELECT round, records FROM events WHERE kind = 'released'"))

    def fates(self) -> dict[int, Fate]:
        """By the round of each batch."""
        receipts, gone, resumed = self.receipts(), self.fact("lost shares") or (), self.resumed_round()
        lost = {each.begun for each in receipts if each.sha256 in gone}
        told = dict.fromkeys(self.fact("confirmed") or (), Fate.CONFIRMED)
        told |= dict.fromkeys(self.fact("withdrawn") or (), Fate.WITHDRAWN)
        return {
            it.round: told.get(
                it.round, Fate.LOST if it.round <= resumed or it.begun in lost else Fate.WAITING
            )
            for it in receipts
        }

    def note_held(self, held: Sequence[Held]) -> None:
        """Takes the server's word for what it has. Only the status, and what is resent, follow from it."""
        ours, gone = {each.round: each for each in self.outgoing()}, self.dropped()
        known = [each for each in held if each.round in ours and each.sha256 in ("", ours[each.round].sha256)]
        withdrawn = {round for each in known if each.withdrawn for round in ours[each.round].rounds}
        withdrawn |= set(self.fact("withdrawn") or ())
        confirmed = {round for each in (*(ours[it.round] for it in known), *gone) for round in each.rounds}
        # What a rolled-back ledger lacks held the records of its rounds, so those were not lost.
        spans = (range(it.first, it.round + 1) for it in held if it.sha256 and it.round not in ours)
        unknown = [span for span in spans if not any(round in span for round in ours)]
        confirmed |= {it.round for it in self.receipts() if any(it.round in each for each in unknown)}
        opened = [each.round for each in known if ours[each.round].masked and not each.pending]
        facts = {"confirmed": sorted(confirmed), "withdrawn": sorted(withdrawn), "opened": sorted(opened)}
        if unknown or any(value != (self.fact(name) or []) for name, value in facts.items()):
            with self.transaction():
                self._log_news(confirmed, withdrawn, unknown)
                for name, value in facts.items():
                    if value != self.fact(name):
                        self.set_fact(name, value)
                self.drop_payloads(sorted(opened)[:-KEPT_SHARES])

    def _log_news(self, confirmed: set[int], withdrawn: set[int], unknown: list[range]) -> None:
        fates, sizes = self.fates(), self.batch_sizes()
        for each in self.losses():
            sent = each.round in confirmed and (fates.get(each.round), sizes.get(each.round)) == (
                Fate.LOST,
                each.records,
            )
            if sent or any(each.round in rounds for rounds in unknown):
                self.log(
                    "found", each.round, each.records, "not lost: the server has a release of this round"
                )
        for round, fate in fates.items():
            if round in withdrawn and fate != Fate.WITHDRAWN:
                self.log("withdrawn", round, sizes[round], "by the server. Their patients stay used")

    def losses(self) -> list[Event]:
        """The losses of records that were not found again."""
        events = self.events()
        found = {(each.round, each.records) for each in events if each.kind == "found"}
        return [
            it for it in events if it.kind == "lost" and it.records and (it.round, it.records) not in found
        ]

    def drop_payloads(self, rounds: Iterable[int]) -> None:
        """The server has these bytes, so they need no overwriting."""
        rows = list(zip(rounds))
        self.execute("PRAGMA secure_delete = FAST")
        try:
            self._db.executemany("UPDATE answers SET data = x'' WHERE round = ? AND length(data) > 0", rows)
            self._db.executemany("DELETE FROM payloads WHERE round = ?", rows)
        finally:
            self.execute("PRAGMA secure_delete = ON")

    def dropped(self) -> list[Outgoing]:
        """The masked shares whose bytes were deleted, as their sums were opened."""
        kept = {round for (round,) in self.execute("SELECT round FROM payloads")}
        return [each for each in self.outgoing() if each.round not in kept]

    def resumed_round(self) -> int:
        """No release of this round, or an earlier one, leaves any more."""
        return int(max(self.fact("resumed") or [0]))

    def released_round(self) -> int:
        """That of the newest release, or 0."""
        return int(self._db.execute("SELECT MAX(round) FROM batches").fetchone()[0] or 0)

    def closed_round(self) -> int:
        """No record can join this round or an earlier one, whatever the clock says."""
        return max(self.released_round(), int(self.fact("first round")) - 1)

    def receipts(self) -> list[Receipt]:
        return [Receipt(*row) for row in self.execute("SELECT * FROM batches ORDER BY round")]

    def unconfirmed(self) -> list[int]:
        """The rounds of the batches that may still leave, and that the server has not said it has."""
        return [round for round, fate in self.fates().items() if fate == Fate.WAITING]

    def outgoing(self) -> list[Outgoing]:
        """All that has left the site, or may."""
        return [Outgoing(*row) for row in self.execute("SELECT * FROM outbox ORDER BY round")]

    def release(self, round: int) -> bytes:
        """The bytes of the release of that round, or of the masked share that ends with it."""
        return bytes(self.execute("SELECT data FROM payloads WHERE round = ?", round).fetchone()[0])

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

    def note_taking_back(self, delivery: str, round: int, export: str) -> int:
        """Returns how many records the delivery held."""
        with self.transaction():
            records = self._let_go(delivery)[1]
            self.log("taken back", round, records, "on request", export)
        return records

    def _let_go(self, delivery: str) -> tuple[int, int]:
        self._db.execute("UPDATE deliveries SET held = 0 WHERE id = ?", (delivery,))
        row = self._db.execute("SELECT round, records FROM deliveries WHERE id = ?", (delivery,)).fetchone()
        return row or (0, 0)

    def is_released(self, arrival: int) -> bool:
        """Whether a release here covers the round of `arrival`. None covers what a resumption skipped."""
        [first] = self._db.execute("SELECT MIN(round) FROM batches WHERE round >= ?", (arrival,)).fetchone()
        return bool(first) and not any(arrival <= round < first for round in self.fact("resumed") or ())

    def events(self) -> list[Event]:
        return [Event(*row[1:]) for row in self.execute("SELECT * FROM events ORDER BY number")]
