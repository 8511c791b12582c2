"""What an operator or a privacy officer can do to a site's folder, while its client runs or not."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from dpvger.base.disk import exclusive, is_held, remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import MODEL_FILE, kind_of
from dpvger.errors import InputError
from dpvger.federation.setup import check_owner
from dpvger.release import Header, parse_release
from dpvger.studies.calendar import Calendar, written
from dpvger.studies.records import Records, joined
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import RECEIPTS_FILE, Fate, Ledger
from sites.core.shares import Shares
from sites.core.site import check_id_rule, check_identity, destroy_secrets, leave
from sites.core.store import RecordFile, Store, without
from sites.service.config import CLIENT_LOCK, CLOSED, RECORDS_LOCK, RESUMED, SiteConfig
from sites.service.inbox import INBOX, REJECTED, rejected_in, remove

if TYPE_CHECKING:
    from dpvger.models.model import Model


@contextmanager
def alone(config: SiteConfig) -> Iterator[None]:
    check_owner(config.folder)
    with exclusive(config.folder / RECORDS_LOCK, f"{config.folder}: is busy. Try again.", 120):
        yield


@contextmanager
def checked_ledger(config: SiteConfig) -> Iterator[Ledger]:
    """An old copy is noticed here too, since the client may be stopped."""
    with alone(config), Ledger(config.folder) as ledger:
        config.watermarks().check(ledger)
        yield ledger


@contextmanager
def open_ledger(config: SiteConfig) -> Iterator[Ledger]:
    """Of a site that is not closed."""
    with checked_ledger(config) as ledger:
        if ledger.fact("closed") or (config.folder / CLOSED).exists():
            raise InputError(f"{config.folder}: the site is closed. It holds no records, and stays closed.")
        yield ledger


def resumptions(folder: Path) -> list[bytes]:
    return (folder / RESUMED).read_bytes().splitlines(True) if (folder / RESUMED).exists() else []


def own_model(config: SiteConfig) -> "Model":
    """The latest model, set to read files as this site spells them, which may not be the server's way."""
    from dpvger.models.model import load_model

    if not (config.folder / MODEL_FILE).exists():
        raise InputError(f"{config.folder}: has no model yet. One comes after the first release.")
    model = load_model(config.folder)
    if model.study.digest != config.study.digest:
        raise InputError(f"{config.folder / MODEL_FILE}: is of another study. Check the key `study`.")
    schema = config.study.data.model_copy(update={"labels": model.study.data.labels})
    return replace(model, study=model.study.model_copy(update={"data": schema}))


def plain_receipts(config: SiteConfig) -> list[Header]:
    """Those of the site's plain releases, which hold noisy counts."""
    with Ledger(config.folder) as ledger:
        sent = (ledger.release(each.round) for each in ledger.outgoing() if not each.masked)
        own = [parse_release(it, str(ledger.path)).header for it in sent if kind_of(it) == "release"]
    with suppress(FileNotFoundError, ValueError):  # The server has opened those that were shares.
        own += TypeAdapter(list[Header]).validate_json((config.folder / RECEIPTS_FILE).read_bytes())
    return own


def held_records(config: SiteConfig) -> Records:
    """Each id's first record."""
    store = Store(config.folder)
    with open_ledger(config) as ledger:
        check_settings(config, ledger)
        parts = [
            store.read(record_file, config.study.digest, ledger.key_mark)
            for record_file in store.record_files()
        ]
    return joined(config.study.data, parts).first_per_id()


def as_begun(config: SiteConfig, ledger: Ledger) -> SiteConfig:
    """With the calendar that the ledger was begun by, whatever the study's file says."""
    begun = Calendar.from_terms(ledger.fact("study"))
    return replace(
        config, study=config.study.model_copy(update={"start": begun.start, "period": begun.period})
    )


def check_settings(config: SiteConfig, ledger: Ledger) -> None:
    """Refuses what the client would refuse to release by."""
    check_identity(ledger, config.settings.name, config.study, config.study.all_terms())


def undelivered(config: SiteConfig) -> list[int]:
    """The rounds that closing would strand: the server lacks them, or their sum needs another answer."""
    with suppress(InputError), open_ledger(config) as ledger:
        if not ledger.summing:
            return ledger.unconfirmed()
        with Shares(ledger) as shares:
            return sorted({*ledger.unconfirmed(), *(each.last for each in shares.remainders().values())})
    return []


def send_shares(config: SiteConfig) -> None:
    """Before the site closes. It gives a running client a few polls in which to deliver them."""
    before, deadline = undelivered(config), time.monotonic() + 10 + 8 * config.poll
    with suppress(InputError), open_ledger(config) as ledger:
        leave(ledger, config.settings)
    while before and is_held(config.folder / CLIENT_LOCK) and time.monotonic() < deadline:
        time.sleep(config.poll)
        before = undelivered(config)


def close(config: SiteConfig) -> None:
    """The mark goes first, and outside the ledger, so that neither a crash nor a backup reopens the site."""
    folder, round = config.folder, _round(config)
    with alone(config):
        (folder / CLOSED).touch()
        for path in (folder / INBOX, *(path for _, path in rejected_in(folder / REJECTED))):
            remove(path)
        destroy_secrets(folder, None, round)
        if (folder / LEDGER).exists():
            with Ledger(folder) as ledger:
                destroy_secrets(folder, ledger, round)


def resume(config: SiteConfig) -> int:
    """Returns the first round that will be released."""
    watermarks = config.watermarks()
    with open_ledger(config) as ledger:
        if not ledger.fact("halted"):
            raise InputError(f"{config.folder}: the site has not stopped releasing. There is nothing to do.")
        check_settings(config, ledger)
        lines = [*resumptions(config.folder), f"{written(watermarks.now())}\n".encode()]
        write_atomically(config.folder / RESUMED, b"".join(lines))
        ledger.resume(max(config.calendar.moment(watermarks.now()).closed, watermarks.released))
        return ledger.closed_round() + 1


def back_up(config: SiteConfig, out: Path) -> None:
    """A consistent copy of the ledger, even while the client writes to it. It replaces no better one."""
    if any(out.resolve().is_relative_to((config.folder / name).resolve()) for name in (INBOX, REJECTED)):
        raise InputError(f"{out}: is where the site deletes files. Choose a place outside its folder.")
    partial = out.parent / f".{out.name}.{os.getpid()}.part"
    with Ledger(config.folder) as ledger:
        config.watermarks().check(ledger)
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
            ledger.note_backup()
        finally:
            partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Erasure:
    """`released` has the fate of each batch that used the id, by round. Round 0 is an earlier study.

    The ledger may have `forgotten` others.

    `unsearched` holds the places, in the site's folder, that may still hold the id's records.
    """

    records: int
    released: dict[int, Fate | None]
    unsearched: tuple[str, ...] = ()
    forgotten: bool = False
    repeated: bool = False
    heir: str | None = None


def erase(config: SiteConfig, identifier: str) -> Erasure:
    """Removes an id's stored records, and keeps its hash so that no later export brings them back.

    Of the study it needs only the way that ids are read, so any other change to that hides no record.
    """
    spellings, store = _spellings(config, identifier), Store(config.folder)
    with open_ledger(config) as ledger:
        check_id_rule(ledger, config.study)
        round, hashes = _round(as_begun(config, ledger)), ledger.hashed(spellings)
        repeated = ledger.erased() >= set(hashes)
        ledger.bar(hashes)
        remove_partial_files(store.folder)
        erased, unread = 0, [path for _, path in rejected_in(config.folder / REJECTED)]
        for record_file in store.record_files():
            try:
                digest = store.digest_of(record_file)
                records = store.read(record_file, digest, ledger.key_mark)
            except (InputError, OSError):
                unread += [record_file.path] if record_file.path.exists() else []
                continue
            if count := len(records) - len(rest := without(records, set(hashes))):
                store.rewrite(record_file, rest, digest, ledger.key_mark)
                ledger.note_erasure(record_file.delivery, round, count)
                erased += count
        unsearched = sorted(str(path.relative_to(config.folder)) for path in unread)
        unsearched += [f"{INBOX}/"] if any((config.folder / INBOX).glob("*")) else []
        if unsearched:
            ledger.log("erased", round, 0, f"on request; NOT SEARCHED: {', '.join(unsearched)}")
        elif not erased:
            ledger.log("erased", round, 0, "on request")
        fates = ledger.fates()
        released = {round: fates.get(round) for round in sorted(ledger.used_among(hashes).values())}
        forgotten = bool(ledger.fact("halted") or ledger.fact("resumed") or resumptions(config.folder))
        return Erasure(erased, released, tuple(unsearched), forgotten, repeated, ledger.fact("heir"))


def _spellings(config: SiteConfig, identifier: str) -> set[str]:
    from dpvger.data.cells import ROUNDED_ID, read_ids
    from dpvger.data.images.folders import id_of_file
    from dpvger.studies.spelling import id_key

    schema = config.study.data
    texts = [identifier, id_of_file(identifier.strip(), schema)]
    spellings = {*read_ids(texts, schema).tolist(), id_key(identifier) or ""}
    if not (spellings := spellings - {"", ROUNDED_ID}):
        raise InputError("The id is empty or unusable. Give it as the exports spell it.")
    return spellings


def unreleased(config: SiteConfig, ledger: Ledger) -> dict[str, RecordFile]:
    """The exports that a release may yet use, by name, oldest first."""
    closed = max(ledger.closed_round(), ledger.fact("lacks") or 0)
    found = Store(config.folder).record_files()
    return {each.name: each for each in found if each.round > closed}


def take_back(config: SiteConfig, export: str) -> int:
    """Deletes an export's records, and returns their number. A running fit starts again without them."""
    name = export.strip().lower()
    with open_ledger(config) as ledger:
        if name not in (waiting := unreleased(config, ledger)):
            raise InputError(
                f"{config.folder}: no export {export!r:.40} waits for a release; one that was released can "
                f"only be withdrawn, at the server. Those that wait: {', '.join(waiting) or 'none'}."
            )
        # The file goes first: the client would take one that the ledger lacks for a new arrival.
        waiting[name].path.unlink(missing_ok=True)
        sync_folder(waiting[name].path.parent)
        round = _round(as_begun(config, ledger))
        return ledger.note_taking_back(waiting[name].delivery, round, name)


def _round(config: SiteConfig) -> int:
    return config.calendar.moment(config.watermarks().now()).ended + 1
