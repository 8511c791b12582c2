"""A site's shares of the secure sum, in a database attached to its ledger.

One transaction covers both files. A backup leaves this one out, since a restored share could enter two sums.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
from pydantic import TypeAdapter

from dpvger.base.files import Array
from dpvger.errors import Failure
from dpvger.fitting.held_model import HeldModel
from dpvger.fitting.job import Plan
from dpvger.summing.layout import Hints
from dpvger.summing.roster import Offer, Roster
from dpvger.summing.share import Cohort, Share, parse_term
from sites.core.ledger import SHARES_FILE, DamagedLedger, Ledger

FORMAT = 1
_TABLES = (
    "CREATE TABLE sum.shares (id TEXT PRIMARY KEY, share BLOB NOT NULL)",
    "CREATE TABLE sum.words (id TEXT PRIMARY KEY, sha256 TEXT NOT NULL, words BLOB NOT NULL)",
    f"PRAGMA sum.user_version = {FORMAT}",
)
_MODELS = "CREATE TABLE IF NOT EXISTS sum.models (id TEXT PRIMARY KEY, model BLOB NOT NULL)"
_SHARE, _HINTS = TypeAdapter(Share), TypeAdapter(Hints)


class Shares:
    """The ledger has a row for each fold, which names its share by a random id."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.path = ledger, ledger.path.with_name(SHARES_FILE)
        ledger.attach_shares()
        with ledger.transaction():
            [version] = ledger.execute("PRAGMA sum.user_version").fetchone()
            for statement in (*(() if version else _TABLES), _MODELS):
                ledger.execute(statement)
        if version > FORMAT:
            raise DamagedLedger(f"{self.path}: has format {version}; this dpvger reads 1. Upgrade dpvger.")

    def _stored(self) -> dict[str, Share]:
        rows = self._ledger.execute("SELECT id, share FROM sum.shares ORDER BY rowid")
        return {key: _SHARE.validate_json(text) for key, text in rows}

    def held(self) -> dict[str, Share]:
        """Oldest first. Only those count that the ledger knows as unmasked, with just the same rounds."""
        expected = self._ledger.open_shares()
        return {key: each for key, each in self._stored().items() if expected.get(key) == each.header.last}

    def reconcile(self) -> None:
        """Acts on a ledger or a share that was lost, or brought back from a copy."""
        ledger = self._ledger
        newest = max((each.header.last for each in self._stored().values()), default=0)
        if newest > ledger.closed_round():
            ledger.halt("the ledger is older than the site's share, so it was lost or rolled back")
            ledger.note_lack(newest)
        if not ledger.fact("halted"):
            with ledger.transaction():
                held = self.held()
                for key in self._stored().keys() - held.keys():
                    self._destroy(key)
                for key in ledger.open_shares().keys() - held.keys():
                    ledger.note_lost_share(key)

    def open_for(self, plan: Plan) -> tuple[str, Share] | None:
        """The share that can take this batch: one that ends just before it, with its budget and labels.

        It loses its keys, so that it is not offered during the fit.
        """
        with self._ledger.transaction():
            for key, share in self.held().items():
                layout = share.header.terms.layout
                follows = share.header.last == self._ledger.closed_round() and not share.offered
                if follows and layout.budget == plan.budget and set(plan.labels) <= set(layout.labels):
                    self._save(key, replace(share, keys=None))
                    return key, share
        return None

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
        """Adds a term to the share `key`, or begins a share with it, in one transaction with the used ids."""
        ledger, (layout, words) = self._ledger, parse_term(term)
        with ledger.transaction():
            if key is None:
                key, first = os.urandom(32).hex(), ledger.closed_round() + 1
                share = plan.new_share(first, colluders, layout, held.binning if held else None)
                if held:
                    ledger.execute("INSERT INTO sum.models VALUES (?, ?)", key, held.data)
            elif (known := self.held().get(key)) and (before := self._words(key)) is not None:
                share, words = known.extended(plan.round, plan.labels), words + before
            else:
                share = None
                self._destroy(key)
            if share:
                ledger.enter_fold(plan.round, key, plan.budget, used, records)
                self._save(key, share)
                data = words.tobytes()
                ledger.execute("REPLACE INTO sum.words VALUES (?, ?, ?)", key, _sha256(data), data)
        if not share:
            raise Failure(f"{self.path}: the share is damaged. The fit is redone for a new one.")

    def model_of(self, key: str) -> HeldModel | None:
        """The one that the share was made with, whatever the server has sent since."""
        row = self._ledger.execute("SELECT model FROM sum.models WHERE id = ?", key).fetchone()
        share = self.held().get(key)
        return HeldModel(share.header.binning, row[0]) if row and share and share.header.binning else None

    def withhold_scores(self) -> None:
        """For a site that has come to refuse them."""
        with self._ledger.transaction():
            for key, share in self.held().items():
                self._save(key, share.unscored())

    def make_ready(self, round: int, cohort: Callable[[], tuple[Cohort, str]]) -> None:
        """Gives keys to every share that has begun by `round`, at whose end a sum is due."""
        known = self._ledger.fact("sum") or 0
        round = max(round, known)
        with self._ledger.transaction():
            for key, share in self.held().items():
                if share.header.first <= round and share.keys is None:
                    self._save(key, share.with_keys(*cohort()))
            if round > known:
                self._ledger.set_fact("sum", round)

    def offer(self, over: int, late: Collection[str]) -> None:
        """The server wants no more shares for sums up to round `over`, and has put the `late` on no roster.

        Those grow on until the next sum. If that was a lie, it has cost the server a sum.
        """
        with self._ledger.transaction():
            round = self._ledger.fact("sum")
            for key, share in self.held().items():
                if share.keys:
                    offered = round > over or (share.offered and share.offer(round).nonce not in late)
                    if offered != share.offered:
                        self._save(key, replace(share, offered=offered))

    def offers(self) -> list[Offer]:
        return [share.offer(self._ledger.fact("sum")) for share in self.held().values() if share.offered]

    def accept(self, roster: Roster) -> bool:
        """Masks the share that is on the roster, if any. One transaction keeps the bytes and destroys it."""
        with self._ledger.transaction():
            found = [(key, it) for key, it in self.held().items() if it.offered and it.is_on(roster)]
            if not found or self._ledger.fact("halted"):
                return False
            key, share = found[0]
            if (words := self._words(key)) is not None:
                self._ledger.enter_masked(key, share.header, roster, share.mask(words, roster))
            self._destroy(key)
        return words is not None

    @property
    def hints(self) -> Hints:
        return _HINTS.validate_json(self._ledger.fact("hints") or "{}")

    def keep_hints(self, text: str) -> None:
        """Raises ValueError for text that holds no hints. They apply from the next share."""
        _HINTS.validate_json(text)
        self._ledger.set_fact("hints", text)

    def _words(self, key: str) -> Array | None:
        """None if they are damaged: such bytes could be any page of the disk."""
        row = self._ledger.execute("SELECT sha256, words FROM sum.words WHERE id = ?", key).fetchone()
        return np.frombuffer(row[1], "<i8") if row and _sha256(row[1]) == row[0] else None

    def _save(self, key: str, share: Share) -> None:
        query = "INSERT INTO sum.shares VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET share = excluded.share"
        self._ledger.execute(query, key, _SHARE.dump_json(share))

    def _destroy(self, key: str) -> None:
        for table in ("shares", "words", "models"):
            self._ledger.execute(f"DELETE FROM sum.{table} WHERE id = ?", key)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
