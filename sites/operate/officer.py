"""What an operator or a privacy officer can do to a site's folder, while its client runs or not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dpvger.base.disk import exclusive, write_atomically
from dpvger.base.files import MODEL_FILE
from dpvger.base.scaffolding import check_owner
from dpvger.errors import InputError
from dpvger.release import Header, parse_release
from dpvger.studies.calendar import Calendar, written
from dpvger.studies.records import Records, joined
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import Ledger
from sites.core.site import check_identity, destroy_secrets
from sites.core.store import Store
from sites.service.config import CLOSED, RECORDS_LOCK, RESUMED, SiteConfig
from sites.service.inbox import INBOX, REJECTED, rejected_in, remove
from sites.service.watermarks import Clock, Watermarks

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
        Watermarks(config.folder, Clock()).check(ledger)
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
        return [parse_release(data, str(ledger.path)).header for data in sent]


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
    terms = {**config.study.terms(), **config.study.calendar_terms()}
    check_identity(ledger, config.settings.name, config.study, terms)


def undelivered(config: SiteConfig) -> list[int]:
    """The rounds whose release closing would strand."""
    with suppress(InputError), open_ledger(config) as ledger:
        return ledger.unconfirmed()
    return []


def close(config: SiteConfig, clock: Clock) -> None:
    """The mark goes first, and outside the ledger, so that neither a crash nor a backup reopens the site."""
    folder, time = config.folder, Watermarks(config.folder, clock).now()
    round = config.calendar.moment(time).ended + 1
    with alone(config):
        (folder / CLOSED).touch()
        for path in (folder / INBOX, *(path for _, path in rejected_in(folder / REJECTED))):
            remove(path)
        destroy_secrets(folder, None, round)
        if (folder / LEDGER).exists():
            with Ledger(folder) as ledger:
                destroy_secrets(folder, ledger, round)


def resume(config: SiteConfig, clock: Clock) -> int:
    """Returns the first round that will be released."""
    watermarks = Watermarks(config.folder, clock)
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
    watermarks = Watermarks(config.folder, Clock())
    with Ledger(config.folder) as ledger:
        watermarks.check(ledger)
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
