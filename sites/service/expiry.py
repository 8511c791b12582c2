"""Deletion on time. It needs no study, no ledger and no free space."""

import logging
import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dpvger.base import stopping
from dpvger.base.disk import exclusive
from dpvger.base.logs import describe, logging_to_stderr
from dpvger.base.yaml_file import beside
from dpvger.errors import Failure, InputError
from dpvger.federation.monitoring import FILE as HEALTH
from dpvger.federation.monitoring import HealthWriter
from dpvger.studies.calendar import Calendar, Moment
from sites.core.ledger import Ledger
from sites.core.store import Store
from sites.service.config import (
    CLIENT_LOCK,
    CLOSED,
    DELETING_LOCK,
    RECORDS_LOCK,
    Schedule,
    SiteAlert,
    load_site_file,
)
from sites.service.inbox import Inbox, remove

BEAT_SECONDS = 2.0
log = logging.getLogger(__name__)


class Expiry:
    """Holds all that deletion needs: the site's time, its inbox and its store."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._store = schedule, Store(schedule.folder)
        self.watermarks, self.guard = schedule.watermarks(), Guard(schedule.folder)
        self.inbox = Inbox(schedule.folder, schedule.calendar, schedule.settle, self.watermarks.inbox)
        self._unlogged: deque[tuple[int, bool]] = deque()

    def delete(self, time: float, alone: bool) -> None:
        """Deletes the records and files that are overdue. `alone` is what `locking` gave."""
        now = self._schedule.calendar.moment(time)
        through = self._schedule.settings.expired(now)
        with self.guard("Deleting overdue records"):
            self._store.expire(through, alone)
        with self.guard("Looking at the inbox"):
            self.inbox.look(time)
        if overdue := self.inbox.overdue(through):
            for round, path in overdue:
                with self.guard("Deleting an overdue file from the inbox"):
                    remove(path)
                    self._unlogged.append((round, path.parent == self.inbox.rejected))
                    log.warning("A file of round %d was never taken in, and is now deleted.", round)
            with self.guard("Looking at the inbox"):
                self.inbox.look(time)
        if self.inbox.unfinished(now.closed):
            log.warning("A file in the inbox has missed its round, as a name marks it as unfinished.")

    def account(self, ledger: Ledger, now: Moment) -> None:
        """Writes what was deleted into the site's log. A rejected file has raised its alert already."""
        present = (record_file.delivery for record_file in self._store.record_files())
        if lost := ledger.note_deletions(present, now.ended):
            log.error("LOST by the end of round %d: %d records were deleted unreleased.", now.ended, lost)
        while self._unlogged:
            round, rejected = self._unlogged[0]
            with ledger.transaction():
                note = f"a file that arrived in round {round} and was never taken in"
                ledger.log("deleted", now.ended, 0, note)
                if not rejected:
                    ledger.log("lost", round, 0, "expired in the inbox, never taken in")
            self._unlogged.popleft()

    def save(self, urgent: bool) -> None:
        """The time, and when each file in the inbox came."""
        self.watermarks.inbox = self.inbox.remembered()
        self.watermarks.save(urgent)

    @contextmanager
    def locking(self) -> Iterator[bool]:
        """Holds the records if it can, and says whether it does. It never waits for an operator."""
        with ExitStack() as stack:
            alone = False
            with self.guard("Locking the records"), suppress(InputError):
                stack.enter_context(
                    exclusive(self._schedule.folder / RECORDS_LOCK, "An operator is at work.")
                )
                alone = True
            yield alone

    def tick(self) -> bool:
        """All that a site does while it cannot release. False once it is closed."""
        folder = self._schedule.folder
        with self.locking() as alone:
            if (folder / CLOSED).exists():
                return False
            self.delete(now := self.watermarks.now(), alone)
            if alone:
                with self.guard("Keeping the ledger"), Ledger(folder) as ledger:
                    self.watermarks.check(ledger)
                    self.account(ledger, self._schedule.calendar.moment(now))
                    self.save(urgent=False)
        self.guard.end_tick(not alone)
        return True


class Guard:
    """Logs a failure, goes on, and keeps it where the status reads it, until the work is done without one."""

    def __init__(self, folder: Path) -> None:
        self.health = HealthWriter(folder / HEALTH)
        self._failures: dict[str, str] = {}
        self._recent: dict[str, str] = {}

    @contextmanager
    def __call__(self, doing: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
        """The errors that we word ourselves, outside of intake, quote no record."""
        try:
            yield
        except errors as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError | Failure) else describe(error)
            log.error("%s failed: %s. The site will try again.", doing, cause)
            self._recent[doing] = f"{doing.lower()} fails: {cause}"

    def end_tick(self, retrying: bool) -> None:
        """Earlier failures stand while some work is still under way, or waits for another try."""
        self._failures, self._recent = (self._failures if retrying else {}) | self._recent, {}
        self.health.report(SiteAlert.FAILING, "; ".join(self._failures.values()) or None)
        if time.time() > (self.health.health.alive or 0) + BEAT_SECONDS:
            self.health.beat()


def schedule_in_ledger(path: Path) -> Schedule | None:
    """None unless the site's own file leads to a ledger that can be read, of a site that is not closed."""
    try:
        path, settings = load_site_file(path)
        with Ledger(folder := beside(path, settings.folder)) as ledger:
            calendar = Calendar.from_terms(ledger.fact("study"))
    except (InputError, KeyError, sqlite3.Error):
        return None
    return None if (folder / CLOSED).exists() else Schedule(path, settings, calendar)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """For the one client that may run in a folder."""
    os.umask(0o077)
    refusal = f"{folder}: another client is using this folder. Stop it first."
    with logging_to_stderr("sites"), exclusive(folder / CLIENT_LOCK, refusal, 2):
        yield


def delete_only(schedule: Schedule, cause: InputError) -> None:
    """Returns when the site is closed, and raises KeyboardInterrupt when it is stopped."""
    folder = schedule.folder
    with holding(folder), exclusive(folder / DELETING_LOCK, f"{folder}: is busy. Try again.", 2):
        expiry = Expiry(schedule)
        text = f"the client only deletes until it is restarted, as {cause}"
        expiry.guard.health.report(SiteAlert.ONLY_DELETING, text)
        while expiry.tick():
            log.error("%s Until that is mended and the client restarted, the site ONLY DELETES.", cause)
            time.sleep(min(schedule.poll, 1.0))
            stopping.check()
