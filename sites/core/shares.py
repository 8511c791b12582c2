"""Stores a site's shares. No backup holds one, as a restored share could leave twice.

The ledger says which shares count, each by a random id that changes with every batch. So a change is three
commits, and a kill between any two is harmless: the new share is staged here, the ledger commits, and
whatever the ledger no longer names is destroyed. The ledger's write lock covers both files.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from dpvger.base.files import Array
from dpvger.errors import Failure, InputError
from dpvger.measure.job import HeldModel, Plan
from dpvger.secagg.masks import public_of
from dpvger.secagg.member import Member, Trust
from dpvger.secagg.messages import FromMember, ToMember
from dpvger.secagg.share import Masked, Remainder, Share, new_key, parse_term
from sites.core.database import DamagedLedger, Database
from sites.core.ledger import SHARES_FILE, Ledger, Receipt

FORMAT = 3
_TABLES = {
    "shares": "share BLOB NOT NULL",
    "words": "sha256 TEXT NOT NULL, words BLOB NOT NULL",
    "models": "model BLOB NOT NULL",
    "remainders": "share BLOB NOT NULL",
    "staged": "round INTEGER NOT NULL",
}
_EVERY_ID = "SELECT id FROM shares UNION SELECT id FROM words"
_SHARE = TypeAdapter(Share)
Result = TypeVar("Result")


class Shares(Database):
    """With a `seed`, for `--reproducible`, the site's key is no secret."""

    def __init__(self, ledger: Ledger, seed: int | None = None) -> None:
        self._ledger, self._seed = ledger, seed
        self._parsed: dict[str, dict[bytes, Any]] = {}  # By table and row: a step reads each several times.
        remedy = "Delete it; the rounds of its shares are lost. Never restore a copy."
        [page] = ledger.execute("PRAGMA page_size").fetchone()
        super().__init__(ledger.path.with_name(SHARES_FILE), ledger.disk, remedy, page)
        if (version := self.version) > FORMAT:
            self.close()
            raise DamagedLedger(
                f"{self.path}: has format {version}; this dpvger reads up to {FORMAT}. Upgrade dpvger."
            )
        if version < FORMAT:
            self._migrate()

    def _migrate(self) -> None:
        """Earlier formats held the site's own key among a share's, and no pads. Format 1 had no checksums."""
        with self.transaction():
            if (version := self.version) < FORMAT:
                for table, columns in _TABLES.items():
                    self.execute(f"CREATE TABLE IF NOT EXISTS {table} (id TEXT PRIMARY KEY, {columns})")
                rows = self._sound("shares", bytes) if version > 1 else self.execute("SELECT * FROM shares")
                for key, text in dict(rows).items():
                    if keys := (fields := json.loads(text))["keys"]:
                        fields["keys"] = {"cohort": keys["cohort"], "share": keys["share"], "seed": new_key()}
                    share = _SHARE.validate_json(json.dumps(fields))
                    with suppress(InputError):
                        if (words := self._words(key)) is not None:
                            share, words = share.padded(words, public_of(self.own_key()))
                            self._save_words(key, words)
                    self._save(key, share)
                self._parsed.clear()
                self.execute(f"PRAGMA user_version = {FORMAT}")

    def _sound(self, table: str, parse: Callable[[bytes], Result]) -> dict[str, Result]:
        """A damaged row is left out: one changed digit could take away its noise."""
        rows = dict(self.execute(f"SELECT id, CAST(share AS BLOB) FROM {table} ORDER BY rowid"))
        known = self._parsed.get(table, {})
        self._parsed[table] = sound = {
            row: known.get(row) or parse(row[64:])
            for row in rows.values()
            if row in known or _sha256(row[64:]).encode() == row[:64]
        }
        return {key: sound[row] for key, row in rows.items() if row in sound}

    def _stored(self) -> dict[str, Share]:
        return self._sound("shares", _SHARE.validate_json)

    def _save(self, key: str, state: Share | Remainder) -> None:
        table = "shares" if isinstance(state, Share) else "remainders"
        text = _SHARE.dump_json(state) if isinstance(state, Share) else state.model_dump_json().encode()
        query = f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET share = excluded.share"
        self.execute(query, key, _sha256(text).encode() + text)

    def held(self) -> dict[str, Share]:
        """Oldest first. Only those count that the ledger knows as unmasked, with just the same rounds."""
        expected = self._ledger.open_shares()
        return {key: each for key, each in self._stored().items() if expected.get(key) == each.header.last}

    def remainders(self, doubtful: bool = False) -> dict[str, Remainder]:
        """Those whose sums are not open, nor answered in full. Each file remembers what the other forgets.

        One is `doubtful` if the ledger lacks its masked share.
        """
        if not (rows := self._sound("remainders", Remainder.model_validate_json)):
            return {}
        ledger, found = self._ledger, {}
        answers, sent = ledger.answers(), {each.sha256 for each in ledger.outgoing()}
        over = {*(ledger.fact("opened") or ()), *(ledger.fact("withdrawn") or ())}
        for key, own in rows.items():
            answer = answers.get(key)
            waits = (
                own.last > ledger.resumed_round() and own.last not in over and not (answer and answer.final)
            )
            if waits and (doubtful or own.sha256 in sent):
                found[key] = own.without(answer.lost) if answer else own
        return found

    def member(self) -> Member:
        fact = self._ledger.fact
        return Member(self.held(), fact("sum") or 0, fact("hints") or "{}", fact("seal"), self.remainders())

    def own_key(self) -> str:
        return self._ledger.disk.key(*self._owner())

    def participants(self) -> Trust:
        """Raises InputError if a file of keys is damaged."""
        return Trust(*self._ledger.disk.keys(*self._owner()))

    def _trust(self) -> Trust:
        """A site that has left the sum, or cannot tell whom it has approved, relies on none."""
        with suppress(InputError):
            if not self._ledger.fact("alone"):
                return self.participants()
        return Trust({}, self.own_key())

    def _owner(self) -> tuple[Path, str, str, int | None]:
        return self.path.parent, self._ledger.fact("study")["name"], self._ledger.fact("site"), self._seed

    def step(self, change: Callable[[Member], tuple[Member, Result]]) -> Result:
        """Runs one step of the state machine, and stores the new state."""
        with self._ledger.transaction():
            before = self.member()
            after, result = change(before)
            known: dict[str, Share | Remainder] = {**before.shares, **before.remainders}
            states: dict[str, Share | Remainder] = {**after.shares, **after.remainders}
            if changed := {key: it for key, it in states.items() if it != known.get(key)}:
                with self.transaction():
                    for key, state in changed.items():
                        self._save(key, state)
            for fact, name in ("sum", "due"), ("hints", "hints"), ("seal", "seal"):
                if getattr(after, name) != getattr(before, name):
                    self._ledger.set_fact(fact, getattr(after, name))
        return result

    def follow(self, evaluation: bool) -> None:
        """A site that has come to refuse private scores sends none that its shares already hold."""
        if not evaluation:
            self.step(lambda member: (member.unscored(), None))

    def answer(self, message: ToMember) -> FromMember:
        """Nothing that it makes may leave before it has returned."""

        def receive(member: Member) -> tuple[Member, FromMember]:
            if not self._ledger.fact("halted"):
                called, answers = member.answer(message, trust := cache(self._trust))
                for each in answers:
                    self._ledger.enter_answer(member.remainders[each.header.roster].last, each)
                member = self._post(called, *called.receive(message, self._words, trust))
            return member, member.reply()

        reply = self.step(receive)
        self.reconcile()
        return reply

    def send_alone(self, chosen: Callable[[Share], bool]) -> None:
        """Turns those shares into plain releases."""

        def send(member: Member) -> tuple[Member, None]:
            keys = [key for key, share in member.shares.items() if chosen(share)]
            return self._post(member, *member.alone(keys, self._words, self.own_key)), None

        if not self._ledger.fact("halted") and any(map(chosen, self.held().values())):
            self.step(send)
            self.reconcile()

    def _post(self, before: Member, after: Member, masked: list[Masked]) -> Member:
        for header, data in masked:
            self._ledger.enter_masked(header, data)
        for key in (before.shares.keys() - after.shares.keys()) & self._ledger.open_shares().keys():
            self._ledger.note_lost_share(key)
        return after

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
            rosters = {key for (key,) in self.execute("SELECT id FROM remainders")}
            spent |= rosters - self.remainders(doubtful=not sound).keys()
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
        recipient: str,
        term: bytes,
        used: Iterable[bytes],
        records: int,
        held: HeldModel | None = None,
    ) -> None:
        """Adds a term to the share `key`, or begins a share with it, in one commit with the used ids.

        Only the holder of the `recipient`'s key can take off the pad that it gets.
        """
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
            share, words = share.padded(words, recipient)
            ledger.enter(Receipt(plan.round, new, plan.budget.epsilon, plan.budget.delta, begun), used)
            ledger.log(
                "released",
                plan.round,
                records,
                f"into the site's share{' of the secure sum' * bool(colluders)}",
            )
            with self.transaction():
                self.execute("INSERT INTO staged VALUES (?, ?)", new, plan.round)
                self._save(new, share)
                self._save_words(new, words)
                if held:
                    self.execute("INSERT INTO models VALUES (?, ?)", new, held.data)
        self.reconcile()

    def model_of(self, key: str) -> HeldModel | None:
        """The one that the share was made with, whatever the server has sent since."""
        row = self.execute("SELECT model FROM models WHERE id = ?", key).fetchone()
        share = self.held().get(key)
        return HeldModel(share.header.binning, row[0]) if row and share and share.header.binning else None

    def _save_words(self, key: str, words: Array) -> None:
        self.execute("REPLACE INTO words VALUES (?, ?, ?)", key, _sha256(data := words.tobytes()), data)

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
