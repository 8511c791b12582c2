"""A site that cannot start may still hold records. It goes on deleting, by the calendar in its ledger."""

import logging
import os
import sqlite3
import time
from pathlib import Path

from dpvger.base import stopping
from dpvger.base.disk import exclusive
from dpvger.base.logs import logging_to_stderr
from dpvger.base.scaffolding import beside
from dpvger.errors import InputError
from dpvger.studies.calendar import Calendar
from sites.core.ledger import Ledger
from sites.service.config import CLIENT_LOCK, CLOSED, DELETING_LOCK, Schedule, load_site_file
from sites.service.expiry import Expiry, Guard, locking
from sites.service.inbox import Inbox
from sites.service.watermarks import Clock, Watermarks

ONLY_DELETING = "only-deleting"
log = logging.getLogger(__name__)


def schedule_in_ledger(path: Path) -> Schedule | None:
    """None unless the site's own file leads to a ledger that can be read, of a site that is not closed."""
    try:
        path, settings = load_site_file(path)
        with Ledger(folder := beside(path, settings.folder)) as ledger:
            calendar = Calendar.from_terms(ledger.fact("study"))
    except (InputError, KeyError, sqlite3.Error):
        return None
    return None if (folder / CLOSED).exists() else Schedule(path, settings, calendar)


class Deleter:
    """The caller holds the folder, and calls `tick` again and again."""

    def __init__(self, schedule: Schedule, clock: Clock) -> None:
        self._schedule, self._watermarks = schedule, Watermarks(schedule.folder, clock)
        self._inbox = Inbox(schedule.folder, schedule.calendar, schedule.settle, self._watermarks.inbox)
        self._guard = Guard(schedule.folder)
        self._expiry = Expiry(schedule, self._inbox, self._guard)

    def report(self, cause: InputError) -> None:
        self._guard.health.report(ONLY_DELETING, f"the client only deletes until it is restarted, as {cause}")

    def tick(self) -> bool:
        """False once the site is closed."""
        folder, watermarks = self._schedule.folder, self._watermarks
        with locking(folder, self._guard) as alone:
            if (folder / CLOSED).exists():
                return False
            self._expiry.delete(now := watermarks.now(), alone)
            if alone:
                with self._guard("Keeping the ledger"), Ledger(folder) as ledger:
                    watermarks.check(ledger)
                    self._expiry.account(ledger, self._schedule.calendar.moment(now))
                    watermarks.inbox = self._inbox.remembered()
                    watermarks.save(urgent=False)
        self._guard.end_tick(not alone)
        return True


def delete_only(schedule: Schedule, clock: Clock, cause: InputError) -> None:
    """Returns when the site is closed, and raises KeyboardInterrupt when it is stopped."""
    folder = schedule.folder
    refusal = f"{folder}: another client is using this folder. Stop it first."
    os.umask(0o077)
    with (
        logging_to_stderr("sites"),
        exclusive(folder / CLIENT_LOCK, refusal, 2),
        exclusive(folder / DELETING_LOCK, refusal, 2),
    ):
        deleter = Deleter(schedule, clock)
        deleter.report(cause)
        while deleter.tick():
            log.error("%s Until that is mended and the client restarted, the site ONLY DELETES.", cause)
            time.sleep(min(schedule.poll, 1.0))
            stopping.check()
