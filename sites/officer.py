"""What an operator or a privacy officer can do to a site's folder, while its client runs or not."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpvger.calendar import written
from dpvger.data.records import Records, joined
from dpvger.disk import exclusive, is_held, sync_folder, write_atomically
from dpvger.errors import InputError
from dpvger.files import MODEL_FILE
from dpvger.release import MAX_ROUND
from dpvger.set_up import check_owner
from sites.config import CLIENT_LOCK, CLOSED, RECORDS_LOCK, RESUMED, Config
from sites.inbox import INBOX, REJECTED, Inbox, rejected_in, remove
from sites.ledger import FILE as LEDGER
from sites.ledger import Ledger
from sites.store import Store, without
from sites.witness import Clock, Witness

if TYPE_CHECKING:
    from dpvger.learning.model import Model

STATUS_FORMAT = 1


@contextmanager
def _alone(config: Config) -> Iterator[None]:
    check_owner(config.folder)
    with exclusive(config.folder / RECORDS_LOCK, f"{config.folder}: is busy. Try again.", 120):
        yield


@contextmanager
def _open_ledger(config: Config) -> Iterator[Ledger]:
    """Of a site that is not closed."""
    with _alone(config), closing(Ledger(config.folder)) as ledger:
        if ledger.fact("closed") or (config.folder / CLOSED).exists():
            raise InputError(f"{config.folder}: the site is closed. It holds no records, and stays closed.")
        yield ledger


def status(config: Config, clock: Clock) -> dict[str, Any]:
    """The counts are exact, so they are not private."""
    folder, time = config.folder, Witness(config.folder, clock).now()
    with _alone(config), closing(Ledger(folder)) as ledger:
        totals, receipts = Counter[str](), ledger.receipts()
        for event in ledger.events():
            totals[event.kind] += event.records
        closed = ledger.fact("closed") or (folder / CLOSED).exists()
        # A patient of a lost release may pay again after each resumption.
        times = 1 + max(len(ledger.fact("resumed") or ()), len(_resumptions(folder)))
        budgets = receipts or [config.settings.privacy][: times > 1]
        return {
            "format": STATUS_FORMAT,
            "site": config.settings.name,
            "study": config.study.name,
            "state": "closed" if closed else "halted" if ledger.fact("halted") else "open",
            "reason": ledger.fact("halted"),
            "running": is_held(folder / CLIENT_LOCK),
            "time": written(time),
            "round": config.calendar.moment(time).ended + 1,
            **_holdings(config, ledger, time),
            "arrived": totals["arrived"],
            "released": {"records": totals["released"], "rounds": [each.round for each in receipts]},
            "deleted": totals["deleted"],
            "erased": totals["erased"],
            "id_hashes": ledger.used_count() + len(ledger.erased()),
            "epsilon": times * max((each.epsilon for each in budgets), default=0.0),
            "delta": times * max((each.delta for each in budgets), default=0.0),
            "unit": config.study.data.unit,
            "resumed": times - 1,
            "model": (folder / MODEL_FILE).exists(),
        }


def _resumptions(folder: Path) -> list[bytes]:
    return (folder / RESUMED).read_bytes().splitlines(True) if (folder / RESUMED).exists() else []


def _overdue_files(config: Config, time: float) -> int:
    """Those that the client was not running to delete, or has no right to."""
    inbox = Inbox(config.folder, config.calendar, config.settle, Witness(config.folder, Clock()).inbox)
    if inbox.folder.is_dir():
        inbox.look(time)
    return len(inbox.overdue(config.calendar.moment(time).ended - config.settings.retention + 1))


def _holdings(config: Config, ledger: Ledger, time: float) -> dict[str, Any]:
    counts, closed = ledger.held_deliveries(), ledger.closed_round()
    held: Counter[int] = Counter()
    for parcel in Store(config.folder).parcels():
        held[parcel.round] += counts.get(parcel.delivery, 0)
    due = config.study.timetable.next_release(closed, config.settings.release_every)
    return {
        "held": {
            "records": held.total(),
            "overdue": sum(count for round, count in held.items() if config.expiry(round) <= time),
            "overdue_files": _overdue_files(config, time),
            "inbox_files": len(list((config.folder / INBOX).glob("*"))),
            "rejected_files": len(rejected_in(config.folder / REJECTED)),
        },
        "due": {
            "release": None
            if due is None or ledger.fact("halted")
            else {
                "round": due,
                "time": written(config.calendar.end(due)),
                "records": sum(count for round, count in held.items() if closed < round <= due),
            },
            "deletions": [
                {"round": round, "time": written(config.expiry(round)), "records": count}
                for round, count in sorted(held.items())
            ],
        },
    }


def own_model(config: Config) -> "Model":
    """The latest model, set to read files as this site spells them, which may not be the server's way."""
    from dpvger.learning.model import load_model

    if not (config.folder / MODEL_FILE).exists():
        raise InputError(f"{config.folder}: has no model yet. One comes after the first release.")
    model = load_model(config.folder)
    if model.study.digest != config.study.digest:
        raise InputError(f"{config.folder / MODEL_FILE}: is of another study. Check the key `study`.")
    schema = config.study.data.model_copy(update={"labels": model.study.data.labels})
    return replace(model, study=model.study.model_copy(update={"data": schema}))


def held_records(config: Config) -> Records:
    """Each id's first record."""
    store = Store(config.folder)
    with _open_ledger(config) as ledger:
        parts = [store.read(parcel, config.study.digest, ledger.key_mark) for parcel in store.parcels()]
    return joined(config.study.data, parts).first_per_id()


@dataclass(frozen=True)
class Erasure:
    records: int
    released: bool
    unsearched: int


def erase(config: Config, identifier: str, clock: Clock) -> Erasure:
    """Removes an id's stored records, and keeps its hash so that no later export brings them back."""
    from dpvger.data.cells import ROUNDED_ID, read_ids
    from dpvger.data.spelling import id_key

    spellings = {*read_ids([identifier], config.study.data).tolist(), id_key(identifier) or ""}
    if not (spellings := spellings - {"", ROUNDED_ID}):
        raise InputError("The id is empty or unusable. Give it as the exports spell it.")
    store, digest = Store(config.folder), config.study.digest
    round = config.calendar.moment(Witness(config.folder, clock).now()).ended + 1
    with _open_ledger(config) as ledger:
        hashes = ledger.hashed(spellings)
        ledger.bar(hashes)
        erased, unsearched = 0, len(rejected_in(config.folder / REJECTED))
        for parcel in store.parcels():
            try:
                records = store.read(parcel, digest, ledger.key_mark)
            except (InputError, FileNotFoundError):
                unsearched += parcel.path.exists()
                continue
            if count := len(records) - len(rest := without(records, set(hashes))):
                store.rewrite(parcel, rest, digest, ledger.key_mark)
                ledger.note_erasure(parcel.delivery, round, count)
                erased += count
        if not erased:
            ledger.log("erased", round, 0, "on request")
        unsearched += len(list((config.folder / INBOX).glob("*")))
        return Erasure(erased, bool(ledger.used_among(hashes)), unsearched)


def close(config: Config, clock: Clock) -> None:
    """The mark goes first, and outside the ledger, so that neither a crash nor a backup reopens the site."""
    folder, time = config.folder, Witness(config.folder, clock).now()
    round = config.calendar.moment(time).ended + 1
    with _alone(config):
        (folder / CLOSED).touch()
        Store(folder).expire(MAX_ROUND)
        for path in (folder / INBOX, *(path for _, path in rejected_in(folder / REJECTED))):
            remove(path)
        sync_folder(folder)
        if (folder / LEDGER).exists():
            with closing(Ledger(folder)) as ledger:
                for delivery in sorted(ledger.held_deliveries()):
                    ledger.note_deletion(delivery, round)
                ledger.shut(written(time), round)


def resume(config: Config, clock: Clock) -> int:
    """Returns the first round that will be released."""
    witness = Witness(config.folder, clock)
    with _open_ledger(config) as ledger:
        if not ledger.fact("halted"):
            raise InputError(f"{config.folder}: the site has not stopped releasing. There is nothing to do.")
        lines = [*_resumptions(config.folder), f"{written(witness.now())}\n".encode()]
        write_atomically(config.folder / RESUMED, b"".join(lines))
        ledger.resume(max(config.calendar.moment(witness.now()).closed, witness.released))
        return ledger.closed_round() + 1


def back_up(config: Config, out: Path) -> None:
    """A consistent copy of the ledger, even while the client writes to it. It replaces no better one."""
    partial = out.with_name(f".{out.name}.{os.getpid()}.part")
    with closing(Ledger(config.folder)) as ledger:
        if reason := ledger.fact("halted"):
            raise InputError(f"{ledger.path}: is not fit to back up: {reason}. Keep the backups that exist.")
        if out.exists() and (out.samefile(ledger.path) or not ledger.extends(out)):
            raise InputError(f"{out}: exists, and is no earlier copy of this ledger. Choose another name.")
        try:
            partial.touch(0o600)
        except OSError as error:
            raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another place.") from None
        try:
            ledger.back_up(partial)
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
