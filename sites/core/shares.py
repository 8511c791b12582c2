"""Stores a site's state in the secure sum. No backup holds a share, as a restored one could enter two sums.

The ledger says which shares count, each by a random id that changes with every batch. So a change is three
commits, and a kill between any two is harmless: the new share is staged here, the ledger commits, and
whatever the ledger no longer names is destroyed. The ledger's write lock covers both files.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from pydantic import TypeAdapter

from dpvger.base.files import Array
from dpvger.errors import Failure
from dpvger.measure.job import HeldModel, Plan
from dpvger.secagg.member import Member
from dpvger.secagg.messages import FromMember, ToMember, parse_masked
from dpvger.secagg.share import Share, parse_term
from sites.core.database import DamagedLedger, Database
from sites.core.ledger import SHARE_PAGE, SHARES_FILE, Ledger, Receipt

FORMAT = 2
_TABLES = {
    "shares": "share BLOB NOT NULL",
    "words": "sha256 TEXT NOT NULL, words BLOB NOT NULL",
    "models": "model BLOB NOT NULL",
    "staged": "round INTEGER NOT NULL",
}
_EVERY_ID = "SELECT id FROM shares UNION SELECT id FROM words"
_SHARE = TypeAdapter(Share)
Result = TypeVar("Result")


class Shares(Database):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._parsed: dict[bytes, Share] = {}  # By their rows, as every step reads them several times.
        remedy = "Delete it; the rounds of its shares are lost. Never restore a copy."
        super().__init__(ledger.path.with_name(SHARES_FILE), ledger.disk, remedy, SHARE_PAGE)
        if (version := self.version) > FORMAT:
            self.close()
            raise DamagedLedger(
                f"{self.path}: has format {version}; this dpvger reads up to {FORMAT}. Upgrade dpvger."
            )
        if version < FORMAT:
            self._migrate()

    def _migrate(self) -> None:
        with self.transaction():
            if self.version < FORMAT:
                for table, columns in _TABLES.items():
                    self.execute(f"CREATE TABLE IF NOT EXISTS {table} (id TEXT PRIMARY KEY, {columns})")
                for key, text in self.execute("SELECT id, share FROM shares").fetchall():
                    self._save(key, _SHARE.validate_json(text))
                self.execute(f"PRAGMA user_version = {FORMAT}")

    def _stored(self) -> dict[str, Share]:
        """A damaged one is left out: one changed digit could take away its noise."""
        rows = self.execute("SELECT id, CAST(share AS BLOB) FROM shares ORDER BY rowid")
        sound = {key: row[64:] for key, row in rows if _sha256(row[64:]).encode() == row[:64]}
        self._parsed = {text: self._parsed.get(text) or _SHARE.validate_json(text) for text in sound.values()}
        return {key: self._parsed[text] for key, text in sound.items()}

    def _save(self, key: str, share: Share) -> None:
        query = "INSERT INTO shares VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET share = excluded.share"
        self.execute(query, key, _sha256(text := _SHARE.dump_json(share)).encode() + text)

    def held(self) -> dict[str, Share]:
        """Oldest first. Only those count that the ledger knows as unmasked, with just the same rounds."""
        expected = self._ledger.open_shares()
        return {key: each for key, each in self._stored().items() if expected.get(key) == each.header.last}

    def member(self) -> Member:
        return Member(self.held(), self._ledger.fact("sum") or 0, self._ledger.fact("hints") or "{}")

    def step(self, change: Callable[[Member], tuple[Member, Result]]) -> Result:
        """Runs one step of the state machine, and stores the new state."""
        with self._ledger.transaction():
            before = self.member()
            after, result = change(before)
            if changed := {key: it for key, it in after.shares.items() if it != before.shares[key]}:
                with self.transaction():
                    for key, share in changed.items():
                        self._save(key, share)
            if after.due != before.due:
                self._ledger.set_fact("sum", after.due)
            if after.hints != before.hints:
                self._ledger.set_fact("hints", after.hints)
        return result

    def answer(self, message: ToMember | None) -> FromMember:
        """Without a message, nothing changes. No masked share may leave before this has returned."""
        if message is None:  # It takes no lock, or the reply would wait for a batch's commit.
            return self.member().reply()

        def receive(member: Member) -> tuple[Member, FromMember]:
            if not self._ledger.fact("halted"):
                after, masked = member.receive(message, self._words)
                for data in masked:
                    self._ledger.enter_masked(parse_masked(data, "the new share").header, data)
                for key in (member.shares.keys() - after.shares.keys()) & self._ledger.open_shares().keys():
                    self._ledger.note_lost_share(key)
                member = after
            return member, member.reply()

        reply = self.step(receive)
        self.reconcile()
        return reply

    def reconcile(self) -> None:
        """Finishes a change, and acts on a ledger or a share that was lost or brought back from a copy."""
        ledger = self._ledger
        with ledger.transaction():
            stored, staged = self._stored(), {key for (key,) in self.execute("SELECT id FROM staged")}
            newest = max((it.header.last for key, it in stored.items() if key not in staged), default=0)
            rolled_back = newest > ledger.closed_round()
            if sound := not (rolled_back or ledger.fact("halted")):
                spent = {key for (key,) in self.execute(_EVERY_ID)} - self.held().keys()
            else:
                spent = self._superseded(stored, staged)
            if staged or spent:
                with self.transaction():
                    self.execute("DELETE FROM staged")
                    self._destroy(spent)
            for key in ledger.open_shares().keys() - self.held().keys() if sound else ():
                ledger.note_lost_share(key)
        if rolled_back:
            ledger.halt("the ledger is older than the site's share, so it was lost or rolled back")
            ledger.note_lack(newest)

    def _superseded(self, stored: dict[str, Share], staged: set[str]) -> set[str]:
        """Even a halted site destroys these: two states of a share would give the batch between them."""
        committed = staged & {each.sha256 for each in self._ledger.receipts()}
        renewed = {stored[key].header.first for key in committed & stored.keys()}
        masked = {each.round for each in self._ledger.outgoing()}
        done = {key for key, it in stored.items() if it.header.last in masked or it.header.first in renewed}
        return (staged | done) - committed

    def fold(
        self,
        key: str | None,
        plan: Plan,
        colluders: int,
        term: bytes,
        used: Iterable[bytes],
        records: int,
        held: HeldModel | None = None,
    ) -> None:
        """Adds a term to the share `key`, or begins a share with it, in one commit with the used ids."""
        ledger, (layout, words), new = self._ledger, parse_term(term), os.urandom(32).hex()
        with ledger.transaction():
            if key is None:
                share = plan.new_share(
                    ledger.closed_round() + 1, colluders, layout, held.binning if held else None
                )
                begun = plan.round
            elif (known := self.held().get(key)) and (before := self._words(key)) is not None:
                share, words = known.extended(plan.round, plan.labels), words + before
                begun = ledger.receipts()[-1].begun
            else:
                with self.transaction():
                    self._destroy([key])
                raise Failure(f"{self.path}: the share is damaged. The fit is redone for a new one.")
            ledger.enter(Receipt(plan.round, new, plan.budget.epsilon, plan.budget.delta, begun), used)
            ledger.log("released", plan.round, records, "into the site's share of the secure sum")
            with self.transaction():
                self.execute("INSERT INTO staged VALUES (?, ?)", new, plan.round)
                self._save(new, share)
                self.execute(
                    "INSERT INTO words VALUES (?, ?, ?)", new, _sha256(data := words.tobytes()), data
                )
                if held:
                    self.execute("INSERT INTO models VALUES (?, ?)", new, held.data)
        self.reconcile()

    def model_of(self, key: str) -> HeldModel | None:
        """The one that the share was made with, whatever the server has sent since."""
        row = self.execute("SELECT model FROM models WHERE id = ?", key).fetchone()
        share = self.held().get(key)
        return HeldModel(share.header.binning, row[0]) if row and share and share.header.binning else None

    def _words(self, key: str) -> Array | None:
        """None if they are damaged: such bytes could be any page of the disk."""
        row = self.execute("SELECT sha256, words FROM words WHERE id = ?", key).fetchone()
        return np.frombuffer(row[1], "<i8") if row and _sha256(row[1]) == row[0] else None

    def _destroy(self, keys: Iterable[str]) -> None:
        for key in keys:
            for table in _TABLES:
                self.execute(f"DELETE FROM {table} WHERE id = ?", key)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
